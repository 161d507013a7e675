"""Count the parameters of a model, for the information criteria and the standard errors."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Int

from jaxlds.models.composite import Composite
from jaxlds.models.constraints import find_distinct_rows, is_probabilities
from jaxlds.models.model import Model, cache_by_structure
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.result import Fit
from jaxlds.typing import HostArray


@cache_by_structure
def _count_unstacked_parameters(model: Model) -> int:
    with jax.enable_x64():
        labels_by_path = jax.eval_shape(Parameterization.from_model, model).labels
    return sum(int(labels.max()) + 1 for labels in labels_by_path.values())


def count_parameters(model: Model) -> int:
    """Count the coordinates that a fit optimises, for one model of a stack. Ties count once."""
    first_model = jax.tree.map(lambda leaf: leaf[0], model) if model.stack else model
    return _count_unstacked_parameters(first_model)


def count_redundant_parameters(model: Model, fit: Fit) -> Int[HostArray, "*batch"]:
    """Count the probabilities that `count_parameters` includes but that are not estimated.

    One entry of each distribution follows from the sum of 1. A zero that `fit` does not report as
    a boundary estimate was zero in the initial model, and a fit keeps it so.
    """
    count = np.zeros(model.stack, int)
    for path, probs in model.get_arrays().items():
        if isinstance(model, Composite) and is_probabilities(path) and path in fit.at_boundary:
            labels = model.get_labels(path)  # A fixed entry has the label -1.
            distribution_count = (find_distinct_rows(labels).max(1) >= 0).sum()
            distinct_labels, first_indices = np.unique(labels, return_index=True)
            free_indices = first_indices[distinct_labels >= 0]
            is_structural_zero = (probs == 0) & ~np.asarray(fit.at_boundary[path])
            zero_count = is_structural_zero.reshape(*model.stack, -1)[..., free_indices].sum(-1)
            count += distribution_count + zero_count
    return count
