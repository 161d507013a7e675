"""Points in the space of free parameters, and the labels that tie their entries together.

Entries of a field that have the same label are one parameter. A negative label marks a fixed entry.
"""

from __future__ import annotations

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from jaxlds.models.constraints import Labels
from jaxlds.typing import Array, Scalar

Point: TypeAlias = dict[str, Array]
"""The coordinates of a model's free parameters, by path, each in the shape of its field.

Any real values give a model that satisfies the constraints. Gradients and steps have the same
structure, so `jax.tree.map` does arithmetic on all of them.
"""

FlatPoint: TypeAlias = Float[Array, "entries"]  # All entries of a point, fixed and tied included.


def compute_inner_product(a: Point, b: Point) -> Scalar:
    """Compute the inner product over the paths of `a`."""
    return jnp.asarray(sum(jnp.sum(a[path] * b[path]) for path in a))


def has_ties(labels: Labels) -> bool:
    """Return whether any two entries have the same non-negative label."""
    return bool((labels >= 0).sum() > labels.max() + 1)


def sum_by_label(labels: Labels, entries: Float[Array, "..."]) -> Float[Array, "labels"]:
    """Sum the `entries` that have each label."""
    free_indices = np.flatnonzero(labels >= 0)
    free_labels = labels.ravel()[free_indices]
    if not has_ties(labels):
        return entries.ravel()[free_indices[np.argsort(free_labels)]]
    return jax.ops.segment_sum(entries.ravel()[free_indices], free_labels, int(labels.max()) + 1)


def average_by_label(labels: Labels, entries: Float[Array, "..."]) -> Float[Array, "labels"]:
    """Average the `entries` that have each label."""
    return sum_by_label(labels, entries) / np.bincount(labels[labels >= 0]).astype(entries.dtype)


def gather_by_label(
    labels: Labels, values: Shaped[Array, "labels"], fill_value: Array | float
) -> Array:
    """Return `values[label]` at each free entry, and `fill_value` at each fixed entry."""
    return jnp.where(labels >= 0, values[np.maximum(labels, 0)], fill_value)


def average_ties(labels: Labels, entries: Float[Array, "*field"]) -> Float[Array, "*field"]:
    """Replace each group of tied `entries` by its mean."""
    if not has_ties(labels):
        return entries
    return gather_by_label(labels, average_by_label(labels, entries), entries)
