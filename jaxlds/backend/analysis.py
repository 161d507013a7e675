"""Passes over a scalar program: dead code, which values are vectors, and the memory plan."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxlds.backend.scalar_ir import Buffer, Node, Region

CONTROL_FLOW = ("loop", "parallel", "forever", "while", "if")
LANE_REDUCTIONS = ("add_lanes", "mul_lanes", "max_lanes", "min_lanes", "and_lanes", "or_lanes")
ALIGNMENT = 64
_ASSUMED_TRIP_COUNT = 30  # For a loop whose trip count is known only at run time.


def walk_statements(region: Region) -> Iterator[Node]:
    """Yield the statements of `region` and of its nested regions, in program order."""
    for node in region.statements:
        yield node
        if node.op in CONTROL_FLOW:
            yield from walk_statements(node.body)


def remove_dead_code(root: Region, outputs: Sequence[Buffer]) -> None:
    """Remove, in place, the statements on which no store to `outputs` depends."""
    pending = [store for buffer in outputs for store in buffer.stores]
    for buffer in outputs:
        buffer.is_live = True
    while pending:
        if (node := pending.pop()).is_live:
            continue
        node.is_live = True
        pending += node.args
        if node.region.owner is not None:
            pending.append(node.region.owner)
        if node.op == "forever":
            pending.append(node.body.statements[-1])
        elif node.op == "load" and not (buffer := node.buffer).is_live:
            buffer.is_live = True
            pending += buffer.stores

    def prune(region: Region) -> None:
        region.statements, region.cache = [x for x in region.statements if x.is_live], {}
        for node in region.statements:
            if node.op in CONTROL_FLOW:
                prune(node.body)

    prune(root)


def is_masked(store: Node) -> bool:
    """Whether `store` is in a branch that only some lanes take, and its buffer is outside it."""
    region, depth = store.region, store.buffer.region.depth
    while region.depth > depth and region.owner is not None:
        if region.owner.is_varying:
            return True
        region = region.owner.region
    return False


def mark_varying(root: Region) -> None:
    """Propagate `is_varying` from the "lane" nodes and the varying buffers to a fixed point."""
    pending = [x for x in walk_statements(root) if x.op not in LANE_REDUCTIONS]
    has_changed = True
    while has_changed:
        for node in pending:
            node.is_varying = node.op == "lane" or any([x.is_varying for x in node.args])  # noqa: C419
            if node.op == "load":
                node.is_varying |= node.buffer.is_varying or node.lane_stride != 0
            elif node.op == "store" and not node.lane_stride:
                node.is_varying |= is_masked(node)
                node.buffer.is_varying |= node.is_varying
        uniform = [x for x in pending if not x.is_varying]
        has_changed, pending = len(uniform) < len(pending), uniform


def estimate_work(region: Region) -> int:
    """Estimate the number of statements that one run of `region` executes."""

    def count_trips(node: Node) -> int:
        if node.op in ("loop", "parallel"):
            return int(node.args[1].value)
        return _ASSUMED_TRIP_COUNT if node.op == "forever" else 1

    return sum(
        count_trips(x) * estimate_work(x.body) if x.op in CONTROL_FLOW else 1
        for x in region.statements
    )


class Placement(NamedTuple):
    """Element i of a buffer is at `offset + i * stride` bytes from the start of the block."""

    offset: int
    stride: int


@dataclasses.dataclass
class _Allocation:
    """Interleaved buffers, with their live range [first, last] and byte range [offset, end)."""

    buffers: list[Buffer]
    first: float = float("inf")
    last: float = 0
    offset: int = 0
    end: int = 0


def _find_allocations(root: Region, is_included: Callable[[Buffer], bool]) -> list[_Allocation]:
    allocations: dict[object, _Allocation] = defaultdict(lambda: _Allocation([]))
    positions = itertools.count(1)

    def visit(region: Region) -> dict[Buffer, None]:
        """Return the buffers of enclosing regions that `region` uses."""
        escaping: dict[Buffer, None] = {}
        for node in region.statements:
            first = next(positions)
            used = [node.buffer] if node.op in ("load", "store") else []
            if node.op in CONTROL_FLOW:
                used = list(visit(node.body))
            for buffer in filter(is_included, used):
                allocation = allocations[buffer.record or buffer]
                if buffer not in allocation.buffers:
                    allocation.buffers.append(buffer)
                # The driver fills inputs before the program and reads outputs after it.
                allocation.first = 0 if buffer.kind == "input" else min(allocation.first, first)
                allocation.last = float("inf") if buffer.kind == "output" else next(positions)
                if buffer.region is not region:
                    escaping[buffer] = None
        return escaping

    visit(root)
    return list(allocations.values())


def plan_memory(
    root: Region, is_included: Callable[[Buffer], bool], get_width: Callable[[Buffer], int]
) -> tuple[dict[Buffer, Placement], int]:
    """Assign offsets in one memory block, where buffers with disjoint live ranges may overlap.

    Returns the placements of the buffers that satisfy `is_included`, and the size of the block in
    bytes. `get_width` gives the number of SIMD lanes in an element of a buffer.
    """
    placements: dict[Buffer, Placement] = {}
    live: list[_Allocation] = []
    total = 0
    for allocation in sorted(_find_allocations(root, is_included), key=lambda x: x.first):
        allocation.buffers.sort(key=lambda x: -x.dtype.itemsize)
        sizes = [x.dtype.itemsize * get_width(x) for x in allocation.buffers]
        stride = sum(sizes) + -sum(sizes) % allocation.buffers[0].dtype.itemsize
        size = -(-stride * allocation.buffers[0].size // ALIGNMENT) * ALIGNMENT
        live = sorted((x for x in live if x.last >= allocation.first), key=lambda x: x.offset)
        for other in live:
            if allocation.offset + size > other.offset:
                allocation.offset = max(allocation.offset, other.end)
        allocation.end = allocation.offset + size
        live.append(allocation)
        total = max(total, allocation.end)
        offsets = itertools.accumulate(sizes, initial=allocation.offset)
        placements |= {
            x: Placement(y, stride) for x, y in zip(allocation.buffers, offsets, strict=False)
        }
    return placements, total
