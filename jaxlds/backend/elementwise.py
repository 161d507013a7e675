"""Rules for elementwise primitives."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jaxlds.backend import arrays, compat, elementary
from jaxlds.backend.arrays import Array, ArrayBuilder, Position, Rule
from jaxlds.backend.jax_types import Equation
from jaxlds.backend.scalar_ir import BOOL, COMPARISONS, Builder, Index, Node

# Each is also the name of a function in the C math library.
MATH_FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1
    lgamma log log1p nextafter pow sin sinh tan tanh""".split()  # noqa: SIM905
_INSTRUCTIONS = """abs add and ceil div floor max min mul neg not or rem shift_left
    shift_right_arithmetic shift_right_logical sqrt sub xor""".split()  # noqa: SIM905
_COSTS = {"div": 8, "sqrt": 8, "rsqrt": 8, "log2": 20, "logistic": 20} | dict.fromkeys(
    MATH_FUNCTIONS, 20
)


def _select_case(builder: Builder, index: Node, *cases: Node) -> Node:
    if index.dtype == BOOL:
        return builder.select(index, cases[-1], cases[0])
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = builder.select(index >= i, case, result)
    return result


def _raise_to_integer(builder: Builder, x: Node, y: int) -> Node:
    if y <= 0:
        return 1 / _raise_to_integer(builder, x, -y) if y else builder.create_constant(1, x.dtype)
    half = _raise_to_integer(builder, x, y // 2)
    return half * half * x if y % 2 else half * half


def _round_to_integer(builder: Builder, x: Node, rounding_method: int) -> Node:
    return builder.apply("roundeven" if rounding_method else "round", x)


def _reduce_precision(builder: Builder, x: Node, exponent_bits: int, mantissa_bits: int) -> Node:
    if (exponent_bits, mantissa_bits) != (8, 23):
        raise NotImplementedError("reduce_precision to a format other than float32")
    return builder.convert(builder.convert(x, np.dtype(np.float32)), x.dtype)


def _bitcast(builder: Builder, x: Node, new_dtype: np.dtype) -> Node:
    if np.dtype(new_dtype).itemsize != x.dtype.itemsize:
        raise NotImplementedError("bitcast_convert_type to another width")
    return builder.emit("bitcast", np.dtype(new_dtype), x)


def _apply_operation(op: str, builder: Builder, *operands: Node, **_: object) -> Node:
    if op in elementary.FUNCTIONS and operands[0].value is None:
        return elementary.FUNCTIONS[op](builder, *operands)
    return builder.apply(op, *operands)


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{
        op: functools.partial(_apply_operation, op)
        for op in (*_INSTRUCTIONS, *COMPARISONS, *MATH_FUNCTIONS)
    },
    "add_any": functools.partial(_apply_operation, "add"),
    "bitcast_convert_type": _bitcast,
    "clamp": lambda builder, low, x, high: builder.apply("min", builder.apply("max", x, low), high),
    "convert_element_type": lambda builder, x, new_dtype, **_: builder.convert(x, new_dtype),
    "integer_pow": _raise_to_integer,
    "is_finite": lambda builder, x: builder.apply("abs", x) < np.inf,
    "jaxlds_is_constant": lambda builder, x: builder.create_constant(x.value is not None, BOOL),
    "logistic": lambda builder, x, **_: (
        1 / (1 + _apply_operation("exp", builder, builder.apply("neg", x)))
    ),
    "log2": lambda builder, x, **_: _apply_operation("log", builder, x) / np.log(2),
    "one_minus_square": lambda _, x: (1 - x) * (1 + x),
    "pow": lambda builder, x, y: builder.apply("pow", x, builder.convert(y, x.dtype)),
    "reduce_precision": _reduce_precision,
    "round": _round_to_integer,
    "rsqrt": lambda builder, x, **_: 1 / builder.apply("sqrt", x),
    "select_n": _select_case,
    "sign": lambda builder, x: builder.select(
        x > 0, 1, builder.select(x < 0, -1, x) if x.dtype.kind != "u" else x
    ),
    "square": lambda _, x: x * x,
}


def _has_literal_zero(eqn: Equation) -> bool:
    return any(compat.is_literal(x) and np.all(x.val == 0) for x in eqn.invars)


def lower_elementwise(builder: ArrayBuilder, eqn: Equation, *operands: Array) -> Array:
    """Return a lazy array that applies the primitive of `eqn` to the broadcast `operands`."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    function = functools.partial(_FUNCTIONS[name], builder, **eqn.params)
    if name in ("mul", "div") and _has_literal_zero(eqn):
        # Only zeros inside arrays are structural: `0 * x` is the idiom that propagates NaN.
        function = functools.partial(builder.emit, name, result.dtype)
    if name == "mul" and any(x.dtype != result.dtype for x in operands):
        raise NotImplementedError("mul with a wider result")

    def broadcast(x: Array) -> Array:
        if x.shape == result.shape:
            return x
        x = builder.evaluate(x)
        is_kept = [size > 1 for size in x.shape]

        def transform(position: Position) -> list[Index]:
            return [i if flag else 0 for i, flag in zip(position, is_kept, strict=False)]

        axis = (
            x.contiguous_axis if x.contiguous_axis == arrays.find_last_axis(result.shape) else None
        )
        return arrays.create_view(x, result.shape, transform, axis)

    views = [broadcast(x) for x in operands]
    getters = [x.get for x in views]
    return Array(
        result.shape,
        result.dtype,
        lambda position: function(*[get(position) for get in getters]),
        frozenset().union(*[x.sources for x in views]),
        _COSTS.get(name, 1) + sum(x.cost for x in views),
        max((x.contiguous_axis for x in views if x.contiguous_axis is not None), default=None),
    )


def lower_group_max(builder: ArrayBuilder, eqn: Equation, x: Array) -> Array:
    """Lower `intrinsics.max_in_group` to a reduction across the SIMD lanes."""
    op = "or_lanes" if x.dtype == BOOL else "max_lanes"

    def reduce_lanes(position: Position) -> Node:
        node = x.get(position)
        return node if node.value is not None else builder.append(op, x.dtype, (node,))

    return builder.unroll(dataclasses.replace(x, get=reduce_lanes, is_unrolled=False))


RULES: dict[str, Rule] = dict.fromkeys(_FUNCTIONS, lower_elementwise)
RULES["jaxlds_group_max"] = lower_group_max
