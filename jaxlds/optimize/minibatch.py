"""The learning-rate schedule and the stopping rule of a fit by minibatches.

The algorithm is online EM (Cappé and Moulines, 2009). The statistics are a running average::

    statistics = (1 - learning_rate) * statistics + learning_rate * minibatch_statistics

The old statistics have zero gradient at the point that maximised them, so the gradient is
`learning_rate` times that of the minibatch. The default `Gradient` computes its preconditioner from
the same average.

Steps are grouped into windows. If a window does not improve on the previous one, the window length
doubles and the learning rate halves. The fit ends at the mean point of a window that covers an
epoch and whose measured and predicted improvements are both within `tol`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlds.optimize.convergence import Tolerance
from jaxlds.optimize.objective import Evaluation
from jaxlds.optimize.point import Point, compute_inner_product
from jaxlds.optimize.tree_ops import select_tree
from jaxlds.typing import BoolScalar, Scalar

_INITIAL_WINDOW_LENGTH = 25
# Where the objective is flat, noise can look like improvement, so each length has a limit.
_MAX_REPEATS = 8


class WindowMeans(NamedTuple):
    """Means over the accepted steps of a window."""

    point: Point
    gradient: Point


class MinibatchWindow(NamedTuple):
    """The current window of steps. Its counters have the dtype of the data.

    Attributes:
        length: The number of accepted steps at which the window ends.
        step_count: The number of accepted steps so far.
        repeat_count: The number of earlier windows of this length.
        means: The means over this window.
        previous_means: The means over the previous window.
    """

    length: Scalar
    step_count: Scalar
    repeat_count: Scalar
    means: WindowMeans
    previous_means: WindowMeans

    @property
    def learning_rate(self) -> Scalar:
        return _INITIAL_WINDOW_LENGTH / self.length


def init_window(initial_point: Point) -> MinibatchWindow:
    """Create the first window. Its NaN `previous_means` make every comparison with them false."""
    zero = jnp.zeros((), jax.tree.leaves(initial_point)[0].dtype)
    previous_means = WindowMeans(initial_point, jax.tree.map(lambda x: x + jnp.nan, initial_point))
    means = WindowMeans(initial_point, initial_point)  # The first step overwrites both.
    return MinibatchWindow(zero + _INITIAL_WINDOW_LENGTH, zero, zero, means, previous_means)


def check_convergence(
    window: MinibatchWindow,
    evaluation: Evaluation,
    is_accepted: BoolScalar,
    epoch_length: int,
    tol: Tolerance,
) -> tuple[MinibatchWindow, BoolScalar]:
    """Add `evaluation` to the window, and return it with whether its mean point has converged."""
    length, step_count, repeat_count, means, previous_means = window
    gradient = jax.tree.map(lambda x: x / evaluation.learning_rate, evaluation.gradient)
    updated_means = jax.tree.map(
        lambda mean, x: mean + (x - mean) / (step_count + 1),
        means,
        WindowMeans(evaluation.point, gradient),
    )
    means, step_count = select_tree(
        is_accepted, (updated_means, step_count + 1), (means, step_count)
    )

    # Values on different minibatches differ by far more than a window improves them, so the
    # improvement is the trapezoidal rule on the mean gradients.
    step = jax.tree.map(jnp.subtract, means.point, previous_means.point)
    final_slope = compute_inner_product(means.gradient, step)
    improvement = (final_slope + compute_inner_product(previous_means.gradient, step)) / 2
    newton_step = evaluation.preconditioner.apply(means.gradient)
    predicted_improvement = compute_inner_product(newton_step, means.gradient) / 2
    # Long windows are rounded up to whole epochs, over which the sampling noise cancels.
    doubled_length = jnp.where(
        4 * length > epoch_length, jnp.ceil(2 * length / epoch_length) * epoch_length, 2 * length
    )
    must_double = (improvement <= predicted_improvement) | (repeat_count >= _MAX_REPEATS)
    next_length, next_repeat_count = select_tree(
        must_double, (doubled_length, 0 * repeat_count), (length, repeat_count + 1)
    )
    next_window = MinibatchWindow(next_length, 0 * step_count, next_repeat_count, means, means)
    is_full = step_count >= length
    is_converged = (
        is_full
        & (length >= epoch_length)
        & (predicted_improvement <= tol)
        & (abs(improvement) <= tol)
    )
    window = window._replace(step_count=step_count, means=means)
    return select_tree(is_full, next_window, window), is_converged
