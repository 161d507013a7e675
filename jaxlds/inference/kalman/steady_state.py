"""A scan over time that stops recomputing covariances once they have converged.

A step is split into its covariance part, which reads only the covariances in the carry and the
inputs that they depend on, and its mean part, which is the rest. The *gains* are the values that
the mean part reads from the covariance part. While those inputs repeat and the covariances have
stopped changing, only the mean part runs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Int

from jaxlds import backend
from jaxlds.backend.stages import Part, StagedJaxpr
from jaxlds.inference.kalman.convergence import ConvergenceState
from jaxlds.linalg.matrices import get_slice, set_row
from jaxlds.typing import Array, IntScalar, PyTree, Tree

_INVARIANT, _COVARIANCE, _MEAN = range(3)  # The levels for `StagedJaxpr`.
_Variable: TypeAlias = Any  # A variable or a literal of the step's jaxpr.


class CovariancePart(NamedTuple):
    """The leaves of a carry that may reach a steady state."""

    select: Callable[[PyTree], PyTree]  # Maps the carry to those leaves.
    # Maps those leaves to the scale of each entry's rounding error. Zero requires equality.
    compute_scale: Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class RunLengthBuffer:
    """A pytree for each time step, in which some leaves are stored once for each run of steps.

    Such a leaf, and the length of the run, are valid at the row where a reader enters the run.
    """

    values: PyTree  # Leaves of shape (T, ...).
    is_per_run: list[bool]  # By leaf.
    run_lengths: Int[Array, " T"]

    @staticmethod
    def create(per_run: PyTree, per_step: PyTree) -> "RunLengthBuffer":
        """Store `(per_run, per_step)` for a forward scan. A run ends where `per_run` changes."""

        def count_repeats(
            carry: tuple[list[Array], Array], row: list[Array]
        ) -> tuple[tuple[list[Array], Array], Array]:
            next_row, next_count = carry
            changes = [(a != b).any() for a, b in zip(row, next_row, strict=True)]
            count = jnp.where(backend.any_in_group(jnp.stack(changes)), 1, next_count + 1)
            return (row, count), count

        leaves = jax.tree.leaves(per_run)
        initial = [leaf[-1] for leaf in leaves], jnp.int32(0)
        _, run_lengths = lax.scan(count_repeats, initial, leaves, reverse=True)
        is_per_run = [True] * len(leaves) + [False] * len(jax.tree.leaves(per_step))
        return RunLengthBuffer((per_run, per_step), is_per_run, run_lengths)


def _write_rows(buffers: list[Array], t: IntScalar, rows: list[Array]) -> list[Array]:
    return [set_row(buffer, row, t) for buffer, row in zip(buffers, rows, strict=True)]


class _Run(NamedTuple):
    """Consecutive steps with the same gains; or buffers with one such run at each first row."""

    length: IntScalar
    gains: list[Array]


class _CovarianceState(NamedTuple):
    input_row: IntScalar  # The row at which the current run of inputs was entered.
    steps_left: IntScalar  # In that run.
    convergence: ConvergenceState
    carry: list[Array]
    run_lengths: Int[Array, " T"]
    outputs: list[Array]  # Those that are stored per run.


class _MeanState(NamedTuple):
    carry: list[Array]
    outputs: list[Array]  # Those that are stored per step.


class _SplitStep:
    """The two parts of a step, as functions that each advance their own state by one run."""

    def __init__(
        self,
        step: Callable[[Tree, PyTree], tuple[Tree, PyTree]],
        initial: Tree,
        xs: RunLengthBuffer,
        part: CovariancePart,
        reverse: bool,
        is_compact: bool,
        stop: IntScalar | None,
    ):
        self.xs, self.part, self.direction = xs, part, -1 if reverse else 1
        self.length = len(xs.run_lengths)
        self.stop = self.length if stop is None else jnp.minimum(stop, self.length)
        self.initial, self.carry_tree = jax.tree.flatten(initial)
        carry_size = len(self.initial)
        index_tree = jax.tree.unflatten(self.carry_tree, range(carry_size))
        self.covariance_indices, self.part_tree = jax.tree.flatten(part.select(index_tree))
        self.mean_indices = [i for i in range(carry_size) if i not in self.covariance_indices]

        levels = [_MEAN if i in self.mean_indices else _COVARIANCE for i in range(carry_size)]
        levels += [_COVARIANCE if is_per_run else _MEAN for is_per_run in xs.is_per_run]
        first_row = jax.tree.map(lambda leaf: leaf[0], xs.values)
        self.stages = stages = StagedJaxpr(step, (initial, first_row), levels)
        input_rows = jax.tree.leaves(xs.values)
        self.input_rows = dict(zip(stages.inputs[carry_size:], input_rows, strict=True))

        outputs = stages.outputs[carry_size:]
        self.is_per_run = [is_compact and stages.get_level(output) < _MEAN for output in outputs]
        flagged_outputs = list(zip(outputs, self.is_per_run, strict=True))
        self.step_outputs = [output for output, is_per_run in flagged_outputs if not is_per_run]
        self.run_outputs = [output for output, is_per_run in flagged_outputs if is_per_run]

        means = [stages.outputs[i] for i in self.mean_indices]
        covariances = [stages.outputs[i] for i in self.covariance_indices]
        self.mean_part = stages.extract_equations(means + self.step_outputs, _MEAN)
        self.gains = [var for var in self.mean_part.inputs if stages.get_level(var) == _COVARIANCE]
        self.covariance_part = stages.extract_equations(
            covariances + self.gains + self.run_outputs, _COVARIANCE
        )
        inputs = dict.fromkeys(self.covariance_part.inputs + self.mean_part.inputs)
        invariants = [var for var in inputs if stages.get_level(var) == _INVARIANT]
        values = stages.extract_equations(invariants, _INVARIANT).evaluate(stages.constants)
        self.invariants = dict(zip(invariants, values, strict=True))

    def allocate_rows(self, variables: list[_Variable]) -> list[Array]:
        return [lax.empty((self.length, *var.aval.shape), var.aval.dtype) for var in variables]

    def _evaluate_part(
        self,
        part: Part,
        gains: dict[_Variable, Array],
        carry_indices: list[int],
        carry: list[Array],
        t: IntScalar,
    ) -> list[Array]:
        carry_variables = [self.stages.inputs[i] for i in carry_indices]
        known = gains | dict(zip(carry_variables, carry, strict=True))
        rows = {
            var: get_slice(self.input_rows[var], t)
            for var in part.inputs
            if var in self.input_rows and var not in known
        }
        return part.evaluate(self.invariants | known | rows)

    def create_states(self) -> tuple[_CovarianceState, _MeanState]:
        covariances = [self.initial[i] for i in self.covariance_indices]
        means, zero = [self.initial[i] for i in self.mean_indices], jnp.int32(0)
        covariance_state = _CovarianceState(
            zero,
            zero,
            ConvergenceState.create(covariances),
            covariances,
            lax.empty((self.length,), jnp.int32),
            self.allocate_rows(self.run_outputs),
        )
        return covariance_state, _MeanState(means, self.allocate_rows(self.step_outputs))

    def advance_covariances(
        self, state: _CovarianceState, t: IntScalar
    ) -> tuple[_CovarianceState, _Run]:
        """Compute the gains at step `t`, and the number of steps for which they hold."""

        def compute_scales(anchor: list[Array]) -> list[Array]:
            covariances = jax.tree.unflatten(self.part_tree, anchor)
            return jax.tree.leaves(self.part.compute_scale(covariances))

        is_new_run = state.steps_left == 0
        input_row = jnp.where(is_new_run, t, state.input_row)
        steps_left = jnp.where(is_new_run, get_slice(self.xs.run_lengths, t), state.steps_left)
        convergence = state.convergence.begin_step(state.carry, is_new_run)
        results = iter(
            self._evaluate_part(
                self.covariance_part, {}, self.covariance_indices, state.carry, input_row
            )
        )
        carry = [next(results) for _ in state.carry]
        gains = [next(results) for _ in self.gains]
        distance = lax.cond(
            steps_left > 1,
            lambda: convergence.measure_distance(carry, compute_scales),
            lambda: jnp.full_like(convergence.max_distance, jnp.inf),
        )
        convergence, skip = convergence.end_step(distance, steps_left - 1, self.length)
        # A scan in the other direction enters the run at its last row.
        run, last_row = _Run(skip + 1, gains), t + self.direction * skip
        state = _CovarianceState(
            input_row,
            steps_left - skip - 1,
            convergence,
            carry,
            set_row(state.run_lengths, run.length, last_row),
            _write_rows(state.outputs, last_row, list(results)),
        )
        return state, run

    def advance_means(self, state: _MeanState, first_row: IntScalar, run: _Run) -> _MeanState:
        """Run the mean part over the steps of `run`."""
        gains = dict(zip(self.gains, run.gains, strict=True))

        def advance(offset: Array, state: _MeanState) -> _MeanState:
            t, size = first_row + self.direction * offset, len(state.carry)
            results = self._evaluate_part(self.mean_part, gains, self.mean_indices, state.carry, t)
            return _MeanState(results[:size], _write_rows(state.outputs, t, results[size:]))

        return lax.fori_loop(jnp.int32(0), run.length, advance, state)

    def loop_over_runs(
        self, body: Callable[[Tree, Array], tuple[Tree, Array]], state: Tree
    ) -> Tree:
        """Iterate `body(state, t)`, which returns the next state and the length of its run."""

        def advance(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
            step_count, state = carry
            t = step_count if self.direction > 0 else self.stop - 1 - step_count
            state, run_length = body(state, t)
            return step_count + run_length, state

        return lax.while_loop(lambda carry: carry[0] < self.stop, advance, (jnp.int32(0), state))[1]

    def collect_results(
        self, covariances: _CovarianceState, means: _MeanState
    ) -> tuple[PyTree, RunLengthBuffer]:
        """Assemble the final carry and the outputs from the final states of both parts."""
        indices = self.covariance_indices + self.mean_indices
        leaves = dict(zip(indices, covariances.carry + means.carry, strict=True))
        carry = jax.tree.unflatten(self.carry_tree, [leaves[i] for i in sorted(leaves)])
        per_run, per_step = iter(covariances.outputs), iter(means.outputs)
        outputs = [next(per_run if is_per_run else per_step) for is_per_run in self.is_per_run]
        values = jax.tree.unflatten(jax.tree.structure(self.stages.shapes[1]), outputs)
        return carry, RunLengthBuffer(values, self.is_per_run, covariances.run_lengths)


def _run_one_pass(split: _SplitStep) -> tuple[_CovarianceState, _MeanState]:
    def advance_both(
        states: tuple[_CovarianceState, _MeanState], t: Array
    ) -> tuple[tuple[_CovarianceState, _MeanState], Array]:
        covariances, means = states
        covariances, run = split.advance_covariances(covariances, t)
        return (covariances, split.advance_means(means, t, run)), run.length

    return split.loop_over_runs(advance_both, split.create_states())


def _run_two_passes(split: _SplitStep) -> tuple[_CovarianceState, _MeanState]:
    def record_gains(
        states: tuple[_CovarianceState, _Run], t: Array
    ) -> tuple[tuple[_CovarianceState, _Run], Array]:
        covariances, runs = states
        covariances, run = split.advance_covariances(covariances, t)
        runs = jax.tree.map(lambda buffer, row: set_row(buffer, row, t), runs, run)
        return (covariances, runs), run.length

    def apply_gains(means: _MeanState, t: Array) -> tuple[_MeanState, Array]:
        run = jax.tree.map(lambda buffer: get_slice(buffer, t), runs)
        return split.advance_means(means, t, run), run.length

    covariances, means = split.create_states()
    runs = _Run(lax.empty((split.length,), jnp.int32), split.allocate_rows(split.gains))
    covariances, runs = split.loop_over_runs(record_gains, (covariances, runs))
    return covariances, split.loop_over_runs(apply_gains, means)


def scan(
    step: Callable[[Tree, PyTree], tuple[Tree, PyTree]],
    initial: Tree,
    xs: RunLengthBuffer,
    part: CovariancePart,
    *,
    reverse: bool = False,
    is_compact: bool = False,
    in_two_passes: bool = False,
    stop: IntScalar | None = None,
) -> tuple[Tree, RunLengthBuffer]:
    """Run `step` as `lax.scan` does, but skip its covariance part in a steady state.

    Args:
        step: Maps a carry and a row of `xs` to the next carry and a row of the outputs.
        initial: The first carry.
        xs: The inputs. The covariance part may read only the leaves that are stored per run.
        part: The leaves of the carry that belong to the covariance part.
        reverse: Whether to scan from the last row to the first.
        is_compact: Whether to store the outputs of the covariance part once per run. Only a scan
            in the other direction can then read them.
        in_two_passes: Whether to compute all covariances first, so that a batch which shares them
            computes them once.
        stop: The rows from this index on are skipped. In reverse, a run must end there.

    Returns:
        The final carry and the outputs.
    """
    split = _SplitStep(step, initial, xs, part, reverse, is_compact, stop)
    covariances, means = _run_two_passes(split) if in_two_passes else _run_one_pass(split)
    return split.collect_results(covariances, means)
