"""The Poisson emission."""

from __future__ import annotations

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Bool, Float, Int

from jaxlds.linalg import log_space
from jaxlds.models.blocks import Field
from jaxlds.models.emissions.base import Effect, Emission
from jaxlds.typing import Array, HostArray, KeyArray

_STIRLING_THRESHOLD = 100  # Above this count, Stirling's series replaces `gammaln`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Poisson(Emission):
    """An emission of m conditionally independent counts, with a logarithmic link.

    Given the state z and the inputs u::

        y ~ Poisson(rate * exp(weights @ z + input_weights @ u))

    Attributes:
        rate: The non-negative mean of each channel without an effect, `(m,)`.
        weights: The effect of the state on the log-rate, `(m, n)`. It must be None in an `HMM`.
        input_weights: The effect of the inputs on the log-rate, `(m, k)`.

    Example:
        Two channels of counts in two regimes:

        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> jl.HMM(chain, jl.Poisson(jl.PerRegime([[1.0, 2.0], [8.0, 3.0]]))).sizes().channels
        2
    """

    rate: Field
    weights: Field = None
    input_weights: Field = None

    POSITIVE: ClassVar = ("rate",)
    IS_COUNTED: ClassVar = True

    def log_prob(self, y: Float[Array, "m ..."], effect: Effect) -> Float[Array, "m ..."]:
        """Compute the log-probability of each count; NaN if it is not a non-negative integer.

        For a large count, the terms of `y log(mean) - mean - log(y!)` cancel catastrophically. It
        is therefore expanded about the reference mean r = max(y, 1), with d = log(mean / r)::

            log p(y | mean) = y d - r expm1(d) + log p(y | r)
        """
        reference = jnp.maximum(y, 1)
        log_reference = jnp.log(reference)
        stirling_correction = 1 / (12 * reference) - 1 / (360 * reference**3)
        stirling = -(log_reference + math.log(2 * math.pi)) / 2 - stirling_correction
        reference_log_prob = jnp.where(
            y > _STIRLING_THRESHOLD, stirling, y * log_reference - reference - gammaln(y + 1)
        )
        reference_log_prob = jnp.where((y >= 0) & (y == jnp.floor(y)), reference_log_prob, jnp.nan)
        log_ratio = log_space.safe_log(self.rate) + effect - log_reference
        return y * log_ratio - reference * jnp.expm1(log_ratio) + reference_log_prob

    def sample(self, key: KeyArray, effect: Float[Array, "m draws"]) -> Int[Array, "m draws"]:
        """Draw the counts of all channels for each column of `effect`."""
        mean, _ = self.moments(effect)
        return jax.random.poisson(key, mean)

    def moments(self, effect: Effect) -> tuple[Float[Array, "m ..."], Float[Array, "m ..."]]:
        """Compute the means and the variances, which are both `rate * exp(effect)`."""
        mean = jnp.exp(log_space.safe_log(self.rate) + effect)
        return mean, mean

    @staticmethod
    def unsupported(
        y: Float[HostArray, "*shape"], rows: int
    ) -> tuple[Bool[HostArray, "*shape"], str]:
        """Mark the values of `y` that are not non-negative integers."""
        expected = "a whole number of at least 0, because emission is Poisson"
        return (y < 0) | (y > np.floor(y)), expected
