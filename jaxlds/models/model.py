"""The interface through which inference and fitting read any model."""

import abc
import dataclasses
import functools
import textwrap
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jaxlds import backend, printing
from jaxlds.models import paths
from jaxlds.models.blocks import Field, PerStep, is_wrapped, unwrap_field
from jaxlds.models.constraints import Constraint, Fixed, Free, Labels, Positive, compute_labels
from jaxlds.typing import PyTree, Shape, Tree

ColumnNames: TypeAlias = tuple[Hashable, ...] | None  # The labels of a table's columns.
_Value = TypeVar("_Value")

_MAX_CACHE_SIZE = 256


def has_default_labels(names: tuple[Hashable, ...]) -> bool:
    """Return whether `names` are the labels that pandas or Polars gives to an array's columns."""
    return all(name in (index, f"column_{index}") for index, name in enumerate(names))


class Sizes(NamedTuple):
    """The dimensions of a model.

    Attributes:
        states: The dimension n of the continuous state; 0 in an `HMM`.
        channels: The dimension m of an observation; None if only the data determine it, as with
            a `Density` emission.
        inputs: The number k of inputs; None if the model has no `input_weights`.
        stack: `(N,)` for a stack of N models, otherwise `()`.
    """

    states: int
    channels: int | None
    inputs: int | None
    stack: Shape


def cache_by_structure(function: Callable[[Tree], _Value]) -> Callable[[Tree], _Value]:
    """Memoise `function(model)` by the model's tree structure and the shapes of its leaves.

    `function` must not read the values of arrays. The cache keeps it off the path of eager calls.
    """
    cache: dict[object, _Value] = {}

    @functools.wraps(function)
    def call_cached(model: Tree) -> _Value:
        if backend.is_checking_leaks():  # A function in the key may close over a tracer.
            return function(model)
        leaves, treedef = jax.tree.flatten(model)
        key = treedef, tuple(getattr(leaf, "shape", type(leaf)) for leaf in leaves)
        if (result := cache.get(key)) is None:
            if len(cache) > _MAX_CACHE_SIZE:
                cache.clear()
            result = cache[key] = function(model)
        return result

    return call_cached


def _format_field(field: Field) -> str:
    if is_wrapped(field):
        return f"{type(field).__name__}({_format_field(field.values)})"
    return printing.format_array(field)


def _format_constraint(constraint: Constraint | None) -> str:
    if constraint in (None, Free()):
        return ""
    return text if len(text := repr(constraint)) < 40 else f"{type(constraint).__name__}(...)"


@dataclasses.dataclass(frozen=True)
class Model(abc.ABC):
    """The base of all models: arrays named by paths, and constraints on how a fit changes them.

    A model is an immutable pytree. Each of its arrays is a field with a dotted path, such as
    "emission.cov". If every array has an extra leading axis N, it is a stack of N models, one for
    each sequence of a batch. The attributes below are static, and keyword-only in constructors.

    Attributes:
        constraints: Pairs of a path and its constraint. Set them with `constrain`.
        restarts: The number of further initial parameter values that a fit tries by default.
        channel_names: The labels of the m columns of `y`, or None. `fit`, `initialize` and
            `structural.model` take them from a table.
        input_names: The labels of the k columns of `inputs`, likewise.

    Example:
        >>> import jaxlds as jl
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
        >>> model.constrain({"dynamics.weights": jl.Fixed()})
        LDS(Diffuse, Linear, Linear): 1 state, 1 channel
          dynamics.weights  [[1]]  Fixed()
          dynamics.cov      [0.5]
          emission.weights  [[1]]
          emission.cov      [2]
    """

    constraints: tuple[tuple[str, Constraint], ...] = dataclasses.field(
        default=(), metadata={"static": True}, kw_only=True
    )
    restarts: int = dataclasses.field(default=0, metadata={"static": True}, kw_only=True)
    channel_names: ColumnNames = dataclasses.field(
        default=None, metadata={"static": True}, kw_only=True
    )
    input_names: ColumnNames = dataclasses.field(
        default=None, metadata={"static": True}, kw_only=True
    )

    if TYPE_CHECKING:
        # Each subclass has some of these fields. They are declared here so that they can be read
        # from a model whose class is known only at run time, such as the result of `load`.
        @property
        def chain(self) -> Field: ...
        @property
        def initial(self) -> Field: ...
        @property
        def dynamics(self) -> Field: ...
        @property
        def emission(self) -> Field: ...
        @property
        def params(self) -> PyTree: ...

    def __init_subclass__(cls) -> None:
        # `dataclass` generates a `__repr__` unless the subclass itself has one.
        cls.__repr__ = Model.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        try:
            sizes, fields, constraints = self.sizes(), self.fields(), dict(self.constraints)
        except Exception:  # A malformed model, or a tree of axes or labels, prints as a dataclass.
            names = [field.name for field in dataclasses.fields(self)]
            arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
            return f"{type(self).__name__}({arguments})"
        counts = {"state": sizes.states, "channel": sizes.channels, "input": sizes.inputs}
        title = ", ".join(
            printing.format_count(count, noun) for noun, count in counts.items() if count
        )
        title += "".join(f"; a stack of {count:,}" for count in sizes.stack)
        rows = [
            [path, _format_field(field), _format_constraint(constraints.get(path))]
            for path, field in fields.items()
        ]
        for attribute in ("channel_names", "input_names"):
            if (labels := getattr(self, attribute)) and not has_default_labels(labels):
                rows.append([attribute, textwrap.shorten(", ".join(map(str, labels)), 60), ""])
        return printing.format_listing(
            f"{type(self).__name__}({self._describe_parts()}): {title}", rows
        )

    @abc.abstractmethod
    def _describe_parts(self) -> str:
        """Describe the model's blocks or components in a few words, for the title of its repr."""

    @property
    def state_names(self) -> list[str] | None:
        """The names of the n states, or None if the model does not name them."""
        return None

    @abc.abstractmethod
    def fields(self) -> dict[str, Field]:
        """Collect the model's arrays by path.

        Returns:
            Each field with its `PerStep` and `PerRegime` wrappers. Optional fields that are None
            are omitted.

        Raises:
            TypeError: If a block has a type that the model does not accept.

        Example:
            >>> import jaxlds as jl
            >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
            >>> list(model.fields())
            ['dynamics.weights', 'dynamics.cov', 'emission.weights', 'emission.cov']
        """

    @abc.abstractmethod
    def replace(self, fields: Mapping[str, Field]) -> Self:
        """Return a copy of the model with new values for some fields.

        Args:
            fields: The new values by path. Each replaces the whole field, wrappers included.

        Returns:
            A model of the same class, with the same constraints.

        Raises:
            ValueError: If a key is not the path of a field.

        Example:
            >>> import jaxlds as jl
            >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
            >>> model.replace({"emission.cov": [3.0]}).emission.cov
            array([3.])
        """

    @abc.abstractmethod
    def sizes(self) -> Sizes:
        """Check that the shapes of all fields agree, and return the model's dimensions.

        Returns:
            A named tuple of the numbers of `states`, `channels` and `inputs`, and the shape of the
            `stack`. `channels` is None for a `Density` emission, and `inputs` is None for a model
            without `input_weights`.

        Raises:
            ValueError: If the shape of a field is inconsistent with those of the others.
            TypeError: If a block has a type that the model does not accept.

        Example:
            >>> import jaxlds as jl
            >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
            >>> model.sizes()
            Sizes(states=1, channels=1, inputs=None, stack=())
        """

    @property
    @abc.abstractmethod
    def stack(self) -> Shape:
        """`(N,)` for a stack of N models, otherwise `()`."""

    def constrain(self, constraints: Mapping[str, Constraint]) -> Self:
        """Return a copy of the model with further constraints on how a fit may change it.

        Args:
            constraints: Constraints by the path of a block ("initial") or of a field
                ("emission.cov"). A field's constraint overrides that of its block, and a new
                constraint overrides one that the model has.

        Returns:
            A model of the same class, with the same arrays.

        Raises:
            ValueError: If a path is unknown, a constraint does not suit its field, or a `PerStep`
                field is given a constraint other than `Fixed()`.
            TypeError: If a value is not a constraint.

        Example:
            Learn only the variance of the observation noise in the emission:

            >>> import jaxlds as jl
            >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
            >>> model.constrain({"emission": jl.Fixed(), "emission.cov": jl.Free()}).constraints
            (('emission.cov', Free(mask=None)), ('emission.weights', Fixed()))
        """
        self.sizes()
        fields, merged = self.fields(), dict(self.constraints)
        for target in sorted(constraints, key=paths.get_depth):
            constraint = constraints[target]
            matching_paths = [path for path in fields if paths.is_within(path, target)]
            # `Diffuse` and `Stationary` have no fields, but "initial" is still a valid target.
            if not matching_paths and target != "initial":
                valid_targets = [*dict.fromkeys([*map(paths.get_root, fields), *fields])]
                raise ValueError(f"Cannot constrain {target!r}; expected one of {valid_targets}")
            if not isinstance(constraint, Constraint):
                raise TypeError(
                    f"The constraint on {target} is {constraint!r}; "
                    "expected Fixed(), Free() or another constraint"
                )
            if not isinstance(constraint, Fixed) and isinstance(fields.get(target), PerStep):
                raise ValueError(
                    f"{target} is PerStep, so a fit cannot learn it; use jax.grad or Parametric"
                )
            for path in matching_paths:
                self._check_constraint(path, constraint)
                merged[path] = constraint
        return dataclasses.replace(self, constraints=tuple(sorted(merged.items())))

    def free_entries(self, path: str) -> NDArray[np.bool_]:
        """Return the mask of the entries of a field that a fit may change.

        Args:
            path: The path of a field, such as "emission.cov".

        Returns:
            A boolean array with the field's shape, without the axes of a stack and of time.

        Raises:
            KeyError: If the model has no field at `path`.

        Example:
            >>> import jaxlds as jl
            >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
            >>> model.constrain({"emission": jl.Fixed()}).free_entries("emission.cov")
            array([False])
        """
        return np.asarray(self.get_labels(path) >= 0)

    def get_shape(self, path: str) -> Shape:
        """Return the shape of a field without the axes of a stack and of time."""
        array, is_per_step, _ = unwrap_field(self.fields()[path])
        return np.shape(array)[len(self.stack) + is_per_step :]

    def get_regime_shape(self, path: str) -> Shape:
        """Return the leading part of `get_shape(path)` that indexes regimes and components."""
        return ()

    def get_axis_names(self, path: str) -> tuple[ColumnNames, ...]:
        """Return the channel or input names, or None, for each axis after the regime axes."""
        return (None,) * (len(self.get_shape(path)) - len(self.get_regime_shape(path)))

    def get_arrays(self) -> dict[str, Field]:
        """Return the fields by path, without their `PerStep` and `PerRegime` wrappers."""
        return {path: unwrap_field(field).array for path, field in self.fields().items()}

    def with_arrays(self, arrays: Mapping[str, Field]) -> Self:
        """Return a copy with new arrays inside the existing wrappers of the given fields."""
        treedefs: dict[str, PyTree] = {
            path: jax.tree.structure(field, lambda node: not is_wrapped(node))
            for path, field in self.fields().items()
        }
        return self.replace(
            {path: treedefs[path].unflatten([array]) for path, array in arrays.items()}
        )

    def get_constraint(self, path: str) -> Constraint:
        """Return a field's constraint: `Fixed()` if it is `PerStep`, and by default `Free()`."""
        is_per_step = isinstance(self.fields()[path], PerStep)
        return Fixed() if is_per_step else dict(self.constraints).get(path, Free())

    def get_labels(self, path: str) -> Labels:
        """Return the index of the free parameter at each entry of a field; -1 where it is fixed."""
        return self._compute_labels(path, self.get_constraint(path))

    @abc.abstractmethod
    def is_covariance(self, path: str) -> bool:
        """Return whether a field is a covariance matrix, or the vector of a diagonal one."""

    def is_observation_noise(self, path: str) -> bool:
        """Return whether a field is the observation noise's variance, which a fit bounds below."""
        return False

    def is_positive(self, path: str) -> bool:
        """Return whether the only condition on a field is that each entry is non-negative."""
        return isinstance(self.get_constraint(path), Positive)

    def _compute_labels(self, path: str, constraint: Constraint) -> Labels:
        """Compute the labels that a field would have under `constraint`."""
        regime_shape = self.get_regime_shape(path)
        shape = self.get_shape(path)[len(regime_shape) :]
        return compute_labels(constraint, path, regime_shape, shape)

    def _check_constraint(self, path: str, constraint: Constraint) -> None:
        """Raise a ValueError if `constraint` does not suit the field."""
        self._compute_labels(path, constraint)


ModelType = TypeVar("ModelType", bound=Model)


class FreeParameter(NamedTuple):
    """One entry of a field that a fit may change."""

    name: str  # For display, such as "emission.weights[price, 0]".
    path: str
    entry_index: tuple[int, ...]


def list_free_parameters(model: Model) -> list[FreeParameter]:
    """List the free entries of all fields. Of a covariance matrix, list the upper triangle."""
    parameters = []
    for path in sorted(model.fields()):
        free_mask, regime_rank = model.free_entries(path), len(model.get_regime_shape(path))
        if model.is_covariance(path) and free_mask.ndim - regime_rank == 2:
            free_mask = np.triu(free_mask)
        axis_names = (None,) * regime_rank + model.get_axis_names(path)
        axis_labels = [
            names if names and len(names) == size and not has_default_labels(names) else range(size)
            for names, size in zip(axis_names, free_mask.shape, strict=True)
        ]
        for index in np.argwhere(free_mask).tolist():
            subscript = ", ".join(
                str(labels[i]) for labels, i in zip(axis_labels, index, strict=True)
            )
            name = f"{path}[{subscript}]" if index else path
            parameters.append(FreeParameter(name, path, tuple(index)))
    return parameters
