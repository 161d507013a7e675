"""The blocks that models are made of, and the wrappers for fields that vary by step or regime."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxlds.typing import AnyArray, PyTree

# The value of a field of a block or a model. A block's field holds an array or a number, a
# `PerStep` or `PerRegime` wrapper of an array, or None if it is optional. Constructors also take
# nested lists, and JAX transformations insert placeholders such as axes or `ShapeDtypeStruct`s.
# It is `Any` because a union would need a cast at each use of `model.emission.cov` as an array.
Field: TypeAlias = Any


class Block:
    """The base of the parts of a model: its chain, initial state, dynamics and emission."""

    if TYPE_CHECKING:
        # A model accepts a union of block types, whose members have different fields.
        def __getattr__(self, name: str) -> Field: ...


class ArrayBlock(Block):
    """A dataclass that converts the lists in its fields to arrays.

    Without the conversion, JAX would flatten a nested list into scalar leaves. In `params`, which
    is any pytree, only lists of floats are converted.
    """

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "params":
                params = jax.tree.map(
                    lambda leaf: _convert_list(leaf) if _is_list_of_floats(leaf) else leaf,
                    value,
                    is_leaf=_is_list_of_floats,
                )
                object.__setattr__(self, name, params)
            elif isinstance(value, list):
                object.__setattr__(self, name, _convert_list(value))


def _is_list_of_floats(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, float) for item in jax.tree.leaves(value)
    )


def _has_tracers(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _convert_list(items: list[Field]) -> AnyArray:
    return jax.numpy.asarray(items) if _has_tracers(items) else np.asarray(items)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerStep(ArrayBlock):
    """A field that varies in time: `values[t]` applies at step t.

    Entry t of a field of the dynamics governs the transition into state t, so entry 0 is unused.
    `fit` keeps a `PerStep` field fixed; `jax.grad` differentiates it like any other field.

    Attributes:
        values: The field with a leading time axis, `(T, ...)`. To vary it by regime as well, pass
            a `PerRegime` of shape `(T, K, ...)`.

    Example:
        >>> import jaxlds as jl
        >>> emission = jl.Linear([[1.0]], jl.PerStep([[1.0], [4.0], [1.0]]))
        >>> emission.cov.values.shape
        (3, 1)
    """

    values: Field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerRegime(ArrayBlock):
    """A field that varies by regime: `values[k]` applies while the Markov chain is in regime k.

    A field without this wrapper is shared by all regimes, and stays shared in a fit.

    Attributes:
        values: The field with a leading regime axis, `(K, ...)`.

    Example:
        Two regimes with different means and a shared variance:

        >>> import jaxlds as jl
        >>> emission = jl.Gaussian(jl.PerRegime([[0.0], [5.0]]), [1.0])
        >>> emission.mean.values.shape
        (2, 1)
    """

    values: Field


class UnwrappedField(NamedTuple):
    """The array inside a field, and the wrappers that were around it."""

    array: Field
    is_per_step: bool
    is_per_regime: bool


def unwrap_field(field: Field) -> UnwrappedField:
    """Remove a `PerStep` wrapper, then a `PerRegime` wrapper, where the field has them."""
    is_per_step = isinstance(field, PerStep)
    field = field.values if is_per_step else field
    is_per_regime = isinstance(field, PerRegime)
    return UnwrappedField(field.values if is_per_regime else field, is_per_step, is_per_regime)


def is_wrapped(field: object) -> bool:
    """Return whether `field` is a `PerStep` or a `PerRegime`."""
    return isinstance(field, PerStep | PerRegime)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian(ArrayBlock):
    """The distribution N(mean, cov), as an initial state or as the emission of an `HMM`.

    Attributes:
        mean: The mean, `(n,)`.
        cov: The covariance matrix, `(n, n)`, or the variances of a diagonal one, `(n,)`. A
            diagonal covariance stays diagonal in a fit.

    Example:
        >>> import jaxlds as jl
        >>> jl.Gaussian(mean=[0.0, 0.0], cov=[1.0, 4.0]).cov
        array([1., 4.])
    """

    mean: Field
    cov: Field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear(ArrayBlock):
    """A linear-Gaussian conditional distribution, as dynamics or as an emission.

    Given x and the inputs u of the current step, its output is::

        weights @ x + input_weights @ u + bias + N(0, cov)

    In the dynamics x is the previous state, and in an emission it is the current state. In the
    emission of an `HMM`, x is the concatenation of the p previous observations,
    (y[t-1], ..., y[t-p]), and `weights=None` means p = 0.

    Any field may be `PerStep` or, in a model with a chain, `PerRegime`. A field that is None is
    zero, and stays zero in a fit. Below, `rows` is n in the dynamics and m in an emission.

    Attributes:
        weights: The matrix that multiplies x, `(rows, n)`; in an `HMM`, `(m, p * m)`.
        cov: The noise covariance, `(rows, rows)`, or the variances of a diagonal one, `(rows,)`.
            It may be singular. It may also be a `Mixture`, for noise that is not Gaussian.
        bias: The constant offset, `(rows,)`.
        input_weights: The matrix that multiplies the inputs, `(rows, k)`.

    Example:
        The dynamics of a level and its slope, with noise on the slope only:

        >>> import jaxlds as jl
        >>> dynamics = jl.Linear(weights=[[1.0, 1.0], [0.0, 1.0]], cov=[0.0, 0.1])
        >>> dynamics.weights.shape, dynamics.bias
        ((2, 2), None)
    """

    weights: Field
    cov: Field
    bias: Field = None
    input_weights: Field = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture(ArrayBlock):
    """A mixture of M Gaussians: an initial state, the emission of an `HMM`, or a block's noise.

    As the `cov` of a `Linear` or `Nonlinear` block, it is noise whose component is drawn
    independently at each step.

    Attributes:
        probs: The probabilities of the components, `(M,)`. They sum to one.
        mean: The means of the components, `(M, rows)`. For noise it may be None, which is zero.
        cov: The covariances of the components, `(M, rows, rows)`, or their variances, `(M, rows)`.

    Example:
        Observation noise with 5% outliers:

        >>> import jaxlds as jl
        >>> noise = jl.Mixture(probs=[0.95, 0.05], mean=None, cov=[[1.0], [100.0]])
        >>> jl.Linear([[1.0]], noise).cov.probs
        array([0.95, 0.05])
    """

    probs: Field
    mean: Field
    cov: Field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MarkovChain(ArrayBlock):
    """A Markov chain over K regimes. A probability of zero stays zero in a fit.

    With `input_weights`, the probability of a transition into step t depends on the inputs::

        P(s[t] = j | s[t-1] = i)  is proportional to  transition[i, j] exp(input_weights[j] @ u[t])

    Attributes:
        initial: The probabilities of the regimes at step 0, `(K,)`.
        transition: The transition matrix, `(K, K)`: `transition[i, j]` is the probability that
            regime j follows regime i, so each row sums to one.
        input_weights: The effect of the inputs on the log-odds of each next regime j, `(K, k)`.
            As a `PerRegime` of shape `(K, K, k)`, it also depends on the previous regime i.

    Example:
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain(initial=[1.0, 0.0], transition=[[0.9, 0.1], [0.2, 0.8]])
        >>> chain.initial @ chain.transition
        array([0.9, 0.1])
    """

    initial: Field
    transition: Field
    input_weights: Field = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Nonlinear(ArrayBlock):
    """A function of the state plus Gaussian noise, `fn(z) + N(0, cov)`, as dynamics or emission.

    Attributes:
        fn: A JAX function from one state, `(n,)`, to `(rows,)`, where `rows` is n in the dynamics
            and m in an emission. It is called as `fn([params,] z[, u])`: `params` come first if
            the block has them, and the step's inputs `u`, `(k,)`, come last if the call has
            `inputs=`. Reuse the function object, because each new one is compiled again.
        cov: The noise covariance, `(rows, rows)`, the variances of a diagonal one, `(rows,)`, or
            a `Mixture`.
        params: Any pytree of arrays, which a fit can learn. Its leaves have paths such as
            "dynamics.params.gravity".
        angle_indices: The indices of the outputs that are angles in radians, whose differences
            are taken modulo 2 pi. By default these are the outputs that come from `arctan2`, from
            a remainder by 2 pi or, in an emission, from a state that is an angle. `()` means that
            there are none. The indices are stored as a sorted tuple.

    Raises:
        TypeError: If `angle_indices` is traced, or is not an integer or a sequence of integers.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxlds as jl
        >>> def step(params, z):
        ...     return z - params["rate"] * jnp.sin(z)
        >>> dynamics = jl.Nonlinear(step, cov=[0.1], params={"rate": 0.5})
        >>> model = jl.SSM(jl.Gaussian([0.0], [1.0]), dynamics, jl.Linear([[1.0]], [1.0]))
        >>> model.fields()["dynamics.params.rate"]
        0.5
    """

    fn: Callable[..., ArrayLike | Sequence[ArrayLike]] = dataclasses.field(
        metadata={"static": True}
    )
    cov: Field
    params: PyTree = None
    angle_indices: Sequence[int] | int | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    def __post_init__(self) -> None:
        if self.angle_indices is not None:
            object.__setattr__(self, "angle_indices", _parse_angle_indices(self.angle_indices))
        super().__post_init__()


def _parse_angle_indices(value: object) -> tuple[int, ...]:
    if _has_tracers(value):
        raise TypeError("angle_indices is traced; expected static integers, such as a tuple")
    indices = np.atleast_1d(np.asarray(value))
    if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(f"angle_indices is {value!r}; expected integer indices, such as (1,)")
    return tuple(sorted(set(indices.tolist())))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Density(ArrayBlock):
    """Any conditional distribution of x given a state z, as dynamics or as an emission.

    In the dynamics x is the next state, and in an emission it is the observation. As for
    `Nonlinear`, both functions take `params` first if the block has them, and the step's inputs
    last if the call has `inputs=`. In an `HMM` there is no argument z.

    Attributes:
        log_prob: The log-density, `log_prob([params,] x, z[, u])`. It returns a scalar, or one
            term for each coordinate of x; only then may single channels of y be missing. Outside
            the support it should return `-inf`.
        sample: Draws one x, `sample([params,] key, z[, u])`. Dynamics always need it. An emission
            needs it only for `simulate`, `predict` and `forecast`.
        params: Any pytree of arrays, which a fit can learn.

    Example:
        Observations with Student's t noise:

        >>> import jax
        >>> import jaxlds as jl
        >>> emission = jl.Density(lambda y, z: jax.scipy.stats.t.logpdf(y, df=3, loc=z))
        >>> model = jl.SSM(jl.Gaussian([0.0], [1.0]), jl.Linear([[0.9]], [0.1]), emission)
        >>> model.sizes().states
        1
    """

    log_prob: Callable[..., ArrayLike | Sequence[ArrayLike]] = dataclasses.field(
        metadata={"static": True}
    )
    sample: Callable[..., ArrayLike | Sequence[ArrayLike]] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    params: PyTree = None
