"""A model with its data as arrays, and the map over its sequences and devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Float, Int

from jaxlds.inference.method import Method
from jaxlds.models.model import Model
from jaxlds.results import Stream
from jaxlds.typing import Array, PyTree, Shape, Tree


def is_traced(tree: PyTree) -> bool:
    """Test whether Python cannot read a leaf, because it is traced or held by another process."""
    return any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(tree)
    )


def get_batch_sharding(y: object) -> NamedSharding | None:
    """Get the sharding of the batch axis of `y`; None unless it is known to span devices."""
    if not isinstance(y, jax.Array) or y.ndim < 3:
        return None
    sharding = jax.typeof(y).sharding if isinstance(y, jax.core.Tracer) else y.sharding
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec[:1]):
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One model or a stack, with its data as arrays: the operands of a compiled call.

    Each field has a leading axis N, or all sequences share it.

    Attributes:
        model: The model. It is None in `Objective.problems`, where a point determines it.
        y: Observations, `([N,] T, m)`. NaN marks missing values and padding.
        inputs: Inputs, `([N,] T + horizon, k)`, or None.
        lengths: The lengths of the sequences before padding, if a result depends on them.
        index: The index of each sequence in the user's batch.
        after: The `Stream` that `y` continues, or None.
        sharding: The sharding of the batch axis, if it spans several devices.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> jl.extend.Problem(model, np.zeros((5, 3, 1)), None).count
        5
    """

    model: Model
    y: Float[Array, "*batch T m"]
    inputs: Float[Array, "... steps k"] | None
    lengths: Int[Array, "..."] | None = None
    index: Int[Array, "..."] | None = None
    after: Stream | None = None
    sharding: NamedSharding | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def _stream_shape(self) -> Shape:
        return () if self.after is None else self.after.steps.shape

    @property
    def _in_axes(self) -> "Problem":
        operands = (self.y, 2), (self.inputs, 2), (self.lengths, 0), (self.index, 0)
        axes: list[PyTree] = [0 if self.model.stack else None]
        axes += [0 if x is not None and x.ndim > rank else None for x, rank in operands]
        axes.append(0 if self._stream_shape else None)
        return Problem(*axes)

    @property
    def count(self) -> int | None:
        """The number of sequences; None if there is no batch axis."""
        input_shape = () if self.inputs is None else self.inputs.shape[:-2]
        counts = (*self.model.stack, *self.y.shape[:-2], *input_shape, *self._stream_shape)
        return next(iter(counts), None)

    def map_over_devices(self, function: Callable[..., Tree], *batched_args: PyTree) -> Tree:
        """Call `function(problem, *batched_args)` on each device's shard, with its `index` set."""
        assert self.count is not None
        index = jnp.arange(self.count, dtype=jnp.int32) if self.index is None else self.index
        args = dataclasses.replace(self, index=index, sharding=None), *batched_args
        if self.sharding is None:
            return function(*args)
        mesh, batch_spec = self.sharding.mesh, self.sharding.spec
        specs = jax.tree.map(
            lambda axis, x: jax.tree.map(lambda _: batch_spec if axis == 0 else PartitionSpec(), x),
            (args[0]._in_axes, *(0,) * len(batched_args)),
            args,
            is_leaf=lambda axis: axis is None,
        )
        # A mesh with explicit axes rejects arguments whose shardings differ from `in_specs`.
        args = jax.tree.map(
            lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), args, specs
        )
        return jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=batch_spec, check_vma=False
        )(*args)

    def map(self, function: Callable[..., Tree], *batched_args: PyTree) -> Tree:
        """Call `function(sequence, *batched_args)` for each sequence, with `vmap`."""

        def map_shard(shard: Problem, *args: PyTree) -> Tree:
            return jax.vmap(function, (shard._in_axes, *(0,) * len(args)))(shard, *args)

        if self.count is None:
            return function(self, *batched_args)
        return self.map_over_devices(map_shard, *batched_args)

    def map_with_method(
        self, method: Method, function: Callable[..., Tree], *batched_args: PyTree
    ) -> Tree:
        """Like `map`, with each sequence's `method` as the second argument of `function`."""

        def call_with_method(sequence: Problem, *args: PyTree) -> Tree:
            index = sequence.index
            return function(
                sequence, method if index is None else method.for_sequence(index), *args
            )

        return self.map(call_with_method, *batched_args)


def with_automatic_placement(
    function: Callable[[list[Problem]], Tree], problems: list[Problem]
) -> Tree:
    """Call `function(problems)`, with XLA choosing the shardings outside `map_over_devices`.

    The results are replicated.
    """
    sharding = problems[0].sharding
    if sharding is None or not sharding.mesh.explicit_axes:
        return function(problems)

    def call_with_auto_axes(problems: list[Problem]) -> Tree:
        auto_sharding = NamedSharding(jax.sharding.get_abstract_mesh(), sharding.spec)
        return function([dataclasses.replace(x, sharding=auto_sharding) for x in problems])

    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.auto_axes(call_with_auto_axes, out_sharding=PartitionSpec())(problems)
