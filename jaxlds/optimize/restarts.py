"""The initial parameters of a fit's restarts. A fixed seed makes them the same on every call."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxlds.models.model import Model
from jaxlds.optimize.covariance_transforms import NoiseFloor, Variances
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.typing import Array, HostArray

# The logarithms of the factors for the dominant standard deviation and for all the others.
_DOMINANT_LOG_SCALE, _SUPPRESSED_LOG_SCALE = 0.7, -1.7


def _find_variance_indices(parameterization: Parameterization) -> Int[HostArray, "variances"]:
    """Return the indices of the packed parameters that are variances common to all regimes."""
    masks = [
        np.full(
            labels.max() + 1,
            type(parameterization.transforms[path]) is Variances
            and not parameterization.model.get_regime_shape(path),
        )
        for path, labels in parameterization.labels.items()
    ]
    return np.flatnonzero(np.concatenate(masks))


def _build_restart(parameterization: Parameterization, packed_draws: Float[Array, "p"]) -> Model:
    draws, transforms = parameterization.unpack(packed_draws), parameterization.transforms
    point = {path: transform.sample_restart(draws[path]) for path, transform in transforms.items()}
    for path, transform in transforms.items():
        regime_rank = len(parameterization.model.get_regime_shape(path))
        if transform.is_identity and regime_rank:
            # Scale by the differences between regimes, so that a common offset has no effect.
            regime_std = transform.initial.std(tuple(range(regime_rank)))
            perturbed = transform.initial + 0.5 * regime_std * draws[path]
            point[path] = jnp.where(regime_std.max() > 0, perturbed, point[path])
    return parameterization.build(point)


def sample_restarts(parameterization: Parameterization, restart_count: int) -> Model:
    """Sample a stack of `restart_count` models around the initial one."""
    initial = parameterization.pack(parameterization.get_initial_point())
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(restart_count, len(initial))).astype(initial.dtype)

    # Local maxima mostly differ in which noise explains the data, so each variance dominates in
    # one restart, if there are enough restarts.
    indices = _find_variance_indices(parameterization)
    if len(indices) <= restart_count:
        log_scales = np.where(np.eye(len(indices)), _DOMINANT_LOG_SCALE, _SUPPRESSED_LOG_SCALE)
        draws[: len(indices), indices] = log_scales
    return jax.vmap(functools.partial(_build_restart, parameterization))(jnp.asarray(draws))


def create_starts(model: Model, noise_floor: NoiseFloor, restart_count: int) -> Parameterization:
    """Parameterise `model` and its restarts, along a leading axis of size `1 + restart_count`."""
    first = Parameterization.from_model(model, noise_floor)
    if not restart_count:
        return jax.tree.map(lambda x: x[None], first)
    restarts = jax.vmap(lambda restart: Parameterization.from_model(restart, noise_floor))(
        sample_restarts(first, restart_count)
    )
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, restarts)
