"""Read checked arguments into the padded arrays of a `Problem`, whole or in chunks."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int

from jaxlds.api import column_names, precision
from jaxlds.api.arrays import Sequences, check_narrowing, pad_sequences
from jaxlds.backend.bucketing import pad_axis
from jaxlds.inference.problem import Problem, get_batch_sharding, is_traced
from jaxlds.models.blocks import unwrap_field
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.models.model import ColumnNames, Model, ModelType, cache_by_structure
from jaxlds.models.parametric import Parametric
from jaxlds.results import Stream
from jaxlds.typing import AnyArray, HostArray, PyTree, Shape

BatchIndices = Int[HostArray, "..."]  # Ascending indices of sequences in the user's batch.

# A function's input that varies by less is a constant with rounding error, such as a time step.
_MIN_INPUT_RANGE = 1e-4


@cache_by_structure
def get_per_step_shapes(model: Model) -> dict[str, Shape]:
    """Get the shapes of the `PerStep` fields, by path."""
    fields = {path: unwrap_field(x) for path, x in get_abstract_blocks(model).fields().items()}
    return {path: field.array.shape for path, field in fields.items() if field.is_per_step}


def resize_steps(model: ModelType, step_count: int) -> ModelType:
    """Truncate the `PerStep` fields to `step_count` steps, or pad them with their last entries."""
    axis, arrays = len(model.stack), model.get_arrays()
    rows = (slice(None),) * axis + (slice(step_count),)
    return model.with_arrays(
        {
            path: pad_axis(np.asarray(arrays[path])[rows], axis, step_count)
            for path in get_per_step_shapes(model)
        }
    )


@cache_by_structure
def _is_linear_with_gaussian_noise(model: Model) -> bool:
    """Test whether `precision` can tell from the model what variation in the data matters."""
    has_regressors = isinstance(model, Parametric) and model.structure.regressors
    is_linear = not has_regressors and not get_abstract_blocks(model).has_functions
    return is_linear and precision.has_gaussian_noise(model)


def _zero_trailing_inputs(problem: Problem) -> Problem:
    """Zero the inputs after the last observation. No likelihood reads them, so they may be NaN."""
    if problem.inputs is None or problem.inputs.ndim < problem.y.ndim:
        return problem
    xp = jnp if is_traced((problem.y, problem.inputs)) or problem.sharding else np
    y, inputs = xp.asarray(problem.y), xp.asarray(problem.inputs)
    time = np.arange(y.shape[-2], dtype=np.int32).reshape(*(1,) * (y.ndim - 2), -1, 1)
    is_padding = time > xp.where(xp.isnan(y), -1, time).max((-2, -1), keepdims=True)
    is_padding = is_padding.reshape((1,) * (inputs.ndim - y.ndim) + is_padding.shape)
    return dataclasses.replace(problem, inputs=xp.where(is_padding, 0, inputs))


class Chunk(NamedTuple):
    """Some sequences of a batch, and the shape to which they are padded."""

    batch_indices: BatchIndices | None  # None if there is no batch axis.
    length: int  # Of the longest sequence.
    padded_count: int
    padded_length: int

    @property
    def rows(self) -> BatchIndices | slice:
        """An index for the chunk's sequences: a slice if possible, which copies nothing."""
        if self.batch_indices is None:
            return slice(None)
        first, last = self.batch_indices[0], self.batch_indices[-1]
        is_contiguous = last - first < len(self.batch_indices)
        return slice(first, last + 1) if is_contiguous else self.batch_indices

    def select_sequences(self, sequences: Sequences, step_count: int) -> Sequences:
        """Select the chunk's sequences from data that are batched or shared."""
        if isinstance(sequences, list):
            assert self.batch_indices is not None
            return [sequences[i] for i in self.batch_indices]
        array = sequences if is_traced(sequences) else np.asarray(sequences)
        return array[self.rows, :step_count] if array.ndim == 3 else array[:step_count]

    def select_rows(self, array: AnyArray) -> AnyArray:
        """Select the chunk's rows of `array`, and pad them with copies of the last."""
        return pad_axis(np.asarray(array)[self.rows], 0, self.padded_count)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The arguments of a call, with consistent shapes.

    The data are not yet copied or cast, so a memory-mapped batch is read one chunk at a time.
    `model` and `after` hold no column names, so that calls with other names share compiled code.
    """

    model: Model
    y: Sequences
    inputs: Sequences | None
    lengths: Int[HostArray, "N"] | None  # For a list of sequences.
    count: int | None  # The number of sequences; None if there is no batch axis.
    length: int  # Of the longest sequence.
    horizon: int  # The number of steps that inputs and `PerStep` fields extend past the data.
    channel_count: int
    dtype: np.dtype
    after: Stream | None = None
    channel_names: ColumnNames = None
    input_names: ColumnNames = None
    ignores_trailing_steps: bool = False  # Those after the last observation.
    is_for_fit: bool = False
    needs_lengths: bool = False  # Whether a result depends on where the padding begins.

    def for_learning(self) -> "Arguments":
        return dataclasses.replace(self, ignores_trailing_steps=True, is_for_fit=True)

    def for_likelihood(self) -> "Arguments":
        return dataclasses.replace(self, ignores_trailing_steps=True)

    def for_last_step(self) -> "Arguments":
        return dataclasses.replace(self, needs_lengths=True)

    def attach_names(self, model: ModelType) -> ModelType:
        """Give `model` the names of the columns of the data."""
        return column_names.set_names(model, self.channel_names, self.input_names)

    @property
    def sharding(self) -> NamedSharding | None:
        return get_batch_sharding(self.y)

    @property
    def varies_in_time(self) -> bool:
        return bool(get_per_step_shapes(self.model))

    @property
    def can_change_length(self) -> bool:
        """False if a user's function builds fields for a fixed number of steps."""
        return isinstance(self.model, Composite) or not self.varies_in_time

    @property
    def has_batched_y(self) -> bool:
        return isinstance(self.y, list) or self.y.ndim == 3

    def _cast_and_pad(
        self,
        y: Sequences,
        inputs: Sequences | None,
        length: int,
        batch_indices: BatchIndices | None = None,
    ) -> tuple[AnyArray, AnyArray | None]:
        """Convert to arrays of `dtype` with `length` steps, and check that no variation is lost."""
        y_array = pad_sequences(y, self.dtype, np.nan, length)
        if self.is_for_fit or not precision.has_gaussian_noise(self.model):
            check_narrowing("y", y, y_array, batch_indices)
        if inputs is None:
            return y_array, None
        input_array = pad_sequences(inputs, self.dtype, 0.0, length + self.horizon)
        if self.is_for_fit or not _is_linear_with_gaussian_noise(self.model):
            min_range = _MIN_INPUT_RANGE * get_abstract_blocks(self.model).has_functions
            check_narrowing("inputs", inputs, input_array, batch_indices, min_range)
        return y_array, input_array

    def _create_problem(self, *fields: PyTree) -> Problem:
        problem = Problem(*fields)
        return _zero_trailing_inputs(problem) if self.ignores_trailing_steps else problem

    def read_all(self) -> Problem:
        """Read the whole batch, padded only to its longest sequence."""
        y, inputs = self._cast_and_pad(self.y, self.inputs, self.length)
        return self._create_problem(
            self.model, y, inputs, self.lengths, None, self.after, self.sharding
        )

    def _read_chunk_data(self, chunk: Chunk) -> tuple[AnyArray, AnyArray | None]:
        batch_indices, length, padded_count, padded_length = chunk
        y, inputs = self._cast_and_pad(
            chunk.select_sequences(self.y, length),
            None
            if self.inputs is None
            else chunk.select_sequences(self.inputs, length + self.horizon),
            length,
            batch_indices,
        )
        if padded_length > length:
            y = pad_axis(y, -2, padded_length, np.nan)
            inputs = None if inputs is None else pad_axis(inputs, -2, padded_length + self.horizon)
        if batch_indices is not None and padded_count > len(batch_indices):
            if y.ndim == 3:
                # A fit must not count a sequence twice. In inference, copies keep the pattern of
                # missing values uniform, which fast paths exploit.
                y = pad_axis(y, 0, padded_count, np.nan if self.is_for_fit else None)
            if inputs is not None and inputs.ndim == 3:
                inputs = pad_axis(inputs, 0, padded_count)
        return y, inputs

    def read_chunk(self, chunk: Chunk) -> Problem:
        """Read the sequences of `chunk`, padded to its shape."""
        model, after = self.model, self.after
        if model.stack:
            model = jax.tree.map(chunk.select_rows, model)
        if after is not None and after.steps.ndim:
            after = jax.tree.map(chunk.select_rows, after)
        if self.varies_in_time and not chunk.length == chunk.padded_length == self.length:
            model = resize_steps(model, chunk.length + self.horizon)
            model = resize_steps(model, chunk.padded_length + self.horizon)
        lengths: AnyArray | np.int32 | None = None
        if self.lengths is not None and not self.ignores_trailing_steps:
            lengths = chunk.select_rows(self.lengths)
        elif self.needs_lengths:
            lengths = np.int32(chunk.length)
        batch_indices = None
        if chunk.batch_indices is not None:
            batch_indices = pad_axis(chunk.batch_indices.astype(np.int32), 0, chunk.padded_count)
        y, inputs = self._read_chunk_data(chunk)
        return self._create_problem(model, y, inputs, lengths, batch_indices, after)
