"""The smoother of GPB2 and IMM: one backward pass of expectation propagation.

For regime j at step t + 1, the ratio of its smoothed to its filtered Gaussian is a message from the
later data (Heskes and Zoeter, 2002). The filtered Gaussian merges one component for each regime i
at step t, and the message reweights and shifts each of those components::

    message[j](z) = N_smoothed[j](z) / N_filtered[j](z)
    Z[i, j]       = integral of N[i, j](z) message[j](z) dz
    P(s[t] = i | s[t+1] = j, y) is proportional to w[i] P[i, j] L[i, j] Z[i, j]

with w, P, L and N[i, j] as in `moment_matching`. A Rauch-Tung-Striebel step then takes each shifted
component back to step t, where the components of each i are merged over j. The smoother of Kim
(1994) omits L and Z, and is several times further from the exact posterior.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxlds.inference import densities, gaussian_ops, recursion
from jaxlds.inference.gaussian_ops import FactoredOps, StateEstimate
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.hmm import forward_backward
from jaxlds.inference.switching import moment_matching
from jaxlds.inference.switching.moment_matching import (
    FilteredMixture,
    MomentMatchingFilter,
    insert_axis,
)
from jaxlds.linalg import log_space, matrices, semidefinite, ud_factor
from jaxlds.linalg.quantiles import GaussianMixture
from jaxlds.linalg.ud_factor import transform_covariance
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, IntScalar, Scalar


class SwitchingSmoothed(NamedTuple):
    """The results of `smooth` at one step. A whole pass stacks them along a leading axis T."""

    mean: Float[Array, "*T n"]
    cov: Float[Array, "*T n n"]
    cross_cov: Float[Array, "... n n"]  # Cov(z[t+1], z[t]), for T - 1 steps.
    mixture: GaussianMixture | None
    probs: Float[Array, "*T R"]


class _SmoothedMoments(NamedTuple):
    """The moments of the state given all of y, and given a regime or a pair of regimes."""

    mean: Float[Array, "n *batch"]
    cov: Float[Array, "n n *batch"]
    # The part of `cov` that is due to uncertainty about the later regimes.
    between_cov: Float[Array, "n n *batch"]


class _SmootherCarry(NamedTuple):
    """The results for step t + 1, by regime."""

    probs: Float[Array, "R"]
    smoothed: _SmoothedMoments
    filtered: StateEstimate


class _SmootherInputs(NamedTuple):
    """What the backward step from t + 1 to t reads."""

    varying: Fields  # The transition to step t + 1, and that step's emission and data.
    filtered: FilteredMixture  # At step t.
    remaining: IntScalar  # As in `Graph.count_remaining`.


def _compute_whitener(
    cov: Float[Array, "n n *batch"], min_pivot: float, drops_small_pivots: bool
) -> tuple[Float[Array, "n n *batch"], Float[Array, "n *batch"]]:
    """Compute W such that `W.T @ W` is the inverse of `cov`, and the pivots of `cov`.

    A smaller pivot is raised to `min_pivot`. With `drops_small_pivots`, its row of W is zero.
    """
    upper, pivots = semidefinite.eliminate(cov, min_pivot)[0]
    scale = jnp.where(drops_small_pivots & (pivots <= min_pivot), 0, jax.lax.rsqrt(pivots))
    return scale[:, None] * ud_factor.compute_whitener(upper), pivots


def _apply_message(
    ops: FactoredOps, merged: StateEstimate, smoothed: _SmoothedMoments, components: StateEstimate
) -> tuple[Float[Array, "R R"], _SmoothedMoments]:
    """Multiply each component of `merged` by the message. Return log Z and the new moments.

    In coordinates where `merged` is N(0, I), a component is N(a, I + D), and `smoothed` is
    N(r, V), with V = I - H.T H + E. The message is N(r, I - H.T H) / N(0, I), so r and H.T H are
    the r and N of Durbin and Koopman (2012). With c = a + D r and G = I + H D H.T::

        log Z = r.T (a + D r / 2) - (c.T H.T G^-1 H c + log det G) / 2
        mean  = r + (I - H.T H) (c - D H.T G^-1 H c)
        cov   = V + (I - H.T H) (D - D H.T G^-1 H D) (I - H.T H)

    Every correction vanishes for a component that equals `merged`, where a = 0 and D = 0.
    """
    tolerance = 16 * ops.tolerances.roundoff
    upper, variances = ops.get_factor(merged)
    is_deterministic = variances <= (tolerance * merged.mean) ** 2
    deviations = semidefinite.safe_sqrt(jnp.where(is_deterministic, 0, variances))
    scale = semidefinite.safe_reciprocal(deviations)
    to_whitened = scale[:, None] * ud_factor.compute_whitener(upper)
    from_whitened = deviations[:, None] * upper
    merged_cov = matrices.create_diagonal(1 - is_deterministic.astype(upper.dtype))
    score = matrices.matvec(to_whitened, smoothed.mean - merged.mean)  # r
    cov = transform_covariance(matrices.transpose(to_whitened), smoothed.cov)  # V
    between_cov = transform_covariance(matrices.transpose(to_whitened), smoothed.between_cov)  # B

    # If V exceeded I, Z could be infinite. So the message excludes the part E = B (F + B)^-1 B of
    # V, where F = I - (V - B). That leaves H.T H = F (F + B)^-1 F, which is positive semidefinite.
    reduction = merged_cov - cov + between_cov  # F
    whitener, _ = _compute_whitener(reduction + between_cov, tolerance, drops_small_pivots=True)
    information_root = matrices.matmul(whitener, reduction)  # H
    excluded_root = matrices.matmul(whitener, between_cov)
    excluded_cov = matrices.transposed_matmul(excluded_root, excluded_root)  # E
    gain = matrices.matmul(cov - excluded_cov, from_whitened)

    mean_offset = matrices.matvec(to_whitened, components.mean - merged.mean)  # a
    cov_offset = ops.compute_covariance(components, to_whitened) - merged_cov  # D
    score_shift = matrices.matvec(cov_offset, score)  # D r
    identity = matrices.create_diagonal(jnp.ones_like(mean_offset))
    innovation_cov = identity + transform_covariance(  # G
        matrices.transpose(information_root), cov_offset
    )
    whitener, pivots = _compute_whitener(innovation_cov, tolerance, drops_small_pivots=False)
    whitened_root = matrices.matmul(whitener, information_root)
    innovations = matrices.matvec(whitened_root, mean_offset + score_shift)
    loadings = matrices.matmul(whitened_root, cov_offset)
    log_normalisers = (
        score * (mean_offset + score_shift / 2) - (innovations * innovations + jnp.log(pivots)) / 2
    ).sum(0)
    mean_change = mean_offset + score_shift - matrices.vecmat(innovations, loadings)
    cov_change = cov_offset - matrices.transposed_matmul(loadings, loadings)
    return log_normalisers, _SmoothedMoments(
        smoothed.mean + matrices.vecmat(mean_change, gain),
        smoothed.cov + transform_covariance(gain, cov_change),
        transform_covariance(from_whitened, excluded_cov),
    )


def _merge_next_regimes(
    next_probs: Float[Array, "R R"], pairs: _SmoothedMoments
) -> _SmoothedMoments:
    """Merge the moments of pairs (i, j) over j, where `next_probs[j, i]` is P(j | i, y)."""
    means, covs, between_covs = (jnp.moveaxis(moment, -1, 0) for moment in pairs)
    mean, between_cov = log_space.compute_mixture_moments(next_probs, means, between_covs)
    within_cov = matrices.vecmat(next_probs, covs - between_covs)
    return _SmoothedMoments(mean, between_cov + within_cov, between_cov)


def _run_backward_step(
    ops: FactoredOps, fixed: Fields, later: _SmootherCarry, inputs: _SmootherInputs
) -> tuple[_SmootherCarry, tuple[SwitchingSmoothed, Float[Array, "R R"]]]:
    """Smooth step t. The last result is log P(s[t] = i | s[t+1] = j, y)."""
    fields = densities.mask_missing(fixed | inputs.varying)
    fields = moment_matching.add_previous_regime_axis(fields)
    filtered = inputs.filtered
    parents = insert_axis(filtered.states, -1)

    # Recompute the components (i, j) of step t + 1, and condition them on the later data.
    dynamics = gaussian_ops.get_affine_block(fields, "dynamics")
    emission = gaussian_ops.get_affine_block(fields, "emission")
    predicted, gain, conditional_cov = ops.predict_and_reverse(parents, dynamics)
    components, log_densities = ops.update(
        predicted, emission, fields["y"], fields["observed_mask"]
    )
    log_normalisers, next_pairs = _apply_message(
        ops, insert_axis(later.filtered, -2), insert_axis(later.smoothed, -2), components
    )

    # Take each back to step t. From the last observation on, smoothing equals filtering.
    has_later_data, transposed_gain = inputs.remaining > 1, matrices.transpose(gain)
    log_backward_probs, backward_probs, _ = log_space.normalise(
        filtered.log_probs[:, None]
        + fields["chain.next"]
        + jnp.where(has_later_data, log_densities + log_normalisers, 0)
    )
    means = parents.mean + matrices.matvec(gain, next_pairs.mean - predicted.mean)
    covs = conditional_cov + transform_covariance(transposed_gain, next_pairs.cov)
    pairs = _SmoothedMoments(
        jnp.where(has_later_data, means, parents.mean),
        jnp.where(has_later_data, covs, ops.compute_covariance(parents)),
        jnp.where(has_later_data, transform_covariance(transposed_gain, next_pairs.between_cov), 0),
    )

    pair_probs = backward_probs * later.probs
    _, next_probs, log_probs = log_space.normalise(
        matrices.transpose(log_backward_probs + log_space.safe_log(later.probs))
    )
    probs = jnp.exp(jnp.where(has_later_data, log_probs, filtered.log_probs))
    smoothed = _merge_next_regimes(next_probs, pairs)
    mean, cov = moment_matching.merge_components(probs, smoothed.mean, smoothed.cov)

    next_mean = matrices.vecmat(later.probs, matrices.transpose(later.smoothed.mean))
    pair_cross_covs = matrices.matmul(next_pairs.cov, transposed_gain) + matrices.outer(
        next_pairs.mean - next_mean[:, None, None], pairs.mean - mean[:, None, None]
    )
    cross_cov = (pair_probs * pair_cross_covs).sum((2, 3))
    mixture = moment_matching.build_mixture(probs, smoothed.mean, smoothed.cov)
    result = SwitchingSmoothed(mean, cov, cross_cov, mixture, probs)
    return _SmootherCarry(probs, smoothed, filtered.states), (result, log_backward_probs)


def _run_passes(
    graph: Graph, ops: FactoredOps, build: MomentMatchingFilter
) -> tuple[SwitchingSmoothed, Float[Array, "T R R"], Scalar]:
    """Filter and smooth. Also return log P(s[t] = i | s[t+1] = j, y) and the log-likelihood."""
    forward_pass = build(graph, ops)
    log_likelihood, _, filtered = recursion.run_forward(
        forward_pass, graph, lambda _, step: step.filtered
    )
    # Row t already holds the transition to step t + 1. Shift the emission and the data likewise.
    varying = {
        path: field if parse_path(path).is_transition else jnp.concatenate([field[1:], field[-1:]])
        for path, field in forward_pass.varying.items()
    }
    last_states = jax.tree.map(lambda leaf: leaf[-1], filtered.states)
    last_covs = ops.compute_covariance(last_states)
    last_moments = _SmoothedMoments(last_states.mean, last_covs, jnp.zeros_like(last_covs))
    _, results = recursion.scan_steps(
        functools.partial(_run_backward_step, ops, forward_pass.fixed),
        _SmootherCarry(jnp.exp(filtered.log_probs[-1]), last_moments, last_states),
        _SmootherInputs(varying, filtered, graph.count_remaining()),
        reverse=True,
    )
    return *results, log_likelihood


@recursion.compile_algorithm
def smooth(
    graph: Graph, ops: FactoredOps, build: MomentMatchingFilter
) -> tuple[SwitchingSmoothed, Scalar]:
    """Compute each step's smoothed distribution, and the log-likelihood."""
    smoothed, _, log_likelihood = _run_passes(graph, ops, build)
    return smoothed._replace(cross_cov=smoothed.cross_cov[:-1]), log_likelihood


@recursion.compile_algorithm
def sample_regimes(
    graph: Graph, ops: FactoredOps, gumbel: Float[Array, "T R"], build: MomentMatchingFilter
) -> tuple[Int[Array, "T"], Scalar]:
    """Draw a path from the smoother's backward Markov chain. Also return the log-likelihood.

    Each regime is drawn by the Gumbel-max trick, from the standard Gumbel noise `gumbel`.
    """
    smoothed, log_backward_probs, log_likelihood = _run_passes(graph, ops, build)
    has_later_data = graph.count_remaining() > 1
    scores = gumbel + jnp.where(has_later_data[:, None], 0, log_space.safe_log(smoothed.probs))
    transitions = {"chain.next": log_backward_probs}
    regimes = forward_backward.backtrack({}, transitions, scores, has_later_data)
    return forward_backward.simulate_after_data(graph, regimes, gumbel), log_likelihood
