"""Tied, isotropic, block and stable fields, `Parametric` models, priors and restarts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from examples import (
    LEARNERS,
    NILE,
    NOISE_ONLY,
    PLAIN_EM,
    all_learners,
    assert_close,
    assert_nondecreasing,
    both_learners,
    create_local_level,
    create_random_model,
    index_batch,
    simulate_sequences,
    stack_pytrees,
)
from scipy import linalg, optimize

import jaxlds as jl
from jaxlds import structural


def assert_at_maximum(fit, ys, inputs=None, prior=lambda model: 0):
    """The oracle's objective has zero derivative along random directions in the free parameters."""
    params, build = jl.unconstrained(fit.model)
    rng = np.random.default_rng(0)

    def compute_objective(direction, h):
        model = jax.device_get(build(jax.tree.map(lambda x, dx: x + h * dx, params, direction)))
        joint = oracle.JointGaussian(model, ys.shape[1], inputs)
        return sum(joint.condition_on(y, size=0)[2] for y in ys) + prior(model)

    for _ in range(2):
        direction = jax.tree.map(lambda x: rng.normal(size=x.shape), params)
        below, centre, above = (compute_objective(direction, h) for h in (-1e-4, 0, 1e-4))
        assert centre == pytest.approx(float(fit.history[-1]), abs=1e-7)
        assert abs(above - below) < 0.1 * (2 * centre - above - below)


CONSTRAINT_SETS = {
    "weights": {
        "dynamics.weights": jl.Tied([[0, 1, -1], [1, 0, -1], [-1, -1, 2]]),
        "dynamics.cov": jl.Isotropic(),
        "emission.weights": jl.Fixed(),
        "emission.bias": jl.Tied([0, 0]),
        "emission.cov": jl.Blocks([1, 1]),
    },
    "covariance": {
        "dynamics.weights": jl.Fixed(),
        "dynamics.cov": jl.Blocks([2, 1]),
        "emission.weights": jl.Fixed(),
        "emission.cov": jl.Tied([[0, 1], [1, 0]]),
    },
}


@pytest.mark.parametrize("constraints", CONSTRAINT_SETS.values(), ids=CONSTRAINT_SETS)
def test_learners_reach_the_constrained_maximum(constraints):
    model = create_random_model(np.random.default_rng(0), k=0).replace(
        {"emission.bias": np.ones(2)}
    )
    ys, _ = simulate_sequences(model, 0, sequence_count=40, length=25)
    model = model.constrain({"initial": jl.Fixed()} | constraints)
    fits = [jl.fit(model, ys, learner).check() for learner in LEARNERS.values()]
    assert_close(fits[0].log_likelihood, fits[1].log_likelihood)
    assert_at_maximum(fits[0], ys)
    for fit in (*fits, jl.fit(model, ys, PLAIN_EM, max_steps=30, tol=0)):
        assert_nondecreasing(fit.history)
        for path, constraint in constraints.items():
            value, labels = np.asarray(fit.model.fields()[path]), model.get_labels(path)
            assert all(np.ptp(value[labels == label]) == 0 for label in range(labels.max() + 1))
            expected = (
                0 * value
                if isinstance(constraint, jl.Blocks | jl.Isotropic)
                else model.fields()[path]
            )
            assert (value == expected)[labels < 0].all()


def test_m_step_for_tied_variances_is_their_mean():
    model = create_random_model(np.random.default_rng(0), diagonal=True, k=1)
    model = model.replace({"dynamics.cov": np.full(3, 0.7), "emission.cov": np.ones(2)})
    ys, inputs = simulate_sequences(model, 0, sequence_count=5, length=25, missing_rate=0)
    untied = oracle.compute_em_step(model, ys, [inputs] * len(ys))
    q, r = untied.dynamics.cov.diagonal(), untied.emission.cov.diagonal()
    model = model.constrain({"dynamics.cov": jl.Tied([4, 9, 4]), "emission.cov": jl.Isotropic()})
    tied = jl.fit(model, ys, PLAIN_EM, inputs=inputs, max_steps=1, tol=0).model
    assert_close(tied.dynamics.cov, np.array([q[::2].mean(), q[1], q[::2].mean()]))
    assert_close(tied.emission.cov, np.full(2, r.mean()))


@both_learners
def test_stable_constraint_is_active_only_for_explosive_data(learner):
    model = jl.LDS(
        jl.Gaussian([0, 0], [1, 1]), jl.Linear(np.eye(2), [1, 1]), jl.Linear(np.eye(2), [0.1, 0.1])
    )
    model = model.constrain({"initial": jl.Fixed(), "emission": jl.Fixed()})
    stable = model.constrain({"dynamics.weights": jl.Stable(0.98)})
    for radius in (1.02, 0.96, 0.6):
        truth = model.replace({"dynamics.weights": [[radius, 0.2], [0, 0.4]]})
        ys, _ = simulate_sequences(truth, 0, sequence_count=40, length=25)
        fit = jl.fit(stable, ys, learner).check()
        assert_nondecreasing(fit.history)
        fitted_radius = abs(np.linalg.eigvals(fit.model.dynamics.weights)).max()
        assert fit.at_boundary["dynamics.weights"].all() == (radius > 1)
        if radius > 1:
            assert 0.98 - 1e-6 < fitted_radius < 0.98 + 1e-12
        else:
            assert_close(fit.log_likelihood, jl.fit(model, ys).log_likelihood)


def compute_log_prior(model):
    """Log-normal on Q, where it dominates the likelihood, and inverse-gamma on R."""
    q, r = model.dynamics.cov[0], model.emission.cov[0]
    return -(((jnp.log(q) - 8) / 0.01) ** 2) / 2 - 11 * jnp.log(r) - 5e4 / r


@functools.cache
def find_posterior_mode():
    def compute_loss(x):
        model = create_local_level(*np.exp(x), 1e7)
        return -oracle.log_likelihood(model, NILE[:, None]) - float(compute_log_prior(model))

    return optimize.minimize(compute_loss, [8, 9], method="Nelder-Mead", tol=1e-7)


@all_learners
def test_fit_with_a_prior_reaches_the_posterior_mode(learner):
    model, expected = create_local_level(1e3, 1e4, 1e7).constrain(NOISE_ONLY), find_posterior_mode()
    fit = jl.fit(model, NILE, learner, prior=compute_log_prior).check()
    assert_nondecreasing(fit.history)
    assert_close(fit.history[-1], -expected.fun)
    assert_close(fit.log_likelihood, oracle.log_likelihood(fit.model, NILE[:, None]))
    assert not any(flags.any() for flags in fit.at_boundary.values())


TIMES = np.random.default_rng(0).exponential(1, 80).cumsum()


def build_ornstein_uhlenbeck(params):
    """An Ornstein-Uhlenbeck process, observed with noise at irregular times."""
    rate, diffusion, noise = jnp.exp(params["logs"])
    dynamics = jl.discretize([[-rate]], [diffusion], TIMES)
    return jl.LDS(jl.Stationary(), dynamics, jl.Linear([[1]], [noise], [params["mean"]]))


def build_in_closed_form(params):
    """The same model without `discretize`, whose derivatives are slow to compile."""
    rate, diffusion, noise = jnp.exp(params["logs"])
    decay = jnp.exp(-rate * np.diff(TIMES, prepend=0))[:, None]
    variance = diffusion / (2 * rate)
    dynamics = jl.Linear(jl.PerStep(decay[:, None]), jl.PerStep(variance * (1 - decay**2)))
    emission = jl.Linear([[1]], [noise], [params["mean"]])
    return jl.LDS(jl.Gaussian([0], [variance]), dynamics, emission)


@functools.cache
def fit_gaussian_process():
    """Return Ornstein-Uhlenbeck data, and their maximum likelihood fit by a dense solver."""

    def compute_covariance(logs):
        rate, diffusion, noise = np.exp(logs)
        correlation = np.exp(-rate * abs(TIMES - TIMES[:, None]))
        return diffusion / (2 * rate) * correlation + noise * np.eye(80)

    rng = np.random.default_rng(1)
    ys = rng.multivariate_normal(np.full(80, 3), compute_covariance([-1, 0, -1]), 10)

    def compute_loss(x):
        cov = compute_covariance(x[:3])
        squares = ((ys - x[3]).T * np.linalg.solve(cov, (ys - x[3]).T)).sum()
        return (10 * np.linalg.slogdet(2 * np.pi * cov)[1] + squares) / 2

    return ys[..., None], optimize.minimize(compute_loss, [-1, 0, -1, 3])


@all_learners
def test_parametric_model_in_continuous_time(learner):
    """Every learner calls `build` through the same objective, so one checks `discretize`."""
    ys, expected = fit_gaussian_process()
    build = build_ornstein_uhlenbeck if learner is LEARNERS["Gradient"] else build_in_closed_form
    fit = jl.fit(jl.Parametric(build, {"logs": [1, 2, 1], "mean": 0}), ys, learner).check()
    assert_nondecreasing(fit.history)
    assert_close(fit.log_likelihood, -expected.fun)
    assert_close(fit.model.params["logs"], expected.x[:3], 1e-3)


def test_parametric_stack():
    models = stack_pytrees(
        [
            jl.Parametric(build_ornstein_uhlenbeck, {"logs": [-1.0, 0, x], "mean": x})
            for x in (0.0, 1, 2)
        ]
    )
    y = np.sin(TIMES)
    log_likelihoods = jl.log_likelihood(models, y)
    assert_close(
        log_likelihoods[2],
        oracle.log_likelihood(build_ornstein_uhlenbeck(index_batch(models, 2).params), y[:, None]),
    )
    with pytest.raises(ValueError, match="one more leading axis on each"):
        jl.log_likelihood(models.replace({"mean": 1.0}), y)
    with pytest.raises(ValueError, match="expected 70 steps"):
        jl.log_likelihood(models, y[:70])


@pytest.mark.parametrize("constraint", [jl.Stable(), jl.Invertible()])
def test_any_unconstrained_parameters_give_a_stationary_polynomial(constraint):
    sign = 1 if type(constraint) is jl.Stable else -1
    model = structural.model(NILE, structural.arma(3)).constrain({"arma.ar": constraint})
    model = model.replace({"arma.ar": sign * np.array([0.3, -0.2, 0.1])})
    params, build = jl.unconstrained(model)
    assert_close(build(params), model)
    for angles in 5 * np.random.default_rng(0).normal(size=(10, 3)):
        coefficients = sign * build(params | {"arma.ar": angles}).params["arma.ar"]
        assert abs(np.roots([1, *-coefficients])).max() < 1


def test_first_order_optimizer_fits_a_structural_model():
    fit = jl.fit(
        structural.model(NILE, structural.level()), NILE, jl.Gradient(optax.adam(0.05)), tol=1e-5
    )
    assert fit.check().log_likelihood == pytest.approx(-633.4646, abs=1e-3)


def test_restarts_find_the_higher_of_two_maxima():
    time = np.arange(120)
    y = 3 * np.sin(2 * np.pi * time / 4.3) + np.sin(2 * np.pi * time / 17)
    y += 0.3 * np.random.default_rng(0).normal(size=120)
    model = structural.model(y, structural.cycle(3, 40, damped=False)).replace(
        {"cycle.period": 17.0, "cycle.variance": 1e-4}
    )
    single_run, best = (jl.fit(model, y, restarts=count).check() for count in (0, 24))
    assert single_run.model.params["cycle.period"] == pytest.approx(17, abs=0.5)
    assert best.model.params["cycle.period"] == pytest.approx(4.3, abs=0.05)
    assert best.history[best.steps] == best.log_likelihood > single_run.log_likelihood + 50


def test_discretize_matches_the_matrix_exponential():
    drift, bias = np.array([[-0.3, 2.0], [-1.0, -40.0]]), np.array([5e6, -1e6])
    diffusion, times = 1e12 * np.array([[1, 0.5], [0.5, 2]]), np.array([0, 1e-3, 0.5, 500]) + 1e6
    dynamics = jl.discretize(drift, diffusion, times, bias)
    stationary_cov, mean = (
        linalg.solve_continuous_lyapunov(drift, -diffusion),
        -np.linalg.solve(drift, bias),
    )
    for t, interval in enumerate(np.diff(times), 1):
        weights = linalg.expm(drift * interval)
        assert_close(dynamics.weights.values[t], weights)
        assert_close(dynamics.cov.values[t], stationary_cov - weights @ stationary_cov @ weights.T)
        assert_close(dynamics.bias.values[t], mean - weights @ mean)
    with pytest.raises(ValueError, match=r"times\[2\] is 1.*never decrease"):
        jl.discretize(drift, diffusion, [0, 2, 1])


def test_discretize_with_irregular_and_repeated_times():
    def compute_likelihood(q, times, y):
        dynamics = jl.discretize([[0, 1], [0, 0]], [0, q], times)
        return jl.log_likelihood(jl.LDS(jl.Diffuse(), dynamics, jl.Linear([[1, 0]], [1])), y)

    cov = jl.discretize([[0, 1], [0, 0]], [0, 3], [0, 2]).cov.values[1]
    assert_close(cov, np.array([[8.0, 6], [6, 6]]))
    results = [
        jax.value_and_grad(compute_likelihood)(2.0, np.array(times), np.array(y))
        for times, y in [
            ([0, 0.1, 0.1, 5, 5], [1, 2, 1.5, 9, np.nan]),
            ([0, 0.1, 0.1, 3, 5], [1, 2, 1.5, np.nan, 9]),
        ]
    ]
    assert np.isfinite(results).all()
    assert_close(*results)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"emission.weights": jl.Stable()}, "applies to dynamics.weights"),
        ({"dynamics.cov": jl.Blocks([1, 1])}, "do not add up"),
        ({"emission.weights": jl.Isotropic()}, "square matrix"),
        ({"emission.cov": jl.Tied([[0, 1], [2, 0]])}, "symmetric"),
        ({"initial.mean": jl.Tied([0, 0])}, r"expected \(3,\)"),
        ({"initial.mean": jl.Positive()}, "Parametric"),
    ],
)
def test_constraint_that_is_invalid_for_its_field_raises(constraints, message):
    with pytest.raises(ValueError, match=message):
        create_random_model(np.random.default_rng(0)).constrain(constraints)
