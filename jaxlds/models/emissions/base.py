"""The interface through which a family of distributions serves as the emission of a model."""

from __future__ import annotations

import abc
import dataclasses
from typing import ClassVar, TypeAlias

from jaxtyping import Bool, Float, Shaped

from jaxlds.models.blocks import ArrayBlock
from jaxlds.typing import Array, HostArray, KeyArray

# The linear predictor `weights @ z + input_weights @ u`; the integer 0 if there are no such terms.
Effect: TypeAlias = Float[Array, "rows ..."] | int


@dataclasses.dataclass(frozen=True)
class Emission(ArrayBlock, abc.ABC):
    """The base class of families of observation distributions, such as `Poisson`.

    To add a family, subclass it as a frozen dataclass, register that with
    `jax.tree_util.register_dataclass`, and implement `log_prob`, `sample` and `moments`. `cdf` and
    `unsupported` are optional. The family then works in an `HMM`, and in an `SSM` or `SLDS` with
    `Particle`, including missing values, regimes, inputs, streams and both learners. `load` needs
    `like=` to restore it.

    **Fields.** Each dataclass field is a parameter of shape `(rows,)`, where `rows` is the number m
    of channels or, if `IS_NUMERIC` is false, the number of categories. Its path is
    "emission.<name>", and users may wrap it in `PerRegime` or `PerStep`. Declare one of these
    fields first, because the first field determines `rows`. A fit treats a field as unconstrained
    unless it is listed in `POSITIVE`, is called `probs`, which sums to one, or is called `cov`,
    which is a covariance.

    **The effect.** To let the distribution depend on the state z or on the inputs u, add the
    fields `weights`, `(rows, n)`, and `input_weights`, `(rows, k)`, with the default None. The
    methods do not read them, but receive the linear predictor::

        effect = weights @ z + input_weights @ u

    Without either term, `log_prob` and `moments` receive the integer 0.

    **Shapes in the methods.** The methods are traced by JAX, on an instance whose fields are plain
    arrays. The fields, `y` and `effect` have their own axis first, followed by batch axes for
    regimes, particles or steps, which broadcast against each other. Elementwise formulas therefore
    work unchanged, and a sum over channels or categories is over axis 0.

    Attributes:
        POSITIVE: The names of the fields whose entries must be non-negative. They are validated,
            and a fit keeps them so.
        TYPICAL: A value of y at which `log_prob` and its gradient are finite. It replaces missing
            values, whose terms are then discarded, so `log_prob` need not handle NaN for them.
        IS_NUMERIC: Whether y has one numeric channel for each row. If false, y is one channel of
            category indices, and the rows are the categories.
        IS_COUNTED: Whether, without an effect, the M-step of the family's only field is a ratio:
            expected counts over expected exposure. That field is `probs`, or a rate of any name
            that is listed in `POSITIVE`. If false, the fields are optimised numerically.

    Example:
        Exponential waiting times, whose mean is `scale * exp(effect)`:

        >>> import dataclasses
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxlds as jl
        >>> @jax.tree_util.register_dataclass
        ... @dataclasses.dataclass(frozen=True)
        ... class Exponential(jl.Emission):
        ...     scale: jax.Array
        ...     weights: jax.Array | None = None
        ...     input_weights: jax.Array | None = None
        ...
        ...     POSITIVE = ("scale",)
        ...
        ...     def log_prob(self, y, effect):
        ...         log_mean = jnp.log(self.scale) + effect
        ...         return -log_mean - y * jnp.exp(-log_mean)
        ...
        ...     def sample(self, key, effect):
        ...         return self.scale * jnp.exp(effect) * jax.random.exponential(key, effect.shape)
        ...
        ...     def moments(self, effect):
        ...         mean = self.scale * jnp.exp(effect)
        ...         return mean, mean**2
        ...
        ...     @staticmethod
        ...     def unsupported(y, rows):
        ...         return y < 0, "a non-negative number"
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> model = jl.HMM(chain, Exponential(jl.PerRegime([[1.0], [10.0]])))
        >>> print(f"{jl.log_likelihood(model, [2.0]):.4f}")  # log((exp(-2) + exp(-0.2) / 10) / 2)
        -2.2200
    """

    POSITIVE: ClassVar[tuple[str, ...]] = ()
    TYPICAL: ClassVar[float] = 0
    IS_NUMERIC: ClassVar[bool] = True
    IS_COUNTED: ClassVar[bool] = False

    @abc.abstractmethod
    def log_prob(self, y: Float[Array, "m ..."], effect: Effect) -> Float[Array, "m ..."]:
        """Compute the log-density, or the log-probability, of each channel of an observation.

        The channels are conditionally independent. The library adds the terms of those that are
        observed, and differentiates them with respect to the fields and `effect`.

        Args:
            y: The observation, `(m, ...)`, as floating-point numbers.
            effect: The linear predictor, `(rows, ...)`, or 0.

        Returns:
            One term for each channel, `(m, ...)`.
        """

    @abc.abstractmethod
    def sample(self, key: KeyArray, effect: Float[Array, "rows draws"]) -> Shaped[Array, "m draws"]:
        """Draw one observation for each column of `effect`.

        Args:
            key: A PRNG key.
            effect: The linear predictor, `(rows, draws)`. It is always an array, of zeros if there
                is no effect, so its shape gives the number of draws.

        Returns:
            Independent observations, `(m, draws)`, of any numeric dtype.
        """

    @abc.abstractmethod
    def moments(self, effect: Effect) -> tuple[Float[Array, "rows ..."], Float[Array, "rows ..."]]:
        """Compute the mean and the variance of an observation, for `predict` and `forecast`.

        If `IS_NUMERIC` is false, they are the moments of the one-hot encoding of the category.

        Args:
            effect: The linear predictor, `(rows, ...)`, or 0.

        Returns:
            The means, `(rows, ...)`, and either the variances, of the same shape, or the
            covariance matrix, `(rows, rows, ...)`.
        """

    def cdf(self, y: Float[Array, "m ..."], effect: Effect) -> Float[Array, "m ..."]:
        """Compute P(Y <= y) for each channel. Implementing this method is optional.

        With it, the predictive intervals of an `HMM` are exact. Without it, they are estimated
        from draws of `sample`.

        Args:
            y: Any real numbers, `(m, ...)`, which may lie outside the support.
            effect: The linear predictor, `(rows, ...)`.

        Returns:
            The probabilities, `(m, ...)`. NaN counts as 0, as for a `y` below the support.

        Raises:
            NotImplementedError: If the subclass does not override it.
        """
        raise NotImplementedError(f"{type(self).__name__} has no cdf")

    @staticmethod
    def unsupported(
        y: Float[HostArray, "*shape"], rows: int
    ) -> tuple[Bool[HostArray, "*shape"], str] | None:
        """Find the observations that lie outside the support. Implementing this is optional.

        It is called with concrete data only, and the first value that it marks raises a ValueError.

        Args:
            y: The observations as a NumPy array, `(T, m)` or `(N, T, m)`. Missing values are NaN,
                and must not be marked.
            rows: The length of the emission's first field.

        Returns:
            A mask with the shape of `y` that is true at invalid values, and a description of the
            valid ones that follows "expected" in the error message. None skips the check.
        """
        return None
