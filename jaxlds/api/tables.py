"""Read tables row by row, and reject those whose rows are not consecutive time steps."""

from __future__ import annotations

import dataclasses
import numbers
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import numpy as np
from jaxtyping import Int

from jaxlds import printing
from jaxlds.api import time_index
from jaxlds.api.time_index import CommonGrid, Index, Step
from jaxlds.typing import AnyArray, HostArray

if TYPE_CHECKING:
    from pandas import DataFrame, Series
else:
    DataFrame = Series = object

Table: TypeAlias = DataFrame | Series  # Of pandas. Most functions also take polars and Arrow.
ColumnLabels: TypeAlias = tuple[Hashable, ...]

# Results of `pandas.api.types.infer_dtype`.
_NUMERIC_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


@dataclasses.dataclass(frozen=True, eq=False)
class Panel:
    """Many series from one table, as `panel` returns them.

    Pass it as `y` or `inputs` to any function, and as `like` to `to_frame`. `panel[id]` is one
    series as a pandas object, and iteration yields them all in the order of the batch.

    Attributes:
        ids: The N labels of the series, in the order of the batch.
        times: Evenly spaced times, of which each series covers a contiguous segment.
        step: The difference between consecutive `times`.
        starts: `(N,)`, the index into `times` of each series' first row.
        lengths: `(N,)`, the number of rows of each series.
        columns: A list of the m column labels, or one label if each series is a `Series`.
        sequences: The values, `(N, T, m)`, or a list of arrays if the lengths differ.

    Example:
        >>> import pandas as pd
        >>> import jaxlds as jl
        >>> series = jl.panel(pd.DataFrame({"north": [1.0, 2.0], "south": [3.0, 4.0]}))
        >>> series.ids.tolist(), series["south"].tolist()
        (['north', 'south'], [3.0, 4.0])
    """

    ids: Index
    times: Index
    step: Step
    starts: Int[HostArray, "N"]
    lengths: Int[HostArray, "N"]
    columns: list[Hashable] | Hashable
    sequences: AnyArray | list[AnyArray]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Table]:
        return map(self.__getitem__, self.ids)

    def __getitem__(self, id: Hashable) -> Table:
        import pandas as pd

        i = self.ids.get_loc(id)
        index = self.times[self.starts[i] : self.starts[i] + self.lengths[i]]
        if isinstance(self.columns, list):
            return pd.DataFrame(self.sequences[i], index, self.columns)
        return pd.Series(self.sequences[i][:, 0], index, name=self.columns)

    def __repr__(self) -> str:
        lengths = " to ".join(map("{:,}".format, sorted({self.lengths.min(), self.lengths.max()})))
        rows = [["columns", repr(self.columns)], ["times", f"{self.times[0]} to {self.times[-1]}"]]
        return printing.format_listing(f"Panel: {len(self):,} series of {lengths} steps", rows)


def is_table(data: object) -> TypeGuard[Table]:
    """Test for a pandas Series or DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].core.generic.NDFrame)


def is_columnar(data: object) -> TypeGuard[Table]:
    """Test for a polars or Arrow table, which has named columns and no index."""
    return hasattr(type(data), "schema") and hasattr(type(data), "shape")


def is_list_of_sequences(data: object) -> TypeGuard[Sequence[Table]]:
    """Test for a list or tuple whose items are sequences rather than numbers."""
    # `np.ndim` would convert a whole columnar table.
    return isinstance(data, list | tuple) and any(
        is_columnar(item) or np.ndim(item) for item in data[:1]
    )


def _normalize_label(label: object) -> Hashable:
    """Convert `label` to a value that equals itself and that a saved model can hold."""
    if isinstance(label, tuple):
        return tuple(map(_normalize_label, label))
    if isinstance(label, np.number | np.bool_):
        label = label.item()
    return label if type(label) in (str, int, float, bool) and label == label else str(label)


def get_column_names(data: object) -> ColumnLabels | None:
    """Get the column labels of a frame or a `Panel`. The name of a Series is an id, not one."""
    if isinstance(data, Panel):
        labels = data.columns if isinstance(data.columns, list) else []
    elif is_table(data):
        labels = data.columns.tolist() if data.ndim > 1 else []
    elif is_columnar(data):
        labels = data.column_names if hasattr(type(data), "column_names") else data.columns
    else:
        return None
    return tuple(map(_normalize_label, labels)) or None


def select_columns(table: Table | Panel, indices: list[int]) -> Table | Panel:
    """Select the columns at `indices`, in that order."""
    names = get_column_names(table) or ()
    if not isinstance(table, Panel):
        return (
            table.iloc[:, indices] if is_table(table) else table.select([names[i] for i in indices])
        )
    assert isinstance(table.columns, list)
    data = table.sequences
    data = [item[:, indices] for item in data] if isinstance(data, list) else data[..., indices]
    return dataclasses.replace(table, columns=[table.columns[i] for i in indices], sequences=data)


def convert_row_to_frame(data: object, column_count: int | None) -> object:
    """Convert a Series that holds one step, such as `frame.iloc[t]`, to a frame of one row."""
    if not is_table(data) or data.ndim > 1 or not len(data):
        return data
    if isinstance(data.index[0], str) or (len(data) > 1 and len(data) == column_count):
        return data.to_frame().T.reset_index(drop=True)
    return data


def _read_arrow_column(subject: str, column: Series) -> HostArray:
    """Read a polars or Arrow column. NumPy converts decimals and nullable booleans to objects."""
    array, is_null = np.asarray(column), np.asarray(column.is_null())
    if array.dtype.kind not in "biuf":
        for item in array[~is_null]:
            if array.dtype != object or not isinstance(item, numbers.Number):
                raise TypeError(
                    f"{subject} holds values such as {item!r}; expected numbers. Drop or convert "
                    "it; for a long table of many series, see panel"
                )
        array = array.astype(float)
    return np.where(is_null, np.nan, array) if is_null.any() else array


def _read_pandas_column(subject: str, column: Series) -> HostArray:
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column))
    if (kind := pd.api.types.infer_dtype(column)) not in _NUMERIC_KINDS:
        example = next((item for item in column.dropna() if not pd.api.types.is_number(item)), None)
        advice = "Make it the index" if "date" in kind or kind == "period" else "Drop or convert it"
        raise TypeError(
            f"{subject} holds {kind} values, such as {example!r}; expected numbers. {advice}; "
            "for a long table of many series, see panel"
        )
    dtype = np.dtype(getattr(column.dtype, "numpy_dtype", object))
    if dtype.kind in "biu" and not column.hasnans:
        return column.to_numpy(dtype)
    return column.to_numpy(dtype if dtype.kind == "f" else float, na_value=np.nan)


def get_table_values(name: str, table: Table) -> HostArray:
    """Get the numbers in a Series or a frame, with NaN for missing values."""
    if is_columnar(table):
        labels = get_column_names(table) or ()
        columns = [_read_arrow_column(f"Column {key!r} of {name}", table[key]) for key in labels]
    elif (array := table.to_numpy()).dtype.kind in "biuf":
        return array
    elif table.ndim == 1:
        return _read_pandas_column(name, table)
    else:
        columns = [
            _read_pandas_column(f"Column {key!r} of {name}", column)
            for key, column in table.items()
        ]
    return np.stack(columns, 1) if columns else np.empty((len(table), 0))


def _check_times(name: str, index: Index, allows_uneven_times: bool) -> None:
    advice = f"To treat each row as one step, pass {name}.reset_index(drop=True)"
    if index.nlevels > 1:
        raise ValueError(f"{name} has a MultiIndex. If it holds many series, see panel. {advice}")
    subject = f"The index of {name}"
    times = time_index.to_times(subject, index)
    ticks = time_index.to_ticks(times)
    if (is_decreasing := ticks[1:] < ticks[:-1]).any():
        i = is_decreasing.argmax()
        raise ValueError(
            f"{subject} is not sorted: {times[i + 1]} comes after {times[i]}. "
            f"Use {name}.sort_index(). {advice}"
        )
    if allows_uneven_times:
        return
    intervals = np.diff(ticks)
    if not intervals.all():
        raise ValueError(
            f"{subject} has duplicates, such as {times[intervals.argmin()]}. Combine those rows; "
            f"or if it holds many series, see panel. {advice}"
        )
    if (intervals != intervals[:1]).any() and time_index.infer_step(times) is None:
        i = abs(intervals - np.median(intervals)).argmax()
        raise ValueError(
            f"{subject} is irregular: it goes from {times[i]} to {times[i + 1]}. Add the missing "
            f"steps with asfreq or reindex, or model uneven times with discretize. {advice}"
        )


def check_index(name: str, data: object, uneven: bool) -> None:
    """Raise if `data` is a table whose index is unsorted, or irregular unless `uneven`."""
    if not is_table(data) or len(index := data.index) < 2:
        return
    import pandas as pd

    if isinstance(index, pd.RangeIndex) and index.step > 0:
        return
    if isinstance(index, pd.DatetimeIndex) and index.freq is not None and index.freq.n > 0:
        return
    _check_times(name, index, uneven)


def find_common_grid(items: Sequence[Table]) -> CommonGrid | None:
    """Find evenly spaced times that contain the indexes of all `items`, if they are tables."""
    if not all(map(is_table, items)):
        return None
    return time_index.find_common_grid([item.index for item in items])


def check_indexes(name: str, items: Sequence[Table], allows_uneven_times: bool) -> None:
    """Apply `check_index` to each of `items`."""
    if find_common_grid(items) is None:
        for i, item in enumerate(items):
            check_index(f"{name}[{i}]", item, allows_uneven_times)


def _is_default_index(index: Index) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _check_same_start(name: str, expected: Index, actual: Index) -> None:
    count = min(len(expected), len(actual))
    if expected.equals(actual) or _is_default_index(expected) or _is_default_index(actual):
        return
    if expected.nlevels > 1 or actual.nlevels > 1:
        return
    expected, actual = time_index.convert_dates(expected), time_index.convert_dates(actual)
    if not (is_different := expected[:count] != actual[:count]).any():
        return
    i = is_different.argmax()
    raise ValueError(f"Row {i} of {name} is for {actual[i]}, but that of y is for {expected[i]}")


def check_aligned(y: object, inputs: object) -> None:
    """Raise if both have row labels, and those of `inputs` do not start with those of `y`."""
    if inputs is None:
        return
    if isinstance(y, Panel) and isinstance(inputs, Panel):
        if not y.ids.equals(inputs.ids):
            difference = list(y.ids.symmetric_difference(inputs.ids)[:3]) or "their order"
            raise ValueError(f"y and inputs have other series: they differ in {difference}")
        if (is_different := y.times[y.starts] != inputs.times[inputs.starts]).any():
            id = y.ids[is_different.argmax()]
            _check_same_start(f"inputs[{id!r}]", y[id].index, inputs[id].index)
        longest_id = y.ids[y.lengths.argmax()]
        y, inputs = y[longest_id], inputs[longest_id]
    elif isinstance(y, Panel) and is_table(inputs):
        y = [y[y.ids[i]] for i in np.unique(y.starts, return_index=True)[1]]
    for i, sequence in enumerate(y if isinstance(y, list | tuple) else [y]):
        name, table = "inputs", inputs
        if isinstance(inputs, list | tuple) and i < len(inputs):
            name, table = f"inputs[{i}]", inputs[i]
        if is_table(sequence) and is_table(table):
            _check_same_start(name, sequence.index, table.index)
