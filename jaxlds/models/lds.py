"""The linear dynamical system."""

import dataclasses
from typing import ClassVar

import jax

from jaxlds.models.blocks import Field, Gaussian, Linear, Mixture
from jaxlds.models.composite import Composite
from jaxlds.models.initial import Diffuse, Mixed, Stationary, merge_initial_blocks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LDS(Composite):
    """A linear dynamical system: a linear-Gaussian state-space model.

    With n states z, m channels y and k inputs u, the model is::

        z[0] ~ N(m0, P0)                                   initial = Gaussian(m0, P0)
        z[t] = A z[t-1] + B u[t] + b + N(0, Q),  t >= 1    dynamics = Linear(A, Q, b, B)
        y[t] = C z[t]   + D u[t] + d + N(0, R),  t >= 0    emission = Linear(C, R, d, D)

    If every array has an extra leading axis N, this is a stack of N models, one for each sequence
    of a batch. `Model` describes the methods and the keyword-only arguments of all models.

    Attributes:
        initial: The distribution of z[0]: a `Gaussian`, `Diffuse`, `Stationary`, `StationaryAt` or
            `Mixture`. It may also be a tuple of `Gaussian`, `Diffuse` and `Stationary` blocks for
            consecutive states, whose Gaussians are merged into one "initial.mean" and one
            "initial.cov".
        dynamics: The transition, with `weights` A of shape `(n, n)`. Q may be a `Mixture`.
        emission: The observation model, with `weights` C of shape `(m, n)`. R may be a `Mixture`.

    Raises:
        TypeError: If a tuple of initial blocks holds a block of another type.
        ValueError: If a `Diffuse` or `Stationary` block in such a tuple has no positive `size`.
            Shapes are checked when the model is used, or by `sizes`.

    Example:
        A local linear trend:

        >>> import jaxlds as jl
        >>> model = jl.LDS(
        ...     initial=jl.Gaussian([0.0, 0.0], [1.0, 1.0]),
        ...     dynamics=jl.Linear([[1.0, 1.0], [0.0, 1.0]], [0.0, 0.1]),
        ...     emission=jl.Linear([[1.0, 0.0]], [2.0]),
        ... )
        >>> model.sizes()
        Sizes(states=2, channels=1, inputs=None, stack=())
    """

    initial: Field
    dynamics: Linear
    emission: Linear

    BLOCK_TYPES: ClassVar = {
        "initial": (Gaussian, Diffuse, Stationary, Mixture, Mixed),
        "dynamics": (Linear,),
        "emission": (Linear,),
    }

    def __post_init__(self) -> None:
        if isinstance(self.initial, tuple | list):
            object.__setattr__(self, "initial", merge_initial_blocks(self.initial))
