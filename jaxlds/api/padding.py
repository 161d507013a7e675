"""Decide whether an eager call may be padded to a common shape, and estimate what that costs."""

import math

import jax
import numpy as np

from jaxlds import backend
from jaxlds.api.arrays import count_columns
from jaxlds.api.reading import Arguments
from jaxlds.backend import bucketing
from jaxlds.backend.bucketing import PaddingCost
from jaxlds.inference.method import Method
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.models.graph_model import flatten_for_graph
from jaxlds.models.model import Model, cache_by_structure
from jaxlds.typing import PyTree

_BUDGET_SECONDS = 0.005  # For padding, in a call that makes one pass over one sequence.
_HOST_COST_FACTOR = 6  # By which a single pass over a batch costs more, since the host copies it.
_AUTODIFF_COST_FACTOR = 100  # Of a fit whose method has no closed-form score, and many more steps.
_MAX_TRANSFERRED_VALUES = 2**18  # From an accelerator to the host, to be padded there.


@cache_by_structure
def count_latent_dimensions(model: Model) -> int:
    """Count the states, plus the joint regimes after the first."""
    blocks = get_abstract_blocks(model)
    return max(1, blocks.sizes().states + math.prod(blocks.regimes.values()) - 1)


@cache_by_structure
def _has_effects(example: tuple[Model, PyTree, PyTree]) -> bool:
    """Test whether a function of the model has a side effect, which padding would repeat."""
    model, y, inputs = example  # The data are one row of zeros.
    if not (blocks := get_abstract_blocks(model)).has_functions:
        return False
    flat_model = jax.eval_shape(lambda blocks: flatten_for_graph(blocks, y, inputs), blocks)
    return any(function.has_effects for _, function in flat_model.structure.functions)


def _can_pad(arguments: Arguments, method: Method | None) -> bool:
    arrays = arguments.model, arguments.y, arguments.inputs, arguments.after
    if not (method is None or method.ALLOWS_PADDING) or not backend.can_use_programs(arrays):
        return False
    size = (arguments.count or 1) * arguments.length * arguments.channel_count
    if size > _MAX_TRANSFERRED_VALUES and not backend.is_on_cpu():
        return False
    y, inputs = np.zeros((1, arguments.channel_count), arguments.dtype), None
    if arguments.inputs is not None:
        inputs = np.zeros((1, count_columns(arguments.inputs)), arguments.dtype)
    return not _has_effects((arguments.model, y, inputs))


def _estimate_arithmetic_time(arguments: Arguments, method: Method | None) -> float:
    """Estimate the nanoseconds of arithmetic in one time step of one sequence."""
    regime_count = math.prod(get_abstract_blocks(arguments.model).regimes.values())
    n, m = count_latent_dimensions(arguments.model) - regime_count + 1, arguments.channel_count
    time = 0.1 * (regime_count**2 + 8 * regime_count * m)
    time += 0.12 * regime_count**2 * n**2 * (n + m)
    time += 10 * getattr(method, "num_particles", 0)
    return time * (getattr(method, "max_sweeps", 10) / 10)


def _estimate_copy_time(arguments: Arguments, result_size: int) -> float:
    """Estimate the nanoseconds that a time step costs even if the method skips it."""
    n, m = count_latent_dimensions(arguments.model), arguments.channel_count
    time = 2 + m + result_size
    if arguments.inputs is not None or arguments.varies_in_time:  # XLA then computes on each step.
        time += 20 * (n + m) * (n if arguments.inputs is None else count_columns(arguments.inputs))
    return time


def estimate_cost(
    arguments: Arguments,
    method: Method | None,
    pass_count: int,
    skips_padding: bool,
    result_size: int = 0,
) -> PaddingCost | None:
    """Estimate the cost of `pass_count` passes that each return `result_size` values per step.

    Returns:
        None if the call must not be padded: if it is a single step, if padding could change a
        result or repeat a side effect, or if it would move large arrays to the host.
    """
    if (arguments.count is None and arguments.length <= 1) or not _can_pad(arguments, method):
        return None
    arithmetic_time = _estimate_arithmetic_time(arguments, method)
    method_skips_padding = method is not None and method.SKIPS_PADDING
    if pass_count > 1 and not method_skips_padding:
        arithmetic_time *= _AUTODIFF_COST_FACTOR
    copy_time = _estimate_copy_time(arguments, result_size)
    step_seconds = 1e-9 * pass_count * (copy_time + arithmetic_time)
    is_skipped = skips_padding and method_skips_padding
    budget = _BUDGET_SECONDS * pass_count ** (2 / 3)
    budget /= _HOST_COST_FACTOR if pass_count == 1 and (arguments.count or 1) > 1 else 1
    return PaddingCost(
        step_seconds, 1e-9 * pass_count * copy_time if is_skipped else step_seconds, budget
    )


def round_length(arguments: Arguments, length: int, count: int, cost: PaddingCost | None) -> int:
    """Round up the `length` of `count` sequences, as far as the budget of `cost` allows."""
    if cost is None or not arguments.can_change_length or not length:
        return length
    step_size = arguments.channel_count
    step_size += 0 if arguments.inputs is None else count_columns(arguments.inputs)
    if arguments.varies_in_time:
        model_size = sum(map(np.size, jax.tree.leaves(arguments.model)))
        step_size += model_size // (count * arguments.length)
    return bucketing.round_length(length, count, step_size, cost)


def round_count(count: int, length: int, cost: PaddingCost | None, is_divisible: bool) -> int:
    """Round the `count` of sequences up, or down if the batch `is_divisible` into chunks."""
    if cost is None or count == 1:
        return count
    return bucketing.round_batch_size(
        count, cost.budget / (cost.step * max(length, 1)), is_divisible
    )
