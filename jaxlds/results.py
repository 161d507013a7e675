"""The results of inference. They are pytrees, and a batch adds a leading axis N to every array."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlds import printing
from jaxlds.linalg import quantiles
from jaxlds.models.blocks import Gaussian
from jaxlds.models.model import ColumnNames
from jaxlds.typing import Array, PyTree, Scalar

_ResultClass = TypeVar("_ResultClass", bound=type)
_Values: TypeAlias = tuple[object, ...]  # The children of a result, or its static fields.


def check_level(level: float | Scalar) -> None:
    """Raise a ValueError if the coverage probability `level` is concrete and outside (0, 1)."""
    if not isinstance(level, jax.core.Tracer) and not 0 < level < 1:
        raise ValueError(f"level is {level}; expected a probability such as 0.95")


def _register_result(cls: _ResultClass) -> _ResultClass:
    """Register a result as a pytree whose structure holds the stored `likelihood_kind`.

    `jax.tree_util.register_dataclass` would read that field through `_LikelihoodKind.__get__`,
    whose result depends on the values of arrays.
    """
    fields = dataclasses.fields(cls)
    static_names = [field.name for field in fields if field.metadata.get("static")]
    static_names.append("likelihood_kind")
    child_names = [field.name for field in fields if field.name not in static_names]
    keys = [jax.tree_util.GetAttrKey(name) for name in child_names]
    get_children, get_static = operator.itemgetter(*child_names), operator.itemgetter(*static_names)

    def flatten(result: object) -> tuple[_Values, _Values]:
        return get_children(vars(result)), get_static(vars(result))

    def flatten_with_keys(result: object) -> tuple[list[tuple[object, object]], _Values]:
        children, static_values = flatten(result)
        return list(zip(keys, children, strict=True)), static_values

    def unflatten(static_values: _Values, children: Iterable[object]) -> object:
        result: object = object.__new__(cls)
        values = (*static_values, *children)
        vars(result).update(zip(static_names + child_names, values, strict=True))
        return result

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


class _LikelihoodKind:
    """The descriptor of `Result.likelihood_kind`.

    It returns the kind that the method stored, or "approximation" if `approximate_steps` is
    concrete and positive. That depends on the data, so it cannot be stored: the tree structure of
    a `Stream` must stay the same while it is the carry of a loop.
    """

    def __get__(self, result: "Result | None", owner: type | None = None) -> str:
        if result is None:  # `dataclass` reads the field's default from the class.
            return "exact"
        count = result.approximate_steps
        if (
            isinstance(count, jax.Array | np.ndarray | np.generic)
            and not isinstance(count, jax.core.Tracer)
            and (count > 0).any()
        ):
            return "approximation"
        return str(vars(result)["likelihood_kind"])

    def __set__(self, result: "Result", kind: str) -> None:
        # `dataclasses.replace` passes back the result of `__get__`, which must not be stored.
        vars(result)["likelihood_kind"] = kind if result.approximate_steps is None else "exact"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """The attributes that all results of inference have. A batch adds a leading axis N to arrays.

    Attributes:
        approximate_steps: For an autoregressive HMM, the number of observations whose density is
            approximate because they follow a long run of missing values, `()`. Otherwise None.
        likelihood_kind: How `log_likelihood` was computed: "exact", "bound" (a lower bound),
            "approximation" or "Monte Carlo".
        ess: With `Particle`, the effective sample size at each step, `(T,)`. Otherwise None.
        state_names: The names of the n states, if the model has them.
        channel_names: The names of the m channels, if the model or the data have them.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> result = jl.filter(model, np.array([2.0, 3.0]))
        >>> isinstance(result, jl.extend.Result), result.likelihood_kind
        (True, 'exact')
    """

    approximate_steps: Int[Array, "*batch"] | None = None
    likelihood_kind: _LikelihoodKind = _LikelihoodKind()
    ess: Float[Array, "*batch T"] | None = None
    state_names: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    channel_names: ColumnNames = dataclasses.field(default=None, metadata={"static": True})

    def __init_subclass__(cls) -> None:
        # `dataclass` generates a `__repr__` unless the subclass itself has one.
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        names = "mean", "cov", "cross_cov", "probs", "ess", "steps", "log_likelihood"
        arrays = {name: getattr(self, name, None) for name in names}
        if state := getattr(self, "state", None):
            arrays |= {"state.mean": state.mean, "state.cov": state.cov}
        rows = [
            [name, printing.format_array(array)]
            for name, array in arrays.items()
            if array is not None
        ]
        return printing.format_listing(f"{type(self).__name__} ({self.likelihood_kind})", rows)

    @property
    def died(self) -> Bool[Array, "*batch"] | bool:
        """Whether all particles had zero weight at some step. False for other methods."""
        return False if self.ess is None else (self.ess == 0).any(-1)


def _compute_interval(
    mean: Float[Array, "*batch size"] | None,
    cov: Float[Array, "*batch size size"] | None,
    distribution: PyTree,
    level: float | Scalar,
) -> tuple[Float[Array, "*batch size"], Float[Array, "*batch size"]]:
    check_level(level)
    if mean is None or cov is None:
        raise ValueError("An HMM has no continuous state to give an interval for; see .probs")
    return quantiles.compute_interval(mean, cov, distribution, (1 - level) / 2)


@_register_result
@dataclasses.dataclass(frozen=True)
class Marginals(Result):
    """The marginal distribution of a vector at each step.

    This is the base of `Filtered`, `Smoothed`, `Predicted`, `Forecast` and `Stream`. The vector is
    the state, of size n, or the observation, of size m. A batch adds a leading axis N to every
    array. `Result` describes `likelihood_kind` and the other attributes that all results have.

    Attributes:
        mean: The mean at each step, `(T, size)`.
        cov: The covariance at each step, `(T, size, size)`.
        log_likelihood: The log-likelihood of the observed data, `()`.
        probs: The probabilities of the regimes at each step, `(T, ...)`, with one axis for the
            chain's regimes and one for each mixture's components. None if the model has neither.
        distribution: What `interval` needs besides `mean` and `cov`; None if the marginals are
            Gaussian. Its layout may change between versions.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> marginals = jl.Marginals(np.zeros((3, 2)), np.tile(np.eye(2), (3, 1, 1)), np.zeros(()))
        >>> marginals.mean.shape, marginals.likelihood_kind
        ((3, 2), 'exact')
    """

    mean: Float[Array, "*batch T size"]
    cov: Float[Array, "*batch T size size"]
    log_likelihood: Float[Array, "*batch"]
    probs: Float[Array, "..."] | None = dataclasses.field(default=None, kw_only=True)
    distribution: PyTree = dataclasses.field(default=None, kw_only=True)

    def interval(
        self, level: float | Scalar = 0.95
    ) -> tuple[Float[Array, "*batch size"], Float[Array, "*batch size"]]:
        """Compute the central interval of each coordinate at each step.

        Args:
            level: The probability that the interval covers, between 0 and 1.

        Returns:
            The lower and the upper bounds, each with the shape of `mean`. They are the quantiles
            of the marginal distribution at `(1 - level) / 2` and `(1 + level) / 2`, whether or not
            it is Gaussian.

        Raises:
            ValueError: If a concrete `level` is outside (0, 1), or if this is the `Stream` of an
                HMM, which has no continuous state.

        Example:
            >>> import numpy as np
            >>> import jaxlds as jl
            >>> one = np.ones((1, 1))
            >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
            >>> lower, upper = jl.filter(model, np.array([2.0])).interval(0.95)
            >>> print(f"{lower.item():.3f} to {upper.item():.3f}")
            -0.386 to 2.386
        """
        return _compute_interval(self.mean, self.cov, self.distribution, level)


@_register_result
@dataclasses.dataclass(frozen=True)
class Filtered(Marginals):
    """The result of `filter`: the distribution of each state given the data so far.

    That is p(z[t] | y[:t+1]). `Marginals` describes `interval` and the other attributes.

    Attributes:
        mean: The filtered means, `(T, n)`.
        cov: The filtered covariances, `(T, n, n)`.
        log_likelihood: The log-likelihood of the observed data, `()`.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> filtered = jl.filter(model, np.array([2.0]))
        >>> print(filtered.mean, filtered.cov)
        [[1.]] [[[0.5]]]
    """


@_register_result
@dataclasses.dataclass(frozen=True)
class Smoothed(Marginals):
    """The result of `smooth`: the distribution of each state given all the data.

    That is p(z[t] | y[:T]). `Marginals` describes `interval` and the other attributes.

    Attributes:
        mean: The smoothed means, `(T, n)`.
        cov: The smoothed covariances, `(T, n, n)`.
        log_likelihood: The log-likelihood of the observed data, `()`.
        cross_cov: The covariances of consecutive states, `(T - 1, n, n)`. Entry t is
            Cov(z[t+1], z[t]) given all the data.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> smoothed = jl.smooth(model, np.array([2.0]))
        >>> smoothed.mean.shape, smoothed.cov.shape, smoothed.cross_cov.shape
        ((1, 1), (1, 1, 1), (0, 1, 1))
    """

    cross_cov: Float[Array, "*batch T-1 n n"]


@_register_result
@dataclasses.dataclass(frozen=True)
class Predicted(Marginals):
    """The result of `predict`: the distribution of each observation given the earlier ones.

    That is p(y[t] | y[:t]). `Marginals` describes `interval` and the other attributes.

    Attributes:
        mean: The predicted means of the observations, `(T, m)`.
        cov: Their covariances, `(T, m, m)`, which include the observation noise.
        log_likelihood: The log-likelihood of the observed data, `()`.
        state: The moments of p(z[t] | y[:t]), with `mean` `(T, n)` and `cov` `(T, n, n)`. None for
            an HMM.
        state_distribution: What `state_interval` needs besides `state`; None if the states are
            Gaussian. Its layout may change between versions.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> predicted = jl.predict(model, np.array([2.0]))
        >>> print(predicted.cov, predicted.state.cov)
        [[[2.]]] [[[1.]]]
    """

    state: Gaussian | None
    state_distribution: PyTree = dataclasses.field(default=None, kw_only=True)

    def state_interval(
        self, level: float | Scalar = 0.95
    ) -> tuple[Float[Array, "*batch T n"], Float[Array, "*batch T n"]]:
        """Compute the central interval of each coordinate of the predicted state at each step.

        Args:
            level: The probability that the interval covers, between 0 and 1.

        Returns:
            The lower and the upper bounds, each with the shape of `state.mean`.

        Raises:
            ValueError: If a concrete `level` is outside (0, 1), or if the model is an HMM, which
                has no continuous state.

        Example:
            >>> import numpy as np
            >>> import jaxlds as jl
            >>> one = np.ones((1, 1))
            >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
            >>> lower, upper = jl.predict(model, np.array([2.0])).state_interval(0.95)
            >>> print(f"{lower.item():.2f} to {upper.item():.2f}")
            -1.96 to 1.96
        """
        mean, cov = (None, None) if self.state is None else (self.state.mean, self.state.cov)
        return _compute_interval(mean, cov, self.state_distribution, level)


@_register_result
@dataclasses.dataclass(frozen=True)
class Forecast(Predicted):
    """The result of `forecast`: the distribution of each future observation given all the data.

    Entry h is p(y[T+h] | y[:T]). `Predicted` describes `state_interval` and the other attributes.

    Attributes:
        mean: The forecast means of the observations, `(steps, m)`.
        cov: Their covariances, `(steps, m, m)`, which include the observation noise.
        log_likelihood: The log-likelihood of the observed data, `()`.
        state: The moments of the future states, with `mean` `(steps, n)` and `cov`
            `(steps, n, n)`. None for an HMM.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> forecast = jl.forecast(model, np.array([2.0]), steps=2)
        >>> print(np.ravel(forecast.mean), np.ravel(forecast.cov))
        [1. 1.] [2.5 3.5]
    """


class StreamMemory(NamedTuple):
    """What `update` needs in order to continue a stream. Its layout may change between versions."""

    state: dict[str, PyTree]  # The filter's state, in the form that the method chooses.
    # The latest observations, which an autoregressive HMM prepends to the next ones. For other
    # models it is one row of NaN.
    lagged_y: Float[Array, "*batch lags m"]
    # The running sum. It is kept even while `Stream.log_likelihood` is NaN because too few values
    # have been observed to determine the diffuse states.
    log_likelihood: Float[Array, "*batch"]
    compensation: Float[Array, "*batch"]  # The rounding error of that sum.


@_register_result
@dataclasses.dataclass(frozen=True)
class Stream(Marginals):
    """The result of `update`: the filter's distribution at the latest step, with no time axis.

    Pass it as `after=` to continue with further data, or as the data of `forecast`. Its structure
    and shapes are the same after each update, so it can be the carry of `jax.lax.scan`.

    Attributes:
        mean: The filtered mean of the latest state, `(n,)`. None for an HMM.
        cov: Its covariance, `(n, n)`. None for an HMM.
        probs: The filtered probabilities of the latest regime, if the model has regimes.
        log_likelihood: The log-likelihood of all the data so far, `()`.
        steps: The number of steps so far, `()`.
        memory: The internal state that the next update continues. Its layout may change between
            versions.
        origin: A description of the method and of the model's sizes, which the next update must
            match.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> stream = jl.update(model, np.array([2.0]))
        >>> print(stream.steps, stream.mean, stream.cov)
        1 [1.] [[0.5]]
    """

    steps: Int[Array, "*batch"]
    memory: StreamMemory
    origin: str = dataclasses.field(metadata={"static": True})


@_register_result
@dataclasses.dataclass(frozen=True)
class Regimes(Result):
    """The result of `filter` and `smooth` for an HMM: the regimes' probabilities at each step.

    A batch adds a leading axis N to every array. `Result` describes `likelihood_kind` and the
    other attributes that all results have.

    Attributes:
        probs: The probability of each regime, `(T, K)`: given y[:t+1] from `filter`, and given all
            the data from `smooth`.
        log_likelihood: The log-likelihood of the observed data, `()`.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [5.0]]), [1.0]))
        >>> regimes = jl.filter(model, [0.3, float("nan"), -1.0, 4.2, 5.5])
        >>> print(np.round(np.asarray(regimes.probs)[:, 1], 2))
        [0.  0.1 0.  1.  1. ]
    """

    probs: Float[Array, "*batch T K"]
    log_likelihood: Float[Array, "*batch"]


class States(NamedTuple):
    """One path of the hidden variables of an `SLDS`, from `simulate` or `sample_posterior`.

    Attributes:
        regimes: The index of the chain's regime at each step, `(T,)`.
        values: The continuous state at each step, `(T, n)`.

    Example:
        >>> import jax
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> dynamics = jl.Linear([[1.0]], jl.PerRegime([[0.01], [4.0]]))
        >>> model = jl.SLDS(chain, jl.Gaussian([0.0], [1.0]), dynamics, jl.Linear([[1.0]], [1.0]))
        >>> states, y = jl.simulate(jax.random.key(0), model, 5)
        >>> states.regimes.shape, states.values.shape
        ((5,), (5, 1))
    """

    regimes: Int[Array, "*batch T"]
    values: Float[Array, "*batch T n"]
