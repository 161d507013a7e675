"""Elementary functions as arithmetic that vectorises, because a CPU's math library is scalar.

Each is accurate to a few units in the last place (ULPs). For x < 10, the error of `lgamma` is a few
ULPs of lgamma(x + 10). Subnormal numbers count as zero, as in XLA.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxlds.backend.scalar_ir import Builder, Node

# log(2) as a sum whose first term has so few bits that its multiples are exact.
_LOG2_HIGH, _LOG2_LOW = 0.693145751953125, 1.4286068203094172321e-6
# The same split of pi / 2, for multiples up to 2 ** 20.
_HALF_PI_PARTS = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21
_MAX_REDUCED_ANGLE = 1e6
_STIRLING_SERIES = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156


def _evaluate_polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate a polynomial with at least two `coefficients`, in increasing order of degree.

    A long one is split into even and odd terms, whose Horner chains the processor runs in parallel.
    """
    if len(coefficients) > 4:
        even, odd = (_evaluate_polynomial(x * x, coefficients[i::2]) for i in (0, 1))
        return even + odd * x
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _get_bits(builder: Builder, x: Node) -> Node:
    return builder.emit("bitcast", np.dtype(f"i{x.dtype.itemsize}"), x)


def _clip(builder: Builder, x: Node, low: float, high: float) -> Node:
    return builder.select(x < low, low, builder.select(x > high, high, x))


def compute_log(builder: Builder, x: Node) -> Node:
    """Compute log(x) = k log(2) + 2 atanh((m - 1) / (m + 1)).

    Here x = 2^k m, with m between sqrt(1/2) and sqrt(2).
    """
    info, bits = np.finfo(x.dtype), _get_bits(builder, x)
    threshold = int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))
    exponent = builder.apply("shift_right_arithmetic", bits - threshold, info.nmant)
    mantissa = builder.emit(
        "bitcast", x.dtype, bits - builder.apply("shift_left", exponent, info.nmant)
    )
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(ratio * ratio, [2 / k for k in range(1, info.nmant // 2 - 1, 2)])
    scale = builder.convert(builder.convert(exponent, np.dtype(np.int32)), x.dtype)
    special = builder.select(x < 0, np.nan, builder.select(x < info.tiny, -np.inf, x))
    return builder.select(
        (x >= info.tiny) & (x < np.inf), series * ratio + scale * math.log(2), special
    )


def _split_exponential(builder: Builder, x: Node) -> tuple[Node, Node, Node]:
    """Return p, a and b such that exp(x) = (1 + p) a b, where a and b are powers of 2."""
    info = np.finfo(x.dtype)
    x = _clip(builder, x, -0.72 * info.maxexp, 0.72 * info.maxexp)
    # Adding this rounds to an integer, which is then in the low bits.
    shifter = builder.create_constant(1.5 * 2.0**info.nmant, x.dtype)
    rounded = x * (1 / math.log(2)) + shifter
    remainder = x - (rounded - shifter) * _LOG2_HIGH - (rounded - shifter) * _LOG2_LOW
    series = [1 / math.factorial(k) for k in range(1, 8 if info.bits == 32 else 14)]
    power = _get_bits(builder, rounded) - _get_bits(builder, shifter) + 2 * (info.maxexp - 1)
    half = builder.apply("shift_right_logical", power, 1)
    a, b = (
        builder.emit("bitcast", x.dtype, builder.apply("shift_left", k, info.nmant))
        for k in (half, power - half)
    )
    return _evaluate_polynomial(remainder, series) * remainder, a, b


def compute_exp(builder: Builder, x: Node) -> Node:
    p, a, b = _split_exponential(builder, x)
    return (p * a + a) * b


def compute_expm1(builder: Builder, x: Node) -> Node:
    p, a, b = _split_exponential(builder, x)
    result = builder.select(x > 40, (p * a + a) * b, p * (a * b) + (a * b - 1))
    return builder.select(builder.apply("eq", x, 0), x, result)


def compute_log1p(builder: Builder, x: Node) -> Node:
    """Compute log(1 + x), with a first-order correction for the rounding of the sum."""
    total = x + 1
    result = compute_log(builder, total)
    corrected = result + (x - (total - 1)) / total
    result = builder.select((total > 0) & (total < np.inf), corrected, result)
    return builder.select(builder.apply("eq", x, 0), x, result)


def compute_tanh(builder: Builder, x: Node) -> Node:
    expm1 = compute_expm1(builder, 2 * _clip(builder, x, -20, 20))
    return expm1 / (expm1 + 2)


def _call_library_unless(
    builder: Builder, is_valid: Node, result: Node, name: str, x: Node
) -> Node:
    """Return `result` where `is_valid`, and elsewhere the math library's function `name` of `x`."""
    register = builder.allocate(x.dtype, 1, "register")
    builder.store(register, 0, result)
    with builder.open_region("if", builder.apply("not", is_valid)):
        builder.store(register, 0, builder.apply(name, x))
    return builder.load(register)


def _compute_sin_or_cos(name: str, builder: Builder, x: Node) -> Node:
    """Compute the sine or cosine of x = k pi / 2 + r from the Taylor series of both at r."""
    x_float64 = builder.convert(x, np.dtype(np.float64))
    rounded = x_float64 * (2 / math.pi) + 1.5 * 2.0**52
    for part in _HALF_PI_PARTS:
        x_float64 -= (rounded - 1.5 * 2.0**52) * part
    remainder, term_count = builder.convert(x_float64, x.dtype), 5 if x.dtype.itemsize == 4 else 9
    sine, cosine = (
        _evaluate_polynomial(
            remainder * remainder,
            [(-1) ** k / math.factorial(2 * k + odd) for k in range(term_count)],
        )
        for odd in (1, 0)
    )
    quadrant = builder.convert(_get_bits(builder, rounded), np.dtype(f"i{x.dtype.itemsize}")) + (
        name == "cos"
    )
    result = builder.select((quadrant & 1) > 0, cosine, sine * remainder)
    result = builder.select((quadrant & 2) > 0, builder.apply("neg", result), result)
    if name == "sin":
        result = builder.select(builder.apply("eq", x, 0), x, result)
    is_valid = builder.apply("not", builder.apply("abs", x) > _MAX_REDUCED_ANGLE)
    return _call_library_unless(builder, is_valid, result, name, x)


def compute_lgamma(builder: Builder, x: Node) -> Node:
    """Compute lgamma(x) by Stirling's series.

    For x < 10, it uses lgamma(x) = lgamma(x + 10) - log(x (x + 1) ... (x + 9)).
    """
    is_small = x < 10
    z, product = (
        builder.select(is_small, x + 10, x),
        math.prod([x + k for k in range(1, 10)], start=x),
    )
    series = _evaluate_polynomial(1 / (z * z), _STIRLING_SERIES) / z
    result = (z - 0.5) * (compute_log(builder, z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    result -= compute_log(builder, builder.select(is_small, product, 1))
    is_root = builder.apply("eq", x, 1) | builder.apply("eq", x, 2)
    is_valid = builder.apply("not", (x <= 0) | (x >= np.inf))
    return _call_library_unless(builder, is_valid, builder.select(is_root, 0, result), "lgamma", x)


FUNCTIONS: dict[str, Callable[[Builder, Node], Node]] = {
    "cos": functools.partial(_compute_sin_or_cos, "cos"),
    "sin": functools.partial(_compute_sin_or_cos, "sin"),
    "lgamma": compute_lgamma,
    "exp": compute_exp,
    "expm1": compute_expm1,
    "log": compute_log,
    "log1p": compute_log1p,
    "tanh": compute_tanh,
}
