"""Any model in the one form that the methods for regimes, functions and particles read.

The regime of the chain and the components of all mixtures form one joint regime with R values.
Each field of `initial`, `dynamics` and `emission` gets a leading axis of size V, which is R if any
field of its block varies by regime, and otherwise 1.

The fields are keyed by graph paths, which describe all Gaussian blocks alike: a `mean` becomes the
block's "bias", a mixture's `cov` its "cov", and a mixture's `probs` its "mixing". The leading axis
of "mixing" and of "chain.input_weights" indexes the chain's regime alone, with size K or 1.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxlds.linalg import random_draws
from jaxlds.linalg.angles import Indices
from jaxlds.models.blocks import (
    Density,
    Field,
    Gaussian,
    Linear,
    Mixture,
    Nonlinear,
    PerStep,
    is_wrapped,
    unwrap_field,
)
from jaxlds.models.composite import Composite
from jaxlds.models.emissions.base import Emission
from jaxlds.models.flat_model import (
    FlatModel,
    build_blocks,
    compute_stationary_distribution,
    pop_stationary_bias,
    unmark_placeholder,
)
from jaxlds.models.functions import PureFunction, trace_function
from jaxlds.models.initial import Stationary
from jaxlds.models.model import Model
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, Shape


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GraphLayout:
    """The static part of a model in graph form. Mappings are tuples of pairs, to be hashable.

    Attributes:
        regimes: The size of each axis of the joint regime, by block name.
        block_types: The type of each block other than the chain. `Gaussian`, `Mixture` and
            `Stationary` blocks count as `Linear`.
        functions: The user's functions by path, such as "emission.log_prob".
        diagonal_blocks: The names of the blocks whose covariance is a vector of variances.
        state_count: The dimension n of the continuous state; 0 in an HMM.
        lag_count: The number of previous observations on which an HMM's emission depends.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> layout = jl.Extended().build_graph(model, np.zeros((3, 1)), None).layout
        >>> layout.state_count, layout.regime_count, layout.is_gaussian("emission")
        (1, 1, True)
    """

    regimes: tuple[tuple[str, int], ...]
    block_types: tuple[tuple[str, type], ...]
    functions: tuple[tuple[str, PureFunction], ...]
    diagonal_blocks: frozenset[str]
    state_count: int
    lag_count: int

    @property
    def regime_shape(self) -> Shape:
        """The axes of the joint regime: the chain's, then one for each mixture."""
        return tuple(size for _, size in self.regimes)

    @property
    def regime_count(self) -> int:
        """The number R of joint regimes."""
        return math.prod(self.regime_shape)

    def get_block_type(self, block: str) -> type:
        """Return `Linear`, `Nonlinear`, `Density` or a subclass of `Emission`."""
        return dict(self.block_types)[block]

    def get_function(self, path: str) -> PureFunction:
        """Return a user's function. Only an emission's optional `sample` can be missing."""
        functions = dict(self.functions)
        if path not in functions:
            raise ValueError("emission is a Density without `sample`, so y cannot be drawn")
        return functions[path]

    def is_gaussian(self, block: str) -> bool:
        """Return whether a block is Gaussian given its parent and the joint regime."""
        return self.get_block_type(block) in (Linear, Nonlinear)

    def get_angle_indices(self, block: str) -> Indices:
        """Return the indices of a block's outputs that are angles: for "dynamics", of states."""
        return _get_angle_indices(dict(self.functions), block)


def _get_angle_indices(functions: dict[str, PureFunction], block: str) -> Indices:
    return functions[path].angle_indices if (path := f"{block}.fn") in functions else ()


def flatten_for_graph(
    model: Model, y: Float[Array, "... m"], inputs: Float[Array, "... k"] | None
) -> FlatModel[GraphLayout]:
    """Convert one model, not a stack, to graph form.

    Only the dtype of `y` and the widths of `y` and `inputs` are read. The width of `y` may be 0
    if it is unknown, as in the simulation of a `Density`.
    """
    blocks = build_blocks(model)
    n, m = blocks.sizes().states, y.shape[-1]
    fields = _collect_graph_fields(blocks)

    block_types, diagonal_blocks = {}, set()
    functions: dict[str, PureFunction] = {}
    for name in [name for name in blocks.BLOCK_TYPES if name != "chain"]:
        block = getattr(blocks, name)
        is_linear = isinstance(block, Gaussian | Mixture | Stationary)
        block_types[name] = Linear if is_linear else type(block)
        if isinstance(block, Nonlinear | Density):
            block_functions, captured_fields = _trace_block_functions(
                blocks,
                name,
                row_count=m if name == "emission" else n,
                input_count=None if inputs is None else inputs.shape[-1],
                dtype=y.dtype,
                state_angle_indices=_get_angle_indices(functions, "dynamics"),
            )
            functions |= block_functions
            regime_count = math.prod(blocks.regimes.values()) if blocks.has_regime_axes(name) else 1
            for path, value in captured_fields.items():
                fields[path] = jnp.broadcast_to(value, (regime_count, *value.shape))
        if f"{name}.cov" in fields:
            cov, is_per_step, _ = unwrap_field(fields[f"{name}.cov"])
            if cov.ndim - is_per_step == 2:
                diagonal_blocks.add(name)

    is_autoregressive = not n and "emission.weights" in fields
    layout = GraphLayout(
        regimes=tuple(blocks.regimes.items()),
        block_types=tuple(block_types.items()),
        functions=tuple(functions.items()),
        diagonal_blocks=frozenset(diagonal_blocks),
        state_count=n,
        lag_count=blocks.get_shape("emission.weights")[-1] // m if is_autoregressive else 0,
    )
    return FlatModel(fields, layout)


def get_graph_path(model: Composite, path: str) -> str:
    """Return the graph path of the model's field at `path`."""
    parsed = parse_path(path)
    if parsed.is_function_operand or isinstance(getattr(model, parsed.block), Emission):
        return path
    if _is_mixing_probs(model, path):
        return f"{parsed.block}.mixing"
    return f"{parsed.block}.{'bias' if parsed.name == 'mean' else parsed.name}"


def _is_mixing_probs(model: Composite, path: str) -> bool:
    return parse_path(path).name == "probs" and model.is_mixture_field(path)


def _collect_graph_fields(model: Composite) -> dict[str, Field]:
    """Return the fields by graph path, with regime axes and explicit initial moments."""
    fields = {
        get_graph_path(model, path): _add_regime_axis(model, path, field)
        for path, field in model.fields().items()
    }
    if len(model.get_initial_states(Stationary)):
        initial = _compute_stationary_by_regime(fields, model.sizes().states)
        fields |= {"initial.bias": initial.mean, "initial.cov": initial.cov}
    if isinstance(cov := fields.get("dynamics.cov"), PerStep) and cov.values.ndim == 4:
        # No transition uses entry 0, but it is still validated if T = 1, and it enters the time
        # average in a fit's preconditioner.
        first_cov = jax.vmap(unmark_placeholder)(cov.values[0])
        fields["dynamics.cov"] = PerStep(jnp.asarray(cov.values).at[0].set(first_cov))
    return fields


def _add_regime_axis(model: Composite, path: str, field: Field) -> Field:
    """Give a field the leading regime axis of the graph form, after its time axis if it has one."""
    array, is_per_step, is_per_regime = unwrap_field(field)

    def expand_step(value: Array) -> Array:
        if _is_mixing_probs(model, path) or path == "chain.input_weights":
            return value if is_per_regime else value[None]
        if parse_path(path).block == "chain":
            return value
        return model.broadcast_over_regimes(path, value)

    return PerStep(jax.vmap(expand_step)(array)) if is_per_step else expand_step(array)


def _compute_stationary_by_regime(fields: dict[str, Field], state_count: int) -> Gaussian:
    """Compute the stationary distribution of each regime's dynamics, with a leading axis V."""
    bias = pop_stationary_bias(fields)
    dynamics = Linear(fields["dynamics.weights"], fields["dynamics.cov"], bias)
    regime_axes = jax.tree.map(
        lambda field: int(isinstance(field, PerStep)), dynamics, is_leaf=is_wrapped
    )
    solve = functools.partial(compute_stationary_distribution, states=np.arange(state_count))
    return jax.vmap(solve, (regime_axes,))(dynamics)


def _trace_block_functions(
    model: Composite,
    name: str,
    row_count: int,
    input_count: int | None,
    dtype: DTypeLike,
    state_angle_indices: Indices,
) -> tuple[dict[str, PureFunction], dict[str, Array]]:
    """Trace the functions of the block `name`, and check the shapes of their results.

    Return the pure functions, and the traced values that they closed over, both by path.
    `row_count` is the size of the block's output, or 0 if that is unknown.
    """
    block, state_count = getattr(model, name), model.sizes().states
    param_paths = [
        path
        for path in model.fields()
        if (parsed := parse_path(path)).block == name and parsed.is_function_operand
    ]
    param_shapes = [
        model.get_shape(path)[len(model.get_regime_shape(path)) :] for path in param_paths
    ]
    params = jax.tree.unflatten(
        jax.tree.structure(block.params, is_wrapped),
        [jax.ShapeDtypeStruct(shape, dtype) for shape in param_shapes],
    )
    parents = {"z": jax.ShapeDtypeStruct((state_count,), dtype)} if state_count else {}
    if input_count is not None:
        parents["u"] = jax.ShapeDtypeStruct((input_count,), dtype)
    key = jax.eval_shape(lambda: random_draws.as_threefry_key(jax.random.key(0)))
    signatures = {
        "fn": parents,
        "log_prob": {"x": jax.ShapeDtypeStruct((row_count,), dtype)} | parents,
        "sample": {"key": key} | parents,
    }

    functions: dict[str, PureFunction] = {}
    captured_fields: dict[str, Array] = {}
    for attribute, arguments in signatures.items():
        function, path = getattr(block, attribute, None), f"{name}.{attribute}"
        if function is None or (attribute == "log_prob" and not row_count):
            continue
        angle_indices = getattr(block, "angle_indices", ())
        functions[path], captured = trace_function(
            path,
            function,
            params,
            param_paths,
            arguments,
            dtype,
            angle_indices,
            state_angle_indices,
        )
        captured_fields |= captured
        shape, may_be_scalar = functions[path].shape, attribute == "log_prob" or row_count == 1
        if row_count and shape != (row_count,) and not (may_be_scalar and shape == ()):
            raise ValueError(
                f"{path} returns shape {shape}; expected ({row_count},){' or ()' * may_be_scalar}"
            )
    return functions, captured_fields
