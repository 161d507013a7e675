"""Traced values that a function closes over stay exact, and every type of key is accepted."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from examples import assert_close, cast_pytree, create_local_level
from hypothesis import example, given
from hypothesis import strategies as st

import jaxlds as jl

Y = np.array([[0.5], [1.5], [np.nan], [1.0]], np.float32)
INTEGER_DTYPES = (np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64)


def compute_checksum(values):
    """Return a number in [0, 16) that depends on the lowest and highest bits of each value."""
    integers, flag, time, phase, keys = values
    terms = [(x % 7 + x // (np.iinfo(x.dtype).max // 3)).astype(np.float32) for x in integers]
    terms += [flag.astype(np.float32), time % 1 * 8, phase.real, phase.imag]
    terms += [jax.random.key_data(key) % 5 for key in keys]
    return sum(jnp.sum(x).astype(np.float32) for x in terms) % 16


@jax.jit
def compute_likelihood_and_gradient(values):
    """Differentiate in float32, with respect to `factor`, which the emission also closes over."""

    def compute_likelihood(factor):
        level = cast_pytree(create_local_level(), np.float32)
        emission = jl.Nonlinear(lambda z: z + factor * compute_checksum(values), level.emission.cov)
        model = jl.SSM(level.initial, level.dynamics, emission)
        return jl.log_likelihood(model, Y, method=jl.Extended())

    return jax.value_and_grad(compute_likelihood)(np.float32(1))


@given(bits=st.integers(0, 2**64 - 1))
@example(bits=2**64 - 1)
@example(bits=2**63)
@example(bits=1_700_000_063)
def test_closed_over_values_are_exact(bits):
    integers = [np.array(bits, np.uint64).astype(dtype) for dtype in INTEGER_DTYPES]
    seed = bits % 2**32
    keys = [jax.random.PRNGKey(seed), jax.random.key(seed), jax.random.key(seed, impl="rbg")]
    values = (
        integers,
        np.array(bits % 2 == 0),
        np.array(1.7e9 + bits % 8 / 8),
        np.array(1 + 2j),
        keys,
    )
    shift = float(jax.jit(compute_checksum)(values))
    low, middle, high = (
        oracle.log_likelihood(create_local_level(), Y - factor * shift)
        for factor in (0.0, 1.0, 2.0)
    )
    assert_close(compute_likelihood_and_gradient(values), (middle, (high - low) / 2), 1e-5, scale=1)


NORMAL_DENSITY = jl.Density(
    lambda y, z: -((y - z) ** 2) / 2, lambda key, z: z + jax.random.normal(key, z.shape)
)


@pytest.mark.parametrize(
    "emission", [NORMAL_DENSITY, jl.Poisson([4.0])], ids=["Density", "Poisson"]
)
def test_simulate_accepts_every_type_of_key(emission):
    model = jl.SSM(jl.Gaussian([0.0], [0.0]), jl.Linear([[0.0]], [0.0]), emission)
    mean, variance = (4, 4) if isinstance(emission, jl.Poisson) else (0, 1)
    for key in (jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")):
        y = np.asarray(jl.simulate(key, model, 2000)[1])
        assert_close((y.mean(), y.var()), (mean, variance), 0.08, scale=1)
