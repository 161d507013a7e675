"""The interface between the fit loop and an optimisation algorithm."""

import abc
from typing import NamedTuple

from jaxlds.optimize.objective import Evaluation, Objective
from jaxlds.optimize.point import Point
from jaxlds.typing import BoolScalar, PyTree, Scalar


class Proposal(NamedTuple):
    """The result of `Learner.step`. `Learner` has an example of its use.

    Attributes:
        state: The learner's next state, with the structure, shapes and dtypes of the previous one.
        is_accepted: Whether the evaluated point becomes the current estimate, `()`. Accepting a
            point whose value is not finite ends the fit with the status `FAILED`.
        trial_point: The point to evaluate next.
        predicted_improvement: The increase of the objective that the learner expects at
            `trial_point`, in nats, or 0 if it has no estimate, `()`. The fit converges when both
            this and `Preconditioner.predicted_improvement` are at most `tol`.
    """

    state: PyTree
    is_accepted: BoolScalar
    trial_point: Point
    predicted_improvement: Scalar


class Learner(abc.ABC):
    """The base class of `EM`, `Gradient` and user-defined optimisation algorithms.

    A subclass is a frozen dataclass that is registered as a pytree, and implements `init` and
    `step`. Both are traced under `jit` and `vmap`. In each iteration the fit loop evaluates the
    objective at one trial point and calls `step`, so a line search takes several iterations. The
    loop handles constraints, priors, restarts, termination, interrupts and derivatives.

    Example:
        A learner that always takes half of the preconditioned gradient step:

        >>> import dataclasses
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> from jaxlds.extend import Proposal
        >>> @jax.tree_util.register_static
        ... @dataclasses.dataclass(frozen=True)
        ... class HalfSteps(jl.Learner):
        ...     def init(self, objective):
        ...         return None
        ...
        ...     def step(self, state, objective, evaluation):
        ...         step = evaluation.preconditioner.apply(evaluation.gradient)
        ...         trial_point = jax.tree.map(lambda x, dx: x + dx / 2, evaluation.point, step)
        ...         is_accepted, improvement = jnp.ones((), bool), jnp.zeros_like(evaluation.value)
        ...         return Proposal(None, is_accepted, trial_point, improvement)
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> fixed = dict.fromkeys(["initial", "dynamics", "emission.weights"], jl.Fixed())
        >>> fit = jl.fit(model.constrain(fixed), np.array([2.0]), HalfSteps())
        >>> print(fit.status, f"{fit.model.emission.cov.item():.1f}")
        CONVERGED 3.0
    """

    @abc.abstractmethod
    def init(self, objective: Objective) -> PyTree:
        """Create the learner's state for a run that begins at `objective.get_initial_point()`.

        The loop also calls this when it resumes a run from another point, as after a saddle.

        Args:
            objective: The function to maximise.

        Returns:
            Any pytree of arrays, or None.
        """

    @abc.abstractmethod
    def step(self, state: PyTree, objective: Objective, evaluation: Evaluation) -> Proposal:
        """Accept or reject the evaluated point, and propose the next one.

        Args:
            state: The result of `init`, or the `state` of the previous proposal.
            objective: The function to maximise. With minibatches it holds the current one.
            evaluation: The evaluation of the initial point, or of the previous `trial_point`.

        Returns:
            The `Proposal`.
        """

    def is_monotone(self, state: PyTree) -> bool:
        """Return whether the learner never accepts a decrease of the objective.

        If so, 20 consecutive steps without progress end the run. The default is False.

        Args:
            state: The learner's state. Its values are traced, so only its structure can be read.

        Returns:
            A Python boolean.
        """
        return False
