"""The structure of a dotted field path, such as "emission.cov.probs".

Paths are the keys by which users name fields, and the keys of the flat models that methods read.
Only this module takes them apart.
"""

import functools
from typing import NamedTuple

# The attributes of a block that hold a user's function, or the values that it reads.
_FUNCTION_ATTRIBUTES = ("params", "fn", "log_prob", "sample")


class FieldPath(NamedTuple):
    """A parsed path. The examples are for "emission.cov.probs"."""

    block: str  # "emission". It is empty for per-step data such as "y".
    attribute: str  # "cov": the block's attribute that holds the field.
    owner: str  # "emission.cov": the path of the block or `Mixture` that has the field.
    name: str  # "probs". It is empty for the keys of a user's `params`, which have no meaning.

    @property
    def is_function_operand(self) -> bool:
        """Whether a user's function reads the field, from its `params` or from its closure."""
        return self.attribute in _FUNCTION_ATTRIBUTES

    @property
    def is_transition(self) -> bool:
        """Whether the field belongs to a block that leads from one time step to the next."""
        return self.block in ("dynamics", "chain")


@functools.lru_cache(maxsize=4096)
def parse_path(path: str) -> FieldPath:
    """Parse the path of a block's field. The paths of a `Parametric` model are the user's keys."""
    owner, _, name = path.rpartition(".")
    block, attribute, *_ = path.split(".") if owner else ("", name)
    return FieldPath(block, attribute, owner, "" if attribute in _FUNCTION_ATTRIBUTES else name)


def is_within(path: str, ancestor: str) -> bool:
    """Return whether `path` is `ancestor` or lies below it, as "emission.cov" is in "emission"."""
    return f"{path}.".startswith(f"{ancestor}.")


def get_root(path: str) -> str:
    """Return the first component of any path: a block, or a top-level key of a user's `params`."""
    return path.partition(".")[0]


def get_depth(path: str) -> int:
    """Return the number of components of a path that follow its root."""
    return path.count(".")
