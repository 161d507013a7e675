"""Derivatives of a fit, against finite differences of fits and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import compute_inner_product
from examples import NILE, NOISE_ONLY, assert_close, cast_pytree, create_local_level

import jaxlds as jl
from jaxlds import structural

Y = NILE[:40] / 100 - 10


def compute_central_difference(function, x, tangent, step=1e-4):
    above, below = (
        function(jax.tree.map(lambda a, b, s=s: a + s * b, x, tangent)) for s in (step, -step)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), above, below)


def test_derivative_in_the_data_the_prior_and_fixed_fields():
    """One sequence has an interior maximum, one a variance of zero, and one no data."""
    rng = np.random.default_rng(0)
    ys = np.array([Y, (-1.0) ** np.arange(40) + rng.normal(size=40) / 10, np.nan * Y])[..., None]
    ys[0, 5] = np.nan

    @jax.jit
    def run_fit(x):
        ys, strength, weight = x
        model = create_local_level().replace({"dynamics.weights": [[weight]]}).constrain(NOISE_ONLY)
        fit = jl.fit_each(model, ys, prior=lambda m: -strength * m.emission.cov.sum(), tol=1e-20)
        return fit.model.dynamics.cov[:2], fit.model.emission.cov[:2], fit.log_likelihood

    x, tangent = (ys, 0.5, 0.9), (rng.normal(size=ys.shape), 1.0, 0.3)
    results, pullback = jax.vjp(run_fit, x)
    assert results[0][0] > 0.01 and results[0][1] < 1e-12
    weights = jax.tree.map(lambda x: rng.normal(size=x.shape), results)
    (gradient,) = pullback(weights)
    expected = compute_inner_product(weights, compute_central_difference(run_fit, x, tangent))
    assert_close(compute_inner_product(gradient, jax.tree.map(np.asarray, tangent)), expected, 1e-5)


def fit_noise_variance(y, **options):
    """The fitted variance is the mean square of y."""
    model = create_local_level(q=0.0, p0=0.0).constrain(NOISE_ONLY | {"dynamics.cov": jl.Fixed()})
    return jl.fit(model, y, **options).model.emission.cov[0]


def test_second_derivatives():
    assert_close(
        jax.hessian(lambda y: fit_noise_variance(y, tol=1e-20))(Y[:4]), np.eye(4) / 2, 1e-6
    )


def test_derivative_of_an_unconverged_fit_is_nan():
    assert np.isnan(jax.grad(lambda y: fit_noise_variance(y, max_steps=0))(100 * Y)).all()


@pytest.mark.parametrize("dtype, tol", [(np.float64, 1e-3), (np.float32, 0.02)])
def test_forecast_from_a_structural_fit_with_default_settings(dtype, tol):
    def compute_forecast(y, **options):
        fit = jl.fit(structural.model(y, structural.level()), y, **options)
        return jl.forecast(fit.model, y, 1).mean[0, 0] + jnp.log(fit.model.params["level.variance"])

    tangent = np.random.default_rng(0).normal(size=100)
    expected = compute_central_difference(
        lambda y: compute_forecast(y, tol=1e-20), NILE / 100, tangent
    )
    assert_close(
        jax.grad(compute_forecast)(cast_pytree(NILE / 100, dtype)) @ tangent, expected, tol
    )


def test_hidden_markov_model_whose_probabilities_are_redundant():
    chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]])
    model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [2.0]]), [1.0]))
    y = jl.simulate(jax.random.key(0), model, 200)[1]
    tangent = np.random.default_rng(0).normal(size=y.shape)

    def run_fit(y):
        return jl.fit(model, y, jl.EM(), tol=1e-20).model

    actual, expected = (
        jax.jvp(run_fit, (y,), (tangent,))[1],
        compute_central_difference(run_fit, y, tangent),
    )
    # The initial probabilities stay at 0 and 1, so their derivatives are zero.
    assert_close(actual.chain.initial, np.zeros(2), scale=1e-6)
    assert_close(actual.replace({"chain.initial": expected.chain.initial}), expected, 1e-5)
