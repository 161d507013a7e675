"""Split the M-step of a fit into independent blocks, each of which has a closed form.

A fit that cannot be split uses `fisher_scoring` instead.
"""

from collections.abc import Mapping

import jax.numpy as jnp

from jaxlds.inference import probes
from jaxlds.inference.method import Method
from jaxlds.inference.statistics import BlockStatistics, Statistics
from jaxlds.models.blocks import Gaussian, PerStep
from jaxlds.models.composite import Composite
from jaxlds.models.constraints import is_covariance
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.models.graph_model import get_graph_path
from jaxlds.models.initial import Mixed, Stationary
from jaxlds.models.paths import parse_path
from jaxlds.optimize.count_m_step import CountBlock
from jaxlds.optimize.covariance_transforms import Covariance, Variances
from jaxlds.optimize.gaussian_m_step import GaussianBlock
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import Point
from jaxlds.optimize.preconditioner import Preconditioner, join_preconditioners
from jaxlds.optimize.transforms import Contraction
from jaxlds.typing import Array

Block = CountBlock | GaussianBlock


def has_per_step_covariance(fields: Mapping[str, object]) -> bool:
    """Return whether any covariance among a model's `fields` varies in time."""
    return any(is_covariance(path) and isinstance(x, PerStep) for path, x in fields.items())


def _has_stable_dynamics(parameterization: Parameterization) -> bool:
    return isinstance(parameterization.transforms.get("dynamics.weights"), Contraction)


def has_coupled_dynamics(parameterization: Parameterization) -> bool:
    """Return whether `Stationary` or `Stable` makes the dynamics more than a regression."""
    model = get_abstract_blocks(parameterization.model)
    determines_initial_state = len(model.get_initial_states(Stationary)) > 0 and any(
        parse_path(path).block == "dynamics" for path in parameterization.transforms
    )
    return determines_initial_state or _has_stable_dynamics(parameterization)


def is_separable(parameterization: Parameterization, method: Method) -> bool:
    """Return whether every free field belongs to a `CountBlock` or a `GaussianBlock`."""
    model, transforms = parameterization.model, parameterization.transforms
    if not isinstance(model, Composite):
        return False
    if method.READS_GRAPH:
        graph_paths = {path: get_graph_path(model, path) for path in model.fields()}
        numerical_paths = probes.find_numerical_paths(graph_paths.values(), type(model.emission))
        if (
            has_per_step_covariance(model.fields())
            or has_coupled_dynamics(parameterization)
            or any(graph_paths[path] in numerical_paths for path in transforms)
        ):
            return False
    return all(
        isinstance(transform, Variances | Covariance)
        for path, transform in transforms.items()
        if is_covariance(path)
    )


def _select_gaussian_states(model: Composite, statistics: BlockStatistics) -> BlockStatistics:
    """Restrict the statistics of a `Mixed` initial block to its `Gaussian` states."""
    states, information = model.get_initial_states(Gaussian), statistics.information
    if information.ndim == 1 or jnp.ndim(model.get_arrays()["initial.cov"]) == 1:
        information = information[(states,) * information.ndim]
    else:
        information = information[states[:, None], states]
    return statistics._replace(counts=statistics.counts[states], information=information)


def create_blocks(
    parameterization: Parameterization,
    method: Method,
    point: Point,
    statistics: Statistics,
    field_gradient: dict[str, Array],
    gradient: Point,
) -> list[Block]:
    """Create the blocks that have free entries, at `point`.

    `field_gradient` is the gradient with respect to the values of the free fields, and `gradient`
    is the gradient with respect to their coordinates.
    """
    model, block_statistics = get_abstract_blocks(parameterization.model), dict(statistics.blocks)
    if _has_stable_dynamics(parameterization):
        field_gradient = field_gradient | {"dynamics.weights": gradient["dynamics.weights"]}
    if isinstance(getattr(model, "initial", None), Mixed) and "initial" in block_statistics:
        block_statistics["initial"] = _select_gaussian_states(model, block_statistics["initial"])

    blocks: list[Block] = []
    gaussian_names = set()
    for path in sorted(point):
        exposure = statistics.exposures.get(get_graph_path(model, path))
        if exposure is None:
            gaussian_names.add(parse_path(path).block)
            continue
        exposure = model.sum_over_regimes(path, exposure) if exposure.ndim else exposure
        blocks.append(CountBlock(path, parameterization, point, field_gradient[path], exposure))
    regime_gradient = statistics.gradient if method.READS_GRAPH else None
    return blocks + [
        GaussianBlock(
            name, parameterization, point, block_statistics[name], field_gradient, regime_gradient
        )
        for name in sorted(gaussian_names)
    ]


def compute_m_step(blocks: list[Block]) -> Point:
    """Compute the point after the M-step of every block."""
    return {path: x for block in blocks for path, x in block.compute_m_step().items()}


def compute_preconditioner(blocks: list[Block]) -> Preconditioner:
    """Compute the block-diagonal preconditioner of the whole point."""
    return join_preconditioners([x for block in blocks for x in block.compute_preconditioners()])
