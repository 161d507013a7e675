"""Describe a program for the disk cache, and decide whether it may be stored there."""

import dataclasses
import enum
import os
import types
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxlds.backend import closures, compat, targets
from jaxlds.backend.jax_types import ClosedJaxpr, Jaxpr
from jaxlds.backend.tracing import Result
from jaxlds.typing import PyTree, Tree

# The identity. It is linear, so that it marks derivatives too.
_private_p = compat.Primitive("jaxlds_private")
_private_p.def_impl(lambda x: x)
_private_p.def_abstract_eval(lambda x: x)
compat.register_lowering(_private_p, lambda _, x: [x])
compat.deflinear2(_private_p, lambda cotangent, _: [_private_p.bind(cotangent)])
compat.defvectorized(_private_p)

_PLAIN_TYPES = (types.NoneType, bool, int, float, str, np.generic, np.dtype, slice, range)


class ExternalValueError(Exception):
    """Raised for static data from outside the library, such as a function: they have no key."""


def _is_internal(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == __name__.partition(".")[0]


def _list_children(value: object) -> list[object] | None:
    """List the items of a container or the fields of a dataclass. None for any other value."""
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [value.node_data(), *value.children()]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, frozenset):
        return sorted(value, key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def describe_static(value: object) -> str:
    """Return a string that identifies `value` in any process, and that only equal values share.

    Raises:
        ExternalValueError: If the library's source does not determine what `value` means.
    """
    cls = value if isinstance(value, type) else type(value)
    is_standard = cls.__module__ in ("builtins", "numpy", "numpy.dtypes")
    if not (_is_internal(cls) or is_standard or cls is jax.tree_util.PyTreeDef):
        raise ExternalValueError
    if cls is value or isinstance(value, (*_PLAIN_TYPES, enum.Enum)):
        return repr(value)
    if (children := _list_children(value)) is None:
        raise ExternalValueError
    return f"{cls.__module__}.{cls.__qualname__}({','.join(map(describe_static, children))})"


def describe_settings() -> str:
    """Describe the hardware, JAX options and environment variables that affect compiled code."""
    device = targets.get_default_device()
    hardware = device.id, device.device_kind, device.client.platform_version, targets.count_cores()
    settings = {k: v for k, v in jax.config.values.items() if not k.startswith("jax_log")}
    variables = [os.environ.get(name) for name in ("XLA_FLAGS", targets.ENVIRONMENT_VARIABLE)]
    return repr((hardware, sorted(settings.items()), variables))


def has_extension(value: object) -> bool:
    """Whether static data hold a subclass from outside, whose methods may close over any data."""
    cls = value if isinstance(value, type) else type(value)
    if not _is_internal(cls) and any(map(_is_internal, cls.__mro__)):
        return True
    return any(map(has_extension, _list_children(value) or ()))


def _walk_jaxprs(closed: ClosedJaxpr) -> Iterator[Jaxpr | ClosedJaxpr]:
    pending: list[Jaxpr | ClosedJaxpr] = [closed]
    visited = set()
    while pending:
        if id(jaxpr := pending.pop()) not in visited:
            visited.add(id(jaxpr))
            yield jaxpr
            pending += [x for eqn in jaxpr.eqns for x in compat.list_jaxpr_parameters(eqn)]


def has_array_constants(closed: ClosedJaxpr) -> bool:
    """Whether a traced function closes over a concrete array of several numbers."""
    for jaxpr in _walk_jaxprs(closed):
        atoms = [*compat.get_open_jaxpr(jaxpr).outvars, *(x for y in jaxpr.eqns for x in y.invars)]
        values = [*getattr(jaxpr, "consts", ()), *(x.val for x in atoms if compat.is_literal(x))]
        if any(not isinstance(x, jax.core.Tracer) and np.size(x) > 1 for x in values):
            return True
    return False


def mark_private(tree: Tree) -> Tree:
    """Return `tree`, marked so that no program that reads it is stored on disk."""
    return jax.tree.map(_private_p.bind, tree) if compat.HAS_JAX_INTERNALS else tree


def call_user_function(function: Callable[..., Result], *args: PyTree) -> Result:
    """Return `function(*args)`, marked private if it closes over arrays, which may be user data."""
    is_private = has_array_constants(closures.trace_leaves(function, *args)[0])
    return mark_private(function(*args)) if is_private else function(*args)


def is_private(closed: ClosedJaxpr) -> bool:
    """Whether `closed` reads a value marked private, or calls back into this process."""
    return any(
        eqn.primitive is _private_p or "callback" in eqn.primitive.name or eqn.effects
        for jaxpr in _walk_jaxprs(closed)
        for eqn in jaxpr.eqns
    )
