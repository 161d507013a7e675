"""Steps for objectives that are too noisy for a line search, and a Monte Carlo stopping rule.

From the last accepted point x, the update is::

    x_new = x + step_size * (target - x) + momentum * (x - x_previous)

With the M-step of a particle method as `target`, this is Monte Carlo EM (Wei and Tanner, 1990)
with heavy-ball momentum.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxlds.optimize.learner import Proposal
from jaxlds.optimize.objective import Evaluation
from jaxlds.optimize.point import FlatPoint, Point
from jaxlds.optimize.tree_ops import flatten_tree, select_tree
from jaxlds.typing import BoolScalar, Scalar

_MOMENTUM = 0.8
_MAX_MOMENTUM_GROWTH = 0.1  # Momentum applies only while `Preconditioner.max_growth` is below this.
_MAX_DECREASE = 2.0  # The nats that an accepted step may lose, by the gradients at its two ends.
_WINDOW_LENGTH = 25
_MAX_TREND_SCORE = 3.0  # Standard errors by which the objective's trend may exceed zero.
_NEGLIGIBLE_RISE = 1.0  # In nats, over a window.


class StochasticState(NamedTuple):
    """The state of the stochastic update.

    Attributes:
        point: The last accepted point.
        gradient: The gradient at `point`.
        full_step: The step from `point` to its target.
        step_size: The fraction of `full_step` to take, at most 1.
    """

    point: FlatPoint
    gradient: FlatPoint
    full_step: FlatPoint
    step_size: Scalar


def init_state(initial_point: Point) -> StochasticState:
    """Create the state before the first evaluation."""
    point = flatten_tree(initial_point)
    return StochasticState(point, 0 * point, 0 * point, jnp.ones((), point.dtype))


def propose_step(
    state: StochasticState, evaluation: Evaluation, target: Point, use_momentum: bool
) -> Proposal:
    """Propose a step towards `target`, or halve the previous step if it clearly overshot."""
    point, unflatten = ravel_pytree(evaluation.point)
    gradient, full_step = flatten_tree(evaluation.gradient), flatten_tree(target) - point
    preconditioner = evaluation.preconditioner
    previous_step = point - state.point
    improvement = (state.gradient + gradient) @ previous_step / 2
    is_accepted = (
        jnp.isfinite(evaluation.value)
        & jnp.isfinite(full_step).all()
        & (improvement > -_MAX_DECREASE - evaluation.sampling_error)
    )
    has_momentum = (
        use_momentum & (preconditioner.max_growth < _MAX_MOMENTUM_GROWTH) & (state.step_size == 1)
    )
    state = select_tree(
        is_accepted,
        StochasticState(point, gradient, full_step, jnp.minimum(1.25 * state.step_size, 1)),
        state._replace(step_size=state.step_size / 2),
    )
    momentum_step = jnp.where(is_accepted & has_momentum, _MOMENTUM * previous_step, 0)
    next_point = unflatten(state.point + state.step_size * state.full_step + momentum_step)
    trial_point = preconditioner.move_off_zero(next_point)
    return Proposal(state, is_accepted, trial_point, jnp.zeros_like(improvement))


class MonteCarloWindow(NamedTuple):
    """Sums over the accepted steps of the current window."""

    gradient: FlatPoint
    squared_gradient: FlatPoint
    predicted_improvement: Scalar
    step_count: Scalar
    value_trend: Scalar  # The sum of each value of the objective times its centred index.
    squared_value_change: Scalar
    value: Scalar  # Not a sum: the last value.


def init_window(initial_point: Point) -> MonteCarloWindow:
    """Create an empty window."""
    zeros = 0 * flatten_tree(initial_point)
    return MonteCarloWindow(zeros, zeros, *[zeros[0]] * 5)


def _is_rising(window: MonteCarloWindow) -> BoolScalar:
    """Test whether the least-squares slope of the objective over a full window is significant."""
    index_sum_of_squares = _WINDOW_LENGTH * (_WINDOW_LENGTH**2 - 1) / 12
    slope = window.value_trend / index_sum_of_squares
    noise_variance = window.squared_value_change / (2 * (_WINDOW_LENGTH - 1))
    standard_error = jnp.sqrt(noise_variance / index_sum_of_squares)
    return slope > jnp.maximum(_MAX_TREND_SCORE * standard_error, _NEGLIGIBLE_RISE / _WINDOW_LENGTH)


def check_convergence(
    window: MonteCarloWindow, evaluation: Evaluation, is_accepted: BoolScalar
) -> tuple[MonteCarloWindow, BoolScalar]:
    """Add `evaluation` to the window, and return it with whether the run has converged.

    A run converges at the end of a window in which no entry of the mean gradient differs
    significantly from zero, and the mean predicted improvement is at most one nat per entry.
    Variances and probabilities that are approaching zero are excluded from the gradient.

    The objective must also have stopped rising. On a curved path the gradient changes direction,
    which the first test would take for noise.
    """
    preconditioner = evaluation.preconditioner
    gradient = flatten_tree(evaluation.gradient)
    gradient = jnp.where(flatten_tree(preconditioner.at_boundary), 0, gradient)
    # The trend is summed by parts, so that the objective's magnitude causes no rounding error.
    index = window.step_count
    change = jnp.where(index > 0, evaluation.value - window.value, 0)
    terms = MonteCarloWindow(
        gradient,
        gradient**2,
        preconditioner.predicted_improvement,
        jnp.ones_like(window.step_count),
        change * index * (_WINDOW_LENGTH - index) / 2,
        change**2,
        change,
    )
    sums = MonteCarloWindow._make(map(jnp.add, window, terms))._replace(value=evaluation.value)
    window = select_tree(is_accepted, sums, window)
    # The approximate maximum of `len(gradient)` chi-squared variables with one degree of freedom.
    critical_value = 2 + 2 * jnp.log(len(gradient))
    is_stationary = (window.gradient**2 <= critical_value * window.squared_gradient).all()
    is_near_maximum = window.predicted_improvement <= len(gradient) * window.step_count
    is_full = window.step_count >= _WINDOW_LENGTH
    next_window = MonteCarloWindow._make(jnp.where(is_full, 0, total) for total in window)
    return next_window, is_full & is_stationary & is_near_maximum & ~_is_rising(window)
