"""Limited-memory BFGS, with the preconditioner at each point as its initial inverse Hessian.

The direction comes from the two-loop recursion (Nocedal and Wright, 2006, algorithm 7.4), over
the latest pairs of `s = x_new - x_old` and `y = gradient_old - gradient_new`. The sign of y suits
maximisation.

Each step evaluates the objective once, also within a line search, so that no fit in a batch waits
for the line search of another. `optax.lbfgs` offers neither that nor a preconditioner.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from jaxlds.optimize.learner import Proposal
from jaxlds.optimize.objective import Evaluation
from jaxlds.optimize.point import FlatPoint, Point
from jaxlds.optimize.tree_ops import flatten_tree, select_tree
from jaxlds.typing import Array, BoolScalar, IntScalar, Scalar

_HISTORY_SIZE = 10
_MAX_LOCAL_GROWTH = 2  # A larger `Preconditioner.max_growth` means that the maximum is far away.

_Pair = tuple[Array, Array, Array]  # s, y and 1 / (s . y).


class LBFGSState(NamedTuple):
    """The state of L-BFGS.

    Attributes:
        point: The last accepted point.
        value: The objective at `point`; `-inf` before the first evaluation.
        gradient: The gradient at `point`.
        fallback_step: The step from `point` to try if the line search fails.
        rejection_count: The number of rejected points since `point`.
        parameter_deltas: The vectors s, newest first. Rows of zeros are unused.
        gradient_deltas: The corresponding vectors y.
    """

    point: FlatPoint
    value: Scalar
    gradient: FlatPoint
    fallback_step: FlatPoint
    rejection_count: IntScalar
    parameter_deltas: Float[Array, "history entries"]
    gradient_deltas: Float[Array, "history entries"]


def init_state(initial_point: Point) -> LBFGSState:
    """Create the state before the first evaluation."""
    point = flatten_tree(initial_point)
    deltas = jnp.zeros((min(_HISTORY_SIZE, 2 * len(point)), len(point)), point.dtype)
    value = jnp.array(-jnp.inf, point.dtype)
    return LBFGSState(point, value, 0 * point, 0 * point, jnp.int32(0), deltas, deltas)


def _compute_direction(state: LBFGSState, precondition: Callable[[Array], Array]) -> FlatPoint:
    """Apply the two-loop recursion to the gradient. Pairs with `s . y <= 0` have no effect."""
    curvatures = (state.parameter_deltas * state.gradient_deltas).sum(1)
    inverse_curvatures = jnp.where(curvatures > 0, 1 / curvatures, 0)
    pairs = state.parameter_deltas, state.gradient_deltas, inverse_curvatures

    def subtract_pair(vector: Array, pair: _Pair) -> tuple[Array, Array]:
        s, y, rho = pair
        alpha = rho * (s * vector).sum()
        return vector - alpha * y, alpha

    def add_pair(vector: Array, pair_and_alpha: tuple[_Pair, Array]) -> tuple[Array, None]:
        (s, y, rho), alpha = pair_and_alpha
        return vector + (alpha - rho * (y * vector).sum()) * s, None

    vector, alphas = lax.scan(subtract_pair, state.gradient, pairs)
    newest_y = state.gradient_deltas[0]
    scale = jnp.where(
        curvatures[0] > 0, curvatures[0] / (newest_y * precondition(newest_y)).sum(), 1
    )
    direction, _ = lax.scan(add_pair, scale * precondition(vector), (pairs, alphas), reverse=True)
    return direction


def _prepend_row(
    row: FlatPoint, rows: Float[Array, "history entries"]
) -> Float[Array, "history entries"]:
    return jnp.concatenate([row[None], rows[:-1]])


def _backtrack(
    state: LBFGSState, step: FlatPoint, initial_slope: Scalar, improvement: Scalar
) -> tuple[LBFGSState, FlatPoint]:
    """Return the state and the next trial point after `step` is rejected.

    The trial point maximises the parabola with the slope `initial_slope` through both values. At
    the second rejection the history, if there is one, is discarded and the fallback step is tried.
    It is also tried at the sixth.
    """
    fraction = jnp.nan_to_num(initial_slope / (2 * (initial_slope - improvement)))
    fraction = jnp.clip(fraction, 0.1, 0.5)
    rejection_count, deltas = state.rejection_count, state.parameter_deltas
    must_reset = (rejection_count == 1) & ~(deltas[0] == 0).all() | (rejection_count == 5)
    next_step = jnp.where(must_reset, state.fallback_step, fraction * jnp.nan_to_num(step))
    state = state._replace(
        rejection_count=rejection_count + 1, parameter_deltas=jnp.where(must_reset, 0, deltas)
    )
    return state, state.point + next_step


def propose_step(
    state: LBFGSState,
    evaluation: Evaluation,
    fallback_point: Point,
    use_fallback: BoolScalar | bool = False,
) -> Proposal:
    """Accept or reject the evaluated point, and propose the next one.

    Args:
        state: The state before `evaluation`.
        evaluation: The evaluation of the previous trial point.
        fallback_point: The result of an M-step or a scoring step from the evaluated point.
        use_fallback: Whether to propose `fallback_point` instead of the quasi-Newton step.
    """
    point, unflatten = ravel_pytree(evaluation.point)
    value, gradient = evaluation.value, flatten_tree(evaluation.gradient)
    preconditioner, roundoff = evaluation.preconditioner, evaluation.roundoff
    step, improvement = point - state.point, value - state.value
    # The directional derivatives along `step`, at its two ends.
    initial_slope, final_slope = (state.gradient * step).sum(), (gradient * step).sum()
    # If the values differ only by rounding error, the trapezoidal rule on the slopes decides.
    is_accepted = (improvement > roundoff) | (
        (improvement > -4 * roundoff) & (initial_slope + final_slope > 0)
    )
    is_accepted &= jnp.isfinite(value) & jnp.isfinite(gradient).all()

    has_previous_point, is_concave = jnp.isfinite(state.value), final_slope < 0.999 * initial_slope
    parameter_deltas, gradient_deltas = select_tree(
        has_previous_point & is_concave,
        (
            _prepend_row(step, state.parameter_deltas),
            _prepend_row(state.gradient - gradient, state.gradient_deltas),
        ),
        (state.parameter_deltas, state.gradient_deltas),
    )
    # Far from a maximum, the curvature at earlier points says little about the current curvature.
    is_far = use_fallback | (preconditioner.max_growth > _MAX_LOCAL_GROWTH)
    fallback_step = flatten_tree(fallback_point) - point
    parameter_deltas = jnp.where(is_far, 0, parameter_deltas)
    accepted_state = LBFGSState(
        point, value, gradient, fallback_step, jnp.int32(0), parameter_deltas, gradient_deltas
    )
    direction = _compute_direction(
        accepted_state, lambda vector: flatten_tree(preconditioner.apply(unflatten(vector)))
    )
    # A step along which the slope did not decrease was too short.
    was_too_short = has_previous_point & ~is_concave & ~is_far & (initial_slope > 0)
    direction = jnp.where(was_too_short, 2 * step, direction)
    direction = jnp.where(use_fallback, fallback_step, direction)
    next_point = preconditioner.move_off_zero(unflatten(point + direction))

    rejected_state, backtracked_point = _backtrack(state, step, initial_slope, improvement)
    state, trial_point = select_tree(
        is_accepted, (accepted_state, next_point), (rejected_state, unflatten(backtracked_point))
    )
    return Proposal(state, is_accepted, trial_point, (gradient * direction).sum() / 2)
