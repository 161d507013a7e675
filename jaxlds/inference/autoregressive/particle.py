"""The method that replaces `Particle` for an autoregressive HMM.

Each particle draws its regimes from the chain, and integrates out the missing lags with the Kalman
filter of `lags`, whose density of y[t] is the incremental weight. Unlike `histories`, this merges
nothing, so it converges to the exact posterior after a gap of any length.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxlds.inference import densities, method
from jaxlds.inference.autoregressive import gaps, lags
from jaxlds.inference.autoregressive.gaps import Gaps
from jaxlds.inference.autoregressive.lags import LagMoments
from jaxlds.inference.gaussian_ops import FactoredOps
from jaxlds.inference.graph import Fields, Graph, Inputs, Observations
from jaxlds.inference.method import LatentPath, StreamState, StreamUpdate
from jaxlds.inference.particle import summaries
from jaxlds.inference.particle.filtering import ParticleStep
from jaxlds.inference.particle.method import Particle
from jaxlds.inference.particle.proposals import (
    BootstrapProposal,
    Particles,
    flatten_regime_axis,
    select_regime_fields,
)
from jaxlds.inference.statistics import Statistics, StatisticsRequest
from jaxlds.linalg import histogram
from jaxlds.linalg.quantiles import GaussianMixture
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.graph_model import GraphLayout, flatten_for_graph
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Predicted, Regimes, Smoothed
from jaxlds.typing import Array, BoolScalar, IntScalar, KeyArray, Scalar, Tree


def _filter_lags(
    layout: GraphLayout, fields: Fields, regimes: Int[Array, "P"], previous: LagMoments | None
) -> tuple[LagMoments, Float[Array, "P"]]:
    """Take each particle's Kalman step. Return its next lags and its log-density of y[t]."""
    if previous is None:
        previous = LagMoments.create_zeros(len(fields["emission.lags"]), regimes.shape, fields["y"])
    particle_fields = select_regime_fields(fields, regimes)
    joint = lags.predict_joint(layout, particle_fields, previous)
    updated, log_densities = lags.update_lags(particle_fields, joint)
    is_frozen = fields["chain.is_frozen"] > 0
    updated = jax.tree.map(lambda old, new: jnp.where(is_frozen, old, new), previous, updated)
    return updated, log_densities


@dataclasses.dataclass(frozen=True)
class _LagProposal(BootstrapProposal):
    """Draws the regimes from the chain. A particle's state is the `LagMoments` of its lags."""

    def propagate(
        self, key: KeyArray, fields: Fields, parents: Particles | None
    ) -> tuple[Particles, Float[Array, "P"]]:
        regime_key, _ = jax.random.split(key)  # The base class draws regimes with this key too.
        regimes, score_terms = self._sample_regimes(regime_key, fields, parents)
        previous = None if parents is None else parents.state
        moments, log_densities = _filter_lags(self.layout, fields, regimes, previous)
        return Particles(regimes, moments), log_densities + score_terms

    def compute_transition_log_prob(
        self, fields: Fields, parents: Particles, children: Particles
    ) -> tuple[Float[Array, "P"], Bool[Array, "P"]]:
        """Let a path change its parent only where the later data depend on no missing lag."""
        log_probs, is_feasible = super().compute_transition_log_prob(fields, parents, children)
        return log_probs, is_feasible & (fields["emission.has_lags"] > 0)

    def sample_given_children(
        self,
        key: KeyArray,
        fields: Fields,
        particles: Particles,
        children: Particles,
        has_later_data: BoolScalar,
    ) -> Particles:
        """Keep only the regimes, since the lags stay integrated out."""
        return Particles(particles.regimes, None)

    def create_placeholders(self, particles: Particles) -> Particles:
        return Particles(particles.regimes, None)


class _LagPredictionRecord(NamedTuple):
    """What `predict` keeps of each step."""

    moments: tuple[Array, Array]  # The mean and covariance of y.
    probs: Float[Array, "*T K"]
    mixture: GaussianMixture
    ess: Float[Array, "*T"]


def _record_predicted(proposal: BootstrapProposal, step: ParticleStep) -> _LagPredictionRecord:
    """Mix the predictions for each parent and each regime that may follow: batch axes (R, P)."""
    layout, fields, parents = proposal.layout, step.fields, step.parents
    log_transitions = jnp.where(step.is_first, fields["chain.first"], fields["chain.next"])
    pair_probs = jnp.exp(step.parent_log_weights + log_transitions[parents.regimes].T)
    pair_fields = jax.tree.map(lambda field: field[..., None], fields)
    parent_lags = jax.tree.map(lambda moment: moment[..., None, :], parents.state)
    predicted = lags.predict_joint(layout, pair_fields, parent_lags).take(slice(len(fields["y"])))
    means, covs = (flatten_regime_axis(moment, pair_probs.shape) for moment in predicted)
    probs, is_active = pair_probs.ravel(), fields["emission.is_active"] > 0
    mean, cov = summaries.compute_moments(probs, means, covs)
    return _LagPredictionRecord(
        (jnp.where(is_active, mean, jnp.nan), jnp.where(is_active, cov, jnp.nan)),
        pair_probs.reshape(layout.regime_shape[0], -1).sum(1),
        histogram.summarise_mixture(probs, means, covs),
        step.ess,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AutoregressiveParticle(Particle):
    """Filters the lags in each particle if any observation lacks one, and in a stream."""

    known_gaps: Gaps = dataclasses.field(default=Gaps.UNKNOWN, metadata={"static": True})

    def for_stream(self) -> method.Method:
        return dataclasses.replace(self, known_gaps=Gaps.UNKNOWN)

    def log_likelihood(self, model: Model, y: Observations, inputs: Inputs) -> Scalar:
        return self._dispatch_on_gaps(
            flatten_for_graph(model, y, inputs),
            y,
            lambda variant: Particle.log_likelihood(variant, model, y, inputs),
        )

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Filtered | Regimes:
        if after is not None:
            return super().filter(model, y, inputs, after)
        return self._dispatch_on_gaps(
            flatten_for_graph(model, y, inputs),
            y,
            lambda variant: Particle.filter(variant, model, y, inputs),
        )

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Smoothed | Regimes:
        return self._dispatch_on_gaps(
            flatten_for_graph(model, y, inputs),
            y,
            lambda variant: Particle.smooth(variant, model, y, inputs),
        )

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[LatentPath, Scalar]:
        return self._dispatch_on_gaps(
            flatten_for_graph(model, y, inputs),
            y,
            lambda variant: Particle.sample_posterior(variant, key, model, y, inputs),
        )

    def compute_statistics(
        self, model: FlatModel, y: Observations, inputs: Inputs, request: StatisticsRequest
    ) -> tuple[Statistics, IntScalar]:
        return self._dispatch_on_gaps(
            model,
            y,
            lambda variant: Particle.compute_statistics(variant, model, y, inputs, request),
        )

    def update(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState, row: IntScalar
    ) -> StreamUpdate:
        update = super().update(model, y, inputs, after, row)
        lag_count = flatten_for_graph(model, y, inputs).structure.lag_count
        run_lengths = gaps.count_run_lengths(y, lag_count, after)
        return update._replace(state=update.state | {gaps.RUN_LENGTH_KEY: run_lengths[row + 1]})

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
        log_likelihood, records, _ = self._run_filter(graph, _record_predicted, after)
        moments, probs, mixture, ess = records
        return method.build_predicted(
            moments, log_likelihood, start, rows, self.KIND, (mixture, None), probs=probs, ess=ess
        )

    def _dispatch_on_gaps(
        self, model: FlatModel, y: Observations, run: Callable[[Particle], Tree]
    ) -> Tree:
        """Call `run` with this method if an observation lacks a lag, and else with `Particle`."""
        base = Particle(self.key, self.num_particles, self.ess_threshold, self.proposal)
        return gaps.dispatch_on_gaps(
            self.known_gaps, y, model.structure.lag_count, lambda: run(self), lambda: run(base)
        )

    def _build_proposal(
        self, graph: Graph, ops_type: type[FactoredOps] = FactoredOps
    ) -> BootstrapProposal:
        return _LagProposal(graph.layout, int(self.num_particles), ops_type(graph.tolerances))

    def _extend_graph(self, graph: Graph, y: Observations, after: StreamState = None) -> Graph:
        return gaps.restore_observations(graph, y, after)

    def _compute_path_log_densities(
        self, graph: Graph, paths: Particles
    ) -> tuple[Float[Array, "I"], None]:
        """Compute log p(regimes, y) for each path, by filtering its lags again."""
        graph, observed_length = gaps.skip_lags_after_data(graph), graph.count_observed_length()

        def add_step(
            parents: Particles, inputs: tuple[Array, Fields, Array]
        ) -> tuple[Particles, Array]:
            t, varying, regimes = inputs
            fields = densities.mask_missing(graph.fixed | varying)
            log_transitions = jnp.where(t == 0, fields["chain.first"], fields["chain.next"])
            moments, log_densities = _filter_lags(graph.layout, fields, regimes, parents.state)
            log_probs = log_densities + log_transitions[parents.regimes, regimes]
            return Particles(regimes, moments), jnp.where(t < observed_length, log_probs, 0)

        first_regimes, lag_size = paths.regimes[0], graph.varying["emission.lags"].shape[1]
        _, log_probs = lax.scan(
            jax.checkpoint(add_step, prevent_cse=False),
            Particles(
                first_regimes, LagMoments.create_zeros(lag_size, first_regimes.shape, graph.y)
            ),
            (jnp.arange(len(graph.y), dtype=jnp.int32), graph.varying, paths.regimes),
        )
        return log_probs.sum(0), None
