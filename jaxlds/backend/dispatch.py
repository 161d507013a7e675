"""A primitive that lets a function choose an algorithm from the whole batch.

Under `vmap` a function sees one sequence, and so neither the batch size nor which operands are
shared. The batching rule here traces the function again with both, so the choice is in the jaxpr.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxlds.backend import batch_axis, compat, sharding, targets, tracing
from jaxlds.backend.jax_types import (
    ClosedJaxpr,
    Equation,
    LoweringContext,
    MlirValue,
    Shaped,
    TreeDef,
)
from jaxlds.backend.tracing import Options, Result
from jaxlds.typing import PyTree

dispatch_p = compat.create_call_primitive("jaxlds_dispatch")


class _BatchFunction:
    """A function of a batch, with its options and the structure of its arguments."""

    def __init__(self, function: Callable[..., PyTree], options: Options, tree: TreeDef, x64: bool):
        self.function, self.options, self.tree, self.x64 = function, dict(options), tree, x64
        self.trace = functools.lru_cache(maxsize=8)(self._trace)

    def _trace(self, shapes: tuple[Shaped, ...]) -> tuple[ClosedJaxpr, TreeDef]:
        def call(*operands: Array) -> PyTree:
            return self.function(*self.tree.unflatten(operands), **self.options)

        return tracing.trace_function(call, shapes, self.x64)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")


get_batch_function = functools.lru_cache(maxsize=256)(_BatchFunction)


def dispatch_batch(function: Callable[..., Result], *args: PyTree, **options: Hashable) -> Result:
    """Call `function(*args, **options)` once for all the sequences of any enclosing `vmap`.

    Its arguments have a leading axis of sequences, of length 1 if they are shared, and each of
    its results has one row per sequence. The call has no derivative: wrap it in `jax.custom_jvp`.
    """
    leaves, tree = jax.tree.flatten(args)
    operands = [jnp.asarray(x)[None] for x in leaves]
    x64 = jax.config.read("jax_enable_x64")
    batch_function = get_batch_function(function, tuple(options.items()), tree, x64)
    jaxpr, result_tree = batch_function.trace(tracing.get_shapes(operands))
    if jaxpr.effects or not compat.HAS_JAX_INTERNALS:
        return result_tree.unflatten(
            [x[0] for x in compat.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands)]
        )
    used = (True,) * result_tree.num_leaves
    bind = functools.partial(dispatch_p.bind, jaxpr=jaxpr, function=batch_function, used=used)
    return result_tree.unflatten([x[0] for x in sharding.call_per_device(bind, *operands)])


@functools.lru_cache(maxsize=256)
def _select_outputs(jaxpr: ClosedJaxpr, used: tuple[bool, ...]) -> ClosedJaxpr:
    """Remove the unused outputs, but no input: another batch size may read other inputs."""
    live, _ = compat.dce_jaxpr(jaxpr.jaxpr, used, instantiate=True)
    return compat.create_closed_jaxpr(live, jaxpr.consts)


def _batch_dispatch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    jaxpr: ClosedJaxpr,
    function: _BatchFunction,
    used: tuple[bool, ...],
) -> tuple[list[Array], list[int]]:
    def bind(operands: list[Array], _: int) -> list[Array]:
        jaxpr = _select_outputs(function.trace(tracing.get_shapes(operands))[0], used)
        return dispatch_p.bind(*operands, jaxpr=jaxpr, function=function, used=used)

    return batch_axis.merge_mapped_axis(bind, operands, axes, jaxpr.out_avals[0].shape[0])


def _prune_outputs(
    eqn: Equation, used_outputs: tuple[bool, ...]
) -> tuple[list[bool], dict[str, object]]:
    flags = iter(used_outputs)
    return [True] * len(eqn.invars), {
        "used": tuple(flag and next(flags) for flag in eqn.params["used"]),
        "jaxpr": _select_outputs(eqn.params["jaxpr"], used_outputs),
    }


@functools.partial(jax.jit, static_argnames=("jaxpr", "function", "used"))
def _run_compiled(*operands: Array, **params: object) -> list[Array]:
    return dispatch_p.bind(*operands, **params)


@dispatch_p.def_impl
def _run_eagerly(*operands: Array, **params: object) -> list[Array]:
    if compat.config.jax_disable_jit:
        return compat.jaxpr_as_fun(params["jaxpr"])(*operands)
    return _run_compiled(*operands, **params)


@dispatch_p.def_abstract_eval
def _evaluate_shapes(*_: object, jaxpr: ClosedJaxpr, **__: object) -> list[ShapedArray]:
    return [batch_axis.create_aval(x.shape, x.dtype) for x in jaxpr.out_avals]


def _lower_dispatch(
    context: LoweringContext,
    *operands: MlirValue,
    jaxpr: ClosedJaxpr,
    function: _BatchFunction,
    used: tuple[bool, ...],
) -> Sequence[MlirValue]:
    return targets.lower_function(context, compat.jaxpr_as_fun(jaxpr), operands, function.x64)


compat.batching_rules[dispatch_p] = _batch_dispatch
compat.register_dce_rule(dispatch_p, _prune_outputs)
compat.register_lowering(dispatch_p, _lower_dispatch)
