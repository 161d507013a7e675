"""Choose a fast path for a batch, from its size and from what its sequences share.

Every fast path gives the plain recursion's results up to rounding, or reports that it cannot. The
plain recursion then runs instead. In order of precedence, the paths are:

    sparse                  the covariance form, for a large structural model
    observation_reduction   fewer channels, where they far outnumber the states
    parallel                segments of a long sequence side by side
    shared covariance       one covariance recursion for a batch with the same missing values
    steady state            the joint form, which skips covariances that have converged

A `system` is one sequence. A `batch` is a `System` whose arrays have a leading axis of sequences,
of length 1 where they are shared: see `backend.dispatch_batch`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Generic

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool

from jaxlds import backend
from jaxlds.inference.kalman import (
    augmentation,
    forward,
    moments,
    observation_reduction,
    parallel,
    sparse,
)
from jaxlds.inference.kalman.kernel import Kernel, Runner
from jaxlds.inference.kalman.system import Output, Plan, System, UpdateForm, affects_covariances
from jaxlds.typing import Array, BoolScalar

# Sharing the covariances is worth a second kernel from this many sequences, and steps in total.
_MIN_SHARING_SEQUENCES = 24
_MIN_SHARING_STEPS = 4000
_MIN_LONG_LENGTH = 20_000
# Above this cost of a step, the sequential form is the faster one only for a vectorised batch.
_MAX_UNBATCHED_COST = 600
_MAX_TRANSIENT_LENGTH = 400  # Steps within which covariances must converge, for a steady state.
# On a CPU, the records of this many segments of this length fit in the cache.
_SEGMENTS_PER_ROUND = 64
_MAX_SEGMENT_LENGTH = 500


def _get_first_sequence(batch: System) -> System:
    return jax.tree.map(lambda leaf: leaf[0], batch)


def _choose_segment_length(sequence_count: int, system: System, is_e_step: bool) -> int | None:
    """Choose the length of the segments for `parallel`, or None if that path is not taken."""
    length, is_parallel = system.length, system.plan.parallel
    if is_parallel is None and backend.is_on_cpu():
        # It at best halves the time of two passes, so only a fit is worth its compilation.
        is_small = sequence_count < 4 and system.estimate_step_cost() <= 200
        is_parallel = is_e_step and is_small and length >= 100_000
    elif is_parallel is None:  # A GPU thread takes under a microsecond for a step.
        is_small = sequence_count <= 256 and system.state_count <= 8 and not system.is_wide
        is_parallel = is_small and length >= _MIN_LONG_LENGTH
    if not is_parallel:
        return None
    min_length = min(32, -(-length // 2))
    if not backend.is_on_cpu():
        return min_length
    round_count = -(-length // (_MAX_SEGMENT_LENGTH * _SEGMENTS_PER_ROUND))
    return max(min_length, -(-length // (round_count * _SEGMENTS_PER_ROUND)))


def _may_reach_steady_state(sequence_count: int, system: System) -> bool:
    """Return whether these are a few sequences with constant matrices, in the sequential form."""
    is_constant = not any(map(affects_covariances, system.varying))
    return (
        sequence_count < 4
        and is_constant
        and system.choose_form() is UpdateForm.SEQUENTIAL
        and not system.is_wide
    )


def _reaches_steady_state(system: System) -> BoolScalar:
    """Return whether missing values are rare, and the covariances converge soon after each."""
    mask, length = system.get_observed_mask(), _MAX_TRANSIENT_LENGTH
    are_changes_rare = (mask[1:] != mask[:-1]).any(1).sum() < len(mask) // (2 * length)
    observed_steps = {path: jnp.zeros_like(rows[:length]) for path, rows in system.varying.items()}
    covs = system._replace(varying=observed_steps).run(moments.FilterKernel()).cov
    change, scale = abs(covs[-1] - covs[-length // 4]), forward.compute_covariance_scale(covs[-1])
    return are_changes_rare & (change <= 4 * system.tolerances.roundoff * scale).all()


def _may_share_covariance(batch: System, system: System) -> bool:
    """Return whether the batch is large, and has one copy of the arrays that covariances read."""
    count, fields = backend.count_sequences(batch), batch.fixed | batch.varying
    return (
        system.plan.may_share_covariance
        and count >= _MIN_SHARING_SEQUENCES
        and count * system.length >= _MIN_SHARING_STEPS
        and all(len(values) == 1 for path, values in fields.items() if affects_covariances(path))
        and (batch.stream is None or len(batch.stream.state.factor.diagonal) == 1)
    )


def _shares_covariance(batch: System, is_ignored: Bool[Array, " #N"]) -> BoolScalar:
    """Return whether all sequences but the ignored miss the same values, and all are valid."""
    y = batch.varying["y"]
    matches_first = jnp.where(jnp.isnan(y[:1]), jnp.isnan(y), jnp.isfinite(y)).all((1, 2))
    others = batch.stream, batch.diffuse_prior, batch.fixed, batch.varying | {"y": None}
    checks = [(leaf == leaf[:1]).all() for leaf in jax.tree.leaves(batch.diffuse_prior)]
    checks += [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(others)]
    return (matches_first | is_ignored).all() & jnp.stack(checks).all()


def _share_covariance(batch: System) -> System:
    """Keep only the first sequence's copy of everything that the covariances depend on."""
    return batch._replace(
        varying=batch.varying | {"observed_mask": ~jnp.isnan(batch.varying["y"][:1])},
        plan=Plan(form=UpdateForm.JOINT, shares_covariance=True),
        diffuse_prior=jax.tree.map(lambda leaf: leaf[:1], batch.diffuse_prior),
    )


def _can_reduce_observations(system: System) -> bool:
    is_augmented = system.stream is not None and system.stream.augmentation is not None
    return system.is_wide and "emission.weights" in system.fixed and not is_augmented


def _compute_augmented(system: System, *args: Array, kernel: Kernel[Output]) -> Output:
    return kernel.compute_augmented(system, *args)


def _run_augmented(run: Runner, system: System, kernel: Kernel[Output], *args: Array) -> Output:
    """Call `run(system, kernel, *args)`, but stably for any loadings of the diffuse states."""
    if not system.needs_augmentation:
        return run(system, kernel, *args)
    if kernel.IS_CAUSAL:
        return system.run(_compute_augmented, *args, kernel=kernel)
    system, total = augmentation.replace_prior(system)
    output = run(system, kernel, *args)
    total = jnp.where(jnp.isnan(total), kernel.get_log_likelihood(output), total)
    return kernel.replace_log_likelihood(output, total)


def _fall_back_unless(
    is_valid: Bool[Array, " N"], output: Output, run_fallback: Callable[[], Output]
) -> Output:
    """Return `output` if every sequence `is_valid`, and otherwise `run_fallback()`.

    A loop of at most one iteration keeps `output` in its buffers, where `lax.cond` would copy it.
    """
    initial: tuple[Array | bool, Output] = ~is_valid.all(), output
    return lax.while_loop(lambda state: state[0], lambda _: (False, run_fallback()), initial)[1]


class _BatchCall(Generic[Output]):
    """The ways to run one kernel on a batch, among which `_choose_fast_path` selects."""

    def __init__(self, batch: System, args: tuple[Array, ...], kernel: Kernel[Output]):
        self.batch, self.args, self.kernel = batch, args, kernel
        self.sequence_count = backend.count_sequences((batch, args))

    def _run_sequence(self, system: System, *args: Array) -> Output:
        system = self.kernel.plan_memory(system, self.sequence_count)
        if _can_reduce_observations(system):  # `_run_dense` has skipped the augmentation.
            return _run_augmented(System.run, system, self.kernel, *args)
        return system.run(self.kernel, *args)

    def _run_batch(self, batch: System) -> Output:
        return backend.map_sequences(self._run_sequence, batch, *self.args)

    def run_plain(self) -> Output:
        return self._run_batch(self.batch._replace(plan=Plan()))

    def run_joint(self) -> Output:
        return self._run_batch(self.batch._replace(plan=Plan(form=UpdateForm.JOINT)))

    def run_checked(self, fast_path: Callable[..., tuple[Output, Array]]) -> Output:
        """Run `fast_path(system, kernel, *args)`, and the plain recursion if it reports failure."""
        output, is_valid = backend.map_sequences(
            lambda system, *args: fast_path(system, self.kernel, *args), self.batch, *self.args
        )
        return _fall_back_unless(is_valid, output, self.run_plain)

    def run_shared_if_possible(self) -> Output:
        # A fit pads its batch with empty sequences, whose statistics are zero.
        is_e_step, y = self.kernel.is_e_step, self.batch.varying["y"]
        is_empty = jnp.isnan(y).all((1, 2)) if is_e_step else jnp.zeros(1, bool)

        def zero_if_empty(is_empty: Array, output: Output) -> Output:
            return jax.tree.map(lambda leaf: jnp.where(is_empty, 0, leaf), output)

        def run_shared() -> Output:
            output = self._run_batch(_share_covariance(self.batch))
            if not is_e_step:
                return output
            return jax.vmap(zero_if_empty)(jnp.broadcast_to(is_empty, self.sequence_count), output)

        return lax.cond(_shares_covariance(self.batch, is_empty), run_shared, self.run_plain)


def _choose_fast_path(batch: System, *args: Array, kernel: Kernel[Output]) -> Output:
    system, call = _get_first_sequence(batch), _BatchCall(batch, args, kernel)
    if _can_reduce_observations(system):
        return call.run_checked(functools.partial(observation_reduction.run, run))
    if segment_length := _choose_segment_length(call.sequence_count, system, kernel.is_e_step):
        return call.run_checked(functools.partial(parallel.run, segment_length))
    if not backend.is_on_cpu() or system.state_count + system.channel_count <= 2:
        return call.run_plain()  # The paths below would save too little.
    if _may_share_covariance(batch, system):
        return call.run_shared_if_possible()
    if not _may_reach_steady_state(call.sequence_count, system):
        return call.run_plain()
    if system.estimate_step_cost() > _MAX_UNBATCHED_COST and not system.has_unit_diffuse_weights:
        return call.run_joint()
    if system.length < _MIN_LONG_LENGTH:
        return call.run_plain()
    is_steady = backend.map_sequences(_reaches_steady_state, batch).all()
    return lax.cond(is_steady, call.run_joint, call.run_plain)


def _run_fast_path(system: System, kernel: Kernel[Output], *args: Array) -> Output:
    return backend.dispatch_batch(_choose_fast_path, system, *args, kernel=kernel)


def _choose_causal_path(batch: System, *args: Array, kernel: Kernel[Output]) -> Output:
    """Use the augmented filter, unless the weights make the exact diffuse recursion stable."""

    def run_augmented(system: System, *args: Array) -> Output:
        return _run_augmented(System.run, system, kernel, *args)

    return lax.cond(
        augmentation.has_integer_weights(batch),
        lambda: _choose_fast_path(batch, *args, kernel=kernel),
        lambda: backend.map_sequences(run_augmented, batch, *args),
    )


def _run_dense(system: System, kernel: Kernel[Output], *args: Array) -> Output:
    """Run `kernel` by any path but the sparse one."""
    system = kernel.prepare_system(system)
    if _can_reduce_observations(system):  # The reduced system passes through here again.
        return _run_fast_path(system, kernel, *args)
    if kernel.IS_CAUSAL and system.stream is None and system.needs_augmentation:
        return backend.dispatch_batch(_choose_causal_path, system, *args, kernel=kernel)
    return _run_augmented(_run_fast_path, system, kernel, *args)


def _choose_sparse_path(batch: System, *, kernel: Kernel[Output]) -> Output:
    def run_dense() -> Output:
        return backend.map_sequences(lambda system: _run_dense(system, kernel), batch)

    if _may_share_covariance(batch, _get_first_sequence(batch)):
        return run_dense()
    output, is_valid = backend.map_sequences(lambda system: sparse.run(system, kernel), batch)
    return _fall_back_unless(is_valid, output, run_dense)


def run(system: System, kernel: Kernel[Output], *args: Array) -> Output:
    """Compute `kernel(system, *args)` by the fastest accurate path, without derivatives."""
    if backend.is_on_cpu() and sparse.is_applicable(system, kernel, kernel.gradient_paths):
        return backend.dispatch_batch(_choose_sparse_path, system, kernel=kernel)
    return _run_dense(system, kernel, *args)
