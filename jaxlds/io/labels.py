"""Derive the row and column labels of a result from the data that it came from."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Sized
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from jaxlds.api import column_names, tables, time_index
from jaxlds.api.tables import Panel, Table
from jaxlds.api.time_index import CommonGrid, Index
from jaxlds.models.model import ColumnNames
from jaxlds.typing import AnyArray, HostArray

# One sequence or a batch, as the user holds it; or the index of the rows itself.
LabelSource: TypeAlias = Table | Panel | Index | AnyArray | Sequence[Table | AnyArray | float]
# A list with the label of each channel, or a single label if the data are Series.
ChannelLabels: TypeAlias = list[Hashable] | Hashable


class BatchRows(NamedTuple):
    """The rows of a table for a batch."""

    labels: Index  # A MultiIndex of series and time.
    mask: Bool[HostArray, "N T"]  # False for padding, which gets no row.


class _TimeSegments(NamedTuple):
    """Sequence i has the times `times[starts[i] : starts[i] + lengths[i]]`."""

    times: Index
    starts: Int[HostArray, "N"]
    lengths: Int[HostArray, "N"]


def _get_index(sequence: Sized) -> Index:
    import pandas as pd

    return sequence.index if tables.is_table(sequence) else pd.RangeIndex(len(sequence))


def _count_axes(data: LabelSource | None) -> int:
    return 2 if tables.is_columnar(data) else np.ndim(cast(ArrayLike, data))


def is_batch(like: LabelSource | None) -> bool:
    """Return whether `like` holds several sequences."""
    return isinstance(like, Panel) or tables.is_list_of_sequences(like) or _count_axes(like) > 2


def get_series_ids(like: LabelSource | None, series_count: int) -> Index:
    """Return the ids of a panel, the names of a list of Series if they are distinct, or a range."""
    import pandas as pd

    if like is not None and is_batch(like) and len(like) != series_count:
        raise ValueError(f"like has {len(like)} series, but the result has {series_count}")
    if isinstance(like, Panel):
        return like.ids if like.ids.names != [None] else like.ids.rename("series")
    items = like if tables.is_list_of_sequences(like) else []
    names = [item.name for item in items if tables.is_table(item) and item.ndim == 1]
    if len(set(names) - {None}) == series_count:
        return pd.Index(names, name="series", tupleize_cols=False)
    return pd.RangeIndex(series_count, name="series")


def get_channel_labels(
    like: LabelSource | None, channel_names: ColumnNames
) -> ChannelLabels | None:
    """Return the labels of the channels, or None if there are none.

    They are in the order of a result's `channel_names`, which are also the fallback for `like`.
    """
    first = like[0] if tables.is_list_of_sequences(like) else like
    sequence, aligned_names = column_names.align_columns("like", first, channel_names)
    if isinstance(sequence, Panel):
        return sequence.columns
    if _count_axes(sequence) == 1:
        name = getattr(sequence, "name", None)
        return "y" if name is None else name
    if tables.is_table(sequence) and tables.get_column_names(sequence) == aligned_names:
        return list(sequence.columns)  # Unlike `aligned_names`, these keep their original types.
    return list(aligned_names or tables.get_column_names(sequence) or ()) or None


def _check_length(length: int, step_count: int) -> None:
    if length != step_count:
        raise ValueError(f"like has {length} steps, but the result has {step_count}")


def build_time_index(like: LabelSource | None, step_count: int, is_forecast: bool) -> Index:
    """Build the index for one sequence: its times, or for a forecast the times that follow."""
    import pandas as pd

    if is_batch(like):
        raise ValueError("like is a batch, but the result is for one sequence")
    if like is None:
        if is_forecast:
            return pd.RangeIndex(1, step_count + 1, name="ahead")
        return pd.RangeIndex(step_count)
    if is_forecast and not isinstance(like, pd.Index):
        return time_index.extend_index("The index of like", _get_index(like), step_count)
    _check_length(len(like), step_count)
    return like if isinstance(like, pd.Index) else _get_index(like)


def _get_grid_segments(
    grid: Panel | CommonGrid, step_count: int, is_forecast: bool
) -> _TimeSegments:
    if not is_forecast:
        return _TimeSegments(grid.times, grid.starts, grid.lengths)
    if grid.step is None:
        raise ValueError("The panel has only one time, so a forecast needs its step; pass freq=")
    future_times = time_index.generate_times(grid.times, -1, grid.step, step_count + 1)[1:]
    ends = grid.starts + grid.lengths
    return _TimeSegments(grid.times.append(future_times), ends, np.full(len(ends), step_count))


def _get_list_segments(
    sequences: Sequence[Table], step_count: int, is_forecast: bool
) -> _TimeSegments:
    """Find the times of sequences that have no common grid."""
    import pandas as pd

    data_lengths = np.array([len(sequence) for sequence in sequences])
    lengths = np.full_like(data_lengths, step_count) if is_forecast else data_lengths
    if not any(map(tables.is_table, sequences)):
        starts = data_lengths if is_forecast else np.zeros_like(data_lengths)
        return _TimeSegments(pd.RangeIndex((starts + lengths).max()), starts, lengths)
    first, *others = (
        build_time_index(sequence, length, is_forecast)
        for sequence, length in zip(sequences, lengths.tolist(), strict=True)
    )
    return _TimeSegments(first.append(others), np.cumsum(lengths) - lengths, lengths)


def _get_segments(
    like: LabelSource | None, series_count: int, step_count: int, is_forecast: bool
) -> _TimeSegments:
    if isinstance(like, Panel):
        return _get_grid_segments(like, step_count, is_forecast)
    if tables.is_list_of_sequences(like):
        if (grid := tables.find_common_grid(like)) is not None:
            return _get_grid_segments(grid, step_count, is_forecast)
        return _get_list_segments(like, step_count, is_forecast)
    sequence = like[0] if like is not None and _count_axes(like) > 2 else like
    times = build_time_index(sequence, step_count, is_forecast)
    return _TimeSegments(times, np.zeros(series_count, int), np.full(series_count, step_count))


def build_batch_rows(
    like: LabelSource | None, series_count: int, step_count: int, is_forecast: bool
) -> BatchRows:
    """Build the (series, time) index for a batch, without rows for padding."""
    import pandas as pd

    ids = get_series_ids(like, series_count)
    times, starts, lengths = _get_segments(like, series_count, step_count, is_forecast)
    _check_length(int(lengths.max()), step_count)
    mask = np.arange(step_count) < lengths[:, None]
    series_indices, steps = np.nonzero(mask)
    time_codes, distinct_times = pd.factorize(times, sort=times.dtype != object)
    index = pd.MultiIndex(
        [ids.to_flat_index(), distinct_times],
        [series_indices, time_codes[starts[series_indices] + steps]],
        names=[ids.name or "series", times.name or "time"],
        verify_integrity=False,
    )
    return BatchRows(index, mask)
