"""The report of `diagnose`. test_structural also compares standard errors with statsmodels."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from examples import NILE, assert_close, cast_pytree
from scipy import stats
from statsmodels.stats.diagnostic import acorr_ljungbox

import jaxlds as jl
from jaxlds import structural as st
from jaxlds.diagnostics import residuals


def test_batch_in_float32_matches_statsmodels():
    ys = cast_pytree(
        [NILE, 1e-6 * NILE[:60], np.cos(np.pi * np.arange(40)), np.full(9, np.nan)], np.float32
    )
    with jax.enable_x64(False):
        fit = jl.fit_each(st.model(ys, st.level()), ys)
        report = jl.diagnose(fit, ys)
    for i, unit in enumerate([1, 1e-6]):
        values, errors = (
            np.array([x["irregular.variance"][i], x["level.variance"][i]]) / unit**2
            for x in (report.estimates, report.standard_errors)
        )
        y = ys[i].astype(float) / unit
        expected = sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True).smooth(
            values, cov_type="approx"
        )
        np.testing.assert_allclose(errors, expected.bse, rtol=5e-3)
        expected_residuals = expected.standardized_forecasts_error[0, 1:]
        assert_close(
            report.residuals[i, : len(y), 0],
            np.r_[np.nan, expected_residuals],
            1e-6,
            allow_nan=True,
        )
        assert_close(
            tuple(x[i, 0] for x in report.ljung_box),
            tuple(acorr_ljungbox(expected_residuals, [10]).iloc[0]),
            1e-6,
        )
        assert_close(
            tuple(x[i, 0] for x in report.jarque_bera),
            tuple(stats.jarque_bera(expected_residuals)),
            1e-6,
        )

    low, high = report.interval(0.9)["level.variance"]
    assert 0 < low[0] < 1469 < high[0]
    assert np.isnan(report.standard_errors["level.variance"][2:]).all()
    assert np.isfinite(report.standard_errors["irregular.variance"][2])
    assert "at boundary" in report.summary(2)
    assert "4 fits: 3 CONVERGED, 1 NO_DATA" in report.summary()
    assert "CONVERGED after" in report.summary(0) and "-633.46" in report.summary(0)
    with jax.enable_x64(False), pytest.raises(ValueError, match="fitted to"):
        jl.diagnose(fit, [2 * y for y in ys])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unidentified_parameters_have_nan_standard_errors(dtype):
    """The likelihood depends on C and Q only through C^2 Q, and state 1 is never observed."""
    dynamics = jl.Linear(np.diag([0.8, 0.5]), [1.0, 1.0])
    model = jl.LDS(jl.Stationary(), dynamics, jl.Linear([[1.0, 0.0]], [1.0]))
    y = jl.simulate(jax.random.key(0), model, 300)[1]
    free = {"dynamics.weights": jl.Free([[1, 0], [0, 0]]), "emission.weights": jl.Free([[1, 0]])}
    model, y = cast_pytree((model.constrain(free), y), dtype)
    report = jl.diagnose(jl.fit(model, y).check(), y)
    assert {path: flags.ravel().tolist() for path, flags in report.unidentified.items()} == {
        "dynamics.cov": [True, True],
        "dynamics.weights": [False] * 4,
        "emission.cov": [False],
        "emission.weights": [True, False],
    }
    assert np.isnan(report.standard_errors["dynamics.cov"]).all()
    assert report.summary().count("unidentified") == 3

    # Identified parameters have the standard errors of a model with the others fixed.
    reference = sm.tsa.SARIMAX(y.astype(float), order=(1, 0, 0), measurement_error=True)
    expected = reference.fit(disp=False, cov_type="approx")
    errors = (
        report.standard_errors["dynamics.weights"][0, 0],
        report.standard_errors["emission.cov"][0],
    )
    np.testing.assert_allclose(errors, expected.bse[:2], rtol=0.01)


def test_chi_square_tails_match_scipy():
    degrees_of_freedom, statistic = np.meshgrid(
        [1, 2, 3, 4, 9, 10, 401], [0, 0.01, 3, 25, 450, np.inf, np.nan]
    )
    actual = residuals.compute_chi_square_tail(degrees_of_freedom, statistic)
    np.testing.assert_allclose(actual, stats.chi2.sf(statistic, degrees_of_freedom), 1e-11)
