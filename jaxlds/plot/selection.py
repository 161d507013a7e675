"""Select what a plot shows: one sequence of a batch, and some of its states or channels."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TypeAlias, cast

import jax
import numpy as np
from jaxtyping import Float, Shaped

from jaxlds.api import arrays, tables, time_index
from jaxlds.api.arrays import Observations
from jaxlds.api.column_names import align_columns
from jaxlds.api.time_index import Index
from jaxlds.io import labels
from jaxlds.io.labels import LabelSource
from jaxlds.models.model import ColumnNames
from jaxlds.results import Marginals, Predicted, States
from jaxlds.typing import HostArray, Shape, Tree

ColumnSelector: TypeAlias = Hashable | Sequence[Hashable]  # Names or indices; one or several.

MAX_DEFAULT_COLUMNS = 12


def _convert_times(index: Index) -> Shaped[HostArray, "T"]:
    """Convert to values that matplotlib can plot: naive local dates, seconds or numbers."""
    times = time_index.to_times("The index of y", index)
    if times.dtype.kind == "m":
        return times.total_seconds().to_numpy()
    times = times.to_timestamp() if hasattr(times, "to_timestamp") else times
    return (times.tz_localize(None) if times.dtype.kind == "M" else times).to_numpy()


@dataclasses.dataclass(frozen=True)
class SequenceData:
    """The observations of the selected sequence, which also supply its times and labels."""

    source: LabelSource | None  # As the user holds it, in the order of `channel_names`.
    channel_names: ColumnNames

    @property
    def y(self) -> Float[HostArray, "T m"]:
        """The observations as an array. This requires a `source`."""
        y = np.asarray(arrays.to_array("y", self.source), float)
        return y.reshape(len(y), -1)

    def get_channel_labels(self, channel_count: int) -> list[Hashable]:
        """Return the labels of the channels, or number them if there are not that many labels."""
        names = labels.get_channel_labels(self.source, self.channel_names)
        names = names if isinstance(names, list) else [names]
        if len(names) == channel_count and names != [None]:
            return names
        return [f"channel {index}" for index in range(channel_count)]

    def get_times(self, step_count: int) -> Shaped[HostArray, "T"]:
        """Return the times of the data, or the step numbers if the data have no index."""
        if self.source is not None and len(self.source) != step_count:
            raise ValueError(f"y has {len(self.source)} steps, but the result has {step_count}")
        if tables.is_table(self.source):
            return _convert_times(self.source.index)
        return np.arange(step_count)

    def get_future_times(self, step_count: int) -> Shaped[HostArray, "T"]:
        """Return the times that follow the data. Without data, they count from 1."""
        if tables.is_table(self.source):
            index = time_index.extend_index("The index of y", self.source.index, step_count)
            return _convert_times(index)
        return np.arange(step_count) + (1 if self.source is None else len(self.source))


def get_state_labels(result: Marginals) -> list[Hashable]:
    """Return the names of the states of a result, or number them."""
    return list(result.state_names or [f"state {index}" for index in range(result.mean.shape[-1])])


def get_column_labels(result: Marginals, data: SequenceData) -> list[Hashable]:
    """Return the labels of the last axis of `result.mean`: channels for predictions, or states."""
    if isinstance(result, Predicted):
        return data.get_channel_labels(result.mean.shape[-1])
    return get_state_labels(result)


def _align_source(
    argument: str, data: Observations | None, names: ColumnNames
) -> LabelSource | None:
    return cast(LabelSource | None, align_columns(argument, data, names)[0])


def _get_batch_index(y: Observations | None, series: Hashable, sequence_count: int) -> int:
    if series is None:
        raise ValueError(f"The result is for {sequence_count} sequences; pick one with series=")
    if isinstance(y, tables.Panel):
        return int(y.ids.get_loc(series))
    return range(sequence_count)[cast(int, series)]


def select_sequence(
    tree: Tree,
    y: Observations | None,
    series: Hashable,
    batch_shape: Shape,
    channel_names: ColumnNames = None,
    is_padded: bool = True,
) -> tuple[Tree, SequenceData]:
    """Select one sequence from a result and from its data.

    Args:
        tree: Arrays of shape `(*batch_shape, T, ...)`.
        y: The user's data, if any.
        series: The id or index of the sequence; None unless the result is for a batch.
        batch_shape: `(N,)` for a batch, and otherwise `()`.
        channel_names: The order in which the result has the channels.
        is_padded: Whether the steps of `tree` beyond the length of the sequence are padding.

    Returns:
        `tree` as NumPy arrays without the batch axis and the padding, and the sequence's data.
    """
    source = _align_source("y", y, channel_names)
    if not batch_shape:
        if series is not None or labels.is_batch(source):
            raise ValueError("The result is for one sequence, so it takes no series= and no batch")
        return jax.device_get(tree), SequenceData(source, channel_names)
    index = _get_batch_index(y, series, batch_shape[0])
    if isinstance(source, tables.Panel):
        source = source[series]
    elif source is not None and labels.is_batch(source):
        source = cast(LabelSource, source[index])
    steps = slice(len(source) if is_padded and source is not None else None)
    selected = jax.tree.map(lambda leaf: np.asarray(leaf[index, steps]), tree)
    return selected, SequenceData(source, channel_names)


def select_truth(
    truth: Observations | States,
    result: Marginals,
    y: Observations | None,
    series: Hashable,
    step_count: int,
    column_names: ColumnNames = None,
) -> Float[HostArray, "T columns"]:
    """Select the true values of one sequence. For a batch, `truth` may be a batch or a sequence."""
    truth = truth.values if isinstance(truth, States) else truth
    source = _align_source("truth", truth, column_names)
    assert source is not None
    *batch_shape, padded_length, size = result.mean.shape
    if isinstance(source, tables.Panel) and isinstance(y, tables.Panel):
        source = source[series]
    elif batch_shape and (
        labels.is_batch(source)
        or (size == 1 and np.shape(cast(HostArray, source)) == (*batch_shape, padded_length))
    ):
        sequences = source.sequences if isinstance(source, tables.Panel) else source
        if len(sequences) != batch_shape[0]:
            raise ValueError(f"truth has {len(sequences)} sequences; expected {batch_shape[0]}")
        source = cast(LabelSource, sequences[_get_batch_index(y, series, len(sequences))])
    values = np.asarray(arrays.to_array("truth", source), float)
    if values.ndim not in (1, 2) or len(values) not in (step_count, padded_length):
        raise ValueError(f"truth has shape {values.shape}; expected ({step_count}, {size})")
    return values[:step_count].reshape(step_count, -1)


def select_columns(which: ColumnSelector | None, names: list[Hashable]) -> list[int]:
    """Convert names or indices to indices. A name takes precedence; None selects the first 12."""
    indices = range(len(names))
    if which is None:
        return list(indices[:MAX_DEFAULT_COLUMNS])
    selected = []
    for item in which if isinstance(which, list | tuple | range) else [which]:
        if item not in names and item not in indices:
            raise ValueError(f"which holds {item!r}; expected an index or one of {names}")
        selected.append(names.index(item) if item in names else int(cast(int, item)))
    return selected
