"""Hidden Markov models against enumeration, hmmlearn and statsmodels."""

import enumeration
import jax
import jax.numpy as jnp
import numpy as np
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
    both_learners,
    cast_pytree,
    create_random_covariance,
    index_batch,
)
from hmmlearn import hmm as hmmlearn
from scipy import stats
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

import jaxlds as jl
from jaxlds import PerRegime

REGIME_COUNT, STEP_COUNT, KEY = 3, 6, jax.random.key(0)


def create_random_chain(rng, **options):
    return jl.MarkovChain(
        rng.dirichlet([3] * REGIME_COUNT),
        rng.dirichlet([3] * REGIME_COUNT, REGIME_COUNT),
        **options,
    )


def create_example(kind, seed=0):
    rng = np.random.default_rng(seed)

    def sample_per_regime(*shape):
        return PerRegime(rng.normal(size=(REGIME_COUNT, *shape)))

    covs = PerRegime(np.array([create_random_covariance(rng, 2) for _ in range(REGIME_COUNT)]))
    y = rng.normal(size=(STEP_COUNT, 2))
    inputs = rng.normal(size=(STEP_COUNT, 1))
    chain_options = {}
    if kind == "gaussian":
        emission, inputs = jl.Gaussian(sample_per_regime(2), covs), None
    elif kind == "mixture":
        probs = rng.dirichlet([3, 3], REGIME_COUNT)
        variances = rng.uniform(0.5, 2, (REGIME_COUNT, 2, 2))
        emission = jl.Mixture(PerRegime(probs), sample_per_regime(2, 2), PerRegime(variances))
        inputs = None
    elif kind == "poisson":
        emission = jl.Poisson(
            PerRegime(rng.uniform(1, 5, (REGIME_COUNT, 2))), None, sample_per_regime(2, 1)
        )
        y = rng.poisson(3.0, y.shape).astype(float)
    elif kind == "categorical":
        emission, inputs = jl.Categorical(PerRegime(rng.dirichlet([2] * 4, REGIME_COUNT))), None
        y = rng.integers(4, size=(STEP_COUNT, 1)).astype(float)
    else:
        emission = jl.Linear(
            sample_per_regime(2, 2), covs, rng.normal(size=2), sample_per_regime(2, 1)
        )
        chain_options = {"input_weights": sample_per_regime(REGIME_COUNT, 1)}
    y[3, 0] = np.nan
    if kind != "driven":
        y[1] = np.nan
    return jl.HMM(create_random_chain(rng, **chain_options), emission), y, inputs


KINDS = ["gaussian", "mixture", "poisson", "categorical", "driven"]


@pytest.mark.parametrize("kind", KINDS)
def test_smoother_and_viterbi_match_enumeration(kind):
    for seed in range(3):
        model, y, inputs = create_example(kind, seed)
        paths, weights = enumeration.enumerate_hmm_paths(model, y, inputs)
        posterior = jl.smooth(model, y, inputs=inputs)
        assert posterior.likelihood_kind == "exact"
        assert_close(posterior.log_likelihood, np.log(weights.sum()))
        assert_close(posterior.probs, enumeration.compute_regime_probs(paths, weights))
        assert (jl.viterbi(model, y, inputs=inputs) == paths[weights.argmax()]).all()


def test_filter_predictions_and_forecasts_match_enumeration():
    model, y, _ = create_example("gaussian")
    means, covs = model.emission.mean.values, model.emission.cov.values
    filtered, predicted = jl.filter(model, y), jl.predict(model, y)
    future = jl.forecast(model, y[:3], 3)
    for t in range(STEP_COUNT):
        past_y = np.where(np.arange(STEP_COUNT)[:, None] < t, y, np.nan)
        probs = enumeration.compute_regime_probs(*enumeration.enumerate_hmm_paths(model, past_y))
        assert_close(predicted.probs[t], probs[t])
        assert_close(predicted.mean[t], mean := probs[t] @ means)
        second_moment = np.tensordot(probs[t], covs + means[:, None] * means[..., None], 1)
        assert_close(predicted.cov[t], second_moment - np.outer(mean, mean))
        if t:
            assert_close(filtered.probs[t - 1], probs[t - 1])
        if t == 3:
            assert_close((future.probs, future.mean), (probs[3:], probs[3:] @ means))


def test_autoregressive_forecast_matches_the_equivalent_slds():
    model, y, _ = create_example("driven")
    model = model.replace({"emission.input_weights": None, "chain.input_weights": None})
    y = np.nan_to_num(y)
    future, block = jl.forecast(model, y, 3), model.emission
    probs = jl.filter(model, y).probs[-1]
    slds = jl.SLDS(
        jl.MarkovChain(np.array(probs), model.chain.transition),
        jl.Gaussian(y[-1], np.zeros(2)),
        block,
        jl.Linear(np.eye(2), np.zeros(2)),
    )
    exact = enumeration.SwitchingPosterior(slds, y[:0], steps=4)
    assert_close((future.mean, future.cov), exact.get_moments(exact.z[1:]))


def test_sampled_paths_and_observations_match_their_distributions():
    model, y, _ = create_example("gaussian")
    keys = jax.random.split(KEY, 20_000)
    draws = np.array(jax.vmap(lambda key: jl.sample_posterior(key, model, y))(keys))
    regimes, ys = map(np.array, jax.vmap(lambda key: jl.simulate(key, model, STEP_COUNT))(keys))
    for sampled_paths, data in ((draws, y), (regimes, y * np.nan)):
        paths, weights = enumeration.enumerate_hmm_paths(model, data)
        pairs = enumeration.compute_regime_probs(
            REGIME_COUNT * paths[:, :-1] + paths[:, 1:], weights
        )
        frequencies = enumeration.compute_regime_probs(
            REGIME_COUNT * sampled_paths[:, :-1] + sampled_paths[:, 1:], np.ones(len(keys))
        )
        assert abs(frequencies - pairs).max() < 0.015
    assert_close(ys[regimes == 1].mean(0), model.emission.mean.values[1], 0.03)
    assert_close(np.cov(ys[regimes == 1].T), model.emission.cov.values[1], 0.05)


@pytest.mark.parametrize("kind", ["mixture", "driven"])
def test_derivatives_match_differences(kind):
    model, y, inputs = create_example(kind)
    tangent = create_random_tangent(model, np.random.default_rng(1))

    def compute_exact_likelihood(model):
        return np.log(enumeration.enumerate_hmm_paths(model, y, inputs)[1].sum())

    gradient = jax.grad(jl.log_likelihood)(model, y, inputs=inputs)
    assert_close(
        compute_inner_product(gradient, tangent),
        compute_central_difference(compute_exact_likelihood, (model,), (tangent,)),
        1e-7,
    )

    def summarise_results(model):
        return reduce_to_scalar(
            [function(model, y, inputs=inputs) for function in (jl.pair_probs, jl.filter)]
        )

    actual = compute_inner_product(jax.grad(summarise_results)(model), tangent)
    assert_close(actual, compute_central_difference(summarise_results, (model,), (tangent,)), 1e-7)


def compute_partial_gradient(model, ys, paths, **options):
    """Return the gradient of the total log-likelihood of `ys` in the fields at `paths` only."""

    def compute_total_likelihood(arrays):
        return jl.log_likelihood(model.with_arrays(arrays), ys, **options).sum()

    arrays = {path: model.get_arrays()[path] for path in paths}
    return jax.jit(jax.grad(compute_total_likelihood))(arrays)


@pytest.mark.parametrize(
    "batch_size, paths",
    [
        (3, ["emission.cov"]),
        (4, ["emission.mean"]),
        (8, ["chain.initial"]),
        (9, ["emission.cov", "emission.probs"]),
        (33, ["chain.transition"]),
        (65, ["emission.mean", "chain.initial"]),
    ],
)
def test_batch_gradient_in_a_subset_of_fields_is_the_sum_over_sequences(batch_size, paths):
    model, y, _ = create_example("mixture")
    ys = y + np.random.default_rng(batch_size).normal(size=(batch_size, STEP_COUNT, 2))
    gradients = [jax.grad(jl.log_likelihood)(model, y).get_arrays() for y in ys]
    expected = {path: sum(gradient[path] for gradient in gradients) for path in paths}
    assert_close(compute_partial_gradient(model, ys, paths), expected)


def simulate_sequences(model, lengths):
    keys = jax.random.split(KEY, len(lengths))
    ys = np.array(jax.vmap(lambda key: jl.simulate(key, model, max(lengths))[1])(keys))
    return [y[:length] for y, length in zip(ys, lengths, strict=True)]


def build_hmmlearn_model(kind, model):
    options = {"n_components": REGIME_COUNT, "n_iter": 5, "tol": -np.inf, "init_params": ""}
    arrays = [np.array(x) for x in jax.tree.leaves(model.emission)]
    if kind == "gaussian":
        reference = hmmlearn.GaussianHMM(covariance_type="full", covars_prior=0, **options)
        names = ["means_", "covars_"]
    elif kind == "mixture":
        reference = hmmlearn.GMMHMM(n_mix=2, params="stmw", **options)
        names = ["weights_", "means_", "covars_"]
    elif kind == "poisson":
        reference, names = hmmlearn.PoissonHMM(**options), ["lambdas_"]
    else:
        reference, names = hmmlearn.CategoricalHMM(**options), ["emissionprob_"]
    names = ["startprob_", "transmat_", *names]
    for name, x in zip(names, [model.chain.initial, model.chain.transition, *arrays], strict=True):
        setattr(reference, name, x.copy())
    return reference, names


@pytest.mark.parametrize("kind", KINDS[:4])
def test_baum_welch_iterates_match_hmmlearn(kind):
    truth, model = create_example(kind, 1)[0], create_example(kind)[0]
    if kind == "poisson":
        truth, model = (x.replace({"emission.input_weights": None}) for x in (truth, model))
    if kind == "mixture":  # hmmlearn centres its variances on the previous iteration's means.
        model = model.constrain({"emission.cov": jl.Fixed()})
    ys = simulate_sequences(truth, lengths := [50, 31, 44, 50])
    concatenated = np.concatenate(ys).astype(int if kind in KINDS[2:] else float)
    reference, names = build_hmmlearn_model(kind, model)
    if kind == "gaussian":
        posterior, path = jl.smooth(model, ys), np.array(jl.viterbi(model, ys))
        assert_close(posterior.log_likelihood.sum(), reference.score(concatenated, lengths))
        assert_close(posterior.probs[path >= 0], reference.predict_proba(concatenated, lengths))
        assert (path[path >= 0] == reference.predict(concatenated, lengths)).all()
        assert np.isnan(posterior.probs[1, 31:]).all()
    fit = jl.fit(model, ys, PLAIN_EM, max_steps=5, tol=0)
    reference.fit(concatenated, lengths)
    assert_close(np.array(fit.history[:5]), np.array(reference.monitor_.history), 1e-8)
    assert_close(jax.tree.leaves(fit.model), [getattr(reference, name) for name in names], 1e-8)


@both_learners
def test_markov_regression_matches_statsmodels(learner):
    """The quarterly federal funds rate from 1954, which statsmodels ships with its tests."""
    y = np.array(fedfunds)
    reference = MarkovRegression(y[1:], 2, exog=y[:-1]).fit()
    stay, enter, *means, variance = reference.params

    def build_model(params):
        stay, enter = params["stay"], params["enter"]
        transition = jnp.array([[stay, 1 - stay], [enter, 1 - enter]])
        stationary_probs = jnp.array([enter, 1 - stay]) / (enter + 1 - stay)
        weights, bias = (PerRegime(params[name]) for name in ("weights", "bias"))
        # The first value is only a lag, and a transition preserves the stationary distribution.
        return jl.HMM(
            jl.MarkovChain(stationary_probs, transition),
            jl.Linear(weights, params["variance"], bias),
        )

    reference_params = {"stay": stay, "enter": enter, "variance": np.array([variance])}
    reference_params |= {
        "bias": np.reshape(means[:2], (2, 1)),
        "weights": np.reshape(means[2:], (2, 1, 1)),
    }
    posterior = jl.smooth(jl.Parametric(build_model, reference_params), y)
    assert_close(posterior.log_likelihood, reference.llf)
    assert_close(posterior.probs[1:], reference.smoothed_marginal_probabilities)

    initial_params = jax.tree.map(lambda x: 0.8 * x, reference_params)
    bounds = {"stay": jl.Between(0, 1), "enter": jl.Between(0, 1), "variance": jl.Positive()}
    fit = jl.fit(jl.Parametric(build_model, initial_params).constrain(bounds), y, learner).check()
    assert -1e-8 < fit.log_likelihood - reference.llf < 1e-4
    assert_close(fit.model.params, reference_params, 2e-3)


def test_learners_agree_with_shared_fields_inputs_and_missing_values():
    truth = create_example("driven")[0].replace({"chain.input_weights": None})
    truth = truth.with_arrays({"emission.weights": 0.3 * truth.emission.weights.values})
    tied = jl.Tied(1 - np.eye(REGIME_COUNT, dtype=int))
    truth = truth.replace({"chain.transition": 0.05 + 0.85 * np.eye(REGIME_COUNT)})
    model = truth.constrain({"chain.transition": tied, "chain.initial": jl.Fixed()})
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 1))
    y = np.array(jl.simulate(KEY, truth, 600, inputs=inputs)[1])
    y[rng.random(y.shape) < 0.05] = np.nan
    em_fit, gradient_fit = (jl.fit(model, y, x, inputs=inputs).check() for x in (PLAIN_EM, None))
    assert_nondecreasing(em_fit.history)
    assert_close(em_fit.model, gradient_fit.model, 1e-4)
    assert np.ptp(np.diag(em_fit.model.chain.transition)) < 1e-12
    assert_close(em_fit.model.chain.transition.sum(1), np.ones(REGIME_COUNT))
    assert_close(em_fit.model.emission, truth.emission, 0.35)


def test_input_weights_of_the_chain_are_learned():
    emission = jl.Poisson(PerRegime([[2.0], [9.0]]), input_weights=[[0.3]])
    true_chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.0], [1.5]])
    truth, inputs = jl.HMM(true_chain, emission), np.random.default_rng(0).normal(size=(3000, 1))
    y = jl.simulate(KEY, truth, 3000, inputs=inputs)[1]
    initial_model = jl.initialize(y, regimes=2, emission="poisson", inputs=inputs)
    initial_model = initial_model.replace({"chain.input_weights": np.zeros((2, 1))})
    initial_model = initial_model.constrain({"chain.input_weights": jl.Free([[False], [True]])})
    fit = jl.fit(initial_model, y, jl.EM(), inputs=inputs, restarts=0).check()
    assert fit.steps < 30  # It takes hundreds if the roots of chain.initial grow without bound.
    assert fit.log_likelihood > jl.log_likelihood(truth, y, inputs=inputs)
    assert_close(fit.model.chain.input_weights, true_chain.input_weights, 0.15)
    assert_close(fit.model.emission.rate, emission.rate, 0.1)


def build_scalar_hmm(means, variances, transition=None):
    if transition is None:
        transition = np.full((REGIME_COUNT, REGIME_COUNT), 1 / REGIME_COUNT)
    emission = jl.Gaussian(
        *(PerRegime(np.reshape(x, (REGIME_COUNT, 1))) for x in (means, variances))
    )
    return cast_pytree(jl.HMM(jl.MarkovChain(transition[0], transition), emission), np.float32)


def test_degenerate_and_rescaled_fits_in_float32():
    """An empty regime, exact zeros in the data and in the chain, no data, and other units."""
    rng = np.random.default_rng(0)
    noise, ones = rng.normal(size=300), np.ones(REGIME_COUNT)
    left_to_right = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])
    staircase = noise + np.repeat([0, 5, 10], 100)
    cases = [
        (build_scalar_hmm([0, 1, 1000], ones), 0.1 * noise + rng.integers(2, size=300)),
        (build_scalar_hmm([0, 4, 8], ones), np.where(np.arange(300) < 100, 0, staircase)),
        (build_scalar_hmm([0, 4, 8], ones), noise * np.nan),
        *(
            (build_scalar_hmm(u * np.array([1, 4, 8]), u * u * ones, left_to_right), u * staircase)
            for u in (1, 1e-5, 1e5)
        ),
    ]
    models = jax.tree.map(lambda *x: np.stack(x), *(model for model, _ in cases))
    ys = np.array([y for _, y in cases], np.float32)[..., None]
    with pytest.warns(jl.ConvergenceWarning):
        fit = jl.fit_each(models, ys, jl.EM())
    names = [jl.Status(int(code)).name for code in fit.status]
    assert names == ["EMPTY_REGIME", "DEGENERATE", "NO_DATA", *["CONVERGED"] * 3]
    estimated = index_batch(fit.model, [0, 1, 3, 4, 5])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(estimated))
    assert np.isnan(fit.model.emission.mean.values[2]).all()
    assert_close(estimated.chain.transition.sum(-1), np.ones((5, REGIME_COUNT)), 1e-6)
    assert fit.occupancy[0, 2] == 0
    assert fit.model.emission.mean.values[0, 2] == 1000
    assert (np.array(fit.model.chain.transition)[3:, left_to_right == 0] == 0).all()
    for i, unit in ((4, 1e-5), (5, 1e5)):
        means = fit.model.emission.mean.values
        assert_close(means[i] / unit, means[3], 1e-3)
    with pytest.raises(RuntimeError, match=r"EMPTY_REGIME.*occupancy"):
        index_batch(fit, 0).check()


def test_regime_probabilities_do_not_underflow_in_float32():
    """y[0] disfavours regime 1 by 15,000 nats, and regimes never change; y[1:] outweighs that."""
    model = build_scalar_hmm([0, 0, 0], [4, 1, 1], np.eye(REGIME_COUNT)).replace(
        {"chain.initial": np.float32([0.5, 0.5, 0])}
    )
    y = np.zeros(30_000, np.float32)
    y[0] = 200
    posterior = jl.smooth(model, y)
    assert_close(jl.filter(model, y).probs[0], np.array([1.0, 0, 0]))
    assert_close(posterior.probs[0], np.array([0.0, 1, 0]))
    exact = stats.norm.logpdf(y.astype(float)).sum() + np.log(0.5)
    assert_close(posterior.log_likelihood, exact, 1e-3)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(jax.grad(jl.log_likelihood)(model, y)))


def test_density_emission_matches_enumeration():
    def log_prob(scale, y):
        return jax.scipy.stats.t.logpdf(y, 3, scale=scale)

    model, y, _ = create_example("gaussian")
    scales = np.array([0.5, 1, 3])
    student_t_hmm = jl.HMM(model.chain, jl.Density(log_prob, params=PerRegime(scales)))
    log_density_table = np.nansum(stats.t.logpdf(y[:, :, None], 3, scale=scales), 1)
    paths, priors = enumeration.enumerate_hmm_paths(model, y * np.nan)
    exact = np.log(priors @ np.exp(log_density_table[range(STEP_COUNT), paths].sum(1)))
    assert_close(jl.log_likelihood(student_t_hmm, y), exact)


def test_large_counts_match_enumeration_in_float32():
    rates = np.array([[1e6], [1.001e6], [1.002e6]])
    model = jl.HMM(create_random_chain(np.random.default_rng(0)), jl.Poisson(PerRegime(rates)))
    y = np.random.default_rng(0).poisson(1.001e6, (STEP_COUNT, 1)).astype(float)
    exact = enumeration.compute_regime_probs(*enumeration.enumerate_hmm_paths(model, y))
    assert_close(jl.smooth(*cast_pytree((model, y), np.float32)).probs, exact, 2e-3)


def test_per_step_and_per_regime_fields_match_enumeration():
    (model, y, _), rng = create_example("gaussian"), np.random.default_rng(0)
    transition = rng.dirichlet([2] * REGIME_COUNT, (STEP_COUNT, REGIME_COUNT))
    means = rng.normal(size=(STEP_COUNT, REGIME_COUNT, 2))
    transition[0] = np.nan
    model = model.replace(
        {"chain.transition": jl.PerStep(transition), "emission.mean": jl.PerStep(PerRegime(means))}
    )
    paths, weights = enumeration.enumerate_hmm_paths(model, y)
    pairs = enumeration.compute_regime_probs(REGIME_COUNT * paths[:, :-1] + paths[:, 1:], weights)
    assert_close(jl.pair_probs(model, y), pairs.reshape(STEP_COUNT - 1, REGIME_COUNT, REGIME_COUNT))


def test_initialize_finds_regimes_that_differ_only_in_variance():
    sticky_transition = 0.01 + 0.97 * np.eye(REGIME_COUNT)
    truth = build_scalar_hmm([5, 5, 5], [0.2, 1.5, 12], sticky_transition)
    y = jl.simulate(KEY, truth, 1500)[1]
    fit = jl.fit(jl.initialize(y, regimes=REGIME_COUNT, diagonal=True), y).check()
    assert fit.log_likelihood > jl.log_likelihood(truth, y)
    assert_close(
        np.sort(fit.model.emission.cov.values, 0) / truth.emission.cov.values,
        np.ones((REGIME_COUNT, 1)),
        0.15,
    )


def test_standard_errors_and_aic_match_statsmodels():
    y = np.array(fedfunds)
    reference = MarkovRegression(y, 2)
    reference.initialize_known(np.array([0.5, 0.5]))
    expected = reference.fit(cov_type="approx")
    stay, enter, low, high, variance = expected.params
    transition = np.array([[stay, 1 - stay], [enter, 1 - enter]])
    # statsmodels' known probabilities are of the regime two steps before the first observation.
    markov_chain = jl.MarkovChain(np.array([0.5, 0.5]) @ transition @ transition, transition)
    model = jl.HMM(markov_chain, jl.Gaussian(PerRegime([[low], [high]]), [variance]))
    report = jl.diagnose(jl.fit(model.constrain({"chain.initial": jl.Fixed()}), y), y)
    errors = report.standard_errors
    actual = np.r_[
        errors["chain.transition"][:, 0], errors["emission.mean"][:, 0], errors["emission.cov"]
    ]
    np.testing.assert_allclose(actual, expected.bse, rtol=0.03)
    assert_close(report.aic, expected.aic, 1e-4)
    assert "chain.transition[1, 0]" in report.summary()
