"""Draw indices from discrete distributions by inverting their cumulative probabilities."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxlds.typing import Array, KeyArray


def resample_systematic(key: KeyArray, probs: Float[Array, "P"], count: int) -> Int[Array, "count"]:
    """Draw `count` sorted indices by systematic resampling (Kitagawa, 1996), in linear time.

    Index i is the quantile of `probs` at (i + u) / `count`, for one uniform u that all share.
    """
    cumulative = jnp.cumsum(probs)
    shift = jax.random.uniform(key, dtype=probs.dtype)
    # Particle j is drawn at the positions from `ends[j - 1]` up to `ends[j]`, exclusive. So the
    # index at a position is the number of particles whose range ends at or before it.
    ends = jnp.ceil(cumulative * (count / cumulative[-1]) - shift).astype(jnp.int32)
    end_counts = jnp.zeros(count, jnp.int32).at[ends[:-1]].add(1, mode="drop")
    return jnp.cumsum(end_counts, dtype=jnp.int32)


def sample_categorical(uniforms: Float[Array, "P"], probs: Float[Array, "R P"]) -> Int[Array, "P"]:
    """Draw one row index for each column of `probs`, given a uniform variate for each."""
    _, cumulative = lax.scan(lambda total, row: (total + row,) * 2, 0 * probs[0], probs)
    return (cumulative[:-1] <= uniforms * cumulative[-1]).sum(0, dtype=jnp.int32)
