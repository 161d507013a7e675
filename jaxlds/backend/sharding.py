"""Run code without collective operations inside a user's `shard_map`.

There, JAX tracks the mesh axes over which each value varies, and sums a derivative over the axes
on which a replicated value is combined with a varying one. All arguments are therefore first cast
to vary over the same axes, which inserts that sum. The code then runs on values typed without axes.
"""

from collections.abc import Callable, Hashable

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxlds.backend import closures, compat
from jaxlds.backend.jax_types import Atom
from jaxlds.backend.tracing import Args, Result
from jaxlds.typing import PyTree, Tree

# The identity, with a result that is typed as varying over `axes`.
_retype_p = compat.Primitive("jaxlds_retype")


def _get_varying_axes(x: Array) -> frozenset[Hashable]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def _transpose_retype(cotangent: Array, x: Atom, axes: frozenset[Hashable]) -> list[Array]:
    return [_retype_p.bind(cotangent, axes=x.aval.manual_axis_type.varying)]


_retype_p.def_impl(lambda x, axes: x)
_retype_p.def_abstract_eval(
    lambda x, axes: x.update(manual_axis_type=x.manual_axis_type.update(varying=axes))
)
compat.register_lowering(_retype_p, lambda _, x, axes: [x])
compat.deflinear2(_retype_p, _transpose_retype)
compat.defvectorized(_retype_p)


def call_per_device(function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Return `function(*args)`, computed on each device of an enclosing `shard_map`.

    Leaves of `args` that are not traced are passed unchanged.
    """
    if not (compat.HAS_JAX_INTERNALS and jax.sharding.get_abstract_mesh().manual_axes):
        return function(*args)
    leaves, tree = jax.tree.flatten(args)
    traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
    if not (axes := frozenset().union(*map(_get_varying_axes, traced.values()))):
        return function(*args)

    def remove_axes(x: Array) -> Array:
        varying = lax.pcast(x, tuple(axes - _get_varying_axes(x)), to="varying")
        return _retype_p.bind(varying, axes=frozenset())

    def call(traced: dict[int, Array]) -> PyTree:
        return function(*jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)]))

    local = jax.tree.map(remove_axes, traced)
    pure, captured, _ = closures.convert_closure(call, local)
    if any(map(_get_varying_axes, captured)):  # These were traced with their varying axes.
        return function(*args)
    results = pure(list(map(remove_axes, captured)), local)
    return jax.tree.map(lambda x: _retype_p.bind(x, axes=axes), results)


def attach_mesh(tree: Tree) -> Tree:
    """Type the constants in `tree` as replicated over the current mesh, if it has explicit axes.

    Otherwise a `vmap` over such an axis fails on a loop whose initial carry is a constant.
    """
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    return jax.tree.map(
        lambda x: jax.reshard(x, PartitionSpec()) if jax.typeof(x).sharding.mesh.empty else x, tree
    )
