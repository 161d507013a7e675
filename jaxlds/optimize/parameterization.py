"""The map between a model's free parameters and a `Point`, which may take any real values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from jaxlds.models import constraints
from jaxlds.models.composite import Composite
from jaxlds.models.constraints import Labels
from jaxlds.models.model import Model
from jaxlds.optimize.covariance_transforms import Covariance, NoiseFloor, Probabilities, Variances
from jaxlds.optimize.point import (
    Point,
    average_by_label,
    average_ties,
    gather_by_label,
    has_ties,
)
from jaxlds.optimize.transforms import Contraction, Field, Interval, StablePolynomial, Transform
from jaxlds.typing import Array


def _enforce_constraint(model: Model, path: str, value: Field) -> Field:
    enforce = model.get_constraint(path).enforce
    for _ in model.get_regime_shape(path):
        enforce = jax.vmap(enforce)
    return enforce(value)


def _project_constraints(model: Model) -> dict[str, Array]:
    """Return the fields that have free entries, with the ties and zeros of constraints imposed."""
    return {
        path: average_ties(labels, _enforce_constraint(model, path, value))
        for path, value in model.get_arrays().items()
        if ((labels := model.get_labels(path)) >= 0).any()
    }


def _create_transform(model: Model, path: str, value: Field, noise_floor: NoiseFloor) -> Transform:
    constraint, is_free = model.get_constraint(path), model.free_entries(path)
    rank = value.ndim - len(model.get_regime_shape(path))
    floor = jnp.min(noise_floor) if has_ties(model.get_labels(path)) else noise_floor
    floor = floor if model.is_observation_noise(path) else 0
    if isinstance(constraint, constraints.Between):
        return Interval.from_value(value, constraint.low, constraint.high)
    if isinstance(constraint, constraints.Stable):
        if rank == 2:
            return Contraction.from_value(value, constraint.radius)
        sign = -1 if isinstance(constraint, constraints.Invertible) else 1
        return StablePolynomial.from_value(value, constraint.radius, sign)
    if isinstance(model, Composite) and constraints.is_probabilities(path):
        return Probabilities.from_value(value, is_free)
    is_covariance = model.is_covariance(path)
    is_diagonal = rank == 1 or isinstance(constraint, constraints.Isotropic)
    if model.is_positive(path) or (is_covariance and is_diagonal):
        return Variances.from_value(value, is_free, floor)
    if is_covariance and not isinstance(constraint, constraints.Tied):
        return Covariance.from_value(value, is_free, floor)
    return Transform(value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parameterization:
    """Coordinates for the models that differ from `model` only in its free entries.

    Attributes:
        model: The initial model, which supplies the fixed entries.
        transforms: For each free path, the map from coordinates to the value of the field.
        initial_point: The point at which a learner begins, if it is not that of `model`.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> from jaxlds.extend import Parameterization
        >>> fixed = dict.fromkeys(["initial", "dynamics", "emission.weights"], jl.Fixed())
        >>> parameterization = Parameterization.from_model(model.constrain(fixed))
        >>> point = parameterization.get_initial_point()
        >>> print(parameterization.build({"emission.cov": 2 * point["emission.cov"]}).emission.cov)
        [[4.]]
    """

    model: Model
    transforms: dict[str, Transform]
    initial_point: Point | None = None

    @staticmethod
    def from_model(model: Model, noise_floor: NoiseFloor = 0) -> "Parameterization":
        """Parameterise one model, not a stack, after projecting it onto its constraints.

        `noise_floor` is the lower bound for a free observation noise variance, `()` or `(m,)`.
        """
        values = _project_constraints(model)
        transforms = {
            path: _create_transform(model, path, value, noise_floor)
            for path, value in values.items()
        }
        return Parameterization(model.with_arrays(values), transforms)

    def with_fixed_entries(self, model: Model) -> "Parameterization":
        """Return the same coordinates, with the fixed entries taken from `model`."""
        values, transforms = _project_constraints(model), dict(self.transforms)
        for path, transform in transforms.items():
            if isinstance(transform, Probabilities):
                updated = Probabilities.from_value(values[path], model.free_entries(path))
                transforms[path] = dataclasses.replace(transform, free_mass=updated.free_mass)
        return Parameterization(model.with_arrays(values), transforms)

    @property
    def labels(self) -> dict[str, Labels]:
        """The labels of the coordinates. A covariance matrix uses only its upper triangle."""
        labels = {path: self.model.get_labels(path) for path in sorted(self.transforms)}
        for path, transform in self.transforms.items():
            if isinstance(transform, Covariance):
                upper_mask = np.triu(labels[path] >= 0)
                labels[path] = constraints.Free(upper_mask).get_labels("", upper_mask.shape)
        return labels

    @property
    def floored_paths(self) -> list[str]:
        """The free paths of the observation noise whose transform has a lower bound."""
        return [
            path
            for path, transform in self.transforms.items()
            if isinstance(transform, Variances | Covariance)
            and self.model.is_observation_noise(path)
        ]

    def get_initial_point(self) -> Point:
        """Return the point at which a learner begins."""
        return self.initial_point or {
            path: transform.initial for path, transform in self.transforms.items()
        }

    def compute_fields(self, point: Point) -> dict[str, Array]:
        """Compute the values at `point` of the fields that have free entries."""
        initial_fields, labels, fields = self.model.get_arrays(), self.labels, {}
        for path, transform in self.transforms.items():
            value = transform.to_value(average_ties(labels[path], point[path]))
            fields[path] = jnp.where(self.model.free_entries(path), value, initial_fields[path])
        return fields

    def build(self, point: Point) -> Model:
        """Build the model at `point`."""
        return self.model.with_arrays(self.compute_fields(point))

    def pack(
        self, point: Point, reduce: Callable[[Labels, Array], Array] = average_by_label
    ) -> Float[Array, "p"]:
        """Reduce `point` to one number per parameter. For a gradient, pass `sum_by_label`."""
        return jnp.concatenate(
            [reduce(labels, point[path]) for path, labels in self.labels.items()]
        )

    def unpack(self, vector: Shaped[Array, "p"], fixed: Point | None = None) -> Point:
        """Invert `pack`. Fixed entries are taken from `fixed`, or are zero if it is None."""
        point, offset = {}, 0
        for path, labels in self.labels.items():
            fill_value = jnp.zeros((), vector.dtype) if fixed is None else fixed[path]
            point[path] = gather_by_label(labels, vector[offset:], fill_value)
            offset += int(labels.max()) + 1
        return point
