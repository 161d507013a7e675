"""Compile a kernel to PTX: a thread for each sequence, or a warp if its arrays are large."""

import functools
import hashlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from jax import Array, lax
from llvmlite import ir

from jaxlds.backend import analysis, codegen, compat, lowering, tracing
from jaxlds.backend.arrays import Schedule, UnrollLimits
from jaxlds.backend.codegen import I8, I32, I64, POINTER, Address, add_bytes, call_function
from jaxlds.backend.jax_types import ClosedJaxpr
from jaxlds.backend.scalar_ir import Buffer, Node

WARP_SIZE = 32  # Each block is one warp.
_ARCHITECTURE = "sm_75"  # The driver compiles its PTX for every later card.
_MAX_THREAD_STEP_SIZE = 200  # Above this `measure_step_size`, each sequence gets a warp.
_WARP_LIMITS = UnrollLimits(4, 4)
_MAX_SHARED_BYTES, _MAX_SHARED_ARRAY_BYTES = 48 * 1024, 8 * 1024
_MAX_BLOCKS, _MAX_SCRATCH_BYTES = 4096, 2**31  # Blocks loop over the sequences beyond these.


class Kernel(NamedTuple):
    name: str
    ptx: str
    group_size: int  # The number of sequences in each block.
    scratch_bytes: int  # For each block.
    constants: list[np.ndarray]


def _read_register(builder: ir.IRBuilder, name: str) -> ir.Value:
    return call_function(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32)


class _Emitter(codegen.Emitter):
    math_prefix = "__nv_"


class _WarpEmitter(_Emitter):
    """Distributes "parallel" loops over a warp. Every thread executes all other statements."""

    is_parallel = False
    synchronized_block = None  # The block of the last barrier, unless a load has followed it.

    def synchronize(self) -> None:
        call_function(self.builder, "llvm.nvvm.bar.warp.sync", ir.VoidType(), I32(-1))
        self.synchronized_block = self.builder.block

    def emit_parallel(self, node: Node) -> None:
        if self.synchronized_block is not self.builder.block:
            self.synchronize()
        self.is_parallel, thread = True, _read_register(self.builder, "tid")
        with codegen.emit_loop(self.builder, thread, self.get_value(node.args[0]), WARP_SIZE) as i:
            self.emit_region(node.body, i)
        self.is_parallel = False
        self.synchronize()

    def emit_load(self, node: Node) -> ir.Value:
        if node.buffer.kind != "register":
            self.synchronized_block = None
        return super().emit_load(node)

    def emit_store(self, node: Node) -> None:
        is_shared = node.buffer.kind != "register" and not self.is_parallel
        if is_shared and self.synchronized_block is not self.builder.block:
            self.synchronize()  # A slower thread may not have read the old value yet.
        super().emit_store(node)


def _allocate_shared_memory(
    builder: ir.IRBuilder, program: lowering.Program
) -> dict[Buffer, Address]:
    """Assign shared memory to all scratch buffers up to the largest size at which they fit."""
    for limit in _MAX_SHARED_ARRAY_BYTES >> np.arange(14):

        def is_small(x: Buffer, limit: int = limit) -> bool:
            return x.kind == "scratch" and not x.record and x.size * x.dtype.itemsize <= limit

        placements, size = analysis.plan_memory(program.root, is_small, lambda _: 1)
        if size <= _MAX_SHARED_BYTES:
            break
    memory = ir.GlobalVariable(
        builder.module, ir.ArrayType(I8, max(size, 1)), "shared", addrspace=3
    )
    memory.linkage, memory.align, memory.initializer = (
        "internal",
        16,
        memory.value_type(ir.Undefined),
    )
    base = builder.addrspacecast(memory, POINTER)
    return {x: Address(add_bytes(builder, base, y.offset), y.stride) for x, y in placements.items()}


def _build_module(
    program: lowering.Program, is_batched: Sequence[bool], count: int, group_size: int
) -> tuple[ir.Module, int]:
    """Return the module with the function "kernel", and the scratch bytes of a block."""
    externals = program.inputs + program.outputs
    type_ = ir.FunctionType(ir.VoidType(), [POINTER] * (len(externals) + 1))
    function = codegen.KernelFunction(module := ir.Module(), type_, "kernel")
    function.calling_convention = "ptx_kernel"
    for argument in function.args:
        argument.add_attribute("noalias")
    builder, (*pointers, scratch) = codegen.start_function(function), function.args
    addresses = _allocate_shared_memory(builder, program) if group_size == 1 else {}
    # The threads of a block interleave their scratch memory, so that accesses coalesce.
    placements, scratch_bytes = analysis.plan_memory(
        program.root, lambda x: x.kind == "scratch" and x not in addresses, lambda _: group_size
    )
    thread, block, block_count = (
        builder.zext(_read_register(builder, name), I64) for name in ("tid", "ctaid", "nctaid")
    )
    lane = thread if group_size > 1 else I64(0)
    scratch = add_bytes(builder, scratch, builder.mul(block, I64(scratch_bytes)))
    for buffer, (offset, stride) in placements.items():
        lane_base = add_bytes(builder, scratch, builder.mul(lane, I64(buffer.dtype.itemsize)))
        addresses[buffer] = Address(add_bytes(builder, lane_base, offset), stride)
    first = builder.add(builder.mul(block, I64(group_size)), lane)
    with codegen.emit_loop(
        builder, first, I64(count), builder.mul(block_count, I64(group_size))
    ) as row:
        for buffer, data, has_batch_axis in zip(
            externals, pointers, program.find_batched(is_batched), strict=True
        ):
            itemsize = buffer.dtype.itemsize
            start = builder.mul(row, I64(buffer.size * itemsize)) if has_batch_axis else 0
            addresses[buffer] = Address(add_bytes(builder, data, start), itemsize)
        (_WarpEmitter if group_size == 1 else _Emitter)(builder, 1, addresses).emit_region(
            program.root
        )
    builder.ret_void()
    return module, scratch_bytes


def _generate_ptx(text: str) -> str:
    with codegen.LLVM_LOCK:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
            _ARCHITECTURE, opt=1
        )
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        if any(x.name.startswith(_Emitter.math_prefix) for x in module.functions):
            library = llvm.parse_bitcode(compat.find_libdevice().read_bytes())
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
            for function in module.functions:
                if not function.is_declaration and function.name != "kernel":
                    function.linkage = "internal"
        codegen.optimize_module(module, machine)
        return machine.emit_assembly(module)


@functools.lru_cache(maxsize=256)
def generate_kernel(
    jaxpr: ClosedJaxpr, is_batched: tuple[bool, ...], count: int, use_warp: bool
) -> Kernel:
    """Compile `jaxpr` to PTX, with a warp for each sequence if `use_warp`, or else a thread."""
    schedules = [Schedule(_WARP_LIMITS, _WARP_LIMITS, np.inf, is_cooperative=True)]
    program = lowering.lower_program(jaxpr, schedules if use_warp else lowering.SCHEDULES)
    group_size = 1 if use_warp else WARP_SIZE
    module, scratch_bytes = _build_module(program, is_batched, count, group_size)
    ptx = _generate_ptx(str(module))
    name = "jaxlds_" + hashlib.sha256(ptx.encode()).hexdigest()[:32]
    ptx = ptx.replace(".entry kernel(", f".entry {name}(")
    return Kernel(name, ptx, group_size, scratch_bytes, program.constants)


def call_kernel(
    kernel: Kernel, shapes: list[jax.ShapeDtypeStruct], *operands: Array
) -> Sequence[Array]:
    """Launch `kernel` through XLA, and return results of the given `shapes`."""
    max_block_count = max(1, _MAX_SCRATCH_BYTES // max(kernel.scratch_bytes, 1))
    block_count = min(-(-shapes[0].shape[0] // kernel.group_size), _MAX_BLOCKS, max_block_count)
    scratch = jax.ShapeDtypeStruct((block_count, max(kernel.scratch_bytes, 1)), np.uint8)
    launch = kernel.name, kernel.ptx, block_count, WARP_SIZE
    return compat.call_ptx(*launch, [*shapes, scratch], *operands, *kernel.constants)[:-1]


def _run_recurrence(matrix: Array, inputs: Array) -> Array:
    def step(state: Array, x: Array) -> tuple[Array, Array]:
        return (jnp.tanh(matrix @ state + x),) * 2

    return lax.scan(step, inputs[0], inputs)[1]


@functools.cache
def passes_self_check() -> bool:
    """Whether both kinds of kernel give XLA's results on this process's first CUDA device."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":  # The code is compiled ahead of time, for another machine.
        return True
    rng, count = np.random.default_rng(0), WARP_SIZE + 1
    matrix, inputs = (rng.normal(size=x).astype("f") / 4 for x in ((5, 5), (count, 20, 5)))
    jaxpr = tracing.trace_function(_run_recurrence, [matrix, inputs[0]], False)[0]

    def compute_error(matrix: Array, inputs: Array) -> Array:
        kernels = (generate_kernel(jaxpr, (False, True), count, x) for x in (False, True))
        results = [
            call_kernel(x, list(tracing.get_shapes([inputs])), matrix, inputs)[0] for x in kernels
        ]
        return abs(jnp.stack(results) - jax.vmap(_run_recurrence, (None, 0))(matrix, inputs)).max()

    try:
        with jax.core.eval_context(), tracing.isolate_tracing(False):
            return bool(jax.jit(compute_error)(*jax.device_put((matrix, inputs), device)) < 1e-4)
    except RuntimeError as error:
        logging.getLogger("jaxlds").info("The self-check failed on %s: %s", device, error)
        return False


def compile_kernel(jaxpr: ClosedJaxpr, is_batched: tuple[bool, ...], count: int) -> Kernel:
    """Choose between a thread and a warp for each of `count` sequences, and compile."""
    if not passes_self_check():
        raise NotImplementedError("this CUDA device")
    return generate_kernel(
        jaxpr, is_batched, count, lowering.measure_step_size(jaxpr) > _MAX_THREAD_STEP_SIZE
    )
