"""The compiled entry points of a fit, or of a batch of fits.

`FitProblem.run` is the whole fit as one program, for use under JAX transformations and on sharded
data. An eager fit calls `initialize`, then `advance` repeatedly, then `finalize`, so that it can
report progress and be interrupted between calls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxlds import backend
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem, with_automatic_placement
from jaxlds.optimize import loop, restarts
from jaxlds.optimize.convergence import Tolerance
from jaxlds.optimize.fit_state import RunOutcome
from jaxlds.optimize.implicit_differentiation import solve_differentiably
from jaxlds.optimize.input_basis import InputBasis, standardize_inputs
from jaxlds.optimize.learner import Learner
from jaxlds.optimize.loop import SchedulerState
from jaxlds.optimize.noise_floor import compute_noise_floor
from jaxlds.optimize.objective import Objective, Prior, count_observations, strip_models
from jaxlds.optimize.packing import PackedTree
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.result import Fit
from jaxlds.optimize.status import RUNNING, Status
from jaxlds.typing import Array, IntScalar, PyTree, Tree


class FitSettings(NamedTuple):
    """The static arguments of a fit. Changing one causes a compilation.

    Attributes:
        prior: The user's function from a model to its log-density, or None.
        restarts: The number of additional runs for each fit.
        max_steps: The maximum number of steps in a run.
        history_length: The length of `Fit.history`.
        batch_size: The number of sequences in a minibatch, or None to use all.
        is_per_sequence: Whether each sequence has a separate fit, as in `fit_each`.
    """

    prior: Prior | None
    restarts: int
    max_steps: int
    history_length: int
    batch_size: int | None
    is_per_sequence: bool


class LoopState(NamedTuple):
    """The state of an eager fit between calls of `FitProblem.advance`."""

    starts: Parameterization  # With a leading axis of runs.
    scheduler: SchedulerState


class FitProgress(NamedTuple):
    """A summary of the runs for the progress bar.

    Attributes:
        is_running: Whether any run has not ended.
        finished_count: The number of fits that have ended. Fits without data, such as those that
            pad a batch, are not counted.
        steps: The number of steps of the longest run.
        value: The highest objective of any run.
    """

    is_running: bool
    finished_count: int
    steps: int
    value: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FitProblem:
    """The validated arguments of `fit`, or of one chunk of `fit_each`.

    Attributes:
        problems: The initial model and the data. A pooled fit has one problem for each padded
            length; `fit_each` has exactly one.
        learner: The optimisation algorithm.
        method: The inference method.
        tol: The predicted improvement, in nats, at which a run converges.
        settings: The static arguments.
    """

    problems: list[Problem]
    learner: Learner
    method: Method
    tol: Tolerance
    settings: FitSettings = dataclasses.field(metadata={"static": True})

    @functools.partial(backend.jit, subject="the fit")
    def initialize(self) -> LoopState:
        """Create the initial parameters of every run, and the state of the loop."""

        def create_state() -> LoopState:
            objectives = self._create_run_objectives()
            scheduler = loop.init_scheduler(objectives, self.learner, self.settings.history_length)
            return LoopState(objectives.parameterization, scheduler)

        return backend.fuse_operations(create_state)

    @functools.partial(backend.jit, subject="the fit", donate_argnums=(2,))
    def advance(
        self, starts: Parameterization, scheduler: SchedulerState, iteration_count: IntScalar
    ) -> SchedulerState:
        """Run at most `iteration_count` iterations. The buffers of `scheduler` are donated."""
        objectives, max_steps = self._create_run_objectives(starts), self.settings.max_steps
        return loop.run_iterations(
            objectives, self.learner, scheduler, max_steps, self.tol, iteration_count
        )

    def measure_progress(self, scheduler: SchedulerState) -> FitProgress:
        """Summarise the outcomes on the host, which waits for `advance` to finish."""
        # Copy the arrays: a view would prevent the next call of `advance` from reusing them.
        matrices = jax.tree.map(np.array, scheduler.outcomes.matrices)
        outcomes = dataclasses.replace(scheduler.outcomes, matrices=matrices).unpack()
        has_ended = (outcomes.status != RUNNING) & (outcomes.status != Status.NO_DATA)
        return FitProgress(
            is_running=bool(scheduler.is_running),
            finished_count=int(has_ended.reshape(-1, self.settings.restarts + 1).all(1).sum()),
            steps=int(outcomes.step_count.max()),
            value=float(np.fmax.reduce(outcomes.value)),
        )

    def finalize(self, state: LoopState) -> Fit:
        """Build the result. A fit with a run that has not ended has the status `INTERRUPTED`."""
        return FitProblem._collect_results(*self._get_final_arguments(state))

    def prepare(self) -> None:
        """Start compiling the three programs, tracing each while the previous ones compile."""
        if (state := FitProblem.initialize.prepare(self)) is not None:
            FitProblem.advance.prepare(self, *state, np.int32(0))
            FitProblem._collect_results.prepare(*self._get_final_arguments(state))

    @functools.partial(backend.jit, subject="the fit", static_argnums=(1,))
    def run(self, differentiable: bool) -> Fit:
        """Run the whole fit, on all the devices that hold the data.

        If `differentiable`, the model and the log-likelihood have implicit derivatives.
        """

        def run_locally(problems: list[Problem]) -> Fit:
            local = dataclasses.replace(self, problems=problems)
            if differentiable:
                fit = solve_differentiably(local._solve, local._create_fit_objectives())
            else:
                fit, _ = local._solve()
            return local._squeeze_fit_axis(fit)

        if self.settings.is_per_sequence:
            return self.problems[0].map_over_devices(lambda shard: run_locally([shard]))
        return with_automatic_placement(run_locally, self.problems)

    def _solve(self) -> tuple[Fit, loop.Solution]:
        objectives, learner, settings = self._create_run_objectives(), self.learner, self.settings
        scheduler = loop.init_scheduler(objectives, learner, settings.history_length)
        scheduler = loop.run_iterations(
            objectives, learner, scheduler, settings.max_steps, self.tol
        )
        return loop.collect_results(objectives, scheduler.outcomes, scheduler.history)

    @functools.partial(backend.jit, subject="the fit")
    def _collect_results(
        self,
        starts: Parameterization,
        outcomes: PackedTree[RunOutcome],
        history: Float[Array, "runs history"],
    ) -> Fit:
        fit, _ = loop.collect_results(self._create_run_objectives(starts), outcomes, history)
        return self._squeeze_fit_axis(fit)

    def _get_final_arguments(self, state: LoopState) -> tuple[PyTree, ...]:
        """Return the arguments of `_collect_results`, so that all learners share its program."""
        without_learner = dataclasses.replace(self, learner=None, tol=None)  # type: ignore[arg-type]
        return without_learner, state.starts, state.scheduler.outcomes, state.scheduler.history

    def _map_over_fits(self, function: Callable[[list[Problem], InputBasis | None], Tree]) -> Tree:
        """Apply `function` to each fit's standardised problems and their basis, and stack it."""
        if not self.settings.is_per_sequence:
            return jax.tree.map(lambda x: x[None], function(*standardize_inputs(self.problems)))
        return self.problems[0].map(
            lambda sequence: function(
                *standardize_inputs([dataclasses.replace(sequence, index=None)])
            )
        )

    def _squeeze_fit_axis(self, fit: Fit) -> Fit:
        return fit if self.settings.is_per_sequence else jax.tree.map(lambda x: x[0], fit)

    def _create_fit_objectives(self) -> Objective:
        """Create one objective per fit. Its parameterisation has the model, but no transforms."""
        model, problems, observation_count, input_basis = self._map_over_fits(
            lambda problems, basis: (
                problems[0].model,
                strip_models(problems),
                count_observations(problems),
                basis,
            )
        )
        return Objective(
            parameterization=Parameterization(model, {}),
            problems=problems,
            method=self.method,
            prior=self.settings.prior,
            observation_count=observation_count,
            input_basis=input_basis,
            batch_size=self.settings.batch_size,
        )

    def _create_run_objectives(self, starts: Parameterization | None = None) -> Objective:
        """Create the batched objective that `loop` takes, sampling `starts` if it is None."""
        objectives, settings = self._create_fit_objectives(), self.settings
        if starts is None:
            starts_by_fit = self._map_over_fits(
                lambda problems, _: restarts.create_starts(
                    problems[0].model, compute_noise_floor(problems), settings.restarts
                )
            )
            starts = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), starts_by_fit)
        fit_indices = self.problems[0].index if settings.is_per_sequence else None
        if fit_indices is None:
            fit_indices = jnp.arange(len(objectives.y), dtype=jnp.int32)
        return dataclasses.replace(objectives, parameterization=starts, fit_indices=fit_indices)
