"""Branch selection for angles in radians. `indices` are the angle rows on an array's first axis.

Each function shifts by a multiple of 2 pi that is piecewise constant, so derivatives are unchanged.
"""

from __future__ import annotations

import math
from typing import TypeAlias, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds.typing import Array, Tree

PERIOD = 2 * math.pi
Indices: TypeAlias = tuple[int, ...]


def round_to_period(values: Float[Array, "*shape"], indices: Indices) -> Float[Array, "*shape"]:
    """Round the angle rows of `values` to multiples of 2 pi, and set the other rows to 0."""
    is_angle = np.isin(np.arange(len(values)), indices).reshape(-1, *(1,) * (values.ndim - 1))
    return jnp.where(is_angle, PERIOD * jnp.round(lax.stop_gradient(values) * (1 / PERIOD)), 0)


def wrap_difference(difference: Float[Array, "*shape"], indices: Indices) -> Float[Array, "*shape"]:
    """Shift the angle rows of `difference` into [-pi, pi]."""
    return difference - round_to_period(difference, indices) if indices else difference


def align_samples(samples: Tree, probs: Array | float, indices: Indices) -> Tree:
    """Shift each angle to within pi of the circular mean of its row, weighted by `probs` `(P,)`.

    The branch of the circular mean is the one nearest to the arithmetic mean, so concentrated
    samples that are already on one branch do not change. `samples` is an array `(rows, P)`, or any
    pytree if `indices` is empty.
    """
    return cast(Tree, _align_rows(cast(Array, samples), probs, indices)) if indices else samples


def _align_rows(
    samples: Float[Array, "*shape"], probs: Array | float, indices: Indices
) -> Float[Array, "*shape"]:
    values, probs = lax.stop_gradient((jnp.where(probs > 0, samples, 0), probs))
    mean, sine, cosine = (
        (probs * term).sum(-1, keepdims=True) for term in (values, jnp.sin(values), jnp.cos(values))
    )
    centre = mean + wrap_difference(jnp.arctan2(sine, cosine) - mean, indices)
    return samples - round_to_period(samples - centre, indices)
