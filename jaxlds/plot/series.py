"""Plots of results against time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Shaped

from jaxlds.api.arrays import Observations
from jaxlds.io.bands import Band, compute_band
from jaxlds.plot import canvas, selection
from jaxlds.plot.canvas import Artist, Axes, AxesArray, AxesLike, LegendEntry
from jaxlds.plot.selection import ColumnSelector
from jaxlds.results import Forecast, Marginals, Predicted, Regimes, States
from jaxlds.typing import HostArray


def _draw_band(
    ax: Axes,
    times: Shaped[HostArray, "T"],
    band: Band,
    column: int,
    alpha: float = 0.25,
    marker: str = "",
) -> tuple[Artist, Artist]:
    """Draw the interval and the mean of one column. Nothing is drawn while a state is diffuse."""
    lower, upper = band.lower[:, column], band.upper[:, column]
    area = ax.fill_between(times, lower, upper, color="C0", alpha=alpha, linewidth=0)
    (line,) = ax.plot(times, band.mean[:, column], color="C0", linewidth=1.2, marker=marker)
    return area, line


def _check_result(result: object, expected_type: type[Marginals], source: str) -> None:
    """Raise unless `result` has that type and an axis of time, which a `Stream` lacks."""
    if (
        not isinstance(result, expected_type)
        or np.ndim(result.mean) < np.ndim(result.log_likelihood) + 2
    ):
        raise TypeError(f"result is a {type(result).__name__}; expected that of {source}")


def states(
    result: Marginals,
    y: Observations | None = None,
    *,
    which: ColumnSelector | None = None,
    truth: Observations | States | None = None,
    level: float = 0.95,
    series: Hashable = None,
    ax: AxesLike | None = None,
) -> AxesArray:
    """Plot the mean and the central interval of each state, or of each predicted channel.

    Args:
        result: The result of `filter` or `smooth`, to plot states; or of `predict`, to plot
            channels.
        y: The data, which supply the times. They are drawn with predictions.
        which: The names or indices of the states or channels. The default is the first 12.
        truth: The true values, `(T, n)`, or `(T, m)` for predictions. For a batch, either a batch
            or the selected sequence's.
        level: The probability of the interval.
        series: For a batch, the id of a series if `y` is a `Panel`, and otherwise its index.
        ax: Axes to draw on, one for each state or channel. By default a new figure is created.

    Returns:
        An array of axes, one for each state or channel.

    Raises:
        TypeError: If `result` has no mean for each step.
        ValueError: If `level` is not a probability, or another argument does not match the result.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> result = jl.Filtered(np.zeros((3, 1)), np.ones((3, 1, 1)), log_likelihood=np.zeros(()))
        >>> [ax.get_ylabel() for ax in jl.plot.states(result, ax=Figure().subplots())]
        ['state 0']
    """
    _check_result(result, Marginals, "filter, smooth or predict")
    batch_shape, is_prediction = np.shape(result.log_likelihood), isinstance(result, Predicted)
    band, data = selection.select_sequence(
        compute_band(result, level), y, series, batch_shape, result.channel_names
    )
    step_count, size = band.mean.shape
    names, times = selection.get_column_labels(result, data), data.get_times(step_count)
    columns = selection.select_columns(which, names)
    true_values = None
    if truth is not None:
        column_names = result.channel_names if is_prediction else None
        true_values = selection.select_truth(truth, result, y, series, step_count, column_names)
        if true_values.shape[1] != size:
            raise ValueError(f"truth has shape {true_values.shape}; expected {band.mean.shape}")
    axes = canvas.get_or_create_axes(ax, len(columns), share_x=True)
    for subplot, column in zip(axes, columns, strict=True):
        entries = [LegendEntry(_draw_band(subplot, times, band, column), f"mean, {level:.0%} band")]
        if is_prediction and y is not None:
            entries.append(canvas.draw_data(subplot, times, data.y[:, column]))
        if true_values is not None:
            (line,) = subplot.plot(times, true_values[:, column], color="C1", linewidth=1)
            entries.append(LegendEntry(line, "truth"))
        subplot.set_ylabel(canvas.escape_label(names[column]))
    canvas.add_legend(axes[0], entries)
    canvas.format_date_ticks(axes, times)
    return axes


def forecast(
    result: Forecast,
    y: Observations | None = None,
    *,
    which: ColumnSelector | None = None,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    history: int | None = None,
    series: Hashable = None,
    ax: AxesLike | None = None,
) -> AxesArray:
    """Plot a fan chart of the forecast for each channel, after the end of the data.

    Args:
        result: The result of `forecast`.
        y: The data. Their last steps are drawn, and the forecast continues their times.
        which: The names or indices of the channels. The default is the first 12.
        levels: The probabilities of the central intervals.
        history: The number of steps of `y` to draw. The default is four times the length of the
            forecast, and at least 40.
        series: For a batch, the id of a series if `y` is a `Panel`, and otherwise its index.
        ax: Axes to draw on, one for each channel. By default a new figure is created.

    Returns:
        An array of axes, one for each channel.

    Raises:
        TypeError: If `result` is not a `Forecast`.
        ValueError: If a level is not a probability, the index of `y` has no regular step, or
            another argument does not match the result.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> result = jl.Forecast(np.zeros((3, 1)), np.ones((3, 1, 1)), np.zeros(()), state=None)
        >>> (ax,) = jl.plot.forecast(result, [0.4, -0.2], ax=Figure().subplots())
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['data', 'forecast; 50%, 80%, 95% intervals']
    """
    _check_result(result, Forecast, "forecast")
    bands = [compute_band(result, level) for level in levels]
    bands, data = selection.select_sequence(
        bands, y, series, np.shape(result.log_likelihood), result.channel_names, is_padded=False
    )
    horizon, channel_count = result.mean.shape[-2:]
    names, times = data.get_channel_labels(channel_count), data.get_future_times(horizon)
    columns = selection.select_columns(which, names)
    history = max(4 * horizon, 40) if history is None else history
    percentages = ", ".join(f"{level:.0%}" for level in sorted(levels))
    marker = "." if horizon == 1 else ""  # A line through a single point is invisible.
    axes = canvas.get_or_create_axes(ax, len(columns), share_x=True)
    for subplot, column in zip(axes, columns, strict=True):
        entries = []
        if y is not None and data.y.shape[1] == channel_count:
            recent = slice(max(len(data.y) - history, 0), None)
            past_times, past_values = data.get_times(len(data.y))[recent], data.y[recent, column]
            entries.append(canvas.draw_data(subplot, past_times, past_values, is_connected=True))
        handles = [_draw_band(subplot, times, band, column, 0.18, marker) for band in bands]
        entries.append(LegendEntry(handles[-1], f"forecast; {percentages} intervals"))
        subplot.set_ylabel(canvas.escape_label(names[column]))
    canvas.add_legend(axes[0], entries)
    canvas.format_date_ticks(axes, times)
    return axes


def components(
    parts: dict[str, Marginals],
    y: Observations | None = None,
    *,
    level: float = 0.95,
    series: Hashable = None,
    ax: AxesLike | None = None,
) -> AxesArray:
    """Plot the contribution of each component of a structural model, below the data.

    Args:
        parts: The result of `structural.contributions`.
        y: The data. They supply the times, and are drawn on the first axes.
        level: The probability of each central interval.
        series: For a batch, the id of a series if `y` is a `Panel`, and otherwise its index.
        ax: Axes to draw on, as many as are returned. By default a new figure is created.

    Returns:
        An array of axes: one for `y` if it is given, and one for each component.

    Raises:
        TypeError: If `parts` is not a dict.
        ValueError: If `level` is not a probability, or another argument does not match `parts`.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> level = jl.Marginals(np.zeros((3, 1)), np.ones((3, 1, 1)), log_likelihood=np.zeros(()))
        >>> axes = jl.plot.components({"level": level}, [0.4, -0.2, 0.1], ax=Figure().subplots(2))
        >>> [ax.get_ylabel() for ax in axes]
        ['y', 'level']
    """
    if not isinstance(parts, dict):
        raise TypeError(
            f"parts is a {type(parts).__name__}; expected structural.contributions(...)"
        )
    batch_shape = np.shape(next(iter(parts.values())).log_likelihood)
    bands = [compute_band(part, level) for part in parts.values()]
    bands, data = selection.select_sequence(bands, y, series, batch_shape)
    times = data.get_times(len(bands[0].mean))
    axes = canvas.get_or_create_axes(ax, len(parts) + (y is not None), share_x=True)
    if y is not None:
        canvas.draw_data(axes[0], times, data.y[:, 0], is_connected=True)
        axes[0].set_ylabel(canvas.escape_label(data.get_channel_labels(1)[0]))
    for subplot, name, band in zip(axes[-len(parts) :], parts, bands, strict=True):
        _draw_band(subplot, times, band, 0)
        subplot.set_ylabel(canvas.escape_label(name))
    canvas.format_date_ticks(axes, times)
    return axes


def regimes(
    result: Regimes | Marginals,
    y: Observations | None = None,
    *,
    names: Sequence[Hashable] | None = None,
    series: Hashable = None,
    ax: AxesLike | None = None,
) -> AxesArray:
    """Plot the probability of each regime, below the data shaded by the most probable regime.

    Args:
        result: The result of `filter` or `smooth`, for a model with regimes.
        y: The data. They supply the times, and their first 12 channels are drawn.
        names: A label for each regime. With mixtures, a label for each combination of regime and
            components, in the order of the flattened `result.probs`.
        series: For a batch, the id of a series if `y` is a `Panel`, and otherwise its index.
        ax: Axes to draw on, as many as are returned. By default a new figure is created.

    Returns:
        An array of axes: one for `y` if it is given, and one for the probabilities.

    Raises:
        TypeError: If `result` has no `probs`.
        ValueError: If another argument does not match the result.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> result = jl.Regimes(np.array([[0.9, 0.1], [0.2, 0.8]]), log_likelihood=np.zeros(()))
        >>> (ax,) = jl.plot.regimes(result, names=["low", "high"], ax=Figure().subplots())
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['low', 'high']
    """
    if getattr(result, "probs", None) is None:
        raise TypeError("result has no probs; expected that of filter or smooth, with regimes")
    joint_probs, data = selection.select_sequence(
        np.asarray(result.probs), y, series, np.shape(result.log_likelihood), result.channel_names
    )
    probs, times = joint_probs.reshape(len(joint_probs), -1), data.get_times(len(joint_probs))
    indices = np.ndindex(joint_probs.shape[1:])
    names = names or [f"regime {', '.join(map(str, index))}" for index in indices]
    colors = [f"C{regime}" for regime in range(probs.shape[1])]
    axes = canvas.get_or_create_axes(ax, 1 + (y is not None), share_x=True)
    data_ax, probability_ax = axes[0], axes[-1]
    style = {"step": "mid", "linewidth": 0}
    areas = probability_ax.stackplot(times, probs.T, colors=colors, alpha=0.7, **style)
    probability_ax.set(ylabel="probability", ylim=(0, 1), xlim=(times[0], times[-1]))
    entries = [LegendEntry(area, name) for area, name in zip(areas, names, strict=True)]
    canvas.add_legend(probability_ax, entries, is_outside=True)
    if y is not None:
        full_height, most_probable = data_ax.get_xaxis_transform(), probs.argmax(1)
        for regime, color in enumerate(colors):
            is_shaded = most_probable == regime
            data_ax.fill_between(
                times, 0, is_shaded, transform=full_height, color=color, alpha=0.2, **style
            )
        channels = data.y[:, : selection.MAX_DEFAULT_COLUMNS]
        data_ax.plot(times, channels, color=canvas.DATA_COLOR, linewidth=0.7)
        label = data.get_channel_labels(1)[0] if channels.shape[1] == 1 else "data"
        data_ax.set_ylabel(canvas.escape_label(label))
    canvas.format_date_ticks(axes, times)
    return axes
