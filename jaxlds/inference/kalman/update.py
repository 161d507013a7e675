"""The measurement update, and its adjoint for a backward pass.

    v = y - C m - d,    S = C P C' + R,    K = P C' inv(S),    m <- m + K v,    P <- P - K S K'

It has two equivalent forms. The sequential form conditions on one channel after another by Givens
rotations, and never subtracts variances; it is the univariate treatment of Durbin and Koopman
(2012, section 6.4). The joint form conditions on all channels at once, by matrix products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float

from jaxlds.linalg import joint_form, ud_factor
from jaxlds.linalg.matrices import mirror_upper
from jaxlds.linalg.ud_factor import FactoredCov, Rotations, ScalarUpdate, Tolerances, UDFactor
from jaxlds.typing import Array, PyTree, Scalar


class GaussianState(NamedTuple):
    """A Gaussian distribution of the state."""

    mean: Float[Array, " n"]
    factor: UDFactor


class Observation(NamedTuple):
    """A value of `y = weights @ z + bias + N(0, cov)`."""

    weights: Float[Array, "m n"]
    bias: Float[Array, " m"] | float
    cov: FactoredCov
    y: Float[Array, " m"]  # Finite even where it is missing.
    observed_mask: Bool[Array, " m"]


def to_stream_fields(state: GaussianState) -> dict[str, Array]:
    """Convert a state to the entries under which a `Stream` stores it."""
    mean, (upper, diagonal) = state
    return {"after.mean": mean, "after.upper": upper, "after.weights": diagonal}


def from_stream_fields(fields: Mapping[str, PyTree]) -> GaussianState:
    """Read the state that `to_stream_fields` stored. Other entries are ignored."""
    return GaussianState(
        fields["after.mean"], UDFactor(fields["after.upper"], fields["after.weights"])
    )


class Adjoint(NamedTuple):
    """The gradient and negative Hessian of the log-likelihood with respect to a shift of a mean.

    For the predicted state these are Durbin and Koopman's r and N.
    """

    gradient: Float[Array, " n"]
    information: Float[Array, "n n"] | Float[Array, " n"]  # A matrix, or its diagonal.

    def pull_back(self, response: Float[Array, "n columns"]) -> "Adjoint":
        """Compute the adjoint of x, where the shift is `response @ x`."""
        information = ud_factor.transform_covariance(response, self.information)
        return Adjoint(self.gradient @ response, information)


class UpdateAdjoints(NamedTuple):
    """The result of backpropagating through one measurement update."""

    state: Adjoint  # Of the predicted components.
    # D N: the information, with each row times its component's variance. It is propagated
    # separately only if a component may be diffuse, and is otherwise None.
    scaled_information: Float[Array, "n n"] | None
    noise: Adjoint  # Of the observation noise.
    noise_cross_cov: Float[Array, "m n"]  # Cov(-noise gradient, state), for the gradient in C.


def compute_log_normalizer(
    magnitude: Float[Array, "*channels"],
    innovation: Float[Array, "*channels"],
    variance: Float[Array, "*channels"],
    tolerances: Tolerances,
) -> Float[Array, "*channels"]:
    """Compute log(2 pi `variance`), for an `innovation` whose terms have the given `magnitude`.

    If `variance` is zero, the model predicts the observation exactly. The result is then zero if
    the innovation is only rounding error, and otherwise infinite.
    """
    is_impossible = abs(innovation) > tolerances.roundoff**0.5 * magnitude
    scale = abs(variance) if tolerances.diffuse else variance
    if_exact = jnp.where(is_impossible, jnp.inf, variance)
    return jnp.where(scale > 0, jnp.log(scale) + math.log(2 * math.pi), if_exact)


def _compute_deviance(
    is_observed: Bool[Array, "*channels"],
    magnitude: Float[Array, "*channels"],
    innovation: Float[Array, "*channels"],
    variance: Float[Array, "*channels"],
    tolerances: Tolerances,
) -> tuple[Float[Array, "*channels"], Float[Array, "*channels"]]:
    """Return the precision of each innovation, and its deviance log(2 pi s) + v^2 / s."""
    precision = jnp.where(is_observed & (variance > 0), 1 / variance, 0)
    normalizer = compute_log_normalizer(magnitude, innovation, variance, tolerances)
    return precision, jnp.where(is_observed, normalizer + innovation * (innovation * precision), 0)


class _StateUpdate(NamedTuple):
    """A scalar update in state coordinates, with the part of `Rotations` that adjoints use."""

    loading: Float[Array, " n"]  # The channel's row of C.
    sine: Float[Array, " n"]  # The gain.

    def apply_transposed(
        self, pivot: Float[Array, "*columns"], gradients: Float[Array, "n *columns"]
    ) -> tuple[Float[Array, "*columns"], Float[Array, "n *columns"]]:
        pivot = pivot - self.sine @ gradients
        return pivot, gradients + (self.loading[:, None] if pivot.ndim else self.loading) * pivot


class _ChannelCarry(NamedTuple):
    state: Adjoint
    scaled_information: Float[Array, "n n"] | None
    # The information between the components and the noise of later channels, if it is correlated.
    cross_information: Float[Array, "n m"] | None


def _backpropagate_channel(
    carry: _ChannelCarry,
    update: ScalarUpdate,
    innovation: Scalar,
    precision: Scalar,
    unit_vector: Float[Array, " m"] | None,
) -> tuple[_ChannelCarry, tuple[Adjoint, Float[Array, " n"]]]:
    """Return the adjoints before one channel's update, and its rows of the noise's adjoints.

    `unit_vector` selects the channel, and is None if the noise is diagonal.
    """
    (gradient, information), scaled_information, cross_information = carry
    rotations, zeros = update.rotations, jnp.zeros_like(update.gain)
    noise_gradient, gradient = rotations.apply_transposed(innovation * precision, gradient)
    # A matrix is transformed on one side, and then on the other.
    pivot_row, half_transformed = rotations.apply_transposed(zeros, information)
    channel_cross_information, information = rotations.apply_transposed(
        rotations.loading * precision, half_transformed.T
    )
    noise_information = precision - rotations.sine @ pivot_row
    if unit_vector is not None and cross_information is not None:
        off_diagonal, cross_information = rotations.apply_transposed(
            jnp.zeros_like(unit_vector), cross_information
        )
        cross_information = cross_information + jnp.outer(channel_cross_information, unit_vector)
        noise_information = off_diagonal + noise_information * unit_vector
    if scaled_information is None:
        scaled_pivot_row = update.factor.diagonal * pivot_row
    else:
        scaled_pivot_row, half_transformed = rotations.apply_transposed(zeros, scaled_information.T)
        _, scaled_information = rotations.apply_inverse(rotations.loading, half_transformed.T)
    state = Adjoint(gradient, mirror_upper(information))
    noise = Adjoint(noise_gradient, noise_information)
    noise_cross_cov = update.gain + scaled_pivot_row @ update.factor.unit_upper
    return _ChannelCarry(state, scaled_information, cross_information), (noise, noise_cross_cov)


class SequentialUpdate(NamedTuple):
    """The record of an update in the sequential form, over the m decorrelated channels."""

    scalar_updates: ScalarUpdate  # Stacked over the channels.
    rows: Float[Array, "m n"]  # The emission weights.
    innovation: Float[Array, " m"]
    precision: Float[Array, " m"]  # Of the innovation; zero if it is missing, exact or diffuse.
    whitener: Float[Array, "m m"] | None = None  # Of the observed noise, if that is correlated.

    @property
    def innovation_variances(self) -> Float[Array, " m"]:
        return self.scalar_updates.innovation_variance

    def compute_loadings(self) -> tuple[Float[Array, "m n"], Float[Array, "n n"]]:
        """Return G and W: predicted components = G.T @ innovations + W.T @ filtered components."""
        posterior_loadings, component_gain = self.scalar_updates.rotations.build_matrices()
        return component_gain, posterior_loadings

    def to_state_coordinates(self) -> "SequentialUpdate":
        """Make `backpropagate` act on adjoints of the states instead of the components."""
        rotations = cast(Rotations, _StateUpdate(self.rows, self.scalar_updates.gain))
        return self._replace(scalar_updates=self.scalar_updates._replace(rotations=rotations))

    def backpropagate(
        self, state: Adjoint, scaled_information: Float[Array, "n n"] | None, filtered: UDFactor
    ) -> UpdateAdjoints:
        """Map the adjoint of the filtered components to those of the update's inputs.

        For each channel from last to first, with its row h and L = I - K h::

            r <- h' v / s + L' r,    N <- h' h / s + L' N L
        """
        (m, n), dtype = self.rows.shape, self.rows.dtype
        cross_information, unit_vectors = None, None
        if self.whitener is not None:
            cross_information, unit_vectors = jnp.zeros((n, m), dtype), jnp.eye(m, dtype=dtype)
        carry, outputs = lax.scan(
            lambda carry, channel: _backpropagate_channel(carry, *channel),
            _ChannelCarry(state, scaled_information, cross_information),
            (self.scalar_updates, self.innovation, self.precision, unit_vectors),
            reverse=True,
        )
        noise, cross_cov = outputs
        if self.whitener is not None:
            noise = Adjoint(noise.gradient, mirror_upper(noise.information))
            noise, cross_cov = noise.pull_back(self.whitener), self.whitener.T @ cross_cov
        return UpdateAdjoints(carry.state, carry.scaled_information, noise, cross_cov)


@functools.partial(jax.jit, static_argnames="tolerances")
def update_sequential(
    predicted: GaussianState, observation: Observation, tolerances: Tolerances
) -> tuple[GaussianState, Scalar, SequentialUpdate]:
    """Condition on `observation`, one channel at a time.

    Returns:
        The filtered state, the deviance of the observation, and the record for a backward pass.
    """

    def observe_channel(
        carry: tuple[GaussianState, Array], channel: tuple[Array, Array, Array, Array]
    ) -> tuple[tuple[GaussianState, Array], SequentialUpdate]:
        ((mean, factor), deviance), (row, noise_variance, value, is_observed) = carry, channel
        update = ud_factor.condition_on_scalar(factor, row, noise_variance, tolerances)
        innovation, magnitude = value - row @ mean, abs(row) @ abs(mean)
        precision, term = _compute_deviance(
            is_observed, magnitude, innovation, update.innovation_variance, tolerances
        )
        state = GaussianState(mean + update.gain * innovation, update.factor)
        return (state, deviance + term), SequentialUpdate(update, row, innovation, precision)

    weights, bias, cov, y, observed_mask = observation
    rows = jnp.where(observed_mask[:, None], weights, 0)
    values = jnp.where(observed_mask, y - bias, 0)
    mixing, rows, variances = ud_factor.decorrelate_channels(cov, observed_mask, rows, tolerances)
    values = ud_factor.decorrelate_values(mixing, values[:, None], tolerances)[:, 0]
    (filtered, deviance), record = lax.scan(
        observe_channel,
        (predicted, jnp.zeros((), y.dtype)),
        (rows, variances, values, observed_mask),
    )
    whitener = None if mixing is None else ud_factor.compute_whitener(mixing)
    return filtered, deviance, record._replace(whitener=whitener)


class JointUpdate(NamedTuple):
    """The record of an update in the joint form, with the methods of `SequentialUpdate`."""

    matrices: joint_form.VectorUpdate
    innovation: Float[Array, " m"]  # The only field that depends on the values of the data.
    precision: Float[Array, " m"]

    @property
    def innovation_variances(self) -> Float[Array, " m"]:
        return self.matrices.innovation_variances

    def compute_loadings(self) -> tuple[Float[Array, "m n"], Float[Array, "n n"]]:
        return self.matrices.component_gain, self.matrices.posterior_loadings

    def backpropagate(
        self, state: Adjoint, scaled_information: Float[Array, "n n"] | None, filtered: UDFactor
    ) -> UpdateAdjoints:
        matrices = self.matrices

        def pull_back(to_innovation: Array, to_state: Array) -> Adjoint:
            gradient, information = state.pull_back(to_state)
            return Adjoint(
                gradient + (self.innovation * self.precision) @ to_innovation,
                information + to_innovation.T @ (self.precision[:, None] * to_innovation),
            )

        if scaled_information is None:
            scaled_after, scaled_before = filtered.diagonal[:, None] * state.information, None
        else:
            scaled_after = scaled_information
            scaled_before = (
                matrices.posterior_loadings.T @ (scaled_after @ matrices.state_from_state)
                + matrices.component_gain.T @ matrices.innovation_from_state
            )
        cross_cov = matrices.innovation_from_noise.T @ matrices.gain
        cross_cov += (scaled_after @ matrices.state_from_noise).T @ filtered.unit_upper
        return UpdateAdjoints(
            pull_back(matrices.innovation_from_state, matrices.state_from_state),
            scaled_before,
            pull_back(matrices.innovation_from_noise, matrices.state_from_noise),
            cross_cov,
        )


def update_joint(
    predicted: GaussianState, observation: Observation, tolerances: Tolerances
) -> tuple[GaussianState, Scalar, JointUpdate]:
    """Condition on all channels of `observation` at once. See `update_sequential`."""
    (weights, bias, cov, y, observed_mask), mean = observation, predicted.mean
    matrices = joint_form.condition_on_vector(
        predicted.factor, weights, cov, observed_mask, tolerances
    )
    residual = jnp.where(observed_mask, y - bias - weights @ mean, 0)
    innovation = matrices.innovation_from_noise @ residual
    magnitude = abs(y - bias) + abs(weights) @ abs(mean)
    precision, terms = _compute_deviance(
        observed_mask, magnitude, innovation, matrices.innovation_variances, tolerances
    )
    filtered = GaussianState(mean + innovation @ matrices.gain, matrices.factor)
    return filtered, terms.sum(), JointUpdate(matrices, innovation, precision)


UpdateRecord: TypeAlias = SequentialUpdate | JointUpdate


def express_predicted(record: UpdateRecord) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Return `offset` and W: predicted components = offset + W.T @ filtered components."""
    component_gain, posterior_loadings = record.compute_loadings()
    return record.innovation @ component_gain, posterior_loadings
