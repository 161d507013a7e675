"""PRNG key conversion, and standard normal draws, which take most of a particle filter's time."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Float, UInt32

from jaxlds import backend
from jaxlds.backend import compat
from jaxlds.typing import Array, KeyArray, Shape

_MIN_BOX_MULLER_SIZE = 64


def as_threefry_key(key: Array) -> KeyArray:
    """Convert a raw or typed key of any implementation to a typed Threefry key."""
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if jax.random.key_impl(key) == "threefry2x32":
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def is_prefix_stable(key: object) -> bool:
    """Return whether the first draws from `key` are independent of the number of draws."""
    if key is None:
        return True
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        implementation = jax.random.key_impl(key)
    else:
        implementation = jax.default_prng_impl.value
    return implementation == "threefry2x32" and jax.threefry_partitionable.value


@backend.compile_batch
def _apply_box_muller(
    radius_bits: UInt32[Array, " size"], angle_bits: UInt32[Array, " size"]
) -> Float[Array, " 2*size"]:
    """Map uniform u and v to sqrt(-2 log u) (cos a, sin a), where a = 2 pi (v - 1 / 2)."""
    u, v = (
        ((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
        for bits in (radius_bits, angle_bits)
    )
    radius, angle = jnp.sqrt(-2 * jnp.log(u)), 2 * math.pi * (v - 0.5)
    return jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)])


def sample_normal(key: Array, shape: Shape, dtype: DTypeLike) -> Float[Array, "..."]:
    """Draw as `jax.random.normal` does, but in float32 with two draws from each hash."""
    size = math.prod(shape)
    if dtype != jnp.float32 or size < _MIN_BOX_MULLER_SIZE:
        return jax.random.normal(key, shape, dtype)
    key_words = jax.random.bits(key, (2, 1), jnp.uint32)
    if not compat.HAS_VECTORIZED_THREEFRY:
        philox_key = jax.random.wrap_key_data(key_words[:, 0], impl="philox4x32")
        return jax.random.normal(philox_key, shape, dtype)
    counters = jnp.arange(-(-size // 2), dtype=jnp.uint32)
    bits = compat.threefry2x32_p.bind(*(key_words + 0 * counters[None]), 0 * counters, counters)
    return _apply_box_muller(*bits)[:size].reshape(shape)
