"""The method that replaces `ForwardBackward` for an autoregressive HMM."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxlds.inference import method, probes, recursion
from jaxlds.inference.autoregressive import gaps, histories
from jaxlds.inference.autoregressive.gaps import Gaps
from jaxlds.inference.autoregressive.histories import HistoryPredicted
from jaxlds.inference.graph import Fields, Graph, Inputs, Observations
from jaxlds.inference.hmm import forward_backward
from jaxlds.inference.hmm import method as hmm_method
from jaxlds.inference.hmm.method import ForwardBackward
from jaxlds.inference.method import StreamState, StreamUpdate
from jaxlds.inference.statistics import Statistics, StatisticsRequest
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.model import Model
from jaxlds.results import Predicted, Regimes
from jaxlds.typing import Array, IntScalar, KeyArray, Scalar, Tree

_BASE_METHOD = ForwardBackward()  # It leaves out the density of each step that lacks a lag.


def _prepare_history_graph(graph: Graph, y: Observations, after: StreamState = None) -> Graph:
    """Prepare `graph` for a pass of `histories` that needs no lags after the last observation."""
    graph = gaps.skip_lags_after_data(gaps.restore_observations(graph, y, after))
    return histories.add_initial_state(graph, after, histories.choose_depth(graph.layout))


def _prepare_chain_graph(graph: Graph, after: StreamState) -> Graph:
    """Prepare `graph` for a pass of `forward_backward`, which starts from the last regime alone."""
    if after is None:
        return graph
    log_probs = histories.compute_chain_log_probs(graph.layout, after)
    return graph.with_stream_state({"chain.first": log_probs})


def _count_approximate_steps(graph: Graph, y: Observations, after: StreamState = None) -> Scalar:
    """Count the observations whose density depends on a regime that the filter has merged."""
    layout = graph.layout
    run_lengths = gaps.count_run_lengths(y, layout.lag_count, after)[:-1]
    is_merged = run_lengths > histories.choose_depth(layout)
    return (is_merged & ~jnp.isnan(y).all(1) & (layout.regime_count > 1)).sum(dtype=y.dtype)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AutoregressiveForwardBackward(ForwardBackward):
    """Runs `histories` if any observation lacks a lag, and otherwise `forward_backward`."""

    known_gaps: Gaps = Gaps.UNKNOWN

    @property
    def HAS_E_STEP(self) -> bool:  # type: ignore[override]
        """False if there may be gaps, since the moments of missing lags are only filtered.

        EM then uses a line search.
        """
        return self.known_gaps in (Gaps.NONE, Gaps.PADDING)

    @property
    def KIND(self) -> str:  # type: ignore[override]
        """The kind of a fit's likelihood. Other results derive theirs from `approximate_steps`."""
        return "exact" if self.HAS_E_STEP else "approximation"

    @property
    def name(self) -> str:
        return _BASE_METHOD.name

    def for_stream(self) -> method.Method:
        return AutoregressiveForwardBackward()

    def log_likelihood(self, model: Model, y: Observations, inputs: Inputs) -> Scalar:
        return self._compute_objective(self.build_graph(model, y, inputs), y)

    def compute_statistics(
        self, model: FlatModel, y: Observations, inputs: Inputs, request: StatisticsRequest
    ) -> tuple[Statistics, None]:
        def compute_objective(graph: Graph) -> Array:
            return self._compute_objective(graph, y)

        statistics = probes.compute_expected_statistics(
            compute_objective, model, y, inputs, request.free_paths, joint=False
        )
        return statistics, None

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Regimes:
        graph = self.build_graph(model, y, inputs)

        def run_with_gaps() -> tuple[Array, Array]:
            return histories.filter(_prepare_history_graph(graph, y, after))

        def run_without_gaps() -> tuple[Array, Array]:
            filtered, log_likelihood = forward_backward.filter(_prepare_chain_graph(graph, after))
            return jnp.exp(forward_backward.to_log_probs(filtered)), log_likelihood

        (probs, log_likelihood), approximate_steps = self._dispatch_on_gaps(
            graph, y, run_with_gaps, run_without_gaps, after
        )
        return Regimes(probs, log_likelihood, approximate_steps=approximate_steps)

    def update(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState, row: IntScalar
    ) -> StreamUpdate:
        graph = self.build_graph(model, y, inputs)
        state, log_likelihood, approximate_steps = self._compute_stream_state(graph, y, after, row)
        probs = jnp.exp(histories.compute_chain_log_probs(graph.layout, state))
        latest = Regimes(probs, log_likelihood, approximate_steps=approximate_steps)
        return StreamUpdate(latest, state, log_likelihood)

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: IntScalar | int = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        """Predict every step, or `rows` steps from `start`, of which none may be observed."""
        graph = self.build_graph(model, y, inputs)
        regime_count, depth = graph.layout.regime_count, histories.choose_depth(graph.layout)
        restored = gaps.restore_observations(graph, y, after)

        def run_predictions(
            graph: Graph, state: StreamState, depth: int, component_count: int = regime_count**2
        ) -> tuple[HistoryPredicted, Array]:
            graph = histories.add_initial_state(graph, state, depth)
            return histories.predict(graph, component_count=component_count)

        if rows is None:
            # Without gaps a depth of 1 is enough, but a stream's state has the full depth.
            min_depth = 1 if after is None else depth
            (predicted, log_likelihood), approximate_steps = self._dispatch_on_gaps(
                graph,
                y,
                lambda: run_predictions(restored, after, depth),
                lambda: run_predictions(restored, after, min_depth),
                after,
            )
        else:
            last_row = jnp.asarray(start, jnp.int32) - 1
            state, log_likelihood, approximate_steps = self._compute_stream_state(
                graph, y, after, last_row
            )
            horizon = jax.tree.map(
                lambda field: lax.dynamic_slice_in_dim(field, start, rows), restored.varying
            )
            restored = restored._replace(varying=horizon)
            predicted, nan_flag = run_predictions(
                restored, state, depth, regime_count ** (depth + 1)
            )
            log_likelihood = log_likelihood + 0 * nan_flag
        is_active = restored.varying["emission.is_active"] > 0
        return Predicted(
            jnp.where(is_active, predicted.mean, jnp.nan),
            jnp.where(is_active[..., None], predicted.cov, jnp.nan),
            log_likelihood,
            None,
            probs=predicted.probs,
            distribution=predicted.mixture,
            approximate_steps=approximate_steps,
        )

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Regimes:
        graph = self.build_graph(model, y, inputs)

        def run_with_gaps() -> tuple[Array, Array]:
            probs, _, log_likelihood = histories.smooth(_prepare_history_graph(graph, y))
            return probs, log_likelihood

        def run_without_gaps() -> tuple[Array, Array]:
            probs, _, log_likelihood = forward_backward.smooth(graph)
            return probs, log_likelihood

        (probs, log_likelihood), approximate_steps = self._dispatch_on_gaps(
            graph, y, run_with_gaps, run_without_gaps
        )
        return Regimes(probs, log_likelihood, approximate_steps=approximate_steps)

    def pair_probs(
        self, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Float[Array, "T-1 K K"], Scalar]:
        graph = self.build_graph(model, y, inputs)

        def run_with_gaps() -> tuple[Array, Array]:
            _, pair_probs, log_likelihood = histories.smooth(_prepare_history_graph(graph, y))
            return pair_probs, log_likelihood

        results, _ = self._dispatch_on_gaps(
            graph, y, run_with_gaps, lambda: _BASE_METHOD.pair_probs(model, y, inputs)
        )
        return results

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Int[Array, "T"], Scalar]:
        graph = self.build_graph(model, y, inputs)
        gumbel = jax.random.gumbel(key, (len(y), graph.layout.regime_shape[0]), y.dtype)
        return self._decode_path(graph, y, gumbel)

    def viterbi(
        self, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Int[Array, "T"], Scalar]:
        return self._decode_path(self.build_graph(model, y, inputs), y, None)

    def _dispatch_on_gaps(
        self,
        graph: Graph,
        y: Observations,
        run_with_gaps: Callable[[], Tree],
        run_without_gaps: Callable[[], Tree],
        after: StreamState = None,
        next_row: IntScalar | None = None,
    ) -> tuple[Tree, Scalar]:
        """Return the result of one of the functions, and the number of approximate steps."""
        return gaps.dispatch_on_gaps(
            self.known_gaps,
            y,
            graph.layout.lag_count,
            lambda: (run_with_gaps(), _count_approximate_steps(graph, y, after)),
            lambda: (run_without_gaps(), jnp.zeros_like(y, shape=())),
            after,
            next_row,
        )

    def _compute_objective(self, graph: Graph, y: Observations) -> Scalar:
        def run_with_gaps() -> Array:
            history_graph = _prepare_history_graph(graph, y)
            return recursion.compute_log_likelihood(
                history_graph, build=histories.build_forward_pass
            )

        objective, _ = self._dispatch_on_gaps(
            graph, y, run_with_gaps, lambda: self.objective(graph)
        )
        return objective

    def _compute_stream_state(
        self, graph: Graph, y: Observations, after: StreamState, row: IntScalar
    ) -> tuple[Fields, Scalar, Scalar]:
        """Compute the state at `row`, after which nothing may be observed.

        Also return the log-likelihood and the number of approximate steps.
        """
        layout, depth = graph.layout, histories.choose_depth(graph.layout)

        def add_run_length(state: Fields, has_gaps: bool) -> Fields:
            run_lengths = gaps.count_run_lengths(y, layout.lag_count, after, has_gaps)
            return state | {gaps.RUN_LENGTH_KEY: run_lengths[row + 1]}

        def run_with_gaps() -> tuple[Fields, Array]:
            restored = gaps.restore_observations(graph, y, after, row)
            history_graph = histories.add_initial_state(restored, after, depth)
            state, log_likelihood = histories.compute_state(history_graph)
            return add_run_length(state, has_gaps=True), log_likelihood

        def run_without_gaps() -> tuple[Fields, Array]:
            filtered, log_likelihood = forward_backward.filter(_prepare_chain_graph(graph, after))
            log_probs = forward_backward.to_log_probs(filtered[row])
            state = histories.create_state(layout, y.shape[1], log_probs, depth)
            return add_run_length(state, has_gaps=False), log_likelihood

        (state, log_likelihood), approximate_steps = self._dispatch_on_gaps(
            graph, y, run_with_gaps, run_without_gaps, after, row + 1
        )
        return state, log_likelihood, approximate_steps

    def _decode_path(
        self, graph: Graph, y: Observations, gumbel: Float[Array, "T K"] | None
    ) -> tuple[Int[Array, "T"], Scalar]:
        """Draw a path given `gumbel`, or find the most probable path if it is None."""
        graph, y = lax.stop_gradient((graph, y))

        def run_with_gaps() -> tuple[Array, Array]:
            return histories.decode_path(_prepare_history_graph(graph, y), gumbel)

        def run_without_gaps() -> tuple[Array, Array]:
            if gumbel is None:
                return forward_backward.decode_path(graph)
            return forward_backward.sample_path(graph, gumbel)

        (path, log_density), _ = self._dispatch_on_gaps(graph, y, run_with_gaps, run_without_gaps)
        return hmm_method.mask_invalid_path(path, log_density)
