"""A linear-Gaussian model as a dictionary of arrays, with explicit initial moments."""

from __future__ import annotations

import dataclasses
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxlds.backend import fingerprint
from jaxlds.models.blocks import Field, Gaussian, Linear, PerStep, unwrap_field
from jaxlds.models.composite import Composite
from jaxlds.models.initial import Diffuse, Mixed, Stationary
from jaxlds.models.model import Model
from jaxlds.models.parametric import KnownStructure, Parametric
from jaxlds.typing import Array, BoolScalar, HostArray

_StaticType = TypeVar("_StaticType")
_StateIndices: TypeAlias = Int[HostArray, " s"]


class FlatModel(NamedTuple, Generic[_StaticType]):
    """One model as arrays by path, and the static information that a method needs to read them.

    `flatten_lds` returns a `FlatModel[Structure]` with the paths of an `LDS`, and
    `graph_model.flatten_for_graph` returns a `FlatModel[GraphLayout]` with graph paths.
    """

    fields: dict[str, Field]  # Arrays, or `PerStep` wrappers of arrays.
    structure: _StaticType


# Run-time type checkers follow this attribute to `NamedTuple`, which is not a class, and fail.
del FlatModel.__orig_bases__  # type: ignore[attr-defined]


class AffineTransition(NamedTuple):
    """The transition z' = weights @ z + bias + N(0, cov)."""

    weights: Float[Array, "n n"]
    cov: Float[Array, "n n"]
    bias: Float[Array, " n"]

    def compose(self, second: "AffineTransition") -> "AffineTransition":
        """Return this transition, (A1, Q1, b1), followed by `second`, (A2, Q2, b2).

        The result is (A2 A1, A2 Q1 A2^T + Q2, A2 b1 + b2).
        """
        propagated_cov = _matmul(_matmul(second.weights, self.cov), second.weights.T)
        return AffineTransition(
            _matmul(second.weights, self.weights),
            second.cov + (propagated_cov + propagated_cov.T) / 2,
            second.bias + _matmul(second.weights, self.bias),
        )

    def square(self) -> "AffineTransition":
        """Return this transition applied twice."""
        return self.compose(self)


def _matmul(a: Float[Array, "n n"], b: Float[Array, "n *columns"]) -> Float[Array, "n *columns"]:
    return jnp.matmul(a, b, precision="highest")


def build_blocks(model: Model) -> Composite:
    """Return the blocks of one model. Those of a `Parametric` get the dtype of its params."""
    if isinstance(model, Composite):
        return model
    assert isinstance(model, Parametric)
    dtype = jnp.result_type(*jax.tree.leaves(model))
    blocks = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), model.build(model.params))
    return fingerprint.mark_private(blocks) if model.has_private_constants else blocks


def get_abstract_blocks(model: Model) -> Composite:
    """Return blocks with the model's types and shapes. Their leaves may have no values."""
    if isinstance(model, Parametric):
        return model.abstract_blocks
    assert isinstance(model, Composite)
    return model


def count_diffuse_states(model: Model) -> int:
    """Count the states whose initial distribution is `Diffuse`."""
    return len(get_abstract_blocks(model).get_initial_states(Diffuse))


def flatten_lds(model: Model) -> FlatModel[KnownStructure]:
    """Convert one linear-Gaussian model, not a stack, to the form that the Kalman filter reads.

    The result always has "initial.mean" and "initial.cov" for all n states. `Stationary` states
    get their stationary moments. `Diffuse` states get a mean and a variance of zero, and are
    listed in `structure.diffuse_states`.
    """
    structure = model.structure if isinstance(model, Parametric) else KnownStructure()
    lds = build_blocks(model)
    fields = lds.fields()
    if isinstance(lds.initial, Gaussian):
        return FlatModel(fields, structure)

    n, dtype = lds.sizes().states, jnp.result_type(*jax.tree.leaves(lds))
    marginals = []  # Pairs of state indices and their distribution.
    if len(states := lds.get_initial_states(Gaussian)):
        marginals.append((states, Gaussian(fields["initial.mean"], fields["initial.cov"])))
    if len(states := lds.get_initial_states(Stationary)):
        dynamics = dataclasses.replace(lds.dynamics, bias=pop_stationary_bias(fields))
        marginals.append((states, compute_stationary_distribution(dynamics, states)))
    is_diagonal = all(marginal.cov.ndim == 1 for _, marginal in marginals)
    mean, cov = jnp.zeros(n, dtype), jnp.zeros((n,) if is_diagonal else (n, n), dtype)
    for states, marginal in marginals:
        mean = mean.at[states].set(marginal.mean)
        cov_index = np.ix_(states, states) if marginal.cov.ndim == 2 else (states,) * cov.ndim
        cov = cov.at[cov_index].set(marginal.cov)
    diffuse_states = tuple(lds.get_initial_states(Diffuse).tolist())
    return FlatModel(
        fields | {"initial.mean": mean, "initial.cov": cov},
        dataclasses.replace(structure, diffuse_states=diffuse_states),
    )


def mark_placeholder(covs: Float[Array, "T n n"]) -> Float[Array, "T n n"]:
    """Negate entry 0 of `PerStep` covariances, to mark that transition as a placeholder.

    `discretize` does so when it has no previous time. Only a continued stream applies entry 0, and
    it fails on the negative variances. NaN would fail too, but it would also propagate into the
    gradient of any expression in `covs`. A zero matrix becomes a tiny negative definite one.
    """
    tiny = 1e-30 * jnp.eye(covs.shape[-1], dtype=covs.dtype)
    return covs.at[0].set(-covs[0] - jnp.where(covs[0].any(), 0, tiny))


def unmark_placeholder(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Restore the sign of a covariance that `mark_placeholder` may have negated."""
    return jnp.where(jnp.trace(cov) < 0, -cov, cov)


def _get_transition(dynamics: Linear, step: int) -> AffineTransition:
    weights, cov, bias = (
        field.values[step] if isinstance(field, PerStep) else field
        for field in (dynamics.weights, dynamics.cov, dynamics.bias)
    )
    bias = jnp.zeros_like(weights[0]) if bias is None else bias
    return AffineTransition(weights, jnp.diag(cov) if cov.ndim == 1 else cov, bias)


def _select_states(transition: AffineTransition, states: _StateIndices) -> AffineTransition:
    block = np.ix_(states, states)
    return AffineTransition(
        transition.weights[block], transition.cov[block], transition.bias[states]
    )


def _solve_lyapunov(transition: AffineTransition, states: _StateIndices) -> Gaussian:
    """Solve m = A m + b and P = A P A^T + Q for `states`, by the doubling method of Smith (1968).

    Squaring the transition j times sums the first 2^j terms of m = sum A^i b and
    P = sum A^i Q (A^i)^T. The result is NaN unless A^(2^j) has decayed to zero after one squaring
    for each bit of precision, and `states` depend on no other state.
    """
    weights = transition.weights
    doubling_count = jnp.finfo(weights.dtype).nmant + 1
    limit, _ = lax.scan(
        lambda power, _: (power.square(), None),
        _select_states(transition, states),
        length=doubling_count,
    )
    other_states = np.delete(np.arange(len(weights)), states)
    has_decayed = (abs(jnp.trace(limit.square().weights)) < 1e-9) & (
        abs(limit.weights) < 1e-3
    ).all()
    is_autonomous = (weights[np.ix_(states, other_states)] == 0).all()
    nan_flag = jnp.where(has_decayed & is_autonomous, 0, jnp.nan)
    return Gaussian(limit.bias + nan_flag, limit.cov + nan_flag)


def _is_invariant(distribution: Gaussian, transition: AffineTransition) -> BoolScalar:
    """Return whether `transition` leaves `distribution` unchanged, up to rounding errors."""
    mean, cov = distribution.mean, distribution.cov
    _, next_cov, next_mean = AffineTransition(transition.weights, cov, mean).compose(transition)
    tolerance = float(jnp.finfo(next_cov.dtype).eps) ** 0.5
    deviations = jnp.sqrt(jnp.diagonal(cov))
    has_same_cov = abs(next_cov - cov) <= tolerance * jnp.outer(deviations, deviations)
    has_same_mean = abs(next_mean - mean) <= tolerance * (abs(mean) + deviations)
    return (has_same_cov.all() | ~transition.cov.any()) & has_same_mean.all()


def compute_stationary_distribution(dynamics: Linear, states: _StateIndices) -> Gaussian:
    """Compute the stationary distribution of `states` in one model; NaN if there is none.

    Of `PerStep` dynamics, entry 1 is used. Its time interval may be too short to determine the
    distribution, so `discretize` puts a longer interval into the placeholder at entry 0. That
    entry is used instead if it is marked and entry 1 leaves its stationary distribution unchanged.
    """
    fields = dynamics.weights, dynamics.cov, dynamics.bias
    length = max((len(field.values) for field in fields if isinstance(field, PerStep)), default=1)
    transition = _get_transition(dynamics, min(1, length - 1))
    if isinstance(dynamics.weights, PerStep) and isinstance(dynamics.cov, PerStep):
        marked = _get_transition(dynamics, 0)
        placeholder = marked._replace(cov=unmark_placeholder(marked.cov))
        uses_placeholder = jnp.trace(marked.cov) < 0
        if length > 1:
            candidate, reference = lax.stop_gradient(
                (placeholder, _select_states(transition, states))
            )
            uses_placeholder &= _is_invariant(_solve_lyapunov(candidate, states), reference)
        transition = jax.tree.map(
            lambda a, b: jnp.where(uses_placeholder, a, b), placeholder, transition
        )
    return _solve_lyapunov(transition, states)


def get_stationary_weights(model: Composite) -> Float[HostArray, "*batch n n"]:
    """Return the concrete "dynamics.weights" that determine a `Stationary` initial state.

    The result has the axes of a stack and of the regimes, where the field has them. Of `PerStep`
    weights it is the entry that `compute_stationary_distribution` would use.
    """
    weights, is_per_step, _ = unwrap_field(model.dynamics.weights)
    if not is_per_step:
        return np.asarray(weights)
    time_axis = len(model.stack)
    weights = np.moveaxis(np.asarray(weights), time_axis, 0)
    cov, is_cov_per_step, _ = unwrap_field(model.dynamics.cov)
    has_placeholder = np.asarray(is_cov_per_step)
    if is_cov_per_step and not isinstance(cov, jax.core.Tracer):
        variances = np.asarray(cov).take(0, time_axis).reshape(*model.stack, -1)[..., 0]
        has_placeholder = np.signbit(variances).reshape(
            model.stack + (1,) * (weights.ndim - 1 - time_axis)
        )
    is_identity = (weights[0] == np.eye(weights.shape[-1])).all((-2, -1), keepdims=True)
    uses_placeholder = has_placeholder & ~is_identity & np.isfinite(weights[0]).all()
    return np.where(uses_placeholder, weights[0], weights[min(1, len(weights) - 1)])


def replace_stationary_initial(model: Composite) -> Composite:
    """Give the `Stationary` states of one model a standard normal initial distribution.

    A continued stream ignores the initial distribution, and the `PerStep` dynamics of its few new
    steps need not have a stationary one.
    """
    if not len(model.get_initial_states(Stationary)):
        return model
    block_types = getattr(model.initial, "block_types", (Stationary,) * model.sizes().states)
    block_types = tuple(Diffuse if cls is Diffuse else Gaussian for cls in block_types)
    mean = jnp.zeros(block_types.count(Gaussian), jnp.result_type(*jax.tree.leaves(model)))
    cov = mean + 1
    initial = Mixed(block_types, mean, cov) if Diffuse in block_types else Gaussian(mean, cov)
    return dataclasses.replace(model, initial=initial)  # type: ignore[call-arg]


def pop_stationary_bias(fields: dict[str, Field]) -> Field:
    """Return the bias b + B u that determines a stationary mean; None if there is none.

    The inputs u are those of `StationaryAt`. They are removed from `fields`.
    """
    bias, input_weights = fields.get("dynamics.bias"), fields.get("dynamics.input_weights")
    if (inputs := fields.pop("initial.inputs", None)) is None or input_weights is None:
        return bias
    if isinstance(input_weights, PerStep):
        input_weights = input_weights.values[min(1, len(input_weights.values) - 1)]
    input_effect = (input_weights * inputs[..., None, :]).sum(-1)
    if bias is None:
        return input_effect
    return jax.tree.map(lambda b: b + jnp.broadcast_to(input_effect, b.shape), bias)
