"""Each update form and fast path against the standard recursion or dense conditioning."""

import contextlib

import hard_cases
import jax
import numpy as np
import oracle
import pytest
from examples import (
    SAME_SHAPE_KINDS,
    assert_close,
    cast_pytree,
    create_example,
    create_local_level,
    create_random_model,
    index_batch,
)
from forms import force_update_form, patch_kernels
from test_hard_cases import TOLERANCES, to_model

import jaxlds as jl
from jaxlds import backend
from jaxlds.api import arguments
from jaxlds.inference.kalman import (
    backward,
    dispatch,
    moments,
    observation_reduction,
    parallel,
    steady_state,
)
from jaxlds.inference.kalman.system import System, UpdateForm
from jaxlds.inference.statistics import StatisticsRequest
from jaxlds.models.flat_model import flatten_lds

PARALLEL = jl.Kalman(parallel=True)


@contextlib.contextmanager
def disable_fallback(module):
    """Use the results of the fast path `module.run`, even if it reports them as invalid."""
    run, calls = module.run, []

    def run_unchecked(*args, **options):
        calls.append(options)
        return run(*args, **options)[0], np.True_

    with patch_kernels() as patch:
        patch.setattr(module, "run", run_unchecked)
        yield
    assert calls, "The fast path did not run"


@contextlib.contextmanager
def record_predicate(name):
    """Record the values of the predicate `name` of `dispatch`. True selects its fast path."""
    predicate, values = getattr(dispatch, name), []

    def record(*args):
        jax.debug.callback(lambda x: values.append(bool(x)), value := predicate(*args))
        return value

    with patch_kernels() as patch:
        patch.setattr(dispatch, name, record)
        yield values


@backend.standard_numerics()
def run_e_step(model, y, inputs=None, method=None):
    """The likelihood, its gradient in every field, and the sufficient statistics."""
    flat_model = flatten_lds(model)
    request = StatisticsRequest(frozenset(flat_model.fields), None, True)
    statistics = (method or jl.Kalman()).compute_statistics(flat_model, y, inputs, request)[0]
    sums = [
        (counts, information, regressors and regressors.recentre(0 * regressors.origin))
        for counts, information, regressors in statistics.blocks.values()
    ]
    return statistics.log_likelihood, statistics.gradient, sums


def jit_smoother_and_e_step(method=None):
    return jax.jit(
        lambda model, y, inputs=None: (
            jl.smooth(model, y, inputs=inputs, method=method),
            run_e_step(model, y, inputs, method),
        )
    )


def run_standard_recursion(*cases):
    with force_update_form(UpdateForm.SEQUENTIAL):
        run = jit_smoother_and_e_step()
        return [run(*case) for case in cases]


def create_observations(rng, length, m):
    """Observations with one partly missing step, three missing steps and trailing padding."""
    y = rng.normal(size=(length, m))
    y[length // 3, 0] = y[length // 2 : length // 2 + 3] = y[-4:] = np.nan
    return y


@pytest.fixture(scope="module")
def long_cases():
    """Pairs of a case and its expected results. All cases have the same shapes.

    The covariances are regular, singular, initially vague, slowly decreasing and periodic.
    """
    rng = np.random.default_rng(0)
    models = [create_example(kind)[0] for kind in SAME_SHAPE_KINDS[:2]]
    models.append(models[0].replace({"initial.cov": 1e6 * np.eye(3)}))
    static = {"dynamics.weights": np.eye(3), "dynamics.cov": np.zeros((3, 3))}
    models.append(models[0].replace(static | {"initial.cov": 1e-15 * np.eye(3)}))
    unobserved = {"dynamics.weights": np.eye(3)[[1, 2, 0]], "emission.weights": np.zeros((2, 3))}
    models.append(models[0].replace(static | unobserved))
    cases = [
        (model, create_observations(rng, 1500, 2), rng.normal(size=(1500, 2))) for model in models
    ]
    return list(zip(cases, run_standard_recursion(*cases), strict=True))


def test_joint_form_with_steady_state_matches_the_sequential_form(long_cases):
    with force_update_form(UpdateForm.JOINT):
        run = jit_smoother_and_e_step()
        for case, expected in long_cases:
            assert_close(run(*case), expected, 1e-8)


def test_only_the_mean_part_runs_in_a_steady_state():
    covariance_steps = []

    def step(carry, x):
        halved = jax.pure_callback(
            lambda x: covariance_steps.append(1) or (x + 1) / 2, carry[0], carry[0]
        )
        return (halved * x[0], carry[1] + halved * x[1]), None

    ones, part = jax.numpy.ones((2000, 1)), steady_state.CovariancePart(lambda carry: carry[0], abs)
    xs = steady_state.RunLengthBuffer.create(ones, ones)
    (_, total), _ = steady_state.scan(step, (0 * ones[0], 0 * ones[0]), xs, part)
    assert_close(total, np.array([1999.0]), 1e-13)
    assert 45 < len(covariance_steps) < 80


def test_slowly_decreasing_variance_is_not_a_steady_state():
    """The variance of a constant state decreases by only a few ULPs at each step."""
    model = cast_pytree(arguments.prepare_model(create_local_level(q=0.0, p0=1e-6)), np.float32)
    with force_update_form(UpdateForm.JOINT):
        cov = jax.jit(lambda y: jl.filter(model, y).cov)(np.zeros(40_000, np.float32))
    np.testing.assert_allclose(cov[-1, 0, 0], 1 / (1e6 + 40_000), 40_000 * 2.0**-24)


def test_long_sequence_uses_the_steady_state_only_if_missing_values_are_rare():
    rng = np.random.default_rng(0)
    model, y = create_random_model(rng, n=2, m=1, k=0), create_observations(rng, 50_000, 1)
    cases = [(model, y), (model, np.where(rng.random(y.shape) < 0.1, np.nan, y))]
    run = jit_smoother_and_e_step()
    with record_predicate("_reaches_steady_state") as is_steady:
        for case, expected in zip(cases, run_standard_recursion(*cases), strict=True):
            assert_close(run(*case), expected, 1e-8)
    assert (is_steady[0], is_steady[-1]) == (True, False)


def test_checkpointed_gradient_matches_the_standard_one(long_cases, monkeypatch):
    monkeypatch.setattr(backward, "MAX_RECORD_BYTES", 0)
    with force_update_form(UpdateForm.JOINT):
        run = jax.jit(lambda *case: run_e_step(*case))
        for case, (_, expected) in long_cases:
            assert_close(run(*case), expected, 1e-8)


def test_parallel_scan_equals_the_sequential_one(long_cases):
    with disable_fallback(parallel):
        run = jit_smoother_and_e_step(PARALLEL)
        for case, expected in long_cases:
            assert_close(run(*case), expected, 1e-8)


@pytest.mark.parametrize("kind", [*SAME_SHAPE_KINDS, "per step", "large"])
def test_parallel_inference_matches_the_joint_gaussian(kind):
    model, y, inputs = create_example(kind)
    for name in ("log_likelihood", "filter", "predict", "smooth"):
        actual = getattr(jl, name)(model, y, inputs=inputs, method=PARALLEL)
        assert_close(actual, getattr(oracle, name)(model, y, inputs), 1e-8)
    forecast = jl.forecast(model, y[:4], 3, inputs=inputs, method=PARALLEL)
    assert_close(forecast, oracle.forecast(model, y[:4], 3, inputs), 1e-8)


def test_parallel_gradient_of_a_high_level_in_float32():
    """The gradient multiplies any mismatch at a segment boundary by the level."""
    rng = np.random.default_rng(0)
    y = 3000 + rng.normal(size=1000).cumsum() + rng.normal(size=1000)
    model, y = cast_pytree((arguments.prepare_model(create_local_level(p0=1e7)), y), np.float32)
    expected = jax.grad(jl.log_likelihood)(*cast_pytree((model, y), float))
    with disable_fallback(parallel):
        actual = jax.jit(jax.grad(lambda model: jl.log_likelihood(model, y, method=PARALLEL)))(
            model
        )
    assert abs(actual.emission.weights - expected.emission.weights) < 0.05


def test_parallel_scan_falls_back_if_its_elements_overflow():
    """A segment conditions on its first state, which is explosive and has no process noise."""
    model = jl.LDS(jl.Gaussian([0.0], [1.0]), jl.Linear([[1e20]], [0.0]), jl.Linear([[1.0]], [1.0]))
    y = np.random.default_rng(0).normal(size=(2000, 1))
    system = System.from_model(
        flatten_lds(arguments.prepare_model(model)), jax.numpy.asarray(y), None
    )
    with backend.standard_numerics():
        assert not jax.jit(lambda: parallel.run(32, system, moments.log_likelihood)[1])()
    assert_close(jl.log_likelihood(model, y, method=PARALLEL), jl.log_likelihood(model, y))


@pytest.fixture(scope="module")
def diffuse_case():
    rng = np.random.default_rng(0)
    model = create_random_model(rng, k=0)
    case = jl.LDS(jl.Diffuse(), model.dynamics, model.emission), create_observations(rng, 600, 2)
    return case, run_standard_recursion(case)[0]


@pytest.mark.parametrize("form", [UpdateForm.JOINT, None], ids=["joint", "parallel"])
def test_diffuse_initial_state(diffuse_case, form):
    case, expected = jax.tree.map(lambda x: x, diffuse_case)  # A copy, for `pop` below.
    with force_update_form(form) if form else disable_fallback(parallel):
        actual = jit_smoother_and_e_step(None if form else PARALLEL)(*case)
    # The mean of a diffuse state does not affect the likelihood: its gradient is rounding error.
    for _, (_, gradient, _) in (actual, expected):
        assert np.abs(gradient.pop("initial.mean")).max() < 1e-12
    assert_close(actual, expected, 1e-8)


def create_wide_case(seed=0, length=12, m=30):
    rng = np.random.default_rng(seed)
    model, y = create_random_model(rng, m=m, diagonal=True), rng.normal(size=(length, m))
    y[rng.random(y.shape) < 0.3] = y[3] = y[5, 2:] = y[-1] = np.nan
    return model, y, rng.normal(size=(length, 2))


def test_observation_reduction_matches_the_standard_recursion():
    model, y, inputs = create_wide_case()
    weights = model.emission.weights
    unobserved = model.replace({"emission.weights": weights * [1, 1, 0]})
    cases = [(model, y, inputs), (unobserved, y, inputs)]
    expected = run_standard_recursion(*cases)
    assert_close(expected[0][0], oracle.smooth(*cases[0]))
    with disable_fallback(observation_reduction):
        run = jit_smoother_and_e_step()
        for case, expected_result in zip(cases, expected, strict=True):
            assert_close(run(*case), expected_result)


def test_observation_reduction_falls_back_for_a_nearly_noiseless_channel():
    model, y, inputs = create_wide_case()
    y[5] = np.nan
    compute_actual = jax.jit(
        jax.value_and_grad(lambda model: jl.log_likelihood(model, y, inputs=inputs))
    )
    with force_update_form(UpdateForm.SEQUENTIAL):
        compute_expected = jax.jit(lambda model: compute_actual(model)).lower(model).compile()
    for variance in (1e-13, 0):
        precise_model = model.replace({"emission.cov": np.append(variance, model.emission.cov[1:])})
        assert_close(compute_actual(precise_model), compute_expected(precise_model))


def test_observation_reduction_matches_the_joint_gaussian():
    model, y, inputs = create_wide_case()
    model = model.replace({"emission.cov": jl.PerStep(np.outer(range(1, 13), model.emission.cov))})
    with disable_fallback(observation_reduction):
        for name in ("log_likelihood", "filter", "predict"):
            actual = jax.jit(lambda y, name=name: getattr(jl, name)(model, y, inputs=inputs))(y)
            assert_close(actual, getattr(oracle, name)(model, y, inputs))
        forecast = jax.jit(lambda y: jl.forecast(model, y, 3, inputs=inputs))(y[:9])
    assert_close(forecast, oracle.forecast(model, y[:9], 3, inputs))


def test_sequences_with_one_model_and_missing_pattern_share_covariances(long_cases):
    (model, y, inputs), expected = long_cases[0]
    ys = y + np.arange(300)[::-1, None, None]
    run = jax.jit(jax.vmap(jit_smoother_and_e_step(), (None, 0, None)))
    with record_predicate("_shares_covariance") as shares_covariance:
        shared = jax.block_until_ready(run(model, ys, inputs))
    assert set(shares_covariance) == {True}
    shares_covariance.clear()
    assert_close(index_batch(shared, -1), expected, 1e-8)
    ys[1, 7, 0], ys[2, 7, 0] = np.nan, np.inf
    unshared = jax.block_until_ready(run(model, ys, inputs))
    assert set(shares_covariance) == {False}
    assert_close(index_batch(unshared, 0), index_batch(shared, 0), 1e-7)
    assert unshared[0].cov[1, 7].trace() > 1.01 * shared[0].cov[1, 7].trace()
    assert np.isnan(unshared[0].cov[2]).all()


def test_joint_form_falls_back_under_a_vague_prior_in_float32():
    case = hard_cases.create_constant_acceleration_case(0)
    with force_update_form(UpdateForm.JOINT):
        result = jax.jit(lambda *x: jl.smooth(*x))(
            *cast_pytree((to_model(case), case.y), np.float32)
        )
    outputs = result.log_likelihood, result.mean, result.cov
    assert (
        max(hard_cases.compute_errors(case, hard_cases.compute_reference(case), *outputs))
        <= TOLERANCES[np.float32][0]
    )


def test_memory_of_a_long_gradient_is_a_few_times_the_data():
    model = cast_pytree(create_random_model(np.random.default_rng(0), n=16, m=8, k=0), np.float32)
    model = jax.tree.map(lambda x: jax.ShapeDtypeStruct((64, *x.shape), x.dtype), model)
    y = jax.ShapeDtypeStruct((64, 100_000, 8), np.float32)
    gradient = jax.jit(jax.grad(lambda model, y: jl.log_likelihood(model, y).sum()))
    assert gradient.lower(model, y).compile().memory_analysis().temp_size_in_bytes < 4 * 4 * y.size
