"""Plots of a fit: its learning curve and its residuals."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np
import scipy
from jaxtyping import Float

from jaxlds.api.arrays import Observations
from jaxlds.diagnostics.report import Diagnostics
from jaxlds.optimize.result import Fit
from jaxlds.plot import canvas, selection
from jaxlds.plot.canvas import DATA_COLOR, Axes, AxesArray, AxesLike, LegendEntry
from jaxlds.typing import HostArray

Label = TypeVar("Label", bound=Hashable)

_MAX_CURVES = 100
_MAX_LAGS = 24


def learning(fits: Fit | Mapping[Label, Fit], *, ax: Axes | None = None) -> Axes:
    """Plot the distance of the objective from its highest value, at each step of a fit.

    Args:
        fits: The result of `fit` or `fit_each`, or a dict of fits to the same data, which gives a
            labelled curve for each. Of a batch, the first 100 sequences are drawn, each relative
            to its own maximum.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        TypeError: If `fits` is neither a `Fit` nor a non-empty dict of them.

    Example:
        >>> import jaxlds as jl
        >>> from matplotlib.figure import Figure
        >>> y = [3.0, 6.0, 4.0, 7.0]
        >>> fit = jl.fit(jl.structural.model(y, jl.structural.level(stochastic=False)), y)
        >>> jl.plot.learning(fit, ax=Figure().subplots()).get_xlabel()
        'step'
    """
    labeled_fits = list(fits.items()) if isinstance(fits, Mapping) else [(None, fits)]
    if not labeled_fits or not all(isinstance(fit, Fit) for _, fit in labeled_fits):
        raise TypeError("fits should be the result of fit or fit_each, or a dict of those")
    histories = [np.atleast_2d(fit.history)[:_MAX_CURVES].astype(float) for _, fit in labeled_fits]
    maxima = np.fmax.reduce([np.fmax.reduce(history, 1) for history in histories])  # By sequence.
    (axes,) = canvas.get_or_create_axes(ax, 1, figure_size=(7, 3.6))
    alpha, entries = 1 if len(maxima) == 1 else 0.3, []
    for index, (label, fit) in enumerate(labeled_fits):
        curves = zip(histories[index], np.ravel(fit.steps), maxima, strict=False)
        for history, step_count, maximum in curves:
            (line,) = axes.plot(maximum - history[: step_count + 1], color=f"C{index}", alpha=alpha)
        entries.append(LegendEntry(line, label))
    axes.set_yscale("symlog", linthresh=0.01)
    axes.set(xlabel="step", ylabel="nats below the maximum", ylim=(0, None), xlim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    if isinstance(fits, Mapping):
        canvas.add_legend(axes, entries)
    return axes


def _draw_histogram(ax: Axes, values: Float[HostArray, "values"]) -> None:
    grid = np.linspace(-4, 4, 201)
    ax.hist(values, min(40, int(len(values) ** 0.5) + 2), density=True, alpha=0.6)
    ax.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), color=DATA_COLOR)
    ax.set_title("Histogram and normal density")


def _draw_quantiles(ax: Axes, sorted_values: Float[HostArray, "values"]) -> None:
    probabilities = (np.arange(len(sorted_values)) + 0.5) / len(sorted_values)
    ax.plot(scipy.special.ndtri(probabilities), sorted_values, ".")
    ax.axline((0, 0), slope=1, color=DATA_COLOR, linewidth=0.8)
    ax.set(title="Quantiles", xlabel="normal", ylabel="residuals")


def _draw_autocorrelation(
    ax: Axes, errors: Float[HostArray, "T"], observed_errors: Float[HostArray, "values"]
) -> None:
    centered, count = np.nan_to_num(errors - observed_errors.mean()), len(observed_errors)
    lags = np.arange(1, min(_MAX_LAGS, count // 2) + 1)
    correlations = [centered[lag:] @ centered[:-lag] / (centered @ centered) for lag in lags]
    half_width = 1.96 / count**0.5
    ax.axhspan(-half_width, half_width, color="0.85")
    ax.bar(lags, correlations, width=0.4)
    ax.set(title="Autocorrelation and 95% band of white noise", xlabel="lag")


def residuals(
    report: Diagnostics,
    y: Observations | None = None,
    *,
    which: Hashable = 0,
    series: Hashable = None,
    ax: AxesLike | None = None,
) -> AxesArray:
    """Plot the standardised residuals of one channel, to check that they are white and normal.

    Args:
        report: The result of `diagnose`.
        y: The data, which supply the times and the channel names.
        which: The name or index of the channel.
        series: For a batch, the id of a series if `y` is a `Panel`, and otherwise its index.
        ax: Four axes to draw on. By default a new figure is created.

    Returns:
        An array of four axes: the residuals against time, their histogram, their normal Q-Q plot
        and their autocorrelation.

    Raises:
        TypeError: If `report` is not a `Diagnostics`.
        ValueError: If there are fewer than three residuals, or `y`, `which`, `series` or `ax` does
            not match the report.

    Example:
        >>> import jaxlds as jl
        >>> from matplotlib.figure import Figure
        >>> y = [3.0, 6.0, 4.0, 7.0]
        >>> fit = jl.fit(jl.structural.model(y, jl.structural.level(stochastic=False)), y)
        >>> axes = jl.plot.residuals(jl.diagnose(fit, y), ax=Figure().subplots(2, 2))
        >>> axes[0].get_title()
        'Standardised residuals'
    """
    if not isinstance(report, Diagnostics):
        raise TypeError(f"report is a {type(report).__name__}; expected the result of diagnose")
    errors_by_channel, data = selection.select_sequence(
        report.residuals, y, series, report.residuals.shape[:-2], report.fit.model.channel_names
    )
    names = data.get_channel_labels(errors_by_channel.shape[1])
    (channel,) = selection.select_columns(which, names)
    errors = errors_by_channel[:, channel]
    sorted_errors, times = np.sort(errors[~np.isnan(errors)]), data.get_times(len(errors))
    if len(sorted_errors) < 3:
        raise ValueError(f"There are {len(sorted_errors)} residuals; expected at least 3")
    axes = canvas.get_or_create_axes(ax, 2, 2, figure_size=(9, 6))
    time_ax, histogram_ax, quantile_ax, autocorrelation_ax = axes
    time_ax.plot(times, errors, linewidth=0.8)
    time_ax.axhline(0, color=DATA_COLOR, linewidth=0.8)
    time_ax.set(title="Standardised residuals", ylabel=canvas.escape_label(names[channel]))
    canvas.format_date_ticks([time_ax], times)
    _draw_histogram(histogram_ax, sorted_errors)
    _draw_quantiles(quantile_ax, sorted_errors)
    _draw_autocorrelation(autocorrelation_ax, errors, sorted_errors)
    return axes
