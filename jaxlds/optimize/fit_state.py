"""One run: the optimisation of one objective from one initial point.

Each iteration evaluates the objective once. Most iterations are steps of the learner. The others
perturb a symmetric initial point (`symmetry`) or check a stationary point (`second_order`); they do
not count as steps, and do not change the outcome.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.optimize import convergence, minibatch, second_order, stochastic, symmetry
from jaxlds.optimize.convergence import (
    NEGLIGIBLE_IMPROVEMENT,
    ProgressRecord,
    TerminationFlags,
    Tolerance,
)
from jaxlds.optimize.learner import Learner, Proposal
from jaxlds.optimize.minibatch import MinibatchWindow
from jaxlds.optimize.noise_floor import is_at_noise_floor
from jaxlds.optimize.objective import Evaluation, Memory, Objective
from jaxlds.optimize.point import FlatPoint, Point
from jaxlds.optimize.status import RUNNING, Status
from jaxlds.optimize.stochastic import MonteCarloWindow
from jaxlds.optimize.tree_ops import flatten_tree, select_tree, unflatten_like
from jaxlds.typing import Array, BoolScalar, IntScalar, PyTree, Scalar

_MAX_PERTURBATIONS = 5


class RunOutcome(NamedTuple):
    """The current estimate of a run, with the fields that `Fit` reports about it."""

    point: Point
    value: Scalar
    log_likelihood: Scalar
    at_boundary: dict[str, Bool[Array, "..."]]
    occupancy: Float[Array, "..."] | None
    step_count: IntScalar  # -1 until the initial point is evaluated.
    status: IntScalar


class FitState(NamedTuple):
    """The state of one run.

    Attributes:
        outcome: The last accepted point, and the status.
        trial_point: The point to evaluate next.
        learner_state: The state of the learner.
        predicted_improvement: The predicted improvement at `outcome.point`.
        is_degenerate: Whether the observation noise is at its floor there.
        progress: The last step that made progress.
        memory: The `memory` argument of the next evaluation.
        window: The state of the convergence test for a noisy objective; otherwise None.
        perturbation_count: The number of perturbations of the initial point so far; None if the
            objective has no saddle points.
        check: The state of the second-order check; None if the objective has no saddle points or
            is noisy.
        pending_status: The status with which the run ends unless the check finds a higher point.
    """

    outcome: RunOutcome
    trial_point: Point
    learner_state: PyTree
    predicted_improvement: Scalar
    is_degenerate: BoolScalar
    progress: ProgressRecord
    memory: Memory
    window: MinibatchWindow | MonteCarloWindow | None
    perturbation_count: IntScalar | None = None
    check: second_order.CheckState | None = None
    pending_status: IntScalar | None = None


def init_run(objective: Objective, learner: Learner) -> FitState:
    """Create the state of a run whose initial point has not been evaluated."""
    parameterization, point = objective.parameterization, objective.get_initial_point()
    nan = jnp.full((), jnp.nan, objective.y.dtype)
    at_boundary = jax.tree.map(lambda x: jnp.zeros(x.shape, bool), point)
    regime_shape = tuple(get_abstract_blocks(parameterization.model).regimes.values())
    occupancy = jnp.full(regime_shape, nan) if regime_shape else None
    init_window = minibatch.init_window if objective.batch_size else stochastic.init_window
    can_have_saddles = objective.can_have_saddles()
    needs_check = can_have_saddles and not objective.is_noisy
    outcome = RunOutcome(point, nan, nan, at_boundary, occupancy, jnp.int32(-1), jnp.int32(RUNNING))
    return FitState(
        outcome=outcome,
        trial_point=point,
        learner_state=learner.init(objective),
        predicted_improvement=nan,
        is_degenerate=jnp.zeros((), bool),
        progress=ProgressRecord(nan, nan, jnp.int32(0)),
        memory=objective.init_memory(),
        window=init_window(point) if objective.is_noisy else None,
        perturbation_count=jnp.int32(0) if can_have_saddles else None,
        check=second_order.init_state(parameterization) if needs_check else None,
        pending_status=jnp.int32(RUNNING) if needs_check else None,
    )


def advance_run(
    state: FitState, objective: Objective, learner: Learner, max_steps: int, tol: Tolerance
) -> FitState:
    """Evaluate `state.trial_point`, update the outcome, and choose the next trial point."""
    epoch_length = objective.epoch_length
    if isinstance(state.window, MinibatchWindow):
        objective = objective.select_minibatch(state.outcome.step_count + 1)
        evaluation = objective.evaluate(state.trial_point, state.memory, state.window.learning_rate)
    else:
        evaluation = objective.evaluate(state.trial_point, state.memory)
    next_state = _take_step(state, objective, learner, evaluation, max_steps, tol, epoch_length)
    if state.perturbation_count is None:
        return next_state

    is_enabled = (tol > 0) & (max_steps > 0)
    is_perturbed, restart_point = _break_symmetry(state, objective, evaluation, is_enabled)
    must_resume: Array | bool = False
    if state.check is not None:
        next_state, must_resume, best_point = _check_maximum(
            state, next_state, objective, evaluation, tol
        )
        restart_point = jnp.where(is_perturbed, restart_point, best_point)
    perturbed_state = state._replace(perturbation_count=state.perturbation_count + 1)
    next_state = select_tree(is_perturbed, perturbed_state, next_state)
    restarted_state = _restart_learner(
        next_state, objective, learner, unflatten_like(evaluation.point, restart_point)
    )
    return select_tree(is_perturbed | must_resume, restarted_state, next_state)


def _take_step(
    state: FitState,
    objective: Objective,
    learner: Learner,
    evaluation: Evaluation,
    max_steps: int,
    tol: Tolerance,
    epoch_length: int,
) -> FitState:
    """Pass `evaluation` to the learner, and apply the termination tests to the result."""
    step_count = state.outcome.step_count + 1
    proposal = learner.step(state.learner_state, objective, evaluation)
    is_first_step = step_count == 0
    has_failed = (proposal.is_accepted | is_first_step) & ~jnp.isfinite(evaluation.value)
    is_valid_step = proposal.is_accepted & ~has_failed
    state = select_tree(
        is_valid_step | is_first_step, _accept_point(state, objective, evaluation, proposal), state
    )
    outcome, window, predicted_improvement = (
        state.outcome,
        state.window,
        state.predicted_improvement,
    )
    progress = convergence.update_progress(
        state.progress, outcome.value, predicted_improvement, evaluation.roundoff, is_first_step
    )

    memory = select_tree(proposal.is_accepted, evaluation.memory, state.memory)
    is_stalled = jnp.zeros((), bool)
    if isinstance(window, MinibatchWindow):
        window, is_converged = minibatch.check_convergence(
            window, evaluation, is_valid_step, epoch_length, tol
        )
        is_converged &= tol > 0
        outcome = select_tree(is_converged, outcome._replace(point=window.means.point), outcome)
    elif isinstance(window, MonteCarloWindow):
        window, is_converged = stochastic.check_convergence(
            window, evaluation, proposal.is_accepted
        )
        is_converged &= tol > 0
        memory = (
            evaluation.memory
        )  # It seeds the random draws, which must differ after a rejection.
    else:
        is_converged, is_stalled = convergence.check_convergence(
            progress, predicted_improvement, learner.is_monotone(proposal.state), tol
        )

    flags = TerminationFlags(
        has_failed, state.is_degenerate, is_converged, is_stalled, step_count >= max_steps
    )
    status = convergence.determine_status(objective, flags, outcome.occupancy)
    return state._replace(
        outcome=outcome._replace(step_count=step_count, status=status),
        trial_point=proposal.trial_point,
        learner_state=proposal.state,
        progress=progress,
        memory=memory,
        window=window,
    )


def _accept_point(
    state: FitState, objective: Objective, evaluation: Evaluation, proposal: Proposal
) -> FitState:
    """Make the evaluated point the current estimate."""
    statistics, preconditioner = evaluation.statistics, evaluation.preconditioner
    return state._replace(
        outcome=state.outcome._replace(
            point=evaluation.point,
            value=evaluation.value,
            log_likelihood=statistics.log_likelihood,
            at_boundary=preconditioner.at_boundary,
            occupancy=statistics.occupancy,
        ),
        check=None if state.check is None else second_order.set_center(state.check, evaluation),
        predicted_improvement=jnp.maximum(
            preconditioner.predicted_improvement, proposal.predicted_improvement
        ),
        is_degenerate=is_at_noise_floor(
            objective.parameterization, objective.problems, objective.method, statistics
        ),
    )


def _restart_learner(
    state: FitState, objective: Objective, learner: Learner, point: Point
) -> FitState:
    """Reset the learner, so that it begins again at `point`."""
    parameterization = dataclasses.replace(objective.parameterization, initial_point=point)
    learner_state = learner.init(dataclasses.replace(objective, parameterization=parameterization))
    progress = state.progress._replace(stalled_step_count=jnp.int32(0))
    return state._replace(trial_point=point, learner_state=learner_state, progress=progress)


def _break_symmetry(
    state: FitState, objective: Objective, evaluation: Evaluation, is_enabled: BoolScalar | bool
) -> tuple[BoolScalar, FlatPoint]:
    """Return whether to replace the initial point by a perturbed one, and that point.

    If the objective at a perturbed point is not finite, the perturbation is divided by 4.
    """
    count = state.perturbation_count
    assert count is not None
    initial_point = flatten_tree(objective.get_initial_point())
    point = flatten_tree(evaluation.point)
    step = symmetry.compute_perturbation(
        objective.parameterization, evaluation, objective.observation_count
    )
    step = jnp.where(count == 0, step, (point - initial_point) / 4)
    is_finite = jnp.isfinite(evaluation.value)
    is_needed = jnp.where(count == 0, is_finite, ~is_finite & (count < _MAX_PERTURBATIONS))
    is_perturbed = is_enabled & is_needed & (step != 0).any() & (state.outcome.step_count < 0)
    return is_perturbed, initial_point + step


def _check_maximum(
    previous_state: FitState,
    next_state: FitState,
    objective: Objective,
    evaluation: Evaluation,
    tol: Tolerance,
) -> tuple[FitState, BoolScalar, FlatPoint]:
    """Keep a converged or stalled run going until `second_order` has checked its point.

    During the check, the learner's step from `previous_state` to `next_state` is discarded.

    Returns:
        The state, whether the learner must resume, and the point from which it resumes.
    """
    assert previous_state.check is not None
    is_checking, status = previous_state.check.direction_index >= 0, next_state.outcome.status
    is_stationary = (status == Status.CONVERGED) | (status == Status.STALLED)
    state = select_tree(is_checking, previous_state, next_state._replace(pending_status=status))
    assert state.check is not None and state.pending_status is not None

    roundoff = objective.compute_roundoff(state.outcome.value)
    threshold = jnp.maximum(jnp.maximum(tol, NEGLIGIBLE_IMPROVEMENT), 4 * roundoff)
    threshold = threshold.astype(roundoff.dtype)
    improvement = evaluation.value - state.outcome.value
    check, has_ended = second_order.advance_check(
        state.check, objective.parameterization, evaluation, improvement, threshold
    )
    is_active = is_checking | is_stationary
    must_resume = is_active & has_ended & (check.best_improvement > threshold)
    status = jnp.where(has_ended & ~must_resume, state.pending_status, RUNNING)
    trial_point = unflatten_like(evaluation.point, check.center + check.step)
    best_point = check.center + check.best_step
    check = select_tree(must_resume, second_order.init_state(objective.parameterization), check)
    checking_state = state._replace(
        outcome=state.outcome._replace(status=status), trial_point=trial_point, check=check
    )
    return select_tree(is_active, checking_state, state), must_resume, best_point
