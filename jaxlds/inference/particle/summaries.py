"""Moments and regime probabilities of weighted particles."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxlds.models.graph_model import GraphLayout
from jaxlds.typing import Array


def compute_moments(
    probs: Float[Array, "P"],
    means: Float[Array, "size #P"],
    covs: Float[Array, "size size #P"] | None,
) -> tuple[Float[Array, "size"], Float[Array, "size size"]]:
    """Compute the mean and covariance of a mixture. If `covs` is None, it is of point masses."""
    means = jnp.where(probs > 0, means, 0)  # A particle of weight zero may be infinite or NaN.
    mean = (means * probs).sum(-1)
    offsets = means - mean[:, None]
    weighted = offsets * probs
    # For up to two rows, the overhead of a matrix product exceeds the cost of the sums.
    cov = (weighted[:, None] * offsets).sum(-1) if len(mean) <= 2 else weighted @ offsets.T
    cov = cov + (0 if covs is None else (covs * probs).sum(-1))
    return mean, (cov + cov.T) / 2


def compute_regime_probs(
    layout: GraphLayout, regimes: Int[Array, "*T P"], probs: Float[Array, "P"]
) -> Float[Array, "*T R"]:
    """Sum the probabilities of the particles in each joint regime."""
    return ((regimes[..., None, :] == jnp.arange(layout.regime_count)[:, None]) * probs).sum(-1)


def compute_chain_probs(layout: GraphLayout, probs: Float[Array, "T R"]) -> Float[Array, "T K"]:
    """Sum the probabilities of joint regimes over the mixture components."""
    return probs.reshape(len(probs), layout.regime_shape[0], -1).sum(-1)
