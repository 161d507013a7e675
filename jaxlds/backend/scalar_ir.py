"""A structured program on scalars, built with constant folding and common subexpressions shared.

Mutable state lives in buffers, so control flow needs no phi nodes. A node is one number for one
sequence. Whether it becomes a SIMD vector is decided later, by `analysis`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import numpy as np

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
VOID = np.dtype(np.void)  # The dtype of a statement that has no result.
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

Number = int | float | np.generic
BufferKind = Literal["scratch", "register", "input", "output"]

_CONSTANT_FOLDS: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg", "xor")},
    **{name: getattr(np, name) for name in ("abs", "sqrt", "log", "exp", "floor", "ceil")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": np.maximum,
    "min": np.minimum,
}
# For each operation, the right operand that leaves the left operand unchanged.
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0}
_COMMUTATIVE = {"add", "mul", "and", "or", "eq", "ne"}


class ProgramTooLargeError(Exception):
    """The program has more nodes than its builder allows."""


@dataclasses.dataclass(eq=False, slots=True)
class Region:
    """The body of a loop or of a branch."""

    builder: Builder
    parent: Region | None
    owner: Node | None  # The loop or branch statement whose body this is.
    depth: int
    hoist_limit: Region | None  # The outermost region to hoist nodes to; None for this one.
    statements: list[Node] = dataclasses.field(default_factory=list)
    cache: dict[Hashable, Node] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """Mutable memory for `size` elements, valid inside `region`."""

    dtype: np.dtype
    size: int
    region: Region
    kind: BufferKind = "scratch"
    record: object = None  # Buffers with the same `record` are interleaved in memory.
    stores: list[Node] = dataclasses.field(default_factory=list)
    is_live: bool = False
    is_varying: bool = False  # Whether it holds a vector for each element.


def _make_operator(name: str, is_reflected: bool = False) -> Callable[[Node, Node | Number], Node]:
    def method(self: Node, other: Node | Number) -> Node:
        return self.region.builder.apply(name, *((other, self) if is_reflected else (self, other)))

    return method


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """A statement, and the scalar that it computes."""

    op: str
    dtype: np.dtype
    args: tuple[Node, ...]
    region: Region
    value: Any = None  # The NumPy scalar of a constant; None for any other node.
    is_live: bool = False
    is_varying: bool = False  # Whether it differs between SIMD lanes.
    body: Region = dataclasses.field(init=False)  # Set only for a loop or a branch.
    # These are set only for a load or a store, which accesses the element
    # `args[0] + offset + lane_stride * lane` of `buffer`.
    buffer: Buffer = dataclasses.field(init=False)
    offset: int = dataclasses.field(init=False)
    lane_stride: int = dataclasses.field(init=False)

    __add__, __radd__ = _make_operator("add"), _make_operator("add", True)
    __sub__, __rsub__ = _make_operator("sub"), _make_operator("sub", True)
    __mul__, __rmul__ = _make_operator("mul"), _make_operator("mul", True)
    __truediv__, __rtruediv__ = _make_operator("div"), _make_operator("div", True)
    __and__, __or__ = _make_operator("and"), _make_operator("or")
    __lt__, __le__ = _make_operator("lt"), _make_operator("le")
    __gt__, __ge__ = _make_operator("gt"), _make_operator("ge")


@dataclasses.dataclass(eq=False, slots=True)
class Affine:
    """An index that is not constant: `constant + lane_stride * lane + sum(factor * node)`."""

    terms: tuple[tuple[Node, int], ...] = ()
    constant: int = 0
    lane_stride: int = 0

    def __add__(self, other: Index) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.constant + other, self.lane_stride)
        stride = self.lane_stride + other.lane_stride
        return Affine(self.terms + other.terms, self.constant + other.constant, stride)

    def __mul__(self, factor: int) -> Affine:
        terms = tuple((node, coefficient * factor) for node, coefficient in self.terms)
        return Affine(terms, self.constant * factor, self.lane_stride * factor)

    __radd__, __rmul__ = __add__, __mul__


Index = int | Affine


def to_index(node: Node) -> Index:
    return Affine(((node, 1),)) if node.value is None else int(node.value)


class Builder:
    """Appends nodes to the current `region`, with constant folding and loop-invariant hoisting.

    Each new pure operation subtracts `node_cost` from a budget of `max_node_count`.
    """

    def __init__(self, max_node_count: float):
        self.root = self.region = Region(self, None, None, 0, None)
        self.node_budget, self.node_cost = max_node_count, 0
        self.buffers: list[Buffer] = []
        self._constants: dict[Hashable, Node] = {}

    def create_constant(self, value: Number, dtype: np.dtype) -> Node:
        key = value, dtype, value == 0 and np.signbit(value)
        if key not in self._constants:
            number = np.asarray(value).astype(dtype)[()]
            self._constants[key] = Node("constant", number.dtype, (), self.root, value=number)
        return self._constants[key]

    def append(self, op: str, dtype: np.dtype, args: tuple[Node, ...]) -> Node:
        """Add a statement that must stay in the current region."""
        node = Node(op, dtype, args, self.region)
        self.region.statements.append(node)
        return node

    def emit(self, op: str, dtype: np.dtype, *args: Node) -> Node:
        """Add a pure operation, unsimplified, outside every loop on which it does not depend."""
        region = self.region.hoist_limit or self.region
        for x in args:
            region = x.region if x.region.depth > region.depth else region
        key = op, dtype, *args
        if (node := region.cache.get(key)) is None:
            node = region.cache[key] = Node(op, dtype, args, region)
            region.statements.append(node)
            self.node_budget -= self.node_cost
            if self.node_budget < 0:
                raise ProgramTooLargeError
        return node

    def apply(self, op: str, a: Any, b: Any = None) -> Node:
        """Add an operation named as in `jax.lax`. One operand may be a Python number."""
        if b is None:
            return self._apply_unary(op, a)
        if not isinstance(a, Node):
            a = self.create_constant(a, b.dtype)
        elif not isinstance(b, Node):
            b = self.create_constant(b, a.dtype)
        dtype = BOOL if op in COMPARISONS else a.dtype
        if a.value is not None:
            if b.value is not None and op in _CONSTANT_FOLDS:
                return self.create_constant(_CONSTANT_FOLDS[op](a.value, b.value), dtype)
            if b.value is not None and op == "div" and dtype.kind == "f":
                return self.create_constant(a.value / b.value, dtype)
            if op in _COMMUTATIVE:
                a, b = b, a
            elif a.value == 0 and dtype.kind == "f" and op in ("div", "sub"):
                return a if op == "div" else self._apply_unary("neg", b)
        if (value := b.value) is not None:
            if value == _RIGHT_IDENTITIES.get(op) or (op == "and" and dtype == BOOL and value):
                return a
            if (value == 0 and op in ("mul", "and")) or (op == "or" and dtype == BOOL):
                return b  # A structural zero absorbs even NaN.
            if op == "mul" and value == -1:
                return self._apply_unary("neg", a)
            if op == "lt" and value == 0 and a.op == "abs" and a.dtype.kind == "f":
                return self.create_constant(False, BOOL)
        return self.emit(op, dtype, a, b)

    def _apply_unary(self, op: str, x: Node) -> Node:
        if x.value is not None and op in _CONSTANT_FOLDS:
            return self.create_constant(_CONSTANT_FOLDS[op](x.value), x.dtype)
        if op == x.op and op in ("neg", "not"):
            return x.args[0]
        if op == "abs" and x.op in ("neg", "abs"):
            return self._apply_unary(op, x.args[0])
        return self.emit(op, x.dtype, x)

    def select(self, condition: Node, if_true: Any, if_false: Any) -> Node:
        """Add `if_true if condition else if_false`. One of the two may be a Python number."""
        if not isinstance(if_true, Node):
            if_true = self.create_constant(if_true, if_false.dtype)
        elif not isinstance(if_false, Node):
            if_false = self.create_constant(if_false, if_true.dtype)
        if condition.value is not None or if_true is if_false:
            return if_true if condition.value else if_false
        return self.emit("select", if_true.dtype, condition, if_true, if_false)

    def convert(self, x: Node, dtype: np.dtype) -> Node:
        if x.dtype == dtype:
            return x
        is_saturating = x.dtype.kind == "f" and dtype.kind in "iu"
        if x.value is not None and not (is_saturating and not 0 <= x.value < 128):
            return self.create_constant(x.value, dtype)
        return self.emit("convert", dtype, x)

    def to_node(self, index: Index, dtype: np.dtype) -> Node:
        if not isinstance(index, Affine):
            return self.create_constant(index, dtype)
        total = self.create_constant(0, dtype)
        for node, factor in index.terms:
            total += self.convert(node, dtype) * factor
        total += index.constant
        return total + self.emit("lane", dtype) * index.lane_stride if index.lane_stride else total

    def allocate(
        self, dtype: np.dtype, size: int, kind: BufferKind = "scratch", record: object = None
    ) -> Buffer:
        self.buffers.append(Buffer(np.dtype(dtype), size, self.region, kind, record))
        return self.buffers[-1]

    def _split_offset(self, offset: Index) -> tuple[Node, int, int]:
        """Split `offset` into its dynamic part, its constant part and its lane stride."""
        if not isinstance(offset, Affine):
            return self.create_constant(0, INT64), int(offset), 0
        return (
            self.to_node(Affine(offset.terms), INT64),
            int(offset.constant),
            int(offset.lane_stride),
        )

    def load(self, buffer: Buffer, offset: Index = 0) -> Node:
        dynamic, constant, lane_stride = self._split_offset(offset)
        key = buffer, len(buffer.stores), dynamic, constant, lane_stride
        if key not in self.region.cache:
            node = self.region.cache[key] = self.append("load", buffer.dtype, (dynamic,))
            node.buffer, node.offset, node.lane_stride = buffer, constant, lane_stride
        return self.region.cache[key]

    def store(self, buffer: Buffer, offset: Index, value: Node) -> None:
        dynamic, constant, lane_stride = self._split_offset(offset)
        node = self.append("store", VOID, (dynamic, value))
        node.buffer, node.offset, node.lane_stride = buffer, constant, lane_stride
        buffer.stores.append(node)

    @contextlib.contextmanager
    def insert_into(self, region: Region) -> Iterator[None]:
        """Add statements to an enclosing region, ahead of the loop or branch being built."""
        previous, self.region = self.region, region
        yield
        self.region = previous

    @contextlib.contextmanager
    def open_region(self, op: str, *args: Node) -> Iterator[Node]:
        """Build the body of the statement `op`, and yield its loop counter.

        "loop" runs `args[0]` times, which is at most the constant `args[1]`. "parallel" distributes
        such a loop over threads. "if" runs in the lanes where `args[0]` is true. "forever" repeats
        until its last statement, a "while", has a false condition in every lane; otherwise "while"
        is the same as "if".
        """
        parent = self.region
        owner = Node(op, VOID, args, parent)
        hoist_limit = None if op == "if" else parent.hoist_limit or parent
        owner.body = body = Region(self, parent, owner, parent.depth + 1, hoist_limit)
        with self.insert_into(body):
            yield self.append("counter", INT32, ())
        parent.statements.append(owner)
