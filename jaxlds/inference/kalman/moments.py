"""The kernels for the likelihood and for the filtered, predicted and smoothed moments."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference.kalman import augmentation, forward, prediction, sensitivity, smoother
from jaxlds.inference.kalman.forward import FilterStep
from jaxlds.inference.kalman.kernel import Kernel, Reduction, Runner, Segments
from jaxlds.inference.kalman.outputs import (
    FilteredMoments,
    PredictedMoments,
    Score,
    SmoothedMoments,
)
from jaxlds.inference.kalman.prediction import PREDICTED_EMISSION_PATHS, ComponentState
from jaxlds.inference.kalman.system import Fields, System
from jaxlds.inference.kalman.update import GaussianState
from jaxlds.linalg import ud_factor
from jaxlds.typing import Array, BoolScalar, Scalar


@dataclasses.dataclass(frozen=True)
class LogLikelihoodKernel(Kernel[Array]):
    """The sum over time of log N(y[t]; C m + d, C P C' + R), for the predicted m and P."""

    IS_PART_OF_SCORE: ClassVar = True

    def __call__(self, system: System, *args: Array) -> Scalar:
        total, _ = forward.run_filter(system, lambda step: None, row_count=0)
        return total

    def compute_differentiably(self, system: System, *args: Array) -> Scalar:
        return sensitivity.compute_log_likelihood(system)

    def select_from_score(self, score: Score) -> Scalar:
        return score.log_likelihood

    def get_log_likelihood(self, output: Scalar) -> Scalar:
        return output

    def replace_log_likelihood(self, output: Scalar, log_likelihood: Scalar) -> Scalar:
        return log_likelihood


log_likelihood = LogLikelihoodKernel()


@dataclasses.dataclass(frozen=True)
class LogDensitiesKernel(Kernel[Array]):
    """log p(y[t] | y[:t]) for each step, for a system without diffuse states."""

    def __call__(self, system: System, *args: Array) -> Float[Array, " T"]:
        _, log_densities = forward.run_filter(system, lambda step: step.deviance / -2)
        return log_densities

    def compute_differentiably(self, system: System, *args: Array) -> Float[Array, " T"]:
        return sensitivity.compute_log_densities(system)

    def get_log_likelihood(self, output: Float[Array, " T"]) -> Scalar:
        return output.sum()

    def run_reduced(
        self, run: Runner, reduction: Reduction, *args: Array
    ) -> tuple[Float[Array, " T"], BoolScalar]:
        return run(reduction.reduced, self) - reduction.deviances / 2, reduction.is_valid


@dataclasses.dataclass(frozen=True)
class FilterKernel(Kernel[FilteredMoments]):
    """The filtered moments at each step."""

    IS_CAUSAL: ClassVar = True

    def __call__(self, system: System, *args: Array) -> FilteredMoments:
        def record_moments(step: FilterStep) -> tuple[Array, Array]:
            mean, (upper, variances) = step.filtered
            return mean, ud_factor.compute_limit_covariance(upper, variances, 0, system.tolerances)

        total, (mean, cov) = forward.run_filter(system, record_moments)
        return FilteredMoments(mean, cov, total)

    def compute_differentiably(self, system: System, *args: Array) -> FilteredMoments:
        return sensitivity.compute_filtered(system)

    def compute_augmented(self, system: System, *args: Array) -> FilteredMoments:
        return augmentation.compute_filtered(system)

    def depends_on_early_states(self, system: System) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class PredictKernel(Kernel[PredictedMoments]):
    """The predicted moments at `row_count` steps. Its one argument is the first of those steps."""

    IS_CAUSAL: ClassVar = True

    row_count: int

    def __call__(self, system: System, *args: Array) -> PredictedMoments:
        def to_components(state: GaussianState) -> ComponentState:
            mean, (upper, variances) = state
            return ComponentState(mean, upper, variances, abs(upper))

        (start,) = args
        stop = start + self.row_count if self.row_count < system.length else None
        total, states = forward.run_filter(system, lambda step: step.predicted, stop)
        return prediction.predict_window(
            system, states, to_components, start, self.row_count, total
        )

    def compute_differentiably(self, system: System, *args: Array) -> PredictedMoments:
        (start,) = args
        return sensitivity.compute_predicted(system, start, self.row_count)

    def compute_augmented(self, system: System, *args: Array) -> PredictedMoments:
        (start,) = args
        return augmentation.compute_predicted(system, start, self.row_count)

    def depends_on_early_states(self, system: System) -> bool:
        return self.row_count == system.length

    def run_on_segments(
        self, segments: Segments, *args: Array
    ) -> tuple[PredictedMoments, BoolScalar]:
        """Predict at every step of every segment, and then take the window."""
        (start,) = args
        outputs = segments.run(PredictKernel(segments.segment_length), jnp.int32(0))
        *moments, total = jax.tree.map(segments.join, outputs)
        windows = [lax.dynamic_slice_in_dim(rows, start, self.row_count) for rows in moments]
        return PredictedMoments._make([*windows, total]), jnp.isfinite(total)

    def run_reduced(
        self, run: Runner, reduction: Reduction, *args: Array
    ) -> tuple[PredictedMoments, BoolScalar]:
        """Filter on the reduced channels, but predict the original ones."""

        def select_emission(fields: Fields) -> Fields:
            paths = PREDICTED_EMISSION_PATHS.items()
            return {new_path: fields[path] for path, new_path in paths if path in fields}

        original, reduced = reduction.original, reduction.reduced
        reduced = reduced._replace(
            fixed=reduced.fixed | select_emission(original.fixed),
            varying=reduced.varying | select_emission(original.varying),
        )
        return super().run_reduced(run, reduction._replace(reduced=reduced), *args)


@dataclasses.dataclass(frozen=True)
class SmoothKernel(Kernel[SmoothedMoments]):
    """The smoothed moments at each step. See `smoother.run_smoother`."""

    HAS_BACKWARD_PASS: ClassVar = True

    marks_undetermined: bool = True

    def __call__(self, system: System, *args: Array) -> SmoothedMoments:
        return smoother.run_smoother(system, self.marks_undetermined)

    def compute_differentiably(self, system: System, *args: Array) -> SmoothedMoments:
        return sensitivity.compute_smoothed(system)

    def run_on_segments(
        self, segments: Segments, *args: Array
    ) -> tuple[SmoothedMoments, BoolScalar]:
        """Drop the last segment's cross-covariance with the state after the sequence."""
        output, is_valid = super().run_on_segments(segments)
        return output._replace(cross_cov=output.cross_cov[:-1]), is_valid
