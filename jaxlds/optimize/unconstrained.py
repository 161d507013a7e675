"""Parameters for first-order optimisers: no fixed entries, and variances on a logarithmic scale."""

import numpy as np

from jaxlds.models.constraints import Labels
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import Point, average_by_label, gather_by_label
from jaxlds.typing import Array

# By free path. A field whose entries are all free and untied keeps its shape; any other field is
# a vector with one entry per parameter.
Params = dict[str, Array]


def _is_fully_free(labels: Labels) -> bool:
    return bool((labels.ravel() == np.arange(labels.size)).all())


def extract_free_entries(parameterization: Parameterization, point: Point) -> Params:
    """Convert `point` to the shapes of `Params`, without transforming its values."""
    return {
        path: point[path] if _is_fully_free(labels) else average_by_label(labels, point[path])
        for path, labels in parameterization.labels.items()
    }


def get_initial_params(parameterization: Parameterization) -> Params:
    """Return the unconstrained parameters of the initial point."""
    point = parameterization.get_initial_point()
    transformed = {
        path: transform.to_unconstrained(point[path])
        for path, transform in parameterization.transforms.items()
    }
    return extract_free_entries(parameterization, transformed)


def to_point(parameterization: Parameterization, params: Params) -> Point:
    """Convert unconstrained parameters to a point."""
    point = {}
    for path, labels in parameterization.labels.items():
        transform, entries = parameterization.transforms[path], params[path]
        if not _is_fully_free(labels):
            entries = gather_by_label(
                labels, entries, transform.to_unconstrained(transform.initial)
            )
        point[path] = transform.from_unconstrained(entries)
    return point
