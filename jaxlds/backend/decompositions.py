"""Primitives that are lowered as JAX functions of simpler ones."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlds.backend import compat
from jaxlds.backend.jax_types import ClosedJaxpr


def _compute_cumulative(
    function: Callable[..., Array], x: Array, axis: int, reverse: bool
) -> Array:
    rows = jnp.moveaxis(lax.rev(x, (axis,)) if reverse else x, axis, 0)
    later_totals = lax.scan(lambda total, row: (function(total, row),) * 2, rows[0], rows[1:])[1]
    totals = jnp.moveaxis(jnp.concatenate([rows[:1], later_totals]), 0, axis)
    return lax.rev(totals, (axis,)) if reverse else totals


def _find_extreme_index(
    reduce: Callable[..., Array], x: Array, axes: Sequence[int], index_dtype: np.dtype
) -> Array:
    is_extreme = (x == reduce(x, axes, keepdims=True)) | (x != x)
    indices = lax.broadcasted_iota(index_dtype, x.shape, axes[0])
    return lax.select(is_extreme, indices, lax.full_like(indices, x.shape[axes[0]])).min(axes)


def _tile(x: Array, reps: tuple[int, ...]) -> Array:
    pairs = list(zip(reps, x.shape, strict=True))
    repeated = lax.broadcast_in_dim(x, sum(pairs, ()), range(1, 2 * x.ndim, 2))
    return repeated.reshape([math.prod(pair) for pair in pairs])


def _run_nested_kernel(
    *operands: Array, jaxpr: ClosedJaxpr, count: int, **_: object
) -> list[Array]:
    def run_sequence(_: None, rows: list[Array | None]) -> tuple[None, list[Array]]:
        pairs = zip(operands, rows, strict=True)
        return None, compat.jaxpr_as_fun(jaxpr)(*(x[0] if y is None else y for x, y in pairs))

    if count == 1:
        return [x[None] for x in run_sequence(None, [None] * len(operands))[1]]
    return lax.scan(run_sequence, None, [x if len(x) > 1 else None for x in operands], count)[1]


def _get_platform_index(platforms: Sequence[Sequence[str] | None]) -> np.int32:
    if any(set(names or ()) & {"cpu", "cuda"} for names in platforms):
        raise NotImplementedError("platform_dependent")
    return np.int32(len(platforms) - 1)


FUNCTIONS: dict[str, Callable[..., ArrayLike | list[Array]]] = {
    "argmax": functools.partial(_find_extreme_index, jnp.max),
    "argmin": functools.partial(_find_extreme_index, jnp.min),
    "cummax": functools.partial(_compute_cumulative, lax.max),
    "cummin": functools.partial(_compute_cumulative, lax.min),
    "cumprod": functools.partial(_compute_cumulative, lax.mul),
    "cumsum": functools.partial(_compute_cumulative, lax.add),
    "jaxlds_kernel": _run_nested_kernel,
    "platform_index": _get_platform_index,
    "tile": _tile,
}
