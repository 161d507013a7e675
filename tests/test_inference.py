"""Every inference function against dense conditioning."""

import jax
import numpy as np
import oracle
import pytest
from examples import (
    KINDS,
    STEPS,
    assert_close,
    create_example,
    create_local_level,
    create_random_model,
    index_batch,
    stack_pytrees,
)

import jaxlds as jl

FUNCTION_NAMES = ["log_likelihood", "filter", "predict", "smooth"]


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
@pytest.mark.parametrize("kind", KINDS)
def test_inference_matches_the_joint_gaussian(kind, function_name):
    for seed in range(4):
        model, y, inputs = create_example(kind, seed)
        assert_close(
            getattr(jl, function_name)(model, y, inputs=inputs),
            getattr(oracle, function_name)(model, y, inputs),
            1e-8,
        )


@pytest.mark.parametrize("kind", KINDS)
def test_forecast_matches_the_joint_gaussian(kind):
    model, y, inputs = create_example(kind)
    assert_close(
        jl.forecast(model, y[:4], 3, inputs=inputs), oracle.forecast(model, y[:4], 3, inputs)
    )


def assert_sample_moments_match(samples, mean, cov):
    """Every mean and covariance within five standard errors."""
    samples, variance = np.reshape(samples, (len(samples), -1)), np.maximum(np.diag(cov), 0)
    assert (abs(samples.mean(0) - mean) <= 5 * np.sqrt(variance / len(samples)) + 1e-7).all()
    standard_error = np.sqrt((np.outer(variance, variance) + cov**2) / len(samples))
    assert (abs(np.cov(samples.T) - cov) <= 5 * standard_error + 1e-7).all()


@pytest.mark.parametrize("kind", ["dense", "singular", "noiseless", "diagonal", "per step"])
def test_samples_have_the_joint_moments(kind):
    model, y, inputs = create_example(kind)
    joint, keys = (
        oracle.JointGaussian(model, STEPS, inputs),
        jax.random.split(jax.random.key(0), 20_000),
    )
    prior = jax.vmap(lambda key: jl.simulate(key, model, STEPS, inputs=inputs))(keys)
    assert_sample_moments_match(
        np.hstack([x.reshape(len(keys), -1) for x in prior]), joint.mean, joint.cov
    )
    samples = jax.vmap(lambda key: jl.sample_posterior(key, model, y, inputs=inputs))(keys)
    (mean, cov, _), size = joint.condition_on(y), joint.z.size
    assert_sample_moments_match(samples, mean[:size], cov[:size, :size])


@pytest.mark.parametrize("function_name", ["log_likelihood", "smooth"])
def test_batch_of_several_blocks_with_a_stack_or_one_model(function_name):
    models, ys, inputs = zip(*(create_example("dense", seed) for seed in range(70)), strict=True)
    stacked = getattr(jl, function_name)(
        stack_pytrees(models), np.array(ys), inputs=np.array(inputs)
    )
    shared = getattr(jl, function_name)(models[0], np.array(ys), inputs=inputs[0])
    for i in (0, 5, 63, 64, 69):
        assert_close(
            index_batch(stacked, i), getattr(oracle, function_name)(models[i], ys[i], inputs[i])
        )
        assert_close(
            index_batch(shared, i), getattr(oracle, function_name)(models[0], ys[i], inputs[0])
        )


def test_nested_vmap_over_models_and_data():
    models, ys, _ = zip(*(create_example("diagonal", seed) for seed in range(3)), strict=True)
    over_data = jax.vmap(jl.log_likelihood, (None, 1))
    table = jax.vmap(over_data, (0, None))(stack_pytrees(models), np.stack(ys[:2], 1))
    assert_close(table, np.array([[oracle.log_likelihood(m, y) for y in ys[:2]] for m in models]))


@pytest.mark.parametrize("function_name", FUNCTION_NAMES[1:])
def test_list_is_padded_with_nan(function_name):
    model, y, inputs = create_example()
    lengths = [3, STEPS, 1]
    result = getattr(jl, function_name)(
        model, [y[:t] for t in lengths], inputs=[inputs[:t] for t in lengths]
    )
    for i, t in enumerate(lengths):
        expected = jax.tree.map(
            lambda x, t=t: (
                np.concatenate([x, np.full((STEPS - t, *x.shape[1:]), np.nan)]) if x.ndim else x
            ),
            getattr(oracle, function_name)(model, y[:t], inputs[:t]),
        )
        assert_close(index_batch(result, i), expected, allow_nan=True)


@pytest.mark.parametrize("kind", ["dense", "per step"])
def test_forecast_of_a_list_starts_at_each_end(kind):
    models, ys, inputs = zip(*(create_example(kind, seed) for seed in range(3)), strict=True)
    lengths = [2, 5, 4]  # The last ends with a missing step, which still counts.
    ys = [y[:t] for y, t in zip(ys, lengths, strict=True)]
    inputs = [u[: t + 2] for u, t in zip(inputs, lengths, strict=True)]
    result = jl.forecast(stack_pytrees(models), ys, 2, inputs=inputs)
    for i in range(3):
        assert_close(index_batch(result, i), oracle.forecast(models[i], ys[i], 2, inputs[i]))


def test_batched_samples_are_independent_and_padded_with_nan():
    key, y = jax.random.key(0), np.ones(4)
    samples = jl.sample_posterior(key, create_local_level(), [y, y, y[:2]])
    assert (samples[0] != samples[1]).all()
    assert np.isnan(samples[..., 0]).sum(1).tolist() == [0, 0, 2]
    states, observations = jl.simulate(key, stack_pytrees([create_local_level()] * 2), 4)
    assert states.shape == observations.shape == (2, 4, 1)
    assert (observations[0] != observations[1]).all()


def test_entry_zero_of_per_step_dynamics_is_unused():
    model, y, inputs = create_example("per step")
    expected = oracle.smooth(model, y, inputs)
    for field in jax.tree.leaves(model.dynamics):
        field[0] = np.nan
    assert_close(jax.jit(lambda y: jl.smooth(model, y, inputs=inputs))(y), expected)


def test_per_step_diagonal_noise():
    model, y, _ = create_example("diagonal")
    scale = np.linspace(0.5, 2, STEPS)[:, None]
    model = model.replace(
        {p: jl.PerStep(scale * model.fields()[p]) for p in ("dynamics.cov", "emission.cov")}
    )
    assert_close(jl.smooth(model, y), oracle.smooth(model, y))


def test_repeated_noiseless_channel_is_redundant_or_has_zero_likelihood():
    model, y, _ = create_example("diagonal")
    row = model.emission.weights[0]
    model = model.replace(
        {"emission.weights": np.outer([1, 0.3, -0.7], row), "emission.cov": np.zeros(3)}
    )
    y = y[:, 1:2] * [1, 0.3, -0.7]
    assert_close(jl.smooth(model, y), oracle.smooth(model, y * [1, np.nan, np.nan]))
    y[2, 2] += 1
    assert jl.log_likelihood(model, y) == -np.inf


def test_a_known_state_stays_known_under_unstable_dynamics():
    model = create_local_level(q=0.0, p0=0.0).replace({"dynamics.weights": [[30.0]]})
    assert (jl.smooth(model, np.ones(400)).cov == 0).all()


def test_padding_cannot_overflow_into_the_results():
    model = create_local_level().replace({"dynamics.weights": [[30.0]]})
    y = np.concatenate([[1.0, 2.0, 3.0], np.full(397, np.nan)])
    differentiate = jax.value_and_grad(jl.log_likelihood)
    assert_close(differentiate(model, y), differentiate(model, y[:3]))
    assert_close(jl.smooth(model, y).cov[:3], oracle.smooth(model, y[:3, None]).cov)


def test_interval_is_central():
    result = jl.forecast(create_local_level(), np.array([2.0]), 1)
    half_width = 1.2815515655446004 * np.sqrt(2.5)
    assert_close(result.interval(0.8), (np.array([[1 - half_width]]), np.array([[1 + half_width]])))
    assert result.likelihood_kind == "exact"


def test_many_states():
    rng = np.random.default_rng(0)
    model, y = create_random_model(rng, n=40, m=3, k=0), rng.normal(size=(5, 3))
    assert_close(jl.smooth(model, y), oracle.smooth(model, y))
