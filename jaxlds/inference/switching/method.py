"""The `IMM` and `GPB2` methods. `moment_matching` and `smoother` hold their equations."""

import dataclasses
from typing import ClassVar

import jax
from jax import lax

from jaxlds.inference import method, recursion
from jaxlds.inference.graph import Fields, Graph, Inputs, Observations
from jaxlds.inference.method import LatentPath, StreamState, StreamUpdate
from jaxlds.inference.switching import moment_matching, regime_paths, smoother
from jaxlds.inference.switching.moment_matching import MomentMatchingFilter
from jaxlds.models.composite import Composite
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Predicted, Smoothed
from jaxlds.typing import IntScalar, KeyArray, Scalar


@dataclasses.dataclass(frozen=True)
class _MomentMatchingMethod(method.Method):
    """What `IMM` and `GPB2` share. They differ only in `FILTER`."""

    ALLOWS_PADDING: ClassVar = True
    FILTER: ClassVar[MomentMatchingFilter]

    def objection(self, model: Composite) -> str | None:
        return method.find_objection(model)

    def objective(self, graph: Graph) -> Scalar:
        return recursion.compute_log_likelihood(graph, build=self.FILTER)

    def _run_filter(self, graph: Graph, keeps_stream_state: bool) -> tuple[Filtered, Fields]:
        """Filter. With `keeps_stream_state`, also return the stream state of every step."""
        steps, log_likelihood = moment_matching.filter(
            graph, build=self.FILTER, keeps_stream_state=keeps_stream_state
        )
        filtered = Filtered(
            steps.mean,
            steps.cov,
            log_likelihood,
            probs=method.unflatten_regimes(graph.layout, steps.probs),
            distribution=steps.mixture,
            likelihood_kind=self.KIND,
        )
        return filtered, steps.stream_state or {}

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Filtered:
        graph = self.build_graph(model, y, inputs, after)
        filtered, _ = self._run_filter(graph, keeps_stream_state=False)
        return filtered

    def update(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState, row: IntScalar
    ) -> StreamUpdate:
        graph = self.build_graph(model, y, inputs, after)
        return StreamUpdate.from_row(row, *self._run_filter(graph, keeps_stream_state=True))

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: IntScalar | int = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        graph = self.build_graph(model, y, inputs, after)
        steps, log_likelihood = moment_matching.predict(graph, build=self.FILTER)
        probs = method.unflatten_regimes(graph.layout, steps.probs)
        return method.build_predicted(
            steps.moments, log_likelihood, start, rows, self.KIND, steps.mixtures, probs=probs
        )

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Smoothed:
        graph = self.build_graph(model, y, inputs)
        steps, log_likelihood = smoother.smooth(graph, build=self.FILTER)
        return Smoothed(
            steps.mean,
            steps.cov,
            log_likelihood,
            steps.cross_cov,
            probs=method.unflatten_regimes(graph.layout, steps.probs),
            distribution=steps.mixture,
            likelihood_kind=self.KIND,
        )

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[LatentPath, Scalar]:
        """Draw the regimes from the smoother, and then the states from their exact conditional."""
        graph = self.build_graph(model, y, inputs)
        regime_key, state_key = jax.random.split(key)
        gumbel = jax.random.gumbel(regime_key, (len(y), graph.layout.regime_count), y.dtype)
        regimes, log_likelihood = smoother.sample_regimes(
            lax.stop_gradient(graph), gumbel, build=self.FILTER
        )
        regimes = regimes.astype(int)
        # The states are NaN unless the log-likelihood is finite.
        states = regime_paths.sample_states(state_key, graph, regimes) + 0 * log_likelihood
        return method.build_path(graph.layout, regimes, states), log_likelihood


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class IMM(_MomentMatchingMethod):
    """The interacting multiple model filter (Blom and Bar-Shalom, 1988).

    It approximates the posterior of an `SLDS`, or of an `LDS` with `Mixture` noise, by one Gaussian
    per regime. It merges the Gaussians before each prediction, so for R joint regimes it takes R
    Kalman steps per time step. That is faster and less accurate than `GPB2`, whose smoother it
    shares. It has no options.

    Example:
        >>> import jaxlds as jl
        >>> method = jl.IMM()  # Pass it as `method=` to `filter`, `smooth` or `fit`.
        >>> method.name
        'IMM()'
    """

    FILTER: ClassVar = moment_matching.IMM_FILTER


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GPB2(_MomentMatchingMethod):
    """The second-order generalised pseudo-Bayes filter (Kim, 1994).

    It is the default method for an `SLDS` and for `Mixture` noise, and approximates the posterior
    by one Gaussian per regime. It merges the Gaussians after each observation, so for R joint
    regimes it takes R^2 Kalman steps per time step. Its smoother is one backward pass of
    expectation propagation (Heskes and Zoeter, 2002). It has no options.

    Example:
        With one regime nothing is merged, so the result is the Kalman filter's.

        >>> import numpy as np
        >>> import jaxlds as jl
        >>> eye = np.eye(1)
        >>> model = jl.LDS(jl.Gaussian([0.0], eye), jl.Linear(eye, eye), jl.Linear(eye, eye))
        >>> print(f"{jl.log_likelihood(model, np.array([2.0]), method=jl.GPB2()):.4f}")
        -2.2655
    """

    FILTER: ClassVar = moment_matching.GPB2_FILTER
