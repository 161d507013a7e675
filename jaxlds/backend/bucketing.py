"""Round lengths and batch sizes up to a few buckets, so that a new size seldom compiles.

Each function selects the coarsest rounding whose padding is estimated to fit in a time budget. The
estimates change no result, and need only be accurate to a small factor.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxlds.backend import programs, targets
from jaxlds.backend.tracing import Result
from jaxlds.typing import HostArray, PyTree

_MIN_LENGTHS = (1024, 256, 64, 16)
_MAX_COARSE_LENGTH = 2**14
_MAX_PADDING_VALUES = 2**22  # This limit applies even if the kernel skips the padding.
_NEGLIGIBLE_PADDING_VALUES = 2**16  # Padding of negligible cost, at a few operations per row.
_ALIGNMENT = 64  # In bytes.
_LANE_COUNT = 8  # A batch of up to this many sequences takes about as long as one.
_STEPS_PER_DOUBLING = 4  # The finest rounding therefore adds at most 25%.


class PaddingCost(NamedTuple):
    """Estimated times in seconds, summed over all the passes of a call."""

    step: float  # One time step of one sequence.
    padding_step: float  # One time step after the end of the data.
    budget: float  # The time allowed for all the padding along one axis.


def _round_to_power(size: int, base: int, first: int = 1) -> int:
    while first < size:
        first *= base
    return first


def _round_finely(size: int) -> int:
    unit = max(1, _round_to_power(size, 2) // (2 * _STEPS_PER_DOUBLING))
    return -(-size // unit) * unit


def round_length(length: int, count: int, width: int, cost: PaddingCost) -> int:
    """Return the padded length for `count` sequences with `width` values per time step.

    A `length` of 1 is never padded.
    """
    seconds = cost.padding_step * max(count, _LANE_COUNT)
    max_padding = min(cost.budget / seconds, _MAX_PADDING_VALUES / (count * max(width, 1)))
    if length == 1:
        return 1
    # This does not depend on `length`, so all lengths below it share a program.
    shortest = next((x for x in _MIN_LENGTHS if x <= max_padding), 1)
    coarse, is_skipped = _round_to_power(length, 4, shortest), cost.step > 10 * cost.padding_step
    if coarse - length <= max_padding or (
        is_skipped and coarse * count * width <= _MAX_PADDING_VALUES
    ):
        return coarse if coarse <= _MAX_COARSE_LENGTH else _round_to_power(length, 2)
    doubled = _round_to_power(length, 2)
    return doubled if doubled - length <= max_padding else _round_finely(length)


def round_batch_size(count: int, max_padding: float, is_divisible: bool) -> int:
    """Return the padded batch size, which adds at most `max_padding` sequences or 25%.

    If the batch `is_divisible` into chunks, the result is the chunk size, and may be below `count`.
    """
    min_chunk_size = 2 * targets.count_parallel_sequences()
    if is_divisible and count > min_chunk_size:
        chunk_sizes = (
            min_chunk_size * 4**k
            for k in range(int(math.log(count / min_chunk_size, 4)) + 1, -1, -1)
        )
        return next(
            (x for x in chunk_sizes if -count % x <= max(max_padding, count / 4)),
            _round_finely(count),
        )
    coarse = (_round_to_power(count, base) for base in (16, 4, 2))
    return next((x for x in coarse if x - count <= max_padding), _round_finely(count))


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> HostArray:
    """Allocate an uninitialised array that is aligned so that JAX can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def pad_axis(x: ArrayLike, axis: int, size: int, fill: float | None = None) -> HostArray:
    """Pad `axis` of `x` to `size` with `fill`, or with copies of the last entry if it is None."""
    x, axis = np.asarray(x), axis % np.ndim(x)
    if x.shape[axis] == size:
        return x
    result = allocate_aligned((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    source, target = np.swapaxes(x, 0, axis), np.swapaxes(result, 0, axis)
    target[: len(source)] = source
    target[len(source) :] = source[-1] if fill is None else fill
    return result


def map_rows(
    function: Callable[..., Result], rows: PyTree, *args: PyTree, temporary_size: int = 0
) -> Result:
    """Return `function(rows, *args)`, computed with the leading axis of `rows` padded to a bucket.

    `function` must process each row independently. `temporary_size` is the number of values that
    it computes for one row, if that far exceeds the row's own size.
    """
    if not programs.can_use_programs((rows, args)):
        return function(rows, *args)
    count, size = len(jax.tree.leaves(rows)[0]), sum(map(np.size, jax.tree.leaves(rows)))
    max_padding = _NEGLIGIBLE_PADDING_VALUES * count / max(size + count * temporary_size, 1)
    padded_count = round_batch_size(
        max(count, 1024 * (max_padding >= 1024)), max_padding, is_divisible=False
    )
    results = function(jax.tree.map(lambda x: pad_axis(x, 0, padded_count), rows), *args)
    return jax.tree.map(lambda x: np.asarray(x)[:count], results)
