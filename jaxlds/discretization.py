"""Exact discretisation of a linear stochastic differential equation.

Over an interval h, `dz = (F z + b) dt + dW`, with Cov(dW) = Q dt, has the transition::

    z(t + h) = A z(t) + c + N(0, S),     A = exp(F h)
    c = integral from 0 to h of exp(F s) b ds
    S = integral from 0 to h of exp(F s) Q exp(F s)' ds

All three come from one matrix exponential (Van Loan, 1978)::

        [F   Q   b]         [A  S inv(A)'  c]
    exp [0  -F'  0] h   =   [0  inv(A)'    0]
        [0   0   0]         [0  0          1]
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxlds import backend
from jaxlds.api import arrays, validation
from jaxlds.api.tables import Table
from jaxlds.api.time_index import Index
from jaxlds.api.timestamps import compute_intervals
from jaxlds.backend import bucketing
from jaxlds.inference.problem import is_traced
from jaxlds.models.blocks import Linear, PerStep
from jaxlds.models.flat_model import AffineTransition, mark_placeholder
from jaxlds.typing import AnyArray, Array, Scalar, Shape

_Time: TypeAlias = float | datetime.date | datetime.timedelta
Times: TypeAlias = _Time | ArrayLike | Index | Table | Sequence[_Time | ArrayLike | Index | Table]

_MAX_DOUBLINGS = 40


def _apply_van_loan(
    drift: Float[Array, "n n"],
    diffusion: Float[Array, "n n"],
    bias: Float[Array, "n"],
    interval: Scalar,
) -> AffineTransition:
    """Discretise over an interval for which the norm of `drift * interval` is at most 1."""
    n = len(drift)
    # The result is linear in `diffusion` and `bias`, so they enter the exponential at unit scale.
    diffusion_scale, bias_scale = (
        lax.stop_gradient(jnp.where(term.any(), abs(term).max(), 1)) for term in (diffusion, bias)
    )
    generator = jnp.zeros((2 * n + 1, 2 * n + 1), drift.dtype).at[:n, :n].set(drift * interval)
    generator = generator.at[n:-1, n:-1].set(-drift.T * interval)
    generator = generator.at[:n, n:-1].set(diffusion / diffusion_scale)
    generator = generator.at[:n, -1].set(bias / bias_scale)
    top_rows = jax.scipy.linalg.expm(generator, max_squarings=8)[:n]
    weights = top_rows[:, :n]
    cov = top_rows[:, n:-1] @ weights.T * (diffusion_scale * interval)
    return AffineTransition(weights, (cov + cov.T) / 2, top_rows[:, -1] * (bias_scale * interval))


def _discretize_interval(
    drift: Float[Array, "n n"],
    diffusion: Float[Array, "n n"],
    bias: Float[Array, "n"],
    interval: Scalar,
) -> AffineTransition:
    """Discretise over `interval / 2**d`, and compose the transition with itself d times.

    Over the whole interval, the block `exp(-drift.T * interval)` could overflow. The result is NaN
    if `interval` is negative or NaN, or if d exceeds `_MAX_DOUBLINGS`.
    """
    norm = lax.stop_gradient(abs(drift).sum(1).max() * interval)
    doubling_count = jnp.ceil(jnp.log2(jnp.maximum(norm, 1)))
    transition = _apply_van_loan(drift, diffusion, bias, interval * 2**-doubling_count)

    def double_interval(current: AffineTransition, index: Scalar) -> tuple[AffineTransition, None]:
        is_active = index < doubling_count
        # Zeroing the operand keeps the overflow of an unused doubling out of the gradient.
        doubled = jax.tree.map(lambda field: jnp.where(is_active, field, 0), current).square()
        return jax.tree.map(functools.partial(jnp.where, is_active), doubled, current), None

    indices = jnp.arange(_MAX_DOUBLINGS, dtype=drift.dtype)
    transition, _ = lax.scan(double_interval, transition, indices)
    is_valid = (interval >= 0) & (doubling_count <= _MAX_DOUBLINGS)
    return jax.tree.map(lambda field: jnp.where(is_valid, field, jnp.nan), transition)


def _choose_placeholder_interval(
    drift: Float[Array, "n n"], intervals: Float[Array, "T"]
) -> Scalar:
    """Choose the interval of entry 0, which no transition uses.

    It is 0, unless entry 1 is absent or too short to determine a `Stationary()` initial state. Any
    longer interval has the same stationary distribution.
    """
    rates = jnp.diagonal(drift)
    # The second term keeps an unstable mode from overflowing.
    rate = jnp.maximum(abs(rates).sum(), abs(drift).sum(1).max() / 16)
    long_interval = jnp.maximum(1 / jnp.where(rate > 0, rate, 1), intervals.max())
    is_short = intervals[:2].max() < float(jnp.finfo(drift.dtype).eps) ** (1 / 3) * long_interval
    # Over the inverse of a slower rate, the variances could overflow.
    has_decay = (rates < -1e-20).any()
    return jnp.where(is_short & has_decay, long_interval, 0)


@functools.partial(backend.jit, subject="discretize", static_argnums=(4,))
def _discretize_intervals(
    intervals: Float[Array, "*batch T"],
    drift: Float[Array, "n n"],
    diffusion: Float[Array, "n n"] | Float[Array, "n"],
    bias: Float[Array, "n"],
    has_previous_time: bool,
) -> AffineTransition:
    def discretize_sequence(intervals: Array) -> AffineTransition:
        if not has_previous_time:
            placeholder = _choose_placeholder_interval(*lax.stop_gradient((drift, intervals)))
            intervals = intervals.at[0].set(placeholder)
        transitions = jax.vmap(_discretize_interval, (None, None, None, 0))(
            drift, diffusion, bias, intervals
        )
        if has_previous_time:
            return transitions
        return transitions._replace(cov=mark_placeholder(transitions.cov))

    with backend.standard_numerics():
        diffusion = jnp.diag(diffusion) if diffusion.ndim == 1 else diffusion
        is_batch = intervals.ndim == 2
        return (jax.vmap(discretize_sequence) if is_batch else discretize_sequence)(intervals)


def _discretize_with_padding(
    intervals: Float[AnyArray, "*batch T"],
    drift: Float[AnyArray, "n n"],
    diffusion: Float[AnyArray, "n n"] | Float[AnyArray, "n"],
    bias: Float[AnyArray, "n"],
    has_previous_time: bool,
) -> AffineTransition:
    """Call `_discretize_intervals`. An eager call is padded, so that similar shapes share code."""
    operands = drift, diffusion, bias, has_previous_time
    if not backend.can_use_programs((intervals, operands)):
        return _discretize_intervals(intervals, *operands)
    length, seconds_per_step = intervals.shape[-1], 1e-8 * len(drift) ** 3
    cost = bucketing.PaddingCost(seconds_per_step, seconds_per_step, 0.005)
    padded_length = bucketing.round_length(length, intervals.size // length, drift.size, cost)
    padded = bucketing.pad_axis(intervals, -1, padded_length, 0)
    if padded.ndim == 2:
        transitions = bucketing.map_rows(_discretize_intervals, padded, *operands)
    else:
        transitions = _discretize_intervals(padded, *operands)
    unpadded = (slice(None),) * (padded.ndim - 1) + (slice(length),)
    return jax.device_put(jax.tree.map(lambda field: np.asarray(field)[unpadded], transitions))


def _check_shape(name: str, array: AnyArray, *allowed_shapes: Shape) -> None:
    if array.shape not in allowed_shapes:
        expected = " or ".join(map(str, allowed_shapes))
        raise ValueError(f"{name} has shape {array.shape}; expected {expected}")


def discretize(
    drift: ArrayLike,
    diffusion: ArrayLike,
    times: Times,
    bias: ArrayLike | None = None,
    *,
    previous_time: Times | None = None,
    time_unit: str | datetime.timedelta | np.timedelta64 | None = None,
) -> Linear:
    """Discretise continuous-time linear dynamics exactly, at times that may be unevenly spaced.

    The dynamics are the stochastic differential equation::

        dz = (drift @ z + bias) dt + dW,     Cov(dW) = diffusion * dt

    The transitions come from a block matrix exponential (Van Loan, 1978), and are differentiable.

    Args:
        drift: `(n, n)`.
        diffusion: The covariance of W per unit of time, `(n, n)`, or its diagonal, `(n,)`.
        times: Non-decreasing numbers, dates or durations, `(T,)`. A time may repeat. An array
            `(N, T)`, or a list of N sequences, gives a stack of N dynamics. With `previous_time`,
            `times` may have the shape of that argument, for one step.
        bias: `(n,)`, or None for zero.
        previous_time: To continue a stream, the time of its last step: one time, or `(N,)`.
            Without it, entry 0 of the result is a placeholder, which a stream does not accept.
        time_unit: For dates and durations, the unit of time of `drift`, `diffusion` and `bias`: a
            timedelta, or a NumPy unit such as `"D"`. The default is one second.

    Returns:
        A `Linear` block with `PerStep` fields: `weights` and `cov` `(..., T, n, n)`, and `bias`
        `(..., T, n)` if `bias` is given. Entry t leads from `times[t-1]` to `times[t]`.

    Raises:
        TypeError: If `times` holds strings, or another kind of time than `previous_time`.
        ValueError: If a shape is inconsistent or `time_unit` is invalid; if a concrete `diffusion`
            is not a covariance; or if concrete `times` decrease, are not finite, or are too large
            for their dtype to resolve the intervals.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> dynamics = jl.discretize([[0.0]], [2.0], [10.5, 13.5], previous_time=10.0)
        >>> print(np.asarray(dynamics.cov.values).ravel().round(3))
        [1. 6.]
    """
    F, Q = arrays.to_array("drift", drift), arrays.to_array("diffusion", diffusion)
    n = F.shape[0] if F.ndim else 1
    b = np.zeros(n, int) if bias is None else arrays.to_array("bias", bias)
    _check_shape("drift", F, (n, n))
    _check_shape("diffusion", Q, (n, n), (n,))
    _check_shape("bias", b, (n,))
    with backend.standard_numerics():
        intervals = compute_intervals(times, previous_time, time_unit)
    if not is_traced(Q):
        validation.check_covariance("diffusion", np.asarray(Q, float), Q.ndim == 1)
    dtype = arrays.find_common_dtype([F, Q, b])
    intervals, F, Q, b = (arrays.cast_array(array, dtype) for array in (intervals, F, Q, b))
    transitions = _discretize_with_padding(intervals, F, Q, b, previous_time is not None)
    return Linear(
        PerStep(transitions.weights),
        PerStep(transitions.cov),
        None if bias is None else PerStep(transitions.bias),
    )
