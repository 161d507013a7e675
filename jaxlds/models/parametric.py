"""Models whose blocks are a function of parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxlds.backend import fingerprint
from jaxlds.models.blocks import Field
from jaxlds.models.composite import Composite
from jaxlds.models.constraints import Constraint, Labels, compute_labels
from jaxlds.models.model import Model, Sizes
from jaxlds.models.paths import parse_path
from jaxlds.typing import PyTree, Shape

# A field as nested tuples: the value of each constant entry, and None for the other entries.
Pattern: TypeAlias = tuple[float | tuple[float | None, ...] | None, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class KnownStructure:
    """The properties of a linear-Gaussian model that hold for all values of its parameters.

    Attributes:
        patterns: Pairs of a field's path and the `Pattern` of its constant entries.
        regressors: Pairs of a state index and an input index. At each step, the emission weight
            of that state is the value of that input.
        diffuse: The indices of the states whose initial distribution is `Diffuse`.
    """

    patterns: tuple[tuple[str, Pattern], ...] = ()
    regressors: tuple[tuple[int, int], ...] = ()
    diffuse_states: tuple[int, ...] = ()

    def drop_patterns(self, block: str) -> "KnownStructure":
        """Return a copy without the patterns of the fields of `block`."""
        patterns = tuple(
            (path, pattern) for path, pattern in self.patterns if parse_path(path).block != block
        )
        return dataclasses.replace(self, patterns=patterns)


class _BuildTrace(NamedTuple):
    abstract_blocks: Composite  # With a `ShapeDtypeStruct` for each array.
    has_array_constants: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parametric(Model):
    """The model `build(params)`, for any parametrisation. A fit learns the `params`.

    The fields of this model are the leaves of `params`, and their paths are its keys, joined by
    dots. A bare array has the path "params". To make a stack of models, stack their leaves, or
    construct the model under `jax.vmap`. `Model` describes the methods and the other keyword-only
    arguments of all models.

    Attributes:
        build: A JAX function from `params` to one `LDS`, `HMM`, `SLDS` or `SSM`. Reuse the
            function object, because each new one is compiled again.
        params: Any pytree of arrays and numbers. Lists of numbers are converted to arrays.
        ranks: The number of axes of each leaf of `params` in one model, which the constructor
            records. Leaves with one more leading axis make a stack of models.

    Raises:
        TypeError: If `build` is not callable, or `params` has no leaves.

    Example:
        An AR(1) process with bounds on its two parameters:

        >>> import jaxlds as jl
        >>> def build(params):
        ...     dynamics = jl.Linear([[params["rho"]]], [params["q"]])
        ...     return jl.LDS(jl.Stationary(), dynamics, jl.Linear([[1.0]], [0.0]))
        >>> model = jl.Parametric(build, {"rho": 0.5, "q": 1.0})
        >>> model.constrain({"rho": jl.Between(0, 0.99), "q": jl.Positive()}).sizes().states
        1
    """

    build: Callable[[PyTree], Composite] = dataclasses.field(metadata={"static": True})
    params: PyTree
    ranks: tuple[int, ...] | None = dataclasses.field(
        default=None, metadata={"static": True}, kw_only=True, repr=False
    )

    def __post_init__(self) -> None:
        if self.ranks is None:
            params = jax.tree.map(_convert_if_list, self.params, is_leaf=_is_list_of_numbers)
            if not callable(self.build) or not jax.tree.leaves(params):
                raise TypeError("Parametric expects a function, and at least one parameter for it")
            object.__setattr__(self, "params", params)
            object.__setattr__(self, "ranks", tuple(map(np.ndim, jax.tree.leaves(params))))

    def fields(self) -> dict[str, Field]:
        return {
            jax.tree_util.keystr(key_path, simple=True, separator=".") or "params": leaf
            for key_path, leaf in jax.tree.leaves_with_path(self.params)
        }

    def replace(self, fields: Mapping[str, Field]) -> Self:
        old_fields = self.fields()
        if unknown_paths := fields.keys() - old_fields.keys():
            raise ValueError(
                f"Cannot replace {unknown_paths.pop()!r}; expected one of {list(old_fields)}"
            )
        leaves = [_convert_if_list(leaf) for leaf in (old_fields | dict(fields)).values()]
        params = jax.tree.unflatten(jax.tree.structure(self.params), leaves)
        return dataclasses.replace(self, params=params)

    def sizes(self) -> Sizes:
        return self.abstract_blocks.sizes()._replace(stack=self.stack)

    @property
    def stack(self) -> Shape:
        assert self.ranks is not None
        shapes = {path: np.shape(leaf) for path, leaf in self.fields().items()}
        # A leaf with too few axes gets two leading axes, which fail the check below.
        leading_shapes = {
            shape[: len(shape) - rank] if len(shape) >= rank else (0, 0)
            for shape, rank in zip(shapes.values(), self.ranks, strict=True)
        }
        if len(leading_shapes) > 1 or len(next(iter(leading_shapes))) > 1:
            raise ValueError(
                f"params has shapes {shapes}; expected {self.ranks} axes, "
                "or in a stack of models one more leading axis on each"
            )
        return leading_shapes.pop()

    @property
    def structure(self) -> KnownStructure:
        """The properties that hold for all `params`. None are known for an arbitrary `build`."""
        return KnownStructure()

    @property
    def abstract_blocks(self) -> Composite:
        """The result of `build` for one model, with a `ShapeDtypeStruct` for each array."""
        return self._get_build_trace().abstract_blocks

    @property
    def has_private_constants(self) -> bool:
        """Whether `build` closes over arrays, which may be data that no disk cache should hold."""
        return self._get_build_trace().has_array_constants

    def is_covariance(self, path: str) -> bool:
        return False

    def _get_build_trace(self) -> _BuildTrace:
        stack_rank = len(self.stack)
        leaves, treedef = jax.tree.flatten(self.params)
        shapes = tuple(np.shape(leaf)[stack_rank:] for leaf in leaves)
        return _trace_build(self.build, treedef, shapes)

    def _describe_parts(self) -> str:
        return getattr(self.build, "__name__", type(self.build).__name__)

    def _compute_labels(self, path: str, constraint: Constraint) -> Labels:
        # The prefix keeps a key such as "dynamics.cov" from being taken for that field of a block.
        return compute_labels(constraint, f"params[{path!r}]", (), self.get_shape(path))


def _is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, int | float) for item in jax.tree.leaves(value)
    )


def _convert_if_list(value: Field) -> Field:
    return np.asarray(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=256)
def _trace_build(
    build: Callable[[PyTree], Composite],
    treedef: jax.tree_util.PyTreeDef,
    shapes: tuple[Shape, ...],
) -> _BuildTrace:
    """Trace `build` on abstract params, and check that it returns one consistent model."""

    def build_and_check(params: PyTree) -> Composite:
        model = build(params)
        if not isinstance(model, Composite) or model.sizes().stack:
            raise TypeError(
                f"build returned a {type(model).__name__}; expected one LDS, HMM, SLDS or SSM"
            )
        return model

    dtype = jnp.result_type(float)
    params = jax.tree.unflatten(treedef, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])
    closed_jaxpr, blocks = jax.make_jaxpr(build_and_check, return_shape=True)(params)
    return _BuildTrace(blocks, fingerprint.has_array_constants(closed_jaxpr))
