"""The layout of a batch: each array has a leading axis of sequences, of length 1 if shared."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh

from jaxlds.backend.tracing import Result
from jaxlds.typing import PyTree


def count_sequences(batch: PyTree) -> int:
    """Return the number of sequences in `batch`, which is 1 if all its arrays are shared."""
    return next((x.shape[0] for x in jax.tree.leaves(batch) if x.shape[0] != 1), 1)


def map_sequences(
    function: Callable[..., Result], *batch: PyTree, count: int | None = None
) -> Result:
    """Apply `function` to each sequence of `batch`. Shared arrays are not broadcast."""
    axes = jax.tree.map(lambda x: None if len(x) == 1 else 0, batch)
    arrays = jax.tree.map(lambda x: x[0] if len(x) == 1 else x, batch)
    size = count_sequences(batch) if count is None else count
    return jax.vmap(function, axes, axis_size=size)(*arrays)


def move_to_front(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """In a batching rule, make each mapped axis the leading one, of length 1 if it is None."""
    pairs = zip(operands, axes, strict=True)
    return [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def _call_sharded(
    function: Callable[[list[Array], int], Sequence[Array]], operands: list[Array], count: int
) -> Sequence[Array]:
    """Return `function(operands, count)`, per device if the axis of sequences is sharded."""
    shardings = (jax.typeof(x).sharding for x in operands)
    if (sharding := next((x for x in shardings if any(x.spec[:1])), None)) is None:
        return function(operands, count)
    mesh, spec = sharding.mesh, PartitionSpec(sharding.spec[0])
    specs = [spec if len(x) > 1 else PartitionSpec() for x in operands]
    call = jax.shard_map(
        lambda local: function(local, count_sequences(local)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=spec,
        check_vma=False,
    )
    return call(jax.reshard(operands, [NamedSharding(mesh, x) for x in specs]))


def merge_mapped_axis(
    function: Callable[[list[Array], int], Sequence[Array]],
    operands: Sequence[Array],
    axes: Sequence[int | None],
    count: int,
) -> tuple[list[Array], list[int]]:
    """Implement a batching rule by one call of `function(operands, count)` on a larger batch.

    Returns the results and their mapped axes.
    """
    moved = move_to_front(operands, axes)
    size = count_sequences(moved)

    def merge(x: Array) -> Array:
        if x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, (size, count, *x.shape[2:])).reshape(size * count, *x.shape[2:])

    results = _call_sharded(function, [merge(x) for x in moved], size * count)
    return [x.reshape(size, count, *x.shape[1:]) for x in results], [0] * len(results)


def create_aval(shape: tuple[int, ...], dtype: np.dtype) -> ShapedArray:
    """Create the abstract value of a result that is replicated over the current mesh."""
    sharding = NamedSharding(get_abstract_mesh(), PartitionSpec())
    return ShapedArray(shape, dtype, sharding=sharding)
