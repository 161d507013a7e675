"""The public fitting functions. Each checks its arguments and builds a `FitProblem`."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax

from jaxlds import backend
from jaxlds.api import chunking, limits, padding, precision, validation
from jaxlds.api.arguments import check_arguments
from jaxlds.api.arrays import Inputs, Observations, parse_count
from jaxlds.api.reading import Arguments, Chunk
from jaxlds.api.supervision import Supervisor
from jaxlds.backend import sharding
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem, is_traced
from jaxlds.inference.selection import choose_method
from jaxlds.models.model import Model
from jaxlds.optimize.em import EM
from jaxlds.optimize.fit_problem import FitProblem, FitSettings
from jaxlds.optimize.gradient import Gradient
from jaxlds.optimize.learner import Learner
from jaxlds.optimize.objective import Prior
from jaxlds.optimize.result import Fit, warn_if_unconverged

_DEFAULT_MAX_STEPS, _DEFAULT_EPOCH_COUNT = 1000, 100
_DEFAULT_TOL = {"float32": 1e-5, "float64": 1e-9}
_MINIBATCH_TOL = 0.25
_MAX_HISTORY_VALUES = 10**8  # For a whole batch.
_MIN_HISTORY_LENGTH, _MAX_HISTORY_LENGTH = 20, 10**6 + 1
_TYPICAL_STEP_COUNT = 20
_MAX_SMALL_MODEL_SIZE = 40


def _parse_settings(
    arguments: Arguments,
    prior: Prior | None,
    restarts: int | None,
    max_steps: int,
    batch_size: int | None,
    is_per_sequence: bool,
) -> FitSettings:
    if prior is not None and not callable(prior):
        raise TypeError(f"prior is {prior!r}; expected a function from a model to its log-density")
    restarts = arguments.model.restarts if restarts is None else restarts
    restarts = parse_count("restarts", restarts, least=0, limit=limits.MAX_RESTARTS)
    max_steps = parse_count("max_steps", max_steps, least=0, limit=limits.MAX_FIT_STEPS)
    fit_count = (arguments.count or 1) if is_per_sequence else 1
    affordable_length = max(_MIN_HISTORY_LENGTH, _MAX_HISTORY_VALUES // fit_count)
    history_length = min(max_steps + 1, _MAX_HISTORY_LENGTH, affordable_length)
    return FitSettings(prior, restarts, max_steps, history_length, batch_size, is_per_sequence)


def _create_fit_problem(
    arguments: Arguments,
    learner: Learner | None,
    method: Method | None,
    tol: float | None,
    settings: FitSettings,
) -> FitProblem:
    """Apply the defaults. The result has no data yet."""
    if learner is None:
        learner = EM() if settings.batch_size else Gradient()
    if not isinstance(learner, Learner):
        raise TypeError(f"learner is {learner!r}; expected EM(), Gradient() or Gradient(optimizer)")
    if tol is None:
        tol = _MINIBATCH_TOL if settings.batch_size else _DEFAULT_TOL[arguments.dtype.name]
    if not is_traced(tol) and not tol >= 0:
        raise ValueError(f"tol is {tol}; expected a number of nats, at least zero")
    method = choose_method(arguments.model, method, arguments.y)
    return FitProblem([], learner, method, tol, settings)


def _parse_batch_size(arguments: Arguments, batch_size: int | None) -> int | None:
    """Check `batch_size`. Return None if one minibatch would hold all the data."""
    if batch_size is None:
        return None
    batch_size = parse_count("batch_size", batch_size, least=1)
    if arguments.sharding is not None:
        raise ValueError("batch_size takes data on one device; sharded data are read whole")
    sequence_count = len(arguments.y) if arguments.has_batched_y else 1
    return batch_size if batch_size < sequence_count else None


def _count_model_values(model: Model) -> int:
    """Count the values in one member of a stack."""
    return int(sum(leaf.size for leaf in jax.tree.leaves(model))) // math.prod(model.stack)


def _estimate_resources(
    arguments: Arguments, fit_problem: FitProblem, sequence_count: int
) -> chunking.ResourceEstimate:
    """Estimate the resources of one fit to `sequence_count` sequences."""
    method, settings = fit_problem.method, fit_problem.settings
    run_count = settings.restarts + 1
    cost = padding.estimate_cost(
        arguments, method, run_count * _TYPICAL_STEP_COUNT, skips_padding=True
    )
    run_values = 2 * settings.history_length + 8 * _count_model_values(arguments.model)
    particle_values = chunking.count_particle_values(arguments, method, keeps_history=True)
    return chunking.ResourceEstimate(
        0, run_count * run_values + sequence_count * particle_values, cost
    )


def _choose_chunk_size(
    arguments: Arguments, method: Method, resources: chunking.ResourceEstimate
) -> int | None:
    """Choose one size for any number of small models, since the fits that pad a chunk are free."""
    size = 8 * backend.count_parallel_sequences()
    is_small = _count_model_values(arguments.model) <= _MAX_SMALL_MODEL_SIZE
    is_small &= size * arguments.length * arguments.channel_count <= 2**19
    is_padded = resources.cost is not None and method.SKIPS_PADDING and backend.is_on_cpu()
    return size if is_padded and is_small and 1 < (arguments.count or 1) < 16 * size else None


def _check_values(model: Model, problems: Iterable[Problem], method: Method) -> None:
    validation.check_values(model, problems, method, is_for_fit=True)
    validation.check_learnable(model)
    validation.check_function_parameter_count(model)


def _build_initial_fit(fit_problem: FitProblem, problem: Problem) -> Fit:
    """Build a result that has the shapes of the final one, and is quicker to trace."""
    fit_problem = dataclasses.replace(fit_problem, problems=[problem])
    return fit_problem.finalize(fit_problem.initialize())


def _run_as_one_program(fit_problem: FitProblem) -> Fit:
    return precision.guard_fit(fit_problem.run(backend.is_transformed()), fit_problem.problems)


def _solve(
    fit_problem: FitProblem, arguments: Arguments, chunks: list[Chunk], progress: bool | None
) -> Fit:
    """Run the fit in time slices that can be interrupted, unless it is traced or sharded."""
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress is {progress!r}; expected True, False or None")
    if chunking.is_eager_on_one_device(arguments):
        return Supervisor(fit_problem, arguments, chunks, progress).run()
    with backend.standard_numerics():
        result = sharding.call_per_device(_run_as_one_program, fit_problem)
    return warn_if_unconverged(
        dataclasses.replace(result, model=arguments.attach_names(result.model))
    )


def fit(
    model: Model,
    y: Observations,
    learner: Learner | None = None,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
    prior: Prior | None = None,
    restarts: int | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Maximise the total likelihood of all sequences in `y` under one model.

    The result is differentiable in the data, in fixed fields and in whatever `prior` closes over.

    Args:
        model: The initial parameters, with the constraints that say which are learned.
        y: Observations: `(T, m)`, `(T,)` if m = 1, a batch `(N, T, m)`, or a list of sequences.
            NaN marks a missing value.
        learner: The optimiser. The default is `Gradient()`, or `EM()` with `batch_size`.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.
        prior: A function from a model to its log-density, for a maximum a posteriori fit.
        restarts: The number of further runs, from parameters sampled around `model`. The best run
            is kept. The default is `model.restarts`.
        max_steps: The limit on the steps of each run. The default is 1000, or with `batch_size`
            enough for 100 epochs if that is more.
        tol: A run has converged when its predicted improvement in the objective is at most `tol`
            nats. The default is 1e-5 in float32, 1e-9 in float64, and 0.25 with `batch_size`. With
            `tol=0` it takes exactly `max_steps` steps.
        batch_size: The number of sequences that each step reads; by default, all.
        progress: Whether a long fit shows a progress bar; by default, in a terminal or a notebook.

    Returns:
        `Fit`, with the fitted `model`, its `log_likelihood` and a `status`. An eager fit that has
        not converged also issues a `ConvergenceWarning`.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, no parameter is free, or
            `model` is a stack.
        Interrupted: On Ctrl-C. The exception holds the work done so far.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> fixed = ("initial", "dynamics.weights", "emission")
        >>> model = model.constrain(dict.fromkeys(fixed, jl.Fixed()))
        >>> result = jl.fit(model, np.array([0.0, 3.0, 1.0, 6.0]))
        >>> print(result.status, result.model.dynamics.cov.shape)
        CONVERGED (1, 1)
    """
    arguments = check_arguments(model, y, inputs).for_learning()
    if arguments.model.stack:
        raise ValueError("fit learns one model, but got a stack of them; use fit_each")
    batch_size = _parse_batch_size(arguments, batch_size)
    if max_steps is None:
        epoch_steps = _DEFAULT_EPOCH_COUNT * len(arguments.y) // batch_size if batch_size else 0
        max_steps = min(max(_DEFAULT_MAX_STEPS, epoch_steps), limits.MAX_FIT_STEPS)
    settings = _parse_settings(
        arguments, prior, restarts, max_steps, batch_size, is_per_sequence=False
    )
    fit_problem = _create_fit_problem(arguments, learner, method, tol, settings)
    resources = _estimate_resources(arguments, fit_problem, batch_size or arguments.count or 1)
    if arguments.sharding is None:
        chunking.check_working_memory(arguments, resources.constant_values)
    chunks = chunking.plan_pooled_chunks(
        arguments, resources.cost, is_sampled=batch_size is not None
    )
    problems = list(chunking.read_problems(arguments, chunks))
    _check_values(arguments.model, problems, fit_problem.method)
    return _solve(dataclasses.replace(fit_problem, problems=problems), arguments, chunks, progress)


def fit_each(
    model: Model,
    ys: Observations,
    learner: Learner | None = None,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
    prior: Prior | None = None,
    restarts: int | None = None,
    max_steps: int = _DEFAULT_MAX_STEPS,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a separate model to each sequence. A fit that fails does not affect the others.

    Args:
        model: The initial parameters and constraints: one model for all sequences, or a stack.
        ys: A batch `(N, T, m)`, a list of sequences or a `Panel`. NaN marks a missing value.
        learner: The optimiser. The default is `Gradient()`.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.
        prior: A function from one model to its log-density, for maximum a posteriori fits.
        restarts: The number of further runs for each sequence, as in `fit`.
        max_steps: The limit on the steps of each run.
        tol: The convergence tolerance in nats, as in `fit`.
        progress: Whether a long fit shows a progress bar; by default, in a terminal or a notebook.

    Returns:
        `Fit`, whose `model` is a stack and whose arrays have a leading axis N. If any eager fit has
        not converged, one `ConvergenceWarning` is issued.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, no parameter is free, or `ys`
            is one sequence.
        Interrupted: On Ctrl-C. The exception holds the work done so far.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> fixed = ("initial", "dynamics.weights", "emission")
        >>> model = model.constrain(dict.fromkeys(fixed, jl.Fixed()))
        >>> result = jl.fit_each(model, [[0.0, 3.0, 1.0, 6.0], [1.0, -4.0, 2.0]])
        >>> print(result.status, result.model.dynamics.cov.shape)
        [CONVERGED CONVERGED] (2, 1, 1)
    """
    arguments = check_arguments(model, ys, inputs).for_learning()
    if arguments.count is None:
        raise ValueError(
            f"fit_each got one sequence, of shape {(arguments.length, arguments.channel_count)}; "
            "expected (N, T, m) or a list"
        )
    settings = _parse_settings(arguments, prior, restarts, max_steps, None, is_per_sequence=True)
    fit_problem = _create_fit_problem(arguments, learner, method, tol, settings)
    resources = _estimate_resources(arguments, fit_problem, sequence_count=1)
    chunk_size = _choose_chunk_size(arguments, fit_problem.method, resources)
    chunks = chunking.plan_chunks(arguments, resources, chunk_size)
    _check_values(arguments.model, chunking.read_problems(arguments, chunks), fit_problem.method)
    build_result = functools.partial(_build_initial_fit, fit_problem)
    chunking.check_result_size(build_result, arguments, chunks, resources)
    if not chunks:  # Otherwise the supervisor reads each chunk when it needs it.
        fit_problem = dataclasses.replace(fit_problem, problems=[arguments.read_all()])
    return _solve(fit_problem, arguments, chunks, progress)
