"""Draw paths from the smoothing distribution by backward simulation, and evaluate their density.

Given a path's particle at step t + 1, its particle at step t has the distribution (Godsill, Doucet
and West, 2004)::

    P(i) proportional to W[t, i] f(x[t+1] | x[t, i])

An exact draw costs O(P) per path. So each path starts from its ancestor in the filter, and takes a
few Metropolis steps with uniform candidates (Bunch and Godsill, 2013), at a cost of O(1). The axis
I counts the paths.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxlds.inference import densities, probes
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.particle import resampling
from jaxlds.inference.particle.filtering import ParticleFilter, ParticleStep, call_with_parents
from jaxlds.inference.particle.proposals import (
    BootstrapProposal,
    Particles,
    compute_emission_log_prob,
    create_score_term,
    select_regime_fields,
)
from jaxlds.linalg import angles
from jaxlds.models.graph_model import GraphLayout
from jaxlds.typing import Array, BoolScalar, IntScalar, KeyArray, Scalar

# Folded into the filter's key. No step has this index, so the backward draws are independent.
_BACKWARD_KEY_INDEX = 2**31 - 1


class SmoothedPaths(NamedTuple):
    """Equally weighted paths, with the results of the filter that they come from."""

    paths: Particles  # With the regimes (T, I) and the states (T, n, I).
    log_likelihood: Scalar
    ess: Float[Array, "T"]


class _Transition(NamedTuple):
    """How the filter arrived at a step."""

    varying: Fields
    ancestors: Int[Array, "*T P"]
    parent_log_weights: Float[Array, "*T P"]


class _BackwardCarry(NamedTuple):
    """The paths at step t + 1."""

    indices: Int[Array, "I"]  # Among that step's particles.
    children: Particles
    transition: _Transition  # From step t to step t + 1.


def _resample_parents(
    keys: KeyArray,
    proposal: BootstrapProposal,
    fields: Fields,
    particles: Particles,
    later: _BackwardCarry,
    has_later_data: BoolScalar,
) -> Int[Array, "I"]:
    """Take a Metropolis step for each key. Return each path's index among `particles`."""
    _, ancestors, parent_log_weights = later.transition
    path_count, particle_count = len(later.indices), proposal.particle_count
    # The candidates are evenly spaced with one random shift, so that each is uniform.
    offsets = jnp.arange(path_count, dtype=jnp.int32) * (particle_count // path_count)

    def compute_log_target(indices: Array) -> tuple[Array, Array]:
        log_probs, is_feasible = proposal.compute_transition_log_prob(
            fields, particles.take(ancestors[indices]), later.children
        )
        return parent_log_weights[indices] + log_probs, is_feasible

    def run_metropolis_step(
        current: tuple[Array, Array], key: KeyArray
    ) -> tuple[tuple[Array, Array], None]:
        indices, log_target = current
        uniforms = jax.random.uniform(key, (path_count + 1,), parent_log_weights.dtype)
        candidates = (offsets + (uniforms[-1] * particle_count).astype(jnp.int32)) % particle_count
        candidate_log_target, is_feasible = compute_log_target(candidates)
        is_accepted = (
            has_later_data
            & is_feasible
            & (jnp.log(uniforms[:-1]) < candidate_log_target - log_target)
        )
        indices = jnp.where(is_accepted, candidates, indices)
        return (indices, jnp.where(is_accepted, candidate_log_target, log_target)), None

    log_target, _ = compute_log_target(later.indices)
    (indices, _), _ = lax.scan(run_metropolis_step, (later.indices, log_target), keys)
    return ancestors[indices]


def sample_paths(
    key: KeyArray,
    graph: Graph,
    proposal: BootstrapProposal,
    ess_threshold: float,
    path_count: int,
    metropolis_step_count: int,
) -> SmoothedPaths:
    """Run the filter, and draw `path_count` paths backward through its particles."""
    observed_length = graph.count_observed_length()

    def record_step(step: ParticleStep) -> tuple[Particles, Array, Array, Array, Array]:
        return step.particles, step.ancestors, step.parent_log_weights, step.probs, step.ess

    log_likelihood, records, _ = ParticleFilter(key, graph, proposal, ess_threshold).run(
        record_step
    )
    particles, ancestors, parent_log_weights, probs, ess = records
    transitions = _Transition(graph.varying, ancestors, parent_log_weights)
    last_key, backward_key = jax.random.split(jax.random.fold_in(key, _BACKWARD_KEY_INDEX))

    def run_backward_step(
        later: _BackwardCarry, inputs: tuple[Array, Particles, _Transition]
    ) -> tuple[_BackwardCarry, Particles]:
        t, particles, transition = inputs
        fields, has_later_data = graph.fixed | later.transition.varying, t + 1 < observed_length
        keys = jax.random.split(jax.random.fold_in(backward_key, t), metropolis_step_count + 1)
        indices = _resample_parents(keys[1:], proposal, fields, particles, later, has_later_data)
        draws = proposal.sample_given_children(
            keys[0], fields, particles.take(indices), later.children, has_later_data
        )
        return _BackwardCarry(indices, draws, transition), draws

    # The last step has no later data, so its children and their transition are placeholders.
    indices = resampling.resample_systematic(last_key, probs[-1], path_count)
    last_particles, last_transition = jax.tree.map(lambda leaf: leaf[-1], (particles, transitions))
    identity = jnp.arange(proposal.particle_count, dtype=jnp.int32)
    children = proposal.create_placeholders(last_particles.take(indices))
    _, paths = lax.scan(
        run_backward_step,
        _BackwardCarry(indices, children, last_transition._replace(ancestors=identity)),
        (jnp.arange(len(graph.y), dtype=jnp.int32), particles, transitions),
        reverse=True,
    )
    return SmoothedPaths(paths, log_likelihood, ess)


def _compute_prior_log_prob(
    layout: GraphLayout, path_fields: Fields, draws: Particles, parents: Particles | None
) -> tuple[Float[Array, "I"], Float[Array, "n I"] | None]:
    """Compute log f(draws | parents) plus the probes' terms, and the states with derivatives."""
    regimes, z = draws
    if parents is None:
        block, parent, log_probs = "initial", None, path_fields["chain.first"][regimes]
    else:
        block, parent = "dynamics", parents.state
        log_probs = path_fields["chain.next"][parents.regimes, regimes]
    if z is None:
        return log_probs, None
    log_probs += probes.compute_probe_term(path_fields, block, parent)
    if not layout.is_gaussian(block):
        return log_probs + densities.compute_log_prob(layout, path_fields, block, z, parent), z
    mean = densities.compute_mean(layout, path_fields, block, parent)
    if parents is not None and (angle_indices := layout.get_angle_indices("dynamics")):
        mean = mean + angles.round_to_period(z - mean, angle_indices)
    # In the directions without noise, z takes the derivatives of its mean. Its value is unchanged.
    is_noiseless = path_fields[f"{block}.scale"] == 0
    noiseless_residual = is_noiseless * densities.to_components(path_fields, block, z - mean)
    z = z - densities.from_components(path_fields, block, create_score_term(noiseless_residual))
    return log_probs + densities.compute_noise_log_prob(path_fields, block, z - mean), z


def compute_path_log_densities(
    graph: Graph, paths: Particles
) -> tuple[Float[Array, "I"], Float[Array, "T n I"] | None]:
    """Compute log p(path, y) for each path, plus the terms of any probes.

    Also return the paths' states. In the directions without noise, they have derivatives with
    respect to the parameters. At each step, the angles of all paths are on one branch.
    """
    layout, observed_length = graph.layout, graph.count_observed_length()
    angle_indices = layout.get_angle_indices("dynamics")

    def add_step(
        parents: Particles, inputs: tuple[IntScalar, Fields, Particles]
    ) -> tuple[Particles, tuple[Array, Array | None]]:
        t, varying, (regimes, z) = inputs
        fields = densities.mask_missing(graph.fixed | varying)
        path_fields = select_regime_fields(densities.marginalise_missing_channels(fields), regimes)
        if z is not None:  # States that overflow after the data must not make the derivatives NaN.
            z = jnp.where(jnp.isfinite(z) | (t < observed_length), z, 0)
        compute_prior = functools.partial(
            _compute_prior_log_prob, layout, path_fields, Particles(regimes, z)
        )
        log_probs, z = call_with_parents(t == 0, compute_prior, parents)
        log_probs += compute_emission_log_prob(layout, path_fields, z)
        emission_parent = path_fields.get("emission.lags", z)
        log_probs += probes.compute_probe_term(path_fields, "emission", emission_parent)
        aligned = None if z is None else angles.align_samples(z, 1 / len(regimes), angle_indices)
        return Particles(regimes, z), (jnp.where(t < observed_length, log_probs, 0), aligned)

    _, (log_probs, states) = lax.scan(
        jax.checkpoint(add_step, prevent_cse=False),
        jax.tree.map(lambda leaf: leaf[0], paths),
        (jnp.arange(len(graph.y), dtype=jnp.int32), graph.varying, paths),
    )
    return log_probs.sum(0), states
