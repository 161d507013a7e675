"""The Kalman filter. Every kernel runs this one recursion, and records the parts that it needs.

Each step conditions on y[t], as in `update`, and then predicts the next state:

    m <- A m + b,    P <- A P A' + Q

See Särkkä (2013, section 4.3). The covariances are propagated as `UDFactor`s.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds import backend
from jaxlds.inference.kalman import steady_state, update
from jaxlds.inference.kalman.steady_state import CovariancePart, RunLengthBuffer
from jaxlds.inference.kalman.system import FactoredFields, System, UpdateForm, affects_covariances
from jaxlds.inference.kalman.update import GaussianState, Observation, UpdateRecord
from jaxlds.linalg import joint_form, semidefinite, summation, ud_factor
from jaxlds.linalg.matrices import assume_unit_upper, get_diagonal
from jaxlds.linalg.ud_factor import UDFactor, as_factor
from jaxlds.models.constraints import COVARIANCE_PATHS
from jaxlds.typing import Array, IntScalar, PyTree, Scalar, Tree

Transition: TypeAlias = ud_factor.Marginal | joint_form.DenseMarginal


class FilterStep(NamedTuple):
    """Everything that the filter computes at one time step."""

    fields: FactoredFields
    predicted: GaussianState
    update: UpdateRecord
    filtered: GaussianState
    transition: Transition  # Into the next state.
    deviance: Scalar
    accumulator: PyTree = None  # The result of `accumulate` over the earlier steps.


class FilterCarry(NamedTuple):
    """The state of the filter between two steps."""

    state: GaussianState  # Predicted.
    deviance: Scalar  # Summed over the earlier steps.
    compensation: Scalar  # For the rounding error of that sum.
    accumulator: PyTree = None  # See `KalmanFilter.scan`.


class RowSelection(NamedTuple):
    """An accumulator that ends with the values at one row."""

    steps_left: IntScalar  # Until that row.
    values: PyTree

    def advance(self, values: PyTree) -> "RowSelection":
        """Take the `values` of the current step, unless the row has passed."""
        selected = jax.tree.map(
            lambda new, old: jnp.where(self.steps_left >= 0, new, old), values, self.values
        )
        return RowSelection(self.steps_left - 1, selected)


def factor_covariances(system: System) -> tuple[FactoredFields, FactoredFields, Scalar]:
    """Factor the covariance matrices of `system`, and validate its values.

    Returns:
        The fixed fields, the varying fields, and a flag: NaN if a value is invalid, and else 0.
    """
    fixed: FactoredFields = dict(system.fixed)
    varying: FactoredFields = dict(system.varying)
    for path in COVARIANCE_PATHS:
        fields = fixed if path in fixed else varying
        if system.is_diagonal(path):
            fields[path] = jnp.where(fields[path] < 0, jnp.nan, fields[path])
        elif path in fixed:
            fields[path] = semidefinite.factorise(fields[path])
        else:
            factor = semidefinite.factorise(jnp.moveaxis(fields[path], 0, -1))
            fields[path] = UDFactor(*(jnp.moveaxis(leaf, -1, 0) for leaf in factor))

    fields = fixed | varying
    y = fields.pop("y")
    is_valid: Array | bool
    checked: PyTree
    if system.plan.shares_covariance:  # `dispatch` has checked the fields that are not shared.
        shared = {path: value for path, value in fields.items() if affects_covariances(path)}
        is_valid, checked = True, (system.stream and system.stream.state.factor.diagonal, shared)
    else:
        is_valid, checked = ~jnp.isinf(y).any(), (system.stream, system.diffuse_prior, fields)
    for leaf in jax.tree.leaves(checked):
        is_valid &= jnp.isfinite(leaf).all()
    return fixed, varying, jnp.where(is_valid, jnp.zeros((), system.dtype), jnp.nan)


def get_prior(system: System, fixed: FactoredFields) -> GaussianState:
    """Return the state at step 0, given the `fixed` fields from `factor_covariances`."""
    if system.stream is not None:
        return jax.tree.map(lambda parts: parts[0] + parts[1], system.stream.state)
    upper, variances = as_factor(fixed["initial.cov"])
    states = np.array(system.structure.diffuse_states)
    if (prior := system.diffuse_prior) is not None:
        upper = upper.at[np.ix_(states, states)].set(prior.unit_upper.sum(0))
        variances = variances.at[states].set(prior.deviations * abs(prior.deviations))
    elif len(states):
        variances = variances.at[states].set(-1)  # A negative variance is diffuse.
    return GaussianState(fixed["initial.mean"], UDFactor(upper, variances))


def _compute_factor_scale(factor: UDFactor) -> UDFactor:
    """Compute for each entry the change that would move the covariance by about its own size."""
    deviations = jnp.sqrt(abs(factor.diagonal))
    ratios = jnp.outer(semidefinite.safe_reciprocal(deviations), deviations)
    return UDFactor(abs(factor.unit_upper) + ratios, abs(factor.diagonal))


def compute_covariance_scale(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Compute sqrt(cov[i, i] cov[j, j]), the scale of the rounding error of each entry."""
    deviations = jnp.sqrt(abs(get_diagonal(cov)))
    return jnp.outer(deviations, deviations)


def scan_steps(
    system: System,
    step: Callable[[Tree, PyTree], tuple[Tree, PyTree]],
    initial: Tree,
    xs: PyTree,
    covariance_part: CovariancePart,
    reverse: bool = False,
    is_compact: bool = False,
    stop: IntScalar | None = None,
) -> tuple[Tree, PyTree]:
    """Run `lax.scan`, or `steady_state.scan` if `xs` is a `RunLengthBuffer`.

    If `is_compact`, the outputs may be a `RunLengthBuffer`, which only a scan in the other
    direction can read. Rows from `stop` on may be skipped, as in `backend.limit_steps`.
    """
    if not isinstance(xs, RunLengthBuffer):
        return lax.scan(backend.limit_steps(step, stop), initial, xs, reverse=reverse)
    final, outputs = steady_state.scan(
        step,
        initial,
        xs,
        covariance_part,
        reverse=reverse,
        is_compact=is_compact,
        in_two_passes=system.plan.shares_covariance,
        stop=stop,
    )
    return final, outputs if is_compact else outputs.values


class KalmanFilter:
    """A system that is prepared to be filtered, over all its steps or over segments of them.

    Args:
        system: The model and the data.
        form: The form of each step.
        resets_after_data: Whether the state is set to zero after the last observation, so that
            it cannot overflow in the padding.
        is_reversible: Whether `compute_reversal` may be called on the transitions.
    """

    def __init__(
        self,
        system: System,
        form: UpdateForm,
        resets_after_data: bool = False,
        is_reversible: bool = False,
    ):
        self.system, self.form = system, form
        self.resets_after_data, self.is_reversible = resets_after_data, is_reversible
        self.fixed, self.varying, nan_flag = factor_covariances(system)
        if system.boundary is None:
            prior = get_prior(system, self.fixed)
            self.observed_length = system.count_observed_length()
        else:
            prior, self.observed_length = system.boundary.start, system.boundary.observed_length
        self.varying["observed_mask"] = system.get_observed_mask()
        self.varying["has_later_data"] = system.find_later_data(self.observed_length)
        mean, (upper, variances) = prior
        state = GaussianState(mean + nan_flag, UDFactor(upper, variances + nan_flag))
        self.initial_carry = FilterCarry(state, nan_flag, nan_flag)

    def _compute_step(self, carry: FilterCarry, fields: FactoredFields) -> FilterStep:
        """Condition on one observation, and propagate the covariance."""
        tolerances, observed_mask = self.system.tolerances, fields["observed_mask"]
        observation = Observation(
            fields["emission.weights"],
            fields["emission.bias"],
            fields["emission.cov"],
            jnp.where(observed_mask, fields["y"], 0),
            observed_mask,
        )
        weights, noise = fields["dynamics.weights"], fields["dynamics.cov"]
        record: UpdateRecord
        transition: Transition
        if self.form is UpdateForm.JOINT:
            predicted = carry.state
            filtered, deviance, record = update.update_joint(predicted, observation, tolerances)
            transition = joint_form.propagate(
                filtered.factor, weights, noise, tolerances, self.is_reversible
            )
        else:
            mean, (upper, variances) = carry.state
            predicted = GaussianState(mean, UDFactor(assume_unit_upper(upper), variances))
            filtered, deviance, record = update.update_sequential(
                predicted, observation, tolerances
            )
            transition = ud_factor.propagate(filtered.factor, weights, as_factor(noise), tolerances)
        return FilterStep(
            fields, predicted, record, filtered, transition, deviance, carry.accumulator
        )

    def _predict_state(self, step: FilterStep) -> GaussianState:
        fields = step.fields
        mean = fields["dynamics.weights"] @ step.filtered.mean + fields["dynamics.bias"]
        upper, variances = step.transition.factor
        if self.resets_after_data:
            mean, variances = mean * fields["has_later_data"], variances * fields["has_later_data"]
        return GaussianState(mean, UDFactor(upper, variances))

    def scan(
        self,
        record: Callable[[FilterStep], PyTree],
        initial: FilterCarry,
        varying: FactoredFields,
        is_compact: bool = False,
        accumulate: Callable[[PyTree, FilterStep], PyTree] = lambda *_: None,
        stop: IntScalar | None = None,
    ) -> tuple[FilterCarry, PyTree]:
        """Filter the rows of `varying`, and return the final carry and the stacked `record(step)`.

        `accumulate(accumulator, step)` gives the next accumulator of the carry. For `is_compact`
        and `stop`, see `scan_steps`.
        """

        def advance(
            carry: FilterCarry, rows: tuple[FactoredFields, FactoredFields]
        ) -> tuple[FilterCarry, PyTree]:
            covariance_fields, mean_fields = rows
            fields = self.system.assume_structure(self.fixed | covariance_fields | mean_fields)
            step = self._compute_step(carry, fields)
            state = self._predict_state(step)
            total = summation.add_compensated(carry.deviance, carry.compensation, step.deviance)
            return FilterCarry(state, *total, accumulate(carry.accumulator, step)), record(step)

        per_run = {path: rows for path, rows in varying.items() if affects_covariances(path)}
        per_step = {path: rows for path, rows in varying.items() if path not in per_run}
        is_joint = self.form is UpdateForm.JOINT
        xs = RunLengthBuffer.create(per_run, per_step) if is_joint else (per_run, per_step)
        part = CovariancePart(lambda carry: carry.state.factor, _compute_factor_scale)
        return scan_steps(self.system, advance, initial, xs, part, is_compact=is_compact, stop=stop)

    def find_stop(self, min_rows: IntScalar | int = 0) -> IntScalar | None:
        """Find a row after all data of the group, and at least `min_rows`; None in a segment."""
        if self.system.boundary is not None:
            return None
        return backend.max_in_group(jnp.maximum(self.observed_length, min_rows))

    def get_log_likelihood(self, final: FilterCarry) -> Scalar:
        """Return the log-likelihood from the `final` carry.

        For a segment, it is NaN if the final state differs from the boundary or is still diffuse.
        """
        if (boundary := self.system.boundary) is None:
            return final.deviance / -2
        has_ended = self.observed_length <= len(self.varying["y"])
        is_valid = (has_ended & self.resets_after_data) | boundary.is_met_by(final.state)
        is_valid &= (
            ~(boundary.end.factor.diagonal < 0).any() & ~(final.state.factor.diagonal < 0).any()
        )
        return jnp.where(is_valid, final.deviance, jnp.nan) / -2


def run_filter(
    system: System, record: Callable[[FilterStep], PyTree], row_count: IntScalar | int | None = None
) -> tuple[Scalar, PyTree]:
    """Filter `system`, and return the log-likelihood and `record(step)` stacked over time.

    If `row_count` is given, only that many rows of the records are valid.
    """
    kalman = KalmanFilter(system, system.choose_form())
    stop = None if row_count is None else kalman.find_stop(row_count)
    final, records = kalman.scan(record, kalman.initial_carry, kalman.varying, stop=stop)
    return kalman.get_log_likelihood(final), records
