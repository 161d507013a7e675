"""Derivatives of a fit, by the implicit function theorem.

Let a be everything that the objective depends on besides the parameters x. At a maximum, the
gradient g(x, a) is zero for every a. With H the Hessian in x, it follows that::

    dx = -inv(H) @ (dg/da) @ da

No derivative passes through the iterations. In the coordinates of the fit, a maximum on a bound is
an ordinary stationary point. A generalised inverse omits the directions that the data do not
identify.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds import backend
from jaxlds.backend import closures
from jaxlds.inference import derivatives
from jaxlds.linalg import semidefinite
from jaxlds.models.model import Model
from jaxlds.optimize.convergence import NEGLIGIBLE_IMPROVEMENT
from jaxlds.optimize.loop import Solution
from jaxlds.optimize.objective import Objective
from jaxlds.optimize.result import Fit
from jaxlds.optimize.status import Status, has_regular_estimates
from jaxlds.optimize.transforms import Contraction
from jaxlds.typing import Array, IntScalar, PyTree, Scalar

_NO_DERIVATIVE_MESSAGE = (
    "A fit by minibatches, Particle or Variational has no exact maximum to differentiate. "
    "Apply jax.lax.stop_gradient to its arguments."
)

_Vector = Float[Array, "p"]
_Captured = list[PyTree]  # The traced values that the objective closes over: a in the equation.
_Estimates = tuple[Model, Scalar]  # The model and its log-likelihood.
# From a and x to the value of the objective and the estimates.
_PureObjective = Callable[[_Captured, Array], tuple[Array, _Estimates]]


def _compute_maximizer_jvp(
    get_maximizer: Callable[..., Array],
    primals: tuple[_Vector, IntScalar, _Captured],
    tangents: PyTree,
    evaluate: _PureObjective,
) -> tuple[_Vector, _Vector]:
    """Compute x and dx. The tangent is NaN unless x is a maximum, and zero if there are no data."""
    _, status, captured = primals
    _, _, captured_tangents = tangents
    vector = get_maximizer(*primals, evaluate=evaluate)  # Higher derivatives reuse this rule.

    def compute_gradient(vector: Array, captured: _Captured) -> Array:
        return jax.grad(lambda x: evaluate(captured, x)[0])(vector)

    with backend.standard_numerics():
        hessian, gradient = jax.jacfwd(
            lambda x: (compute_gradient(x, captured),) * 2, has_aux=True
        )(vector)
        inverse = semidefinite.invert_semidefinite(-(hessian + hessian.T) / 2)
        is_near_maximum = gradient @ inverse @ gradient <= 2 * NEGLIGIBLE_IMPROVEMENT
        is_valid = (status == Status.CONVERGED) | (has_regular_estimates(status) & is_near_maximum)
        inverse = jnp.where(status == Status.NO_DATA, 0, jnp.where(is_valid, inverse, jnp.nan))
        _, gradient_tangent = derivatives.compute_jvp(
            lambda captured: compute_gradient(vector, captured), (captured,), (captured_tangents,)
        )
        return vector, inverse @ gradient_tangent


# `_get_maximizer(vector, status, captured, evaluate=...)` returns `vector`, as a function of a.
_get_maximizer = derivatives.define_jvp(lambda vector, *_, evaluate: vector, _compute_maximizer_jvp)


def _recompute_estimates(
    _result: _Estimates,
    vector: _Vector,
    status: IntScalar,
    captured: _Captured,
    evaluate: _PureObjective,
) -> _Estimates:
    _, estimates = evaluate(captured, _get_maximizer(vector, status, captured, evaluate=evaluate))
    return estimates


# Returns its first argument, the estimates from the loop, with the derivatives of recomputing them.
_get_estimates = derivatives.with_derivatives_of(
    lambda estimates, *_, evaluate: estimates, _recompute_estimates
)


def _attach_derivatives(fit: Fit, solution: Solution, objective: Objective) -> Fit:
    """Give the model and the log-likelihood of one fit their implicit derivatives."""
    initial_model, status = objective.parameterization.model, fit.status_code
    parameterization = solution.parameterization.with_fixed_entries(initial_model)
    objective = dataclasses.replace(objective, parameterization=parameterization)
    for path, transform in parameterization.transforms.items():
        if isinstance(transform, Contraction):  # It has no second derivative at its bound.
            status = jnp.where(fit.at_boundary[path].any(), jnp.int32(Status.FAILED), status)

    def evaluate(vector: Array) -> tuple[Array, _Estimates]:
        model = parameterization.build(parameterization.unpack(vector, solution.point))
        log_likelihood = objective.compute_log_likelihood(model)
        value = log_likelihood + objective.compute_log_prior(model)
        return value, (objective.restore_units(model), log_likelihood)

    vector = parameterization.pack(solution.point)
    pure_evaluate, captured, _ = closures.convert_closure(evaluate, vector)
    model, log_likelihood = _get_estimates(
        (fit.model, fit.log_likelihood), vector, status, captured, evaluate=pure_evaluate
    )
    return dataclasses.replace(fit, model=model, log_likelihood=log_likelihood)


def solve_differentiably(solve: Callable[[], tuple[Fit, Solution]], objectives: Objective) -> Fit:
    """Call `solve`, and make its fits differentiable in all that their objectives depend on.

    Args:
        solve: Runs the fit loop. It is called without derivatives.
        objectives: One objective for each fit, along a leading axis, with a shared method. Of its
            `parameterization`, only the model is read, for its fixed entries.
    """
    pure_solve, captured, _ = closures.convert_closure(solve)
    fit, solution = pure_solve(lax.stop_gradient(captured))
    method = objectives.method
    if objectives.is_noisy or method.KIND == "bound":
        return derivatives.forbid_derivatives(_NO_DERIVATIVE_MESSAGE, fit, captured)
    axes = jax.tree.map(lambda _: 0, objectives)
    axes = dataclasses.replace(axes, method=None)
    return jax.vmap(_attach_derivatives, (0, 0, axes))(fit, solution, objectives)
