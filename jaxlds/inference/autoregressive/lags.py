"""One Kalman step for the lags x[t] = (y[t-1], ..., y[t-p]), given the regime.

This is the filter for an autoregression in companion form, whose state is observed without noise
(Jones, 1980). With x[t] ~ N(mean, cov) and y[t] = W x[t] + d + N(0, R)::

    (y[t], x[t]) ~ N((W mean + d, mean), [[W cov W.T + R, W cov], [cov W.T, cov]])

Conditioning on the observed channels of y[t], and dropping the oldest lag, gives x[t+1]. The fields
are those of `gaps.restore_observations`, and batch axes broadcast.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference import densities, probes
from jaxlds.inference.graph import Fields
from jaxlds.linalg import matrices
from jaxlds.models.graph_model import GraphLayout
from jaxlds.typing import Array, Shape


class LagMoments(NamedTuple):
    """The moments of consecutive observations, latest first. An observed value has no variance."""

    mean: Float[Array, "size *batch"]
    cov: Float[Array, "size size *batch"]

    @staticmethod
    def create_zeros(size: int, batch_shape: Shape, like: Array) -> "LagMoments":
        """Create zeros with the dtype of `like`."""
        return LagMoments(
            jnp.zeros_like(like, shape=(size, *batch_shape)),
            jnp.zeros_like(like, shape=(size, size, *batch_shape)),
        )

    def take(self, rows: slice) -> "LagMoments":
        """Return the marginal moments of `rows`."""
        return LagMoments(self.mean[rows], self.cov[rows, rows])


def predict_joint(layout: GraphLayout, fields: Fields, lags: LagMoments) -> LagMoments:
    """Compute the joint moments of (y[t], x[t]) from those of x[t]."""
    has_lags = fields["emission.has_lags"] > 0
    mean = jnp.where(has_lags, fields["emission.lags"], lags.mean)
    cov = jnp.where(has_lags, 0, lags.cov)
    y_mean, noise_cov = densities.compute_emission_moments(layout, fields, mean)
    weights = fields["emission.weights"]
    cross_cov = matrices.matmul(weights, cov)
    y_cov = matrices.matmul(weights, matrices.transpose(cross_cov)) + noise_cov
    y_cov = (y_cov + matrices.transpose(y_cov)) / 2

    def concatenate(parts: list[Array], rank: int, axis: int) -> Array:
        """Join vectors (`rank` 1) or matrices (`rank` 2), after broadcasting their batch axes."""
        parts = [jnp.broadcast_to(part, part.shape[:rank] + y_cov.shape[2:]) for part in parts]
        return jnp.concatenate(parts, axis)

    y_rows = concatenate([y_cov, cross_cov], rank=2, axis=1)
    lag_rows = concatenate([matrices.transpose(cross_cov), cov], rank=2, axis=1)
    return LagMoments(
        concatenate([y_mean, mean], rank=1, axis=0), concatenate([y_rows, lag_rows], rank=2, axis=0)
    )


def update_lags(fields: Fields, joint: LagMoments) -> tuple[LagMoments, Float[Array, "*batch"]]:
    """Condition `joint` on the observed channels of y[t], one at a time.

    Return the moments of x[t+1], and those channels' log-density plus the terms of any probes.
    """
    y, observed_mask = fields["y"], fields["observed_mask"]

    def condition_on_channel(
        carry: tuple[LagMoments, Array], channel: Array
    ) -> tuple[tuple[LagMoments, Array], None]:
        (mean, cov), log_density = carry
        is_observed = observed_mask[channel] > 0
        variance = jnp.where(is_observed, cov[channel, channel], 1)
        innovation = jnp.where(is_observed, y[channel] - mean[channel], 0)
        gain = jnp.where(is_observed, cov[channel], 0) / variance
        term = -(innovation**2 / variance + jnp.log(2 * math.pi * variance)) / 2
        # The channel's own row is set exactly, without the rounding error of the update.
        rows = jnp.arange(len(mean)).reshape(-1, *(1,) * is_observed.ndim)
        is_exact = is_observed & (rows == channel)
        mean = jnp.where(is_exact, y[channel], mean + gain * innovation)
        cov = jnp.where(
            is_exact | is_exact[:, None], 0, cov - matrices.outer(gain, gain) * variance
        )
        return (LagMoments(mean, cov), log_density + jnp.where(is_observed, term, 0)), None

    initial = joint, jnp.zeros_like(joint.mean[0])
    (joint, log_density), _ = lax.scan(condition_on_channel, initial, jnp.arange(len(y)))
    if probes.has_probes(fields):
        # Missing values are part of the complete data, but do not count in the regimes' occupancy.
        complete_fields = fields | {
            "observed_mask": fields["emission.is_active"] * jnp.ones_like(observed_mask),
            probes.OCCUPANCY_PROBE: fields[probes.OCCUPANCY_PROBE] * observed_mask.max(0),
        }
        lags = joint.take(slice(len(y), None))
        log_density += probes.compute_probe_term(complete_fields, "emission", *lags)
    return joint.take(slice(-len(y))), log_density
