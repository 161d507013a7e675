"""Perturb initial parameters that are exactly symmetric, such as zero loadings or equal regimes.

Every learner preserves such a symmetry. The saddle point that it then reaches can have a zero
Hessian in the directions of ascent, so that `second_order` would not detect it.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.models.blocks import PerStep
from jaxlds.models.composite import Composite
from jaxlds.optimize.objective import Evaluation
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import FlatPoint
from jaxlds.optimize.tree_ops import flatten_tree
from jaxlds.typing import Array, Scalar

_PERTURBATION_SIZE = 0.3  # In standard deviations of one observation.


def _find_equal_slices(
    array: Float[Array, "..."], axis: int, tolerance: float = 0
) -> Bool[Array, "K K"]:
    """Mark the pairs of distinct slices along `axis` that agree to the relative `tolerance`."""
    rows = jnp.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    is_close = abs(rows[:, None] - rows) <= tolerance * abs(rows).max(1, keepdims=True)
    return is_close.all(2) & ~np.eye(len(rows), dtype=bool)


def _find_symmetric_entries(
    parameterization: Parameterization, evaluation: Evaluation
) -> dict[str, Bool[Array, "..."]]:
    """Mark stationary zeros, loadings of duplicate states and parameters of duplicate regimes."""
    model, point, gradient = parameterization.model, evaluation.point, evaluation.gradient
    masks = {
        path: (x == 0) & (gradient[path] == 0) & parameterization.transforms[path].is_identity
        for path, x in point.items()
    }
    if not isinstance(model, Composite):
        return masks
    if model.has_state and (path := "emission.weights") in masks:
        has_equal_gradient = _find_equal_slices(gradient[path], -1, 1e-3)
        masks[path] |= (_find_equal_slices(point[path], -1) & has_equal_gradient).any(0)
    fields, arrays = model.fields(), model.get_arrays()
    for block_name in model.regimes:
        axes = {
            path: model.get_regime_axes(path).index(block_name)
            for path in fields
            if block_name in model.get_regime_axes(path)
        }
        if not axes or any(isinstance(fields[path], PerStep) for path in axes):
            continue
        equal_pairs = [_find_equal_slices(arrays[path], axis) for path, axis in axes.items()]
        is_duplicate = jnp.stack(equal_pairs).all(0).any(0)
        for path in sorted(axes.keys() & masks.keys()):
            masks[path] |= is_duplicate.reshape(-1, *(1,) * (masks[path].ndim - axes[path] - 1))
    return masks


def compute_perturbation(
    parameterization: Parameterization, evaluation: Evaluation, observation_count: Scalar
) -> FlatPoint:
    """Compute a step that breaks the symmetries of the evaluated point; zero if it has none."""
    masks = _find_symmetric_entries(parameterization, evaluation)
    rng, draws = np.random.default_rng(0), {}
    for path, labels in parameterization.labels.items():
        field_draws = np.where(labels < 0, 0, rng.normal(size=labels.size)[labels])
        draws[path] = jnp.where(masks[path], field_draws.astype(evaluation.value.dtype), 0)
    flat_draws, unflatten = ravel_pytree(draws)

    def equilibrate(scales: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        """Update `scales`, which converge to about the standard errors, in any units."""
        vector = flat_draws * safe_reciprocal(scales)
        step = flatten_tree(evaluation.preconditioner.apply(unflatten(vector)))
        return jnp.sqrt(abs(step) * scales), (step, vector)

    _, (steps, vectors) = lax.scan(equilibrate, jnp.ones_like(flat_draws), length=3)
    step, vector = steps[-1], vectors[-1]
    squared_norm = (step * vector).sum()  # In the metric of the information.
    step = step * _PERTURBATION_SIZE * jnp.sqrt(observation_count * safe_reciprocal(squared_norm))
    return jnp.where(jnp.isfinite(step), step, 0)
