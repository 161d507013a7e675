"""Fisher scoring: a preconditioner for any parameterisation and any prior.

The statistics give the information I in the matrices M of the flat model. For packed parameters x
and the Jacobian `J = dM/dx`, the negative Hessian of the objective is approximately::

    J.T @ I @ J - diag(s),    s[i] = gradient_M . d2M/dx[i]2 + d2 log_prior/dx[i]2

The first term is the Gauss-Newton matrix. The preconditioner keeps only the negative entries of s,
so that it is positive definite; positive entries damp the step instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxlds.inference.statistics import BlockStatistics, Statistics
from jaxlds.linalg import semidefinite
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.optimize.count_m_step import compute_count_information
from jaxlds.optimize.covariance_transforms import Covariance, Probabilities, Variances
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import Point, compute_inner_product, sum_by_label
from jaxlds.optimize.preconditioner import Preconditioner, clamp_magnitude, compute_damping
from jaxlds.optimize.regression import get_column_indices
from jaxlds.optimize.transforms import Contraction
from jaxlds.typing import Array, Scalar, Tree

Fields = dict[str, Array]
# By path, the derivative of a matrix in each parameter, `(p, T, ...)`. T is 1 if it is constant.
Jacobians = dict[str, Array]
_Vector = Float[Array, "p"]
_Information = Float[Array, "p p"]

_SCALE_PENALTY = 0.01  # In units of a quarter of the information in one draw.
_MAX_RELATIVE_STEP = 0.25  # For a parameter whose information is a sum of squared scores.
_GAUSSIAN_FIELDS = ("weights", "input_weights", "bias", "cov")


class Curvature(NamedTuple):
    """Second derivatives of the objective in the packed parameters, each divided by its `unit`.

    Attributes:
        unit: The scale of each parameter. It keeps the other fields within the range of the dtype.
        information: The Gauss-Newton matrix.
        second_order_term: The diagonal of the Hessian that `information` omits, with the prior's.
        transform_term: The part of `second_order_term` that the transforms of constraints cause.
        uses_squared_scores: Whether a parameter's information is a sum of squared scores; None if
            that holds for no parameter.
    """

    unit: Float[Array, "p"]
    information: Float[Array, "p p"]
    second_order_term: Float[Array, "p"]
    transform_term: Float[Array, "p"]
    uses_squared_scores: Bool[Array, "p"] | None


def _compute_gram(left: Float[Array, "p ..."], right: Float[Array, "p ..."]) -> _Information:
    return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T


def _compute_block_information(
    name: str, block: BlockStatistics, jacobians: Jacobians, state_count: int
) -> _Information | float:
    """Compute `J.T @ I @ J` for one Gaussian block; 0 if no parameter changes the block."""
    counts, information, regressors = block
    is_diagonal = information.ndim == 1
    total: Array | float = 0
    precision = information * safe_reciprocal(counts)
    if (cov_jacobian := jacobians.get(f"{name}.cov")) is not None:
        relative = precision * cov_jacobian if is_diagonal else precision @ cov_jacobian
        transposed = relative if is_diagonal else relative.mT
        total += _compute_gram(relative * counts, transposed) / (2 * cov_jacobian.shape[1])
    all_columns = get_column_indices(name, state_count)
    columns = {path: index for path, index in all_columns.items() if path in jacobians}
    if regressors is not None and columns:
        parameter_count, step_count = (
            max(jacobians[path].shape[axis] for path in columns) for axis in (0, 1)
        )
        shape = parameter_count, step_count, len(counts), len(regressors.origin) + 1
        jacobian = jnp.zeros(shape, counts.dtype)
        for path, index in columns.items():
            jacobian = jacobian.at[..., index].set(jacobians[path])
        jacobian = jacobian.at[..., -1].add(jacobian[..., :-1] @ regressors.origin)
        weighted = precision[:, None] * jacobian if is_diagonal else precision @ jacobian
        moments = (regressors.sums * jacobian[..., None, :]).sum(-1)
        total += _compute_gram(weighted, moments) / step_count
    return total


def _sum_regime_information(
    name: str, block: BlockStatistics, jacobians: Jacobians, state_count: int
) -> _Information:
    """Sum `_compute_block_information` over the regimes, which are axis 2 of `jacobians`."""
    counts, information, regressors = block
    sums = None
    if regressors is not None:
        sums = regressors.sums.reshape(len(counts), -1, *regressors.sums.shape[1:])

    def compute_for_regime(
        counts: Array, information: Array, sums: Array | None, jacobians: Jacobians
    ) -> Array | float:
        regime = BlockStatistics(counts, information, None)
        if regressors is not None and sums is not None:
            regime = regime._replace(regressors=regressors._replace(sums=sums))
        return _compute_block_information(name, regime, jacobians, state_count)

    paths = {f"{name}.{field}" for field in _GAUSSIAN_FIELDS}
    block_jacobians = {path: x for path, x in jacobians.items() if path in paths}
    by_regime = jax.vmap(compute_for_regime, (0, 0, 0, 2))(
        counts, information, sums, block_jacobians
    )
    return jnp.sum(by_regime, 0)


def _compute_information_terms(
    model: Composite, statistics: Statistics, matrices: Fields, jacobians: Jacobians
) -> list[_Information | float]:
    """Compute the terms of `J.T @ I @ J`: Gaussian blocks, then counts, then squared scores."""
    terms = []
    for name, block in statistics.blocks.items():
        compute = _sum_regime_information if block.counts.ndim > 1 else _compute_block_information
        terms.append(compute(name, block, jacobians, model.get_parent_size(name)))
    for path, exposure in statistics.exposures.items():
        unit_counts = jnp.maximum(statistics.gradient[path] + exposure, 0)
        information = compute_count_information(matrices[path], unit_counts)
        terms.append(_compute_gram(jacobians[path] * information, jacobians[path]))
    for paths, squared_scores in statistics.information.items():
        step_count = max(jacobians[path].shape[1] for path in paths)
        flattened = [jacobians[path].reshape(*jacobians[path].shape[:2], -1) for path in paths]
        joined = jnp.concatenate([jnp.repeat(x, step_count // x.shape[1], 1) for x in flattened], 2)
        terms.append(_compute_gram(joined @ squared_scores, joined) / step_count)
    return terms


def _differentiate_twice(
    function: Callable[[Array], Tree], vector: _Vector, direction: _Vector
) -> tuple[Tree, Tree]:
    """Compute the first and second derivatives of `function` at `vector` along `direction`."""
    return jax.jvp(lambda x: jax.jvp(function, (x,), (direction,))[1], (vector,), (direction,))


def compute_curvature(
    parameterization: Parameterization,
    point: Point,
    compute_matrices: Callable[[Fields], tuple[Fields, Scalar]],
    statistics: Statistics,
    field_gradient: Fields,
    per_step_paths: frozenset[str],
) -> Curvature:
    """Compute the curvature at `point`, with one second-order JVP for each parameter.

    Args:
        parameterization: The coordinates of the fit.
        point: The current point.
        compute_matrices: Maps the free fields to the matrices that depend on them, and to the
            log-prior.
        statistics: The statistics at `point`.
        field_gradient: The gradient of the objective with respect to the free fields.
        per_step_paths: The paths of the matrices that have a leading axis of time.
    """
    vector = parameterization.pack(point)
    initial_magnitude = abs(parameterization.pack(parameterization.get_initial_point()))
    unit = jnp.where(initial_magnitude > 0, initial_magnitude, 1)

    def compute_outputs(vector: Array) -> tuple[Fields, Array, Array]:
        """Return the matrices, and the objective linearised in them and in the fields."""
        fields = parameterization.compute_fields(parameterization.unpack(vector, point))
        matrices, log_prior = compute_matrices(fields)
        linear_in_matrices = compute_inner_product(matrices, statistics.gradient) + log_prior
        return matrices, linear_in_matrices, compute_inner_product(fields, field_gradient)

    def differentiate(direction: Array) -> tuple[Jacobians, Array, Array]:
        (tangents, _, _), (_, second_order_term, transform_term) = _differentiate_twice(
            compute_outputs, vector, direction
        )
        tangents = {path: x if path in per_step_paths else x[None] for path, x in tangents.items()}
        return tangents, second_order_term, transform_term

    jacobians, second_order_term, transform_term = jax.vmap(differentiate)(jnp.diag(unit))
    matrices, _, _ = compute_outputs(vector)
    model = get_abstract_blocks(parameterization.model)
    terms = _compute_information_terms(model, statistics, matrices, jacobians)
    information = functools.reduce(jnp.add, terms, jnp.zeros((len(unit),) * 2, unit.dtype))
    uses_squared_scores = jnp.diag(terms[-1]) > 0 if statistics.information else None
    information = (information + information.T) / 2
    return Curvature(unit, information, second_order_term, transform_term, uses_squared_scores)


def _compute_scale_penalties(parameterization: Parameterization, point: Point) -> Point:
    """Compute a ridge for probabilities, since scaling a row of their roots has no information."""
    penalties = {}
    for path, x in point.items():
        if isinstance(parameterization.transforms[path], Probabilities):
            row_penalty = _SCALE_PENALTY * safe_reciprocal((x * x).sum(-1, keepdims=True))
            penalties[path] = jnp.broadcast_to(row_penalty, x.shape)
        else:
            penalties[path] = jnp.zeros_like(x)
    return penalties


def _find_boundary_entries(
    parameterization: Parameterization, point: Point, curvature: Curvature, diagonal: _Vector
) -> dict[str, Bool[Array, "..."]]:
    """Mark the entries in which the transform, not the `diagonal` information, causes curvature."""
    transform_term = curvature.transform_term
    masks = parameterization.unpack(
        -2 * transform_term
        > diagonal + jnp.maximum(transform_term - curvature.second_order_term, 0)
    )
    for path, transform in parameterization.transforms.items():
        if isinstance(transform, Contraction):
            masks[path] = transform.is_at_boundary(point[path])
        elif isinstance(transform, Covariance):
            masks[path] &= jnp.eye(masks[path].shape[-1], dtype=bool)
    return masks


def compute_preconditioner(
    parameterization: Parameterization, point: Point, gradient: Point, curvature: Curvature
) -> Preconditioner:
    """Invert `curvature`, with a ridge and damping, to give the preconditioner at `point`."""
    pack, unpack = parameterization.pack, parameterization.unpack
    unit, information, second_order_term, _, uses_squared_scores = curvature
    roundoff = Tolerances.from_dtype(unit.dtype).roundoff
    diagonal = jnp.diag(information)
    concave_term = jnp.maximum(-second_order_term, 0)
    # The ridge is relative to each parameter. It allows steps in the null space of `information`.
    ridge = 100 * roundoff * diagonal
    ridge += unit**2 * pack(_compute_scale_penalties(parameterization, point))
    inverse = semidefinite.invert_semidefinite(information + jnp.diag(concave_term + ridge))
    growth = jnp.maximum(second_order_term, 0) * safe_reciprocal(diagonal + concave_term)
    scale = unit * jnp.sqrt(compute_damping(growth))
    scaled_gradient = unit * pack(gradient, sum_by_label)

    if uses_squared_scores is not None:
        # Squared scores can greatly underestimate the information, and a long step can end near
        # another local maximum.
        relative_step = abs(inverse @ scaled_gradient) / jnp.maximum(abs(pack(point)) / unit, 1)
        excess = jnp.where(uses_squared_scores, relative_step, 0).max() / _MAX_RELATIVE_STEP
        scale *= jnp.where(uses_squared_scores, jax.lax.rsqrt(jnp.maximum(excess, 1)), 1)

    at_boundary = _find_boundary_entries(parameterization, point, curvature, diagonal)
    # The information in a root x is 4 x^2 times the information in its square.
    root_scales = jnp.sqrt(abs(pack(point)) * jnp.sqrt(safe_reciprocal(diagonal)))
    min_magnitudes = unpack(roundoff * root_scales)

    def move_off_zero(point: Point) -> Point:
        return point | {
            path: clamp_magnitude(point[path], min_magnitudes[path])
            for path, transform in parameterization.transforms.items()
            if isinstance(transform, Variances)
        }

    return Preconditioner(
        apply=lambda vector: unpack(scale * (inverse @ (scale * pack(vector, sum_by_label)))),
        predicted_improvement=scaled_gradient @ inverse @ scaled_gradient / 2,
        max_growth=growth.max(),
        at_boundary=at_boundary,
        move_off_zero=move_off_zero,
    )


def compute_scoring_step(point: Point, gradient: Point, preconditioner: Preconditioner) -> Point:
    """Compute the point that one preconditioned gradient step from `point` reaches."""
    return jax.tree.map(jnp.add, point, preconditioner.apply(gradient))
