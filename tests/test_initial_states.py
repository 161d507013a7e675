"""Diffuse and stationary initial states, against least squares and SciPy's Lyapunov solver."""

import dataclasses

import jax
import numpy as np
import oracle
import pytest
from differences import compute_central_difference, compute_inner_product, reduce_to_scalar
from examples import (
    LEARNERS,
    NILE,
    PLAIN_EM,
    assert_close,
    assert_nondecreasing,
    both_learners,
    cast_pytree,
    create_example,
    simulate_sequences,
    stack_pytrees,
)

import jaxlds as jl

VARIANCES_ONLY = {"dynamics.weights": jl.Fixed(), "emission.weights": jl.Fixed()}


def create_initial_state_example(kind, seed=0):
    """The dense example with another initial state, and missing values in the diffuse period."""
    model, y, inputs = create_example("large" if kind == "large" else "dense", seed)
    y[0, 1:] = np.nan
    if kind == "mixed":
        weights = model.dynamics.weights * np.array([[1, 1, 1], [0, 1, 0], [1, 1, 1]])
        model = model.replace({"dynamics.weights": weights})
        initial = (jl.Gaussian(np.array([1.5]), np.array([0.7])), jl.Stationary(1), jl.Diffuse(1))
    else:
        initial = jl.Stationary() if kind == "stationary" else jl.Diffuse()
    return dataclasses.replace(model, initial=initial), y, inputs


def create_ar1_model(initial, a=1.0):
    return jl.LDS(initial, jl.Linear([[a]], [1.0]), jl.Linear([[1.0]], [1.0]))


@pytest.mark.parametrize("kind", ["diffuse", "stationary", "mixed", "large"])
@pytest.mark.parametrize("function_name", ["log_likelihood", "filter", "predict", "smooth"])
def test_inference_matches_the_oracle(kind, function_name):
    for seed in range(3):
        model, y, inputs = create_initial_state_example(kind, seed)
        expected = getattr(oracle, function_name)(model, y, inputs)
        actual = getattr(jl, function_name)(model, y, inputs=inputs)
        # The mean of a state that is still diffuse is arbitrary.
        expected = jax.tree.map(lambda a, b: np.where(np.isnan(b), a, b), actual, expected)
        assert_close(actual, expected, 1e-8)


def test_forecast_and_posterior_samples():
    model, y, inputs = create_initial_state_example("mixed")
    assert_close(
        jl.forecast(model, y[:5], 2, inputs=inputs), oracle.forecast(model, y[:5], 2, inputs)
    )
    ys, expected = np.repeat(y[None], 4000, 0), oracle.smooth(model, y, inputs)
    samples = np.asarray(jl.sample_posterior(jax.random.key(0), model, ys, inputs=inputs))
    z_scores = (samples - expected.mean) / np.sqrt(np.diagonal(expected.cov, axis1=1, axis2=2))
    assert abs(z_scores.mean(0)).max() < 0.07
    assert abs(z_scores.std(0) - 1).max() < 0.05


@pytest.mark.parametrize(
    ("function_name", "kind"),
    [("log_likelihood", kind) for kind in ("diffuse", "stationary", "mixed", "large")]
    + [("smooth", "diffuse")],
)
def test_gradient(function_name, kind):
    args = create_initial_state_example(kind)
    rng = np.random.default_rng(1)
    model, *rest = jax.tree.map(lambda x: 0.1 * rng.normal(size=x.shape) * (x != 0), args)
    covs = {path: x + x.T for path, x in model.fields().items() if path.endswith("cov")}
    tangent = model.replace(covs), *rest
    gradient = jax.jit(
        jax.grad(lambda a: reduce_to_scalar(getattr(jl, function_name)(*a[:2], inputs=a[2])))
    )(args)
    expected = compute_central_difference(
        lambda *a: reduce_to_scalar(getattr(oracle, function_name)(*a)), args, tangent
    )
    assert_close(compute_inner_product(gradient, tangent), expected, 1e-7)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-6), (np.float32, 2e-3)])
def test_hessian_with_a_diffuse_initial_state(dtype, tol):
    def compute_likelihood(x, function=jl.log_likelihood):
        dynamics = jl.Linear(x[0] * np.triu(np.ones((2, 2), dtype)), 1e3 * x[1:3])
        model = jl.LDS(jl.Diffuse(), dynamics, jl.Linear(np.eye(1, 2, dtype=dtype), 1e4 * x[3:]))
        return function(model, NILE[:30, None].astype(dtype))

    x, v = np.array([0.99, 1.0, 0.1, 1.5]), np.array([0.02, 1.0, 0.1, -0.5])
    values = [compute_likelihood(x + h * v, oracle.log_likelihood) for h in (-2e-3, 0, 2e-3)]
    hessian = jax.jit(jax.hessian(compute_likelihood))(x.astype(dtype))
    assert v @ hessian @ v == pytest.approx(np.diff(values, 2)[0] / 4e-6, rel=max(tol, 1e-4))


@both_learners
def test_nile_in_any_units_and_at_any_level(learner):
    model = create_ar1_model(jl.Diffuse()).constrain(VARIANCES_ONLY)
    for unit, level in [(1, 0), (1e-9, 0), (1e6, 0), (1, 1e9)]:
        result = jl.fit(model, level + unit * NILE, learner).check()
        assert result.model.emission.cov[0] / unit**2 == pytest.approx(15098.5, abs=0.6)
        assert result.model.dynamics.cov[0] / unit**2 == pytest.approx(1469.2, abs=0.2)
        assert result.log_likelihood + 99 * np.log(unit) == pytest.approx(-633.4646, abs=1e-4)


def test_em_step_with_a_diffuse_initial_state_matches_the_oracle():
    model, y, inputs = create_initial_state_example("diffuse")
    ys = [y + np.random.default_rng(seed).normal(size=y.shape) for seed in range(4)]
    result = jl.fit(model, ys, PLAIN_EM, inputs=inputs, max_steps=1, tol=0).model
    expected = oracle.compute_em_step(model, ys, [inputs] * 4)
    assert_close((result.dynamics, result.emission), (expected.dynamics, expected.emission))


def test_learners_agree_with_a_mixed_initial_state():
    truth, _, _ = create_initial_state_example("mixed")
    ys, inputs = simulate_sequences(truth, 0, sequence_count=40, length=25)
    fixed = dict.fromkeys(
        ["emission.weights", "dynamics.input_weights", "emission.bias"], jl.Fixed()
    )
    model = truth.constrain(
        fixed | {"dynamics.weights": jl.Free(np.eye(3)), "dynamics.cov": jl.Isotropic()}
    )
    fits = [jl.fit(model, ys, learner, inputs=inputs).check() for learner in LEARNERS.values()]
    assert_close(fits[0].log_likelihood, fits[1].log_likelihood)
    assert_close(
        fits[0].log_likelihood, sum(oracle.log_likelihood(fits[0].model, y, inputs) for y in ys)
    )
    assert_nondecreasing(jl.fit(model, ys, PLAIN_EM, inputs=inputs, max_steps=30, tol=0).history)


def test_near_a_unit_root():
    missing = np.array([np.nan])
    variance = jl.filter(create_ar1_model(jl.Stationary(), 0.999999), missing).cov[0, 0, 0]
    assert variance == pytest.approx(500000.25, abs=1e-3)
    with pytest.raises(ValueError, match=r"spectral radius .* 1\.0.*Diffuse"):
        jl.filter(create_ar1_model(jl.Stationary()), missing)
    models = stack_pytrees([create_ar1_model(jl.Stationary(), a) for a in (0.5, 1.0, -1.0, 1.2)])
    assert np.isnan(jax.jit(jl.log_likelihood)(models, NILE)).tolist() == [False, True, True, True]

    # For a random walk, the maximum is near the boundary of stationarity.
    random_walk = np.random.default_rng(0).normal(size=500).cumsum() + 300
    model = create_ar1_model(jl.Stationary(), 0.5).constrain({"emission.weights": jl.Fixed()})
    assert 0.999 < jl.fit(model, random_walk).check().model.dynamics.weights[0, 0] < 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rotation_is_not_stationary_despite_rounding(dtype):
    angles = np.linspace(0.1, 3, 50)
    rotations = np.moveaxis(
        [[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]], 2, 0
    )
    models = stack_pytrees(
        [jl.LDS(jl.Stationary(), jl.Linear(a, [1, 1]), jl.Linear([[1, 0]], [1])) for a in rotations]
    )
    assert np.isnan(jax.jit(jl.log_likelihood)(*cast_pytree((models, NILE), dtype))).all()


def test_stationary_block_cannot_depend_on_other_states():
    model, y, inputs = create_initial_state_example("mixed")
    with pytest.raises(ValueError, match=r"dynamics.weights\[1, 0\].*cannot depend"):
        jl.smooth(model.replace({"dynamics.weights": np.full((3, 3), 0.1)}), y, inputs=inputs)


def test_undetermined_diffuse_state():
    trend = jl.LDS(jl.Diffuse(), jl.Linear([[1, 1], [0, 1]], [1, 1]), jl.Linear([[1, 0]], [1]))
    too_few, enough = np.array([1.0, np.nan, np.nan, np.nan]), np.array([1.0, 2.0, 2.5, 7.0])
    for function in (jl.log_likelihood, jl.smooth, lambda *args: jl.forecast(*args, 2)):
        with pytest.raises(ValueError, match="do not determine"):
            function(trend, too_few)
    assert jl.filter(trend, too_few).cov[0].tolist() == [[1, np.inf], [np.inf, np.inf]]
    result = jl.smooth(trend, [too_few, enough])
    assert np.isnan(result.log_likelihood).tolist() == [True, False]
    assert np.argwhere(np.isfinite(result.mean[0])).tolist() == [[0, 0]]  # The first level.
    assert np.isfinite(result.mean[1]).all()
    result = jl.fit_each(trend.constrain(VARIANCES_ONLY), [too_few, enough[:2], enough])
    assert result.status.tolist() == [jl.Status.UNDETERMINED] * 2 + [jl.Status.CONVERGED]
    with pytest.raises(ValueError, match="no distribution"):
        jl.simulate(jax.random.key(0), trend, 3)


def test_tuple_of_blocks():
    blocks = jl.Gaussian([1.0], [2.0]), jl.Diffuse(1), jl.Gaussian([3.0], [[4.0]])
    model, y, inputs = create_example()
    model = dataclasses.replace(model, initial=blocks)
    state = jl.predict(model, y, inputs=inputs).state
    assert np.diag(state.cov[0]).tolist() == [2, np.inf, 4]
    assert state.mean[0, ::2].tolist() == [1, 3]
    with pytest.raises(ValueError, match="needs a positive size"):
        dataclasses.replace(model, initial=(jl.Diffuse(), jl.Stationary(1)))
    with pytest.raises(ValueError, match=r"dynamics.weights has shape \(3, 3\); expected \(2, 2\)"):
        jl.smooth(dataclasses.replace(model, initial=(jl.Diffuse(2),)), y, inputs=inputs)
