"""The conditional distribution of each type of block: its log-density, draws and moments.

A block's *parent* is what it is conditioned on: the state, the lagged observations, or None.
Arrays are laid out as in `graph`, and all arguments have the same number of batch axes.

Gaussian noise with a covariance matrix is written as `upper.T @ e`, for independent *components*
e with the standard deviations `deviations`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Shaped

from jaxlds import backend
from jaxlds.inference.graph import Fields, Graph, create_nan_flag
from jaxlds.linalg import angles, matrices, random_draws, semidefinite, ud_factor
from jaxlds.models.blocks import Density, Nonlinear
from jaxlds.models.emissions.base import Emission
from jaxlds.models.graph_model import GraphLayout
from jaxlds.typing import Array, KeyArray, Scalar, Tree

Parent: TypeAlias = Float[Array, "n ..."] | None
_Rows: TypeAlias = Float[Array, "rows ..."]  # One vector of a block, with batch axes.
_Start = TypeVar("_Start", int, None)


def vmap_trailing_axes(function: Callable[..., Tree], depth: int) -> Callable[..., Tree]:
    """Vectorise `function` over the last `depth` axes of its arguments, which broadcast."""
    if not depth:
        return function
    inner_function = vmap_trailing_axes(function, depth - 1)

    def map_last_axis(*args: Array) -> Tree:
        axes = [-1 if arg.shape[-1] > 1 else None for arg in args]
        args = tuple(arg if axis else arg[..., 0] for arg, axis in zip(args, axes, strict=True))
        if not any(axes):
            return jax.tree.map(lambda leaf: leaf[..., None], inner_function(*args))
        return jax.vmap(inner_function, axes, -1)(*args)

    return map_last_axis


def _compute_noise_terms(block: str, is_diagonal: bool, cov: Array) -> Fields:
    terms, variances = {}, cov
    if not is_diagonal:
        upper, variances = semidefinite.factorise_differentiably(cov)
        terms = {"upper": upper, "whitener": ud_factor.compute_whitener(upper)}
    deviations = semidefinite.safe_sqrt(variances)
    scale = semidefinite.safe_reciprocal(deviations) + 0 * deviations  # This keeps a NaN.
    log_scale = jnp.log(jnp.where(variances == 0, 1, scale))
    terms |= {"deviations": deviations, "scale": scale, "log_scale": log_scale}
    return {f"{block}.{name}": term for name, term in terms.items()}


def add_noise_terms(graph: Graph) -> Graph:
    """Add the fields that the density and the draws of each Gaussian block read; see `graph`."""
    layout = graph.layout
    for block, _ in layout.block_types:
        if layout.is_gaussian(block):
            is_diagonal = block in layout.diagonal_blocks
            compute_terms = functools.partial(_compute_noise_terms, block, is_diagonal)
            graph = graph.add_derived_fields(compute_terms, f"{block}.cov")
    return graph


def compute_singularity_flag(graph: Graph, block: str) -> Scalar:
    """Return NaN if `block` has a singular covariance, and else 0, after `add_noise_terms`."""
    if not graph.layout.is_gaussian(block):
        return jnp.zeros((), graph.y.dtype)
    scale = graph.get_over_time(f"{block}.scale")
    return create_nan_flag((scale > 0).all(), scale)


def mask_missing(fields: Fields) -> Fields:
    """Add "observed_mask", and fill the missing values of "y". An infinite value becomes NaN."""
    y = fields["y"]
    observed_mask = ~jnp.isnan(y)
    y = jnp.where(observed_mask, y, fields.get("fill_value", 0))
    return fields | {
        "observed_mask": observed_mask.astype(y.dtype),
        "y": jnp.where(jnp.isfinite(y), y, jnp.nan),
    }


def add_fill_value(graph: Graph) -> Graph:
    """Add a "fill_value" in the emission's support, if its log-density may be NaN at y = 0.

    The support of a `Density` is unknown, so it gets a value that was observed.
    """
    emission_type = graph.layout.get_block_type("emission")
    if emission_type is Density:
        fill_value = jnp.nan_to_num(jnp.nanmax(lax.stop_gradient(graph.y), 0), nan=1)
    elif typical_value := getattr(emission_type, "TYPICAL", 0):
        fill_value = jnp.full_like(graph.y[0], typical_value)
    else:
        return graph
    return graph._replace(fixed=graph.fixed | {"fill_value": fill_value})


def _call_function(
    layout: GraphLayout,
    fields: Fields,
    block: str,
    name: str,
    leading_args: tuple[Array, ...],
    parent: Parent,
    batch_rank: int,
) -> Array:
    """Call a user's function with its params, `leading_args`, and any parent and inputs."""
    function = layout.get_function(f"{block}.{name}")
    conditions = [arg for arg in (parent, fields.get(f"{block}.inputs")) if arg is not None]
    call = vmap_trailing_axes(function.call, batch_rank)
    return call(*function.select_operands(fields), *leading_args, *conditions)


@overload
def add_linear_terms(fields: Fields, block: str, parent: Parent, start: Array) -> Array: ...
@overload
def add_linear_terms(
    fields: Fields, block: str, parent: Parent, start: _Start
) -> Array | _Start: ...
def add_linear_terms(
    fields: Fields, block: str, parent: Parent, start: Array | int | None
) -> Array | int | None:
    """Compute `start + weights @ parent + input_weights @ inputs`, without the absent terms.

    Return `start`, which may be None, if both products are absent.
    """
    total = start
    for name, regressor in ("weights", parent), ("input_weights", fields.get(f"{block}.inputs")):
        if regressor is not None and f"{block}.{name}" in fields:
            term = matrices.matvec(fields[f"{block}.{name}"], regressor)
            total = term if total is None else total + term
    return total


def compute_mean(layout: GraphLayout, fields: Fields, block: str, parent: Parent) -> _Rows:
    """Compute the mean of a Gaussian block given its parent."""
    cov = fields[f"{block}.cov"]
    zeros = jnp.zeros_like(cov if block in layout.diagonal_blocks else cov[0])
    bias = fields.get(f"{block}.bias", zeros)
    if layout.get_block_type(block) is not Nonlinear:
        return add_linear_terms(fields, block, parent, bias)
    value = _call_function(layout, fields, block, "fn", (), parent, zeros.ndim - 1)
    return (value if value.ndim == zeros.ndim else value[None]) + bias


def compute_residual(
    layout: GraphLayout, fields: Fields, block: str, x: _Rows, parent: Parent
) -> _Rows:
    """Compute `x` minus the mean of a Gaussian block, modulo 2 pi for angles."""
    difference = x - compute_mean(layout, fields, block, parent)
    return angles.wrap_difference(difference, layout.get_angle_indices(block))


def to_components(fields: Fields, block: str, residual: _Rows) -> _Rows:
    """Convert a residual of `block` to the independent components of its noise."""
    whitener = fields.get(f"{block}.whitener")
    return residual if whitener is None else matrices.matvec(whitener, residual)


def from_components(fields: Fields, block: str, components: _Rows) -> _Rows:
    """Invert `to_components`."""
    upper = fields.get(f"{block}.upper")
    return components if upper is None else matrices.vecmat(components, upper)


def _has_correlated_channels(fields: Fields) -> bool:
    return "emission.whitener" in fields and len(fields["observed_mask"]) != 1


def marginalise_missing_channels(fields: Fields) -> Fields:
    """Refactorise the emission noise for the observed channels. The others get unit variance."""
    if not _has_correlated_channels(fields):
        return fields
    observed_mask = fields["observed_mask"]
    observed_cov = matrices.outer(observed_mask, observed_mask) * fields["emission.cov"]
    cov = observed_cov + matrices.create_diagonal(1 - observed_mask)
    (upper, variances), *_ = semidefinite.eliminate((cov + matrices.transpose(cov)) / 2)
    scale = semidefinite.safe_reciprocal(semidefinite.safe_sqrt(variances))
    whitener = ud_factor.compute_whitener(upper)
    scale = scale + 0 * variances  # This keeps a NaN.
    return fields | {
        "emission.whitener": whitener,
        "emission.scale": scale,
        "emission.log_scale": jnp.log(scale),
    }


def call_with_marginal_noise(function: Callable[[Fields], Tree], fields: Fields) -> Tree:
    """Return `function(marginalise_missing_channels(fields))`.

    The factorisation is skipped at steps where all channels, or none, are observed.
    """
    if not _has_correlated_channels(fields):
        return function(fields)
    observed_mask = fields["observed_mask"]
    is_partial = backend.any_in_group(observed_mask != observed_mask[0])
    return lax.cond(
        is_partial, lambda: function(marginalise_missing_channels(fields)), lambda: function(fields)
    )


def compute_noise_log_prob(
    fields: Fields,
    block: str,
    residual: _Rows,
    observed_mask: Shaped[Array, "rows ..."] | None = None,
) -> Float[Array, "..."]:
    """Compute log N(residual; 0, cov). A component with zero variance adds only a constant."""
    residual = residual if observed_mask is None else observed_mask * residual
    standardised = to_components(fields, block, residual) * fields[f"{block}.scale"]
    terms = fields[f"{block}.log_scale"] - (standardised**2 + math.log(2 * math.pi)) / 2
    return (terms if observed_mask is None else observed_mask * terms).sum(0)


def _build_emission(
    layout: GraphLayout, fields: Fields, parent: Parent
) -> tuple[Emission, Array | int]:
    """Return the model's `Emission` with the arrays in `fields`, and its `effect` argument."""
    emission_type = layout.get_block_type("emission")
    names = [field.name for field in dataclasses.fields(emission_type)]
    effect = add_linear_terms(fields, "emission", parent, None)
    emission = emission_type(**{name: fields.get(f"emission.{name}") for name in names})
    return emission, 0 if effect is None else effect


def _sum_observed(terms: Array, observed_mask: Array | None) -> Array:
    return (terms if observed_mask is None else jnp.where(observed_mask > 0, terms, 0)).sum(0)


def compute_log_prob(
    layout: GraphLayout, fields: Fields, block: str, x: Shaped[Array, "rows ..."], parent: Parent
) -> Float[Array, "..."]:
    """Compute log p(x | parent) for any block.

    For the emission, only the observed channels count. Its `fields` must have passed through
    `mask_missing` and `marginalise_missing_channels`.
    """
    observed_mask = fields["observed_mask"] if block == "emission" else None
    if layout.is_gaussian(block):
        residual = compute_residual(layout, fields, block, x, parent)
        return compute_noise_log_prob(fields, block, residual, observed_mask)
    if layout.get_block_type(block) is not Density:
        emission, effect = _build_emission(layout, fields, parent)
        return _sum_observed(emission.log_prob(x, effect), observed_mask)
    terms = _call_function(layout, fields, block, "log_prob", (x,), parent, x.ndim - 1)
    if terms.ndim >= x.ndim:
        return _sum_observed(terms, observed_mask)
    if observed_mask is None:
        return terms
    # One joint log-density cannot omit single channels, so a partly observed step is invalid.
    log_density = jnp.where(observed_mask[0] > 0, terms, 0)
    return log_density + create_nan_flag((observed_mask == observed_mask[:1]).all(0), x)


def compute_emission_terms(
    layout: GraphLayout, fields: Fields, parent: Parent
) -> Array | tuple[Array, Array]:
    """Compute the arrays through which the emission's log-density depends on `fields`.

    They are the residual and the covariance of a Gaussian, and otherwise the log-density itself.
    """
    if not layout.is_gaussian("emission"):
        return compute_log_prob(layout, fields, "emission", fields["y"], parent)
    return compute_residual(layout, fields, "emission", fields["y"], parent), fields["emission.cov"]


def compute_emission_gradients(
    layout: GraphLayout, fields: Fields, parent: Parent
) -> float | tuple[Array, Array]:
    """Differentiate the emission's log-density with respect to `compute_emission_terms`.

    For a Gaussian with residual e and covariance R, the gradients are -u and (u u' - inv(R)) / 2,
    where u = inv(R) e. This closed form is several times faster than automatic differentiation.
    """
    if not layout.is_gaussian("emission"):
        return 1.0
    observed_mask, scale = fields["observed_mask"], fields["emission.scale"]
    residual = observed_mask * compute_residual(layout, fields, "emission", fields["y"], parent)
    precisions = scale * scale
    u = to_components(fields, "emission", residual) * precisions
    if (whitener := fields.get("emission.whitener")) is None:
        return -u, (u * u - observed_mask * precisions) / 2
    u = matrices.vecmat(u, whitener)
    inverse_cov = matrices.transposed_matmul(precisions[:, None] * whitener, whitener)
    return -u, (matrices.outer(u, u) - observed_mask[:, None] * inverse_cov) / 2


def sample_block(
    key: KeyArray, layout: GraphLayout, fields: Fields, block: str, parent: Parent, count: int
) -> Shaped[Array, "rows count"]:
    """Draw `count` values of a block, along one batch axis. Gaussian draws are differentiable."""
    if layout.is_gaussian(block):
        deviations = fields[f"{block}.deviations"]
        noise = random_draws.sample_normal(key, (len(deviations), count), deviations.dtype)
        mean = compute_mean(layout, fields, block, parent)
        return mean + from_components(fields, block, noise * deviations)
    # A `Density` is traced for this type of key, and `jax.random.poisson` accepts no other.
    key = random_draws.as_threefry_key(key)
    if layout.get_block_type(block) is Density:
        keys = jax.random.split(key, count)
        draws = _call_function(layout, fields, block, "sample", (keys,), parent, 1)
        return draws.reshape(-1, count)
    emission, effect = _build_emission(layout, fields, parent)
    first_field = jax.tree.leaves(emission)[0]
    zeros = jnp.zeros((len(first_field), count), first_field.dtype)
    return emission.sample(key, effect + zeros).astype(first_field.dtype)


def compute_emission_moments(
    layout: GraphLayout, fields: Fields, parent: Parent
) -> tuple[_Rows, Float[Array, "rows rows ..."]]:
    """Compute the mean and covariance matrix of y given the emission's parent."""
    if layout.is_gaussian("emission"):
        mean, cov = compute_mean(layout, fields, "emission", parent), fields["emission.cov"]
        return mean, matrices.create_diagonal(cov) if "emission" in layout.diagonal_blocks else cov
    emission, effect = _build_emission(layout, fields, parent)
    mean, cov = emission.moments(effect)
    return mean, matrices.create_diagonal(cov) if cov.ndim == mean.ndim else cov
