"""Continue filtering from a `Stream`, with any method.

A method stores its last filtered state in factored form, and later uses it as the initial state.
The new data therefore get a *prefix*: one row of NaN that stands for the stream's last step. For
an autoregression with p lags, the prefix is the last p observations, which add nothing to the
likelihood.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference import derivatives
from jaxlds.inference.graph import Inputs, Observations
from jaxlds.inference.method import Method, StreamState
from jaxlds.inference.problem import Problem
from jaxlds.linalg import summation
from jaxlds.models.blocks import PerStep
from jaxlds.models.flat_model import (
    build_blocks,
    count_diffuse_states,
    get_abstract_blocks,
    replace_stationary_initial,
)
from jaxlds.models.model import Model, cache_by_structure
from jaxlds.printing import format_count
from jaxlds.results import Filtered, Predicted, Regimes, Result, Stream, StreamMemory
from jaxlds.typing import Array, IntScalar, Scalar

_NO_DERIVATIVE_MESSAGE = (
    "A Stream has no derivatives. Differentiate filter or log_likelihood on the whole sequence, "
    "or apply jax.lax.stop_gradient to the arguments."
)

_StepResult = TypeVar("_StepResult", bound=Filtered | Regimes | Predicted)


class _PrefixedChunk(NamedTuple):
    """The arguments of a method for new data, with the prefix in front of every per-step array."""

    model: Model
    y: Observations
    inputs: Inputs
    state: StreamState
    prefix_length: int


def _count_lagged_values(model: Model) -> int:
    blocks = get_abstract_blocks(model)
    return 0 if blocks.has_state else blocks.get_parent_size("emission")


@cache_by_structure
def _describe_latent_sizes(model: Model) -> str:
    blocks = get_abstract_blocks(model)
    sizes = {"state": blocks.sizes().states, "diffuse state": count_diffuse_states(model)}
    sizes |= {f"{name} regime": count for name, count in blocks.regimes.items()}
    sizes["lagged value"] = _count_lagged_values(model)
    return ", ".join(format_count(count, noun) for noun, count in sizes.items() if count)


def describe_origin(model: Model, method: Method, channel_count: int) -> str:
    """Describe the method and sizes that determine the layout of a stream's memory."""
    channels = format_count(channel_count, "channel")
    return f"{method.name} on {channels}, {_describe_latent_sizes(model)}"


def _add_prefix(problem: Problem) -> _PrefixedChunk:
    problem = derivatives.forbid_derivatives(_NO_DERIVATIVE_MESSAGE, problem)
    if problem.after is None:
        return _PrefixedChunk(problem.model, problem.y, problem.inputs, None, 0)
    model, memory = problem.model, problem.after.memory
    prefix_length = len(memory.lagged_y)

    def repeat_first_row(rows: Array) -> Array:
        return jnp.concatenate([jnp.repeat(rows[:1], prefix_length, 0), rows])

    fields = get_abstract_blocks(model).fields()
    if per_step_paths := [path for path, field in fields.items() if isinstance(field, PerStep)]:
        model = replace_stationary_initial(build_blocks(model))
        arrays = model.get_arrays()
        model = model.with_arrays({path: repeat_first_row(arrays[path]) for path in per_step_paths})
    y = jnp.concatenate([memory.lagged_y, problem.y])
    inputs = jax.tree.map(repeat_first_row, problem.inputs)
    return _PrefixedChunk(model, y, inputs, memory.state, prefix_length)


def _add_log_likelihoods(total: Scalar, term: Scalar) -> Scalar:
    """Return `total + term`, or -inf if `total` is -inf, after which `term` may be NaN."""
    return jnp.where(total == -jnp.inf, total, total + term)


def _count_approximate_steps(result: Result, after: Stream | None) -> Array | None:
    count = result.approximate_steps
    if count is None or after is None:
        return count
    assert after.approximate_steps is not None
    return count + after.approximate_steps


def _continue_result(result: _StepResult, after: Stream | None, prefix_length: int) -> _StepResult:
    """Remove the prefix from `result`, and add the totals of the stream's earlier data."""
    assert after is not None
    return dataclasses.replace(
        jax.tree.map(lambda leaf: leaf[prefix_length:] if leaf.ndim else leaf, result),
        log_likelihood=_add_log_likelihoods(after.memory.log_likelihood, result.log_likelihood),
        approximate_steps=_count_approximate_steps(result, after),
    )


def filter(problem: Problem, method: Method) -> Filtered | Regimes:
    """Run `method.filter` on one sequence that continues the stream `problem.after`."""
    chunk = _add_prefix(problem)
    result = method.filter(chunk.model, chunk.y, chunk.inputs, chunk.state)
    return _continue_result(result, problem.after, chunk.prefix_length)


def predict(
    problem: Problem, method: Method, start: int | IntScalar = 0, rows: int | None = None
) -> Predicted:
    """Run `method.predict` on one sequence that continues the stream `problem.after`."""
    model, y, inputs, state, prefix_length = _add_prefix(problem)
    if rows is None:
        result = method.predict(model, y, inputs, after=state)
        return _continue_result(result, problem.after, prefix_length)
    result = method.predict(model, y, inputs, prefix_length + start, rows, state)
    return _continue_result(result, problem.after, 0)


def _build_next_prefix(chunk: _PrefixedChunk, end: IntScalar) -> Float[Array, "prefix m"]:
    """Return the rows of y before `end` that an autoregression needs, or else one row of NaN."""
    lag_count = _count_lagged_values(chunk.model) // chunk.y.shape[1]
    missing_row = jnp.full_like(chunk.y[:1], jnp.nan)
    if not lag_count:
        return missing_row
    padded = jnp.concatenate([*[missing_row] * lag_count, chunk.y])
    return lax.dynamic_slice_in_dim(padded, end, lag_count)


def update(problem: Problem, method: Method, origin: str) -> Stream:
    """Filter one sequence, from the stream `problem.after` if any, and return the new stream."""
    chunk, after = _add_prefix(problem), problem.after
    length = len(problem.y) if problem.lengths is None else problem.lengths
    step_count = jnp.asarray(length, jnp.int32)
    end = chunk.prefix_length + step_count
    latest, state, term = method.update(chunk.model, chunk.y, chunk.inputs, chunk.state, end - 1)

    total, compensation = term, jnp.zeros_like(term)
    if after is not None:
        previous_total, step_count = after.memory.log_likelihood, after.steps + step_count
        term = jnp.where(previous_total == -jnp.inf, 0, term)
        total, compensation = summation.add_compensated(
            previous_total, after.memory.compensation, term
        )
    # The log-likelihood is undefined until the data determine every diffuse state.
    is_undefined = jnp.isnan(latest.log_likelihood) & (total != -jnp.inf)
    # An HMM has no moments, so its stream holds None where `Marginals` declares arrays.
    return Stream(
        getattr(latest, "mean", None),  # type: ignore[arg-type]
        getattr(latest, "cov", None),  # type: ignore[arg-type]
        jnp.where(is_undefined, jnp.nan, total),
        step_count,
        StreamMemory(state, _build_next_prefix(chunk, end), total, compensation),
        origin,
        probs=latest.probs,
        distribution=getattr(latest, "distribution", None),
        ess=latest.ess,
        approximate_steps=_count_approximate_steps(latest, after),
        likelihood_kind=latest.likelihood_kind,
    )
