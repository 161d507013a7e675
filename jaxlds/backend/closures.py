"""Closure conversion: the traced values that a function closes over become an argument."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jaxlds.backend import compat
from jaxlds.backend.jax_types import ClosedJaxpr
from jaxlds.typing import PyTree, Tree


class ConvertedClosure(NamedTuple):
    """A converted closure: `pure(captured, *args)` equals `function(*args)`."""

    pure: Callable[..., PyTree]
    captured: list[Array]  # The traced values that the function closes over.
    shapes: PyTree  # The shapes and dtypes of its results.


def convert_closure(function: Callable[..., PyTree], *args: PyTree) -> ConvertedClosure:
    """Trace `function(*args)`, and turn the traced values in its closure into an argument."""
    return convert_jaxpr_closure(*trace_leaves(function, *args))


def trace_leaves(function: Callable[..., PyTree], *args: PyTree) -> tuple[ClosedJaxpr, PyTree]:
    """Return the jaxpr of `function(*args)` and the shapes of its results.

    Only the leaves are passed to `jax.make_jaxpr`, whose cache would otherwise keep the static
    parts of `args` alive.
    """
    leaves, tree = jax.tree.flatten(args)
    trace = jax.make_jaxpr(lambda *x: function(*jax.tree.unflatten(tree, x)), return_shape=True)
    return trace(*leaves)


def convert_jaxpr_closure(closed: ClosedJaxpr, shapes: PyTree) -> ConvertedClosure:
    """Apply `convert_closure` to a function that is already traced to the jaxpr `closed`."""
    # `pure` outlives the trace, and JAX keeps the tracers with the original jaxpr.
    jaxpr = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    is_traced = [isinstance(x, jax.core.Tracer) for x in closed.consts]
    concrete = [None if flag else x for x, flag in zip(closed.consts, is_traced, strict=True)]

    def pure(captured: list[Array], *args: PyTree) -> PyTree:
        captured_values = iter(captured)
        consts = [next(captured_values) if x is None else x for x in concrete]
        results = compat.eval_jaxpr(jaxpr, [], *consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return ConvertedClosure(pure, list(itertools.compress(closed.consts, is_traced)), shapes)


def find_dependent_keys(
    function: Callable[[Tree], dict[str, PyTree]], argument: Tree
) -> frozenset[str]:
    """Find the keys of the arrays in `function(argument)` that depend on `argument`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    if (
        not compat.HAS_JAX_INTERNALS
    ):  # Any result of an equation then depends on all of its operands.
        dependent = set(map(id, closed.jaxpr.invars))
        for eqn in closed.jaxpr.eqns:
            if not dependent.isdisjoint(map(id, eqn.invars)):
                dependent.update(map(id, eqn.outvars))
        results = jax.tree.unflatten(jax.tree.structure(shapes), map(id, closed.jaxpr.outvars))
        return frozenset(key for key, x in results.items() if dependent & {*jax.tree.leaves(x)})
    return frozenset(
        key
        for key in shapes
        if any(compat.dce_jaxpr(closed.jaxpr, [other == key for other in sorted(shapes)])[1])
    )
