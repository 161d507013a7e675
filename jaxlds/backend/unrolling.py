"""Unroll the short inner loops of a kernel that XLA runs on an accelerator.

XLA fuses no operations across the iterations of a loop, and launches each fusion separately. Loops
over the rows of a small matrix would otherwise cost hundreds of launches for each time step.
"""

from jaxlds.backend import compat
from jaxlds.backend.jax_types import ClosedJaxpr, Equation
from jaxlds.typing import PyTree

# Of one operation, through all the loops around it. Beyond this, as for more than 8 states,
# unrolling takes minutes to compile and saves few launches.
_MAX_COPIES = 64


def _unroll_parameter(value: PyTree, is_in_loop: bool) -> tuple[PyTree, int]:
    """Unroll any jaxprs in a parameter. Also return the most copies of one of their operations."""
    if type(value) is tuple:
        results = [_unroll_parameter(item, is_in_loop) for item in value]
        return tuple(x for x, _ in results), max((count for _, count in results), default=1)
    if not hasattr(value, "eqns"):
        return value, 1
    jaxpr = compat.get_open_jaxpr(value)
    results = [_unroll_equation(eqn, is_in_loop) for eqn in jaxpr.eqns]
    unrolled = jaxpr.replace(eqns=[eqn for eqn, _ in results])
    copy_count = max((count for _, count in results), default=1)
    return unrolled if jaxpr is value else value.replace(jaxpr=unrolled), copy_count


def _unroll_equation(eqn: Equation, is_in_loop: bool) -> tuple[Equation, int]:
    if not compat.list_inner_jaxprs(eqn):
        return eqn, 1
    is_loop = eqn.primitive.name in ("scan", "while")
    results = {key: _unroll_parameter(x, is_in_loop or is_loop) for key, x in eqn.params.items()}
    params = {key: x for key, (x, _) in results.items()}
    copy_count = max(count for _, count in results.values())
    if is_in_loop and eqn.primitive.name == "scan":
        params["unroll"] = max(params["length"], 1)
        copy_count *= params["unroll"]
    return eqn.replace(params=params), copy_count


def unroll_inner_scans(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Unroll all scans that are nested in another loop, or none if the result is too large."""
    unrolled, copy_count = _unroll_parameter(jaxpr, is_in_loop=False)
    return unrolled if copy_count <= _MAX_COPIES else jaxpr
