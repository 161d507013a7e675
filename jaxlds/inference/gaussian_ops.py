"""Operations on Gaussian states, for the nonlinear, switching and particle filters.

`FactoredOps` runs the steps of the Kalman kernels on UD factors. `DifferentiableOps` computes the
same values by the formulas of `kalman.sensitivity`, whose derivatives are correct even for
singular covariances. A filter is written once against this interface, and receives either as its
`algebra`. Batch axes come last in every array, and broadcast.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Shaped

from jaxlds import backend
from jaxlds.backend import straight_through
from jaxlds.inference import densities
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.kalman import prediction, sensitivity, update
from jaxlds.inference.kalman.sensitivity import SensitivityState
from jaxlds.inference.kalman.update import GaussianState
from jaxlds.linalg import matrices, semidefinite, ud_factor
from jaxlds.linalg.log_space import compute_mixture_mean
from jaxlds.linalg.ud_factor import Tolerances, UDFactor
from jaxlds.typing import Array, PyTree, Scalar, Tree

# The states of `FactoredOps` and of `DifferentiableOps`. Both have a `mean` and a `factor`.
StateEstimate: TypeAlias = GaussianState | SensitivityState
_Result = TypeVar("_Result")


class GaussianNoise(NamedTuple):
    """Zero-mean Gaussian noise."""

    cov: Array  # A covariance matrix, or a vector of variances.
    factor: UDFactor | Array  # The matrix's factor, which has no derivative; or that vector.

    @staticmethod
    def from_fields(fields: Fields, block: str) -> "GaussianNoise":
        """Read the noise of `block` from fields that `add_noise_factors` has extended."""
        cov = fields[f"{block}.cov"]
        if f"{block}.factor_upper" not in fields:
            return GaussianNoise(cov, cov)
        factor = UDFactor(fields[f"{block}.factor_upper"], fields[f"{block}.factor_diagonal"])
        return GaussianNoise(cov, factor)


class AffineGaussian(NamedTuple):
    """The conditional distribution of `weights @ z + bias + noise` given z."""

    weights: Float[Array, "rows n ..."]
    noise: GaussianNoise
    bias: Float[Array, "rows ..."]


class ReversedPrediction(NamedTuple):
    """A predicted state z', with the distribution of the previous state z given z'."""

    predicted: StateEstimate
    backward_gain: Float[Array, "n n ..."]  # G in E[z | z'] = E[z] + G (z' - E[z']).
    residual_cov: Float[Array, "n n ..."]  # Cov(z | z').


class PredictedMoments(NamedTuple):
    """The moments of an observation and of its state, given the earlier observations."""

    y_mean: Float[Array, "m ..."]
    y_cov: Float[Array, "m m ..."]
    state_mean: Float[Array, "n ..."]
    state_cov: Float[Array, "n n ..."]


def get_affine_block(fields: Fields, block: str) -> AffineGaussian:
    """Read a `Linear` block at one step. The effect of its inputs is part of the bias."""
    weights = fields[f"{block}.weights"]
    bias = fields.get(f"{block}.bias", jnp.zeros_like(weights[:, 0]))
    noise = GaussianNoise.from_fields(fields, block)
    return AffineGaussian(weights, noise, densities.add_linear_terms(fields, block, None, bias))


def _factorise_noise(block: str, is_diagonal: bool, cov: Array) -> Fields:
    if is_diagonal:
        return {f"{block}.cov": jnp.where(cov < 0, jnp.nan, cov)}
    # Two fields, because the passes that shift fields in time expect each to be an array.
    upper, diagonal = semidefinite.factorise(lax.stop_gradient(cov))
    return {f"{block}.factor_upper": upper, f"{block}.factor_diagonal": diagonal}


def add_noise_factors(graph: Graph) -> Graph:
    """Add the UD factor of each covariance matrix, and replace negative variances by NaN."""
    layout = graph.layout
    for block, _ in layout.block_types:
        if layout.is_gaussian(block):
            factorise = functools.partial(_factorise_noise, block, block in layout.diagonal_blocks)
            graph = graph.add_derived_fields(factorise, f"{block}.cov")
    return graph


@dataclasses.dataclass(frozen=True)
class FactoredOps:
    """The Kalman filter's operations on a `GaussianState`, which has a UD factor.

    A subclass overrides the methods that end in `_unbatched`, which see no batch axes.
    """

    tolerances: Tolerances
    is_differentiable = False

    def create_state(self, mean: Float[Array, "n ..."], noise: GaussianNoise) -> StateEstimate:
        """Return the state N(mean, noise.cov)."""
        return GaussianState(mean, ud_factor.as_factor(noise.factor))

    def update(
        self,
        state: StateEstimate,
        block: AffineGaussian,
        y: Float[Array, "m ..."],
        observed_mask: Shaped[Array, "m ..."],
    ) -> tuple[StateEstimate, Float[Array, "..."]]:
        """Condition `state` on the observed channels of `y`. Also return their log-density."""
        filtered, deviance = self._apply(
            type(self)._update_unbatched, state.mean.ndim - 1, state, block, y, observed_mask
        )
        return filtered, -0.5 * deviance

    def predict(self, state: StateEstimate, block: AffineGaussian) -> StateEstimate:
        """Return the distribution of `block.weights @ z + block.bias + noise`, for z ~ `state`."""
        return self._apply(type(self)._predict_unbatched, state.mean.ndim - 1, state, block)

    def predict_and_reverse(
        self, state: StateEstimate, block: AffineGaussian
    ) -> ReversedPrediction:
        """Return the result of `predict`, with the backward conditional of the RTS smoother."""
        return self._apply(type(self)._reverse_unbatched, state.mean.ndim - 1, state, block)

    def match_moments(self, states: StateEstimate, probs: Float[Array, "K ..."]) -> StateEstimate:
        """Return the Gaussian with the moments of a mixture along the first batch axis."""
        states = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, leaf.ndim - probs.ndim, 0), states)
        return self._apply(type(self)._match_moments_unbatched, probs.ndim - 1, states, probs)

    def stop_gradient(self, tree: Tree) -> Tree:
        """Apply `lax.stop_gradient`, if these operations are differentiated at all."""
        return lax.stop_gradient(tree) if self.is_differentiable else tree

    def get_factor(self, state: StateEstimate) -> UDFactor:
        """Return the covariance's factor. Any derivatives hold for changes that keep its rank."""
        return _assume_triangular(state).factor

    def compute_covariance(
        self, state: StateEstimate, weights: Float[Array, "rows n ..."] | None = None
    ) -> Float[Array, "rows rows ..."]:
        """Compute the covariance of z ~ `state`, or of `weights @ z`."""
        upper, variances = self.get_factor(state)
        return ud_factor.compute_covariance(_compute_loadings(upper, weights), variances)

    def _apply(self, operation: Callable[..., _Result], batch_rank: int, *args: PyTree) -> _Result:
        """Call `operation(self, *args)` for each element of the last `batch_rank` axes."""
        if not batch_rank:
            return operation(self, *args)
        kernel = functools.partial(_run_operation, algebra=self, operation=operation)
        return _map_batch_axes(kernel, batch_rank, *args)

    def _update_unbatched(
        self,
        state: StateEstimate,
        block: AffineGaussian,
        y: Float[Array, "m"],
        observed_mask: Shaped[Array, "m"],
    ) -> tuple[StateEstimate, Scalar]:
        observation = update.Observation(
            block.weights, block.bias, block.noise.factor, y, observed_mask > 0
        )
        filtered, deviance, *_ = update.update_sequential(
            _assume_triangular(state), observation, self.tolerances
        )
        return filtered, deviance

    def _propagate(
        self, state: StateEstimate, block: AffineGaussian
    ) -> tuple[GaussianState, ud_factor.Marginal]:
        noise_factor = ud_factor.as_factor(block.noise.factor)
        marginal = ud_factor.propagate(
            _assume_triangular(state).factor, block.weights, noise_factor, self.tolerances
        )
        mean = matrices.matvec(block.weights, state.mean) + block.bias
        return GaussianState(mean, marginal.factor), marginal

    def _predict_unbatched(self, state: StateEstimate, block: AffineGaussian) -> StateEstimate:
        predicted, _ = self._propagate(state, block)
        return predicted

    def _reverse_unbatched(self, state: StateEstimate, block: AffineGaussian) -> ReversedPrediction:
        predicted, marginal = self._propagate(state, block)
        upper = state.factor.unit_upper
        residual_loadings, whitened_gain = marginal.rotations.build_matrices()
        backward_gain = matrices.transposed_matmul(
            matrices.matmul(whitened_gain, upper),
            ud_factor.compute_whitener(marginal.factor.unit_upper),
        )
        residual_cov = ud_factor.compute_covariance(
            matrices.matmul(residual_loadings, upper), marginal.residual_variances
        )
        return ReversedPrediction(predicted, backward_gain, residual_cov)

    def _match_moments_unbatched(
        self, states: StateEstimate, probs: Float[Array, "K"]
    ) -> StateEstimate:
        mean = compute_mixture_mean(probs, states.mean)
        factor = _compute_mixture_factor(probs, mean, states.mean, states.factor, self.tolerances)
        return GaussianState(mean, factor)


@dataclasses.dataclass(frozen=True)
class DifferentiableOps(FactoredOps):
    """The same operations on a `SensitivityState`, with derivatives of every order."""

    is_differentiable = True

    def create_state(self, mean: Float[Array, "n ..."], noise: GaussianNoise) -> StateEstimate:
        return self._apply(type(self)._create_state_unbatched, mean.ndim - 1, mean, noise)

    def get_factor(self, state: StateEstimate) -> UDFactor:
        assert isinstance(state, SensitivityState)
        (upper, diagonal), *_ = semidefinite.eliminate(state.component_cov)
        return UDFactor(matrices.matmul(upper, state.unit_upper), diagonal)

    def compute_covariance(
        self, state: StateEstimate, weights: Float[Array, "rows n ..."] | None = None
    ) -> Float[Array, "rows rows ..."]:
        assert isinstance(state, SensitivityState)
        loadings = _compute_loadings(state.unit_upper, weights)
        return ud_factor.transform_covariance(loadings, state.component_cov)

    def _create_state_unbatched(
        self, mean: Float[Array, "n"], noise: GaussianNoise
    ) -> SensitivityState:
        return sensitivity.create_state(mean, noise.cov, lax.stop_gradient(noise.factor))

    def _update_unbatched(
        self,
        state: StateEstimate,
        block: AffineGaussian,
        y: Float[Array, "m"],
        observed_mask: Shaped[Array, "m"],
    ) -> tuple[StateEstimate, Scalar]:
        assert isinstance(state, SensitivityState)
        centred_y = jnp.where(observed_mask > 0, y - block.bias, jnp.nan)
        filtered, deviance, *_ = sensitivity.update_state(
            state, block.weights, block.noise.cov, lax.stop_gradient(block.noise.factor), centred_y
        )
        return filtered, deviance

    def _predict_unbatched(self, state: StateEstimate, block: AffineGaussian) -> StateEstimate:
        predicted, _, _ = _predict_sensitivity(state, block)
        return predicted

    def _reverse_unbatched(self, state: StateEstimate, block: AffineGaussian) -> ReversedPrediction:
        assert isinstance(state, SensitivityState)
        predicted, transition, noise_cov = _predict_sensitivity(state, block)
        # The RTS gain and the Joseph form of the residual covariance, for the whitened components.
        upper, cov = state.unit_upper, state.component_cov
        gain = cov @ transition.T @ semidefinite.invert_semidefinite(predicted.component_cov)
        complement = np.eye(len(gain), dtype=gain.dtype) - gain @ transition
        residual_cov = complement @ cov @ complement.T + gain @ noise_cov @ gain.T
        return ReversedPrediction(
            predicted,
            upper.T @ gain @ ud_factor.compute_whitener(predicted.unit_upper),
            upper.T @ residual_cov @ upper,
        )

    def _match_moments_unbatched(
        self, states: StateEstimate, probs: Float[Array, "K"]
    ) -> StateEstimate:
        assert isinstance(states, SensitivityState)
        mean = compute_mixture_mean(probs, states.mean)
        factors = UDFactor(states.unit_upper, jax.vmap(matrices.get_diagonal)(states.component_cov))
        constants = lax.stop_gradient((probs, mean, states.mean, factors))
        upper, diagonal = _compute_mixture_factor(*constants, self.tolerances)
        whitener = ud_factor.compute_whitener(upper)

        def compute_whitened_term(prob: Array, state: SensitivityState) -> Array:
            offset = matrices.matvec(whitener, state.mean - mean)
            loadings = matrices.matmul(state.unit_upper, matrices.transpose(whitener))
            within_cov = prob * ud_factor.transform_covariance(loadings, state.component_cov)
            return within_cov + matrices.outer(prob * offset, offset)

        terms = jax.vmap(compute_whitened_term)(probs, states)
        components = straight_through(matrices.create_diagonal(diagonal), terms.sum(0))
        return SensitivityState(mean, upper, components)


def get_initial_state(algebra: FactoredOps, fixed: Fields) -> StateEstimate:
    """Return the state at row 0: the model's initial state, or the last state of a stream."""
    if "after.mean" in fixed:
        return update.from_stream_fields(fixed)
    return algebra.create_state(fixed["initial.bias"], GaussianNoise.from_fields(fixed, "initial"))


def predict_moments(
    algebra: FactoredOps, state: StateEstimate, emission: AffineGaussian
) -> PredictedMoments:
    """Compute the moments of y, (C m + d, C P C' + R), and those of the `state`, (m, P)."""
    signal_cov = algebra.compute_covariance(state, emission.weights)
    y_mean, y_cov = prediction.predict_observation(
        emission.weights, emission.bias, emission.noise.cov, state.mean, signal_cov
    )
    return PredictedMoments(y_mean, y_cov, state.mean, algebra.compute_covariance(state))


@backend.compile_batch
def _run_operation(
    *args: PyTree, algebra: FactoredOps, operation: Callable[..., _Result]
) -> _Result:
    # A bound method would compare by the identity of `algebra`, and miss the kernel cache.
    return operation(algebra, *args)


def _map_batch_axes(function: Callable[..., _Result], batch_rank: int, *args: PyTree) -> _Result:
    """Call `function` for each element of the last `batch_rank` axes, which broadcast."""
    batch_shape = jnp.broadcast_shapes(
        *(leaf.shape[-batch_rank:] for leaf in jax.tree.leaves(args))
    )

    def move_batch_first(leaf: Array) -> Array:
        value_shape = leaf.shape[:-batch_rank]
        if math.prod(leaf.shape[-batch_rank:]) == 1:
            return leaf.reshape(1, *value_shape)
        leaf = jnp.broadcast_to(leaf, value_shape + batch_shape)
        return jnp.moveaxis(leaf.reshape(*value_shape, -1), -1, 0)

    def move_batch_last(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, 0, -1).reshape(leaf.shape[1:] + batch_shape)

    results = backend.map_sequences(function, *jax.tree.map(move_batch_first, args))
    return jax.tree.map(move_batch_last, results)


def _assume_triangular(state: StateEstimate) -> GaussianState:
    """Make the zeros and ones of the factor constants, which a loop's carry hides."""
    upper, diagonal = state.factor
    return GaussianState(state.mean, UDFactor(matrices.assume_unit_upper(upper), diagonal))


def _compute_loadings(
    upper: Float[Array, "n n ..."], weights: Float[Array, "rows n ..."] | None
) -> Float[Array, "n rows ..."]:
    return upper if weights is None else matrices.matmul(upper, matrices.transpose(weights))


def _compute_mixture_factor(
    probs: Float[Array, "K"],
    mean: Float[Array, "n"],
    means: Float[Array, "K n"],
    factors: UDFactor,
    tolerances: Tolerances,
) -> UDFactor:
    """Factorise sum_k probs[k] (P[k] + d[k] d[k]'), for the offsets d[k] = means[k] - mean."""
    offsets = matrices.zero_below(means - mean, tolerances.roundoff * abs(mean))
    loadings = jnp.concatenate([*factors.unit_upper[1:], offsets])
    variances = jnp.concatenate([*(probs[:, None] * factors.diagonal)[1:], probs])
    first = UDFactor(factors.unit_upper[0], probs[0] * factors.diagonal[0])
    return ud_factor.add_components(first, loadings, variances, abs(loadings), tolerances).factor


def _predict_sensitivity(
    state: StateEstimate, block: AffineGaussian
) -> tuple[SensitivityState, Float[Array, "n n"], Float[Array, "n n"]]:
    """Return the next state, and the transition matrix and noise covariance of the components."""
    assert isinstance(state, SensitivityState)
    noise_factor = lax.stop_gradient(block.noise.factor)
    return sensitivity.predict_state(
        state, block.weights, block.noise.cov, noise_factor, block.bias
    )
