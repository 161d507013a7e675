"""Structured mean field: approximate p(s, z | y) by q(s) q(z), for whole paths s and z.

Coordinate ascent maximises the evidence lower bound (Ghahramani and Hinton, 2000)::

    bound = E_q[log p(y, z, s)] - E_q[log q(s)] - E_q[log q(z)] <= log p(y)

    log q(z) = E_q(s)[log p(y, z | s)] + constant
    log q(s) = log P(s) + E_q(z)[log p(y, z | s)] + constant

The optimal q(z) is the posterior of one LDS, which `build_averaged_graph` constructs. The optimal
q(s) is the posterior of an HMM whose emission log-densities are those of `compute_expected_table`.
A *sweep* updates q(z) and then q(s). Fields have the batch axes of `step_tables`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds.backend import straight_through
from jaxlds.inference import densities, probes, recursion
from jaxlds.inference.graph import Fields, Graph
from jaxlds.inference.hmm import forward_backward
from jaxlds.inference.kalman import kernels
from jaxlds.inference.switching import moment_matching, regime_paths, smoother, step_tables
from jaxlds.linalg import matrices, semidefinite, ud_factor
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, BoolScalar, IntScalar, Scalar, Tree

DENSITY_BLOCKS = ("initial", "dynamics", "emission")  # The bound needs the density of each.

# The iterate, whether the last iteration changed it, and the number of iterations.
_LoopCarry: TypeAlias = tuple[Tree, BoolScalar | bool, IntScalar | int]


class StateMoments(NamedTuple):
    """The moments of q(z)."""

    means: Float[Array, "T n"]
    covs: Float[Array, "T n n"]
    cross_covs: Float[Array, "T-1 n n"]  # Cov(z[t+1], z[t])


class MeanFieldPosterior(NamedTuple):
    """The result of a sweep."""

    probs: Float[Array, "T R"]  # The marginals of the q(s) that is optimal for `states`.
    states: StateMoments
    bound: Scalar


def _batch_fields_with_noise(graph: Graph) -> Fields:
    fields = step_tables.batch_fields_over_time(densities.add_noise_terms(graph))
    return densities.marginalise_missing_channels(fields)


def _whiten_rows(
    fields: Fields, block: str, matrix: Float[Array, "rows columns ..."]
) -> Float[Array, "rows columns ..."]:
    """Multiply `matrix` by a square root of the block's precision, on observed channels only."""
    observed_mask = fields["observed_mask"][:, None] if block == "emission" else 1
    matrix, whitener = observed_mask * matrix, fields.get(f"{block}.whitener")
    return fields[f"{block}.scale"][:, None] * (
        matrix if whitener is None else matrices.matmul(whitener, matrix)
    )


def compute_expected_table(graph: Graph, states: StateMoments) -> Float[Array, "T R"]:
    """Compute E_q(z)[log p(z[t] | z[t-1], s[t]) + log p(y[t] | z[t], s[t])] for each s[t].

    Each expectation is the log-density at the means, minus half of tr(precision Cov(residual)).
    """
    fields, layout = _batch_fields_with_noise(graph), graph.layout
    # Row t holds Cov(z[t], z[t-1]). Row 0 is a placeholder.
    cross_covs = jnp.concatenate([states.covs[:1], states.cross_covs])
    mean, cov, cross_cov = step_tables.batch_over_time((states.means, states.covs, cross_covs))
    identity = matrices.create_constant(np.eye(len(mean)), mean[0, :1])

    def compute_half_trace(block: str, left: Array, middle: Array, right: Array) -> Array:
        """Compute tr(precision left middle right.T) / 2."""
        left, right = _whiten_rows(fields, block, left), _whiten_rows(fields, block, right)
        return (matrices.matmul(left, middle) * right).sum(0).sum(0) / 2

    transition, emission_weights = fields["dynamics.weights"], fields["emission.weights"]
    previous_mean, previous_cov = map(step_tables.shift_to_next_step, (mean, cov))
    return step_tables.build_table(
        graph,
        initial=densities.compute_log_prob(layout, fields, "initial", mean[:, :1], None)
        - compute_half_trace("initial", identity, cov[:, :, :1], identity),
        dynamics=densities.compute_log_prob(layout, fields, "dynamics", mean, previous_mean)
        - compute_half_trace("dynamics", identity, cov, identity)
        - compute_half_trace("dynamics", transition, previous_cov, transition)
        + 2 * compute_half_trace("dynamics", identity, cross_cov, transition),
        emission=densities.compute_log_prob(layout, fields, "emission", fields["y"], mean)
        - compute_half_trace("emission", emission_weights, cov, emission_weights),
    )


class _RegimeAverager:
    """Computes expectations of the blocks' parameters under q(s), with `probs` (T or 1, R)."""

    def __init__(self, graph: Graph, probs: Array) -> None:
        self.fields, self.layout = _batch_fields_with_noise(graph), graph.layout
        self.identity = matrices.create_constant(np.eye(self.layout.state_count), probs[:1, :1])

    def build_affine_matrix(self, block: str, sign: int = 1, target: Array | float = 0) -> Array:
        """Build [weights, sign * (bias - target)], where the bias includes the inputs' term."""
        bias = densities.compute_mean(self.layout, self.fields, block, None)
        column = sign * (bias - target)[:, None]
        weights = self.fields.get(f"{block}.weights", 0 * column[:, :1] * self.identity[:1])
        batch_shape = jnp.broadcast_shapes(weights.shape[2:], column.shape[2:])
        return jnp.concatenate(
            [jnp.broadcast_to(part, part.shape[:2] + batch_shape) for part in (weights, column)], 1
        )

    def average_product(self, block: str, left: Array, right: Array, probs: Array) -> Array:
        """Compute E[left.T precision right]."""
        products = matrices.transposed_matmul(
            _whiten_rows(self.fields, block, left), _whiten_rows(self.fields, block, right)
        )
        return (probs * products).sum(-1, keepdims=True)

    def average_block(self, block: str, probs: Array) -> tuple[Array, Array]:
        """Compute the precision-weighted mean of [weights, bias], and E[precision]^-1."""
        precision = self.average_product(block, self.identity, self.identity, probs)
        upper, pivots = semidefinite.eliminate(precision)[0]
        cov = ud_factor.compute_covariance(ud_factor.compute_whitener(upper), 1 / pivots)
        # Averaging the differences from the first regime is exact where the regimes agree.
        affine = self.build_affine_matrix(block)
        change = self.average_product(block, self.identity, affine - affine[..., :1], probs)
        return affine[..., :1] + matrices.matmul(cov, change), cov


def build_averaged_graph(graph: Graph, probs: Float[Array, "T R"]) -> Graph:
    """Build the LDS whose posterior is the optimal q(z), as a graph without regimes.

    With expectations under `probs`, its dynamics are::

        Q' = E[Q^-1]^-1,    [A', b'] = Q' E[Q^-1 [A, b]]

    What remains of E[log p(y, z | s)] is a quadratic form in each (z[t], -1), with the matrix::

        E[[C, y - d].T R^-1 [C, y - d]] + E[[A - A', b' - b].T Q^-1 [A - A', b' - b]]

    where the second term belongs to the transition to step t + 1. The first n rows of a square root
    of that matrix are n pseudo-observations of unit variance (Barber and Chiappa, 2007).
    """
    averager, n = _RegimeAverager(graph, probs), graph.layout.state_count
    initial, initial_cov = averager.average_block("initial", probs[:1])
    dynamics, dynamics_cov = averager.average_block("dynamics", probs)
    time, observed_length = jnp.arange(len(probs))[:, None], graph.count_observed_length()

    signs = np.append(np.ones(n), -1).astype(probs.dtype)[:, None, None]
    deviations = (averager.build_affine_matrix("dynamics") - dynamics) * signs
    dynamics_term = averager.average_product("dynamics", deviations, deviations, probs)
    dynamics_term = jnp.where(time + 1 < observed_length, jnp.roll(dynamics_term, -1, -2), 0)
    emission = averager.build_affine_matrix("emission", -1, averager.fields["y"])
    emission_term = averager.average_product("emission", emission, emission, probs)
    factor = semidefinite.eliminate(dynamics_term + emission_term)[0]
    root = (semidefinite.safe_sqrt(factor.diagonal)[:, None] * factor.unit_upper)[:n]

    varying = {
        "y": jnp.where(time < observed_length, root[:, n], jnp.nan),
        "emission.weights": root[:, :n],
        "dynamics.weights": dynamics[:, :n],
        "dynamics.bias": dynamics[:, n],
        "dynamics.cov": dynamics_cov,
    }
    fixed = {
        "initial.bias": initial[:, n, 0],
        "initial.cov": initial_cov[:, :, 0],
        "emission.cov": jnp.ones_like(initial[:, n, 0]),
    }
    return Graph(
        fixed,
        {path: jnp.moveaxis(field, -2, 0) for path, field in varying.items()},
        dataclasses.replace(graph.layout, regimes=(), diagonal_blocks=frozenset(["emission"])),
    )


def build_chain_graph(graph: Graph, table: Float[Array, "T R"]) -> Graph:
    """Build the HMM that has the chain of `graph` and the emission log-densities `table`."""
    graph = graph.drop_fields(
        path
        for path in graph.fixed | graph.varying
        if parse_path(path).block != "chain" and path != "y"
    )
    return graph._replace(varying=graph.varying | {"log_densities": table})


@jax.jit  # A program uses it several times, and then traces it only once.
def _run_sweep(graph: Graph, probs: Float[Array, "T R"]) -> MeanFieldPosterior:
    """Update q(z) for the regime probabilities `probs`, and then q(s).

    With p' the averaged LDS, the entropy of q(z) is log p'(y) - E_q(z)[log p'(y, z)].
    """
    averaged = build_averaged_graph(graph, probs)
    system = regime_paths.build_system(averaged, jnp.int32(0))
    means, covs, cross_covs, averaged_log_likelihood = kernels.smooth(system)
    states = StateMoments(means, covs, cross_covs)
    # Subtracting the terms of p' at each step keeps the sum over time small, and so accurate.
    averaged_table = compute_expected_table(averaged, states)
    chain_graph = build_chain_graph(graph, compute_expected_table(graph, states) - averaged_table)
    probs, _, chain_log_normaliser = forward_backward.smooth(chain_graph)
    graph_with_noise = densities.add_noise_terms(graph)
    nan_flag = graph.compute_nan_flag() + sum(
        densities.compute_singularity_flag(graph_with_noise, block) for block in DENSITY_BLOCKS
    )
    posterior = MeanFieldPosterior(probs, states, averaged_log_likelihood + chain_log_normaliser)
    return jax.tree.map(lambda leaf: leaf + nan_flag, posterior)


def _iterate_to_fixed_point(
    update: Callable[[Tree], Tree],
    initial: Tree,
    has_changed: Callable[[Tree, Tree], Array],
    max_iterations: int,
) -> Tree:
    """Apply `update` until `has_changed(old, new)` is false, at most `max_iterations` times."""

    def should_continue(carry: _LoopCarry[Tree]) -> Array:
        _, is_changing, iteration = carry
        return jnp.logical_and(is_changing, iteration < max_iterations)

    def run_iteration(carry: _LoopCarry[Tree]) -> _LoopCarry[Tree]:
        old, _, iteration = carry
        new = update(old)
        return new, has_changed(old, new), iteration + 1

    carry: _LoopCarry[Tree] = initial, True, 0
    solution, _, _ = lax.while_loop(should_continue, run_iteration, carry)
    return solution


def compute_initial_probs(graph: Graph) -> Float[Array, "T R"]:
    """Compute the regime probabilities for the first sweep: those of the GPB2 smoother."""
    smoothed, _ = smoother.smooth(graph, build=moment_matching.GPB2_FILTER)
    return smoothed.probs


def run_sweeps(graph: Graph, probs: Float[Array, "T R"], max_sweeps: int) -> MeanFieldPosterior:
    """Sweep from `probs` until none of them changes by more than the square root of epsilon."""
    tolerance = float(jnp.finfo(probs.dtype).eps) ** 0.5
    shapes = jax.eval_shape(_run_sweep, graph, probs)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return _iterate_to_fixed_point(
        lambda old: _run_sweep(graph, old.probs),
        zeros._replace(probs=probs),
        lambda old, new: abs(new.probs - old.probs).max() > tolerance,
        max_sweeps,
    )


def compute_posterior(graph: Graph, max_sweeps: int) -> MeanFieldPosterior:
    """Compute the mean-field posterior, without derivatives."""
    graph = lax.stop_gradient(graph)
    return run_sweeps(graph, compute_initial_probs(graph), max_sweeps)


def _solve_by_neumann_series(
    apply_matrix: Callable[[Tree], Tree], right_side: Tree, tolerance: float, max_iterations: int
) -> Tree:
    """Solve M x = b by iterating x + b - M x, up to the relative `tolerance`."""

    def has_changed(old: Tree, new: Tree) -> Array:
        leaf_pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        changes = [
            abs(new_leaf - old_leaf).max(initial=0) > tolerance * abs(new_leaf).max(initial=0)
            for old_leaf, new_leaf in leaf_pairs
        ]
        return jnp.stack(changes).any()

    def update(x: Tree) -> Tree:
        return jax.tree.map(lambda x, b, product: x + b - product, x, right_side, apply_matrix(x))

    return _iterate_to_fixed_point(update, right_side, has_changed, max_iterations)


def compute_differentiable_posterior(graph: Graph, max_sweeps: int) -> MeanFieldPosterior:
    """Compute the posterior, with the implicit derivatives of a fixed point of the sweep."""
    solve = functools.partial(
        _solve_by_neumann_series,
        tolerance=float(jnp.finfo(graph.y.dtype).eps) ** 0.6,
        max_iterations=max_sweeps,
    )
    return lax.custom_root(
        lambda posterior: jax.tree.map(jnp.subtract, posterior, _run_sweep(graph, posterior.probs)),
        compute_posterior(graph, max_sweeps),
        lambda _, solution: solution,
        lambda jacobian, right_side: lax.custom_linear_solve(jacobian, right_side, solve, solve),
    )


def compute_bound(graph: Graph, posterior: MeanFieldPosterior) -> Scalar:
    """Return `posterior.bound`, with its derivatives with respect to the fields of `graph`.

    q(z) maximises the bound, so holding it constant does not change first derivatives.
    """
    states = posterior.states
    table = compute_expected_table(graph, states)
    if probes.has_probes(graph.fixed):
        table += step_tables.compute_probe_table(graph, states.means, states.covs)
    chain_graph = build_chain_graph(graph, table)
    return straight_through(
        posterior.bound,
        recursion.compute_log_likelihood(chain_graph, build=forward_backward.build_forward_pass),
    )
