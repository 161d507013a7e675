"""Run an eager fit in time slices, so that it can show its progress, be interrupted and resume."""

import contextlib
import copy
import dataclasses
import functools
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxlds import backend
from jaxlds.api import precision
from jaxlds.api.chunking import ResultCollector
from jaxlds.api.reading import Arguments, Chunk, resize_steps
from jaxlds.models.blocks import unwrap_field
from jaxlds.optimize.fit_problem import FitProblem, FitProgress, LoopState
from jaxlds.optimize.result import Fit, warn_if_unconverged

if TYPE_CHECKING:
    from tqdm import tqdm

SLICE_SECONDS = 0.25
QUIET_SECONDS = 1.0  # Of work, without compilation, before the progress bar appears.
_MAX_SLICE_ITERATIONS = 2**20


class _Paused(Exception):
    """A time slice ended after an interrupt, and the state of the fit was saved."""


class Interrupted(KeyboardInterrupt):
    """The exception that Ctrl-C raises in a running eager fit. It holds the work done so far.

    At an interactive prompt it is available as `sys.last_value`.

    Example:
        >>> import jaxlds as jl
        >>> def fit_until_interrupted(model, y):
        ...     try:
        ...         return jl.fit(model, y)
        ...     except jl.Interrupted as interrupt:
        ...         return interrupt.fit  # Or interrupt.resume(), to continue.
    """

    def __init__(self, supervisor: "Supervisor"):
        super().__init__(
            "This exception holds the state of the fit, and at a prompt it is sys.last_value: "
            ".resume() continues the fit, and .fit holds the current models"
        )
        self._supervisor = supervisor

    @functools.cached_property
    def fit(self) -> Fit:
        """The result so far. Fits that have not ended have the status `INTERRUPTED`."""
        return self._supervisor.take_snapshot()

    def resume(self) -> Fit:
        """Continue from the last step.

        Returns:
            Exactly the result that the fit would have had without the interrupt.

        Raises:
            Interrupted: If the fit is interrupted again.
        """
        return self._supervisor.run()


class _ProgressBar:
    def __init__(self, fit_count: int, is_enabled: bool | None):
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        is_interactive = "ipykernel" in sys.modules or is_terminal
        self.is_enabled = is_interactive if is_enabled is None else is_enabled
        self.fit_count = fit_count
        self.progress_by_chunk: dict[int, FitProgress] = {}
        self.start_time: float | None = None
        self.bar: tqdm | None = None

    def show(self, chunk_index: int, progress: FitProgress) -> None:
        self.progress_by_chunk[chunk_index] = progress
        self.start_time = self.start_time or time.monotonic()
        if not self.is_enabled or time.monotonic() - self.start_time < QUIET_SECONDS:
            return
        _, _, step_count, objective = progress
        if self.fit_count > 1:
            count = sum(int(x.finished_count) for x in self.progress_by_chunk.values())
            total, unit, postfix = self.fit_count, " fits", f"step {step_count}"
        else:
            count, total, unit = int(step_count), None, " steps"
            postfix = f"objective {objective:.8g}"
        if self.bar is None:
            from tqdm import tqdm

            self.bar = tqdm(desc="Fitting", total=total, initial=count, unit=unit, leave=False)
        self.bar.update(count - self.bar.n)
        self.bar.set_postfix_str(postfix)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = self.start_time = None


def _crop_fit(fit: Fit, step_count: int, batch_rank: int) -> Fit:
    """Remove the last `step_count` entries of the fitted model's `PerStep` fields."""
    fields = map(unwrap_field, fit.model.fields().values())
    lengths = [field.array.shape[batch_rank] for field in fields if field.is_per_step]
    if not lengths:
        return fit
    return dataclasses.replace(fit, model=resize_steps(fit.model, lengths[0] - step_count))


class Supervisor:
    """Drives the fit loop from Python.

    A pooled fit is one `FitProblem` that holds all `chunks`. `fit_each` solves one for each chunk,
    which is a copy of `fit_problem` with that chunk's data.
    """

    def __init__(
        self,
        fit_problem: FitProblem,
        arguments: Arguments,
        chunks: list[Chunk],
        shows_progress: bool | None,
    ):
        self._fit_problem, self._arguments, self._chunks = fit_problem, arguments, chunks
        fit_count = (arguments.count or 1) if fit_problem.settings.is_per_sequence else 1
        self._bar = _ProgressBar(fit_count, shows_progress)
        self._collector = ResultCollector(chunks, fit_count, _crop_fit)
        self._paused_state: LoopState | None = None  # Of the first unfinished `FitProblem`.
        self._result: Fit | None = None
        self._is_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def _advance_to_end(
        self, problem: FitProblem, state: LoopState, stop: threading.Event
    ) -> LoopState:
        """Run slices of about `SLICE_SECONDS` until all runs have ended, or raise `_Paused`."""
        (starts, scheduler), iteration_count = state, 1
        while not stop.is_set():
            start_time = time.monotonic()
            scheduler = problem.advance(starts, scheduler, np.int32(iteration_count))
            progress = problem.measure_progress(scheduler)
            self._bar.show(self._collector.finished_count, progress)
            if not progress.is_running:
                return LoopState(starts, scheduler)
            if (seconds := time.monotonic() - start_time) > 0:
                if iteration_count > 1 and not isinstance(problem.problems[0].y, jax.Array):
                    problem = jax.device_put(problem)  # Later slices then transfer no data.
                target_count = iteration_count * SLICE_SECONDS / seconds
                iteration_count = int(np.clip(target_count, 1, _MAX_SLICE_ITERATIONS))
        self._paused_state = LoopState(starts, scheduler)
        raise _Paused

    def _solve(self, problem: FitProblem, stop: threading.Event | None) -> Fit:
        """Solve `problem`. Without a `stop` event, take no step and report its current state."""
        state, self._paused_state = self._paused_state, None
        with jax.debug_nans(False):  # The state of the loop holds NaN for values not yet computed.
            if stop is None:
                state = state or problem.initialize()
            else:
                problem.prepare()
                state = self._advance_to_end(problem, state or problem.initialize(), stop)
            fit = problem.finalize(state)
        return precision.guard_fit(fit, problem.problems)

    def _solve_all(self, stop: threading.Event | None) -> Fit:
        problem, arguments, chunks = self._fit_problem, self._arguments, self._chunks
        with jax.enable_x64(self._is_x64), backend.standard_numerics():
            if problem.settings.is_per_sequence and chunks:
                for chunk in chunks[self._collector.finished_count :]:
                    problem = dataclasses.replace(problem, problems=[arguments.read_chunk(chunk)])
                    self._collector.add_result(self._solve(problem, stop))
                fit = self._collector.get_result()
            else:
                fit = self._solve(problem, stop)
                excess = chunks[0].padded_length - arguments.length if chunks else 0
                if excess and arguments.varies_in_time:
                    fit = jax.device_put(_crop_fit(fit, excess, 0))
        return dataclasses.replace(fit, model=arguments.attach_names(fit.model))

    @contextlib.contextmanager
    def _defer_interrupts(self, stop: threading.Event) -> Iterator[None]:
        """Make the first interrupt wait for the current slice, unless no slice has ended yet."""

        def handle_interrupt(*_: object) -> None:
            if stop.is_set() or not self._bar.progress_by_chunk:
                raise KeyboardInterrupt
            stop.set()

        is_main = threading.current_thread() is threading.main_thread()
        can_install = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if can_install:
            signal.signal(signal.SIGINT, handle_interrupt)
        try:
            yield
        finally:
            if can_install:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(self) -> Fit:
        """Run or resume the fit until it ends, or raise `Interrupted`."""
        stop = threading.Event()
        try:
            if self._result is None:
                with self._defer_interrupts(stop):
                    self._result = self._solve_all(stop)
            if not stop.is_set():
                return warn_if_unconverged(self._result)
        except (_Paused, KeyboardInterrupt):
            if not self._bar.progress_by_chunk:
                raise
        finally:
            self._bar.close()
        raise Interrupted(self)

    def take_snapshot(self) -> Fit:
        """Build the result so far, without changing the state from which `run` resumes."""
        if self._result is not None:
            return self._result
        clone = copy.copy(self)
        clone._collector = copy.deepcopy(self._collector)
        return clone._solve_all(None)
