"""Format arrays and tables for the reprs of models and results.

A leaf may be a tracer, a `ShapeDtypeStruct` or any other object that JAX puts in a pytree.
"""

from collections.abc import Sequence

import jax
import numpy as np

_MAX_PRINTED_ENTRIES = 9
_MAX_SCANNED_ENTRIES = 10**6  # Finding the range of a larger array would make a repr slow.


def is_readable(value: object) -> bool:
    """Return whether `value` is a number or a concrete array that this process can read."""
    if isinstance(value, jax.Array):
        is_traced = isinstance(value, jax.core.Tracer)
        return not is_traced and value.is_fully_addressable and not value.is_deleted()
    return isinstance(value, np.ndarray | np.generic | int | float)


def _fetch_array(value: object) -> np.ndarray | None:
    """Copy `value` to the host; return None if it is unreadable, too large or a PRNG key."""
    if not is_readable(value) or getattr(value, "size", 1) > _MAX_SCANNED_ENTRIES:
        return None
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return None if is_key else np.asarray(value)


def format_array(value: object, digits: int = 5) -> str:
    """Format a small array's entries; otherwise its dtype, its shape and, if cheap, its range."""
    array = _fetch_array(value)
    if array is not None and array.size <= _MAX_PRINTED_ENTRIES and array.dtype.kind in "biuf":
        text = np.array2string(
            array, separator=", ", formatter={"all": lambda entry: f"{entry:.{digits}g}"}
        )
        return " ".join(text.split())
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return repr(value)
    text = f"{value.dtype}{list(value.shape)}"
    if array is not None and array.size and array.dtype.kind in "iuf":
        text += f" from {np.fmin.reduce(array, None):.4g} to {np.fmax.reduce(array, None):.4g}"
    return text


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or plural, as in "2 states"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_table(rows: Sequence[Sequence[str]], numbers: bool = False) -> str:
    """Align cells in columns: on the left, or with `numbers` all but the first on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    align = str.rjust if numbers else str.ljust
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(align, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )


def format_listing(title: str, rows: Sequence[Sequence[str]]) -> str:
    """Format a title line above an indented table."""
    return "\n  ".join([title, *format_table(rows).splitlines()])
