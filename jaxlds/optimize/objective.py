"""The function that a fit maximises, and its evaluation at one point.

An evaluation maps a point to matrices in two differentiable stages::

    point --Parameterization--> free fields --Method.flatten_model--> matrices

The method computes the log-likelihood, its gradient in the matrices and the expected sufficient
statistics (the E-step). The VJPs of the two stages carry that gradient back to the point.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxlds.backend import closures, fingerprint
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem
from jaxlds.inference.statistics import (
    BlockStatistics,
    RunningAverage,
    Statistics,
    StatisticsRequest,
    pool_statistics,
    scale_statistics,
    update_average,
)
from jaxlds.models.blocks import PerStep
from jaxlds.models.constraints import is_covariance
from jaxlds.models.flat_model import FlatModel, get_abstract_blocks
from jaxlds.models.model import Model
from jaxlds.optimize import blockwise, fisher_scoring
from jaxlds.optimize.count_m_step import EMPTY_COUNT
from jaxlds.optimize.covariance_transforms import Covariance, Variances
from jaxlds.optimize.fisher_scoring import Curvature, Fields
from jaxlds.optimize.input_basis import InputBasis, standardize_inputs
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import Point
from jaxlds.optimize.preconditioner import Preconditioner
from jaxlds.typing import Array, IntScalar, PyTree, Scalar, Tree

# From a model to its log-density, up to a constant. The argument has the type of the user's model.
Prior = Callable[[Any], jax.typing.ArrayLike]
# The method's memory for each problem, or with minibatches the running average of the statistics.
Memory = list[PyTree] | RunningAverage


class Evaluation(NamedTuple):
    """The objective and its derivatives at one point. `Learner` has an example of its use.

    Attributes:
        point: The evaluated point.
        value: The log-likelihood plus the log-prior, `()`. It can be NaN or infinite.
        statistics: The expected sufficient statistics, summed over the sequences.
        gradient: The gradient of `value`, with the structure of `point`. For a minibatch it is
            multiplied by `learning_rate`.
        preconditioner: An approximate inverse of the negative Hessian.
        roundoff: The rounding error of `value`, `()`. Smaller differences are not significant.
        sampling_error: The error, in nats, that minibatches cause in a difference of values that
            is estimated from the gradients at two points; 0 without minibatches.
        learning_rate: The weight of this minibatch in the running statistics; 1 without them.
        compute_m_step: A function without arguments that returns the point after the M-step, or
            after a Fisher scoring step if the M-step has no closed form.
        compute_curvature: A function without arguments that returns the information matrix and
            the second-order terms of the packed parameters.
        memory: The `memory` argument for the next call of `Objective.evaluate`.
    """

    point: Point
    value: Scalar
    statistics: Statistics
    gradient: Point
    preconditioner: Preconditioner
    roundoff: Scalar
    sampling_error: Scalar | float
    learning_rate: Scalar | float
    compute_m_step: Callable[[], Point]
    compute_curvature: Callable[[], Curvature]
    memory: Memory


class _EStep(NamedTuple):
    """The arguments and results of an E-step, from which the curvature and the M-step follow."""

    paths: frozenset[str]  # The matrices that depend on the free fields.
    flat_model: FlatModel
    request: StatisticsRequest
    learning_rate: Scalar | float
    statistics: Statistics
    field_gradient: Fields  # With respect to the values of the free fields.


def _zero_empty_regimes(statistics: Statistics) -> Statistics:
    """Zero the statistics of regimes whose expected count is at most `EMPTY_COUNT`."""
    blocks = dict(statistics.blocks)
    for name, (counts, information, regressors) in statistics.blocks.items():
        if counts.ndim > 1:
            is_occupied = counts > EMPTY_COUNT
            information *= is_occupied if information.ndim == 2 else is_occupied[..., None]
            if regressors is not None:
                sums = regressors.sums
                regressors = regressors._replace(sums=sums * (sums[:, -1:, -1:] > EMPTY_COUNT))
            blocks[name] = BlockStatistics(counts * is_occupied, information, regressors)
    return statistics._replace(blocks=blocks)


def _unwrap_per_step(field: PerStep | Array) -> Array:
    return field.values if isinstance(field, PerStep) else field


def count_observations(problems: Sequence[Problem]) -> Scalar:
    """Count the values of `y` that are not missing, in the dtype of `y`."""
    return jnp.asarray(sum((~jnp.isnan(x.y)).sum(dtype=x.y.dtype) for x in problems))


def strip_models(problems: Sequence[Problem]) -> tuple[Problem, ...]:
    """Return `problems` without their models, as `Objective` stores them."""
    return tuple(dataclasses.replace(x, model=None) for x in problems)  # type: ignore[arg-type]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """The total log-likelihood of one or more sequences under one model, plus any log-prior.

    The fit loop creates the objective, calls `evaluate`, and passes both to a `Learner`. Every
    model that its methods take or return is a model of the standardised inputs.

    Attributes:
        parameterization: The map between points and models. Its method `build(point)` returns the
            model at a point.
        problems: The observations and standardised inputs, without a model. Sequences of different
            lengths are grouped into several problems.
        method: The inference method.
        prior: The user's function from a model to its log-density, or None.
        observation_count: The number of values that are not missing, in the whole data, `()`.
        input_basis: The map from the standardised inputs to the user's, or None if they are equal.
        batch_size: The number of sequences in a minibatch, or None without minibatches.
        minibatch_scale: If `problems` holds one minibatch, the number of sequences in the whole
            data divided by `batch_size`; otherwise None.
        fit_indices: In the loop's batch of objectives, the index of each fit in the user's batch,
            which seeds its random draws. It is None in the objective that a learner receives.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxlds as jl
        >>> from jaxlds.extend import Objective, Problem
        >>> one = jnp.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian(one[0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> fixed = dict.fromkeys(["initial", "dynamics", "emission.cov"], jl.Fixed())
        >>> problem = Problem(model.constrain(fixed), 2 * one, None)
        >>> objective = Objective.from_problems([problem], jl.Kalman())
        >>> list(objective.get_initial_point()), objective.has_exact_m_step, objective.is_noisy
        (['emission.weights'], True, False)
    """

    parameterization: Parameterization
    problems: tuple[Problem, ...]
    method: Method
    prior: Prior | None = dataclasses.field(metadata={"static": True})
    observation_count: Scalar
    input_basis: InputBasis | None
    batch_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    minibatch_scale: float | None = None
    fit_indices: Int[Array, "N"] | None = None

    @staticmethod
    def from_problems(
        problems: Sequence[Problem], method: Method, prior: Prior | None = None
    ) -> "Objective":
        """Create the objective of one model, without a lower bound on the observation noise.

        Args:
            problems: The data, each with the same model, which becomes the initial point.
            method: The inference method.
            prior: A function from a model to its log-density.

        Returns:
            The objective, with standardised inputs.
        """
        problems, basis = standardize_inputs(problems)
        parameterization = Parameterization.from_model(problems[0].model)
        count = count_observations(problems)
        return Objective(parameterization, strip_models(problems), method, prior, count, basis)

    @property
    def y(self) -> Float[Array, "*batch T m"]:
        """The observations of the first problem."""
        return self.problems[0].y

    @property
    def is_noisy(self) -> bool:
        """Whether evaluations are random, because of minibatches or a Monte Carlo method."""
        return self.method.IS_RANDOM or self.batch_size is not None

    @property
    def has_exact_m_step(self) -> bool:
        """Whether `Evaluation.compute_m_step` is exact, so that it cannot decrease the value."""
        return (
            self.method.HAS_E_STEP
            and self._is_blockwise
            and not blockwise.has_coupled_dynamics(self.parameterization)
        )

    @property
    def _is_blockwise(self) -> bool:
        return self.prior is None and blockwise.is_separable(self.parameterization, self.method)

    def get_initial_point(self) -> Point:
        """Return the point that the loop evaluates first after `Learner.init`."""
        return self.parameterization.get_initial_point()

    def can_have_saddles(self) -> bool:
        """Return whether a stationary point needs a second-order check.

        It does not if only covariances are learned: the preconditioner then detects every
        direction of ascent.
        """
        parameterization = self.parameterization
        if get_abstract_blocks(parameterization.model).regimes or self.prior is not None:
            return True
        transforms = parameterization.transforms.values()
        if not all(isinstance(transform, Variances | Covariance) for transform in transforms):
            return True
        fields = parameterization.compute_fields(self.get_initial_point())
        return not all(map(is_covariance, self._find_dependent_paths(fields)))

    def restore_units(self, model: Model) -> Model:
        """Convert a model of the standardised inputs to the equivalent one of the user's inputs."""
        return model if self.input_basis is None else self.input_basis.restore_model(model)

    def select_minibatch(self, step_index: IntScalar) -> "Objective":
        """Return the objective of the minibatch for `step_index`. All epochs use one shuffle."""
        assert self.batch_size is not None
        sequence_count, batch_size, problem = len(self.y), self.batch_size, self.problems[0]
        order = jnp.asarray(np.random.default_rng(0).permutation(sequence_count), jnp.int32)
        # The last minibatch of an epoch wraps around, so that all have the same size.
        offset = step_index % self.epoch_length * batch_size
        indices = order[(offset + jnp.arange(batch_size, dtype=jnp.int32)) % sequence_count]
        y, inputs = jax.tree.map(
            lambda x: x[indices] if x.ndim > 2 else x, (problem.y, problem.inputs)
        )
        return dataclasses.replace(
            self,
            problems=(
                dataclasses.replace(problem, y=y, inputs=inputs, lengths=None, index=indices),
            ),
            minibatch_scale=sequence_count / batch_size,
        )

    @property
    def epoch_length(self) -> int:
        """The number of steps in which the minibatches cover `problems`; 1 without minibatches."""
        return -(-len(self.y) // self.batch_size) if self.batch_size else 1

    def compute_roundoff(self, value: Scalar) -> Scalar:
        """Estimate the rounding error of an objective that has the magnitude of `value`."""
        return 4 * jnp.finfo(value.dtype).eps * (abs(value) + self.observation_count)

    def compute_log_prior(self, model: Model) -> Scalar:
        """Compute the log-prior of `model`, which is 0 if there is no prior."""
        if self.prior is None:
            return jnp.zeros((), self.y.dtype)
        log_density = fingerprint.call_user_function(self.prior, self.restore_units(model))
        return jnp.sum(log_density, dtype=self.y.dtype)

    def compute_log_likelihood(self, model: Model) -> Scalar:
        """Compute the log-likelihood of all the sequences, or its estimate from a minibatch."""
        terms = self._map_sequences(
            lambda method, y, inputs, _: method.compute_fit_term(model, y, inputs)
        )
        return (self.minibatch_scale or 1) * jnp.asarray(sum(term.sum() for term in terms))

    def compute_value(self, point: Point) -> Scalar:
        """Compute only the value of the objective, as a line search needs it.

        Args:
            point: Any point.

        Returns:
            The log-likelihood plus the log-prior, `()`. JAX can differentiate it.
        """
        model = self.parameterization.build(point)
        return self.compute_log_likelihood(model) + self.compute_log_prior(model)

    def init_memory(self) -> Memory:
        """Create the `memory` argument for the first call of `evaluate`."""
        if self.batch_size is None:
            return self._init_method_memory()
        point, step_index = self.get_initial_point(), jnp.int32(0)
        shapes = jax.eval_shape(lambda: self.select_minibatch(step_index).evaluate(point).memory)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def evaluate(
        self, point: Point, memory: Memory | None = None, learning_rate: Scalar | float = 1
    ) -> Evaluation:
        """Compute the value, gradient, statistics and preconditioner, with one E-step.

        Args:
            point: Any point.
            memory: `Evaluation.memory` from the previous step, or the result of `init_memory`.
            learning_rate: The weight of a minibatch in the running average in `memory`.

        Returns:
            The `Evaluation` at `point`.

        Raises:
            ValueError: If no free parameter changes the model.
        """
        parameterization = self.parameterization
        fields, pull_back_to_point = jax.vjp(parameterization.compute_fields, point)
        paths = self._find_dependent_paths(fields)
        if not paths:
            raise ValueError("No free parameter changes the model, so there is nothing to learn")
        compute_matrices = functools.partial(self._compute_matrices, paths)
        outputs, pull_back_to_fields, flat_model = jax.vjp(compute_matrices, fields, has_aux=True)
        _, log_prior = outputs

        request = self._create_request(paths, memory)
        statistics, next_memory = self._compute_statistics(flat_model, request, learning_rate)
        matrix_gradient = {path: statistics.gradient[path] for path in sorted(paths)}
        prior_weight = learning_rate * jnp.ones_like(log_prior)
        (field_gradient,) = pull_back_to_fields((matrix_gradient, prior_weight))
        (gradient,) = pull_back_to_point(field_gradient)

        e_step = _EStep(paths, flat_model, request, learning_rate, statistics, field_gradient)
        compute_curvature = functools.partial(self._compute_curvature, point, e_step)
        preconditioner, compute_m_step = self._prepare_steps(point, gradient, e_step)

        # The maximum of one minibatch is off by about `minibatch_scale` nats for each parameter.
        entry_count = sum(x.size for x in point.values())
        return Evaluation(
            point=point,
            value=statistics.log_likelihood + log_prior,
            statistics=statistics,
            gradient=gradient,
            preconditioner=preconditioner,
            roundoff=self.compute_roundoff(abs(statistics.log_likelihood) + abs(log_prior)),
            sampling_error=2 * learning_rate**2 * (self.minibatch_scale or 0) * entry_count,
            learning_rate=learning_rate,
            compute_m_step=compute_m_step,
            compute_curvature=compute_curvature,
            memory=next_memory,
        )

    def _flatten_model(self, model: Model) -> FlatModel:
        return self.method.flatten_model(model, self.y, self.problems[0].inputs)

    def _find_dependent_paths(self, fields: Fields) -> frozenset[str]:
        """Find the paths of the flat model's matrices that depend on the free `fields`."""
        model = self.parameterization.model
        return closures.find_dependent_keys(
            lambda fields: self._flatten_model(model.with_arrays(fields)).fields, fields
        )

    def _compute_matrices(
        self, paths: frozenset[str], fields: Fields
    ) -> tuple[tuple[Fields, Scalar], FlatModel]:
        """Compute the matrices at `paths` and the log-prior; the flat model is auxiliary output."""
        model = self.parameterization.model.with_arrays(fields)
        flat_model = self._flatten_model(model)
        # Sorted, because sums over the matrices must not depend on the hash seed of the process.
        matrices = {path: _unwrap_per_step(flat_model.fields[path]) for path in sorted(paths)}
        return (matrices, self.compute_log_prior(model)), flat_model

    def _create_request(self, paths: frozenset[str], memory: Memory | None) -> StatisticsRequest:
        if "dynamics.cov" in paths and not self.method.READS_GRAPH:
            paths |= {"emission.cov"}  # `is_at_noise_floor` reads its gradient even if it is fixed.
        return StatisticsRequest(paths, memory, self._is_blockwise)

    def _map_sequences(
        self,
        function: Callable[[Method, Array, Array | None, PyTree], Tree],
        memory: list[PyTree] | None = None,
    ) -> list[Tree]:
        """Map `function(method, y, inputs, memory)` over the sequences of each problem."""

        def apply(sequence: Problem, method: Method, sequence_memory: PyTree) -> Tree:
            return function(method, sequence.y, sequence.inputs, sequence_memory)

        model = self.parameterization.model
        return [
            dataclasses.replace(problem, model=model).map_with_method(self.method, apply, entry)
            for problem, entry in zip(self.problems, memory or itertools.repeat(None), strict=False)
        ]

    def _init_method_memory(self) -> list[PyTree]:
        model = get_abstract_blocks(self.parameterization.model)
        return self._map_sequences(lambda method, y, *_: method.init_memory(model, y))

    def _compute_statistics(
        self, model: FlatModel, request: StatisticsRequest, learning_rate: Scalar | float
    ) -> tuple[Statistics, Memory]:
        """Compute the statistics of all the sequences, and the memory for the next evaluation."""

        def compute_for_sequence(
            method: Method, y: Array, inputs: Array | None, memory: PyTree
        ) -> tuple[Statistics, PyTree]:
            return method.compute_statistics(model, y, inputs, request._replace(memory=memory))

        memory = self._init_method_memory() if self.minibatch_scale else request.memory
        results = self._map_sequences(compute_for_sequence, memory)
        by_problem, next_memory = zip(*results, strict=True)
        statistics = by_problem[0]
        if statistics.log_likelihood.ndim:
            statistics = pool_statistics(jax.tree.map(lambda *x: jnp.concatenate(x), *by_problem))
        if not self.minibatch_scale:
            return _zero_empty_regimes(statistics), list(next_memory)
        statistics = scale_statistics(statistics, self.minibatch_scale)
        previous_average = request.memory or RunningAverage(statistics, {})
        average = update_average(previous_average, statistics, model.fields, learning_rate)
        return _zero_empty_regimes(average.statistics), average

    def _compute_curvature(self, point: Point, e_step: _EStep) -> Curvature:
        paths, flat_model, statistics = e_step.paths, e_step.flat_model, e_step.statistics
        if self._is_blockwise and blockwise.has_per_step_covariance(flat_model.fields):
            # The M-step's sums are weighted by the precision of each step; scoring's are not.
            request = e_step.request._replace(for_m_step=False)
            statistics, _ = self._compute_statistics(flat_model, request, e_step.learning_rate)
        return fisher_scoring.compute_curvature(
            self.parameterization,
            point,
            lambda fields: self._compute_matrices(paths, fields)[0],
            statistics,
            e_step.field_gradient,
            frozenset(path for path in paths if isinstance(flat_model.fields[path], PerStep)),
        )

    def _prepare_steps(
        self, point: Point, gradient: Point, e_step: _EStep
    ) -> tuple[Preconditioner, Callable[[], Point]]:
        """Return the preconditioner, and the function that computes the M-step."""
        parameterization = self.parameterization
        if self._is_blockwise:
            statistics, field_gradient = e_step.statistics, e_step.field_gradient
            blocks = blockwise.create_blocks(
                parameterization, self.method, point, statistics, field_gradient, gradient
            )
            preconditioner = blockwise.compute_preconditioner(blocks)
            return preconditioner, functools.partial(blockwise.compute_m_step, blocks)
        preconditioner = fisher_scoring.compute_preconditioner(
            parameterization, point, gradient, self._compute_curvature(point, e_step)
        )
        return preconditioner, functools.partial(
            fisher_scoring.compute_scoring_step, point, gradient, preconditioner
        )
