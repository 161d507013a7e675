"""Store a batch of small pytrees as one matrix for each dtype.

XLA compiles and launches one loop for each array that is gathered or scattered. The scheduler
gathers and scatters the rows of its runs in every iteration, so it is faster with few arrays.
"""

import dataclasses
import math
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp

from jaxlds.typing import Array, Shape, Tree

_MAX_ROW_SIZE = 32  # A larger leaf is not packed, because unpacking would copy it.


class _LeafLayout(NamedTuple):
    dtype_name: str
    shape: Shape  # Without the batch axes.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree(Generic[Tree]):
    """A packed pytree. Indexing the batch axes of its arrays indexes those of the tree.

    Attributes:
        matrices: For each dtype name, the flattened leaves, concatenated along the last axis.
        unpacked_leaves: The leaves that are large or are PRNG keys.
        treedef: The structure of the tree.
        layouts: The layout of each leaf, or None if it is in `unpacked_leaves`.
    """

    matrices: dict[str, Array]
    unpacked_leaves: list[Array]
    treedef: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})
    layouts: tuple[_LeafLayout | None, ...] = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Tree:
        """Rebuild the tree."""
        offsets = dict.fromkeys(self.matrices, 0)
        unpacked_leaves = iter(self.unpacked_leaves)
        leaves = []
        for layout in self.layouts:
            if layout is None:
                leaves.append(next(unpacked_leaves))
                continue
            matrix, start = self.matrices[layout.dtype_name], offsets[layout.dtype_name]
            stop = offsets[layout.dtype_name] = start + math.prod(layout.shape)
            leaves.append(matrix[..., start:stop].reshape(matrix.shape[:-1] + layout.shape))
        return jax.tree.unflatten(self.treedef, leaves)


def pack_tree(tree: Tree, batch_rank: int) -> PackedTree[Tree]:
    """Pack a tree whose leaves share their first `batch_rank` axes."""
    leaves, treedef = jax.tree.flatten(tree)
    layouts: list[_LeafLayout | None] = []
    unpacked_leaves = []
    columns: dict[str, list[Array]] = {}
    for leaf in leaves:
        batch_shape, shape = leaf.shape[:batch_rank], leaf.shape[batch_rank:]
        size = math.prod(shape)
        if size > _MAX_ROW_SIZE or jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            layouts.append(None)
            unpacked_leaves.append(leaf)
        else:
            layouts.append(_LeafLayout(leaf.dtype.name, shape))
            columns.setdefault(leaf.dtype.name, []).append(leaf.reshape(*batch_shape, size))
    matrices = {name: jnp.concatenate(arrays, -1) for name, arrays in columns.items()}
    return PackedTree(matrices, unpacked_leaves, treedef, tuple(layouts))
