"""Draws from the prior and from the posterior, by perturbing the model.

A draw of each noise is added to the matching mean or bias. Run without further noise, the
perturbed model gives a draw from the prior, and its smoothed means are a draw from the posterior
(compare Durbin and Koopman, 2002). So sampling needs no recursion of its own, and has the
smoother's accuracy and derivatives.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference.kalman.system import Fields, System, pop_rows
from jaxlds.linalg import matrices, semidefinite
from jaxlds.typing import Array, KeyArray


def _sample_noise(
    key: KeyArray, system: System, path: str, count: int
) -> Float[Array, "count size"]:
    """Draw `count` vectors with the covariance at `path`."""
    cov = system.get_rows(path)
    draws = jax.random.normal(key, (count, cov.shape[1]), cov.dtype)
    if system.is_diagonal(path):
        return draws * semidefinite.safe_sqrt(cov)
    root = jnp.moveaxis(semidefinite.compute_square_root(jnp.moveaxis(cov, 0, -1)), -1, 0)
    if len(root) == 1:
        return jnp.matmul(draws, root[0], precision="highest")
    return jnp.einsum("tj,tji->ti", draws, root, precision="highest")


def perturb(key: Array, system: System) -> System:
    """Add a draw of each noise to the initial mean and to the biases."""
    fixed, varying = dict(system.fixed), dict(system.varying)
    initial_key, dynamics_key, emission_key = jax.random.split(key, 3)
    fixed["initial.mean"] += _sample_noise(initial_key, system, "initial.cov", 1)[0]
    for block, block_key in (("dynamics", dynamics_key), ("emission", emission_key)):
        noise = _sample_noise(block_key, system, f"{block}.cov", system.length)
        varying[f"{block}.bias"] = pop_rows(fixed, varying, f"{block}.bias") + noise
    return system._replace(fixed=fixed, varying=varying)


def run_without_noise(system: System) -> tuple[Float[Array, "T n"], Float[Array, "T m"]]:
    """Compute the states and the observations that the initial mean and the biases determine."""

    def advance(state: Array, varying: Fields) -> tuple[Array, tuple[Array, Array]]:
        fields = system.fixed | varying
        next_state, y = (
            matrices.matvec(fields[f"{block}.weights"], state) + fields[f"{block}.bias"]
            for block in ("dynamics", "emission")
        )
        return next_state, (state, y)

    varying = {path: rows for path, rows in system.varying.items() if path != "y"}
    nan_flag = sum(jnp.sum(0 * leaf) for leaf in jax.tree.leaves((system.fixed, varying)))
    return lax.scan(advance, system.fixed["initial.mean"] + nan_flag, varying)[1]
