"""Expose the free parameters of a model to a training loop of the user's."""

import functools
from collections.abc import Callable
from typing import cast

import jax

from jaxlds import backend
from jaxlds.api import column_names, validation
from jaxlds.api.arguments import prepare_model
from jaxlds.models.model import Model, ModelType
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.unconstrained import Params, get_initial_params, to_point


@functools.partial(backend.jit, subject="unconstrained")
def _find_free_parameters(model: Model) -> tuple[Parameterization, Params]:
    def find_for_member(model: Model) -> tuple[Parameterization, Params]:
        parameterization = Parameterization.from_model(model)
        return parameterization, get_initial_params(parameterization)

    with backend.standard_numerics():
        return (jax.vmap(find_for_member) if model.stack else find_for_member)(model)


@functools.partial(backend.jit, subject="unconstrained")
def _build_model(parameterization: Parameterization, params: Params) -> Model:
    def build_member(parameterization: Parameterization, params: Params) -> Model:
        return parameterization.build(to_point(parameterization, params))

    build = jax.vmap(build_member) if parameterization.model.stack else build_member
    with backend.standard_numerics():
        return build(parameterization, params)


def unconstrained(model: ModelType) -> tuple[Params, Callable[[Params], ModelType]]:
    """Split a model into unconstrained parameters and a function that rebuilds it from them.

    Coefficients are their own parameters. A covariance is a log-Cholesky factor relative to its
    value in `model`, so its parameters start at zero.

    Args:
        model: One model or a stack, with the constraints that say which parameters are free.

    Returns:
        The free parameters, as arrays by path; and a differentiable function that maps any values
        of them to a model that obeys the constraints.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or no parameter is free.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> fixed = ("initial", "dynamics.weights", "emission")
        >>> model = model.constrain(dict.fromkeys(fixed, jl.Fixed()))
        >>> params, build = jl.unconstrained(model)
        >>> print(list(params), build(params).dynamics.cov)
        ['dynamics.cov'] [[1.]]
    """
    model = prepare_model(model)
    names, model = (model.channel_names, model.input_names), column_names.strip_names(model)
    validation.check_model(model)
    validation.check_learnable(model)
    parameterization, params = _find_free_parameters(model)

    def build(params: Params) -> ModelType:
        return column_names.set_names(
            cast(ModelType, _build_model(parameterization, params)), *names
        )

    return params, build
