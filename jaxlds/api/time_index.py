"""Infer the step of a pandas index of times, and extend it. pandas is imported only on use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

from jaxlds.typing import HostArray

if TYPE_CHECKING:
    from pandas import DateOffset, Index, Timedelta
else:
    DateOffset = Index = Timedelta = object

Step: TypeAlias = int | float | DateOffset | Timedelta  # The difference between consecutive times.

_STEP_TOLERANCE = 0.15  # Relative to a step, because fractional years such as 1959.08 are rounded.


def convert_dates(index: Index) -> Index:
    """Convert categories, `datetime` objects and Arrow's dates and durations to pandas' types."""
    import pandas as pd

    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(np.asarray(index), name=index.name)
    if index.dtype == object and index.inferred_type in ("date", "datetime"):
        return pd.DatetimeIndex(index)
    if index.dtype.kind in "mM" and not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        index_type = pd.DatetimeIndex if index.dtype.kind == "M" else pd.TimedeltaIndex
        return index_type(index.to_numpy(object, na_value=None), name=index.name)
    return index


def to_times(subject: str, index: Index) -> Index:
    """Convert `index` to dates, periods, durations or numbers; raise if a time is missing."""
    import pandas as pd

    index = convert_dates(index)
    if index.dtype.kind not in "iufmM" and not isinstance(index, pd.PeriodIndex):
        raise TypeError(
            f"{subject} holds {index.inferred_type} values, such as {index[0]!r}, whose order in "
            "time is unknown. Convert them with pd.to_datetime, or number the rows"
        )
    if index.hasnans:
        raise ValueError(f"{subject} has a missing time, in row {index.isna().argmax()}")
    return index


def to_ticks(times: Index) -> HostArray:
    """Convert `times` to numbers in their own unit."""
    return times.asi8 if hasattr(times, "asi8") else times.to_numpy()


def _infer_frequency(times: Index) -> DateOffset | None:
    """Infer a frequency with pandas, and verify it: pandas overlooks some missing rows."""
    import pandas as pd

    if (step := pd.DatetimeIndex(times, freq="infer").freq) is None:
        return None
    for naive in (
        (times,) if times.tz is None else (times.tz_localize(None), times.tz_convert(None))
    ):
        if (pd.date_range(naive[0], periods=len(naive), freq=step) == naive).all():
            return step
    return None


def _infer_calendar_step(times: Index) -> Step | None:
    import pandas as pd

    step = _infer_frequency(times)
    # A few consecutive months can be equally long, so months take precedence over days.
    if step is not None and not isinstance(step, pd.offsets.Day | pd.offsets.Tick):
        return step
    local = times.tz_localize(None).to_numpy()
    months = local.astype("M8[M]")
    differences, time_in_month = np.diff(months.astype(int)), local - months
    if (differences == differences[0]).all() and differences[0]:
        if times.is_month_end.all():
            return pd.offsets.MonthEnd(int(differences[0]))
        if (time_in_month == time_in_month[0]).all():
            return pd.DateOffset(months=int(differences[0]))
    return times[1] - times[0] if len(times) == 2 else step


def infer_step(times: Index) -> Step | None:
    """Infer the constant step between the increasing `times`; None if they are irregular."""
    import pandas as pd

    if isinstance(times, pd.RangeIndex):
        return times.step
    if isinstance(times, pd.DatetimeIndex | pd.TimedeltaIndex) and times.freq is not None:
        return times.freq
    if len(times) < 2:
        return 1 if isinstance(times, pd.PeriodIndex) or times.dtype.kind in "iu" else None
    if isinstance(times, pd.DatetimeIndex):
        return _infer_calendar_step(times)
    differences = np.diff(to_ticks(times))
    if times.dtype.kind == "f":
        return (
            differences.mean()
            if np.ptp(differences) <= _STEP_TOLERANCE * differences.mean()
            else None
        )
    if (differences != differences[0]).any():
        return None
    return times[1] - times[0] if isinstance(times, pd.TimedeltaIndex) else int(differences[0])


class CommonGrid(NamedTuple):
    """Evenly spaced `times`, of which each of N indexes is a contiguous segment."""

    times: Index
    step: Step
    starts: Int[HostArray, "N"]  # Indices into `times`.
    lengths: Int[HostArray, "N"]


def _from_ticks(ticks: HostArray, like: Index) -> Index:
    import pandas as pd

    if isinstance(like, pd.PeriodIndex):
        return pd.PeriodIndex.from_ordinals(ticks, freq=like.freq, name=like.name)
    if not isinstance(like, pd.DatetimeIndex):
        return pd.Index(ticks, name=like.name)
    times = pd.DatetimeIndex(ticks.view(f"M8[{like.unit}]"), name=like.name)
    return times if like.tz is None else times.tz_localize("UTC").tz_convert(like.tz)


def find_common_grid(indexes: Sequence[Index]) -> CommonGrid | None:
    """Find one even grid for all `indexes`, which is much faster than inferring each one's step."""
    import pandas as pd

    first, lengths = indexes[0], np.array([len(index) for index in indexes])
    is_supported = isinstance(first, pd.DatetimeIndex | pd.PeriodIndex) or first.dtype == np.int64
    if not is_supported or len({index.dtype for index in indexes}) > 1 or not lengths.all():
        return None
    positions, unique_ticks = pd.factorize(np.concatenate(list(map(to_ticks, indexes))), sort=True)
    times = _from_ticks(unique_ticks, first)
    offsets, increments = np.cumsum(lengths) - lengths, np.diff(positions, prepend=0)
    increments[offsets] = 1
    if times.hasnans or (increments != 1).any() or (step := infer_step(times)) is None:
        return None
    if isinstance(first, pd.DatetimeIndex) and {index.freq for index in indexes} - {None, step}:
        return None
    return CommonGrid(times, step, positions[offsets], lengths)


def generate_times(times: Index, position: int, step: Step, count: int) -> Index:
    """Generate `count` times at intervals of `step`, starting at `times[position]`."""
    import pandas as pd

    first = times[position]
    if type(step) is pd.DateOffset:  # Repeated addition would clip day 30 to 28 after February.
        generated = pd.DatetimeIndex([first + step * i for i in range(count)])
    elif isinstance(times, pd.DatetimeIndex):
        generated = pd.date_range(first, periods=count, freq=step)
    elif isinstance(times, pd.TimedeltaIndex):
        generated = pd.timedelta_range(first, periods=count, freq=step)
    elif isinstance(times, pd.PeriodIndex):
        generated = pd.PeriodIndex.from_ordinals(
            first.ordinal + step * np.arange(count), freq=times.freq
        )
    else:
        generated = pd.Index(first + step * np.arange(count))
    return generated.rename(times.name)


def extend_index(subject: str, index: Index, count: int) -> Index:
    """Generate the `count` times that follow those of `index`."""
    times = to_times(subject, index)
    if (
        not (times.is_monotonic_increasing and times.is_unique)
        or (step := infer_step(times)) is None
    ):
        raise ValueError(
            f"{subject} has no regular step, so a forecast cannot continue it. Give it a "
            "frequency with asfreq, or pass the future times themselves as like="
        )
    return generate_times(times, -1, step, count + 1)[1:]
