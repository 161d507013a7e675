"""Log-probabilities and mixture moments. The categories are on the leading axis."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.linalg import matrices
from jaxlds.typing import Array

# The logarithm of zero. It is finite, so that no difference and no derivative is NaN.
LOG_ZERO = -1e30


def safe_log(probs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Take logarithms. An exact zero is structural: it gives `LOG_ZERO` and a zero derivative."""
    return jnp.where(probs == 0, LOG_ZERO, jnp.log(jnp.where(probs == 0, 1, probs)))


def normalise(
    log_weights: Float[Array, "K *batch"],
) -> tuple[Float[Array, "K *batch"], Float[Array, "K *batch"], Float[Array, "*batch"]]:
    """Return the log-probabilities, the probabilities, and the log of the sum of the weights."""
    log_weights = jnp.maximum(log_weights, LOG_ZERO)
    shift = lax.stop_gradient(log_weights).max(0)
    weights = jnp.exp(log_weights - shift)
    total = weights.sum(0)
    log_total = jnp.log(total)
    return (log_weights - shift) - log_total, weights * (1 / total), shift + log_total


def restore_infinity(total: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Replace a sum of log-probabilities by `-inf` if one of its terms was `LOG_ZERO`."""
    return jnp.where(total < LOG_ZERO / 10, -jnp.inf, total)


def compute_mixture_mean(
    probs: Float[Array, "#K ..."], means: Float[Array, "#K n ..."]
) -> Float[Array, "n ..."]:
    """Compute the mean of a mixture. A second pass makes it exact where all `means` are equal."""
    mean = matrices.vecmat(probs, means)
    return mean + matrices.vecmat(probs, means - mean)


def compute_mixture_moments(
    probs: Float[Array, "#K ..."], means: Float[Array, "#K n ..."], covs: Float[Array, "#K n n ..."]
) -> tuple[Float[Array, "n ..."], Float[Array, "n n ..."]]:
    """Compute the mean and covariance of a mixture, by the law of total covariance."""
    mean = compute_mixture_mean(probs, means)
    offsets = means - mean
    terms = probs[:, None, None] * covs + (probs[:, None] * offsets)[:, :, None] * offsets[:, None]
    return mean, matrices.mirror_upper(terms.sum(0))
