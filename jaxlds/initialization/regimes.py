"""Estimate the parts of a model from regime labels, and select the most likely labelling."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxlds.api import inference
from jaxlds.initialization.data import StandardizedData
from jaxlds.initialization.segmentation import RegimeLabels
from jaxlds.models.blocks import MarkovChain, PerRegime
from jaxlds.models.family import HMM, SLDS
from jaxlds.typing import HostArray, Tree

RegimeModel = TypeVar("RegimeModel", HMM, SLDS)

_RELABELING_ROUNDS = 4


def compute_responsibilities(labels: RegimeLabels, regime_count: int) -> Float[HostArray, "K rows"]:
    """One-hot encode `labels`, plus a total weight of 1 over all rows so no regime is empty."""
    return (labels == np.arange(regime_count)[:, None]) + 1 / max(len(labels), 1)


def estimate_chain(labels: RegimeLabels, regime_count: int) -> MarkovChain:
    """Estimate a Markov chain from transition counts, with pseudo-counts that favour staying."""
    counts = np.ones((regime_count, regime_count)) + np.eye(regime_count)
    np.add.at(counts, (labels[:-1], labels[1:]), 1)
    # Mix in a uniform distribution, because a fit raises a probability near zero only slowly.
    transition = 0.98 * counts / counts.sum(1, keepdims=True) + 0.02 / regime_count
    return MarkovChain(np.full(regime_count, 1 / regime_count), transition)


def wrap_per_regime(block: Tree) -> Tree:
    """Wrap each array of `block` in `PerRegime`."""
    return jax.tree.map(PerRegime, block)


def select_most_likely(
    data: StandardizedData,
    y: Float[HostArray, "N T m"],
    build_model: Callable[[RegimeLabels], RegimeModel],
    proposals: list[RegimeLabels],
    relabeled_steps: Bool[HostArray, "N T"] | None = None,
) -> RegimeModel:
    """Build a model from each proposed labelling, and return the most likely one.

    Args:
        data: The standardised data, which supply the inputs.
        y: The observations in their original units.
        build_model: Estimates a model from one labelling.
        proposals: The labellings.
        relabeled_steps: If given, the mask of the labelled steps. Each proposal then starts a few
            rounds of hard EM, which relabels those steps by their most probable smoothed regime.
    """
    inputs = data.restore_inputs()
    models, totals = [], []
    for labels in proposals:
        for _ in range(1 if relabeled_steps is None else _RELABELING_ROUNDS):
            model = build_model(labels)
            if relabeled_steps is None:
                log_likelihoods = inference.log_likelihood(model, y, inputs=inputs)
            else:
                posterior = inference.smooth(model, y, inputs=inputs)
                log_likelihoods = posterior.log_likelihood
                labels = np.asarray(posterior.probs).argmax(-1)[relabeled_steps]
            models.append(model)
            totals.append(np.asarray(log_likelihoods).sum())
    return models[max(range(len(models)), key=totals.__getitem__)]
