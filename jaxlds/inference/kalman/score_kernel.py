"""The kernel for the score, and how it is recovered from segments and from reduced channels."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference.kalman import backward, regularisation, score, sensitivity
from jaxlds.inference.kalman.kernel import Kernel, Reduction, Runner, Segments
from jaxlds.inference.kalman.observation_reduction import compute_row_squares
from jaxlds.inference.kalman.outputs import Score
from jaxlds.inference.kalman.score import END_GRADIENT_PATH, INITIAL_PATHS, STATE_PATHS
from jaxlds.inference.kalman.system import EMISSION_PATHS, Fields, System
from jaxlds.inference.statistics import RegressorSums
from jaxlds.linalg import joint_form
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.typing import Array, BoolScalar, IntScalar

_MAX_SEGMENT_PASSES = 3


@dataclasses.dataclass(frozen=True)
class ScoreKernel(Kernel[Score]):
    """The log-likelihood and its gradient for `paths`. See `score.compute_score`."""

    HAS_BACKWARD_PASS: ClassVar = True
    IS_PART_OF_SCORE: ClassVar = True

    paths: frozenset[str]
    for_learning: bool = False

    @property
    def gradient_paths(self) -> frozenset[str]:
        return self.paths

    @property
    def is_e_step(self) -> bool:
        return self.for_learning

    def __call__(self, system: System, *args: Array) -> Score:
        return score.compute_score(system, self.paths, self.for_learning)

    def compute_differentiably(self, system: System, *args: Array) -> Score:
        total, gradient = jax.value_and_grad(sensitivity.compute_log_likelihood)(system)
        return self.select_from_score(Score(total, gradient.fixed, gradient.varying, {}, {}))

    def select_from_score(self, score: Score) -> Score:
        def select_paths(gradient: Fields) -> Fields:
            return {path: value for path, value in gradient.items() if path in self.paths}

        return score._replace(
            fixed_gradient=select_paths(score.fixed_gradient),
            varying_gradient=select_paths(score.varying_gradient),
            information=score.information if self.for_learning else {},
        )

    def prepare_system(self, system: System) -> System:
        return regularisation.regularise(system, may_widen=True)

    def plan_memory(self, system: System, sequence_count: int) -> System:
        length = backward.choose_segment_length(system, sequence_count)
        return system._replace(plan=dataclasses.replace(system.plan, segment_length=length))

    def run_on_segments(self, segments: Segments, *args: Array) -> tuple[Score, BoolScalar]:
        scores, is_continuous = _compute_continuous_scores(self, segments)
        joined = _join_scores(scores, segments)
        return joined, is_continuous & jnp.isfinite(joined.log_likelihood)

    def run_reduced(
        self, run: Runner, reduction: Reduction, *args: Array
    ) -> tuple[Score, BoolScalar]:
        """Compute the gradients for the emission from the reduced system's smoothed states."""
        emission_paths = self.paths & {*EMISSION_PATHS, "y"}
        state_paths = STATE_PATHS if emission_paths or self.for_learning else frozenset()
        kernel = ScoreKernel((self.paths - emission_paths) | state_paths, self.for_learning)
        output, is_valid = Kernel.run_reduced(kernel, run, reduction)
        if not state_paths:
            return output, is_valid
        output, is_accurate = _add_emission_score(
            output, reduction, emission_paths, self.for_learning
        )
        return output, is_valid & is_accurate


class _SegmentPass(NamedTuple):
    pass_count: IntScalar | int
    end_gradients: Float[Array, "segments n"]  # NaN where they are to follow from the evidence.
    scores: Score | None
    is_continuous: BoolScalar | bool


def _compute_continuous_scores(kernel: ScoreKernel, segments: Segments) -> tuple[Score, BoolScalar]:
    """Return each segment's score, and whether adjacent gradients agree at their boundary.

    The rounding errors of two segments differ, and the gradient for the weights multiplies that
    difference by the mean of the states. If the product matters, each segment is run again from the
    gradient that the next segment computed.
    """
    end_means = segments.boundaries.end.mean
    # For a sum of squares. The sampling variance of a gradient is about the number of steps.
    tolerance = 9 * segments.system.length * jnp.finfo(end_means.dtype).eps
    extended = dataclasses.replace(kernel, paths=kernel.paths | {"initial.mean", END_GRADIENT_PATH})

    def run_pass(previous: _SegmentPass) -> _SegmentPass:
        boundaries = segments.boundaries._replace(gradient=previous.end_gradients)
        scores = segments._replace(boundaries=boundaries).run(extended)
        used = scores.fixed_gradient[END_GRADIENT_PATH]
        computed = jnp.roll(scores.fixed_gradient["initial.mean"], -1, 0).at[-1].set(0)
        # Avoid 0 * inf: after the last observation both are 0, and the mean may be infinite.
        errors = jnp.where(computed == used, 0, (computed - used) * end_means)
        is_continuous = (errors**2).sum() <= tolerance
        scores = kernel.select_from_score(scores)
        return _SegmentPass(previous.pass_count + 1, computed, scores, is_continuous)

    def should_repeat(state: _SegmentPass) -> Array:
        return (state.pass_count < _MAX_SEGMENT_PASSES) & jnp.invert(state.is_continuous)

    initial = _SegmentPass(0, jnp.full_like(end_means, jnp.nan), None, False)
    shapes = jax.eval_shape(run_pass, initial).scores
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    final = lax.while_loop(should_repeat, run_pass, initial._replace(scores=zeros))
    assert final.scores is not None
    return final.scores, jnp.asarray(final.is_continuous)


def _join_scores(scores: Score, segments: Segments) -> Score:
    """Combine the `scores` of all segments into that of the sequence."""

    def add_segments(sums: Fields) -> Fields:
        return {
            path: values[0] if path in INITIAL_PATHS else values.sum(0)
            for path, values in sums.items()
        }

    regressors = {
        block: sums.pool(abs(sums.sums[..., -1, -1]).sum(1))
        for block, sums in scores.regressors.items()
    }
    return Score(
        scores.log_likelihood.sum(),
        add_segments(scores.fixed_gradient),
        jax.tree.map(segments.join, scores.varying_gradient),
        add_segments(scores.information),
        regressors,
    )


def _add_emission_score(
    reduced: Score, reduction: Reduction, paths: frozenset[str], for_learning: bool
) -> tuple[Score, BoolScalar]:
    """Replace the smoothed moments in `reduced` by the gradients for the original emission.

    For a channel with the row c and the noise precision w, and the smoothed moments m and P::

        r = w (y - d - c m),    N = w - w^2 c P c',    gradient for c = r m' - w c P

    Returns:
        The score, and whether N kept enough digits.
    """
    system, precisions = reduction.original, reduction.precisions
    weights, n = system.fixed["emission.weights"], system.state_count
    fixed, varying = dict(reduced.fixed_gradient), dict(reduced.varying_gradient)
    mean, cov = varying.pop("state.mean"), varying.pop("state.cov")
    flat_cov = cov.reshape(len(cov), -1)
    gradient = precisions * (reduction.centred_y - mean @ weights.T)
    information = precisions - precisions**2 * (flat_cov @ compute_row_squares(weights).T)
    # N cancels for a channel that determines the state by itself.
    magnitudes = precisions + precisions**2 * (jnp.diagonal(cov, 0, 1, 2) @ weights.T**2)
    has_cancelled = joint_form.has_cancelled(
        information.sum(0), magnitudes.sum(0), system.tolerances
    )

    terms = {
        "y": -gradient,
        "emission.bias": gradient,
        "emission.cov": (gradient**2 - information) / 2,
    }
    for path in sorted(paths - {"emission.weights"}):
        if path in system.varying:
            varying[path] = terms[path]
        else:
            fixed[path] = terms[path].sum(0)
    if "emission.weights" in paths:
        weighted_covs = (precisions.T @ flat_cov).reshape(-1, n, n)
        fixed["emission.weights"] = gradient.T @ mean - (weighted_covs * weights[:, None]).sum(2)

    information_sums, regressors = dict(reduced.information), dict(reduced.regressors)
    if for_learning:
        information_sums["emission.cov"] = information.sum(0)
    if "emission.groups" in system.varying:
        regressors["emission"] = _sum_emission_regressors(system, mean, cov)
    output = Score(reduced.log_likelihood, fixed, varying, information_sums, regressors)
    return output, ~has_cancelled


def _sum_emission_regressors(
    system: System, mean: Float[Array, "T n"], cov: Float[Array, "T n n"]
) -> RegressorSums:
    group_weights, n = system.varying["emission.groups"], system.state_count
    regressors = jnp.hstack([mean, system.varying.get("emission.inputs", mean[:, :0])])
    step_weights = group_weights.sum(1)
    origin = step_weights @ regressors * safe_reciprocal(step_weights.sum())
    centred = jnp.hstack([regressors - origin, jnp.ones_like(mean[:, :1])])
    squares = (centred[:, :, None] * centred[:, None]).at[:, :n, :n].add(cov)
    return RegressorSums(origin, jnp.tensordot(group_weights.T, squares, 1))
