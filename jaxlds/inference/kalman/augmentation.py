"""Diffuse states as the coefficients of a regression (de Jong, 1991).

The exact diffuse recursion lets the first nonzero loading determine a state, however small it is,
and a later, larger loading then cancels every digit. The augmented filter instead runs a *base*
filter with the diffuse states `delta` at zero, and propagates the response of the state to them:

    z[t] = base[t] + delta @ response[t]

Each innovation adds a row to a QR factorisation for `delta`, which is stable for any loadings.
Causal kernels combine the two at each step. The other kernels run unchanged, from a prior that is
centred on the posterior of `delta` and much wider, which leaves the smoothed means exact.

`delta` holds the diffuse states in reverse order, so that its posterior is a `UDFactor`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds import backend
from jaxlds.inference.kalman import prediction
from jaxlds.inference.kalman.forward import FilterStep, KalmanFilter, RowSelection
from jaxlds.inference.kalman.outputs import FilteredMoments, PredictedMoments
from jaxlds.inference.kalman.prediction import ComponentState
from jaxlds.inference.kalman.priors import Augmentation, DiffusePrior
from jaxlds.inference.kalman.system import WEIGHT_PATHS, System, UpdateForm
from jaxlds.inference.kalman.update import GaussianState, SequentialUpdate
from jaxlds.linalg import matrices, semidefinite, summation, ud_factor
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import Tolerances, UDFactor
from jaxlds.typing import Array, BoolScalar, IntScalar, PyTree, Scalar


class _Accumulator(NamedTuple):
    augmentation: Augmentation
    log_normalizer: Scalar  # The sum of log(2 pi variance) over the innovations.
    compensation: Scalar  # For the rounding error of that sum.
    max_loadings: Float[Array, "m d"]  # Of `delta` on the innovations.
    max_variances: Float[Array, " m"]  # Of the innovations.
    selection: RowSelection | None = None  # Of the filtered base state and its augmentation.


def add_innovations(
    augmentation: Augmentation, record: SequentialUpdate, tolerances: Tolerances
) -> tuple[Augmentation, Float[Array, "m d"]]:
    """Apply a measurement update to `augmentation`.

    For each channel with the row h and the gain K, the loading of `delta` on the innovation v is
    f = response h. The response becomes `response - f K'`, and the evidence gains the row (f, v).

    Returns:
        The updated augmentation, and the loadings f.
    """

    def add_channel(
        response: Array, channel: tuple[Array, Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        row, gain, innovation = channel
        magnitude = abs(response) @ abs(row)
        loading = matrices.zero_below(response @ row, tolerances.roundoff * magnitude)
        evidence_row = jnp.append(loading, innovation), jnp.pad(magnitude, (0, 1))
        return response - jnp.outer(loading, gain), evidence_row

    channels = record.rows, record.scalar_updates.gain, record.innovation
    response, evidence_rows = lax.scan(add_channel, augmentation.response, channels)
    rows, magnitudes = evidence_rows
    upper, precisions = augmentation.evidence
    evidence = UDFactor(matrices.assume_unit_upper(upper), precisions)
    updated = ud_factor.add_components(evidence, rows, record.precision, magnitudes, tolerances)
    return Augmentation(response, updated.factor), rows[:, :-1]


def _compute_posterior(evidence: UDFactor) -> GaussianState:
    """Compute the posterior of `delta`. A direction that was never observed remains diffuse."""
    loadings = ud_factor.compute_whitener(evidence.unit_upper[:-1, :-1])
    precisions = evidence.diagonal[:-1]
    variances = jnp.where(precisions > 0, safe_reciprocal(precisions), -1)
    mean = matrices.vecmat(evidence.unit_upper[:-1, -1], loadings)
    return GaussianState(mean, UDFactor(loadings, variances))


def _compute_deviance(evidence: UDFactor) -> Scalar:
    """Compute the residual sum of squares plus the log pseudo-determinant of the information."""
    loadings, variances = _compute_posterior(evidence).factor
    null_basis = jnp.where(variances[:, None] < 0, loadings, 0)
    gram, _ = semidefinite.eliminate(matrices.matmul(null_basis, matrices.transpose(null_basis)))
    pivots = jnp.concatenate([evidence.diagonal[:-1], gram.diagonal])
    return evidence.diagonal[-1] + jnp.log(jnp.where(pivots == 0, 1, pivots)).sum(0)


def marginalise_delta(base: GaussianState, augmentation: Augmentation) -> ComponentState:
    """Compute the distribution of the state, with `delta` integrated out."""
    delta, (loadings, variances) = _compute_posterior(augmentation.evidence)
    response, base_upper = augmentation.response, base.factor.unit_upper
    return ComponentState(
        base.mean + matrices.vecmat(delta, response),
        jnp.concatenate([base_upper, matrices.matmul(loadings, response)]),
        jnp.concatenate([base.factor.diagonal, variances]),
        jnp.concatenate([abs(base_upper), matrices.matmul(abs(loadings), abs(response))]),
    )


def _compute_base_variance(system: System) -> Scalar:
    """Choose the variance of the diffuse states in the base filter.

    Every value gives the same results in exact arithmetic. It must be positive if a channel has no
    noise, and small so that it costs no accuracy.
    """

    def get_noise_scales(path: str) -> Array:
        entries = abs(system.get_rows(path))
        return (entries if system.is_diagonal(path) else entries.max(1)).ravel()

    noise, process_noise = get_noise_scales("emission.cov"), get_noise_scales("dynamics.cov")
    loadings = abs(system.get_rows("emission.weights")).ravel()
    scale = noise.max(0) * safe_reciprocal(loadings.max(0) ** 2) + process_noise.max(0)
    scale = jnp.where((scale > 0) & (scale < jnp.inf), scale, 1) * jnp.finfo(scale.dtype).eps ** 0.5
    return jnp.where(system.is_diagonal("emission.cov") & (noise.min(0) > 0), 0, scale)


def _get_evidence_tolerances(system: System) -> Tolerances:
    """Return tolerances under which the evidence drops the loadings that a diffuse filter would."""
    return Tolerances.from_dtype(system.dtype)._replace(accumulated=system.tolerances.diffuse)


def _get_initial_state(system: System, prior: GaussianState) -> tuple[GaussianState, Augmentation]:
    """Return the base state and the augmentation at step 0."""
    if system.stream is not None:
        assert system.stream.augmentation is not None
        return prior, jax.tree.map(lambda parts: parts.sum(0), system.stream.augmentation)
    states, (mean, (upper, variances)) = np.array(system.structure.diffuse_states[::-1]), prior
    variances = variances.at[states].add(_compute_base_variance(system))
    selector = np.eye(system.state_count)[states]
    response = matrices.create_constant(selector, jnp.zeros((), system.dtype))
    evidence = ud_factor.as_factor(jnp.zeros(len(states) + 1, system.dtype))
    return GaussianState(mean, UDFactor(upper, variances)), Augmentation(response, evidence)


def _accumulate_step(carry: _Accumulator, step: FilterStep, tolerances: Tolerances) -> _Accumulator:
    record = cast(SequentialUpdate, step.update)
    augmentation, loadings = add_innovations(carry.augmentation, record, tolerances)
    is_random, variances = record.precision > 0.0, record.innovation_variances
    terms = jnp.where(is_random, jnp.log(2 * math.pi * variances), 0.0)
    transition = matrices.transpose(step.fields["dynamics.weights"])
    return _Accumulator(
        augmentation._replace(response=matrices.matmul(augmentation.response, transition)),
        *summation.add_compensated(carry.log_normalizer, carry.compensation, terms.sum(0)),
        jnp.maximum(carry.max_loadings, abs(loadings)),
        jnp.maximum(carry.max_variances, jnp.where(is_random, variances, 0.0)),
        carry.selection and carry.selection.advance((step.filtered, augmentation)),
    )


def _run_filter(
    system: System,
    record: Callable[[FilterStep, Augmentation], PyTree],
    selected_row: IntScalar | None = None,
) -> tuple[Scalar, _Accumulator, PyTree]:
    """Run the augmented filter.

    Returns:
        The log-likelihood, the final accumulator, and `record(step, predicted augmentation)`
        stacked over time.
    """
    base_structure = dataclasses.replace(system.structure, diffuse_states=())
    kalman = KalmanFilter(system._replace(structure=base_structure), UpdateForm.SEQUENTIAL)
    state, augmentation = _get_initial_state(system, kalman.initial_carry.state)
    zero = jnp.zeros((), system.dtype)
    accumulator = _Accumulator(
        augmentation,
        zero,
        zero,
        jnp.zeros((system.channel_count, len(system.structure.diffuse_states)), system.dtype),
        jnp.zeros(system.channel_count, system.dtype),
        None if selected_row is None else RowSelection(selected_row, (state, augmentation)),
    )
    final, records = kalman.scan(
        lambda step: record(step, step.accumulator.augmentation),
        kalman.initial_carry._replace(state=state, accumulator=accumulator),
        kalman.varying,
        accumulate=functools.partial(_accumulate_step, tolerances=_get_evidence_tolerances(system)),
    )
    accumulator = final.accumulator
    added_deviance = _compute_deviance(accumulator.augmentation.evidence)
    added_deviance -= _compute_deviance(augmentation.evidence)
    # The base filter's deviance is not finite if a value is invalid or the data are impossible.
    deviance = jnp.where(
        jnp.isfinite(final.deviance), accumulator.log_normalizer + added_deviance, final.deviance
    )
    return deviance / -2, accumulator, records


def compute_filtered(system: System) -> FilteredMoments:
    """Compute the filtered moments at each step."""
    tolerances = _get_evidence_tolerances(system)

    def record_moments(step: FilterStep, predicted: Augmentation) -> tuple[Array, Array]:
        filtered, _ = add_innovations(predicted, cast(SequentialUpdate, step.update), tolerances)
        state = marginalise_delta(step.filtered, filtered)
        return state.mean, state.compute_covariance(system.tolerances)

    total, _, (mean, cov) = _run_filter(system, record_moments)
    return FilteredMoments(mean, cov, total)


def compute_predicted(system: System, start: IntScalar, row_count: int) -> PredictedMoments:
    """Compute the predicted moments at `row_count` steps from step `start`."""
    total, _, states = _run_filter(system, lambda step, predicted: (step.predicted, predicted))
    return prediction.predict_window(
        system, states, lambda state: marginalise_delta(*state), start, row_count, total
    )


def filter_to_row(system: System, row: IntScalar) -> tuple[GaussianState, Augmentation, Scalar]:
    """Return the filtered base state and augmentation at `row`, and the whole log-likelihood."""
    total, accumulator, _ = _run_filter(system, lambda *_: None, row)
    assert accumulator.selection is not None
    base, augmentation = accumulator.selection.values
    return base, augmentation, total


class _Replacement(NamedTuple):
    """A prior that stands in for the diffuse one."""

    initial_mean: Float[Array, " n"]
    prior: DiffusePrior
    log_likelihood: Scalar  # The diffuse one; NaN if `prior` is itself the diffuse prior.


def _compute_proper_prior(system: System) -> _Replacement:
    total, accumulator, _ = _run_filter(system, lambda *_: None)
    delta, (loadings, variances) = _compute_posterior(accumulator.augmentation.evidence)
    # A state that a precise channel determines also needs a prior as wide as the innovations.
    precisions = safe_reciprocal(accumulator.max_variances)
    step_information = (accumulator.max_loadings**2 * precisions[:, None]).sum(0)
    # This factor balances the bias, 1 / inflation, against rounding, at worst eps * inflation.
    inflation = float(jnp.finfo(system.dtype).eps) ** -0.6
    inflated = inflation * (variances + safe_reciprocal(step_information))
    variances = jnp.where(variances < 0, -1, inflated)[::-1]
    prior = DiffusePrior(
        system.split_precision(loadings[::-1, ::-1]), jnp.sign(variances) * jnp.sqrt(abs(variances))
    )
    states = np.array(system.structure.diffuse_states)
    return _Replacement(system.fixed["initial.mean"].at[states].set(delta[::-1]), prior, total)


def has_integer_weights(system: System) -> BoolScalar:
    """Return whether all weights are integers. Then the exact diffuse recursion is stable."""
    fields = system.fixed | system.varying
    are_integers = [(fields[path] == jnp.round(fields[path])).all() for path in WEIGHT_PATHS]
    return jnp.stack(are_integers).all()


def _choose_priors(batch: System) -> _Replacement:
    """Compute a proper prior for each sequence, unless the exact diffuse recursion is stable."""
    count, size = backend.count_sequences(batch), len(batch.structure.diffuse_states)
    mean, dtype = batch.fixed["initial.mean"], batch.fixed["initial.mean"].dtype
    identity = jnp.zeros((count, 2, size, size), dtype).at[:, 0].set(np.eye(size, dtype=dtype))
    unchanged = _Replacement(
        jnp.broadcast_to(mean, (count, mean.shape[1])),
        DiffusePrior(identity, jnp.full((count, size), -1, dtype)),
        jnp.full(count, jnp.nan, dtype),
    )
    return lax.cond(
        has_integer_weights(batch),
        lambda: unchanged,
        lambda: backend.map_sequences(lambda system: system.run(_compute_proper_prior), batch),
    )


def replace_prior(system: System) -> tuple[System, Scalar]:
    """Give `system` a prior from which the kernels that are not causal are stable.

    Returns:
        The system, and the diffuse log-likelihood, which replaces that of a kernel. It is NaN if
        the prior was left diffuse.
    """
    mean, prior, total = backend.dispatch_batch(_choose_priors, lax.stop_gradient(system))
    is_diffuse = np.isin(np.arange(system.state_count), system.structure.diffuse_states)
    mean = jnp.where(is_diffuse, mean, system.fixed["initial.mean"])
    return system._replace(fixed=system.fixed | {"initial.mean": mean}, diffuse_prior=prior), total
