"""Initial parameters for an SLDS.

The principal components of the latest observations stand in for the states. Given regime labels,
the dynamics and the emission are then regressions.
"""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
import scipy
from jaxtyping import Bool, Float

from jaxlds.initialization import features, least_squares, regimes, segmentation
from jaxlds.initialization.data import StandardizedData
from jaxlds.initialization.least_squares import RegimeFits
from jaxlds.initialization.segmentation import RegimeLabels
from jaxlds.models.blocks import Gaussian, Linear
from jaxlds.models.constraints import Fixed, Free
from jaxlds.models.family import SLDS
from jaxlds.typing import HostArray

_ALIGNMENT_ITERATIONS = 100


def _select_transitions(
    states: Float[HostArray, "N T n"],
    source_steps: Bool[HostArray, "N T"],
    target_steps: Bool[HostArray, "N T"],
) -> tuple[Float[HostArray, "rows n"], Float[HostArray, "rows n"]]:
    """Return `z[t]` and `z[t-1]` wherever t is a target step and t - 1 is a source step."""
    is_selected = source_steps[:, :-1] & target_steps[:, 1:]
    return states[:, 1:][is_selected], states[:, :-1][is_selected]


def _find_aligning_rotation(
    weights: Float[HostArray, "n n"],
    reference_weights: Float[HostArray, "n n"],
    continuity: Float[HostArray, "n n"],
) -> Float[HostArray, "n n"]:
    """Find the orthogonal Q that maximises `<Q.T @ weights @ Q, reference> + <Q, continuity>`.

    Each iteration is a gradient step, projected onto the orthogonal matrices by a polar
    decomposition.
    """

    def compute_gradient(rotation: HostArray) -> HostArray:
        return (
            weights @ rotation @ reference_weights.T
            + weights.T @ rotation @ reference_weights
            + continuity
        )

    def orthogonalize(matrix: HostArray) -> HostArray:
        return scipy.linalg.polar(matrix)[0]

    n = len(weights)
    procrustes = orthogonalize(continuity + 1e-9 * np.eye(n))
    # A small step cannot change the sign of the determinant, so start from both signs.
    rotations = [procrustes * np.append(np.ones(n - 1), sign) for sign in (1, -1)]
    for _ in range(_ALIGNMENT_ITERATIONS):
        rotations = [orthogonalize(compute_gradient(Q) + 2 * Q) for Q in rotations]
    doubled_objectives = [(Q * (compute_gradient(Q) + continuity)).sum() for Q in rotations]
    return rotations[np.argmax(doubled_objectives)]


def _compute_aligned_states(
    data: StandardizedData, usable_steps: Bool[HostArray, "N T"], labels: RegimeLabels, n: int
) -> Float[HostArray, "N T n"]:
    """Estimate the states when the emission switches.

    Each regime has its own principal components. They are rotated so that their dynamics match
    those of the regimes that are already aligned, and continue across the switches between them.
    """
    step_labels, states = np.full(usable_steps.shape, -1), np.zeros((*usable_steps.shape, n))
    step_labels[usable_steps] = labels
    for regime in np.unique(labels):
        in_regime, is_aligned = step_labels == regime, (step_labels >= 0) & (step_labels < regime)
        y = np.where(in_regime[..., None], data.y - data.y[in_regime].mean(0), 0)
        regime_data = data._replace(y=y, observed_mask=in_regime[..., None])
        states += features.compute_principal_components(regime_data, n)
        weights, reference_weights = (
            least_squares.fit_ridge(*_select_transitions(states, steps, steps)).weights
            for steps in (in_regime, is_aligned)
        )
        after_entry, before_entry = _select_transitions(states, is_aligned, in_regime)
        after_exit, before_exit = _select_transitions(states, in_regime, is_aligned)
        continuity = (
            after_entry.T @ before_entry @ reference_weights.T
            + before_exit.T @ after_exit @ reference_weights
        )
        continuity /= max(len(after_entry) + len(before_exit), 1) * 10
        rotation = _find_aligning_rotation(weights, reference_weights, continuity)
        states[in_regime] = states[in_regime] @ rotation
    return states


def _whiten_process_noise(model: SLDS, learns_initial_state: bool) -> SLDS:
    """Change the state basis so that the first regime's process noise is the identity, and fix it.

    Otherwise a fit would spend most of its steps rescaling the states to suit the initial state.
    """
    arrays = model.get_arrays()
    noise_cov = arrays["dynamics.cov"]
    cholesky = np.linalg.cholesky(noise_cov if noise_cov.ndim == 2 else noise_cov[0])
    whitening = np.linalg.inv(cholesky)
    noise_cov = whitening @ noise_cov @ whitening.T
    whitened = {
        "initial.cov": np.eye(len(cholesky)) * np.linalg.norm(whitening, 2) ** 2,
        "dynamics.weights": whitening @ arrays["dynamics.weights"] @ cholesky,
        "dynamics.cov": (noise_cov + noise_cov.mT) / 2,
        "dynamics.bias": arrays["dynamics.bias"] @ whitening.T,
        "emission.weights": arrays["emission.weights"] @ cholesky,
    }
    if "dynamics.input_weights" in arrays:
        whitened["dynamics.input_weights"] = whitening @ arrays["dynamics.input_weights"]
    in_later_regime = np.arange(noise_cov.size).reshape(noise_cov.shape) >= cholesky.size
    return model.with_arrays(whitened).constrain(
        {
            "dynamics.cov": Free(in_later_regime),
            "initial.cov": Free() if learns_initial_state else Fixed(),
        }
    )


def _wrap_block(block: Linear, is_switching: bool) -> Linear:
    """Mark the leading axis of each array as that of the regimes, or drop it if it is shared."""
    if is_switching:
        return regimes.wrap_per_regime(block)
    return jax.tree.map(lambda array: array[0], block)


@dataclasses.dataclass(frozen=True)
class _SldsBuilder:
    """Estimates an SLDS from regime labels."""

    data: StandardizedData
    lagged_data: StandardizedData  # Its `y` also holds enough lags to have at least n columns.
    usable_steps: Bool[HostArray, "N T"]
    pooled_states: Float[HostArray, "N T n"]  # The principal components of `lagged_data`.
    regime_count: int
    switches_dynamics: bool
    switches_emission: bool
    diagonal: bool

    def _regress(
        self,
        targets: Float[HostArray, "N T targets"],
        states: Float[HostArray, "N T n"],
        labels: RegimeLabels,
        is_switching: bool,
    ) -> RegimeFits:
        """Regress on `states` and the inputs: within each regime, or once for all of them."""
        if is_switching:
            responsibilities = regimes.compute_responsibilities(labels, self.regime_count)
        else:
            responsibilities = np.ones((1, len(labels)))
        regressors = np.concatenate([states, self.data.inputs], -1)
        return least_squares.regress_by_regime(
            responsibilities, targets[self.usable_steps], regressors[self.usable_steps]
        )

    def _build_dynamics(self, dynamics: RegimeFits) -> Linear:
        n = self.pooled_states.shape[-1]
        A = np.stack([A * least_squares.compute_shrinkage(A) for A in dynamics.weights[..., :n]])
        # Part of the residual is observation noise; `_build_emission` adds to that instead.
        largest_variances = np.diagonal(dynamics.cov, 0, 1, 2).max(1)
        cov = 0.6 * dynamics.cov + 0.02 * largest_variances[:, None, None] * np.eye(n)
        bias, B = self.data.restore_input_units(dynamics.weights[..., n:], dynamics.bias)
        return _wrap_block(Linear(A, cov, bias, B), self.switches_dynamics)

    def _build_emission(self, emission: RegimeFits, dynamics: RegimeFits) -> Linear:
        data, n = self.data, self.pooled_states.shape[-1]
        # The principal components include observation noise, so the emission's residuals
        # underestimate it. Add a fraction of the process noise, as seen in each channel.
        C = emission.weights[..., :n]
        process_variances = np.diagonal(C @ dynamics.cov @ C.mT, 0, 1, 2)
        process_cov = process_variances[..., None] * np.eye(len(data.scale))
        cov = emission.cov + 0.2 * (process_cov if self.switches_emission else process_cov.min(0))
        cov = data.restore_noise_units(cov, self.diagonal)
        weights = data.scale[:, None] * emission.weights
        bias, D = data.restore_input_units(weights[..., n:], data.mean + data.scale * emission.bias)
        return _wrap_block(Linear(weights[..., :n], cov, bias, D), self.switches_emission)

    def build_model(self, labels: RegimeLabels) -> SLDS:
        states, n = self.pooled_states, self.pooled_states.shape[-1]
        if self.switches_emission:
            states = _compute_aligned_states(self.lagged_data, self.usable_steps, labels, n)
        previous_states = features.stack_lags(states, 1)
        dynamics = self._regress(states, previous_states, labels, self.switches_dynamics)
        emission = self._regress(self.data.y, states, labels, self.switches_emission)
        model = SLDS(
            regimes.estimate_chain(labels, self.regime_count),
            Gaussian(np.zeros(n), np.eye(n)),
            self._build_dynamics(dynamics),
            self._build_emission(emission, dynamics),
        )
        return _whiten_process_noise(model, self.data.can_learn_initial_state(n))


def estimate_slds(
    data: StandardizedData, n: int, regime_count: int, switching: tuple[str, ...], diagonal: bool
) -> SLDS:
    """Estimate an SLDS with `n` states, in which the blocks named in `switching` vary by regime."""
    lag_count = -(-n // len(data.scale)) - 1
    lagged_y = np.concatenate([data.y, features.stack_lags(data.y, lag_count)], -1)
    lagged_data = data._replace(y=lagged_y)
    states = features.compute_principal_components(lagged_data, n)
    usable_steps = features.find_usable_steps(data, lag_count + 1)
    builder = _SldsBuilder(
        data,
        lagged_data,
        usable_steps,
        states,
        regime_count,
        switches_dynamics="dynamics" in switching,
        switches_emission="emission" in switching,
        diagonal=diagonal,
    )
    regressors = np.concatenate([features.stack_lags(states, 1), data.inputs], -1)
    proposals = segmentation.propose_labels(data.y, regressors, usable_steps, regime_count)
    # States that are made of lags are too inaccurate for their model to improve the labels.
    relabeled_steps = None if lag_count else usable_steps
    return regimes.select_most_likely(
        data, data.restore_observations(), builder.build_model, proposals, relabeled_steps
    )
