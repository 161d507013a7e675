"""Square-root coordinates for covariances, variances and probabilities.

A free covariance is::

    Q = floor + root.T @ root,    root = x @ initial_root

Any upper triangular x gives a valid covariance, x has no units, and a maximum at zero variance is
an ordinary stationary point, at x = 0. A direction with no initial variance keeps none.

The M-step needs no sum of squared residuals. By Fisher's identity, if G is the gradient of the
log-likelihood with respect to Q and n is the number of noise draws e, then::

    sum E[e e.T] = n Q + 2 Q G Q

(Koopman and Shephard, 1992). A simultaneous step D in the coefficients of the regressors z, whose
gradient is S, subtracts `Q C + C.T Q - E` from that sum, where `C = S D.T` is the cross term and
`E = sum E[D z z.T D.T]` is the quadratic term.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxlds.linalg import semidefinite, ud_factor
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.constraints import find_adjacent_fixed_entries
from jaxlds.optimize.point import Point
from jaxlds.optimize.preconditioner import Preconditioner, clamp_magnitude, compute_damping
from jaxlds.optimize.transforms import Field, Transform
from jaxlds.typing import Array, HostArray

Mask = Bool[Array, "*field"] | Bool[HostArray, "*field"]
NoiseFloor = Float[Array, "..."] | float  # One lower bound, or one for each channel.


def _compute_log_magnitude(x: Field) -> Field:
    return jnp.log(jnp.maximum(abs(x), jnp.finfo(x.dtype).eps))


def _get_diagonal(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n"]:
    return matrix.diagonal(0, -2, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Variances(Transform):
    """A diagonal covariance, or any non-negative array: `floor + (x * initial_root) ** 2`.

    Attributes:
        initial_root: The square root of the initial value; zero at fixed entries.
        floor: The lower bound of each entry.
    """

    initial_root: Field
    floor: Field

    @staticmethod
    def from_value(value: Field, is_free: Mask, floor: NoiseFloor) -> "Variances":
        """Create the transform for an initial `value`."""
        value = jnp.where(is_free, value, 0)
        return Variances(jnp.ones_like(value), jnp.sqrt(value), jnp.where(value > 0, floor, 0))

    def to_value_without_floor(self, x: Field) -> Field:
        """Map the coordinates `x` to the excess of the value over `floor`."""
        return (x * self.initial_root) ** 2

    def to_value(self, x: Field) -> Field:
        return self.to_value_without_floor(x) + self.floor

    def sample_restart(self, normal_draws: Field) -> Field:
        return jnp.exp(normal_draws)

    def from_unconstrained(self, params: Field) -> Field:
        return jnp.exp(params)

    def to_unconstrained(self, x: Field) -> Field:
        return _compute_log_magnitude(x)

    def compute_m_step(
        self,
        x: Field,
        is_free: Mask,
        counts: Field,
        gradient: Field,
        cross_term: Field,
        quadratic_term: Field,
    ) -> Field:
        """Compute the coordinates after the M-step, from n, G, C and E of the module docstring."""
        variance = self.to_value_without_floor(x)
        terms = jnp.stack(
            [2 * variance * gradient, -2 * cross_term, quadratic_term * safe_reciprocal(variance)]
        )
        terms = terms * safe_reciprocal(counts)
        # Cancellation must not make the ratio of the new variance to the old one zero or negative.
        min_ratio = Tolerances.from_dtype(x.dtype).roundoff * (1 + abs(terms).sum(0))
        return x * jnp.sqrt(jnp.maximum(1 + terms.sum(0), min_ratio))

    def compute_preconditioner(
        self, path: str, x: Field, is_free: Mask, counts: Field, information: Field, gradient: Field
    ) -> Preconditioner:
        """Compute the preconditioner for the field at `path`.

        `information` is the observed information in a noise draw, summed over the `counts` draws.
        `gradient` is with respect to the variances.
        """
        # `root` and `scaled_gradient` are in units in which one draw has unit information.
        mean_information = information * safe_reciprocal(counts)
        scale = jnp.sqrt(jnp.maximum(mean_information, 0)) * self.initial_root
        min_magnitude = Tolerances.from_dtype(x.dtype).roundoff * safe_reciprocal(scale)
        root = clamp_magnitude(x, min_magnitude) * scale
        scaled_gradient = jnp.where(scale > 0, gradient / mean_information, 0)
        inverse = safe_reciprocal(2 * counts * root**2 + 2 * jnp.maximum(-scaled_gradient, 0))
        growth = 2 * jnp.maximum(scaled_gradient, 0) * inverse
        damped_inverse = inverse * compute_damping(growth) * safe_reciprocal(scale) ** 2
        return Preconditioner(
            apply=lambda vector: {path: vector[path] * damped_inverse},
            predicted_improvement=(2 * (root * scaled_gradient) ** 2 * inverse).sum(),
            max_growth=growth.max(),
            at_boundary={path: (-2 * scaled_gradient > counts * root**2) & is_free},
            move_off_zero=lambda point: {path: clamp_magnitude(point[path], min_magnitude)},
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Probabilities(Variances):
    """Rows of probabilities: squared coordinates, normalised so that each row sums to one.

    Attributes:
        free_mass: The total probability of the free entries in each row.
    """

    free_mass: Float[Array, "*rows 1"]

    @staticmethod
    def from_value(value: Field, is_free: Mask, floor: NoiseFloor = 0) -> "Probabilities":
        """Create the transform for an initial `value`. Probabilities ignore `floor`."""
        free_mass = jnp.maximum(1 - jnp.where(is_free, 0, value).sum(-1, keepdims=True), 0)
        root = jnp.sqrt(jnp.where(is_free, value, 0))
        # An initial row that does not sum to one must make the fit fail, not be normalised.
        tolerance = Tolerances.from_dtype(value.dtype).validation
        is_valid = abs(value.sum(-1, keepdims=True) - 1) <= tolerance
        root = jnp.where(is_valid, root, jnp.nan)
        return Probabilities(jnp.ones_like(value), root, jnp.zeros_like(value), free_mass)

    def compute_normalizer(self, x: Float[Array, "*rows K"]) -> Float[Array, "*rows 1"]:
        """Compute the factor that makes the free entries of each row sum to `free_mass`."""
        squares = self.to_value_without_floor(x)
        return self.free_mass * safe_reciprocal(squares.sum(-1, keepdims=True))

    def to_value(self, x: Field) -> Field:
        return self.to_value_without_floor(x) * self.compute_normalizer(x)


class _WhitenedInverse(NamedTuple):
    """An inverse Hessian that is diagonal in the entries of `x @ inv(inverse_basis)`."""

    inverse_basis: Float[Array, "*regimes n n"]
    damped_inverse: Float[Array, "*regimes n n"]  # That diagonal, in the shape of x.
    predicted_improvement: Float[Array, "*regimes"]
    growth: Float[Array, "*regimes n 1"]
    at_boundary: Bool[Array, "*regimes n n"]
    min_magnitude: Float[Array, "*regimes n n"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Covariance(Transform):
    """Covariance matrices whose free entries form diagonal blocks.

    The methods are the matrix forms of those of `Variances`. `initial` is the identity matrix.

    Attributes:
        initial_root: The upper triangular square root of the free part of the initial value.
        floor: The lower bound of each diagonal entry.
    """

    initial_root: Float[Array, "*regimes n n"]
    floor: Float[Array, "*regimes n"]

    @staticmethod
    def from_value(value: Field, is_free: Mask, floor: NoiseFloor) -> "Covariance":
        """Create the transform for an initial `value`."""
        if value.ndim > 2:
            return jax.vmap(Covariance.from_value, (0, 0, None))(value, is_free, floor)
        # A free block that is correlated with fixed entries could make the matrix indefinite.
        is_adjacent = find_adjacent_fixed_entries(is_free)  # type: ignore[type-var]
        is_coupled = jnp.where(is_adjacent, value != 0, False).any()
        value = jnp.where(is_coupled, jnp.nan, jnp.where(is_free, value, 0))
        identity = jnp.eye(len(value), dtype=value.dtype)
        root = semidefinite.compute_square_root(value)
        return Covariance(identity, root, jnp.where(jnp.diag(value) > 0, floor, 0))

    def to_value_without_floor(self, x: Field) -> Field:
        """Map the coordinates `x` to the excess of the value over `diag(floor)`."""
        root = jnp.triu(x) @ self.initial_root
        cov = root.mT @ root
        return (cov + cov.mT) / 2

    def to_value(self, x: Field) -> Field:
        return self.to_value_without_floor(x) + self.initial * self.floor[..., None]

    def sample_restart(self, normal_draws: Field) -> Field:
        return jnp.exp(normal_draws) * self.initial

    def from_unconstrained(self, params: Field) -> Field:
        return jnp.exp(_get_diagonal(params))[..., None] * (jnp.triu(params, 1) + self.initial)

    def to_unconstrained(self, x: Field) -> Field:
        pivots = _get_diagonal(x)[..., None]
        ratios = jnp.where(pivots == 0, 0, jnp.triu(x, 1) / pivots)
        return ratios + _compute_log_magnitude(pivots) * self.initial

    def compute_m_step(
        self,
        x: Field,
        is_free: Mask,
        counts: Field,
        gradient: Field,
        cross_term: Field,
        quadratic_term: Field,
    ) -> Field:
        """Compute the coordinates after the M-step, from n, G, C and E of the module docstring.

        The new covariance is whitened by the old one and factored, and that factor multiplies `x`.
        """
        if x.ndim > 2:
            return jax.vmap(Covariance.compute_m_step)(
                self, x, is_free, counts, gradient, cross_term, quadratic_term
            )
        root = x @ self.initial_root
        pivots = jnp.diag(root)
        inverse_pivots = jnp.where(pivots != 0, 1 / pivots, 0)
        whitener = inverse_pivots[:, None] * ud_factor.compute_whitener(
            jnp.triu(inverse_pivots[:, None] * root, 1) + self.initial
        )
        whitened_cross_term = root @ cross_term @ whitener.T
        terms = jnp.stack(
            [
                2 * root @ gradient @ root.T,
                -whitened_cross_term - whitened_cross_term.T,
                whitener @ quadratic_term @ whitener.T,
            ]
        )
        terms = jnp.where(is_free, terms, 0) * safe_reciprocal(counts[0, 0])
        min_pivots = Tolerances.from_dtype(x.dtype).roundoff * (1 + jnp.diag(abs(terms).sum(0)))
        (unit_upper, diagonal), _ = semidefinite.eliminate(self.initial + terms.sum(0), min_pivots)
        return (jnp.sqrt(diagonal)[:, None] * unit_upper) @ x

    def compute_preconditioner(
        self, path: str, x: Field, is_free: Mask, counts: Field, information: Field, gradient: Field
    ) -> Preconditioner:
        """Compute the preconditioner for the field at `path`, as `Variances` does."""
        inverse = self._compute_whitened_inverse(x, is_free, counts, information, gradient)

        def apply(vector: Point) -> Point:
            whitened = vector[path] @ inverse.inverse_basis.mT
            return {path: (whitened * inverse.damped_inverse) @ inverse.inverse_basis}

        return Preconditioner(
            apply,
            predicted_improvement=inverse.predicted_improvement.sum(),
            max_growth=inverse.growth.max(),
            at_boundary={path: inverse.at_boundary & is_free},
            move_off_zero=lambda point: {path: clamp_magnitude(point[path], inverse.min_magnitude)},
        )

    def _compute_whitened_inverse(
        self, x: Field, is_free: Mask, counts: Field, information: Field, gradient: Field
    ) -> _WhitenedInverse:
        if x.ndim > 2:
            return jax.vmap(Covariance._compute_whitened_inverse)(
                self, x, is_free, counts, information, gradient
            )
        initial_root, count = self.initial_root, counts[0, 0]
        mean_information = initial_root @ information @ initial_root.T * safe_reciprocal(count)
        min_magnitude = Tolerances.from_dtype(x.dtype).roundoff * jnp.diag(
            jnp.sqrt(safe_reciprocal(jnp.diag(mean_information)))
        )
        x = clamp_magnitude(x, min_magnitude)

        # Factor `mean_information = basis @ basis.T`. Reversing both axes makes `basis` upper
        # triangular, so that `x @ basis` is too.
        reversed_information = jnp.where(is_free, mean_information, 0)[::-1, ::-1]
        (unit_upper, diagonal), _ = semidefinite.eliminate(reversed_information)
        basis = (jnp.sqrt(diagonal)[:, None] * unit_upper).T[::-1, ::-1]
        inverse_scales = jnp.sqrt(safe_reciprocal(diagonal))[:, None]
        inverse_basis = (inverse_scales * ud_factor.compute_whitener(unit_upper))[::-1, ::-1]

        root = x @ basis
        cov_gradient = inverse_basis @ initial_root @ gradient @ initial_root.T @ inverse_basis.T
        squared_norms = (root**2).sum(1, keepdims=True)
        curvature = count * (squared_norms + root**2) + 2 * jnp.maximum(-jnp.diag(cov_gradient), 0)
        inverse = jnp.where(jnp.triu(is_free), safe_reciprocal(curvature), 0)
        root_gradient = 2 * root @ cov_gradient
        radial_step = jnp.maximum((root_gradient * inverse * root).sum(1, keepdims=True), 0)
        growth = radial_step * safe_reciprocal(squared_norms)
        at_boundary = jnp.diag(-2 * jnp.diag(cov_gradient) > count * squared_norms[:, 0])
        predicted_improvement = (root_gradient**2 * inverse).sum() / 2
        damped_inverse = inverse * compute_damping(growth)
        return _WhitenedInverse(
            inverse_basis, damped_inverse, predicted_improvement, growth, at_boundary, min_magnitude
        )
