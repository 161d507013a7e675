"""The outputs of the Kalman kernels for one sequence."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Float

from jaxlds.inference.kalman.system import Fields
from jaxlds.inference.statistics import RegressorSums
from jaxlds.typing import Array, Scalar


class FilteredMoments(NamedTuple):
    """The moments of p(z[t] | y[:t + 1])."""

    mean: Float[Array, "T n"]
    cov: Float[Array, "T n n"]
    log_likelihood: Scalar


class PredictedMoments(NamedTuple):
    """The moments of p(y[t] | y[:t]) and p(z[t] | y[:t]), for a window of steps."""

    y_mean: Float[Array, "rows m"]
    y_cov: Float[Array, "rows m m"]
    state_mean: Float[Array, "rows n"]
    state_cov: Float[Array, "rows n n"]
    log_likelihood: Scalar  # Of the whole sequence.


class SmoothedMoments(NamedTuple):
    """The moments of p(z[t] | y)."""

    mean: Float[Array, "T n"]
    cov: Float[Array, "T n n"]
    cross_cov: Float[Array, "T-1 n n"]  # Cov(z[t + 1], z[t] | y). For a segment, it has T rows.
    log_likelihood: Scalar


class Score(NamedTuple):
    """The log-likelihood, its gradient for the requested paths, and the sums that EM needs."""

    log_likelihood: Scalar
    fixed_gradient: Fields  # For the paths in `System.fixed`.
    varying_gradient: Fields  # For the paths in `System.varying`, with T rows each.
    information: Fields  # By covariance path, summed over time. Empty unless `for_learning`.
    regressors: dict[str, RegressorSums]  # By block, for those with a "groups" field in the system.
