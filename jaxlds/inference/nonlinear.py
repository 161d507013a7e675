"""The extended and unscented Kalman filters and smoothers.

At each step, both replace a `Nonlinear` block by an affine one, and take the usual Kalman step.
The emission is linearised about the predicted state, and the dynamics about the filtered state.
Those affine blocks form a time-varying LDS, whose exact smoother and posterior draws are the
results. See Särkkä (2013).
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxlds.inference import gaussian_ops, method, probes, recursion
from jaxlds.inference.gaussian_ops import (
    AffineGaussian,
    FactoredOps,
    PredictedMoments,
    StateEstimate,
)
from jaxlds.inference.graph import Fields, Graph, Inputs, Observations, create_nan_flag
from jaxlds.inference.kalman import kernels, update
from jaxlds.inference.kalman.system import System
from jaxlds.inference.linearization import align_emission, linearize_block, regress_on_sigma_points
from jaxlds.inference.method import StreamState, StreamUpdate
from jaxlds.inference.recursion import Recursion
from jaxlds.linalg import summation
from jaxlds.models.blocks import Linear, Nonlinear
from jaxlds.models.composite import Composite
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.model import Model
from jaxlds.models.parametric import KnownStructure
from jaxlds.models.paths import parse_path
from jaxlds.results import Filtered, Predicted, Smoothed
from jaxlds.typing import Array, IntScalar, KeyArray, Scalar


class _StepRecord(NamedTuple):
    predicted: StateEstimate
    emission: AffineGaussian
    filtered: StateEstimate
    dynamics: AffineGaussian  # From this step to the next.
    aligned_emission: AffineGaussian  # With its angles within pi of the observed ones.


class _FilterOutput(NamedTuple):
    mean: Float[Array, "T n"]
    cov: Float[Array, "T n n"]
    stream_states: Fields  # Empty unless requested.


@dataclasses.dataclass(frozen=True)
class _LinearizingMethod(method.Method):
    """A Kalman filter on an affine approximation of each `Nonlinear` block."""

    ALLOWS_PADDING: ClassVar = True
    _ADDS_NOISE: ClassVar[bool]  # Whether the approximation changes the block's covariance.

    @abc.abstractmethod
    def _approximate_block(
        self,
        layout: GraphLayout,
        fields: Fields,
        block: str,
        state: StateEstimate,
        algebra: FactoredOps,
        in_all_directions: bool,
    ) -> AffineGaussian:
        """Approximate a `Nonlinear` block near `state`.

        Unless `in_all_directions`, the weights may be wrong along directions in which `state` has
        no variance. The filter's values do not depend on those, but its derivatives do.
        """

    def __call__(
        self, graph: Graph, algebra: FactoredOps, in_all_directions: bool = False
    ) -> Recursion[StateEstimate, _StepRecord]:
        """Build the filter, whose carry is the predicted state."""
        graph = gaussian_ops.add_noise_factors(graph).shift_transitions()
        fixed, varying, layout = graph.drop_fields(["chain.first", "chain.next"])
        fixed, varying = jax.tree.map(lambda field: field[..., 0], (fixed, varying))  # V is 1.
        run_step = functools.partial(
            self._run_step, layout, algebra, in_all_directions or algebra.is_differentiable
        )
        initial_state = gaussian_ops.get_initial_state(algebra, fixed)
        return Recursion(fixed, varying, initial_state, graph.compute_nan_flag(), run_step)

    def _run_step(
        self,
        layout: GraphLayout,
        algebra: FactoredOps,
        in_all_directions: bool,
        fields: Fields,
        predicted: StateEstimate,
    ) -> tuple[StateEstimate, Scalar, _StepRecord]:
        def get_affine(block: str, state: StateEstimate) -> AffineGaussian:
            if layout.get_block_type(block) is Linear:
                return gaussian_ops.get_affine_block(fields, block)
            return self._approximate_block(layout, fields, block, state, algebra, in_all_directions)

        y = fields["y"]
        emission = get_affine("emission", predicted)
        aligned_emission = align_emission(layout, emission, predicted.mean, y)
        filtered, log_density = algebra.update(
            predicted, aligned_emission, y, fields["observed_mask"]
        )
        dynamics = get_affine("dynamics", filtered)
        if probes.has_probes(fields):
            moments = filtered.mean, algebra.compute_covariance(filtered)
            log_density += probes.compute_probe_term(fields, "emission", *moments)
            dynamics_term = probes.compute_probe_term(fields, "dynamics", *moments)
            log_density += fields["has_later_data"] * dynamics_term
        record = _StepRecord(predicted, emission, filtered, dynamics, aligned_emission)
        return algebra.predict(filtered, dynamics), log_density, record

    def objection(self, model: Composite) -> str | None:
        return method.find_objection(model, regimes=False, kinds=(Linear, Nonlinear))

    def objective(self, graph: Graph) -> Scalar:
        initial_term = jnp.sum(probes.compute_probe_term(graph.fixed, "initial"))
        initial_term = initial_term * (graph.count_observed_length() > 0)
        return recursion.compute_log_likelihood(graph, build=self) + initial_term

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Filtered:
        graph = self.build_graph(model, y, inputs, after)
        output, log_likelihood = _run_filter(graph, build=self)
        return Filtered(output.mean, output.cov, log_likelihood, likelihood_kind=self.KIND)

    def update(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState, row: IntScalar
    ) -> StreamUpdate:
        graph = self.build_graph(model, y, inputs, after)
        output, log_likelihood = _run_filter(graph, build=self, with_stream_states=True)
        filtered = Filtered(output.mean, output.cov, log_likelihood, likelihood_kind=self.KIND)
        states = jax.tree.map(lambda field: field[..., None], output.stream_states)
        return StreamUpdate.from_row(row, filtered, states)

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: int | IntScalar = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        graph = self.build_graph(model, y, inputs, after)
        moments, log_likelihood = _predict_moments(graph, build=self)
        return method.build_predicted(moments, log_likelihood, start, rows, self.KIND)

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Smoothed:
        system, log_likelihood, nan_flags = self._build_linear_system(model, y, inputs)
        mean, cov, cross_cov, _ = kernels.smooth(system)
        mean, cov = mean + nan_flags[:, None], cov + nan_flags[:, None, None]
        cross_cov += nan_flags[1:, None, None]
        return Smoothed(mean, cov, log_likelihood, cross_cov, likelihood_kind=self.KIND)

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[Float[Array, "T n"], Scalar]:
        system, _, nan_flags = self._build_linear_system(model, y, inputs)
        states = kernels.sample_posterior(key, system) + nan_flags[:, None]
        return states, states[0, 0]

    def _build_linear_system(
        self, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[System, Scalar, Float[Array, "T"]]:
        """Build the LDS on which the Kalman filter takes the same steps as this filter.

        Also return the log-likelihood, and the NaN flags of `_remove_overflow`.
        """
        graph = self.build_graph(model, y, inputs)
        varying, log_likelihood = _linearize_sequence(graph, build=self)
        varying, nan_flags = _remove_overflow(varying, graph.count_remaining())
        # The second term makes all results NaN if the filter has failed.
        fixed = {"initial.mean": graph.fixed["initial.bias"][..., 0] + 0 * log_likelihood}
        cov_paths = [f"{block}.cov" for block, _ in graph.layout.block_types]
        for path in [*cov_paths, "dynamics.weights", "emission.weights"]:
            if path not in varying:
                fixed[path] = graph.fixed[path][..., 0]
        return System(fixed, varying | {"y": y}, KnownStructure()), log_likelihood, nan_flags


@recursion.compile_algorithm
def _run_filter(
    graph: Graph,
    algebra: FactoredOps,
    *,
    build: _LinearizingMethod,
    with_stream_states: bool = False,
) -> tuple[_FilterOutput, Scalar]:
    def compute_output(_: StateEstimate, record: _StepRecord) -> _FilterOutput:
        state = record.filtered
        stream_state = {}
        if with_stream_states:
            assert isinstance(state, update.GaussianState)  # A stream has no derivatives.
            stream_state = update.to_stream_fields(state)
        return _FilterOutput(state.mean, algebra.compute_covariance(state), stream_state)

    log_likelihood, _, output = recursion.run_forward(build(graph, algebra), graph, compute_output)
    return output, log_likelihood


@recursion.compile_algorithm
def _predict_moments(
    graph: Graph, algebra: FactoredOps, *, build: _LinearizingMethod
) -> tuple[PredictedMoments, Scalar]:
    def compute_output(_: StateEstimate, record: _StepRecord) -> PredictedMoments:
        return gaussian_ops.predict_moments(algebra, record.predicted, record.emission)

    log_likelihood, _, moments = recursion.run_forward(build(graph, algebra), graph, compute_output)
    return moments, log_likelihood


@recursion.compile_algorithm
def _linearize_sequence(
    graph: Graph, algebra: FactoredOps, *, build: _LinearizingMethod
) -> tuple[Fields, Scalar]:
    """Compute the time-varying fields of the linearised `System`, and the log-likelihood."""

    def compute_output(_: StateEstimate, record: _StepRecord) -> Fields:
        fields = {}
        for block, affine in ("emission", record.aligned_emission), ("dynamics", record.dynamics):
            is_nonlinear = graph.layout.get_block_type(block) is Nonlinear
            fields[f"{block}.bias"] = affine.bias
            if is_nonlinear or f"{block}.weights" in graph.varying:
                fields[f"{block}.weights"] = affine.weights
            if (is_nonlinear and build._ADDS_NOISE) or f"{block}.cov" in graph.varying:
                fields[f"{block}.cov"] = affine.noise.cov
        return fields

    forward_pass = build(graph, algebra, in_all_directions=True)
    log_likelihood, _, fields = recursion.run_forward(forward_pass, graph, compute_output)
    return fields, log_likelihood


def _remove_overflow(
    varying: Fields, remaining_counts: Int[Array, "T"]
) -> tuple[Fields, Float[Array, "T"]]:
    """Zero the rows from the first overflow after the data, which would reach all earlier steps.

    Also return a flag for each step: NaN if this changes its state, and 0 otherwise.
    """
    bias = varying["dynamics.bias"]
    limit = jnp.finfo(bias.dtype).max ** 0.45  # The product of two such values is still finite.
    overflow_masks = []
    for path, field in varying.items():
        mask = ~(abs(field) < limit).all(range(1, field.ndim))
        # Row t of the dynamics leads into state t + 1.
        overflow_masks.append(
            jnp.pad(mask[:-1], (1, 0)) if parse_path(path).is_transition else mask
        )
    steps = jnp.arange(len(remaining_counts))
    has_overflow = jnp.stack(overflow_masks).any(0) & (remaining_counts <= 0)
    first_overflow = jnp.where(has_overflow, steps, len(steps)).min()
    truncated = {
        path: summation.zero_rows_from(first_overflow - parse_path(path).is_transition, field)
        for path, field in varying.items()
    }
    return truncated, create_nan_flag(steps < first_overflow, bias)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Extended(_LinearizingMethod):
    """The extended Kalman filter and smoother.

    Each `Nonlinear` function f is replaced by its first-order Taylor expansion at the mean m of
    the current state, with the Jacobian J from automatic differentiation::

        f(z) ~ f(m) + J(m) (z - m)

    It supports `Linear` and `Nonlinear` blocks with a Gaussian initial state, and no regimes. The
    log-likelihood is an approximation, unless the model is linear. See Särkkä (2013).

    Example:
        >>> import jaxlds as jl
        >>> method = jl.Extended()  # As in jl.smooth(model, y, method=method).
        >>> method.KIND
        'approximation'
    """

    _ADDS_NOISE: ClassVar = False

    def _approximate_block(
        self,
        layout: GraphLayout,
        fields: Fields,
        block: str,
        state: StateEstimate,
        algebra: FactoredOps,
        in_all_directions: bool,
    ) -> AffineGaussian:
        return linearize_block(layout, fields, block, state.mean)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unscented(_LinearizingMethod):
    """The unscented Kalman filter and smoother, the default method for `Nonlinear` blocks.

    Each function is replaced by its linear regression on 2 n + 1 sigma points: the mean of the
    current state, and 2 n points at `alpha * sqrt(n + kappa)` standard deviations from it. The
    covariance of the regression's residual is added to the noise. It is computed as a sum of
    squares, so covariances stay positive semidefinite for any `alpha`.

    It supports the same models as `Extended`. See Julier and Uhlmann (2004), and Wan and van der
    Merwe (2000) for the parameters.

    Attributes:
        alpha: The scale of the distance from the mean to the sigma points. It must be positive.
        beta: The extra weight of the central point in the covariance, at least 0. The value 2 is
            optimal for a Gaussian state.
        kappa: The term added to n in that distance, at least 0.

    Raises:
        ValueError: If a parameter is outside its range.

    Example:
        >>> import jaxlds as jl
        >>> jl.Unscented(alpha=0.5)  # As in jl.smooth(model, y, method=jl.Unscented(alpha=0.5)).
        Unscented(alpha=0.5, beta=2.0, kappa=0.0)
    """

    _ADDS_NOISE: ClassVar = True

    alpha: float = 1.0
    beta: float = 2.0
    kappa: float = 0.0

    def __post_init__(self) -> None:
        if not (self.alpha > 0 and self.beta >= 0 and self.kappa >= 0):
            raise ValueError(f"Got {self}; expected alpha above 0, and beta and kappa at least 0")

    def _approximate_block(
        self,
        layout: GraphLayout,
        fields: Fields,
        block: str,
        state: StateEstimate,
        algebra: FactoredOps,
        in_all_directions: bool,
    ) -> AffineGaussian:
        return regress_on_sigma_points(
            layout,
            fields,
            block,
            state,
            algebra,
            alpha=self.alpha,
            beta=self.beta,
            kappa=self.kappa,
            in_all_directions=in_all_directions,
        )
