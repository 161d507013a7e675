"""The approximate inverse Hessian that scales the steps of the learners."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxlds.optimize.point import Point
from jaxlds.typing import Array, Scalar


@dataclasses.dataclass(frozen=True)
class Preconditioner:
    """A positive semidefinite approximation P to the inverse of the negative Hessian at a point.

    It is computed from the information in the data, so the step `P @ gradient` does not depend on
    the units of the parameters. A learner receives it as `Evaluation.preconditioner`.

    Attributes:
        apply: The linear map from a `Point` v to `P @ v`. `apply(gradient)` is an approximate
            Newton step, damped in the coordinates of standard deviations that must grow.
        predicted_improvement: The increase of the objective, in nats, that the quadratic model
            predicts for the Newton step, `()`.
        max_growth: The largest relative increase of a standard deviation in that step, `()`. It is
            large far from a maximum.
        at_boundary: For each free path, a mask of the entries in which the objective would keep
            increasing beyond the bound of their range.
        move_off_zero: A function that moves the zero variances of a `Point` to tiny positive
            values. The gradient in the coordinates vanishes at a zero variance even if it is not a
            maximum, so a learner applies this to its trial points.

    Example:
        The exact preconditioner of `-2 * (x - 1) ** 2` at `x = 0`, where the gradient is 4:

        >>> from jaxlds.extend import Preconditioner
        >>> preconditioner = Preconditioner(
        ...     lambda v: {"x": v["x"] / 4}, 2.0, 0.0, {"x": False}, lambda point: point
        ... )
        >>> preconditioner.apply({"x": 4.0})
        {'x': 1.0}
    """

    apply: Callable[[Point], Point]
    predicted_improvement: Scalar
    max_growth: Scalar
    at_boundary: dict[str, Bool[Array, "..."]]
    move_off_zero: Callable[[Point], Point]


def join_preconditioners(blocks: Sequence[Preconditioner]) -> Preconditioner:
    """Form the block-diagonal preconditioner of `blocks`, which each return only their paths."""

    def apply(vector: Point) -> Point:
        return {path: x for block in blocks for path, x in block.apply(vector).items()}

    def move_off_zero(point: Point) -> Point:
        return point | {
            path: x for block in blocks for path, x in block.move_off_zero(point).items()
        }

    return Preconditioner(
        apply,
        jnp.stack([block.predicted_improvement for block in blocks]).sum(),
        jnp.stack([block.max_growth for block in blocks]).max(),
        {path: mask for block in blocks for path, mask in block.at_boundary.items()},
        move_off_zero,
    )


def compute_damping(growth: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Compute the factor for a Newton step that increases a square root by the fraction `growth`.

    The step is correct to first order for the variance, which it multiplies by `1 + 2 * growth`.
    The root should therefore increase by the fraction `sqrt(1 + 2 * growth) - 1`.
    """
    return 2 / (1 + jnp.sqrt(1 + 2 * growth))


def clamp_magnitude(
    x: Float[Array, "*shape"], min_magnitude: Float[Array, "..."]
) -> Float[Array, "*shape"]:
    """Replace the entries of `x` that are smaller in magnitude than `min_magnitude` by it."""
    return jnp.where(abs(x) < min_magnitude, min_magnitude, x)
