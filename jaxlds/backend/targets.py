"""Choose what compiles a kernel: LLVM for a CPU or a CUDA device, or else XLA."""

import contextlib
import functools
import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
from jax import Array

from jaxlds.backend import batch_axis, compat, tracing, unrolling
from jaxlds.backend.jax_types import ClosedJaxpr, LoweringContext, MlirValue, Shaped

ENVIRONMENT_VARIABLE = "JAXLDS_BACKEND"
_logger = logging.getLogger("jaxlds")


def run_with_xla(*operands: Array, jaxpr: ClosedJaxpr, count: int, x64: bool) -> list[Array]:
    """Evaluate `jaxpr` on `count` sequences with `jax.vmap`, without a native kernel."""
    with tracing.isolate_tracing(x64):
        return batch_axis.map_sequences(compat.jaxpr_as_fun(jaxpr), *operands, count=count)


def _run_unrolled(*operands: Array, jaxpr: ClosedJaxpr, count: int, x64: bool) -> list[Array]:
    return run_with_xla(*operands, jaxpr=unrolling.unroll_inner_scans(jaxpr), count=count, x64=x64)


def _is_forced_to_xla() -> bool:
    if (name := os.environ.get(ENVIRONMENT_VARIABLE) or "native") not in ("native", "xla"):
        raise ValueError(f"{ENVIRONMENT_VARIABLE} is {name!r}; expected 'native' or 'xla'")
    return name == "xla"


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, which can double the time of tracing and lowering."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compile_natively(
    platform: str, avals: Sequence[Shaped], jaxpr: ClosedJaxpr, count: int
) -> Callable[..., Sequence[Array]]:
    from jaxlds.backend import cpu, cuda  # Loading LLVM would slow down `import jaxlds`.

    target: ModuleType = cpu if platform == "cpu" else cuda
    with pause_garbage_collection():
        kernel = target.compile_kernel(jaxpr, tuple(x.shape[0] > 1 for x in avals), count)
    shapes = [jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in jaxpr.out_avals]
    return functools.partial(target.call_kernel, kernel, shapes)


def lower_kernel(
    context: LoweringContext,
    operands: Sequence[MlirValue],
    platform: str | None,
    jaxpr: ClosedJaxpr,
    count: int,
    x64: bool,
) -> Sequence[MlirValue]:
    """Lower `jaxpr` to a native kernel for `platform` if possible, and otherwise to XLA."""
    function: Callable[..., Sequence[Array]]
    fallback = run_with_xla if platform == "cpu" else _run_unrolled
    function = functools.partial(fallback, jaxpr=jaxpr, count=count, x64=x64)
    if (
        platform
        and count
        and jaxpr.out_avals
        and not (_is_forced_to_xla() or compat.is_for_export(context))
    ):
        try:
            function = _compile_natively(platform, context.avals_in, jaxpr, count)
        except NotImplementedError as error:
            _logger.info("A kernel runs under XLA, because the back end does not support %s", error)
    return lower_function(context, function, operands, x64)


def lower_function(
    context: LoweringContext,
    function: Callable[..., Sequence[Array]],
    operands: Sequence[MlirValue],
    x64: bool,
) -> Sequence[MlirValue]:
    """Lower a JAX function of `operands` inside the lowering rule of a primitive."""
    with tracing.isolate_tracing(x64):
        avals = [batch_axis.create_aval(x.shape, x.dtype) for x in context.avals_in]
        return compat.lower_fun(function)(context.replace(avals_in=avals), *operands)


def count_cores() -> int:
    """Count the CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_default_device() -> Any:
    device = compat.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def is_on_cpu() -> bool:
    """Whether the default device is a CPU. It only guides choices that are valid anywhere."""
    return bool(get_default_device().platform == "cpu")


def count_parallel_sequences() -> int:
    """Return the number of sequences that saturates the default device."""
    return 64 * count_cores() if is_on_cpu() else 2**20
