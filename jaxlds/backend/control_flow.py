"""Rules for `scan`, `while_loop` and `cond`. Each takes the function that lowers its bodies."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jaxlds.backend import arrays, compat, indexing
from jaxlds.backend.arrays import Array, ArrayBuilder, Context, Position
from jaxlds.backend.jax_types import Atom, ClosedJaxpr, Equation, Shaped
from jaxlds.backend.scalar_ir import Buffer, Index, Node
from jaxlds.typing import Shape

LowerJaxpr = Callable[..., list[Array]]  # (builder, jaxpr, operands) -> results

# Each table maps the context of a statement to the context of its body. "step" and "warm" code is
# unrolled up to `Schedule.limits`, and "top" and "cold" code up to `Schedule.cold_limits`. Nested
# scans are unrolled only in "step" code.
_Transitions = dict[Context, Context]
_SCAN_CONTEXT: _Transitions = {"top": "step", "step": "step", "warm": "warm", "cold": "cold"}
_WHILE_CONTEXT: _Transitions = {"top": "cold", "step": "warm", "warm": "warm", "cold": "warm"}
_BRANCH_CONTEXT: _Transitions = {"top": "top", "step": "warm", "warm": "warm", "cold": "cold"}


@contextlib.contextmanager
def _enter_context(builder: ArrayBuilder, transitions: _Transitions) -> Iterator[None]:
    previous = builder.context, builder.limits, builder.node_cost
    builder.context = transitions[builder.context]
    is_cold = builder.context in ("top", "cold")
    builder.limits = builder.schedule.cold_limits if is_cold else builder.schedule.limits
    builder.node_cost = 0 if is_cold else 1  # Tighter limits would not shorten cold code.
    yield
    builder.context, builder.limits, builder.node_cost = previous


class _Variable:
    """A mutable array: a register for each element if it is small, and otherwise a buffer."""

    def __init__(self, builder: ArrayBuilder, aval: Shaped, initial: Array | None = None):
        self.builder, self.shape, self.dtype = builder, aval.shape, aval.dtype
        self.registers: dict[Position, Buffer] = {}
        self.dense = None
        if builder.limits.allow(self.shape):
            positions = arrays.list_positions(self.shape)
            self.registers = {i: builder.allocate(self.dtype, 1, "register") for i in positions}
            if initial is not None:
                self.write(initial)
        elif initial is None:
            self.dense = builder.allocate_array(self.shape, self.dtype)
        else:
            self.dense = indexing.make_writable(builder, initial)

    def read(self) -> Array:
        if self.dense is not None:
            return dataclasses.replace(self.dense, is_donated=True)
        elements = {i: self.builder.load(x) for i, x in self.registers.items()}
        return self.builder.from_elements(self.shape, self.dtype, elements)

    def is_stored_as(self, x: Array) -> bool:
        return self.dense is not None and self.dense.storage is x.storage

    def write(self, x: Array) -> None:
        for position, register in self.registers.items():
            self.builder.store(register, 0, x.get(position))
        if self.dense is not None and not self.is_stored_as(x):
            self.builder.copy(x, self.dense)


def _assign_variables(
    builder: ArrayBuilder, variables: list[_Variable], values: Sequence[Array]
) -> None:
    """Assign simultaneously: a value may read any of the variables."""
    mutated = {x.dense.storage for x in variables if x.dense is not None}
    pairs = [
        (variable, builder.snapshot(x) if x.sources & mutated else x)
        for variable, x in zip(variables, values, strict=True)
        if not variable.is_stored_as(x)
    ]
    for variable, x in pairs:
        variable.write(x)


def _create_columns(
    builder: ArrayBuilder, shape: Shape, dtype: np.dtype, columns: dict[Position, Node | Buffer]
) -> Array:
    """Create the stacked output of a scan from `columns`, which has an entry per row element.

    An entry is a buffer with one value for each step, or a node if it is loop-invariant.
    """

    def get(position: Position) -> Node:
        column = columns[position[1:]]
        return builder.load(column, position[0]) if isinstance(column, Buffer) else column

    def create_dense() -> Array:
        dense = builder.allocate_array(shape, dtype)
        with builder.open_loop(shape[0]) as t:
            for i in columns:
                builder.write(dense, (t, *i), get((t, *i)))
        return dense

    x = Array(shape, dtype, get)
    return builder.with_dense_fallback(x, lambda i: i[1:] in columns, create_dense)


def _find_step_limit(body: ClosedJaxpr, operands: Sequence[Array]) -> Node | None:
    """Find the operand of a scan that its `body` passes to `intrinsics.limit_steps`."""
    for eqn in body.eqns:
        if eqn.primitive.name == "jaxlds_limit_steps" and not compat.is_literal(eqn.invars[1]):
            return operands[body.jaxpr.invars.index(eqn.invars[1])].get(())
    return None


def lower_scan(
    lower: LowerJaxpr,
    builder: ArrayBuilder,
    eqn: Equation,
    *operands: Array,
    targets: Mapping[Atom, Array],
) -> list[Array]:
    """Lower a scan. A stacked output whose variable is in `targets` is written there directly."""
    body, length, reverse = (eqn.params[name] for name in ("jaxpr", "length", "reverse"))
    const_count, carry_count = compat.count_scan_operands(eqn)
    carry = list(operands[const_count : const_count + carry_count])
    stacked, xs = eqn.outvars[carry_count:], operands[const_count + carry_count :]
    if length == 0:
        return carry + [builder.allocate_array(x.aval.shape, x.aval.dtype) for x in stacked]
    limit = _find_step_limit(body, operands)
    is_unrolled = limit is None and builder.context == "step" and length <= builder.limits.max_axis
    is_unrolled &= all(builder.limits.allow(x.aval.shape) for x in eqn.outvars)
    with _enter_context(builder, _SCAN_CONTEXT):
        consts = [builder.evaluate(x) for x in operands[:const_count]]

        def lower_step(carry: list[Array], t: Index) -> tuple[list[Array], list[Array]]:
            results = lower(
                builder, body, [*consts, *carry, *(indexing.take_row(x, t) for x in xs)]
            )
            return results[:carry_count], results[carry_count:]

        if is_unrolled:
            step_outputs: list[list[Array]] = [[]] * length
            for i in reversed(range(length)) if reverse else range(length):
                carry, step_outputs[i] = lower_step(carry, i)
            return carry + [indexing.stack(builder, x, 0) for x in zip(*step_outputs, strict=True)]

        variables = [
            _Variable(builder, x.aval, y) for x, y in zip(eqn.outvars, carry, strict=False)
        ]
        outer_region, record = builder.region, object()
        results: list[Array | dict[Position, Node | Buffer]] = []
        buffers: dict[Node, Buffer] = {}

        def store_column(t: Index, node: Node) -> Node | Buffer:
            if node.region.depth <= outer_region.depth:
                return node
            if node not in buffers:
                with builder.insert_into(outer_region):
                    buffers[node] = builder.allocate(node.dtype, length, record=record)
                builder.store(buffers[node], t, node)
            return buffers[node]

        trip_count: Index = length
        if limit is not None:
            trip_count = indexing.clamp_start(builder, limit, length)[0]
        with builder.open_loop(length, trip_count=trip_count) as counter:
            t = counter * -1 + trip_count + -1 if reverse else counter
            carry, rows = lower_step([x.read() for x in variables], t)
            for variable, row in zip(stacked, rows, strict=True):
                if row.is_unrolled and variable not in targets:
                    positions = arrays.list_positions(row.shape)
                    results.append({i: store_column(t, row.get(i)) for i in positions})
                    continue
                with builder.insert_into(outer_region):
                    shape = variable.aval.shape
                    target = (
                        targets[variable]
                        if variable in targets
                        else builder.allocate_array(shape, row.dtype)
                    )
                rank = len(row.shape)
                window = indexing.map_axes(row, (1, *row.shape), range(1, rank + 1))
                indexing.write_window(builder, target, window, [t, *[0] * rank])
                results.append(target)
            _assign_variables(builder, variables, carry)
    return [x.read() for x in variables] + [
        _create_columns(builder, y.aval.shape, y.aval.dtype, x) if isinstance(x, dict) else x
        for x, y in zip(results, stacked, strict=True)
    ]


def lower_while(
    lower: LowerJaxpr, builder: ArrayBuilder, eqn: Equation, *operands: Array
) -> list[Array]:
    cond_const_count, const_count = eqn.params["cond_nconsts"], len(operands) - len(eqn.outvars)
    if eqn.params["cond_jaxpr"].out_avals[0].shape:
        raise NotImplementedError("while_loop under vmap inside a kernel")
    with _enter_context(builder, _WHILE_CONTEXT):
        consts = [builder.evaluate(x) for x in operands[:const_count]]
        pairs = zip(eqn.outvars, operands[const_count:], strict=True)
        variables = [_Variable(builder, x.aval, y) for x, y in pairs]
        with builder.open_region("forever"):
            carry = [dataclasses.replace(x.read(), is_donated=False) for x in variables]
            (predicate,) = lower(
                builder, eqn.params["cond_jaxpr"], consts[:cond_const_count] + carry
            )
            with builder.open_region("while", predicate.get(())):
                carry = [x.read() for x in variables]
                results = lower(
                    builder, eqn.params["body_jaxpr"], consts[cond_const_count:] + carry
                )
                _assign_variables(builder, variables, results)
    return [x.read() for x in variables]


def lower_cond(
    lower: LowerJaxpr, builder: ArrayBuilder, eqn: Equation, index: Array, *operands: Array
) -> list[Array]:
    branches, branch_index = eqn.params["branches"], index.get(())
    if branch_index.value is not None:
        return lower(builder, branches[int(branch_index.value)], operands)
    with _enter_context(builder, _BRANCH_CONTEXT):
        variables = [_Variable(builder, x.aval) for x in eqn.outvars]
        targets = [x.dense for x in variables]
        for i, branch in enumerate(branches):
            with builder.open_region("if", builder.apply("eq", branch_index, i)):
                results = lower(builder, branch, operands, targets)
                for variable, x in zip(variables, results, strict=True):
                    variable.write(x)
    return [x.read() for x in variables]


RULES: dict[str, Callable[..., list[Array]]] = {
    "cond": lower_cond,
    "scan": lower_scan,
    "while": lower_while,
}
