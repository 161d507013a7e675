"""Copy a group of sequences between XLA's layout and one with the SIMD lanes innermost."""

import numpy as np
from llvmlite import ir

from jaxlds.backend.codegen import I32, I64, POINTER, add_bytes, emit_loop, get_type

_BLOCK = 4  # Rows and columns that are transposed in registers. It divides every width above 1.


def _transpose_block(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    masks = [ir.VectorType(I32, _BLOCK)(x) for x in ([0, 4, 1, 5], [2, 6, 3, 7])]
    for _ in range(2):
        rows = [
            builder.shuffle_vector(rows[i], rows[i + 2], mask) for i in (0, 1) for mask in masks
        ]
    return rows


def get_name(itemsize: int, width: int, is_input: bool) -> str:
    return f"jaxlds_{'pack' if is_input else 'unpack'}_{itemsize}x{width}"


def build_module(itemsize: int, width: int, is_input: bool) -> ir.Module:
    """Define the function `copy(rows, packed, size, first, count)`.

    It copies `rows`, of shape (count, size), to `packed`, of shape (size, width), if `is_input`,
    and in the other direction otherwise. Lane i is row `first + i`. Lanes past the end repeat the
    last row, so they hold valid data.
    """
    type_ = ir.FunctionType(ir.VoidType(), [POINTER] * 2 + [I64] * 3)
    function = ir.Function(ir.Module(), type_, get_name(itemsize, width, is_input))
    builder = ir.IRBuilder(function.append_basic_block())
    rows, packed, size, first, count = function.args
    dtype = np.dtype(f"{'f' if itemsize >= 4 else 'i'}{itemsize}")

    def get_pointer(pointer: ir.Value, index: ir.Value, stride: int) -> ir.Value:
        return add_bytes(builder, pointer, builder.mul(index, I64(stride)))

    def copy_block(row_pointers: list[ir.Value], lane_pointers: list[ir.Value]) -> None:
        sources, targets = (
            (row_pointers, lane_pointers) if is_input else (lane_pointers, row_pointers)
        )
        values = [
            builder.load(x, typ=get_type(dtype, len(sources)), align=itemsize) for x in sources
        ]
        values = _transpose_block(builder, values) if len(values) > 1 else values
        for value, target in zip(values, targets, strict=True):
            builder.store(value, target, itemsize)

    def get_row_pointer(lane: ir.Value) -> ir.Value:
        row, last = builder.add(first, lane), builder.sub(count, I64(1))
        row = builder.select(builder.icmp_signed("<", row, last), row, last)
        return get_pointer(rows, builder.mul(row, size), itemsize)

    blocked_size = builder.and_(size, I64(-_BLOCK))
    starts = [get_row_pointer(I64(lane)) for lane in range(width)]
    with emit_loop(builder, I64(0), blocked_size, _BLOCK) as column:
        block = get_pointer(packed, column, width * itemsize)
        for lane in range(0, width, _BLOCK):
            copy_block(
                [get_pointer(x, column, itemsize) for x in starts[lane : lane + _BLOCK]],
                [add_bytes(builder, block, (i * width + lane) * itemsize) for i in range(_BLOCK)],
            )
    with (
        emit_loop(builder, blocked_size, size) as column,
        emit_loop(builder, I64(0), I64(width)) as lane,
    ):
        element = get_pointer(get_pointer(packed, column, width * itemsize), lane, itemsize)
        copy_block([get_pointer(get_row_pointer(lane), column, itemsize)], [element])
    builder.ret_void()
    return function.module
