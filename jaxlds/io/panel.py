"""Convert a long or a wide table to a `Panel`: a batch whose series lie on one time grid."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int, Shaped

from jaxlds.api import tables, time_index
from jaxlds.api.tables import DataFrame, Panel, Table
from jaxlds.api.time_index import Index, Step
from jaxlds.typing import AnyArray, HostArray

Frequency: TypeAlias = str | datetime.timedelta | Step

_MAX_STEPS_PER_ROW = 1000  # A sparser grid indicates a wrong frequency.
_FREQUENCY_ADVICE = (
    'Pass freq=, such as "D", "B", "MS" or 1; steps without a row are then missing values'
)


class _TimeGrid(NamedTuple):
    times: Index  # Evenly spaced.
    step: Step | None  # None if there is only one time, and its type implies no step.
    time_indices: Int[HostArray, "rows"]  # For each row of the table, an index into `times`.


def _get_column_or_level(table: DataFrame, argument: str, name: Hashable) -> Index:
    import pandas as pd

    if name in table.columns:
        return pd.Index(table[name])
    if name in table.index.names:
        return table.index.get_level_values(name)
    valid_names = [*table.columns, *filter(None, table.index.names)]
    raise ValueError(f"{argument} is {name!r}; expected one of {valid_names}")


def _check_density(step_count: int, row_count: int, step: Step | None) -> None:
    if step_count > _MAX_STEPS_PER_ROW * row_count:
        raise ValueError(
            f"With a step of {step!r}, the table's {row_count:,} rows would fill under one in "
            f"{_MAX_STEPS_PER_ROW:,} steps. Pass a coarser freq="
        )


def _generate_covering_times(times: Index, step: Step, row_count: int) -> Index:
    """Generate evenly spaced times from the first of `times` to at least the last.

    A calendar step has no fixed length, so the count is extrapolated until it is large enough.
    """
    count = 2
    while (grid_times := time_index.generate_times(times, 0, step, count))[-1] < times[-1]:
        if grid_times[1] <= grid_times[0]:
            raise ValueError(f"freq is {step!r}; expected a positive step")
        first, reached, last = time_index.to_ticks(grid_times[[0, -1]].append(times[-1:]))
        count = int((count - 1) * ((last - first) / (reached - first))) + 3
        _check_density(count, row_count, step)
    return grid_times


def _locate_on_grid(
    times: Index, step: Step, row_count: int
) -> tuple[Index, Int[HostArray, "times"]]:
    """Return the grid that spans the strictly increasing `times`, and their indices in it."""
    grid_times = _generate_covering_times(times, step, row_count)
    if times.dtype.kind == "f":
        indices = grid_times.get_indexer(times, method="nearest", tolerance=0.1 * step)
    else:
        indices = grid_times.get_indexer(times)
    if (indices < 0).any():
        raise ValueError(
            f"The time {times[indices.argmin()]} is not a whole number of steps of {step!r} from "
            f"{times[0]}. Resample the table, or pass another freq="
        )
    return grid_times[: indices[-1] + 1], indices


def _parse_frequency(times: Index, freq: Frequency) -> Step:
    import pandas as pd

    if isinstance(times, pd.DatetimeIndex | pd.TimedeltaIndex):
        return pd.tseries.frequencies.to_offset(freq)
    if not isinstance(freq, int | float | np.number):
        raise TypeError(f"freq is {freq!r}; expected a number, since the times are not dates")
    return freq


def _build_time_grid(
    subject: str, row_times: Index, series_indices: Int[HostArray, "rows"], freq: Frequency | None
) -> _TimeGrid:
    """Place each row on a grid whose step is `freq`, or is inferred. Errors name `subject`."""
    import pandas as pd

    codes, times = pd.factorize(row_times, use_na_sentinel=False)
    times = time_index.to_times(subject, times)
    order = times.argsort()
    time_indices, times = np.argsort(order)[codes], times[order].rename(row_times.name)
    if freq is not None:
        step = _parse_frequency(times, freq)
    else:
        step = time_index.infer_step(times)
        if step is not None or len(times) == 1:  # The distinct times already form a grid.
            return _TimeGrid(times, step, time_indices)
        # The series may cover disjoint periods, so try the one with the most rows.
        in_longest_series = series_indices == np.bincount(series_indices).argmax()
        step = time_index.infer_step(times[np.unique(time_indices[in_longest_series])])
        if step is None:
            raise ValueError(
                f"The times in column {row_times.name!r} are irregular. {_FREQUENCY_ADVICE}"
            )
    grid_times, grid_indices = _locate_on_grid(times, step, len(row_times))
    return _TimeGrid(grid_times, step, grid_indices[time_indices])


def _check_common_frequency(
    ids: Index, has_row: Int[HostArray, "steps"], offsets: Int[HostArray, "N"]
) -> None:
    """Reject a series with three or more rows, no two of them adjacent, such as a weekly one.

    `has_row` is 0 or 1 for each step of the concatenated series, which begin at `offsets`.
    """
    follows_row = np.append(0, has_row[1:] * has_row[:-1])
    follows_row[offsets] = 0
    row_counts = np.add.reduceat(has_row, offsets)
    is_coarser = (row_counts > 2) & (np.add.reduceat(follows_row, offsets) == 0)
    if is_coarser.any():
        raise ValueError(
            f"The series {ids[is_coarser.argmax()]!r} has a coarser step than the table as a "
            f"whole, so it may need a panel of its own. {_FREQUENCY_ADVICE}"
        )


def _scatter_rows(
    values: Shaped[HostArray, "rows m"], indices: Int[HostArray, "rows"], step_count: int
) -> Shaped[HostArray, "steps m"]:
    """Write the rows of `values` at the distinct `indices`, and NaN at all other steps."""
    has_missing = step_count > len(indices)
    dtype = np.result_type(values, 0.0) if has_missing else values.dtype
    result = np.full((step_count, values.shape[1]), np.nan if has_missing else 0, dtype)
    result[indices] = values
    return result


def _convert_wide_table(table: DataFrame, freq: Frequency | None) -> Panel:
    if not table.columns.is_unique:
        raise ValueError(f"Two columns are called {table.columns[table.columns.duplicated()][0]!r}")
    values, subject = tables.get_table_values("table", table), "The index of table"
    if freq is None:
        tables.check_index("table", table, uneven=False)
        times = time_index.to_times(subject, table.index)
        step = time_index.infer_step(times)
    else:
        series_indices = np.zeros(len(table), int)  # All columns share the index.
        times, step, time_indices = _build_time_grid(subject, table.index, series_indices, freq)
        if (row_counts := np.bincount(time_indices)).max() > 1:
            raise ValueError(f"table has duplicate rows at {times[row_counts.argmax()]}")
        values = _scatter_rows(values, time_indices, len(times))
    starts, lengths = np.zeros(table.shape[1], int), np.full(table.shape[1], len(times))
    sequences = np.ascontiguousarray(values.T)[..., None]
    return Panel(table.columns, times, step, starts, lengths, "value", sequences)


def _split_series(
    concatenated: Shaped[HostArray, "steps m"], lengths: Int[HostArray, "N"]
) -> HostArray | list[AnyArray]:
    """Split into one array (N, T, m) if all `lengths` are equal, and otherwise into a list."""
    if (lengths == lengths[0]).all():
        return concatenated.reshape(len(lengths), lengths[0], -1)
    bounds = [0, *np.cumsum(lengths).tolist()]
    return [concatenated[start:end] for start, end in itertools.pairwise(bounds)]


def _convert_long_table(
    table: DataFrame,
    id: Hashable,
    time: Hashable,
    value: Hashable | list[Hashable],
    freq: Frequency | None,
) -> Panel:
    import pandas as pd

    value_names = value if isinstance(value, list) else [value]
    if unknown_names := [name for name in value_names if name not in table.columns]:
        raise ValueError(f"value is {unknown_names[0]!r}; expected one of {list(table.columns)}")
    values = tables.get_table_values("table", table[value_names])
    series_indices, ids = pd.factorize(_get_column_or_level(table, "id", id), sort=True)
    if (series_indices < 0).any():
        raise ValueError(f"Row {series_indices.argmin()} of table has no {id!r}")
    row_times = _get_column_or_level(table, "time", time)
    times, step, time_indices = _build_time_grid(
        f"Column {time!r}", row_times, series_indices, freq
    )

    starts, ends = np.full(len(ids), len(times)), np.zeros(len(ids), int)
    np.minimum.at(starts, series_indices, time_indices)
    np.maximum.at(ends, series_indices, time_indices + 1)
    lengths = ends - starts
    _check_density(int(lengths.sum()), len(table), step)

    # Each row's destination is an index into the concatenation of all series.
    offsets = np.cumsum(lengths) - lengths
    destinations = (offsets - starts)[series_indices] + time_indices
    row_counts = np.bincount(destinations)
    if row_counts.max() > 1:
        row = np.argmax(row_counts[destinations] > 1)
        raise ValueError(
            f"table has duplicate rows for {ids[series_indices[row]]!r} "
            f"at {times[time_indices[row]]}"
        )
    if len(row_counts) > len(table) and freq is None:
        _check_common_frequency(ids, row_counts, offsets)
    sequences = _split_series(_scatter_rows(values, destinations, len(row_counts)), lengths)
    return Panel(ids.rename(id), times, step, starts, lengths, value, sequences)


def panel(
    table: Table,
    id: Hashable = None,
    time: Hashable = None,
    value: Hashable | list[Hashable] = None,
    *,
    freq: Frequency | None = None,
) -> Panel:
    """Convert a table of many series to a batch that keeps their labels. This needs pandas.

    A long table has one row for each series and time, in any order; pass `id`, `time` and `value`.
    Each series then runs from its first row to its last, and a step without a row is a missing
    value. Without these three arguments the table is wide: its index is the time, and each column
    is a series.

    Args:
        table: A pandas DataFrame or Series, a polars DataFrame or an Arrow table.
        id: The column or index level that identifies the series.
        time: The column or index level of the times: dates, periods, durations or numbers.
        value: The column of observations, or a list of columns for several channels. For a Series
            it defaults to the Series' values.
        freq: The time step: a pandas frequency such as `"D"` for dates and durations, and otherwise
            a number. By default it is inferred from all the times, or from the longest series.

    Returns:
        A `Panel`, which any function accepts as `y` or `inputs`. The series of a long table are
        sorted by id.

    Raises:
        TypeError: If `table` is not a table, only some of `id`, `time` and `value` are given, or a
            column has the wrong type.
        ValueError: If the table is empty, lacks a named column, or has duplicate rows; if a time
            is not on the grid, or the grid has over 1,000 steps per row; or, without `freq`, if the
            times are irregular or one series has a coarser step than the others.

    Example:
        >>> import jaxlds as jl
        >>> import pandas as pd
        >>> table = pd.DataFrame({"shop": list("aabb"), "day": [1, 3, 1, 2], "sales": [5, 7, 2, 4]})
        >>> series = jl.panel(table, id="shop", time="day", value="sales")
        >>> series["a"].tolist(), series["b"].tolist()
        ([5.0, nan, 7.0], [2.0, 4.0])
    """
    if tables.is_columnar(table):
        table = table.to_pandas()
    if not tables.is_table(table):
        raise TypeError(f"table is a {type(table).__name__}; expected a DataFrame")
    if table.ndim == 1:
        table = table.to_frame()
        value = table.columns[0] if value is None and id is not None else value
    if table.empty:
        raise ValueError("table is empty")
    if id is None and time is None and value is None:
        return _convert_wide_table(table, freq)
    if id is None or time is None or value is None:
        raise TypeError("A long table needs all of id, time and value; a wide one takes none")
    return _convert_long_table(table, id, time, value, freq)
