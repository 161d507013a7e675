"""Plots of results. They need matplotlib, and take their dates and names from pandas data.

Each function returns its axes, or an array of them, and draws on `ax` if that is given. For a
batch, `series` selects one sequence: by its id if `y` is a `Panel`, and otherwise by its index.
"""

from jaxlds.plot.fits import learning, residuals
from jaxlds.plot.gaussians import correction, track
from jaxlds.plot.series import components, forecast, regimes, states

__all__ = [
    "components",
    "correction",
    "forecast",
    "learning",
    "regimes",
    "residuals",
    "states",
    "track",
]
