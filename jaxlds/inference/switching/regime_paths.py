"""Exact inference given a path of regimes, under which a switching linear model is an LDS.

`regimes` is a path (T,) of joint regimes, or a scalar for a regime that holds at every step.
`parallel` is the option of `Kalman`. The axis I counts the paths of a mixture.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxlds.inference import probes
from jaxlds.inference.graph import Graph
from jaxlds.inference.kalman import kernels
from jaxlds.inference.kalman.system import Plan, System
from jaxlds.inference.switching import step_tables
from jaxlds.linalg import histogram, log_space
from jaxlds.linalg.quantiles import GaussianMixture
from jaxlds.models.blocks import PerStep
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.parametric import KnownStructure
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, KeyArray, Scalar

_LINEAR_ATTRIBUTES = ("weights", "cov", "bias", "input_weights")


class SmoothedPathMixture(NamedTuple):
    """The posterior of the states as a weighted mixture over paths of regimes."""

    mean: Float[Array, "T n"]
    cov: Float[Array, "T n n"]
    cross_cov: Float[Array, "T-1 n n"]
    mixture: GaussianMixture
    path_probs: Float[Array, "I"]
    log_total_weight: Scalar


def build_system(graph: Graph, regimes: Int[Array, "..."], parallel: bool | None = None) -> System:
    """Build the LDS that has the parameters of `regimes` at each step."""
    graph_fields, fields = graph.fixed | graph.varying, {}
    for block, _ in graph.layout.block_types:
        for attribute in _LINEAR_ATTRIBUTES:
            if (path := f"{block}.{attribute}") not in graph_fields:
                continue
            variants = jnp.moveaxis(graph.get_over_time(path), -1, 1)  # (T or 1, V, ...)
            indices = regimes.ravel()[: 1 if block == "initial" else None]
            is_shared = variants.shape[1] == 1
            values = variants[:, 0] if is_shared else variants[jnp.arange(len(variants)), indices]
            system_path = "initial.mean" if path == "initial.bias" else path
            fields[system_path] = PerStep(values) if len(values) > 1 else values[0]
    # Every block that takes inputs has the same ones.
    inputs = [
        field[..., 0]
        for path, field in graph.varying.items()
        if parse_path(path).attribute == "inputs"
    ]
    model = FlatModel(fields, KnownStructure())
    return System.from_model(model, graph.y[..., 0], next(iter(inputs), None), Plan(parallel))


def sample_states(
    key: KeyArray, graph: Graph, regimes: Int[Array, "..."], parallel: bool | None = None
) -> Float[Array, "T n"]:
    """Draw the states from p(z | regimes, y)."""
    return kernels.sample_posterior(key, build_system(graph, regimes, parallel))


def compute_log_prior(graph: Graph, regimes: Int[Array, "T"]) -> Scalar:
    """Compute log P(regimes), for the steps up to the last observation."""
    log_transitions, time = graph.get_over_time("chain.next"), jnp.arange(1, len(regimes))
    terms = log_transitions[time % len(log_transitions), regimes[:-1], regimes[1:]]
    return (
        graph.fixed["chain.first"][regimes[0]]
        + jnp.where(time < graph.count_observed_length(), terms, 0).sum()
    )


def compute_log_likelihood(
    graph: Graph, regimes: Int[Array, "..."], parallel: bool | None = None
) -> Scalar:
    """Compute log p(y | regimes), plus the terms of any probes."""
    system = build_system(graph, regimes, parallel)
    log_likelihood = kernels.log_likelihood(system)
    if not probes.has_probes(graph.fixed):
        return log_likelihood
    means, covs, *_ = kernels.smooth(lax.stop_gradient(system))
    table = step_tables.compute_probe_table(graph, means, covs)
    return log_likelihood + table[jnp.arange(len(table)), regimes].sum()


def merge_paths(
    probs: Float[Array, "I #T"], means: Float[Array, "I T n"], covs: Float[Array, "I T n n"]
) -> tuple[Float[Array, "T n"], Float[Array, "T n n"]]:
    """Compute each step's mean and covariance of the mixture over paths."""
    mean, cov = log_space.compute_mixture_moments(
        probs, jnp.moveaxis(means, 1, -1), jnp.moveaxis(covs, 1, -1)
    )
    return jnp.moveaxis(mean, -1, 0), jnp.moveaxis(cov, -1, 0)


def build_mixture(
    probs: Float[Array, "I #T"], means: Float[Array, "I T n"], covs: Float[Array, "I T n n"]
) -> GaussianMixture:
    """Build each step's mixture over paths, as a histogram if that has fewer components."""
    probs = jnp.broadcast_to(probs, means.shape[:2])
    build = (
        histogram.summarise_mixture
        if len(probs) > histogram.BIN_COUNT
        else GaussianMixture.from_moments
    )
    return jax.vmap(build)(probs.T, jnp.moveaxis(means, 0, -1), jnp.moveaxis(covs, 0, -1))


def smooth_paths(
    graph: Graph,
    regimes: Int[Array, "I ..."],
    compute_log_weights: Callable[[Array], Array],
    parallel: bool | None = None,
) -> SmoothedPathMixture:
    """Run a Kalman smoother for each of I paths, and mix the results.

    `compute_log_weights` maps the log-likelihoods (I,) to the paths' unnormalised log-weights.
    """
    means, covs, cross_covs, log_likelihoods = jax.vmap(
        lambda path: kernels.smooth(build_system(graph, path, parallel))
    )(regimes)
    _, probs, log_total_weight = log_space.normalise(compute_log_weights(log_likelihoods))
    mean, cov = merge_paths(probs[:, None], means, covs)
    offsets = means - mean
    cross_covs = cross_covs + offsets[:, 1:, :, None] * offsets[:, :-1, None]
    mixture = build_mixture(probs[:, None], means, covs)
    cross_cov = jnp.tensordot(probs, cross_covs, 1)
    return SmoothedPathMixture(mean, cov, cross_cov, mixture, probs, log_total_weight)
