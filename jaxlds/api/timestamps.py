"""Convert timestamps to intervals. They are subtracted before any cast to a narrower dtype."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxlds.api import arrays, validation
from jaxlds.inference.problem import is_traced
from jaxlds.typing import AnyArray, Shape

# An interval is resolved if it spans this many units in the last place of its timestamps. The
# second limit is for times that start near zero, where no other origin would do better.
_MIN_ULPS, _MIN_ULPS_NEAR_ORIGIN = 100, 4
_MIN_INTERVAL_COUNT = 8  # Among fewer intervals, most may be short by chance.


class _Times(NamedTuple):
    values: AnyArray  # Numbers, datetime64 or timedelta64.
    kind: str  # As error messages name it. Only times of one kind can be subtracted.


def _convert_scalar(time: Any) -> Any:
    """Convert a Python or pandas date or duration to NumPy, in UTC if it has a time zone."""
    time = time.to_timestamp() if hasattr(time, "ordinal") else time  # A pandas Period.
    if hasattr(time, "to_numpy"):
        return time.to_numpy()
    if getattr(time, "tzinfo", None) is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(time, datetime.date):
        return np.datetime64(time)
    return np.timedelta64(time) if isinstance(time, datetime.timedelta) else time


def _parse_times(name: str, times: object) -> _Times:
    if is_traced(times) or isinstance(times, jax.Array):
        return _Times(arrays.to_array(name, times), "numbers")
    # The dtypes of pandas, pandas with Arrow, Arrow and Polars.
    dtype = getattr(times, "dtype", getattr(times, "type", None))
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    has_zone = bool(getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None))
    # Given a datetime64 dtype, pandas converts to UTC without making an object of each date.
    values = np.asarray(times, getattr(dtype, "base", None) if has_zone else None)
    if values.dtype == object:
        zone_flags = {getattr(item, "tzinfo", None) is not None for item in values.flat}
        if len(zone_flags) > 1:
            raise ValueError(f"{name} mixes dates with a time zone and missing or naive dates")
        has_zone = True in zone_flags
        values = np.array([_convert_scalar(item) for item in values.flat]).reshape(values.shape)
    if values.dtype.kind not in "mM":
        if values.dtype.kind in "US":
            raise TypeError(f"{name} holds strings; expected numbers or dates. Parse them first")
        numbers = arrays.to_array(name, times if np.ma.isMaskedArray(times) else values)
        return _Times(numbers.astype(float) if numbers.dtype == object else numbers, "numbers")
    validation.raise_if_any(name, np.isnat(values), "expected a date or a duration", values)
    if values.dtype.kind == "m":
        return _Times(values, "durations")
    # Months and years differ in length, so they are converted to a unit that does not.
    values = values.astype(np.promote_types(values.dtype, "M8[D]"))
    return _Times(values, f"dates {'with' if has_zone else 'without'} a time zone")


def _get_tick_length(dtype: np.dtype, time_unit: object) -> float:
    """Get the length of one tick of a datetime64 or timedelta64 `dtype` in `time_unit`."""
    tick_unit, tick_count = np.datetime_data(dtype)
    tick = np.array(tick_count, f"m8[{tick_unit}]")
    try:
        unit = "s" if time_unit is None else time_unit
        unit = np.array(1, f"m8[{unit}]") if isinstance(unit, str) else _convert_scalar(unit)
        if np.datetime_data(unit.dtype)[0] != "generic" and unit > 0 * unit:
            return float(tick / unit)
    except (TypeError, AttributeError):
        pass
    raise ValueError(
        f"time_unit is {time_unit!r} for times of dtype {dtype}; expected a positive timedelta or "
        "one of 'W', 'D', 'h', 'm', 's', 'ms', 'us', 'ns'. Months and years have no fixed length"
    )


def _has_lost_resolution(
    xp: ModuleType, times: AnyArray, intervals: AnyArray, dtype: np.dtype
) -> AnyArray | np.bool_:
    """Test, for each sequence, whether rounding `times` to `dtype` may have distorted intervals."""
    eps, magnitude = float(jnp.finfo(dtype).eps), xp.abs(times).max(-1)
    is_far_from_origin = magnitude > 2 * intervals.sum(-1)
    min_ulps = xp.where(is_far_from_origin, _MIN_ULPS, _MIN_ULPS_NEAR_ORIGIN)[..., None]
    exponents = xp.frexp(xp.maximum(abs(times[..., 1:]), abs(times[..., :-1])))[1]
    is_coarse = intervals < xp.ldexp(min_ulps * eps / 2, exponents)
    holds_integers, is_positive = magnitude <= 2 / eps, intervals > 0
    is_exact = holds_integers & (times == xp.round(times)).all(-1)
    is_mostly_coarse = 2 * (is_coarse & is_positive).sum(-1) > is_positive.sum(-1)
    is_mostly_coarse &= intervals.shape[-1] >= _MIN_INTERVAL_COUNT
    # In float32 Unix times, a repeated time cannot be told from one that is a minute later.
    is_ambiguous = ~holds_integers & is_far_from_origin & is_coarse.any(-1) & (eps > 1e-10)
    return ~is_exact & (is_mostly_coarse | is_ambiguous)


def _subtract_times(
    name: str, times: _Times, previous: _Times | None, time_unit: object
) -> Float[AnyArray, "*batch T"]:
    """Compute the intervals that lead to `times`. Without a `previous` time the first is 0."""
    parts = [times.values]
    xp: ModuleType = jnp if is_traced((times, previous)) else np
    if previous is not None:
        if previous.kind != times.kind:
            raise TypeError(
                f"{name} holds {times.kind} and previous_time holds {previous.kind}; "
                "expected the same kind"
            )
        parts.insert(0, xp.broadcast_to(previous.values, times.values.shape[:-1])[..., None])
    if time_unit is not None and times.kind == "numbers":
        raise ValueError(f"time_unit is {time_unit!r}, but {name} holds numbers; expected dates")
    values = xp.concatenate([xp.asarray(part) for part in parts], -1)
    earlier = xp.concatenate([values[..., :1], values[..., :-1]], -1)
    is_valid = xp.isfinite(values) & (values >= earlier)
    if xp is np:
        expectation = "expected finite times that never decrease"
        if previous is not None:
            validation.raise_if_any("previous_time", ~is_valid[..., 0], expectation, values[..., 0])
            expectation += ", starting from previous_time"
        is_invalid = ~is_valid[..., len(parts) - 1 :]
        validation.raise_if_any(name, is_invalid, expectation, np.asarray(times.values))
    is_valid = is_valid.all(-1)

    if jnp.issubdtype(values.dtype, jnp.floating):
        intervals = xp.diff(values)
        dtypes = [x.dtype for x in (values, *parts) if jnp.issubdtype(x.dtype, jnp.floating)]
        dtype = min(dtypes, key=lambda x: x.itemsize)
        is_unresolved = _has_lost_resolution(xp, values, intervals, dtype)
        if xp is np:
            expectation = (
                f"is too large for {dtype} to resolve its intervals. Pass the original times as "
                "dates, integers or NumPy float64, or subtract an origin before converting them"
            )
            validation.raise_if_any(name, is_unresolved, expectation)
        is_valid &= ~is_unresolved
    else:
        # Unsigned differences of ordered integers cannot overflow.
        intervals = xp.diff(values.view(f"uint{8 * values.dtype.itemsize}")).astype(float)
        if times.kind != "numbers":
            intervals = intervals * _get_tick_length(values.dtype, time_unit)
    intervals = xp.pad(intervals, [(0, 0)] * is_valid.ndim + [(int(previous is None), 0)])
    return xp.where(is_valid[..., None], intervals, xp.nan)


def _check_previous_shape(previous: _Times | None, batch_shape: Shape) -> None:
    if previous is not None and previous.values.shape not in ((), batch_shape):
        raise ValueError(
            f"previous_time has shape {previous.values.shape}; expected one time"
            + f", or {batch_shape} for one per sequence" * len(batch_shape)
        )


def _subtract_ragged_times(
    times: Sequence[object], previous: _Times | None, time_unit: object
) -> Float[AnyArray, "N T"]:
    _check_previous_shape(previous, (len(times),))
    rows = []
    for i, row in enumerate(times):
        parsed, row_previous = _parse_times(name := f"times[{i}]", row), previous
        if parsed.values.ndim != 1 or not parsed.values.size:
            raise ValueError(f"{name} has shape {parsed.values.shape}; expected (T,) with T > 0")
        if previous is not None and previous.values.ndim:
            row_previous = previous._replace(values=previous.values[i])
        rows.append(_subtract_times(name, parsed, row_previous, time_unit))
    xp: ModuleType = jnp if is_traced(rows) else np
    length = max(map(len, rows))
    # Zero intervals as padding would have singular covariances, which some methods reject.
    fill_values = [xp.where(row.max() == 0, 1, row.max()) for row in rows]
    pairs = zip(rows, fill_values, strict=True)
    return xp.stack([xp.append(row, xp.full(length - len(row), fill)) for row, fill in pairs])


def compute_intervals(
    times: object, previous_time: object, time_unit: object
) -> Float[AnyArray, "*batch T"]:
    """Compute the interval that leads to each time: (T,), or (N, T) for a batch or a list.

    A list is padded to its longest sequence. If the times of a sequence are invalid and traced,
    all its intervals are NaN.
    """
    previous = None if previous_time is None else _parse_times("previous_time", previous_time)
    if arrays.is_list_of_sequences(times):
        return _subtract_ragged_times(times, previous, time_unit)
    values, kind = _parse_times("times", times)
    if previous is not None and values.shape == previous.values.shape and values.ndim < 2:
        values = values[..., None]  # One step of each stream.
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"times has shape {values.shape}; expected (T,), (N, T) or a list of sequences, "
            "or one time together with previous_time"
        )
    _check_previous_shape(previous, values.shape[:-1])
    return _subtract_times("times", _Times(values, kind), previous, time_unit)
