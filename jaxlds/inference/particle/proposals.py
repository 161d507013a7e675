"""Proposals: how a particle filter draws the particles of a step, and how it weights them.

For the hidden variables x = (regime, state), the transition density f, the emission density g and
a proposal q, the incremental weight is (Doucet, Godsill and Andrieu, 2000)::

    f(x[t] | x[t-1]) g(y[t] | x[t]) / q(x[t] | x[t-1], y[t])

Gaussian draws are reparameterised, so derivatives pass through them. Any other draw, such as a
regime, adds a score term to its log-weight instead: see `create_score_term`.

`parents` is None at the first step. `particle_fields` are the result of `select_regime_fields`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxlds import backend
from jaxlds.backend import straight_through
from jaxlds.inference import densities, gaussian_ops, nonlinear
from jaxlds.inference.gaussian_ops import FactoredOps, GaussianNoise, StateEstimate
from jaxlds.inference.graph import Fields
from jaxlds.inference.particle import resampling
from jaxlds.linalg import angles, log_space, matrices, random_draws, semidefinite
from jaxlds.models.blocks import Density, Linear, Nonlinear
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, BoolScalar, KeyArray, PyTree

# (key, particle_fields, block, parent states) -> (states, log-weights)
_StateSampler = Callable[[KeyArray, Fields, str, Array | None], tuple[Array | None, Array | float]]


class Particles(NamedTuple):
    """The particles of one step, without their weights."""

    regimes: Int[Array, "... P"]  # Joint regimes.
    # Draws (n, P); a Gaussian for each particle if the proposal integrates the states out; or None
    # if the model has no continuous state.
    state: PyTree

    def take(self, indices: Int[Array, "count"]) -> "Particles":
        """Select the particles at `indices`, which must be in bounds."""
        return jax.tree.map(lambda leaf: _take_in_bounds(leaf, indices), self)


class ParticleMoments(NamedTuple):
    """The mean of each particle, and its covariance unless it is a point mass."""

    means: Float[Array, "size P"]
    covs: Float[Array, "size size #P"] | None


class ParticlePredictions(NamedTuple):
    """The predictive distribution of a step, as C components for each of P parents."""

    log_weights: Float[Array, "C P"]  # To be added to the parents' log-weights.
    regimes: Int[Array, "C*P"]
    y: ParticleMoments
    state: ParticleMoments


def create_score_term(log_prob: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return zero, with the derivatives of `log_prob`.

    Added to the log-weight of a draw, it gives the score-function estimator of the gradient.
    """
    return straight_through(jnp.zeros_like(log_prob), log_prob)


def _take_in_bounds(array: Array, indices: Int[Array, "count"]) -> Array:
    return array.at[..., indices].get(mode="promise_in_bounds")


def select_regime_fields(fields: Fields, regimes: Int[Array, "P"]) -> Fields:
    """Replace the batch axis V of each field by the value of each particle's regime.

    The chain's fields, and those that all regimes share, are unchanged.
    """

    def select_variants(array: Array) -> Array:
        return array if array.shape[-1] == 1 else _take_in_bounds(array, regimes)

    return {
        path: field if parse_path(path).block == "chain" else jax.tree.map(select_variants, field)
        for path, field in fields.items()
    }


def _get_regime_log_priors(
    fields: Fields, parents: Particles | None, count: int
) -> Float[Array, "R P"]:
    """Return the log-probability of each regime, given each parent's."""
    if parents is None:
        log_probs = fields["chain.first"][:, None]
        return jnp.broadcast_to(log_probs, (len(log_probs), count))
    return fields["chain.next"].T[:, parents.regimes]


def _select_regimes(
    array: Float[Array, "*core R P"], regimes: Int[Array, "P"]
) -> Float[Array, "*core P"]:
    return jnp.where(regimes == jnp.arange(array.shape[-2])[:, None], array, 0).sum(-2)


def _sample_gaussian(key: KeyArray, ops: FactoredOps, state: StateEstimate) -> Float[Array, "n P"]:
    upper, variances = ops.get_factor(state)
    noise = random_draws.sample_normal(key, state.mean.shape, state.mean.dtype)
    return state.mean + matrices.vecmat(noise * semidefinite.safe_sqrt(variances), upper)


@dataclasses.dataclass(frozen=True)
class BootstrapProposal:
    """Draws from the dynamics: q = f, so the weight is g (Gordon, Salmond and Smith, 1993).

    It is the base class of the other proposals.
    """

    layout: GraphLayout
    particle_count: int
    ops: FactoredOps

    # Whether it calls `ops.update`, whose derivatives need `DifferentiableOps`.
    USES_KALMAN_UPDATE: ClassVar[bool] = False
    # The types of dynamics and emission that it supports; None for all.
    BLOCK_TYPES: ClassVar[tuple[type, ...] | None] = None

    @staticmethod
    def get_density_blocks(emission_type: type, learning: bool) -> tuple[str, ...]:
        """Return the blocks whose density is evaluated, so that they must not be singular."""
        return ("emission",)

    def propagate(
        self, key: KeyArray, fields: Fields, parents: Particles | None
    ) -> tuple[Particles, Float[Array, "P"]]:
        """Draw the particles of a step. Also return their incremental log-weights."""
        return self._sample_particles(key, fields, parents, self._propose_states)

    def compute_state_moments(self, particles: Particles) -> ParticleMoments:
        """Compute the moments of each particle's state."""
        return ParticleMoments(particles.state, None)

    def predict(
        self,
        key: KeyArray,
        fields: Fields,
        parents: Particles | None,
        parent_log_weights: Float[Array, "P"],
    ) -> ParticlePredictions:
        """Predict the state and y of a step without using its observation."""
        layout = self.layout
        state_key, y_key = jax.random.split(key)
        probs = jnp.exp(parent_log_weights)
        (regimes, z), log_weights = self._sample_particles(
            state_key, fields, parents, self._sample_prior_states
        )
        particle_fields, y_covs = select_regime_fields(fields, regimes), None
        if layout.get_block_type("emission") is Density:  # It has no moments, so draw y.
            y = densities.sample_block(
                y_key, layout, particle_fields, "emission", z, self.particle_count
            )
            y = lax.stop_gradient(y)
            particle_fields["observed_mask"] = jnp.ones_like(particle_fields["observed_mask"])
            log_weights += create_score_term(
                densities.compute_log_prob(layout, particle_fields, "emission", y, z)
            )
        else:
            y, y_covs = densities.compute_emission_moments(layout, particle_fields, z)
        y = angles.align_samples(y, probs, layout.get_angle_indices("emission"))
        z = angles.align_samples(z, probs, layout.get_angle_indices("dynamics"))
        return ParticlePredictions(
            log_weights[None], regimes, ParticleMoments(y, y_covs), ParticleMoments(z, None)
        )

    def compute_transition_log_prob(
        self, fields: Fields, parents: Particles, children: Particles
    ) -> tuple[Float[Array, "P"], Bool[Array, "P"]]:
        """Compute log f(child | parent) for each pair, and whether the transition is feasible.

        The density omits the directions without noise. In a feasible transition, the child equals
        the prediction in those directions, up to rounding.
        """
        layout = self.layout
        log_probs = fields["chain.next"][parents.regimes, children.regimes]
        is_feasible = jnp.ones_like(log_probs, bool)
        if not layout.state_count:
            return log_probs, is_feasible
        child_fields, z = select_regime_fields(fields, children.regimes), children.state
        if layout.is_gaussian("dynamics"):
            mean = densities.compute_mean(layout, child_fields, "dynamics", parents.state)
            tolerance = self.ops.tolerances.roundoff * (abs(z) + abs(mean))
            residual = angles.wrap_difference(z - mean, layout.get_angle_indices("dynamics"))
            errors = densities.to_components(child_fields, "dynamics", residual)
            is_feasible = ((child_fields["dynamics.scale"] > 0) | (abs(errors) <= tolerance)).all(0)
        log_probs += densities.compute_log_prob(layout, child_fields, "dynamics", z, parents.state)
        return log_probs, is_feasible

    def sample_given_children(
        self,
        key: KeyArray,
        fields: Fields,
        particles: Particles,
        children: Particles,
        has_later_data: BoolScalar,
    ) -> Particles:
        """Draw any state that is integrated out, given the child's state if `has_later_data`."""
        return particles

    def create_placeholders(self, particles: Particles) -> Particles:
        """Return particles with the structure that `sample_given_children` gives."""
        return particles

    def _sample_particles(
        self, key: KeyArray, fields: Fields, parents: Particles | None, sample_states: _StateSampler
    ) -> tuple[Particles, Float[Array, "P"]]:
        """Draw the regimes from the chain, and then the states with `sample_states`."""
        has_regimes = self.layout.regime_count > 1
        regime_key, state_key = jax.random.split(key) if has_regimes else (key, key)
        regimes, score_terms = self._sample_regimes(regime_key, fields, parents)
        particle_fields = select_regime_fields(
            densities.marginalise_missing_channels(fields), regimes
        )
        block, parent = ("initial", None) if parents is None else ("dynamics", parents.state)
        z, log_weights = sample_states(state_key, particle_fields, block, parent)
        zeros = jnp.zeros(self.particle_count, fields["y"].dtype)
        return Particles(regimes, z), zeros + log_weights + score_terms

    def _sample_regimes(
        self, key: KeyArray, fields: Fields, parents: Particles | None
    ) -> tuple[Int[Array, "P"], Float[Array, "P"] | float]:
        """Draw the regimes from the chain. Also return their score terms."""
        if self.layout.regime_count == 1:
            return jnp.zeros(self.particle_count, jnp.int32), 0
        log_priors = _get_regime_log_priors(fields, parents, self.particle_count)
        uniforms = jax.random.uniform(key, (self.particle_count,), log_priors.dtype)
        regimes = resampling.sample_categorical(uniforms, jnp.exp(lax.stop_gradient(log_priors)))
        return regimes, create_score_term(_select_regimes(log_priors, regimes))

    def _sample_prior_states(
        self, key: KeyArray, particle_fields: Fields, block: str, parent: Array | None
    ) -> tuple[Float[Array, "n P"] | None, Float[Array, "P"] | float]:
        """Draw the states from `block`. Also return their score terms."""
        layout = self.layout
        if not layout.state_count:
            return None, 0
        z = densities.sample_block(key, layout, particle_fields, block, parent, self.particle_count)
        if layout.get_block_type(block) is not Density:
            return z, 0
        z = lax.stop_gradient(z)
        log_probs = densities.compute_log_prob(layout, particle_fields, block, z, parent)
        return z, create_score_term(log_probs)

    def _propose_states(
        self, key: KeyArray, particle_fields: Fields, block: str, parent: Array | None
    ) -> tuple[Float[Array, "n P"] | None, Float[Array, "#P"]]:
        """Draw the states from q. Also return their incremental log-weights."""
        z, score_terms = self._sample_prior_states(key, particle_fields, block, parent)
        return z, score_terms + compute_emission_log_prob(self.layout, particle_fields, z)


def compute_emission_log_prob(
    layout: GraphLayout, particle_fields: Fields, z: Float[Array, "n P"] | None
) -> Float[Array, "#P"]:
    """Compute log g(y | z). An autoregressive emission reads its lags in place of `z`."""
    parent = particle_fields.get("emission.lags", z)
    y = particle_fields["y"]
    return densities.compute_log_prob(layout, particle_fields, "emission", y, parent)


@dataclasses.dataclass(frozen=True)
class GuidedProposal(BootstrapProposal):
    """Draws each state given y[t], by a Kalman update (Doucet, Godsill and Andrieu, 2000).

    With g' the emission, linearised at the predicted state::

        q      = f(z[t] | z[t-1]) g'(y[t] | z[t]) / p'(y[t] | z[t-1])
        weight = p'(y[t] | z[t-1]) g(y[t] | z[t]) / g'(y[t] | z[t])

    For a `Linear` emission g' = g, and q is the locally optimal proposal for the state.
    """

    USES_KALMAN_UPDATE: ClassVar = True
    BLOCK_TYPES: ClassVar = (Linear, Nonlinear)

    @staticmethod
    def get_density_blocks(emission_type: type, learning: bool) -> tuple[str, ...]:
        return () if emission_type is Linear and not learning else ("emission",)

    def _propose_states(
        self, key: KeyArray, particle_fields: Fields, block: str, parent: Array | None
    ) -> tuple[Float[Array, "n P"], Float[Array, "#P"]]:
        layout, ops = self.layout, self.ops
        y, observed_mask = particle_fields["y"], particle_fields["observed_mask"]
        mean = densities.compute_mean(layout, particle_fields, block, parent)
        mean = jnp.broadcast_to(mean, (len(mean), self.particle_count))
        emission = nonlinear.linearize_block(layout, particle_fields, "emission", mean)
        emission = nonlinear.align_emission(layout, emission, mean, y)
        prior = ops.create_state(mean, GaussianNoise.from_fields(particle_fields, block))
        posterior, log_weights = ops.update(prior, emission, y, observed_mask)
        z = _sample_gaussian(key, ops, posterior)
        if layout.get_block_type("emission") is not Nonlinear:
            return z, log_weights
        residual = y - matrices.matvec(emission.weights, z) - emission.bias
        exact_log_probs = compute_emission_log_prob(layout, particle_fields, z)
        linearised_log_probs = densities.compute_noise_log_prob(
            particle_fields, "emission", residual, observed_mask
        )
        return z, log_weights + exact_log_probs - linearised_log_probs


@dataclasses.dataclass(frozen=True)
class UserProposal(BootstrapProposal):
    """Draws from the user's `density`, or from f at the first step and where y has a NaN."""

    density: Density

    @staticmethod
    def get_density_blocks(emission_type: type, learning: bool) -> tuple[str, ...]:
        return ("emission", "dynamics")

    def _propose_states(
        self, key: KeyArray, particle_fields: Fields, block: str, parent: Array | None
    ) -> tuple[Float[Array, "n P"] | None, Float[Array, "#P"]]:
        prior_key, proposal_key = jax.random.split(key)
        z, log_weights = self._sample_prior_states(prior_key, particle_fields, block, parent)
        if parent is not None and z is not None:
            proposed, log_ratios = self._sample_density(proposal_key, particle_fields, parent)
            is_fully_observed = (particle_fields["observed_mask"] > 0).all()
            z = jnp.where(is_fully_observed, proposed, z)
            log_weights = jnp.where(is_fully_observed, log_ratios, log_weights)
        return z, log_weights + compute_emission_log_prob(self.layout, particle_fields, z)

    def _sample_density(
        self, key: KeyArray, particle_fields: Fields, parent: Float[Array, "n P"]
    ) -> tuple[Float[Array, "n P"], Float[Array, "P"]]:
        """Draw from q, without derivatives. Also return log f - log q."""
        layout, y = self.layout, particle_fields["y"]
        if angle_indices := layout.get_angle_indices("emission"):
            # The proposal must not depend on the range in which the data's angles are given.
            parent_y = densities.compute_mean(layout, particle_fields, "emission", parent)
            y = y - angles.round_to_period(y - parent_y, angle_indices)
        inputs = particle_fields.get("dynamics.inputs")
        operands = lax.stop_gradient([parent, y] if inputs is None else [parent, y, inputs])
        keys = jax.random.split(key, self.particle_count)
        # `Particle` has checked that there is a `sample`, and `vmap` returns JAX arrays.
        sample = cast(Callable[..., Array], self.density.sample)
        log_prob = cast(Callable[..., Array], self.density.log_prob)
        z = densities.vmap_trailing_axes(sample, 1)(keys, *operands).reshape(parent.shape)
        log_q = densities.vmap_trailing_axes(log_prob, 1)(z, *operands)
        z, log_q = lax.stop_gradient((z.astype(parent.dtype), log_q.astype(parent.dtype)))
        log_f = densities.compute_log_prob(layout, particle_fields, "dynamics", z, parent)
        return z, log_f - log_q.reshape(-1, self.particle_count).sum(0)


@dataclasses.dataclass(frozen=True)
class RaoBlackwellProposal(BootstrapProposal):
    """Draws only the regimes s, and runs a Kalman filter in each particle (Chen and Liu, 2000).

    With L[j] the density of y[t] from the particle's Kalman step in regime j::

        weight = sum_j P(j | s[t-1]) L[j],    q(j) = P(j | s[t-1]) L[j] / weight

    Backward simulation draws the states too (Fong, Godsill, Doucet and West, 2002).
    """

    USES_KALMAN_UPDATE: ClassVar = True
    BLOCK_TYPES: ClassVar = (Linear,)

    @staticmethod
    def get_density_blocks(emission_type: type, learning: bool) -> tuple[str, ...]:
        return ()

    def propagate(
        self, key: KeyArray, fields: Fields, parents: Particles | None
    ) -> tuple[Particles, Float[Array, "P"]]:
        uniforms = jax.random.uniform(key, (self.particle_count,), fields["y"].dtype)
        if parents is None:
            return self._propagate_batch(uniforms, fields, None)
        # Mapping over batches of one particle compiles the whole step into one kernel.
        uniforms, parents = jax.tree.map(
            lambda leaf: jnp.moveaxis(leaf, -1, 0)[..., None], (uniforms, parents)
        )
        propagate_particle = functools.partial(
            _propagate_in_kernel, proposal=dataclasses.replace(self, particle_count=1)
        )
        results = jax.vmap(propagate_particle, (0, None, 0))(uniforms, fields, parents)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf[..., 0], 0, -1), results)

    def compute_state_moments(self, particles: Particles) -> ParticleMoments:
        return ParticleMoments(particles.state.mean, self.ops.compute_covariance(particles.state))

    def predict(
        self,
        key: KeyArray,
        fields: Fields,
        parents: Particles | None,
        parent_log_weights: Float[Array, "P"],
    ) -> ParticlePredictions:
        fields, log_priors, states = self._predict_each_regime(fields, parents)
        emission = gaussian_ops.get_affine_block(fields, "emission")
        y_means, y_covs, means, covs = (
            flatten_regime_axis(moment, log_priors.shape)
            for moment in gaussian_ops.predict_moments(self.ops, states, emission)
        )
        regimes = jnp.repeat(jnp.arange(len(log_priors)), self.particle_count)
        return ParticlePredictions(
            log_priors, regimes, ParticleMoments(y_means, y_covs), ParticleMoments(means, covs)
        )

    def compute_transition_log_prob(
        self, fields: Fields, parents: Particles, children: Particles
    ) -> tuple[Float[Array, "P"], Bool[Array, "P"]]:
        log_probs = fields["chain.next"][parents.regimes, children.regimes]
        _, log_densities = self._condition_on_children(fields, parents, children)
        return log_probs + log_densities, jnp.ones_like(log_probs, bool)

    def sample_given_children(
        self,
        key: KeyArray,
        fields: Fields,
        particles: Particles,
        children: Particles,
        has_later_data: BoolScalar,
    ) -> Particles:
        conditioned, _ = self._condition_on_children(fields, particles, children)
        states = jax.tree.map(
            lambda new, old: jnp.where(has_later_data, new, old), conditioned, particles.state
        )
        return Particles(particles.regimes, _sample_gaussian(key, self.ops, states))

    def create_placeholders(self, particles: Particles) -> Particles:
        return Particles(particles.regimes, particles.state.mean)

    def _predict_each_regime(
        self, fields: Fields, parents: Particles | None
    ) -> tuple[Fields, Float[Array, "R P"], StateEstimate]:
        """Return the fields, regime log-priors and predicted states, with batch axes (R, P)."""
        log_priors = _get_regime_log_priors(fields, parents, self.particle_count)
        fields = jax.tree.map(lambda field: field[..., None], fields)
        if parents is None:
            noise = GaussianNoise.from_fields(fields, "initial")
            return fields, log_priors, self.ops.create_state(fields["initial.bias"], noise)
        parent_states = jax.tree.map(lambda leaf: leaf[..., None, :], parents.state)
        dynamics = gaussian_ops.get_affine_block(fields, "dynamics")
        return fields, log_priors, self.ops.predict(parent_states, dynamics)

    def _propagate_batch(
        self, uniforms: Float[Array, "P"], fields: Fields, parents: Particles | None
    ) -> tuple[Particles, Float[Array, "P"]]:
        fields, log_priors, states = self._predict_each_regime(fields, parents)
        emission = gaussian_ops.get_affine_block(fields, "emission")
        states, log_densities = self.ops.update(
            states, emission, fields["y"], fields["observed_mask"]
        )
        log_probs, probs, log_weights = log_space.normalise(log_priors + log_densities)
        regimes = resampling.sample_categorical(uniforms, lax.stop_gradient(probs))

        def select_drawn_regime(leaf: Array) -> Array:
            return _select_regimes(jnp.broadcast_to(leaf, leaf.shape[:-2] + probs.shape), regimes)

        particles = Particles(regimes, jax.tree.map(select_drawn_regime, states))
        return particles, log_weights + create_score_term(_select_regimes(log_probs, regimes))

    def _condition_on_children(
        self, fields: Fields, parents: Particles, children: Particles
    ) -> tuple[StateEstimate, Float[Array, "P"]]:
        """Update each parent's Gaussian with its child's state as the observation."""
        child_fields, z = select_regime_fields(fields, children.regimes), children.state
        dynamics = gaussian_ops.get_affine_block(child_fields, "dynamics")
        return self.ops.update(parents.state, dynamics, z, jnp.ones_like(z))


def flatten_regime_axis(
    array: Float[Array, "..."], batch_shape: tuple[int, ...]
) -> Float[Array, "..."]:
    """Broadcast the last two axes to `batch_shape`, which is (R, P), and merge them."""
    core_shape = array.shape[:-2]
    return jnp.broadcast_to(array, core_shape + batch_shape).reshape(*core_shape, -1)


@backend.compile_batch
def _propagate_in_kernel(
    uniforms: Float[Array, "1"], fields: Fields, parents: Particles, proposal: RaoBlackwellProposal
) -> tuple[Particles, Float[Array, "1"]]:
    return proposal._propagate_batch(uniforms, fields, parents)
