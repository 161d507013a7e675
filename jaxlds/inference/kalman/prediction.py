"""The moments of a predicted observation, p(y[t] | y[:t])."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax
from jaxtyping import Float

from jaxlds.inference.kalman.outputs import PredictedMoments
from jaxlds.inference.kalman.system import EMISSION_PATHS, Fields, System
from jaxlds.linalg import matrices, ud_factor
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.typing import Array, IntScalar, PyTree, Scalar

# A system may have a second emission, which is predicted in place of the one that was observed.
PREDICTED_EMISSION_PATHS = {
    "emission.weights": "predicted_emission.weights",
    "emission.bias": "predicted_emission.bias",
    "emission.cov": "predicted_emission.cov",
}


class ComponentState(NamedTuple):
    """The state `mean + loadings.T @ e`, for c independent components e."""

    mean: Float[Array, " n"]
    loadings: Float[Array, "c n"]
    variances: Float[Array, " c"]
    magnitudes: Float[Array, "c n"]  # Of the terms that each loading is the sum of.

    def compute_covariance(self, tolerances: Tolerances) -> Float[Array, "n n"]:
        """Compute the covariance, which is infinite for a coordinate that is still diffuse."""
        return ud_factor.compute_limit_covariance(
            self.loadings, self.variances, self.magnitudes, tolerances
        )


def predict_observation(
    weights: Float[Array, "m n ..."],
    bias: Float[Array, "m ..."],
    noise_cov: Float[Array, "m ..."],
    state_mean: Float[Array, "n ..."],
    signal_cov: Float[Array, "m m ..."],
) -> tuple[Float[Array, "m ..."], Float[Array, "m m ..."]]:
    """Compute the mean C m + d and the covariance C P C' + R of an observation.

    The caller supplies `signal_cov`, C P C', from its own factor of P, since forming P would lose
    accuracy. `noise_cov` is the matrix R or its diagonal. Trailing batch axes broadcast.
    """
    if noise_cov.ndim < weights.ndim:
        noise_cov = matrices.create_diagonal(noise_cov)
    signal = weights @ state_mean if weights.ndim == 2 else matrices.matvec(weights, state_mean)
    return signal + bias, matrices.mirror_upper(signal_cov + noise_cov)


def predict_window(
    system: System,
    states: PyTree,
    to_components: Callable[[PyTree], ComponentState],
    start: IntScalar,
    row_count: int,
    log_likelihood: Scalar,
) -> PredictedMoments:
    """Compute the predicted moments at `row_count` steps from step `start`.

    `states` has one row for each step, which `to_components` converts to the predicted state.
    """

    def predict_step(row: tuple[Fields, PyTree]) -> tuple[Array, Array, Array, Array]:
        varying, state_row = row
        fields, state = system.fixed | varying, to_components(state_row)
        weights, bias, noise_cov = (
            fields.get(PREDICTED_EMISSION_PATHS[path], fields[path]) for path in EMISSION_PATHS
        )
        signal_cov = ud_factor.compute_limit_covariance(
            state.loadings @ weights.T,
            state.variances,
            state.magnitudes @ abs(weights).T,
            system.tolerances,
        )
        y_mean, y_cov = predict_observation(weights, bias, noise_cov, state.mean, signal_cov)
        return y_mean, y_cov, state.mean, state.compute_covariance(system.tolerances)

    def slice_window(rows: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, start, row_count) if row_count < len(rows) else rows

    window = jax.tree.map(slice_window, (system.varying, states))
    y_mean, y_cov, state_mean, state_cov = lax.map(predict_step, window)
    return PredictedMoments(y_mean, y_cov, state_mean, state_cov, log_likelihood)
