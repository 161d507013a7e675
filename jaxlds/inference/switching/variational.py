"""The `Variational` method. `mean_field` holds its equations."""

from __future__ import annotations

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference import method, probes
from jaxlds.inference.graph import Graph, Inputs, Observations
from jaxlds.inference.hmm import forward_backward
from jaxlds.inference.method import LatentPath, StreamState
from jaxlds.inference.statistics import Statistics, StatisticsRequest
from jaxlds.inference.switching import mean_field, regime_paths
from jaxlds.inference.switching.method import GPB2
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Predicted, Smoothed
from jaxlds.typing import Array, IntScalar, KeyArray, Scalar


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Variational(method.Method):
    """Structured mean-field inference for switching linear models (Ghahramani and Hinton, 2000).

    It approximates the posterior by independent distributions for the path of regimes s and the
    path of states z, and reports the evidence lower bound as the log-likelihood::

        E_q[log p(y, z, s) - log q(s) - log q(z)] <= log p(y)

    Starting from the regime probabilities of `GPB2`, it updates q(z) and q(s) in turn until those
    probabilities converge. Every covariance of the model must be positive definite. It only
    smooths, so `filter`, `predict`, `forecast` and `update` use `GPB2`.

    Args:
        max_sweeps: The maximum number of updates of each of q(z) and q(s).

    Raises:
        ValueError: If `max_sweeps` is not a positive integer.

    Example:
        >>> import jaxlds as jl
        >>> method = jl.Variational(max_sweeps=50)  # Pass it as `method=` to `smooth` or `fit`.
        >>> method.max_sweeps, method.KIND
        (50, 'bound')
    """

    max_sweeps: int = 200

    ALLOWS_PADDING: ClassVar = True
    KIND: ClassVar = "bound"
    HAS_E_STEP: ClassVar = True

    def __post_init__(self) -> None:
        if not isinstance(self.max_sweeps, int) or self.max_sweeps < 1:
            raise ValueError(f"max_sweeps is {self.max_sweeps!r}; expected a positive integer")

    def objection(self, model: Composite) -> str | None:
        return method.find_objection(model)

    def get_density_blocks(self, model: Composite, learning: bool) -> tuple[str, ...]:
        return mean_field.DENSITY_BLOCKS

    def objective(self, graph: Graph) -> Scalar:
        return mean_field.compute_bound(graph, mean_field.compute_posterior(graph, self.max_sweeps))

    def for_stream(self) -> method.Method:
        return GPB2()

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Filtered:
        return GPB2().filter(model, y, inputs, after)

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: IntScalar | int = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        return GPB2().predict(model, y, inputs, start, rows, after)

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Smoothed:
        graph = self.build_graph(model, y, inputs)
        probs, states, bound = mean_field.compute_differentiable_posterior(graph, self.max_sweeps)
        return Smoothed(
            states.means,
            states.covs,
            bound,
            states.cross_covs,
            probs=method.unflatten_regimes(graph.layout, probs),
            likelihood_kind=self.KIND,
        )

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[LatentPath, Scalar]:
        """Draw the regimes from q(s) and, independently, the states from q(z)."""
        graph = self.build_graph(model, y, inputs)
        regime_key, state_key = jax.random.split(key)
        posterior = mean_field.compute_differentiable_posterior(graph, self.max_sweeps)
        table = mean_field.compute_expected_table(graph, posterior.states)
        chain_graph = lax.stop_gradient(mean_field.build_chain_graph(graph, table))
        gumbel = jax.random.gumbel(regime_key, posterior.probs.shape, y.dtype)
        regimes, _ = forward_backward.sample_path(chain_graph, gumbel)
        averaged = mean_field.build_averaged_graph(graph, posterior.probs)
        states = regime_paths.sample_states(state_key, averaged, jnp.int32(0))
        return method.build_path(graph.layout, regimes.astype(int), states), posterior.bound

    def init_memory(self, model: Composite, y: Observations) -> Float[Array, "T R"]:
        """Return uniform regime probabilities, in place of those of a previous E-step."""
        regime_count = math.prod(model.regimes.values())
        return jnp.full((len(y), regime_count), 1 / regime_count, y.dtype)

    def compute_statistics(
        self, model: FlatModel, y: Observations, inputs: Inputs, request: StatisticsRequest
    ) -> tuple[Statistics, Float[Array, "T R"]]:
        """Run the E-step from two initial q(s), and keep the result with the higher bound.

        The previous E-step's q(s) guarantees that the bound does not decrease. That of `GPB2` lets
        the regimes leave a local optimum.
        """
        graph = Graph.from_model(model, y, inputs)
        initial_probs = jnp.stack([mean_field.compute_initial_probs(graph), request.memory])
        candidates = jax.vmap(lambda probs: mean_field.run_sweeps(graph, probs, self.max_sweeps))(
            initial_probs
        )
        is_previous_better = candidates.bound[1] > candidates.bound[0]
        best = jax.tree.map(
            lambda leaf: jnp.where(is_previous_better, leaf[1], leaf[0]), candidates
        )
        statistics = probes.compute_expected_statistics(
            lambda graph: mean_field.compute_bound(graph, best),
            model,
            y,
            inputs,
            request.free_paths,
        )
        return statistics, best.probs
