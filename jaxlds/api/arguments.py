"""Check that the shapes of a model, its data and its inputs agree."""

from __future__ import annotations

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from jaxlds.api import arrays, column_names, tables
from jaxlds.api.arrays import Inputs, Observations, Sequences
from jaxlds.api.reading import Arguments, get_per_step_shapes
from jaxlds.models.blocks import Linear, is_wrapped, unwrap_field
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.models.model import Model, ModelType, Sizes, cache_by_structure
from jaxlds.models.paths import parse_path
from jaxlds.results import Stream
from jaxlds.typing import AnyArray, HostArray, PyTree, Shape


def _is_float_array(leaf: object) -> bool:
    is_array = type(leaf) is np.ndarray or isinstance(leaf, jax.Array)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating)  # type: ignore[attr-defined]


@cache_by_structure
def _has_one_leaf_per_field(model: Model) -> bool:
    fields = model.get_arrays().values()
    return all(x is not None and not isinstance(x, tuple | list | dict) for x in fields)


def _convert_field(path: str, field: PyTree) -> PyTree:
    if is_wrapped(field):
        return type(field)(_convert_field(path, field.values))
    return arrays.to_array(path, field)


def convert_fields(model: ModelType) -> ModelType:
    """Convert all fields of `model` to NumPy or JAX arrays, each with its own dtype."""
    if not isinstance(model, Model):
        raise TypeError(
            f"model is a {type(model).__name__}; expected an LDS, HMM, SLDS, SSM or Parametric"
        )
    if all(map(_is_float_array, jax.tree.leaves(model))) and _has_one_leaf_per_field(model):
        return model
    return model.replace({path: _convert_field(path, x) for path, x in model.fields().items()})


def _cast_model(model: ModelType, dtype: np.dtype) -> ModelType:
    return jax.tree.map(lambda leaf: arrays.cast_array(leaf, dtype), model)


def prepare_model(model: ModelType) -> ModelType:
    """Check the shapes of `model`, and convert its fields to one floating-point dtype."""
    model = convert_fields(model)
    model.sizes()
    return _cast_model(model, arrays.find_common_dtype(jax.tree.leaves(model)))


def _get_batch_shape(sequences: Sequences | None) -> Shape:
    if sequences is None:
        return ()
    return (len(sequences),) if isinstance(sequences, list) else sequences.shape[:-2]


def _count_first_rows(sequences: Sequences) -> int:
    first = sequences[0] if isinstance(sequences, list) else sequences
    return first.shape[max(first.ndim - 2, 0)] if first.ndim else 0


def _reject_future_inputs(y: Sequences, inputs: Sequences, horizon: int) -> None:
    """Raise if `inputs` has only the future rows of a forecast, as other libraries expect."""
    if (length := _count_first_rows(y)) and _count_first_rows(inputs) == horizon:
        raise ValueError(
            f"inputs has {horizon} rows; expected {length + horizon} rows: {length} for the past "
            f"steps in y, then {horizon} for the future. Concatenate them, or pass the stream "
            "update(model, y, inputs=past) as y, which needs only the future rows"
        )


def _reshape_observations(
    model: Model, y: Sequences, channel_count: int | None
) -> tuple[Sequences, Int[HostArray, "N"] | None]:
    if channel_count is None:
        return arrays.reshape_sequences("y", y, arrays.count_columns(y))
    emission, reason = (
        get_abstract_blocks(model).emission,
        f"the emission has {channel_count} channels",
    )
    if isinstance(emission, Linear) and emission.weights is not None:
        reason = f"emission.weights has shape {unwrap_field(emission.weights).array.shape}"
    return arrays.reshape_sequences("y", y, channel_count, reason)


def _reshape_inputs(
    inputs: Sequences | None,
    input_count: int | None,
    step_counts: int | Int[HostArray, "N"],
    reason: str,
) -> Sequences | None:
    """Check that `inputs` has `input_count` columns, and `step_counts` rows for each sequence."""
    if input_count is None:
        if inputs is not None:
            raise ValueError("inputs were given, but the model has no input_weights")
        return None
    row_count = step_counts if isinstance(step_counts, int) else step_counts.max()
    if inputs is None:
        raise ValueError(
            f"The model has input_weights; expected inputs of shape ({row_count}, {input_count})"
        )
    column_reason = f"input_weights has {input_count} columns"
    inputs, lengths = arrays.reshape_sequences("inputs", inputs, input_count, column_reason)
    if not isinstance(inputs, list) and inputs.shape[-2] != row_count:
        raise ValueError(f"inputs has shape {inputs.shape}; expected {row_count} rows, {reason}")
    if lengths is not None and np.size(step_counts) in (1, len(lengths)):
        expected = np.broadcast_to(step_counts, lengths.shape)
        if (lengths != expected).any():
            i = np.argmax(lengths != expected)
            raise ValueError(f"inputs[{i}] has {lengths[i]} rows; expected {expected[i]}, {reason}")
    return inputs


def _check_per_step_fields(model: Model, step_count: int, reason: str) -> None:
    for path, shape in get_per_step_shapes(model).items():
        if shape[len(get_abstract_blocks(model).stack)] != step_count:
            raise ValueError(
                f"{path} is PerStep of shape {shape}; expected {step_count} steps, {reason}"
            )


def _count_sequences(
    sizes: Sizes, y: Sequences, inputs: Sequences | None, after: Stream | None
) -> int | None:
    """Count the sequences; None if no argument has a batch axis."""
    shapes = {
        "the model": sizes.stack,
        "y": _get_batch_shape(y),
        "inputs": _get_batch_shape(inputs),
        "the stream": () if after is None else after.steps.shape,
    }
    counts = {name: shape[0] for name, shape in shapes.items() if shape}
    if len(set(counts.values())) > 1:
        details = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(f"The numbers of sequences differ: {details}")
    return next(iter(counts.values()), None)


def _convert_data(
    model: Model, y: Observations, inputs: Inputs | None, horizon: int
) -> tuple[Sequences, Sequences | None]:
    """Convert both to arrays, and check the row labels that the conversion drops."""
    allows_uneven_times = any(parse_path(p).is_transition for p in get_per_step_shapes(model))
    y_arrays = arrays.to_sequences("y", y, allows_uneven_times)
    if inputs is None:
        return y_arrays, None
    input_arrays = arrays.to_sequences("inputs", inputs, allows_uneven_times)
    if horizon:
        _reject_future_inputs(y_arrays, input_arrays, horizon)
    tables.check_aligned(y, inputs)
    return y_arrays, input_arrays


def _prepare_stream(after: Stream, dtype: np.dtype) -> Stream:
    after = dataclasses.replace(after, channel_names=None, state_names=None)
    if after.memory.log_likelihood.dtype == dtype:
        return after
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, after)


def check_arguments(
    model: Model,
    y: Observations,
    inputs: Inputs | None,
    horizon: int = 0,
    after: Stream | None = None,
) -> Arguments:
    """Check all shapes. Inputs and `PerStep` fields must extend `horizon` steps past the data."""
    model, y, inputs = column_names.align_data(convert_fields(model), y, inputs, after)
    names, model = (model.channel_names, model.input_names), column_names.strip_names(model)
    sizes = model.sizes()
    if not sizes.stack and after is None:
        arrays.reject_list_of_rows(y, sizes.channels)
    y, inputs = _convert_data(model, y, inputs, horizon)
    if after is not None and not isinstance(after, Stream):
        raise TypeError(f"after is a {type(after).__name__}; expected the result of update")

    leaves = jax.tree.leaves((model, y, inputs, after and after.memory.log_likelihood))
    dtype = arrays.find_common_dtype(leaves)
    model, after = _cast_model(model, dtype), after and _prepare_stream(after, dtype)

    y, lengths = _reshape_observations(model, y, sizes.channels)
    channel_count = arrays.count_columns(y)
    length = _count_first_rows(y) if lengths is None else int(lengths.max())
    step_count = length + horizon
    if not step_count or 0 in _get_batch_shape(y):
        shape = (*_get_batch_shape(y), length, channel_count)
        raise ValueError(f"y has shape {shape}; expected at least one step")

    input_count = sizes.inputs
    if input_count is None and inputs is not None and get_abstract_blocks(model).has_functions:
        input_count = arrays.count_columns(inputs)
    reason = "one per step" + f" ({horizon} of them past the data)" * (0 < horizon < step_count)
    step_counts = step_count if lengths is None else lengths + horizon
    inputs = _reshape_inputs(inputs, input_count, step_counts, reason)
    _check_per_step_fields(model, step_count, reason)
    count = _count_sequences(sizes, y, inputs, after)
    return Arguments(
        model, y, inputs, lengths, count, length, horizon, channel_count, dtype, after, *names
    )


def _add_input_time_axis(inputs: AnyArray, input_count: int | None, batch_shape: Shape) -> AnyArray:
    if inputs.ndim >= 3:
        return inputs
    is_batched = inputs.shape[:1] == batch_shape and (inputs.ndim == 2 or input_count == 1)
    return inputs.reshape(*(batch_shape if is_batched else ()), 1, -1)


def add_time_axis(
    model: Model, y: Observations, inputs: Inputs | None, after: object
) -> tuple[Model, Observations, Inputs | None]:
    """Add a time axis of length 1, if `y` is a single observation of each stream.

    That drops the names of the columns, so the returned model holds them.
    """
    model = convert_fields(model)
    _, channel_count, input_count, batch_shape = model.sizes()
    if isinstance(after, Stream):
        batch_shape = after.steps.shape or batch_shape
        channel_count = after.memory.lagged_y.shape[-1]
    if isinstance(y, tables.Panel) or tables.is_list_of_sequences(y):
        return model, y, inputs
    if not batch_shape:
        y = tables.convert_row_to_frame(y, channel_count)
    shape, channel_count = np.shape(cast(ArrayLike, y)), channel_count or 1
    is_one_step = shape[:1] in ((), (1,)) or shape == (channel_count,)
    if (input_count or 0) > 1 or (is_one_step and not batch_shape):
        inputs = tables.convert_row_to_frame(inputs, input_count)
    is_scalar_sequence = not batch_shape and channel_count == 1 and shape not in ((), (1,))
    if len(shape) > len(batch_shape) + 1 or is_scalar_sequence:
        return model, y, inputs
    model, y, inputs = column_names.align_data(model, y, inputs, after)
    if shape != (*batch_shape, channel_count) and (shape != batch_shape or channel_count > 1):
        raise ValueError(
            f"y has shape {shape}; expected {(*batch_shape, channel_count)} for one step, "
            f"or {(*batch_shape, 'T', channel_count)} for several".replace("'", "")
        )
    if inputs is not None:
        inputs = _add_input_time_axis(arrays.to_array("inputs", inputs), input_count, batch_shape)
    return model, arrays.to_array("y", y).reshape(*batch_shape, 1, channel_count), inputs
