"""The gradient of the log-likelihood in closed form, with the sums that EM needs.

This is the backward recursion for r and N of Durbin and Koopman (2012, sections 4.4, 4.5 and
7.3.3), which inverts neither Q nor R. Across a transition it is

    r <- A' r,    N <- A' N A

and `update` has the step across an observation. Each noise has its own r and N. With the smoothed
mean z of the state that its block reads, the gradient for that block is the sum over time of

    bias: r,    covariance: (r r' - N) / 2,    weights: r z' - Cov(-r, z)

The recursion runs on the filter's components, in which a vague prior next to a precise sensor
causes no cancellation. Where that cannot happen, it runs on the states, whose dynamics are sparse.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds import backend
from jaxlds.inference.kalman import backward, forward, update
from jaxlds.inference.kalman.forward import FilterStep, compute_covariance_scale
from jaxlds.inference.kalman.outputs import Score
from jaxlds.inference.kalman.smoother import BackwardConditional
from jaxlds.inference.kalman.steady_state import CovariancePart
from jaxlds.inference.kalman.system import WEIGHT_PATHS, Fields, System, UpdateForm
from jaxlds.inference.kalman.update import Adjoint, GaussianState, SequentialUpdate, UpdateRecord
from jaxlds.inference.statistics import RegressorSums
from jaxlds.linalg import triangular, ud_factor
from jaxlds.linalg.matrices import assume_unit_upper, create_diagonal, get_diagonal, mirror_upper
from jaxlds.linalg.summation import add_compensated
from jaxlds.linalg.ud_factor import Tolerances, UDFactor, transform_covariance
from jaxlds.typing import Array, IntScalar, PyTree

INITIAL_PATHS = frozenset({"initial.mean", "initial.cov"})
# Further outputs, which are requested and returned like gradients: the smoothed moments, and, for
# a segment, the gradient from which its backward pass started.
STATE_PATHS = frozenset({"state.mean", "state.cov"})
END_GRADIENT_PATH = "end.gradient"

_STEP_BLOCKS = ("dynamics", "emission")


class _StepRecord(NamedTuple):
    """The part of a filter step that the backward pass reads.

    `whitener` and `response` are None if the recursion runs on the states.
    """

    whitener: Float[Array, "n n"] | None  # Maps the predicted state to its components.
    update: UpdateRecord
    filtered: GaussianState
    response: Float[Array, "n n"] | None  # Of the next predicted components to the filtered ones.
    conditional: BackwardConditional | None
    fields: Fields  # Those that `_RegressorMoments` reads.


class _Posterior(NamedTuple):
    """The smoothed components. If one is diffuse, they cannot be computed from the `Adjoint`."""

    mean: Float[Array, " n"]
    cov: Float[Array, "n n"]
    scaled_information: Float[Array, "n n"]  # N, with each row times its component's variance.

    def reverse_transition(
        self, step: BackwardConditional, response: Float[Array, "n n"], tolerances: Tolerances
    ) -> "_Posterior":
        """Map the posterior of the next predicted components to that of the filtered ones."""
        cov = transform_covariance(step.backward_gain, mirror_upper(self.cov)) + step.residual_cov
        variances, _ = ud_factor.split_diffuse(step.filtered.factor.diagonal, tolerances)
        return _Posterior(
            self.mean @ step.backward_gain,
            mirror_upper(jnp.where(step.has_later_data, cov, create_diagonal(variances))),
            step.backward_gain.T @ (self.scaled_information @ response),
        )


class _RegressorMoments(NamedTuple):
    """Sums over time of v = (state, inputs) - origin and of v v', for G sets of weights."""

    origin: Float[Array, " size"]  # Near the data, so that a large mean costs no accuracy.
    first_moments: Float[Array, "G size"]
    second_moments: Float[Array, "G size size"]

    def add_step(
        self, block: str, mean: Float[Array, " n"], cov: Float[Array, "n n"], fields: Fields
    ) -> "_RegressorMoments":
        """Add the smoothed moments of one step. The origin is the mean at the last observation."""
        if (inputs := fields.get(f"{block}.inputs")) is not None:
            mean, cov = jnp.concatenate([mean, inputs]), jnp.pad(cov, (0, len(inputs)))
        origin = jnp.where(fields["has_later_data"], self.origin, mean)
        centred, weights = mean - origin, fields[f"{block}.groups"]
        square = mirror_upper(cov + jnp.outer(centred, centred))
        return _RegressorMoments(
            origin,
            self.first_moments + jnp.outer(weights, centred),
            self.second_moments + weights[:, None, None] * square,
        )

    def to_sums(self, total_weights: Float[Array, " G"]) -> RegressorSums:
        """Append the constant regressor."""
        last_row = jnp.concatenate([self.first_moments, total_weights[:, None]], 1)
        rows = jnp.concatenate([self.second_moments, self.first_moments[:, :, None]], 2)
        return RegressorSums(self.origin, jnp.concatenate([rows, last_row[:, None]], 1))


class _ScoreCarry(NamedTuple):
    # The first three fields are those of the next step's predicted components.
    adjoint: Adjoint
    whitener: Float[Array, "n n"] | None
    posterior: _Posterior | None
    sums: Fields
    compensations: Fields  # For the rounding error of those sums whose terms may be far larger.
    regressors: dict[str, _RegressorMoments]  # By block.


class _SmoothedState(NamedTuple):
    mean: Float[Array, " n"]
    cov: Float[Array, "n n"]
    # Cov(-gradient of the next predicted components, state), for the gradient in A.
    cross_cov: Float[Array, "n n"]


def _select_covariances(carry: _ScoreCarry) -> PyTree:
    posterior = carry.posterior and (carry.posterior.cov, carry.posterior.scaled_information)
    return carry.adjoint.information, carry.whitener, posterior


def _compute_scales(covariances: PyTree) -> PyTree:
    """Compute the scale of the rounding error of each leaf from `_select_covariances`."""
    information, _, posterior = covariances
    if posterior is None:
        return compute_covariance_scale(information), 0
    cov, scaled_information = posterior
    row_scales, column_scales = (jnp.sqrt(abs(get_diagonal(x))) for x in (cov, information))
    product_scale = abs(scaled_information) + jnp.outer(row_scales, column_scales)
    return compute_covariance_scale(information), 0, (compute_covariance_scale(cov), product_scale)


def _compute_noise_gradients(system: System, block: str, noise: Adjoint) -> Fields:
    """Compute the gradients for the bias and covariance of `block`, and its information."""
    gradient, information = noise
    if system.is_diagonal(f"{block}.cov"):
        information = information if information.ndim == 1 else get_diagonal(information)
        difference = gradient * gradient - information
    else:
        difference = mirror_upper(jnp.outer(gradient, gradient) - information)
    return {
        "initial.mean" if block == "initial" else f"{block}.bias": gradient,
        f"{block}.cov": 0.5 * difference,
        f"{block}.information": information,
    }


def _compute_smoothed_cov(
    factor: UDFactor, information: Float[Array, "n n"], roundoff: float
) -> Float[Array, "n n"]:
    """Compute P - P N P. A component whose variance cancels to rounding error counts as known."""
    upper, variances = factor
    variances = jnp.where(1 - variances * get_diagonal(information) > roundoff, variances, 0)
    cov = create_diagonal(variances) - variances[:, None] * information * variances
    return transform_covariance(upper, mirror_upper(cov))


def _add_terms(carry: _ScoreCarry, terms: Fields) -> tuple[Fields, Fields]:
    """Return the sums and the compensations after adding one step's `terms`."""
    sums, compensations = {}, {}
    for path, total in carry.sums.items():
        if path in carry.compensations:
            sums[path], compensations[path] = add_compensated(
                total, carry.compensations[path], terms[path]
            )
        else:
            sums[path] = total + terms[path]
    return sums, compensations


class _ScorePass:
    """The `backward.BackwardPass` for one system and one set of requested gradients."""

    def __init__(self, system: System, paths: frozenset[str], for_learning: bool):
        self.system, self.form = system, system.choose_form()
        self.regression_blocks = [
            block for block in _STEP_BLOCKS if f"{block}.groups" in system.varying
        ]
        # The path of each sum over time, mapped to the path of a field with the same shape.
        self.sum_shapes = {
            path: path for path in sorted(paths - INITIAL_PATHS) if path in system.fixed
        }
        if for_learning:
            self.sum_shapes |= {f"{block}.information": f"{block}.cov" for block in _STEP_BLOCKS}
        self.per_step_paths = paths & {*system.varying, *STATE_PATHS}
        needs_state = bool(self.regression_blocks or paths & {*STATE_PATHS, *WEIGHT_PATHS})
        self.needs_reversal = needs_state and bool(system.structure.diffuse_states)
        is_sequential = self.form is UpdateForm.SEQUENTIAL
        self.runs_on_states = is_sequential and not needs_state and system.has_unit_diffuse_weights
        self.compute_whitener = (
            ud_factor.compute_whitener if is_sequential else triangular.invert_transposed
        )
        self.boundary_outputs: Fields = {}  # Set by `create_carry`.

    def record_step(self, step: FilterStep) -> _StepRecord:
        paths = ["has_later_data"]
        for block in self.regression_blocks:
            paths += [f"{block}.groups", f"{block}.inputs"]
        fields = {path: step.fields[path] for path in sorted(paths) if path in step.fields}
        if self.runs_on_states:
            record = cast(SequentialUpdate, step.update).to_state_coordinates()
            return _StepRecord(None, record, step.filtered, None, None, fields)
        whitener = self.compute_whitener(step.predicted.factor.unit_upper)
        response, conditional = step.transition.compute_response(), None
        if self.needs_reversal:
            conditional = BackwardConditional.from_step(step, self.system.tolerances)
        return _StepRecord(whitener, step.update, step.filtered, response, conditional, fields)

    def _advance(self, carry: _ScoreCarry, step: _StepRecord) -> tuple[_ScoreCarry, Fields]:
        """Backpropagate through the transition out of one step, and then through its update."""
        system, tolerances = self.system, self.system.tolerances
        later = Adjoint(carry.adjoint.gradient, mirror_upper(carry.adjoint.information))
        if carry.whitener is None or step.response is None:
            whitener, process_noise = None, later
            weights = system.assume_structure(system.fixed)["dynamics.weights"]
            response = backend.mark_sparse(weights)
        else:
            whitener, response = assume_unit_upper(carry.whitener.T).T, step.response
            process_noise = later.pull_back(whitener)
        filtered = later.pull_back(response)

        mean, (upper, variances) = step.filtered
        if carry.posterior is None or step.conditional is None:
            posterior = None
            state = _SmoothedState(
                mean + (variances * filtered.gradient) @ upper,
                _compute_smoothed_cov(
                    step.filtered.factor, filtered.information, tolerances.roundoff
                ),
                (later.information @ response) @ (variances[:, None] * upper),
            )
        else:
            posterior = carry.posterior.reverse_transition(step.conditional, response, tolerances)
            state = _SmoothedState(
                mean + posterior.mean @ upper,
                transform_covariance(upper, posterior.cov),
                (carry.posterior.scaled_information.T @ step.conditional.backward_gain) @ upper,
            )

        adjoints = step.update.backpropagate(
            filtered,
            None if posterior is None else posterior.scaled_information,
            step.filtered.factor,
        )
        if posterior is not None:  # Map it from the filtered components to the predicted ones.
            assert step.conditional is not None and adjoints.scaled_information is not None
            loadings = step.conditional.posterior_loadings
            posterior = _Posterior(
                step.conditional.offset + posterior.mean @ loadings,
                transform_covariance(loadings, posterior.cov),
                adjoints.scaled_information,
            )

        terms = self._compute_terms(state, process_noise, whitener, adjoints)
        regressors = {
            block: moments.add_step(block, state.mean, state.cov, step.fields)
            for block, moments in carry.regressors.items()
        }
        carry = _ScoreCarry(
            adjoints.state, step.whitener, posterior, *_add_terms(carry, terms), regressors
        )
        return carry, {path: terms[path] for path in self.per_step_paths}

    def _compute_terms(
        self,
        state: _SmoothedState,
        process_noise: Adjoint,
        next_whitener: Float[Array, "n n"] | None,
        adjoints: update.UpdateAdjoints,
    ) -> Fields:
        """Compute one step's term of every gradient. Those that are not requested are dead code."""
        terms = _compute_noise_gradients(self.system, "dynamics", process_noise)
        if next_whitener is not None:
            terms["dynamics.weights"] = (
                jnp.outer(process_noise.gradient, state.mean) - next_whitener.T @ state.cross_cov
            )
        terms |= _compute_noise_gradients(self.system, "emission", adjoints.noise)
        gradient = adjoints.noise.gradient
        terms["emission.weights"] = jnp.outer(gradient, state.mean) - adjoints.noise_cross_cov
        return terms | {"y": -gradient, "state.mean": state.mean, "state.cov": state.cov}

    def _create_moments(self, block: str, mean: Float[Array, " n"]) -> _RegressorMoments:
        varying = self.system.varying
        origin = jnp.concatenate([mean, varying.get(f"{block}.inputs", mean[None, :0])[0]])
        shape = varying[f"{block}.groups"].shape[1], len(origin), len(origin)
        return _RegressorMoments(
            origin, jnp.zeros(shape[:2], mean.dtype), jnp.zeros(shape, mean.dtype)
        )

    def _start_from_boundary(
        self, final_state: GaussianState
    ) -> tuple[Adjoint, Float[Array, "n n"], _Posterior]:
        """Compute the adjoint, the whitener and the posterior of the state after a segment."""
        boundary, (upper, variances) = self.system.boundary, final_state.factor
        assert boundary is not None and boundary.gradient is not None
        zeros = jnp.zeros_like(upper)
        factor, record = boundary.update_on_later_data(final_state, self.system.tolerances)
        adjoints = record.backpropagate(Adjoint(zeros[0], zeros), zeros, factor)
        assert adjoints.scaled_information is not None
        offset, loadings = update.express_predicted(record)
        given_gradient = upper @ boundary.gradient
        is_computed = jnp.isnan(given_gradient)
        gradient = jnp.where(is_computed, adjoints.state.gradient, given_gradient)
        posterior = _Posterior(
            jnp.where(is_computed, offset, variances * given_gradient),
            ud_factor.compute_covariance(loadings, factor.diagonal),
            adjoints.scaled_information,
        )
        adjoint = Adjoint(gradient, adjoints.state.information)
        return adjoint, ud_factor.compute_whitener(upper), posterior

    def create_carry(self, final_state: GaussianState) -> _ScoreCarry:
        system = self.system
        if system.boundary is None:
            whitener = zeros = jnp.zeros_like(final_state.factor.unit_upper)
            adjoint, posterior = Adjoint(zeros[0], zeros), _Posterior(zeros[0], zeros, zeros)
        else:
            adjoint, whitener, posterior = self._start_from_boundary(final_state)
            self.boundary_outputs[END_GRADIENT_PATH] = adjoint.gradient @ whitener
        sums = {
            path: jnp.zeros_like(system.get_rows(field_path)[0])
            for path, field_path in self.sum_shapes.items()
        }
        blocks = self.regression_blocks
        return _ScoreCarry(
            adjoint.pull_back(whitener) if self.runs_on_states else adjoint,
            None if self.runs_on_states else whitener,
            posterior if self.needs_reversal else None,
            sums,
            {path: total for path, total in sums.items() if path == "emission.weights"},
            {block: self._create_moments(block, final_state.mean) for block in sorted(blocks)},
        )

    def scan(
        self, carry: _ScoreCarry, records: PyTree, stop: IntScalar | None
    ) -> tuple[_ScoreCarry, Fields]:
        part = CovariancePart(_select_covariances, _compute_scales)
        return forward.scan_steps(
            self.system, self._advance, carry, records, part, reverse=True, stop=stop
        )


def compute_score(system: System, paths: frozenset[str], for_learning: bool) -> Score:
    """Compute the log-likelihood and its gradient with respect to the fields at `paths`.

    If `for_learning`, the result also has the information of each noise.
    """
    score_pass = _ScorePass(system, paths, for_learning)
    total, carry, varying = backward.run_checkpointed(
        system, score_pass, skips_padding=not paths & STATE_PATHS
    )
    initial = carry.adjoint if carry.whitener is None else carry.adjoint.pull_back(carry.whitener)
    sums = carry.sums | score_pass.boundary_outputs
    sums |= _compute_noise_gradients(system, "initial", initial)
    fixed = {path: sums[path] for path in sorted(paths) if path in sums}
    # Every gradient is NaN if the log-likelihood is not finite.
    fixed, varying = jax.tree.map(lambda gradient: gradient + 0 * total, (fixed, varying))
    blocks = ("initial", *_STEP_BLOCKS) if for_learning else ()
    information = {f"{block}.cov": sums[f"{block}.information"] for block in sorted(blocks)}
    regressors = {
        block: moments.to_sums(system.varying[f"{block}.groups"].sum(0))
        for block, moments in carry.regressors.items()
    }
    return Score(total, fixed, varying, information, regressors)
