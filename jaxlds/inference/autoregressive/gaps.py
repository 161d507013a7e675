"""Find the steps whose lags are missing, and dispatch on whether there are any.

With p lags, the model conditions on all steps up to and including the first p consecutive complete
observations. Each later step is *active*: it contributes to the likelihood. A stream puts p
leading rows before its data, which only supply lags and in which no transition takes place.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int

from jaxlds import backend
from jaxlds.inference.graph import Graph, Observations
from jaxlds.inference.method import StreamState
from jaxlds.inference.problem import is_traced
from jaxlds.typing import Array, IntScalar, Tree

# The key, in a stream's state, of the value of `count_run_lengths` at the stream's next step.
RUN_LENGTH_KEY = "lags.run_length"


class Gaps(enum.Enum):
    """What is known about a batch's missing values before compilation."""

    NONE = enum.auto()
    PADDING = enum.auto()  # Values are missing only before and after the observations.
    INTERIOR = enum.auto()
    UNKNOWN = enum.auto()


class _StepMasks(NamedTuple):
    """Properties of the steps from 0 to T inclusive."""

    has_lags: Bool[Array, "T+1"]  # Whether every lag is observed.
    is_active: Bool[Array, "T+1"]


def classify_gaps(y: object) -> Gaps:
    """Classify an array ([N,] T, m), a list of arrays (T, m), or None for data not yet known."""
    if y is None or is_traced(y):
        return Gaps.UNKNOWN
    gaps = Gaps.NONE
    for values in map(np.asarray, y if isinstance(y, list) else [y]):
        missing_mask = values != values  # Masked integers arrive as objects, which `isnan` rejects.
        if missing_mask.any():
            is_complete, is_observed = ~missing_mask.any(-1), np.asarray(~missing_mask.all(-1))
            has_started = np.logical_or.accumulate(is_complete, -1)
            if ((has_started & ~is_complete)[..., :-1] & is_observed[..., 1:]).any():
                return Gaps.INTERIOR
            gaps = Gaps.PADDING
    return gaps


def _compute_step_masks(y: Observations, lag_count: int, after: StreamState) -> _StepMasks:
    time = jnp.arange(len(y) + 1, dtype=jnp.int32)
    is_complete = jnp.pad(~jnp.isnan(lax.stop_gradient(y)).any(1), (lag_count, 0))
    has_lags = jnp.stack([is_complete[i : i + len(time)] for i in range(lag_count)]).all(0)
    first_active = jnp.where(has_lags, time, len(time)).min()
    if after is not None:
        first_active = jnp.where(after[RUN_LENGTH_KEY] >= 0, lag_count, first_active)
    return _StepMasks(has_lags, time >= first_active)


def count_run_lengths(
    y: Observations, lag_count: int, after: StreamState, has_gaps: bool = True
) -> Int[Array, "T+1"]:
    """Count the consecutive steps with a missing lag that end at each step from 0 to T.

    The count is -1 at an inactive step. Unless `has_gaps`, it is 0 at every active step.
    """
    has_lags, is_active = _compute_step_masks(y, lag_count, after)
    if not has_gaps:
        return is_active.astype(jnp.int32) - 1
    time = jnp.arange(len(y) + 1, dtype=jnp.int32)
    earlier_index = 0 if after is None else lag_count - after[RUN_LENGTH_KEY]
    last_index_with_lags = lax.cummax(jnp.where(has_lags, time, earlier_index))
    return jnp.where(is_active, time - last_index_with_lags, -1)


def dispatch_on_gaps(
    known_gaps: Gaps,
    y: Observations,
    lag_count: int,
    run_with_gaps: Callable[[], Tree],
    run_without_gaps: Callable[[], Tree],
    after: StreamState = None,
    next_row: IntScalar | None = None,
) -> Tree:
    """Call `run_with_gaps` if an observed step, or `next_row`, is active and lacks a lag.

    Otherwise call `run_without_gaps`. One branch runs for the whole batch, also under `vmap`, and
    only that branch is compiled if `known_gaps` determines it.
    """
    if known_gaps is Gaps.NONE or (known_gaps is Gaps.PADDING and next_row is None):
        return run_without_gaps()
    if known_gaps is Gaps.INTERIOR:
        return run_with_gaps()
    has_lags, is_active = _compute_step_masks(y, lag_count, after)
    lacks_lags = is_active & ~has_lags
    has_gaps = (lacks_lags[:-1] & ~jnp.isnan(lax.stop_gradient(y)).all(1)).any()
    if next_row is not None:
        has_gaps |= lacks_lags[next_row]
    return lax.cond(backend.any_in_group(has_gaps), run_with_gaps, run_without_gaps)


def restore_observations(
    graph: Graph, y: Observations, after: StreamState, last_row: IntScalar | None = None
) -> Graph:
    """Restore the observations of the active steps that `Graph` dropped for a missing lag.

    Also add these per-step fields, with the values 1 and 0:

    - "emission.is_active";
    - "emission.has_lags", where "emission.lags" replaces the inferred lags;
    - "chain.is_first", where the regime has the initial distribution;
    - "chain.is_frozen", in a stream's leading rows and after `last_row`, where the filter's carry
      does not change.
    """
    lag_count, time = graph.layout.lag_count, jnp.arange(len(y), dtype=jnp.int32)
    has_lags, is_active = (mask[:-1, None] for mask in _compute_step_masks(y, lag_count, after))
    is_frozen = time < (0 if after is None else lag_count)
    masks = {
        "emission.is_active": is_active,
        "emission.has_lags": has_lags | ~is_active,
        "chain.is_first": (time == 0) & (after is None),
        "chain.is_frozen": is_frozen if last_row is None else is_frozen | (time > last_row),
    }
    varying = jax.tree.map(lambda mask: mask.astype(y.dtype), masks)
    varying["y"] = jnp.where(is_active, y, jnp.nan)[..., None]
    return graph._replace(varying=graph.varying | varying)


def skip_lags_after_data(graph: Graph) -> Graph:
    """Infer no lags after the last observation, where those of an explosive regime may overflow."""
    is_padding = jnp.arange(len(graph.y))[:, None] >= graph.count_observed_length()
    has_lags = jnp.where(is_padding, 1, graph.varying["emission.has_lags"])
    return graph._replace(varying=graph.varying | {"emission.has_lags": has_lags})
