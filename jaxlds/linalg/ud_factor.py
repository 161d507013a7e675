"""Gaussian algebra on UD factors (Bierman, 1977; Thornton, 1976).

A Gaussian vector is `mean + U.T @ e`, so its covariance is `U.T @ diag(d) @ U`. The *components*
`e` are independent with variances `d`, and row j of the unit upper triangular `U` holds the
*loadings* of component j on each coordinate.

Conditioning and marginalising both reduce to `apply_givens_sweep`, a chain of square-root-free
Givens rotations. It only adds and multiplies variances, so they stay non-negative and keep their
relative accuracy however much they differ in size. `U` is always invertible, so singular
covariances need no special case.

A negative variance -w encodes the variance w k of a diffuse component, as k goes to infinity.
Variances are never subtracted, so keeping the leading order of each sum gives that limit exactly.

The *magnitude* of a computed sum is the sum of the absolute values of its terms. The rounding
error of the sum is proportional to it. In shapes, n counts coordinates and c components.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from jaxlds import backend
from jaxlds.linalg import matrices
from jaxlds.linalg.matrices import assume_unit_upper, mirror_upper, zero_below
from jaxlds.typing import Array, BoolScalar, Scalar


class Tolerances(NamedTuple):
    """Thresholds for one floating-point type. All but `underflow` are relative."""

    underflow: float  # A smaller variance has lost digits, so it counts as zero.
    roundoff: float  # A sum this much smaller than its terms has no correct digit.
    accumulated: float  # The rounding error of many operations, such as the steps of a fit.
    cancellation: float  # The smallest fraction of a variance that a subtraction may leave.
    validation: float  # A discrepancy that rounding in the user's arithmetic can explain.
    diffuse: float  # Like `roundoff`, for loadings of diffuse components; zero if there are none.
    # Whether all coordinates have the same unit. Loadings are then sums of terms of about size 1,
    # whose magnitudes need not be tracked.
    has_common_unit: bool

    @staticmethod
    def from_dtype(
        dtype: DTypeLike, is_diffuse: bool = False, has_common_unit: bool = False
    ) -> "Tolerances":
        """Derive the thresholds from the machine epsilon of `dtype`."""
        limits = jnp.finfo(dtype)
        eps = float(limits.eps)
        return Tolerances(
            underflow=float(limits.tiny) / eps,
            roundoff=8 * eps,
            accumulated=eps**0.8,
            cancellation=max(eps**0.4, 1e-4),
            validation=max(eps**0.5, 1e-6),  # Float64 arrays often hold results from float32.
            diffuse=is_diffuse * eps ** (1 / 2 if has_common_unit else 2 / 3),
            has_common_unit=has_common_unit,
        )

    def select_by_component(
        self, variances: Float[Array, " c"], finite_tolerance: float
    ) -> Float[Array, " c"] | float:
        """Return `finite_tolerance` for each finite component, and `diffuse` for the others.

        A diffuse component needs the wider tolerance because any nonzero loading determines it.
        """
        if not self.diffuse:
            return finite_tolerance
        return jnp.where(variances < 0, self.diffuse, jnp.full_like(variances, finite_tolerance))


class UDFactor(NamedTuple):
    """The covariance `unit_upper.T @ diag(diagonal) @ unit_upper`."""

    unit_upper: Float[Array, "n n ..."]
    diagonal: Float[Array, "n ..."]


# A covariance in the form that the filters read: a factor, or the variances of a diagonal matrix.
FactoredCov: TypeAlias = UDFactor | Array


class Rotations(NamedTuple):
    """A change of components that gathers `a + loading @ e` into one component, the pivot.

    For j from last to first, `a` becomes `a + loading[j] e[j]` and `e[j]` becomes
    `cosine[j] e[j] - sine[j] a`, which leaves the two independent. The methods take one entry or
    row for the pivot `a`, and one for each component.
    """

    loading: Float[Array, " c"]
    cosine: Float[Array, " c"]
    sine: Float[Array, " c"]

    def apply_to_loadings(
        self, pivot: Float[Array, " n"], loadings: Float[Array, "c n"]
    ) -> tuple[Float[Array, " n"], Float[Array, "c n"]]:
        """Map the loadings of the old components to those of the new ones."""

        def rotate(pivot: Array, xs: tuple[Rotations, Array]) -> tuple[Array, Array]:
            (loading, cosine, sine), row = xs
            return cosine * pivot + sine * row, row - loading * pivot

        return lax.scan(rotate, pivot, (self, loadings), reverse=True)

    def build_matrices(self) -> tuple[Float[Array, "c c"], Float[Array, "sweeps c"]]:
        """Express the old components in the new ones, for a stack of sweeps.

        Returns:
            The loadings of the remaining components on the old ones, and those of each pivot.
        """
        size, dtype = self.loading.shape[1], self.loading.dtype

        def apply_sweep(loadings: Array, rotations: Rotations) -> tuple[Array, Array]:
            pivot, loadings = rotations.apply_to_loadings(jnp.zeros(size, dtype), loadings)
            return loadings, pivot

        return lax.scan(apply_sweep, jnp.eye(size, dtype=dtype), self)

    def apply(
        self, pivot: Float[Array, "*columns"], values: Float[Array, "c *columns"]
    ) -> tuple[Float[Array, "*columns"], Float[Array, "c *columns"]]:
        """Map values of the old components to values of the new ones."""

        def rotate(pivot: Array, xs: tuple[Rotations, Array]) -> tuple[Array, Array]:
            (loading, cosine, sine), row = xs
            return pivot + loading * row, cosine * row - sine * pivot

        return lax.scan(rotate, pivot, (self, values), reverse=True)

    def apply_inverse(
        self, pivot: Float[Array, "*columns"], values: Float[Array, "c *columns"]
    ) -> tuple[Float[Array, "*columns"], Float[Array, "c *columns"]]:
        """Map values of the new components to values of the old ones."""

        def rotate(pivot: Array, xs: tuple[Rotations, Array]) -> tuple[Array, Array]:
            (loading, _, sine), row = xs
            row = row + sine * pivot
            return pivot - loading * row, row

        return lax.scan(rotate, pivot, (self, values))

    def apply_transposed(
        self, pivot: Float[Array, "*columns"], gradients: Float[Array, "c *columns"]
    ) -> tuple[Float[Array, "*columns"], Float[Array, "c *columns"]]:
        """Map derivatives with respect to the new components to those with respect to the old."""

        def rotate(pivot: Array, xs: tuple[Rotations, Array]) -> tuple[Array, Array]:
            (loading, cosine, sine), row = xs
            return pivot - sine * row, cosine * row + loading * pivot

        return lax.scan(rotate, pivot, (self, gradients))


def get_diffuse_part(variances: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the negative entries of `variances`, and zero for the others."""
    return jnp.where(variances < 0, variances, 0)


def _is_structural_zero(value: Scalar) -> BoolScalar:
    return backend.is_constant(value) & (value == 0)


def _compute_rotation(
    pivot_variance: Scalar, loading: Scalar, variance: Scalar, tolerances: Tolerances
) -> tuple[Scalar, tuple[Scalar, Rotations]]:
    """Return the new variance of the pivot, that of the component, and the rotation."""
    covariance = loading * variance
    total = pivot_variance + loading * covariance
    is_first = _is_structural_zero(pivot_variance)
    if tolerances.diffuse:  # Keep only the leading order.
        diffuse_covariance = loading * get_diffuse_part(variance)
        diffuse_total = get_diffuse_part(pivot_variance) + loading * diffuse_covariance
        total = jnp.where((diffuse_total < 0) & ~is_first, diffuse_total, total)
        covariance = jnp.where((diffuse_total < 0) & ~is_first, diffuse_covariance, covariance)
    is_zero = (abs(total) if tolerances.diffuse else total) < tolerances.underflow
    ratio = jnp.where(is_zero, 1, pivot_variance / total)
    cosine = jnp.where((ratio > 0) | is_first, ratio, 0) if tolerances.diffuse else ratio
    sine = jnp.where(is_zero, 0, covariance / total)
    general = jnp.where(is_zero, 0, total), (variance * ratio, Rotations(loading, cosine, sine))

    # In a sparse model most rotations are one of these two, and compile to nothing.
    identity = pivot_variance, (variance, Rotations._make((0, 1, 0)))
    exchange = total, (0, Rotations._make((loading, 0, 1 / loading)))
    is_identity = _is_structural_zero(covariance)
    is_exchange = is_first & backend.is_constant(loading)

    def select_case(if_identity: ArrayLike, if_exchange: ArrayLike, otherwise: Array) -> Array:
        return jnp.where(is_identity, if_identity, jnp.where(is_exchange, if_exchange, otherwise))

    return jax.tree.map(select_case, identity, exchange, general)


def apply_givens_sweep(
    pivot_variance: Scalar,
    loading: Float[Array, " c"],
    variances: Float[Array, " c"],
    tolerances: Tolerances,
) -> tuple[Scalar, Float[Array, " c"], Rotations]:
    """Gather `a + loading @ e` into one component, where `a` has the variance `pivot_variance`.

    Each rotation maps a pivot of variance s and a component of variance d and loading f to::

        s' = s + f^2 d,    cosine = s / s',    sine = f d / s',    d' = d s / s'

    Returns:
        The variance of the sum, the variances of the remaining components, and the rotations.
    """
    total, outputs = lax.scan(
        lambda total, component: _compute_rotation(total, *component, tolerances),
        pivot_variance,
        (loading, variances),
        reverse=True,
    )
    return total, *outputs


def _compute_pivot_magnitude(
    loading: Float[Array, " c"],
    variances: Float[Array, " c"],
    pivot_variance: Scalar,
    magnitudes: Float[Array, "c n"],
) -> Float[Array, " n"]:
    """Compute the magnitude of the loadings of a diffuse pivot. It is zero for a finite pivot.

    A loading of a diffuse component that cancels must be set to exactly zero, or a later
    observation would determine the component through it.
    """
    weighted = abs(loading * get_diffuse_part(variances)) @ magnitudes
    return weighted * jnp.where(pivot_variance < 0, -1 / pivot_variance, 0)


class ScalarUpdate(NamedTuple):
    """The effect of one scalar observation on a Gaussian."""

    factor: UDFactor  # Of the posterior covariance.
    gain: Float[Array, " n"]
    innovation_variance: Scalar
    rotations: Rotations


@functools.partial(jax.jit, static_argnames="tolerances")
def condition_on_scalar(
    factor: UDFactor, row: Float[Array, " n"], noise_variance: Scalar, tolerances: Tolerances
) -> ScalarUpdate:
    """Condition on `row @ x` plus noise, by Bierman's update.

    With h = `row` and r = `noise_variance`::

        s = h P h' + r,    gain = P h' / s,    P <- P - s gain gain'
    """
    upper, variances = assume_unit_upper(factor.unit_upper), factor.diagonal
    magnitude = 1 if tolerances.has_common_unit else abs(upper) @ abs(row)
    bound = tolerances.select_by_component(variances, tolerances.roundoff) * magnitude
    loading = zero_below(upper @ row, bound)
    innovation_variance, new_variances, rotations = apply_givens_sweep(
        noise_variance, loading, variances, tolerances
    )
    gain, new_upper = rotations.apply_to_loadings(jnp.zeros_like(row), upper)
    if tolerances.diffuse and not tolerances.has_common_unit:
        gain_magnitude = _compute_pivot_magnitude(
            loading, variances, innovation_variance, abs(upper)
        )
        magnitudes = abs(upper) + jnp.outer(abs(loading), gain_magnitude)
        row_tolerances = jnp.asarray(tolerances.select_by_component(new_variances, 0.0))
        new_upper = assume_unit_upper(zero_below(new_upper, row_tolerances[:, None] * magnitudes))
    return ScalarUpdate(UDFactor(new_upper, new_variances), gain, innovation_variance, rotations)


class Reversal(NamedTuple):
    """The distribution of the added components given the new components of their sum.

    The added components are `backward_gain.T @ new components` plus an independent residual.
    """

    backward_gain: Float[Array, "n c"]
    residual_cov: Float[Array, "c c"]  # Its finite part.
    diffuse_sample: Float[Array, " c"]  # A generic vector in the residual's diffuse directions.


class Marginal(NamedTuple):
    """A sum of Gaussian vectors, expressed in as many components as it has coordinates."""

    factor: UDFactor
    rotations: Rotations  # One sweep per coordinate, so each field is (n, c).
    residual_variances: Float[Array, " c"]  # Of the components whose loadings have become zero.

    def compute_response(self) -> Float[Array, "n c"]:
        """Compute the derivative of each new component with respect to each added one."""
        variances = self.residual_variances

        def apply_sweep(values: Array, rotations: Rotations) -> tuple[Array, Array]:
            pivot, values = rotations.apply(jnp.zeros_like(variances), values)
            return values, pivot

        identity = jnp.eye(len(variances), dtype=variances.dtype)
        return lax.scan(apply_sweep, identity, self.rotations)[1]

    def compute_reversal(self, tolerances: Tolerances) -> Reversal:
        """Condition the added components on the new ones."""
        residual_loadings, backward_gain = self.rotations.build_matrices()
        finite_variances, sample = split_diffuse(self.residual_variances, tolerances)
        residual_cov = compute_covariance(residual_loadings, finite_variances)
        return Reversal(backward_gain, residual_cov, sample @ residual_loadings)


def split_diffuse(
    variances: Float[Array, " c"], tolerances: Tolerances
) -> tuple[Float[Array, " c"], Float[Array, " c"]]:
    """Return the variances of the finite components, and a generic sample of the diffuse ones.

    A linear function of the components has an infinite variance if it is nonzero at that sample.
    """
    if not tolerances.diffuse:
        return variances, jnp.zeros_like(variances)
    generic_values = (2 + np.cos(np.arange(len(variances)))).astype(variances.dtype)
    diffuse_part = get_diffuse_part(variances)
    return variances - diffuse_part, generic_values * jnp.sqrt(-diffuse_part)


class _AddedComponents(NamedTuple):
    loadings: Float[Array, "c n"]
    variances: Float[Array, " c"]
    magnitudes: Float[Array, "c n"] | None


@functools.partial(jax.jit, static_argnames="tolerances")
def add_components(
    factor: UDFactor,
    loadings: Float[Array, "c n"],
    variances: Float[Array, " c"],
    magnitudes: Float[Array, "c n"] | None,
    tolerances: Tolerances,
) -> Marginal:
    """Factor `P + loadings.T @ diag(variances) @ loadings`, where `factor` is that of P.

    One sweep per coordinate eliminates that column of `loadings`. A loading that is only rounding
    error, relative to its entry of `magnitudes` (1 if None), counts as zero. Otherwise a coordinate
    that is an exact combination of earlier ones would get a pivot of rounding error, and huge
    entries in the factor.
    """

    def eliminate_column(
        added: _AddedComponents, xs: tuple[Array, UDFactor]
    ) -> tuple[_AddedComponents, tuple[Array, Array, Rotations]]:
        (loadings, variances, magnitudes), (index, (row, variance)) = added, xs
        bound = tolerances.select_by_component(variances, tolerances.accumulated)
        bound *= 1 if magnitudes is None else matrices.get_slice(magnitudes, index, axis=1)
        loading = zero_below(matrices.get_slice(loadings, index, axis=1), bound)
        total, new_variances, rotations = apply_givens_sweep(
            variance, loading, variances, tolerances
        )
        row, new_loadings = rotations.apply_to_loadings(row, loadings)
        if magnitudes is not None:
            if tolerances.diffuse:
                row_magnitude = _compute_pivot_magnitude(loading, variances, total, magnitudes)
                row = zero_below(row, tolerances.diffuse * row_magnitude)
                magnitudes = jnp.maximum(magnitudes, jnp.outer(abs(loading), row_magnitude))
            magnitudes = magnitudes + abs(loadings)
        return _AddedComponents(new_loadings, new_variances, magnitudes), (row, total, rotations)

    rows = UDFactor(assume_unit_upper(factor.unit_upper), factor.diagonal)
    indices = cast(Array, np.arange(len(factor.diagonal), dtype=np.int32))
    residual, outputs = lax.scan(
        eliminate_column, _AddedComponents(loadings, variances, magnitudes), (indices, rows)
    )
    upper, diagonal, rotations = outputs
    return Marginal(UDFactor(assume_unit_upper(upper), diagonal), rotations, residual.variances)


def propagate(
    factor: UDFactor, matrix: Float[Array, "m n"], noise: UDFactor, tolerances: Tolerances
) -> Marginal:
    """Factor `A P A' + Q`, the covariance of `matrix @ x` plus independent noise."""
    upper = assume_unit_upper(factor.unit_upper)
    magnitudes = None if tolerances.has_common_unit else abs(upper) @ abs(matrix).T
    return add_components(noise, upper @ matrix.T, factor.diagonal, magnitudes, tolerances)


def as_factor(cov: FactoredCov) -> UDFactor:
    """Convert a vector of variances to a `UDFactor`. A `UDFactor` is returned unchanged."""
    if isinstance(cov, UDFactor):
        return cov
    return UDFactor(matrices.create_constant(np.eye(len(cov)), cov[0]), cov)


def decorrelate_channels(
    cov: FactoredCov,
    observed_mask: Bool[Array, " m"],
    rows: Float[Array, "m n"],
    tolerances: Tolerances,
) -> tuple[Float[Array, "m m"] | None, Float[Array, "m n"], Float[Array, " m"]]:
    """Transform the channels `rows @ x + N(0, cov)` to equivalent ones with independent noise.

    A missing channel, whose row must be zero, becomes 0 = 0 + N(0, 1).

    Returns:
        The unit upper triangular mixing matrix (None if `cov` is diagonal), and the rows and noise
        variances of the new channels.
    """
    if not isinstance(cov, UDFactor):
        return None, rows, jnp.where(observed_mask, cov, 1)
    loadings = jnp.where(observed_mask, assume_unit_upper(cov.unit_upper), 0)
    missing = as_factor((~observed_mask).astype(rows.dtype))
    noise = add_components(missing, loadings, cov.diagonal, abs(loadings), tolerances).factor
    return noise.unit_upper, decorrelate_values(noise.unit_upper, rows, tolerances), noise.diagonal


def decorrelate_values(
    mixing: Float[Array, "m m"] | None, values: Float[Array, "m columns"], tolerances: Tolerances
) -> Float[Array, "m columns"]:
    """Map `values` of the original channels to those of `decorrelate_channels`."""
    if mixing is None:
        return values
    return zero_below(whiten(mixing, values), tolerances.roundoff * abs(values))


# The functions below also take trailing batch axes, as those of `matrices` do.


@jax.jit
def whiten(
    unit_upper: Float[Array, "n n ..."], values: Float[Array, "n columns ..."]
) -> Float[Array, "n columns ..."]:
    """Solve `unit_upper.T @ e = values` for the components e, by forward substitution."""

    def substitute_row(remainder: Array, xs: tuple[Array, Array]) -> tuple[Array, Array]:
        index, row = xs
        solution = matrices.get_slice(remainder, index)
        return remainder - matrices.outer(row, solution), solution

    indices = cast(Array, np.arange(len(unit_upper), dtype=np.int32))
    return lax.scan(substitute_row, values, (indices, assume_unit_upper(unit_upper)))[1]


def compute_whitener(unit_upper: Float[Array, "n n *batch"]) -> Float[Array, "n n *batch"]:
    """Invert `unit_upper.T`. The result maps a vector to its components."""
    return whiten(unit_upper, matrices.create_constant(np.eye(len(unit_upper)), unit_upper[0, 0]))


def compute_covariance(
    loadings: Float[Array, "c n ..."], variances: Float[Array, "c ..."]
) -> Float[Array, "n n ..."]:
    """Compute `loadings.T @ diag(variances) @ loadings`."""
    return mirror_upper(matrices.transposed_matmul(loadings, variances[:, None] * loadings))


def compute_limit_covariance(
    loadings: Float[Array, "c n ..."],
    variances: Float[Array, "c ..."],
    magnitudes: Float[Array, "c n ..."] | float,
    tolerances: Tolerances,
) -> Float[Array, "n n ..."]:
    """Compute the covariance, with infinity in the row and column of each diffuse coordinate."""
    cov = compute_covariance(loadings, variances)
    if not tolerances.diffuse:
        return cov
    bound = tolerances.diffuse * (1 if tolerances.has_common_unit else magnitudes)
    is_diffuse = matrices.vecmat(-get_diffuse_part(variances), abs(zero_below(loadings, bound))) > 0
    return mirror_upper(jnp.where(is_diffuse[:, None] | is_diffuse[None], jnp.inf, cov))


def transform_covariance(
    loadings: Float[Array, "c n ..."], cov: Float[Array, "c c ..."]
) -> Float[Array, "n n ..."]:
    """Compute `loadings.T @ cov @ loadings`, for a symmetric `cov`."""
    return mirror_upper(matrices.transposed_matmul(loadings, matrices.matmul(cov, loadings)))
