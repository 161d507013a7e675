"""Weighted least squares for the coefficients of a Gaussian block, given its noise covariance.

For a block `x = B @ (z, 1) + N(0, Q)`, the expected complete-data log-likelihood is quadratic in
B, with the Hessian `-kron(inv(Q), sum E[(z, 1) (z, 1).T])`. By Fisher's identity, its gradient at
the current B is that of the log-likelihood. The M-step is therefore one Newton step in the free
entries of B.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxlds.inference.statistics import RegressorSums
from jaxlds.linalg import semidefinite
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.constraints import Labels
from jaxlds.optimize.point import gather_by_label, has_ties, sum_by_label
from jaxlds.typing import Array, HostArray

Coefficients = Float[Array, "rows columns"]  # The last column is the intercept.
Solver = Callable[[Coefficients], Coefficients]  # From the gradient to the Newton step.
_Centers = Float[Array, "rows regressors"]
_NoiseCov = Float[Array, "rows"] | Float[Array, "blocks size size"] | None


def get_column_indices(block_name: str, state_count: int) -> dict[str, slice | int]:
    """Return, by path, the columns that each field of a block has in its coefficient matrix."""
    indices: dict[str, slice | int] = {
        "weights": slice(state_count),
        "input_weights": slice(state_count, -1),
        "bias": -1,
        "mean": -1,
    }
    return {f"{block_name}.{field}": index for field, index in indices.items()}


def create_solver(
    regressors: RegressorSums, labels: Labels, noise_cov: _NoiseCov, is_diagonal: bool
) -> Solver:
    """Factor the normal equations, and return the map from a gradient to the Newton step.

    Args:
        regressors: The expected second moments of the regressors.
        labels: The parameter of each coefficient, `(rows, columns)`; negative if it is fixed.
        noise_cov: Q, as a vector of variances or as the blocks on its diagonal. It is None if the
            weights in `regressors` already include its inverse.
        is_diagonal: Whether Q is diagonal.
    """
    is_free = labels >= 0
    intercept_labels = np.unique(labels[is_free[:, -1]], axis=0)[:, -1]
    has_distinct_intercepts = len(set(intercept_labels)) == len(intercept_labels)
    # In rows with a free intercept, centring keeps a large mean from ruining the conditioning.
    centers = jnp.where(is_free[:, -1:] & has_distinct_intercepts, regressors.origin, 0)
    has_common_regressors = noise_cov is not None and (is_free == is_free[0]).all()
    if not has_ties(labels) and (is_diagonal or has_common_regressors):
        solve_centered = _create_row_solver(regressors, is_free, centers, noise_cov)
    else:
        solve_centered = _create_joint_solver(regressors, labels, centers, noise_cov, is_diagonal)

    def solve(gradient: Coefficients) -> Coefficients:
        centered_gradient = gradient - jnp.pad(centers, ((0, 0), (0, 1))) * gradient[:, -1:]
        step = solve_centered(jnp.where(is_free, centered_gradient, 0))
        intercept_step = step[:, -1] - (step[:, :-1] * centers).sum(1)
        return jnp.concatenate([step[:, :-1], intercept_step.reshape(len(labels), 1)], 1)

    return solve


def _multiply_by_noise_cov(noise_cov: _NoiseCov, matrix: Coefficients) -> Coefficients:
    if noise_cov is None:
        return matrix
    if noise_cov.ndim == 1:
        return noise_cov[:, None] * matrix
    return (noise_cov @ matrix.reshape(*noise_cov.shape[:2], -1)).reshape(matrix.shape)


def _create_row_solver(
    regressors: RegressorSums,
    is_free: Bool[HostArray, "rows columns"],
    centers: _Centers,
    noise_cov: _NoiseCov,
) -> Solver:
    """Solve each row separately. This needs independent noise, or the same regressors in all."""
    if (is_free == is_free[0]).all():
        is_free, sums = is_free[:1], regressors.recentre(centers[0])
    else:
        row_sums = jnp.broadcast_to(regressors.sums, (len(is_free), *regressors.sums.shape[1:]))
        sums = jax.vmap(lambda sums, center: regressors._replace(sums=sums).recentre(center))(
            row_sums, centers
        )
    inverses = jax.vmap(semidefinite.invert_semidefinite)(
        jnp.where(is_free[:, None] & is_free[:, :, None], sums, 0)
    )
    return lambda gradient: (inverses * _multiply_by_noise_cov(noise_cov, gradient)[:, None]).sum(2)


def _create_joint_solver(
    regressors: RegressorSums,
    labels: Labels,
    centers: _Centers,
    noise_cov: _NoiseCov,
    is_diagonal: bool,
) -> Solver:
    """Solve for all free coefficients together, by generalised least squares."""
    rows, columns = np.nonzero(labels >= 0)
    # `information` has one entry for each pair of free coefficients B[i, a] and B[j, b].
    i, j, a, b = rows[:, None], rows[None], columns[:, None], columns[None]
    sums = regressors.sums
    group = i if is_diagonal or noise_cov is not None else i * len(labels) + j
    group = group if len(sums) > 1 else np.zeros_like(group)
    shift = jnp.pad(regressors.origin - centers, ((0, 0), (0, 1)))[rows, columns]
    information = (
        sums[group, a, b]
        + shift[:, None] * sums[group, -1, b]
        + shift[None] * (sums[group, a, -1] + shift[:, None] * sums[group, -1, -1])
    )
    if is_diagonal:
        information *= i == j
    # The coefficients of a row without noise cannot change, which a very large weight expresses.
    if noise_cov is not None and is_diagonal:
        min_variance = Tolerances.from_dtype(noise_cov.dtype).roundoff * noise_cov.max()
        information *= safe_reciprocal(jnp.where(noise_cov > 0, noise_cov, min_variance))[i]
    elif noise_cov is not None:
        size, precisions = noise_cov.shape[1], jax.vmap(semidefinite.invert_regularised)(noise_cov)
        information *= precisions[i // size, i % size, j % size] * (i // size == j // size)
    sum_tied_columns = jax.vmap(functools.partial(sum_by_label, labels[rows, columns]))
    inverse = semidefinite.invert_semidefinite(sum_tied_columns(sum_tied_columns(information).T))
    return lambda gradient: gather_by_label(labels, inverse @ sum_by_label(labels, gradient), 0)


def factor_quadratic_term(
    regressors: RegressorSums, step: Coefficients
) -> tuple[Coefficients, Coefficients]:
    """Return matrices L and R with `L @ R.T = sum E[d d.T]`, where `d = step @ (z, 1)`."""
    intercept = step[:, -1] + step[:, :-1] @ regressors.origin
    centered_step = jnp.concatenate([step[:, :-1], intercept[:, None]], 1)
    return (regressors.sums * centered_step[:, None]).sum(2), centered_step
