"""Maps from unrestricted real coordinates onto the values that a constraint allows.

A bounded range is parameterised by a sine, not by a sigmoid, so the bound is reached at a finite
coordinate, where the map has a turning point. A maximum on the bound is then an ordinary
stationary point, which Newton's method reaches in a few steps and can leave again.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float

from jaxlds.typing import Array

Field = Float[Array, "*field"]  # Values or coordinates, in the shape of a field of the model.
Matrices = Float[Array, "*regimes n n"]

_MARGIN = 0.05  # The fraction of `Contraction.radius` over which that map is not the identity.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transform:
    """The identity map, and the base class of all transforms.

    Attributes:
        initial: The coordinates of the field's initial value.
    """

    initial: Field

    @property
    def is_identity(self) -> bool:
        return type(self) is Transform

    def to_value(self, x: Field) -> Field:
        """Map the coordinates `x` to the value of the field."""
        return x

    def sample_restart(self, normal_draws: Field) -> Field:
        """Map standard normal draws to the initial coordinates of a restart."""
        return self.initial + 0.3 * jnp.sqrt(jnp.mean(self.initial**2)) * normal_draws

    def from_unconstrained(self, params: Field) -> Field:
        """Map the parameters that a first-order optimiser sees to coordinates."""
        return params

    def to_unconstrained(self, x: Field) -> Field:
        """Invert `from_unconstrained`."""
        return x


def _compute_interior_angle(sine: Field) -> Field:
    """Compute `arcsin(sine)`, moved inside the bounds: on a bound the gradient is always zero."""
    return jnp.arcsin(jnp.where(abs(sine) < 1, sine, 0.99 * jnp.sign(sine)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interval(Transform):
    """Values in [low, high]: `(high + low) / 2 + (high - low) / 2 * sin(x)`."""

    low: float = dataclasses.field(metadata={"static": True})
    high: float = dataclasses.field(metadata={"static": True})

    @staticmethod
    def from_value(value: Field, low: float, high: float) -> "Interval":
        """Create the transform for an initial `value`."""
        return Interval(_compute_interior_angle((2 * value - low - high) / (high - low)), low, high)

    def to_value(self, x: Field) -> Field:
        midpoint, half_width = (self.high + self.low) / 2, (self.high - self.low) / 2
        return jnp.clip(midpoint + half_width * jnp.sin(x), self.low, self.high)

    def sample_restart(self, normal_draws: Field) -> Field:
        """Sample uniformly from the central 95% of the interval."""
        return _compute_interior_angle(0.95 * jax.scipy.special.erf(normal_draws / 2**0.5))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StablePolynomial(Transform):
    """The coefficients of a stationary autoregression, multiplied by `sign`.

    The partial autocorrelations are `radius * sin(x)`, and the Durbin-Levinson recursion maps them
    to coefficients (Barndorff-Nielsen and Schou, 1973). With `sign = -1`, the result is the
    coefficients of an invertible moving average.
    """

    radius: float = dataclasses.field(metadata={"static": True})
    sign: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def from_value(value: Field, radius: float, sign: int) -> "StablePolynomial":
        """Create the transform for an initial `value`, by running the recursion backwards."""
        coefficients, angles = sign * value.ravel(), []
        while len(coefficients):
            angles.append(_compute_interior_angle(coefficients[-1] / radius))
            correlation, lower_order = radius * jnp.sin(angles[-1]), coefficients[:-1]
            coefficients = (lower_order + correlation * lower_order[::-1]) / (1 - correlation**2)
        return StablePolynomial(jnp.stack(angles[::-1]).reshape(value.shape), radius, sign)

    def to_value(self, x: Field) -> Field:
        coefficients = jnp.zeros(0, x.dtype)
        for correlation in self.radius * jnp.sin(x.ravel()):
            coefficients = jnp.append(coefficients - correlation * coefficients[::-1], correlation)
        return self.sign * coefficients.reshape(x.shape)

    def sample_restart(self, normal_draws: Field) -> Field:
        return 0.6 * normal_draws


def _compute_spectral_radius(matrix: Matrices) -> Float[Array, "*regimes 1 1"]:
    """Compute the spectral radius, with a first derivative only.

    That derivative is set to zero where it is not finite, as at a repeated eigenvalue.
    """
    if matrix.ndim > 2:
        return jax.vmap(_compute_spectral_radius)(matrix)
    constant = lax.stop_gradient(matrix)
    radius, gradient = jax.value_and_grad(lambda x: abs(jnp.linalg.eigvals(x)).max())(constant)
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    return radius + (gradient * (matrix - constant)).sum(keepdims=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Contraction(Transform):
    """A matrix with a spectral radius of at most `radius`.

    Let r be the spectral radius of x, relative to `radius`, and d = `_MARGIN`. Up to r = 1 - d the
    map is the identity. Above that, it rescales x to `1 - d + d * sin((r - 1 + d) / d)`.
    """

    radius: float = dataclasses.field(metadata={"static": True})

    @staticmethod
    def from_value(value: Matrices, radius: float) -> "Contraction":
        """Create the transform for an initial `value`."""
        output_radius = jnp.maximum(_compute_spectral_radius(value) / radius, 1 - _MARGIN)
        angle = _compute_interior_angle((output_radius - 1 + _MARGIN) / _MARGIN)
        input_radius = 1 - _MARGIN + _MARGIN * angle
        return Contraction(value * (input_radius / output_radius), radius)

    def _compute_relative_radii(self, x: Matrices) -> tuple[Array, Array]:
        """Return the relative spectral radii of `x` and of its value, at least `1 - _MARGIN`."""
        input_radius = jnp.maximum(_compute_spectral_radius(x) / self.radius, 1 - _MARGIN)
        angle = (input_radius - 1 + _MARGIN) / _MARGIN
        return input_radius, input_radius + _MARGIN * (jnp.sin(angle) - angle)

    def to_value(self, x: Matrices) -> Matrices:
        input_radius, output_radius = self._compute_relative_radii(x)
        return x * (output_radius / input_radius)

    def is_at_boundary(self, x: Matrices) -> Bool[Array, "*regimes n n"]:
        """Return, for each entry, whether the spectral radius of its matrix is at the bound."""
        _, output_radius = self._compute_relative_radii(x)
        return jnp.broadcast_to(output_radius > 1 - 1e-4, x.shape)
