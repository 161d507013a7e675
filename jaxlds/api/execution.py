"""Compile an inference function, run it on checked arguments, and explain a result that is NaN."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxlds import backend
from jaxlds.api import chunking, padding, precision, validation
from jaxlds.api.reading import Arguments, Chunk
from jaxlds.backend import sharding
from jaxlds.backend.programs import JittedFunction
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem, is_traced
from jaxlds.linalg import random_draws
from jaxlds.results import Result
from jaxlds.typing import Array, KeyArray, PyTree, Tree

# Maps (problem, method, *options) to a result and an error indicator, which is NaN for each
# sequence that has an invalid value.
InferenceFunction = Callable[..., tuple[Tree, Array]]
# Also returns flags for the sequences whose precision remains to be checked.
CompiledInference = JittedFunction[tuple[Tree, Array, Array | None]]


def compile_inference(
    subject: str, *static_argnums: int
) -> Callable[[InferenceFunction[Tree]], CompiledInference[Tree]]:
    """Make a decorator that applies `backend.jit` and the float32 guard of `precision`.

    A traced call sets the results of unresolved sequences to NaN. An eager call only flags the
    candidates, so that it compiles only the screening test and makes no pass over its results.
    """

    def decorate(function: InferenceFunction[Tree]) -> CompiledInference[Tree]:
        @functools.wraps(function, ("__module__", "__name__", "__qualname__"), ())
        def call_guarded(
            is_masked: bool, problem: Problem, *args: object
        ) -> tuple[Tree, Array, Array | None]:
            result, error_indicator = function(problem, *args)
            if is_masked:
                result = precision.mask_result(result, precision.find_unresolved(problem))
            is_screened = not is_masked and precision.is_guarded(problem)
            return (
                result,
                error_indicator,
                precision.screen_sequences(problem) if is_screened else None,
            )

        del call_guarded.__wrapped__  # type: ignore[attr-defined]  # JAX would read its signature.
        return backend.jit(call_guarded, subject, (0, *(i + 1 for i in static_argnums)))

    return decorate


def _call_compiled(
    function: CompiledInference[Tree], args: tuple[object, ...], problem: Problem
) -> tuple[Tree, Array, Array | None]:
    is_masked = precision.is_guarded(problem) and (backend.is_transformed() or is_traced(problem))
    return sharding.call_per_device(function, is_masked, problem, *args)


def _raise_if_invalid(
    arguments: Arguments,
    chunks: list[Chunk],
    method: Method | None,
    error_indicator: Array,
    needs_precision_check: Array | None,
    is_causal: bool,
) -> None:
    """Validate the arguments, but only if `error_indicator` is NaN or cannot be read."""
    model, is_concrete = arguments.model, not is_traced(error_indicator)
    may_be_invalid = not is_concrete or np.isnan(error_indicator).any()
    if may_be_invalid:
        problems = chunking.read_problems(arguments, chunks)
        validation.check_values(model, problems, method, is_continued=arguments.after is not None)
    if needs_precision_check is not None and np.asarray(needs_precision_check).any():
        precision.raise_if_unresolved(chunking.read_problems(arguments, chunks))
    if may_be_invalid and is_concrete:
        is_all_nan = bool(np.isnan(error_indicator).all())
        validation.check_functions(model, chunking.read_problems(arguments, chunks), is_all_nan)
        if is_all_nan and not is_causal:
            validation.raise_if_diffuse(model)


def run_inference(
    function: CompiledInference[Tree],
    arguments: Arguments,
    method: Method | None,
    *args: object,
    is_causal: bool = False,
    has_moments: bool = True,
    key: KeyArray | None = None,
    prediction_count: int = 0,
    has_backward_pass: bool = False,
) -> Tree:
    """Compute `function(problem, method, *args)` for the whole batch.

    Args:
        function: The result of `compile_inference`.
        arguments: The model and the data.
        method: None for a simulation.
        *args: Further arguments of `function`.
        is_causal: Whether the result exists before the data have determined a diffuse state.
        has_moments: Whether `function` computes moments or a path for each step.
        key: The PRNG key among `args`.
        prediction_count: The number of steps for which `function` predicts y.
        has_backward_pass: Whether a particle method must keep its history.
    """
    size, cov_size = padding.count_latent_dimensions(arguments.model), arguments.channel_count**2
    values_per_step = 2 * size * (size + 1) * has_moments
    particle_values = chunking.count_particle_values(arguments, method, has_backward_pass)
    has_time_axis = has_moments and not arguments.needs_lengths
    result_size = has_time_axis * (values_per_step + bool(prediction_count) * cov_size)
    skips_padding = not has_time_axis and (arguments.horizon > 0 or not has_moments)
    cost = padding.estimate_cost(arguments, method, 1, skips_padding, result_size)
    cost = cost if random_draws.is_prefix_stable(key) else None
    resources = chunking.ResourceEstimate(
        values_per_step, prediction_count * cov_size + particle_values, cost
    )
    chunks = chunking.plan_chunks(arguments, resources)

    call = functools.partial(_call_compiled, function, (method, *args))
    crop = chunking.crop_steps if has_time_axis else None
    result, error_indicator, needs_check = chunking.map_chunks(
        call, arguments, chunks, resources, crop
    )
    _raise_if_invalid(arguments, chunks, method, error_indicator, needs_check, is_causal)
    return _attach_names(result, arguments)


def mask_padding(result: Tree, sequence: Problem) -> Tree:
    """Set the rows past the end of one `sequence` to NaN, or to -1 if they hold regimes."""
    if (length := sequence.lengths) is None:
        return result

    def mask_rows(rows: Array) -> Array:
        if not rows.ndim:
            return rows
        time = jax.lax.broadcasted_iota(jnp.int32, rows.shape, 0) + (len(sequence.y) - len(rows))
        return jnp.where(time < length, rows, -1 if rows.dtype.kind == "i" else jnp.nan)

    return jax.tree.map(mask_rows, result)


def _attach_names(result: PyTree, arguments: Arguments) -> PyTree:
    """Name the states and channels. This is outside `jit`, so that names cause no compilation."""
    if not isinstance(result, Result):
        return result
    state_names = tuple(arguments.attach_names(arguments.model).state_names or ()) or None
    if state_names is None and arguments.channel_names is None:
        return result
    return dataclasses.replace(
        result, state_names=state_names, channel_names=arguments.channel_names
    )
