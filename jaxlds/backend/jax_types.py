"""Protocols for the parts of JAX's intermediate representation that the back end reads.

JAX's classes differ between the supported versions, and they type `aval` as an abstract value
without a shape. In a kernel every value is an array.
"""

from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxlds.typing import Array, PyTree, Shape

MlirValue: TypeAlias = object  # The lowering rules only pass these values on to JAX.


class Shaped(Protocol):
    """An array, an abstract value or a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class TreeDef(Protocol):
    """The structure of a pytree."""

    @property
    def num_leaves(self) -> int: ...

    def unflatten(self, leaves: Iterable[object], /) -> PyTree: ...


class Atom(Protocol):
    """A variable or a literal. Only a variable is hashable, and only a literal has `val`."""

    aval: ShapedArray
    val: ArrayLike


class Primitive(Protocol):
    name: str
    multiple_results: bool


class Equation(Protocol):
    """`outvars = primitive(*invars, **params)`."""

    primitive: Primitive
    invars: list[Atom]
    outvars: list[Atom]
    params: dict[str, Any]
    effects: Set[object]

    def replace(self, **fields: object) -> Self: ...


class Jaxpr(Hashable, Protocol):
    """A function from `constvars` and `invars` to `outvars`."""

    constvars: list[Atom]
    invars: list[Atom]
    outvars: list[Atom]
    eqns: list[Equation]
    effects: Set[object]

    def replace(self, **fields: object) -> Self: ...


class ClosedJaxpr(Hashable, Protocol):
    """A jaxpr with the values of its `constvars`."""

    jaxpr: Jaxpr
    consts: list[Array]
    eqns: list[Equation]
    effects: Set[object]

    @property
    def in_avals(self) -> list[ShapedArray]: ...

    @property
    def out_avals(self) -> list[ShapedArray]: ...


class LoweringContext(Protocol):
    """The first argument of an MLIR lowering rule."""

    avals_in: Sequence[ShapedArray]
    module_context: Any

    def replace(self, **fields: object) -> Self: ...
