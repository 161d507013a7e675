"""The particle filter: sequential importance sampling with adaptive resampling.

With normalised weights W, each step does the following (Doucet and Johansen, 2009)::

    1. If ess = 1 / sum_i W[i]^2 is below the threshold, resample, and set W[i] = 1 / P.
    2. Draw each particle from the proposal, which gives its incremental weight w[i].
    3. Estimate p(y[t] | y[:t]) by Z = sum_i W[i] w[i], and set W[i] = W[i] w[i] / Z.

The product of the Z is an unbiased estimate of the likelihood. A resampled particle keeps the
derivative of its ancestor's log-weight, which makes gradients consistent (Scibior and Wood, 2021).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxlds.backend import straight_through
from jaxlds.inference import densities
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.particle import resampling
from jaxlds.inference.particle.proposals import BootstrapProposal, Particles, create_score_term
from jaxlds.linalg import angles, log_space, summation
from jaxlds.typing import Array, BoolScalar, IntScalar, KeyArray, PyTree, Scalar, Tree

# The last "particles", their normalised "log_probs", and their "step_index" in the stream.
ParticleStreamState: TypeAlias = dict[str, PyTree]


class ParticleStep(NamedTuple):
    """What one step of the filter offers for recording."""

    key: KeyArray  # For the recorder's own draws. The filter does not use it.
    fields: Fields
    is_first: BoolScalar
    ancestors: Int[Array, "P"]  # The index of each parent among the previous step's particles.
    parents: Particles
    parent_log_weights: Float[Array, "P"]  # Normalised.
    particles: Particles
    # `particles` with each angle on one branch, so that moments are weighted sums.
    aligned_particles: Particles
    probs: Float[Array, "P"]
    ess: Scalar  # Zero if every weight was zero.


class _Weights(NamedTuple):
    """Normalised weights, and their effective sample size."""

    log_probs: Float[Array, "P"]
    probs: Float[Array, "P"]
    ess: Scalar


class _FilterCarry(NamedTuple):
    particles: Particles
    weights: _Weights
    log_likelihood: Scalar
    compensation: Scalar  # The rounding error of the sum in `log_likelihood`.


def call_with_parents(
    is_first: BoolScalar, function: Callable[[Particles | None], Tree], parents: Particles
) -> Tree:
    """Call `function` with `parents`, or with None at the first step."""
    return lax.cond(is_first, lambda: function(None), lambda: function(parents))


def _normalise_weights(log_weights: Float[Array, "P"]) -> tuple[_Weights, Scalar, BoolScalar]:
    """Return the weights, the log of their sum, and whether all were zero.

    If all were zero they become equal, so that the filter can continue.
    """
    log_weights = jnp.maximum(log_weights, log_space.LOG_ZERO)
    max_log_weight = lax.stop_gradient(log_weights).max()
    is_degenerate = max_log_weight < log_space.LOG_ZERO / 10
    log_weights = jnp.where(is_degenerate, 0, log_weights - max_log_weight)
    weights = jnp.exp(log_weights)
    total = weights.sum()
    log_probs, probs = log_weights - jnp.log(total), weights / total
    ess = jnp.where(is_degenerate, len(probs), 1 / (probs * probs).sum())
    return _Weights(log_probs, probs, ess), max_log_weight + jnp.log(total), is_degenerate


class ParticleFilter:
    """One pass of the filter over `graph`.

    Args:
        key: Each step derives its keys from this one and its index in the whole stream.
        graph: The sequence, with the fields that `proposal` reads.
        proposal: Draws and weights the particles.
        ess_threshold: As in `Particle`.
        after: The state of a stream, whose particles become those of step 0.
        stop: If given, the particles are frozen from this step on.
    """

    def __init__(
        self,
        key: KeyArray,
        graph: Graph,
        proposal: BootstrapProposal,
        ess_threshold: float,
        after: ParticleStreamState | None = None,
        stop: IntScalar | None = None,
    ) -> None:
        self.key, self.graph, self.proposal = key, graph, proposal
        self.ess_threshold, self.after, self.stop = ess_threshold, after, stop
        # Later steps are neither resampled nor weighted.
        self.weighted_length = graph.count_observed_length()
        if stop is not None:
            self.weighted_length = jnp.maximum(self.weighted_length, stop)
        if after is not None:  # Step 0 restores the stream's weights.
            self.weighted_length = jnp.maximum(self.weighted_length, 1)
        self.step_offset = 0 if after is None else after["step_index"]
        count = proposal.particle_count
        self.uniform_log_probs = jnp.full(count, -math.log(count), graph.y.dtype)

    def run(
        self, record_step: Callable[[ParticleStep], Tree]
    ) -> tuple[Scalar, Tree, ParticleStreamState]:
        """Return the log-likelihood, the stacked `record_step(step)`, and the last stream state."""

        def scan_step(
            carry: _FilterCarry, inputs: tuple[Array, Fields]
        ) -> tuple[_FilterCarry, Tree]:
            carry, step = self._run_step(carry, *inputs)
            return carry, record_step(step)

        length = len(self.graph.y)
        last, records = lax.scan(
            jax.checkpoint(scan_step, prevent_cse=False),
            self._create_initial_carry(),
            (jnp.arange(length, dtype=jnp.int32), self.graph.varying),
        )
        step_count = length if self.stop is None else self.stop.astype(jnp.int32)
        stream_state = {
            "log_probs": last.weights.log_probs,
            "particles": last.particles,
            "step_index": jnp.asarray(self.step_offset + step_count - 1, jnp.int32),
        }
        return log_space.restore_infinity(last.log_likelihood), records, stream_state

    def _create_initial_carry(self) -> _FilterCarry:
        """Create equally weighted placeholders, with the shapes of the proposal's particles."""
        first_row = jax.tree.map(lambda field: field[0], self.graph.varying)
        fields = densities.mask_missing(self.graph.fixed | first_row)
        shapes, _ = jax.eval_shape(lambda: self.proposal.propagate(self.key, fields, None))
        ones = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), shapes)
        log_probs, zero = self.uniform_log_probs, jnp.zeros((), self.graph.y.dtype)
        weights = _Weights(log_probs, jnp.exp(log_probs), zero + self.proposal.particle_count)
        return _FilterCarry(ones._replace(regimes=0 * ones.regimes), weights, zero, zero)

    def _select_parents(
        self, key: KeyArray, previous: _FilterCarry, may_resample: BoolScalar
    ) -> tuple[Int[Array, "P"], Particles, Float[Array, "P"]]:
        """Resample if needed. Return the ancestors' indices, particles and log-weights."""
        count, threshold = self.proposal.particle_count, self.ess_threshold
        particles, weights = previous.particles, previous.weights

        def resample() -> tuple[Array, Particles, Array]:
            ancestors = resampling.resample_systematic(key, lax.stop_gradient(weights.probs), count)
            score_terms = create_score_term(weights.log_probs[ancestors])
            return ancestors, particles.take(ancestors), self.uniform_log_probs + score_terms

        def keep_particles() -> tuple[Array, Particles, Array]:
            return jnp.arange(count, dtype=jnp.int32), particles, weights.log_probs

        is_needed = (weights.ess < threshold * count) | (threshold >= 1)
        return lax.cond(may_resample & is_needed, resample, keep_particles)

    def _run_step(
        self, previous: _FilterCarry, t: IntScalar, varying: Fields
    ) -> tuple[_FilterCarry, ParticleStep]:
        fields = densities.mask_missing(self.graph.fixed | varying)
        is_weighted = t < self.weighted_length
        step_key = jax.random.fold_in(self.key, self.step_offset + t)
        resample_key, proposal_key, record_key = jax.random.split(step_key, 3)
        ancestors, parents, parent_log_weights = self._select_parents(
            resample_key, previous, (t > 0) & is_weighted
        )

        def propagate(parents: Particles | None) -> tuple[Particles, Array]:
            if parents is None and self.after is not None:
                return self.after["particles"], self.after["log_probs"] - self.uniform_log_probs
            return self.proposal.propagate(proposal_key, fields, parents)

        particles, increments = call_with_parents(t == 0, propagate, parents)
        if (stop := self.stop) is not None:
            particles = jax.tree.map(
                lambda new, old: jnp.where(t < stop, new, old), particles, previous.particles
            )
        # After the data the increments are set to zero, but forecasts need their score terms.
        score_terms = straight_through(0 * self.uniform_log_probs, increments)
        weights, log_density, is_degenerate = _normalise_weights(
            parent_log_weights + jnp.where(is_weighted, increments, score_terms)
        )
        log_likelihood, compensation = summation.add_compensated(
            previous.log_likelihood, previous.compensation, jnp.where(is_weighted, log_density, 0)
        )
        aligned_state = particles.state
        if angle_indices := self.graph.layout.get_angle_indices("dynamics"):
            aligned_state = angles.align_samples(aligned_state, weights.probs, angle_indices)
        step = ParticleStep(
            key=record_key,
            fields=fields,
            is_first=t == 0,
            ancestors=ancestors,
            parents=parents,
            parent_log_weights=parent_log_weights,
            particles=particles,
            aligned_particles=particles._replace(state=aligned_state),
            probs=weights.probs,
            ess=jnp.where(is_degenerate, 0, weights.ess),
        )
        return _FilterCarry(particles, weights, log_likelihood, compensation), step
