"""The dynamic factor model, initialised from principal components."""

import functools

import numpy as np

from jaxlds.api import column_names, limits
from jaxlds.api.arrays import Observations, parse_count
from jaxlds.initialization import least_squares
from jaxlds.initialization.data import StandardizedData, estimate_from_data
from jaxlds.initialization.features import compute_principal_components, get_windows
from jaxlds.models.blocks import Linear
from jaxlds.models.constraints import Fixed, Free
from jaxlds.models.initial import Stationary
from jaxlds.models.lds import LDS


def _estimate_factor_model(data: StandardizedData, factor_count: int, order: int) -> LDS:
    """Regress the principal components on their lags, and the channels on the components."""
    channel_count, state_count = data.y.shape[-1], factor_count * order
    if factor_count >= channel_count:
        raise ValueError(
            f"factors is {factor_count}; expected fewer than the {channel_count} channels"
        )
    scores = compute_principal_components(data, factor_count)
    windows = get_windows(scores, order + 1)[data.observed_steps[:, order:]]
    if len(windows) <= state_count:
        raise ValueError(f"y has too few steps for {factor_count} factors of order {order}")
    lagged_scores = windows[:, -2::-1].reshape(len(windows), -1)
    weights, noise_cov = least_squares.fit_ridge(windows[:, -1], lagged_scores)
    loadings, variances = least_squares.regress_channels(data, scores)

    # Change to the basis in which the factors' noise covariance is the identity, and the loadings
    # are lower triangular with a non-negative diagonal.
    cholesky = np.linalg.cholesky(noise_cov + 1e-3 * np.eye(factor_count))
    rotation, triangle = np.linalg.qr((loadings @ cholesky)[:factor_count].T)
    basis = cholesky @ rotation * np.where(np.diag(triangle) < 0, -1, 1)
    companion = np.eye(state_count, k=-factor_count)
    companion[:factor_count] = np.linalg.solve(basis, weights @ np.kron(np.eye(order), basis))
    # Multiplying the weights of lag j by shrinkage**j multiplies every eigenvalue by shrinkage.
    shrinkage = least_squares.compute_shrinkage(companion)
    companion[:factor_count] *= np.repeat(shrinkage ** np.arange(1, order + 1), factor_count)
    loadings = np.pad(np.tril(loadings @ basis), ((0, 0), (0, state_count - factor_count)))
    noise_variances = data.scale**2 * np.maximum(variances, 0.05)
    return LDS(
        Stationary(),
        Linear(companion, 1.0 * (np.arange(state_count) < factor_count)),
        Linear(data.scale[:, None] * loadings, noise_variances, data.mean),
    )


def dynamic_factor(y: Observations, factors: int, order: int = 1, *, each: bool = False) -> LDS:
    """Create a dynamic factor model, with initial parameters from principal components.

    The channels share a few factors f, which follow a stationary vector autoregression. Each
    channel has its own mean and noise variance::

        f[t] = A[1] f[t-1] + ... + A[order] f[t-order] + N(0, I)
        y[t] = loadings @ f[t] + mean + N(0, diag(variances))

    The loadings are lower triangular: channel i loads on the first i + 1 factors only. Together
    with the unit noise, that identifies the factors up to their signs.

    Args:
        y: Concrete observations: `(T, m)`, a batch `(N, T, m)`, a list of sequences or a `Panel`.
            NaN marks a missing value.
        factors: The number of factors, less than m.
        order: The order of the autoregression.
        each: If True, return a stack with one model per sequence, as `fit_each` takes. Otherwise
            return one model for all sequences.

    Returns:
        An `LDS` with the `factors * order` states `(f[t], ..., f[t-order+1])`. Its constraints keep
        the form above during a fit.

    Raises:
        TypeError: If `y` is traced.
        ValueError: If `factors` or `order` is out of range, `y` has too few steps, or `each` is
            True and `y` is one sequence.

    Example:
        >>> import numpy as np
        >>> from jaxlds import structural
        >>> y = np.random.default_rng(0).normal(size=(50, 4))
        >>> structural.dynamic_factor(y, factors=1, order=2).emission.weights.shape
        (4, 2)
    """
    factor_count = parse_count("factors", factors, least=1)
    order = parse_count("order", order, least=1)
    state_count = factor_count * order
    limits.check_limit("factors * order", state_count, limits.MAX_STATES)
    y, channel_names = column_names.align_columns("y", y, None)
    estimate = functools.partial(_estimate_factor_model, factor_count=factor_count, order=order)
    model = estimate_from_data(estimate, y, None, each, state_count)
    channel_count = model.get_shape("emission.weights")[0]
    is_current = np.arange(state_count) < factor_count  # The other states are lagged copies.
    return column_names.set_names(model, channel_names, None).constrain(
        {
            "dynamics.weights": Free(np.repeat(is_current[:, None], state_count, 1)),
            "dynamics.cov": Fixed(),
            "emission.weights": Free((np.tri(channel_count, state_count) > 0) & is_current),
        }
    )
