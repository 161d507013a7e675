"""Affine approximations of a `Nonlinear` block: by its Jacobian, or by sigma points."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds.inference import densities, gaussian_ops
from jaxlds.inference.gaussian_ops import AffineGaussian, FactoredOps, GaussianNoise, StateEstimate
from jaxlds.inference.graph import Fields
from jaxlds.linalg import angles, matrices, ud_factor
from jaxlds.models.blocks import Nonlinear
from jaxlds.models.graph_model import GraphLayout
from jaxlds.typing import Array, Tree

_StateVector: TypeAlias = Float[Array, "n ..."]
_Value: TypeAlias = Float[Array, "rows ..."]
_TransposedJacobian: TypeAlias = Float[Array, "n rows ..."]
_StateFunction: TypeAlias = Callable[[Array], Array]


class _BlockFunction(NamedTuple):
    """The function of a `Nonlinear` block at one step, as a function of the state alone."""

    layout: GraphLayout
    fields: Fields
    block: str

    def evaluate(self, z: _StateVector) -> _Value:
        return self._apply_transform(operator.call, z)

    def evaluate_with_jacobian(self, z: _StateVector) -> tuple[_Value, _TransposedJacobian]:
        def linearize(function: _StateFunction, z: Array) -> tuple[Array, Array]:
            value, compute_tangent = jax.linearize(function, z)
            return value, jax.vmap(compute_tangent)(jnp.eye(len(z), dtype=z.dtype))

        return self._apply_transform(linearize, z)

    def evaluate_sigma_point(self, z: _StateVector, offset: _StateVector) -> _Value:
        """Evaluate the function at `z + offset`, with its angles continued from those at `z`."""
        if not (angle_indices := self.layout.get_angle_indices(self.block)):
            return self.evaluate(z + offset)

        def continue_branch(function: _StateFunction, z: Array, offset: Array) -> Array:
            centre, start_tangent = jax.jvp(function, (z,), (offset,))
            value, end_tangent = jax.jvp(function, (z + offset,), (offset,))
            # An uncertain heading can change by more than pi, so the nearest branch may be wrong.
            # The minmod of the two tangents is exact for a heading, and within pi for any bearing.
            smaller = jnp.where(abs(start_tangent) < abs(end_tangent), start_tangent, end_tangent)
            expected = centre + jnp.where(start_tangent * end_tangent > 0, smaller, 0)
            return value - angles.round_to_period(value - expected, angle_indices)

        return self._apply_transform(continue_branch, z, offset)

    def build_affine(
        self, z: _StateVector, value: _Value, transposed_jacobian: _TransposedJacobian
    ) -> AffineGaussian:
        """Return the block with its function replaced by the affine map through `(z, value)`."""
        bias = value - matrices.vecmat(z, transposed_jacobian)
        if f"{self.block}.bias" in self.fields:
            bias = bias + self.fields[f"{self.block}.bias"]
        noise = GaussianNoise.from_fields(self.fields, self.block)
        return AffineGaussian(matrices.transpose(transposed_jacobian), noise, bias)

    def _apply_transform(self, transform: Callable[..., Tree], *vectors: Array) -> Tree:
        """Call `transform(function, *vectors)` for each element of the batch axes."""
        layout, fields, block = self
        function, row_count = layout.get_function(f"{block}.fn"), len(fields[f"{block}.cov"])
        inputs = [fields[f"{block}.inputs"]] if f"{block}.inputs" in fields else []
        operand_start, input_start = len(vectors), len(vectors) + len(function.paths)

        def apply_unbatched(*arrays: Array) -> Tree:
            operands, step_inputs = arrays[operand_start:input_start], arrays[input_start:]

            def evaluate(z: Array) -> Array:
                return function.call(*operands, z, *step_inputs).reshape(row_count)

            return transform(evaluate, *arrays[:operand_start])

        apply_batched = densities.vmap_trailing_axes(apply_unbatched, vectors[0].ndim - 1)
        return apply_batched(*vectors, *function.select_operands(fields), *inputs)


def linearize_block(
    layout: GraphLayout, fields: Fields, block: str, z: _StateVector
) -> AffineGaussian:
    """Approximate a Gaussian block by its first-order Taylor expansion at `z`."""
    if layout.get_block_type(block) is not Nonlinear:
        return gaussian_ops.get_affine_block(fields, block)
    function = _BlockFunction(layout, fields, block)
    return function.build_affine(z, *function.evaluate_with_jacobian(z))


def align_emission(
    layout: GraphLayout, emission: AffineGaussian, z: _StateVector, y: Float[Array, "m ..."]
) -> AffineGaussian:
    """Shift each angle that `emission` predicts at `z` to within pi of its value in `y`."""
    if not (angle_indices := layout.get_angle_indices("emission")):
        return emission
    innovation = y - matrices.matvec(emission.weights, z) - emission.bias
    return emission._replace(bias=emission.bias + angles.round_to_period(innovation, angle_indices))


def regress_on_sigma_points(
    layout: GraphLayout,
    fields: Fields,
    block: str,
    state: StateEstimate,
    algebra: FactoredOps,
    *,
    alpha: float,
    beta: float,
    kappa: float,
    in_all_directions: bool,
) -> AffineGaussian:
    """Approximate a `Nonlinear` block by the scaled unscented transform of `state`.

    Let the state have mean z and covariance sum_i d[i] u[i] u[i]', and c = alpha**2 (n + kappa).
    The sigma points are z and z +- h[i], for h[i] = sqrt(c d[i]) u[i]. The result is the
    statistical linear regression of the function f on them (Lefebvre et al. 2002)::

        J u[i] = (f(z + h[i]) - f(z - h[i])) / (2 sqrt(c d[i]))
        b[i] = (f(z + h[i]) + f(z - h[i])) / 2 - f(z),    s = sum_i b[i] / c
        E[f] = f(z) + s
        Cov(residual) = sum_i (b[i] - mean(b)) (b[i] - mean(b))' / c + (c/n + beta - alpha**2) s s'

    All weights in the last line are nonnegative. With `in_all_directions`, J u[i] is the derivative
    of f where d[i] = 0, and not 0.
    """
    function = _BlockFunction(layout, fields, block)
    z, (upper, variances), n = state.mean, algebra.get_factor(state), layout.state_count
    scaling = alpha**2 * (n + kappa)
    distances = jnp.sqrt(scaling * jnp.where(variances > 0.0, variances, 1.0))
    offsets = jnp.where(variances > 0.0, distances, 0.0)[:, None] * upper

    def evaluate_pair(_: None, offset: Array) -> tuple[None, tuple[Array, Array]]:
        plus, minus = (function.evaluate_sigma_point(z, signed) for signed in (offset, -offset))
        return None, (plus, minus)

    _, value_pairs = lax.scan(evaluate_pair, None, offsets)
    plus_values, minus_values = value_pairs
    derivatives = (plus_values - minus_values) * (0.5 / distances)[:, None]
    if in_all_directions:
        centre, exact_jacobian = function.evaluate_with_jacobian(z)
        has_variance = variances[:, None] > 0.0
        derivatives = jnp.where(has_variance, derivatives, matrices.matmul(upper, exact_jacobian))
    else:
        centre = function.evaluate(z)
    transposed_jacobian = matrices.transposed_matmul(ud_factor.compute_whitener(upper), derivatives)

    # A second difference that is only rounding error would give a noiseless channel a variance.
    magnitudes = abs(plus_values) + abs(minus_values)
    magnitudes = magnitudes + matrices.vecmat(abs(z), abs(transposed_jacobian))[None]
    second_differences = 0.5 * (plus_values + minus_values) - centre[None]
    threshold = magnitudes * (0.25 * algebra.tolerances.roundoff)
    rounding_errors = second_differences - matrices.zero_below(second_differences, threshold)
    second_differences = second_differences - algebra.stop_gradient(rounding_errors)

    mean_difference = second_differences.sum(0) * (1 / n)
    mean_shift = mean_difference * (n / scaling)
    centred_differences = [second_differences - mean_difference[None]] if n > 1 else []
    loadings = jnp.concatenate([*centred_differences, mean_shift[None]])
    weights = [1 / scaling] * (len(loadings) - 1) + [scaling / n + beta - alpha**2]
    affine = function.build_affine(z, centre + mean_shift, transposed_jacobian)
    residual_variances = matrices.create_constant(np.maximum(weights, 0), z[0])
    noise = _add_noise_components(affine.noise, loadings, residual_variances, algebra)
    return affine._replace(noise=noise)


def _add_noise_components(
    noise: GaussianNoise,
    loadings: Float[Array, "count rows"],
    variances: Float[Array, "count"],
    algebra: FactoredOps,
) -> GaussianNoise:
    """Add `loadings.T @ diag(variances) @ loadings` to the covariance of `noise`."""
    if len(noise.cov) == 1:
        added = matrices.vecmat(variances, loadings * loadings)
        variance = added + (noise.cov if noise.cov.ndim == added.ndim else noise.cov[0])
        return GaussianNoise(variance, variance)
    cov = matrices.create_diagonal(noise.cov) if noise.cov.ndim < loadings.ndim else noise.cov
    factor, constant_loadings = algebra.stop_gradient((noise.factor, loadings))
    marginal = ud_factor.add_components(
        ud_factor.as_factor(factor),
        constant_loadings,
        variances,
        abs(constant_loadings),
        algebra.tolerances,
    )
    return GaussianNoise(cov + ud_factor.compute_covariance(loadings, variances), marginal.factor)
