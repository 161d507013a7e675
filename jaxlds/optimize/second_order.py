"""Check that a stationary point of the objective is a maximum.

The preconditioner is positive definite, and can overestimate the curvature by many orders of
magnitude. It therefore cannot distinguish a maximum from a saddle point or from the side of a long,
flat ridge. This check measures the true curvature along a step s by a finite difference::

    y = gradient(center) - gradient(center + s),    curvature = s . y

It uses one evaluation per iteration of the fit loop, and makes each step conjugate to the earlier
ones by Gram-Schmidt. The directions are the coordinate axes if there are few parameters, and
otherwise those of the Lanczos iteration. The last trial is the Newton step within their span. The
fit resumes only from an evaluated point that has a higher value.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.optimize.objective import Evaluation
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import FlatPoint
from jaxlds.optimize.tree_ops import flatten_tree, select_tree, unflatten_like
from jaxlds.typing import Array, BoolScalar, HostArray, IntScalar, Scalar

_MAX_COORDINATE_DIRECTIONS = 24
_LANCZOS_DIRECTIONS = 12
_MAX_ATTEMPTS = 5  # The number of step lengths to try along one direction.
_MAX_STEP_GROWTH = 30.0  # The largest factor by which a measured step is extrapolated.


class CheckState(NamedTuple):
    """The state of the second-order check.

    Attributes:
        center: The point to check.
        gradient: The gradient at `center`.
        direction_index: The current direction; the number of directions for the Newton step; or -1
            while no check is in progress.
        attempt_index: The number of earlier step lengths tried along this direction.
        step: The step from `center` to the point that is being evaluated.
        parameter_deltas: The conjugate steps s, scaled to unit curvature. Unused rows are zero.
        gradient_deltas: The corresponding vectors y.
        newton_step: The Newton step within the span of `parameter_deltas`.
        best_step: The evaluated step with the largest improvement.
        best_improvement: That improvement, or zero.
    """

    center: FlatPoint
    gradient: FlatPoint
    direction_index: IntScalar
    attempt_index: IntScalar
    step: FlatPoint
    parameter_deltas: Float[Array, "directions entries"]
    gradient_deltas: Float[Array, "directions entries"]
    newton_step: FlatPoint
    best_step: FlatPoint
    best_improvement: Scalar


class _Measurement(NamedTuple):
    """The finite difference along `CheckState.step`, made conjugate to the earlier directions."""

    step: FlatPoint
    gradient_delta: FlatPoint
    curvature: Scalar
    slope: Scalar  # The directional derivative along `step` at the centre.
    total_curvature: Scalar  # The magnitude of the curvature along the step that was evaluated.
    is_finite: BoolScalar


def _label_entries(parameterization: Parameterization) -> Int[HostArray, "entries"]:
    """Return the index of the parameter of each entry of a flat point, or -1 if it is fixed."""
    field_labels, offset = [], 0
    for labels in parameterization.labels.values():
        field_labels.append(np.where(labels < 0, -1, labels + offset).ravel())
        offset += labels.max() + 1
    return np.concatenate(field_labels)


def init_state(parameterization: Parameterization) -> CheckState:
    """Create the state in which no check is in progress."""
    zeros = jnp.zeros_like(flatten_tree(parameterization.get_initial_point()))
    parameter_count = _label_entries(parameterization).max() + 1
    uses_lanczos = parameter_count > _MAX_COORDINATE_DIRECTIONS
    direction_count = _LANCZOS_DIRECTIONS if uses_lanczos else parameter_count
    deltas = jnp.zeros((direction_count, len(zeros)), zeros.dtype)
    return CheckState(
        center=zeros,
        gradient=zeros,
        direction_index=jnp.int32(-1),
        attempt_index=jnp.int32(0),
        step=zeros,
        parameter_deltas=deltas,
        gradient_deltas=deltas,
        newton_step=zeros,
        best_step=zeros,
        best_improvement=zeros[0],
    )


def set_center(state: CheckState, evaluation: Evaluation) -> CheckState:
    """Make the evaluated point the centre of the next check."""
    center, gradient = flatten_tree(evaluation.point), flatten_tree(evaluation.gradient)
    return state._replace(center=center, gradient=gradient)


def _compute_target_curvature(evaluation: Evaluation) -> Scalar:
    """Return the desired `s . y`: 1, which is one standard error, or enough to exceed rounding."""
    return jnp.maximum(1, jnp.nan_to_num(30 * evaluation.roundoff, posinf=1))


def _choose_first_step(
    state: CheckState,
    parameterization: Parameterization,
    evaluation: Evaluation,
    gradient_delta: FlatPoint,
) -> FlatPoint:
    """Choose the first step along a new direction, given the previous one's `gradient_delta`."""
    labels, dtype = _label_entries(parameterization), state.center.dtype
    uses_lanczos = labels.max() + 1 > _MAX_COORDINATE_DIRECTIONS
    if uses_lanczos:
        draws = np.random.default_rng(0).normal(size=len(labels)).astype(dtype)[labels]
        vector = jnp.where(state.direction_index == 0, draws * state.gradient, gradient_delta)
    else:
        vector = (labels == state.direction_index).astype(dtype)
    direction = evaluation.preconditioner.apply(unflatten_like(evaluation.point, vector))
    flat_direction = flatten_tree(direction)
    variance = (vector * flat_direction).sum()
    target = _compute_target_curvature(evaluation)
    if uses_lanczos:
        return jnp.nan_to_num(flat_direction * jnp.sqrt(target * safe_reciprocal(variance)))
    # The preconditioner has no scale for a parameter that appears only in a product with zero.
    default_length = 0.1 * jnp.maximum(abs(state.center), 1)
    return vector * jnp.where(variance > 0, jnp.sqrt(target * variance), default_length)


def _measure_curvature(
    state: CheckState, evaluation: Evaluation, improvement: Scalar
) -> _Measurement:
    total_delta = state.gradient - flatten_tree(evaluation.gradient)
    is_finite = jnp.isfinite(improvement) & jnp.isfinite(total_delta).all()
    projections = (state.parameter_deltas * total_delta).sum(1, keepdims=True)
    step = state.step - (projections * state.parameter_deltas).sum(0)
    delta = jnp.where(is_finite, total_delta - (projections * state.gradient_deltas).sum(0), 0)
    products = [state.step * total_delta, step * delta, step * state.gradient]
    total_curvature, curvature, slope = jnp.stack(products).sum(1)
    return _Measurement(step, delta, curvature, slope, abs(total_curvature), is_finite)


def _rescale_step(
    state: CheckState, measurement: _Measurement, target: Scalar, threshold: Scalar
) -> tuple[BoolScalar, FlatPoint]:
    """Return whether the step's curvature is too far from `target`, and a step that is closer."""
    conjugate_step, _, curvature, slope, total_curvature, is_finite = measurement
    is_too_long = ~is_finite | (total_curvature > 10 * target)
    can_improve = (slope**2 > 0.2 * threshold * abs(curvature)) | (curvature < -1e-3 * target)
    is_too_short = (
        (curvature < 0.03 * target) & can_improve & (state.best_improvement < 10 * target)
    )
    shorter_step = state.step * jnp.where(is_finite, jnp.sqrt(target / total_curvature), 0.1)
    growth = jnp.clip(jnp.sqrt(target / abs(curvature)), 1, _MAX_STEP_GROWTH)
    longer_step = conjugate_step * jnp.where(slope < 0, -growth, growth)
    return is_too_long | is_too_short, jnp.where(is_too_long, shorter_step, longer_step)


def _store_direction(
    state: CheckState, measurement: _Measurement, is_complete: BoolScalar
) -> CheckState:
    """Add the measured direction to the basis if `is_complete` and its curvature is positive."""
    step, gradient_delta, curvature, slope, total_curvature, is_finite = measurement
    is_usable = is_complete & is_finite & (curvature > 1e-4 * total_curvature)
    rows = jnp.arange(len(state.parameter_deltas))
    row_mask = (is_usable & (rows == state.direction_index))[:, None]
    norm = jnp.sqrt(curvature)
    newton_length = jnp.clip(slope / curvature, -_MAX_STEP_GROWTH, _MAX_STEP_GROWTH)
    return state._replace(
        parameter_deltas=jnp.where(row_mask, step / norm, state.parameter_deltas),
        gradient_deltas=jnp.where(row_mask, gradient_delta / norm, state.gradient_deltas),
        newton_step=state.newton_step + jnp.where(is_usable, newton_length * step, 0),
    )


def advance_check(
    state: CheckState,
    parameterization: Parameterization,
    evaluation: Evaluation,
    improvement: Scalar,
    threshold: Scalar,
) -> tuple[CheckState, BoolScalar]:
    """Begin a check, or process the evaluation of its step, and choose the next step.

    Args:
        state: The state before `evaluation`.
        parameterization: The coordinates of the fit.
        evaluation: The evaluation at `state.center + state.step`, if a check is in progress.
        improvement: Its value minus the value at the centre.
        threshold: The largest improvement that is negligible.

    Returns:
        The next state, and whether the check has ended.
    """
    direction_count, has_begun = len(state.parameter_deltas), state.direction_index >= 0
    target = _compute_target_curvature(evaluation)
    measurement = _measure_curvature(state, evaluation, improvement)
    is_best = has_begun & measurement.is_finite & (improvement > state.best_improvement)
    state = select_tree(
        is_best, state._replace(best_step=state.step, best_improvement=improvement), state
    )

    needs_rescaling, rescaled_step = _rescale_step(state, measurement, target, threshold)
    is_direction = has_begun & (state.direction_index < direction_count)
    must_retry = is_direction & needs_rescaling & (state.attempt_index + 1 < _MAX_ATTEMPTS)
    state = _store_direction(state, measurement, is_direction & ~must_retry)
    direction_index = jnp.where(must_retry, state.direction_index, state.direction_index + 1)
    attempt_index = jnp.where(must_retry, state.attempt_index + 1, 0)
    state = state._replace(direction_index=direction_index, attempt_index=attempt_index)

    step = _choose_first_step(state, parameterization, evaluation, measurement.gradient_delta)
    step = jnp.where(direction_index < direction_count, step, state.newton_step)
    step = jnp.where(must_retry, rescaled_step, step)
    is_negligible = (state.newton_step * state.gradient).sum() < 2 * threshold
    has_ended = (direction_index > direction_count) | (
        (direction_index == direction_count) & is_negligible
    )
    return state._replace(step=step), has_ended
