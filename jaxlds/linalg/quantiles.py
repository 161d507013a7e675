"""Central intervals of univariate distributions, by inverting their tail probabilities.

`tail` is the probability on each side of an interval. A quantile is the smallest x at which the
CDF reaches its level. Arrays have any leading axes, then one axis for the coordinates.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from types import ModuleType
from typing import Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Float

from jaxlds import backend
from jaxlds.backend import bucketing
from jaxlds.linalg.semidefinite import safe_reciprocal, safe_sqrt
from jaxlds.typing import Array, Scalar

Interval: TypeAlias = tuple[Array, Array]  # The lower and the upper bounds.
# Maps (x, is_upper) to P(X > x) if `is_upper`, and otherwise to P(X <= x).
TailFunction: TypeAlias = Callable[[Array, bool], Array]

# From this shape on, `gammainc` is slow and inaccurate in float32, and an expansion is accurate.
_ASYMPTOTIC_SHAPE = 100


@runtime_checkable
class IntervalDistribution(Protocol):
    """A pytree that describes the marginal distribution of each coordinate.

    If its intervals come from samples, its attribute `sample_count` is their number for each step.
    """

    def compute_interval(self, mean: Array, deviation: Array, tail: Array) -> Interval:
        """Compute the central interval, given the mean and the standard deviation."""


def compute_interval(
    mean: Float[Array, "*batch size"],
    cov: Float[Array, "*batch size size"],
    distribution: IntervalDistribution | None,
    tail: float | Array,
) -> Interval:
    """Compute the central interval of each coordinate. None stands for a Gaussian distribution."""
    if not (backend.can_use_programs((mean, cov, distribution, tail)) and backend.is_on_cpu()):
        return _compute_on_device((mean, cov, distribution), tail)
    # The arrays are reshaped on the host, so that a new length compiles nothing.
    mean, cov, distribution = arrays = jax.device_get((mean, cov, distribution))
    shape = np.shape(mean)
    if distribution is None:
        quantile = statistics.NormalDist().inv_cdf(float(tail))

        def compute_gaussian_bounds(mean: Array, deviation: Array) -> Interval:
            return mean + quantile * deviation, mean - quantile * deviation

        with np.errstate(all="ignore"):
            lower, upper = _compute_bounds(np, mean, cov, compute_gaussian_bounds)
    else:
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(shape) - 1 :]), arrays)
        sample_count = getattr(distribution, "sample_count", 0)
        bounds = bucketing.map_rows(
            _compute_on_device, rows, float(tail), temporary_size=sample_count
        )
        lower, upper = (bound.reshape(shape) for bound in bounds)
    return jax.device_put((lower, upper))


def _compute_bounds(
    xp: ModuleType,
    mean: Float[Array, "*batch size"],
    cov: Float[Array, "*batch size size"],
    compute_regular: Callable[[Array, Array], Interval],
) -> Interval:
    """Return `compute_regular(mean, deviation)`, or its limit at a zero or infinite variance.

    `xp` is `numpy` or `jax.numpy`.
    """
    variance = xp.diagonal(cov, axis1=-2, axis2=-1)
    is_regular = xp.isfinite(variance) & (variance > 0)
    lower, upper = compute_regular(mean, xp.sqrt(xp.where(is_regular, variance, 1)))

    def apply_limits(bound: Array, infinite_limit: float) -> Array:
        bound = xp.where(is_regular, bound, mean)
        bound = xp.where(xp.isnan(variance) | xp.isnan(mean), math.nan, bound)
        return xp.where(variance == math.inf, infinite_limit, bound)

    return apply_limits(lower, -math.inf), apply_limits(upper, math.inf)


@functools.partial(backend.jit, subject="interval")
def _compute_on_device(
    arrays: tuple[Array, Array, IntervalDistribution | None], tail: float | Array
) -> Interval:
    mean, cov, distribution = arrays
    tail = jnp.asarray(tail, mean.dtype)

    def compute_regular(mean: Array, deviation: Array) -> Interval:
        if distribution is not None:
            return distribution.compute_interval(mean, deviation, tail)
        half_width = -special.ndtri(tail) * deviation
        return mean - half_width, mean + half_width

    with backend.standard_numerics():
        mean = jnp.where((tail >= 0) & (tail <= 0.5), mean, jnp.nan)
        return _compute_bounds(jnp, mean, cov, compute_regular)


def _bisect(
    function: Callable[[Array], Array],
    centre: Array,
    deviation: Array,
    tail: Scalar,
    is_count: bool,
) -> Array:
    """Find the smallest x at which each entry of the increasing `function` is non-negative."""
    eps = jnp.finfo(centre.dtype).eps
    # By Cantelli's inequality, both quantiles are within `deviation / sqrt(tail)` of the mean.
    radius = 2 * deviation * lax.rsqrt(tail) + 4 * eps * abs(centre)
    resolution = 0.5 if is_count else eps * deviation / 1024

    def is_unresolved(bracket: Interval) -> Array:
        low, high = bracket
        return high - low > jnp.maximum(resolution, eps * (abs(low) + abs(high)))

    def halve_bracket(bracket: Interval) -> Interval:
        low, high = bracket
        middle = (low + high) / 2
        is_active, is_above = is_unresolved(bracket), function(middle) >= 0
        low = jnp.where(is_active & ~is_above, middle, low)
        return low, jnp.where(is_active & is_above, middle, high)

    bracket = centre - radius, centre + radius
    low, high = lax.while_loop(lambda bracket: is_unresolved(bracket).any(), halve_bracket, bracket)
    # The CDF of a count jumps at the integer in the final bracket.
    return jnp.where(jnp.floor(high) > low, jnp.floor(high), high)


def invert_tails(
    compute_tail: TailFunction,
    mean: Float[Array, "*shape"],
    deviation: Float[Array, "*shape"],
    tail: Scalar,
    is_count: bool = False,
) -> Interval:
    """Find the central interval by bisection, with derivatives by the implicit function theorem.

    If `is_count`, the distribution is on the integers, and the bounds have no derivatives.
    """

    def compute_excess(bounds: Array) -> Array:
        lower_excess = compute_tail(bounds[0], False) - tail
        return jnp.stack([lower_excess, tail - compute_tail(bounds[1], True)])

    def divide_by_density(linearised: Callable[[Array], Array], tangent: Array) -> Array:
        return tangent * safe_reciprocal(linearised(jnp.ones_like(tangent)))

    centre, deviation = lax.stop_gradient((jnp.stack([mean, mean]), deviation))
    find_root = functools.partial(_bisect, deviation=deviation, tail=tail, is_count=is_count)
    if is_count:
        bounds = lax.stop_gradient(find_root(compute_excess, centre))
    else:
        bounds = lax.custom_root(compute_excess, centre, find_root, divide_by_density)
    return bounds[0], bounds[1]


def _compute_gamma_tail(shape: Array, x: Array, is_upper: bool) -> Array:
    """Compute the regularised incomplete gamma function Q(a, x) if `is_upper`, or else P(a, x).

    For a large `shape` a, it uses the first term of Temme's uniform expansion, with r = x / a - 1::

        eta^2 = 2 (r - log(1 + r))
        Q = Phi(-eta sqrt(a)) + (1 / r - 1 / eta) exp(-a eta^2 / 2) / sqrt(2 pi a)

    Both differences cancel near r = 0, where their Taylor series replace them.
    """
    is_large = shape >= _ASYMPTOTIC_SHAPE
    function = special.gammaincc if is_upper else special.gammainc
    direct = function(jnp.where(is_large, 1, shape), jnp.where(is_large, 1, x))
    ratio = (x - shape) / shape
    coefficients = jnp.array([2 * (-1) ** k / (k + 2) for k in range(8, -1, -1)], x.dtype)
    series = jnp.polyval(coefficients, ratio)
    eta_squared = jnp.where(abs(ratio) < 0.1, ratio**2 * series, 2 * (ratio - jnp.log1p(ratio)))
    eta = jnp.sign(ratio) * jnp.sqrt(eta_squared)
    first_term = jnp.where(abs(eta) < 0.1, eta / 12 - 2 * eta**2 / 135 - 1 / 3, 1 / ratio - 1 / eta)
    correction = first_term * jnp.exp(-shape * eta_squared / 2) * lax.rsqrt(2 * math.pi * shape)
    sign = 1 if is_upper else -1
    expansion = special.ndtr(-sign * eta * jnp.sqrt(shape)) + sign * correction
    return jnp.where(is_large, expansion, direct)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GaussianMixture:
    """For each coordinate, a mixture of C Gaussians. A variance of zero gives a point mass."""

    probs: Float[Array, "... #size C"]
    means: Float[Array, "... size C"]
    variances: Float[Array, "... size C"]
    # For a mixture of draws: their minimum, their maximum, and 1 if all are integers.
    support: Float[Array, "... size 3"] | None = None

    @staticmethod
    def from_moments(
        probs: Float[Array, " C"],
        means: Float[Array, "size #C"],
        covs: Float[Array, "size size #C"],
    ) -> "GaussianMixture":
        """Create the marginals of a mixture of multivariate Gaussians."""
        shape = (len(means), len(probs))
        variances = jnp.diagonal(covs).T
        return GaussianMixture(
            probs[None], jnp.broadcast_to(means, shape), jnp.broadcast_to(variances, shape)
        )

    def compute_interval(self, mean: Array, deviation: Array, tail: Scalar) -> Interval:
        probs = self.probs / self.probs.sum(-1, keepdims=True)
        means = jnp.where(probs > 0, self.means, mean[..., None])
        variances = jnp.where(probs > 0, jnp.maximum(self.variances, 0), 0)
        # The bracket needs the mixture's moments, and those of draws differ from the given ones.
        mean = (probs * means).sum(-1)
        offsets = means - mean[..., None]
        deviation = safe_sqrt((probs * (variances + offsets**2)).sum(-1))
        # A point mass is widened by rounding error, so that its quantile has its mean's derivative.
        limits = jnp.finfo(mean.dtype)
        min_width = limits.eps * (abs(offsets) + deviation[..., None] / 256) + limits.tiny**0.5
        inverse_widths = 1 / jnp.maximum(safe_sqrt(variances), lax.stop_gradient(min_width))

        def compute_tail(x: Array, is_upper: bool) -> Array:
            standardised = (x[..., None] - offsets) * inverse_widths
            return (probs * special.ndtr(-standardised if is_upper else standardised)).sum(-1)

        bounds = jnp.stack(invert_tails(compute_tail, 0 * mean, deviation, tail)) + mean
        if self.support is not None:
            low, high, is_integer = jnp.moveaxis(self.support, -1, 0)
            bounds = jnp.clip(jnp.where(is_integer > 0, jnp.round(bounds), bounds), low, high)
        return bounds[0], bounds[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PoissonMixture:
    """For each coordinate, a mixture of C Poisson distributions."""

    probs: Float[Array, "... #size C"]
    rates: Float[Array, "... size C"]
    # If each component pools several rates, their variance. It is then an overdispersed Poisson.
    rate_variances: Float[Array, "... size C"] | None = None

    def compute_interval(self, mean: Array, deviation: Array, tail: Scalar) -> Interval:
        probs, rates, rate_variances = lax.stop_gradient(
            (self.probs, self.rates, self.rate_variances)
        )
        probs = probs / probs.sum(-1, keepdims=True)
        dispersion = 1 if rate_variances is None else 1 + rate_variances * safe_reciprocal(rates)

        def compute_tail(x: Array, is_upper: bool) -> Array:
            # For a Poisson count, P(X <= x) = Q(floor(x) + 1, rate).
            shape = (jnp.floor(jnp.maximum(x, 0))[..., None] + 0.5) / dispersion + 0.5
            tails = _compute_gamma_tail(shape, rates / dispersion, not is_upper)
            return jnp.where(x < 0, is_upper, jnp.where(probs > 0, probs * tails, 0).sum(-1))

        return invert_tails(compute_tail, mean, deviation, lax.stop_gradient(tail), is_count=True)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Indicators:
    """Bernoulli distributions: each coordinate is 1 with a probability equal to its mean."""

    def compute_interval(self, mean: Array, deviation: Array, tail: Scalar) -> Interval:
        return (1 - mean < tail).astype(mean.dtype), (mean > tail).astype(mean.dtype)
