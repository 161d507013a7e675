"""The `ForwardBackward` method: exact inference for an `HMM`."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxlds.inference import method, predictive, recursion
from jaxlds.inference.graph import Fields, Graph, Inputs, Observations
from jaxlds.inference.hmm import forward_backward
from jaxlds.inference.method import StreamState, StreamUpdate
from jaxlds.inference.predictive import Distribution
from jaxlds.linalg import log_space
from jaxlds.models.composite import Composite
from jaxlds.models.model import Model
from jaxlds.results import Predicted, Regimes
from jaxlds.typing import Array, IntScalar, KeyArray, Scalar


def predict_observations(
    graph: Graph, log_filtered: Float[Array, "T K"]
) -> tuple[tuple[Array, Array], Float[Array, "T K"], Distribution | None]:
    """Compute the one-step predictions of an HMM without lags.

    Args:
        graph: A graph whose regime is the chain's alone.
        log_filtered: The filtered log-probabilities.

    Returns:
        Given y[:t], for each t: the mean and covariance of y[t], the probabilities of its regime,
        and its distribution, which is None if it is Gaussian.
    """
    component_count = graph.layout.regime_count // log_filtered.shape[1]

    def predict_step(
        varying: Fields, log_previous: Array, is_first: Array
    ) -> tuple[tuple[Array, Array], Array, Distribution | None]:
        fields = graph.fixed | varying
        _, _, log_probs = log_space.normalise(log_previous[:, None] + fields["chain.next"])
        probs = jnp.exp(jnp.where(is_first, fields["chain.first"], log_probs))
        component_probs = jnp.exp(fields.get("emission.mixing", jnp.zeros_like(probs)))
        joint_probs = jnp.repeat(probs, component_count) * component_probs
        means, covs, distribution = predictive.mix_regimes(graph, fields, joint_probs)
        means, covs = (
            jnp.moveaxis(jnp.broadcast_to(moment, (*moment.shape[:-1], len(joint_probs))), -1, 0)
            for moment in (means, covs)
        )
        return log_space.compute_mixture_moments(joint_probs, means, covs), probs, distribution

    log_previous = jnp.concatenate([jnp.zeros_like(log_filtered[:1]), log_filtered[:-1]])
    return jax.vmap(predict_step)(graph.varying, log_previous, jnp.arange(len(log_filtered)) == 0)


def mask_invalid_path(path: Int[Array, "T"], log_density: Scalar) -> tuple[Int[Array, "T"], Scalar]:
    """Set `path` to -1 unless `log_density` is finite, and return that as the error indicator."""
    return jnp.where(jnp.isfinite(log_density), path, -1).astype(jnp.int32), log_density


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ForwardBackward(method.Method):
    """Exact inference by the forward-backward algorithm, the default method for an `HMM`.

    With the transition matrix A, the forward pass computes::

        p(s[t] = j | y[:t+1])  ~  p(y[t] | s[t] = j) sum_i p(s[t-1] = i | y[:t]) A[i, j]

    The normalising constants multiply to the likelihood. A backward pass gives the smoothed
    probabilities and the gradient. Each pass takes O(T K**2) time for K regimes. Transition
    probabilities may be 0. See Rabiner (1989).

    Example:
        >>> import jaxlds as jl
        >>> method = jl.ForwardBackward()  # As in jl.smooth(model, y, method=method).
        >>> method.KIND
        'exact'
    """

    KIND: ClassVar = "exact"
    ALLOWS_PADDING: ClassVar = True
    SKIPS_PADDING: ClassVar = True
    HAS_E_STEP: ClassVar = True
    JOINT: ClassVar = False

    def objection(self, model: Composite) -> str | None:
        return "it has a continuous state" if model.has_state else None

    def get_density_blocks(self, model: Composite, learning: bool) -> tuple[str, ...]:
        return ("emission",)

    def objective(self, graph: Graph) -> Scalar:
        return recursion.compute_log_likelihood(graph, build=forward_backward.build_forward_pass)

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Regimes:
        log_filtered, log_likelihood = _run_filter(self.build_graph(model, y, inputs, after))
        return Regimes(jnp.exp(log_filtered), log_likelihood)

    def update(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState, row: IntScalar
    ) -> StreamUpdate:
        log_filtered, log_likelihood = _run_filter(self.build_graph(model, y, inputs, after))
        filtered = Regimes(jnp.exp(log_filtered), log_likelihood)
        return StreamUpdate.from_row(row, filtered, {"chain.first": log_filtered})

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: int | IntScalar = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        graph = self.build_graph(model, y, inputs, after)
        log_filtered, log_likelihood = _run_filter(graph)
        moments, probs, distribution = predict_observations(graph, log_filtered)
        return method.build_predicted(
            moments, log_likelihood, start, rows, self.KIND, (distribution, None), probs=probs
        )

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Regimes:
        smoothed, _, log_likelihood = forward_backward.smooth(self.build_graph(model, y, inputs))
        return Regimes(smoothed, log_likelihood)

    def pair_probs(
        self, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Float[Array, "T-1 K K"], Scalar]:
        """Compute the posterior probabilities of consecutive regimes.

        Args:
            model: One `HMM`, not a stack.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.

        Returns:
            p(s[t] = i, s[t+1] = j | y) at `[t, i, j]`, `(T - 1, K, K)`, and the log-likelihood.
        """
        graph = self.build_graph(model, y, inputs)
        smoothed, filtered, log_likelihood = forward_backward.smooth(graph)
        log_transitions = graph.get_over_time("chain.next")
        log_transitions = log_transitions[min(1, len(log_transitions) - 1) :]
        log_weights = forward_backward.to_log_probs(filtered)[:-1, :, None] + log_transitions
        return jax.nn.softmax(log_weights, 1) * smoothed[1:, None], log_likelihood

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Int[Array, "T"], Scalar]:
        graph = lax.stop_gradient(self.build_graph(model, y, inputs))
        gumbel = jax.random.gumbel(key, (len(y), graph.layout.regime_shape[0]), y.dtype)
        return mask_invalid_path(*forward_backward.sample_path(graph, gumbel))

    def viterbi(
        self, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Int[Array, "T"], Scalar]:
        """Find the most probable sequence of regimes.

        Args:
            model: One `HMM`, not a stack.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.

        Returns:
            The regimes, `(T,)`, and their joint log-density with `y`. If that is not finite, all
            regimes are -1.
        """
        graph = lax.stop_gradient(self.build_graph(model, y, inputs))
        return mask_invalid_path(*forward_backward.decode_path(graph))


def _run_filter(graph: Graph) -> tuple[Float[Array, "T K"], Scalar]:
    """Compute the filtered log-probabilities and the log-likelihood."""
    filtered, log_likelihood = forward_backward.filter(graph)
    return forward_backward.to_log_probs(filtered), log_likelihood
