"""Expected sufficient statistics for any method, as derivatives of its objective.

If a term `w * f(z)` is added to the log-density of a model, then at w = 0::

    d log p(y) / dw = E[f(z) | y]

The weights w are fields of the graph, called *probes*. Each method adds `compute_probe_term`, which
is 0 but linear in the probes. One backward pass then yields the gradient together with all the
sums that the M-steps need. The key of a probe has the form "<block>.probe.<name>", which no field
of a custom `Emission` can have.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxlds.inference.graph import Fields, Graph, Inputs, ModelFields, Observations
from jaxlds.inference.statistics import BlockStatistics, RegressorSums, Statistics
from jaxlds.linalg import matrices, semidefinite, ud_factor
from jaxlds.models.blocks import PerStep, unwrap_field
from jaxlds.models.emissions.base import Emission
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, Scalar, Shape

OCCUPANCY_PROBE = "emission.probe.occupancy"


def has_probes(fields: Fields) -> bool:
    """Return whether the objective is being evaluated for its statistics."""
    return OCCUPANCY_PROBE in fields


def compute_probe_term(
    fields: Fields,
    block: str,
    mean: Float[Array, "n ..."] | None = None,
    cov: Float[Array, "n n ..."] | None = None,
) -> Array | int:
    """Compute the term that makes one draw of a block count in the expected statistics.

    A `Method.objective` adds it to the log-density of each draw: once for "initial", at each
    transition for "dynamics", and at each step for "emission". Its value is 0. Its derivatives with
    respect to the *probe* fields, which `fit` adds to the graph, are the draw's count and the
    second moments of its regressors.

    Args:
        fields: The fields at one step: `graph.fixed` with one row of `graph.varying`. For the
            emission they must include "observed_mask", `(m, 1)`, which is 1 for each observed
            channel and 0 for the others.
        block: "initial", "dynamics" or "emission".
        mean: The mean of the state or the lagged observations on which the draw is conditioned,
            `(n, ...)`, with the batch axes of `fields`. None if the block has no `weights`.
        cov: Their covariance, `(n, n, ...)`, or None if they are known.

    Returns:
        Zeros, with the batch axes of the arguments, of which the last is usually the regime. The
        integer 0 if `fields` has no probe for the block.

    Example:
        The derivative counts one observed step in each of two regimes.

        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxlds.extend import compute_probe_term
        >>> def compute_total(probe):
        ...     fields = {"observed_mask": jnp.ones((1, 1)), "emission.probe.occupancy": probe}
        ...     return compute_probe_term(fields, "emission").sum()
        >>> print(jax.grad(compute_total)(jnp.zeros(2)))
        [1. 1.]
    """
    if not has_probes(fields):
        return 0
    mean, cov = lax.stop_gradient((mean, cov))
    observed_mask = fields["observed_mask"] if block == "emission" else None
    count = 1 if observed_mask is None else observed_mask.max(0)
    total = 0 if observed_mask is None else count * fields[OCCUPANCY_PROBE]
    if cov is not None and f"{block}.probe.covariance_sum" in fields:
        total += count * (fields[f"{block}.probe.covariance_sum"] * cov).sum(0).sum(0)
    if (probe := fields.get(f"{block}.probe.sums")) is None:
        return total
    if observed_mask is None or len(probe) == 1:
        probe = count * probe[0]
    else:  # Each channel has its own sums.
        probe = matrices.vecmat(observed_mask, probe)
    if len(probe) == 1:  # The constant is the only regressor.
        return total + probe[0, 0]
    mean = mean if f"{block}.weights" in fields else None
    regressors = _build_regressors(fields, block, mean, probe)
    total += matrices.vecmat(regressors, matrices.vecmat(regressors, probe))
    if cov is not None and mean is not None:
        total += (probe[: len(cov), : len(cov)] * cov).sum(0).sum(0)
    return total


def _build_regressors(
    fields: Fields, block: str, mean: Array | None, probe: Float[Array, "d d ..."]
) -> Float[Array, "d ..."]:
    """Return (mean, inputs, 1) minus the block's origin."""
    parts = [part for part in (mean, fields.get(f"{block}.inputs")) if part is not None]
    batch_shape = jnp.broadcast_shapes(*(part.shape[1:] for part in parts), probe.shape[2:])
    parts.append(jnp.ones_like(probe[0, :1]))
    parts = [jnp.broadcast_to(part, (len(part), *batch_shape)) for part in parts]
    return lax.stop_gradient(jnp.concatenate(parts) - fields[f"{block}.probe.origin"])


def find_numerical_paths(paths: Collection[str], emission_type: type) -> set[str]:
    """Find the `paths` of a graph's flat model whose information and M-step have no closed form."""
    numerical = {path for path in paths if parse_path(path).is_function_operand}
    if "chain.input_weights" in paths:
        numerical |= {"chain.transition", "chain.input_weights"}
    if not issubclass(emission_type, Emission):
        return numerical
    emission_paths = {path for path in paths if parse_path(path).block == "emission"}
    rate_names = emission_type.POSITIVE if emission_type.IS_NUMERIC else ()
    countable = {f"emission.{name}" for name in (*rate_names, "probs")}
    if emission_type.IS_COUNTED and len(emission_paths) == 1 and emission_paths <= countable:
        return numerical - emission_paths
    return numerical | emission_paths


def _is_counted(path: str, emission_type: type) -> bool:
    """Return whether a path with a closed-form M-step holds probabilities or rates."""
    parsed = parse_path(path)
    if parsed.block == "emission" and issubclass(emission_type, Emission):
        return True
    return parsed.attribute in ("initial", "transition", "mixing")


class _FreeFields(NamedTuple):
    """The free paths and their blocks, by the statistics that their M-step needs."""

    numerical_paths: list[str]  # The score at each step.
    counted_paths: set[str]  # Expected counts: these are probabilities and rates.
    rate_paths: set[str]  # The counted paths that also need their exposure.
    gaussian_blocks: set[str]  # The number of draws.
    regression_blocks: set[str]  # The Gaussian blocks that also need their regressors' moments.


def _classify_free_paths(model: FlatModel, free_paths: frozenset[str]) -> _FreeFields:
    emission_type = _get_layout(model).get_block_type("emission")
    numerical = find_numerical_paths(model.fields, emission_type) & free_paths
    counted = {path for path in free_paths - numerical if _is_counted(path, emission_type)}
    emission_counted = {path for path in counted if parse_path(path).block == "emission"}
    gaussian = [parse_path(path) for path in free_paths - numerical - counted]
    return _FreeFields(
        numerical_paths=sorted(numerical),
        counted_paths=counted,
        rate_paths=emission_counted - {"emission.probs", "emission.mixing"},
        gaussian_blocks={path.block for path in gaussian},
        regression_blocks={path.block for path in gaussian if path.name != "cov"},
    )


def _get_layout(model: FlatModel) -> GraphLayout:
    assert isinstance(model.structure, GraphLayout)
    return model.structure


def _average_over_time(field: Array | PerStep) -> Array:
    array, is_per_step, _ = unwrap_field(field)
    return array.mean(0) if is_per_step else array


def _estimate_state_level(model: FlatModel, y_level: Float[Array, "m"]) -> Float[Array, "n"]:
    """Find the state nearest to the initial mean that best explains `y_level`, by least squares."""
    fields = model.fields
    state = _average_over_time(fields["initial.bias"]).mean(0)
    if "emission.weights" not in fields or not _get_layout(model).is_gaussian("emission"):
        return state
    weights = _average_over_time(fields["emission.weights"]).mean(0)
    bias = _average_over_time(fields["emission.bias"]).mean(0) if "emission.bias" in fields else 0
    inverse_gram = semidefinite.invert_semidefinite(weights.T @ weights)
    return state + inverse_gram @ ((y_level - bias - weights @ state) @ weights)


def _estimate_origin(
    model: FlatModel, block: str, y: Observations, inputs: Inputs
) -> Float[Array, "d"]:
    """Find a point near the block's regressors, so that their sums suffer no cancellation.

    Its last entry, 0, belongs to the constant regressor.
    """
    lag_count, parts = _get_layout(model).lag_count, []
    y_level = jnp.nan_to_num(jnp.nanmean(y, 0))
    if f"{block}.weights" in model.fields:
        parts.append(
            jnp.tile(y_level, lag_count) if lag_count else _estimate_state_level(model, y_level)
        )
    if inputs is not None and f"{block}.input_weights" in model.fields:
        is_observed = ~jnp.isnan(y).all(1, keepdims=True)
        parts.append(jnp.where(is_observed, inputs, 0).sum(0) / jnp.maximum(is_observed.sum(), 1))
    return jnp.concatenate([*parts, jnp.zeros(1, y.dtype)])


def _count_rows(layout: GraphLayout, block: str, y: Observations) -> int:
    return y.shape[1] if block == "emission" else layout.state_count


def _create_probes(
    model: FlatModel,
    free: _FreeFields,
    origins: dict[str, Array],
    y: Observations,
    uses_state_covariance: bool,
) -> Fields:
    """Create the probes, as zeros with the regime axis first, like the fields of `model`."""
    layout = _get_layout(model)
    shapes: dict[str, Shape] = {OCCUPANCY_PROBE: (layout.regime_count,)}
    for block in sorted(free.gaussian_blocks | ({"emission"} if free.rate_paths else set())):
        is_gaussian = block in sorted(free.gaussian_blocks)
        reference_path = f"{block}.cov" if is_gaussian else min(free.rate_paths)
        regime_count = len(_average_over_time(model.fields[reference_path]))
        is_per_channel = block == "emission" and (
            block in layout.diagonal_blocks or not is_gaussian
        )
        group_count = y.shape[1] if is_per_channel else 1
        size = len(origins[block]) if block in origins else 1
        shapes[f"{block}.probe.sums"] = (regime_count, group_count, size, size)
        if uses_state_covariance and is_gaussian and f"{block}.weights" in model.fields:
            n = layout.state_count
            shapes[f"{block}.probe.covariance_sum"] = (regime_count, n, n)
    return {path: jnp.zeros(shape, y.dtype) for path, shape in shapes.items()}


def _build_block_statistics(
    model: FlatModel, block: str, gradient: Fields, origin: Array | None, row_count: int
) -> BlockStatistics:
    """Read the statistics of a Gaussian block from the `gradient` with respect to its probes."""
    sums = gradient[f"{block}.probe.sums"]
    counts = jnp.maximum(jnp.broadcast_to(sums[..., -1, -1], (len(sums), row_count)), 0)
    cov = _average_over_time(model.fields[f"{block}.cov"])
    if (covariance_sum := gradient.get(f"{block}.probe.covariance_sum")) is not None:
        # The data say little about noise that is much smaller than the uncertainty of the state.
        weights = _average_over_time(model.fields[f"{block}.weights"])
        state_cov = covariance_sum * semidefinite.safe_reciprocal(counts.max(1))[:, None, None]
        added_cov = jax.vmap(ud_factor.transform_covariance)(weights.mT, state_cov)
        cov = cov + (jnp.maximum(added_cov.diagonal(0, 1, 2), 0) if cov.ndim == 2 else added_cov)
    if block in _get_layout(model).diagonal_blocks:
        information = counts * semidefinite.safe_reciprocal(cov)
    else:
        information = counts[:, :, None] * jax.vmap(semidefinite.invert_semidefinite)(cov)
    if origin is None:
        return BlockStatistics(counts, information, None)
    sums = sums.reshape(-1, *sums.shape[2:])
    return BlockStatistics(counts, information, RegressorSums(origin[:-1], (sums + sums.mT) / 2))


def _differentiate_objective(
    objective: Callable[[Graph], Array],
    model: FlatModel,
    parameters: ModelFields,
    y: Observations,
    inputs: Inputs,
    joint: bool,
) -> tuple[Scalar, Fields]:
    """Compute `objective` and its gradient with respect to `parameters`, which extend `model`."""

    def evaluate(parameters: ModelFields) -> Array:
        extended_model = FlatModel(model.fields | parameters, model.structure)
        return objective(Graph.from_model(extended_model, y, inputs, joint))

    value, gradient = jax.value_and_grad(evaluate)(parameters)
    return value, {path: unwrap_field(field).array for path, field in gradient.items()}


def compute_expected_statistics(
    objective: Callable[[Graph], Array],
    model: FlatModel,
    y: Observations,
    inputs: Inputs,
    free_paths: frozenset[str],
    *,
    joint: bool = True,
    uses_state_covariance: bool = False,
    complete: Callable[[Graph], Array] | None = None,
) -> Statistics:
    """Compute the statistics of one sequence by differentiating `objective`.

    Args:
        objective: The log-likelihood plus `compute_probe_term` for each draw of each block.
        model: The result of `Method.flatten_model`.
        y: Observations.
        inputs: Inputs, or None.
        free_paths: The paths whose statistics are needed.
        joint: As in `Graph.from_model`.
        uses_state_covariance: Whether to discount the information of each block by the uncertainty
            of the state. That lengthens the steps, so it needs a line search. `objective` must
            pass `cov` to `compute_probe_term`.
        complete: A function whose per-step scores estimate the information that has no closed
            form, such as the complete-data log-density. By default it is `objective`.
    """
    layout, free = _get_layout(model), _classify_free_paths(model, free_paths)
    origins = {
        block: _estimate_origin(model, block, y, inputs) for block in sorted(free.regression_blocks)
    }
    origin_fields = {f"{block}.probe.origin": origin[None] for block, origin in origins.items()}
    probed_model = FlatModel(model.fields | origin_fields, layout)
    parameters: ModelFields = {
        **_create_probes(model, free, origins, y, uses_state_covariance),
        **{path: model.fields[path] for path in sorted(free_paths)},
    }
    # A constant field without a closed form gets one copy for each step, and so one score.
    copies = {
        path: PerStep(jnp.broadcast_to(field, (len(y), *field.shape)))
        for path in free.numerical_paths
        if not isinstance(field := parameters[path], PerStep)
    }
    parameters |= copies
    arguments = probed_model, parameters, y, inputs, joint
    log_likelihood, gradient = _differentiate_objective(objective, *arguments)

    information = {}
    if free.numerical_paths:
        step_gradient = gradient
        if complete is not None:
            _, step_gradient = _differentiate_objective(complete, *arguments)
        scores = jnp.concatenate(
            [step_gradient[path].reshape(len(y), -1) for path in free.numerical_paths], 1
        )
        information[tuple(free.numerical_paths)] = scores.T @ scores
    exposures = {path: jnp.zeros((), y.dtype) for path in sorted(free.counted_paths)}
    for path in sorted(free.rate_paths):
        exposures[path] = gradient["emission.probe.sums"][..., 0, 0]
    blocks = {
        block: _build_block_statistics(
            model, block, gradient, origins.get(block), _count_rows(layout, block, y)
        )
        for block in sorted(free.gaussian_blocks)
    }
    return Statistics(
        log_likelihood,
        {
            path: gradient[path].sum(0) if path in copies else gradient[path]
            for path in sorted(free_paths)
        },
        blocks,
        exposures,
        information,
        gradient[OCCUPANCY_PROBE].reshape(layout.regime_shape) if layout.regimes else None,
    )
