"""The boundary conditions with which a kernel runs on one segment of a sequence."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.inference.kalman import update
from jaxlds.inference.kalman.update import GaussianState, Observation, SequentialUpdate
from jaxlds.linalg import ud_factor
from jaxlds.linalg.matrices import get_diagonal
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import Tolerances, UDFactor
from jaxlds.typing import Array, BoolScalar, IntScalar


def as_observation(evidence: UDFactor) -> Observation:
    """Convert `evidence` on a state x to n independent channels with the same likelihood.

    The deviance of `evidence` is `sum(diagonal * (unit_upper @ (x, -1)) ** 2)`, up to a constant.
    """
    upper, variances = evidence.unit_upper[:-1], safe_reciprocal(evidence.diagonal[:-1])
    return Observation(upper[:, :-1], 0, variances, upper[:, -1], variances != 0)


class SegmentBoundary(NamedTuple):
    """A summary of the data before and after a segment."""

    start: GaussianState  # The predicted state at the segment's first step.
    end: GaussianState  # The predicted state at the first step of the next segment.
    evidence: UDFactor | None  # The likelihood of the later data as a function of that state.
    observed_length: IntScalar  # Steps from the segment's start to the sequence's last observation.
    # Of the later data's log-likelihood at `end`. Where it is NaN, it is computed from `evidence`.
    gradient: Float[Array, " n"] | None = None

    def update_on_later_data(
        self, final_state: GaussianState, tolerances: Tolerances
    ) -> tuple[UDFactor, SequentialUpdate]:
        """Condition the state after the segment on all later data, as one measurement update."""
        assert self.evidence is not None
        filtered, _, record = update.update_sequential(
            final_state, as_observation(self.evidence), tolerances
        )
        return filtered.factor, record

    def is_met_by(self, final_state: GaussianState) -> BoolScalar:
        """Return whether `final_state`, from filtering the segment, equals `end` up to rounding."""
        eps = float(jnp.finfo(final_state.mean.dtype).eps)
        tolerance, roundoff = eps**0.6, 64 * eps
        cov = ud_factor.compute_covariance(*final_state.factor)
        expected_cov = ud_factor.compute_covariance(*self.end.factor)
        deviations, level = jnp.sqrt(get_diagonal(cov)), abs(final_state.mean)
        # The state with the largest mean relative to its deviation sets the error of the others.
        floor = roundoff * (level + deviations * (1 + (level * safe_reciprocal(deviations)).max()))
        variances = final_state.factor.diagonal
        differs = abs(final_state.mean - self.end.mean) > tolerance * deviations + floor
        differs |= abs(variances - self.end.factor.diagonal) > tolerance * variances + floor**2
        cov_differs = abs(cov - expected_cov) > tolerance * jnp.outer(deviations, deviations)
        return ~(differs | cov_differs).any()
