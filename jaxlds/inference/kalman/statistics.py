"""The E-step: one run of the score kernel, arranged by block."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.inference.kalman import dispatch
from jaxlds.inference.kalman.outputs import Score
from jaxlds.inference.kalman.score_kernel import ScoreKernel
from jaxlds.inference.kalman.system import Fields, System, align_rows
from jaxlds.inference.statistics import BlockStatistics, RegressorSums, Statistics
from jaxlds.linalg import semidefinite
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.blocks import PerStep
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array

# A system has its inputs folded into the biases, so these gradients follow from those for a bias.
_BIAS_PATHS = {"dynamics.input_weights": "dynamics.bias", "emission.input_weights": "emission.bias"}


def _find_counted_draws(system: System) -> dict[str, Float[Array, "_ _"]]:
    """Return by block a mask `(T or 1, rows or 1)`: 1 for each noise draw that affects the data.

    Steps after the last observation do not count, so padding does not change an M-step. Correlated
    channels that are missing at a step with an observed one count, as latent variables.
    """
    observed_mask = ~jnp.isnan(system.varying["y"])
    is_diagonal = system.is_diagonal("emission.cov")
    masks = {
        "initial": observed_mask.any()[None, None],
        "dynamics": jnp.arange(1, system.length + 1)[:, None] < system.count_observed_length(),
        "emission": observed_mask if is_diagonal else observed_mask.any(1, keepdims=True),
    }
    return {block: mask.astype(system.dtype) for block, mask in masks.items()}


def _compute_group_weights(
    system: System, block: str, draw_mask: Float[Array, "T _"], for_m_step: bool
) -> Float[Array, "T G"]:
    """Compute the weights of `RegressorSums`: for an M-step, the precision of a varying noise."""
    cov = system.varying.get(f"{block}.cov")
    if cov is None or not for_m_step:
        return draw_mask
    if not system.is_diagonal(f"{block}.cov"):
        return draw_mask * jax.vmap(semidefinite.invert_regularised)(cov).reshape(len(cov), -1)
    # A step without noise is an exact constraint on its row, which a very large weight expresses.
    cov = jnp.where(cov > 0, cov, Tolerances.from_dtype(cov.dtype).roundoff * cov.max(0))
    return draw_mask * semidefinite.safe_reciprocal(cov)


def _convert_gradient(
    score: Score, system: System, fields: Mapping[str, object], free_paths: frozenset[str]
) -> Fields:
    """Convert the gradient for the fields of `system` to that for the model's `fields`."""
    per_step = dict(score.varying_gradient)
    for path in sorted(free_paths & _BIAS_PATHS.keys()):
        inputs = system.varying[f"{parse_path(path).block}.inputs"]
        per_step[path] = per_step[_BIAS_PATHS[path]][:, :, None] * inputs[:, None]
    gradient = dict(score.fixed_gradient)
    for path, rows in per_step.items():
        if not isinstance(fields.get(path), PerStep):
            gradient[path] = rows.sum(0)
        else:  # Invert `align_rows`.
            gradient[path] = jnp.roll(rows, 1, 0) if parse_path(path).is_transition else rows
    return gradient


def compute_statistics(
    system: System,
    fields: Mapping[str, object],
    inputs: Float[Array, "T k"] | None,
    free_paths: frozenset[str],
    for_m_step: bool,
) -> Statistics:
    """Compute the statistics for `free_paths`, given the model's `fields` and their `system`."""
    parsed_paths = [parse_path(path) for path in free_paths]
    blocks = {path.block for path in parsed_paths}
    regression_blocks = {path.block for path in parsed_paths if path.name != "cov"}
    draw_masks = _find_counted_draws(system)

    varying = dict(system.varying)
    for block in sorted(regression_blocks - {"initial"}):
        weights = _compute_group_weights(system, block, draw_masks[block], for_m_step)
        varying[f"{block}.groups"] = weights
        if inputs is not None and f"{block}.input_weights" in fields:
            varying[f"{block}.inputs"] = align_rows(block, inputs)
    system = system._replace(varying=varying)
    paths = {_BIAS_PATHS.get(path, path) for path in free_paths}
    paths |= {f"{block}.cov" for block in blocks}
    score = dispatch.run(system, ScoreKernel(frozenset(paths), for_learning=True))

    block_statistics = {}
    for block in sorted(blocks):
        information, regressors = score.information[f"{block}.cov"], score.regressors.get(block)
        if regressors is None and block in regression_blocks:  # The constant is the only regressor.
            regressors = RegressorSums(jnp.zeros(0, system.dtype), draw_masks[block][None])
        counts = jnp.broadcast_to(draw_masks[block].sum(0), len(information))
        block_statistics[block] = BlockStatistics(counts, information, regressors)
    gradient = _convert_gradient(score, system, fields, free_paths)
    return Statistics(score.log_likelihood, gradient, block_statistics)
