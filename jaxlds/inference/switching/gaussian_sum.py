"""Exact inference for an LDS whose initial state is a `Mixture`: one Kalman filter per component.

The component i never changes, so with the prior probabilities w::

    p(y) = sum_i w[i] p(y | i),    p(z | y) = sum_i P(i | y) p(z | i, y)

This is the Gaussian sum filter (Sorenson and Alspach, 1971). The components are the joint regimes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference import method
from jaxlds.inference.graph import Graph, Inputs, Observations
from jaxlds.inference.kalman import kernels
from jaxlds.inference.kalman.method import Kalman
from jaxlds.inference.kalman.system import System
from jaxlds.inference.method import StreamState
from jaxlds.inference.switching import regime_paths
from jaxlds.inference.switching.method import IMM
from jaxlds.linalg import log_space
from jaxlds.models.composite import Composite
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Predicted, Smoothed
from jaxlds.typing import Array, IntScalar, KeyArray, Scalar, Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StreamingGaussianSum(IMM):
    """`IMM` for a stream. It is exact here, since components that never switch are never merged."""

    KIND: ClassVar = "exact"

    @property
    def name(self) -> str:
        return Kalman().name


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GaussianSumKalman(method.Method):
    """The method that replaces `Kalman` for a model whose initial state is a `Mixture`."""

    ALLOWS_PADDING: ClassVar = True
    KIND: ClassVar = "exact"
    HAS_E_STEP: ClassVar = True

    parallel: bool | None = None  # As in `Kalman`.

    def objection(self, model: Composite) -> str | None:
        return Kalman().objection(model)

    def for_stream(self) -> method.Method:
        return _StreamingGaussianSum()

    def _map_components(self, graph: Graph, kernel: Callable[[System], Tree]) -> Tree:
        """Run `kernel` on the LDS of each component, and stack the results."""
        return jax.vmap(
            lambda component: kernel(regime_paths.build_system(graph, component, self.parallel))
        )(jnp.arange(graph.layout.regime_count))

    def _filter_components(self, graph: Graph) -> tuple[Float[Array, "R prefixes"], Scalar]:
        """Compute P(i | y[:t]) for t from 0 to T inclusive, and the log-likelihood."""
        log_densities = self._map_components(graph, kernels.compute_log_densities)
        log_densities = jnp.maximum(log_densities, log_space.LOG_ZERO)
        # Accumulating only the differences from each step's maximum preserves their precision.
        step_maxima = lax.stop_gradient(log_densities.max(0))
        log_priors = graph.fixed["chain.first"][:, None]
        increments = jnp.concatenate([log_priors, log_densities - step_maxima], 1)
        _, probs, log_totals = log_space.normalise(jnp.cumsum(increments, 1))
        return probs, log_space.restore_infinity(log_totals[-1] + step_maxima.sum())

    def _compute_log_weights(self, graph: Graph) -> Float[Array, "R"]:
        """Compute log w[i] + log p(y | i)."""
        log_likelihoods = jax.vmap(
            lambda component: regime_paths.compute_log_likelihood(graph, component, self.parallel)
        )(jnp.arange(graph.layout.regime_count))
        return graph.fixed["chain.first"] + log_likelihoods

    def objective(self, graph: Graph) -> Scalar:
        _, _, log_likelihood = log_space.normalise(self._compute_log_weights(graph))
        return log_space.restore_infinity(
            jnp.where(graph.count_observed_length() > 0, log_likelihood, graph.compute_nan_flag())
        )

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Filtered:
        graph = self.build_graph(model, y, inputs)
        prefix_probs, log_likelihood = self._filter_components(graph)
        probs = prefix_probs[:, 1:]
        means, covs, *_ = self._map_components(graph, kernels.filter)
        mixture = regime_paths.build_mixture(probs, means, covs)
        mean, cov = regime_paths.merge_paths(probs, means, covs)
        return Filtered(mean, cov, log_likelihood, probs=probs.T, distribution=mixture)

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: IntScalar | int = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        graph = self.build_graph(model, y, inputs)
        prefix_probs, log_likelihood = self._filter_components(graph)
        probs = prefix_probs[:, :-1]
        y_means, y_covs, means, covs, *_ = self._map_components(
            graph, lambda system: kernels.predict(system, jnp.int32(0), rows=len(y))
        )
        moments = (
            *regime_paths.merge_paths(probs, y_means, y_covs),
            *regime_paths.merge_paths(probs, means, covs),
        )
        mixtures = (
            regime_paths.build_mixture(probs, y_means, y_covs),
            regime_paths.build_mixture(probs, means, covs),
        )
        return method.build_predicted(
            moments, log_likelihood, start, rows, self.KIND, mixtures, probs=probs.T
        )

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Smoothed:
        graph = self.build_graph(model, y, inputs)
        posterior = regime_paths.smooth_paths(
            graph,
            jnp.arange(graph.layout.regime_count),
            lambda log_likelihoods: graph.fixed["chain.first"] + log_likelihoods,
            self.parallel,
        )
        return Smoothed(
            posterior.mean,
            posterior.cov,
            log_space.restore_infinity(posterior.log_total_weight),
            posterior.cross_cov,
            probs=jnp.broadcast_to(posterior.path_probs, (len(y), len(posterior.path_probs))),
            distribution=posterior.mixture,
        )

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Float[Array, "T n"], Scalar]:
        graph = self.build_graph(model, y, inputs)
        component_key, state_key = jax.random.split(key)
        log_weights = self._compute_log_weights(lax.stop_gradient(graph))
        component = jax.random.categorical(component_key, log_weights)
        states = regime_paths.sample_states(state_key, graph, component, self.parallel)
        nan_flag = jnp.where(jnp.isnan(log_weights).any(), jnp.nan, jnp.zeros_like(log_weights[0]))
        return states + nan_flag, states[0, 0] + nan_flag
