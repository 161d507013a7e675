"""Plots of the state's distribution: ellipses along a track, and densities at one step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxlds.api import inference
from jaxlds.api.arrays import Inputs, Observations
from jaxlds.inference.method import Method
from jaxlds.models.blocks import Gaussian
from jaxlds.models.model import Model
from jaxlds.plot import canvas, selection
from jaxlds.plot.canvas import Axes, LegendEntry
from jaxlds.results import Marginals, States, check_level
from jaxlds.typing import HostArray

_MAX_ELLIPSES = 60


def _draw_ellipse(
    ax: Axes, mean: Float[HostArray, "2"], cov: Float[HostArray, "2 2"], level: float
) -> None:
    """Draw the ellipse that contains a bivariate Gaussian with probability `level`."""
    from matplotlib.patches import Ellipse

    radius = np.sqrt(-2 * np.log1p(-level))  # The root of a chi-square(2) quantile.
    variances, directions = np.linalg.eigh(cov)
    width, height = 2 * radius * np.sqrt(np.maximum(variances, 0))
    angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
    center = mean[0], mean[1]
    ax.add_patch(Ellipse(center, width, height, angle=angle, color="C0", alpha=0.2, linewidth=0))


def track(
    result: Marginals,
    y: Observations | None = None,
    *,
    which: Sequence[Hashable] = (0, 1),
    truth: Observations | States | None = None,
    level: float = 0.5,
    series: Hashable = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot two states as a path in the plane, with covariance ellipses.

    A long track gets at most 60 ellipses. Steps at which a state is diffuse are left out.

    Args:
        result: The result of `filter` or `smooth`; or of `predict`, to plot two channels.
        y: The data. If they have two channels, they are drawn as measured positions.
        which: The names or indices of the two states.
        truth: The true states, `(T, n)`. For a batch, either a batch or the selected sequence's.
        level: The probability that each ellipse contains.
        series: For a batch, the id of a series if `y` is a `Panel`, and otherwise its index.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `which` does not select two states, `level` is not a probability, or `truth`
            or `series` does not match the result.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> mean, cov = np.arange(6.0).reshape(3, 2), np.tile(np.eye(2), (3, 1, 1))
        >>> result = jl.Filtered(mean, cov, log_likelihood=np.zeros(()))
        >>> len(jl.plot.track(result, ax=Figure().subplots()).patches)
        3
    """
    check_level(level)
    (mean, cov), data = selection.select_sequence(
        (result.mean, result.cov), y, series, np.shape(result.log_likelihood), result.channel_names
    )
    names = selection.get_column_labels(result, data)
    if len(columns := selection.select_columns(which, names)) != 2:
        raise ValueError(f"which is {which}; expected two states")
    means, covs = np.asarray(mean)[:, columns], np.asarray(cov)[:, columns][:, :, columns]
    (axes,) = canvas.get_or_create_axes(ax, 1, figure_size=(9, 4.5))
    entries = []
    if truth is not None:
        true_states = selection.select_truth(truth, result, y, series, len(means))
        (line,) = axes.plot(*true_states[:, columns].T, ".-", color="C1", linewidth=1)
        entries.append(LegendEntry(line, "truth"))
    if y is not None and data.y.shape[1] == 2:
        entries.append(canvas.draw_data(axes, data.y[:, 0], data.y[:, 1], marker_size=6))
    finite_steps = np.flatnonzero(np.isfinite(covs).all((1, 2)))
    (line,) = axes.plot(*means[finite_steps].T, "x-", color="C0", linewidth=0.8, markersize=4)
    entries.append(LegendEntry(line, f"mean, {level:.0%} ellipse"))
    stride = -(-len(means) // _MAX_ELLIPSES)
    for t in finite_steps[::stride]:
        _draw_ellipse(axes, means[t], covs[t], level)
    x_label, y_label = (canvas.escape_label(names[column]) for column in columns)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_aspect("equal", adjustable="datalim")
    axes.autoscale_view()
    canvas.add_legend(axes, entries)
    return axes


class _Normal(NamedTuple):
    mean: float
    variance: float


def _get_marginal(moments: Marginals | Gaussian, t: int, state: int) -> _Normal:
    mean, cov = np.asarray(moments.mean), np.asarray(moments.cov)
    return _Normal(float(mean[t, state]), float(cov[t, state, state]))


def _divide_densities(posterior: _Normal, prior: _Normal) -> _Normal | None:
    """Compute posterior / prior, normalised; None if that is degenerate or nearly flat."""
    if not 0 < posterior.variance < prior.variance * (1 - 1e-4) < np.inf:
        return None
    gain = 1 - posterior.variance / prior.variance
    return _Normal(prior.mean + (posterior.mean - prior.mean) / gain, posterior.variance / gain)


def _draw_density(
    ax: Axes, normal: _Normal, label: str, color: str, line_style: str = "-"
) -> list[LegendEntry]:
    """Draw a density, a vertical line if the variance is zero, or nothing if it is infinite."""
    mean, variance = normal
    if variance == 0:
        return [LegendEntry(ax.axvline(mean, color=color), label)]
    if not np.isfinite(variance):
        return []
    z_scores = np.linspace(-4, 4, 201)
    density = np.exp(-(z_scores**2) / 2) / np.sqrt(2 * np.pi * variance)
    (line,) = ax.plot(mean + np.sqrt(variance) * z_scores, density, line_style, color=color)
    return [LegendEntry(line, label)]


def correction(
    model: Model,
    y: Observations,
    step: int,
    *,
    which: Hashable = 0,
    inputs: Inputs | None = None,
    method: Method | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one step of the filter, as the marginal densities of one state.

    The curves are the filtered density at the previous step, the predicted density, the evidence
    and the corrected density. The evidence is the corrected density divided by the predicted one,
    normalised. A mixture is drawn as the Gaussian with its mean and variance.

    Args:
        model: One model with a continuous state.
        y: One sequence, `(T, m)`.
        step: The index of the step. A negative index counts from the end.
        which: The name or index of the state.
        inputs: The inputs, `(T, k)`, if the model has any.
        method: The inference method. The default depends on the model.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `y` is a batch, the model has no continuous state, `step` or `which` is out
            of range, or the state is still diffuse after that step.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> ax = jl.plot.correction(model, np.array([2.0, 3.0]), step=1, ax=Figure().subplots())
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['filtered at step 0', 'predicted', 'evidence', 'corrected at step 1']
    """
    filtered = inference.filter(model, y, inputs=inputs, method=method)
    if not isinstance(filtered, Marginals) or filtered.log_likelihood.ndim:
        raise ValueError("correction takes one sequence, and a model with a continuous state")
    predicted = inference.predict(model, y, inputs=inputs, method=method).state
    assert predicted is not None
    step_count = len(filtered.mean)
    if step not in range(-step_count, step_count):
        raise ValueError(f"step is {step}; expected one from 0 to {step_count - 1}")
    names, t = selection.get_state_labels(filtered), int(step % step_count)
    (state,) = selection.select_columns(which, names)
    prior, posterior = _get_marginal(predicted, t, state), _get_marginal(filtered, t, state)

    (axes,) = canvas.get_or_create_axes(ax, 1, figure_size=(7, 3.2))
    entries = []
    if t > 0:
        previous = _get_marginal(filtered, t - 1, state)
        entries += _draw_density(axes, previous, f"filtered at step {t - 1}", "0.6")
    entries += _draw_density(axes, prior, "predicted", "C0")
    if (evidence := _divide_densities(posterior, prior)) is not None:
        entries += _draw_density(axes, evidence, "evidence", "C2", "--")
    entries += _draw_density(axes, posterior, f"corrected at step {t}", "C3")
    if not entries:
        raise ValueError(f"At step {t} the state is still diffuse, so it has no density")
    axes.set(xlabel=canvas.escape_label(names[state]), ylabel="density", ylim=(0, None))
    canvas.add_legend(axes, entries)
    return axes
