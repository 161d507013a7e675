"""`.interval` gives the quantiles of the actual distribution."""

import dataclasses
from typing import ClassVar

import enumeration
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import assert_close, create_local_level
from scipy import special, stats
from test_extension import LogNormal

import jaxlds as jl
from jaxlds import PerRegime

KEY, Y = jax.random.key(0), np.array([[1.0], [3.0], [np.nan]])
CHAIN = jl.MarkovChain(np.array([0.7, 0.3]), np.array([[0.9, 0.1], [0.2, 0.8]]))
LEVELS = st.sampled_from([0.1, 0.5, 0.8, 0.95, 0.999])


def compute_tail_probs(level):
    return np.array([1 - level, 1 + level]) / 2


def predict_hmm(emission):
    """Return the predictions for `Y`, and their regime probabilities (T, K) in float64."""
    predicted = jl.predict(jl.HMM(CHAIN, emission), Y)
    return predicted, np.array(predicted.probs, float)


@hypothesis.given(LEVELS, st.floats(-3, 6), st.floats(0.001, 3))
def test_counts_have_integer_quantiles_in_float32(level, exponent, ratio):
    rates = np.float32(10**exponent * np.array([1, 1 + ratio]))
    with jax.enable_x64(False):
        predicted, probs = predict_hmm(jl.Poisson(PerRegime(rates[:, None])))
        bounds = np.array(predicted.interval(level), float)
    assert (bounds == np.floor(bounds)).all() and (bounds >= 0).all()
    cdf_below, cdf_at = (
        (stats.poisson.cdf(x, rates.astype(float)) * probs).sum(-1) for x in (bounds - 1, bounds)
    )
    # A rate of 1e6 is itself rounded by 0.001 standard deviations.
    tails, tolerance = compute_tail_probs(level)[:, None], 1e-5 + 1e-6 * rates.max() ** 0.5
    assert (cdf_below < tails + tolerance).all() and (cdf_at > tails - tolerance).all()


@hypothesis.given(LEVELS, st.floats(-100, 100), st.floats(-6, 6), st.floats(0, 30))
def test_regimes_give_the_quantiles_of_their_mixture_in_float32(level, shift, exponent, distance):
    unit, means, variances = 10**exponent, shift + np.array([0, distance]), np.array([1.0, 25.0])
    fields = (PerRegime(np.float32(x[:, None])) for x in (unit * means, unit**2 * variances))
    with jax.enable_x64(False):
        predicted, probs = predict_hmm(jl.Gaussian(*fields))
        bounds = np.array(predicted.interval(level), float) / unit
    cdf = (stats.norm.cdf(bounds, means, variances**0.5) * probs).sum(-1)
    assert abs(cdf - compute_tail_probs(level)[:, None]).max() < 2e-5


def test_categories_give_the_quantiles_of_their_indicators():
    predicted, _ = predict_hmm(jl.Categorical(np.array([0.01, 0.93, 0.0, 0.06])))
    assert np.array(predicted.interval(0.9))[:, 0].tolist() == [[0, 0, 0, 0], [0, 1, 0, 1]]
    assert np.array(predicted.interval(0.5))[:, 0].tolist() == [[0, 1, 0, 0], [0, 1, 0, 0]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogNormalWithCdf(LogNormal):
    POSITIVE: ClassVar = ("log_sd",)

    def cdf(self, y, effect):
        return jax.scipy.stats.norm.cdf(jnp.log(y), self.mean + effect, self.log_sd)


MEANS = PerRegime(np.array([[0.0], [3.0]]))
LOG_NORMALS = {
    "cdf": (LogNormalWithCdf(MEANS, np.array([1.5])), 1e-9),
    "samples": (LogNormal(MEANS, np.array([1.5])), 0.008),
    "Density": (
        jl.Density(
            lambda mean, y: jax.scipy.stats.norm.logpdf(jnp.log(y), mean, 1.5) - jnp.log(y),
            lambda mean, key: jnp.exp(mean + 1.5 * jax.random.normal(key, (1,))),
            MEANS,
        ),
        0.008,
    ),
}


@pytest.mark.parametrize("emission, tolerance", LOG_NORMALS.values(), ids=LOG_NORMALS)
def test_custom_emission_intervals_have_the_nominal_coverage(emission, tolerance):
    predicted, probs = predict_hmm(emission)
    for level in (0.5, 0.95):
        bounds = predicted.interval(level)
        cdf = (stats.norm.cdf(np.log(bounds), [0, 3], 1.5) * probs).sum(-1)
        assert abs(cdf - compute_tail_probs(level)[:, None]).max() < tolerance


def test_interval_under_transformations_with_padding_and_invalid_data():
    ys = [Y, Y[:2], np.array([[np.inf], [1.0], [1.0]])]

    def compute_upper(mean, level, ys):
        model = jl.HMM(CHAIN, jl.Gaussian(PerRegime(jnp.stack([0 * mean, mean])), np.ones(1)))
        return jl.predict(model, ys).interval(level)[1][..., 0]

    levels, mean = np.array([0.5, 0.9]), np.array([4.0])
    upper = jax.jit(jax.vmap(compute_upper, (None, 0, None)))(mean, levels, ys)[1]
    assert np.isnan(upper[1, 2]) and np.isnan(upper[2, 1:]).all()
    assert_close(upper[1, :2], upper[0, :2])
    # At step 0 the regime probabilities are constant; differentiate cdf(upper) = (1 + level) / 2.
    density = CHAIN.initial * stats.norm.pdf(upper[0, 0], [0, 4])
    gradient = jax.jit(jax.grad(lambda *x: compute_upper(*x, ys[:2])[1, 0], (0, 1)))(mean, 0.9)
    assert_close((gradient[0][0], gradient[1]), (density[1] / density.sum(), 0.5 / density.sum()))


def test_infinite_and_nan_variances_propagate_to_the_bounds():
    mean, variances = np.array([np.nan, 1, 1, 2]), np.array([np.inf, np.inf, np.nan, 0])
    bounds = jl.Filtered(mean[:, None], variances[:, None, None], np.zeros(())).interval()
    expected = [[-np.inf, -np.inf, np.nan, 2], [np.inf, np.inf, np.nan, 2]]
    np.testing.assert_array_equal(np.array(bounds)[..., 0], expected)


def create_initial_mixture_models():
    """Return a local level with a bimodal initial state, as an LDS and as an equivalent SLDS."""
    level, means, variances = (
        create_local_level(q=0.1, r=9.0),
        np.array([[-3.0], [4.0]]),
        np.ones((2, 1)),
    )
    chain = jl.MarkovChain(CHAIN.initial, np.eye(2))
    initial = jl.Gaussian(PerRegime(means), PerRegime(variances))
    return (
        jl.LDS(jl.Mixture(CHAIN.initial, means, variances), level.dynamics, level.emission),
        jl.SLDS(chain, initial, level.dynamics, level.emission),
    )


def compute_exact_interval(exact, index, level):
    components = exact.means[:, index], exact.variances[:, index]
    return enumeration.compute_mixture_interval(level, exact.weights, *components)


@pytest.mark.parametrize(
    "function, method, tolerance",
    [
        (jl.smooth, None, 1e-8),
        (jl.smooth, jl.GPB2(), 1e-8),
        (jl.filter, jl.Particle(KEY, 20_000, proposal="bootstrap"), 0.05),
    ],
    ids=["Kalman", "GPB2", "Particle"],
)
def test_bimodal_states_match_enumeration(function, method, tolerance):
    model, slds = create_initial_mixture_models()
    exact = enumeration.SwitchingPosterior(slds, Y)
    # After the last observation, filtered and smoothed states are the same.
    actual = tuple(x[1:] for x in function(model, Y, method=method).interval(0.8))
    assert_close(actual, compute_exact_interval(exact, exact.z[1:], 0.8), tolerance)


def test_switching_forecast_matches_enumeration():
    model, slds = create_initial_mixture_models()
    exact = enumeration.SwitchingPosterior(slds, Y)
    future = jl.forecast(model, Y[:2], 1, method=jl.IMM())
    assert_close(future.interval(0.8), compute_exact_interval(exact, exact.y[2:], 0.8), 1e-8)
    assert_close(future.state_interval(0.8), compute_exact_interval(exact, exact.z[2:], 0.8), 1e-8)


def test_stream_with_outlier_noise_matches_enumeration():
    level, noise = create_local_level(p0=4.0), jl.Mixture([0.8, 0.2], None, [[0.1], [100.0]])
    chain = jl.MarkovChain(noise.probs, [noise.probs] * 2)
    emission = jl.Linear([[1.0]], PerRegime(noise.cov))
    exact = enumeration.SwitchingPosterior(
        jl.SLDS(chain, level.initial, level.dynamics, emission), Y[:1], steps=2
    )
    model = level.replace({"emission.cov": noise})
    assert_close(
        jl.update(model, 1.0).interval(0.9), compute_exact_interval(exact, exact.z[0], 0.9), 1e-8
    )
    future = jl.forecast(model, Y[:1], 1, method=jl.Particle(KEY, 5000))
    for level in (0.5, 0.99):
        assert_close(
            future.interval(level), compute_exact_interval(exact, exact.y[1:], level), 0.02
        )


def test_particle_count_intervals_match_quadrature_and_store_no_particles():
    level = create_local_level(q=0.5)
    model = jl.SSM(level.initial, level.dynamics, jl.Poisson([20.0], [[1.0]]))
    predicted = jl.predict(model, np.full(2, np.nan), method=jl.Particle(KEY, 20_000))
    assert max(x.size for x in jax.tree.leaves(predicted)) <= 2 * 64
    states = special.ndtri(np.linspace(0, 1, 2001)[1::2]) * 1.5**0.5
    for level in (0.5, 0.95):
        bounds = np.array(predicted.interval(level))[:, 1]
        cdf_below, cdf_at = (
            stats.poisson.cdf(x, 20 * np.exp(states)).mean(1) for x in (bounds - 1, bounds)
        )
        assert (bounds == np.floor(bounds)).all()
        assert (cdf_below < compute_tail_probs(level) + 0.005).all() and (
            cdf_at > compute_tail_probs(level) - 0.005
        ).all()
