"""Detect data whose noise is too small for float32 to resolve at their level.

The error of a result depends on the ratio of the noise to `eps * level`, float32's spacing. Every
float32 call runs `screen_sequences`, one reduction over the data. The full test runs only if that
flags a sequence.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxlds import backend
from jaxlds.inference.problem import Problem, is_traced
from jaxlds.models.blocks import Gaussian, Linear, Mixture, Nonlinear, is_wrapped, unwrap_field
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import build_blocks, get_abstract_blocks
from jaxlds.models.model import Model, cache_by_structure
from jaxlds.models.parametric import Parametric
from jaxlds.models.paths import parse_path
from jaxlds.optimize.result import Fit
from jaxlds.optimize.status import Status
from jaxlds.results import Stream
from jaxlds.typing import Array, BoolScalar, PyTree, Tree

EPS = float(np.finfo(np.float32).eps)
MIN_NOISE = 16  # The minimum standard deviation of the noise, in units of eps * level.
_MAX_WINDOW = 16  # A filter that averages over many steps accumulates their rounding errors.
_MAX_UNRESOLVED_FRACTION = 0.1  # Of a channel's observations, so that outliers do not count.
_PROPAGATION_STEPS = 3  # Process noise reaches y within this many steps in a trend of that order.
_compile = functools.partial(backend.jit, subject="the check of precision")


class NoiseModel(NamedTuple):
    """The orders of magnitude in the observation equation of one sequence."""

    observation_variance: Float[Array, "m"]
    total_variance: Float[Array, "m"]  # With the process noise that reaches each channel.
    window: Float[Array, "m"]  # Roughly the number of steps that the filter averages over.
    squared_loadings: Float[Array, "m n"]
    input_gains: Float[Array, "m k"] | None  # The magnitude of each input's effect on each channel.
    offset: Float[
        Array, "m"
    ]  # The magnitude of terms that cancel in y, such as a sensor's position.


class Resolution(NamedTuple):
    """The outcome of the full test for each channel."""

    is_unresolved: Bool[Array, "*batch m"]
    noise: Float[Array, "*batch m"]  # A standard deviation.
    required_noise: Float[Array, "*batch m"]
    data_level: Float[Array, "*batch m"]
    level: Float[Array, "*batch m"]  # Of the largest term in the channel's equation.


@cache_by_structure
def has_gaussian_noise(model: Model) -> bool:
    return isinstance(get_abstract_blocks(model).emission, Gaussian | Linear | Mixture | Nonlinear)


def is_guarded(problem: Problem) -> bool:
    """Test whether `problem` has float32 data and a model whose noise level is known."""
    y = problem.y
    return y.dtype == np.float32 and y.shape[-2] > 0 and has_gaussian_noise(problem.model)


def _get_magnitude(x: Array, rank: int) -> Array:
    """Get the largest absolute value over all axes before the last `rank`, ignoring NaN."""
    return jnp.where(jnp.isnan(x), 0, abs(x)).max(tuple(range(x.ndim - rank)))


def _get_variances(blocks: Composite, block: str) -> Float[Array, "rows"] | None:
    """Get the largest variances of a block over its steps, regimes and components."""
    path = f"{blocks.get_mixture_path(block) or block}.cov"
    if (cov := blocks.get_arrays().get(path)) is None:
        return None
    is_matrix = len(blocks.get_shape(path)) - len(blocks.get_regime_shape(path)) == 2
    return _get_magnitude(jnp.diagonal(cov, 0, -2, -1) if is_matrix else cov, 1)


def _estimate_offset(
    blocks: Composite, inputs: Float[Array, "T k"] | None
) -> Float[Array, "m"] | float:
    """Estimate the emission's bias, or its sensitivity to a relative change of the initial mean."""
    emission, arrays = blocks.emission, blocks.get_arrays()
    if "emission.bias" in arrays:
        return _get_magnitude(arrays["emission.bias"], 1)
    if not isinstance(emission, Nonlinear) or "initial.mean" not in arrays:
        return 0.0

    # The first step, regime and component represent all.
    def take_first(field: PyTree) -> Array:
        array, is_per_step, is_per_regime = unwrap_field(field)
        return array[(0,) * (is_per_step + is_per_regime)]

    params = jax.tree.map(take_first, emission.params, is_leaf=is_wrapped)
    mean = arrays["initial.mean"].reshape(-1, arrays["initial.mean"].shape[-1])[0]
    leading, trailing = [params] * (params is not None), [] if inputs is None else [inputs[0]]
    jacobian = jax.jacfwd(
        lambda z: jnp.ravel(jnp.asarray(emission.fn(*leading, z, *trailing), z.dtype))
    )(mean)
    return jnp.where(jnp.isfinite(jacobian), abs(jacobian * mean[None]), 0).sum(1)


def _estimate_noise(problem: Problem) -> NoiseModel:
    """Estimate the noise of one sequence. Only its magnitude matters, so ignore correlations."""
    model, inputs = problem.model, problem.inputs
    blocks = build_blocks(model)
    matrices = {
        path: _get_magnitude(x, 2)
        for path, x in blocks.get_arrays().items()
        if parse_path(path).name in ("weights", "input_weights")
    }
    variance = _get_variances(blocks, "emission")
    assert variance is not None
    total, window = variance, jnp.ones_like(variance)
    gains, loadings = matrices.get("emission.input_weights"), window[:, None]
    if blocks.has_state and isinstance(blocks.emission, Linear):
        loadings = matrices["emission.weights"]
        if (input_weights := matrices.get("dynamics.input_weights")) is not None:
            gains = (loadings[..., None] * input_weights[None]).sum(1) + (
                0 if gains is None else gains
            )
        for state, column in model.structure.regressors if isinstance(model, Parametric) else ():
            assert inputs is not None
            loadings = loadings.at[:, state].set(_get_magnitude(inputs[:, column], 0))
        if (term := _get_variances(blocks, "dynamics")) is not None:
            accumulated, weights = term, matrices.get("dynamics.weights")
            for _ in range(min(len(term), _PROPAGATION_STEPS) - 1 if weights is not None else 0):
                term = (weights**2 * term[None]).sum(1)  # type: ignore[operator]
                accumulated = accumulated + term
            process = (loadings**2 * accumulated[None]).sum(1)
            total = variance + process
            # Exact for a smooth trend, where rounding errors are the most systematic.
            ratio = jnp.where(process > 0, total / process, jnp.inf)
            window = jnp.minimum(jnp.sqrt(jnp.sqrt(ratio)), _MAX_WINDOW)
    return NoiseModel(
        variance,
        total,
        window,
        loadings**2,
        gains,
        jnp.zeros_like(variance) + _estimate_offset(blocks, inputs),
    )


def _get_level(
    y: Float[Array, "T m"], inputs: Float[Array, "rows k"] | None, noise: NoiseModel
) -> Float[Array, "T m"]:
    """Get the largest term in the equation of each observation."""
    level = jnp.maximum(abs(y), noise.offset[None])
    if inputs is None or noise.input_gains is None:
        return level
    return jnp.maximum(level, (abs(inputs[: len(y), None]) * noise.input_gains[None]).sum(-1))


def _is_below_resolution(variance: Array, level: Array) -> Array:
    """Compare the noise with the spacing of float32 at `level`. A variance of zero is exact."""
    return (variance > 0) & (jnp.sqrt(variance) < MIN_NOISE * EPS * level)


def _bound_columns(x: Float[Array, "T columns"]) -> Float[Array, "1 columns"]:
    """Bound the magnitude of each column. A few columns are reduced much faster together."""
    bound = _get_magnitude(x, 1) if x.shape[1] >= 8 else _get_magnitude(x.ravel(), 0)
    return jnp.broadcast_to(bound, (1, x.shape[1]))


def _screen_sequence(problem: Problem, noise: NoiseModel) -> BoolScalar:
    y, inputs = jax.tree.map(_bound_columns, (problem.y, problem.inputs))
    level = _get_level(y, inputs, noise)[0]
    is_candidate = _is_below_resolution(noise.total_variance, level * noise.window).any()
    if len(level) == 1:
        return is_candidate
    return is_candidate | (_is_below_resolution(noise.observation_variance, level).sum() > 1)


def _is_deterministic(
    y: Float[Array, "T m"], noise: Float[Array, "m"], level: Float[Array, "m"]
) -> Bool[Array, "m"]:
    """Test whether `noise` is only the rounding error that a fit leaves on an exact pattern.

    A line or a sine wave has no dominant offset, and its second differences are either rounding
    error or far above that noise. On a constant, a variance without a floor tends to zero.
    """
    data_range = jnp.nanmax(y, 0) - jnp.nanmin(y, 0)
    scaled = y / level[None]
    roughness, size = (jnp.sqrt(jnp.nanmean(x**2, 0)) for x in (jnp.diff(scaled, 2, 0), scaled))
    shows_noise = (roughness > 1.5 * EPS * size) & (roughness < 5 * noise / level)
    is_pattern = (data_range > level / 100) & ~shows_noise & (noise > EPS * level / 4)
    return is_pattern | ((data_range == 0) & (noise < 1e-13 * level))


def _evaluate_sequence(problem: Problem, noise: NoiseModel) -> Resolution:
    y = problem.y
    levels = _get_level(y, problem.inputs, noise)
    level, observed_count = _get_magnitude(levels, 1), (~jnp.isnan(y)).sum(0, dtype=y.dtype)

    def exceeds_fraction(variance: Array, levels: Array) -> Array:
        count = _is_below_resolution(variance[None], levels).sum(0, dtype=y.dtype)
        return count > _MAX_UNRESOLVED_FRACTION * observed_count

    # If precise channels outnumber the states that they measure, their differences hold no
    # process noise.
    is_precise = exceeds_fraction(noise.observation_variance, levels)
    state_count = ((noise.squared_loadings > 0) & is_precise[:, None]).any(0).sum()
    is_redundant = is_precise & (is_precise.sum() > jnp.maximum(state_count, 1))
    variance = jnp.where(is_redundant, noise.observation_variance, noise.total_variance)
    deviation = jnp.sqrt(variance)
    is_unresolved = exceeds_fraction(variance, levels * noise.window[None])
    is_unresolved &= ~_is_deterministic(y, deviation, level)
    required = MIN_NOISE * EPS * level * noise.window
    return Resolution(is_unresolved, deviation, required, _get_magnitude(y, 1), level)


def _map_test(test: Callable[[Problem, NoiseModel], Tree], problem: Problem) -> Tree:
    """Run `test` as a kernel, so that it copies y only for the sequences in progress."""
    return problem.map(
        functools.partial(backend.call_kernel, lambda x: test(x, _estimate_noise(x)))
    )


@_compile
def screen_sequences(problem: Problem) -> Bool[Array, "*batch"]:
    """Flag the sequences that may be unresolved. The others certainly are resolved."""
    return _map_test(_screen_sequence, problem)


@_compile
def _evaluate_batch(problem: Problem) -> Resolution:
    return _map_test(_evaluate_sequence, problem)


@_compile
def find_unresolved(problem: Problem) -> Bool[Array, "*batch"]:
    """Flag the unresolved sequences, with the screen and the full test in one traced function."""

    def test_sequence(sequence: Problem, noise: NoiseModel) -> BoolScalar:
        is_candidate = _screen_sequence(sequence, noise)
        return lax.cond(
            backend.any_in_group(is_candidate),
            lambda: is_candidate & _evaluate_sequence(sequence, noise).is_unresolved.any(),
            lambda: is_candidate,
        )

    return _map_test(test_sequence, lax.stop_gradient(problem))


def raise_if_unresolved(problems: Iterable[Problem], is_fitted: bool = False) -> None:
    """Raise an error that names the first unresolved channel, if there is one."""
    for problem in problems:
        resolution = jax.device_get(_evaluate_batch(problem))
        if not resolution.is_unresolved.any():
            continue
        *sequence, channel = index = np.argwhere(resolution.is_unresolved)[0].tolist()
        _, noise, required, data_level, level = (x[tuple(index)] for x in resolution)
        sequence = sequence if problem.index is None else problem.index[sequence].tolist()
        subject, advice = f"Channel {channel} of y{sequence or ''}", "Subtract an offset from y"
        if level > 2 * data_level:
            subject, advice = f"A term in {subject.lower()}", "Centre the inputs or the states"
        raise ValueError(
            f"{subject} reaches {level:.3g}, where float32 cannot resolve the "
            f"{'fitted ' * is_fitted}model's noise: its standard deviation is {noise:.2g}, and "
            f"must be at least {required:.2g}. {advice} before any conversion to "
            "float32, or enable jax_enable_x64 and pass float64 data"
        )


def mask_result(result: Tree, is_unresolved: Bool[Array, "*batch"]) -> Tree:
    """Set the results of unresolved sequences and their derivatives to NaN, and regimes to -1."""

    def mask_leaf(x: Array) -> Array:
        flags = is_unresolved.reshape(is_unresolved.shape + (1,) * (x.ndim - is_unresolved.ndim))
        if jnp.issubdtype(x.dtype, jnp.floating):
            return x * jnp.where(flags, jnp.asarray(jnp.nan, x.dtype), jnp.ones((), x.dtype))
        is_path = jnp.issubdtype(x.dtype, jnp.signedinteger) and not isinstance(result, Stream)
        return jnp.where(flags, -1, x) if is_path else x

    return jax.tree.map(mask_leaf, result)


@_compile
def _mask_fit(fit: Fit, problems: list[Problem]) -> Fit:
    flags = [find_unresolved(problem) for problem in problems]
    is_unresolved = flags[0] if fit.model.stack else jnp.stack([x.any() for x in flags]).any()
    model, log_likelihood = mask_result((fit.model, fit.log_likelihood), is_unresolved)
    status_code = jnp.where(is_unresolved, int(Status.FAILED), fit.status_code)
    return dataclasses.replace(
        fit, model=model, log_likelihood=log_likelihood, status_code=status_code
    )


def guard_fit(fit: Fit, problems: list[Problem]) -> Fit:
    """Test the fitted model, since the initial parameters say little about the data's noise."""
    if not is_guarded(problems[0]):
        return fit
    problems = [dataclasses.replace(problem, model=fit.model) for problem in problems]
    if is_traced(problems):
        return _mask_fit(fit, problems)
    if not np.any(fit.status == Status.INTERRUPTED):
        raise_if_unresolved(
            (x for x in problems if np.asarray(screen_sequences(x)).any()), is_fitted=True
        )
    return fit
