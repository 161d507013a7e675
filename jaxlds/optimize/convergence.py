"""The termination tests of a run, and the status that results from them.

`minibatch` and `stochastic` have the convergence tests for noisy objectives.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float, Real

from jaxlds.models.flat_model import count_diffuse_states
from jaxlds.optimize.objective import Objective
from jaxlds.optimize.status import RUNNING, Status, has_no_estimates
from jaxlds.optimize.tree_ops import select_tree
from jaxlds.typing import Array, BoolScalar, IntScalar, Scalar

Tolerance = Real[Array, ""] | float  # In nats. Zero disables the tests of convergence.

# A monotone learner that makes no progress for `MAX_STALLED_STEPS` is limited by rounding error.
# That counts as convergence if at most `NEGLIGIBLE_IMPROVEMENT` nats are predicted.
MAX_STALLED_STEPS = 20
NEGLIGIBLE_IMPROVEMENT = 1e-3
_MIN_OCCUPANCY = 0.01  # A regime with fewer expected time steps is empty.


class ProgressRecord(NamedTuple):
    """The last step that made progress.

    Attributes:
        value: The objective after that step.
        predicted_improvement: The predicted improvement after that step.
        stalled_step_count: The number of steps since then.
    """

    value: Scalar
    predicted_improvement: Scalar
    stalled_step_count: IntScalar


class TerminationFlags(NamedTuple):
    """The results of the tests after one step."""

    has_failed: BoolScalar  # The initial point or an accepted point has no finite value.
    is_degenerate: BoolScalar  # The observation noise is at its floor.
    is_converged: BoolScalar
    is_stalled: BoolScalar
    is_at_step_limit: BoolScalar


def update_progress(
    record: ProgressRecord,
    value: Scalar,
    predicted_improvement: Scalar,
    roundoff: Scalar,
    is_first_step: BoolScalar,
) -> ProgressRecord:
    """Record a step that increases `value` or cuts `predicted_improvement` by 10%, or count it."""
    has_progressed = (
        is_first_step
        | (value > record.value + roundoff)
        | (predicted_improvement < 0.9 * record.predicted_improvement)
    )
    stalled_step_count = jnp.where(has_progressed, 0, record.stalled_step_count + 1)
    return select_tree(
        has_progressed,
        ProgressRecord(value, predicted_improvement, stalled_step_count),
        record._replace(stalled_step_count=stalled_step_count),
    )


def check_convergence(
    record: ProgressRecord, predicted_improvement: Scalar, is_monotone: bool, tol: Tolerance
) -> tuple[BoolScalar, BoolScalar]:
    """Return whether a run on a deterministic objective has converged, and whether it stalled."""
    is_stalled = (tol > 0) & (record.stalled_step_count >= MAX_STALLED_STEPS) & is_monotone
    is_within_tol = (tol > 0) & (predicted_improvement <= tol)
    is_converged = is_within_tol | (is_stalled & (predicted_improvement <= NEGLIGIBLE_IMPROVEMENT))
    return is_converged, is_stalled


def _has_empty_regime(occupancy: Float[Array, "..."] | None) -> BoolScalar | bool:
    """Test the marginal occupancy of each regime of the chain and each mixture component."""
    if occupancy is None:
        return False
    axes = range(occupancy.ndim)
    marginals = [occupancy.sum([other for other in axes if other != axis]) for axis in axes]
    return (jnp.concatenate(marginals) < _MIN_OCCUPANCY).any()


def determine_status(
    objective: Objective, flags: TerminationFlags, occupancy: Float[Array, "..."] | None
) -> IntScalar:
    """Return the `Status` code with which a run ends, or `RUNNING`."""
    parameterization, observation_count = objective.parameterization, objective.observation_count
    # The first condition that holds gives the status. A degenerate run with a noise floor has a
    # bounded likelihood, so it continues until another condition holds.
    conditions = [
        (observation_count == 0, Status.NO_DATA),
        (observation_count <= count_diffuse_states(parameterization.model), Status.UNDETERMINED),
        (flags.has_failed, Status.FAILED),
        (flags.is_degenerate & (not parameterization.floored_paths), Status.DEGENERATE),
        (flags.is_converged, Status.CONVERGED),
        (flags.is_stalled, Status.STALLED),
        (flags.is_at_step_limit, Status.MAX_STEPS),
    ]
    status = jnp.int32(RUNNING)
    for condition, code in reversed(conditions):
        status = jnp.where(condition, jnp.int32(code), status)
    ends_empty = _has_empty_regime(occupancy) & (status != RUNNING) & (status <= Status.STALLED)
    status = jnp.where(ends_empty, jnp.int32(Status.EMPTY_REGIME), status)
    ends_degenerate = flags.is_degenerate & (status != RUNNING) & ~has_no_estimates(status)
    return jnp.where(ends_degenerate, jnp.int32(Status.DEGENERATE), status)
