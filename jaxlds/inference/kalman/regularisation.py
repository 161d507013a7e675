"""Keep derivatives accurate in a model whose states copy an observation that has no noise.

Such a state, like a lag of y in an ARIMA model, has a variance of exactly zero. Its computed
variance is rounding error, and as a pivot that gives the triangular factor huge entries. Values
are unaffected, but derivatives solve with the factor. So derivatives are taken with a process
noise on each state that is too small to change a result, but larger than that rounding error.

A tiny loading in a channel without noise gives such a pivot too, so it is treated as zero.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds.inference.kalman.system import WEIGHT_PATHS, Fields, System
from jaxlds.typing import Array


def _get_variances(system: System, path: str) -> Float[Array, "rows size"]:
    rows = lax.stop_gradient(system.get_rows(path))
    return rows if system.is_diagonal(path) else rows.diagonal(0, 1, 2)


def _flush_small_loadings(system: System) -> System:
    """Zero the time-varying emission weights that are negligible beside those of other steps."""
    if "emission.weights" not in system.varying or system.state_count == 1:
        return system
    weights, eps = system.varying["emission.weights"], float(jnp.finfo(system.dtype).eps)
    max_weights = abs(lax.stop_gradient(weights)).max(0)
    signal_variances = max_weights**2 @ _get_variances(system, "dynamics.cov").max(0)
    is_noiseless = _get_variances(system, "emission.cov").min(0) <= eps**0.5 * signal_variances
    # The exponent balances the bias against the rounding error, which grows as 1 / weight**2.
    is_negligible = is_noiseless[:, None] & (abs(weights) < eps**0.7 * max_weights)
    weights = weights - lax.stop_gradient(jnp.where(is_negligible, weights, 0))
    return system._replace(varying=system.varying | {"emission.weights": weights})


def regularise(system: System, may_widen: bool) -> System:
    """Return the system to differentiate. It is unchanged unless a channel has almost no noise.

    `may_widen` says whether `System.run` computes the derivative, and so may use float64.
    """
    return _add_noise_floor(_flush_small_loadings(system), may_widen)


def _add_noise_floor(system: System, may_widen: bool) -> System:
    # Copies of the channels, their shocks and a lag of those take more than 2 m states.
    if system.state_count <= 2 * system.channel_count or system.structure.patterns:
        return system
    dtype = np.float64 if may_widen and system.needs_float64 else system.dtype
    # Rounding in a loading is eps, so eps ** 2 in a variance. This is above that and below eps.
    fraction = float(jnp.finfo(dtype).eps) ** 1.25
    squared_transition, squared_emission = (
        (lax.stop_gradient(system.get_rows(path)) ** 2).max(0) for path in WEIGHT_PATHS
    )

    def propagate_scales(scales: Array, _: None) -> tuple[Array, None]:
        """Give each state without noise the scale of the first noise that reaches it."""
        return jnp.where(scales > 0, scales, (squared_transition * scales).sum(1)), None

    process_variances = _get_variances(system, "dynamics.cov").max(0)
    scales, _ = lax.scan(propagate_scales, process_variances, length=system.state_count - 1)
    floor = fraction * scales
    noise_variances = _get_variances(system, "emission.cov").min(0)
    is_noiseless = noise_variances < (squared_emission * floor).sum(1)
    floor = jnp.where(is_noiseless.any() & (process_variances == 0), floor, 0)
    floor = floor if system.is_diagonal("dynamics.cov") else jnp.diag(floor)

    def add_floor(fields: Fields) -> Fields:
        if "dynamics.cov" not in fields:
            return fields
        return fields | {"dynamics.cov": fields["dynamics.cov"] + floor}

    return system._replace(fixed=add_floor(system.fixed), varying=add_floor(system.varying))
