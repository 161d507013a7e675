"""The summary statistics that tables and plots show for the distribution at each step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxlds.models.blocks import Gaussian
from jaxlds.results import Marginals, Predicted
from jaxlds.typing import AnyArray, HostArray


class Band(NamedTuple):
    """Marginal statistics of each coordinate. Where `sd` is infinite, the others are NaN.

    The field names are the column labels of `to_frame`.
    """

    mean: Float[HostArray, "*batch T size"]
    sd: Float[HostArray, "*batch T size"]
    lower: Float[HostArray, "*batch T size"]
    upper: Float[HostArray, "*batch T size"]


def _summarize_moments(moments: Marginals | Gaussian, interval: tuple[AnyArray, AnyArray]) -> Band:
    sd = np.sqrt(np.maximum(np.diagonal(np.asarray(moments.cov), 0, -2, -1), 0))
    mean, lower, upper = (
        np.where(np.isinf(sd), np.nan, np.asarray(values)) for values in (moments.mean, *interval)
    )
    return Band(mean, sd, lower, upper)


def compute_band(result: Marginals, level: float) -> Band:
    """Summarise `result.mean` and `result.cov`, with the central interval of that `level`."""
    return _summarize_moments(result, result.interval(level))


def compute_state_band(result: Predicted, level: float) -> Band:
    """Summarise the predicted states, `result.state`, in the same way."""
    assert result.state is not None
    return _summarize_moments(result.state, result.state_interval(level))
