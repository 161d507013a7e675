"""The GPB2 and IMM filters, which keep one Gaussian per regime by moment matching.

Let w[i] and N[i] be the filtered probability and Gaussian of regime i at step t - 1, and P[i, j]
the transition probability. `merge` gives the Gaussian with the mean and covariance of a mixture,
and L is the density of y[t] that a Kalman update returns.

GPB2 (Kim, 1994) merges after the update, so it takes a Kalman step for each pair of regimes::

    N[i, j], L[i, j] = update_j(predict_j(N[i]), y[t])
    w[i, j]          = w[i] P[i, j] L[i, j]
    N'[j]            = merge_i(w[i, j], N[i, j]),    w'[j] = sum_i w[i, j]

IMM (Blom and Bar-Shalom, 1988) merges before the prediction, so it takes one for each regime::

    M[j]        = merge_i(w[i] P[i, j], N[i])
    N'[j], L[j] = update_j(predict_j(M[j]), y[t]),   w'[j] = L[j] sum_i w[i] P[i, j]

In both, sum_j w'[j] approximates p(y[t] | y[:t]) and normalises w'. Predicted Gaussians have the
batch axes (previous regime, regime), of which the first has length 1 in IMM.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.inference import gaussian_ops, probes, recursion
from jaxlds.inference.gaussian_ops import FactoredOps, StateEstimate
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.kalman import update
from jaxlds.inference.recursion import Recursion
from jaxlds.linalg import log_space, matrices
from jaxlds.linalg.quantiles import GaussianMixture
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, Scalar, Tree


class PredictedMixture(NamedTuple):
    """The filter's carry: the distribution of the regimes and the state, given y[:t]."""

    log_probs: Float[Array, "#R R"]
    states: StateEstimate  # With the batch axes of `log_probs`.


class FilteredMixture(NamedTuple):
    """The distribution of the regime and the state, given y[:t+1]."""

    log_probs: Float[Array, "R"]
    states: StateEstimate  # With the batch axis (R,).


class SwitchingStep(NamedTuple):
    """What one step of the filter offers for recording."""

    fields: Fields  # After `add_previous_regime_axis`.
    filtered: FilteredMixture


class SwitchingFiltered(NamedTuple):
    """The results of `filter` at one step. A whole pass stacks them along a leading axis T."""

    mean: Float[Array, "*T n"]
    cov: Float[Array, "*T n n"]
    probs: Float[Array, "*T R"]
    mixture: GaussianMixture | None
    stream_state: Fields | None


class SwitchingPredicted(NamedTuple):
    """The results of `predict` at one step. A whole pass stacks them along a leading axis T."""

    moments: tuple[Array, Array, Array, Array]  # The mean and covariance of y, then of the state.
    probs: Float[Array, "*T R"]
    mixtures: tuple[GaussianMixture | None, GaussianMixture | None]  # Of y, and of the state.


def insert_axis(tree: Tree, axis: int) -> Tree:
    """Insert an axis of length 1 at `axis` in every array of `tree`."""
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), tree)


def add_previous_regime_axis(fields: Fields) -> Fields:
    """Give the fields the batch axes (1, V). Scalars and the chain's fields have no batch axis."""
    return {
        path: field
        if parse_path(path).block == "chain" or not field.ndim
        else insert_axis(field, -2)
        for path, field in fields.items()
    }


def merge_components(
    probs: Float[Array, "*batch"], means: Float[Array, "n ..."], covs: Float[Array, "n n ..."]
) -> tuple[Float[Array, "n"], Float[Array, "n n"]]:
    """Compute the mean and covariance of the mixture over all batch axes."""

    def move_batch_first(array: Array) -> Array:
        core_shape = array.shape[: array.ndim - probs.ndim]
        flat = jnp.broadcast_to(array, core_shape + probs.shape).reshape(*core_shape, -1)
        return jnp.moveaxis(flat, -1, 0)

    return log_space.compute_mixture_moments(*map(move_batch_first, (probs, means, covs)))


def build_mixture(
    probs: Float[Array, "*batch"], means: Float[Array, "n ..."], covs: Float[Array, "n n ..."]
) -> GaussianMixture | None:
    """Build each coordinate's mixture over all batch axes, or None if it has one component."""
    if probs.size == 1:
        return None

    def flatten_batch(array: Array) -> Array:
        return jnp.broadcast_to(array, (len(array), *probs.shape)).reshape(len(array), -1)

    return GaussianMixture(*map(flatten_batch, (probs[None], means, matrices.get_diagonal(covs))))


def _compute_probe_term(
    ops: FactoredOps, fields: Fields, block: str, parents: StateEstimate
) -> Float[Array, "..."] | float:
    if not probes.has_probes(fields):
        return 0
    return probes.compute_probe_term(fields, block, parents.mean, ops.compute_covariance(parents))


@dataclasses.dataclass(frozen=True)
class MomentMatchingFilter:
    """Builds the `Recursion` of GPB2 or IMM. It is hashable, so it can be a kernel's option."""

    merges_after_update: bool  # True for GPB2, and False for IMM.

    def __call__(self, graph: Graph, ops: FactoredOps) -> Recursion:
        graph = gaussian_ops.add_noise_factors(graph).shift_transitions()
        log_probs = graph.fixed["chain.first"] + probes.compute_probe_term(graph.fixed, "initial")
        previous_count = len(log_probs) if self.merges_after_update else 1
        batch_shape = (previous_count, *log_probs.shape)
        states = gaussian_ops.get_initial_state(ops, graph.fixed)
        # The first step has no previous regime, so equal copies fill that axis.
        initial = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf[..., None, :], leaf.shape[:-1] + batch_shape),
            PredictedMixture(log_probs - math.log(previous_count), states),
        )
        step = functools.partial(self._run_step, ops)
        return Recursion(graph.fixed, graph.varying, initial, graph.compute_nan_flag(), step)

    def _run_step(
        self, ops: FactoredOps, fields: Fields, predicted: PredictedMixture
    ) -> tuple[PredictedMixture, Scalar, SwitchingStep]:
        fields = add_previous_regime_axis(fields)
        filtered, log_density = self._update(ops, fields, predicted)
        next_predicted = self._predict(ops, fields, filtered, predicted.states)
        # After an observation that is impossible in every regime, no regime has a probability.
        log_probs = jnp.where(log_density < log_space.LOG_ZERO / 10, jnp.nan, filtered.log_probs)
        step = SwitchingStep(fields, filtered._replace(log_probs=log_probs))
        return next_predicted, log_density, step

    def _update(
        self, ops: FactoredOps, fields: Fields, predicted: PredictedMixture
    ) -> tuple[FilteredMixture, Scalar]:
        """Condition on y[t]. Also return log p(y[t] | y[:t])."""
        emission = gaussian_ops.get_affine_block(fields, "emission")
        updated, log_densities = ops.update(
            predicted.states, emission, fields["y"], fields["observed_mask"]
        )
        log_weights = (
            predicted.log_probs
            + log_densities
            + _compute_probe_term(ops, fields, "emission", updated)
        )
        if self.merges_after_update:
            _, previous_probs, log_weights = log_space.normalise(log_weights)
            states = ops.match_moments(updated, previous_probs)
        else:
            log_weights, states = jax.tree.map(lambda leaf: leaf[..., 0, :], (log_weights, updated))
        log_probs, _, log_density = log_space.normalise(log_weights)
        return FilteredMixture(log_probs, states), log_density

    def _predict(
        self, ops: FactoredOps, fields: Fields, filtered: FilteredMixture, template: StateEstimate
    ) -> PredictedMixture:
        """Advance to the next step. The states are broadcast to the shapes of `template`."""
        log_probs = filtered.log_probs[:, None] + fields["chain.next"]
        parents = insert_axis(filtered.states, -1)
        if not self.merges_after_update:
            _, previous_probs, log_probs = log_space.normalise(log_probs)
            log_probs = log_probs[None]
            parents = insert_axis(ops.match_moments(parents, previous_probs), -2)
        states = ops.predict(parents, gaussian_ops.get_affine_block(fields, "dynamics"))
        states = jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), states, template)
        log_probs = log_probs + _compute_probe_term(ops, fields, "dynamics", parents)
        return PredictedMixture(log_probs, states)


GPB2_FILTER = MomentMatchingFilter(merges_after_update=True)
IMM_FILTER = MomentMatchingFilter(merges_after_update=False)


@recursion.compile_algorithm
def filter(
    graph: Graph, ops: FactoredOps, build: MomentMatchingFilter, keeps_stream_state: bool
) -> tuple[SwitchingFiltered, Scalar]:
    """Compute each step's filtered distribution, and the log-likelihood."""

    def record_step(_: PredictedMixture, step: SwitchingStep) -> SwitchingFiltered:
        log_probs, states = step.filtered
        probs, covs = jnp.exp(log_probs), ops.compute_covariance(states)
        stream_state = None
        if keeps_stream_state:
            assert isinstance(states, update.GaussianState)  # A stream has no derivatives.
            stream_state = update.to_stream_fields(states) | {"chain.first": log_probs}
        mixture = build_mixture(probs, states.mean, covs)
        mean, cov = merge_components(probs, states.mean, covs)
        return SwitchingFiltered(mean, cov, probs, mixture, stream_state)

    log_likelihood, _, filtered = recursion.run_forward(build(graph, ops), graph, record_step)
    return filtered, log_likelihood


@recursion.compile_algorithm
def predict(
    graph: Graph, ops: FactoredOps, build: MomentMatchingFilter
) -> tuple[SwitchingPredicted, Scalar]:
    """Compute each step's one-step prediction, and the log-likelihood."""

    def record_step(predicted: PredictedMixture, step: SwitchingStep) -> SwitchingPredicted:
        probs = jnp.exp(predicted.log_probs)
        emission = gaussian_ops.get_affine_block(step.fields, "emission")
        y_means, y_covs, means, covs = gaussian_ops.predict_moments(ops, predicted.states, emission)
        mixtures = build_mixture(probs, y_means, y_covs), build_mixture(probs, means, covs)
        moments = *merge_components(probs, y_means, y_covs), *merge_components(probs, means, covs)
        return SwitchingPredicted(moments, probs.sum(0), mixtures)

    log_likelihood, _, predictions = recursion.run_forward(build(graph, ops), graph, record_step)
    return predictions, log_likelihood
