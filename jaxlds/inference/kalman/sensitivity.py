"""Derivatives of every order for the moments, and beyond the first for the likelihood.

A triangular factor is not a differentiable function of a singular covariance, so autodiff cannot
go through the factored recursion. Here each step takes its values and its change of components
from `ud_factor`, as constants, and lets the components have a full covariance matrix. That matrix
is diagonal in value; its off-diagonal entries exist to carry derivatives. The formulas are exact
for any perturbation of the model, and well scaled because the components are.

These functions are slower than the kernels, so they run only where a derivative is requested.
They need finite variances: see `kernels` for the diffuse limit.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import stop_gradient
from jax.scipy.linalg import block_diag
from jaxtyping import Float, Real

from jaxlds.backend import straight_through
from jaxlds.inference.kalman import forward
from jaxlds.inference.kalman.outputs import FilteredMoments, PredictedMoments, SmoothedMoments
from jaxlds.inference.kalman.prediction import predict_observation
from jaxlds.inference.kalman.system import FactoredFields, Fields, System
from jaxlds.inference.kalman.update import compute_log_normalizer
from jaxlds.linalg import matrices, ud_factor
from jaxlds.linalg.ud_factor import FactoredCov, Tolerances, UDFactor
from jaxlds.typing import Array, Scalar


class SensitivityState(NamedTuple):
    """The state `mean + upper.T @ e`, for components e with the covariance `components`."""

    mean: Float[Array, " n"]
    unit_upper: Float[Array, "n n"]  # Unit upper triangular, and without a derivative.
    component_cov: Float[Array, "n n"]

    @property
    def factor(self) -> UDFactor:
        """The value of the covariance, without a derivative."""
        return stop_gradient(UDFactor(self.unit_upper, matrices.get_diagonal(self.component_cov)))

    @property
    def cov(self) -> Float[Array, "n n"]:
        return self.unit_upper.T @ self.component_cov @ self.unit_upper


class SensitivityUpdate(NamedTuple):
    """The result of a measurement update. Derivatives are with respect to predicted components."""

    filtered: SensitivityState
    deviance: Scalar
    response: Float[Array, "n n"]  # Of the filtered components.
    gradient: Float[Array, " n"]  # Of the observation's log-density.
    information: Float[Array, "n n"]  # Likewise.


class SensitivityTransition(NamedTuple):
    """The result of a transition: next components = response @ filtered components + noise."""

    predicted: SensitivityState
    response: Float[Array, "n n"]
    noise_cov: Float[Array, "n n"]


class _Step(NamedTuple):
    predicted: SensitivityState
    update: SensitivityUpdate
    transition: SensitivityTransition


def _as_matrix(cov: Float[Array, "n ..."]) -> Float[Array, "n n"]:
    return matrices.create_diagonal(cov) if cov.ndim == 1 else (cov + cov.T) / 2


def create_state(
    mean: Float[Array, " n"], cov: Float[Array, "n ..."], factored_cov: FactoredCov
) -> SensitivityState:
    """Create the state N(`mean`, `cov`). `factored_cov` is `cov`, factored without a derivative."""
    upper, variances = ud_factor.as_factor(factored_cov)
    whitener = ud_factor.compute_whitener(upper)
    components = straight_through(
        matrices.create_diagonal(variances), whitener @ _as_matrix(cov) @ whitener.T
    )
    return SensitivityState(mean, upper, components)


def _observe_channel(
    earlier: SensitivityUpdate, channel: tuple[Float[Array, " n"], Scalar, Scalar]
) -> tuple[SensitivityUpdate, None]:
    """Extend the update on the `earlier` channels by one with independent noise.

    The rotations map the components e and the noise to new components `mixing @ e - sine noise`.
    Their covariance with the innovation is zero in value, but not in its derivatives, so the
    standard update on the innovation is applied to them as well.
    """
    state, (row, noise_variance, value) = earlier.filtered, channel
    is_observed = ~jnp.isnan(value)
    row, noise_variance = jnp.where(is_observed, row, 0), jnp.where(is_observed, noise_variance, 1)
    innovation = jnp.where(is_observed, value, 0) - row @ state.mean
    tolerances = Tolerances.from_dtype(row.dtype)
    (upper, variances), gain, innovation_variance, rotations = ud_factor.condition_on_scalar(
        state.factor, *stop_gradient((row, noise_variance)), tolerances
    )
    zeros, sine = jnp.zeros_like(row), rotations.sine
    loading = straight_through(rotations.loading, state.unit_upper @ row)
    _, mixing = rotations.apply(zeros, jnp.eye(len(row), dtype=row.dtype))
    mixing -= jnp.outer(sine, straight_through(zeros, loading))
    old_cross_cov = state.component_cov @ loading

    # The innovation variance is divided by its own value: its square could leave the float range.
    is_random = is_observed & (innovation_variance != 0)
    constant_precision = jnp.where(is_random, 1 / innovation_variance, 0)
    relative_variance = straight_through(
        jnp.ones_like(constant_precision),
        (loading @ old_cross_cov + noise_variance) * constant_precision,
    )
    precision = constant_precision / relative_variance

    cross_cov = straight_through(zeros, mixing @ old_cross_cov - sine * noise_variance)
    components = mixing @ state.component_cov @ mixing.T + jnp.outer(sine, sine) * noise_variance
    components = straight_through(
        matrices.create_diagonal(variances),
        components - jnp.outer(cross_cov, cross_cov * precision),
    )
    mean = state.mean + (gain + upper.T @ cross_cov * precision) * innovation

    magnitude = abs(row) @ abs(state.mean)
    normalizer = compute_log_normalizer(
        *stop_gradient((magnitude, innovation, innovation_variance)), tolerances
    )
    deviance = earlier.deviance + jnp.where(is_observed, normalizer, 0) + jnp.log(relative_variance)
    predicted_loading = loading @ earlier.response
    update = SensitivityUpdate(
        SensitivityState(mean, upper, components),
        deviance + innovation * (innovation * precision),
        mixing @ earlier.response - jnp.outer(cross_cov, predicted_loading * precision),
        earlier.gradient + predicted_loading * (innovation * precision),
        earlier.information + jnp.outer(predicted_loading, predicted_loading * precision),
    )
    return update, None


def update_state(
    predicted: SensitivityState,
    weights: Float[Array, "m n"],
    cov: Float[Array, "m ..."],
    factored_cov: FactoredCov,
    values: Float[Array, " m"],
) -> SensitivityUpdate:
    """Condition on `values = weights @ z + N(0, cov)`, in which NaN marks a missing value."""
    state, n, dtype = predicted, len(predicted.mean), predicted.mean.dtype
    if cov.ndim == 2:
        # Correlated noise is appended to the state for this step, and is then observed exactly.
        zeros = jnp.zeros(len(weights), dtype)
        noise = create_state(zeros, cov, factored_cov)
        state = SensitivityState(
            jnp.concatenate([state.mean, zeros]),
            block_diag(state.unit_upper, noise.unit_upper),
            block_diag(state.component_cov, noise.component_cov),
        )
        weights, cov = jnp.hstack([weights, jnp.eye(len(weights), dtype=dtype)]), zeros
    information, response = jnp.zeros((n, n), dtype), jnp.eye(len(state.mean), n, dtype=dtype)
    initial = SensitivityUpdate(state, information[0, 0], response, information[0], information)
    update, _ = lax.scan(_observe_channel, initial, (weights, cov, values))
    mean, upper, components = update.filtered
    filtered = SensitivityState(mean[:n], upper[:n, :n], components[:n, :n])
    return update._replace(filtered=filtered, response=update.response[:n])


def predict_state(
    filtered: SensitivityState,
    weights: Float[Array, "n n"],
    cov: Float[Array, "n ..."],
    factored_cov: FactoredCov,
    bias: Float[Array, " n"],
) -> SensitivityTransition:
    """Compute the distribution of `weights @ z + bias + N(0, cov)`."""
    marginal = ud_factor.propagate(
        filtered.factor,
        stop_gradient(weights),
        ud_factor.as_factor(factored_cov),
        Tolerances.from_dtype(weights.dtype),
    )
    upper, variances = marginal.factor
    whitener = ud_factor.compute_whitener(upper)
    response = straight_through(
        marginal.compute_response(), whitener @ weights @ filtered.unit_upper.T
    )
    noise_cov = whitener @ _as_matrix(cov) @ whitener.T
    components = straight_through(
        matrices.create_diagonal(variances),
        response @ filtered.component_cov @ response.T + noise_cov,
    )
    predicted = SensitivityState(weights @ filtered.mean + bias, upper, components)
    return SensitivityTransition(predicted, response, noise_cov)


def _compute_step(predicted: SensitivityState, fields: Fields, factored: FactoredFields) -> _Step:
    def get_block(block: str) -> tuple[Array, Array, FactoredCov]:
        return fields[f"{block}.weights"], fields[f"{block}.cov"], factored[f"{block}.cov"]

    update = update_state(predicted, *get_block("emission"), fields["y"] - fields["emission.bias"])
    transition = predict_state(update.filtered, *get_block("dynamics"), fields["dynamics.bias"])
    return _Step(predicted, update, transition)


def _run_filter(system: System, resets_after_data: bool = False) -> tuple[Scalar, _Step]:
    """Return the log-likelihood and all steps. See `KalmanFilter` for `resets_after_data`."""
    factored_fixed, factored_varying, nan_flag = forward.factor_covariances(stop_gradient(system))

    def advance(
        predicted: SensitivityState, row: tuple[Fields, FactoredFields, Array]
    ) -> tuple[SensitivityState, _Step]:
        varying, factored, has_later_data = row
        step = _compute_step(predicted, system.fixed | varying, factored_fixed | factored)
        mean, upper, components = step.transition.predicted
        if resets_after_data:
            mean = jnp.where(has_later_data, mean, 0)
            components = jnp.where(has_later_data, components, 0)
        return SensitivityState(mean, upper, components), step

    prior = create_state(
        system.fixed["initial.mean"], system.fixed["initial.cov"], factored_fixed["initial.cov"]
    )
    prior = jax.tree.map(lambda leaf: leaf * (1 + nan_flag), prior)
    rows = system.varying, factored_varying, system.find_later_data(system.count_observed_length())
    _, steps = lax.scan(jax.checkpoint(advance, prevent_cse=False), prior, rows)
    return -steps.update.deviance.sum() / 2, steps


def compute_log_likelihood(system: System) -> Scalar:
    """Compute log p(y)."""
    total, _ = _run_filter(system, resets_after_data=True)
    return total


def compute_log_densities(system: System) -> Float[Array, " T"]:
    """Compute log p(y[t] | y[:t]) for each step."""
    _, steps = _run_filter(system)
    return steps.update.deviance / -2


def compute_filtered(system: System) -> FilteredMoments:
    """Compute the filtered moments at each step."""
    total, steps = _run_filter(system)
    filtered = steps.update.filtered
    return FilteredMoments(filtered.mean, jax.vmap(lambda state: state.cov)(filtered), total)


def compute_predicted(system: System, start: Real[Array, ""], row_count: int) -> PredictedMoments:
    """Compute the predicted moments at `row_count` steps from step `start`."""
    total, steps = _run_filter(system)

    def predict_step(state: SensitivityState, varying: Fields) -> tuple[Array, Array, Array, Array]:
        fields = system.fixed | varying
        weights, noise_cov = fields["emission.weights"], _as_matrix(fields["emission.cov"])
        loadings = state.unit_upper @ weights.T
        signal_cov = loadings.T @ state.component_cov @ loadings
        y_mean, y_cov = predict_observation(
            weights, fields["emission.bias"], noise_cov, state.mean, signal_cov
        )
        return y_mean, y_cov, state.mean, state.cov

    window = jax.tree.map(
        lambda rows: lax.dynamic_slice_in_dim(rows, start.astype(int), row_count),
        (steps.predicted, system.varying),
    )
    y_mean, y_cov, state_mean, state_cov = jax.vmap(predict_step)(*window)
    return PredictedMoments(y_mean, y_cov, state_mean, state_cov, total)


class _SmootherCarry(NamedTuple):
    """The adjoints r and N of the next predicted components, and their smoothed covariance."""

    gradient: Float[Array, " n"]
    information: Float[Array, "n n"]
    cov: Float[Array, "n n"]


def _smooth_step(
    later: _SmootherCarry, step: _Step
) -> tuple[_SmootherCarry, tuple[Float[Array, " n"], Float[Array, "n n"], Float[Array, "n n"]]]:
    """Return the next carry, and the step's smoothed mean, covariance and cross-covariance.

    The filtered components are split as `gain @ next components + residual`. Any constant gain
    gives the same result. This one, P A' N, follows the next state only as far as the data
    determine it, so it neither cancels a vague prior nor amplifies rounding in a known state.
    """
    update, (next_state, response, noise_cov) = step.update, step.transition
    mean, upper, components = update.filtered
    identity = jnp.eye(len(mean), dtype=mean.dtype)
    gain = stop_gradient(components @ response.T @ later.information)
    residual_map = identity - gain @ response
    # Of the residual with the next components, before and after conditioning on the later data.
    prior_cross_cov = residual_map @ components @ response.T - gain @ noise_cov
    posterior_cross_cov = prior_cross_cov @ (
        identity - later.information @ next_state.component_cov
    )
    cross_cov = gain @ later.cov + posterior_cross_cov
    cov = (cross_cov + gain @ noise_cov) @ gain.T + gain @ posterior_cross_cov.T
    cov += (
        residual_map @ components @ residual_map.T
        - prior_cross_cov @ later.information @ prior_cross_cov.T
    )
    cov = (cov + cov.T) / 2

    gradient, information = later.gradient @ response, response.T @ later.information @ response
    moments = (
        mean + upper.T @ (components @ gradient),
        upper.T @ cov @ upper,
        next_state.unit_upper.T @ cross_cov.T @ upper,
    )
    to_predicted = ud_factor.whiten(step.predicted.unit_upper, upper.T)
    carry = _SmootherCarry(
        gradient @ update.response + update.gradient,
        update.response.T @ information @ update.response + update.information,
        to_predicted @ cov @ to_predicted.T,
    )
    return carry, moments


def compute_smoothed(system: System) -> SmoothedMoments:
    """Compute the smoothed moments at each step."""
    total, steps = _run_filter(system)
    zeros = jnp.zeros((system.state_count,) * 2, system.dtype)
    initial = _SmootherCarry(zeros[0], zeros, steps.transition.predicted.component_cov[-1])
    _, (mean, cov, cross_cov) = lax.scan(
        jax.checkpoint(_smooth_step, prevent_cse=False), initial, steps, reverse=True
    )
    return SmoothedMoments(mean, cov, cross_cov[:-1], total)
