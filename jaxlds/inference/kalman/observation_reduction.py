"""A fast path for many independent channels (Jungbacker and Koopman, 2015).

At each step, weighted least squares replaces the m channels by n with the same likelihood for the
state. With the diagonal noise precision W, whose entries are zero for missing channels:

    C' W C = U' D U,    y* = inv(U' D) C' W (y - d),    y* ~ N(U z, inv(D))

The least-squares residual adds a term to the deviance that does not depend on the state. All this
takes a few matrix products over all steps at once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds import backend
from jaxlds.inference.kalman.kernel import Kernel, Reduction, Runner
from jaxlds.inference.kalman.system import Fields, Output, System
from jaxlds.linalg import matrices, semidefinite, triangular, ud_factor
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, BoolScalar, Scalar


def compute_row_squares(rows: Float[Array, "m n"]) -> Float[Array, "m n*n"]:
    """Compute the flattened outer product of each row with itself."""
    return (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1)


class _ReducedStep(NamedTuple):
    weights: Float[Array, "n n"]  # U, in the coordinates of the states.
    precisions: Float[Array, " n"]  # D; zero for a channel that carries no information.
    y: Float[Array, " n"]
    estimate: Float[Array, " n"]  # The least-squares estimate of the state, in the basis.
    has_failed: BoolScalar


@backend.compile_batch
def _solve_least_squares(
    information: Float[Array, "n n"],
    gradient: Float[Array, " n"],
    observed_count: Scalar,
    basis: Float[Array, "n n"],
) -> _ReducedStep:
    """Reduce one step, given C' W C and C' W (y - d) for the coordinates `basis @ z`."""
    upper, pivots = triangular.factorise_symmetric(information)
    is_within_rank = jnp.arange(len(pivots), dtype=observed_count.dtype) < observed_count
    magnitudes = jnp.where(is_within_rank, matrices.get_diagonal(information), 0)
    pivots = jnp.where(is_within_rank, pivots, 0)
    has_cancelled = pivots < Tolerances.from_dtype(pivots.dtype).cancellation * magnitudes
    # With fewer channels than states, the later pivots are zero only if no earlier one is.
    has_cancelled |= is_within_rank & (observed_count < len(pivots)) & (pivots == 0)
    upper = jnp.where(is_within_rank[:, None], upper, 0)
    whitener = triangular.invert_transposed(upper)
    y = whitener @ gradient * safe_reciprocal(pivots)
    return _ReducedStep(upper @ basis, pivots, y, y @ whitener, has_cancelled.any())


def _replace_emission(system: System, steps: _ReducedStep) -> System:
    def drop_emission(fields: Fields) -> Fields:
        return {path: x for path, x in fields.items() if parse_path(path).block != "emission"}

    fixed = {"emission.bias": jnp.zeros(system.state_count, system.dtype)}
    varying = {
        "y": jnp.where(steps.precisions > 0, steps.y, jnp.nan),
        "emission.weights": steps.weights,
        "emission.cov": safe_reciprocal(steps.precisions),
    }
    return system._replace(
        fixed=drop_emission(system.fixed) | fixed,
        varying=drop_emission(system.varying) | varying,
        structure=system.structure.drop_patterns("emission"),
    )


def _reduce_observations(system: System) -> Reduction:
    fields, y, n = system.fixed | system.varying, system.varying["y"], system.state_count
    weights, variances = fields["emission.weights"], fields["emission.cov"]
    observed_mask, inverse_variances = ~jnp.isnan(y), 1 / variances
    precisions = jnp.where(observed_mask, inverse_variances, 0)
    centred_y = jnp.where(observed_mask, y - fields["emission.bias"], 0)

    # Little cancels at any step in a basis that diagonalises the information of all channels.
    mean_precisions = jnp.atleast_2d(inverse_variances).mean(0)
    (basis, _), _ = semidefinite.eliminate((weights.T * mean_precisions) @ weights)
    loadings = ud_factor.whiten(basis, weights.T).T
    information = (precisions @ compute_row_squares(loadings)).reshape(-1, n, n)
    steps = jax.vmap(_solve_least_squares, (0, 0, 0, None))(
        information, (precisions * centred_y) @ loadings, observed_mask.sum(1, y.dtype), basis
    )
    reduced = _replace_emission(system, steps)

    residuals = centred_y - steps.estimate @ loadings.T
    terms = jnp.where(observed_mask, jnp.log(2 * math.pi * variances), 0)
    terms += precisions * residuals**2
    reduced_terms = jnp.where(steps.precisions > 0, jnp.log(2 * math.pi / steps.precisions), 0)
    deviances = terms.sum(1) - reduced_terms.sum(1)

    nan_flag = deviances.sum() + (0 * fields["emission.bias"] * jnp.sqrt(variances)).sum()
    is_valid = jnp.isfinite(nan_flag) & ~steps.has_failed.any()
    # Trailing observations without information on the state must not shorten the sequence.
    is_valid &= reduced.count_observed_length() == system.count_observed_length()
    return Reduction(system, reduced, precisions, centred_y, deviances, is_valid)


def run(
    run_reduced: Runner, system: System, kernel: Kernel[Output], *args: Array
) -> tuple[Output, BoolScalar]:
    """Compute the output of `kernel` from the reduced system, and whether it is accurate.

    `run_reduced(system, kernel, *args)` runs a kernel on the reduced system.
    """
    return kernel.run_reduced(run_reduced, _reduce_observations(system), *args)
