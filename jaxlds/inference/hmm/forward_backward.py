"""The forward-backward and Viterbi algorithms for a Markov chain of K regimes.

With the transition matrix A and the likelihoods b[t, j] = p(y[t] | s[t] = j), the passes are::

    filtered[t] = predicted[t] * b[t] / c[t],    c[t] = predicted[t] @ b[t] = p(y[t] | y[:t])
    predicted[t+1] = filtered[t] @ A
    pairs[t, i, j] = filtered[t, i] A[i, j] smoothed[t+1, j] / predicted[t+1, j]
    smoothed[t, i] = sum_j pairs[t, i, j]

See Rabiner (1989), and Kim (1994) for this form of the backward pass. By Fisher's identity, the
gradient of the log-likelihood is `smoothed` with respect to log b, and `pairs` for log A.

If every transition is likely enough, the passes carry probabilities. Otherwise they carry
log-probabilities, so that a regime can recover from an arbitrarily low probability. `filtered`
may therefore hold either, and `to_log_probs` converts it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxlds import backend
from jaxlds.backend import straight_through
from jaxlds.inference import densities, probes, recursion
from jaxlds.inference.gaussian_ops import FactoredOps
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.recursion import Recursion, StepGradient
from jaxlds.linalg import log_space, matrices
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, IntScalar, PyTree, Scalar, Tree

# If all transition probabilities exceed this, a probability that underflows in one step is
# negligible in the next.
_MIN_TRANSITION_PROB = 1e-15

_RegimeVector: TypeAlias = Float[Array, "K"]


class _PredictedProbs(NamedTuple):
    """p(s[t] | y[:t]) = factor * exp(log_factor). Each form of the pass uses one of the two."""

    factor: _RegimeVector
    log_factor: _RegimeVector


def _compute_joint_log_densities(layout: GraphLayout, fields: Fields) -> Float[Array, "V"]:
    """Compute log p(y[t]) in each joint regime, after `marginalise_missing_channels`."""
    lags = fields.get("emission.lags")
    log_densities = densities.compute_log_prob(layout, fields, "emission", fields["y"], lags)
    return log_densities + probes.compute_probe_term(fields, "emission", lags)


def _normalise_components(
    layout: GraphLayout, fields: Fields
) -> tuple[Float[Array, "M K"], _RegimeVector]:
    """Return the responsibilities of a mixture emission's components, and its log-density."""
    log_weights = _compute_joint_log_densities(layout, fields) + fields["emission.mixing"]
    log_weights = matrices.transpose(log_weights.reshape(layout.regime_shape))
    _, responsibilities, log_densities = log_space.normalise(log_weights)
    return responsibilities, log_densities


def _compute_log_densities(layout: GraphLayout, fields: Fields) -> Float[Array, "#K"]:
    """Compute log p(y[t] | s[t]) for each regime of the chain."""
    if "log_densities" in fields:
        return fields["log_densities"]
    if "emission.mixing" not in fields:
        compute = functools.partial(_compute_joint_log_densities, layout)
        return densities.call_with_marginal_noise(compute, fields)

    def compute_mixture_log_densities(fields: Fields) -> Array:
        _, log_densities = _normalise_components(layout, fields)
        return log_densities

    log_densities = densities.call_with_marginal_noise(compute_mixture_log_densities, fields)
    return fields["observed_mask"].max(0) * log_densities


def _compute_emission_terms(layout: GraphLayout, fields: Fields) -> PyTree:
    """Compute the arrays through which `_compute_log_densities` depends on `fields`."""
    if "log_densities" in fields:
        return fields["log_densities"]
    lags, count = fields.get("emission.lags"), layout.regime_count
    probe_term = probes.compute_probe_term(fields, "emission", lags)
    additive_term = probe_term + fields.get("emission.mixing", 0)
    terms = (
        densities.compute_emission_terms(layout, fields, lags),
        additive_term + jnp.zeros(count, fields["y"].dtype),
    )
    return jax.tree.map(lambda term: jnp.broadcast_to(term, (*term.shape[:-1], count)), terms)


def _compute_emission_gradients(
    layout: GraphLayout, fields: Fields, probs: _RegimeVector
) -> PyTree:
    """Differentiate `probs @ log_densities` with respect to `_compute_emission_terms`."""
    if "log_densities" in fields:
        return probs

    def compute_gradients(fields: Fields) -> PyTree:
        joint_probs = probs
        if "emission.mixing" in fields:
            responsibilities, _ = _normalise_components(layout, fields)
            joint_probs = matrices.transpose(responsibilities) * probs[:, None]
            joint_probs = fields["observed_mask"].max(0) * joint_probs.ravel()
        lags = fields.get("emission.lags")
        gradients = densities.compute_emission_gradients(layout, fields, lags), 1.0
        return jax.tree.map(lambda gradient: gradient * joint_probs, gradients)

    return densities.call_with_marginal_noise(compute_gradients, fields)


def _prepare_graph(graph: Graph, algebra: FactoredOps) -> tuple[Graph, Scalar]:
    """Add the fields that the passes read, and shift the transitions. Also return the NaN flag."""
    singularity_flag: Array | int = 0
    if "log_densities" not in graph.varying:
        graph = densities.add_fill_value(densities.add_noise_terms(graph))
        singularity_flag = densities.compute_singularity_flag(graph, "emission")
    log_transitions = graph.get_over_time("chain.next")
    is_well_mixed = backend.all_in_group(log_transitions > math.log(_MIN_TRANSITION_PROB))
    # Without this flag the passes use logarithms, which is the form that is differentiated.
    flags = {} if algebra.is_differentiable else {"chain.is_well_mixed": is_well_mixed}
    graph = graph.add_derived_fields(
        lambda log_transition: {"chain.next_probs": jnp.exp(log_transition)}, "chain.next"
    ).shift_transitions()
    nan_flag = singularity_flag + graph.compute_nan_flag()
    return graph._replace(fixed=graph.fixed | flags), nan_flag


def _select_form(
    fields: Fields, with_probs: Callable[[], Tree], with_log_probs: Callable[[], Tree]
) -> Tree:
    """Call the function for the representation that the passes carry."""
    if "chain.is_well_mixed" not in fields:
        return with_log_probs()
    return lax.cond(fields["chain.is_well_mixed"], with_probs, with_log_probs)


def to_log_probs(filtered: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Convert the output of the forward pass to log-probabilities.

    The sign tells the representation: its probabilities are positive, and its log-probabilities
    are not. The derivatives of `filtered` are always those of the log-probabilities.
    """
    return straight_through(jnp.where(filtered > 0, jnp.log(filtered), filtered), filtered)


def _run_filter_step(
    layout: GraphLayout, fields: Fields, predicted: _PredictedProbs
) -> tuple[_PredictedProbs, Scalar, _RegimeVector]:
    """Return the next prediction, log p(y[t] | y[:t]), and `filtered[t]`."""
    log_weights = predicted.log_factor + _compute_log_densities(layout, fields)
    log_weights = jnp.maximum(log_weights, log_space.LOG_ZERO)
    max_log_weight = lax.stop_gradient(log_weights).max(0)
    weights = predicted.factor * jnp.exp(log_weights - max_log_weight)
    weight_sum = weights.sum(0)
    # The posterior is undefined if the observation is impossible in every regime.
    nan_flag = jnp.where(max_log_weight < log_space.LOG_ZERO / 10, jnp.nan, 0 * max_log_weight)
    ones = jnp.ones_like(weights)

    def advance_probs() -> tuple[_PredictedProbs, Array]:
        # `to_log_probs` needs every probability to be positive.
        probs = weights * (1 / weight_sum) + jnp.finfo(fields["y"].dtype).tiny
        next_probs = matrices.vecmat(probs, fields["chain.next_probs"])
        return _PredictedProbs(next_probs, 0 * ones), probs + nan_flag

    def advance_log_probs() -> tuple[_PredictedProbs, Array]:
        log_probs = log_weights - max_log_weight - jnp.log(weight_sum)
        _, _, next_log_probs = log_space.normalise(log_probs[:, None] + fields["chain.next"])
        return _PredictedProbs(ones, next_log_probs), log_probs + nan_flag

    next_predicted, filtered = _select_form(fields, advance_probs, advance_log_probs)
    return next_predicted, max_log_weight + jnp.log(weight_sum), filtered


def _run_smoother_step(
    fields: Fields, filtered: _RegimeVector, next_smoothed: _RegimeVector, *, with_pairs: bool
) -> tuple[_RegimeVector, Float[Array, "K K"] | None]:
    """Return `smoothed[t]`, and `pairs[t]` if `with_pairs`."""

    def smooth_probs() -> tuple[Array, Array | None]:
        transition = fields["chain.next_probs"]
        ratios = next_smoothed / matrices.vecmat(filtered, transition)
        smoothed = filtered * matrices.matvec(transition, ratios)
        return smoothed, matrices.outer(filtered, ratios) * transition if with_pairs else None

    def smooth_log_probs() -> tuple[Array, Array | None]:
        _, backward_probs, _ = log_space.normalise(filtered[:, None] + fields["chain.next"])
        smoothed = matrices.matvec(backward_probs, next_smoothed)
        return smoothed, backward_probs * next_smoothed if with_pairs else None

    smoothed, pairs = _select_form(fields, smooth_probs, smooth_log_probs)
    return smoothed * (1 / smoothed.sum(0)), pairs


def _differentiate_filter_step(
    layout: GraphLayout, fields: Fields, filtered: _RegimeVector, next_gradient: _PredictedProbs
) -> StepGradient[_PredictedProbs]:
    """Run a smoother step: the gradient with respect to `log_factor` is `smoothed`."""
    smoothed, pairs = _run_smoother_step(
        fields, filtered, next_gradient.log_factor, with_pairs=True
    )
    # At the last observation, smoothing is filtering. After it, the gradient is 0.
    filtered_probs = _select_form(fields, lambda: filtered, lambda: jnp.exp(filtered))
    smoothed = jnp.where(
        fields["has_later_data"], smoothed, fields["is_before_end"] * filtered_probs
    )
    return StepGradient(
        lambda fields: (_compute_emission_terms(layout, fields), fields["chain.next"]),
        (_compute_emission_gradients(layout, fields, smoothed), pairs),
        _PredictedProbs(next_gradient.factor, smoothed),
    )


def build_forward_pass(graph: Graph, algebra: FactoredOps) -> Recursion[_PredictedProbs, Array]:
    """Build the forward recursion, whose record at each step is `filtered[t]`."""
    graph, nan_flag = _prepare_graph(graph, algebra)
    log_initial = graph.fixed["chain.first"]
    return Recursion(
        graph.fixed,
        graph.varying,
        _PredictedProbs(jnp.ones_like(log_initial), log_initial),
        nan_flag,
        functools.partial(_run_filter_step, graph.layout),
        functools.partial(_differentiate_filter_step, graph.layout),
    )


def _get_chain_fields(fields: Fields) -> Fields:
    return {path: field for path, field in fields.items() if parse_path(path).block == "chain"}


@recursion.compile_algorithm
def filter(graph: Graph, algebra: FactoredOps) -> tuple[Float[Array, "T K"], Scalar]:
    """Return `filtered`, for `to_log_probs`, and the log-likelihood."""
    forward_pass = build_forward_pass(graph, algebra)
    log_likelihood, _, filtered = recursion.run_forward(forward_pass, graph, recursion.get_record)
    return filtered, log_likelihood


@recursion.compile_algorithm
def smooth(
    graph: Graph, algebra: FactoredOps
) -> tuple[Float[Array, "T K"], Float[Array, "T K"], Scalar]:
    """Return the smoothed probabilities, followed by the results of `filter`."""
    forward_pass = build_forward_pass(graph, algebra)
    log_likelihood, last_predicted, filtered = recursion.run_forward(
        forward_pass, graph, recursion.get_record
    )

    def run_step(next_smoothed: Array, row: tuple[Fields, Array]) -> tuple[Array, Array]:
        chain_fields, filtered = row
        fields = forward_pass.fixed | chain_fields
        smoothed, _ = _run_smoother_step(fields, filtered, next_smoothed, with_pairs=False)
        return smoothed, smoothed

    # No data follow step T - 1, so the smoothed distribution at step T is the predicted one.
    last_probs = last_predicted.factor * jnp.exp(last_predicted.log_factor)
    rows = _get_chain_fields(forward_pass.varying), filtered
    _, smoothed = recursion.scan_steps(run_step, last_probs, rows, reverse=True)
    return smoothed, filtered, log_likelihood


def find_first_maximum(scores: _RegimeVector) -> IntScalar:
    """Return the index of the first maximum, or the last index if any score is NaN."""
    indices = jnp.arange(len(scores), dtype=jnp.int32)
    return jnp.where(scores == scores.max(), indices, len(scores) - 1).min()


def backtrack(
    fixed: Fields,
    varying: Fields,
    scores: Float[Array, "T K"],
    is_linked: Bool[Array, "T"] | None = None,
) -> Int[Array, "T"]:
    """Choose s[t] = argmax_i scores[t, i] + chain.next[t, i, s[t+1]], from the last step back.

    The second term is omitted at the last step, and where `is_linked` is False.
    """
    indices = np.arange(scores.shape[1], dtype=np.int32)

    def choose_regime(
        next_regime: Array, row: tuple[Fields, Array, Array | None]
    ) -> tuple[Array, Array]:
        chain_fields, step_scores, is_step_linked = row
        if is_step_linked is not None:
            next_regime = jnp.where(is_step_linked, next_regime, -1)
        one_hot = (indices == next_regime).astype(scores.dtype)
        regime = find_first_maximum(step_scores + (fixed | chain_fields)["chain.next"] @ one_hot)
        return regime, regime

    rows = _get_chain_fields(varying), scores, is_linked
    _, path = lax.scan(choose_regime, jnp.int32(-1), rows, reverse=True)
    return path


def simulate_after_data(
    graph: Graph, path: Int[Array, "T"], gumbel: Float[Array, "T K"]
) -> Int[Array, "T"]:
    """Redraw the regimes of `path` after the last observation, forward in time from the chain.

    If they were drawn backward, the earlier regimes would depend on the length of the padding.
    """
    fixed, varying, _ = graph.shift_transitions()
    indices = np.arange(gumbel.shape[1], dtype=np.int32)

    def draw_regime(
        log_probs: Array, row: tuple[Fields, Array, Array, Array]
    ) -> tuple[Array, Array]:
        chain_fields, given_regime, noise, is_given = row
        regime = jnp.where(is_given, given_regime, find_first_maximum(log_probs + noise))
        one_hot = (indices == regime).astype(log_probs.dtype)
        return one_hot @ (fixed | chain_fields)["chain.next"], regime

    is_given = (graph.count_remaining() > 0) | (jnp.arange(len(path)) == 0)
    rows = _get_chain_fields(varying), path, gumbel, is_given
    _, path = lax.scan(draw_regime, 0 * gumbel[0], rows)
    return path


@recursion.compile_algorithm
def sample_path(
    graph: Graph, algebra: FactoredOps, gumbel: Float[Array, "T K"]
) -> tuple[Int[Array, "T"], Scalar]:
    """Draw a path by forward filtering and backward sampling. Also return the log-likelihood.

    Each regime is the argmax of its log-probabilities plus the standard Gumbel noise `gumbel`.
    """
    forward_pass = build_forward_pass(graph, algebra)
    log_likelihood, _, filtered = recursion.run_forward(forward_pass, graph, recursion.get_record)
    scores, has_later_data = to_log_probs(filtered) + gumbel, graph.count_remaining() > 1
    path = backtrack(forward_pass.fixed, forward_pass.varying, scores, has_later_data)
    return simulate_after_data(graph, path, gumbel), log_likelihood


def _run_viterbi_step(
    layout: GraphLayout, fields: Fields, predicted_scores: _RegimeVector
) -> tuple[_RegimeVector, Scalar, _RegimeVector]:
    """Return the next predicted scores, this step's highest score, and its scores minus that."""
    scores = predicted_scores + _compute_log_densities(layout, fields)
    scores = jnp.maximum(scores, log_space.LOG_ZERO)
    max_score = scores.max(0)
    scores = scores - max_score
    # From the last observation on, only the best path continues, so padding cannot change it.
    scores = jnp.where(fields["has_later_data"] | (scores == 0), scores, log_space.LOG_ZERO)
    return (scores[:, None] + fields["chain.next"]).max(0), max_score, scores


@recursion.compile_algorithm
def decode_path(graph: Graph, algebra: FactoredOps) -> tuple[Int[Array, "T"], Scalar]:
    """Find the most probable path up to the last observation, and log p(path, y).

    This is the algorithm of Viterbi (1967): the forward pass with a maximum in place of the sum.
    """
    graph, nan_flag = _prepare_graph(graph, algebra)
    run_step = functools.partial(_run_viterbi_step, graph.layout)
    forward_pass = Recursion(
        graph.fixed, graph.varying, graph.fixed["chain.first"], nan_flag, run_step
    )
    log_joint, _, scores = recursion.run_forward(forward_pass, graph, recursion.get_record)
    return backtrack(graph.fixed, graph.varying, scores), log_joint
