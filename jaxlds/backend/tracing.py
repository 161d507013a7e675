"""Trace a function to a jaxpr that is independent of the caller's mesh and promotion settings."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import ParamSpec, TypeVar, TypeVarTuple

import jax
from jax.sharding import AbstractMesh

from jaxlds.backend import compat
from jaxlds.backend.jax_types import ClosedJaxpr, Shaped, TreeDef
from jaxlds.typing import PyTree

Options = tuple[tuple[str, Hashable], ...]  # Keyword arguments, in a form that is a cache key.

# The signature of a function that the back end traces.
Params = ParamSpec("Params")
Args = TypeVarTuple("Args")
Result = TypeVar("Result")


@contextlib.contextmanager
def standard_numerics() -> Iterator[None]:
    """Use NumPy's promotion rules, and full precision instead of TF32 in float32 products."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@contextlib.contextmanager
def isolate_tracing(enable_x64: bool) -> Iterator[None]:
    """Trace without a mesh, so that one jaxpr serves calls inside and outside `shard_map`."""
    no_mesh = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
    with no_mesh, jax.enable_x64(enable_x64), jax.disable_jit(False), standard_numerics():
        yield


def get_shapes(arrays: Sequence[Shaped]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def trace_function(
    function: Callable[..., PyTree], shapes: Sequence[Shaped], enable_x64: bool
) -> tuple[ClosedJaxpr, TreeDef]:
    """Return the jaxpr of `function(*arrays)` and the tree structure of its results."""
    with isolate_tracing(enable_x64):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*get_shapes(shapes))
    return jaxpr, jax.tree.structure(results)


@functools.lru_cache(maxsize=512)
def remove_dead_code(
    jaxpr: ClosedJaxpr, used_outputs: tuple[bool, ...]
) -> tuple[ClosedJaxpr, list[bool]]:
    """Return the part of `jaxpr` that computes `used_outputs`, and which inputs it reads."""
    live, used_consts, used_inputs = compat.dce_jaxpr_consts(jaxpr.jaxpr, used_outputs)
    consts = list(itertools.compress(jaxpr.consts, used_consts))
    return compat.create_closed_jaxpr(live, consts), used_inputs


def is_transformed() -> bool:
    """Whether a transformation is in progress, so that even a closure may hold a tracer."""
    if not compat.HAS_JAX_INTERNALS:
        return isinstance(jax.numpy.zeros(()) + 0, jax.core.Tracer)
    state = compat.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state != compat.get_opaque_trace_state())


def is_checking_leaks() -> bool:
    return bool(compat.config.jax_check_tracer_leaks)
