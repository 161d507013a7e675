"""Extended and unscented filters: exact on linear models, and close to particles on a pendulum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from differences import (
    compute_central_difference,
    compute_inner_product,
    create_random_tangent,
    reduce_to_scalar,
)
from examples import assert_close, create_example, create_local_level, index_batch

import jaxlds as jl

KEY, STEP_COUNT = jax.random.key(0), 150
METHODS = {"Extended": jl.Extended(), "Unscented": jl.Unscented()}
both_methods = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def apply_affine(params, z, u):
    return params["weights"] @ z + params["bias"] + params["input_weights"] @ u


def convert_to_nonlinear(model):
    def convert_block(linear):
        params = {name: x for name, x in vars(linear).items() if name != "cov"}
        return jl.Nonlinear(apply_affine, linear.cov, params)

    return jl.SSM(model.initial, convert_block(model.dynamics), convert_block(model.emission))


@both_methods
@pytest.mark.parametrize("function_name", ["filter", "predict", "smooth"])
def test_moments_are_exact_on_linear_models(method, function_name):
    for kind in ("dense", "singular", "deterministic", "noiseless"):
        model, y, inputs = create_example(kind)
        nonlinear_model = convert_to_nonlinear(model)
        actual = getattr(jl, function_name)(nonlinear_model, y, inputs=inputs, method=method)
        expected = getattr(oracle, function_name)(model, y, inputs)
        assert actual.likelihood_kind == "approximation"
        assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected), 1e-7)


@both_methods
def test_gradient_is_exact_on_linear_models(method):
    gradient = jax.jit(
        jax.grad(
            lambda x, y, u: jl.log_likelihood(convert_to_nonlinear(x), y, inputs=u, method=method)
        )
    )
    for kind in ("dense", "singular", "deterministic", "noiseless"):
        model, y, inputs = create_example(kind)
        assert_close(
            gradient(model, y, inputs), jax.grad(jl.log_likelihood)(model, y, inputs=inputs), 1e-6
        )


def step_pendulum(gravity, z):
    velocity = z[1] - 0.05 * gravity * jnp.sin(z[0])
    return jnp.array([z[0] + 0.05 * velocity, velocity])


def measure_displacement(z):
    return jnp.sin(z[0])


def build_pendulum(gravity=9.8, noise=0.02):
    dynamics = jl.Nonlinear(step_pendulum, [1e-4, 0.01], params=gravity)
    return jl.SSM(
        jl.Gaussian([1.2, 0.0], [0.02, 0.02]), dynamics, jl.Nonlinear(measure_displacement, [noise])
    )


@functools.cache
def simulate_pendulum():
    with jax.core.eval_context():  # Its first call may be under a transformation.
        y = np.array(jl.simulate(KEY, build_pendulum(), STEP_COUNT)[1])
    y[40:45] = np.nan
    return y


@functools.cache
def compute_particle_references():
    y, particles = simulate_pendulum(), jl.Particle(KEY, 30_000)
    return (
        y,
        jl.filter(build_pendulum(), y, method=particles),
        jl.smooth(build_pendulum(), y, method=particles),
    )


@both_methods
@pytest.mark.optimised
def test_pendulum_is_close_to_a_large_particle_filter(method):
    y, *references = compute_particle_references()
    for function, reference in zip((jl.filter, jl.smooth), references, strict=True):
        actual = function(build_pendulum(), y, method=method)
        deviations = np.sqrt(np.diagonal(reference.cov, 0, 1, 2))
        assert abs((actual.mean - reference.mean) / deviations).mean() < 0.1
        assert abs(np.sqrt(np.diagonal(actual.cov, 0, 1, 2)) / deviations - 1).mean() < 0.05
        assert abs(actual.log_likelihood - reference.log_likelihood) < 0.3


def test_unscented_moments_of_a_square_are_exact():
    model = jl.SSM(
        jl.Gaussian([3.0], [4.0]), jl.Linear([[1.0]], [0.0]), jl.Nonlinear(jnp.square, [0.5])
    )
    predicted = jl.predict(model, np.array([np.nan, np.nan]))
    assert_close(predicted.mean[:, 0], np.full(2, 9.0 + 4))
    assert_close(predicted.cov[:, 0, 0], np.full(2, 4 * 9 * 4 + 2 * 4**2 + 0.5))


@both_methods
def test_gradient_in_a_closed_over_value_matches_differences(method):
    def compute_with_closure(gravity):
        model = build_pendulum()
        dynamics = jl.Nonlinear(lambda z: step_pendulum(gravity, z), model.dynamics.cov)
        return jl.log_likelihood(
            jl.SSM(model.initial, dynamics, model.emission), simulate_pendulum(), method=method
        )

    gravities = np.linspace(9, 10.5, 9)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_with_closure)))(gravities)

    def compute_with_params(gravity):
        return jl.log_likelihood(build_pendulum(gravity), simulate_pendulum(), method=method)

    assert_close(
        (values[2], gradients[2]),
        (
            compute_with_params(gravities[2]),
            compute_central_difference(compute_with_params, (gravities[2],), (1,)),
        ),
        1e-7,
    )


def test_smoother_derivatives_match_differences():
    model = jax.tree.map(np.asarray, build_pendulum())
    tangent = jax.tree.map(
        np.multiply, model, create_random_tangent(model, np.random.default_rng(0))
    )

    def summarise_smoother(model):
        return reduce_to_scalar(jl.smooth(model, simulate_pendulum()))

    assert_close(
        compute_inner_product(jax.grad(summarise_smoother)(model), tangent),
        compute_central_difference(summarise_smoother, (model,), (tangent,)),
        1e-6,
    )


def test_fit_each_recovers_the_gravity_of_each_pendulum():
    gravities = np.array([6.0, 8.0, 9.8, 11.0, 12.0])
    ys = jax.vmap(lambda key, g: jl.simulate(key, build_pendulum(g), STEP_COUNT)[1])(
        jax.random.split(KEY, 5), gravities
    )
    initial_model = build_pendulum(9.0, 0.2).constrain(
        {"initial": jl.Fixed(), "dynamics.cov": jl.Fixed()}
    )
    fit = jl.fit_each(
        initial_model,
        [y[: STEP_COUNT - i] for i, y in enumerate(ys)],
        jl.EM(),
        method=jl.Extended(),
    )
    assert index_batch(fit.check(), 0).likelihood_kind == "approximation"
    assert_close(fit.model.dynamics.params, gravities, 0.07)
    assert_close(np.log(fit.model.emission.cov / 0.02), np.zeros((5, 1)), 0.4, scale=1)


def test_hessian_of_a_parametric_identity_emission_matches_the_lds():
    def build_linear(noise):
        return create_local_level(r=noise)

    def build_nonlinear(noise):
        level = build_linear(noise)
        return jl.SSM(level.initial, level.dynamics, jl.Nonlinear(lambda z: z, level.emission.cov))

    def compute_hessian(build):
        y = np.arange(4.0)
        return jax.hessian(lambda noise: jl.log_likelihood(jl.Parametric(build, noise), y))(1.3)

    assert_close(compute_hessian(build_nonlinear), compute_hessian(build_linear))


def test_function_with_primitives_that_kernels_do_not_support():
    """The dynamics call a linear solver and a scatter, on a batch of sequences."""
    matrix = np.array([[2.0, 1.0], [0.0, 1.5]])

    def solve_and_scatter(z):
        return jnp.linalg.solve(matrix, z).at[jnp.array([1, 0])].add(1.0)

    linear = jl.Linear(np.linalg.inv(matrix), [0.3, 0.2], bias=np.ones(2))
    initial, emission = jl.Gaussian(np.zeros(2), np.ones(2)), jl.Linear([[1.0, 0.5]], [0.4])
    ys = np.random.default_rng(0).normal(size=(9, 5, 1))
    actual = jl.log_likelihood(
        jl.SSM(initial, jl.Nonlinear(solve_and_scatter, linear.cov), emission),
        ys,
        method=jl.Extended(),
    )
    assert_close(actual[8], oracle.log_likelihood(jl.LDS(initial, linear, emission), ys[8]))
