"""Run a filter that is defined by one time step, and differentiate its log-likelihood.

An *algorithm* is a function of a `Graph` and of an algebra from `gaussian_ops`. `compile_algorithm`
evaluates it with `FactoredOps` and differentiates it with `DifferentiableOps`. The gradient of the
log-likelihood is a separate kernel.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Concatenate, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxlds import backend
from jaxlds.inference import densities, derivatives
from jaxlds.inference.gaussian_ops import DifferentiableOps, FactoredOps
from jaxlds.inference.graph import Fields, Graph
from jaxlds.linalg import log_space, summation
from jaxlds.typing import Array, IntScalar, PyTree, Scalar

Carry = TypeVar("Carry")
Record = TypeVar("Record")
Row = TypeVar("Row")
Output = TypeVar("Output")
Arguments = ParamSpec("Arguments")


@dataclasses.dataclass(frozen=True)
class StepGradient(Generic[Carry]):
    """The gradient of the log-likelihood through one step, in closed form.

    The step depends on its fields only through `compute_terms(fields)`. Reverse mode takes
    `term_gradients` from there back to the fields.
    """

    compute_terms: Callable[[Fields], PyTree]
    term_gradients: PyTree
    carry_gradient: Carry  # With respect to the carry that entered the step.


@dataclasses.dataclass(frozen=True)
class Recursion(Generic[Carry, Record]):
    """A filter over the rows of `varying`.

    Attributes:
        fixed: The constant fields.
        varying: The fields with a leading axis of T.
        initial_carry: The carry that enters step 0.
        nan_flag: NaN if a field is invalid, and 0 otherwise.
        step: Maps `(fields, carry)` to the next carry, log p(y[t] | y[:t]) and a record of the
            step. `fields` also has "observed_mask", "has_later_data" and "is_before_end".
        backward_step: Maps the fields, the record and the gradient with respect to the next carry
            to a `StepGradient`. If it is None, the gradient comes from reverse mode.
    """

    fixed: Fields
    varying: Fields
    initial_carry: Carry
    nan_flag: Scalar
    step: Callable[[Fields, Carry], tuple[Carry, Scalar, Record]]
    backward_step: Callable[[Fields, Record, Carry], StepGradient[Carry]] | None = None


# It is a static argument of kernels, so it must be hashable.
RecursionBuilder: TypeAlias = Callable[[Graph, FactoredOps], Recursion]


def scan_steps(
    step: Callable[[Carry, Row], tuple[Carry, Output]],
    initial_carry: Carry,
    rows: Row,
    reverse: bool = False,
    stop: IntScalar | None = None,
) -> tuple[Carry, Output]:
    """Run `lax.scan`, such that its reverse-mode derivative stores only the carries.

    With `stop`, it may skip the rows from that index on, and has no derivative: see
    `backend.limit_steps`.
    """
    if stop is None:
        step = jax.checkpoint(step, prevent_cse=False)
    else:
        step = backend.limit_steps(step, stop)
    return lax.scan(step, initial_carry, rows, reverse=reverse)


def _add_step_flags(fields: Fields, remaining_count: IntScalar) -> Fields:
    flags = {"has_later_data": remaining_count > 1, "is_before_end": remaining_count > 0}
    return densities.mask_missing(fields) | flags


def run_forward(
    recursion: Recursion[Carry, Record],
    graph: Graph,
    compute_output: Callable[[Carry, Record], Output],
    freeze: bool = False,
    stop: IntScalar | None = None,
) -> tuple[Scalar, Carry, Output]:
    """Run a filter over all steps, and add their log-densities by compensated summation.

    Args:
        recursion: The filter.
        graph: The graph from which it was built.
        compute_output: Maps the carry that entered a step, and the step's record, to its output.
        freeze: Whether the carry stays constant after the last observation, so that it cannot
            overflow there.
        stop: As in `scan_steps`.

    Returns:
        The log-likelihood, the last carry, and the outputs with a leading axis of T.
    """

    def run_step(
        loop_state: tuple[Carry, Array, Array], row: tuple[Fields, Array]
    ) -> tuple[tuple[Carry, Array, Array], Output]:
        (carry, total, compensation), (varying, remaining_count) = loop_state, row
        fields = _add_step_flags(recursion.fixed | varying, remaining_count)
        next_carry, log_density, record = recursion.step(fields, carry)
        if freeze:
            next_carry = jax.tree.map(
                lambda new, old: jnp.where(remaining_count > 1, new, old), next_carry, carry
            )
        log_density = jnp.where(remaining_count > 0, log_density, 0)
        total, compensation = summation.add_compensated(total, compensation, log_density)
        return (next_carry, total, compensation), compute_output(carry, record)

    nan_flag = recursion.nan_flag
    initial_carry = jax.tree.map(lambda leaf: leaf + nan_flag, recursion.initial_carry)
    rows = recursion.varying, graph.count_remaining()
    (last_carry, total, _), outputs = scan_steps(
        run_step, (initial_carry, nan_flag, nan_flag), rows, stop=stop
    )
    return log_space.restore_infinity(total), last_carry, outputs


def get_record(carry: object, record: Record) -> Record:
    """Return the record of a step, as the `compute_output` of `run_forward`."""
    return record


def _compile_with_algebra(
    algorithm: Callable[..., Output], algebra_type: type[FactoredOps]
) -> Callable[..., Output]:
    def run_algorithm(graph: Graph, *args: PyTree, **options: object) -> Output:
        return algorithm(graph, algebra_type(graph.tolerances), *args, **options)

    return backend.compile_batch(run_algorithm)


def compile_algorithm(
    algorithm: Callable[Concatenate[Graph, FactoredOps, Arguments], Output],
) -> Callable[Concatenate[Graph, Arguments], Output]:
    """Compile `algorithm(graph, algebra, *args, **options)`, and supply its `algebra`.

    Positional arguments are pytrees of arrays. Keyword arguments are static.
    """
    return derivatives.with_derivatives_of(
        _compile_with_algebra(algorithm, FactoredOps),
        _compile_with_algebra(algorithm, DifferentiableOps),
    )


def _compute_log_likelihood(
    graph: Graph, algebra: FactoredOps, *, build: RecursionBuilder
) -> Scalar:
    stop = None
    if not algebra.is_differentiable:
        stop = backend.max_in_group(graph.count_observed_length())
    total, _, _ = run_forward(build(graph, algebra), graph, lambda *_: None, stop=stop)
    return total


def _compute_gradient(
    graph: Graph, algebra: FactoredOps, *, build: RecursionBuilder, paths: frozenset[str]
) -> tuple[Scalar, Fields]:
    """Compute the log-likelihood, and its gradient with respect to the fields in `paths`."""
    parameters = {path: (graph.fixed | graph.varying)[path] for path in sorted(paths)}
    recursion = build(graph, algebra)
    if recursion.backward_step is None or algebra.is_differentiable:
        total, gradient = _differentiate_by_reverse_mode(graph, build, parameters)
    else:
        total, gradient = _differentiate_in_closed_form(
            graph, algebra, build, recursion, parameters
        )
    # The gradient is NaN unless the log-likelihood is finite.
    return total, jax.tree.map(lambda leaf: leaf + 0 * total, gradient)


def _replace_fields(graph: Graph, replacements: Fields) -> Graph:
    fixed, varying = (
        {path: replacements.get(path, field) for path, field in fields.items()}
        for fields in (graph.fixed, graph.varying)
    )
    return Graph(fixed, varying, graph.layout)


def _differentiate_by_reverse_mode(
    graph: Graph, build: RecursionBuilder, parameters: Fields
) -> tuple[Scalar, Fields]:
    def compute_total(parameters: Fields) -> Array:
        recursion = build(_replace_fields(graph, parameters), DifferentiableOps(graph.tolerances))
        total, _, _ = run_forward(recursion, graph, lambda *_: None, freeze=True)
        return total

    return jax.value_and_grad(compute_total)(parameters)


class _RecursionInputs(NamedTuple):
    """The parts of a `Recursion` that depend on the differentiated fields, or their gradients."""

    fixed: Fields
    varying: Fields
    initial_carry: PyTree


class _BackwardCarry(NamedTuple):
    carry_gradient: PyTree  # With respect to the carry of the forward pass.
    fixed_gradient: Fields  # Summed over the later steps.


class _BackwardRow(NamedTuple):
    varying: Fields
    varying_parameters: Fields  # The varying fields that are differentiated.
    record: PyTree
    remaining_count: IntScalar


def _build_recursion_inputs(
    graph: Graph, algebra: FactoredOps, build: RecursionBuilder, parameters: Fields
) -> _RecursionInputs:
    recursion = build(_replace_fields(graph, parameters), algebra)
    fixed, varying = (
        {path: field for path, field in fields.items() if path in parameters}
        for fields in (recursion.fixed, recursion.varying)
    )
    return _RecursionInputs(fixed, varying, recursion.initial_carry)


def _run_backward_step(
    recursion: Recursion, fixed_parameters: Fields, carry: _BackwardCarry, row: _BackwardRow
) -> tuple[_BackwardCarry, Fields]:
    """Return the next carry, and the gradient with respect to the row's varying parameters."""
    assert recursion.backward_step is not None
    fields = recursion.fixed | row.varying
    step_gradient = recursion.backward_step(
        _add_step_flags(fields, row.remaining_count), row.record, carry.carry_gradient
    )

    def compute_terms(fixed: Fields, varying: Fields) -> PyTree:
        step_fields = _add_step_flags(fields | fixed | varying, row.remaining_count)
        return step_gradient.compute_terms(step_fields)

    _, pullback = jax.vjp(compute_terms, fixed_parameters, row.varying_parameters)
    fixed_gradient, varying_gradient = pullback(step_gradient.term_gradients)
    fixed_gradient = jax.tree.map(jnp.add, carry.fixed_gradient, fixed_gradient)
    return _BackwardCarry(step_gradient.carry_gradient, fixed_gradient), varying_gradient


def _differentiate_in_closed_form(
    graph: Graph,
    algebra: FactoredOps,
    build: RecursionBuilder,
    recursion: Recursion,
    parameters: Fields,
) -> tuple[Scalar, Fields]:
    """Run one forward pass that stores the records, and one pass of `recursion.backward_step`."""
    build_inputs = functools.partial(_build_recursion_inputs, graph, algebra, build)
    inputs, pullback = jax.vjp(build_inputs, parameters)
    stop = backend.max_in_group(graph.count_observed_length())
    total, _, records = run_forward(recursion, graph, get_record, stop=stop)
    rows = _BackwardRow(recursion.varying, inputs.varying, records, graph.count_remaining())
    zeros = jax.tree.map(jnp.zeros_like, _BackwardCarry(inputs.initial_carry, inputs.fixed))
    run_step = functools.partial(_run_backward_step, recursion, inputs.fixed)
    carry, varying_gradient = scan_steps(run_step, zeros, rows, reverse=True, stop=stop)
    varying_gradient = summation.zero_rows_from(stop, varying_gradient)
    (gradient,) = pullback(
        _RecursionInputs(carry.fixed_gradient, varying_gradient, carry.carry_gradient)
    )
    return total, gradient


# `log_likelihood(graph, build=builder)` is the differentiable log-likelihood of a filter.
compute_log_likelihood = derivatives.define_gradient(
    compile_algorithm(_compute_log_likelihood), compile_algorithm(_compute_gradient)
)
