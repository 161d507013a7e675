"""Every use of JAX that has no stability guarantee.

If a release of JAX lacks one of these names, `HAS_JAX_INTERNALS` is False. The library then
defines no primitive of its own, and runs every algorithm as the plain JAX function that it is.
"""

import contextlib
import copyreg
import itertools
import os
import pathlib
import pkgutil
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
from jax.typing import ArrayLike

from jaxlds.backend.jax_types import ClosedJaxpr, Equation, Jaxpr, LoweringContext

MISSING_NAMES: list[str] = []


def _resolve(*names: str) -> Any:
    """Return the first of `names` that exists, or else a mock that accepts rules and never runs."""
    for name in names:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(name)
    from unittest import mock

    MISSING_NAMES.append(names[-1])
    return mock.MagicMock()


def _resolve_extension(module: str, name: str, source: str) -> Any:
    """Import `name` from `source` if possible, because importing `jax.extend` takes 0.1 s."""
    return _resolve(f"jax._src.{source}:{name}", f"jax.extend.{module}:{name}")


# Recent versions of JAX merge the two classes.
create_closed_jaxpr = _resolve("jax._src.core:ClosedJaxpr", "jax._src.core:Jaxpr")
Primitive = _resolve_extension("core", "Primitive", "core")
get_opaque_trace_state = _resolve_extension("core", "get_opaque_trace_state", "core")
jaxpr_as_fun = _resolve_extension("core", "jaxpr_as_fun", "core")
threefry2x32_p = _resolve_extension("random", "threefry2x32_p", "random.threefry2x32")
Zero = _resolve("jax.interpreters.ad:Zero")
deflinear2 = _resolve("jax.interpreters.ad:deflinear2")
is_undefined_primal = _resolve("jax.interpreters.ad:is_undefined_primal")
jvp_rules = _resolve("jax.interpreters.ad:primitive_jvps")
transpose_rules = _resolve("jax.interpreters.ad:primitive_transposes")
batching_rules = _resolve("jax.interpreters.batching:primitive_batchers")
defvectorized = _resolve("jax.interpreters.batching:defvectorized")
lower_fun = _resolve("jax.interpreters.mlir:lower_fun")
register_lowering = _resolve("jax.interpreters.mlir:register_lowering")
dce_jaxpr = _resolve("jax.interpreters.partial_eval:dce_jaxpr")
dce_jaxpr_consts = _resolve("jax.interpreters.partial_eval:dce_jaxpr_consts")
dce_rules = _resolve("jax.interpreters.partial_eval:dce_rules")
get_trace_context = _resolve("jax._src.config:trace_context")
limit_source_locations = _resolve("jax._src.config:traceback_in_locations_limit")
limit_embedded_constants = _resolve("jax._src.config:embedded_constants_max_bytes")

# JAX compares this singleton by identity, but unpickles a copy. The results of a program from disk
# would then have other types than those of a trace, and `lax.scan` would reject them as a carry.
with contextlib.suppress(ImportError, AttributeError):
    copyreg.pickle(type(pkgutil.resolve_name("jax._src.layout:AutoLayout")), lambda _: "AutoLayout")

# These two are public. The aliases give them the types with which the back end uses them.
config: Any = jax.config  # JAX creates its attributes at run time.
eval_jaxpr: Callable[..., list[jax.Array]] = jax.core.eval_jaxpr

HAS_JAX_INTERNALS = not MISSING_NAMES
HAS_VECTORIZED_THREEFRY = HAS_JAX_INTERNALS and jax.__version_info__ >= (0, 12)


def create_call_primitive(name: str) -> Any:
    """Create a primitive with a jaxpr parameter, which JAX passes unchanged to its rules."""
    primitive = Primitive(name)
    primitive.multiple_results, primitive.is_high = True, lambda *_, **__: False
    return primitive


def register_dce_rule(
    primitive: Hashable,
    prune: Callable[[Equation, tuple[bool, ...]], tuple[list[bool], dict[str, object]]],
) -> None:
    """Register the rule that removes the unused outputs of `primitive`.

    `prune(eqn, used_outputs)` returns the mask of the inputs that remain, and the parameters that
    change. It is called only if some output is used.
    """

    def remove_unused(
        used_outputs: list[bool], *rest: Equation
    ) -> tuple[list[bool], Equation | None]:
        eqn = rest[-1]  # JAX 0.12 passes the live inputs before it.
        if not any(used_outputs):
            return [False] * len(eqn.invars), None
        used_inputs, params = prune(eqn, tuple(used_outputs))
        return used_inputs, eqn.replace(
            invars=list(itertools.compress(eqn.invars, used_inputs)),
            outvars=list(itertools.compress(eqn.outvars, used_outputs)),
            params=eqn.params | params,
        )

    dce_rules[primitive] = remove_unused


def is_literal(atom: object) -> bool:
    return hasattr(atom, "val")


def is_traced_or_committed(x: object) -> bool:
    """Whether `x` is traced, or an array that is committed to some devices."""
    return isinstance(x, jax.core.Tracer) or getattr(x, "_committed", False)


def get_open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """Return `jaxpr` without the values of its constants."""
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def list_jaxpr_parameters(eqn: Equation) -> list[Jaxpr | ClosedJaxpr]:
    """List the jaxprs among the parameters of `eqn`, such as its branches."""
    values = (y for x in eqn.params.values() for y in (x if isinstance(x, tuple) else (x,)))
    return [x for x in values if hasattr(x, "eqns")]


def list_inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    """List the jaxprs among the parameters of `eqn`, without the values of their constants."""
    return [get_open_jaxpr(x) for x in list_jaxpr_parameters(eqn)]


def is_for_export(context: LoweringContext) -> bool:
    """Whether a lowering rule runs under `jax.export`, whose result may load in any process."""
    return bool(context.module_context.lowering_parameters.for_export)


def count_scan_operands(eqn: Equation) -> tuple[int, int]:
    """Count the constants and the carries of a scan.

    The counts come from the ranks, because the parameters of `scan` differ between JAX versions.
    """
    body = eqn.params["jaxpr"]
    pairs = zip(eqn.outvars, body.out_avals, strict=True)
    carry_count = sum(x.aval.ndim == y.ndim for x, y in pairs)
    pairs = zip(eqn.invars, body.in_avals, strict=True)
    return sum(x.aval.ndim == y.ndim for x, y in pairs) - carry_count, carry_count


def find_libdevice() -> pathlib.Path:
    """Find the LLVM bitcode of NVIDIA's math library, in JAX's or the CUDA toolkit's directory."""
    jax_cuda_path = getattr(sys.modules.get("jax._src.lib"), "cuda_path", None)
    for root in filter(None, (jax_cuda_path, os.environ.get("CUDA_HOME"), "/usr/local/cuda")):
        if (path := pathlib.Path(root, "nvvm/libdevice/libdevice.10.bc")).exists():
            return path
    raise NotImplementedError("this math function without libdevice")


def call_ptx(
    name: str,
    ptx: str,
    block_count: int,
    block_size: int,
    shapes: list[jax.ShapeDtypeStruct],
    *operands: ArrayLike,
) -> Sequence[jax.Array]:
    """Launch a kernel whose arguments are the addresses of its operands and results."""
    escaped = ptx.replace("\t", " ").replace('"', '\\"').replace("\n", "\\n")
    outputs = list(range(len(operands), len(operands) + len(shapes)))
    config = (
        f'{{name = "{name}", kernel_type = "ptx", kernel_data = "{escaped}", '
        f"grid_x = {block_count}, grid_y = 1, grid_z = 1, "
        f"block_x = {block_size}, block_y = 1, block_z = 1, "
        f"shared_mem_bytes = 0, output_indices = {outputs}}}"
    )
    options: dict[str, Any] = {"custom_call_api_version": 2, "legacy_backend_config": config}
    return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", shapes, **options)(*operands)
