"""Blocked products, elimination and substitution for larger triangular matrices.

A *panel* is a block of consecutive rows. Working by panels skips most zeros of a triangle.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds.linalg import matrices
from jaxlds.linalg.matrices import get_slice, set_row
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import UDFactor
from jaxlds.typing import Array

# Each panel compiles to separate code, so large matrices get larger panels instead of more.
_MIN_PANEL_ROWS = 10
_MAX_PANEL_COUNT = 4
# Below this size, multiplying by the zeros of a triangle costs less than assembling panels.
_MIN_PRODUCT_SIZE = 32


def _list_panels(size: int) -> Iterator[slice]:
    count = min(max(size // _MIN_PANEL_ROWS, 1), _MAX_PANEL_COUNT)
    return itertools.starmap(slice, itertools.pairwise(size * i // count for i in range(count + 1)))


def _pad_columns(panel: Float[Array, "rows _"], width: int) -> Float[Array, "rows width"]:
    padding = width - panel.shape[1]
    return jnp.pad(panel, ((0, 0), (padding, 0))) if padding else panel


def _join_panels(size: int, compute_panel: Callable[[slice], Array]) -> Float[Array, "n columns"]:
    """Stack the panels of a product. A panel may omit its first columns, which become zero."""
    if size < _MIN_PRODUCT_SIZE:
        return compute_panel(slice(0, size))
    panels = [compute_panel(rows) for rows in _list_panels(size)]
    width = panels[0].shape[1]
    return jnp.concatenate([_pad_columns(panel, width) for panel in panels])


def multiply_upper(
    upper: Float[Array, "n n"], matrix: Float[Array, "n columns"], is_matrix_upper: bool = False
) -> Float[Array, "n columns"]:
    """Compute `upper @ matrix`, for an upper triangular `upper`."""

    def compute_panel(rows: slice) -> Array:
        first_column = rows.start if is_matrix_upper else 0
        return upper[rows, rows.start :] @ matrix[rows.start :, first_column:]

    return _join_panels(len(upper), compute_panel)


def multiply_transposed(
    left: Float[Array, "c n"], right: Float[Array, "c n"]
) -> Float[Array, "n n"]:
    """Compute the upper triangle of `left.T @ right`. The lower triangle is unspecified."""
    return _join_panels(left.shape[1], lambda rows: left[:, rows].T @ right[:, rows.start :])


def _eliminate_panel(panel: Float[Array, "rows columns"]) -> UDFactor:
    """Factor in Crout's order: u[i] d[i] = panel[i] - sum over k < i of u[k, i] d[k] u[k]."""
    size, columns = len(panel), jnp.arange(panel.shape[1], dtype=jnp.int32)

    def add_row(factor: UDFactor, xs: tuple[Array, Array]) -> tuple[UDFactor, None]:
        (upper, pivots), (index, row) = factor, xs
        row -= (pivots * get_slice(upper, index, axis=1)) @ upper
        pivot = get_slice(row, index)
        ratios = jnp.where(columns > index, row * safe_reciprocal(pivot), columns == index)
        return UDFactor(set_row(upper, ratios, index), set_row(pivots, pivot, index)), None

    empty = UDFactor(jnp.zeros_like(panel), jnp.zeros(size, panel.dtype))
    return lax.scan(add_row, empty, (columns[:size], panel))[0]


@jax.jit
def factorise_symmetric(matrix: Float[Array, "n n"]) -> UDFactor:
    """Factor a symmetric `matrix` from its upper triangle. The caller must check the pivots."""
    upper, pivots = matrix[:0], matrix[0, :0]
    for rows in _list_panels(len(matrix)):
        panel = matrix[rows, rows.start :]
        if rows.start:
            panel -= (pivots[:, None] * upper[:, rows]).T @ upper[:, rows.start :]
        panel_upper, panel_pivots = _eliminate_panel(panel)
        upper = jnp.concatenate([upper, _pad_columns(panel_upper, len(matrix))])
        pivots = jnp.concatenate([pivots, panel_pivots])
    return UDFactor(upper, pivots)


def _substitute_panel(
    diagonal_block: Float[Array, "rows rows"], values: Float[Array, "rows columns"]
) -> Float[Array, "rows columns"]:
    """Solve x[i] = values[i] - sum over k < i of diagonal_block[k, i] x[k]."""

    def add_row(solution: Array, xs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        index, column, row = xs
        return set_row(solution, row - column @ solution, index), None

    xs = jnp.arange(len(diagonal_block), dtype=jnp.int32), diagonal_block.T, values
    return lax.scan(add_row, jnp.zeros_like(values), xs)[0]


@jax.jit
def solve_transposed(
    unit_upper: Float[Array, "n n"], values: Float[Array, "n columns"]
) -> Float[Array, "n columns"]:
    """Solve `unit_upper.T @ x = values` by forward substitution."""
    solution = values[:0]
    for rows in _list_panels(len(unit_upper)):
        panel = values[rows]
        if rows.start:
            panel -= unit_upper[: rows.start, rows].T @ solution
        solution = jnp.concatenate([solution, _substitute_panel(unit_upper[rows, rows], panel)])
    return solution


def invert_transposed(unit_upper: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Invert `unit_upper.T`."""
    identity = matrices.create_constant(np.eye(len(unit_upper)), unit_upper[0, 0])
    return solve_transposed(unit_upper, identity)
