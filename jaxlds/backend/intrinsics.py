"""Operations that an algorithm needs and `jax.numpy` lacks. Each also runs under plain XLA."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxlds.backend import batch_axis, compat
from jaxlds.backend.tracing import Result

Carry = TypeVar("Carry")
Row = TypeVar("Row")

SPARSE_MARK = "jaxlds_sparse"
_group_max_p = compat.Primitive("jaxlds_group_max")
_is_constant_p = compat.Primitive("jaxlds_is_constant")
_limit_steps_p = compat.Primitive("jaxlds_limit_steps")
_straight_through_p = compat.Primitive("jaxlds_straight_through")


def max_in_group(x: Array) -> Array:
    """Return the maximum of an integer or Boolean `x` over the sequences of a SIMD group.

    A group may be one sequence, several, or the whole batch, so no result may depend on the
    grouping beyond rounding. A branch condition or a loop bound computed from this maximum is
    uniform over the group, so the kernel skips the other branch instead of masking it.
    """
    return _group_max_p.bind(jnp.asarray(x)) if compat.HAS_JAX_INTERNALS else x


def any_in_group(x: Array) -> Array:
    """Whether any element of `x` is true in any sequence of the group. See `max_in_group`."""
    return max_in_group(jnp.any(x))


def all_in_group(x: Array) -> Array:
    """Whether all elements of `x` are true in all sequences of the group. See `max_in_group`."""
    return ~any_in_group(~jnp.asarray(x))


def is_constant(x: Array) -> Array:
    """Test which elements of `x` the compiler has folded to constants. Under XLA none is.

    Use it only to select a cheaper formula for the same result. It costs nothing at run time.
    """
    return (_is_constant_p.bind if compat.HAS_JAX_INTERNALS else _create_false)(
        lax.stop_gradient(x)
    )


def limit_steps(
    step: Callable[[Carry, Row], Result], count: Array | None
) -> Callable[[Carry, Row], Result]:
    """Wrap the `step` of a `lax.scan`, so that the scan may skip the rows from `count` on.

    No result may depend on whether it skips them, and its outputs in those rows are unspecified.
    `count` must come from `max_in_group`, or be None for no limit. The scan has no derivative.
    """
    if count is None or not compat.HAS_JAX_INTERNALS:
        return step
    return lambda carry, x: step(carry, jax.tree.map(lambda y: _limit_steps_p.bind(y, count), x))


def mark_sparse(x: Array) -> Array:
    """Return `x`, and request full unrolling: structural zeros keep the kernel's code short."""
    return checkpoint_name(x, SPARSE_MARK)


def straight_through(value: Array, formula: Array) -> Array:
    """Return `value` with the derivatives of `formula`, which equals it up to rounding.

    It is a primitive because JAX 0.10 drops a `custom_jvp` rule inside a `scan` after the first
    reverse-mode derivative, which would make second derivatives wrong.
    """
    if not compat.HAS_JAX_INTERNALS:
        return lax.stop_gradient(value) + (formula - lax.stop_gradient(formula))
    return _straight_through_p.bind(value, formula)


def _batch_group_max(operands: Sequence[Array], axes: Sequence[int]) -> tuple[Array, None]:
    return max_in_group(operands[0].max(axes[0])), None


def _batch_straight_through(
    operands: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Array, int]:
    return straight_through(*jnp.broadcast_arrays(*batch_axis.move_to_front(operands, axes))), 0


def _create_false(x: Array) -> Array:
    return lax.full_like(x, False, bool)


for _primitive in (_group_max_p, _limit_steps_p, _straight_through_p):
    _primitive.def_impl(lambda x, *_: x)
    _primitive.def_abstract_eval(lambda x, *_: x)
    compat.register_lowering(_primitive, lambda _, x, *rest: [x])
compat.batching_rules[_group_max_p] = _batch_group_max
compat.batching_rules[_limit_steps_p] = lambda operands, axes: (
    _limit_steps_p.bind(*operands),
    axes[0],
)
compat.batching_rules[_straight_through_p] = _batch_straight_through
compat.jvp_rules[_straight_through_p] = lambda primals, tangents: (
    straight_through(*primals),
    tangents[1],
)

_is_constant_p.def_impl(_create_false)
_is_constant_p.def_abstract_eval(lambda x: x.update(dtype=jax.numpy.dtype(bool), weak_type=False))
compat.register_lowering(_is_constant_p, compat.lower_fun(_create_false, False))
compat.defvectorized(_is_constant_p)
