"""Text representations and plots. Results are constructed directly, to avoid compilation."""

import dataclasses
import io
import subprocess
import sys

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from examples import NOISE_ONLY, create_local_level, stack_pytrees
from matplotlib import pyplot as plt
from test_storage import MODELS

import jaxlds as jl
from jaxlds import plot

matplotlib.use("Agg")
STEP_COUNT, LOG_LIKELIHOOD = 5, np.array(-3.0)
MEAN = np.arange(10.0).reshape(STEP_COUNT, 2)
COV = np.tile([[2.5, 1.5], [1.5, 2.5]], (STEP_COUNT, 1, 1))
FILTERED = jl.Filtered(MEAN, COV, LOG_LIKELIHOOD, state_names=("east", "north"))
Y = pd.DataFrame(
    MEAN + 1, pd.period_range("2024-01", periods=STEP_COUNT, freq="M"), [r"$\x$", "_b"]
)


def create_fit(*history):
    steps, status = np.int32(len(history) - 1), np.int32(0)
    return jl.Fit(create_local_level(), np.array(history[-1]), np.array(history), steps, status, {})


@pytest.fixture(autouse=True)
def render_and_close_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), format="svg")
    plt.close("all")


def get_vertical_extent(band):
    return band.get_paths()[0].get_extents().intervaly


def test_repr_of_models_and_results():
    assert repr(create_local_level(q=0.25).constrain(NOISE_ONLY)).splitlines()[::2] == [
        "LDS(Gaussian, Linear, Linear): 1 state, 1 channel",
        "  initial.cov       [1]     Fixed()",
        "  dynamics.cov      [0.25]",
        "  emission.cov      [1]",
    ]
    assert "cov             float64[5, 2, 2] from 1.5 to 2.5" in repr(FILTERED)
    assert repr(create_fit(-9.0, -3.5)).startswith(
        "CONVERGED after 1 step\nlog-likelihood -3.5\nLDS"
    )
    assert repr(stack_pytrees([create_fit(-9.0, -3.5)] * 3)).startswith("3 fits: 3 CONVERGED")
    for printable in [*MODELS.values(), FILTERED, create_fit(-1.0)]:
        texts = [repr(printable), repr(jax.tree.map(lambda _: None, printable))]
        jax.eval_shape(lambda x, texts=texts: texts.append(repr(x)), printable)
        assert all(type(printable).__name__ in text for text in texts[1:])
        assert max(map(len, texts[0].splitlines())) < 110


def test_ellipse_matches_the_covariance_and_level():
    ellipse = plot.track(FILTERED, Y, level=1 - np.exp(-0.5), truth=MEAN).patches[2]
    np.testing.assert_allclose([*ellipse.center, ellipse.width, ellipse.height], [4, 5, 2, 4])
    assert np.isclose(ellipse.angle % 180, 135)


def test_state_and_forecast_bands_match_the_intervals():
    (ax,) = plot.states(FILTERED, Y, which="north", level=0.9)
    lower, upper = FILTERED.interval(0.9)
    np.testing.assert_allclose(get_vertical_extent(ax.collections[0]), [lower[0, 1], upper[-1, 1]])
    first, _ = plot.forecast(jl.Forecast(MEAN, COV, LOG_LIKELIHOOD, None), Y, levels=[0.5, 0.9])
    np.testing.assert_allclose(
        get_vertical_extent(first.collections[1]), [lower[0, 0], upper[-1, 0]]
    )
    assert first.lines[-1].get_xdata()[0] == np.datetime64("2024-06-01")


def test_series_selects_a_sequence_without_its_padding():
    table = pd.DataFrame({"id": list("aaaaabbb"), "t": [*range(5), 2, 3, 4], "v": np.arange(8.0)})
    ys = jl.panel(table, "id", "t", "v")
    marginals = jl.Marginals(MEAN[:, :1], COV[:, :1, :1], LOG_LIKELIHOOD)
    data, level = plot.components({"level": stack_pytrees([marginals, marginals])}, ys, series="b")
    assert data.lines[0].get_xydata().tolist() == [[2, 5], [3, 6], [4, 7]]
    assert level.get_ylabel() == "level" and len(level.lines[0].get_ydata()) == 3
    with pytest.raises(ValueError, match="pick one with series="):
        plot.states(stack_pytrees([marginals, marginals]), ys)


def test_series_selects_the_truth_from_a_batch():
    results, truth = stack_pytrees([FILTERED] * 3), MEAN + 100 * np.arange(3)[:, None, None]
    ys = [Y, Y[:3], Y]
    for truth_argument in (
        truth,
        [truth[0], truth[1, :3], truth[2]],
        truth[1],
        jl.States(None, truth),
    ):
        ax = plot.track(results, ys, truth=truth_argument, series=1)
        np.testing.assert_array_equal(ax.lines[0].get_xydata(), truth[1, :3])
        (ax,) = plot.states(results, ys, which="north", truth=truth_argument, series=1)
        np.testing.assert_array_equal(ax.lines[-1].get_ydata(), truth[1, :3, 1])
    with pytest.raises(ValueError, match=r"truth has shape \(2, 5\); expected \(5, 2\)"):
        plot.states(FILTERED, truth=MEAN.T)


def test_plotted_data_are_matched_to_channels_by_name():
    result = jl.Predicted(MEAN, COV, LOG_LIKELIHOOD, None, channel_names=tuple(Y))
    assert plot.states(result)[1].get_ylabel() == "_b"
    _, ax = plot.states(result, Y.iloc[:, ::-1])
    assert ax.get_ylabel() == "_b" and ax.lines[-1].get_ydata().tolist() == Y["_b"].tolist()


def test_tables_and_bands_use_the_interval_methods_of_the_result(monkeypatch):
    monkeypatch.setattr(jl.Marginals, "interval", lambda x, level: (x.mean - 1, x.mean + level))
    table = jl.to_frame(FILTERED, level=0.5)
    np.testing.assert_array_equal(table[["lower", "upper"]], np.c_[MEAN - 1, MEAN + 0.5])
    monkeypatch.setattr(jl.Predicted, "state_interval", lambda x, _: (MEAN - 2, MEAN))
    predicted = jl.Predicted(MEAN, COV, LOG_LIKELIHOOD, jl.Gaussian(MEAN, COV))
    np.testing.assert_array_equal(jl.to_frame(predicted, state=True)["lower"], MEAN - 2)
    ax, _ = plot.states(stack_pytrees([FILTERED] * 2), level=0.5, series=1)
    np.testing.assert_allclose(get_vertical_extent(ax.collections[0]), [-1, 8.5])


def test_report_names_channels_and_skips_fits_without_estimates():
    model = jl.LDS(
        jl.Diffuse(), create_local_level().dynamics, jl.Linear(np.ones((2, 1)), [1.0, 2.0])
    )
    model = dataclasses.replace(model, channel_names=("east", "north"))
    model = model.constrain({"dynamics": jl.Fixed(), "emission.weights": jl.Fixed()})
    flags, estimates = {"emission.cov": np.zeros((2, 2), bool)}, np.array([[1, 2], [np.nan] * 2])
    fit = dataclasses.replace(
        stack_pytrees([create_fit(0.0)] * 2), model=stack_pytrees([model] * 2), at_boundary=flags
    )
    values, test_results = {"emission.cov": estimates}, np.full((2, 2, 2), 0.5)
    report = jl.Diagnostics(
        fit, values, values, flags, np.zeros(2), np.zeros(2), None, test_results, test_results
    )
    assert report.summary().splitlines()[3].split()[:3] == ["emission.cov[north]", "2", "2"]
    assert "Ljung-Box for north: 0.50" in report.summary(0)


def test_correction_plots_the_likelihood_of_the_observation():
    ax = plot.correction(create_local_level(r=4.0), np.array([1.0, np.nan, 3, 2]), step=2)
    x, density = ax.lines[2].get_data()
    np.testing.assert_allclose([x[density.argmax()], density.max()], [3, (8 * np.pi) ** -0.5])


def test_regime_and_learning_plots_show_their_data():
    probs = np.array([[0.25, 0.75]] * STEP_COUNT)
    _, ax = plot.regimes(jl.Regimes(probs, LOG_LIKELIHOOD), Y, names=["_low", "$high$"])
    np.testing.assert_allclose(get_vertical_extent(ax.collections[1]), [0.25, 1])
    assert len(ax.get_legend().texts) == 2
    ax = plot.learning({"slow": create_fit(-9.0, -5.0, -4.0), "fast": create_fit(-9.0, -3.0)})
    assert [line.get_ydata().tolist() for line in ax.lines] == [[6, 2, 1], [6, 0]]


def test_residual_plot_shows_the_autocorrelations():
    residuals = (-1.0) ** np.arange(20)[:, None]
    report = jl.Diagnostics(create_fit(0.0), {}, {}, {}, 0, 0, residuals, None, None)
    heights = [bar.get_height() for bar in plot.residuals(report)[3].containers[0]]
    np.testing.assert_allclose(heights[:2], [-0.95, 0.9])


def test_import_needs_neither_pandas_nor_matplotlib():
    code = "import sys, jaxlds; assert not {'pandas', 'matplotlib'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
