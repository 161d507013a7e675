"""Attach derivative rules to compiled kernels, which JAX cannot differentiate by itself.

The functions here wrap a function whose positional arguments are pytrees of arrays, and whose
keyword arguments are static options.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxlds import backend
from jaxlds.typing import Array, PyTree, Tree

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Options = tuple[tuple[str, object], ...]
_Trees = Sequence[PyTree]  # One pytree for each positional argument.


def define_jvp(
    function: Callable[_Arguments, _Result], rule: Callable[..., tuple[PyTree, PyTree]]
) -> Callable[_Arguments, _Result]:
    """Wrap `function` so that `rule(wrapper, primals, tangents, **options)` is its JVP.

    `rule` returns the result and its tangent. A tangent that is known to be 0 is a `SymbolicZero`.
    """
    primal_function: Callable[..., _Result] = function

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def call(options: _Options, *args: PyTree) -> _Result:
        return primal_function(*args, **dict(options))

    def call_with_options(*args: PyTree, **options: object) -> _Result:
        return call(tuple(options.items()), *args)

    def apply_rule(options: _Options, primals: _Trees, tangents: _Trees) -> tuple[PyTree, PyTree]:
        return rule(call_with_options, primals, tangents, **dict(options))

    call.defjvp(apply_rule, symbolic_zeros=True)
    return cast(Callable[_Arguments, _Result], call_with_options)


def compute_jvp(
    formula: Callable[..., _Result], primals: _Trees, tangents: _Trees
) -> tuple[_Result, _Result]:
    """Compute `formula(*primals)` and its tangent. Leaves with a `SymbolicZero` are constants."""
    structure: PyTree  # mypy cannot resolve the type of a `PyTreeDef`.
    leaves, structure = jax.tree.flatten(primals)
    nonzero_tangents = {
        index: tangent
        for index, tangent in enumerate(structure.flatten_up_to(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def evaluate(perturbed: dict[int, Array]) -> _Result:
        arguments = [perturbed.get(index, leaf) for index, leaf in enumerate(leaves)]
        with backend.standard_numerics():
            return formula(*jax.tree.unflatten(structure, arguments))

    perturbed = {index: leaves[index] for index in nonzero_tangents}
    return jax.jvp(evaluate, (perturbed,), (nonzero_tangents,))


def with_derivatives_of(
    function: Callable[_Arguments, _Result], formula: Callable[..., PyTree]
) -> Callable[_Arguments, _Result]:
    """Give `function` the derivatives of `formula`, which computes the same results more slowly."""

    def apply_rule(
        wrapper: Callable[..., _Result], primals: _Trees, tangents: _Trees, **options: object
    ) -> tuple[_Result, _Result]:
        _, tangent = compute_jvp(functools.partial(formula, **options), primals, tangents)
        return wrapper(*primals, **options), tangent

    return define_jvp(function, apply_rule)


def replace_when_differentiated(
    function: Callable[_Arguments, _Result], formula: Callable[..., PyTree]
) -> Callable[_Arguments, _Result]:
    """Take both the results and the derivatives from `formula` if `function` is differentiated."""
    return define_jvp(
        function, lambda _, primals, tangents: compute_jvp(formula, primals, tangents)
    )


def define_gradient(
    function: Callable[_Arguments, _Result],
    value_and_gradient: Callable[..., tuple[Array, dict[str, Array]]],
) -> Callable[_Arguments, _Result]:
    """Give a scalar function of one `System` or `Graph` a gradient that a kernel computes.

    `value_and_gradient(system, paths=paths, **options)` returns the value, and the gradient with
    respect to the fields in `paths`, which are those with a nonzero tangent.
    """

    def apply_rule(
        _: object, primals: _Trees, tangents: _Trees, **options: object
    ) -> tuple[Array, Array]:
        (system,), (system_tangent,) = primals, tangents
        field_tangents = {
            path: tangent
            for path, tangent in (system_tangent.fixed | system_tangent.varying).items()
            if not isinstance(tangent, SymbolicZero)
        }
        if "y" in field_tangents:  # The tangent of a missing value may be NaN.
            is_missing = jnp.isnan(system.varying["y"])
            field_tangents["y"] = jnp.where(is_missing, 0, field_tangents["y"])
        value, gradient = value_and_gradient(system, paths=frozenset(field_tangents), **options)
        terms = (jnp.sum(gradient[path] * tangent) for path, tangent in field_tangents.items())
        return value, sum(terms, jnp.zeros_like(value))

    return define_jvp(function, apply_rule)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def forbid_derivatives(message: str, value: Tree, source: PyTree = None) -> Tree:
    """Return `value`. Differentiating it, or `source`, raises `NotImplementedError(message)`."""
    return value


@forbid_derivatives.defjvp
def _raise_on_derivative(message: str, primals: _Trees, tangents: _Trees) -> NoReturn:
    raise NotImplementedError(message)
