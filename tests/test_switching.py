"""Switching and mixture models against the Kalman results and against enumeration."""

import functools

import enumeration
import jax
import numpy as np
import oracle
import pytest
from differences import (
    compute_central_difference,
    compute_inner_product,
    create_random_tangent,
    reduce_to_scalar,
)
from examples import (
    PLAIN_EM,
    assert_close,
    assert_nondecreasing,
    create_local_level,
    create_random_model,
    index_batch,
    stack_pytrees,
)

import jaxlds as jl
from jaxlds import PerRegime
from jaxlds.inference.kalman import parallel

STEP_COUNT, KEY = 7, jax.random.key(0)
CHAIN = jl.MarkovChain([0.6, 0.4], [[0.85, 0.15], [0.3, 0.7]])
MOMENT_MATCHING_METHODS = {"GPB2": jl.GPB2(), "IMM": jl.IMM()}
METHODS = MOMENT_MATCHING_METHODS | {
    "Variational": jl.Variational(),
    "Particle": jl.Particle(KEY, 2000),
}


def build_slds(models, chain=CHAIN):
    per_regime = jax.tree.map(PerRegime, stack_pytrees(models))
    return jl.SLDS(chain, per_regime.initial, per_regime.dynamics, per_regime.emission)


def create_example(seed=0, identical=False):
    """Return an SLDS whose fields all switch, data from it, inputs, and the LDS of regime 0."""
    rng = np.random.default_rng(seed)
    first, second = (create_random_model(rng, n=2, k=1) for _ in range(2))
    model = build_slds([first, first if identical else second])
    inputs = rng.normal(size=(STEP_COUNT, 1))
    joint = oracle.JointGaussian(
        enumeration.build_conditional_lds(model, [0, 0, 0, 1, 1, 0, 1]), STEP_COUNT, inputs
    )
    y = rng.multivariate_normal(joint.mean, joint.cov, method="cholesky")[joint.y]
    y[1, 0] = y[4] = np.nan
    return model, y, inputs, first


def get_moments(result):
    return result.mean, result.cov, getattr(result, "cross_cov", None), result.log_likelihood


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_identical_regimes_give_the_kalman_smoother(method):
    model, y, inputs, lds = create_example(identical=True)
    posterior = jl.smooth(model, y, inputs=inputs, method=method)
    assert_close(get_moments(posterior), get_moments(oracle.smooth(lds, y, inputs)), 1e-8)
    prior = enumeration.SwitchingPosterior(model, y[:0], inputs, STEP_COUNT).probs
    assert_close(posterior.probs, prior, 0.1 if isinstance(method, jl.Particle) else 1e-9)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_one_regime_gives_the_kalman_smoother(method):
    _, y, inputs, lds = create_example()
    model = build_slds([lds], jl.MarkovChain([1.0], [[1.0]]))
    posterior = jl.smooth(model, y, inputs=inputs, method=method)
    assert_close(get_moments(posterior), get_moments(oracle.smooth(lds, y, inputs)), 1e-8)


@pytest.mark.parametrize("name", METHODS)
def test_smoother_is_close_to_enumeration(name):
    errors = []
    for seed in range(8):
        model, y, inputs, _ = create_example(seed)
        exact = enumeration.SwitchingPosterior(model, y, inputs)
        actual = jl.smooth(model, y, inputs=inputs, method=METHODS[name])
        mean, cov = exact.get_moments(exact.z)
        deviations = np.sqrt(np.diagonal(cov, 0, 1, 2))
        likelihood_error = exact.log_likelihood - actual.log_likelihood
        errors.append(
            [
                abs(likelihood_error),
                abs(actual.probs - exact.probs).mean(),
                (abs(actual.mean - mean) / deviations).mean(),
            ]
        )
        assert name != "Variational" or likelihood_error >= 0
    max_errors = {"GPB2": [0.05, 0.005, 0.02], "IMM": [0.3, 0.02, 0.08]}
    max_errors |= {"Variational": [1.2, 0.15, 0.25], "Particle": [0.03, 0.02, 0.04]}
    assert (np.mean(errors, 0) < max_errors[name]).all()
    kinds = {"Variational": "bound", "Particle": "Monte Carlo"}
    assert actual.likelihood_kind == kinds.get(name, "approximation")


@pytest.mark.parametrize("name", ["GPB2", "IMM", "Particle"])
def test_filter_and_forecast_are_close_to_enumeration(name):
    model, y, inputs, _ = create_example()
    method, tolerance = METHODS[name], {"GPB2": 0.04, "IMM": 0.15, "Particle": 0.1}[name]
    filtered = jl.filter(model, y, inputs=inputs, method=method)
    exact = enumeration.SwitchingPosterior(model, y, inputs)
    actual = filtered.probs[-1], (filtered.mean[-1], filtered.cov[-1])
    assert_close(actual, (exact.probs[-1], exact.get_moments(exact.z[-1])), tolerance)
    # Given one observation, moment matching preserves the forecast moments exactly.
    future = jl.forecast(model, y[:1], STEP_COUNT - 1, inputs=inputs, method=method)
    exact = enumeration.SwitchingPosterior(model, y[:1], inputs, STEP_COUNT)
    actual = future.probs, (future.mean, future.cov), (future.state.mean, future.state.cov)
    expected = exact.probs[1:], exact.get_moments(exact.y[1:]), exact.get_moments(exact.z[1:])
    assert_close(actual, expected, 0.15 if name == "Particle" else 1e-9)


@pytest.mark.parametrize("name", METHODS)
def test_posterior_draws_are_close_to_enumeration(name):
    model, y, inputs, _ = create_example()
    method = jl.Particle(KEY, 100) if name == "Particle" else METHODS[name]
    regimes, states = jax.vmap(
        lambda key: jl.sample_posterior(key, model, y, inputs=inputs, method=method)
    )(jax.random.split(KEY, 1000))
    exact = enumeration.SwitchingPosterior(model, y, inputs)
    probs, mean = exact.probs, exact.mean[exact.z]
    if name == "Variational":  # It samples from the narrower variational posterior.
        variational_posterior = jl.smooth(model, y, inputs=inputs, method=method)
        probs, mean = variational_posterior.probs, variational_posterior.mean
    assert_close((regimes.mean(0), states.mean(0)), (probs[:, 1], mean), 0.15)


def test_simulation_matches_the_prior_moments():
    model, y, inputs, _ = create_example()
    keys = jax.random.split(KEY, 40_000)
    simulate = jax.vmap(lambda key: jl.simulate(key, model, STEP_COUNT, inputs=inputs))
    (regimes, states), ys = simulate(keys)
    exact = enumeration.SwitchingPosterior(model, y[:0], inputs, STEP_COUNT)
    draws = np.hstack([np.reshape(x, (len(keys), -1)) for x in jax.device_get((states, ys))])
    scale = np.diag(exact.cov) ** 0.5
    assert abs(regimes.mean(0) - exact.probs[:, 1]).max() < 0.01
    assert abs((draws.mean(0) - exact.mean) / scale).max() < 0.025
    assert abs((np.cov(draws.T) - exact.cov) / np.outer(scale, scale)).max() < 0.05


@pytest.mark.parametrize("name", ["GPB2", "IMM", "Variational"])
def test_gradient_matches_differences_and_ignores_padding(name):
    model, y, inputs, _ = create_example()
    tangent, method = create_random_tangent(model, np.random.default_rng(1)), METHODS[name]
    y[5:] = np.nan
    value_and_grad = jax.jit(
        jax.value_and_grad(lambda model, u: jl.log_likelihood(model, y, inputs=u, method=method))
    )
    value, gradient = value_and_grad(model, inputs)
    expected = compute_central_difference(
        lambda model: value_and_grad(model, inputs)[0], (model,), (tangent,)
    )
    assert_close(compute_inner_product(gradient, tangent), expected, 1e-6)
    # The rows are not renormalised, so each transition up to the last observation adds 1.
    assert_close((gradient.chain.transition * CHAIN.transition).sum(), 3.0, 1e-7)
    assert_close(value, jl.log_likelihood(model, y[:4], inputs=inputs[:4], method=method))


@pytest.mark.parametrize("name", ["GPB2", "Variational"])
def test_smoother_derivatives_match_differences(name):
    model, y, inputs, _ = create_example()
    tangent = create_random_tangent(model, np.random.default_rng(1))

    def summarise_smoother(model):
        return reduce_to_scalar(jl.smooth(model, y, inputs=inputs, method=METHODS[name]))

    expected = compute_central_difference(summarise_smoother, (model,), (tangent,))
    assert_close(
        compute_inner_product(jax.grad(summarise_smoother)(model), tangent), expected, 1e-4
    )


def test_batch_gradient_in_one_field_matches_differences():
    level, ys = create_local_level(), np.random.default_rng(0).normal(size=(9, 4, 1))

    def compute_total_likelihood(variances):
        emission = jl.Linear([[1.0]], PerRegime(variances))
        model = jl.SLDS(CHAIN, level.initial, level.dynamics, emission)
        return jl.log_likelihood(model, ys, method=jl.IMM()).sum()

    value_and_grad = jax.jit(jax.value_and_grad(compute_total_likelihood))
    variances, tangent = np.array([[1.0], [4.0]]), np.array([[0.3], [-1.0]])
    expected = compute_central_difference(lambda x: value_and_grad(x)[0], (variances,), (tangent,))
    assert_close(compute_inner_product(value_and_grad(variances)[1], tangent), expected, 1e-7)


def test_smoother_and_gradient_without_observation_noise():
    """The covariances are singular, so the gradient is compared with a one-sided difference."""
    weights = np.array([[[0.5, 0.3], [1, 0]], [[-0.4, 0.2], [1, 0]]])
    dynamics = jl.Linear(PerRegime(weights), PerRegime([[1.0, 0], [3.0, 0]]))
    initial, y = jl.Gaussian(np.zeros(2), np.ones(2)), create_example()[1][:, 1:]
    model = jl.SLDS(CHAIN, initial, dynamics, jl.Linear([[1.0, 0]], [0.0]))
    y = np.nan_to_num(y)[:3]  # The data determine the state, so GPB2 is exact.
    posterior = jl.smooth(model, y)
    assert_close(posterior.mean[:, :1], y)
    assert_close(posterior.cov[:, 0, 0], np.zeros(3), scale=1e-20)
    tangent = jax.tree.map(abs, create_random_tangent(model, np.random.default_rng(0)))
    tangent = tangent.replace({p: 0 * x for p, x in tangent.fields().items() if "chain" in p})

    def compute_likelihood(h):
        return jl.log_likelihood(jax.tree.map(lambda x, dx: x + h * dx, model, tangent), y)

    expected = np.dot([-3, 4, -1], [compute_likelihood(h) for h in (0.0, 1e-5, 2e-5)]) / 2e-5
    assert_close(
        compute_inner_product(jax.grad(jl.log_likelihood)(model, y), tangent), expected, 1e-6
    )


def test_filter_is_exact_when_densities_underflow_in_float32():
    level = create_local_level(p0=0.0)
    model = jl.SLDS(
        CHAIN, level.initial, level.dynamics, jl.Linear([[1.0]], PerRegime([[1.0], [4.0]]))
    )
    filtered = jl.filter(jax.tree.map(np.float32, model), np.float32([200, np.nan]))
    assert_close(filtered.probs[0], np.array([0.0, 1.0]))
    assert_close(filtered.log_likelihood, np.log(0.4) - (1e4 + np.log(8 * np.pi)) / 2, 1e-6)


def create_mixture_example():
    model, y, inputs, lds = create_example()
    initial = jl.Mixture([0.3, 0.7], *jax.tree.leaves(model.initial))
    equivalent_slds = jl.SLDS(
        jl.MarkovChain([0.3, 0.7], np.eye(2)), model.initial, lds.dynamics, lds.emission
    )
    return jl.LDS(initial, lds.dynamics, lds.emission), equivalent_slds, y, inputs


def test_initial_mixture_matches_enumeration():
    model, equivalent_slds, y, inputs = create_mixture_example()
    exact = enumeration.SwitchingPosterior(equivalent_slds, y, inputs)
    posterior = jl.smooth(model, y, inputs=inputs)
    expected = *exact.get_moments(exact.z), exact.cross_cov, exact.log_likelihood
    assert_close((get_moments(posterior), posterior.probs), (expected, exact.probs))
    assert posterior.likelihood_kind == "exact"
    filtered, predicted = jl.filter(model, y, inputs=inputs), jl.predict(model, y, inputs=inputs)
    exact_prefix = enumeration.SwitchingPosterior(equivalent_slds, y[:3], inputs, STEP_COUNT)
    assert_close((filtered.mean[2], filtered.cov[2]), exact_prefix.get_moments(exact_prefix.z[2]))
    assert_close((predicted.mean[3], predicted.cov[3]), exact_prefix.get_moments(exact_prefix.y[3]))
    assert_close(
        (filtered.probs[2], filtered.log_likelihood), (exact_prefix.probs[2], exact.log_likelihood)
    )


def test_initial_mixture_uses_the_parallel_option(monkeypatch):
    level, y = create_local_level(), np.array([[1.0], [np.nan], [2.5], [0.5]])
    model = jl.LDS(
        jl.Mixture([0.3, 0.7], [[-1.0], [2.0]], [[1.0], [0.5]]), level.dynamics, level.emission
    )
    method, run, calls = jl.Kalman(parallel=True), parallel.run, []
    monkeypatch.setattr(parallel, "run", lambda *a, **k: calls.append(1) or run(*a, **k))
    for function in (jl.log_likelihood, jl.smooth):
        calls.clear()
        jax.jit(functools.partial(function, method=method)).lower(model, y)
        assert calls
    chain, initial = jl.MarkovChain([0.3, 0.7], np.eye(2)), model.initial
    initial = jl.Gaussian(PerRegime(np.array(initial.mean)), PerRegime(np.array(initial.cov)))
    exact = enumeration.SwitchingPosterior(
        jl.SLDS(chain, initial, level.dynamics, level.emission), y
    )
    calls.clear()
    actual = jl.filter(model, y, method=method)
    assert calls
    assert_close((actual.probs[-1], actual.log_likelihood), (exact.probs[-1], exact.log_likelihood))


def test_initial_mixture_is_learned():
    initial = jl.Mixture([0.3, 0.7], [[-4.0], [3.0]], [[0.5], [1.0]])
    truth = jl.LDS(initial, jl.Linear([[0.8]], [0.3]), jl.Linear([[1.0]], [0.5]))
    ys = jax.vmap(lambda key: jl.simulate(key, truth, 5)[1])(jax.random.split(KEY, 600))
    initial_model = jl.LDS(
        jl.Mixture([0.5, 0.5], [[-1.0], [1.0]], [[4.0], [4.0]]), *[jl.Linear([[1.0]], [1.0])] * 2
    )
    fit = jl.fit(initial_model.constrain({"emission.weights": jl.Fixed()}), ys, PLAIN_EM).check()
    assert_nondecreasing(fit.history)
    assert fit.log_likelihood > jl.log_likelihood(truth, ys).sum()
    assert_close(jax.tree.leaves(fit.model), jax.tree.leaves(truth), 0.15)


def test_outlier_is_identified():
    noise = jl.Mixture([0.95, 0.05], None, [[1.0], [400.0]])
    y = np.random.default_rng(0).normal(size=(8, 1))
    y[4] = 50
    level = create_local_level()
    posterior = jl.smooth(level.replace({"emission.cov": noise}), y)
    iid_chain = jl.MarkovChain(noise.probs, [noise.probs] * 2)
    emission = jl.Linear([[1.0]], PerRegime(noise.cov))
    exact = enumeration.SwitchingPosterior(
        jl.SLDS(iid_chain, level.initial, level.dynamics, emission), y
    )
    assert posterior.probs[4, 1] > 0.999
    assert_close(posterior.probs, exact.probs, 0.005)
    assert_close(
        get_moments(posterior),
        (*exact.get_moments(exact.z), exact.cross_cov, exact.log_likelihood),
        0.03,
    )


def test_jumps_and_outliers_are_distinguished_and_learned():
    jumps = jl.Mixture([0.97, 0.03], None, [[0.2], [100.0]])
    outliers = jl.Mixture([0.95, 0.05], None, [[1.0], [200.0]])
    truth = create_local_level().replace({"dynamics.cov": jumps, "emission.cov": outliers})
    y = jl.simulate(KEY, truth, 3000)[1]
    initial_noise = jl.Mixture([0.8, 0.2], None, [[0.5], [20.0]])
    initial_model = create_local_level().replace(
        {"dynamics.cov": initial_noise, "emission.cov": initial_noise}
    )
    fixed = dict.fromkeys(["initial", "dynamics.weights", "emission.weights"], jl.Fixed())
    fit = jl.fit(initial_model.constrain(fixed), y, jl.EM()).check()
    assert fit.log_likelihood > jl.log_likelihood(truth, y)
    ratios = jax.tree.map(
        np.divide, *map(jax.tree.leaves, (fit.model, truth.replace({"initial.mean": np.ones(1)})))
    )
    assert abs(np.log(np.concatenate(ratios[1:], None))).max() < 0.5
    probs = jl.smooth(truth, np.array([0, 0.5, 20, 0, -0.5, 20, 20.5, 19.5])).probs
    assert probs.shape == (8, 2, 2)
    assert probs[2, 0, 1] > 0.9
    assert probs[5, 1, 0] > 0.8


def build_rotation(angle):
    return 0.97 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


@pytest.mark.parametrize(
    ("name", "step_count"), [("GPB2", 600), ("Variational", 250), ("Particle", 400)]
)
def test_fit_from_initialize_recovers_the_regimes(name, step_count):
    truth = jl.SLDS(
        jl.MarkovChain([0.5, 0.5], [[0.97, 0.03], [0.03, 0.97]]),
        jl.Gaussian(np.zeros(2), np.ones(2)),
        jl.Linear(PerRegime([build_rotation(0.4), build_rotation(-0.2)]), [0.1, 0.1]),
        jl.Linear(np.random.default_rng(0).normal(size=(3, 2)), [0.2] * 3),
    )
    (regimes, _), y = jax.device_get(jl.simulate(KEY, truth, step_count))
    initial_model = jl.initialize(y, state_dim=2, regimes=2, diagonal=True)
    method = jl.Particle(KEY, 64) if name == "Particle" else METHODS[name]
    learner = None if name == "GPB2" else jl.EM()
    fit = jl.fit(initial_model, y, learner, method=method, tol=1e-3).check()
    posterior, true_posterior = jl.smooth(fit.model, y), jl.smooth(truth, y)
    agreement, true_model_agreement = (
        np.mean(np.argmax(np.asarray(x.probs), 1) == regimes) for x in (posterior, true_posterior)
    )
    assert max(agreement, 1 - agreement) > true_model_agreement - 0.03 > 0.85
    assert posterior.log_likelihood > true_posterior.log_likelihood
    if name != "Particle":
        assert_nondecreasing(fit.history, 1e-7)


def test_ragged_batch_with_a_stack_of_models_in_float32():
    models, ys, inputs, _ = zip(*map(create_example, range(9)), strict=True)
    lengths = [7, 3, 7, 1, 5, 7, 6, 2, 7]
    float32_args = jax.tree.map(
        np.float32,
        (
            stack_pytrees(models),
            *([x[:t] for x, t in zip(xs, lengths, strict=True)] for xs in (ys, inputs)),
        ),
    )
    batch = jl.smooth(*float32_args[:2], inputs=float32_args[2])
    assert batch.mean.dtype == np.float32
    for i, length in enumerate(lengths):
        y = np.where(np.arange(STEP_COUNT)[:, None] < length, ys[i], np.nan)
        actual, expected = index_batch(batch, i), jl.smooth(models[i], y, inputs=inputs[i])
        assert_close(*((x.mean[:length], x.probs[:length]) for x in (actual, expected)), 1e-4)
        assert np.isnan(actual.probs[length:]).all()
