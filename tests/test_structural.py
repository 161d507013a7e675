"""Structural and factor models, against statsmodels on the real data that it ships."""

import jax
import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from examples import NILE, assert_close, both_learners, cast_pytree, index_batch

import jaxlds as jl
from jaxlds import structural as st
from jaxlds.models.flat_model import build_blocks

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")

MACRO = sm.datasets.macrodata.load().data
GROWTH = 100 * np.diff(
    np.log(MACRO[["realgdp", "realcons", "realinv", "realdpi"]].to_numpy()), axis=0
)
CO2 = sm.datasets.co2.load().data["co2"].resample("QS").mean().to_numpy()[:100].copy()
CO2[[1, 2, 5, 40]] = np.nan


def assert_matches_statsmodels(model, reference, values, y, inputs=None, states=True):
    """Compare likelihood, smoothed states and forecasts with `reference` at parameters `values`."""
    reference.ssm.tolerance = 0
    expected, length = reference.smooth(values), len(y)
    past_inputs, future_inputs = (None, None) if inputs is None else np.split(inputs, [length])
    actual = jl.smooth(model, y, inputs=past_inputs)
    assert_close(actual.log_likelihood, expected.llf_obs.sum(), 1e-8)
    if states:
        assert_close(actual.mean, expected.smoothed_state.T, 1e-7)
        assert_close(actual.cov, expected.smoothed_state_cov.T, 1e-6)
    actual, expected = (
        jl.forecast(model, y, 4, inputs=inputs),
        expected.get_forecast(4, exog=future_inputs),
    )
    assert_close(np.squeeze(actual.mean), expected.predicted_mean, 1e-7)
    assert_close(np.squeeze(actual.cov), expected.var_pred_mean, 1e-7)


def assert_same_maximum(fit, reference, names, y, inputs=None, tol=2e-3):
    """`reference` finds no higher maximum, and gives the same AIC, BIC and standard errors."""
    report = jl.diagnose(fit.check(), y, inputs=inputs)
    values, errors = (
        np.concatenate([np.ravel(x[name]) for name in names])
        for x in (report.estimates, report.standard_errors)
    )
    assert fit.log_likelihood >= reference.fit(disp=False, cov_type="none").llf - 1e-6
    expected = reference.smooth(values, cov_type="approx")
    assert_close(report.aic, expected.aic)
    assert_close(report.bic, expected.bic)
    np.testing.assert_allclose(errors, expected.bse, rtol=tol)
    return values


@both_learners
def test_trend_and_seasonal_with_missing_values_in_the_diffuse_period(learner):
    fit = jl.fit(st.model(CO2, st.trend(), st.seasonal(4)), CO2, learner).check()
    reference = sm.tsa.UnobservedComponents(CO2, "lltrend", seasonal=4, use_exact_diffuse=True)
    names = [f"{name}.variance" for name in ("irregular", "level", "slope", "seasonal_4")]
    assert_matches_statsmodels(
        fit.model, reference, np.array([fit.model.params[name] for name in names]), CO2
    )
    assert fit.log_likelihood >= reference.fit(disp=False).llf - 1e-6
    assert fit.model.state_names == [
        "level",
        "slope",
        "seasonal_4",
        "seasonal_4.lag1",
        "seasonal_4.lag2",
    ]


def test_level_with_regression():
    y, x = MACRO["infl"].to_numpy()[1:-4], MACRO[["unemp", "tbilrate"]].to_numpy()[1:]
    fit = jl.fit(st.model(y, st.level(), st.regression(2)), y, inputs=x[:-4])
    reference = sm.tsa.UnobservedComponents(y, "llevel", exog=x[:-4], use_exact_diffuse=True)
    names = ["irregular.variance", "level.variance", "regression.weights"]
    assert_matches_statsmodels(
        fit.model, reference, assert_same_maximum(fit, reference, names, y, x[:-4]), y, x
    )


@both_learners
def test_arma_matches_sarimax(learner):
    y = GROWTH[:, 0] - GROWTH[:, 0].mean()
    fit, reference = (
        jl.fit(st.model(y, st.arma(2, 1)), y, learner),
        sm.tsa.SARIMAX(y, order=(2, 0, 1)),
    )
    values = assert_same_maximum(fit, reference, ["arma.ar", "arma.ma", "arma.variance"], y)
    assert_matches_statsmodels(fit.model, reference, values, y, states=False)


def test_damped_cycle():
    y = np.log(sm.datasets.sunspots.load().data["SUNACTIVITY"].to_numpy()[:200] + 10)
    fit = jl.fit(st.model(y, st.level(), st.cycle(4, 30), irregular=False), y).check()
    params = fit.model.params
    assert 9 < params["cycle.period"] < 13
    reference = sm.tsa.UnobservedComponents(
        y, "rwalk", cycle=True, stochastic_cycle=True, damped_cycle=True
    )
    reference.ssm.initialization = sm.tsa.statespace.Initialization(3)
    reference.ssm.initialization.set((0, 1), "diffuse")
    reference.ssm.initialization.set((1, 3), "stationary")
    values = [
        params["level.variance"],
        params["cycle.variance"],
        2 * np.pi / params["cycle.period"],
        params["cycle.damping"],
    ]
    assert_matches_statsmodels(fit.model, reference, np.array(values), y)


def test_trigonometric_seasonals_of_several_periods():
    model = st.model(CO2, st.level(), st.seasonal(4, 1), st.seasonal(14.5, 2))
    seasonals = [{"period": 4, "harmonics": 1}, {"period": 14.5, "harmonics": 2}]
    reference = sm.tsa.UnobservedComponents(
        CO2, "llevel", freq_seasonal=seasonals, use_exact_diffuse=True
    )
    names = ["irregular", "level", "seasonal_4", "seasonal_14_5"]
    values = np.array([model.params[f"{name}.variance"] for name in names])
    assert_matches_statsmodels(model, reference, values, CO2, states=False)


def test_drifting_regression_and_damped_trend():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2)) * [1, 1e3]
    y = rng.normal(size=60).cumsum() + 2 * x[:, 0] + x[:, 1] * (1e-3 * rng.normal(size=60).cumsum())
    y[[1, 30]] = np.nan
    components = st.trend(damped=True), st.regression(), st.regression(drifting=True)
    fit = jl.fit(st.model(y, *components, inputs=x), y, inputs=x).check()
    params = jax.device_get(fit.model.params)
    explicit_model = jl.LDS(
        (jl.Diffuse(1), jl.Stationary(1), jl.Diffuse(1)),
        jl.Linear(
            [[1, 1, 0], [0, params["slope.damping"], 0], [0, 0, 1]],
            [
                params["level.variance"],
                params["slope.variance"],
                *params["drifting_regression.variance"],
            ],
        ),
        jl.Linear(
            jl.PerStep([[[1, 0, u]] for u in x[:, 1]]),
            [params["irregular.variance"]],
            None,
            [[*params["regression.weights"], 0]],
        ),
    )
    expected = oracle.smooth(explicit_model, y[:, None], x)
    assert_close(fit.log_likelihood, expected.log_likelihood, 1e-6)
    assert params["regression.weights"] == pytest.approx(2, abs=0.5)

    contributions = st.contributions(fit.model, y, inputs=x)
    assert_close(
        contributions["drifting_regression"].mean[:, 0], expected.mean[:, 2] * x[:, 1], 1e-6
    )
    assert_close(contributions["trend"].cov[:, 0, 0], expected.cov[:, 0, 0], 1e-6)
    assert_close(
        sum(term.mean[:, 0] for term in contributions.values())[~np.isnan(y)], y[~np.isnan(y)]
    )


@pytest.mark.parametrize(
    "components",
    [(st.seasonal(12), st.trend()), (st.trend(), st.seasonal(12, 6))],
    ids=["dummy", "trigonometric"],
)
def test_rounding_error_never_determines_a_diffuse_state(components):
    rng = np.random.default_rng(0)
    ys = 100 + rng.normal(size=(100, 50, 1)).cumsum(1)
    ys[rng.random(ys.shape) < rng.uniform(0, 0.6, (100, 1, 1))] = np.nan
    model = st.model(ys, *components, pooled=True)
    joint = oracle.JointGaussian(build_blocks(model), 50)
    posteriors = [joint.condition_on(y, size=joint.z.shape[1]) for y in ys]  # Of the initial state.
    means, _, expected = map(np.array, zip(*posteriors, strict=True))
    assert 5 < np.isnan(means).any(1).sum() < 50  # These leave a direction unobserved.
    for dtype, tol in [(np.float64, 1e-9), (np.float32, 1e-4)]:
        assert_close(jl.log_likelihood(*cast_pytree((model, ys), dtype)), expected, tol)


def test_fit_each_of_ragged_series_in_float32_in_any_units():
    rng = np.random.default_rng(0)
    ys = [30 + rng.normal(size=t).cumsum() + rng.normal(size=t) for t in rng.integers(15, 60, 200)]
    ys[3][[0, 2, 9]] = np.nan
    results = {}
    for unit in (1.0, 1e-6 / 30, 1e9 / 30):
        scaled = cast_pytree([unit * y for y in ys], np.float32)
        fit = jl.fit_each(st.model(scaled, st.trend()), scaled).check()
        assert fit.log_likelihood.dtype == np.float32
        results[unit] = fit.log_likelihood + np.log(unit) * np.array(
            [np.isfinite(y).sum() - 2 for y in ys]
        )
        np.testing.assert_allclose(results[unit], results[1.0], atol=0.01)
    for i in range(12):
        reference = sm.tsa.UnobservedComponents(ys[i], "lltrend", use_exact_diffuse=True)
        assert results[1.0][i] > reference.fit(disp=False).llf - 0.01

    at_zero, variance = (
        fit.at_boundary["slope.variance"],
        fit.model.params["slope.variance"] / unit**2,
    )
    assert 50 < at_zero.sum() < 190
    assert variance[at_zero].max() < 1e-5
    assert np.median(variance[~at_zero]) > 1e-3

    scaled[0], scaled[1], scaled[2] = scaled[0] * 0 + 5, scaled[1] * np.nan, scaled[2][:2]
    mixed_fit = jl.fit_each(st.model(scaled, st.trend()), scaled)
    assert mixed_fit.status[:3].tolist() == [
        jl.Status.DEGENERATE,
        jl.Status.NO_DATA,
        jl.Status.UNDETERMINED,
    ]
    assert_close(mixed_fit.log_likelihood[3:], fit.log_likelihood[3:], 1e-5)


def test_initial_parameters_compose_with_jit_and_vmap():
    ys = np.stack([NILE, 3 * NILE[::-1]])[..., None]
    mapped = jax.jit(jax.vmap(lambda y: jl.fit(st.model(y, st.level()), y)))(ys)
    assert_close(mapped.log_likelihood, -633.4645636 - np.log([1, 3]) * 99, 1e-8)
    assert_close(jl.log_likelihood(mapped.model, ys), mapped.log_likelihood)
    assert_close(jax.vmap(jl.log_likelihood)(mapped.model, ys), mapped.log_likelihood)
    gradient = jax.grad(jl.log_likelihood)(index_batch(mapped.model, 0), NILE)
    assert abs(gradient.params["level.variance"]) < 1e-7


def test_dynamic_factor():
    y = (GROWTH - GROWTH.mean(0))[:, 1:]
    y[5:9, 1] = y[50] = np.nan
    model = st.dynamic_factor(y, 1, order=2).replace({"emission.bias": None})
    fit = jl.fit(model, y, jl.EM()).check()
    report, reference = jl.diagnose(fit, y), sm.tsa.DynamicFactor(y, k_factors=1, factor_order=2)
    values, errors = (
        np.concatenate([x["emission.weights"][:, 0], x["emission.cov"], x["dynamics.weights"][0]])
        for x in (report.estimates, report.standard_errors)
    )
    assert_matches_statsmodels(fit.model, reference, values, y)
    assert fit.log_likelihood >= reference.fit(disp=False, maxiter=200).llf - 1e-6
    np.testing.assert_allclose(errors, reference.smooth(values, cov_type="approx").bse, rtol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: st.model(NILE), "no state"),
        (lambda: st.model(NILE, st.level(), st.trend()), "Two components have a level"),
        (lambda: st.model(NILE, st.level), "not a component"),
        (lambda: st.model(np.ones((5, 20)), st.level()), r"\(N, T, 1\).*one channel"),
        (lambda: st.model([1, np.inf], st.level()), r"y\[1, 0\] is inf"),
        (lambda: st.model(NILE, st.regression(drifting=True)), "pass inputs"),
        (lambda: st.model(NILE, st.trend(), st.cycle(3, 9, name="slope")), "have a slope"),
        (lambda: st.seasonal(52.18), "harmonics"),
        (lambda: st.seasonal(4, 3), "half the period"),
        (lambda: st.cycle(8, 4), "shortest < longest"),
        (lambda: st.dynamic_factor(GROWTH, 4), "fewer than the 4 channels"),
        (
            lambda: jl.fit(st.model(NILE, st.level()).replace({"level.variance": -1.0}), NILE),
            "level.variance is -1",
        ),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_variation_below_float32_resolution_raises():
    with jax.enable_x64(False), pytest.raises(ValueError, match="Subtract the level"):
        st.model([NILE, 1e12 + NILE], st.level())


def test_low_frequency_harmonics_with_a_trend_in_float32():
    """The first observations barely identify the diffuse states."""
    noise = np.random.default_rng(0).normal(size=(2, 300))
    y = 1000 + 10 * np.sin(np.arange(300) * 2 * np.pi / 365.25) + noise[0].cumsum() + noise[1]
    model = st.model(y, st.trend(), st.seasonal(365.25, 3))
    expected = oracle.smooth(jax.device_get(build_blocks(model)), y[:, None])
    with jax.enable_x64(False):
        actual = jax.device_get(jl.smooth(model, y))
    assert actual.mean.dtype == np.float32
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)
    deviation = np.sqrt(np.diagonal(expected.cov, axis1=1, axis2=2))
    assert (abs(actual.mean - expected.mean) < 0.01 * deviation).all()
