"""Reduce many weighted draws or Gaussians to a small mixture with nearly the same quantiles.

Each bin of a histogram becomes the Gaussian with its mass, mean and variance. That takes a few
passes over the P draws and no sort, and preserves point masses and narrow modes.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxlds import backend
from jaxlds.linalg.quantiles import GaussianMixture
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.typing import Array, IntScalar, Scalar

BIN_COUNT = 64
_MAX_VARIANCE_BINS = 8
_NEGLIGIBLE_FRACTION = 1e-6  # Of the total weight, and of the range of the draws.


def _compute_range(
    values: Float[Array, " P"], is_significant: Bool[Array, " P"]
) -> tuple[Scalar, Scalar]:
    low = jnp.where(is_significant, values, jnp.inf).min()
    return low, jnp.where(is_significant, values, -jnp.inf).max()


def _bin_means(
    probs: Float[Array, " P"],
    means: Float[Array, " P"],
    low: Scalar,
    high: Scalar,
    bin_count: IntScalar | int,
    max_bin_count: int,
) -> tuple[Int[Array, " P"], Float[Array, " max_bin_count"]]:
    """Return the bin of each mean, and the bin centres, of which the first `bin_count` are used.

    The logit of the position in [low, high] resolves skewed and bounded distributions. It is then
    standardised and mapped into (-1, 1), where the bins have equal widths.
    """
    margin = _NEGLIGIBLE_FRACTION * (high - low) + jnp.finfo(means.dtype).tiny ** 0.5
    means = jnp.clip(means, low, high)
    logits = jnp.log((means - low + margin) / (high - means + margin))
    location = (probs * logits).sum()
    scale = 2 * (probs * abs(logits - location)).sum() + jnp.finfo(means.dtype).eps
    positions = (logits - location) / (scale + abs(logits - location))
    bins = jnp.clip(((positions + 1) / 2 * bin_count).astype(jnp.int32), 0, bin_count - 1)

    bin_indices = jnp.minimum(jnp.arange(max_bin_count, dtype=means.dtype), bin_count - 1)
    midpoints = (2 * bin_indices + 1) / bin_count - 1
    fractions = jax.nn.sigmoid(location + scale * midpoints / (1 - abs(midpoints)))
    return bins, jnp.clip(low - margin + (high - low + 2 * margin) * fractions, low, high)


def _bin_variances(
    probs: Float[Array, " P"],
    means: Float[Array, " P"],
    variances: Float[Array, " P"],
    is_significant: Bool[Array, " P"],
) -> tuple[Int[Array, " P"], IntScalar]:
    """Return the bin of each variance, and the number of bins: one for each factor of two."""
    # Variances that are small relative to the variance of the means share a bin.
    floor = (probs * (means - (probs * means).sum()) ** 2).sum() / 16
    log_variances = jnp.log2(variances + floor + jnp.finfo(means.dtype).tiny)
    low, high = _compute_range(log_variances, is_significant)
    bin_count = jnp.clip(jnp.ceil(high - low).astype(jnp.int32), 1, _MAX_VARIANCE_BINS)
    bins = ((log_variances - low) * safe_reciprocal(high - low) * bin_count).astype(jnp.int32)
    return jnp.clip(bins, 0, bin_count - 1), bin_count


@backend.compile_batch
def _summarise_coordinate(
    probs: Float[Array, " P"],
    means: Float[Array, " P"],
    variances: Float[Array, " P"] | None,
    bin_count: int,
) -> GaussianMixture:
    is_significant = probs > _NEGLIGIBLE_FRACTION / len(probs)
    means = jnp.where(probs > 0, means, 0)
    low, high = _compute_range(means, is_significant)
    if variances is None:
        is_integer = (means == jnp.floor(means)).all().astype(means.dtype)
        support, variances = jnp.stack([low, high, is_integer]), jnp.zeros_like(means)
    else:
        support, variances = None, jnp.where(probs > 0, variances, 0)
    if len(probs) <= bin_count:
        return GaussianMixture(probs, means, variances, support)

    binned_values = lax.stop_gradient((probs, means, low, high))
    if support is not None:
        bins, centres = _bin_means(*binned_values, bin_count, bin_count)
    else:  # A grid, with the means along its rows and the variances along its columns.
        columns, column_count = _bin_variances(
            *lax.stop_gradient((probs, means, variances)), is_significant
        )
        rows, centres = _bin_means(*binned_values, bin_count // column_count, bin_count)
        bins = rows * column_count + columns
        centres = centres[jnp.arange(bin_count) // column_count]
    # Moments about each bin's centre keep a small variance from cancelling.
    offsets = means - centres.at[bins].get(mode="promise_in_bounds")
    terms = jnp.stack([probs, probs * offsets, probs * (offsets**2 + variances)], 1)
    sums = jax.ops.segment_sum(terms, bins, bin_count, mode="promise_in_bounds")
    mass, offset_sum, square_sum = sums.T
    # The derivative of a division squares the divisor, which must not underflow.
    inverse_mass = safe_reciprocal(jnp.where(mass > jnp.finfo(mass.dtype).eps ** 2, mass, 0))
    mean_offset = offset_sum * inverse_mass
    bin_variances = jnp.maximum(square_sum * inverse_mass - mean_offset**2, 0)
    return GaussianMixture(mass, centres + mean_offset, bin_variances, support)


def summarise_mixture(
    probs: Float[Array, " P"],
    means: Float[Array, "size #P"],
    covs: Float[Array, "size size #P"] | None = None,
    bin_count: int = BIN_COUNT,
) -> GaussianMixture:
    """Reduce each coordinate to at most `bin_count` components. `covs` is None for draws."""
    shape = (len(means), len(probs))
    variances = None if covs is None else jnp.broadcast_to(jnp.diagonal(covs).T, shape)
    summarise = functools.partial(_summarise_coordinate, probs, bin_count=bin_count)
    return jax.vmap(summarise)(jnp.broadcast_to(means, shape), variances)
