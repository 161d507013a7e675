"""Convert numbers and sequences, in the forms that users hold, to arrays of one dtype."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike, DTypeLike

from jaxlds import backend
from jaxlds.api import limits, tables
from jaxlds.api.tables import Panel, Table, is_list_of_sequences
from jaxlds.inference.problem import is_traced
from jaxlds.typing import AnyArray, HostArray, Tree

# One sequence (T, m), or (T,) if m = 1; a batch (N, T, m); or a list of sequences of any lengths.
Observations: TypeAlias = ArrayLike | jax.Array | Table | Panel | Sequence[ArrayLike | Table]
Inputs: TypeAlias = Observations  # With k columns instead of m.
Sequences: TypeAlias = AnyArray | list[AnyArray]  # The same after conversion.

_MIN_RELATIVE_RANGE = 30 * np.finfo(np.float32).eps  # The least variation that float32 resolves.
_SCREENED_ROW_COUNT = 8
_FIRST_SEQUENCE_REASON = "the first sequence has that many columns"


def parse_count(name: str, value: object, least: int, limit: int | None = None) -> int:
    """Return the static integer `value`, or raise unless it lies between `least` and `limit`."""
    if is_traced(value):
        raise TypeError(f"{name} sets the shape of the result, so it must be static under jit")
    if not isinstance(value, int | np.integer | jax.Array) or value < least:
        raise ValueError(f"{name} is {value!r}; expected an integer of at least {least}")
    if limit is not None:
        limits.check_limit(name, operator.index(value), limit)
    return operator.index(value)


def fetch_values(function: str, tree: Tree) -> Tree:
    """Make `tree` readable in this process, or raise an error that names `function`.

    The model of a multi-process fit is replicated, so each process can read all of it.
    """

    def fetch_leaf(leaf: jax.Array) -> AnyArray:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"{function} needs concrete values; call it outside jit and vmap")
        if getattr(leaf, "is_fully_addressable", True):
            return leaf
        if not leaf.is_fully_replicated:
            raise TypeError(
                f"{function} got arrays that are sharded over several processes. Gather them with "
                "jax.experimental.multihost_utils.process_allgather(..., tiled=True)"
            )
        return np.asarray(leaf)

    return jax.tree.map(fetch_leaf, tree) if is_traced(tree) else tree


def _to_numpy(name: str, value: object) -> HostArray:
    if tables.is_table(value) or tables.is_columnar(value):
        value = tables.get_table_values(name, value)
    try:
        array = value if isinstance(value, np.ndarray) else np.ma.asarray(value)
        return array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not an array of numbers: {error}") from error


def to_array(name: str, value: object) -> AnyArray:
    """Convert `value` to a JAX or NumPy array of real numbers, with NaN for masked entries."""
    if type(value) is np.ndarray and value.dtype.kind == "f":  # A list may have a million of these.
        return value
    if value is None:
        raise TypeError(f"{name} is None; expected an array")
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array) else _to_numpy(name, value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers")
    if isinstance(array, np.ma.MaskedArray) and array.mask.any():
        # Integers have no NaN. As objects they can hold one without setting the result's dtype.
        return np.ma.filled(
            array.astype(array.dtype if array.dtype.kind == "f" else object), np.nan
        )
    return np.asarray(array) if isinstance(array, np.ndarray) else array


def cast_array(array: AnyArray, dtype: DTypeLike) -> AnyArray:
    """Convert `array` to `dtype`, without a copy if it has that dtype and is not weakly typed."""
    if isinstance(array, np.ndarray):
        with np.errstate(over="ignore"):  # Validation reports the infinity, with its index.
            return array.astype(dtype, copy=False)
    return array if array.dtype == dtype and not array.weak_type else array.astype(np.dtype(dtype))


def find_common_dtype(arrays: Sequence[AnyArray | np.generic]) -> np.dtype:
    """Find the widest floating-point dtype in `arrays`: at least float32, or JAX's default."""
    dtypes = {array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)}
    needs_float64 = not dtypes or any(dtype.itemsize > 4 for dtype in dtypes)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if needs_float64 else np.float32))


def reject_list_of_rows(y: Observations, channel_count: int | None) -> None:
    """Raise if `y` may be `tolist()` of one sequence (T, m), which would be read as T sequences.

    If `channel_count` is known and above 1, the check of the shapes catches that instead.
    """
    if not is_list_of_sequences(y) or tables.is_table(y[0]) or np.ndim(y[0]) != 1:
        return
    width = len(y[0])
    is_ambiguous = width == 1 or (channel_count is None and isinstance(y[0], list | tuple))
    if is_ambiguous and len(y) > width and all(np.shape(row) == (width,) for row in y):
        raise ValueError(
            f"y is a list of {len(y):,} items of length {width}, and a list is a batch of "
            "sequences. For one sequence with these rows pass np.array(y); for a batch, "
            "np.array(y)[..., None]"
        )


def _view_on_host(array: AnyArray) -> AnyArray:
    """View a CPU array in NumPy, because each operation in JAX would compile for its shape."""
    is_eager = isinstance(array, jax.Array) and backend.can_use_programs(array)
    return np.asarray(array) if is_eager and backend.is_on_cpu() else array


def to_sequences(name: str, data: Observations, allows_uneven_times: bool = False) -> Sequences:
    """Convert `data` to an array, or a list of sequences to a list of arrays.

    A list of numbers is one sequence. A pandas index must be sorted, and evenly spaced unless
    `allows_uneven_times`.
    """
    if isinstance(data, Panel):
        return data.sequences
    if isinstance(data, Mapping):
        raise TypeError(f"{name} is a mapping; for a batch, pass list({name}.values())")
    if not is_list_of_sequences(data):
        tables.check_index(name, data, allows_uneven_times)
        return _view_on_host(to_array(name, data))
    tables.check_indexes(name, data, allows_uneven_times)
    return [_view_on_host(to_array(f"{name}[{i}]", item)) for i, item in enumerate(data)]


def _ensure_columns(
    name: str, array: AnyArray, column_count: int, reason: str, allows_batch: bool
) -> AnyArray:
    if array.ndim == 1 and column_count == 1:
        return array[:, None]
    if array.ndim in (2, 2 + allows_batch) and array.shape[-1] == column_count:
        return array
    expected = f"(T, {column_count})" + " or (T,)" * (column_count == 1)
    advice = " A list is a batch of sequences; pass one sequence as an array."
    if allows_batch:
        expected += f", or (N, T, {column_count}) for a batch"
        advice = " For a table that holds many series, see panel." * (array.ndim == 2)
    raise ValueError(
        f"{name} has shape {array.shape}; expected {expected}, because {reason}.{advice}"
    )


def reshape_sequences(
    name: str, sequences: Sequences, column_count: int, reason: str = _FIRST_SEQUENCE_REASON
) -> tuple[Sequences, Int[HostArray, "N"] | None]:
    """Give each sequence the shape (T, column_count), or raise an error that cites `reason`.

    Returns:
        The sequences, and their lengths if they are a list.
    """
    if not isinstance(sequences, list):
        return _ensure_columns(name, sequences, column_count, reason, allows_batch=True), None
    items = [
        _ensure_columns(f"{name}[{i}]", item, column_count, reason, allows_batch=False)
        for i, item in enumerate(sequences)
    ]
    return items, np.array([len(item) for item in items], np.int32)


def pad_sequences(
    sequences: Sequences, dtype: DTypeLike, fill_value: float, min_length: int = 0
) -> AnyArray:
    """Join a list of sequences (T, m) into an array (N, T, m) of `dtype`. An array is only cast."""
    if not isinstance(sequences, list):
        return cast_array(sequences, dtype)
    lengths, has_tracers = np.array([len(item) for item in sequences]), is_traced(sequences)
    rows = (
        jnp.concatenate([cast_array(item, dtype) for item in sequences])
        if has_tracers
        else cast_array(np.concatenate(sequences), dtype)
    )
    shape = len(sequences), max(min_length, lengths.max()), rows.shape[1]
    batch = np.full(shape, fill_value, dtype)
    is_present = np.arange(batch.shape[1]) < lengths[:, None]
    if has_tracers:
        return jnp.asarray(batch).at[is_present].set(rows)
    batch[is_present] = rows
    return batch


def _compute_ranges(array: AnyArray) -> tuple[HostArray, HostArray]:
    """Compute each column's range over time: relative to its magnitude, and absolute."""
    low, high = np.fmin.reduce(np.asarray(array), -2), np.fmax.reduce(np.asarray(array), -2)
    with np.errstate(invalid="ignore"):
        return (high - low) / np.maximum(-low, high), high - low


def check_narrowing(
    name: str,
    original: Sequences,
    narrowed: AnyArray,
    batch_indices: Int[HostArray, "N"] | None = None,
    min_range: float = 0,
) -> None:
    """Raise if a column of `original` lost its variation in the float32 array `narrowed`.

    A range below `min_range` is ignored. `batch_indices` locate the sequences in the user's batch.
    """
    if narrowed.dtype != np.float32 or not narrowed.size or is_traced(original):
        return
    if all(item.dtype == narrowed.dtype for item in jax.tree.leaves(original)):
        return
    # The first rows suffice for nearly all data. They must exclude the zeros that pad inputs.
    row_count = _SCREENED_ROW_COUNT
    if isinstance(original, list) and name != "y":
        row_count = min(row_count, *map(len, original))
    if row_count and (_compute_ranges(narrowed[..., :row_count, :])[0] > _MIN_RELATIVE_RANGE).all():
        return
    relative, absolute = _compute_ranges(pad_sequences(original, np.float64, np.nan))
    is_lost = (relative > 1e-13) & (relative < _MIN_RELATIVE_RANGE) & (absolute > min_range)
    if is_lost.any():
        *sequence, column = np.argwhere(is_lost)[0].tolist()
        sequence = sequence if batch_indices is None else batch_indices[sequence].tolist()
        raise ValueError(
            f"{'Channel' if name == 'y' else 'Column'} {column} of {name}{sequence or ''} varies "
            f"by only {relative[is_lost][0]:.0e} of its level, which float32 cannot resolve. "
            "Subtract the level, or enable jax_enable_x64."
        )


def read_data(
    y: Observations,
    channels: int | None = None,
    source: str = _FIRST_SEQUENCE_REASON,
    name: str = "y",
) -> AnyArray:
    """Convert data without a model to an array ([N,] T, m), padded with NaN.

    By default m is the number of columns. Otherwise `source` tells the user why it is `channels`.
    """
    if name == "y":
        reject_list_of_rows(y, channels)
    sequences = to_sequences(name, y)
    dtype = find_common_dtype(jax.tree.leaves(sequences))
    sequences = reshape_sequences(name, sequences, channels or count_columns(sequences), source)[0]
    array = pad_sequences(sequences, dtype, np.nan)
    if not array.size:
        raise ValueError(f"{name} has shape {array.shape}; expected at least one step")
    check_narrowing(name, sequences, array)
    return array


def count_columns(sequences: Sequences) -> int:
    """Count the columns of the first sequence. A vector has one."""
    first = sequences[0] if isinstance(sequences, list) else sequences
    return int(first.shape[-1]) if first.ndim > 1 else 1
