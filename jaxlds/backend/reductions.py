"""Rules for sums and products over axes, with register tiles for large arrays."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxlds.backend import arrays
from jaxlds.backend.arrays import Array, ArrayBuilder, Position, Rule
from jaxlds.backend.jax_types import Equation, Shaped
from jaxlds.backend.scalar_ir import INT32, Affine, Node, Number
from jaxlds.typing import Shape

Term = Callable[[Position, Position], Node]  # (position in the result, position in the sum)

_MAX_FLOAT32_TERMS = 256  # A longer sum accumulates in float64, to match pairwise summation.
_MAX_UNROLLED_TERMS = 4  # For each element of a large result.


def _get_identity(op: str, dtype: np.dtype) -> Number:
    if op in ("max", "min") and dtype.kind != "b":
        info = np.iinfo(dtype) if dtype.kind in "iu" else None
        low, high = (info.min, info.max) if info else (-np.inf, np.inf)
        return low if op == "max" else high
    return ~dtype.type(0) if op in ("and", "min") else int(op == "mul")


def _choose_tile(builder: ArrayBuilder, shape: Shape, vector_axis: int | None) -> list[int]:
    """Choose a tile of up to 12 accumulators, which with their operands fill 16 registers."""
    axes, tile = [i for i, size in enumerate(shape) if size > 1][-2:], [1] * len(shape)
    counts = (4, 3) if len(axes) > 1 else (8,)
    if builder.schedule.is_cooperative:
        counts = (4, 2) if len(axes) > 1 and math.prod(shape) > 128 else (1, 1)
    for axis, count in zip(axes, counts, strict=False):
        width = builder.schedule.row_width if axis == vector_axis else 1
        tile[axis] = arrays.balance_tile(shape[axis], count, width)
    return tile


def reduce_terms(
    builder: ArrayBuilder,
    op: str,
    result: Shaped,
    reduced_shape: Shape,
    term: Term,
    is_contiguous: bool,
) -> Array:
    """Reduce `term` with `op` over the shape `reduced_shape`, for each element of `result`.

    `is_contiguous` states whether a reduced axis is the contiguous axis of the operand.
    """
    shape, dtype, count = result.shape, np.dtype(result.dtype), math.prod(reduced_shape)
    identity = builder.create_constant(_get_identity(op, dtype), dtype)

    def reduce_unrolled(position: Position) -> Node:
        terms = [term(position, k) for k in arrays.list_positions(reduced_shape)]
        return functools.reduce(functools.partial(builder.apply, op), terms or [identity])

    if builder.limits.allow(shape) and builder.limits.allow(reduced_shape):
        return builder.unroll(Array(shape, dtype, reduce_unrolled))
    target = builder.allocate_array(shape, dtype)
    if count <= _MAX_UNROLLED_TERMS or math.prod(shape) == 0:
        return builder.copy(Array(shape, dtype, reduce_unrolled), target)

    axis, reduced_axis = builder.find_vector_axis(shape), builder.find_vector_axis(reduced_shape)
    if axis is not None and not is_contiguous:
        reduced_axis = None
    axis = axis if reduced_axis is None else None
    is_long = op == "add" and dtype == np.float32 and count > _MAX_FLOAT32_TERMS
    accumulator_dtype = np.dtype(np.float64) if is_long else dtype
    with builder.open_tiles(shape, _choose_tile(builder, shape, axis), axis) as positions:
        totals = [builder.allocate(accumulator_dtype, 1, "register") for _ in positions]
        for total in totals:
            builder.store(total, 0, builder.convert(identity, accumulator_dtype))

        def accumulate(k: Position, lane_mask: Node | None = None) -> None:
            for total, position in zip(totals, positions, strict=True):
                value = term(position, k)
                value = value if lane_mask is None else builder.select(lane_mask, value, identity)
                value = builder.apply(
                    op, builder.load(total), builder.convert(value, accumulator_dtype)
                )
                builder.store(total, 0, value)

        if reduced_axis is None:
            with builder.open_tiles(reduced_shape, [1] * len(reduced_shape), None, serial=True) as (
                k,
            ):
                accumulate(k)
        else:
            _accumulate_vectors(builder, reduced_shape, reduced_axis, accumulate)
        for total, position in zip(totals, positions, strict=True):
            value = builder.load(total)
            value = (
                value
                if reduced_axis is None
                else builder.append(f"{op}_lanes", accumulator_dtype, (value,))
            )
            builder.write(target, position, builder.convert(value, dtype))
    return target


def _accumulate_vectors(
    builder: ArrayBuilder, reduced_shape: Shape, axis: int, accumulate: Callable[..., None]
) -> None:
    """Accumulate along `axis` in vectors. The last one is masked where it overlaps the previous."""
    width, size, lane = builder.schedule.row_width, reduced_shape[axis], Affine(lane_stride=1)
    trailing = (0,) * (len(reduced_shape) - axis - 1)
    with builder.open_tiles(reduced_shape[:axis], [1] * axis, None, serial=True) as (leading,):
        with builder.open_loop(size // width) as i:
            accumulate((*leading, lane + i * width, *trailing))
        if size % width:
            lane_mask = builder.to_node(lane, INT32) >= width - size % width
            accumulate((*leading, lane + (size - width), *trailing), lane_mask)


def _merge_positions(axes: list[int]) -> Callable[[Position], Position]:
    """Return a function that sorts a position whose entry i belongs to the axis `axes[i]`."""
    order = np.argsort(axes).tolist()
    return lambda position: tuple([position[i] for i in order])


def lower_reduction(op: str, builder: ArrayBuilder, eqn: Equation, x: Array) -> Array:
    axes = sorted(eqn.params["axes"])
    merge = _merge_positions([i for i in range(len(x.shape)) if i not in axes] + axes)
    return reduce_terms(
        builder,
        op,
        eqn.outvars[0].aval,
        tuple(x.shape[i] for i in axes),
        lambda i, k: x.get(merge(i + k)),
        x.contiguous_axis in axes,
    )


def lower_dot(builder: ArrayBuilder, eqn: Equation, a: Array, b: Array) -> Array:
    contracted, batch = eqn.params["dimension_numbers"]
    result, operands = eqn.outvars[0].aval, [builder.evaluate(a), builder.evaluate(b)]
    free = [
        [i for i in range(len(x.shape)) if i not in (*contracted[side], *batch[side])]
        for side, x in enumerate(operands)
    ]
    # The index of the operand that supplies the last axis of the result.
    side = int(math.prod(b.shape[i] for i in free[1]) > 1)
    is_contiguous = operands[side].contiguous_axis in contracted[side]
    row_count = math.prod(a.shape[i] for i in free[0])
    axes = [[*batch[i], *contracted[i], *free[i]] for i in (0, 1)]
    merge_a, merge_b = map(_merge_positions, axes)
    if side and is_contiguous and row_count > 2 and builder.find_vector_axis(result.shape):
        # Transposing the operand once is cheaper than a sum across lanes for every element.
        shape = tuple(b.shape[i] for i in axes[1])
        operands[1] = builder.copy(arrays.create_view(operands[1], shape, merge_b, None))
        merge_b, is_contiguous = lambda position: position, False
    first, last, dtype = len(batch[0]), len(batch[0]) + len(free[0]), np.dtype(result.dtype)

    def multiply(i: Position, k: Position) -> Node:
        left = operands[0].get(merge_a(i[:first] + k + i[first:last]))
        right = operands[1].get(merge_b(i[:first] + k + i[last:]))
        return builder.convert(left, dtype) * builder.convert(right, dtype)

    reduced_shape = tuple(a.shape[i] for i in contracted[0])
    return reduce_terms(builder, "add", result, reduced_shape, multiply, is_contiguous)


RULES: dict[str, Rule] = {
    "dot_general": lower_dot,
    "reduce_sum": functools.partial(lower_reduction, "add"),
    "reduce_prod": functools.partial(lower_reduction, "mul"),
    **{f"reduce_{x}": functools.partial(lower_reduction, x) for x in ("max", "min", "and", "or")},
}
