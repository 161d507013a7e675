"""Create a structural model from its components, with initial parameters scaled to the data.

The argument `xp` is the array module: `jax.numpy` if the data are traced, and otherwise NumPy, so
that an eager call compiles nothing.
"""

from __future__ import annotations

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxlds.api import arrays, validation
from jaxlds.api.arrays import Inputs, Observations
from jaxlds.api.column_names import align_columns
from jaxlds.inference.problem import is_traced
from jaxlds.models.constraints import Between, Positive, Stable
from jaxlds.structural.components import Arma, Component, ParameterSpec, Regression, Trend
from jaxlds.structural.sum import Structural, Sum, get_layout
from jaxlds.typing import AnyArray, Array

_MAX_RESTARTS = 10


def _compute_nanmean(
    values: Float[Array, "..."], xp: ModuleType, axis: int = -1
) -> Float[Array, "..."]:
    """Compute the mean of the values that are not NaN, or 0 if there are none."""
    count = xp.maximum((~xp.isnan(values)).sum(axis), 1)
    return xp.nansum(values, axis) / count.astype(values.dtype)


def _compute_difference_variance(
    y: Float[Array, "*batch T"], xp: ModuleType
) -> Float[Array, "*batch"]:
    """Compute the variance of the differences between consecutive observed values.

    Where that is zero, the result is the mean square of `y`, or 1 if that is zero too.
    """
    steps = np.arange(y.shape[-1]).reshape((1,) * (y.ndim - 1) + (-1,))
    last_observed_step = xp.maximum.accumulate(xp.where(xp.isnan(y), 0, steps), axis=-1)
    differences = y[..., 1:] - xp.take_along_axis(y, last_observed_step[..., :-1], -1)
    deviations = differences - _compute_nanmean(differences, xp)[..., None]
    variance = _compute_nanmean(deviations**2, xp)
    for fallback in (_compute_nanmean(y**2, xp), 1):
        variance = xp.where(variance > 0, variance, fallback)
    return variance


def _compute_input_mean_squares(
    inputs: Inputs | None, build: Sum, name: str, dtype: DTypeLike, xp: ModuleType
) -> Float[Array, "*batch columns"]:
    """Compute the mean square of each input of the regression `name`, or 1 where that is zero."""
    if inputs is None:
        raise ValueError("The initial variance of a drifting regression needs inputs; pass inputs=")
    input_slices = get_layout(build).input_slices
    column_count = max(columns.stop for columns in input_slices.values())
    reason = f"the regressions take {column_count} columns"
    u = xp.asarray(arrays.read_data(inputs, column_count, reason, "inputs"), dtype)
    mean_squares = _compute_nanmean(u[..., input_slices[name]] ** 2, xp, -2)
    return xp.where(mean_squares > 0, mean_squares, 1)


def _compute_initial_params(
    build: Sum, y: Float[AnyArray, "*batch T 1"], inputs: Inputs | None, pooled: bool
) -> dict[str, Array]:
    """Scale each variance to the data, and broadcast the other parameters over the batch."""
    xp = jnp if is_traced((y, inputs)) else np
    scale = _compute_difference_variance(xp.asarray(y)[..., 0], xp)
    scale = xp.median(scale) if pooled else scale
    params = {}
    for path, (constraint, default) in build.get_parameters().items():
        value = xp.broadcast_to(xp.asarray(default, y.dtype), scale.shape + np.shape(default))
        factor = scale.reshape(scale.shape + (1,) * np.ndim(default))
        params[path] = value * factor if isinstance(constraint, Positive) else value.copy()
    for component in build.components:
        if isinstance(component, Regression) and component.drifting:
            mean_squares = _compute_input_mean_squares(inputs, build, component.name, y.dtype, xp)
            if mean_squares.ndim > scale.ndim + 1:  # One model serves a batch of inputs.
                mean_squares = mean_squares.mean(0)
            path = f"{component.name}.variance"
            params[path] = params[path] / xp.broadcast_to(mean_squares, params[path].shape)
    return params


def _choose_restart_count(parameters: list[ParameterSpec]) -> int:
    """Choose how many restarts a fit needs to find the global maximum.

    Local maxima differ in which variances are zero, or in their periods, dampings and AR roots.
    """
    variance_count = bounded_count = 0
    for constraint, initial_value in parameters:
        if isinstance(constraint, Positive):
            variance_count += np.size(initial_value)
        elif isinstance(constraint, Between | Stable):
            bounded_count += np.size(initial_value)
    return min((variance_count if variance_count > 1 else 0) + 2 * bounded_count, _MAX_RESTARTS)


def _create_sum(components: tuple[Component, ...], irregular: bool | None) -> Sum:
    """Validate the components and add them."""
    names = ["irregular"]
    for component in components:
        if not isinstance(component, Component):
            raise TypeError(f"{component!r} is not a component; expected one such as trend()")
        # The paths of a trend's parameters start with the names of its two states.
        names += ["level", "slope", "trend"] if isinstance(component, Trend) else [component.name]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"Two components have a {duplicates[0]}; remove one, or give it another name"
        )
    if irregular is None:
        irregular = not any(isinstance(component, Arma) for component in components)
    build = Sum(components, irregular)
    if not components or not get_layout(build).state_names:
        raise ValueError("The model has no state; add a component such as level(stochastic=False)")
    return build


def model(
    y: Observations,
    *components: Component,
    inputs: Inputs | None = None,
    irregular: bool | None = None,
    pooled: bool = False,
) -> Structural:
    """Create a structural time series model, with initial parameters from the data.

    The model has one channel, which is the sum of the components and of white noise::

        y[t] = component_1[t] + ... + component_c[t] + N(0, irregular.variance)

    Each variance starts at a fixed fraction of the variance of the first differences of `y`. The
    function also works under `jit` and `vmap`.

    Args:
        y: Observations: `(T,)`, `(T, 1)`, a batch `(N, T, 1)`, a list of sequences or a `Panel`.
            NaN marks a missing value.
        *components: Results of `level`, `trend`, `seasonal`, `cycle`, `regression` and `arma`.
        inputs: The regressors, `(T, k)` or `(N, T, k)`. A drifting regression needs them, to scale
            its variance. The column names of a data frame become the model's `input_names`.
        irregular: Whether to add the white noise. By default it is added unless a component is
            `arma`.
        pooled: If True, a batch gives one model for all its sequences, as `fit` takes. Otherwise it
            gives a stack with one model per sequence, as `fit_each` takes.

    Returns:
        A `Structural` model. Its `restarts` grows with the number of parameters, up to 10.

    Raises:
        TypeError: If one of `components` is not a component.
        ValueError: If two components have the same name, the model has no state or too many,
            `y` has several channels or an infinite value, or a drifting regression has no `inputs`.

    Example:
        >>> from jaxlds import structural
        >>> y = [3.0, 5.0, 4.0, 8.0]
        >>> structural.model(y, structural.trend(), structural.seasonal(3)).state_names
        ['level', 'slope', 'seasonal_3', 'seasonal_3.lag1']
    """
    build = _create_sum(components, irregular)
    y, channel_names = align_columns("y", y, None)
    inputs, input_names = align_columns("inputs", inputs, None)
    observations = arrays.read_data(y, 1, "a structural model has one channel")
    validation.check_data(observations, None)
    parameters = dict(sorted(build.get_parameters().items()))  # In the order of JAX's leaves.
    return Structural(
        build,
        _compute_initial_params(build, observations, inputs, pooled),
        restarts=_choose_restart_count(list(parameters.values())),
        channel_names=channel_names,
        input_names=input_names,
        ranks=tuple(np.ndim(parameter.initial_value) for parameter in parameters.values()),
        constraints=tuple((path, parameter.constraint) for path, parameter in parameters.items()),
    )
