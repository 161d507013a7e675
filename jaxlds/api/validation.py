"""Find an invalid value and raise an error that names it.

Compiled code can only turn an invalid value into NaN. These checks run afterwards, in NumPy, and
skip traced values.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlds import backend
from jaxlds.backend import bucketing
from jaxlds.inference.method import Method, find_objection
from jaxlds.inference.problem import Problem, is_traced
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.blocks import Density, unwrap_field
from jaxlds.models.composite import Composite
from jaxlds.models.constraints import Free, find_adjacent_fixed_entries, is_probabilities
from jaxlds.models.emissions.base import Emission
from jaxlds.models.flat_model import (
    build_blocks,
    count_diffuse_states,
    get_abstract_blocks,
    get_stationary_weights,
)
from jaxlds.models.initial import Stationary
from jaxlds.models.model import Model
from jaxlds.models.paths import parse_path
from jaxlds.typing import AnyArray, HostArray

MAX_FUNCTION_PARAMETERS = 1000  # The cost of a step of a fit is cubic in their number.


def raise_if_any(
    name: str,
    is_invalid: AnyArray | np.bool_,
    expectation: str,
    values: AnyArray | np.generic | None = None,
    batch_indices: AnyArray | None = None,
) -> None:
    """Raise a `ValueError` that gives the index and the value of the first invalid entry.

    For an array (N, T, m) from a chunk, `batch_indices` locate its sequences in the user's batch.
    """
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist()
        value = "" if values is None else f" is {np.asarray(values)[tuple(index)]};"
        if batch_indices is not None and is_invalid.ndim == 3:
            index[0] = int(batch_indices[index[0]])
        raise ValueError(f"{name}{index or ''}{value} {expectation}")


def _compute_correlation(
    cov: Float[HostArray, "*batch n n"],
) -> tuple[Float[HostArray, "*batch n n"], Float[HostArray, "*batch n n"]]:
    """Compute the correlations, and the products of standard deviations that scale them."""
    cov = cov.astype(float)
    deviations = np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))
    scale = deviations[..., :, None] * deviations[..., None, :]
    return np.divide(cov, scale, where=scale > 0, out=2 * np.sign(cov)), scale


def check_covariance(path: str, cov: HostArray, diagonal: bool) -> None:
    """Raise unless `cov` is symmetric and positive semidefinite; if `diagonal`, it is a vector."""
    is_negative = cov < 0 if diagonal else (cov < 0) & np.eye(cov.shape[-1], dtype=bool)
    raise_if_any(path, is_negative, "expected a variance of at least zero", cov)
    if diagonal:
        return
    tolerance = Tolerances.from_dtype(cov.dtype).validation
    correlation, scale = _compute_correlation(cov)
    raise_if_any(path, abs(cov - cov.mT) > tolerance * scale, "expected a symmetric matrix", cov)
    try:
        np.linalg.cholesky(correlation + tolerance * np.eye(cov.shape[-1]))
    except np.linalg.LinAlgError:  # Eigenvalues locate the matrix, but take much longer.
        expectation = "has a negative eigenvalue; expected a positive semidefinite matrix"
        raise_if_any(path, np.linalg.eigvalsh(correlation)[..., 0] < -tolerance, expectation)


def _get_concrete_values(model: Model, path: str) -> HostArray | None:
    """Copy a field's array, with a valid value in an unused first step; None if it is traced."""
    array, is_per_step, _ = unwrap_field(model.fields()[path])
    if is_traced(array):
        return None
    values = np.array(array)
    if is_per_step and parse_path(path).is_transition:
        steps = np.moveaxis(values, len(model.stack), 0)
        steps[0] = steps[1] if len(steps) > 1 else 1 / values.shape[-1]
    return values


def _is_vector(model: Model, path: str) -> bool:
    return len(model.get_shape(path)) == len(model.get_regime_shape(path)) + 1


def _check_fields(model: Model) -> None:
    for path in model.fields():
        if (values := _get_concrete_values(model, path)) is None:
            continue
        raise_if_any(path, ~np.isfinite(values), f"expected a finite {values.dtype} value", values)
        holds_probabilities = isinstance(model, Composite) and is_probabilities(path)
        if model.is_positive(path) or holds_probabilities:
            raise_if_any(path, values < 0, "expected at least zero", values)
        if holds_probabilities:
            sums = values.sum(-1)
            is_invalid = abs(sums - 1) > Tolerances.from_dtype(values.dtype).validation
            expectation = "expected probabilities that sum to 1"
            raise_if_any(f"The sum of {path}", is_invalid, expectation, sums)
        if model.is_covariance(path):
            check_covariance(path, values, diagonal=_is_vector(model, path))


def _check_densities(model: Composite, method: Method, is_for_fit: bool) -> None:
    """Raise if a covariance is singular in a block whose density `method` evaluates."""
    for block in method.get_density_blocks(model, is_for_fit):
        path = f"{model.get_mixture_path(block) or block}.cov"
        if path not in model.fields() or (cov := _get_concrete_values(model, path)) is None:
            continue
        if _is_vector(model, path):
            is_singular = (cov == 0).any(-1)
        else:
            eigenvalues = np.linalg.eigvalsh(_compute_correlation(cov)[0])
            is_singular = eigenvalues[..., 0] <= Tolerances.from_dtype(cov.dtype).roundoff
        advice = "; GPB2() and Kalman() take singular ones" * (not find_objection(model))
        expectation = f"is singular, but {type(method).__name__} needs its density{advice}"
        raise_if_any(path, is_singular, expectation)


def _check_support(model: Composite, problem: Problem) -> None:
    """Raise if `problem.y` has a value that the model's `Emission` cannot produce."""
    if is_traced(problem.y) or not isinstance(model.emission, Emission):
        return
    y, first_field = np.asarray(problem.y), next(iter(vars(model.emission)))
    row_count = model.get_shape(f"emission.{first_field}")[-1]
    if violation := model.emission.unsupported(y, row_count):
        is_unsupported, expected = violation
        raise_if_any("y", is_unsupported, f"expected {expected}", y, problem.index)


def _check_stationary(
    weights: Float[HostArray, "*batch n n"], states: Int[HostArray, "stationary"]
) -> None:
    is_stationary = np.isin(np.arange(weights.shape[-1]), states)
    is_coupled = is_stationary[:, None] & ~is_stationary & (weights != 0)
    expectation = "expected 0: a Stationary block cannot depend on the other states"
    raise_if_any("dynamics.weights", is_coupled, expectation, weights)
    radius = abs(np.linalg.eigvals(weights[..., states[:, None], states].astype(float))).max(-1)
    expectation = (
        "expected less than 1, for a Stationary() initial state. A unit root needs Diffuse()"
    )
    limit = 1 - 2 * Tolerances.from_dtype(weights.dtype).roundoff
    raise_if_any("The spectral radius of dynamics.weights", radius >= limit, expectation, radius)


def _check_first_transition(model: Composite) -> None:
    """Check entry 0 of a `PerStep` `dynamics.cov`, which only a continued stream uses."""
    cov, is_per_step, _ = unwrap_field(model.fields().get("dynamics.cov"))
    if is_per_step and not is_traced(cov):
        first = np.asarray(cov).take(0, len(model.stack))
        variances = first if _is_vector(model, "dynamics.cov") else first.diagonal(0, -2, -1)
        if not (variances >= 0).all():
            raise ValueError(
                "Entry 0 of dynamics.cov leads into the stream's next step, but has a negative or "
                "NaN variance. If it comes from discretize, pass previous_time=, the time of the "
                "stream's last step"
            )


@functools.partial(backend.jit, subject="the model")
def _build_stacked_blocks(model: Model) -> Composite:
    return (jax.vmap(build_blocks) if model.stack else build_blocks)(model)


def _find_missing_estimates(model: Model) -> Bool[HostArray, "..."] | np.bool_:
    """Flag the members whose free parameters are all NaN, as after a fit without estimates."""
    masks = {path: mask for path in model.fields() if (mask := model.free_entries(path)).any()}
    if is_traced(model) or not masks:
        return np.zeros(model.stack, bool)
    arrays = model.get_arrays()
    flags = [np.isnan(np.asarray(arrays[path])[..., mask]).all(-1) for path, mask in masks.items()]
    return np.all(flags, 0)


def check_model(model: Model, is_continued: bool = False) -> Composite | None:
    """Raise if a concrete field is invalid, and return the blocks if they could be built.

    Members of a stack that have no estimates are accepted, and give NaN.
    """
    if (is_missing := _find_missing_estimates(model)).any():
        if not model.stack:
            raise ValueError(
                "The model has no estimates: its free parameters are all NaN, as after a fit that "
                "ended NO_DATA, UNDETERMINED or FAILED. Call .check() on that fit for the cause"
            )
        if is_missing.all():
            return None
        # Replacing them with a valid member preserves the indices in error messages.
        indices = np.where(is_missing, is_missing.argmin(), np.arange(is_missing.size))
        model = jax.tree.map(lambda leaf: np.asarray(leaf)[indices], model)
    _check_fields(model)
    if isinstance(model, Composite):
        blocks = model
    elif is_traced(model):
        return None
    else:
        build = _build_stacked_blocks
        blocks = bucketing.map_rows(build, model) if model.stack else build(model)
        _check_fields(blocks)
    if is_continued:  # The stream replaces the initial state.
        _check_first_transition(blocks)
        return blocks
    states = blocks.get_initial_states(Stationary)
    if len(states) and not is_traced(blocks.dynamics.weights):
        _check_stationary(get_stationary_weights(blocks), states)
    return blocks


def check_data(y: AnyArray, inputs: AnyArray | None, batch_indices: AnyArray | None = None) -> None:
    """Raise if `y` has an infinite value, or `inputs` one that is not finite."""
    if not is_traced(y):
        y = np.asarray(y)
        expectation = f"expected a finite {y.dtype} value, or NaN if it is missing"
        raise_if_any("y", np.isinf(y), expectation, y, batch_indices)
    if inputs is not None and not is_traced(inputs):
        inputs = np.asarray(inputs)
        expectation = "expected a finite value: only y may have missing values"
        raise_if_any("inputs", ~np.isfinite(inputs), expectation, inputs, batch_indices)


def check_values(
    model: Model,
    problems: Iterable[Problem],
    method: Method | None,
    is_for_fit: bool = False,
    is_continued: bool = False,
) -> None:
    """Raise if a concrete value in the model or the data is invalid, or does not suit `method`."""
    blocks = check_model(model, is_continued)
    for problem in problems:
        check_data(problem.y, problem.inputs, problem.index)
        _check_support(get_abstract_blocks(model), problem)
    if blocks is not None and method is not None:
        _check_densities(blocks, method, is_for_fit)


def check_functions(model: Model, problems: Iterable[Problem], is_all_nan: bool) -> None:
    """Attribute a NaN result to the model's functions, given that all values are valid.

    A function that fails on only some sequences raises nothing, so the others keep their results.
    """
    blocks = get_abstract_blocks(model)
    if not blocks.has_functions or _find_missing_estimates(model).any():
        return
    masks = (np.isnan(np.asarray(problem.y)) for problem in problems)
    is_partial = ((is_missing.any(-1) & ~is_missing.all(-1)).any() for is_missing in masks)
    if isinstance(blocks.emission, Density) and any(is_partial):
        raise ValueError(
            "The likelihood is NaN. Some steps of y lack only some channels, for which "
            "emission.log_prob must return one term per channel; or a function returned NaN."
        )
    if is_all_nan:
        raise ValueError(
            "The result is NaN although every value is valid, so a function of the model returned "
            "NaN or overflowed. Outside its support a log_prob should return -inf."
        )


def raise_if_diffuse(model: Model) -> None:
    """Attribute a NaN result to an undetermined diffuse state, the only cause that remains."""
    if (count := count_diffuse_states(model)) and not _find_missing_estimates(model).any():
        raise ValueError(
            f"The data do not determine the Diffuse initial state, of size {count}: "
            "y has fewer observed values than that"
        )


def check_learnable(model: Model) -> None:
    """Raise unless a parameter is free, and each free covariance block is uncorrelated."""
    masks = {path: model.free_entries(path) for path in model.fields()}
    if not any(mask.any() for mask in masks.values()):
        raise ValueError("Every field of the model is fixed, so there is nothing to learn")
    for path, cov in model.get_arrays().items():
        if (
            model.is_covariance(path)
            and isinstance(model.get_constraint(path), Free)
            and not _is_vector(model, path)
            and masks[path].any()
            and not is_traced(cov)
        ):
            is_coupled = find_adjacent_fixed_entries(masks[path]) & (np.asarray(cov) != 0)
            expectation = "expected 0, because it is fixed and in a row or column of a free block"
            raise_if_any(path, is_coupled, expectation, np.asarray(cov))


def check_function_parameter_count(model: Model) -> None:
    """Raise if the model's functions have more free parameters than the learners can handle."""
    paths = [path for path in model.fields() if parse_path(path).is_function_operand]
    count = sum(model.free_entries(path).sum() for path in paths)
    if isinstance(model, Composite) and count > MAX_FUNCTION_PARAMETERS:
        raise ValueError(
            f"The model's functions have {count} free parameters; a fit takes up to "
            f"{MAX_FUNCTION_PARAMETERS}. Use unconstrained(model) and a training loop of your own."
        )
