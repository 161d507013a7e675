"""Particle methods against exact results."""

import enumeration
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import test_hmm
from examples import PLAIN_EM, assert_close, create_example, create_local_level
from jax.scipy import stats
from scipy.stats import kstest

import jaxlds as jl
from jaxlds.inference.particle import resampling
from jaxlds.linalg import random_draws

KEY = jax.random.key(0)


def sample_observations(rng, joint):
    indices = joint.y.ravel()
    root = np.linalg.cholesky(joint.cov[np.ix_(indices, indices)])
    return joint.mean[joint.y] + (root @ rng.normal(size=len(indices))).reshape(joint.y.shape)


def create_simulated_example(kind="dense"):
    """Return a model, data simulated from it with the missing values of `example`, and inputs."""
    model, template, inputs = create_example(kind)
    joint = oracle.JointGaussian(model, len(template), inputs)
    y = sample_observations(np.random.default_rng(1), joint)
    return model, y + 0 * template, inputs


def estimate_log_likelihoods(model, y, inputs, runs, *options):
    def estimate_log_likelihood(key):
        return jl.log_likelihood(model, y, inputs=inputs, method=jl.Particle(key, *options))

    return np.array(jax.vmap(estimate_log_likelihood)(jax.random.split(KEY, runs)))


def assert_mean_within_standard_errors(values, expected):
    assert (abs(values.mean(0) - expected) <= 4 * values.std(0) / np.sqrt(len(values))).all()


MIDPOINT_PROPOSAL = jl.Density(
    lambda x, z, y: stats.norm.logpdf(x, (z + y) / 2, 1.2),
    lambda key, z, y: (z + y) / 2 + 1.2 * jax.random.normal(key, z.shape),
)


@pytest.mark.parametrize(
    ("threshold", "proposal"),
    [(0, "bootstrap"), (0.5, "bootstrap"), (1, "bootstrap"), (0.5, None), (0.8, MIDPOINT_PROPOSAL)],
    ids=["never", "adaptive", "always", "optimal", "custom"],
)
def test_likelihood_is_unbiased(threshold, proposal):
    model, y = create_local_level(), np.array([[0.5], [1.5], [np.nan], [2.5], [1.0], [1.2]])
    log_estimates = estimate_log_likelihoods(model, y, None, 40_000, 8, threshold, proposal)
    ratios = np.exp(log_estimates - oracle.log_likelihood(model, y))
    assert_mean_within_standard_errors(ratios, 1)
    assert ratios.std() < 3  # A large variance would make the check above vacuous.
    assert log_estimates.mean() < oracle.log_likelihood(model, y) - 0.01


def test_error_scales_with_the_inverse_root_of_num_particles():
    model, y, inputs = create_simulated_example()
    exact = oracle.log_likelihood(model, y, inputs)
    small_filter_error, large_filter_error = (
        np.sqrt(np.mean((estimate_log_likelihoods(model, y, inputs, 300, n) - exact) ** 2))
        for n in (100, 1600)
    )
    assert 3.3 < small_filter_error / large_filter_error < 4.9


@pytest.mark.parametrize(
    ("kind", "proposal"),
    [("dense", "bootstrap"), pytest.param("noiseless", None, marks=pytest.mark.optimised)],
)
def test_mean_gradient_matches_the_exact_gradient(kind, proposal):
    model, y, inputs = create_simulated_example(kind)
    y, inputs = y[:5], inputs[:5]  # These steps have every pattern of missing values.

    def compute_flat_gradient(method):
        gradients = jax.grad(jl.log_likelihood)(model, y, inputs=inputs, method=method).fields()
        if kind == "noiseless":  # Samples carry no gradient for a variance of zero.
            del gradients["emission.cov"]
        return jnp.concatenate([x.ravel() for x in gradients.values()])

    estimate_gradients = jax.jit(
        jax.vmap(lambda key: compute_flat_gradient(jl.Particle(key, 2000, 1.0, proposal)))
    )
    # Without observation noise one estimate is noisier, so the same precision takes more runs.
    keys = jax.random.split(KEY, 400 if kind == "noiseless" else 100).reshape(-1, 100)
    actual = np.concatenate([estimate_gradients(chunk) for chunk in keys])
    exact = compute_flat_gradient(None)
    assert_mean_within_standard_errors(actual, exact)
    assert np.linalg.norm(actual.mean(0) - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("function_name", ["filter", "predict", "smooth"])
def test_moments_are_close_to_the_oracle(function_name):
    for kind in ("dense", "repeated state"):
        model, y, inputs = create_simulated_example(kind)
        actual = getattr(jl, function_name)(
            model, y, inputs=inputs, method=jl.Particle(KEY, 50_000)
        )
        assert actual.likelihood_kind == "Monte Carlo"
        assert actual.ess.shape == (7,) and not actual.died
        exact = getattr(oracle, function_name)(model, y, inputs)
        names = [
            x for x in ("mean", "cov", "cross_cov", "state", "log_likelihood") if hasattr(exact, x)
        ]
        assert_close(*([getattr(x, name) for name in names] for x in (actual, exact)), 0.07)
        assert_close(actual.interval(0.8), exact.interval(0.8), 0.07)


def test_backward_simulation_keeps_early_states_diverse():
    """The filter's own ancestry would collapse to a few paths over 400 steps."""
    y = np.random.default_rng(0).normal(size=(400, 1)).cumsum(0)
    actual = jl.smooth(create_local_level(), y, method=jl.Particle(KEY, 300, 1.0))
    exact = jl.smooth(create_local_level(), y)
    assert np.sqrt(np.mean((actual.mean - exact.mean)[:100] ** 2 / exact.cov[:100, 0])) < 0.15
    assert abs(np.mean(actual.cov[:100] / exact.cov[:100]) - 1) < 0.05


def test_hmm_smoother_is_close_to_enumeration():
    model, y, _ = test_hmm.create_example("mixture")
    paths, weights = enumeration.enumerate_hmm_paths(model, y)
    actual = jl.smooth(model, y, method=jl.Particle(KEY, 20_000))
    assert_close(actual.probs, enumeration.compute_regime_probs(paths, weights), 0.02)
    assert_close(actual.log_likelihood, np.log(weights.sum()), 0.005)


def test_systematic_resampling_counts_match_the_weights():
    probs = np.random.default_rng(0).dirichlet(np.full(1000, 0.3)) * (np.arange(1000) % 7 > 0)
    probs = np.float32(probs / probs.sum())
    ancestors = jax.vmap(lambda key: resampling.resample_systematic(key, probs, 1000))(
        jax.random.split(KEY, 200)
    )
    counts = np.array([np.bincount(x, minlength=1000) for x in np.array(ancestors)])
    assert (abs(counts - 1000 * probs) < 1.001).all()
    assert abs(counts.mean(0) - 1000 * probs).max() < 0.15
    assert not counts[:, probs == 0].any()


def test_float32_noise_is_standard_normal():
    noise = np.array(random_draws.sample_normal(KEY, (2, 100_001), jnp.float32))
    assert kstest(noise.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(noise)[0, 1]) < 0.015
    assert abs(np.corrcoef(noise**2)[0, 1]) < 0.015


def test_linearised_guided_proposal_agrees_with_bootstrap():
    model = jl.SSM(
        create_local_level().initial, create_local_level().dynamics, jl.Nonlinear(jnp.sinh, [0.3])
    )
    y = np.array([0.5, np.nan, -0.4])
    bootstrap, guided = (
        np.exp(estimate_log_likelihoods(model, y, None, 2000, 50, 0.5, x)) for x in (None, "guided")
    )
    assert_mean_within_standard_errors(guided - bootstrap, 0)


def test_zero_weights_are_reported_and_the_filter_continues():
    uniform_emission = jl.Density(lambda y, z: stats.uniform.logpdf(y, z - 1, 2))
    model = jl.SSM(create_local_level().initial, create_local_level().dynamics, uniform_emission)
    y = np.array([np.nan, np.nan, 0.3, 500.0, 0.1])
    for function in (jl.filter, jl.smooth):
        actual = function(model, y, method=jl.Particle(KEY, 100))
        assert_close(actual.ess[:2], np.full(2, 100.0))
        assert (actual.log_likelihood, actual.ess[3], actual.died) == (-np.inf, 0, True)
        assert (abs(actual.mean) < 10).all()


def test_likelihood_stores_no_particle_history():
    def measure_temporary_bytes(steps):
        compute_likelihood = jax.jit(
            lambda y: jl.log_likelihood(create_local_level(), y, method=jl.Particle(KEY, 10_000))
        )
        return (
            compute_likelihood.lower(np.zeros(steps)).compile().memory_analysis().temp_size_in_bytes
        )

    assert measure_temporary_bytes(2000) < 10_000 * 8 * 40


def compute_return_log_prob(scale, y, z):
    return stats.norm.logpdf(y, scale=scale * jnp.exp(z / 2))


def sample_return(scale, key, z):
    return scale * jnp.exp(z / 2) * jax.random.normal(key, z.shape)


def compute_grid_log_likelihood(model, y):
    """Return the log-likelihood of a volatility model, by quadrature over its scalar state."""
    (rho,), (q,) = np.ravel(model.dynamics.weights), np.ravel(model.dynamics.cov)
    grid = np.linspace(-7, 7, 401) * np.sqrt(q / (1 - rho**2))
    transition = np.exp(-((grid - rho * grid[:, None]) ** 2) / (2 * q))
    probs, total = np.exp(-(grid**2) * (1 - rho**2) / (2 * q)), 0
    probs, transition = probs / probs.sum(), transition / transition.sum(1, keepdims=True)
    for row in np.exp(compute_return_log_prob(model.emission.params, y, grid[None])):
        total += np.log(probs @ row)
        probs = (probs * row / (probs @ row)) @ transition
    return total


@pytest.mark.optimised
def test_stochastic_volatility_is_learned():
    def build_model(rho, q, scale):
        emission = jl.Density(compute_return_log_prob, sample_return, params=scale)
        return jl.SSM(jl.Stationary(), jl.Linear([[rho]], [q]), emission)

    truth = build_model(0.95, 0.1, 0.7)
    y = jl.simulate(KEY, truth, 1000)[1]
    initial_model = build_model(0.5, 0.5, 2.0).constrain({"emission.params": jl.Positive()})
    fit = jl.fit(initial_model, y, jl.Gradient(), method=jl.Particle(KEY, 200)).check()
    assert compute_grid_log_likelihood(fit.model, y) > compute_grid_log_likelihood(truth, y) - 0.5
    # The tolerance allows for sampling error.
    assert_close(jax.tree.leaves(fit.model), jax.tree.leaves(truth), 0.08, scale=1)
    assert fit.likelihood_kind == "Monte Carlo"


@pytest.mark.optimised
def test_poisson_counts_are_learned():
    def build_model(rho, q, rates, loading):
        emission = jl.Poisson(rates, [[1.0], [loading]])
        return jl.SSM(jl.Gaussian([0.0], [0.5]), jl.Linear([[rho]], [q]), emission)

    truth = build_model(0.8, 0.15, [3.0, 6.0], -0.5)
    ys = np.array(jax.vmap(lambda key: jl.simulate(key, truth, 150)[1])(jax.random.split(KEY, 6)))
    ys[:, ::9, 0] = np.nan
    constraints = {"initial": jl.Fixed(), "emission.weights": jl.Free([[False], [True]])}
    initial_model = build_model(0.3, 0.6, [1.0, 1.0], 0.2).constrain(constraints)
    fit = jl.fit(initial_model, list(ys), jl.EM(), method=jl.Particle(KEY, 200)).check()
    # The tolerance allows for sampling error.
    assert_close(jax.tree.leaves(fit.model), jax.tree.leaves(truth), 0.08, scale=1)


def test_monte_carlo_em_step_is_close_to_the_exact_step():
    model, _, _ = create_example()
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(30, 7, 2))
    joints = [oracle.JointGaussian(model, 7, u) for u in inputs]
    ys = np.array([sample_observations(rng, x) for x in joints])
    ys[:, 2, 0] = np.nan
    fit = jl.fit(
        model, ys, PLAIN_EM, inputs=inputs, method=jl.Particle(KEY, 2000), max_steps=1, tol=0
    )
    assert_close(fit.model, oracle.compute_em_step(model, ys, inputs), 0.04)
