"""Rules for primitives that move elements: views, assembly from parts, gathers and scatters."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from jax import lax

from jaxlds.backend import arrays
from jaxlds.backend.arrays import Array, ArrayBuilder, Position, Rule, create_view
from jaxlds.backend.jax_types import Equation
from jaxlds.backend.scalar_ir import BOOL, INT32, INT64, Index, Node, to_index
from jaxlds.typing import Shape


class Window(NamedTuple):
    """Values for the positions `starts + i * steps` of a larger array. `steps` defaults to 1."""

    values: Array
    starts: Sequence[Index]
    steps: Sequence[int] | None = None


def get_result_shape(eqn: Equation) -> Shape:
    return eqn.outvars[0].aval.shape


def map_axes(x: Array, shape: Shape, axes: Sequence[int | None]) -> Array:
    """Create a view in which axis i of `x` is axis `axes[i]`. Axes of length 1 are broadcast."""
    axes = [None if size == 1 else axis for size, axis in zip(x.shape, axes, strict=True)]
    contiguous = None if x.contiguous_axis is None else axes[x.contiguous_axis]
    return create_view(x, shape, lambda i: [0 if k is None else i[k] for k in axes], contiguous)


def take_window(
    x: Array, shape: Shape, starts: Sequence[Index], steps: Sequence[int] | None = None
) -> Array:
    """Create a view of `shape` whose element i is `x[starts + i * steps]`."""
    pairs = list(zip(starts, steps or [1] * len(shape), strict=True))

    def transform(position: Position) -> list[Index]:
        return [start + i * step for i, (start, step) in zip(position, pairs, strict=True)]

    return create_view(x, shape, transform, x.contiguous_axis)


def take_row(x: Array, index: Index, axis: int = 0) -> Array:
    contiguous = x.contiguous_axis
    if contiguous is not None:
        contiguous = None if contiguous == axis else contiguous - (contiguous > axis)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return create_view(x, shape, lambda i: (*i[:axis], index, *i[axis:]), contiguous)


def reshape(builder: ArrayBuilder, x: Array, shape: Shape) -> Array:
    old, new = ([i for i, size in enumerate(s) if size != 1] for s in (x.shape, shape))
    if x.storage is not None:
        return builder.view_buffer(x.storage, shape)
    if [x.shape[i] for i in old] == [shape[i] for i in new]:
        axis_map = dict(zip(old, new, strict=True))
        return map_axes(x, shape, [axis_map.get(i) for i in range(len(x.shape))])
    if x.is_unrolled:
        nodes = map(x.get, arrays.list_positions(x.shape))
        elements = dict(zip(arrays.list_positions(shape), nodes, strict=True))
        return builder.from_elements(shape, x.dtype, elements)
    return reshape(builder, builder.copy(x), shape)


def lower_reshape(builder: ArrayBuilder, eqn: Equation, x: Array) -> Array:
    if eqn.primitive.name == "reshape" and (order := eqn.params["dimensions"]) is not None:
        x = map_axes(x, tuple(x.shape[i] for i in order), np.argsort(order).tolist())
    return reshape(builder, x, get_result_shape(eqn))


def lower_broadcast(builder: ArrayBuilder, eqn: Equation, x: Array) -> Array:
    shape = get_result_shape(eqn)
    if math.prod(shape) > math.prod(x.shape):
        x = builder.evaluate(x)
    elif x.storage is not None and 0 not in shape:
        return builder.view_buffer(x.storage, shape)
    return map_axes(x, shape, eqn.params["broadcast_dimensions"])


def lower_reverse(_: ArrayBuilder, eqn: Equation, x: Array) -> Array:
    steps = [-1 if axis in eqn.params["dimensions"] else 1 for axis in range(len(x.shape))]
    starts = [(size - 1) * (step < 0) for size, step in zip(x.shape, steps, strict=True)]
    return take_window(x, x.shape, starts, steps)


def lower_split(_: ArrayBuilder, eqn: Equation, x: Array) -> list[Array]:
    axis, ends = eqn.params["axis"], itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    return [
        take_window(x, part.aval.shape, [start * (i == axis) for i in range(len(x.shape))])
        for part, start in zip(eqn.outvars, ends, strict=False)
    ]


def lower_iota(builder: ArrayBuilder, eqn: Equation) -> Array:
    dtype, axis = eqn.outvars[0].aval.dtype, eqn.params["dimension"]
    return Array(
        get_result_shape(eqn),
        dtype,
        lambda i: builder.convert(builder.to_node(i[axis], INT32), dtype),
    )


def lower_empty(builder: ArrayBuilder, eqn: Equation) -> Array:
    return builder.allocate_array(get_result_shape(eqn), eqn.outvars[0].aval.dtype)


def write_window(
    builder: ArrayBuilder,
    target: Array,
    part: Array,
    starts: Sequence[Index],
    steps: Sequence[int] | None = None,
) -> None:
    """Store element i of `part` in `target[starts + i * steps]`."""
    pairs = list(zip(starts, steps or [1] * len(starts), strict=True))

    def write(position: Position) -> None:
        moved = tuple(start + i * step for i, (start, step) in zip(position, pairs, strict=True))
        builder.write(target, moved, part.get(position))

    builder.for_each(part.shape, write)


def assemble_windows(builder: ArrayBuilder, shape: Shape, windows: Sequence[Window]) -> Array:
    """Build an array from `windows` with constant starts. Later windows overwrite earlier ones."""
    dtype = windows[0].values.dtype
    if builder.limits.allow(shape):
        elements: dict[Position, Node] = {}
        for values, starts, steps in windows:
            ranges = map(range, cast(Sequence[int], starts), shape, steps or [1] * len(shape))
            targets = itertools.product(
                *(x[:size] for x, size in zip(ranges, values.shape, strict=True))
            )
            elements |= dict(
                zip(targets, map(values.get, arrays.list_positions(values.shape)), strict=True)
            )
        return builder.from_elements(shape, dtype, elements)
    target = builder.allocate_array(shape, dtype)
    for values, starts, steps in windows:
        write_window(builder, target, values, starts, steps)
    return target


def concatenate(builder: ArrayBuilder, shape: Shape, parts: Sequence[Array], axis: int) -> Array:
    ends = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    starts = [[start * (i == axis) for i in range(len(shape))] for start in ends]
    return assemble_windows(
        builder, shape, [Window(x, y) for x, y in zip(parts, starts, strict=False)]
    )


def stack(builder: ArrayBuilder, parts: Sequence[Array], axis: int) -> Array:
    before, after = parts[0].shape[:axis], parts[0].shape[axis:]
    rows = [reshape(builder, x, (*before, 1, *after)) for x in parts]
    return concatenate(builder, (*before, len(parts), *after), rows, axis)


def lower_pad(builder: ArrayBuilder, eqn: Equation, x: Array, padding_value: Array) -> Array:
    shape, skips, sizes, starts, steps = get_result_shape(eqn), [], [], [], []
    for size, new_size, (low, _, interior) in zip(
        x.shape, shape, eqn.params["padding_config"], strict=True
    ):
        steps.append(step := int(interior) + 1)
        skips.append(max(0, -(int(low) // step)))  # Negative padding removes elements.
        starts.append(int(low) + skips[-1] * step)
        sizes.append(max(0, min(size - skips[-1], len(range(starts[-1], new_size, step)))))
    padding_value, origin = builder.evaluate(padding_value), [0] * len(shape)
    windows = [Window(map_axes(padding_value, shape, []), origin)]
    if set(steps) == {1} and 0 not in sizes:  # Then only the borders need padding.
        borders = [
            (
                (*shape[:axis], end - first, *shape[axis + 1 :]),
                [*origin[:axis], first, *origin[axis + 1 :]],
            )
            for axis, (start, size) in enumerate(zip(starts, sizes, strict=True))
            for first, end in ((0, start), (start + size, shape[axis]))
        ]
        windows = [
            Window(map_axes(padding_value, extent, []), corner) for extent, corner in borders
        ]
    return assemble_windows(
        builder, shape, [*windows, Window(take_window(x, tuple(sizes), skips), starts, steps)]
    )


def clamp_start(builder: ArrayBuilder, start: Node, limit: int) -> tuple[Index, Node]:
    """Return `start` clamped to [0, limit], and whether it was already in that range."""
    start = builder.convert(start, INT64) if start.dtype.itemsize < 4 else start
    clamped = builder.apply("min", builder.apply("max", start, 0), limit)
    return to_index(clamped) if limit else 0, builder.apply("eq", clamped, start)


def _clamp_window(
    builder: ArrayBuilder, x: Array, shape: Shape, starts: Sequence[Array]
) -> list[Index]:
    triples = zip(starts, x.shape, shape, strict=True)
    return [
        clamp_start(builder, start.get(()), size - extent)[0] for start, size, extent in triples
    ]


def lower_dynamic_slice(builder: ArrayBuilder, eqn: Equation, x: Array, *starts: Array) -> Array:
    return take_window(
        x, get_result_shape(eqn), _clamp_window(builder, x, get_result_shape(eqn), starts)
    )


def make_writable(builder: ArrayBuilder, x: Array) -> Array:
    """Return `x` if its buffer is donated, and otherwise a copy that may be overwritten."""
    return dataclasses.replace(x, is_donated=False) if x.is_donated else builder.copy(x)


def lower_dynamic_update(
    builder: ArrayBuilder, _: object, x: Array, part: Array, *starts: Array
) -> Array:
    indices = _clamp_window(builder, x, part.shape, starts)
    if builder.limits.allow(x.shape) and arrays.is_constant_position(tuple(indices)):
        return assemble_windows(
            builder, x.shape, [Window(x, [0] * len(x.shape)), Window(part, indices)]
        )
    write_window(builder, target := make_writable(builder, x), part, indices)
    return target


def _locate_element(
    builder: ArrayBuilder,
    x: Array,
    indices: Array,
    shape: Shape,
    dimension_numbers: lax.GatherDimensionNumbers | lax.ScatterDimensionNumbers,
    position: Position,
) -> tuple[Position, Node]:
    """Return the position in `x` of a gathered or scattered element, and an in-bounds flag."""
    window_axes, dropped_axes, index_map, batch_axes, index_batch_axes = dimension_numbers
    batch = tuple(i for axis, i in enumerate(position) if axis not in window_axes)
    kept_axes = [i for i in range(len(x.shape)) if i not in (*dropped_axes, *batch_axes)]
    operand_position: list[Index] = [0] * len(x.shape)
    limits = [size - 1 for size in x.shape]
    for operand_axis, axis in zip(kept_axes, window_axes, strict=True):
        operand_position[operand_axis], limits[operand_axis] = (
            position[axis],
            x.shape[operand_axis] - shape[axis],
        )
    for operand_axis, axis in zip(batch_axes, index_batch_axes, strict=True):
        operand_position[operand_axis] = batch[axis]
    is_in_bounds = builder.create_constant(True, BOOL)
    for k, operand_axis in enumerate(index_map):
        start, is_unchanged = clamp_start(builder, indices.get((*batch, k)), limits[operand_axis])
        operand_position[operand_axis], is_in_bounds = (
            operand_position[operand_axis] + start,
            is_in_bounds & is_unchanged,
        )
    return tuple(operand_position), is_in_bounds


def lower_gather(builder: ArrayBuilder, eqn: Equation, x: Array, indices: Array) -> Array:
    shape, indices = get_result_shape(eqn), builder.evaluate(indices)
    is_fill_mode = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    def get(position: Position) -> Node:
        dimension_numbers = eqn.params["dimension_numbers"]
        operand_position, is_in_bounds = _locate_element(
            builder, x, indices, shape, dimension_numbers, position
        )
        value = x.get(operand_position)
        return (
            builder.select(is_in_bounds, value, eqn.params["fill_value"]) if is_fill_mode else value
        )

    return Array(shape, x.dtype, get, x.sources | indices.sources, x.cost + 4)


def lower_scatter(
    op: str | None, builder: ArrayBuilder, eqn: Equation, x: Array, indices: Array, updates: Array
) -> Array:
    dimension_numbers, is_clip_mode = (
        eqn.params["dimension_numbers"],
        eqn.params["mode"] == lax.GatherScatterMode.CLIP,
    )

    def compute_update(read: Callable[[Position], Node], i: Position) -> tuple[Position, Node]:
        operand_position, is_in_bounds = _locate_element(
            builder, x, indices, updates.shape, dimension_numbers, i
        )
        new = (
            updates.get(i)
            if op is None
            else builder.apply(op, read(operand_position), updates.get(i))
        )
        return operand_position, new if is_clip_mode else builder.select(
            is_in_bounds, new, read(operand_position)
        )

    if all(builder.limits.allow(y.shape) for y in (x, indices, updates)) and all(
        indices.get(i).value is not None for i in arrays.list_positions(indices.shape)
    ):
        elements: dict[Position, Node] = {i: x.get(i) for i in arrays.list_positions(x.shape)}
        for i in arrays.list_positions(updates.shape):
            elements.update([compute_update(elements.__getitem__, i)])
        return builder.from_elements(x.shape, x.dtype, elements)
    target = make_writable(builder, x)
    builder.for_each(
        updates.shape, lambda i: builder.write(target, *compute_update(target.get, i)), serial=True
    )
    return target


SCATTERS = {"scatter": None} | {f"scatter-{op}": op for op in ("add", "sub", "mul", "min", "max")}
RULES: dict[str, Rule] = {
    **{name: functools.partial(lower_scatter, op) for name, op in SCATTERS.items()},
    "broadcast_in_dim": lower_broadcast,
    "concatenate": lambda builder, eqn, *parts: concatenate(
        builder, get_result_shape(eqn), parts, eqn.params["dimension"]
    ),
    "dynamic_slice": lower_dynamic_slice,
    "dynamic_update_slice": lower_dynamic_update,
    "empty": lower_empty,
    "gather": lower_gather,
    "iota": lower_iota,
    "pad": lower_pad,
    "reshape": lower_reshape,
    "rev": lower_reverse,
    "slice": lambda _, eqn, x: take_window(
        x, get_result_shape(eqn), list(map(int, eqn.params["start_indices"])), eqn.params["strides"]
    ),
    "split": lower_split,
    "squeeze": lower_reshape,
    "stack": lambda builder, eqn, *parts: stack(builder, parts, eqn.params["axis"]),
    "transpose": lambda _, eqn, x: map_axes(
        x, get_result_shape(eqn), np.argsort(eqn.params["permutation"]).tolist()
    ),
    "unstack": lambda _, eqn, x: [
        take_row(x, i, eqn.params["axis"]) for i in range(len(eqn.outvars))
    ],
}
