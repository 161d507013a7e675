"""Standardised one-step prediction errors, and tests of them. All skip missing values."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Real

from jaxlds.api import execution
from jaxlds.api.arguments import Arguments
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem
from jaxlds.linalg import angles, semidefinite, ud_factor
from jaxlds.models.blocks import Nonlinear
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.models.graph_model import flatten_for_graph
from jaxlds.typing import Array, HostArray, Scalar

_MAX_DEFAULT_LAGS = 10


class HypothesisTest(NamedTuple):
    """A test of the residuals, with one entry for each sequence and channel."""

    statistic: Float[HostArray, "*batch m"]
    p_value: Float[HostArray, "*batch m"]


class Residuals(NamedTuple):
    """The standardised residuals of each sequence, and two by-products of computing them."""

    values: Float[HostArray, "*batch T m"]
    log_likelihood: Float[HostArray, "*batch"]
    observed_step_count: Int[HostArray, "*batch"]


def _whiten_innovation(
    y: Float[Array, "m"], innovation: Float[Array, "m"], cov: Float[Array, "m m"]
) -> Float[Array, "m"]:
    """Whiten one step. A channel gives NaN if it is missing, diffuse or predicted exactly."""
    is_usable = ~jnp.isnan(y) & jnp.isfinite(jnp.diag(cov))
    usable_cov = jnp.where(is_usable[:, None] & is_usable, cov, 0)
    unit_upper, variances = semidefinite.eliminate(usable_cov)[0]
    decorrelated = ud_factor.whiten(unit_upper, jnp.where(is_usable, innovation, 0)[:, None])[:, 0]
    return jnp.where(variances > 0, decorrelated / jnp.sqrt(variances), jnp.nan)


def _standardize_sequence(sequence: Problem, method: Method) -> tuple[Float[Array, "T m"], Scalar]:
    model, y, inputs = sequence.model, sequence.y, sequence.inputs
    predicted = method.predict(model, y, inputs)
    emission = get_abstract_blocks(model).emission
    if not getattr(emission, "IS_NUMERIC", True):  # Category labels have no residuals.
        return jnp.full_like(y, jnp.nan), predicted.log_likelihood
    innovations = y - predicted.mean
    if isinstance(emission, Nonlinear):
        angle_indices = flatten_for_graph(model, y, inputs).structure.get_angle_indices("emission")
        innovations = angles.wrap_difference(innovations.T, angle_indices).T
    return jax.vmap(_whiten_innovation)(y, innovations, predicted.cov), predicted.log_likelihood


@execution.compile_inference("diagnose")
def _standardize_batch(
    problem: Problem, method: Method
) -> tuple[tuple[Array, ...], Float[Array, "*batch"]]:
    """Return the fields of `Residuals`, and the log-likelihood as the error indicator."""
    values, log_likelihood = problem.map(lambda sequence: _standardize_sequence(sequence, method))
    observed_step_count = problem.map(lambda sequence: (~jnp.isnan(sequence.y)).any(1).sum())
    return (values, log_likelihood, observed_step_count), log_likelihood


def compute_standardized_residuals(batch: Arguments, method: Method) -> Residuals:
    """Compute each channel's standardised error, given the past and the channels before it."""
    fields = execution.run_inference(
        _standardize_batch, batch, method, is_causal=True, prediction_count=batch.length
    )
    return Residuals(*jax.device_get(fields))


@np.errstate(all="ignore")
def compute_chi_square_tail(
    degrees_of_freedom: int | Real[HostArray, "..."], statistic: Float[HostArray, "..."]
) -> Float[HostArray, "..."] | np.floating:
    """Compute P(X > statistic) for a chi-square X with integer degrees of freedom.

    Importing SciPy's function would take 0.4 s. With x = statistic / 2, this uses the recurrence::

        tail(1) = erfc(sqrt(x)),   tail(2) = exp(-x)
        tail(k + 2) = tail(k) + x**(k/2) exp(-x) / gamma(k/2 + 1)
    """
    x, is_odd = np.asarray(statistic) / 2, np.asarray(degrees_of_freedom) % 2 == 1
    tail = np.where(is_odd, np.vectorize(math.erfc, [float])(np.sqrt(x)), np.exp(-x))
    for k in range(1, int(np.max(degrees_of_freedom)) - 1):
        term = np.exp(k / 2 * np.log(x) - x - math.lgamma(k / 2 + 1))
        tail += np.where((k < degrees_of_freedom) & (is_odd == k % 2) & (x < np.inf), term, 0)
    return tail[()]


def _center_residuals(
    residuals: Float[HostArray, "*batch T m"],
) -> tuple[Float[HostArray, "*batch T m"], Int[HostArray, "*batch m"]]:
    """Return the deviations from the mean, with 0 in place of NaN, and the number of values."""
    count = (~np.isnan(residuals)).sum(-2)
    mean = np.nansum(residuals, -2) / np.maximum(count, 1)
    return np.nan_to_num(residuals - mean[..., None, :]), count


def compute_ljung_box(
    residuals: Float[HostArray, "*batch T m"], lags: int | None
) -> HypothesisTest:
    """Test for autocorrelation (Ljung and Box, 1978).

    For n residuals with the autocorrelations r[k], the statistic is::

        Q = n (n + 2) * sum over k = 1, ..., lags of r[k]**2 / pair_count[k]

    `pair_count[k]` is the number of observed pairs at lag k, which is n - k if no value is missing.
    Each lag that has a pair adds one degree of freedom. By default, `lags` is n // 5, from 1 to 10.
    """
    centered, count = _center_residuals(residuals)
    observed_mask = ~np.isnan(residuals)
    default_lags = np.clip(count // 5, 1, _MAX_DEFAULT_LAGS)
    max_lag = default_lags if lags is None else np.full_like(count, lags)
    total, degrees_of_freedom = np.zeros(count.shape), np.zeros(count.shape)
    for lag in range(1, min(max_lag.max() + 1, residuals.shape[-2])):
        pair_count = (observed_mask[..., lag:, :] & observed_mask[..., :-lag, :]).sum(-2)
        product_sum = (centered[..., lag:, :] * centered[..., :-lag, :]).sum(-2)
        is_included = (lag <= max_lag) & (pair_count > 0)
        total += is_included * product_sum**2 / np.maximum(pair_count, 1)
        degrees_of_freedom += is_included
    with np.errstate(all="ignore"):
        statistic = count * (count + 2) * total / (centered**2).sum(-2) ** 2
    statistic = np.where(degrees_of_freedom > 0, statistic, np.nan)
    p_value = compute_chi_square_tail(degrees_of_freedom, statistic)
    return HypothesisTest(statistic, np.asarray(p_value))


def compute_jarque_bera(residuals: Float[HostArray, "*batch T m"]) -> HypothesisTest:
    """Test for normality (Jarque and Bera, 1980).

    The statistic of n residuals has two degrees of freedom::

        JB = n / 6 * (skewness**2 + (kurtosis - 3)**2 / 4)
    """
    centered, count = _center_residuals(residuals)
    with np.errstate(all="ignore"):
        second, third, fourth = ((centered**power).sum(-2) / count for power in (2, 3, 4))
        statistic = count / 6 * (third**2 / second**3 + (fourth / second**2 - 3) ** 2 / 4)
    return HypothesisTest(statistic, np.asarray(compute_chi_square_tail(2, statistic)))
