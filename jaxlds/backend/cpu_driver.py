"""The XLA FFI handler of all CPU kernels, which distributes groups over XLA's thread pool.

The calling thread also runs groups, and waits only for those that another thread has started. So a
call finishes even if the pool is busy or absent. A task that starts after the call has returned
finds no work and accesses only the job, which is reference-counted.
"""

from llvmlite import ir

from jaxlds.backend.codegen import I8, I32, I64, POINTER, add_bytes, call_function, emit_loop

# Byte offsets of fields, by struct, in xla/ffi/api/c_api.h.
OFFSETS = {
    "XLA_FFI_CallFrame": {
        "extension_start": 8,
        "api": 16,
        "ctx": 24,
        "args": 40,
        "rets": 80,
        "attrs": 120,
    },
    "XLA_FFI_Args": {"size": 16, "args": 32},
    "XLA_FFI_Rets": {"size": 16, "rets": 32},
    "XLA_FFI_Attrs": {"attrs": 40},
    "XLA_FFI_Scalar": {"value": 8},
    "XLA_FFI_Buffer": {"data": 24, "dims": 40},
    "XLA_FFI_Api": {
        "XLA_FFI_Error_Create": 48,
        "XLA_FFI_Error_Destroy": 64,
        "XLA_FFI_ThreadPool_Schedule": 136,
    },
    "XLA_FFI_Metadata_Extension": {"metadata": 24},
    "XLA_FFI_Metadata": {"api_version": 8, "traits": 32},
    "XLA_FFI_Api_Version": {"major_version": 16, "minor_version": 20},
    "XLA_FFI_ThreadPool_Schedule_Args": {"ctx": 16, "task": 24, "data": 32},
    "XLA_FFI_Error_Create_Args": {"message": 16, "errc": 24},
    "XLA_FFI_Error_Destroy_Args": {"error": 16},
}
_API_VERSION = 0, 1  # Major and minor: the oldest that has these fields.
_INTERNAL_ERROR = 13  # An XLA_FFI_Error_Code.
_VOID = ir.VoidType()
HANDLER, FIND_KERNEL = "jaxlds_handler", "jaxlds_find_kernel"
# `run_group(buffers, scratch, first_row, row_count)`
KERNEL_TYPE = ir.FunctionType(_VOID, [POINTER, POINTER, I64, I64])
_TABLE_SIZE = 2**14  # Entries in a direct-mapped cache for FIND_KERNEL, which takes the GIL.
# The fields of a job, 8 bytes each. The addresses of the operands and results follow them.
_NEXT_ROW, _FINISHED_ROWS, _NEXT_THREAD, _REFERENCES, _ROW_COUNT = range(0, 40, 8)
_KERNEL, _GROUP_SIZE, _SCRATCH_BYTES, _SCRATCH, _BUFFERS = range(40, 80, 8)
_SPINS_BEFORE_SLEEP, _SLEEP_MICROSECONDS = 2000, 50


def _define_function(
    module: ir.Module, name: str, result: ir.Type
) -> tuple[ir.IRBuilder, ir.Value]:
    function = ir.Function(module, ir.FunctionType(result, [POINTER]), name)
    return ir.IRBuilder(function.append_basic_block()), function.args[0]


def _load_field(
    builder: ir.IRBuilder, pointer: ir.Value, offset: int, type_: ir.Type = POINTER
) -> ir.Value:
    return builder.load(add_bytes(builder, pointer, offset), typ=type_)


def _store_field(builder: ir.IRBuilder, pointer: ir.Value, offset: int, value: ir.Value) -> None:
    builder.store(value, add_bytes(builder, pointer, offset))


def _fetch_add(builder: ir.IRBuilder, job: ir.Value, offset: int, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", add_bytes(builder, job, offset), amount, "seq_cst")


def _allocate_stack(builder: ir.IRBuilder, size: int) -> ir.Value:
    pointer = builder.alloca(I64, size // 8)
    pointer.type = POINTER
    return pointer


def _release_job(builder: ir.IRBuilder, job: ir.Value) -> None:
    """Decrement the reference count of `job`, and free it at zero."""
    with builder.if_then(
        builder.icmp_signed("==", _fetch_add(builder, job, _REFERENCES, I64(-1)), I64(1))
    ):
        call_function(builder, "free", _VOID, job)


def _define_worker(module: ir.Module) -> ir.Function:
    builder, job = _define_function(module, "run_groups", _VOID)
    builder.function.linkage = "internal"
    row_count, group_size, scratch_bytes = (
        _load_field(builder, job, x, I64) for x in (_ROW_COUNT, _GROUP_SIZE, _SCRATCH_BYTES)
    )
    offset = builder.mul(_fetch_add(builder, job, _NEXT_THREAD, I64(1)), scratch_bytes)
    scratch = add_bytes(builder, _load_field(builder, job, _SCRATCH), offset)
    builder.branch(claim := builder.append_basic_block())
    builder.position_at_end(claim)
    first = _fetch_add(builder, job, _NEXT_ROW, group_size)
    with builder.if_then(builder.icmp_signed("<", first, row_count)):
        kernel = _load_field(builder, job, _KERNEL, ir.PointerType(KERNEL_TYPE))
        builder.call(kernel, [add_bytes(builder, job, _BUFFERS), scratch, first, row_count])
        _fetch_add(builder, job, _FINISHED_ROWS, group_size)
        builder.branch(claim)
    builder.ret_void()
    return builder.function


def _define_task(worker: ir.Function) -> ir.Function:
    builder, job = _define_function(worker.module, "run_task", _VOID)
    builder.function.linkage = "internal"
    builder.call(worker, [job])
    _release_job(builder, job)
    builder.ret_void()
    return builder.function


def _call_api(
    builder: ir.IRBuilder, api: ir.Value, name: str, result: ir.Type, **fields: ir.Value
) -> ir.Value:
    """Call a function of the API. Its struct of arguments starts with its size and a null."""
    offsets = OFFSETS[f"{name}_Args"]
    size = max(offsets.values()) + 8
    with builder.goto_entry_block():
        arguments = _allocate_stack(builder, size)
    _store_field(builder, arguments, 0, I64(size))
    _store_field(builder, arguments, 8, POINTER(None))
    for field, value in fields.items():
        _store_field(builder, arguments, offsets[field], value)
    type_ = ir.PointerType(ir.FunctionType(result, [POINTER]))
    return builder.call(_load_field(builder, api, OFFSETS["XLA_FFI_Api"][name], type_), [arguments])


def _answer_metadata_query(builder: ir.IRBuilder, frame: ir.Value) -> None:
    extension = _load_field(builder, frame, OFFSETS["XLA_FFI_CallFrame"]["extension_start"])
    with builder.if_then(builder.icmp_unsigned("!=", extension, POINTER(None))):
        # The type 1 is XLA_FFI_Extension_Metadata.
        is_query = builder.icmp_signed("==", _load_field(builder, extension, 8, I32), I32(1))
        with builder.if_then(is_query):
            metadata = _load_field(
                builder, extension, OFFSETS["XLA_FFI_Metadata_Extension"]["metadata"]
            )
            start = OFFSETS["XLA_FFI_Metadata"]["api_version"]
            for offset, number in zip(
                OFFSETS["XLA_FFI_Api_Version"].values(), _API_VERSION, strict=True
            ):
                _store_field(builder, metadata, start + offset, I32(number))
            _store_field(builder, metadata, OFFSETS["XLA_FFI_Metadata"]["traits"], I32(0))
            builder.ret(POINTER(None))


def _wait_for_rows(builder: ir.IRBuilder, job: ir.Value, row_count: ir.Value) -> None:
    with emit_loop(builder, I64(0), I64(2**63 - 1)) as attempt:
        finished = builder.load_atomic(
            add_bytes(builder, job, _FINISHED_ROWS), "acquire", 8, typ=I64
        )
        with builder.if_then(builder.icmp_signed(">=", finished, row_count)):
            _release_job(builder, job)
            builder.ret(POINTER(None))
        with builder.if_else(builder.icmp_signed("<", attempt, I64(_SPINS_BEFORE_SLEEP))) as (
            spin,
            sleep,
        ):
            with spin:
                call_function(builder, "sched_yield", I32)
            with sleep:
                call_function(builder, "usleep", I32, I32(_SLEEP_MICROSECONDS))
    builder.unreachable()


def _define_global(builder: ir.IRBuilder, value: ir.Constant) -> ir.Value:
    module = builder.module
    variable = ir.GlobalVariable(module, value.type, module.get_unique_name("global"))
    variable.linkage, variable.initializer = "internal", value
    return variable


def _fail_if_null(builder: ir.IRBuilder, api: ir.Value, pointer: ir.Value, message: str) -> None:
    with builder.if_then(builder.icmp_unsigned("==", pointer, POINTER(None))):
        text = bytearray(f"{message}\0".encode())
        fields = {"message": _define_global(builder, ir.ArrayType(I8, len(text))(text))}
        fields["errc"] = I32(_INTERNAL_ERROR)
        builder.ret(_call_api(builder, api, "XLA_FFI_Error_Create", POINTER, **fields))


def _find_kernel(builder: ir.IRBuilder, api: ir.Value, key: ir.Value) -> ir.Value:
    """Emit the lookup of a kernel's address. A table entry points to a pair (key, address)."""
    table = _define_global(builder, ir.ArrayType(POINTER, _TABLE_SIZE)(None))
    offset = builder.add(builder.ptrtoint(table, I64), builder.and_(key, I64(8 * _TABLE_SIZE - 8)))
    slot = builder.inttoptr(offset, POINTER)
    cached = builder.load_atomic(slot, "acquire", 8, typ=POINTER)
    check, miss, hit = (builder.append_basic_block() for _ in range(3))
    builder.cbranch(builder.icmp_unsigned("==", cached, POINTER(None)), miss, check)
    builder.position_at_end(check)
    builder.cbranch(builder.icmp_signed("==", _load_field(builder, cached, 0, I64), key), hit, miss)
    builder.position_at_end(miss)
    entry = call_function(builder, FIND_KERNEL, POINTER, key)
    _fail_if_null(builder, api, entry, "A jaxlds kernel did not finish compiling")
    builder.atomic_rmw("xchg", slot, builder.ptrtoint(entry, I64), "release")
    builder.branch(hit)
    origins = [check, builder.block]
    builder.position_at_end(hit)
    result = builder.phi(POINTER)
    for value, origin in zip((cached, entry), origins, strict=True):
        result.add_incoming(value, origin)
    return _load_field(builder, result, 8)


def _create_job(
    builder: ir.IRBuilder, frame: ir.Value, api: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Allocate the job for `frame`. Return it, its row count and its maximum thread count."""
    frame_offsets, buffer_offsets = OFFSETS["XLA_FFI_CallFrame"], OFFSETS["XLA_FFI_Buffer"]

    def read_list(name: str, field: str, type_: ir.Type = POINTER) -> ir.Value:
        return _load_field(
            builder, frame, frame_offsets[name] + OFFSETS[f"XLA_FFI_{name.title()}"][field], type_
        )

    def get_pointer(pointers: ir.Value, index: ir.Value) -> ir.Value:
        return add_bytes(builder, pointers, builder.mul(index, I64(8)))

    scalars = (_load_field(builder, read_list("attrs", "attrs"), 8 * i) for i in range(2))
    group_size, key = (
        _load_field(builder, _load_field(builder, x, OFFSETS["XLA_FFI_Scalar"]["value"]), 0, I64)
        for x in scalars
    )
    kernel = _find_kernel(builder, api, key)
    operand_count, results = read_list("args", "size", I64), read_list("rets", "rets")
    result_count = builder.sub(read_list("rets", "size", I64), I64(1))
    list_bytes = builder.mul(builder.add(operand_count, result_count), I64(8))
    job = call_function(builder, "malloc", POINTER, builder.add(list_bytes, I64(_BUFFERS)))
    _fail_if_null(builder, api, job, "A jaxlds kernel could not allocate memory")
    addresses = add_bytes(builder, job, _BUFFERS)
    for buffers, count in ((read_list("args", "args"), operand_count), (results, result_count)):
        with emit_loop(builder, I64(0), count) as i:
            data = _load_field(
                builder, _load_field(builder, get_pointer(buffers, i), 0), buffer_offsets["data"]
            )
            builder.store(data, get_pointer(addresses, i))
        addresses = get_pointer(addresses, count)
    scratch = _load_field(builder, get_pointer(results, result_count), 0)
    scratch_shape = _load_field(builder, scratch, buffer_offsets["dims"])
    row_count = _load_field(
        builder,
        _load_field(builder, _load_field(builder, results, 0), buffer_offsets["dims"]),
        0,
        I64,
    )
    fields = dict.fromkeys((_NEXT_ROW, _FINISHED_ROWS, _NEXT_THREAD), I64(0)) | {
        _REFERENCES: I64(1),
        _ROW_COUNT: row_count,
        _KERNEL: kernel,
        _GROUP_SIZE: group_size,
        _SCRATCH_BYTES: _load_field(builder, scratch_shape, 8, I64),
        _SCRATCH: _load_field(builder, scratch, buffer_offsets["data"]),
    }
    for offset, value in fields.items():
        _store_field(builder, job, offset, value)
    return job, row_count, _load_field(builder, scratch_shape, 0, I64)


def build_module() -> ir.Module:
    """Define `HANDLER`, which runs a kernel on each group of rows.

    Its attributes are the int64 "group_size" and the kernel's "key". The rows are the leading axis
    of the first result. The last result is scratch memory, with a row for each thread that may run.
    """
    worker = _define_worker(module := ir.Module())
    task = _define_task(worker)
    builder, frame = _define_function(module, HANDLER, POINTER)
    _answer_metadata_query(builder, frame)
    api, context = (
        _load_field(builder, frame, OFFSETS["XLA_FFI_CallFrame"][x]) for x in ("api", "ctx")
    )
    job, row_count, thread_count = _create_job(builder, frame, api)
    with emit_loop(builder, I64(1), thread_count):
        _fetch_add(builder, job, _REFERENCES, I64(1))
        error = _call_api(
            builder, api, "XLA_FFI_ThreadPool_Schedule", POINTER, ctx=context, task=task, data=job
        )
        with builder.if_then(builder.icmp_unsigned("!=", error, POINTER(None))):
            _call_api(builder, api, "XLA_FFI_Error_Destroy", _VOID, error=error)
            _fetch_add(builder, job, _REFERENCES, I64(-1))
    builder.call(worker, [job])
    _wait_for_rows(builder, job, row_count)
    return module
