"""Arrays in a scalar program. Small ones are unrolled; large ones are lazy or in buffers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np

from jaxlds.backend.scalar_ir import (
    INT32,
    Affine,
    Buffer,
    BufferKind,
    Builder,
    Index,
    Node,
    to_index,
)
from jaxlds.typing import Shape

Position = tuple[Index, ...]
# The kind of code being lowered, which sets the unrolling limits. See `control_flow`.
Context = Literal["top", "step", "warm", "cold"]


@dataclasses.dataclass(eq=False, slots=True)
class Array:
    """An array, represented by the function `get` that builds the nodes of one element."""

    shape: Shape
    dtype: np.dtype
    get: Callable[[Position], Node]  # Adds the nodes for one element to the current region.
    sources: frozenset[Buffer] = frozenset()  # The mutable buffers that `get` reads.
    cost: int = 0  # The number of operations that `get` adds, excluding loads.
    contiguous_axis: int | None = None
    storage: Buffer | None = None  # Set if the array is exactly this buffer, in row-major order.
    is_unrolled: bool = False
    is_donated: bool = False  # Whether its consumer may overwrite `storage`.


# A rule maps `(builder, eqn, *operands)` to its result, or to a list if the primitive has several.
Rule = Callable[..., Array | list[Array]]


class UnrollLimits(NamedTuple):
    """The largest size, and the longest axis, of an array that is unrolled."""

    max_size: int
    max_axis: int

    def allow(self, shape: Sequence[int]) -> bool:
        """Whether an array of this `shape` is unrolled."""
        size = math.prod(shape)
        return size <= 1 or (size <= self.max_size and max(shape) <= self.max_axis)


class Schedule(NamedTuple):
    """The choices of unrolling, vectorisation and threading with which a jaxpr is lowered."""

    limits: UnrollLimits  # For the hot loops of a kernel.
    cold_limits: UnrollLimits  # For all other code.
    max_node_count: float
    row_width: int = 1  # If above 1, the SIMD lanes run along the rows of large arrays.
    is_cooperative: bool = False  # Whether several threads share the work on large arrays.


def list_positions(shape: Sequence[int]) -> Iterator[Position]:
    return itertools.product(*map(range, shape))


def find_last_axis(shape: Shape) -> int | None:
    """Find the last axis that is longer than 1."""
    return next((i for i in reversed(range(len(shape))) if shape[i] > 1), None)


def compute_offset(shape: Shape, position: Position) -> Index:
    offset: Index = 0
    for size, i in zip(shape, position, strict=True):
        offset = offset * size + i
    return offset


def create_view(
    x: Array, shape: Shape, transform: Callable[[Position], Iterable[Index]], axis: int | None
) -> Array:
    """Create a view whose element i is `x[transform(i)]`, and whose contiguous axis is `axis`."""
    get = x.get
    return Array(shape, x.dtype, lambda i: get(tuple(transform(i))), x.sources, x.cost, axis)


class ArrayBuilder(Builder):
    """A `Builder` with operations on whole arrays, which follow `schedule`."""

    def __init__(self, schedule: Schedule):
        super().__init__(schedule.max_node_count)
        self.schedule, self.limits = schedule, schedule.cold_limits
        self.context: Context = "top"
        self.constant_inputs: dict[Buffer, np.ndarray] = {}

    def view_buffer(self, buffer: Buffer, shape: Shape) -> Array:
        def get(position: Position) -> Node:
            return self.load(buffer, compute_offset(shape, position))

        axis = find_last_axis(shape)
        return Array(shape, buffer.dtype, get, frozenset([buffer]), 0, axis, buffer)

    def allocate_array(self, shape: Shape, dtype: np.dtype, kind: BufferKind = "scratch") -> Array:
        return self.view_buffer(self.allocate(dtype, math.prod(shape), kind), shape)

    def write(self, target: Array, position: Position, value: Node) -> None:
        assert target.storage is not None
        self.store(target.storage, compute_offset(target.shape, position), value)

    def with_dense_fallback(
        self, x: Array, is_static: Callable[[Position], bool], create_dense: Callable[[], Array]
    ) -> Array:
        """Extend `x` to the positions that fail `is_static`, by reading them from a dense copy.

        `create_dense` runs at most once, on the first such read, and emits into the current region.
        """
        region, get_static = self.region, x.get

        @functools.cache
        def get_dense() -> Array:
            with self.insert_into(region):
                return create_dense()

        def get(position: Position) -> Node:
            return get_static(position) if is_static(position) else get_dense().get(position)

        return dataclasses.replace(x, get=get)

    def from_elements(self, shape: Shape, dtype: np.dtype, elements: dict[Position, Node]) -> Array:
        """Create an unrolled array, which is spilled to a buffer if it is indexed dynamically."""

        def spill() -> Array:
            dense = self.allocate_array(shape, dtype)
            for position, node in elements.items():
                self.write(dense, position, node)
            return dense

        x = Array(shape, dtype, elements.__getitem__, is_unrolled=True)
        return self.with_dense_fallback(x, elements.__contains__, spill) if shape else x

    def from_constant(self, values: np.ndarray) -> Array:
        """Create a constant array, which becomes a kernel input if it is indexed dynamically."""

        def create_input() -> Array:
            buffer = self.allocate(values.dtype, values.size, "input")
            buffer.region, self.constant_inputs[buffer] = self.root, values
            return self.view_buffer(buffer, values.shape)

        def get(position: Position) -> Node:
            return self.create_constant(values[cast(Shape, position)], values.dtype)

        x = Array(values.shape, values.dtype, get)
        return self.with_dense_fallback(x, is_constant_position, create_input) if x.shape else x

    def unroll(self, x: Array) -> Array:
        if x.is_unrolled:
            return x
        return self.from_elements(x.shape, x.dtype, {i: x.get(i) for i in list_positions(x.shape)})

    def copy(self, x: Array, target: Array | None = None) -> Array:
        target = target or self.allocate_array(x.shape, x.dtype)
        self.for_each(x.shape, lambda i: self.write(target, i, x.get(i)))
        return target

    def snapshot(self, x: Array) -> Array:
        """Return the current value of `x`, which no later store changes."""
        return self.unroll(x) if self.limits.allow(x.shape) else self.copy(x)

    def evaluate(self, x: Array) -> Array:
        """Return `x` in a form whose elements are cheap to read repeatedly."""
        return self.snapshot(x) if x.cost or self.limits.allow(x.shape) else x

    @contextlib.contextmanager
    def open_loop(
        self, length: int, op: str = "loop", trip_count: Index | None = None
    ) -> Iterator[Index]:
        """Build a loop of `length` iterations, or `trip_count` if given. Yield its counter."""
        if length == 1 and op == "loop" and not isinstance(trip_count, Affine):
            yield 0
            return
        counts = (
            self.to_node(x, INT32) for x in (length if trip_count is None else trip_count, length)
        )
        with self.open_region(op, *counts) as counter:
            yield to_index(counter)

    def find_vector_axis(self, shape: Shape) -> int | None:
        axis = find_last_axis(shape)
        return axis if axis is not None and 1 < self.schedule.row_width <= shape[axis] else None

    def for_each(
        self, shape: Shape, body: Callable[[Position], None], serial: bool = False
    ) -> None:
        """Call `body` for each position; unless `serial`, in any order and possibly twice."""
        if math.prod(shape) == 0:
            return
        axis = None if serial else self.find_vector_axis(shape)
        limits = self.limits if self.schedule.limits.allow(shape) else self.schedule.limits
        first = next(i for i in range(len(shape) + 1) if limits.allow(shape[i:]))
        tile = [1] * first + list(shape[first:])
        if axis is not None:
            tile = [1] * len(shape)
            tile[axis] = balance_tile(shape[axis], 4, self.schedule.row_width)
        elif self.schedule.is_cooperative and not serial:
            tile = [1] * len(shape)
        with self.open_tiles(shape, tile, axis, serial) as positions:
            for position in positions:
                body(position)

    @contextlib.contextmanager
    def open_tiles(
        self, shape: Shape, tile: Sequence[int], vector_axis: int | None, serial: bool = False
    ) -> Iterator[list[Position]]:
        """Loop over `shape`, and yield the positions in one tile. The last tiles may overlap."""
        counts = [-(-size // extent) for size, extent in zip(shape, tile, strict=True)]
        with contextlib.ExitStack() as stack:
            if self.schedule.is_cooperative and not serial:
                flat_index = stack.enter_context(self.open_loop(math.prod(counts), "parallel"))
                counters = self._unravel(self.to_node(flat_index, np.dtype(np.uint32)), counts)
            else:
                counters = [stack.enter_context(self.open_loop(count)) for count in counts]
            axes: list[list[Index]] = []
            for axis, (size, extent, counter) in enumerate(zip(shape, tile, counters, strict=True)):
                start = counter * extent
                if size % extent:
                    start = to_index(self.apply("min", self.to_node(start, INT32), size - extent))
                width = self.schedule.row_width if axis == vector_axis else 1
                start += Affine(lane_stride=1) if axis == vector_axis else 0
                axes.append([start + min(i, extent - width) for i in range(0, extent, width)])
            yield list(itertools.product(*axes))

    def _unravel(self, flat: Node, counts: Sequence[int]) -> list[Index]:
        digits: list[Index] = []
        for count in reversed(counts):
            digits.insert(0, to_index(self.apply("rem", flat, count)) if count > 1 else 0)
            flat = flat / count
        return digits


def is_constant_position(position: Position) -> bool:
    return not any(isinstance(i, Affine) for i in position)


def balance_tile(size: int, max_count: int, width: int = 1) -> int:
    """Return the extent, at most `max_count` vectors, that tiles `size` with the least overlap."""
    vector_count = -(-size // width)
    tile_count = -(-vector_count // max_count)
    return min(size, -(-vector_count // tile_count) * width)
