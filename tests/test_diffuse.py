"""Diffuse states with very small loadings or none, and models without observation noise."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from differences import compute_central_difference, compute_inner_product
from examples import assert_close, cast_pytree
from hypothesis import example, given
from hypothesis import strategies as st

import jaxlds as jl
from jaxlds import structural

STEPS = 24
TIME = np.arange(STEPS)
TOLERANCES = {np.float64: 1e-7, np.float32: 3e-3}
REGRESSORS = {
    "sine": np.sin(2 * np.pi * (TIME + 12) / 12),  # It starts at -2.4e-16.
    "ramp": 1 / (1 + np.exp(-2.0 * (TIME - 17))),
    "bell": np.exp(-((TIME - 12.0) ** 2)),
}


def make_regression(x, noise=0.04):
    """A level and a constant coefficient, both diffuse, and data for them."""
    emission = jl.Linear(jl.PerStep(np.c_[np.ones(STEPS), x][:, None]), [noise])
    y = 5 + 0.5 * x + 0.2 * np.random.default_rng(0).normal(size=STEPS)
    y[4] = np.nan
    return jl.LDS(jl.Diffuse(), jl.Linear(np.eye(2), [1e-2, 0]), emission), y[:, None]


def make_step_regressor(exponent):
    return np.r_[0, 10.0**exponent, -(10.0**exponent), np.cos(TIME[3:])]


compute_gradient = jax.jit(jax.grad(jl.log_likelihood))


def assert_matches_least_squares(model, y, dtype):
    tol, (cast_model, cast_y) = TOLERANCES[dtype], cast_pytree((model, y), dtype)
    assert_close(jl.smooth(cast_model, cast_y), oracle.smooth(model, y), tol)
    filtered, expected = jl.filter(cast_model, cast_y), oracle.filter(model, y)
    assert_close(filtered.log_likelihood, expected.log_likelihood, tol)
    assert_close(
        (filtered.mean[15:], filtered.cov[15:]), (expected.mean[15:], expected.cov[15:]), tol
    )
    rng = np.random.default_rng(1)
    tangent = jax.tree.map(lambda x: 0.1 * x * rng.normal(size=x.shape), model)
    expected_derivative = compute_central_difference(
        lambda model: oracle.log_likelihood(model, y), (model,), (tangent,)
    )
    assert_close(
        compute_inner_product(compute_gradient(cast_model, cast_y), tangent),
        expected_derivative,
        10 * tol,
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", REGRESSORS)
def test_regressor_that_starts_near_zero(name, dtype):
    assert_matches_least_squares(*make_regression(REGRESSORS[name]), dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("exponent", [-80, -39, -20, -11])
def test_gradient_without_noise_is_continuous_at_a_zero_loading(dtype, exponent):
    actual, expected = (
        compute_gradient(*cast_pytree(make_regression(make_step_regressor(x), 0.0), dtype))
        for x in (exponent, -np.inf)
    )
    assert_close(actual, expected, TOLERANCES[dtype])


# Hypothesis seeds the examples from this function's source. They miss loadings near
# 1e-4 * sqrt(noise), where smoothed variances have the larger error that docs/accuracy.md gives.
@pytest.mark.parametrize("dtype", TOLERANCES)
@given(exponent=st.floats(-40, 0), noise=st.sampled_from([0, 1e-12, 0.04]))
@example(exponent=-300, noise=0.04)
def test_results_are_continuous_as_a_loading_goes_to_zero(dtype, exponent, noise):
    assert_matches_least_squares(*make_regression(make_step_regressor(exponent), noise), dtype)


@given(exponent=st.floats(-40, 0))
def test_stream_recovers_from_a_tiny_loading(exponent):
    model, y = make_regression(make_step_regressor(exponent))
    stream = None
    for t in range(STEPS):
        weights = jl.PerStep(model.emission.weights.values[t : t + 1])
        stream = jl.update(model.replace({"emission.weights": weights}), y[t], stream)
    expected = oracle.filter(model, y)
    assert_close(
        (stream.mean, stream.cov, stream.log_likelihood),
        (expected.mean[-1], expected.cov[-1], expected.log_likelihood),
    )


def test_samples_and_their_derivative_with_a_tiny_loading():
    model, y = make_regression(make_step_regressor(-15))

    def sample(model):
        return jl.sample_posterior(jax.random.key(0), model, y)

    tangent = jax.tree.map(lambda x: 0.1 * x * np.cos(np.arange(x.size)).reshape(x.shape), model)
    value, derivative = jax.jit(lambda *x: jax.jvp(sample, *x))((model,), (tangent,))
    expected = oracle.smooth(model, y)
    assert abs((value - expected.mean) / np.sqrt(np.diagonal(expected.cov, 0, 1, 2))).max() < 4
    assert_close(value, sample(model))
    assert_close(derivative, compute_central_difference(sample, (model,), (tangent,), h=1e-2), 1e-6)


@pytest.mark.parametrize("size", [1e-4, 1e-9, 1e-17, 0])
def test_tiny_constant_loading_in_the_first_channel(size):
    model = jl.LDS(jl.Diffuse(), jl.Linear([[0.9]], [1.0]), jl.Linear([[size], [1.0]], [1.0, 0.5]))
    y = np.random.default_rng(0).normal(size=(7, 2))
    assert_close(jl.smooth(model, y), oracle.smooth(model, y))


def simulate_weekly_series(seed, steps):
    """A level and six weekday effects; the seventh day is never observed."""
    rng, time = np.random.default_rng(seed), np.arange(steps)
    y = 100 + rng.normal(size=steps).cumsum() + np.array([0, 2, 1, 3, 8, 12, 0])[time % 7]
    return np.where(time % 7 == 6, np.nan, y + 0.7 * rng.normal(size=steps))


def solve_kriging(y, level_variance, noise, horizon):
    """The mean and variance of the next values, and the restricted log-likelihood."""
    time = np.arange(len(y) + horizon)
    observed_indices, forecast_indices = np.flatnonzero(~np.isnan(y)), time[len(y) :]
    cov = level_variance * np.minimum(time[:, None], time) + noise * np.eye(len(time))
    design = np.eye(7)[time % 7, :6]
    system = np.block(
        [
            [cov[np.ix_(observed_indices, observed_indices)], design[observed_indices]],
            [design[observed_indices].T, np.zeros((6, 6))],
        ]
    )
    right_side = np.vstack(
        [cov[np.ix_(observed_indices, forecast_indices)], design[forecast_indices].T]
    )
    weights, data = np.linalg.solve(system, right_side), np.r_[y[observed_indices], np.zeros(6)]
    deviance = np.linalg.slogdet(system)[1] + data @ np.linalg.solve(system, data)
    return (
        data @ weights,
        cov[forecast_indices, forecast_indices] - (right_side * weights).sum(0),
        -deviance / 2,
    )


@pytest.mark.parametrize("harmonics", [None, 3])
def test_weekday_that_is_never_observed(harmonics):
    y = simulate_weekly_series(0, 700)
    season = structural.seasonal(7, harmonics, stochastic=False)
    with jax.enable_x64(False):
        model = structural.model(y, structural.level(), season)
        if harmonics is None:
            model = jl.fit(model, y).check().model
        forecast = jl.forecast(model, y, 7)
    variances = np.array([model.params[f"{name}.variance"] for name in ("level", "irregular")])
    mean, variance, log_likelihood = solve_kriging(y, *variances, 6)
    assert_close((forecast.mean[:6, 0], forecast.cov[:6, 0, 0]), (mean, variance), 1e-4)
    assert np.isnan(forecast.mean[6, 0])
    assert forecast.cov[6, 0, 0] == np.inf
    if harmonics is None:
        for perturbation in (*np.eye(2), *-np.eye(2)):
            assert solve_kriging(y, *variances * (1 + 0.01 * perturbation), 1)[2] < log_likelihood


def test_smoother_marks_only_the_states_that_are_undetermined():
    """Two random walks are observed as a sum, or the second one has no loading."""
    model, y = make_regression(0.5 * np.ones(STEPS))
    result = jl.smooth(model, y)
    assert np.isnan(result.mean).all()
    assert (result.cov == np.inf).all()
    merged = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1e-2]), jl.Linear([[1.0]], [0.04]))
    expected = oracle.smooth(merged, y)
    assert_close(result.log_likelihood, expected.log_likelihood - np.log(1.25) / 2)

    # The coefficient has zero loadings. With `decay=0` it is known to be zero after step 0.
    model, y = make_regression(np.zeros(STEPS))
    for decay, undetermined_steps in ((1.0, STEPS), (0.5, STEPS), (0.0, 1)):
        result = jl.smooth(model.replace({"dynamics.weights": np.diag([1, decay])}), y)
        expected = oracle.smooth(merged, y)
        assert_close((result.mean[:, :1], result.cov[:, :1, :1]), (expected.mean, expected.cov))
        assert_close(result.log_likelihood, expected.log_likelihood)
        assert np.isnan(result.mean[:, 1]).tolist() == (undetermined_steps > TIME).tolist()


def build_airline_model(params, period):
    """ARIMA(0,1,1)(0,1,1): the lags of y, then those of the shocks. There is no other noise."""
    a, b, variance = params
    lags, zeros = period + 1, jnp.zeros(period - 2, params.dtype)
    row = jnp.hstack([1, zeros, 1, -1, 1, a, zeros, b, a * b])
    shift = np.eye(len(row), k=-1, dtype=params.dtype)
    shift[lags] = 0
    dynamics = jl.Linear(
        jnp.asarray(shift).at[0].set(row), jnp.zeros_like(row).at[lags].set(variance)
    )
    emission = jl.Linear(row[None], jnp.zeros_like(row[:1]))
    return jl.LDS((jl.Diffuse(lags), jl.Stationary(lags + 1)), dynamics, emission)


def compute_moving_average_likelihood(params, y, period):
    a, b, variance = params
    w = np.diff(y)[period:] - np.diff(y)[:-period]
    weights = np.convolve([1, a], np.r_[1, np.zeros(period - 1), b])
    loadings = sum(c * np.eye(len(w), len(y), period + 1 - k) for k, c in enumerate(weights))
    cov = variance * loadings @ loadings.T
    return -(np.linalg.slogdet(cov)[1] + w @ np.linalg.solve(cov, w)) / 2


compute_airline_gradient = jax.jit(
    jax.grad(lambda p, y: jl.log_likelihood(build_airline_model(p, 4), y))
)


@pytest.mark.parametrize("dtype", TOLERANCES)
@given(a=st.floats(-0.95, 0.95), b=st.floats(-0.95, 0.95), exponent=st.integers(-4, 4))
@example(a=-0.3, b=-0.4, exponent=0)
@example(a=0.01, b=-0.6, exponent=0)
def test_gradient_of_a_seasonal_arima(dtype, a, b, exponent):
    y = 10.0**exponent * np.random.default_rng(0).normal(size=80).cumsum()
    params, units = np.array([a, b, 100.0**exponent]), np.array([1, 1, 100.0**exponent])
    expected = np.array(
        [
            compute_central_difference(
                lambda p: compute_moving_average_likelihood(p, y, 4), (params,), (x,)
            )
            for x in np.diag(units)
        ]
    )
    with jax.enable_x64(dtype is np.float64):
        gradient = compute_airline_gradient(params.astype(dtype), y.astype(dtype))
    assert_close(gradient * units, expected, TOLERANCES[dtype], scale=abs(expected).max())
