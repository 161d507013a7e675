"""Operations on pytrees that the fit loop and the learners share."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Shaped

from jaxlds.typing import Array, BoolScalar, PyTree, Tree


def select_tree(condition: BoolScalar, on_true: Tree, on_false: Tree) -> Tree:
    """Apply `jnp.where` to each pair of leaves. A leaf that both trees share costs nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), on_true, on_false)


def flatten_tree(tree: PyTree) -> Shaped[Array, "entries"]:
    """Concatenate all the leaves of `tree` into one vector."""
    return ravel_pytree(tree)[0]


def unflatten_like(template: Tree, vector: Shaped[Array, "entries"]) -> Tree:
    """Invert `flatten_tree`, for a tree with the structure and shapes of `template`."""
    return ravel_pytree(template)[1](vector)
