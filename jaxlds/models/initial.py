"""Initial distributions without a mean and covariance of their own, and combinations of them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlds.models.blocks import Block, Field, Gaussian


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Diffuse(Block):
    """An initial state about which nothing is known: the exact limit of an infinite variance.

    This is the exact diffuse initialisation of Durbin and Koopman (2012), chapter 5. Only an `LDS`
    accepts it.

    Attributes:
        size: The number of states. It is required in a tuple of initial blocks, such as
            `(Diffuse(2), Stationary(1))`; otherwise the dynamics determine it.

    Example:
        A random walk with an unknown initial level:

        >>> import jaxlds as jl
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
        >>> model.sizes().states
        1
    """

    size: int | None = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Stationary(Block):
    """An initial state with the stationary distribution of `Linear` dynamics, at zero inputs.

    With the weights A, bias b and covariance Q of the dynamics, its mean and covariance solve::

        m0 = A m0 + b,    P0 = A P0 A^T + Q

    They follow the dynamics during a fit. The stationary states must not depend on other states,
    and their eigenvalues must lie inside the unit circle.

    Of `PerStep` dynamics, entry 1 is used, which is the first transition. For dynamics from
    `discretize`, the result is the stationary distribution of the continuous process, whatever
    the times are.

    Attributes:
        size: The number of states. It is required in a tuple of initial blocks, such as
            `(Diffuse(2), Stationary(1))`; otherwise the dynamics determine it.

    Example:
        An AR(1) process, observed without noise:

        >>> import jaxlds as jl
        >>> model = jl.LDS(jl.Stationary(), jl.Linear([[0.5]], [1.0]), jl.Linear([[1.0]], [0.0]))
        >>> "initial.cov" in model.fields()
        False
    """

    size: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StationaryAt(Stationary):
    """A `Stationary` initial state for inputs that are held at a constant other than zero.

    Its mean solves `m0 = A m0 + B inputs + b`. `initialize` returns one at the mean of the inputs,
    so that an offset in the inputs does not affect the fit. It cannot be part of a tuple of
    initial blocks.

    Attributes:
        size: The number of states. By default the dynamics determine it.
        inputs: The constant inputs, `(k,)`, as a keyword argument. A fit does not change them.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> initial = jl.StationaryAt(inputs=np.array([20.0]))
        >>> dynamics = jl.Linear([[0.5]], [1.0], input_weights=[[0.1]])
        >>> jl.LDS(initial, dynamics, jl.Linear([[1.0]], [1.0])).free_entries("initial.inputs")
        array([False])
    """

    size: int | None = dataclasses.field(default=None, metadata={"static": True})
    inputs: Field = dataclasses.field(kw_only=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed(Block):
    """The form in which an `LDS` stores a tuple of initial blocks.

    Attributes:
        block_types: `Gaussian`, `Diffuse` or `Stationary`, for each of the n states.
        mean: The mean of the g Gaussian states, `(g,)`; None if there are none.
        cov: Their covariance, `(g, g)` or `(g,)`; None if there are none.
    """

    block_types: tuple[type, ...] = dataclasses.field(metadata={"static": True})
    mean: Field = None
    cov: Field = None


def merge_initial_blocks(blocks: Sequence[object]) -> Mixed:
    """Merge independent initial blocks, which cover consecutive states, into one block."""
    block_types: list[type] = []
    for block in blocks:
        if type(block) not in (Gaussian, Diffuse, Stationary):
            raise TypeError(f"initial holds {block!r}; expected Gaussian, Diffuse or Stationary")
        assert isinstance(block, Block)
        size = np.size(block.mean, -1) if isinstance(block, Gaussian) else block.size
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"initial holds {block}; in a tuple, each block needs a positive size")
        block_types += [type(block)] * size
    gaussians = [block for block in blocks if isinstance(block, Gaussian)]
    if not gaussians:
        return Mixed(tuple(block_types))
    joint = _concatenate_gaussians(gaussians)
    return Mixed(tuple(block_types), joint.mean, joint.cov)


def _concatenate_gaussians(blocks: list[Gaussian]) -> Gaussian:
    """Return the joint distribution of independent blocks. Its `cov` is a vector if theirs are."""
    if len(blocks) == 1:
        return blocks[0]
    mean = jnp.concatenate([block.mean for block in blocks], -1)
    if all(np.ndim(block.cov) == mean.ndim for block in blocks):
        return Gaussian(mean, jnp.concatenate([block.cov for block in blocks], -1))
    to_matrix = jnp.vectorize(jnp.diag, signature="(n)->(n,n)")
    covs = [
        to_matrix(block.cov) if np.ndim(block.cov) == mean.ndim else block.cov for block in blocks
    ]
    block_diag = jax.scipy.linalg.block_diag
    return Gaussian(mean, (jax.vmap(block_diag) if mean.ndim > 1 else block_diag)(*covs))
