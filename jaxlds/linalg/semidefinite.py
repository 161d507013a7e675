"""Factors, square roots and inverses of positive semidefinite matrices, which may be singular."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxlds.linalg import matrices
from jaxlds.linalg.ud_factor import Tolerances, UDFactor, compute_covariance, compute_whitener
from jaxlds.typing import Array


@jax.jit
def safe_reciprocal(x: Array) -> Float[Array, "..."]:
    """Return 1 / x where `x` is positive, and 0 elsewhere."""
    return jnp.where(x > 0, 1 / jnp.where(x > 0, x, 1), 0)


def safe_sqrt(variances: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Take square roots, with a derivative of zero instead of infinity at zero."""
    return jnp.where(variances == 0, 0, jnp.sqrt(jnp.where(variances == 0, 1, variances)))


@jax.jit
def eliminate(
    cov: Float[Array, "n n *batch"], floor: Array | float = 0
) -> tuple[UDFactor, Bool[Array, "*batch"]]:
    """Factor `cov` by Gaussian elimination without pivoting.

    A pivot that is only rounding error, or is below `floor` (a scalar or `(n, ...)`), is replaced
    by the floor, and the rest of its row by zeros.

    Returns:
        The factor, and whether every row that was dropped in this way was only rounding error.
    """
    roundoff = Tolerances.from_dtype(cov.dtype).roundoff
    variances = matrices.get_diagonal(cov)
    deviations = jnp.sqrt(lax.stop_gradient(variances))

    def eliminate_row(
        carry: tuple[Array, Array], xs: tuple[Array, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], UDFactor]:
        (remainder, is_exact), (index, min_pivot, unit_row, later_columns) = carry, xs
        row, pivot = remainder[index], remainder[index, index]
        is_positive = pivot > jnp.maximum(roundoff * variances[index], min_pivot)
        row_errors = roundoff * deviations * deviations[index][None]
        is_exact &= is_positive | (abs(row) * (unit_row + later_columns) <= row_errors).all(0)
        inverse_pivot = is_positive.astype(pivot.dtype) / jnp.where(is_positive, pivot, 1)
        ratios = later_columns * row * inverse_pivot[None]
        factor_row = UDFactor(unit_row + ratios, jnp.where(is_positive, pivot, min_pivot))
        return (remainder - matrices.outer(ratios, row), is_exact), factor_row

    n, entry = len(cov), cov[0, 0]
    identity = matrices.create_constant(np.eye(n), entry)
    strict_upper = matrices.create_constant(1 - np.tri(n), entry)
    xs = jnp.arange(n), jnp.zeros_like(variances) + floor, identity, strict_upper
    (_, is_exact), factor = lax.scan(eliminate_row, (cov, jnp.ones_like(entry, bool)), xs)
    return factor, is_exact


class _ShiftSearch(NamedTuple):
    shift: Float[Array, "*batch"]
    factor: UDFactor
    is_exact: Bool[Array, "*batch"]


@jax.jit
def _factorise_with_shift(
    cov: Float[Array, "n n *batch"],
) -> tuple[Float[Array, "*batch"], UDFactor]:
    """Find the relative increase of the diagonal that makes `cov` semidefinite, and factor that.

    The shift and the factor's diagonal are NaN if `cov` is asymmetric or indefinite by more than
    the validation tolerance.
    """
    tolerances = Tolerances.from_dtype(cov.dtype)
    variances = matrices.get_diagonal(cov)
    deviations = jnp.sqrt(variances)
    max_asymmetry = tolerances.validation * matrices.outer(deviations, deviations)
    is_symmetric = abs(cov - matrices.transpose(cov)) <= max_asymmetry
    cov = (cov + matrices.transpose(cov)) / 2

    def should_continue(search: _ShiftSearch) -> Array:
        return (~search.is_exact & (search.shift < 8 * tolerances.validation)).any()

    def try_shift(search: _ShiftSearch) -> _ShiftSearch:
        factor, is_exact = eliminate(cov + matrices.create_diagonal(search.shift[None] * variances))
        next_shift = jnp.maximum(len(cov) * tolerances.roundoff, 8 * search.shift)
        return _ShiftSearch(jnp.where(is_exact, search.shift, next_shift), factor, is_exact)

    initial = _ShiftSearch(
        jnp.zeros_like(cov[0, 0]), UDFactor(cov, variances), jnp.zeros_like(cov[0, 0], bool)
    )
    shift, factor, is_exact = lax.while_loop(should_continue, try_shift, initial)
    nan_flag = jnp.where(is_exact & is_symmetric.all((0, 1)), jnp.zeros_like(shift), jnp.nan)
    return shift + nan_flag, UDFactor(factor.unit_upper, factor.diagonal + nan_flag[None])


def factorise(cov: Float[Array, "n n ..."]) -> UDFactor:
    """Factor `cov`. The factor's diagonal is NaN unless `cov` is symmetric and semidefinite.

    Rounding can leave a singular covariance slightly indefinite. Only then is its diagonal
    increased, by about the smallest relative amount that makes it semidefinite.
    """
    _, factor = _factorise_with_shift(cov)
    return factor


def factorise_differentiably(cov: Float[Array, "n n ..."]) -> UDFactor:
    """Factor `cov` as `factorise` does, with derivatives for perturbations that keep its rank."""
    shift, _ = _factorise_with_shift(lax.stop_gradient(cov))
    jitter = matrices.create_diagonal(shift[None] * matrices.get_diagonal(cov))
    (upper, pivots), _ = eliminate((cov + matrices.transpose(cov)) / 2 + jitter)
    return UDFactor(upper, pivots + 0 * shift[None])  # The shift is NaN if `cov` is invalid.


def compute_square_root(cov: Float[Array, "n n *batch"]) -> Float[Array, "n n *batch"]:
    """Compute a differentiable upper triangular `root` with `root.T @ root = cov`."""
    upper, pivots = factorise_differentiably(cov)
    return safe_sqrt(pivots)[:, None] * upper


@jax.jit
def invert_semidefinite(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Compute a generalised inverse, which omits the directions that are only rounding error."""
    # A sum over many steps has far more rounding error than one operation.
    min_pivots = float(jnp.finfo(matrix.dtype).eps) ** 0.75 * jnp.diag(matrix)
    (upper, pivots), _ = eliminate(matrix, min_pivots)
    pivots = jnp.where(pivots > min_pivots, pivots, 0)
    return compute_covariance(compute_whitener(upper), safe_reciprocal(pivots))


@jax.jit
def invert_regularised(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Compute a precision matrix that is very large, not zero, in directions without variance.

    Coordinates whose diagonal entry of `cov` is zero are omitted.
    """
    (upper, pivots), _ = eliminate(cov)
    jitter = Tolerances.from_dtype(cov.dtype).roundoff ** 0.5 * jnp.diag(cov)
    pivots = jnp.where(pivots > 0, pivots, jitter)
    return compute_covariance(compute_whitener(upper), safe_reciprocal(pivots))
