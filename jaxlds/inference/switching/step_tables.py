"""Evaluate a term for every step and regime at once, with time as a batch axis.

Arrays here end in the batch axes (T or 1, V). A *table* has the shape (T, R).
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.inference import densities, probes
from jaxlds.inference.graph import Fields, Graph
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, Tree


def batch_fields_over_time(graph: Graph) -> Fields:
    """Return all fields but the chain's with time as a batch axis, after `mask_missing`."""
    paths = [path for path in graph.fixed | graph.varying if parse_path(path).block != "chain"]
    return densities.mask_missing(
        {path: jnp.moveaxis(graph.get_over_time(path), 0, -2) for path in paths}
    )


def batch_over_time(tree: Tree) -> Tree:
    """Turn each array (T, ...) into (..., T, 1)."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1)[..., None], tree)


def shift_to_next_step(array: Float[Array, "*core T V"]) -> Float[Array, "*core T V"]:
    """Give each step the value of the previous one. The first step keeps its value."""
    return jnp.concatenate([array[..., :1, :], array[..., :-1, :]], -2)


def build_table(
    graph: Graph,
    initial: Float[Array, "..."] | float,
    dynamics: Float[Array, "..."] | float,
    emission: Float[Array, "..."] | float,
) -> Float[Array, "T R"]:
    """Add each block's terms at the steps where it applies, up to the last observation."""
    time = jnp.arange(len(graph.y))[:, None]
    table = jnp.where(time == 0, initial, dynamics) + emission
    table = jnp.where(time < graph.count_observed_length(), table, jnp.zeros((), graph.y.dtype))
    return jnp.broadcast_to(table, (len(time), graph.layout.regime_count))


def compute_probe_table(
    graph: Graph, means: Float[Array, "T n"], covs: Float[Array, "T n n"]
) -> Float[Array, "T R"]:
    """Compute the terms of `probes`, for states with these moments."""
    fields, moments = batch_fields_over_time(graph), batch_over_time((means, covs))
    return build_table(
        graph,
        probes.compute_probe_term(fields, "initial"),
        probes.compute_probe_term(fields, "dynamics", *map(shift_to_next_step, moments)),
        probes.compute_probe_term(fields, "emission", *moments),
    )
