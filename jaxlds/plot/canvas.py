"""Axes, legends and labels for all plots. matplotlib is imported only on use."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Shaped
from numpy.typing import NDArray

from jaxlds.typing import HostArray

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
else:
    Artist = Axes = object

AxesArray: TypeAlias = NDArray[np.object_]  # A flat array of `Axes`.
AxesLike: TypeAlias = Axes | Sequence[Axes] | AxesArray

DATA_COLOR = "0.25"


class LegendEntry(NamedTuple):
    """One line of a legend. The artists of a tuple are overlaid, the last one on top."""

    handle: Artist | tuple[Artist, ...]
    label: Hashable


def get_or_create_axes(
    ax: AxesLike | None,
    row_count: int,
    column_count: int = 1,
    figure_size: tuple[float, float] | None = None,
    share_x: bool = False,
) -> AxesArray:
    """Flatten the user's `ax`, or create a figure with a grid of axes if `ax` is None."""
    if ax is not None:
        axes = np.asarray(ax, object).ravel()
        if len(axes) != row_count * column_count:
            raise ValueError(f"ax holds {len(axes)} axes; expected {row_count * column_count}")
        return axes
    import matplotlib.pyplot as plt

    _, grid = plt.subplots(
        row_count,
        column_count,
        squeeze=False,
        figsize=figure_size or (9, 1.6 * row_count + 1.6),
        layout="constrained",
        sharex=share_x,
    )
    return grid.ravel()


def escape_label(label: object) -> str:
    """Convert to text with dollar signs escaped, which matplotlib would read as math delimiters."""
    return str(label).replace("$", r"\$")


def add_legend(ax: Axes, entries: list[LegendEntry], is_outside: bool = False) -> None:
    """Add a legend, inside the axes or to their right."""
    handles = [entry.handle for entry in entries]
    labels = [escape_label(entry.label) for entry in entries]
    if is_outside:
        ax.legend(handles, labels, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    else:
        ax.legend(handles, labels, fontsize="small")


def draw_data(
    ax: Axes, x: HostArray, y: HostArray, is_connected: bool = False, marker_size: float = 3
) -> LegendEntry:
    """Draw observations as dots, which a line joins if `is_connected`."""
    (line,) = ax.plot(x, y, color=DATA_COLOR, marker=".", markersize=marker_size, linestyle="none")
    if is_connected:
        line.set(linestyle="-", linewidth=0.8)
    return LegendEntry(line, "data")


def format_date_ticks(axes: Iterable[Axes], times: Shaped[HostArray, "T"]) -> None:
    """Use concise date labels on the horizontal axes, if `times` are dates."""
    if times.dtype.kind == "M":
        from matplotlib import dates

        for ax in axes:
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
