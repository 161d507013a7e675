"""The fit loop, which schedules a batch of runs over a fixed number of slots.

Each iteration advances the run in every slot by one evaluation. A run that ends releases its slot
to the next waiting run, so the time of a batch depends on its total work, not on its slowest run.

The functions here take a batched `Objective`. Its `parameterization` has a leading axis of runs.
Its data and `fit_indices` have a leading axis of fits, and each fit has the same number of
consecutive runs: one from the user's model, and one for each restart.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxlds import backend
from jaxlds.backend import sharding
from jaxlds.inference.problem import Problem
from jaxlds.models.model import Model
from jaxlds.optimize import fit_state
from jaxlds.optimize.convergence import NEGLIGIBLE_IMPROVEMENT, Tolerance
from jaxlds.optimize.fit_state import FitState, RunOutcome
from jaxlds.optimize.input_basis import InputBasis
from jaxlds.optimize.learner import Learner
from jaxlds.optimize.objective import Objective
from jaxlds.optimize.packing import PackedTree, pack_tree
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import Point
from jaxlds.optimize.result import Fit
from jaxlds.optimize.status import RUNNING, Status, has_no_estimates, has_regular_estimates
from jaxlds.optimize.tree_ops import select_tree
from jaxlds.typing import Array, BoolScalar, IntScalar, Scalar, Tree

_SlotIndices = Int[Array, "slots"]


class SchedulerState(NamedTuple):
    """The complete state of the loop, which can stop after any iteration and resume later.

    Attributes:
        run_indices: The run in each slot. The index of an idle slot is out of range.
        slots: The state of each slot. A status other than `RUNNING` marks it as uninitialised.
        next_run_index: The first run that has not had a slot.
        is_running: Whether any run has not ended.
        outcomes: The outcome of each run so far.
        history: The objective of each run after each step.
    """

    run_indices: Int[Array, "slots"]
    slots: FitState
    next_run_index: IntScalar
    is_running: BoolScalar
    outcomes: PackedTree[RunOutcome]
    history: Float[Array, "runs history"]


class Solution(NamedTuple):
    """The final point of each fit, in the coordinates of its best run."""

    parameterization: Parameterization
    point: Point


def _count_runs(objectives: Objective) -> int:
    return len(jax.tree.leaves(objectives.parameterization)[0])


def _count_runs_per_fit(objectives: Objective) -> int:
    return _count_runs(objectives) // len(objectives.observation_count)


def _take_rows(tree: Tree, indices: Int[Array, "rows"]) -> Tree:
    return jax.tree.map(lambda x: x.at[indices].get(mode="clip"), tree)


def _select_runs(objectives: Objective, run_indices: _SlotIndices) -> Objective:
    """Gather one objective for each of `run_indices`, each with its own random draws."""
    assert objectives.fit_indices is not None
    runs_per_fit = _count_runs_per_fit(objectives)
    fit_rows, restart_indices = divmod(run_indices, runs_per_fit)
    return dataclasses.replace(
        objectives,
        parameterization=_take_rows(objectives.parameterization, run_indices),
        problems=_take_rows(objectives.problems, fit_rows),
        observation_count=_take_rows(objectives.observation_count, fit_rows),
        input_basis=_take_rows(objectives.input_basis, fit_rows),
        method=jax.vmap(objectives.method.for_sequence)(
            _take_rows(objectives.fit_indices, fit_rows) * runs_per_fit + restart_indices
        ),
        fit_indices=None,
    )


def _allocate_rows(shapes: Tree, row_count: int) -> Tree:
    return jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape[1:]), x.dtype), shapes)


def init_scheduler(objectives: Objective, learner: Learner, history_length: int) -> SchedulerState:
    """Create the state before the first iteration, with enough slots to occupy the device."""
    run_count = _count_runs(objectives)
    slot_count = min(run_count, backend.count_parallel_sequences())
    run_indices = jnp.arange(slot_count, dtype=jnp.int32)
    shapes = jax.eval_shape(
        jax.vmap(lambda objective: fit_state.init_run(objective, learner)),
        _select_runs(objectives, run_indices),
    )
    outcomes = _allocate_rows(shapes.outcome, run_count)
    nans = outcomes.value + jnp.nan
    outcomes = outcomes._replace(value=nans, log_likelihood=nans, status=outcomes.status + RUNNING)
    return SchedulerState(
        run_indices=run_indices,
        slots=_allocate_rows(shapes, slot_count),
        next_run_index=jnp.int32(slot_count),
        is_running=jnp.bool(True),
        outcomes=pack_tree(outcomes, 1),
        history=jnp.zeros((run_count, history_length), nans.dtype),
    )


def _mask_idle_observations(objectives: Objective, is_idle: Bool[Array, "slots"]) -> Objective:
    """Mark all observations in idle slots as missing, so that their filters take no time."""

    def mask_problem(problem: Problem) -> Problem:
        mask = is_idle.reshape(-1, *[1] * (problem.y.ndim - 1))
        return dataclasses.replace(problem, y=jnp.where(mask, jnp.nan, problem.y))

    return dataclasses.replace(objectives, problems=tuple(map(mask_problem, objectives.problems)))


def _advance_slot(
    learner: Learner, max_steps: int, tol: Tolerance, state: FitState, objective: Objective
) -> tuple[FitState, PackedTree[RunOutcome]]:
    """Advance the run in one slot, after initialising the slot if the run is new."""
    if isinstance(packed := objective.parameterization, PackedTree):
        objective = dataclasses.replace(objective, parameterization=packed.unpack())
    is_initialized = state.outcome.status == RUNNING
    state = select_tree(is_initialized, state, fit_state.init_run(objective, learner))
    state = fit_state.advance_run(state, objective, learner, max_steps, tol)
    return state, pack_tree(state.outcome, 0)


def _assign_slots(
    run_count: int, run_indices: _SlotIndices, status: _SlotIndices, next_run_index: IntScalar
) -> tuple[_SlotIndices, _SlotIndices, IntScalar, BoolScalar]:
    """Give the free slots to waiting runs. Return the last three arguments and `is_running`."""
    is_free = (status != RUNNING) | (run_indices >= run_count)
    waiting_indices = next_run_index + jnp.cumsum(is_free, dtype=jnp.int32) - 1
    run_indices = jnp.where(is_free, waiting_indices, run_indices)
    next_run_index = jnp.minimum(next_run_index + is_free.sum(dtype=jnp.int32), run_count)
    status = jnp.where(is_free, 0, status)
    return run_indices, status, next_run_index, (run_indices < run_count).any()


def _run_iteration(
    state: SchedulerState,
    slot_objectives: Objective,
    learner: Learner,
    max_steps: int,
    tol: Tolerance,
) -> SchedulerState:
    """Advance every slot, store the outcomes, and reassign the slots whose runs have ended."""
    run_count, run_indices = len(state.history), state.run_indices
    if run_count > 1 and slot_objectives.method.SKIPS_PADDING:
        slot_objectives = _mask_idle_observations(slot_objectives, run_indices >= run_count)
    advance_slot = functools.partial(_advance_slot, learner, max_steps, tol)
    slots, packed_outcomes = jax.vmap(functools.partial(backend.fuse_operations, advance_slot))(
        state.slots, slot_objectives
    )
    outcome = slots.outcome
    history = state.history.at[run_indices, outcome.step_count].set(outcome.value, mode="drop")
    outcomes = jax.tree.map(
        lambda old, new: old.at[run_indices].set(new, mode="drop"), state.outcomes, packed_outcomes
    )
    assign_slots = functools.partial(_assign_slots, run_count)
    run_indices, status, next_run_index, is_running = backend.fuse_operations(
        assign_slots, run_indices, outcome.status, state.next_run_index
    )
    slots = slots._replace(outcome=outcome._replace(status=status))
    return SchedulerState(run_indices, slots, next_run_index, is_running, outcomes, history)


def run_iterations(
    objectives: Objective,
    learner: Learner,
    state: SchedulerState,
    max_steps: int,
    tol: Tolerance,
    iteration_count: IntScalar | None = None,
) -> SchedulerState:
    """Iterate until all runs have ended, or at most `iteration_count` times.

    A run converges when its predicted improvement is at most `tol` nats. If `tol` is 0, it takes
    `max_steps` steps.
    """
    slot_count = len(state.run_indices)
    has_waiting_runs = slot_count < _count_runs(objectives)
    if has_waiting_runs:  # Each iteration gathers objectives, which is faster from few arrays.
        packed = pack_tree(objectives.parameterization, 1)
        objectives = dataclasses.replace(objectives, parameterization=packed)  # type: ignore[arg-type]
    else:
        objectives = _select_runs(objectives, jnp.arange(slot_count, dtype=jnp.int32))

    def iterate(carry: tuple[SchedulerState, Array]) -> tuple[SchedulerState, Array]:
        state, iteration = carry
        selected = _select_runs(objectives, state.run_indices) if has_waiting_runs else objectives
        return _run_iteration(state, selected, learner, max_steps, tol), iteration + 1

    def should_continue(carry: tuple[SchedulerState, Array]) -> Array:
        state, iteration = carry
        return state.is_running & (iteration_count is None or iteration < iteration_count)

    state, _ = lax.while_loop(should_continue, iterate, sharding.attach_mesh((state, jnp.int32(0))))
    return state


def select_best_runs(outcomes: RunOutcome, runs_per_fit: int) -> Int[Array, "fits"]:
    """Return the index of the run with the highest value in each fit.

    A degenerate run is selected only if no run has regular estimates. A converged run is preferred
    to one that is higher by less than `NEGLIGIBLE_IMPROVEMENT`.
    """
    values, status = (x.reshape(-1, runs_per_fit) for x in (outcomes.value, outcomes.status))
    is_usable = jnp.isfinite(values) & ~has_no_estimates(status)
    is_regular = is_usable & has_regular_estimates(status)
    is_candidate = jnp.where(is_regular.any(1, keepdims=True), is_regular, is_usable)
    values = jnp.where(status == Status.CONVERGED, values + NEGLIGIBLE_IMPROVEMENT, values)
    restart_indices = jnp.where(is_candidate, values, -jnp.inf).argmax(1)
    return restart_indices + runs_per_fit * jnp.arange(len(restart_indices))


def _build_final_model(
    parameterization: Parameterization, point: Point, is_unevaluated: BoolScalar
) -> Model:
    return select_tree(is_unevaluated, parameterization.model, parameterization.build(point))


def _discard_estimates(
    model: Model, log_likelihood: Scalar, status: IntScalar
) -> tuple[Model, Scalar]:
    """Set the free parameters and the log-likelihood to NaN if `status` has no estimates.

    The log-likelihood of a fit without data stays zero.
    """
    is_invalid, arrays = has_no_estimates(status), model.get_arrays()
    masks = {path: mask for path in arrays if (mask := model.free_entries(path)).any()}
    updates = {
        path: jnp.where(is_invalid & mask, jnp.nan, arrays[path]) for path, mask in masks.items()
    }
    is_undefined = is_invalid & (status != Status.NO_DATA)
    return model.with_arrays(updates), jnp.where(is_undefined, jnp.nan, log_likelihood)


def _fill_history(
    history: Float[Array, "fits history"], steps: Int[Array, "fits"], value: Float[Array, "fits"]
) -> Float[Array, "fits history"]:
    """Write the final `value` to the entries from `steps` on, and always to the last entry."""
    length = history.shape[1]
    is_earlier_step = jnp.arange(length) < jnp.minimum(steps, length - 1)[:, None]
    return jnp.where(is_earlier_step, history, value[:, None])


def collect_results(
    objectives: Objective, packed_outcomes: PackedTree[RunOutcome], history: Float[Array, "runs _"]
) -> tuple[Fit, Solution]:
    """Build the result of each fit from its best run, even if some runs have not ended."""
    outcomes, parameterization = packed_outcomes.unpack(), objectives.parameterization
    runs_per_fit = _count_runs_per_fit(objectives)
    is_interrupted = (outcomes.status == RUNNING).reshape(-1, runs_per_fit).any(1)
    if runs_per_fit > 1:
        best_indices = select_best_runs(outcomes, runs_per_fit)
        outcomes, history, parameterization = jax.tree.map(
            lambda x: x[best_indices], (outcomes, history, parameterization)
        )
    status = jnp.where(is_interrupted, jnp.int32(Status.INTERRUPTED), outcomes.status)
    # The count is -1 if the interrupt came before a perturbed initial point was evaluated.
    steps = jnp.maximum(outcomes.step_count, 0)
    is_unevaluated = is_interrupted & ~jnp.isfinite(outcomes.value)
    model = jax.vmap(_build_final_model)(parameterization, outcomes.point, is_unevaluated)
    history = _fill_history(history, steps, outcomes.value)

    log_likelihood = outcomes.log_likelihood
    if objectives.batch_size:  # The outcome holds only the estimate from one minibatch.
        first_run = _select_runs(objectives, jnp.zeros(1, int))
        log_likelihood = jax.vmap(Objective.compute_log_likelihood)(first_run, model)
    if (basis := objectives.input_basis) is not None:
        has_failed = ~jax.vmap(InputBasis.is_restorable)(basis, model) & ~has_no_estimates(status)
        status = jnp.where(has_failed, jnp.int32(Status.FAILED), status)
        model = jax.vmap(InputBasis.restore_model)(basis, model)
    model, log_likelihood = jax.vmap(_discard_estimates)(model, log_likelihood, status)
    fit = Fit(
        model=model,
        log_likelihood=log_likelihood,
        history=history,
        steps=steps,
        status_code=status,
        at_boundary=outcomes.at_boundary,
        occupancy=outcomes.occupancy,
        prior=objectives.prior,
        likelihood_kind=objectives.method.KIND,
    )
    return fit, Solution(parameterization, outcomes.point)
