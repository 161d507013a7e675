"""Standard errors from the observed information.

The observed information H is the negative Hessian of the objective in the fit's p unconstrained
coordinates. It comes from central differences of the exact gradient. The delta method then gives
the covariance of the estimates, whose Jacobian with respect to the coordinates is J::

    Cov(estimates) = J pinv(H) J'

An estimate is unidentified if its row of J has a component in the null space of H.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxlds import backend
from jaxlds.api import chunking, padding
from jaxlds.api.arguments import Arguments
from jaxlds.backend import bucketing
from jaxlds.diagnostics.parameter_counts import count_parameters
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem, is_traced
from jaxlds.optimize.objective import Objective, Prior
from jaxlds.optimize.point import sum_by_label
from jaxlds.optimize.result import Fit
from jaxlds.optimize.status import Status
from jaxlds.typing import Array, BoolScalar, HostArray

BoundaryMasks: TypeAlias = dict[str, Bool[Array, "..."]]  # As in `Fit.at_boundary`.

MAX_PARAMETERS = 2000
_DIFFERENCE_STEP = 1e-3  # In approximate standard errors.
_MIN_EIGENVALUE = 1e-6  # Of the information with a unit diagonal. A smaller one counts as zero.
_REFINEMENT_COUNT = 3
_MAX_OFFSETS_PER_CALL = 16
_MAX_MATRIX_ENTRIES_PER_CALL = 2**22  # Each offset holds a (p, p) matrix.


class StandardErrors(NamedTuple):
    """Arrays with the shapes of the free fields, by path."""

    values: dict[str, Float[HostArray, "..."]]
    unidentified: dict[str, Bool[HostArray, "..."]]


class _Linearization(NamedTuple):
    """The quantities that are needed only at the estimates, in unconstrained coordinates."""

    is_free: Bool[Array, "*batch p"]  # False for a coordinate whose estimate is on a boundary.
    unit: Float[Array, "*batch p"]  # The scale of each coordinate.
    information_diagonal: Float[Array, "*batch p"]  # An approximation, for steps of one `unit`.
    jacobians: dict[str, Float[Array, "... p"]]  # Of the estimates, by path.


class _Spectrum(NamedTuple):
    """The eigendecomposition of `scale[:, None] * information * scale`, whose diagonal is 1."""

    eigenvalues: Float[HostArray, "*batch p"]
    eigenvectors: Float[HostArray, "*batch p p"]
    scale: Float[HostArray, "*batch p"]  # 0 for a coordinate on a boundary or without information.


def _evaluate_offset(
    prior: Prior | None,
    method: Method,
    needs_linearization: BoolScalar,
    problems: list[Problem],
    at_boundary: BoundaryMasks,
    offset: Float[Array, "p"],
) -> tuple[Float[Array, "p"], _Linearization]:
    """Compute the gradient at `offset` from one model's estimates, and optionally linearise."""
    problems = [dataclasses.replace(problem, index=None) for problem in problems]
    objective = Objective.from_problems(problems, method, prior)
    parameterization, origin = objective.parameterization, objective.get_initial_point()
    vector = parameterization.pack(origin) + offset
    evaluation = objective.evaluate(parameterization.unpack(vector, origin))

    def compute_estimates(vector: Array) -> dict[str, Array]:
        point = parameterization.unpack(vector, origin)
        model = objective.restore_units(parameterization.build(point))
        return {path: model.get_arrays()[path] for path in origin}

    def linearize() -> _Linearization:
        unit, information, second_order_term, *_ = evaluation.compute_curvature()
        is_free = parameterization.pack(jax.tree.map(lambda mask: 1.0 * mask, at_boundary)) == 0
        jacobians = jax.jacfwd(compute_estimates)(vector)
        diagonal = jnp.diag(information) + abs(second_order_term)
        return _Linearization(is_free, unit, diagonal, jacobians)

    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(linearize))
    gradient = parameterization.pack(evaluation.gradient, sum_by_label)
    return gradient, lax.cond(needs_linearization, linearize, lambda: zeros)


@functools.partial(backend.jit, subject="diagnose", static_argnums=(0,))
def _evaluate_offsets(
    prior: Prior | None,
    problems: list[Problem],
    method: Method,
    at_boundary: BoundaryMasks,
    offsets: Float[Array, "*batch offsets p"],
    needs_linearization: BoolScalar,
) -> tuple[Float[Array, "*batch offsets p"], _Linearization]:
    """Compute the gradient at each offset, and optionally the linearisation at the first.

    `needs_linearization` is an operand, so that one compiled program serves both purposes.
    """
    evaluate = functools.partial(_evaluate_offset, prior, method, needs_linearization)

    def evaluate_model(
        problems: list[Problem], at_boundary: BoundaryMasks, offsets: Array
    ) -> tuple[Array, _Linearization]:
        fused = functools.partial(backend.fuse_operations, evaluate, problems, at_boundary)
        gradients, linearizations = jax.vmap(fused)(offsets)
        return gradients, jax.tree.map(lambda leaf: leaf[0], linearizations)

    with backend.standard_numerics():
        if not problems[0].model.stack:
            return evaluate_model(problems, at_boundary, offsets)
        return problems[0].map(
            lambda sequence, *operands: evaluate_model([sequence], *operands), at_boundary, offsets
        )


def _invert_positive(values: Float[HostArray, "*shape"]) -> Float[HostArray, "*shape"]:
    return np.where(values > 0, 1 / values, 0)


def _compute_spectrum(
    information: Float[HostArray, "*batch p p"], is_free: Bool[HostArray, "*batch p"]
) -> _Spectrum:
    diagonal = np.diagonal(information, 0, -2, -1)
    scale = np.where(is_free & (diagonal > 1e-8), diagonal**-0.5, 0)
    scaled = np.nan_to_num(scale[..., None] * information * scale[..., None, :], posinf=0, neginf=0)
    excluded_diagonal = (scale == 0)[..., None] * np.eye(scale.shape[-1])
    eigenvalues, eigenvectors = np.linalg.eigh(scaled + excluded_diagonal)
    return _Spectrum(eigenvalues, eigenvectors, scale)


def _estimate_information(
    compute_gradients: Callable[[HostArray], HostArray],
    steps: Float[HostArray, "*batch p"],
    approximate_errors: Float[HostArray, "*batch p"],
    is_free: Bool[HostArray, "*batch p"],
) -> _Spectrum:
    """Estimate the information by central differences, in units of `approximate_errors`.

    Slightly off the maximum, a ridge of equal likelihood shows spurious curvature. So each round
    takes a Newton step along the well-determined directions, if it is under 0.1 standard errors.
    """
    center, shifts = np.zeros_like(steps), steps[..., None] * np.eye(steps.shape[-1])
    for _ in range(_REFINEMENT_COUNT):
        forward, backward = (
            compute_gradients(center[..., None, :] + shift) * approximate_errors[..., None, :]
            for shift in (shifts, -shifts)
        )
        inverse_spans = approximate_errors * _invert_positive(2 * steps)
        information = (backward - forward) * inverse_spans[..., None]
        spectrum = _compute_spectrum((information + information.mT) / 2, is_free)
        eigenvalues, eigenvectors, scale = spectrum
        gradient = np.vecmat(scale * (forward + backward).mean(-2) / 2, eigenvectors)
        is_safe = (eigenvalues > 1e-3) & (gradient**2 < 0.01 * eigenvalues)
        newton_step = np.where(is_safe, gradient / eigenvalues, 0)
        center = center + approximate_errors * scale * np.matvec(eigenvectors, newton_step)
    return spectrum


def _apply_delta_method(
    jacobian: Float[HostArray, "... p"],
    spectrum: _Spectrum,
    approximate_errors: Float[HostArray, "*batch p"],
    is_free: Bool[HostArray, "*batch p"],
) -> tuple[Float[HostArray, "..."], Bool[HostArray, "..."]]:
    """Return the standard errors of one field, and a mask of its unidentified entries."""
    eigenvalues, eigenvectors, scale = spectrum
    rows = jacobian.reshape(*scale.shape[:-1], -1, scale.shape[-1])
    squared_loadings = ((rows * (approximate_errors * scale)[..., None, :]) @ eigenvectors) ** 2
    is_curved = (eigenvalues > _MIN_EIGENVALUE)[..., None, :]
    variances = np.where(is_curved, squared_loadings / eigenvalues[..., None, :], 0).sum(-1)
    lacks_information = ((rows != 0) & (is_free & (scale == 0))[..., None, :]).any(-1)
    is_on_ridge = np.where(is_curved, 0, squared_loadings).sum(-1) > 1e-4 * squared_loadings.sum(-1)
    shape = jacobian.shape[:-1]
    return np.sqrt(variances).reshape(shape), (lacks_information | is_on_ridge).reshape(shape)


def _choose_offset_count(parameter_count: int, sequence_count: int) -> int:
    """Choose the offsets per call. Batching them pays only for many, and for few sequences."""
    if parameter_count <= _MAX_OFFSETS_PER_CALL or sequence_count >= _MAX_OFFSETS_PER_CALL:
        return 1
    return min(_MAX_OFFSETS_PER_CALL, max(1, _MAX_MATRIX_ENTRIES_PER_CALL // parameter_count**2))


def _estimate_errors(
    problems: list[Problem], method: Method, at_boundary: BoundaryMasks, prior: Prior | None
) -> StandardErrors:
    """Estimate the standard errors of one model or a stack, regardless of the fit's status."""
    stack, parameter_count = problems[0].model.stack, count_parameters(problems[0].model)
    offset_count = _choose_offset_count(parameter_count, problems[0].count or 1)
    evaluate = functools.partial(
        _evaluate_offsets, prior, jax.device_put(problems), method, at_boundary
    )
    _, linearization = evaluate(np.zeros((*stack, offset_count, parameter_count)), np.True_)
    is_free, unit, information_diagonal, jacobians = jax.device_get(linearization)
    approximate_errors = is_free * unit * np.sqrt(_invert_positive(information_diagonal))
    # The step must also be small relative to the coordinate, which may be a variance's square root.
    steps = _DIFFERENCE_STEP * np.minimum(approximate_errors, 10 * unit)

    def compute_gradients(offsets: HostArray) -> HostArray:
        call_count = -(-parameter_count // offset_count)
        padded = bucketing.pad_axis(offsets, -2, call_count * offset_count)
        chunks = np.split(padded, call_count, -2)
        gradients = [np.asarray(evaluate(chunk, np.False_)[0]) for chunk in chunks]
        return np.concatenate(gradients, -2)[..., :parameter_count, :]

    spectrum = _estimate_information(compute_gradients, steps, approximate_errors, is_free)
    errors = StandardErrors({}, {})
    for path, jacobian in jacobians.items():
        errors.values[path], errors.unidentified[path] = _apply_delta_method(
            jacobian, spectrum, approximate_errors, is_free
        )
    return errors


def _estimate_errors_in_chunks(
    batch: Arguments, method: Method, fit: Fit, parameter_count: int
) -> StandardErrors:
    """Split the batch as a fit does: a stack into independent chunks, pooled data by length."""
    pass_count = 2 * _REFINEMENT_COUNT * parameter_count
    cost = padding.estimate_cost(batch, method, pass_count, skips_padding=True)
    if not batch.model.stack:
        batch = batch.for_learning()
        chunks = chunking.plan_pooled_chunks(batch, cost, is_sampled=False)
        problems = list(chunking.read_problems(batch, chunks))
        return _estimate_errors(problems, method, fit.at_boundary, fit.prior)

    def estimate_chunk(chunk: Problem) -> StandardErrors | BoundaryMasks:
        at_boundary = fit.at_boundary
        if is_traced(chunk):  # The memory check needs only the approximate size of the result.
            return at_boundary
        if chunk.index is not None:
            at_boundary = jax.tree.map(lambda mask: mask[chunk.index], at_boundary)
        return _estimate_errors([chunk], method, at_boundary, fit.prior)

    demand = chunking.ResourceEstimate(0, 8 * parameter_count**2, cost)
    return jax.device_get(
        chunking.map_chunks(estimate_chunk, batch, chunking.plan_chunks(batch, demand), demand)
    )


@np.errstate(all="ignore")
def compute_standard_errors(batch: Arguments, method: Method, fit: Fit) -> StandardErrors:
    """Compute the standard errors: 0 for a fixed entry, NaN if unidentified or on a boundary.

    Call it with float64 enabled, and with a `fit` of NumPy arrays. If a fit's status shows that it
    was not approaching a regular maximum, all its free entries count as unidentified.
    """
    if (parameter_count := count_parameters(batch.model)) > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {parameter_count} parameters; diagnose takes up to {MAX_PARAMETERS}"
        )
    raw_errors = _estimate_errors_in_chunks(batch, method, fit, parameter_count)
    lacks_maximum = np.asarray(fit.status_code) > Status.STALLED
    values, unidentified = {}, {}
    for path, error in raw_errors.values.items():
        field_axes = tuple(range(lacks_maximum.ndim, error.ndim))
        is_unreliable = raw_errors.unidentified[path] | np.expand_dims(lacks_maximum, field_axes)
        is_free, at_boundary = batch.model.free_entries(path), np.asarray(fit.at_boundary[path])
        unidentified[path] = (is_unreliable | np.isnan(error)) & is_free & ~at_boundary
        is_undefined = unidentified[path] | at_boundary
        values[path] = np.where(is_undefined, np.nan, np.where(is_free, error, 0))
    return StandardErrors(values, unidentified)
