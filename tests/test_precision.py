"""In float32 a result is close to that of float64, or the call raises an error."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from examples import NOISE_ONLY, assert_close, cast_pytree, create_local_level
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxlds as jl

KEY, UTM_NORTHING, T = jax.random.key(0), 5_572_000.0, 200
NOISE, SHOCKS = np.random.default_rng(0).normal(size=(2, T))
RANDOM_WALK = SHOCKS.cumsum() + NOISE
LEVEL = create_local_level(p0=1e14).constrain(NOISE_ONLY)
PRECISION_MESSAGE = "float32 cannot resolve"


@pytest.fixture(autouse=True)
def use_float32():
    with jax.enable_x64(False):
        yield


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.floats(2, 8), st.floats(-3, 0), st.floats(-6, 3), st.booleans())
def test_track_is_accurate_or_raises(log_offset, log_acceleration, log_unit, is_float32):
    acceleration, unit = 10**log_acceleration, 10**log_unit
    path = (1.3 + acceleration * SHOCKS.cumsum()).cumsum() + NOISE
    variances = np.array([1, acceleration**2])
    dynamics = jl.Linear([[1.0, 1.0], [0.0, 1.0]], [0.0, variances[1] * unit**2])
    model = jl.LDS(jl.Diffuse(), dynamics, jl.Linear([[1.0, 0.0]], [unit**2]))
    y = (10**log_offset + path) * unit
    try:
        result = jl.smooth(model, y.astype(np.float32) if is_float32 else y)
    except ValueError as error:
        assert PRECISION_MESSAGE in str(error) and log_offset > 4.4
        return
    expected = UnobservedComponents(path, "strend", use_exact_diffuse=True).smooth(variances)
    error = np.asarray(result.mean[:, 1], float) / unit - expected.smoothed_state[1]
    assert np.max(abs(error) / expected.smoothed_state_cov[1, 1] ** 0.5) < 0.5
    assert abs(result.log_likelihood + (T - 2) * np.log(unit) - expected.llf_obs[2:].sum()) < 3


@pytest.mark.parametrize(
    "function",
    [
        jl.filter,
        lambda model, y: jl.log_likelihood(model, [y[:5] - UTM_NORTHING, y]),
        lambda model, y: jl.forecast(model, y, 2),
        lambda model, y: jl.update(model, y[0]),
    ],
)
def test_error_names_the_channel_and_the_remedy(function):
    with pytest.raises(ValueError, match=r"Channel 0 of y(\[1\])? .*Subtract an offset.*x64"):
        function(LEVEL, np.float32(UTM_NORTHING + RANDOM_WALK))


def test_traced_values_give_nan_for_that_sequence():
    ys = np.stack([RANDOM_WALK, UTM_NORTHING + RANDOM_WALK])[..., None]
    log_likelihoods, pullback = jax.vjp(lambda ys: jl.log_likelihood(LEVEL, ys), np.float32(ys))
    (gradient,) = pullback(np.ones(2, np.float32))
    assert_close(
        log_likelihoods[0], jl.log_likelihood(LEVEL, [RANDOM_WALK[:5], RANDOM_WALK])[1], 1e-5
    )
    mapped = jax.vmap(lambda y: jl.log_likelihood(LEVEL, y))(ys)
    assert_close(mapped, log_likelihoods, 1e-5, allow_nan=True)
    assert (
        np.isnan(log_likelihoods[1])
        and np.isnan(gradient[1]).all()
        and np.isfinite(gradient[0]).all()
    )


def test_outliers_and_noiseless_or_smooth_data_are_accepted():
    outlier = np.where(np.arange(T) == 9, 1e9, RANDOM_WALK)
    smooth = 1e3 + 1e-6 * np.arange(T)
    for model, y in (
        (LEVEL, outlier),
        (LEVEL, smooth),
        (create_local_level(r=1e-30), 1e3 + RANDOM_WALK),
    ):
        assert_close(jl.filter(model, y).mean[-1, 0], y[-1], 0.1)


def test_two_precise_sensors_of_one_state_raise():
    model = LEVEL.replace({"emission.weights": [[1.0], [1.0]], "emission.cov": [1e-8, 1e-8]})
    with pytest.raises(ValueError, match=PRECISION_MESSAGE):
        jl.log_likelihood(model, 1e4 + np.c_[RANDOM_WALK, RANDOM_WALK])


def test_precision_of_inputs_is_checked():
    model, seconds = LEVEL.replace({"emission.input_weights": [[1.0]]}), 1.7e9 + np.arange(T)
    with pytest.raises(ValueError, match=r"A term in channel 0 .* Centre the inputs"):
        jl.log_likelihood(model, RANDOM_WALK, inputs=np.float32(seconds))
    negligible = model.replace({"emission.input_weights": [[1e-9]]})
    expected = jl.log_likelihood(model, RANDOM_WALK, inputs=1e-9 * seconds)
    assert_close(jl.log_likelihood(negligible, RANDOM_WALK, inputs=seconds), expected, 1e-5)
    for call in (jl.fit, lambda _, y, inputs: jl.initialize(y, 1, inputs=inputs)):
        with pytest.raises(ValueError, match=r"Column 0 of inputs\S* varies by only"):
            call(negligible, [RANDOM_WALK, RANDOM_WALK[:3]], inputs=[seconds, seconds[:3]])


def test_precision_check_of_a_fit_uses_the_fitted_noise():
    model = cast_pytree(LEVEL.replace({"emission.cov": [1e4], "dynamics.cov": [1e4]}), np.float32)
    ys = np.float32([RANDOM_WALK, UTM_NORTHING + RANDOM_WALK, np.full(T, UTM_NORTHING)])[..., None]
    with pytest.raises(ValueError, match=r"Channel 0 of y\[1\].*the fitted model's noise"):
        jl.fit_each(model, ys)
    fit = jax.jit(jl.fit_each)(model, ys)
    assert list(fit.status) == [jl.Status.CONVERGED, jl.Status.FAILED, jl.Status.DEGENERATE]
    assert np.isnan(fit.model.emission.cov[:, 0]).tolist() == [False, True, False]


def test_noise_at_its_lower_bound_is_accepted_for_noiseless_data():
    ramp = 0.1 * np.arange(T)
    noise_floor = (np.finfo(np.float32).eps * ramp.max()) ** 2
    dynamics = jl.Linear([[1.0, 1.0], [0.0, 1.0]], [0.0, 1e-20])
    model = jl.LDS(jl.Diffuse(), dynamics, jl.Linear([[1.0, 0.0]], [noise_floor]))
    assert_close(jl.smooth(model, ramp).mean[:, 0], ramp, 1e-4)
    with pytest.raises(
        ValueError, match=PRECISION_MESSAGE
    ):  # No offset, but real noise of that size.
        jl.smooth(
            model.replace({"emission.cov": [4 * noise_floor]}), ramp + 2 * noise_floor**0.5 * NOISE
        )


def measure_range(sensor, z):
    return jax.numpy.linalg.norm(z - sensor)


def test_large_states_with_small_observations_raise():
    def compute_likelihood(origin):
        emission = jl.Nonlinear(measure_range, [0.01], params=np.array([origin, 0.0]))
        initial = jl.Gaussian([origin + 30, 40.0], [1.0, 1.0])
        model = jl.SSM(initial, jl.Linear(np.eye(2), [0.01, 0.01]), emission)
        return jl.log_likelihood(model, np.full(5, 50.0), method=jl.Extended())

    with jax.enable_x64(False):
        assert compute_likelihood(100.0) == pytest.approx(float(compute_likelihood(0.0)), abs=1e-3)
        with pytest.raises(ValueError, match="Centre the inputs or the states"):
            compute_likelihood(5.5e6)
