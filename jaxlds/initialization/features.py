"""Regressors derived from the data: sliding windows, lags and principal components."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxlds.initialization.data import StandardizedData, standardize_columns
from jaxlds.typing import HostArray


def get_windows(
    values: Shaped[HostArray, "N T columns"], length: int
) -> Shaped[HostArray, "N windows length columns"]:
    """Return a view of the `T - length + 1` sliding windows along time."""
    return np.lib.stride_tricks.sliding_window_view(values, length, 1).swapaxes(2, 3)


def stack_lags(
    values: Shaped[HostArray, "N T columns"], lag_count: int
) -> Shaped[HostArray, "N T lagged_columns"]:
    """Concatenate `values[t-1], ..., values[t-lag_count]`, with zeros before the first step."""
    if not lag_count:
        return values[..., :0]
    padded = np.pad(values, ((0, 0), (lag_count, 0), (0, 0)))
    lagged = get_windows(padded, lag_count + 1)[:, :, -2::-1]
    return lagged.reshape(*values.shape[:2], lag_count * values.shape[2])


def find_usable_steps(data: StandardizedData, lag_count: int) -> Bool[HostArray, "N T"]:
    """Find the steps that have an observation, as do all of the `lag_count` preceding steps."""
    observed_steps = data.observed_steps
    return observed_steps & np.all(stack_lags(observed_steps[..., None], lag_count), axis=-1)


def compute_principal_components(
    data: StandardizedData, count: int
) -> Float[HostArray, "N T components"]:
    """Compute the scores of the first `count` principal components, with unit variances."""
    rows = data.y.reshape(-1, data.y.shape[-1])
    eigenvectors = np.linalg.eigh(rows.T @ rows).eigenvectors  # By ascending eigenvalue.
    scores = data.y @ eigenvectors[:, : -count - 1 : -1]
    return standardize_columns(np.where(data.observed_steps[..., None], scores, np.nan)).values
