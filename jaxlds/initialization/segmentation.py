"""Propose a regime label for each time step, by k-means clustering.

Regimes can differ in their mean, their covariance or their dynamics. Each of these differences
shows in the per-step scores (log-likelihood gradients) of one regression for all the data, once the
scores are averaged over about the duration of a regime. That duration is unknown, so there is one
proposal for each of several window lengths.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from jaxlds.initialization.least_squares import fit_ridge
from jaxlds.typing import HostArray

RegimeLabels: TypeAlias = Int[HostArray, "rows"]  # One for each usable step of all sequences.

_SCORE_WINDOW_LENGTHS = (1, 5, 15, 45)
_TARGET_WINDOW_LENGTHS = (5, 15)
_MAX_KMEANS_ROWS = 5000  # The centroids are estimated from a subsample of this size.
_MAX_KMEANS_RUNS = 40
_MAX_SCORE_COMPONENTS = 8  # Principal components kept of the residuals, and of the regressors.


def _project_on_principal_axes(
    centered: Float[HostArray, "rows columns"], count: int, whiten: bool
) -> Float[HostArray, "rows components"]:
    variances, axes = np.linalg.eigh(centered.T @ centered / max(len(centered), 1))
    variances, axes = variances[::-1][:count], axes[:, ::-1][:, :count]
    return centered @ axes / (np.sqrt(np.maximum(variances, 1e-9)) if whiten else 1)


def _center_columns(values: Float[HostArray, "rows columns"]) -> Float[HostArray, "rows columns"]:
    return values - values.sum(0) / max(len(values), 1)


def cluster_rows(features: Float[HostArray, "rows columns"], cluster_count: int) -> RegimeLabels:
    """Label rows by seeded k-means. The clusters are ordered by their centroid's first column."""
    rng = np.random.default_rng(0)
    subsample = features[rng.permutation(len(features))[:_MAX_KMEANS_ROWS]]
    if len(subsample) < cluster_count:
        return np.arange(len(features))
    # SciPy starts each run from other rows, and keeps the run with the lowest distortion.
    run_count = min(4 + 2 * cluster_count, _MAX_KMEANS_RUNS)
    centroids, _ = scipy.cluster.vq.kmeans(
        subsample, cluster_count, iter=run_count, thresh=1e-3, seed=rng
    )
    labels, _ = scipy.cluster.vq.vq(features, centroids[np.argsort(centroids[:, 0])])
    return np.asarray(labels, np.int64)


def _compute_scores(
    residuals: Float[HostArray, "rows targets"], regressors: Float[HostArray, "rows regressors"]
) -> Float[HostArray, "rows scores"]:
    """Compute standardised, clipped scores for the bias, weights, correlations and variances.

    For the variances, the logarithm of the squared residual replaces the heavy-tailed square.
    """
    errors = _project_on_principal_axes(residuals, _MAX_SCORE_COMPONENTS, whiten=True)
    x = _project_on_principal_axes(regressors, _MAX_SCORE_COMPONENTS, whiten=True)
    row_count, error_count = errors.shape
    weight_scores = (errors[:, :, None] * x[:, None]).reshape(row_count, error_count * x.shape[1])
    i, j = np.triu_indices(error_count, 1)
    scores = _center_columns(
        np.hstack([errors, weight_scores, errors[:, i] * errors[:, j], np.log(errors**2 + 0.1)])
    )
    return np.clip(scores / np.sqrt((scores**2).sum(0) / max(row_count, 1) + 1e-9), -4, 4)


def _compute_moving_average(
    values: Float[HostArray, "rows columns"], usable_steps: Bool[HostArray, "N T"], length: int
) -> Float[HostArray, "rows columns"]:
    """Average over the usable steps in a centred window. `values` has a row for each such step."""
    sequences = np.zeros((*usable_steps.shape, values.shape[1] + 1))
    sequences[usable_steps] = np.column_stack([values, np.ones(len(values))])  # With a count.
    sums = scipy.ndimage.uniform_filter1d(sequences, length, 1, mode="constant")[usable_steps]
    return sums[:, :-1] / sums[:, -1:]


def propose_labels(
    targets: Float[HostArray, "N T targets"],
    regressors: Float[HostArray, "N T regressors"],
    usable_steps: Bool[HostArray, "N T"],
    regime_count: int,
) -> list[RegimeLabels]:
    """Propose several labellings of the usable steps, from residuals and from moving averages."""
    y, x = _center_columns(targets[usable_steps]), _center_columns(regressors[usable_steps])
    residuals = y - x @ fit_ridge(y, x).weights.T
    scores = _compute_scores(residuals, x)
    feature_sets = [residuals]
    dimension = max(regime_count - 1, 1)  # K centroids span at most K - 1 dimensions.
    for values, window_lengths in ((scores, _SCORE_WINDOW_LENGTHS), (y, _TARGET_WINDOW_LENGTHS)):
        for length in window_lengths:
            averages = _compute_moving_average(values, usable_steps, length)
            feature_sets.append(_project_on_principal_axes(averages, dimension, whiten=False))
    return [cluster_rows(features, regime_count) for features in feature_sets]
