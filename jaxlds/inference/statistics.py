"""The expected sufficient statistics that a method computes for the learners.

Every Gaussian block is a regression, `x = coefficients @ regressors + noise`. Its statistics are
the gradient of the log-likelihood and the second moments of the regressors, which together
determine the M-step. They add over sequences.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Real

from jaxlds.models.blocks import PerStep, unwrap_field
from jaxlds.typing import Array, PyTree, Scalar


class StatisticsRequest(NamedTuple):
    """The arguments of `Method.compute_statistics` that come from the learner."""

    free_paths: frozenset[str]  # The paths in the flat model that the fit changes.
    memory: PyTree  # What the method returned at the fit's previous iteration.
    for_m_step: bool  # Whether they serve an exact M-step, and not only a preconditioner.


class RegressorSums(NamedTuple):
    """Weighted sums over time of E[v v'], for v = (x - origin, 1) and x = (state, inputs).

    There is one group of weights (G = 1), or one for each row if the rows differ in their missing
    values. If the noise varies in time, the weights are its precision, with one group for each
    row or each pair of rows.
    """

    origin: Float[Array, "d"]
    sums: Float[Array, "G d+1 d+1"]

    def recentre(self, origin: Float[Array, "d"]) -> Float[Array, "*groups d+1 d+1"]:
        """Return the sums about another `origin`."""
        shift = jnp.append(self.origin - origin, 0)
        sums = self.sums + shift[:, None] * self.sums[..., -1:, :]
        return sums + sums[..., :, -1:] * shift

    def pool(self, weights: Real[Array, "N"]) -> "RegressorSums":
        """Sum over a leading axis, about the mean of the origins under `weights`."""
        origin = (weights / jnp.maximum(weights.sum(), 1)) @ self.origin
        sums = jax.vmap(RegressorSums.recentre, (0, None))(self, origin)
        return RegressorSums(origin, sums.sum(0))


class BlockStatistics(NamedTuple):
    """The statistics of one Gaussian block.

    For a method that reads a `Graph`, `counts` and `information` have a leading axis of V
    regimes, and `regressors` has V times as many groups.
    """

    counts: Float[Array, "*V rows"]  # The number of noise draws that the data inform.
    information: Array  # The observed information of the noise draws, summed; shaped like cov.
    regressors: RegressorSums | None  # None if no coefficient is free.


class Statistics(NamedTuple):
    """The result of an E-step."""

    log_likelihood: Scalar
    gradient: dict[str, Array]  # By path, for the covariances and the fields with free entries.
    blocks: dict[str, BlockStatistics]  # For the Gaussian blocks with free entries.
    # By path of probabilities or rates p: the expected counts are p * (gradient + exposure).
    exposures: dict[str, Array] = {}  # noqa: RUF012
    # For the paths without a closed-form M-step, flattened and concatenated: the sum over time of
    # the outer product of the score.
    information: dict[tuple[str, ...], Array] = {}  # noqa: RUF012
    occupancy: Array | None = None  # The expected number of observed steps in each joint regime.


def scale_statistics(statistics: Statistics, factor: float | Real[Array, ""]) -> Statistics:
    """Return the statistics of `factor` times as much data. The origins do not change."""
    scaled = jax.tree.map(lambda leaf: factor * leaf, statistics)
    for name, block in statistics.blocks.items():
        if block.regressors is not None:
            regressors = block.regressors._replace(sums=factor * block.regressors.sums)
            scaled.blocks[name] = scaled.blocks[name]._replace(regressors=regressors)
    return scaled


def pool_statistics(statistics: Statistics) -> Statistics:
    """Sum statistics over their leading axis of sequences."""
    pooled = jax.tree.map(lambda leaf: leaf.sum(0), statistics)
    for name, block in statistics.blocks.items():
        if block.regressors is not None:
            regressors = block.regressors.pool(block.counts.reshape(len(block.counts), -1).sum(1))
            pooled.blocks[name] = pooled.blocks[name]._replace(regressors=regressors)
    return pooled


class RunningAverage(NamedTuple):
    """An average of the statistics of minibatches, each scaled to the size of the whole data."""

    statistics: Statistics
    row_counts: dict[str, Array]  # By path of probabilities: the expected count in each row.


def update_average(
    average: RunningAverage,
    new: Statistics,
    fields: Mapping[str, Array | PerStep],
    rate: float | Real[Array, ""],
) -> RunningAverage:
    """Add the statistics `new` to `average` with weight `rate`, as in stepwise EM.

    `fields` are those of the flat model, and are the M-step of `average`. So the gradient of
    `average` is 0 there, except for probabilities, where it is the expected count of their row.
    See Cappé and Moulines (2009).
    """
    stacked = jax.tree.map(
        lambda *pair: jnp.stack(pair),
        scale_statistics(average.statistics, 1 - rate),
        scale_statistics(new, rate),
    )
    gradient, row_counts = scale_statistics(new, rate).gradient, {}
    probability_paths = [path for path, exposure in new.exposures.items() if not exposure.ndim]
    for path in probability_paths:
        new_counts = (unwrap_field(fields[path]).array * new.gradient[path]).sum(-1, keepdims=True)
        old_counts = (1 - rate) * average.row_counts.get(path, 0)
        gradient[path] = gradient[path] + old_counts
        row_counts[path] = old_counts + rate * new_counts
    pooled = pool_statistics(stacked)._replace(log_likelihood=new.log_likelihood, gradient=gradient)
    return RunningAverage(pooled, row_counts)
