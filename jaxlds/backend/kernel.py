"""The primitive that runs a function of one sequence on a batch.

Its operands have the layout of `batch_axis`. A `vmap` at any depth enlarges the batch, and a
derivative is another call of the primitive, on the derivative of the jaxpr.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jaxlds.backend import (
    batch_axis,
    closures,
    compat,
    dispatch,
    programs,
    sharding,
    stages,
    targets,
    tracing,
)
from jaxlds.backend.jax_types import (
    Atom,
    ClosedJaxpr,
    Equation,
    LoweringContext,
    MlirValue,
    Shaped,
    TreeDef,
)
from jaxlds.backend.tracing import Options, Params, Result
from jaxlds.typing import PyTree, Tree

kernel_p = compat.create_call_primitive("jaxlds_kernel")


def _convert_dtype(tree: Tree, old: DTypeLike, new: DTypeLike) -> Tree:
    return jax.tree.map(lambda x: x.astype(new) if jnp.result_type(x) == old else x, tree)


@functools.lru_cache(maxsize=256)
def _trace_kernel(
    function: Callable[..., PyTree],
    options: Options,
    tree: TreeDef,
    shapes: tuple[Shaped, ...],
    widen: bool,
    x64: bool,
) -> tuple[ClosedJaxpr, TreeDef]:
    def call(*operands: Array) -> PyTree:
        if not widen:
            return function(*tree.unflatten(operands), **dict(options))
        args = tree.unflatten(_convert_dtype(operands, jnp.float32, jnp.float64))
        return _convert_dtype(function(*args, **dict(options)), jnp.float64, jnp.float32)

    return tracing.trace_function(call, shapes, x64)


def _bind_kernel(
    jaxpr: ClosedJaxpr, operands: Sequence[Array], count: int, x64: bool
) -> list[Array]:
    jaxpr, used_inputs = tracing.remove_dead_code(jaxpr, (True,) * len(jaxpr.out_avals))
    operands = list(itertools.compress(operands, used_inputs))
    return kernel_p.bind(*operands, jaxpr=jaxpr, count=count, x64=x64)


def call_jaxpr(jaxpr: ClosedJaxpr, operands: Sequence[Array], x64: bool) -> Sequence[Array]:
    """Evaluate `jaxpr` on one sequence, as a kernel."""
    # Only XLA can run a callback, and effects keep their order only if the jaxpr is inlined.
    if jaxpr.effects or not compat.HAS_JAX_INTERNALS:
        with jax.enable_x64(x64):
            return compat.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands)
    batch = [lax.expand_dims(x, [0]) for x in operands]
    return [
        lax.squeeze(x, [0])
        for x in sharding.call_per_device(lambda *x: _bind_kernel(jaxpr, x, 1, x64), *batch)
    ]


def compile_batch(
    function: Callable[Params, Result], *, widen: bool = False
) -> Callable[Params, Result]:
    """Compile a function of one sequence, so that any `vmap` of it runs as one kernel.

    Args:
        function: Takes pytrees of arrays, and hashable options by keyword. Its trace is cached,
            so it must not close over a traced value.
        widen: Whether to compute in float64 from float32 operands, and round the results.

    Returns:
        A function with the same arguments and results, under every JAX transformation.
    """

    def call(*args: Params.args, **options: Params.kwargs) -> Result:
        leaves, tree = jax.tree.flatten(args)
        leaves = [jnp.asarray(x) for x in leaves]
        x64 = widen or jax.config.read("jax_enable_x64")
        signature = tuple(options.items()), tree, tracing.get_shapes(leaves)
        jaxpr, result_tree = _trace_kernel(function, *signature, widen, x64)
        return result_tree.unflatten(call_jaxpr(jaxpr, leaves, x64))

    return call


def call_kernel(function: Callable[..., Result], *args: PyTree) -> Result:
    """Return `compile_batch(function)(*args)`, where `function` may close over traced values.

    `function` is traced on every call.
    """
    pure, captured, _ = closures.convert_closure(function, *args)
    return compile_batch(pure)(captured, jax.tree.leaves(args))


@kernel_p.def_abstract_eval
def _evaluate_shapes(*_: object, jaxpr: ClosedJaxpr, count: int, x64: bool) -> list[ShapedArray]:
    return [batch_axis.create_aval((count, *x.shape), x.dtype) for x in jaxpr.out_avals]


@functools.partial(jax.jit, static_argnames=("jaxpr", "count", "x64", "use_xla"))
def _run_compiled(*operands: Array, use_xla: bool, **params: Any) -> list[Array]:
    return (targets.run_with_xla if use_xla else kernel_p.bind)(*operands, **params)


@kernel_p.def_impl
def _run_eagerly(*operands: Array, **params: object) -> list[Array]:
    use_xla = compat.config.jax_disable_jit
    with jax.disable_jit(False):
        return _run_compiled(*operands, use_xla=use_xla, **params)


def _batch_kernel(
    operands: Sequence[Array], axes: Sequence[int | None], *, count: int, **params: object
) -> tuple[list[Array], list[int]]:
    def bind(operands: list[Array], count: int) -> list[Array]:
        return kernel_p.bind(*operands, count=count, **params)

    return batch_axis.merge_mapped_axis(bind, operands, axes, count)


def _prune_outputs(
    eqn: Equation, used_outputs: tuple[bool, ...]
) -> tuple[list[bool], dict[str, object]]:
    if all(used_outputs):
        return [True] * len(eqn.invars), {}
    jaxpr, used_inputs = tracing.remove_dead_code(eqn.params["jaxpr"], used_outputs)
    return used_inputs, {"jaxpr": jaxpr}


def _fix_operands(
    jaxpr: ClosedJaxpr, operands: Sequence[Array | None], is_free: Sequence[bool]
) -> Callable[..., list[Array]]:
    """Return `jaxpr` as a function from its free operands to its floating-point results."""

    def call(*free: Array) -> list[Array]:
        values = iter(free)
        args = [next(values) if flag else x for x, flag in zip(operands, is_free, strict=True)]
        return [x for x in compat.jaxpr_as_fun(jaxpr)(*args) if _is_float(x)]

    return call


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


@functools.lru_cache(maxsize=256)
def _trace_tangents(jaxpr: ClosedJaxpr, is_perturbed: tuple[bool, ...], x64: bool) -> ClosedJaxpr:
    def compute_tangents(*args: Array) -> list[Array]:
        primals, tangents = args[: len(is_perturbed)], args[len(is_perturbed) :]
        perturbed = tuple(itertools.compress(primals, is_perturbed))
        return jax.jvp(_fix_operands(jaxpr, primals, is_perturbed), perturbed, tangents)[1]

    shapes = [*jaxpr.in_avals, *itertools.compress(jaxpr.in_avals, is_perturbed)]
    return tracing.trace_function(compute_tangents, shapes, x64)[0]


def _differentiate_kernel(
    primals: Sequence[Array],
    tangents: Sequence[Array],
    *,
    jaxpr: ClosedJaxpr,
    count: int,
    x64: bool,
) -> tuple[list[Array], list[Array]]:
    """Apply the JVP rule. Both lists of tangents may contain symbolic zeros.

    The tangent kernel repeats the primal computation, so no kernel returns residuals.
    """
    results = kernel_p.bind(*primals, jaxpr=jaxpr, count=count, x64=x64)
    is_perturbed = tuple(not isinstance(x, compat.Zero) for x in tangents)
    operands = [*primals, *itertools.compress(tangents, is_perturbed)]
    result_tangents = iter(
        _bind_kernel(_trace_tangents(jaxpr, is_perturbed, x64), operands, count, x64)
    )
    return results, [
        next(result_tangents) if _is_float(x) else compat.Zero(jax.typeof(x).to_tangent_aval())
        for x in results
    ]


@functools.lru_cache(maxsize=256)
def _trace_transpose(
    jaxpr: ClosedJaxpr, is_linear: tuple[bool, ...], has_cotangent: tuple[bool, ...], x64: bool
) -> ClosedJaxpr:
    pruned = tracing.trace_function(
        lambda *args: list(itertools.compress(compat.jaxpr_as_fun(jaxpr)(*args), has_cotangent)),
        jaxpr.in_avals,
        x64,
    )[0]
    known = [x for x, flag in zip(jaxpr.in_avals, is_linear, strict=True) if not flag]

    def compute_cotangents(*args: Array) -> tuple[Array, ...]:
        values = iter(args)
        operands = [None if flag else next(values) for flag in is_linear]
        zeros = [jnp.zeros(x.shape, x.dtype) for x in itertools.compress(jaxpr.in_avals, is_linear)]
        return jax.vjp(_fix_operands(pruned, operands, is_linear), *zeros)[1](list(values))

    return tracing.trace_function(compute_cotangents, [*known, *pruned.out_avals], x64)[0]


def _transpose_kernel(
    cotangents: Sequence[Array], *operands: Any, jaxpr: ClosedJaxpr, count: int, x64: bool
) -> list[Array | None]:
    """Apply the transpose rule. Each linear operand is an `UndefinedPrimal`."""
    is_linear = tuple(map(compat.is_undefined_primal, operands))
    has_cotangent = tuple(not isinstance(x, compat.Zero) for x in cotangents)
    known = [x for x in operands if not compat.is_undefined_primal(x)]
    transposed = _trace_transpose(jaxpr, is_linear, has_cotangent, x64)
    operand_cotangents = iter(
        _bind_kernel(
            transposed, known + list(itertools.compress(cotangents, has_cotangent)), count, x64
        )
    )

    def get_cotangent(operand: Atom) -> Array:
        """Return the next cotangent, summed over the batch if `operand` is shared."""
        cotangent = next(operand_cotangents)
        return cotangent.sum(0, keepdims=True) if operand.aval.shape[0] == 1 else cotangent

    return [get_cotangent(x) if flag else None for x, flag in zip(operands, is_linear, strict=True)]


def _lower_kernel(
    context: LoweringContext,
    *operands: MlirValue,
    platform: str | None,
    jaxpr: ClosedJaxpr,
    count: int,
    x64: bool,
) -> Sequence[MlirValue]:
    """Lower the kernel. Loops that read only shared operands run once, in a separate kernel."""
    is_batched = tuple(x.shape[0] > 1 for x in context.avals_in)
    jaxprs = stages.split_shared_loops(jaxpr, is_batched) if count > 1 else None
    if jaxprs is None:
        return targets.lower_kernel(context, operands, platform, jaxpr, count, x64)

    shared_jaxpr, batched_jaxpr = jaxprs

    def run_kernels(*operands: Array) -> list[Array]:
        shared = _bind_kernel(shared_jaxpr, [x for x in operands if len(x) == 1], 1, x64)
        return _bind_kernel(batched_jaxpr, [*operands, *shared], count, x64)

    return targets.lower_function(context, run_kernels, operands, x64)


def clear_caches() -> None:
    """Clear the cached jaxprs and programs, so that the next call traces its function again."""
    _trace_kernel.cache_clear()
    dispatch.get_batch_function.cache_clear()
    programs.clear_programs()


compat.batching_rules[kernel_p] = _batch_kernel
compat.register_dce_rule(kernel_p, _prune_outputs)
compat.jvp_rules[kernel_p] = _differentiate_kernel
compat.transpose_rules[kernel_p] = _transpose_kernel
for _platform in (None, "cpu", "cuda"):
    compat.register_lowering(
        kernel_p, functools.partial(_lower_kernel, platform=_platform), _platform
    )
