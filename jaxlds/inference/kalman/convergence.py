"""Decide for how many steps a carry that has almost converged may be left unchanged.

Rounding keeps a converged carry moving, and one step cannot distinguish that from slow convergence,
such as the 1 / t variance of a constant. So the speed of the carry is bounded over windows that
grow geometrically, and steps are skipped only while that speed times their number stays within
rounding error. Distances are in units in the last place. A *run* is a range of consecutive steps
with equal inputs.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from jaxlds import backend
from jaxlds.typing import Array, BoolScalar, IntScalar, Scalar

_MAX_STABLE_DISTANCE = 64  # A carry that moves further in a window has not converged.
_NEGLIGIBLE_SPEED = 0.25  # Below this, adding each step's change would change nothing either.
# The error that skipping may cause in one run. It shrinks in proportion for longer sequences.
_MAX_ERROR = 1024
_MAX_ERROR_LENGTH = 1000
_FIRST_WINDOW_LENGTH = 4


class ConvergenceState(NamedTuple):
    """The recent movement of a carry. The counts are floats of the carry's dtype."""

    anchor: list[Array]  # The leaves of the carry at the start of the window.
    window_step_count: Scalar
    max_distance: Scalar  # Of the carry from the anchor, in this window.
    stable_step_count: Scalar  # Steps computed since the distance last exceeded the limit.
    skipped_step_count: Scalar  # In this run.

    @staticmethod
    def create(carry: list[Array]) -> "ConvergenceState":
        zero = jnp.zeros((), carry[0].dtype)
        return ConvergenceState(carry, zero, zero, zero, zero)

    def begin_step(self, carry: list[Array], is_new_run: BoolScalar) -> "ConvergenceState":
        """Start a new run or a new window, if one is due, before `carry` is advanced."""
        stable_count = jnp.where(is_new_run, 0, self.stable_step_count)
        window_length = jnp.maximum(_FIRST_WINDOW_LENGTH, stable_count / 2)
        is_new_window = (stable_count == 0) | (self.window_step_count >= window_length)
        return ConvergenceState(
            [jnp.where(is_new_window, *pair) for pair in zip(carry, self.anchor, strict=True)],
            jnp.where(is_new_window, 0, self.window_step_count),
            jnp.where(is_new_window, 0, self.max_distance),
            stable_count,
            jnp.where(is_new_run, 0, self.skipped_step_count),
        )

    def measure_distance(
        self, carry: list[Array], compute_scales: Callable[[list[Array]], list[Array]]
    ) -> Scalar:
        """Return the largest scaled change from the anchor. NaN entries count as unchanged."""
        changes = [abs(new - old) for new, old in zip(carry, self.anchor, strict=True)]
        pairs = zip(changes, compute_scales(self.anchor), strict=True)
        distances = jnp.stack(
            [jnp.where(change > 0, change / scale, 0).max() for change, scale in pairs]
        )
        return distances.max() / jnp.finfo(distances.dtype).eps

    def end_step(
        self, distance: Scalar, max_skip: IntScalar, sequence_length: int
    ) -> tuple["ConvergenceState", IntScalar]:
        """Record a step's `distance`, and return the new state and the number of steps to skip."""
        count, distance = self.window_step_count + 1, jnp.maximum(self.max_distance, distance)
        stable_count = jnp.where(distance <= _MAX_STABLE_DISTANCE, self.stable_step_count + 1, 0)
        allowed = _MAX_ERROR * min(1, _MAX_ERROR_LENGTH / sequence_length) * count / distance
        allowed = jnp.maximum(allowed - self.skipped_step_count, 0)
        allowed = jnp.where(distance <= _NEGLIGIBLE_SPEED * count, jnp.inf, allowed)
        allowed = jnp.where(stable_count > 0, jnp.minimum(allowed, stable_count**3), 0)
        # The sequences of a group advance together, so they skip the minimum.
        skip = -backend.max_in_group(-jnp.minimum(allowed.astype(jnp.int32), max_skip))
        skipped_count = self.skipped_step_count + skip
        return ConvergenceState(self.anchor, count, distance, stable_count, skipped_count), skip
