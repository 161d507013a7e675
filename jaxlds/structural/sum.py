"""Assemble a sum of components into one linear Gaussian model.

The states of the components are concatenated, so the transition matrix is block diagonal.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray

from jaxlds.api import limits
from jaxlds.models.blocks import Linear
from jaxlds.models.constraints import Positive
from jaxlds.models.initial import Mixed
from jaxlds.models.lds import LDS
from jaxlds.models.model import ColumnNames, has_default_labels
from jaxlds.models.parametric import KnownStructure, Parametric
from jaxlds.structural.components import (
    Component,
    ParameterSpec,
    ParameterValues,
    Regression,
    StateSpec,
)
from jaxlds.typing import AnyArray

_IRREGULAR_VARIANCE = "irregular.variance"


class _CoefficientMatrices(NamedTuple):
    """The matrices of a sum, as object arrays whose entries are of type `Coefficient`."""

    weights: NDArray[np.object_]  # (n, n)
    variances: NDArray[np.object_]  # (n,)
    loadings: NDArray[np.object_]  # (1, n)


def _assemble_matrices(states_by_component: list[list[StateSpec]]) -> _CoefficientMatrices:
    n = sum(map(len, states_by_component))
    weights, variances, loadings = (np.zeros(shape, object) for shape in ((n, n), n, (1, n)))
    offset = 0
    for states in states_by_component:
        for row, state in enumerate(states, offset):
            variances[row], loadings[0, row] = state.variance, state.loading
            for column, weight in state.weights.items():
                weights[row, offset + column] = weight
        offset += len(states)
    return _CoefficientMatrices(weights, variances, loadings)


def _is_constant(coefficient: object) -> bool:
    return isinstance(coefficient, int | float)


def _convert_to_floats(coefficients: NDArray[np.object_]) -> Float[AnyArray, "..."]:
    """Scatter the entries that depend on parameters into a NumPy array of the constant ones."""
    is_variable = ~np.vectorize(_is_constant)(coefficients)
    constants = np.where(is_variable, 0, coefficients).astype(float)
    if not is_variable.any():
        return constants
    variables = jnp.stack(list(coefficients[is_variable]))
    return jnp.asarray(constants, variables.dtype).at[is_variable].set(variables)


def _extract_constants(coefficients: NDArray[np.object_]) -> tuple[float | None, ...]:
    """Keep the constant entries of a vector, and replace every other entry by None."""
    return tuple(entry if _is_constant(entry) else None for entry in coefficients)


@dataclasses.dataclass(frozen=True)
class Sum:
    """The `build` function of a structural model. Equal sums share their compiled code.

    The names of this class and of its fields are part of the file format.
    """

    components: tuple[Component, ...]
    irregular: bool  # Whether the observation has white noise.

    def __post_init__(self) -> None:
        # Checked here, the limits also cover a loaded file, before any matrix is allocated.
        state_count = column_count = 0
        for component in self.components:
            if isinstance(component, Regression) and not component.drifting:
                column_count += abs(component.size)
            else:
                state_count += abs(component.size)
        advice = "For a long seasonal period, pass a few harmonics="
        limits.check_limit("The number of states", state_count, limits.MAX_STATES, advice)
        limits.check_limit("The number of regressors", column_count, limits.MAX_REGRESSORS)

    @property
    def names(self) -> list[str]:
        """The names of the components, followed by that of the irregular term if there is one."""
        return [component.name for component in self.components] + ["irregular"] * self.irregular

    def get_parameters(self) -> dict[str, ParameterSpec]:
        """Return the parameters of the irregular term and of all components, by path."""
        parameters = {_IRREGULAR_VARIANCE: ParameterSpec(Positive(), 0.3)} if self.irregular else {}
        for component in self.components:
            parameters |= component.get_parameters()
        return parameters

    def __call__(self, params: ParameterValues) -> LDS:
        """Build the model for the given parameter values."""
        states_by_component = [component.build_states(params) for component in self.components]
        matrices = _assemble_matrices(states_by_component)
        weights, variances, loadings = map(_convert_to_floats, matrices)
        # The columns of a drifting regression act through the emission weights instead.
        regression_weights = [
            jnp.zeros(term.columns) if term.drifting else params[f"{term.name}.weights"]
            for term in self.components
            if isinstance(term, Regression)
        ]
        noise_variance = params[_IRREGULAR_VARIANCE][None] if self.irregular else np.zeros(1)
        input_weights = jnp.concatenate(regression_weights)[None] if regression_weights else None
        return LDS(
            Mixed(tuple(state.initial for states in states_by_component for state in states)),
            Linear(weights, variances),
            Linear(loadings, noise_variance, input_weights=input_weights),
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The indices of each component's states and input columns, and the constant matrix entries."""

    state_names: list[str]
    state_slices: dict[str, slice]  # By component name.
    input_slices: dict[str, slice]  # By component name, for regressions only.
    input_slices_by_path: dict[str, slice]  # The same, by the path of a regression's parameter.
    structure: KnownStructure


def _build_layout(build: Sum, params: ParameterValues) -> Layout:
    states_by_component = [component.build_states(params) for component in build.components]
    state_names: list[str] = []
    state_slices, input_slices, regressors = {}, {}, []
    input_slices_by_path: dict[str, slice] = {}
    first_column = 0
    for component, states in zip(build.components, states_by_component, strict=True):
        first_state = len(state_names)
        state_slices[component.name] = slice(first_state, first_state + len(states))
        state_names += [state.name for state in states]
        if isinstance(component, Regression):
            columns = slice(first_column, first_column + component.columns)
            input_slices[component.name] = columns
            input_slices_by_path |= dict.fromkeys(component.get_parameters(), columns)
            regressors += [(first_state + i, first_column + i) for i in range(len(states))]
            first_column = columns.stop
    matrices = _assemble_matrices(states_by_component)
    patterns = (
        ("dynamics.weights", tuple(map(_extract_constants, matrices.weights))),
        ("dynamics.cov", _extract_constants(matrices.variances)),
        ("emission.weights", tuple(map(_extract_constants, matrices.loadings))),
    )
    structure = KnownStructure(patterns, tuple(regressors))
    return Layout(state_names, state_slices, input_slices, input_slices_by_path, structure)


@functools.lru_cache(maxsize=256)
def get_layout(build: Sum) -> Layout:
    """Return the layout of a sum. It is found with abstract parameters, so nothing compiles."""
    layouts = []
    params: Mapping[str, np.ndarray] = {
        path: np.asarray(parameter.initial_value, np.float32)
        for path, parameter in build.get_parameters().items()
    }
    jax.eval_shape(lambda tracers: layouts.append(_build_layout(build, tracers)), params)
    return layouts[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Structural(Parametric):
    """A structural time series model. Create one with `structural.model`.

    It is a `Parametric` model, so `replace` and `constrain` take the keys of `params`.

    Attributes:
        build: The sum of components, which maps `params` to an `LDS`.
        params: The variances and coefficients, by paths such as `"level.variance"`. In a stack of
            models, each has a leading axis N.

    Example:
        >>> import jaxlds as jl
        >>> from jaxlds import structural
        >>> model = structural.model([3.0, 5.0, 4.0, 8.0], structural.level())
        >>> model = model.replace({"level.variance": 0.5}).constrain({"level.variance": jl.Fixed()})
        >>> model.params["level.variance"]
        0.5
    """

    build: Sum = dataclasses.field(metadata={"static": True})

    def _describe_parts(self) -> str:
        return " + ".join(self.build.names)

    @property
    def state_names(self) -> list[str]:
        """The name of each state. A drifting weight is named after its input, if that has one."""
        layout = get_layout(self.build)
        names = list(layout.state_names)
        if self.input_names and not has_default_labels(self.input_names):
            input_names = dict(enumerate(self.input_names))
            for name, columns in layout.input_slices.items():
                states = layout.state_slices[name]
                for column, state in enumerate(range(states.start, states.stop), columns.start):
                    names[state] = f"{name}.{input_names.get(column, column)}"
        return names

    def is_observation_noise(self, path: str) -> bool:
        """Return whether `path` is the variance of the irregular term."""
        return path == _IRREGULAR_VARIANCE

    def get_axis_names(self, path: str) -> tuple[ColumnNames, ...]:
        """Return the labels along each axis of a parameter. Only a regression's has any."""
        columns = get_layout(self.build).input_slices_by_path.get(path)
        if columns and self.input_names and not has_default_labels(self.input_names):
            return (self.input_names[columns],)
        return (None,) * len(self.get_shape(path))

    @property
    def has_private_constants(self) -> bool:
        """False, because a `Sum` closes over no user data."""
        return False

    @property
    def structure(self) -> KnownStructure:
        """The matrix entries that do not depend on `params`, and the drifting weights."""
        return get_layout(self.build).structure
