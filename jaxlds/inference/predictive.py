"""The predictive distribution of one observation, as a mixture over regimes or particles.

A result stores it as its `distribution`, from which `interval` computes quantiles.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.backend import straight_through
from jaxlds.inference import densities
from jaxlds.inference.graph import Fields, Graph
from jaxlds.linalg import histogram, quantiles
from jaxlds.linalg.quantiles import GaussianMixture, Indicators, Interval, PoissonMixture
from jaxlds.models.blocks import Density
from jaxlds.models.emissions.base import Emission
from jaxlds.models.emissions.poisson import Poisson
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, KeyArray

# Draws per regime. A `Density` that varies in time takes fewer, since it draws at every step.
_DRAW_COUNT, _PER_STEP_DRAW_COUNT = 8192, 1000
_DENSITY_BIN_COUNT = 32  # Per regime.
_STEPS_PER_CHUNK = 16  # This bounds the memory that the draws take.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EmissionMixture:
    """A custom `Emission` in each of K regimes. Nothing is drawn until an interval is requested."""

    probs: Float[Array, "... K"]
    emission: Emission  # With fields (..., rows, K).
    effect: Float[Array, "... rows K"]

    @property
    def sample_count(self) -> int:
        """The number of draws for each step; zero if the emission has a `cdf`."""
        has_cdf = type(self.emission).cdf is not Emission.cdf
        return 0 if has_cdf else _DRAW_COUNT * self.probs.shape[-1]

    def compute_interval(self, mean: Array, deviation: Array, tail: Array) -> Interval:
        """Compute the quantiles `tail` and `1 - tail`, from the emission's `cdf` or from draws."""
        if self.sample_count:
            return self._summarise_draws().compute_interval(mean, deviation, tail)
        emission, effect = jax.tree.map(
            lambda leaf: jnp.moveaxis(leaf, -2, 0), (self.emission, self.effect)
        )

        def compute_tail(x: Array, is_upper: bool) -> Array:
            # NaN means that x is below the support, as in the logarithm of a negative number.
            cdfs = jnp.nan_to_num(emission.cdf(jnp.moveaxis(x, -1, 0)[..., None], effect))
            return jnp.moveaxis((self.probs * (1 - cdfs if is_upper else cdfs)).sum(-1), 0, -1)

        return quantiles.invert_tails(compute_tail, mean, deviation, tail)

    def _summarise_draws(self) -> GaussianMixture:
        batch_shape = self.probs.shape[:-1]
        step_count = math.prod(batch_shape)

        def flatten_steps(leaf: Array) -> Array:
            # Padding is NaN, on which a rejection sampler might not terminate.
            return jnp.nan_to_num(leaf, nan=1).reshape(step_count, *leaf.shape[len(batch_shape) :])

        summaries = lax.map(
            jax.checkpoint(_summarise_step),
            jax.tree.map(flatten_steps, self),
            batch_size=math.gcd(step_count, _STEPS_PER_CHUNK),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(*batch_shape, *leaf.shape[1:]), summaries)


Distribution: TypeAlias = GaussianMixture | PoissonMixture | Indicators | EmissionMixture


def _create_fixed_key() -> KeyArray:
    """Return the key for draws that approximate a distribution, so that results are repeatable."""
    return jax.random.key(0, impl="threefry2x32")


def _sample_regime(emission: Emission, effect: Float[Array, "rows"]) -> Float[Array, "m draws"]:
    emission = jax.tree.map(lambda field: field[:, None], emission)
    effect = jnp.broadcast_to(effect[:, None], (len(effect), _DRAW_COUNT))
    return emission.sample(_create_fixed_key(), effect).astype(effect.dtype)


def _summarise_step(mixture: EmissionMixture) -> GaussianMixture:
    draws = jax.vmap(_sample_regime, 1, 1)(mixture.emission, mixture.effect)
    probs = jnp.repeat(mixture.probs / _DRAW_COUNT, _DRAW_COUNT)
    return histogram.summarise_mixture(probs, draws.reshape(len(draws), -1))


def _get_emission_fields(fields: Fields) -> Fields:
    return {path: field for path, field in fields.items() if parse_path(path).block == "emission"}


def _summarise_density(
    graph: Graph, fields: Fields, probs: Float[Array, "R"]
) -> tuple[Float[Array, "m R"], Float[Array, "m m R"], GaussianMixture]:
    """Compute the results of `mix_regimes` from draws of a `Density`."""
    draw_count = _PER_STEP_DRAW_COUNT if _get_emission_fields(graph.varying) else _DRAW_COUNT

    def summarise_regime(regime_fields: Fields) -> tuple[Array, Array, GaussianMixture]:
        regime_fields = jax.tree.map(lambda field: field[..., None], regime_fields)
        draws = densities.sample_block(
            _create_fixed_key(), graph.layout, regime_fields, "emission", None, draw_count
        )
        uniform_probs = jnp.full(draw_count, 1 / draw_count, draws.dtype)
        summary = histogram.summarise_mixture(uniform_probs, draws, bin_count=_DENSITY_BIN_COUNT)
        return draws.mean(1), jnp.atleast_2d(jnp.cov(draws)), summary

    # "y" gives `vmap` an axis to map, even if the emission has no fields.
    emission_fields = jax.tree.map(
        lambda field: jnp.broadcast_to(field, (*field.shape[:-1], len(probs))),
        _get_emission_fields(fields) | {"y": graph.y[0]},
    )
    means, covs, summaries = jax.vmap(summarise_regime, -1, -1)(emission_fields)
    assert summaries.support is not None
    lower, upper, is_integer = jnp.moveaxis(summaries.support, 1, 0)
    support = jnp.stack([lower.min(1), upper.max(1), is_integer.min(1)], 1)
    mixture = GaussianMixture(summaries.probs * probs, summaries.means, summaries.variances)
    mixture = jax.tree.map(lambda leaf: leaf.reshape(len(means), -1), mixture)
    return means, covs, dataclasses.replace(mixture, support=support)


def mix_regimes(
    graph: Graph, fields: Fields, probs: Float[Array, "R"]
) -> tuple[Float[Array, "rows #R"], Float[Array, "rows rows #R"], Distribution | None]:
    """Compute the distribution of y at one step of an HMM without lags.

    Returns:
        The mean and covariance of y in each regime, and the mixture of the regimes with the
        weights `probs`. The mixture is None if it is a single Gaussian.
    """
    layout = graph.layout
    emission_type = layout.get_block_type("emission")
    if emission_type is Density:
        return _summarise_density(graph, fields, probs)
    means, covs = densities.compute_emission_moments(layout, fields, None)
    if layout.is_gaussian("emission"):
        is_mixture = layout.regime_count > 1
        return means, covs, GaussianMixture.from_moments(probs, means, covs) if is_mixture else None
    assert issubclass(emission_type, Emission)
    if not emission_type.IS_NUMERIC:
        return means, covs, Indicators()

    def broadcast_to_regimes(value: Array | int) -> Array:
        return jnp.broadcast_to(value, (len(means), len(probs))).astype(probs.dtype)

    if emission_type is Poisson:
        return means, covs, PoissonMixture(probs[None], broadcast_to_regimes(means))
    names = {field.name for field in dataclasses.fields(emission_type)}
    parameters = {name: fields.get(f"emission.{name}") for name in names}
    parameters |= dict.fromkeys(names & {"weights", "input_weights"})  # They are in `effect`.
    effect = broadcast_to_regimes(densities.add_linear_terms(fields, "emission", None, 0))
    emission = jax.tree.map(broadcast_to_regimes, emission_type(**parameters))
    return means, covs, EmissionMixture(probs, emission, effect)


def mix_particles(
    key: KeyArray,
    layout: GraphLayout,
    fields: Fields,
    probs: Float[Array, "P"],
    moments: tuple[Array, Array | None],
    states: Float[Array, "n #P"],
) -> Distribution:
    """Compute the distribution of y at one step, as a mixture over weighted particles.

    Args:
        key: The key for one draw of y from each particle, if the emission is a custom one.
        layout: The model's structure.
        fields: The fields in each particle's regime.
        probs: The particles' weights, which sum to 1.
        moments: The mean `(m, P)` and covariance `(m, m, P)` of y given each particle.
            For a `Density`, they are one sample for each particle, and None.
        states: The particles' states.
    """
    emission_type = layout.get_block_type("emission")
    means, covs = moments
    if emission_type is Density or layout.is_gaussian("emission"):
        return histogram.summarise_mixture(probs, means, covs)
    assert issubclass(emission_type, Emission)
    if not emission_type.IS_NUMERIC:
        return Indicators()
    if emission_type is Poisson:
        rates = histogram.summarise_mixture(probs, means)
        return PoissonMixture(rates.probs, rates.means, rates.variances)
    # A sampler need not be differentiable, so the weights carry the score of each draw.
    constant_fields, constant_states = lax.stop_gradient((fields, states))
    draws = densities.sample_block(
        key, layout, constant_fields, "emission", constant_states, len(probs)
    )
    fields = fields | {"observed_mask": jnp.ones_like(fields["observed_mask"])}
    log_densities = densities.compute_log_prob(layout, fields, "emission", draws, states)
    unit_weights = jnp.exp(straight_through(jnp.zeros_like(log_densities), log_densities))
    return histogram.summarise_mixture(probs * unit_weights, draws)
