"""The base class of the Kalman kernels, and the values that fast paths pass to them.

A kernel is a computation on one `System`. It is a frozen dataclass whose fields are its static
options, so that equal kernels share their compiled code. A fast path transforms the system, and
leaves it to the kernel to recover its output for the original system.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.inference.kalman.boundary import SegmentBoundary
from jaxlds.inference.kalman.outputs import Score
from jaxlds.inference.kalman.system import Fields, Output, System
from jaxlds.typing import Array, BoolScalar, PyTree, Scalar

Runner: TypeAlias = Callable[..., PyTree]  # Maps (system, kernel, *args) to the kernel's output.


class Segments(NamedTuple):
    """A sequence that `parallel` has cut into segments of equal length."""

    system: System  # The whole sequence.
    varying: Fields  # Padded, with the leading axes (segments, segment length).
    boundaries: SegmentBoundary  # With a leading axis of segments.

    @property
    def segment_length(self) -> int:
        return self.varying["y"].shape[1]

    def run(self, kernel: Callable[..., Output], *args: PyTree) -> Output:
        """Run `kernel` on all segments side by side. Its output has a leading axis of segments."""

        def run_segment(varying: Fields, boundary: SegmentBoundary) -> Output:
            return self.system._replace(varying=varying, boundary=boundary).run(kernel, *args)

        return jax.vmap(run_segment)(self.varying, self.boundaries)

    def join(self, values: Float[Array, "segments ..."]) -> Float[Array, "..."]:
        """Sum one scalar per segment, or concatenate the segments' rows without the padding."""
        if values.ndim == 1:
            return values.sum()
        return values.reshape(-1, *values.shape[2:])[: self.system.length]


class Reduction(NamedTuple):
    """A system whose m channels `observation_reduction` has replaced by n equivalent ones."""

    original: System
    reduced: System
    precisions: Float[Array, "T m"]  # Of the original channels' noise; zero where missing.
    centred_y: Float[Array, "T m"]  # The original observations minus their bias; zero likewise.
    deviances: Float[Array, " T"]  # The original system's deviance minus the reduced one's.
    is_valid: BoolScalar


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC, Generic[Output]):
    """A computation on one system, with the properties that the fast paths depend on.

    The default methods suit an output that is a `NamedTuple` of per-step arrays and a scalar
    `log_likelihood`. `args` are a kernel's traced arguments besides the system.
    """

    # Whether row t of the output depends only on the data up to step t. If so, a prior derived from
    # the whole sequence would be wrong, and the kernel implements `compute_augmented`.
    IS_CAUSAL: ClassVar[bool] = False
    # Whether a segment needs the evidence of the data after it.
    HAS_BACKWARD_PASS: ClassVar[bool] = False
    # Whether the output is a part of a `Score`. If so, the kernel implements `select_from_score`.
    IS_PART_OF_SCORE: ClassVar[bool] = False

    @property
    def gradient_paths(self) -> frozenset[str]:
        """The paths of the fields whose gradients are in the output."""
        return frozenset()

    @property
    def is_e_step(self) -> bool:
        """Whether the kernel is a step of a fit, which calls it many times."""
        return False

    @abc.abstractmethod
    def __call__(self, system: System, *args: Array) -> Output:
        """Compute the output by the plain recursion."""

    @abc.abstractmethod
    def compute_differentiably(self, system: System, *args: Array) -> Output:
        """Compute the output by the slower formulas of `sensitivity`, which autodiff supports."""

    def compute_augmented(self, system: System, *args: Array) -> Output:
        """Compute the output by the filter of `augmentation`."""
        raise NotImplementedError

    def select_from_score(self, score: Score) -> Output:
        """Extract the output from a `score` that has at least the requested gradients."""
        raise NotImplementedError

    def depends_on_early_states(self, system: System) -> bool:
        """Return whether the output has states that are conditioned on the first data only."""
        return False

    def prepare_system(self, system: System) -> System:
        """Adjust `system` before a fast path on factors is selected."""
        return system

    def plan_memory(self, system: System, sequence_count: int) -> System:
        """Adjust the plan of `system` for a batch of `sequence_count` sequences."""
        return system

    def get_log_likelihood(self, output: Output) -> Scalar:
        """Return the log-likelihood in `output`."""
        return cast(Any, output).log_likelihood

    def replace_log_likelihood(self, output: Output, log_likelihood: Scalar) -> Output:
        """Return `output` with another log-likelihood."""
        return cast(Any, output)._replace(log_likelihood=log_likelihood)

    def run_on_segments(self, segments: Segments, *args: Array) -> tuple[Output, BoolScalar]:
        """Return the output for the whole sequence, and whether the segments were consistent."""
        output = jax.tree.map(segments.join, segments.run(self, *args))
        return output, jnp.isfinite(self.get_log_likelihood(output))

    def run_reduced(
        self, run: Runner, reduction: Reduction, *args: Array
    ) -> tuple[Output, BoolScalar]:
        """Return the output for the original system, and whether it is accurate.

        `run(system, kernel, *args)` runs a kernel on the reduced system.
        """
        output = run(reduction.reduced, self, *args)
        log_likelihood = self.get_log_likelihood(output) - reduction.deviances.sum() / 2
        return self.replace_log_likelihood(output, log_likelihood), reduction.is_valid
