"""The relations to statsmodels and KFAS that docs/models.md states for the diffuse likelihood."""

import pathlib

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.tsa.statespace.tests import results as stored_results

import jaxlds as jl
from jaxlds import structural

HALF_LOG_2PI = np.log(2 * np.pi) / 2
Y = np.random.default_rng(0).normal(size=40).cumsum()


@pytest.mark.parametrize("period", [None, 4])
def test_unobserved_components_likelihood(period):
    components = [structural.trend(), *([structural.seasonal(period)] if period else [])]
    variances = {"irregular.variance": 1.5, "level.variance": 0.8, "slope.variance": 0.1}
    variances |= {"seasonal_4.variance": 0.3} if period else {}
    actual = jl.log_likelihood(structural.model(Y, *components).replace(variances), Y)
    exact, approximate = (
        sm.tsa.UnobservedComponents(Y, "lltrend", seasonal=period, use_exact_diffuse=is_exact)
        for is_exact in (True, False)
    )
    params, diffuse_count = list(variances.values()), exact.k_states
    assert actual == pytest.approx(exact.loglike(params), abs=1e-8)
    # The dynamics of a trend and s seasonal effects give abs(det(X)) = s ** 2.
    offset = diffuse_count * HALF_LOG_2PI + 2 * np.log(period or 1)
    assert actual + offset == pytest.approx(approximate.loglike(params), abs=1e-4)


def test_sarimax_likelihood():
    params = [0.5, 0.3, 1.2]  # AR, MA and the innovation variance.
    exact, approximate, differenced = (
        sm.tsa.SARIMAX(Y, order=(1, 1, 1), **options)
        for options in ({"use_exact_diffuse": True}, {}, {"simple_differencing": True})
    )
    exact.update(params)
    process_cov = exact["selection"] @ exact["state_cov"] @ exact["selection"].T
    model = jl.LDS(
        (jl.Diffuse(1), jl.Stationary(2)),
        jl.Linear(exact["transition"], process_cov),
        jl.Linear(exact["design"], [0.0]),
    )
    actual = jl.log_likelihood(model, Y)
    assert actual == pytest.approx(exact.loglike(params), abs=1e-8)
    assert actual + HALF_LOG_2PI == pytest.approx(approximate.loglike(params), abs=1e-4)
    assert actual + HALF_LOG_2PI == pytest.approx(differenced.loglike(params), abs=1e-8)


@pytest.mark.parametrize("is_missing", [False, True])
def test_kfas_omits_the_constant_of_each_diffuse_state(is_missing):
    y = np.array([10.2394, np.nan if is_missing else 4.2039, 6.123123, *[1.0] * 7])
    dynamics = jl.Linear([[1.0, 1.0], [0.0, 1.0]], [8.253, 2.334])
    model = jl.LDS(jl.Diffuse(), dynamics, jl.Linear([[1.0, 0.0]], [1.993]))
    name = f"results_exact_initial_local_linear_trend{'_missing' * is_missing}_R.csv"
    expected = pd.read_csv(pathlib.Path(stored_results.__file__).parent / name)["llf"][0]
    assert jl.log_likelihood(model, y) + 2 * HALF_LOG_2PI == pytest.approx(expected, abs=1e-8)
