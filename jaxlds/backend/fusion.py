"""Fuse the small operations of a function into a few kernels, and leave the others to XLA.

XLA compiles a separate loop, or GPU launch, for each operation on a small array. One step of an
optimiser has thousands of such operations.
"""

import functools
from collections import defaultdict
from collections.abc import Callable

import jax

from jaxlds.backend import closures, compat, kernel, lowering
from jaxlds.backend.jax_types import Atom, Equation, Jaxpr
from jaxlds.backend.tracing import Result
from jaxlds.typing import PyTree

_MAX_ARRAY_SIZE = 4096  # XLA has better code for larger arrays.
_MIN_EQUATION_COUNT = 20  # Fewer equations do not amortise the call of a kernel.


def _is_fusible(eqn: Equation) -> bool:
    """Whether `eqn` can be part of a kernel. A kernel cannot: it has its own schedule and batch."""
    name, avals = eqn.primitive.name, [x.aval for x in (*eqn.invars, *eqn.outvars)]
    return (
        lowering.has_rule(eqn)
        and name not in ("jaxlds_kernel", "jaxlds_dispatch", "jaxlds_group_max")
        and all(x.size <= _MAX_ARRAY_SIZE for x in avals)
        and not eqn.effects
        and all(map(_is_all_fusible, compat.list_inner_jaxprs(eqn)))
    )


@functools.lru_cache(maxsize=4096)
def _is_all_fusible(jaxpr: Jaxpr) -> bool:
    return all(map(_is_fusible, jaxpr.eqns))


def _assign_stages(jaxpr: Jaxpr) -> list[tuple[bool, list[Equation]]]:
    """Partition the equations into the fewest stages `(is_fusible, eqns)`, in execution order.

    Fusible equations run as late as possible, so that few values pass from kernel to kernel.
    """
    stages, latest = defaultdict(list), dict[int, int]()  # Stages count back from the end.
    first_effect = 0
    for eqn in reversed(jaxpr.eqns):
        stage = max(
            [latest.get(id(x), 0) for x in eqn.outvars] + [first_effect] * bool(eqn.effects) + [0]
        )
        stage += stage % 2 == _is_fusible(eqn)  # Even stages are the fusible ones.
        stages[stage].append(eqn)
        first_effect = stage if eqn.effects else first_effect
        for x in eqn.invars:
            latest[id(x)] = max(latest.get(id(x), 0), stage)
    return [(i % 2 == 0, stages[i][::-1]) for i in sorted(stages, reverse=True)]


def fuse_operations(function: Callable[..., Result], *args: PyTree) -> Result:
    """Return `function(*args)`, with each long run of small operations compiled as one kernel.

    `function` is traced on every call, and may close over traced values.
    """
    if not compat.HAS_JAX_INTERNALS:
        return function(*args)
    closed, shapes = closures.trace_leaves(function, *args)
    jaxpr, _ = compat.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    values = dict(
        zip(
            [*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *jax.tree.leaves(args)], strict=True
        )
    )
    stages = _assign_stages(jaxpr)

    def list_reads(eqns: list[Equation]) -> dict[Atom, None]:
        return {x: None for eqn in eqns for x in eqn.invars if not compat.is_literal(x)}

    reads = [list_reads(eqns) for _, eqns in stages]
    for i, (is_fusible, eqns) in enumerate(stages):
        live_variables = {x for x in jaxpr.outvars if not compat.is_literal(x)}.union(
            *reads[i + 1 :]
        )
        inputs = [x for x in reads[i] if x in values]
        outputs = [x for eqn in eqns for x in eqn.outvars if x in live_variables]
        effects = frozenset() if is_fusible else jaxpr.effects
        stage_jaxpr = jaxpr.replace(
            constvars=[], invars=inputs, outvars=outputs, eqns=eqns, effects=effects
        )
        operands = [values[x] for x in inputs]
        if is_fusible and len(eqns) >= _MIN_EQUATION_COUNT:
            results = kernel.call_jaxpr(
                compat.create_closed_jaxpr(stage_jaxpr, []),
                operands,
                jax.config.read("jax_enable_x64"),
            )
        else:
            results = compat.eval_jaxpr(stage_jaxpr, [], *operands)
        values |= dict(zip(outputs, results, strict=True))
    return jax.tree.unflatten(
        jax.tree.structure(shapes),
        compat.eval_jaxpr(
            jaxpr.replace(constvars=[], invars=list(values), eqns=[], effects=frozenset()),
            [],
            *values.values(),
        ),
    )
