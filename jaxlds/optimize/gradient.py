"""Gradient ascent on the objective, by preconditioned L-BFGS or by an optax optimiser."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.models.blocks import Gaussian
from jaxlds.models.composite import Composite
from jaxlds.optimize import lbfgs, stochastic, unconstrained
from jaxlds.optimize.fisher_scoring import compute_scoring_step
from jaxlds.optimize.lbfgs import LBFGSState
from jaxlds.optimize.learner import Learner, Proposal
from jaxlds.optimize.objective import Evaluation, Objective
from jaxlds.optimize.point import Point
from jaxlds.optimize.regression import get_column_indices
from jaxlds.optimize.stochastic import StochasticState
from jaxlds.optimize.tree_ops import select_tree
from jaxlds.optimize.unconstrained import Params
from jaxlds.typing import BoolScalar, PyTree, Tree

if TYPE_CHECKING:  # Importing optax takes 0.1 s, and only a user's optimiser needs it.
    from optax import GradientTransformation
else:
    GradientTransformation = object


class OptaxState(NamedTuple):
    """The state of `Gradient` with an optax optimiser.

    Attributes:
        has_units: Whether the first evaluation has set `units`.
        units: The scale of each parameter.
        params: The unconstrained parameters, divided by `units` once those are set.
        optimizer_state: The state of the optimiser.
    """

    has_units: BoolScalar
    units: Params
    params: Params
    optimizer_state: PyTree


GradientState = StochasticState | LBFGSState | OptaxState


def _to_default_float(tree: Tree) -> Tree:
    """Cast to JAX's default float dtype, which optax gives its step sizes and so its updates."""
    return jax.tree.map(lambda x: x.astype(float), tree)


def _compute_regression_units(model: Composite, evaluation: Evaluation) -> Point:
    """Divide the RMS of each coefficient's residual by the RMS of its regressor."""
    statistics, units = evaluation.statistics, {}
    for name, (counts, information, regressors) in statistics.blocks.items():
        if regressors is None:
            continue
        cov_gradient = statistics.gradient[f"{name}.cov"]
        squared_scores = 2 * cov_gradient.reshape(-1, *information.shape).sum(0) + information
        if information.ndim == 2:
            squared_scores, information = jnp.diag(squared_scores), jnp.diag(information)
        residual_rms = jnp.sqrt(squared_scores * counts) * safe_reciprocal(information)
        moments = regressors.recentre(0 * regressors.origin)
        sums_of_squares = abs(jnp.diagonal(moments, axis1=1, axis2=2)).sum(0)
        matrix = residual_rms[:, None] * jnp.sqrt(sums_of_squares[-1] / sums_of_squares)
        if name == "initial":
            matrix = matrix[model.get_initial_states(Gaussian)]
        for path, index in get_column_indices(name, model.sizes().states).items():
            if path in evaluation.point:
                units[path] = matrix[:, index]
    return units


def _compute_information_units(objective: Objective, evaluation: Evaluation) -> Point:
    """Compute the standard error, given one observation, of each untransformed parameter."""
    parameterization, curvature = objective.parameterization, evaluation.compute_curvature()
    variances = objective.observation_count / jnp.diag(curvature.information)
    units = parameterization.unpack(curvature.unit * jnp.sqrt(variances))
    return {path: units[path] for path, x in parameterization.transforms.items() if x.is_identity}


def _compute_units(objective: Objective, evaluation: Evaluation) -> Params:
    """Compute scales for the parameters that make a learning rate independent of their units."""
    model = objective.parameterization.model
    units = jax.tree.map(jnp.ones_like, evaluation.point)
    if isinstance(model, Composite) and not objective.method.READS_GRAPH:
        units |= _compute_regression_units(model, evaluation)
    else:
        units |= _compute_information_units(objective, evaluation)
    units = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x) & (x > 0), x, 1), units)
    return unconstrained.extract_free_entries(objective.parameterization, units)


def _to_point(objective: Objective, units: Params, params: Params) -> Point:
    scaled = jax.tree.map(lambda x, unit: (x * unit).astype(objective.y.dtype), params, units)
    return unconstrained.to_point(objective.parameterization, scaled)


def _propose_optax_step(
    optimizer: GradientTransformation,
    state: OptaxState,
    objective: Objective,
    evaluation: Evaluation,
) -> Proposal:
    """Take one step of `optimizer` on the loss, the negative objective per observation."""
    import optax

    units = _to_default_float(_compute_units(objective, evaluation))
    params = jax.tree.map(jnp.divide, state.params, units)
    first_state = OptaxState(jnp.ones((), bool), units, params, optimizer.init(params))
    state = select_tree(state.has_units, state, first_state)

    to_point = functools.partial(_to_point, objective, state.units)
    loss_scale, learning_rate = -1 / objective.observation_count, evaluation.learning_rate
    _, pull_back = jax.vjp(to_point, state.params)
    (loss_gradient,) = pull_back(
        jax.tree.map(lambda x: loss_scale / learning_rate * x, evaluation.gradient)
    )
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
        loss_gradient,
        state.optimizer_state,
        state.params,
        value=_to_default_float(loss_scale * evaluation.value),
        grad=loss_gradient,
        value_fn=lambda x: _to_default_float(loss_scale * objective.compute_value(to_point(x))),
    )
    params = jax.tree.map(lambda x, update: x + learning_rate * update, state.params, updates)
    state = state._replace(params=params, optimizer_state=optimizer_state)
    return Proposal(state, jnp.ones((), bool), to_point(params), jnp.zeros_like(loss_scale))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Gradient(Learner):
    """Gradient ascent, by a built-in quasi-Newton method or by any optax optimiser.

    The default is L-BFGS, preconditioned by the information in the data, which needs no tuning.

    Attributes:
        optimizer: An `optax.GradientTransformation`, with or without a line search, or None for
            the default. It minimises the negative objective per observation, with variances on a
            logarithmic scale and coefficients in units of the residuals, so its learning rate does
            not depend on the units of the data. Reuse the object between fits: each new one causes
            a compilation.

    Raises:
        TypeError: If `optimizer` is neither None nor an optax optimiser.

    Example:
        >>> import optax
        >>> import jaxlds as jl
        >>> jl.Gradient()
        Gradient(optimizer=None)
        >>> learner = jl.Gradient(optax.adam(0.05))  # Pass it as in `jl.fit(model, y, learner)`.
    """

    optimizer: GradientTransformation | None = None

    def __post_init__(self) -> None:
        if self.optimizer is None:
            return
        import optax

        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer is {self.optimizer!r}; expected one such as optax.adam(0.05)"
            )

    def init(self, objective: Objective) -> GradientState:
        """Create the state of the optimiser. See `Learner.init`."""
        if self.optimizer is None:
            init_state = stochastic.init_state if objective.is_noisy else lbfgs.init_state
            return init_state(objective.get_initial_point())
        params = _to_default_float(unconstrained.get_initial_params(objective.parameterization))
        return OptaxState(jnp.zeros((), bool), params, params, self.optimizer.init(params))

    def is_monotone(self, state: GradientState) -> bool:
        """Return whether the optimiser has a line search. See `Learner.is_monotone`."""
        if not isinstance(state, OptaxState):
            return True
        import optax

        # The line searches of optax store the value of the loss in their state.
        return bool(optax.tree_utils.tree_get_all_with_path(state.optimizer_state, "value"))

    def step(self, state: GradientState, objective: Objective, evaluation: Evaluation) -> Proposal:
        """Propose the next step of the optimiser. See `Learner.step`."""
        if isinstance(state, OptaxState):
            return _propose_optax_step(self.optimizer, state, objective, evaluation)
        target = compute_scoring_step(
            evaluation.point, evaluation.gradient, evaluation.preconditioner
        )
        if isinstance(state, StochasticState):
            use_momentum = not objective.batch_size
            return stochastic.propose_step(state, evaluation, target, use_momentum)
        return lbfgs.propose_step(state, evaluation, target)
