"""Find the outputs of a function that are angles, by abstract interpretation of its jaxpr.

Each entry of each variable has a period: the size of its jump at a branch cut, or 0 if it has none.
`atan2` and `rem` introduce periods, offsets and indexing keep them, constant factors scale them,
and all other primitives clear them. An angle is an output whose period is 2 pi.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxlds.backend import compat
from jaxlds.linalg.angles import PERIOD, Indices

if TYPE_CHECKING:
    from jaxlds.backend.jax_types import Atom, ClosedJaxpr, Equation, Jaxpr
else:  # These protocols do not support `isinstance`, which run-time type checkers need.
    Atom = ClosedJaxpr = Equation = Jaxpr = object

_Periods: TypeAlias = float | np.ndarray  # It broadcasts to the shape of its variable.

_PERIOD_RTOL = 1e-4  # It accepts a 2 pi that is written with five digits.

# Primitives that only rearrange their floating-point operands. Integer operands are indices.
_REARRANGING_PRIMITIVES = frozenset(
    """broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev
    scatter slice split squeeze stack tile transpose unstack""".split()  # noqa: SIM905
)
_IDENTITY_PRIMITIVES = frozenset(
    """convert_element_type copy device_put name optimization_barrier pvary reshard
    sharding_constraint stop_gradient""".split()  # noqa: SIM905
)


class _AbstractValue(NamedTuple):
    """What is known of a variable: its periods and, if it is constant, how to compute it."""

    periods: _Periods
    get_constant: Callable[[], object] | None = None  # Lazy, because few constants are needed.


def find_angle_indices(
    closed_jaxpr: ClosedJaxpr, state_position: int, state_angle_indices: Indices
) -> Indices:
    """Find the entries of a function's only result that are angles.

    Args:
        closed_jaxpr: The traced function.
        state_position: The index of the state among its flattened arguments.
        state_angle_indices: The entries of the state that are angles.
    """
    if not state_angle_indices and not _has_branch_cut(closed_jaxpr.jaxpr):
        return ()
    arguments = [_AbstractValue(0.0)] * len(closed_jaxpr.in_avals)
    state_indices = np.arange(closed_jaxpr.in_avals[state_position].size)
    arguments[state_position] = _AbstractValue(PERIOD * np.isin(state_indices, state_angle_indices))
    (result,) = _interpret_jaxpr(closed_jaxpr, arguments)
    is_angle = np.broadcast_to(_is_angle(result.periods), closed_jaxpr.out_avals[0].shape)
    return tuple(np.flatnonzero(is_angle).tolist())


def _has_branch_cut(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name in ("atan2", "rem")
        or any(map(_has_branch_cut, compat.list_inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def _get_open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)  # type: ignore[arg-type]


def _interpret_jaxpr(
    body: Jaxpr | ClosedJaxpr, arguments: Sequence[_AbstractValue]
) -> list[_AbstractValue]:
    jaxpr, constants = _get_open_jaxpr(body), getattr(body, "consts", ())
    environment = dict(zip(jaxpr.constvars, map(_wrap_constant, constants), strict=True))
    environment |= dict(zip(jaxpr.invars, arguments, strict=True))

    def read_value(atom: Atom) -> _AbstractValue:
        return _wrap_constant(atom.val) if compat.is_literal(atom) else environment[atom]

    for equation in jaxpr.eqns:
        results = _interpret_equation(equation, [read_value(atom) for atom in equation.invars])
        environment.update(zip(equation.outvars, results, strict=True))
    return [read_value(atom) for atom in jaxpr.outvars]


def _interpret_equation(
    equation: Equation, operands: Sequence[_AbstractValue]
) -> list[_AbstractValue]:
    candidates = [equation.params.get(key) for key in ("jaxpr", "call_jaxpr", "body_jaxpr")]
    bodies = equation.params.get("branches") or [body for body in candidates if body is not None]
    # The bodies of the excluded primitives take elements or shards, not the operands themselves.
    if bodies and equation.primitive.name not in ("reduce", "pallas_call", "shard_map"):
        return _interpret_call(equation, bodies, operands)
    result_indices = range(len(equation.outvars))
    getters = [operand.get_constant for operand in operands if operand.get_constant]
    if len(getters) == len(operands) and not equation.effects:
        evaluate = functools.cache(lambda: _evaluate_equation(equation, [get() for get in getters]))
        return [
            _AbstractValue(0.0, functools.partial(lambda index: evaluate()[index], index))
            for index in result_indices
        ]
    periods = _propagate_periods(equation, operands)
    return [_AbstractValue(periods[index] if periods else 0.0) for index in result_indices]


def _interpret_call(
    equation: Equation, bodies: Sequence[Jaxpr | ClosedJaxpr], operands: Sequence[_AbstractValue]
) -> list[_AbstractValue]:
    """Interpret a call, all branches of a `cond`, or the first iteration of a loop."""
    parameters = _get_open_jaxpr(bodies[0]).invars
    # The extra leading operands are a branch index, or the constants of a loop's condition.
    arguments = list(operands[len(operands) - len(parameters) :])
    if equation.primitive.name in ("scan", "while"):
        # A scanned operand has an extra leading axis. Keep the periods that all its rows share.
        arguments = [
            _AbstractValue(
                _merge_periods(np.asarray(periods))
                if np.ndim(periods) > parameter.aval.ndim
                else periods
            )
            for parameter, (periods, _) in zip(parameters, arguments, strict=True)
        ]
    results = [_interpret_jaxpr(body, arguments) for body in bodies]
    if equation.primitive.name in ("scan", "while", "cond"):
        return [
            _AbstractValue(_merge_branches(branches)) for branches in zip(*results, strict=True)
        ]
    return results[0]


def _propagate_periods(
    equation: Equation, operands: Sequence[_AbstractValue]
) -> list[_Periods] | None:
    """Return the periods of an equation's results; None if they have none."""
    name = equation.primitive.name
    if not all(map(_is_float, equation.outvars)):
        return None
    if name in ("atan2", "rem"):
        return [PERIOD if name == "atan2" else _get_magnitude(operands[1])]
    if not any(np.any(operand.periods) for operand in operands):
        return None
    if name == "neg" or name in _IDENTITY_PRIMITIVES:
        return [operand.periods for operand in operands]
    if name in ("add", "sub", "add_any"):
        return [_add_periods(operands[0].periods, operands[1].periods)]
    if name == "mul":
        left, right = operands
        return [left.periods * _get_magnitude(right) + right.periods * _get_magnitude(left)]
    if name == "div":
        numerator, denominator = operands
        divisor = _get_magnitude(denominator)
        return [numerator.periods / np.where(divisor, divisor, np.inf)]
    if name == "select_n":
        predicate, *cases = operands
        if predicate.get_constant is None:
            return [_merge_branches(cases)]
        choices = np.asarray(predicate.get_constant(), int)
        return [np.choose(choices, [case.periods for case in cases])]
    if name in ("scatter-add", "scatter-sub"):
        (added,) = _rearrange_periods(equation, [_AbstractValue(0.0), *operands[1:]])
        return [_add_periods(operands[0].periods, np.abs(added))]
    return _rearrange_periods(equation, operands) if name in _REARRANGING_PRIMITIVES else None


def _rearrange_periods(equation: Equation, operands: Sequence[_AbstractValue]) -> list[_Periods]:
    """Apply the primitive to the periods of its floating-point operands.

    If an index is not constant, try each of its values, and keep the periods that all share.
    """
    pairs = list(zip(equation.invars, operands, strict=True))
    has_unknown_index = any(
        not _is_float(variable) and operand.get_constant is None for variable, operand in pairs
    )
    index_count = max(equation.invars[0].aval.shape, default=1) if has_unknown_index else 1
    periods_by_index = []
    for index in range(index_count):
        arrays = [_build_operand(variable, operand, index) for variable, operand in pairs]
        results = _evaluate_equation(equation, arrays)
        periods_by_index.append([np.nan_to_num(np.asarray(result, float)) for result in results])
    return [_merge_periods(alternatives) for alternatives in zip(*periods_by_index, strict=True)]


def _build_operand(variable: Atom, value: _AbstractValue, unknown_index: int) -> np.ndarray:
    """Return the periods of a floating-point operand, or the value of an index."""
    content: object = value.periods
    if not _is_float(variable):
        content = value.get_constant() if value.get_constant else unknown_index
    return np.broadcast_to(np.asarray(content, variable.aval.dtype), variable.aval.shape)


def _evaluate_equation(equation: Equation, operands: Sequence[object]) -> list[object]:
    """Evaluate one equation eagerly on one device, even while a function is being traced."""
    if equation.primitive.name in ("pvary", "reshard", "sharding_constraint"):
        return list(operands)
    params = {
        name: None if name.endswith("sharding") else value
        for name, value in equation.params.items()
    }
    bind = equation.primitive.bind  # type: ignore[attr-defined]
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        results = bind(*map(jnp.asarray, operands), **params)
    return list(results) if equation.primitive.multiple_results else [results]


def _wrap_constant(constant: object) -> _AbstractValue:
    return _AbstractValue(0.0, None if isinstance(constant, jax.core.Tracer) else lambda: constant)


def _get_magnitude(value: _AbstractValue) -> _Periods:
    """Return the absolute value of a constant. Other values give 0, which clears a period."""
    return abs(np.asarray(value.get_constant(), float)) if value.get_constant else 0.0


def _is_float(variable: Atom) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.floating)


def _is_angle(periods: _Periods) -> NDArray[np.bool_] | np.bool_:
    return np.isclose(periods, PERIOD, rtol=_PERIOD_RTOL)


def _add_periods(first: _Periods, second: _Periods) -> _Periods:
    """Return the periods of a sum, which is an angle if either term is."""
    return np.where(_is_angle(first) | _is_angle(second), PERIOD, np.maximum(first, second))


def _merge_periods(alternatives: Iterable[_Periods]) -> _Periods:
    """Return the periods on which all `alternatives` agree, and 0 elsewhere."""
    return functools.reduce(
        lambda a, b: np.where(np.isclose(a, b, rtol=_PERIOD_RTOL), a, 0), alternatives
    )


def _merge_branches(branches: Sequence[_AbstractValue]) -> _Periods:
    """Merge the periods of the branches that are not constant.

    A constant, such as the 0 in `where(distance > 0, bearing, 0)`, is compatible with any period.
    """
    periods = [branch.periods for branch in branches if branch.get_constant is None]
    return _merge_periods(periods or [0.0])
