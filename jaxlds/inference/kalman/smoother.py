"""The Rauch-Tung-Striebel smoother (Särkkä, 2013, section 8.2), on the filter's components.

In those coordinates each filtered state has mean zero. With the backward gain G and the residual
covariance E of a transition, the smoothed moments of the components are

    mean[t] = G' mean[t + 1],    cov[t] = G' cov[t + 1] G + E

So the recursion inverts no covariance and only adds semidefinite terms.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxlds.inference.kalman import forward, update
from jaxlds.inference.kalman.forward import FilterStep
from jaxlds.inference.kalman.outputs import SmoothedMoments
from jaxlds.inference.kalman.steady_state import CovariancePart
from jaxlds.inference.kalman.system import System
from jaxlds.inference.kalman.update import GaussianState
from jaxlds.linalg import ud_factor
from jaxlds.linalg.matrices import assume_unit_upper, create_diagonal, mirror_upper
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.typing import Array, BoolScalar


class BackwardConditional(NamedTuple):
    """One step of the posterior, as a backward Markov chain over the filter's components.

    The two links of a step are::

        filtered components = backward_gain.T @ next predicted components + residual
        predicted components = offset + posterior_loadings.T @ filtered components
    """

    filtered: GaussianState
    offset: Float[Array, " n"]
    posterior_loadings: Float[Array, "n n"]
    backward_gain: Float[Array, "n n"]
    residual_cov: Float[Array, "n n"]
    diffuse_sample: Float[Array, " n"]  # A generic vector in the residual's diffuse directions.
    has_later_data: BoolScalar

    @staticmethod
    def from_step(step: FilterStep, tolerances: Tolerances) -> "BackwardConditional":
        """Reverse the measurement update and the transition of `step`."""
        return BackwardConditional(
            step.filtered,
            *update.express_predicted(step.update),
            *step.transition.compute_reversal(tolerances),
            step.fields["has_later_data"],
        )


class _SmootherCarry(NamedTuple):
    """The posterior at the next step."""

    mean: Float[Array, " n"]  # Of its predicted components.
    diffuse_sample: Float[Array, " n"] | None  # Likewise; None if no state is diffuse.
    cov: Float[Array, "n n"]  # Of its filtered components.
    posterior_loadings: Float[Array, "n n"]
    unit_upper: Float[Array, "n n"]  # Of its filtered state.


class _SmoothedRow(NamedTuple):
    mean: Float[Array, " n"]
    cov: Float[Array, "n n"]
    cross_cov: Float[Array, "n n"]
    is_undetermined: Bool[Array, " n"] | None


def _smooth_step(
    later: _SmootherCarry, step: BackwardConditional, tolerances: Tolerances
) -> tuple[_SmootherCarry, _SmoothedRow]:
    upper = step.filtered.factor.unit_upper
    variances, filtered_sample = ud_factor.split_diffuse(step.filtered.factor.diagonal, tolerances)
    gain = assume_unit_upper(later.posterior_loadings) @ step.backward_gain
    cross_cov = mirror_upper(later.cov) @ gain
    # After the last observation the filtered moments are final, even if later forecasts overflow.
    mean = jnp.where(step.has_later_data, later.mean @ step.backward_gain, 0)
    cov = gain.T @ cross_cov + step.residual_cov
    cov = mirror_upper(jnp.where(step.has_later_data, cov, create_diagonal(variances)))

    is_undetermined, predicted_sample = None, None
    if later.diffuse_sample is not None:
        sample = later.diffuse_sample @ step.backward_gain + step.diffuse_sample
        sample = jnp.where(step.has_later_data, sample, filtered_sample)
        magnitude = (
            filtered_sample.sum() if tolerances.has_common_unit else filtered_sample @ abs(upper)
        )
        is_undetermined = abs(sample @ upper) > tolerances.diffuse * magnitude
        predicted_sample = sample @ step.posterior_loadings

    row = _SmoothedRow(
        step.filtered.mean + mean @ upper,
        ud_factor.transform_covariance(upper, cov),
        assume_unit_upper(later.unit_upper).T @ (cross_cov @ upper),
        is_undetermined,
    )
    predicted_mean = step.offset + mean @ step.posterior_loadings
    carry = _SmootherCarry(predicted_mean, predicted_sample, cov, step.posterior_loadings, upper)
    return carry, row


def _create_carry(system: System, final_state: GaussianState) -> _SmootherCarry:
    zeros = jnp.zeros((system.state_count,) * 2, system.dtype)
    sample = zeros[0] if system.tolerances.diffuse else None
    if system.boundary is None:
        return _SmootherCarry(zeros[0], sample, zeros, zeros, zeros)
    factor, record = system.boundary.update_on_later_data(final_state, system.tolerances)
    offset, posterior_loadings = update.express_predicted(record)
    cov = create_diagonal(factor.diagonal)
    return _SmootherCarry(offset, sample, cov, posterior_loadings, factor.unit_upper)


def run_smoother(system: System, marks_undetermined: bool) -> SmoothedMoments:
    """Compute the smoothed moments.

    A diffuse state that the data do not determine has infinite covariances. Its mean is NaN if
    `marks_undetermined`, and otherwise one of the solutions.
    """
    tolerances = system.tolerances
    kalman = forward.KalmanFilter(system, system.choose_form(), is_reversible=True)
    final, conditionals = kalman.scan(
        functools.partial(BackwardConditional.from_step, tolerances=tolerances),
        kalman.initial_carry,
        kalman.varying,
        is_compact=True,
    )
    covariance_part = CovariancePart(
        lambda carry: (carry.cov, carry.posterior_loadings, carry.unit_upper),
        lambda part: (forward.compute_covariance_scale(part[0]), 0, 0),
    )
    _, (mean, cov, cross_cov, is_undetermined) = forward.scan_steps(
        system,
        functools.partial(_smooth_step, tolerances=tolerances),
        _create_carry(system, final.state),
        conditionals,
        covariance_part,
        reverse=True,
    )
    if is_undetermined is not None:
        is_next_undetermined = jnp.concatenate([is_undetermined[1:], is_undetermined[-1:]])
        cov = jnp.where(is_undetermined[:, :, None] | is_undetermined[:, None], jnp.inf, cov)
        is_infinite = is_next_undetermined[:, :, None] | is_undetermined[:, None]
        cross_cov = jnp.where(is_infinite, jnp.inf, cross_cov)
        mean = jnp.where(is_undetermined, jnp.nan, mean) if marks_undetermined else mean
    cross_cov = cross_cov[:-1] if system.boundary is None else cross_cov
    return SmoothedMoments(mean, cov, cross_cov, kalman.get_log_likelihood(final))
