"""The M-step and the preconditioner of probabilities and rates.

For a probability or rate v, the expected count is `v * unit_counts`, where
`unit_counts = gradient + exposure`. The M-step is::

    v_new = expected count / exposure

For probabilities, the exposure includes the Lagrange multiplier of the row's sum, which is the
row's total expected count divided by the probability of its free entries.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.optimize.covariance_transforms import Probabilities, Variances
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import Point, average_ties
from jaxlds.optimize.preconditioner import Preconditioner, clamp_magnitude, compute_damping
from jaxlds.optimize.transforms import Field
from jaxlds.typing import Array

# A regime whose expected count is at most this is empty, and its parameters do not change.
EMPTY_COUNT = 1e-6


def compute_count_information(value: Field, unit_counts: Field) -> Field:
    """Compute the information in a probability or rate with expected count `value * unit_counts`.

    This is the complete-data information `count / value**2`, multiplied by `count` where that is
    below one, since the observed data carry correspondingly less information about rare events.
    """
    return unit_counts * unit_counts / jnp.maximum(value * unit_counts, 1)


class _CountStatistics(NamedTuple):
    scale: Field  # The value is `(x * scale) ** 2`. Zero at fixed entries and in empty regimes.
    unit_counts: Field
    exposure: Field


@dataclasses.dataclass(frozen=True)
class CountBlock:
    """One field of probabilities or rates that has free entries, at one point.

    Attributes:
        path: The path of the field.
        parameterization: The coordinates of the fit.
        point: The current point.
        gradient: The gradient of the objective with respect to the value of the field.
        exposure: The exposure of a rate, which broadcasts to the field; zero for probabilities.
    """

    path: str
    parameterization: Parameterization
    point: Point
    gradient: Field
    exposure: Float[Array, "..."]

    def _compute_statistics(self) -> _CountStatistics:
        transform = self.parameterization.transforms[self.path]
        assert isinstance(transform, Variances)
        x, labels = self.point[self.path], self.parameterization.model.get_labels(self.path)
        scale, exposure = transform.initial_root, jnp.broadcast_to(self.exposure, x.shape)
        unit_counts = jnp.maximum(self.gradient + exposure, 0)
        if isinstance(transform, Probabilities):
            scale = scale * jnp.sqrt(transform.compute_normalizer(x))
            row_counts = ((x * scale) ** 2 * unit_counts).sum(-1, keepdims=True)
            exposure = exposure + row_counts * safe_reciprocal(transform.free_mass)
        exposure = average_ties(labels, exposure)
        scale = jnp.where(exposure > EMPTY_COUNT, scale, 0)
        return _CountStatistics(scale, average_ties(labels, unit_counts), exposure)

    def compute_m_step(self) -> Point:
        """Compute the coordinates of the field after the M-step."""
        x = self.point[self.path]
        scale, unit_counts, exposure = self._compute_statistics()
        return {
            self.path: jnp.where(
                scale > 0, x * jnp.sqrt(unit_counts * safe_reciprocal(exposure)), x
            )
        }

    def compute_preconditioners(self) -> list[Preconditioner]:
        """Compute the diagonal preconditioner of the field."""
        path, x = self.path, self.point[self.path]
        scale, unit_counts, exposure = self._compute_statistics()
        roundoff = Tolerances.from_dtype(x.dtype).roundoff
        min_magnitude = roundoff * safe_reciprocal(scale * jnp.sqrt(exposure))
        root = clamp_magnitude(x, min_magnitude) * scale
        gradient = jnp.where(scale > 0, unit_counts - exposure, 0)
        root_information = 4 * root**2 * compute_count_information(root**2, unit_counts)
        inverse = safe_reciprocal(root_information + 2 * jnp.maximum(-gradient, 0))
        growth = 2 * jnp.maximum(gradient, 0) * inverse
        damped_inverse = inverse * compute_damping(growth) * safe_reciprocal(scale) ** 2
        preconditioner = Preconditioner(
            apply=lambda vector: {path: vector[path] * damped_inverse},
            predicted_improvement=(2 * (root * gradient) ** 2 * inverse).sum(),
            max_growth=growth.max(),
            at_boundary={path: -4 * gradient > root_information},
            move_off_zero=lambda point: {path: clamp_magnitude(point[path], min_magnitude)},
        )
        return [preconditioner]
