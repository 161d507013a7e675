"""Draw latent variables and observations from any model, by ancestral sampling."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference import densities, method
from jaxlds.inference.graph import Fields, Graph, Inputs, Observations
from jaxlds.inference.kalman import sampling
from jaxlds.inference.kalman.system import System
from jaxlds.inference.method import LatentPath
from jaxlds.inference.particle.proposals import select_regime_fields
from jaxlds.models.flat_model import flatten_lds, get_abstract_blocks
from jaxlds.models.graph_model import flatten_for_graph
from jaxlds.models.model import Model
from jaxlds.typing import Array, IntScalar, KeyArray


class _SimulationState(NamedTuple):
    regime: IntScalar
    state: Float[Array, "n 1"]
    lags: Float[Array, "lagged 1"] | None


class _StepInput(NamedTuple):
    time: IntScalar
    varying: Fields
    gumbel: Float[Array, "R"]  # The noise that selects the regime.


class _StepDraw(NamedTuple):
    regime: IntScalar
    state: Float[Array, "n"]
    y: Float[Array, "m"]


def _simulate_step(
    graph: Graph, block_keys: dict[str, KeyArray], previous: _SimulationState, step: _StepInput
) -> tuple[_SimulationState, _StepDraw]:
    """Draw the regime, the state and the observation of one step."""
    layout, fields = graph.layout, graph.fixed | step.varying
    log_probs = jnp.where(
        step.time == 0, fields["chain.first"], fields["chain.next"][previous.regime]
    )
    regime = (log_probs + step.gumbel).argmax(keepdims=True)
    regime_fields = select_regime_fields(fields, regime)

    def draw_block(block: str, parent: Array | None) -> Array:
        key = jax.random.fold_in(block_keys[block], step.time)
        return densities.sample_block(key, layout, regime_fields, block, parent, 1)

    state, lags = previous.state, previous.lags
    if layout.state_count:
        state = lax.cond(
            step.time == 0,
            lambda: draw_block("initial", None),
            lambda: draw_block("dynamics", previous.state),
        )
    y = draw_block("emission", state if layout.state_count else lags)
    if lags is not None:
        lags = jnp.concatenate([y, lags])[: len(lags)]
    return _SimulationState(regime[0], state, lags), _StepDraw(regime[0], state[:, 0], y[:, 0])


def simulate(
    key: KeyArray, model: Model, y: Observations, inputs: Inputs
) -> tuple[LatentPath, Float[Array, "T channels"]]:
    """Draw a latent path and its observations. Only the shape and dtype of `y` are read.

    The lags of an autoregression are 0 before the first step.
    """
    if get_abstract_blocks(model).is_linear_gaussian:
        system = System.from_model(flatten_lds(model), y, inputs)
        return sampling.run_without_noise(sampling.perturb(key, system))
    graph = Graph.from_model(flatten_for_graph(model, y, inputs), y, inputs)
    graph = densities.add_noise_terms(graph)
    layout, (regime_key, *keys) = graph.layout, jax.random.split(key, 4)
    block_keys = dict(zip(("initial", "dynamics", "emission"), keys, strict=True))
    initial = _SimulationState(
        regime=jnp.zeros((), int),
        state=jnp.zeros((layout.state_count, 1), y.dtype),
        lags=jnp.zeros((layout.lag_count * y.shape[1], 1), y.dtype) if layout.lag_count else None,
    )
    gumbel = jax.random.gumbel(regime_key, (len(y), layout.regime_count), y.dtype)
    steps = _StepInput(jnp.arange(len(y)), graph.varying, gumbel)
    run_step = functools.partial(_simulate_step, graph, block_keys)
    _, draws = lax.scan(run_step, initial, steps)
    nan_flag = graph.compute_nan_flag()
    return method.build_path(layout, draws.regime, draws.state + nan_flag), draws.y + nan_flag
