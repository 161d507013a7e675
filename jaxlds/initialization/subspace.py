"""Initial parameters for an LDS, by canonical variate analysis (Larimore, 1990).

This subspace method takes as states the n linear combinations of past observations and inputs that
have the highest canonical correlations with future observations. Two regressions then give::

    z[t+1] = A z[t] + B' u[t] + noise
    y[t]   = C z[t] + D' u[t] + noise

In an `LDS`, u[t] drives the state of the same step. Adding B u[t] to z[t] gives that form, with
A B = B' and D = D' - C B.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxlds.initialization.data import StandardizedData
from jaxlds.initialization.features import compute_principal_components, get_windows
from jaxlds.initialization.least_squares import compute_shrinkage, fit_ridge, regress_channels
from jaxlds.models.blocks import Gaussian, Linear
from jaxlds.models.initial import Stationary, StationaryAt
from jaxlds.models.lds import LDS
from jaxlds.typing import HostArray

_MAX_EXTRA_HORIZON = 6
_MIN_ROWS_PER_COLUMN = 15


def _choose_horizon(data: StandardizedData, channel_count: int, n: int) -> int:
    """Choose the number of steps in the past and future windows.

    A window must hold more than n values. A longer one is more accurate, given enough data.
    """
    min_horizon = -(-n // channel_count) + 1
    _, length, input_count = data.inputs.shape
    supported = data.observed_steps.sum() // (_MIN_ROWS_PER_COLUMN * (channel_count + input_count))
    return max(min_horizon, min(min_horizon + _MAX_EXTRA_HORIZON, int(supported), length // 3))


def _stack_windows(
    values: Float[HostArray, "N T columns"], horizon: int, is_past: bool
) -> Float[HostArray, "N T window_columns"]:
    """Flatten `values[t-horizon:t]`, or else `values[t:t+horizon]`, with zeros beyond the ends."""
    count, length, _ = values.shape
    padded = np.pad(values, ((0, 0), (horizon, 0) if is_past else (0, horizon - 1), (0, 0)))
    return get_windows(padded, horizon)[:, :length].reshape(count, length, -1)


def _compute_whitening(
    values: Float[HostArray, "rows columns"],
) -> Float[HostArray, "columns columns"]:
    """Compute W such that `values @ W` has orthonormal columns, up to a ridge penalty."""
    return np.linalg.inv(np.linalg.cholesky(values.T @ values + np.eye(values.shape[1]))).T


def _compute_canonical_variates(data: StandardizedData, n: int) -> Float[HostArray, "N T n"]:
    """Compute the combinations of the past that best predict the future, with unit variances."""
    y, u, observed_steps = data.y, data.inputs, data.observed_steps
    if y.shape[-1] > (max_channel_count := 2 * n + 4):
        y = compute_principal_components(data, max_channel_count)
    horizon = _choose_horizon(data, y.shape[-1], n)
    past = _stack_windows(np.concatenate([y, u], -1), horizon, is_past=True)
    future = _stack_windows(y, horizon, is_past=False)[observed_steps]
    future_inputs = _stack_windows(u, horizon, is_past=False)[observed_steps]

    # Project out the future inputs, because their effect is not part of the state.
    joint = np.concatenate([past[observed_steps], future], 1)
    residuals = joint - future_inputs @ fit_ridge(joint, future_inputs).weights.T
    past_residuals, future_residuals = np.split(residuals, [past.shape[-1]], 1)

    past_whitening = _compute_whitening(past_residuals)
    whitened_future = future_residuals @ _compute_whitening(future_residuals)
    directions = np.linalg.svd((past_residuals @ past_whitening).T @ whitened_future).U[:, :n]
    states = past @ (past_whitening @ directions)
    scale = np.sqrt((states[observed_steps] ** 2).sum(0) / max(observed_steps.sum(), 1))
    return states / np.where(scale > 0, scale, 1)


def estimate_lds(data: StandardizedData, n: int, diagonal: bool) -> LDS:
    """Estimate a stable LDS with `n` states. If `diagonal`, `emission.cov` is a vector."""
    states, observed_steps = _compute_canonical_variates(data, n), data.observed_steps
    regressors = np.concatenate([states, data.inputs], -1)
    transitions = observed_steps[:, :-1] & observed_steps[:, 1:]
    dynamics_weights, Q = fit_ridge(states[:, 1:][transitions], regressors[:, :-1][transitions])
    emission_weights, variances = regress_channels(data, regressors)
    A, B_prime = np.split(dynamics_weights, [n], 1)
    C, D_prime = np.split(emission_weights, [n], 1)
    A = A * compute_shrinkage(A)
    B = np.linalg.solve(A.T @ A + 0.01 * np.eye(n), A.T @ B_prime)  # A may be singular.

    # Restore the units of the data, and keep both noise covariances positive definite.
    D = data.scale[:, None] * (D_prime - C @ B) / data.input_scale
    B, C = B / data.input_scale, data.scale[:, None] * C
    Q = Q + 0.05 * np.diag(np.diag(Q)) + 1e-4 * np.eye(n)
    variances = data.scale**2 * np.maximum(0.7 * variances, 1e-4)
    R = variances if diagonal else np.diag(variances)

    has_inputs = data.inputs.shape[-1] > 0
    initial: Gaussian | Stationary | StationaryAt
    if data.can_learn_initial_state(n):
        initial = Gaussian(np.zeros(n), np.eye(n))
    else:
        initial = StationaryAt(inputs=data.input_mean) if has_inputs else Stationary()
    if not has_inputs:
        return LDS(initial, Linear(A, Q), Linear(C, R, data.mean))
    return LDS(
        initial,
        Linear(A, Q, -B @ data.input_mean, B),
        Linear(C, R, data.mean - D @ data.input_mean, D),
    )
