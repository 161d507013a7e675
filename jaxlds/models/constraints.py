"""Constraints on how a fit may change a field. They are static: hashable, with no traced values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, NDArray

from jaxlds.typing import Array, Shape

COVARIANCE_PATHS = ("initial.cov", "dynamics.cov", "emission.cov")
_MIXTURE_COVARIANCE_PATHS = tuple(f"{path}.cov" for path in COVARIANCE_PATHS)
_PROBABILITY_PATHS = frozenset(
    {
        "chain.initial",
        "chain.transition",
        "initial.probs",
        "emission.probs",
        "dynamics.cov.probs",
        "emission.cov.probs",
    }
)

# The index of the free parameter at each entry of a field. Entries with the same label are one
# parameter, and -1 marks a fixed entry.
Labels: TypeAlias = NDArray[np.int64]
# A hashable copy of an array of booleans or integers: a scalar, or nested tuples of scalars.
_NestedTuple: TypeAlias = int | tuple[object, ...]
_Mask = TypeVar("_Mask", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True)
class Constraint:
    """The base of the constraints that `Model.constrain` takes."""

    def get_labels(self, path: str, shape: Shape) -> Labels:
        """Return the labels of a field. Raise a ValueError if the constraint does not suit it."""
        return _enumerate_entries(np.ones(shape, bool))

    def enforce(self, value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Set the entries that the constraint itself determines, such as structural zeros."""
        return value


@dataclasses.dataclass(frozen=True)
class Fixed(Constraint):
    """Keep a field, or all fields of a block, at their present values.

    Example:
        >>> import jaxlds as jl
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
        >>> model.constrain({"dynamics": jl.Fixed()}).free_entries("dynamics.cov")
        array([False])
    """

    def get_labels(self, path: str, shape: Shape) -> Labels:
        return np.full(shape, -1)


@dataclasses.dataclass(frozen=True, init=False)
class Free(Constraint):
    """Learn the entries of a field where `mask` is true, and keep the others at their values.

    `Free()` learns all entries, which is the default for a field without a constraint.

    Args:
        mask: Booleans with the shape of the field. For a field that varies by regime, the mask
            has the shape of one regime's value or of the whole field. On a covariance matrix it
            must select whole diagonal blocks, which are uncorrelated with the other rows.

    Raises:
        ValueError: If `mask` has an entry other than 0 and 1. `constrain` checks its shape.

    Example:
        >>> import jaxlds as jl
        >>> emission = jl.Linear([[1.0], [0.5]], [1.0, 1.0])
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1.0]), emission)
        >>> model = model.constrain({"emission.weights": jl.Free([[False], [True]])})
        >>> model.free_entries("emission.weights").tolist()
        [[False], [True]]
    """

    mask: _NestedTuple | None

    def __init__(self, mask: ArrayLike | None = None) -> None:
        hashable_mask = None
        if mask is not None:
            flags = np.asarray(mask)
            if not np.isin(flags, (0, 1)).all():
                raise ValueError(f"Free expects a mask of booleans, got {flags}")
            hashable_mask = _convert_to_tuples(flags.astype(bool).tolist())
        object.__setattr__(self, "mask", hashable_mask)

    def get_labels(self, path: str, shape: Shape) -> Labels:
        mask = np.ones(shape, bool) if self.mask is None else np.array(self.mask)
        if mask.shape != shape:
            raise ValueError(f"The mask for {path} has shape {mask.shape}; expected {shape}")
        if is_covariance(path) and mask.ndim == 2 and not _is_permuted_block_diagonal(mask):
            raise ValueError(
                f"The mask for {path} must select whole diagonal blocks (in any order of the "
                f"rows): if entry (i, j) is free, rows i and j must be equal. Got\n{mask}"
            )
        return _enumerate_entries(mask)


@dataclasses.dataclass(frozen=True, init=False)
class Tied(Constraint):
    """Make the entries of a field that have the same label share one value.

    A fit initialises the shared value at the mean of those entries.

    Args:
        labels: Integers with the shape of the field. A negative label keeps an entry at its
            value. For a field that varies by regime, labels with the shape of one regime's value
            apply to each regime separately, and labels with the shape of the whole field can tie
            entries across regimes. Labels on a covariance matrix must be symmetric.

    Raises:
        ValueError: If `labels` are not integers. `constrain` checks their shape.

    Example:
        The first two channels share a variance, and that of the third is fixed:

        >>> import jaxlds as jl
        >>> emission = jl.Linear([[1.0], [1.0], [1.0]], [1.0, 1.0, 0.1])
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1.0]), emission)
        >>> model.constrain({"emission.cov": jl.Tied([0, 0, -1])}).free_entries("emission.cov")
        array([ True,  True, False])
    """

    labels: _NestedTuple

    def __init__(self, labels: ArrayLike) -> None:
        labels = np.asarray(labels)
        if labels.dtype.kind not in "iu":
            raise ValueError(f"Tied expects integer labels, got {labels}")
        object.__setattr__(self, "labels", _convert_to_tuples(labels.tolist()))

    def get_labels(self, path: str, shape: Shape) -> Labels:
        labels = np.array(self.labels)
        if labels.shape != shape:
            raise ValueError(f"The labels for {path} have shape {labels.shape}; expected {shape}")
        if is_covariance(path) and (labels != labels.T).any():
            raise ValueError(f"The labels for {path} must be symmetric. Got\n{labels}")
        return np.where(labels < 0, -1, np.searchsorted(np.unique(labels[labels >= 0]), labels))


@dataclasses.dataclass(frozen=True)
class Isotropic(Constraint):
    """Make a square matrix a multiple of the identity, or all entries of a vector equal.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> emission = jl.Linear(np.ones((2, 1)), np.eye(2))
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1.0]), emission)
        >>> model.constrain({"emission.cov": jl.Isotropic()}).free_entries("emission.cov").tolist()
        [[True, False], [False, True]]
    """

    def get_labels(self, path: str, shape: Shape) -> Labels:
        if len(shape) == 1:
            return np.zeros(shape, int)
        _check_square(self, path, shape)
        return np.eye(shape[0], dtype=int) - 1

    def enforce(self, value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return value if value.ndim == 1 else jnp.diag(jnp.diag(value))


@dataclasses.dataclass(frozen=True, init=False)
class Blocks(Constraint):
    """Make a square matrix block diagonal: learn the blocks, and set the other entries to zero.

    Args:
        sizes: The sizes of the square blocks, in order. They add up to the size of the matrix.

    Raises:
        ValueError: If a size is not a positive integer. `constrain` checks their sum.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> emission = jl.Linear(np.ones((3, 1)), np.eye(3))
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1.0]), emission)
        >>> model.constrain({"emission.cov": jl.Blocks([2, 1])}).free_entries("emission.cov")
        array([[ True,  True, False],
               [ True,  True, False],
               [False, False,  True]])
    """

    sizes: tuple[int, ...]

    def __init__(self, sizes: Sequence[int]) -> None:
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise ValueError(f"Blocks expects positive integer sizes, got {sizes}")
        object.__setattr__(self, "sizes", tuple(map(int, sizes)))

    def _build_mask(self) -> NDArray[np.bool_]:
        block_indices = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return block_indices[:, None] == block_indices

    def get_labels(self, path: str, shape: Shape) -> Labels:
        _check_square(self, path, shape)
        if shape[0] != sum(self.sizes):
            raise ValueError(f"The blocks {self.sizes} do not add up to {path}, of shape {shape}")
        return _enumerate_entries(self._build_mask())

    def enforce(self, value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.where(self._build_mask(), value, 0)


@dataclasses.dataclass(frozen=True)
class Stable(Constraint):
    """Keep the eigenvalues of a square matrix within `radius` of the origin.

    It applies to "dynamics.weights", and to the `params` of a `Parametric` model or of a function.
    A vector among the `params` is taken as autoregressive coefficients, which it keeps stationary.
    A fit first moves an initial value that violates the constraint into the feasible set.

    Attributes:
        radius: The bound on the spectral radius; for a vector, on the magnitudes of the partial
            autocorrelations.

    Raises:
        ValueError: Unless `0 < radius <= 1`.

    Example:
        >>> import jaxlds as jl
        >>> model = jl.LDS(jl.Stationary(), jl.Linear([[0.5]], [1.0]), jl.Linear([[1.0]], [1.0]))
        >>> model.constrain({"dynamics.weights": jl.Stable(0.99)}).constraints
        (('dynamics.weights', Stable(radius=0.99)),)
    """

    radius: float = 0.9999

    def __post_init__(self) -> None:
        if not 0 < self.radius <= 1:
            raise ValueError(f"radius is {self.radius}; expected a number above 0 and at most 1")

    def get_labels(self, path: str, shape: Shape) -> Labels:
        if len(shape) > 1:
            _check_square(self, path, shape)
        return super().get_labels(path, shape)


@dataclasses.dataclass(frozen=True)
class Invertible(Stable):
    """Keep a vector of moving-average coefficients invertible.

    The roots of `1 + theta[0] x + theta[1] x^2 + ...` then stay outside the unit circle. It applies
    only to the `params` of a `Parametric` model or of a function.

    Attributes:
        radius: The bound that `Stable` would apply to the autoregressive coefficients `-theta`.

    Raises:
        ValueError: Unless `0 < radius <= 1`.

    Example:
        An MA(1) process:

        >>> import jaxlds as jl
        >>> def build(params):
        ...     dynamics = jl.Linear([[0.0, 0.0], [1.0, 0.0]], [1.0, 0.0])
        ...     emission = jl.Linear([[1.0, params["theta"][0]]], [0.0])
        ...     return jl.LDS(jl.Stationary(), dynamics, emission)
        >>> jl.Parametric(build, {"theta": [0.3]}).constrain({"theta": jl.Invertible()}).constraints
        (('theta', Invertible(radius=0.9999)),)
    """


@dataclasses.dataclass(frozen=True)
class Positive(Constraint):
    """Keep each entry of a parameter non-negative, like a variance.

    An entry whose initial value is zero stays zero. It applies only to the `params` of a
    `Parametric` model or of a function: a fit keeps the covariances of blocks valid without it.

    Example:
        >>> import jaxlds as jl
        >>> def build(params):
        ...     dynamics = jl.Linear([[1.0]], [params["q"]])
        ...     return jl.LDS(jl.Diffuse(), dynamics, jl.Linear([[1.0]], [1.0]))
        >>> jl.Parametric(build, {"q": 1.0}).constrain({"q": jl.Positive()}).constraints
        (('q', Positive()),)
    """


@dataclasses.dataclass(frozen=True)
class Between(Constraint):
    """Keep each entry of a parameter within the interval [low, high].

    It applies only to the `params` of a `Parametric` model or of a function. A fit first moves an
    initial value that is outside the interval into it.

    Attributes:
        low: The lower bound.
        high: The upper bound.

    Raises:
        ValueError: Unless both bounds are finite and `low < high`.

    Example:
        >>> import jaxlds as jl
        >>> def build(params):
        ...     dynamics = jl.Linear([[params["rho"]]], [1.0])
        ...     return jl.LDS(jl.Stationary(), dynamics, jl.Linear([[1.0]], [1.0]))
        >>> jl.Parametric(build, {"rho": 0.5}).constrain({"rho": jl.Between(0, 0.99)}).constraints
        (('rho', Between(low=0, high=0.99)),)
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        if not -np.inf < self.low < self.high < np.inf:
            raise ValueError(f"Between expects finite low < high, got {self.low} and {self.high}")


def is_covariance(path: str) -> bool:
    """Return whether `path` is the covariance of a block, or of the components of its noise."""
    return path in COVARIANCE_PATHS or path in _MIXTURE_COVARIANCE_PATHS


def is_probabilities(path: str) -> bool:
    """Return whether the field at `path` sums to one along its last axis."""
    return path in _PROBABILITY_PATHS


def compute_labels(constraint: Constraint, path: str, regime_shape: Shape, shape: Shape) -> Labels:
    """Compute the labels of a field whose shape is `regime_shape + shape`.

    A constraint applies to each regime and mixture component separately. The exception is a `Free`
    or `Tied` whose array also has the axes of `regime_shape`: it applies to the field as a whole.
    """
    pattern = np.asarray(getattr(constraint, "mask", getattr(constraint, "labels", None)))
    if regime_shape and pattern.ndim > len(shape):
        assert isinstance(constraint, Free | Tied)
        if pattern.shape != regime_shape + shape:
            raise ValueError(
                f"The constraint on {path} has shape {pattern.shape}; "
                f"expected {shape} or {regime_shape + shape}"
            )
        # Validate each regime's slice. The empty path then skips the checks for covariances.
        for regime_pattern in pattern.reshape(-1, *shape):
            type(constraint)(regime_pattern).get_labels(path, shape)
        return constraint.get_labels("", regime_shape + shape)
    labels = constraint.get_labels(path, shape)
    regime_indices = np.arange(math.prod(regime_shape)).reshape(regime_shape + (1,) * len(shape))
    return np.where(labels < 0, -1, labels + regime_indices * (labels.max() + 1))


def find_distinct_rows(labels: Labels) -> Labels:
    """Return the distinct sorted rows of a probability table's labels. Each row sums to one."""
    return np.unique(np.sort(labels.reshape(-1, labels.shape[-1])), axis=0)


def find_adjacent_fixed_entries(free_mask: _Mask) -> _Mask:
    """Mark the fixed entries of covariances `(..., n, n)` in a free block's rows and columns."""
    diagonal = free_mask.diagonal(0, -2, -1)
    return ~free_mask & (diagonal[..., :, None] | diagonal[..., None, :])


def _enumerate_entries(free_mask: NDArray[np.bool_]) -> Labels:
    """Give each free entry a label of its own."""
    return np.where(free_mask, np.cumsum(free_mask).reshape(free_mask.shape) - 1, -1)


def _check_square(constraint: Constraint, path: str, shape: Shape) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"{path} has shape {shape}; {constraint} expects a square matrix")


def _convert_to_tuples(nested: int | list) -> _NestedTuple:
    return tuple(map(_convert_to_tuples, nested)) if isinstance(nested, list) else nested


def _is_permuted_block_diagonal(mask: NDArray[np.bool_]) -> bool:
    """Return whether `mask` is a symmetric and transitive relation between its rows."""
    return bool((mask == mask.T).all() and (mask == mask @ mask).all())
