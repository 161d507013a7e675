"""Closure conversion of a user's function: the traced values that it closes over become fields."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxlds.backend import closures, fingerprint
from jaxlds.linalg.angles import Indices
from jaxlds.models import periods
from jaxlds.typing import Array, PyTree, Shape

_LIMB_BITS = 16  # A float32 holds integers of up to 24 bits exactly.


@dataclasses.dataclass(frozen=True, eq=False)
class PureFunction:
    """A user's function that closes over no traced value.

    Attributes:
        call: The function. It takes the fields at `paths`, and then its own arguments.
        paths: The paths of the block's `params`, and then those of the captured values.
        shape: The shape of the result.
        angle_indices: The non-negative indices of the entries of the result that are angles.
        has_effects: Whether the function has side effects, such as a debugging callback.
    """

    call: Callable[..., Array]
    paths: tuple[str, ...]
    shape: Shape
    angle_indices: Indices
    has_effects: bool

    def select_operands(self, fields: Mapping[str, Array]) -> list[Array]:
        """Select the leading arguments of `call` from `fields`."""
        return [fields[path] for path in self.paths]


class _Encoding(NamedTuple):
    encoded: Array
    decode: Callable[[Array], Array]


def _encode_value(value: Array, dtype: DTypeLike) -> _Encoding:
    """Encode a value without loss in the floating-point `dtype` that all fields share.

    A key is encoded as its data, a complex number as its two parts, a wide integer as 16-bit limbs
    and a float64 as a sum of three float32s.
    """
    source_dtype = value.dtype
    if jnp.issubdtype(source_dtype, jax.dtypes.prng_key):
        implementation = jax.random.key_impl(value)
        encoded, decode = _encode_value(jax.random.key_data(value), dtype)
        return _Encoding(
            encoded, lambda data: jax.random.wrap_key_data(decode(data), impl=implementation)
        )
    if jnp.issubdtype(source_dtype, jnp.complexfloating):
        encoded, decode = _encode_value(jnp.stack([value.real, value.imag]), dtype)
        return _Encoding(encoded, lambda data: lax.complex(*decode(data)))
    if jnp.issubdtype(source_dtype, jnp.integer) and 8 * source_dtype.itemsize > _LIMB_BITS:
        return _encode_as_limbs(value, dtype)
    if source_dtype.itemsize > jnp.dtype(dtype).itemsize:
        terms, remainder = [], value
        for _ in range(3):
            terms.append(lax.reduce_precision(remainder, exponent_bits=8, mantissa_bits=23))
            remainder = lax.stop_gradient(remainder - terms[-1])
        return _Encoding(
            jnp.stack(terms).astype(dtype), lambda data: data.astype(source_dtype).sum(0)
        )
    return _Encoding(value.astype(dtype), lambda data: data.astype(source_dtype))


def _encode_as_limbs(value: Array, dtype: DTypeLike) -> _Encoding:
    """Encode integers as their digits in base 2^16, along a new leading axis."""
    source_dtype, bit_count = value.dtype, 8 * value.dtype.itemsize
    unsigned = jnp.dtype(f"uint{bit_count}")
    scales = [unsigned.type(2**shift) for shift in range(0, bit_count, _LIMB_BITS)]
    bits = lax.bitcast_convert_type(value, unsigned)
    limbs = jnp.stack([bits // scale % 2**_LIMB_BITS for scale in scales])

    def join_limbs(data: Array) -> Array:
        terms = [limb.astype(unsigned) * scale for limb, scale in zip(data, scales, strict=True)]
        return lax.bitcast_convert_type(sum(terms[1:], terms[0]), source_dtype)

    return _Encoding(limbs.astype(dtype), join_limbs)


def trace_function(
    path: str,
    function: Callable[..., ArrayLike | Sequence[ArrayLike]],
    params: PyTree,
    param_paths: Sequence[str],
    arguments: Mapping[str, jax.ShapeDtypeStruct],
    dtype: DTypeLike,
    angle_indices: Indices | None = (),
    state_angle_indices: Indices = (),
) -> tuple[PureFunction, dict[str, Array]]:
    """Trace `function([params,] *arguments)`, and convert it to a pure function.

    Args:
        path: The function's path, such as "dynamics.fn".
        function: The user's function.
        params: The shapes of the block's `params`; None if it has none.
        param_paths: The path of each leaf of `params`.
        arguments: The shapes of the other arguments, in order, by name. The state is "z".
        dtype: The dtype of the result and of all fields.
        angle_indices: The entries of the result that are angles; None to infer them.
        state_angle_indices: The entries of the state that are angles, for that inference.

    Returns:
        The pure function, and the traced values that `function` closed over, encoded as fields
        with the paths "<path>.0", "<path>.1", and so on.
    """
    argument_names = ["params"] * (params is not None) + list(arguments)

    def call_function(params: PyTree, *arguments: Array) -> Array:
        try:
            result = function(*arguments) if params is None else function(params, *arguments)
        except TypeError as error:
            error.add_note(f"{path} is called with the arguments ({', '.join(argument_names)})")
            raise
        return jnp.asarray(result).astype(dtype)

    closed_jaxpr, result = jax.make_jaxpr(call_function, return_shape=True)(
        params, *arguments.values()
    )
    call_converted, captured_values, _ = closures.convert_jaxpr_closure(closed_jaxpr, result)
    encodings = [_encode_value(value, dtype) for value in captured_values]
    param_count, field_count = len(param_paths), len(param_paths) + len(captured_values)
    if angle_indices is None:
        state_position = param_count + list(arguments).index("z")
        angle_indices = periods.find_angle_indices(
            closed_jaxpr, state_position, state_angle_indices
        )

    # `call_pure` outlives the trace, so it must not refer to `encodings`, which hold tracers.
    decoders = [encoding.decode for encoding in encodings]
    is_private = fingerprint.has_array_constants(closed_jaxpr)

    def call_pure(*operands: Array) -> Array:
        encoded = operands[param_count:field_count]
        captured = [decode(data) for data, decode in zip(encoded, decoders, strict=True)]
        value = call_converted(captured, *operands[:param_count], *operands[field_count:])
        return fingerprint.mark_private(value) if is_private else value

    captured_fields = {
        f"{path}.{index}": encoding.encoded for index, encoding in enumerate(encodings)
    }
    pure_function = PureFunction(
        call=call_pure,
        paths=(*param_paths, *captured_fields),
        shape=result.shape,
        angle_indices=tuple(index % max(result.size, 1) for index in angle_indices),
        has_effects=bool(closed_jaxpr.effects),
    )
    return pure_function, captured_fields
