"""A fast path that is parallel in time (Särkkä and García-Fernández, 2021).

The sequence is cut into segments. Each is summarised, as a function of its first state x, by

    p(state after it | x, its data) = N(mean + x @ response, cov),    p(its data | x)

in factored form. Two adjacent summaries combine by an associative operation, so a parallel scan
gives every segment its boundary. The ordinary kernel then runs on all segments side by side. That
also checks the scan, since each segment must end in the state from which the next one starts.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxlds import backend
from jaxlds.inference.kalman import forward, update
from jaxlds.inference.kalman.augmentation import add_innovations
from jaxlds.inference.kalman.boundary import SegmentBoundary, as_observation
from jaxlds.inference.kalman.kernel import Kernel, Segments
from jaxlds.inference.kalman.priors import Augmentation
from jaxlds.inference.kalman.system import Fields, Output, System, UpdateForm
from jaxlds.inference.kalman.update import GaussianState, SequentialUpdate
from jaxlds.linalg import matrices, ud_factor
from jaxlds.linalg.ud_factor import Tolerances, UDFactor
from jaxlds.typing import Array, BoolScalar, Scalar


class _Summary(NamedTuple):
    """A segment, as a function of its first state x."""

    state: GaussianState  # After the segment, given its data and x = 0.
    response: Float[Array, "n n"]  # The mean of that state moves by `x @ response`.
    evidence: UDFactor  # The likelihood of its data as a function of x: see `as_observation`.


def _add_evidence(augmentation: Augmentation, record: SequentialUpdate) -> Augmentation:
    """Apply a measurement update to the response and the evidence."""
    dtype = augmentation.response.dtype
    tolerances, eps = Tolerances.from_dtype(dtype), float(jnp.finfo(dtype).eps)
    # A channel without noise constrains x exactly. Its rounding error stands in for the noise.
    rounding_error = eps * record.innovation
    exact_precision = 1 / (rounding_error * rounding_error + tolerances.underflow)
    precision = jnp.where(abs(record.innovation_variances) > 0.0, record.precision, exact_precision)
    updated, _ = add_innovations(augmentation, record._replace(precision=precision), tolerances)
    return updated


def _summarise_segment(system: System, is_first: Scalar) -> _Summary:
    """Summarise a segment. If `is_first` is 1, it starts from the prior instead of from x."""

    def accumulate(augmentation: Augmentation, step: forward.FilterStep) -> Augmentation:
        response, evidence = _add_evidence(augmentation, cast(SequentialUpdate, step.update))
        transition = matrices.transpose(step.fields["dynamics.weights"])
        return Augmentation(matrices.matmul(response, transition), evidence)

    n = system.state_count
    kalman = forward.KalmanFilter(system, UpdateForm.SEQUENTIAL)
    mean, (upper, variances) = kalman.initial_carry.state
    initial = kalman.initial_carry._replace(
        state=GaussianState(mean * is_first, UDFactor(upper, variances * is_first)),
        accumulator=Augmentation(
            matrices.create_constant(np.eye(n), is_first) * (1 - is_first),
            ud_factor.as_factor(jnp.zeros(n + 1, system.dtype)),
        ),
    )
    final, _ = kalman.scan(lambda _: None, initial, kalman.varying, accumulate=accumulate)
    return _Summary(final.state, *final.accumulator)


def _combine_summaries(first: _Summary, second: _Summary) -> _Summary:
    """Take one Kalman step from `first`, whose observation and transition are `second`."""
    tolerances, (offset, noise) = Tolerances.from_dtype(first.response.dtype), second.state
    (mean, factor), _, record = update.update_sequential(
        first.state, as_observation(second.evidence), tolerances
    )
    response, evidence = _add_evidence(Augmentation(first.response, first.evidence), record)
    marginal = ud_factor.propagate(factor, matrices.transpose(second.response), noise, tolerances)
    state = GaussianState(offset + matrices.vecmat(mean, second.response), marginal.factor)
    return _Summary(state, matrices.matmul(response, second.response), evidence)


def _scan_summaries(summaries: _Summary, includes_suffixes: bool) -> _Summary:
    """Compute the summary of each prefix; then, if `includes_suffixes`, that of each suffix.

    The distance doubles in a loop, since `lax.associative_scan` would compile each level anew.
    """
    count = len(summaries.response)
    indices = jnp.arange(count * (1 + includes_suffixes))
    is_prefix = indices < count

    def combine_pair(has_partner: Array, current: _Summary, *pair: _Summary) -> _Summary:
        combined = backend.compile_batch(_combine_summaries)(*pair)
        return jax.tree.map(lambda new, old: jnp.where(has_partner, new, old), combined, current)

    def combine_level(level: Array, current: _Summary) -> _Summary:
        def gather(indices: Array) -> _Summary:
            return jax.tree.map(lambda leaf: leaf.at[indices].get(mode="clip"), current)

        partners = jnp.where(is_prefix, indices - (1 << level), indices + (1 << level))
        has_partner = (partners >= 0) & (partners < len(indices))
        earlier, later = jnp.minimum(indices, partners), jnp.maximum(indices, partners)
        return jax.vmap(combine_pair)(has_partner, current, gather(earlier), gather(later))

    initial = jax.tree.map(lambda leaf: leaf[indices % count], summaries)
    return lax.fori_loop(0, (count - 1).bit_length(), combine_level, initial)


def _compute_boundaries(
    summaries: _Summary,
    prior: GaussianState,
    observed_lengths: Int[Array, " segments"],
    needs_evidence: bool,
) -> SegmentBoundary:
    count, scanned = len(observed_lengths), _scan_summaries(summaries, needs_evidence)
    ends = jax.tree.map(lambda leaf: leaf[:count], scanned.state)
    starts = jax.tree.map(lambda leaf, first: jnp.roll(leaf, 1, 0).at[0].set(first), ends, prior)
    evidence = None
    if needs_evidence:
        upper, precisions = (jnp.roll(leaf[count:], -1, 0) for leaf in scanned.evidence)
        evidence = UDFactor(upper, precisions.at[-1].set(0))  # No data follow the last segment.
    return SegmentBoundary(starts, ends, evidence, observed_lengths)


def run(
    segment_length: int, system: System, kernel: Kernel[Output], *args: Array
) -> tuple[Output, BoolScalar]:
    """Compute the output of `kernel` from segments, and whether they were consistent."""
    count = -(-system.length // segment_length)
    varying = jax.tree.map(
        lambda rows: rows.reshape(count, segment_length, *rows.shape[1:]),
        system.pad(count * segment_length).varying,
    )

    def summarise(varying: Fields, is_first: Array) -> _Summary:
        return system._replace(varying=varying).run(_summarise_segment, is_first)

    summaries = jax.vmap(summarise)(varying, (jnp.arange(count) == 0).astype(system.dtype))
    fixed, _, _ = forward.factor_covariances(system)
    first_steps = segment_length * jnp.arange(count, dtype=jnp.int32)
    boundaries = _compute_boundaries(
        summaries,
        forward.get_prior(system, fixed),
        system.count_observed_length() - first_steps,
        kernel.HAS_BACKWARD_PASS,
    )
    return kernel.run_on_segments(Segments(system, varying, boundaries), *args)
