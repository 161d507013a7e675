"""The base of the models that are made of blocks: their field paths and their regime axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped
from numpy.typing import NDArray

from jaxlds.models import constraints, shapes
from jaxlds.models.blocks import (
    Block,
    Density,
    Field,
    Linear,
    Mixture,
    Nonlinear,
    is_wrapped,
    unwrap_field,
)
from jaxlds.models.constraints import Constraint
from jaxlds.models.initial import Diffuse, Mixed, Stationary
from jaxlds.models.model import ColumnNames, Model, Sizes, cache_by_structure
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, PyTree, Shape

_PARAMS_ONLY_CONSTRAINTS = constraints.Positive | constraints.Between | constraints.Invertible
_BlockType = TypeVar("_BlockType", bound=Block)


def _collect_params(prefix: str, params: PyTree) -> dict[str, Field]:
    """Return the leaves of a block's `params` by path. A bare array has the path `prefix`."""
    keyed_leaves = (
        (jax.tree_util.keystr(key_path, simple=True, separator="."), leaf)
        for key_path, leaf in jax.tree.leaves_with_path(params, is_wrapped)
    )
    return {f"{prefix}.{key}" if key else prefix: leaf for key, leaf in keyed_leaves}


def _list_array_attributes(block: Block) -> list[dataclasses.Field[Field]]:
    if type(block) in (Diffuse, Stationary):
        return []
    attributes = dataclasses.fields(block)  # type: ignore[arg-type]  # All blocks are dataclasses.
    return [attribute for attribute in attributes if not attribute.metadata.get("static")]


def _collect_fields(prefix: str, block: Block, optional_paths: tuple[str, ...]) -> dict[str, Field]:
    """Return a block's fields by path.

    A field that is None is omitted if its default is None or its path is in `optional_paths`.
    Otherwise it is kept, so that validation reports it.
    """
    fields: dict[str, Field] = {}
    for attribute in _list_array_attributes(block):
        path, value = f"{prefix}.{attribute.name}", getattr(block, attribute.name)
        if attribute.name == "params":
            fields |= _collect_params(path, value)
        elif isinstance(value, Mixture):
            if attribute.name != "cov" or not isinstance(block, Linear | Nonlinear):
                raise TypeError(f"{path} is a Mixture; only the cov of Linear or Nonlinear may be")
            fields |= _collect_fields(path, value, (f"{path}.mean",))
        elif value is not None or (attribute.default is not None and path not in optional_paths):
            fields[path] = value
    return fields


def _replace_fields(prefix: str, block: _BlockType, pending: dict[str, Field]) -> _BlockType:
    """Return a copy of `block` with the new values of its fields, popped from `pending`."""
    changes = {}
    for attribute in _list_array_attributes(block):
        path, value = f"{prefix}.{attribute.name}", getattr(block, attribute.name)
        if path in pending:
            changes[attribute.name] = pending.pop(path)
        elif attribute.name == "params":
            leaves = [pending.pop(key, leaf) for key, leaf in _collect_params(path, value).items()]
            changes["params"] = jax.tree.unflatten(jax.tree.structure(value, is_wrapped), leaves)
        elif isinstance(value, Mixture):
            changes[attribute.name] = _replace_fields(path, value, pending)
    return dataclasses.replace(block, **changes)  # type: ignore[type-var]


class _RegimeGrid(NamedTuple):
    """Two shapes with one axis for each entry of `Composite.regimes`."""

    field_shape: Shape  # 1 on the axes along which the field is shared.
    block_shape: Shape  # The full grid; or all 1, if no field of the block varies by regime.


@dataclasses.dataclass(frozen=True)
class Composite(Model):
    """A model that consists of some of the blocks `chain`, `initial`, `dynamics` and `emission`.

    Its discrete variables are the regime of the chain and the component of each `Mixture`. The
    joint regime is their Cartesian product, with one axis for each entry of `regimes`.
    """

    BLOCK_TYPES: ClassVar[dict[str, tuple[type[Block], ...]]]  # The accepted types, by block name.

    def fields(self) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        optional_paths = () if self.has_state else ("emission.weights",)
        for name, block_types in self.BLOCK_TYPES.items():
            block = getattr(self, name)
            if not isinstance(block, block_types):
                expected = " or ".join(cls.__name__ for cls in block_types if cls is not Mixed)
                expected = expected.replace("Emission", "an Emission such as Poisson")
                raise TypeError(f"{name} is a {type(block).__name__}; expected a {expected}")
            fields |= _collect_fields(name, block, optional_paths)
        return fields

    def replace(self, fields: Mapping[str, Field]) -> Self:
        pending = dict(fields)
        blocks = {
            name: _replace_fields(name, getattr(self, name), pending) for name in self.BLOCK_TYPES
        }
        if pending:
            raise ValueError(
                f"Cannot replace {next(iter(pending))!r}; "
                f"expected a path like {list(self.fields())}"
            )
        return dataclasses.replace(self, **blocks)

    @cache_by_structure
    def sizes(self) -> Sizes:
        return shapes.compute_sizes(self)

    @property
    @cache_by_structure
    def stack(self) -> Shape:
        return shapes.compute_stack_shape(self)

    @property
    def has_state(self) -> bool:
        """Whether the model has a continuous state."""
        return "dynamics" in self.BLOCK_TYPES

    @property
    def has_functions(self) -> bool:
        """Whether a block calls a user's function."""
        return any(
            isinstance(getattr(self, name), Nonlinear | Density) for name in self.BLOCK_TYPES
        )

    @property
    def is_linear_gaussian(self) -> bool:
        """Whether the dynamics and the emission are `Linear`, with no chain and no mixture."""
        blocks = [getattr(self, name, None) for name in ("dynamics", "emission")]
        return all(isinstance(block, Linear) for block in blocks) and not self.regimes

    def get_constraint(self, path: str) -> Constraint:
        # The inputs of `StationaryAt` are data, not parameters.
        return constraints.Fixed() if path == "initial.inputs" else super().get_constraint(path)

    def is_covariance(self, path: str) -> bool:
        return constraints.is_covariance(path)

    def is_observation_noise(self, path: str) -> bool:
        return path in ("emission.cov", "emission.cov.cov")

    def is_positive(self, path: str) -> bool:
        names = getattr(self.emission, "POSITIVE", ())
        return path in (f"emission.{name}" for name in names) or super().is_positive(path)

    def get_axis_names(self, path: str) -> tuple[ColumnNames, ...]:
        unnamed, parsed = super().get_axis_names(path), parse_path(path)
        if parsed.is_function_operand or len(unnamed) > 2:
            return unnamed
        has_channel_rows = parsed.block == "emission" and parsed.name != "probs"
        row_names = self.channel_names if has_channel_rows else None
        column_names = {"input_weights": self.input_names, "cov": row_names}.get(parsed.name)
        return (row_names, column_names)[: len(unnamed)]

    def get_parent_size(self, name: str) -> int:
        """Return the number of states, or of lagged values, that a block's weights multiply."""
        path = f"{name}.weights"
        return self.get_shape(path)[-1] if path in self.fields() else 0

    def get_initial_states(self, block_type: type) -> NDArray[np.int64]:
        """Return the indices of the states whose initial block is a `block_type`."""
        initial = getattr(self, "initial", None)
        if isinstance(initial, Mixed):
            return np.flatnonzero([cls is block_type for cls in initial.block_types])
        return np.arange(self.sizes().states if isinstance(initial, block_type) else 0)

    def get_mixture_path(self, name: str) -> str | None:
        """Return the path of the block `name` or of its noise, whichever is a `Mixture`."""
        block = getattr(self, name)
        if isinstance(getattr(block, "cov", None), Mixture):
            return f"{name}.cov"
        return name if isinstance(block, Mixture) else None

    def is_mixture_field(self, path: str) -> bool:
        """Return whether a field is the `probs`, `mean` or `cov` of a `Mixture`."""
        parsed = parse_path(path)
        return parsed.owner == self.get_mixture_path(parsed.block)

    @property
    @cache_by_structure
    def regimes(self) -> dict[str, int]:
        """The number of the chain's regimes and of each mixture's components, by block name."""
        arrays, counts = self.get_arrays(), {}
        for name in self.BLOCK_TYPES:
            if name == "chain":
                counts[name] = np.shape(arrays["chain.initial"])[-1]
            elif mixture_path := self.get_mixture_path(name):
                counts[name] = np.shape(arrays[f"{mixture_path}.probs"])[-1]
        return counts

    def get_regime_axes(self, path: str) -> tuple[str, ...]:
        """Return the keys of `regimes` that index the leading axes of a field."""
        parsed = parse_path(path)
        is_per_regime = unwrap_field(self.fields()[path]).is_per_regime
        is_per_component = self.is_mixture_field(path) and parsed.name != "probs"
        return ("chain",) * is_per_regime + (parsed.block,) * is_per_component

    def get_regime_shape(self, path: str) -> Shape:
        return self.get_shape(path)[: len(self.get_regime_axes(path))]

    def has_regime_axes(self, name: str) -> bool:
        """Return whether any field of the block `name` varies by regime or by component."""
        return any(
            self.get_regime_axes(path) for path in self.fields() if parse_path(path).block == name
        )

    def _get_regime_grid(self, path: str) -> _RegimeGrid:
        regimes, axes = self.regimes, self.get_regime_axes(path)
        field_shape = tuple(size if axis in axes else 1 for axis, size in regimes.items())
        block_varies = self.has_regime_axes(parse_path(path).block)
        return _RegimeGrid(field_shape, tuple(regimes.values()) if block_varies else field_shape)

    def broadcast_over_regimes(self, path: str, x: Shaped[Array, "..."]) -> Shaped[Array, "V ..."]:
        """Replace the leading regime axes of `x`, those of the field at `path`, by one axis.

        The new axis has the size V: the number of joint regimes if any field of the block varies
        by regime, otherwise 1. A NumPy array stays a NumPy array.
        """
        grid, trailing = self._get_regime_grid(path), x.shape[len(self.get_regime_axes(path)) :]
        xp = np if isinstance(x, np.ndarray) else jnp
        expanded = xp.broadcast_to(
            x.reshape(grid.field_shape + trailing), grid.block_shape + trailing
        )
        return expanded.reshape(math.prod(grid.block_shape), *trailing)

    def sum_over_regimes(self, path: str, x: Shaped[Array, "V ..."]) -> Shaped[Array, "..."]:
        """Sum `x` over the joint regimes that share an entry of the field at `path`.

        This is the transpose of `broadcast_over_regimes`.
        """
        grid, trailing = self._get_regime_grid(path), x.shape[1:]
        shared_axes = tuple(axis for axis, size in enumerate(grid.field_shape) if size == 1)
        sums = x.reshape(grid.block_shape + trailing).sum(shared_axes)
        return sums.reshape(self.get_regime_shape(path) + trailing)

    def _describe_parts(self) -> str:
        types_by_block = {name: [type(getattr(self, name))] for name in self.BLOCK_TYPES}
        if isinstance(initial := getattr(self, "initial", None), Mixed):
            types_by_block["initial"] = list(dict.fromkeys(initial.block_types))
        return ", ".join(
            " + ".join(cls.__name__ for cls in block_types)
            for block_types in types_by_block.values()
        )

    def _check_constraint(self, path: str, constraint: Constraint) -> None:
        if not parse_path(path).is_function_operand:
            if isinstance(constraint, _PARAMS_ONLY_CONSTRAINTS):
                raise ValueError(
                    f"{constraint} is for the params of a Parametric model or of a function, "
                    f"not {path}"
                )
            if isinstance(constraint, constraints.Stable) and path != "dynamics.weights":
                raise ValueError(f"Stable() applies to dynamics.weights, not to {path}")
        labels = self._compute_labels(path, constraint)
        if constraints.is_probabilities(path):
            rows = constraints.find_distinct_rows(labels)
            free_labels = [label for row in rows for label in set(row[row >= 0])]
            if len(free_labels) > len(set(free_labels)):
                raise ValueError(
                    f"Each row of {path} sums to one, so rows that share a label must share all "
                    f"their labels. Got\n{labels}"
                )
