"""Centre and orthogonalise the inputs of a fit, as far as its free parameters can compensate.

The maximum, and the sequence of steps to it, are then invariant to such affine changes of the
inputs. Otherwise an input like the calendar year is almost collinear with an intercept or with a
constant diffuse state.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxlds.backend import closures
from jaxlds.inference.problem import Problem
from jaxlds.linalg import log_space, ud_factor
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.models.blocks import Linear, MarkovChain, PerStep
from jaxlds.models.composite import Composite
from jaxlds.models.emissions.categorical import Categorical
from jaxlds.models.emissions.poisson import Poisson
from jaxlds.models.flat_model import build_blocks, get_abstract_blocks
from jaxlds.models.initial import Diffuse, Stationary, StationaryAt
from jaxlds.models.model import Model
from jaxlds.models.parametric import Parametric
from jaxlds.typing import AnyArray, Array, BoolScalar

# For each type of block, the field that can compensate for a shift of the inputs.
_INTERCEPT_FIELDS = {
    Linear: "bias",
    Poisson: "rate",
    Categorical: "probs",
    MarkovChain: "transition",
}


def _get_blocks_with_inputs(model: Model) -> list[str]:
    """Return the names of the blocks that have input weights; none unless it is a `Composite`."""
    names = model.BLOCK_TYPES if isinstance(model, Composite) else ()
    return [name for name in names if f"{name}.input_weights" in model.fields()]


def _is_fully_free(model: Model, path: str) -> bool:
    """Return whether the field exists, and has no fixed or tied entry."""
    if path not in model.fields():
        return False
    labels = model.get_labels(path)
    return bool(labels.max() + 1 == labels.size)


def _has_free_input_weights(model: Model) -> bool:
    """Return whether the input weights can compensate for any linear mixing of the inputs."""
    paths = [f"{name}.input_weights" for name in _get_blocks_with_inputs(model)]
    return bool(paths) and all(_is_fully_free(model, path) for path in paths)


def _find_intercept_path(model: Model, block_name: str) -> str | None:
    """Return the path of the free field that compensates for a shift of the block's inputs."""
    assert isinstance(model, Composite)
    path = f"{block_name}.{_INTERCEPT_FIELDS.get(type(getattr(model, block_name)))}"
    weights_path = f"{block_name}.input_weights"
    if not _is_fully_free(model, path) or isinstance(model.fields()[weights_path], PerStep):
        return None
    assumes_zero_inputs = block_name == "dynamics" and not isinstance(model.initial, StationaryAt)
    if assumes_zero_inputs and len(model.get_initial_states(Stationary)):
        return None
    # The shift differs between the regimes of the weights, so the intercept must do so too.
    covers_regimes = set(model.get_regime_axes(weights_path)) <= set(model.get_regime_axes(path))
    return path if block_name == "chain" or covers_regimes else None


def _find_constant_fields(model: Model) -> dict[str, AnyArray]:
    """Return the fields of the model's blocks that depend on neither parameters nor time.

    A `Parametric` model with patterns gives those instead, with NaN for each entry that varies.
    """
    if isinstance(model, Parametric) and model.structure.patterns:
        return {path: np.array(pattern, float) for path, pattern in model.structure.patterns}
    arrays = model.get_arrays()
    free_fields = {path: x for path, x in arrays.items() if model.free_entries(path).any()}
    dependent_paths = closures.find_dependent_keys(
        lambda fields: build_blocks(model.with_arrays(fields)).get_arrays(), free_fields
    )
    return {
        path: field
        for path, field in build_blocks(model).fields().items()
        if path not in dependent_paths and not isinstance(field, PerStep)
    }


def _has_diffuse_intercepts(model: Model) -> BoolScalar | bool:
    """Return whether each channel has a diffuse state that adds a constant to it alone."""
    states = get_abstract_blocks(model).get_initial_states(Diffuse)
    paths = "dynamics.weights", "emission.weights"
    if not len(states) or not (fields := _find_constant_fields(model)).keys() >= set(paths):
        return False
    transition, loadings = (fields[path][:, states] for path in paths)
    is_intercept = (transition == np.eye(len(transition))[:, states]).all(0)
    is_intercept &= (loadings != 0).sum(0) == 1
    # A NaN loading varies with the parameters: it is non-zero, but neither positive nor negative.
    return (is_intercept & ((loadings > 0) | (loadings < 0))).any(1).all()


def _find_shiftable_inputs(model: Model, input_count: int) -> Bool[AnyArray, "k"]:
    """Mark the inputs whose shift does not change the set of distributions that can be fitted."""
    is_shiftable: AnyArray = np.ones(input_count, bool)
    blocks = get_abstract_blocks(model)
    if isinstance(model, Parametric):  # These inputs are the emission weights of states.
        is_shiftable[[column for _, column in model.structure.regressors]] = False
    for name in _get_blocks_with_inputs(blocks):
        if isinstance(model, Parametric) or _find_intercept_path(model, name) is None:
            is_constant = not isinstance(blocks.fields()[f"{name}.input_weights"], PerStep)
            is_shiftable = is_shiftable & (
                name == "emission" and is_constant and _has_diffuse_intercepts(model)
            )
    return is_shiftable


def _shift_intercept(block: object, intercept: Array, shift: Array) -> Array:
    """Add `shift` to the `intercept` field of `block`, on the scale of its link function."""
    if isinstance(block, Linear):
        return intercept + shift
    logits = log_space.safe_log(intercept) + shift
    if isinstance(block, Poisson):
        return jnp.exp(logits)
    # Each row keeps its sum, so that an invalid distribution stays invalid.
    return jax.nn.softmax(logits) * intercept.sum(-1)[..., None]


class InputBasis(NamedTuple):
    """The affine map `inputs = origin + standardized_inputs @ mixing`.

    Attributes:
        origin: The mean of each input that is centred, and zero for the others.
        mixing: A unit upper triangular matrix.
        initial_inputs: The user's `StationaryAt.inputs`, kept so that they are restored exactly.
    """

    origin: Float[Array, "k"]
    mixing: Float[Array, "k k"]
    initial_inputs: Float[Array, "k"] | None = None

    def standardize_model(self, model: Model) -> Model:
        """Convert a model of the user's inputs to the equivalent one of standardised inputs."""
        arrays, updates = model.get_arrays(), {}
        if "initial.inputs" in arrays:
            centered = arrays["initial.inputs"] - self.origin
            updates["initial.inputs"] = centered @ ud_factor.compute_whitener(self.mixing).T
        for name in _get_blocks_with_inputs(model):
            weights_path = f"{name}.input_weights"
            if _has_free_input_weights(model):
                updates[weights_path] = arrays[weights_path] @ self.mixing.T
            if (path := _find_intercept_path(model, name)) is not None:
                shift = arrays[weights_path] @ self.origin
                updates[path] = _shift_intercept(getattr(model, name), arrays[path], shift)
        return model.with_arrays(updates)

    def restore_model(self, model: Model) -> Model:
        """Invert `standardize_model`."""
        unmixing = ud_factor.compute_whitener(self.mixing).T
        model = InputBasis(-self.origin @ unmixing, unmixing).standardize_model(model)
        updates = {} if self.initial_inputs is None else {"initial.inputs": self.initial_inputs}
        return model.replace(updates)

    def is_restorable(self, model: Model) -> BoolScalar:
        """Return False if a rate or probability at zero inputs would overflow or underflow."""
        restored = self.restore_model(model)
        checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(restored)]
        for name in _get_blocks_with_inputs(model):
            path = _find_intercept_path(model, name)
            if path is not None and not isinstance(getattr(model, name), Linear):
                old, new = model.get_arrays()[path], restored.get_arrays()[path]
                checks.append(((new > 0) | (old < jnp.finfo(old.dtype).eps)).all())
        return jnp.stack(checks).all()


def _count_observed_steps(y: Array, inputs: Float[Array, "*rows k"]) -> Float[Array, "*rows 1"]:
    """Count the observed time steps that read each row of `inputs`, which sequences may share."""
    counts = (~jnp.isnan(y)).any(-1, keepdims=True).astype(y.dtype)
    counts = counts.sum(0) if counts.ndim > inputs.ndim else counts
    return jnp.broadcast_to(counts, (*inputs.shape[:-1], 1))


def _average_rows(chunks: list[Array], counts: list[Array]) -> Float[Array, "k"]:
    """Average the rows of all `chunks`, weighted by `counts`. Rows with a count of 0 may be NaN."""
    sums = (
        jnp.where(count > 0, count * chunk, 0).reshape(-1, chunk.shape[-1]).sum(0)
        for count, chunk in zip(counts, chunks, strict=True)
    )
    return jnp.asarray(sum(sums)) * safe_reciprocal(jnp.asarray(sum(x.sum() for x in counts)))


def _orthogonalize_columns(
    chunks: list[Array], counts: list[Array], min_mean_squares: Float[Array, "k"]
) -> tuple[list[Array], Float[Array, "k k"]]:
    """Apply modified Gram-Schmidt, and return the residuals and the strictly upper coefficients."""
    input_count = len(min_mean_squares)

    def eliminate_column(chunks: list[Array], j: Array) -> tuple[list[Array], Array]:
        products = _average_rows([x * x[..., j, None] for x in chunks], counts)
        is_projected = (jnp.arange(input_count) > j) & (products[j] > min_mean_squares[j])
        coefficients = jnp.where(is_projected, products / products[j], 0)
        return [x - x[..., j, None] * coefficients for x in chunks], coefficients

    return lax.scan(eliminate_column, chunks, jnp.arange(input_count))


def _compute_basis(
    model: Model, inputs: list[Array], counts: list[Array]
) -> tuple[InputBasis, Bool[Array, "k"]]:
    """Compute the basis, and mark the non-zero inputs that it reduces to rounding error."""
    input_count, dtype = inputs[0].shape[-1], inputs[0].dtype
    is_shiftable = _find_shiftable_inputs(model, input_count)
    origin = jnp.where(is_shiftable, _average_rows(inputs, counts), 0)
    relative_tolerance = (4 * jnp.finfo(dtype).eps) ** 2
    min_mean_squares = relative_tolerance * _average_rows([x * x for x in inputs], counts)
    residuals, mixing = [x - origin for x in inputs], jnp.eye(input_count, dtype=dtype)
    if _has_free_input_weights(model) and input_count > 1:
        residuals, coefficients = _orthogonalize_columns(residuals, counts, min_mean_squares)
        mixing += coefficients
    is_redundant = _average_rows([x * x for x in residuals], counts) <= min_mean_squares
    initial_inputs = model.fields().get("initial.inputs") if isinstance(model, Composite) else None
    return InputBasis(origin, mixing, initial_inputs), is_redundant & (min_mean_squares > 0)


def standardize_inputs(problems: Sequence[Problem]) -> tuple[list[Problem], InputBasis | None]:
    """Express the chunks of one fit's data, and the model that they share, in standardised inputs.

    The basis is None if there are no inputs, or if a user's function may read them.
    """
    model = problems[0].model
    inputs = [problem.inputs for problem in problems if problem.inputs is not None]
    if not inputs or get_abstract_blocks(model).has_functions:
        return list(problems), None
    counts = [_count_observed_steps(p.y, x) for p, x in zip(problems, inputs, strict=True)]
    basis, is_redundant = _compute_basis(model, lax.stop_gradient(inputs), counts)
    model, unmixing = basis.standardize_model(model), ud_factor.compute_whitener(basis.mixing).T

    standardized = []
    for problem, chunk, count in zip(problems, inputs, counts, strict=True):
        is_padding = lax.cumsum(count, count.ndim - 2, reverse=True) == 0
        chunk = (chunk - basis.origin) @ unmixing
        # The residual of a constant or collinear input is rounding error, which must not be fitted.
        chunk = jnp.where(is_padding | (is_redundant & (count > 0)), 0, chunk)
        standardized.append(dataclasses.replace(problem, model=model, inputs=chunk))
    return standardized, basis
