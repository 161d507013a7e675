"""Autoregressive HMMs with missing lags, against enumeration of the regime paths."""

import enumeration
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
from differences import compute_central_difference, compute_inner_product, create_random_tangent
from examples import (
    PLAIN_EM,
    assert_close,
    assert_nondecreasing,
    cast_pytree,
    create_random_covariance,
)

import jaxlds as jl
from jaxlds import PerRegime
from jaxlds.inference.autoregressive import histories

STEP_COUNT, KEY = 7, jax.random.key(0)
CHAIN = jl.MarkovChain(np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]]))


def create_example(seed=0, missing=((2, 0), (3, 0), (3, 1))):
    """Return a model with 2 regimes, channels and lags, data with NaN at `missing`, and inputs."""
    # With the default `missing`, three consecutive time steps have a missing lag.
    rng = np.random.default_rng(seed)
    fields = (
        rng.normal(size=(2, 2, 4)) / 3,
        np.array([create_random_covariance(rng, 2) for _ in range(2)]),
    )
    fields += rng.normal(size=(2, 2)), rng.normal(size=(2, 2, 1))
    y = rng.normal(size=(STEP_COUNT, 2))
    for index in missing:
        y[index] = np.nan
    return jl.HMM(CHAIN, jl.Linear(*map(PerRegime, fields))), y, rng.normal(size=(STEP_COUNT, 1))


def mask_from_step(y, step):
    return np.where(np.arange(len(y))[:, None] < step, y, np.nan)


def compute_pair_probs(paths, weights):
    return enumeration.compute_regime_probs(2 * paths[:, :-1] + paths[:, 1:], weights).reshape(
        -1, 2, 2
    )


def predict_by_enumeration(model, y, inputs, rows):
    """Return the mean and 90% interval of `y[rows]`, which are missing."""
    paths, weights = enumeration.enumerate_hmm_paths(model, y, inputs)
    moments = [
        enumeration.condition_autoregression(model.emission, y, x, inputs)[1:] for x in paths
    ]
    means, variances = np.array(moments)[:, :, rows].swapaxes(0, 1)
    interval = enumeration.compute_mixture_interval(0.9, weights, means, variances)
    return np.tensordot(weights / weights.sum(), means, 1), interval


@hypothesis.given(st.integers(0, 1000), st.integers(2, 5), st.integers(0, 15))
def test_short_gaps_match_enumeration(seed, step, pattern):
    missing = [(step + i // 2, i % 2) for i in range(4) if pattern >> i & 1]
    model, y, inputs = create_example(seed, [(step, 0), *missing])
    paths, weights = enumeration.enumerate_hmm_paths(model, y, inputs)
    posterior = jl.smooth(model, y, inputs=inputs)
    assert posterior.likelihood_kind == "exact"
    assert_close(posterior.log_likelihood, np.log(weights.sum()))
    assert_close(posterior.probs, enumeration.compute_regime_probs(paths, weights))
    if not np.isnan(y[-1]).all():
        assert (jl.viterbi(model, y, inputs=inputs) == paths[weights.argmax()]).all()


def test_long_gaps_are_close_and_labelled_approximate():
    errors = []
    for seed in range(5):
        model, y, inputs = create_example(seed, [2, 3, 4, 5])
        paths, weights = enumeration.enumerate_hmm_paths(model, y, inputs)
        posterior = jl.smooth(model, y, inputs=inputs)
        assert posterior.likelihood_kind == "approximation" and posterior.approximate_steps == 1
        probs_error = abs(posterior.probs - enumeration.compute_regime_probs(paths, weights)).max()
        errors.append([abs(posterior.log_likelihood - np.log(weights.sum())), probs_error])
        # Identical regimes have one Gaussian over the lags, so moment matching is exact.
        identical_model = jl.HMM(CHAIN, jax.tree.map(lambda x: x[[0, 0]], model.emission))
        expected = enumeration.condition_autoregression(
            identical_model.emission, y, paths[0], inputs
        )[0]
        assert_close(jl.smooth(identical_model, y, inputs=inputs).log_likelihood, np.log(expected))
    assert (np.max(errors, 0) < [0.03, 0.05]).all()


def test_pairs_and_draws_match_enumeration():
    model, y, inputs = create_example()
    expected = compute_pair_probs(*enumeration.enumerate_hmm_paths(model, y, inputs))
    assert_close(jl.pair_probs(model, y, inputs=inputs), expected)
    keys = jax.random.split(KEY, 4000)
    draws = np.array(jax.vmap(lambda key: jl.sample_posterior(key, model, y, inputs=inputs))(keys))
    assert abs(compute_pair_probs(draws, np.ones(len(keys))) - expected).max() < 0.03


def test_gradient_matches_differences_of_enumeration():
    rng = np.random.default_rng(1)
    fields = rng.normal(size=(2, 1, 1)), rng.uniform(1, 2, (2, 1)), rng.normal(size=(2, 1))
    model, y = jl.HMM(CHAIN, jl.Linear(*map(PerRegime, fields))), rng.normal(size=(6, 1))
    y[2:4] = np.nan
    tangent = create_random_tangent(model, rng), rng.normal(size=y.shape)

    def compute_exact_likelihood(model, y):
        return np.log(enumeration.enumerate_hmm_paths(model, y)[1].sum())

    def compute_batch_mean(model, y):
        # With 33 sequences, the backward kernel has a reduction of 4096 elements.
        return jl.log_likelihood(model, jnp.stack([y] * 33)).mean()

    gradient = jax.jit(jax.grad(compute_batch_mean, (0, 1)))(model, y)
    assert_close(
        compute_inner_product(gradient, tangent),
        compute_central_difference(compute_exact_likelihood, (model, y), tangent),
        1e-7,
    )


def test_stream_forecasts_and_predictions_match_enumeration():
    model, y, inputs = create_example()
    predicted, stream = jl.predict(model, y, inputs=inputs), None
    assert np.isnan(predicted.interval()[0][:2]).all()
    for t in range(STEP_COUNT):
        stream = jl.update(model, y[t], stream, inputs=inputs[t])
        if t:
            paths, weights = enumeration.enumerate_hmm_paths(
                model, mask_from_step(y, t + 1), inputs
            )
            assert_close(stream.probs, enumeration.compute_regime_probs(paths, weights)[t])
            assert_close(stream.log_likelihood, np.log(weights.sum()), scale=1)
        if t == 2:  # The last observation has a missing channel.
            expected = predict_by_enumeration(model, mask_from_step(y, 3), inputs, slice(3, 6))
            future = jl.forecast(model, stream, 3, inputs=inputs[3:6])
            assert_close((future.mean, future.interval(0.9)), expected, 1e-8)
            one_step = predicted.mean[3], tuple(x[3] for x in predicted.interval(0.9))
            assert_close(one_step, jax.tree.map(lambda x: x[0], expected), 1e-8)
    assert stream.likelihood_kind == "exact"


def test_gap_filter_runs_only_for_a_batch_with_gaps(monkeypatch):
    model, y, inputs = cast_pytree(create_example(missing=[]), np.float32)
    ys = np.stack([y, mask_from_step(y, 5)]).astype(np.float32)
    calls = []
    original_filter = histories.filter

    def record_call(graph):
        jax.debug.callback(lambda: calls.append(1))
        return original_filter(graph)

    monkeypatch.setattr(histories, "filter", record_call)
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        run_filter = jax.jit(jax.vmap(lambda y: jl.filter(model, y, inputs=inputs)))
        complete_result = jax.block_until_ready(run_filter(ys))
        assert not calls
        ys[1, 3] = np.nan
        incomplete_result = jax.block_until_ready(run_filter(ys))
        assert calls
    assert_close(incomplete_result.probs[0], complete_result.probs[0], 1e-5)
    _, weights = enumeration.enumerate_hmm_paths(*cast_pytree((model, ys[1], inputs), float))
    assert_close(incomplete_result.log_likelihood[1], np.log(weights.sum()), 1e-5)


def test_particles_use_the_observations_after_a_gap():
    model, y, inputs = create_example(missing=[2, 3, (4, 0)])
    paths, weights = enumeration.enumerate_hmm_paths(model, y, inputs)
    posterior = jl.smooth(model, y, inputs=inputs, method=jl.Particle(KEY, 10_000))
    assert abs(posterior.log_likelihood - np.log(weights.sum())) < 0.05
    assert abs(posterior.probs - enumeration.compute_regime_probs(paths, weights)).max() < 0.03


def test_em_never_lowers_the_likelihood_and_reaches_its_maximum():
    emission = jl.Linear(PerRegime([[[0.8]], [[-0.3]]]), [1.0], PerRegime([[0.0], [4.0]]))
    truth = jl.HMM(jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]), emission)
    y = np.array(jl.simulate(KEY, truth, 400)[1])
    y[np.random.default_rng(0).random(400) < 0.35] = y[100:130] = np.nan
    initial_model = truth.with_arrays({"emission.weights": np.zeros((2, 1, 1))})
    fit = jl.fit(initial_model.constrain({"chain.initial": jl.Fixed()}), y, PLAIN_EM).check()
    assert fit.likelihood_kind == "approximation"
    assert_nondecreasing(fit.history)
    assert fit.log_likelihood > jl.log_likelihood(truth, y)
    assert_close(fit.model.emission.weights.values, np.array([[[0.8]], [[-0.3]]]), 0.15)
