"""Compile a kernel for the host, with SIMD lanes over sequences or along rows."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from llvmlite import ir

from jaxlds.backend import analysis, codegen, cpu_driver, cpu_linker, lowering, transposition
from jaxlds.backend.arrays import Schedule, UnrollLimits
from jaxlds.backend.codegen import I64, POINTER, Address, add_bytes
from jaxlds.backend.jax_types import ClosedJaxpr
from jaxlds.backend.targets import count_cores

VECTOR_BYTES = 32
# Two limits on `lowering.measure_step_size`.
_MAX_SCALAR_STEP_SIZE = 80  # Up to this size, scalar code is faster than vectors along rows.
_MAX_GROUP_STEP_SIZE = 1100  # Beyond this size, the arrays of a group overflow the CPU cache.
_MAX_INTERLEAVED_NODES = (
    1500  # Shorter programs are latency-bound, so they run two vectors at once.
)
_MAX_OPTIMIZED_NODES, _MIN_REPETITIONS = 5000, 8
_WORK_PER_THREAD = 100_000  # The number of statements that amortises waking a thread.
_MAX_SCRATCH_BYTES = 2**30  # Over all threads, unless one needs more.


class Kernel(NamedTuple):
    name: str  # The name of its FFI target.
    group_size: int  # The number of sequences that one call processes, one in each SIMD lane.
    scratch_bytes: int  # For each thread.
    work: int  # The number of statements that one group executes.
    constants: list[np.ndarray]


def _define_copy(itemsize: int, width: int, is_input: bool) -> str:
    build = functools.partial(transposition.build_module, itemsize, width, is_input)
    return cpu_linker.define_function(transposition.get_name(itemsize, width, is_input), build)


def _build_module(
    program: lowering.Program, is_batched: Sequence[bool], width: int
) -> tuple[ir.Module, list[str], int]:
    """Return the kernel's module, the names of its callees, and a thread's scratch bytes."""
    function = codegen.KernelFunction(ir.Module(), cpu_driver.KERNEL_TYPE, cpu_linker.KERNEL_PREFIX)
    builder, (pointers, scratch, first, count) = codegen.start_function(function), function.args
    scratch.add_attribute("noalias")
    placements, scratch_bytes = analysis.plan_memory(
        program.root,
        lambda x: x.kind == "scratch" or (x.kind != "register" and x.is_varying),
        lambda x: width if x.is_varying else 1,
    )
    addresses = {
        x: Address(add_bytes(builder, scratch, y.offset), y.stride) for x, y in placements.items()
    }
    # The calls `(name, arguments)` that transpose the buffers, keyed by `is_input`.
    copies: dict[bool, list[tuple[str, list[ir.Value]]]] = {True: [], False: []}
    externals = zip(program.inputs + program.outputs, program.find_batched(is_batched), strict=True)
    for i, (buffer, has_batch_axis) in enumerate(externals):
        itemsize, is_input = buffer.dtype.itemsize, buffer.kind == "input"
        data = builder.load(add_bytes(builder, pointers, 8 * i), typ=POINTER)
        if buffer in placements:
            arguments = [data, addresses[buffer].base, I64(buffer.size), first, count]
            copies[is_input].append((_define_copy(itemsize, width, is_input), arguments))
        else:
            offset = builder.mul(first, I64(buffer.size * itemsize)) if has_batch_axis else 0
            addresses[buffer] = Address(add_bytes(builder, data, offset), itemsize)
    for name, arguments in copies[True]:
        codegen.call_function(builder, name, ir.VoidType(), *arguments)
    codegen.Emitter(builder, width, addresses).emit_region(program.root)
    for name, arguments in copies[False]:
        codegen.call_function(builder, name, ir.VoidType(), *arguments)
    builder.ret_void()
    callees = sorted({name for calls in copies.values() for name, _ in calls})
    return function.module, callees, scratch_bytes


@functools.lru_cache(maxsize=256)
def generate_kernel(
    jaxpr: ClosedJaxpr,
    is_batched: tuple[bool, ...],
    max_group_size: int,
    row_width: int,
    lane_count: int,
) -> Kernel:
    """Lower `jaxpr` and start compiling it.

    The SIMD lanes run over at most `max_group_size` sequences, or along `row_width` elements of a
    row. `lane_count` is the number of lanes in one hardware vector.
    """
    limits = UnrollLimits(row_width - 1, row_width - 1)
    schedules = (
        [Schedule(limits, limits, np.inf, row_width)] if row_width > 1 else lowering.SCHEDULES
    )
    program = lowering.lower_program(jaxpr, schedules)
    node_count = sum(1 for _ in analysis.walk_statements(program.root))
    group_size = min(
        max_group_size, 2 * lane_count if node_count <= _MAX_INTERLEAVED_NODES else lane_count
    )
    for buffer, flag in zip(
        program.inputs + program.outputs, program.find_batched(is_batched), strict=True
    ):
        buffer.is_varying = flag and group_size > 1
    analysis.mark_varying(program.root)
    module, callees, scratch_bytes = _build_module(program, is_batched, max(group_size, row_width))
    work = analysis.estimate_work(program.root)
    # Long code with few loops, such as an optimiser's step, is not worth optimising.
    is_optimized = node_count <= _MAX_OPTIMIZED_NODES or work > _MIN_REPETITIONS * node_count
    is_optimized &= not jax.config.read("jax_disable_most_optimizations")
    name = cpu_linker.define_kernel(str(module), int(is_optimized), callees)
    return Kernel(name, group_size, scratch_bytes, work, program.constants)


def compile_kernel(jaxpr: ClosedJaxpr, is_batched: tuple[bool, ...], count: int) -> Kernel:
    """Choose the use of the SIMD lanes for `count` sequences, and compile."""
    if os.name != "posix":  # The handler calls `sched_yield` and `usleep`.
        raise NotImplementedError("this operating system")
    cpu_linker.define_handler()  # It compiles while this kernel is lowered.
    lane_count = VECTOR_BYTES // lowering.find_float_size(jaxpr)
    step_size, sequences_per_core = lowering.measure_step_size(jaxpr), -(-count // count_cores())
    is_large = step_size > _MAX_SCALAR_STEP_SIZE
    if is_large and (sequences_per_core < lane_count * 3 // 4 or step_size > _MAX_GROUP_STEP_SIZE):
        return generate_kernel(jaxpr, is_batched, 1, lane_count, lane_count)
    max_group_size = (
        1
        if sequences_per_core == 1
        else 4
        if sequences_per_core <= 4
        else lane_count * (1 + (sequences_per_core >= 2 * lane_count))
    )
    return generate_kernel(jaxpr, is_batched, max_group_size, 1, lane_count)


def call_kernel(
    kernel: Kernel, shapes: list[jax.ShapeDtypeStruct], *operands: Array
) -> Sequence[Array]:
    """Call `kernel` through XLA's FFI, and return results of the given `shapes`."""
    group_count = -(-shapes[0].shape[0] // kernel.group_size)
    thread_count = min(
        count_cores(),
        group_count,
        group_count * kernel.work // _WORK_PER_THREAD,
        _MAX_SCRATCH_BYTES // max(kernel.scratch_bytes, 1),
    )
    scratch = jax.ShapeDtypeStruct((max(thread_count, 1), kernel.scratch_bytes), np.uint8)
    call = jax.ffi.ffi_call(kernel.name, [*shapes, scratch])
    attributes = {"group_size": kernel.group_size, "key": cpu_linker.get_key(kernel.name)}
    return call(*operands, *kernel.constants, **jax.tree.map(np.int64, attributes))[:-1]
