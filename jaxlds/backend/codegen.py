"""Emit a scalar program as LLVM IR. A varying value becomes a vector of `width` lanes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from jaxlds.backend import analysis
from jaxlds.backend.scalar_ir import BOOL, COMPARISONS, Buffer, Node, Region

I8, I32, I64, POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()
LLVM_LOCK = threading.Lock()  # LLVM's global context is not thread-safe.
_COMPARISON_SYMBOLS = dict(zip(COMPARISONS, ("==", "!=", "<", "<=", ">", ">="), strict=True))
_FLOAT_INTRINSICS = {"abs": "fabs"} | {
    x: x for x in ("ceil", "floor", "round", "roundeven", "sqrt")
}
_INTEGER_INSTRUCTIONS = {"and": "and_", "or": "or_", "not": "not_"} | {
    x: x for x in ("add", "sub", "mul", "neg", "xor")
}


class Address(NamedTuple):
    """Element i of a buffer is at `base + i * stride`, in bytes."""

    base: ir.Value
    stride: int


def get_type(dtype: np.dtype, width: int = 1, in_memory: bool = False) -> ir.Type:
    """Return the LLVM type of `width` lanes of `dtype`. A Boolean takes a byte `in_memory`."""
    if dtype.kind == "f":
        scalar = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        scalar = ir.IntType(1 if dtype == BOOL and not in_memory else 8 * dtype.itemsize)
    return ir.VectorType(scalar, width) if width > 1 else scalar


def create_constant(type_: ir.Type, value: float) -> ir.Constant:
    if isinstance(type_, ir.VectorType):
        return ir.Constant(type_, [ir.Constant(type_.element, value)] * type_.count)
    return ir.Constant(type_, value)


class KernelFunction(ir.Function):
    """A function that prints in half the time, by not caching the text of each instruction."""

    def descr_body(self, buf: list[str]) -> None:
        for block in self.blocks:
            buf.append(f"{block.get_reference()[1:]}:\n")
            for instruction in block.instructions:
                if not isinstance(instruction.type, ir.VoidType):
                    buf.append(f"{instruction.get_reference()} = ")
                instruction.descr(buf)
                buf.append("\n")


def start_function(function: ir.Function) -> ir.IRBuilder:
    """Return a builder positioned after the entry block, which is reserved for `alloca`."""
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    return ir.IRBuilder(body)


def call_function(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit a call of `name`, and declare that function if the module lacks it."""
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [x.type for x in args]), name
    )
    return builder.call(function, args)


def add_bytes(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value | int) -> ir.Value:
    if not isinstance(offset, ir.Value) and not offset:
        return pointer
    return builder.gep(
        pointer, [offset if isinstance(offset, ir.Value) else I64(int(offset))], source_etype=I8
    )


@contextlib.contextmanager
def emit_loop(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: ir.Value | int = 1
) -> Iterator[ir.Value]:
    """Emit a loop over `range(start, stop, step)`, and yield its counter."""
    before = builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
    builder.position_at_end(body)
    counter = builder.phi(start.type)
    counter.add_incoming(start, before)
    yield counter
    step = start.type(step) if isinstance(step, int) else step
    next_counter = builder.add(counter, step, flags=["nsw"])
    counter.add_incoming(next_counter, builder.block)
    builder.cbranch(builder.icmp_signed("<", next_counter, stop), body, after)
    builder.position_at_end(after)


def optimize_module(module: llvm.ModuleRef, machine: llvm.TargetMachine, level: int = 1) -> None:
    """Run a few LLVM passes. The program is already simplified, so more would only cost time."""
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    if level:
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _get_suffix(type_: ir.Type) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{type_.element.intrinsic_name}"
    return type_.intrinsic_name


class Emitter:
    """Emits nodes at the position of `builder`, each by the method `emit_<op>` if there is one.

    The CUDA subclasses add threads and use another math library.
    """

    math_prefix = ""

    def __init__(self, builder: ir.IRBuilder, width: int, addresses: dict[Buffer, Address]):
        self.builder, self.width, self.addresses = builder, width, addresses
        self.values: dict[Hashable, ir.Value] = {}
        self.cache: dict[Hashable, ir.Value] = {}  # Values that are valid in the current region.
        self.mask: ir.Value | None = None  # The lanes that took the enclosing branches.
        self.exit_block: ir.Block | None = None  # The block after the innermost "forever" loop.

    def emit_region(self, region: Region, counter: ir.Value | None = None) -> None:
        outer, self.cache = self.cache, dict(self.cache)
        for node in region.statements:
            emit = getattr(self, f"emit_{node.op}", self.emit_operation)
            self.values[node] = counter if node.op == "counter" else emit(node)
        self.cache = outer

    def get_value(self, node: Node, as_vector: bool = False) -> ir.Value:
        """Return the LLVM value of `node`; if `as_vector`, a uniform value is broadcast."""
        width = self.width if as_vector else 1
        if node.value is not None:
            if (node, width) not in self.values:
                number = float(node.value) if node.dtype.kind == "f" else int(node.value)
                self.values[node, width] = create_constant(get_type(node.dtype, width), number)
            return self.values[node, width]
        if node.is_varying or not as_vector:
            return self.values[node]
        if node not in self.cache:
            undefined = get_type(node.dtype, width)(ir.Undefined)
            first = self.builder.insert_element(undefined, self.values[node], I32(0))
            self.cache[node] = self.builder.shuffle_vector(
                first, undefined, ir.VectorType(I32, width)(None)
            )
        return self.cache[node]

    def map_lanes(self, function: Callable[..., ir.Value], *vectors: ir.Value) -> ir.Value:
        """Return the vector whose element `lane` is `function(lane, *elements)`."""
        result = None
        for lane in range(self.width):
            x = function(lane, *(self.builder.extract_element(y, I32(lane)) for y in vectors))
            if not isinstance(x.type, ir.VoidType):
                undefined = ir.VectorType(x.type, self.width)(ir.Undefined)
                result = self.builder.insert_element(result or undefined, x, I32(lane))
        return result

    def call_intrinsic(self, name: str, *args: ir.Value) -> ir.Value:
        return call_function(
            self.builder, f"llvm.{name}.{_get_suffix(args[0].type)}", args[0].type, *args
        )

    # Control flow

    def emit_loop(self, node: Node) -> None:
        with emit_loop(self.builder, I32(0), self.get_value(node.args[0])) as counter:
            self.emit_region(node.body, counter)

    def emit_forever(self, node: Node) -> None:
        outer, builder = self.exit_block, self.builder
        start, self.exit_block = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(start)
        builder.position_at_end(start)
        self.emit_region(node.body)
        builder.branch(start)
        builder.position_at_end(self.exit_block)
        self.exit_block = outer

    def emit_if(self, node: Node) -> None:
        outer, builder, condition = self.mask, self.builder, self.get_value(node.args[0])
        if node.is_varying:
            self.mask = condition if outer is None else builder.and_(outer, condition)
            bits = builder.bitcast(self.mask, ir.IntType(self.width))
            condition = builder.icmp_unsigned("!=", bits, bits.type(0))
        body = builder.append_basic_block()
        after = builder.append_basic_block() if node.op == "if" else self.exit_block
        builder.cbranch(condition, body, after)
        builder.position_at_end(body)
        self.emit_region(node.body)
        if node.op == "if":
            builder.branch(after)
            builder.position_at_end(after)
        self.mask = outer

    emit_while = emit_if

    # Memory

    def get_register(self, buffer: Buffer) -> ir.Value:
        if buffer not in self.values:
            entry = ir.IRBuilder()
            entry.position_at_start(self.builder.function.entry_basic_block)
            self.values[buffer] = entry.alloca(
                get_type(buffer.dtype, self.width if buffer.is_varying else 1)
            )
            self.values[buffer].type = POINTER
        return self.values[buffer]

    def access_memory(
        self, node: Node, access: Callable[..., ir.Value], *vectors: ir.Value
    ) -> ir.Value:
        """Call `access(pointer, width, *vectors)` once, or per lane if lanes are not contiguous."""
        builder, dynamic, buffer, offset = self.builder, node.args[0], node.buffer, node.offset
        (base, stride), itemsize = self.addresses[buffer], buffer.dtype.itemsize
        lane_bytes = itemsize if buffer.is_varying else node.lane_stride * stride

        def access_lane(lane: int, pointer: ir.Value, *elements: ir.Value) -> ir.Value:
            return access(
                add_bytes(builder, pointer, offset * stride + lane * lane_bytes), 1, *elements
            )

        def get_pointer(index: ir.Value) -> ir.Value:
            return add_bytes(builder, base, builder.mul(index, I64(stride), flags=["nsw"]))

        if dynamic.is_varying:
            return self.map_lanes(
                lambda lane, i, *elements: access_lane(lane, get_pointer(i), *elements),
                self.values[dynamic],
                *vectors,
            )
        if (buffer, dynamic) not in self.cache:
            self.cache[buffer, dynamic] = (
                base if dynamic.value == 0 else get_pointer(self.get_value(dynamic))
            )
        row = self.cache[buffer, dynamic]
        if lane_bytes not in (0, itemsize):
            return self.map_lanes(
                lambda lane, *elements: access_lane(lane, row, *elements), *vectors
            )
        return access(
            add_bytes(builder, row, offset * stride), self.width if lane_bytes else 1, *vectors
        )

    def emit_load(self, node: Node) -> ir.Value:
        buffer = node.buffer
        if buffer.kind == "register":
            type_ = get_type(buffer.dtype, self.width if buffer.is_varying else 1)
            return self.builder.load(self.get_register(buffer), typ=type_)

        def load(pointer: ir.Value, width: int) -> ir.Value:
            type_ = get_type(buffer.dtype, width, in_memory=True)
            return self.builder.load(pointer, typ=type_, align=buffer.dtype.itemsize)

        value = self.access_memory(node, load)
        if buffer.dtype == BOOL:
            return self.builder.icmp_unsigned("!=", value, value.type(None))
        return value

    def emit_store(self, node: Node) -> None:
        buffer = node.buffer
        is_vector = buffer.is_varying or node.lane_stride != 0
        value = self.get_value(node.args[1], is_vector)
        if analysis.is_masked(node):
            value = self.builder.select(self.mask, value, self.emit_load(node))
        if buffer.kind == "register":
            self.builder.store(value, self.get_register(buffer))
            return
        if buffer.dtype == BOOL:
            value = self.builder.zext(value, get_type(BOOL, self.width if is_vector else 1, True))
        self.access_memory(
            node, lambda pointer, _, x: self.builder.store(x, pointer, buffer.dtype.itemsize), value
        )

    # Arithmetic

    def emit_lane(self, node: Node) -> ir.Value:
        return get_type(node.dtype, self.width)(list(range(self.width)))

    def emit_select(self, node: Node) -> ir.Value:
        cases = (self.get_value(x, node.is_varying) for x in node.args[1:])
        return self.builder.select(self.get_value(node.args[0]), *cases)

    def emit_convert(self, node: Node) -> ir.Value:
        builder, x = self.builder, self.get_value(node.args[0])
        old, new = node.args[0].dtype, node.dtype
        type_ = get_type(new, self.width if node.is_varying else 1)
        if new == BOOL:
            return self.compare("ne", old, x, x.type(None))
        if old == BOOL:
            return builder.select(x, create_constant(type_, new.type(1).item()), type_(None))
        if old.kind == "f" and new.kind != "f":
            name = f"llvm.fpto{'s' if new.kind == 'i' else 'u'}i.sat"
            return call_function(
                builder, f"{name}.{_get_suffix(type_)}.{_get_suffix(x.type)}", type_, x
            )
        if new.kind == "f" and old.kind != "f":
            return (builder.sitofp if old.kind == "i" else builder.uitofp)(x, type_)
        if new.itemsize < old.itemsize:
            return (builder.fptrunc if new.kind == "f" else builder.trunc)(x, type_)
        return {"f": builder.fpext, "i": builder.sext, "u": builder.zext}[old.kind](x, type_)

    def emit_bitcast(self, node: Node) -> ir.Value:
        type_ = get_type(node.dtype, self.width if node.is_varying else 1)
        return self.builder.bitcast(self.get_value(node.args[0]), type_)

    def compare(self, op: str, dtype: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
        builder = self.builder
        for_floats = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
        function = {"f": for_floats, "i": builder.icmp_signed}.get(
            dtype.kind, builder.icmp_unsigned
        )
        return function(_COMPARISON_SYMBOLS[op], a, b)

    def emit_operation(self, node: Node) -> ir.Value:
        if node.op in analysis.LANE_REDUCTIONS:
            return self.reduce_lanes(node)
        return self.apply(
            node.op, node.args[0].dtype, *(self.get_value(x, node.is_varying) for x in node.args)
        )

    def reduce_lanes(self, node: Node) -> ir.Value:
        """Reduce across the active lanes. Only the maximum over a group can be under a mask."""
        builder, x, count = self.builder, self.get_value(node.args[0]), self.width
        if not node.args[0].is_varying:
            return x
        if self.mask is not None:
            min_value = 0 if node.dtype == BOOL else int(np.iinfo(node.dtype).min)
            x = builder.select(self.mask, x, create_constant(x.type, min_value))
        if node.op == "or_lanes" and node.dtype == BOOL:
            return builder.icmp_unsigned(
                "!=", builder.bitcast(x, ir.IntType(count)), ir.IntType(count)(0)
            )
        while (count := count // 2) >= 1:
            swap = ir.VectorType(I32, self.width)([i ^ count for i in range(self.width)])
            x = self.apply(
                node.op.removesuffix("_lanes"), node.dtype, x, builder.shuffle_vector(x, x, swap)
            )
        return builder.extract_element(x, I32(0))

    def apply(self, op: str, dtype: np.dtype, *args: ir.Value) -> ir.Value:
        builder = self.builder
        if op in COMPARISONS:
            return self.compare(op, dtype, *args)
        if op in ("max", "min"):
            # The form of the hardware's instruction, which gives `b` if either operand is NaN.
            a, b = args
            result = builder.select(self.compare("gt" if op == "max" else "lt", dtype, a, b), a, b)
            return (
                builder.select(builder.fcmp_unordered("uno", a, a), a, result)
                if dtype.kind == "f"
                else result
            )
        if dtype.kind != "f":
            return self.apply_to_integers(op, dtype, args)
        if op in ("add", "sub", "mul", "div", "neg"):
            return getattr(builder, f"f{op}")(*args, flags=["contract"])
        if op in _FLOAT_INTRINSICS:
            return self.call_intrinsic(_FLOAT_INTRINSICS[op], *args)
        name = self.math_prefix + ("fmod" if op == "rem" else op) + "f" * (dtype.itemsize == 4)
        call = functools.partial(call_function, builder, name, get_type(dtype))
        if isinstance(args[0].type, ir.VectorType):
            return self.map_lanes(lambda _, *elements: call(*elements), *args)
        return call(*args)

    def apply_to_integers(self, op: str, dtype: np.dtype, args: Sequence[ir.Value]) -> ir.Value:
        """Emit `op`, with XLA's results for zero divisors and long shifts, undefined in LLVM."""
        builder, a, b = self.builder, args[0], args[-1]
        constant = functools.partial(create_constant, a.type)
        if op == "not":
            return builder.xor(a, constant(-1))
        if op in ("neg", "abs"):
            negated = builder.sub(constant(0), a)
            return (
                negated
                if op == "neg"
                else builder.select(self.compare("lt", dtype, a, constant(0)), negated, a)
            )
        if op in _INTEGER_INSTRUCTIONS:
            return getattr(builder, _INTEGER_INSTRUCTIONS[op])(a, b)
        if op in ("div", "rem"):
            is_zero = is_undefined = builder.icmp_unsigned("==", b, constant(0))
            if dtype.kind == "i":
                is_min_value = builder.icmp_signed("==", a, constant(int(np.iinfo(dtype).min)))
                overflows = builder.and_(is_min_value, builder.icmp_signed("==", b, constant(-1)))
                is_undefined = builder.or_(is_zero, overflows)
            divide = getattr(builder, ("s" if dtype.kind == "i" else "u") + op)
            result = divide(a, builder.select(is_undefined, constant(1), b))
            return builder.select(is_zero, constant(-1) if op == "div" else a, result)
        last_bit = constant(8 * dtype.itemsize - 1)
        is_long = builder.icmp_unsigned(">", b, last_bit)
        if op == "shift_right_arithmetic":
            return builder.ashr(a, builder.select(is_long, last_bit, b))
        shift = builder.shl if op == "shift_left" else builder.lshr
        return builder.select(is_long, constant(0), shift(a, b))
