"""Split an eager call into chunks, to bound its memory and the number of shapes that it compiles.

Chunks change no result. Their shapes are rounded up, so calls of other sizes share their programs.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxlds import backend
from jaxlds.api import limits, padding
from jaxlds.api.reading import Arguments, BatchIndices, Chunk
from jaxlds.backend import bucketing
from jaxlds.backend.bucketing import PaddingCost
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem, is_traced
from jaxlds.typing import HostArray, PyTree, Tree

WORKING_BYTES = 2**29  # On a CPU, for the data, results and copies of a chunk.
FREE_PADDING = 100_000  # Steps of padding that cost less than compiling for another length.
_MAX_PADDING_RATIO = 1.5  # Beyond those, the limit on padded steps over actual steps.

# Removes the given number of padded time steps from a result with the given number of batch axes.
Crop = Callable[[PyTree, int, int], PyTree]


class ResourceEstimate(NamedTuple):
    """An estimate of the resources that a call needs for one sequence."""

    values_per_step: int  # In memory, besides the data.
    constant_values: int = 0  # In memory, independent of the length.
    cost: PaddingCost | None = None  # None if the call must not be padded.


def count_particle_values(arguments: Arguments, method: Method | None, keeps_history: bool) -> int:
    """Compute a lower bound on the values that a particle method holds for one sequence."""
    particle_count = int(getattr(method, "num_particles", 0))
    if not particle_count:
        return 0
    limits.check_limit("num_particles", particle_count, limits.MAX_PARTICLES)
    copy_count = 4 + arguments.length * keeps_history
    return particle_count * (arguments.model.sizes().states + 1) * copy_count


def _get_device_memory() -> int:
    statistics = jax.local_devices()[0].memory_stats() or {}
    return int(statistics.get("bytes_limit", limits.get_host_memory()))


def _get_working_bytes() -> int:
    return min(WORKING_BYTES, limits.get_host_memory() // 4)


def check_working_memory(arguments: Arguments, value_count: int) -> None:
    """Raise if the device cannot hold `value_count` values that cannot be split into chunks."""
    if (size := value_count * arguments.dtype.itemsize) >= _get_working_bytes():
        advice = "Pass fewer steps, channels, particles or restarts"
        limits.check_memory("The call", size, advice, _get_device_memory())


def check_length(arguments: Arguments) -> None:
    """Raise if a step counter would overflow."""
    step_count, limit = arguments.length + arguments.horizon, limits.MAX_SEQUENCE_LENGTH
    limits.check_limit("The sequence length", step_count, limit, "Pass fewer steps", MemoryError)


def is_eager_on_one_device(arguments: Arguments) -> bool:
    """Test whether Python can read the arguments, and so split them."""
    arrays = arguments.model, arguments.y, arguments.inputs, arguments.after
    return arguments.sharding is None and not backend.is_transformed() and not is_traced(arrays)


def group_by_length(arguments: Arguments) -> list[tuple[BatchIndices | None, int]]:
    """Group sequences of similar length, into at most log(longest) / log(1.5) groups.

    Returns:
        The batch indices and the greatest length of each group, longest first.
    """
    if arguments.lengths is None or not arguments.can_change_length:
        return [(None if arguments.count is None else np.arange(arguments.count), arguments.length)]
    order = np.argsort(-arguments.lengths, kind="stable")
    groups: list[tuple[BatchIndices | None, int]] = []
    while len(order):
        lengths = arguments.lengths[order].astype(int)
        padded_steps = lengths[0] * np.arange(1, len(order) + 1)
        is_affordable = padded_steps <= _MAX_PADDING_RATIO * lengths.cumsum() + FREE_PADDING
        size = np.flatnonzero(is_affordable)[-1] + 1
        groups.append((np.sort(order[:size]), max(1, int(lengths[0]))))
        order = order[size:]
    return groups


def _split_group(
    arguments: Arguments,
    batch_indices: BatchIndices | None,
    length: int,
    resources: ResourceEstimate,
    chunk_size: int | None,
) -> list[Chunk]:
    """Split a group into chunks of one shape, with about equally many sequences."""
    if batch_indices is None:
        return [Chunk(None, length, 1, padding.round_length(arguments, length, 1, resources.cost))]
    count = len(batch_indices)
    chunk_size = chunk_size or padding.round_count(count, length, resources.cost, is_divisible=True)
    padded_length = padding.round_length(arguments, length, max(chunk_size, count), resources.cost)
    step_size = 4 * arguments.channel_count + resources.values_per_step
    value_count = (padded_length + arguments.horizon) * step_size + resources.constant_values
    available_bytes = _get_working_bytes() if backend.is_on_cpu() else _get_device_memory() // 4
    max_size = max(1, available_bytes // (value_count * arguments.dtype.itemsize))
    if max_size < chunk_size:
        power_of_two = 1 << max_size.bit_length() - 1
        chunk_size = min(
            power_of_two, padding.round_count(count, 1, resources.cost, is_divisible=True)
        )
    splits = np.array_split(batch_indices, -(-count // chunk_size))
    return [Chunk(indices, length, chunk_size, padded_length) for indices in splits]


def plan_chunks(
    arguments: Arguments, resources: ResourceEstimate, chunk_size: int | None = None
) -> list[Chunk]:
    """Choose the chunks of a batch, longest first; none if it is best run as it is."""
    if not is_eager_on_one_device(arguments):
        return []
    chunks = [
        chunk
        for batch_indices, length in group_by_length(arguments)
        for chunk in _split_group(arguments, batch_indices, length, resources, chunk_size)
    ]
    return chunks if len(chunks) > 1 or resources.cost is not None else []


def plan_pooled_chunks(
    arguments: Arguments, cost: PaddingCost | None, is_sampled: bool
) -> list[Chunk]:
    """Choose the chunks of a pooled fit, which holds them all at once: one for each length.

    If the fit `is_sampled` in minibatches, there is one chunk, with no added sequences.
    """
    groups = group_by_length(arguments)
    if is_sampled or arguments.varies_in_time:
        all_indices = groups[0][0] if len(groups) == 1 else np.arange(arguments.count or 0)
        groups = [(all_indices, arguments.length)]
    chunks = []
    for batch_indices, length in groups:
        count = 1 if batch_indices is None else len(batch_indices)
        if not is_sampled and arguments.has_batched_y:
            count = padding.round_count(count, length, cost, is_divisible=False)
        padded_length = padding.round_length(arguments, length, count, cost)
        chunks.append(Chunk(batch_indices, length, count, padded_length))
    return chunks if len(chunks) > 1 or cost is not None else []


def read_problems(arguments: Arguments, chunks: list[Chunk]) -> Iterator[Problem]:
    """Read the `chunks` one at a time, or the whole batch if there are none."""
    return map(arguments.read_chunk, chunks) if chunks else iter([arguments.read_all()])


def check_result_size(
    function: Callable[[Problem], PyTree],
    arguments: Arguments,
    chunks: list[Chunk],
    resources: ResourceEstimate,
) -> None:
    """Raise if the results of `function` for the whole batch would exceed the device's memory."""
    check_length(arguments)
    count, step_count = arguments.count or 1, arguments.length + arguments.horizon
    value_count = count * (step_count * resources.values_per_step + resources.constant_values)
    is_small = value_count * arguments.dtype.itemsize < _get_working_bytes()
    if is_small or not is_eager_on_one_device(arguments):
        return
    check_working_memory(arguments, resources.constant_values)
    first = next(read_problems(arguments, [x._replace(padded_length=x.length) for x in chunks[:1]]))
    with backend.standard_numerics():
        shapes = jax.tree.leaves(jax.eval_shape(function, first))
    size = sum(x.size * x.dtype.itemsize for x in shapes) * count // (first.count or 1)
    advice = (
        f"Pass {'fewer sequences at a time' if count > 1 else 'fewer steps'}; or under jax.jit "
        "return only what you need of it, such as .mean. log_likelihood and fit keep nothing for "
        "each step."
    )
    subject = f"The result for {count:,} x {step_count:,} steps"
    limits.check_memory(subject, size, advice, _get_device_memory())


def crop_steps(result: Tree, step_count: int, batch_rank: int) -> Tree:
    """Remove the last `step_count` rows of each array that has an axis after its batch axes."""
    rows = (slice(None),) * batch_rank + (slice(-step_count),)
    return jax.tree.map(lambda x: x[rows] if x.ndim > batch_rank else x, result)


def _write_chunk(chunk: Chunk, destination: HostArray, source: HostArray) -> None:
    assert chunk.batch_indices is not None
    destination[(chunk.rows, *map(slice, source.shape[1:]))] = source[: len(chunk.batch_indices)]


@dataclasses.dataclass
class ResultCollector:
    """Assembles the results of `chunks`, in their order, into those of the whole batch.

    Steps past the length of a chunk are NaN, or -1 in integer arrays.
    """

    chunks: list[Chunk]
    sequence_count: int
    crop: Crop | None  # None if the results have no time axis.
    finished_count: int = 0
    _result: PyTree = None
    _is_on_host: bool = False

    def _allocate(self, first: HostArray) -> HostArray:
        array = bucketing.allocate_aligned((self.sequence_count, *first.shape[1:]), first.dtype)
        if self.chunks[-1].length < self.chunks[0].length:
            array.fill(np.nan if first.dtype.kind == "f" else -1)
        return array

    def add_result(self, result: PyTree) -> None:
        """Store the result of the next chunk."""
        chunk = self.chunks[self.finished_count]
        excess = 0 if self.crop is None else chunk.padded_length - chunk.length
        self._is_on_host = bool(
            len(self.chunks) > 1 or chunk.padded_count != self.sequence_count or excess
        )
        if self._is_on_host:
            result = jax.tree.map(np.asarray, result)
        if self.crop and excess:
            result = self.crop(result, excess, int(chunk.batch_indices is not None))
        if not self._is_on_host:
            self._result = result
        elif chunk.batch_indices is None:
            self._result = jax.tree.map(np.copy, result)
        else:
            if self._result is None:  # The first chunk is the longest.
                self._result = jax.tree.map(self._allocate, result)
            jax.tree.map(functools.partial(_write_chunk, chunk), self._result, result)
        self.finished_count += 1

    def get_result(self) -> PyTree:
        """Get the result of the whole batch, once all chunks have been added."""
        return jax.device_put(self._result, may_alias=True) if self._is_on_host else self._result


def map_chunks(
    function: Callable[[Problem], Tree],
    arguments: Arguments,
    chunks: list[Chunk],
    resources: ResourceEstimate,
    crop: Crop | None = None,
) -> Tree:
    """Compute `function(arguments.read_all())`, one chunk at a time."""
    check_result_size(function, arguments, chunks, resources)
    with backend.standard_numerics():
        if not chunks:
            return function(arguments.read_all())
        collector = ResultCollector(chunks, arguments.count or 1, crop)
        for chunk in chunks:
            collector.add_result(function(arguments.read_chunk(chunk)))
    return collector.get_result()
