"""Ill-conditioned models against 60-digit references."""

import contextlib
import dataclasses
import functools

import hard_cases
import jax
import numpy as np
import pytest
import scipy.linalg
from examples import cast_pytree
from forms import force_update_form

import jaxlds as jl
from jaxlds.inference.kalman.system import UpdateForm

CASE_ATTRIBUTES = {
    "initial.mean": "m0",
    "initial.cov": "P0",
    "dynamics.weights": "A",
    "dynamics.cov": "Q",
    "emission.weights": "C",
    "emission.cov": "R",
}
# For each dtype: the tolerance of the values, and that of the gradient.
TOLERANCES = {np.float64: (1e-8, 1e-4), np.float32: (0.05, 0.05)}


def to_model(case):
    return jl.LDS(
        jl.Gaussian(case.m0, case.P0), jl.Linear(case.A, case.Q), jl.Linear(case.C, case.R)
    )


@functools.cache
def compute_references(name, seed):
    case = hard_cases.CASES[name](seed)
    derivatives = dict(
        zip(
            CASE_ATTRIBUTES,
            hard_cases.compute_scale_derivatives(case, list(CASE_ATTRIBUTES.values())),
            strict=True,
        )
    )
    return case, hard_cases.compute_reference(case), derivatives


def append_unobserved_block(case):
    """Append an independent state and its channel, which is never observed."""
    names = "A", "sqrt_Q", "C", "sqrt_R", "sqrt_P0"
    matrices = {name: scipy.linalg.block_diag(getattr(case, name), 0.5) for name in names}
    y = np.pad(case.y, ((0, 0), (0, 1)), constant_values=np.nan)
    return dataclasses.replace(case, m0=np.append(case.m0, 0), y=y, **matrices)


def assert_is_accurate(name, seed, smooth, differentiate, share_shapes=False):
    """With `share_shapes`, cases with a 1 x 3 `C` reuse the programs of those with a 2 x 4 one."""
    case, reference, derivatives = compute_references(name, seed)
    n = len(case.A)
    padded = append_unobserved_block(case) if share_shapes and case.C.shape == (1, 3) else case
    for dtype, (value_tolerance, gradient_tolerance) in TOLERANCES.items():
        model, y = cast_pytree((to_model(padded), padded.y), dtype)
        result = jax.device_get(smooth(model, y))
        assert result.mean.dtype == dtype
        mean, cov = result.mean[:, :n], result.cov[:, :n, :n]
        errors = hard_cases.compute_errors(case, reference, result.log_likelihood, mean, cov)
        assert np.max(errors) <= value_tolerance, (name, dtype, errors)
        gradient = cast_pytree(differentiate(model, y), float).fields()
        for path, expected in derivatives.items():
            error = abs(np.sum(gradient[path] * model.fields()[path]) - expected) / max(
                1, abs(expected)
            )
            assert error <= gradient_tolerance, (name, dtype, path)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", hard_cases.CASES)
@pytest.mark.optimised
def test_hard_case(name, seed):
    assert_is_accurate(name, seed, jl.smooth, jax.grad(jl.log_likelihood))


@pytest.mark.parametrize("form", [*UpdateForm, None], ids=["sequential", "joint", "parallel"])
def test_hard_cases_in_every_form(form):
    method = jl.Kalman(parallel=form is None)
    smooth = jax.jit(functools.partial(jl.smooth, method=method))
    differentiate = jax.jit(jax.grad(functools.partial(jl.log_likelihood, method=method)))
    with force_update_form(form) if form else contextlib.nullcontext():
        for name in hard_cases.CASES:
            assert_is_accurate(name, 0, smooth, differentiate, share_shapes=True)


@pytest.mark.optimised
def test_smoother_derivatives_are_accurate_under_a_vague_prior():
    """Scaling every covariance scales the smoothed covariances equally, and changes no mean."""
    case = hard_cases.create_constant_acceleration_case(0)
    for dtype, (tolerance, _) in TOLERANCES.items():
        model, y = cast_pytree((to_model(case), case.y), dtype)
        tangent = model.replace({p: 0 * x for p, x in model.fields().items() if "cov" not in p})
        result, derivative = jax.jvp(lambda model, y=y: jl.smooth(model, y), (model,), (tangent,))
        variance = np.diagonal(result.cov, axis1=1, axis2=2)
        assert np.max(abs(derivative.mean) / np.sqrt(variance)) <= tolerance
        assert (
            np.max(abs(np.diagonal(derivative.cov, axis1=1, axis2=2) / variance - 1)) <= tolerance
        )
