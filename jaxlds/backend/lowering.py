"""Translate a jaxpr to a scalar program, with one rule for each primitive."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlds.backend import (
    analysis,
    compat,
    control_flow,
    decompositions,
    elementwise,
    indexing,
    intrinsics,
    reductions,
    tracing,
)
from jaxlds.backend.arrays import Array, ArrayBuilder, Rule, Schedule, UnrollLimits
from jaxlds.backend.jax_types import Atom, ClosedJaxpr, Equation, Jaxpr, Shaped
from jaxlds.backend.scalar_ir import Buffer, ProgramTooLargeError, Region

_DTYPES = {np.dtype(x) for x in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()}  # noqa: SIM905
_IDENTITIES = """copy copy_p jaxlds_limit_steps jaxlds_private jaxlds_retype
    jaxlds_straight_through mesh_cast name optimization_barrier pvary reshard sharding_constraint
    stage stop_gradient""".split()  # noqa: SIM905
_CALLS = (
    "checkpoint",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "eval_jaxpr",
    "jit",
    "remat2",
)
_MAX_REPEATED_COST = 4  # Operations for each element that are cheaper to repeat than to store.
_COLD_LIMITS = UnrollLimits(16, 16)
# The schedules for one sequence per SIMD lane or thread, from the most to the least unrolled.
SCHEDULES = (
    Schedule(UnrollLimits(300, 16), _COLD_LIMITS, 25_000),
    Schedule(UnrollLimits(64, 16), _COLD_LIMITS, 25_000),
    Schedule(_COLD_LIMITS, _COLD_LIMITS, 40_000),
    Schedule(UnrollLimits(4, 4), UnrollLimits(4, 4), np.inf),
)


class Program(NamedTuple):
    """A scalar program, with the buffers of its operands and results."""

    root: Region
    inputs: list[Buffer]  # For the operands of the jaxpr, and then for `constants`.
    outputs: list[Buffer]
    constants: list[np.ndarray]

    def find_batched(self, is_operand_batched: Sequence[bool]) -> list[bool]:
        """Return, for each input and then each output, whether it has a row for each sequence."""
        return [*is_operand_batched, *[False] * len(self.constants), *[True] * len(self.outputs)]


@functools.lru_cache(maxsize=1024)
def _analyse_uses(jaxpr: Jaxpr) -> tuple[Counter[Atom], list[list[Atom]]]:
    """Count the uses of each variable, and list the variables that each equation uses last."""
    counts = Counter(x for x in jaxpr.outvars if not compat.is_literal(x))
    last_uses = []
    for eqn in reversed(jaxpr.eqns):
        if any(x.aval.dtype not in _DTYPES for x in eqn.outvars):
            raise NotImplementedError(
                f"{eqn.primitive.name} with the dtype {eqn.outvars[0].aval.dtype}"
            )
        variables = [x for x in eqn.invars if not compat.is_literal(x)]
        last_uses.append([x for x in dict.fromkeys(variables) if x not in counts])
        counts.update(variables)
    return counts, last_uses[::-1]


def _find_mutable_operands(eqn: Equation) -> Sequence[Atom]:
    """Find the operands that the rule for `eqn` updates in place if they are donated."""
    name = eqn.primitive.name
    if name == "scan":
        const_count, carry_count = compat.count_scan_operands(eqn)
        return eqn.invars[const_count : const_count + carry_count]
    if name in _CALLS:
        callee = compat.get_open_jaxpr(_get_callee(eqn))
        return [eqn.invars[i] for i in _find_mutated_inputs(callee)]
    if name == "while":
        return eqn.invars[len(eqn.invars) - len(eqn.outvars) :]
    return eqn.invars[:1] if name == "dynamic_update_slice" or name in indexing.SCATTERS else ()


def _get_callee(eqn: Equation) -> Jaxpr | ClosedJaxpr:
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


@functools.lru_cache(maxsize=1024)
def _find_mutated_inputs(jaxpr: Jaxpr) -> list[int]:
    mutated = {id(x) for eqn in jaxpr.eqns for x in _find_mutable_operands(eqn)}
    return [i for i, x in enumerate(jaxpr.invars) if id(x) in mutated]


def _donate_buffer(builder: ArrayBuilder, values: dict[Atom, Array], variable: Atom) -> None:
    """Let `variable` be overwritten, after copying the smaller values that still read it."""
    x = values[variable]
    readers = [key for key, y in values.items() if key is not variable and x.storage in y.sources]
    if all(math.prod(values[key].shape) < math.prod(x.shape) for key in readers):
        values.update({key: builder.snapshot(values[key]) for key in readers})
        values[variable] = dataclasses.replace(x, is_donated=True)


def lower_jaxpr(
    builder: ArrayBuilder,
    closed: Jaxpr | ClosedJaxpr,
    operands: Sequence[Array],
    targets: Sequence[Array | None] = (),
) -> list[Array]:
    """Lower the equations in order. A result may be computed directly in its entry of `targets`."""
    jaxpr, values = compat.get_open_jaxpr(closed), dict[Atom, Array]()
    (use_counts, last_uses), first_buffer = _analyse_uses(jaxpr), len(builder.buffers)
    donated = {x.storage for x in operands if x.is_donated}
    pairs = zip(jaxpr.outvars, targets, strict=False)
    destinations = {x: y for x, y in pairs if y and not compat.is_literal(x)}

    def bind(variable: Atom, x: Array) -> None:
        if builder.limits.allow(x.shape):
            values[variable] = builder.unroll(x)
        elif x.cost * (use_counts[variable] - 1) > _MAX_REPEATED_COST:
            values[variable] = builder.copy(x, destinations.get(variable))
        else:
            values[variable] = dataclasses.replace(x, is_donated=False) if x.is_donated else x

    def read(x: Atom) -> Array:
        if compat.is_literal(x):
            return builder.from_constant(np.asarray(x.val, x.aval.dtype))
        return values[x]

    def is_owned(buffer: Buffer | None) -> bool:
        return buffer is not None and (
            buffer in donated or buffer in builder.buffers[first_buffer:]
        )

    consts = [builder.from_constant(_to_numpy(x)) for x in getattr(closed, "consts", ())]
    for variable, x in zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True):
        if use_counts[variable]:
            bind(variable, x)
    for eqn, last_used in zip(jaxpr.eqns, last_uses, strict=True):
        for atom in _find_mutable_operands(eqn):
            if atom in last_used and eqn.invars.count(atom) == 1 and is_owned(values[atom].storage):
                _donate_buffer(builder, values, atom)
        results = _lower_equation(builder, eqn, [read(x) for x in eqn.invars], destinations)
        for variable in last_used:
            del values[variable]
        for variable, x in zip(eqn.outvars, results, strict=True):
            if use_counts[variable]:
                bind(variable, x)
    return [read(x) for x in jaxpr.outvars]


def _to_numpy(x: Shaped) -> np.ndarray:
    if x.dtype not in _DTYPES:
        raise NotImplementedError(f"a constant with the dtype {x.dtype}")
    return np.asarray(x)


_ARRAY_RULES: dict[str, Rule] = elementwise.RULES | indexing.RULES | reductions.RULES


def has_rule(eqn: Equation) -> bool:
    """Whether the primitive and the dtypes of `eqn` are supported. Inner jaxprs are not checked."""
    name = eqn.primitive.name
    tables = _ARRAY_RULES, control_flow.RULES, decompositions.FUNCTIONS, _IDENTITIES, _CALLS
    has_dtypes = all(x.aval.dtype in _DTYPES for x in (*eqn.invars, *eqn.outvars))
    return has_dtypes and any(name in table for table in tables)


def _lower_equation(
    builder: ArrayBuilder, eqn: Equation, operands: list[Array], targets: dict[Atom, Array]
) -> list[Array]:
    name = eqn.primitive.name
    if name in _ARRAY_RULES:
        results = _ARRAY_RULES[name](builder, eqn, *operands)
        return [results] if isinstance(results, Array) else results
    if name in control_flow.RULES:
        options = {"targets": targets} if name == "scan" else {}
        return control_flow.RULES[name](lower_jaxpr, builder, eqn, *operands, **options)
    if name in _IDENTITIES:
        return operands[: len(eqn.outvars)]
    if name in _CALLS:
        callee = _get_callee(eqn)
    elif name in decompositions.FUNCTIONS:
        callee = _trace_decomposition(name, tracing.get_shapes(operands), *eqn.params.items())
    else:
        raise NotImplementedError(f"the primitive {name}")
    previous = builder.context
    if name == "jaxlds_kernel" and eqn.params["count"] > 1:
        builder.context = "top"  # One copy of its code, in a loop over its batch.
    results = lower_jaxpr(builder, callee, operands, [targets.get(x) for x in eqn.outvars])
    builder.context = previous
    return results


@functools.lru_cache(maxsize=256)
def _trace_decomposition(
    name: str, shapes: tuple[Shaped, ...], *params: tuple[str, Hashable]
) -> ClosedJaxpr:
    function = functools.partial(decompositions.FUNCTIONS[name], **dict(params))
    return tracing.trace_function(function, shapes, enable_x64=True)[0]


def _build_program(jaxpr: ClosedJaxpr, schedule: Schedule) -> Program:
    if any(x.dtype not in _DTYPES for x in jaxpr.in_avals):
        raise NotImplementedError("an operand of an unsupported dtype")
    builder = ArrayBuilder(schedule)
    inputs = [builder.allocate_array(x.shape, x.dtype, "input") for x in jaxpr.in_avals]
    outputs = [builder.allocate_array(x.shape, x.dtype, "output") for x in jaxpr.out_avals]
    with np.errstate(all="ignore"):  # Folded constants overflow as they would at run time.
        for x, target in zip(lower_jaxpr(builder, jaxpr, inputs, outputs), outputs, strict=True):
            if x.storage is not target.storage:
                builder.copy(x, target)
    buffers = builder.buffers[: len(inputs) + len(outputs)]
    analysis.remove_dead_code(builder.root, buffers[len(inputs) :])
    constants = {x: values for x, values in builder.constant_inputs.items() if x.is_live}
    return Program(
        builder.root,
        [*buffers[: len(inputs)], *constants],
        buffers[len(inputs) :],
        list(constants.values()),
    )


def lower_program(jaxpr: ClosedJaxpr, schedules: Sequence[Schedule]) -> Program:
    """Lower with the first of `schedules` whose code is small enough.

    Raises:
        NotImplementedError: If `jaxpr` has a primitive or a dtype without a rule.
    """
    try:
        return _build_program(jaxpr, schedules[0])
    except ProgramTooLargeError:
        return lower_program(jaxpr, schedules[1:])


def _walk_equations(jaxpr: Jaxpr, is_in_loop: bool) -> Iterator[tuple[bool, Equation]]:
    for eqn in jaxpr.eqns:
        yield is_in_loop, eqn
        for inner in compat.list_inner_jaxprs(eqn):
            yield from _walk_equations(inner, is_in_loop or eqn.primitive.name in ("scan", "while"))


def measure_step_size(jaxpr: ClosedJaxpr) -> int:
    """Return the size of the largest arithmetic operand in a loop, or anywhere if none is in one.

    The result is 0 for a kernel that contains `intrinsics.mark_sparse`, so that it is unrolled.
    """
    sizes = [(False, 0)]
    for is_in_loop, eqn in _walk_equations(jaxpr.jaxpr, False):
        if eqn.params.get("name") == intrinsics.SPARSE_MARK:
            return 0
        if eqn.primitive.name in elementwise.RULES or eqn.primitive.name in reductions.RULES:
            sizes += [(is_in_loop, x.aval.size) for x in eqn.invars]
    return int(max(sizes)[1])


def find_float_size(jaxpr: ClosedJaxpr) -> int:
    """Return the size in bytes of the widest floating-point type in which `jaxpr` computes."""
    avals = (x.aval for eqn in jaxpr.jaxpr.eqns for x in eqn.outvars)
    return 8 if any(x.dtype == np.float64 for x in avals) else 4
