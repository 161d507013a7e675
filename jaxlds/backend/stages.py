"""Split a function by how often its values change, so that none is recomputed needlessly."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
from jax import Array

from jaxlds.backend import compat, tracing
from jaxlds.backend.jax_types import Atom, ClosedJaxpr, Equation, Jaxpr
from jaxlds.typing import PyTree

# These primitives cost nothing inside their consumer, so they are repeated instead of stored.
_VIEWS = {"broadcast_in_dim", "reshape", "slice", "squeeze"}


class Part(NamedTuple):
    """A subset of the equations. `evaluate` takes the values of the variables `inputs`."""

    inputs: list[Atom]
    evaluate: Callable[[dict[Atom, Array]], list[Array]]


def _is_variable(x: Atom) -> bool:
    return not compat.is_literal(x)


def _create_jaxpr(
    template: Jaxpr, inputs: Sequence[Atom], outputs: Sequence[Atom], eqns: list[Equation]
) -> Jaxpr:
    return template.replace(constvars=[], invars=list(inputs), outvars=list(outputs), eqns=eqns)


class StagedJaxpr:
    """The jaxpr of `function(*args)`, with an integer level for each variable.

    `levels` gives the level of each leaf of `args`, and constants have level 0. The results of an
    equation have the highest level of its operands.
    """

    def __init__(
        self, function: Callable[..., PyTree], args: Sequence[PyTree], levels: Sequence[int]
    ):
        closed, self.shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        self._jaxpr = cast(Jaxpr, closed.jaxpr)
        if (
            compat.HAS_JAX_INTERNALS
        ):  # It also removes the unused results of inner loops and branches.
            self._jaxpr, _ = compat.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), True)
        self.inputs, self.outputs = list(self._jaxpr.invars), list(self._jaxpr.outvars)
        self.constants = dict(zip(self._jaxpr.constvars, closed.consts, strict=True))
        self._levels = dict(zip(self.inputs, levels, strict=True))
        for eqn in self._jaxpr.eqns:
            level = max(map(self.get_level, eqn.invars), default=0)
            self._levels |= dict.fromkeys(eqn.outvars, level)

    def get_level(self, variable: Atom) -> int:
        return self._levels.get(variable, 0) if _is_variable(variable) else 0

    def extract_equations(self, outputs: Sequence[Atom], level: int) -> Part:
        """Extract the equations of `level` that compute `outputs` from lower-level variables."""
        needed, eqns = dict.fromkeys(filter(_is_variable, outputs)), []
        for eqn in reversed(self._jaxpr.eqns):
            is_included = self.get_level(eqn.outvars[0]) == level or eqn.primitive.name in _VIEWS
            if is_included and any(x in needed for x in eqn.outvars):
                eqns.append(eqn)
                for x in eqn.outvars:
                    needed.pop(x, None)
                needed |= dict.fromkeys(filter(_is_variable, eqn.invars))
        inputs = list(needed)
        jaxpr = _create_jaxpr(self._jaxpr, inputs, outputs, eqns[::-1])
        return Part(inputs, lambda values: compat.eval_jaxpr(jaxpr, [], *map(values.get, inputs)))


@functools.lru_cache(maxsize=256)
def split_shared_loops(
    closed: ClosedJaxpr, is_batched: tuple[bool, ...]
) -> tuple[ClosedJaxpr, ClosedJaxpr] | None:
    """Separate the `while_loop`s that read only shared operands, if there are any.

    The first jaxpr maps the shared operands to the loops' results. The second maps all operands,
    and then those results, to the outputs of `closed`.
    """
    jaxpr = closed.jaxpr
    batched, loops = set(itertools.compress(jaxpr.invars, is_batched)), []
    for eqn in jaxpr.eqns:
        if any(_is_variable(x) and x in batched for x in eqn.invars):
            batched.update(eqn.outvars)
        elif eqn.primitive.name == "while":
            loops.append(eqn)
    if not loops:
        return None

    def close_jaxpr(inputs: list[Atom], outputs: list[Atom], eqns: list[Equation]) -> ClosedJaxpr:
        open_jaxpr = jaxpr.replace(invars=list(inputs), outvars=list(outputs), eqns=eqns)
        return compat.create_closed_jaxpr(open_jaxpr, closed.consts)

    other_eqns = [eqn for eqn in jaxpr.eqns if all(eqn is not x for x in loops)]
    results = [x for eqn in loops for x in eqn.outvars]
    batched_jaxpr = close_jaxpr([*jaxpr.invars, *results], jaxpr.outvars, other_eqns)
    is_read = tracing.remove_dead_code(batched_jaxpr, (True,) * len(jaxpr.outvars))[1]
    results = list(itertools.compress(results, is_read[len(jaxpr.invars) :]))
    batched_jaxpr = close_jaxpr([*jaxpr.invars, *results], jaxpr.outvars, other_eqns)
    shared_eqns = [eqn for eqn in jaxpr.eqns if batched.isdisjoint(eqn.outvars)]
    return close_jaxpr(
        [x for x in jaxpr.invars if x not in batched], results, shared_eqns
    ), batched_jaxpr
