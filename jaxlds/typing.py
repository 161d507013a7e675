"""Type aliases that every layer shares.

Array annotations give shapes through jaxtyping, with these names for the axes:

    N  sequences in a batch    n  states      K  regimes of the Markov chain
    T  time steps              m  channels    R  joint regimes: the chain's and all mixtures'
    P  particles               k  inputs      p  free parameters
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

if TYPE_CHECKING:
    Array: TypeAlias = jax.Array
else:  # Traced code receives its constants, and the operands of an eager call, as NumPy arrays.
    Array = jax.Array | np.ndarray | np.generic

HostArray: TypeAlias = np.ndarray
AnyArray: TypeAlias = jax.Array | np.ndarray
Scalar: TypeAlias = Float[Array, ""]
IntScalar: TypeAlias = Int[Array, ""]
BoolScalar: TypeAlias = Bool[Array, ""]
KeyArray: TypeAlias = jax.Array  # A PRNG key, typed or raw.
Shape: TypeAlias = tuple[int, ...]

# A tree whose structure depends on the model or the caller, and which the function does not read.
PyTree: TypeAlias = Any
Tree = TypeVar("Tree")  # A pytree that a function returns with its structure unchanged.
