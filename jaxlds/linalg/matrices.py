"""Matrix operations on arrays whose matrix axes come first, followed by any batch axes.

Regimes and particles are such batch axes. They broadcast, and all operands have equally many.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Shaped

from jaxlds import backend
from jaxlds.typing import Array, HostArray, IntScalar


def _add_batch_axes(values: HostArray, batch_rank: int) -> HostArray:
    return values.reshape(values.shape + (1,) * batch_rank)


def create_constant(values: HostArray, like: Array) -> Array:
    """Broadcast `values` to `values.shape + like.shape`, with the dtype of `like`."""
    constant = jnp.asarray(_add_batch_axes(values, like.ndim), like.dtype)
    return jnp.broadcast_to(constant, values.shape + like.shape)


def get_slice(array: Array, index: IntScalar, axis: int = 0) -> Array:
    """Index `array` along `axis`. The traced `index` must not be negative."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def set_row(array: Array, row: Array, index: IntScalar) -> Array:
    """Return `array.at[index].set(row)`. The traced `index` must not be negative."""
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def transpose(matrix: Shaped[Array, "i j *batch"]) -> Shaped[Array, "j i *batch"]:
    """Swap the two matrix axes."""
    return matrix.swapaxes(0, 1)


def outer(u: Float[Array, "i ..."], v: Float[Array, "j ..."]) -> Float[Array, "i j ..."]:
    """Compute the outer product u v'."""
    return u[:, None] * v[None]


def get_diagonal(matrix: Float[Array, "i j *batch"]) -> Float[Array, "i *batch"]:
    """Return the diagonal, as a strided slice."""
    return matrix.reshape(-1, *matrix.shape[2:])[:: matrix.shape[1] + 1][: len(matrix)]


def create_diagonal(vector: Float[Array, "i *batch"]) -> Float[Array, "i i *batch"]:
    """Create the diagonal matrix with the entries of `vector`."""
    is_diagonal = _add_batch_axes(np.eye(len(vector), dtype=bool), vector.ndim - 1)
    return jnp.where(is_diagonal, vector[None], 0)


def vecmat(coefficients: Float[Array, "#i ..."], rows: Float[Array, "#i ..."]) -> Array:
    """Compute `coefficients @ rows`, where `rows` is a vector or a matrix."""
    column_axes = tuple(range(1, 1 + rows.ndim - coefficients.ndim))
    return (jnp.expand_dims(coefficients, column_axes) * rows).sum(0)


def matvec(matrix: Float[Array, "i j ..."], vector: Float[Array, "j ..."]) -> Float[Array, "i ..."]:
    """Compute `matrix @ vector`."""
    return (matrix * vector[None]).sum(1)


def matmul(a: Float[Array, "i j ..."], b: Float[Array, "j k ..."]) -> Float[Array, "i k ..."]:
    """Compute `a @ b`."""
    return a @ b if a.ndim == b.ndim == 2 else (a[:, :, None] * b[None]).sum(1)


def transposed_matmul(
    a: Float[Array, "j i ..."], b: Float[Array, "j k ..."]
) -> Float[Array, "i k ..."]:
    """Compute `a.T @ b`."""
    return matmul(transpose(a), b)


def mirror_upper(matrix: Float[Array, "i i *batch"]) -> Float[Array, "i i *batch"]:
    """Copy the upper triangle to the lower one, which the compiler then need not compute."""
    is_lower = _add_batch_axes(np.tri(len(matrix), k=-1, dtype=bool), matrix.ndim - 2)
    return jnp.where(is_lower, transpose(matrix), matrix)


def assume_unit_upper(matrix: Float[Array, "i i *batch"]) -> Float[Array, "i i *batch"]:
    """Replace the zeros and ones of a unit upper triangular `matrix` by foldable constants."""
    size, batch_rank = len(matrix), matrix.ndim - 2
    identity = _add_batch_axes(np.eye(size, dtype=matrix.dtype), batch_rank)
    return jnp.where(_add_batch_axes(np.tri(size, dtype=bool), batch_rank), identity, matrix)


def zero_below(values: Float[Array, "..."], bound: Array | float) -> Float[Array, "..."]:
    """Zero the entries whose absolute value is below `bound`, except compile-time constants."""
    return jnp.where((abs(values) < bound) & ~backend.is_constant(values), 0, values)
