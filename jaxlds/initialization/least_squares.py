"""The regularised regressions from which all initial parameters are estimated."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxlds.initialization.data import StandardizedData
from jaxlds.typing import HostArray

_MAX_SPECTRAL_RADIUS = 0.995


class RidgeFit(NamedTuple):
    """The regression `target = weights @ regressor + N(0, cov)`."""

    weights: Float[HostArray, "targets regressors"]
    cov: Float[HostArray, "targets targets"]


class RegimeFits(NamedTuple):
    """For each regime k, `target = weights[k] @ regressor + bias[k] + N(0, cov[k])`."""

    weights: Float[HostArray, "K targets regressors"]
    bias: Float[HostArray, "K targets"]
    cov: Float[HostArray, "K targets targets"]


def fit_ridge(
    targets: Float[HostArray, "rows targets"], regressors: Float[HostArray, "rows regressors"]
) -> RidgeFit:
    """Fit a ridge regression without intercept. The penalty is one pseudo-observation a column."""
    gram = regressors.T @ regressors + np.eye(regressors.shape[1])
    weights = np.linalg.solve(gram, regressors.T @ targets).T
    residuals = targets - regressors @ weights.T
    return RidgeFit(weights, residuals.T @ residuals / max(len(targets), 1))


def regress_channels(
    data: StandardizedData, regressors: Float[HostArray, "N T regressors"]
) -> tuple[Float[HostArray, "m regressors"], Float[HostArray, "m"]]:
    """Fit each channel on the steps where it is observed; return weights and residual variances."""
    channels = zip(np.moveaxis(data.y, 2, 0), np.moveaxis(data.observed_mask, 2, 0), strict=True)
    fits = [fit_ridge(y[is_observed, None], regressors[is_observed]) for y, is_observed in channels]
    return np.concatenate([fit.weights for fit in fits]), np.ravel([fit.cov for fit in fits])


def regress_by_regime(
    responsibilities: Float[HostArray, "K rows"],
    targets: Float[HostArray, "rows targets"],
    regressors: Float[HostArray, "rows regressors"],
) -> RegimeFits:
    """Fit a weighted least-squares regression with intercept for each regime.

    The diagonal of each residual covariance is inflated, to make the matrix positive definite.
    """
    fits = []
    for row_weights in responsibilities / np.maximum(responsibilities.sum(1, keepdims=True), 1):
        target_mean, regressor_mean = row_weights @ targets, row_weights @ regressors
        y, x = targets - target_mean, regressors - regressor_mean
        gram = (x.T * row_weights) @ x + 1e-4 * np.eye(x.shape[1])
        weights = np.linalg.solve(gram, (x.T * row_weights) @ y).T
        residuals = y - x @ weights.T
        cov = (residuals.T * row_weights) @ residuals
        cov = (cov + cov.T) / 2 + np.diag(0.01 * np.diag(cov) + 1e-6)
        fits.append((weights, target_mean - weights @ regressor_mean, cov))
    return RegimeFits(*map(np.stack, zip(*fits, strict=True)))


def compute_shrinkage(weights: Float[HostArray, "n n"]) -> float:
    """Compute the factor, at most 1, that limits the spectral radius of `weights` to 0.995."""
    spectral_radius = abs(np.linalg.eigvals(weights)).max()
    return _MAX_SPECTRAL_RADIUS / max(spectral_radius, _MAX_SPECTRAL_RADIUS)
