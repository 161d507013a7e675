"""Invariances of linear-Gaussian inference under users' defaults: float32, with x64 off."""

import jax
import numpy as np
import oracle
import pytest
from differences import compute_central_difference, compute_inner_product, create_random_tangent
from examples import assert_close, cast_pytree, create_random_model, index_batch
from hypothesis import given
from hypothesis import strategies as st

import jaxlds as jl

STEPS, PADDED_STEPS = 9, 12
SEEDS = st.integers(0, 2**16)


@pytest.fixture(autouse=True)
def use_default_precision():
    with jax.enable_x64(False):
        yield


def create_case(seed, n=2, m=2):
    rng = np.random.default_rng(seed)
    y = 2 * rng.normal(size=(STEPS, m))
    y[1:][rng.random((STEPS - 1, m)) < 0.2] = np.nan
    return create_random_model(rng, n, m, k=2, diagonal=True), y, rng.normal(size=(STEPS, 2))


@given(
    seed=SEEDS,
    exponents=st.lists(st.integers(-8, 8), min_size=6, max_size=6),
    shift=st.sampled_from([0, 1, -300]),
    channel_order=st.permutations([0, 1]),
    input_order=st.permutations([0, 1]),
    length=st.integers(1, STEPS),
)
def test_smoother_is_invariant_to_units_shifts_column_order_and_padding(
    seed, exponents, shift, channel_order, input_order, length
):
    model, y, inputs = create_case(seed)
    expected = oracle.smooth(model, y[:length], inputs)
    state_units, channel_units, input_units = 10.0 ** np.reshape(exponents, (3, 2))

    def convert_block(block, units, order, offset):
        input_weights = units[:, None] * block.input_weights
        return jl.Linear(
            (units[:, None] * block.weights / state_units)[order],
            (units**2 * block.cov)[order],
            (units * (block.bias + offset) - shift * input_weights.sum(1))[order],
            (input_weights / input_units)[order][:, input_order],
        )

    converted = jl.LDS(
        jl.Gaussian(state_units * model.initial.mean, state_units**2 * model.initial.cov),
        convert_block(model.dynamics, state_units, [0, 1], 0),
        convert_block(model.emission, channel_units, channel_order, shift),
    )
    padding = ((0, PADDED_STEPS - length), (0, 0))
    converted_y = np.pad(channel_units * (y[:length] + shift), padding, constant_values=np.nan)
    converted_inputs = np.pad(input_units * (inputs[:length] + shift), padding)
    result = jl.smooth(
        converted, converted_y[:, channel_order], inputs=converted_inputs[:, input_order]
    )
    result = jax.device_get(result)
    assert result.mean.dtype == np.float32
    log_jacobian = (~np.isnan(y[:length])).sum(0) @ np.log(channel_units)
    assert_close(result.mean[:length] / state_units, expected.mean, 1e-3, scale=1)
    assert_close(result.cov[:length] / np.outer(state_units, state_units), expected.cov, 1e-4)
    assert_close(result.log_likelihood + log_jacobian, expected.log_likelihood, 1e-3, scale=1)


# A kernel takes 1, 8, 32 or 64 sequences at a time, and overlaps its last block beyond that.
@pytest.mark.parametrize(
    ("sequence_count", "paths"),
    [
        (3, ["initial.mean", "emission.input_weights"]),
        (4, ["dynamics.weights"]),
        (8, ["initial.cov", "dynamics.bias"]),
        (9, ["emission.weights", "dynamics.cov"]),
        (64, ["emission.cov", "dynamics.input_weights"]),
        (65, ["emission.bias"]),
    ],
)
def test_gradient_in_a_subset_of_the_fields(sequence_count, paths):
    @jax.jit
    @jax.grad
    def compute_gradient(fields, model, ys, inputs, weights):
        return weights @ jl.log_likelihood(model.replace(fields), ys, inputs=inputs)

    @given(seed=SEEDS, index=st.integers(0, sequence_count - 1))
    def check_direction(seed, index):
        model, y, inputs = create_case(seed, m=1)
        rng = np.random.default_rng(seed)
        ys = y + rng.normal(size=(sequence_count, *y.shape))
        fields, tangent = (
            {path: x.fields()[path] for path in paths}
            for x in (model, create_random_tangent(model, rng))
        )
        arguments = cast_pytree(
            (fields, model, ys, inputs, np.eye(sequence_count)[index]), np.float32
        )
        expected = compute_central_difference(
            lambda x: oracle.log_likelihood(model.replace(x), index_batch(ys, index), inputs),
            (fields,),
            (tangent,),
        )
        assert_close(
            compute_inner_product(compute_gradient(*arguments), tangent), expected, 1e-3, scale=1
        )

    check_direction()


@pytest.mark.optimised
def test_step_counters_are_exact_beyond_the_integer_range_of_float32():
    """Past 2 ** 24, subtracting 1 from a float32 count no longer changes it."""
    y = np.random.default_rng(0).standard_normal(2**24 + 7, np.float32)
    y[-3:] = np.nan
    model = jl.LDS(jl.Gaussian([0.0], [1.0]), jl.Linear([[1.0]], [1.0]), jl.Linear([[1.0]], [1.0]))
    result = jl.smooth(model, y)
    expected = oracle.smooth(model, y[-40:, None].astype(float))
    assert_close((result.mean[-9:], result.cov[-9:]), (expected.mean[-9:], expected.cov[-9:]), 1e-5)
