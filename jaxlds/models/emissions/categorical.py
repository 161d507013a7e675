"""The categorical emission."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlds.linalg import log_space, matrices
from jaxlds.models.blocks import Field
from jaxlds.models.emissions.base import Effect, Emission
from jaxlds.typing import Array, HostArray, KeyArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Categorical(Emission):
    """An emission of one of the categories 0, ..., C - 1.

    Given the state z and the inputs u, the probabilities are a softmax::

        P(y = c)  is proportional to  probs[c] exp(weights[c] @ z + input_weights[c] @ u)

    The data have one channel, which holds the category's index. The `mean` of a prediction or a
    forecast holds the probabilities of the C categories.

    Attributes:
        probs: The probabilities of the categories without an effect, `(C,)`. They sum to one.
        weights: The effect of the state on the log-odds, `(C, n)`. It must be None in an `HMM`.
        input_weights: The effect of the inputs on the log-odds, `(C, k)`.

    Example:
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> emission = jl.Categorical(jl.PerRegime([[0.8, 0.1, 0.1], [0.2, 0.3, 0.5]]))
        >>> jl.HMM(chain, emission).sizes().channels
        1
    """

    probs: Field
    weights: Field = None
    input_weights: Field = None

    IS_NUMERIC: ClassVar = False
    IS_COUNTED: ClassVar = True

    def _compute_log_probs(self, effect: Effect) -> Float[Array, "rows ..."]:
        log_probs = log_space.safe_log(self.probs)
        return log_probs if isinstance(effect, int) else log_space.normalise(log_probs + effect)[0]

    def log_prob(self, y: Float[Array, "1 ..."], effect: Effect) -> Float[Array, "1 ..."]:
        """Compute the log-probability of the category `y`; NaN if `y` is not a category."""
        categories = np.arange(len(self.probs), dtype=y.dtype).reshape(-1, *(1,) * (y.ndim - 1))
        one_hot = (y == categories).astype(y.dtype)
        log_prob = matrices.vecmat(one_hot, self._compute_log_probs(effect))
        return jnp.where(one_hot.sum(0) > 0, log_prob, jnp.nan)[None]

    def sample(self, key: KeyArray, effect: Float[Array, "rows draws"]) -> Int[Array, "1 draws"]:
        """Draw one category for each column of `effect`."""
        return jax.random.categorical(key, self._compute_log_probs(effect), 0)[None]

    def moments(
        self, effect: Effect
    ) -> tuple[Float[Array, "rows ..."], Float[Array, "rows rows ..."]]:
        """Compute the mean p and the covariance diag(p) - p p^T of the one-hot encoding."""
        probs = jnp.exp(self._compute_log_probs(effect))
        return probs, matrices.create_diagonal(probs) - matrices.outer(probs, probs)

    @staticmethod
    def unsupported(
        y: Float[HostArray, "*shape"], rows: int
    ) -> tuple[Bool[HostArray, "*shape"], str]:
        """Mark the values of `y` that are not integers from 0 to `rows - 1`."""
        expected = f"a category from 0 to {rows - 1}, as emission.probs has {rows} entries"
        return (y < 0) | (y >= rows) | (y > np.floor(y)), expected
