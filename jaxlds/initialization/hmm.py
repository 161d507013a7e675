"""Initial parameters for an HMM: estimate one from each proposed labelling, and keep the best."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Bool, Float

from jaxlds.initialization import features, regimes, segmentation
from jaxlds.initialization.data import StandardizedData
from jaxlds.initialization.least_squares import regress_by_regime
from jaxlds.initialization.segmentation import RegimeLabels
from jaxlds.models.blocks import Gaussian, Linear, Mixture
from jaxlds.models.emissions.categorical import Categorical
from jaxlds.models.emissions.poisson import Poisson
from jaxlds.models.family import HMM
from jaxlds.typing import HostArray


def _split_into_components(
    labels: RegimeLabels, y: Float[HostArray, "rows m"], regime_count: int, component_count: int
) -> RegimeLabels:
    """Cluster within each regime, and label each row `regime * component_count + component`."""
    joint_labels = labels * component_count
    if component_count > 1:
        for regime in range(regime_count):
            in_regime = labels == regime
            joint_labels[in_regime] += segmentation.cluster_rows(y[in_regime], component_count)
    return joint_labels


def _build_gaussian_hmm(
    labels: RegimeLabels,
    data: StandardizedData,
    y: Float[HostArray, "rows m"],
    regressors: Float[HostArray, "rows regressors"],
    regime_count: int,
    component_count: int,
    lag_count: int,
    diagonal: bool,
) -> HMM:
    """Regress `y` on its lags and the inputs within each regime, and restore the data's units."""
    joint_labels = _split_into_components(labels, y, regime_count, component_count)
    joint_count, lagged_count = regime_count * component_count, lag_count * y.shape[1]
    responsibilities = regimes.compute_responsibilities(joint_labels, joint_count)
    fits = regress_by_regime(responsibilities, y, regressors)
    weights = data.scale[:, None] * fits.weights
    lag_weights = weights[..., :lagged_count] / np.tile(data.scale, lag_count)
    bias = data.mean + data.scale * fits.bias - lag_weights @ np.tile(data.mean, lag_count)
    bias, input_weights = data.restore_input_units(weights[..., lagged_count:], bias)
    cov = data.restore_noise_units(fits.cov, diagonal)

    emission: Mixture | Gaussian | Linear
    if component_count > 1:
        shape = regime_count, component_count
        counts = responsibilities.sum(1).reshape(shape) + 1
        probs = counts / counts.sum(1, keepdims=True)
        emission = Mixture(probs, bias.reshape(*shape, -1), cov.reshape(*shape, *cov.shape[1:]))
    elif regressors.shape[1]:
        emission = Linear(lag_weights if lag_count else None, cov, bias, input_weights)
    else:
        emission = Gaussian(bias, cov)
    return HMM(regimes.estimate_chain(labels, regime_count), regimes.wrap_per_regime(emission))


def estimate_gaussian_hmm(
    data: StandardizedData, regime_count: int, component_count: int, lag_count: int, diagonal: bool
) -> HMM:
    """Estimate an HMM whose emission is a Gaussian, a Gaussian mixture or a linear regression."""
    regressors = np.concatenate([features.stack_lags(data.y, lag_count), data.inputs], -1)
    if component_count > 1 and regressors.shape[-1]:
        raise ValueError("components= does not apply together with lags= or inputs=")
    usable_steps = features.find_usable_steps(data, lag_count)
    build_model = functools.partial(
        _build_gaussian_hmm,
        data=data,
        y=data.y[usable_steps],
        regressors=regressors[usable_steps],
        regime_count=regime_count,
        component_count=component_count,
        lag_count=lag_count,
        diagonal=diagonal,
    )
    proposals = segmentation.propose_labels(data.y, regressors, usable_steps, regime_count)
    return regimes.select_most_likely(data, data.restore_observations(), build_model, proposals)


def _build_discrete_hmm(
    labels: RegimeLabels,
    counts: Float[HostArray, "rows columns"],
    observed_mask: Bool[HostArray, "rows columns"],
    regime_count: int,
    category_count: int | None,
    input_count: int,
) -> HMM:
    """Average the counts, or one-hot categories, within each regime. Input weights start at 0."""
    responsibilities = regimes.compute_responsibilities(labels, regime_count)
    means = (responsibilities @ counts + 0.5) / (responsibilities @ observed_mask + 0.5)
    input_weights = np.zeros((*means.shape, input_count)) if input_count else None
    emission: Poisson | Categorical
    if category_count is None:
        emission = Poisson(means, None, input_weights)
    else:
        # Labels that come from clustering the categories themselves would give each regime a
        # single category, so mix in a uniform distribution.
        probs = 0.8 * means / means.sum(1, keepdims=True) + 0.2 / category_count
        emission = Categorical(probs, None, input_weights)
    return HMM(regimes.estimate_chain(labels, regime_count), regimes.wrap_per_regime(emission))


def estimate_discrete_hmm(
    data: StandardizedData, regime_count: int, category_count: int | None
) -> HMM:
    """Estimate an HMM with a `Categorical` emission, or a `Poisson` one if there is no count."""
    y, usable_steps = np.round(data.restore_observations()), data.observed_steps
    counts = np.nan_to_num(y) if category_count is None else 1.0 * (y == np.arange(category_count))
    observed_mask = np.broadcast_to(data.observed_mask, counts.shape)
    build_model = functools.partial(
        _build_discrete_hmm,
        counts=counts[usable_steps],
        observed_mask=observed_mask[usable_steps],
        regime_count=regime_count,
        category_count=category_count,
        input_count=data.inputs.shape[-1],
    )
    targets = np.sqrt(counts)  # The square root stabilises the variance of Poisson counts.
    if category_count is None:
        targets = np.where(observed_mask, targets, np.sqrt(data.mean))
    proposals = segmentation.propose_labels(targets, data.inputs, usable_steps, regime_count)
    return regimes.select_most_likely(data, y, build_model, proposals)
