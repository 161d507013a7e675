"""The relatives of the LDS: hidden Markov, switching and general state-space models."""

import dataclasses
from typing import ClassVar

import jax

from jaxlds.models.blocks import Block, Density, Gaussian, Linear, MarkovChain, Mixture, Nonlinear
from jaxlds.models.composite import Composite
from jaxlds.models.emissions.base import Emission
from jaxlds.models.initial import Stationary

_STATE_SPACE_BLOCK_TYPES: dict[str, tuple[type[Block], ...]] = {
    "initial": (Gaussian, Stationary, Mixture),
    "dynamics": (Linear, Nonlinear, Density),
    "emission": (Linear, Nonlinear, Emission, Density),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HMM(Composite):
    """A hidden Markov model: the regime of a Markov chain selects the parameters of the emission.

    With K regimes s and m channels y, the model is::

        s[0] ~ chain.initial
        s[t] ~ chain.transition[s[t-1]],  t >= 1
        y[t] ~ emission, with each PerRegime field at index s[t]

    `Model` describes the methods and the keyword-only arguments of all models.

    Attributes:
        chain: The Markov chain of the regimes.
        emission: The distribution of y[t]. A `Linear` emission regresses y[t] on the inputs and on
            previous observations, which makes the model autoregressive. Fields that are not
            `PerRegime` are shared by all regimes.

    Example:
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [5.0]]), [1.0]))
        >>> print(jl.viterbi(model, [0.3, float("nan"), -1.0, 4.2, 5.5]))
        [0 0 0 1 1]
    """

    chain: MarkovChain
    emission: Gaussian | Linear | Mixture | Emission | Density

    BLOCK_TYPES: ClassVar = {
        "chain": (MarkovChain,),
        "emission": (Gaussian, Linear, Mixture, Emission, Density),
    }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SLDS(Composite):
    """A switching LDS: the regime of a Markov chain selects the parameters of the other blocks.

    With K regimes s, n states z and m channels y, and `Linear` blocks, the model is::

        s[t] ~ chain.transition[s[t-1]]
        z[t] = A[s[t]] z[t-1] + N(0, Q[s[t]])
        y[t] = C[s[t]] z[t]   + N(0, R[s[t]])

    The regime at step t thus governs both the transition into z[t] and the emission of y[t].
    Fields that are not `PerRegime` are shared by all regimes. `Model` describes the methods and
    the keyword-only arguments of all models.

    Attributes:
        chain: The Markov chain of the regimes.
        initial: The distribution of z[0]. With `Stationary`, each regime starts from the
            stationary distribution of its own dynamics.
        dynamics: The distribution of z[t] given z[t-1].
        emission: The distribution of y[t] given z[t].

    Example:
        A random walk whose variance switches between two values:

        >>> import jaxlds as jl
        >>> model = jl.SLDS(
        ...     chain=jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]),
        ...     initial=jl.Gaussian([0.0], [1.0]),
        ...     dynamics=jl.Linear([[1.0]], jl.PerRegime([[0.01], [4.0]])),
        ...     emission=jl.Linear([[1.0]], [1.0]),
        ... )
        >>> model.regimes
        {'chain': 2}
    """

    chain: MarkovChain
    initial: Gaussian | Stationary | Mixture
    dynamics: Linear | Nonlinear | Density
    emission: Linear | Nonlinear | Emission | Density

    BLOCK_TYPES: ClassVar = {"chain": (MarkovChain,), **_STATE_SPACE_BLOCK_TYPES}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SSM(Composite):
    """A state-space model whose dynamics and emission need be neither linear nor Gaussian.

    With n states z, m channels y and k inputs u, the model is::

        z[0] ~ initial
        z[t] ~ dynamics(z[t-1], u[t]),  t >= 1
        y[t] ~ emission(z[t], u[t]),    t >= 0

    `Model` describes the methods and the keyword-only arguments of all models.

    Attributes:
        initial: The distribution of z[0]. `Stationary` needs `Linear` dynamics with Gaussian noise.
        dynamics: The distribution of z[t] given z[t-1].
        emission: The distribution of y[t] given z[t].

    Example:
        Counts whose log-rate is an AR(1) process:

        >>> import jaxlds as jl
        >>> emission = jl.Poisson(rate=[5.0], weights=[[1.0]])
        >>> model = jl.SSM(jl.Stationary(), jl.Linear([[0.9]], [0.1]), emission)
        >>> list(model.fields())
        ['dynamics.weights', 'dynamics.cov', 'emission.rate', 'emission.weights']
    """

    initial: Gaussian | Stationary | Mixture
    dynamics: Linear | Nonlinear | Density
    emission: Linear | Nonlinear | Emission | Density

    BLOCK_TYPES: ClassVar = _STATE_SPACE_BLOCK_TYPES
