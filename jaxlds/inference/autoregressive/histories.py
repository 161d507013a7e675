"""Filter and smooth with one Gaussian over the lags for each history of the last `depth` regimes.

This is the generalised pseudo-Bayes filter of order `depth + 1` (Bar-Shalom, Li and Kirubarajan,
2001). For a history h = (s[t-depth], ..., s[t-1]) with probability w[h] and Gaussian N[h]::

    N[h, j], L[h, j] = the Kalman step of `lags` from N[h], in regime j
    w[h, j]          = w[h] P(j | s[t-1]) L[h, j]

The pairs (h, j) that differ only in the oldest regime are then merged by moment matching. That is
exact unless more than `depth` consecutive steps lack a lag.

There are S = R ** depth histories of the R joint regimes. The index of a history is a number in
base R, whose leading digit is the oldest regime.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxlds.inference import densities, recursion
from jaxlds.inference.autoregressive import lags
from jaxlds.inference.autoregressive.lags import LagMoments
from jaxlds.inference.gaussian_ops import FactoredOps
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.hmm import forward_backward
from jaxlds.inference.recursion import Recursion
from jaxlds.inference.switching import moment_matching
from jaxlds.linalg import log_space, matrices
from jaxlds.linalg.quantiles import GaussianMixture
from jaxlds.models.graph_model import GraphLayout
from jaxlds.typing import Array, Scalar

_MAX_KALMAN_STEPS = 27  # For each time step, unless a depth of 1 needs more.


class HistoryMixture(NamedTuple):
    """The filter's carry: the filtered probability of each history, and the lags given it."""

    log_probs: Float[Array, "S"]
    lags: LagMoments

    @staticmethod
    def from_fields(fields: Fields) -> "HistoryMixture":
        moments = LagMoments(fields["lags.mean"], fields["lags.cov"])
        return HistoryMixture(fields["lags.log_probs"], moments)

    def to_fields(self) -> Fields:
        mean, cov = self.lags
        return {"lags.log_probs": self.log_probs, "lags.mean": mean, "lags.cov": cov}


class HistoryStep(NamedTuple):
    """What one step of the filter offers for recording."""

    log_priors: Float[Array, "S R"]  # log P(h, j | y[:t])
    log_factors: Float[Array, "S R"]  # log p(j, y[t] | h, y[:t])
    predicted: LagMoments  # Of y[t], given h and j.
    # The probability of the oldest regime, which the step drops, given each new history.
    oldest_probs: Float[Array, "R S"]
    log_probs: Float[Array, "S"]  # Of the new histories.


class HistoryPredicted(NamedTuple):
    """The results of `predict` at one step. A whole pass stacks them along a leading axis T."""

    mean: Float[Array, "*T m"]
    cov: Float[Array, "*T m m"]
    probs: Float[Array, "*T K"]
    mixture: GaussianMixture | None


def choose_depth(layout: GraphLayout) -> int:
    """Choose the longest history whose R ** (depth + 1) Kalman steps are within the limit."""
    depth = 1
    while 1 < layout.regime_count ** (depth + 2) <= _MAX_KALMAN_STEPS:
        depth += 1
    return depth


def _count_components(layout: GraphLayout) -> int:
    """Count the joint regimes for each regime of the chain: the emission's mixture components."""
    return layout.regime_count // layout.regime_shape[0]


def create_state(
    layout: GraphLayout, channel_count: int, chain_log_probs: Float[Array, "K"], depth: int
) -> Fields:
    """Create the state before a step whose lags are all observed.

    That step depends only on the chain's last regime, so all other digits of the history are zero.
    """
    history_count = layout.regime_count**depth
    log_probs = jnp.full_like(chain_log_probs, log_space.LOG_ZERO, shape=history_count)
    log_probs = log_probs.at[: layout.regime_count : _count_components(layout)].set(chain_log_probs)
    lag_size = layout.lag_count * channel_count
    moments = LagMoments.create_zeros(lag_size, (history_count,), chain_log_probs)
    return HistoryMixture(log_probs, moments).to_fields()


def add_initial_state(graph: Graph, state: Fields | None, depth: int) -> Graph:
    """Add the state from which the filter starts: a stream's `state`, or else history 0."""
    if state is None:
        log_probs = jnp.full_like(graph.fixed["chain.first"], log_space.LOG_ZERO).at[0].set(0)
        state = create_state(graph.layout, graph.y.shape[1], log_probs, depth)
    return graph._replace(fixed=graph.fixed | HistoryMixture.from_fields(state).to_fields())


def compute_chain_log_probs(layout: GraphLayout, state: Fields) -> Float[Array, "K"]:
    """Compute the log-probabilities of the chain's last regime."""
    log_probs = HistoryMixture.from_fields(state).log_probs
    by_regime = log_probs.reshape(-1, layout.regime_shape[0], _count_components(layout))
    return jax.nn.logsumexp(by_regime, (0, 2))


def _sum_by_last_regime(layout: GraphLayout, probs: Float[Array, "S"]) -> Float[Array, "K"]:
    """Compute the probabilities of the chain's last regime from those of histories."""
    joint_probs = probs.reshape(-1, layout.regime_count).sum(0)
    return joint_probs.reshape(layout.regime_shape[0], -1).sum(1)


def _merge_oldest_regimes(probs: Float[Array, "merged kept"], moments: LagMoments) -> LagMoments:
    """Merge the leading digits of the batch index, given their conditional `probs`."""
    means = jnp.moveaxis(moments.mean.reshape(-1, *probs.shape), 1, 0)
    covs = jnp.moveaxis(moments.cov.reshape(*moments.cov.shape[:2], *probs.shape), 2, 0)
    return LagMoments(*log_space.compute_mixture_moments(probs, means, covs))


def _compute_log_transitions(
    layout: GraphLayout, fields: Fields, history_count: int
) -> Float[Array, "S R"]:
    """Compute the log-probability of each joint regime, given each history."""
    is_first = fields["chain.is_first"] > 0
    log_probs = jnp.where(is_first, fields["chain.first"], fields["chain.next"])
    for axis in (0, 1):
        log_probs = jnp.repeat(log_probs, _count_components(layout), axis)
    log_probs = log_probs + fields.get("emission.mixing", 0)
    return jnp.tile(log_probs, (history_count // layout.regime_count, 1))


def _run_step(
    layout: GraphLayout, fields: Fields, previous: HistoryMixture
) -> tuple[HistoryMixture, Scalar, HistoryStep]:
    log_transitions = _compute_log_transitions(layout, fields, len(previous.log_probs))
    pair_fields = moment_matching.add_previous_regime_axis(fields)
    joint = lags.predict_joint(layout, pair_fields, moment_matching.insert_axis(previous.lags, -1))
    joint = jax.tree.map(
        lambda moment: jnp.broadcast_to(moment, moment.shape[:-2] + log_transitions.shape), joint
    )
    pair_lags, log_densities = lags.update_lags(pair_fields, joint)
    log_priors = previous.log_probs[:, None] + log_transitions
    # The reshape regroups the digits as (oldest regime, new history).
    log_weights = (log_priors + log_densities).reshape(layout.regime_count, -1)
    _, oldest_probs, log_weights = log_space.normalise(log_weights)
    log_probs, _, log_density = log_space.normalise(log_weights)

    is_frozen = fields["chain.is_frozen"] > 0
    mixture = HistoryMixture(log_probs, _merge_oldest_regimes(oldest_probs, pair_lags))
    mixture = jax.tree.map(lambda old, new: jnp.where(is_frozen, old, new), previous, mixture)
    predicted = joint.take(slice(len(fields["y"])))
    log_factors = log_transitions + log_densities
    step = HistoryStep(log_priors, log_factors, predicted, oldest_probs, log_probs)
    return mixture, jnp.where(is_frozen, 0, log_density), step


def build_forward_pass(graph: Graph, ops: FactoredOps) -> Recursion:
    """Build the filter for a graph from `add_initial_state`. It does not use `ops`."""
    nan_flag = graph.compute_nan_flag() + densities.compute_singularity_flag(
        densities.add_noise_terms(graph), "emission"
    )
    initial = HistoryMixture.from_fields(graph.fixed)
    step = functools.partial(_run_step, graph.layout)
    return Recursion(graph.fixed, graph.varying, initial, nan_flag, step)


@recursion.compile_algorithm
def filter(graph: Graph, ops: FactoredOps) -> tuple[Float[Array, "T K"], Scalar]:
    """Compute the filtered probabilities of the chain's regimes, and the log-likelihood."""

    def record_step(_: HistoryMixture, step: HistoryStep) -> Array:
        return _sum_by_last_regime(graph.layout, jnp.exp(step.log_probs))

    forward_pass = build_forward_pass(graph, ops)
    log_likelihood, _, probs = recursion.run_forward(forward_pass, graph, record_step)
    return probs, log_likelihood


@recursion.compile_algorithm
def compute_state(graph: Graph, ops: FactoredOps) -> tuple[Fields, Scalar]:
    """Compute the state after the last step that is not frozen, and the log-likelihood."""
    forward_pass = build_forward_pass(graph, ops)
    log_likelihood, last, _ = recursion.run_forward(forward_pass, graph, lambda *_: None)
    return last.to_fields(), log_likelihood


@recursion.compile_algorithm
def predict(
    graph: Graph, ops: FactoredOps, component_count: int
) -> tuple[HistoryPredicted, Scalar]:
    """Compute each step's one-step prediction, and the log-likelihood.

    The oldest regimes are merged until each mixture has `component_count` components.
    """

    def record_step(_carry: HistoryMixture, step: HistoryStep) -> HistoryPredicted:
        log_priors = step.log_priors.reshape(-1, component_count)
        _, oldest_probs, log_probs = log_space.normalise(log_priors)
        probs, moments = jnp.exp(log_probs), _merge_oldest_regimes(oldest_probs, step.predicted)
        mixture = moment_matching.build_mixture(probs, *moments)
        mean, cov = moment_matching.merge_components(probs, *moments)
        return HistoryPredicted(mean, cov, _sum_by_last_regime(graph.layout, probs), mixture)

    forward_pass = build_forward_pass(graph, ops)
    log_likelihood, _, predictions = recursion.run_forward(forward_pass, graph, record_step)
    return predictions, log_likelihood


@recursion.compile_algorithm
def smooth(
    graph: Graph, ops: FactoredOps
) -> tuple[Float[Array, "T K"], Float[Array, "T-1 K K"], Scalar]:
    """Compute the smoothed probabilities of regimes and of their pairs, and the log-likelihood.

    Given a history, later data are taken to be independent of the regime that it dropped.
    """
    log_likelihood, last, oldest_probs = recursion.run_forward(
        build_forward_pass(graph, ops), graph, lambda _, step: step.oldest_probs
    )
    sum_by_regime = functools.partial(_sum_by_last_regime, graph.layout)

    def run_backward_step(probs: Array, oldest_probs: Array) -> tuple[Array, tuple[Array, Array]]:
        # The reshape regroups the digits as (previous history, regime).
        joint = (oldest_probs * (probs / probs.sum(0))).reshape(-1, graph.layout.regime_count)
        previous_probs = matrices.transpose(joint).sum(0)
        pair_probs = jax.vmap(sum_by_regime)(jax.vmap(sum_by_regime, 1, 1)(joint))
        return previous_probs, (pair_probs.sum(0), pair_probs)

    _, results = recursion.scan_steps(
        run_backward_step, jnp.exp(last.log_probs), oldest_probs, reverse=True
    )
    probs, pair_probs = results
    return probs, pair_probs[1:], log_likelihood


def _marginalise_components(
    layout: GraphLayout, depth: int, log_probs: Float[Array, "S"], log_factors: Float[Array, "S R"]
) -> Float[Array, "H K"]:
    """Convert `log_factors` to the H = K ** depth histories of the chain's regimes alone."""
    chain_count = layout.regime_shape[0]
    if chain_count == layout.regime_count:
        return log_factors

    def sum_components(log_weights: Array, digit_count: int) -> Array:
        digits = log_weights.reshape(*(chain_count, _count_components(layout)) * digit_count)
        digits = digits.transpose(*range(1, 2 * digit_count, 2), *range(0, 2 * digit_count, 2))
        _, _, log_sums = log_space.normalise(digits.reshape(-1, chain_count**digit_count))
        return log_sums

    joint = sum_components(log_probs[:, None] + log_factors, depth + 1).reshape(-1, chain_count)
    return joint - sum_components(log_probs, depth)[:, None]


def _compute_oldest_regime_scores(
    log_factors: Float[Array, "T H K"],
    remaining: Int[Array, "T"],
    initial: Float[Array, "H"],
    depth: int,
    maximises: bool,
) -> Float[Array, "T K H"]:
    """Score each regime at each step, given the history of the `depth` regimes that follow it.

    This is the Viterbi recursion over histories if `maximises`, and otherwise the forward one.
    """
    chain_count = log_factors.shape[-1]
    # `depth` more steps into regime 0 make each real regime the oldest digit of some history.
    extension = jnp.broadcast_to(initial[:chain_count], (depth, *log_factors.shape[1:]))

    def run_step(log_weights: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        log_factors, remaining = inputs
        scores = jnp.maximum(log_weights[:, None] + log_factors, log_space.LOG_ZERO)
        scores = scores.reshape(chain_count, *log_weights.shape)
        log_weights = scores.max(0) if maximises else log_space.normalise(scores)[2]
        log_weights = log_weights - log_weights.max(0)
        if maximises:
            # From the last observation on only the best history continues, so that padding cannot
            # change the path before it.
            is_kept = (remaining > 1) | (log_weights == 0)
            log_weights = jnp.where(is_kept, log_weights, log_space.LOG_ZERO)
        return log_weights, scores

    inputs = jnp.concatenate([log_factors, extension]), jnp.pad(remaining, (0, depth))
    _, scores = lax.scan(run_step, initial, inputs)
    return scores[depth:]


def _backtrack_histories(
    scores: Float[Array, "T K H"], last_history: Float[Array, "H"]
) -> Int[Array, "T"]:
    """Choose the regime of the highest score at each step, from the last. Histories are one-hot."""
    chain_count = scores.shape[1]

    def run_step(history: Array, scores: Array) -> tuple[Array, Array]:
        regime = forward_backward.find_first_maximum(scores @ history)
        joint = jnp.outer(np.arange(chain_count, dtype=np.int32) == regime, history)
        return joint.reshape(-1, chain_count).sum(1), regime

    _, path = lax.scan(run_step, last_history, scores, reverse=True)
    return path


@recursion.compile_algorithm
def decode_path(
    graph: Graph, ops: FactoredOps, gumbel: Float[Array, "T K"] | None
) -> tuple[Int[Array, "T"], Scalar]:
    """Find the most probable path of regimes, or draw one given standard Gumbel noise `gumbel`.

    Also return the log-likelihood.
    """
    layout, depth = graph.layout, choose_depth(graph.layout)

    def record_step(previous: HistoryMixture, step: HistoryStep) -> Array:
        return _marginalise_components(layout, depth, previous.log_probs, step.log_factors)

    forward_pass = build_forward_pass(graph, ops)
    log_likelihood, _, log_factors = recursion.run_forward(forward_pass, graph, record_step)
    remaining = graph.count_remaining()
    if gumbel is not None:  # `simulate_after_data` draws the regimes after the last observation.
        is_drawn_backward = (remaining > 0) | (jnp.arange(len(log_factors)) == 0)
        log_factors = jnp.where(is_drawn_backward[:, None, None], log_factors, 0)
    history_count = layout.regime_shape[0] ** depth
    zero_history = matrices.create_constant(np.arange(history_count) == 0, log_likelihood)
    initial = log_space.LOG_ZERO * (1 - zero_history)
    scores = _compute_oldest_regime_scores(
        log_factors, remaining, initial, depth, maximises=gumbel is None
    )
    if gumbel is None:
        return _backtrack_histories(scores, zero_history), log_likelihood
    path = _backtrack_histories(scores + gumbel[:, :, None], zero_history)
    return forward_backward.simulate_after_data(graph, path, gumbel), log_likelihood
