"""The smoothed means as the solution of a linear system, which gives them fast derivatives.

With r and u the gradients of the log-likelihood in each step's two biases, the means z obey

    r[t] - A' r[t + 1] - C' u[t] = w[t]
    z[t] - A z[t - 1] - Q r[t] = b
    - C z[t] - R u[t] = d - y[t]

for w = 0. The system is symmetric, and each derivative is one more solve, with other right-hand
sides. A nonzero w is an exponential *tilt*: it multiplies the density by exp(w . z). The filter
propagates that factor in its components, and never as a shift of the mean, which a vague prior
would make huge.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds.inference.kalman import augmentation, forward, regularisation
from jaxlds.inference.kalman.forward import FilterStep
from jaxlds.inference.kalman.smoother import BackwardConditional
from jaxlds.inference.kalman.steady_state import CovariancePart
from jaxlds.inference.kalman.system import System, UpdateForm, align_rows
from jaxlds.inference.kalman.update import Adjoint, UpdateRecord
from jaxlds.linalg import matrices, summation, triangular, ud_factor
from jaxlds.typing import Array


class _Unknowns(NamedTuple):
    """The unknowns of the linear system; or, in the same order, its right-hand sides."""

    z: Float[Array, "T n"]
    r: Float[Array, "T n"]  # Row 0 belongs to the initial state.
    u: Float[Array, "T m"]


class _StepRecord(NamedTuple):
    conditional: BackwardConditional
    residual_mean: Float[Array, " n"]  # Of the conditional's residual, under the tilt.
    update: UpdateRecord  # With the gradient in each innovation in place of that innovation.
    response: Float[Array, "n n"]  # Of the next predicted components to the filtered ones.
    whitener: Float[Array, "n n"]  # Maps the predicted state to its components.
    tilt: Float[Array, " n"]  # Of this step alone, on the filtered components.


class _BackwardCarry(NamedTuple):
    """The solution at the next step. See `BackwardConditional`."""

    offset: Float[Array, " n"]
    mean: Float[Array, " n"]  # Of its filtered components.
    posterior_loadings: Float[Array, "n n"]
    gradient: Float[Array, " n"]  # With respect to its predicted components.


def _compute_tilts(step: FilterStep) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Return this step's tilt and the sum of all tilts so far, on the filtered components.

    The accumulator is the sum of the earlier tilts, on the predicted components.
    """
    tilt = step.filtered.factor.unit_upper @ step.fields["tilt"]
    _, posterior_loadings = step.update.compute_loadings()
    return tilt, tilt + posterior_loadings @ step.accumulator


def _record_step(step: FilterStep, system: System) -> _StepRecord:
    conditional = BackwardConditional.from_step(step, system.tolerances)
    tilt, total_tilt = _compute_tilts(step)
    component_gain, _ = step.update.compute_loadings()
    gradients = step.update.innovation * step.update.precision - component_gain @ step.accumulator
    is_joint = system.choose_form() is UpdateForm.JOINT
    compute_whitener = triangular.invert_transposed if is_joint else ud_factor.compute_whitener
    return _StepRecord(
        conditional,
        jnp.where(
            conditional.has_later_data,
            conditional.residual_cov @ total_tilt,
            step.filtered.factor.diagonal * total_tilt,
        ),
        step.update._replace(innovation=gradients, precision=jnp.ones_like(gradients)),
        step.transition.compute_response(),
        compute_whitener(step.predicted.factor.unit_upper),
        tilt,
    )


def _solve_step(later: _BackwardCarry, step: _StepRecord) -> tuple[_BackwardCarry, _Unknowns]:
    conditional, filtered = step.conditional, step.conditional.filtered
    next_mean = later.offset + later.mean @ matrices.assume_unit_upper(later.posterior_loadings)
    mean = jnp.where(conditional.has_later_data, next_mean @ conditional.backward_gain, 0)
    mean += step.residual_mean
    gradient = jnp.where(conditional.has_later_data, later.gradient @ step.response, 0) + step.tilt
    adjoint = Adjoint(gradient, jnp.zeros_like(later.posterior_loadings))
    adjoints = step.update.backpropagate(adjoint, None, filtered.factor)
    gradient = adjoints.state.gradient
    z = filtered.mean + mean @ filtered.factor.unit_upper
    carry = _BackwardCarry(conditional.offset, mean, conditional.posterior_loadings, gradient)
    return carry, _Unknowns(z, gradient @ step.whitener, adjoints.noise.gradient)


def _solve_tilted(system: System) -> _Unknowns:
    """Smooth a system that has the varying field "tilt"."""

    def propagate_tilt(_: Array, step: FilterStep) -> Array:
        _, total_tilt = _compute_tilts(step)
        return step.transition.compute_reversal(system.tolerances).backward_gain @ total_tilt

    kalman = forward.KalmanFilter(system, system.choose_form(), is_reversible=True)
    tilts = system.varying["tilt"]
    length = jnp.maximum(kalman.observed_length, summation.count_observed_length(abs(tilts) > 0))
    zeros = jnp.zeros_like(tilts[0])
    _, records = kalman.scan(
        functools.partial(_record_step, system=system),
        kalman.initial_carry._replace(accumulator=zeros),
        kalman.varying | {"has_later_data": system.find_later_data(length)},
        is_compact=True,
        accumulate=propagate_tilt,
    )
    initial = _BackwardCarry(zeros, zeros, jnp.outer(zeros, zeros), zeros)
    part = CovariancePart(lambda carry: carry.posterior_loadings, lambda _: 0)
    return forward.scan_steps(system, _solve_step, initial, records, part, reverse=True)[1]


def _multiply_rows(
    matrix: Float[Array, "... rows columns"], vectors: Float[Array, "T columns"]
) -> Float[Array, "T rows"]:
    """Multiply each of `vectors` by a fixed matrix, or by the matrix of its step."""
    return vectors @ matrix.T if matrix.ndim == 2 else (matrix * vectors[:, None]).sum(2)


class _LinearSystem:
    """The equations of the module's docstring.

    A missing value has no u and a diffuse state has no r, so the identity replaces their equations.
    """

    def __init__(self, system: System):
        self.system, self.fields = system, system.fixed | system.varying
        self.observed_mask = ~jnp.isnan(system.varying["y"])
        self.is_proper = np.ones((system.length, system.state_count), bool)
        self.is_proper[0, list(system.structure.diffuse_states)] = False

    def _multiply_cov(self, path: str, vectors: Array) -> Array:
        cov = self.fields[path]
        if self.system.is_diagonal(path):
            return cov * vectors
        return _multiply_rows((cov + cov.mT) / 2, vectors)

    def _stack_by_target(self, initial: Float[Array, "1 n"], outgoing: Array) -> Array:
        """Index terms by their target state. Row t of `outgoing` leads out of state t."""
        return jnp.concatenate([initial, jnp.broadcast_to(outgoing, self.is_proper.shape)[:-1]])

    def build_right_sides(self) -> _Unknowns:
        fields = self.fields
        return _Unknowns(
            jnp.zeros(self.is_proper.shape, self.system.dtype),
            self._stack_by_target(fields["initial.mean"][None], fields["dynamics.bias"]),
            jnp.where(self.observed_mask, fields["emission.bias"] - fields["y"], 0),
        )

    def apply(self, x: _Unknowns) -> _Unknowns:
        """Compute the left-hand sides."""
        transition, emission = self.fields["dynamics.weights"], self.fields["emission.weights"]
        r, u = jnp.where(self.is_proper, x.r, 0), jnp.where(self.observed_mask, x.u, 0)
        next_r = align_rows("dynamics", r)
        next_states = _multiply_rows(transition, x.z) + self._multiply_cov("dynamics.cov", next_r)
        states = self._stack_by_target(self._multiply_cov("initial.cov", r[:1]), next_states)
        negated_y = -_multiply_rows(emission, x.z) - self._multiply_cov("emission.cov", u)
        return _Unknowns(
            r - _multiply_rows(transition.mT, next_r) - _multiply_rows(emission.mT, u),
            jnp.where(self.is_proper, x.z - states, x.r),
            jnp.where(self.observed_mask, negated_y, x.u),
        )

    def solve(self, right_sides: _Unknowns) -> _Unknowns:
        """Solve by smoothing a system whose tilts, biases and data are the right-hand sides."""
        tilts, biases, negated_y = right_sides
        fixed, varying = dict(self.system.fixed), dict(self.system.varying)
        fixed.pop("dynamics.bias", None)
        varying.pop("emission.bias", None)
        fixed |= {"initial.mean": biases[0], "emission.bias": jnp.zeros_like(varying["y"][0])}
        varying |= {
            "dynamics.bias": align_rows("dynamics", biases),
            "tilt": tilts,
            "y": jnp.where(self.observed_mask, -negated_y, jnp.nan),
        }
        z, r, u = self.system._replace(fixed=fixed, varying=varying).run(_solve_tilted)
        r, u = jnp.where(self.is_proper, r, biases), jnp.where(self.observed_mask, u, negated_y)
        return _Unknowns(z, r, u)


def solve_smoothed_means(system: System) -> Float[Array, "T n"]:
    """Compute the smoothed means, with exact derivatives of all orders, for diffuse states too."""
    system = regularisation.regularise(system, may_widen=True)
    if system.needs_augmentation:
        system, _ = augmentation.replace_prior(system)
    equations, n = _LinearSystem(system), system.state_count

    # The unknowns are one array: JAX 0.10 cannot transpose a solve that perturbs only some leaves.
    def split_unknowns(stacked: Array) -> _Unknowns:
        return _Unknowns(*jnp.split(stacked, [n, 2 * n], 1))

    solution = lax.custom_linear_solve(
        lambda stacked: jnp.hstack(equations.apply(split_unknowns(stacked))),
        jnp.hstack(equations.build_right_sides()),
        lambda _, stacked: jnp.hstack(equations.solve(split_unknowns(stacked))),
        symmetric=True,
    )
    return split_unknowns(solution).z
