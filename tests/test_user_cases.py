"""Small inputs of the kinds that have broken other state-space libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from examples import (
    NOISE_ONLY,
    PLAIN_EM,
    assert_close,
    both_learners,
    cast_pytree,
    create_example,
    create_local_level,
    create_random_model,
    create_random_walks,
    index_batch,
    simulate_sequences,
)

import jaxlds as jl


def create_identity_model(n=1, m=1, **fields):
    model = jl.LDS(
        jl.Gaussian(np.zeros(n), np.eye(n)),
        jl.Linear(np.eye(n), np.eye(n)),
        jl.Linear(np.eye(m, n), np.eye(m)),
    )
    paths = {
        "P0": "initial.cov",
        "A": "dynamics.weights",
        "Q": "dynamics.cov",
        "C": "emission.weights",
        "R": "emission.cov",
    }
    return model.replace({paths[name]: value for name, value in fields.items()})


def test_one_channel_missing():
    result = jl.filter(create_identity_model(m=2, C=[[1], [1]]), np.array([[2, np.nan]]))
    assert_close(jax.tree.leaves(result), [np.array([[1]]), np.array([[[0.5]]]), -2.26551], 1e-5)


def test_posterior_samples_across_missing_steps():
    y = create_random_walks(1, 100)[0]
    y[40:70] = np.nan
    samples = jl.sample_posterior(
        jax.random.key(0), create_local_level(), np.tile(y, (2000, 1, 1))
    )[..., 0]
    expected = oracle.smooth(create_local_level(), y)
    variance = expected.cov[:, 0, 0]
    assert (abs(samples.mean(0) - expected.mean[:, 0]) < 4.5 * np.sqrt(variance / 2000)).all()
    assert (abs(samples.var(0) / variance - 1) < 4.5 * np.sqrt(2 / 2000)).all()


def test_late_missing_value_in_one_sequence_of_a_batch():
    ys = np.random.default_rng(0).normal(size=(8, 200, 2))
    ys[3, 150, 0] = np.nan
    result = jl.smooth(create_identity_model(2, 2), ys)
    for i in (2, 3):
        assert_close(index_batch(result, i), oracle.smooth(create_identity_model(2, 2), ys[i]))


def test_padding_changes_no_likelihood_gradient_or_em_step():
    model, (a, b) = create_local_level(), create_random_walks(2, 5)
    differentiate = jax.value_and_grad(lambda model, y: jl.log_likelihood(model, y).sum())
    expected = jax.tree.map(jnp.add, differentiate(model, a[:3]), differentiate(model, b))
    padded = np.stack([np.concatenate([a[:3], np.full((2, 1), np.nan)]), b])
    assert_close(differentiate(model, padded), expected)
    assert_close(differentiate(model, [a[:3], b]), expected)
    assert np.isfinite(jax.grad(lambda y: jl.log_likelihood(model, y).sum())(padded)).all()
    fitted_models = [
        jl.fit(model, y, PLAIN_EM, max_steps=1, tol=0).model for y in (padded[0], a[:3])
    ]
    assert_close(*fitted_models)


@both_learners
def test_pooled_fit_is_invariant_to_order_and_duplication(learner):
    truth = create_identity_model(A=[[0.9]]).replace({"initial.mean": [10.0]})
    ys, _ = simulate_sequences(truth, 0, sequence_count=200, length=5, missing_rate=0)
    initial_model = create_identity_model().constrain({"emission.weights": jl.Fixed()})
    first, *others = (
        jl.fit(initial_model, y, learner).check().model
        for y in (ys, ys[::-1], np.tile(ys, (2, 1, 1)))
    )
    assert_close(first, truth.constrain({"emission.weights": jl.Fixed()}), 0.2)
    for other in others:
        assert_close(other, first, 1e-4)


def assert_has_no_estimates(model, initial_model):
    expected = initial_model.replace(
        {f"{x}.cov": np.array([np.nan]) for x in ("dynamics", "emission")}
    )
    assert_close(model, expected, 0, allow_nan=True)


@both_learners
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_failed_fits_do_not_affect_the_rest_of_the_batch(learner, dtype):
    ys = create_random_walks(1000, 50)
    ys[3], ys[700] = 5, np.nan
    initial_model, ys = cast_pytree((create_local_level(p0=100.0).constrain(NOISE_ONLY), ys), dtype)
    result = jl.fit_each(initial_model, ys, learner)
    assert np.flatnonzero(~result.converged).tolist() == [3, 700]
    assert (result.status[3], result.status[700]) == (jl.Status.DEGENERATE, jl.Status.NO_DATA)
    assert all(np.isfinite(np.delete(x, 700, 0)).all() for x in jax.tree.leaves(result))
    assert_has_no_estimates(index_batch(result.model, 700), initial_model)
    for i in (2, 4, 999):
        single_fit = jl.fit(initial_model, ys[i], learner)
        assert_close(
            index_batch(result.model, i), single_fit.model, 1e-6 if dtype == np.float64 else 5e-3
        )
    with pytest.raises(RuntimeError, match=r"DEGENERATE: 1 of 1000 fits \[3\](.|\n)*NO_DATA"):
        result.check()


def test_initial_state_is_that_of_the_first_observation():
    assert jl.filter(create_identity_model(), np.array([2.0])).mean == pytest.approx(1)


def test_several_channels():
    model = create_identity_model(2, 2, P0=[[2, 1], [1, 2]])
    assert jl.log_likelihood(model, np.array([[1, 0]])) == pytest.approx(-3.06510, abs=1e-5)


@both_learners
def test_fixed_time_varying_weights(learner):
    weights = np.random.default_rng(0).normal(size=(50, 1, 2))
    model = create_identity_model(2, 1, C=jl.PerStep(weights)).constrain(NOISE_ONLY)
    (y,), _ = simulate_sequences(model, 0, sequence_count=1, length=50, missing_rate=0)
    result = jl.fit(model, y, learner).check()
    assert (result.model.emission.weights.values == weights).all()
    assert np.diff(result.history).min() >= -1e-9


def test_gradient_and_smoother_with_irregular_times():
    def build_model(times):
        dt = jnp.diff(times, prepend=times[:1])
        A = jax.vmap(lambda h: jnp.array([[1, h], [0, 1]]))(dt)
        Q = jax.vmap(lambda h: jnp.array([[h**3 / 3, h**2 / 2], [h**2 / 2, h]]))(dt)
        return create_identity_model(2, 1, A=jl.PerStep(A), Q=jl.PerStep(Q))

    times, y = np.array([0, 0.1, 0.1, 5]), np.array([0.3, 0.5, 0.4, 4.0])
    gradient = jax.grad(lambda times: jl.log_likelihood(build_model(times), y))(times)
    values = [
        oracle.log_likelihood(build_model(times + np.array([0, 0, h, 0])), y[:, None])
        for h in (1e-5, -1e-5)
    ]
    assert np.isfinite(gradient).all()
    assert gradient[2] == pytest.approx((values[0] - values[1]) / 2e-5, abs=1e-7)
    refined = jl.smooth(build_model(np.insert(times, 3, 2.0)), np.insert(y, 3, np.nan))
    expected = oracle.smooth(build_model(times), y[:, None])
    assert_close(
        (np.delete(refined.mean, 3, 0), refined.log_likelihood),
        (expected.mean, expected.log_likelihood),
    )


def test_unstable_dynamics_in_float32():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        A = rng.normal(size=(4, 4))
        model = create_identity_model(
            4, 2, A=1.5 * A / abs(np.linalg.eigvals(A)).max(), C=rng.normal(size=(2, 4))
        )
        args32 = cast_pytree((model, rng.normal(size=(100, 2))), np.float32)
        cov, expected = (
            np.asarray(jl.smooth(*args32).cov),
            jl.smooth(*cast_pytree(args32, float)).cov,
        )
        assert (cov == cov.mT).all()
        assert np.linalg.eigvalsh(cov).min() > 0
        assert_close(cov, expected, 1e-4)


def test_no_observation_noise():
    model = create_identity_model(2, 1, A=[[0.5, 0.3], [1, 0]], Q=np.diag([1.0, 0]), R=[[0.0]])
    y = create_random_walks(1, 20)[0]
    result = jl.smooth(model, y)
    assert_close(result.mean[:, 0], y[:, 0], 1e-12)
    assert (result.cov[:, 0, 0] == 0).all()
    gradient = jax.grad(jl.log_likelihood)(model, y)
    perturbed = [jax.tree.map(lambda x, h=h: x + h, model) for h in (1e-6, -1e-6)]
    expected = (
        oracle.log_likelihood(perturbed[0], y) - oracle.log_likelihood(perturbed[1], y)
    ) / 2e-6
    assert sum(x.sum() for x in jax.tree.leaves(gradient)) == pytest.approx(expected, rel=1e-6)


@both_learners
@pytest.mark.parametrize("cov", [np.eye(3), np.ones(3)], ids=["full", "diagonal"])
def test_degenerate_fit(learner, cov):
    y = np.hstack(
        [
            *create_random_walks(1, 80),
            create_random_walks(1, 80)[0] + np.sin(np.arange(80.0))[:, None],
            np.full((80, 1), 7.0),
        ]
    )
    model = create_identity_model(1, 3, C=np.ones((3, 1)), R=cov).replace(
        {"emission.bias": np.zeros(3)}
    )
    result = jl.fit(model.constrain({"initial": jl.Fixed()}), y, learner)
    assert result.status == jl.Status.DEGENERATE
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    assert 0 < result.model.emission.cov.ravel()[-1] < 1e-10


def test_one_fixed_entry():
    truth = create_identity_model(1, 2, A=[[0.9]], C=[[1.0], [2.0]], R=[[1.0, 0.6], [0.6, 1.0]])
    y = jl.simulate(jax.random.key(0), truth, 2000)[1]
    initial_model = create_identity_model(1, 2, A=[[0.5]], C=[[1.0], [1.0]])
    initial_model = initial_model.constrain(
        {"initial": jl.Fixed(), "emission.weights": jl.Free([[False], [True]])}
    )
    by_em, by_gradient = (
        jl.fit(initial_model, y, learner).check().model for learner in (jl.EM(), jl.Gradient())
    )
    assert by_em.emission.weights[0, 0] == 1
    assert by_em.emission.weights[1, 0] == pytest.approx(2, abs=0.05)
    assert_close(by_em, by_gradient, 1e-4)
    assert_close(jl.fit(by_gradient, y, PLAIN_EM, max_steps=5, tol=0).model, by_gradient, 1e-5)


def test_equal_batch_time_and_channel_sizes():
    rng = np.random.default_rng(0)
    model, ys = create_random_model(rng, 3, 3, k=0), rng.normal(size=(3, 3, 3))
    assert_close(jl.log_likelihood(model, ys[0]), oracle.log_likelihood(model, ys[0]))
    assert_close(
        jl.log_likelihood(model, ys), np.array([oracle.log_likelihood(model, y) for y in ys])
    )
    for y, shape in [(np.ones(3), r"\(3,\)"), (np.ones((3, 1)), r"\(3, 1\)")]:
        with pytest.raises(ValueError, match=rf"y has shape {shape}; expected \(T, 3\).*\(3, 3\)"):
            jl.log_likelihood(model, y)


@both_learners
def test_status_reports_each_outcome(learner):
    initial_model, y = create_local_level().constrain(NOISE_ONLY), create_random_walks(1, 50)[0]
    fitted = jl.fit(initial_model, y, learner).model
    initial_models = jax.tree.map(lambda a, b: np.stack([a, b, b]), fitted, initial_model)
    result = jl.fit_each(initial_models, np.stack([y, y * 1e3, y * 1e200]), learner, max_steps=2)
    assert result.status.tolist() == [jl.Status.CONVERGED, jl.Status.MAX_STEPS, jl.Status.FAILED]
    assert result.steps.tolist() == [0, 2, 0]
    assert_has_no_estimates(index_batch(result.model, 2), initial_model)


def test_causality():
    model, y, inputs = create_example()
    other = y.copy()
    other[-1] += 100
    a, b = (jl.filter(model, x, inputs=inputs).mean for x in (y, other))
    assert (a[:-1] == b[:-1]).all() and (a[-1] != b[-1]).all()
    a, b = (jl.predict(model, x, inputs=inputs).mean for x in (y, other))
    assert (a == b).all()


@pytest.mark.parametrize("chunk_length", [10, 1])
def test_filter_continues_from_a_forecast_state(chunk_length):
    model, y = create_local_level(), create_random_walks(1, 20)[0]
    expected, results = oracle.filter(model, y), []
    for chunk in y.reshape(-1, chunk_length, 1):
        results.append(jl.filter(model, chunk))
        state = jl.forecast(model, chunk, 1).state
        model = jl.LDS(jl.Gaussian(state.mean[0], state.cov[0]), model.dynamics, model.emission)
    assert_close(np.concatenate([result.mean for result in results]), expected.mean)
    assert_close(np.concatenate([result.cov for result in results]), expected.cov)
    assert_close(sum(result.log_likelihood for result in results), expected.log_likelihood)


def test_forecast():
    model, y, horizons = create_local_level(r=4.0), create_random_walks(1, 10)[0], np.arange(1.0, 4)
    last_variance, result = index_batch(jl.filter(model, y).cov, -1)[0, 0], jl.forecast(model, y, 3)
    assert_close(result.state.cov[:, 0, 0], last_variance + horizons)
    assert_close(result.cov[:, 0, 0], last_variance + horizons + 4)
    model_with_inputs = model.replace(
        {"dynamics.input_weights": [[2.0]], "emission.input_weights": [[10.0]]}
    )
    with_inputs = jl.forecast(
        model_with_inputs, y, 3, inputs=np.concatenate([np.zeros(10), np.ones(3)])
    )
    assert_close(with_inputs.mean[:, 0] - result.mean[:, 0], 2 * horizons + 10)


@pytest.mark.parametrize("unit", [1e-5, 1e5])
def test_results_are_equivariant_to_units(unit):
    def rescale_model(model):
        powers = {"mean": 1, "bias": 1, "input_weights": 1, "cov": 2, "weights": 0}
        return model.replace(
            {p: x * unit ** powers[p.split(".")[1]] for p, x in model.fields().items()}
        )

    model, y, inputs = create_example()
    result = jl.smooth(
        *cast_pytree((rescale_model(model), y * unit), np.float32), inputs=np.float32(inputs)
    )
    expected = oracle.smooth(model, y, inputs)
    assert_close((result.mean / unit, result.cov / unit**2), (expected.mean, expected.cov), 1e-4)
    initial_model, y = create_local_level().constrain(NOISE_ONLY), create_random_walks(1, 50)[0]
    for learner in (jl.EM(), jl.Gradient()):
        unscaled_fit, scaled_fit = (
            jl.fit(initial_model, y, learner),
            jl.fit(rescale_model(initial_model), y * unit, learner),
        )
        assert scaled_fit.steps == unscaled_fit.steps
        assert_close(scaled_fit.model.dynamics.cov / unit**2, unscaled_fit.model.dynamics.cov, 1e-8)


def test_many_channels_allocate_no_square_array():
    rng = np.random.default_rng(0)
    model, y = create_random_model(rng, 3, 2000, k=0, diagonal=True), rng.normal(size=(2, 2000))
    y[rng.random(y.shape) < 0.1] = np.nan
    first_step_only = np.stack([y[0], np.full(2000, np.nan)])
    assert_close(jl.log_likelihood(model, first_step_only), oracle.log_likelihood(model, y[:1]))
    for function in (jax.grad(jl.log_likelihood), jl.smooth, lambda *args: jl.fit(*args, jl.EM())):
        assert "2000x2000" not in jax.jit(function).lower(model, y).as_text()
