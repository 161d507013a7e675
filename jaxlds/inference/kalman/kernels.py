"""The Kalman kernels as differentiable functions of a `System`.

Values come from `dispatch`. The gradient of the log-likelihood comes from `score`, the derivatives
of the smoothed means from `means`, and all other derivatives from `sensitivity`.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds import backend
from jaxlds.inference import derivatives
from jaxlds.inference.kalman import dispatch, means, moments, regularisation, sampling
from jaxlds.inference.kalman.kernel import Kernel
from jaxlds.inference.kalman.outputs import FilteredMoments, PredictedMoments, SmoothedMoments
from jaxlds.inference.kalman.score_kernel import ScoreKernel
from jaxlds.inference.kalman.system import Fields, Output, System
from jaxlds.typing import Array, IntScalar, Scalar


def _choose_wide_prior(
    system: System, covers_early_states: bool
) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """Choose finite means and variances for the diffuse states, from the exact posterior.

    The variances balance the error of `_extrapolate_to_diffuse` against rounding error. States
    that are conditioned on the first data only need wider ones.
    """
    states = np.array(system.structure.diffuse_states)
    smoothed = _run_kernel(system, kernel=moments.SmoothKernel(marks_undetermined=False))
    predicted = predict(system, jnp.int32(0), rows=system.length)
    predicted_variances = predicted.state_cov[:, states, states]
    min_variances, scales = predicted_variances.min(0), smoothed.cov[0, states, states]
    eps = float(jnp.finfo(scales.dtype).eps)
    if covers_early_states:
        # Skip a variance that is due to a very small loading: it would leave later steps no digit.
        first_steps = (predicted_variances <= (scales + min_variances) / eps**0.4).argmax(0)
        scales += predicted_variances[first_steps, np.arange(len(states))]
    else:
        scales += min_variances
    # A state that is never determined takes its scale from the observations.
    y_scale = jnp.where(jnp.isfinite(predicted.y_cov), predicted.y_cov, 0).max()
    scales = jnp.where(jnp.isfinite(scales), scales, y_scale)
    return smoothed.mean[0, states], jnp.where(scales == 0, 1, scales) * len(states) / eps**0.25


def _extrapolate_to_diffuse(
    formula: Callable[[System], Output], system: System, covers_early_states: bool
) -> Output:
    """Extrapolate `formula`, which needs finite variances, to the diffuse limit.

    Its error is a power series in 1 / v for the prior variance v. Richardson extrapolation cancels
    the first two terms::

        (f(v) - 6 f(2 v) + 8 f(4 v)) / 3
    """
    if not system.structure.diffuse_states:
        return formula(system)
    states = np.array(system.structure.diffuse_states)
    prior_mean, variances = _choose_wide_prior(lax.stop_gradient(system), covers_early_states)

    def evaluate_formula(multiple: Array) -> Output:
        mean, cov = system.fixed["initial.mean"], system.fixed["initial.cov"]
        prior = {
            "initial.mean": mean.at[states].set(prior_mean),
            "initial.cov": cov.at[(states,) * cov.ndim].set(multiple * variances),
        }
        return formula(system._replace(fixed=system.fixed | prior))

    outputs = jax.vmap(evaluate_formula)(jnp.array([1, 2, 4], variances.dtype))
    return jax.tree.map(lambda f: (f[0] - 6 * f[1] + 8 * f[2]) / 3, outputs)


def _compute_value(system: System, *args: Array, kernel: Kernel[Output]) -> Output:
    return dispatch.run(system, kernel, *args)


def _compute_differentiably(system: System, *args: Array, kernel: Kernel[Output]) -> Output:
    return kernel.compute_differentiably(system, *args)


def _compute_formula(system: System, *args: Array, kernel: Kernel[Output]) -> Output:
    """Compute the same output as `_compute_value`, by operations that have derivatives."""
    formula = backend.compile_batch(_compute_differentiably)
    return _extrapolate_to_diffuse(
        lambda system: formula(system, *args, kernel=kernel),
        regularisation.regularise(system, may_widen=False),
        kernel.depends_on_early_states(system),
    )


_run_kernel = derivatives.with_derivatives_of(_compute_value, _compute_formula)


def _compute_gradient(system: System, paths: frozenset[str]) -> tuple[Scalar, Fields]:
    score = _run_kernel(system, kernel=ScoreKernel(paths))
    return score.log_likelihood, score.fixed_gradient | score.varying_gradient


# log p(y) of a system. Its gradient takes one backward pass.
log_likelihood = derivatives.define_gradient(
    lambda system: dispatch.run(system, moments.log_likelihood), _compute_gradient
)


def compute_log_densities(system: System) -> Float[Array, " T"]:
    """Compute log p(y[t] | y[:t]) for each step."""
    return _run_kernel(system, kernel=moments.LogDensitiesKernel())


def filter(system: System) -> FilteredMoments:
    """Compute the moments of each state given the observations up to its step."""
    return _run_kernel(system, kernel=moments.FilterKernel())


def predict(system: System, start: IntScalar, rows: int) -> PredictedMoments:
    """Compute the one-step predictions at `rows` steps from step `start`."""
    return _run_kernel(system, start, kernel=moments.PredictKernel(rows))


def smooth(system: System) -> SmoothedMoments:
    """Compute the moments of each state given all observations."""
    return _run_kernel(system, kernel=moments.SmoothKernel())


def _solve_means(system: System) -> Float[Array, "T n"]:
    """Compute `smooth(system).mean` by the linear solve that has fast derivatives."""
    if not system.structure.diffuse_states:
        return means.solve_smoothed_means(system)
    is_undetermined = jnp.isnan(smooth(lax.stop_gradient(system)).mean)
    return jnp.where(is_undetermined, jnp.nan, means.solve_smoothed_means(system))


def _smooth_separately(system: System) -> SmoothedMoments:
    mean, smoothed = _solve_means(system), smooth(system)
    return SmoothedMoments(mean, smoothed.cov, smoothed.cross_cov, log_likelihood(system))


_compute_smoothed_means = derivatives.replace_when_differentiated(
    lambda system: smooth(system).mean, _solve_means
)
# `smooth`, with a separate derivative for each field. Under `jit`, the derivative of a field that
# the loss does not read costs nothing.
smooth_by_fields = derivatives.replace_when_differentiated(smooth, _smooth_separately)


def sample_posterior(key: Array, system: System) -> Float[Array, "T n"]:
    """Draw states from the posterior. A state that the data do not determine is NaN."""
    return _compute_smoothed_means(sampling.perturb(key, system))
