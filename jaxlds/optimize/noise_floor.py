"""The lower bound on the observation noise, and the detection of fits that reach it.

Without a bound, the likelihood is infinite when a model predicts one channel exactly.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem
from jaxlds.inference.statistics import Statistics
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.optimize.covariance_transforms import Covariance, Variances
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.typing import Array, BoolScalar, Scalar

# The derivative of the log-likelihood in `-log(floor)` above which a fit is degenerate.
_MAX_FLOOR_SENSITIVITY = 0.1


def compute_noise_floor(problems: Sequence[Problem]) -> Float[Array, "m"] | Scalar:
    """Compute the minimum noise variance of each channel; a scalar if there is one channel.

    The minimum standard deviation is `eps * max(abs(y))`, the rounding error of the data. For a
    constant channel it is `sqrt(eps) * max(abs(y))`.
    """
    y = problems[0].y
    eps, axes = jnp.finfo(y.dtype).eps, tuple(range(y.ndim - 1))
    low, high = (
        jnp.nan_to_num(reduce(jnp.stack([reduce(problem.y, axes) for problem in problems]), 0))
        for reduce in (jnp.nanmin, jnp.nanmax)
    )
    magnitude = jnp.maximum(-low, high)
    scale = jnp.where(magnitude > 0, magnitude, jnp.where(magnitude.max() > 0, magnitude.max(), 1))
    floor = jnp.where(high > low, (eps * scale) ** 2, eps * scale * scale)
    return floor[0] if len(floor) == 1 else floor


def is_at_noise_floor(
    parameterization: Parameterization,
    problems: Sequence[Problem],
    method: Method,
    statistics: Statistics,
) -> BoolScalar:
    """Return whether halving the noise floor would noticeably increase the likelihood.

    If the observation noise has no floor, as when it is fixed, return whether a channel is
    predicted to within `compute_noise_floor`. Other free variances can cause that.
    """
    gradient = statistics.gradient.get("emission.cov")
    if gradient is None:
        return jnp.zeros((), bool)
    if paths := parameterization.floored_paths:
        path = paths[0]
        transform = parameterization.transforms[path]
        assert isinstance(transform, Variances | Covariance)
        if method.READS_GRAPH:
            gradient = get_abstract_blocks(parameterization.model).sum_over_regimes(path, gradient)
        if isinstance(transform, Covariance):
            gradient = gradient.diagonal(0, -2, -1)
        return (-transform.floor * gradient > _MAX_FLOOR_SENSITIVITY).any()
    if method.READS_GRAPH:
        return jnp.zeros((), bool)
    emission = statistics.blocks["emission"]
    gradient = gradient.reshape(-1, *emission.information.shape).sum(0)
    gradient = gradient.diagonal() if gradient.ndim == 2 else gradient
    sensitivity = -compute_noise_floor(problems) * gradient
    return (sensitivity > _MAX_FLOOR_SENSITIVITY * emission.counts).any()
