"""Expectation-maximisation (Dempster, Laird and Rubin, 1977).

`Objective.evaluate` does the E-step and supplies the M-step::

    new parameters = argmax E[log p(y, z | parameters) | y, current parameters]

This module chooses between that step and a quasi-Newton step, as in the hybrid accelerators of
Jamshidian and Jennrich (1997).
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxlds.optimize import lbfgs, stochastic
from jaxlds.optimize.lbfgs import LBFGSState
from jaxlds.optimize.learner import Learner, Proposal
from jaxlds.optimize.objective import Evaluation, Objective
from jaxlds.optimize.point import compute_inner_product
from jaxlds.optimize.stochastic import StochasticState
from jaxlds.optimize.tree_ops import select_tree
from jaxlds.typing import Scalar

# An M-step whose first-order gain is at most this many nats per observation is accelerated.
MIN_EM_GAIN = 0.01

# Unaccelerated EM with an exact M-step stores only the last accepted value of the objective.
EMState = StochasticState | LBFGSState | Scalar


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class EM(Learner):
    """Expectation-maximisation with closed-form M-steps. No step decreases the objective.

    With a prior, a `Stationary` initial state, a `Stable` constraint or a `Parametric` model, the
    M-step has no closed form. A Fisher scoring step on the statistics of the E-step replaces it,
    and is shortened until the objective increases.

    With `Particle` this is Monte Carlo EM, and with minibatches it is online EM. Their steps are
    random, and can decrease the objective.

    Attributes:
        accelerate: If true, take quasi-Newton steps once M-steps gain little, and fall back to the
            M-step if one fails; Monte Carlo and online EM use momentum instead. If false, run the
            textbook algorithm, with one E-step and one M-step per step.

    Example:
        >>> import jaxlds as jl
        >>> jl.EM(accelerate=False)  # Pass it as in `jl.fit(model, y, learner)`.
        EM(accelerate=False)
    """

    accelerate: bool = True

    def init(self, objective: Objective) -> EMState:
        """Create the state of the variant of EM that suits `objective`. See `Learner.init`."""
        if objective.is_noisy:
            return stochastic.init_state(objective.get_initial_point())
        if self.accelerate or not objective.has_exact_m_step:
            return lbfgs.init_state(objective.get_initial_point())
        return jnp.full_like(objective.observation_count, -jnp.inf)

    def is_monotone(self, state: EMState) -> bool:
        """Return True unless the objective is noisy. See `Learner.is_monotone`."""
        return not isinstance(state, StochasticState)

    def step(self, state: EMState, objective: Objective, evaluation: Evaluation) -> Proposal:
        """Propose the M-step, or an accelerated step. See `Learner.step`."""
        m_step_point = evaluation.compute_m_step()
        if isinstance(state, StochasticState):
            return stochastic.propose_step(state, evaluation, m_step_point, self.accelerate)
        if isinstance(state, LBFGSState):
            m_step = jax.tree.map(jnp.subtract, m_step_point, evaluation.point)
            gain = compute_inner_product(m_step, evaluation.gradient)
            has_large_gain = gain > MIN_EM_GAIN * objective.observation_count
            use_m_step = has_large_gain | (not self.accelerate)
            return lbfgs.propose_step(state, evaluation, m_step_point, use_fallback=use_m_step)
        # An exact M-step can decrease the objective only by loss of precision. The estimate then
        # stays at the last accepted point.
        last_value = state
        has_decreased = evaluation.value < last_value - 100 * evaluation.roundoff
        trial_point = select_tree(has_decreased, evaluation.point, m_step_point)
        last_value = jnp.where(has_decreased, last_value, evaluation.value)
        return Proposal(last_value, ~has_decreased, trial_point, jnp.zeros_like(last_value))
