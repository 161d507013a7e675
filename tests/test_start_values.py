"""A fit from `initialize` must reach at least the likelihood of the generating model."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from examples import assert_close, create_random_model, stack_pytrees

import jaxlds as jl


def simulate_with_missing_values(models, steps, seed=0):
    rng, k = np.random.default_rng(seed), models.sizes().inputs
    inputs = None if k is None else 2 + rng.normal(size=(*models.stack, steps, k))
    ys = np.array(jl.simulate(jax.random.key(seed), models, steps, inputs=inputs)[1])
    return np.where(rng.random(ys.shape) < 0.1, np.nan, ys), inputs


@pytest.mark.parametrize(("n", "m", "k"), [(2, 1, 0), (3, 2, 2), (2, 10, 0)])
def test_each_fit_reaches_the_generating_likelihood(n, m, k):
    models = [
        create_random_model(np.random.default_rng(seed), n, m, k, diagonal=m > 5)
        for seed in range(16)
    ]
    # At the mean of the inputs, so that the fitted family contains the generating model.
    initial = jl.StationaryAt(inputs=np.full(k, 2.0)) if k else jl.Stationary()
    truth = stack_pytrees([jl.LDS(initial, model.dynamics, model.emission) for model in models])
    ys, inputs = simulate_with_missing_values(truth, 300)
    initial_model = jl.initialize(ys, state_dim=n, inputs=inputs, diagonal=m > 5, each=True)
    fit = jl.fit_each(initial_model, ys, inputs=inputs, max_steps=100)
    assert (fit.log_likelihood >= jl.log_likelihood(truth, ys, inputs=inputs)).all()


def test_pooled_fit_of_ragged_sequences_reaches_the_generating_likelihood():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        truth = create_random_model(rng)
        ys, inputs = simulate_with_missing_values(stack_pytrees([truth] * 40), 25, seed)
        lengths = [25, *rng.integers(3, 25, 39)]
        ys, inputs = ([x[:t] for x, t in zip(xs, lengths, strict=True)] for xs in (ys, inputs))
        fit = jl.fit(jl.initialize(ys, 3, inputs=inputs), ys, inputs=inputs, max_steps=100)
        assert fit.log_likelihood >= jl.log_likelihood(truth, ys, inputs=inputs).sum()


def test_initial_model_is_equivariant_to_channel_units():
    y = np.random.default_rng(0).normal(size=(200, 2)).cumsum(0)
    units = np.array([1e-6, 1e9])
    unscaled, scaled = jl.initialize(y, 2), jl.initialize(y * units, 2)
    assert_close(
        jl.log_likelihood(scaled, y * units) + 200 * np.log(units).sum(),
        jl.log_likelihood(unscaled, y),
    )


def test_degenerate_data_give_a_valid_model():
    rng = np.random.default_rng(0)
    for y in (
        np.ones((200, 2)),
        np.c_[rng.normal(size=200), np.full(200, np.nan)],
        np.r_[np.eye(2), np.full((198, 2), np.nan)],
    ):
        assert np.isfinite(jl.log_likelihood(jl.initialize(y, 2), y))
    with pytest.raises(ValueError, match="state_dim is 0"):
        jl.initialize(y, 0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda y: jl.initialize(y, 2))(y)


@hypothesis.settings(max_examples=3)
@hypothesis.given(st.floats(1e-3, 1e3), st.floats(-1e4, 1e4))
def test_initial_model_is_invariant_to_input_units(scale, offset):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(6, 20, 2))
    y = rng.normal(size=(6, 20, 1)).cumsum(1) + inputs[..., :1]
    for options in ({"state_dim": 1}, {"state_dim": 2}, {"regimes": 2}):
        likelihoods = [
            jl.log_likelihood(jl.initialize(y, inputs=u, **options), y, inputs=u)
            for u in (inputs, inputs * [scale, -2] + offset)
        ]
        assert_close(*likelihoods, 1e-6)


def test_few_sequences_give_a_stationary_state_at_the_mean_input():
    y, inputs = (
        x[0]
        for x in simulate_with_missing_values(
            stack_pytrees([create_random_model(np.random.default_rng(0), n=2)]), 150
        )
    )
    initial_model = jl.initialize(y, 2, inputs=inputs + 2000)
    centred = inputs - inputs.mean(0)
    centred_model = jl.initialize(y, 2, inputs=centred)
    stationary_model = jl.LDS(jl.Stationary(), centred_model.dynamics, centred_model.emission)
    expected = jl.log_likelihood(stationary_model, y, inputs=centred)
    for method in (jl.Kalman(), jl.Extended()):
        assert_close(
            jl.log_likelihood(initial_model, y, inputs=inputs + 2000, method=method), expected
        )
