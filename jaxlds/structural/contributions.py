"""Decompose the data into the smoothed contribution of each component."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.api import arguments, execution
from jaxlds.api.arrays import Inputs, Observations
from jaxlds.inference.kalman.system import System
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem
from jaxlds.inference.selection import choose_method
from jaxlds.models.flat_model import flatten_lds
from jaxlds.results import Marginals
from jaxlds.structural.sum import Structural, get_layout
from jaxlds.typing import Array, Scalar


class _Contribution(NamedTuple):
    mean: Float[Array, "T"]
    variance: Float[Array, "T"]


def _project_states(
    posterior: Marginals,
    emission_weights: Float[Array, "#T n"],
    states: slice,
    offset: Float[Array, "T"] | int = 0,
) -> _Contribution:
    """Compute the posterior moments of `emission_weights[t, states] @ z[t, states] + offset`."""
    weights = emission_weights[:, states]
    cov = posterior.cov[:, states, states]
    variance = (weights[:, :, None] * cov * weights[:, None]).sum((1, 2))
    # This is NaN on padding steps, which carries over to a component without states.
    zeros = 0 * posterior.mean[:, 0]
    mean = (weights * posterior.mean[:, states]).sum(1) + offset + zeros
    return _Contribution(mean, jnp.maximum(variance, zeros))


def _decompose_sequence(sequence: Problem, method: Method) -> tuple[dict[str, Marginals], Scalar]:
    model, y, inputs = sequence.model, sequence.y, sequence.inputs
    assert isinstance(model, Structural)
    posterior = execution.mask_padding(method.smooth(model, y, inputs), sequence)
    assert isinstance(posterior, Marginals)
    flat_model, layout = flatten_lds(model), get_layout(model.build)
    system = System.from_model(flat_model, y, inputs)
    weights = (system.fixed | system.varying)["emission.weights"]
    weights = weights.reshape(-1, weights.shape[-1])  # One row, or one per step.

    terms = {}
    for name, states in layout.state_slices.items():
        offset: Array | int = 0
        if inputs is not None and (columns := layout.input_slices.get(name)):
            offset = (inputs * flat_model.fields["emission.input_weights"])[:, columns].sum(1)
        terms[name] = _project_states(posterior, weights, states, offset)
    if model.build.irregular:
        # Where y is observed, the noise is y minus the signal, so it has the signal's variance.
        # Where y is missing, the noise keeps its prior distribution.
        residual = y[:, 0] - sum(term.mean for term in terms.values())
        is_missing = jnp.isnan(y[:, 0]) & ~jnp.isnan(posterior.mean[:, 0])
        mean = jnp.where(is_missing, 0, residual)
        signal = _project_states(posterior, weights, slice(None))
        variance = jnp.where(is_missing, flat_model.fields["emission.cov"], signal.variance)
        terms["irregular"] = _Contribution(mean, variance)
    marginals = {
        name: Marginals(term.mean[:, None], term.variance[:, None, None], posterior.log_likelihood)
        for name, term in terms.items()
    }
    return marginals, posterior.log_likelihood


@execution.compile_inference("contributions")
def _decompose_batch(
    problem: Problem, method: Method
) -> tuple[dict[str, Marginals], Float[Array, "*batch"]]:
    return problem.map(lambda sequence: _decompose_sequence(sequence, method))


def contributions(
    model: Structural, y: Observations, *, inputs: Inputs | None = None
) -> dict[str, Marginals]:
    """Compute the posterior of each component's contribution to the data, given all of `y`.

    At each observed step, the means of the contributions add up to `y`.

    Args:
        model: A model from `structural.model`, or a stack of them.
        y: Observations: `(T,)`, `(T, 1)`, a batch `(N, T, 1)`, a list of sequences or a `Panel`.
            NaN marks a missing value.
        inputs: The regressors, `(T, k)` or `(N, T, k)`, if the model has a regression.

    Returns:
        A dict from the name of each component, and then `"irregular"` if the model has white noise,
        to `Marginals` with `mean` `(..., T, 1)` and `cov` `(..., T, 1, 1)`.

    Raises:
        TypeError: If `model` is not a `Structural`.
        ValueError: If the shape of `y` or `inputs` does not match the model, or a value is invalid.

    Example:
        >>> import numpy as np
        >>> from jaxlds import structural
        >>> y = np.array([3.0, 6.0, 4.0, 7.0])
        >>> model = structural.model(y, structural.level(stochastic=False))
        >>> for name, term in structural.contributions(model, y).items():
        ...     print(name, np.asarray(term.mean)[:, 0].round(3))
        level [5. 5. 5. 5.]
        irregular [-2.  1. -1.  2.]
    """
    if not isinstance(model, Structural):
        raise TypeError(f"model is a {type(model).__name__}; expected one from structural.model")
    batch = arguments.check_arguments(model, y, inputs)
    terms = execution.run_inference(_decompose_batch, batch, choose_method(batch.model, None))
    return {name: terms[name] for name in model.build.names}  # JAX sorts the keys of a dict.
