"""The `Kalman` method: exact inference for linear-Gaussian models."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.inference import method
from jaxlds.inference.kalman import kernels, statistics, stream
from jaxlds.inference.kalman.priors import StreamPrior
from jaxlds.inference.kalman.system import Plan, System
from jaxlds.inference.method import StreamState, StreamUpdate
from jaxlds.inference.statistics import Statistics, StatisticsRequest
from jaxlds.models.blocks import Gaussian
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import FlatModel, flatten_lds
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Predicted, Smoothed
from jaxlds.typing import Array, IntScalar, Scalar


def _count_observations(system: System) -> Scalar:
    """Count the observed values, with those of a stream, up to the number of diffuse states.

    Because of that limit, a float holds the count exactly.
    """
    earlier_count = system.stream and system.stream.observation_count
    count = (~jnp.isnan(system.varying["y"])).sum()
    count += 0 if earlier_count is None else earlier_count
    return jnp.minimum(count, len(system.structure.diffuse_states)).astype(system.dtype)


def _require_observations(system: System, log_likelihood: Scalar) -> Scalar:
    """Return `log_likelihood`, or NaN if there are fewer observations than diffuse states."""
    if not system.structure.diffuse_states:
        return log_likelihood
    has_enough = _count_observations(system) == len(system.structure.diffuse_states)
    return jnp.where(has_enough, log_likelihood, jnp.nan)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Kalman(method.Method):
    """Exact inference by a factored Kalman filter, and the default method for an `LDS`.

    The filter propagates a UD factor of each covariance (Bierman, 1977), so singular covariances
    and vague priors need no jitter. For the predicted mean m and covariance P, a step is::

        v = y - C m - d,    S = C P C' + R,    K = P C' inv(S)
        m <- A (m + K v) + b,    P <- A (P - K S K') A' + Q

    The smoother is that of Rauch, Tung and Striebel (1965). Diffuse initial states and the gradient
    of the log-likelihood follow Durbin and Koopman (2012). If the initial state is a `Mixture`,
    one filter runs for each component.

    Attributes:
        parallel: Whether an associative scan lets segments of one sequence run side by side. That
            is about twice the work, so the default, None, uses it only for a few long sequences of
            a small model.

    Raises:
        TypeError: If `parallel` is not True, False or None.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> print(f"{jl.log_likelihood(model, np.array([2.0]), method=jl.Kalman()):.4f}")
        -2.2655
    """

    KIND: ClassVar = "exact"
    ALLOWS_PADDING: ClassVar = True
    SKIPS_PADDING: ClassVar = True
    HAS_E_STEP: ClassVar = True
    READS_GRAPH: ClassVar = False

    parallel: bool | None = None

    def __post_init__(self) -> None:
        if self.parallel is not None and not isinstance(self.parallel, bool):
            raise TypeError(f"parallel is {self.parallel!r}; expected True, False or None")

    @property
    def _plan(self) -> Plan:
        return Plan(self.parallel)

    def _build_system(
        self,
        model: Model,
        y: Float[Array, "T m"],
        inputs: Float[Array, "T k"] | None,
        after: StreamState = None,
    ) -> System:
        system = System.from_model(flatten_lds(model), y, inputs, self._plan)
        return system._replace(stream=StreamPrior.from_dict(after)) if after else system

    def objection(self, model: Composite) -> str | None:
        if model.regimes.keys() - {"initial"}:
            return "it has regimes or mixture noise"
        return None if model.is_linear_gaussian else method.find_objection(model)

    def flatten_model(self, model: Model, y: Array, inputs: Array | None) -> FlatModel:
        return flatten_lds(model)

    def log_likelihood(
        self, model: Model, y: Float[Array, "T m"], inputs: Float[Array, "T k"] | None
    ) -> Scalar:
        system = self._build_system(model, y, inputs)
        return _require_observations(system, kernels.log_likelihood(system))

    def compute_fit_term(
        self, model: Model, y: Float[Array, "T m"], inputs: Float[Array, "T k"] | None
    ) -> Scalar:
        return kernels.log_likelihood(self._build_system(model, y, inputs))

    def filter(
        self,
        model: Model,
        y: Float[Array, "T m"],
        inputs: Float[Array, "T k"] | None,
        after: StreamState = None,
    ) -> Filtered:
        system = self._build_system(model, y, inputs, after)
        mean, cov, total = kernels.filter(system)
        return Filtered(mean, cov, _require_observations(system, total))

    def update(
        self,
        model: Model,
        y: Float[Array, "T m"],
        inputs: Float[Array, "T k"] | None,
        after: StreamState,
        row: IntScalar | int,
    ) -> StreamUpdate:
        system = self._build_system(model, y, inputs, after)
        (mean, cov, total), prior = stream.filter_chunk(system, jnp.asarray(row, jnp.int32))
        if system.structure.diffuse_states:
            prior = prior._replace(observation_count=_count_observations(system))
        latest = Filtered(mean, cov, _require_observations(system, total))
        return StreamUpdate(latest, prior.to_dict(), total)

    def predict(
        self,
        model: Model,
        y: Float[Array, "T m"],
        inputs: Float[Array, "T k"] | None,
        start: IntScalar | int = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        system = self._build_system(model, y, inputs, after)
        y_mean, y_cov, mean, cov, total = kernels.predict(
            system, jnp.asarray(start, jnp.int32), rows=rows or len(y)
        )
        return Predicted(y_mean, y_cov, _require_observations(system, total), Gaussian(mean, cov))

    def smooth(
        self, model: Model, y: Float[Array, "T m"], inputs: Float[Array, "T k"] | None
    ) -> Smoothed:
        system = self._build_system(model, y, inputs)
        mean, cov, cross_cov, total = kernels.smooth_by_fields(system)
        return Smoothed(mean, cov, _require_observations(system, total), cross_cov)

    def sample_posterior(
        self, key: Array, model: Model, y: Float[Array, "T m"], inputs: Float[Array, "T k"] | None
    ) -> tuple[Float[Array, "T n"], Scalar]:
        system = self._build_system(model, y, inputs)
        states = kernels.sample_posterior(key, system)
        if not system.structure.diffuse_states:
            return states, states[0, 0]
        # An undetermined state is NaN too, so the log-likelihood is the error indicator.
        return states, self.log_likelihood(model, y, inputs)

    def compute_statistics(
        self,
        model: FlatModel,
        y: Float[Array, "T m"],
        inputs: Float[Array, "T k"] | None,
        request: StatisticsRequest,
    ) -> tuple[Statistics, None]:
        system = System.from_model(model, y, inputs, self._plan)
        result = statistics.compute_statistics(
            system, model.fields, inputs, request.free_paths, request.for_m_step
        )
        return result, None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UnsharedKalman(Kalman):
    """`Kalman` for a batch whose sequences are known to miss different values.

    It does not compile the fast path that shares covariances.
    """

    @property
    def name(self) -> str:
        return Kalman(self.parallel).name

    @property
    def _plan(self) -> Plan:
        return Plan(self.parallel, may_share_covariance=False)
