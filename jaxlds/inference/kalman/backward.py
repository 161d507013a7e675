"""A forward pass followed by a backward pass, with checkpoints that bound the memory."""

import math
from typing import Protocol, TypeVar, runtime_checkable

import jax
from jax import lax

from jaxlds.inference.kalman.forward import FilterCarry, FilterStep, KalmanFilter
from jaxlds.inference.kalman.system import FactoredFields, Fields, System, UpdateForm
from jaxlds.inference.kalman.update import GaussianState
from jaxlds.linalg import summation
from jaxlds.typing import IntScalar, PyTree, Scalar

MAX_RECORD_BYTES = 2**28
_MAX_UNSPLIT_LENGTH = 1000  # With fewer steps, the records are large only if the data are.
_MAX_CONCURRENT_SEQUENCES = 32

Carry = TypeVar("Carry")


@runtime_checkable
class BackwardPass(Protocol[Carry]):
    """A recursion that runs backwards over the records of a filter."""

    form: UpdateForm
    needs_reversal: bool  # Whether `record_step` reverses the transitions.

    def record_step(self, step: FilterStep) -> PyTree:
        """Select what the backward pass reads of one step of the filter."""

    def create_carry(self, final_state: GaussianState) -> Carry:
        """Create the first carry, from the predicted state after the last step."""

    def scan(self, carry: Carry, records: PyTree, stop: IntScalar | None) -> tuple[Carry, Fields]:
        """Run backwards over `records`. The rows from `stop` on may be skipped."""


def choose_segment_length(system: System, sequence_count: int) -> int | None:
    """Choose the number of steps between checkpoints, or None if all records fit in memory."""
    n, m = system.state_count, system.channel_count
    concurrent_count = min(sequence_count, _MAX_CONCURRENT_SEQUENCES)
    covariance_copies = 1 if system.plan.shares_covariance else concurrent_count
    step_entries = (4 * n + 3 * m) * n * covariance_copies + (n + m) * concurrent_count
    max_length = MAX_RECORD_BYTES // (step_entries * system.dtype.itemsize)
    if system.length <= max(max_length, _MAX_UNSPLIT_LENGTH):
        return None
    return max(max_length // 16, math.isqrt(system.length))


def run_checkpointed(
    system: System, backward: BackwardPass[Carry], skips_padding: bool
) -> tuple[Scalar, Carry, Fields]:
    """Filter `system`, and run the `backward` pass over the records.

    If the plan has a segment length, the sequence is filtered twice: first to save the carry at the
    start of each segment, and then segment by segment from the last, each just before its records
    are read. If `skips_padding`, the outputs after the last observation may be zero, not computed.

    Returns:
        The log-likelihood, the backward pass's carry at step 0, and its outputs for each step.
    """
    length = system.length
    segment_length = system.plan.segment_length or length
    segment_count = -(-length // segment_length)
    kalman = KalmanFilter(
        system.pad(segment_count * segment_length),
        backward.form,
        resets_after_data=True,
        is_reversible=backward.needs_reversal,
    )
    if segment_count == 1:
        stop = kalman.find_stop() if skips_padding else None
        final, records = kalman.scan(
            backward.record_step, kalman.initial_carry, kalman.varying, is_compact=True, stop=stop
        )
        carry, outputs = backward.scan(backward.create_carry(final.state), records, stop)
        outputs = outputs if stop is None else summation.zero_rows_from(stop, outputs)
        return kalman.get_log_likelihood(final), carry, outputs

    def save_checkpoint(
        checkpoint: FilterCarry, varying: FactoredFields
    ) -> tuple[FilterCarry, FilterCarry]:
        next_checkpoint, _ = kalman.scan(lambda _: None, checkpoint, varying)
        return next_checkpoint, checkpoint

    def recompute_segment(
        carry: Carry, segment: tuple[FilterCarry, FactoredFields]
    ) -> tuple[Carry, Fields]:
        _, records = kalman.scan(backward.record_step, *segment, is_compact=True)
        return backward.scan(carry, records, None)

    segments = jax.tree.map(
        lambda rows: rows.reshape(segment_count, segment_length, *rows.shape[1:]), kalman.varying
    )
    final, checkpoints = lax.scan(save_checkpoint, kalman.initial_carry, segments)
    carry, outputs = lax.scan(
        recompute_segment, backward.create_carry(final.state), (checkpoints, segments), reverse=True
    )
    outputs = jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:])[:length], outputs)
    return kalman.get_log_likelihood(final), carry, outputs
