"""Derivatives against finite differences. The oracle is smooth at a singular covariance."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from differences import compute_central_difference, compute_inner_product, reduce_to_scalar
from examples import (
    KINDS,
    SAME_SHAPE_KINDS,
    STEPS,
    assert_close,
    create_example,
    create_local_level,
    create_random_model,
    index_batch,
    stack_pytrees,
)

import jaxlds as jl


def create_tangent(args, seed=1):
    """A random tangent for (model, y, inputs) that keeps covariances symmetric."""
    rng = np.random.default_rng(seed)
    model, *rest = jax.tree.map(lambda x: 0.1 * rng.normal(size=x.shape), args)
    if isinstance(model, jl.LDS) and model.initial.cov.ndim == 2:
        covs = {p: x for p, x in model.fields().items() if p.endswith("cov")}
        model = model.replace(jax.tree.map(lambda x: x + x.mT, covs))
    return model, *rest


def get_library_function(function_name):
    if function_name == "forecast":
        return lambda model, y, inputs: jl.forecast(model, y[:4], 3, inputs=inputs)
    return lambda model, y, inputs: getattr(jl, function_name)(model, y, inputs=inputs)


def get_oracle_function(function_name):
    if function_name == "forecast":
        return lambda model, y, inputs: oracle.forecast(model, y[:4], 3, inputs)
    return getattr(oracle, function_name)


@functools.cache
def jit_gradient(function_name):
    return jax.jit(
        jax.grad(lambda args: reduce_to_scalar(get_library_function(function_name)(*args)))
    )


@functools.cache
def jit_second_derivative(function_name):
    return jax.jit(
        lambda args, v: compute_inner_product(
            jax.jvp(jit_gradient(function_name), (args,), (v,))[1], v
        )
    )


@pytest.mark.parametrize(
    ("function_name", "kind"),
    [(function_name, kind) for function_name in ("log_likelihood", "smooth") for kind in KINDS]
    + [
        (function_name, kind)
        for function_name in ("filter", "predict")
        for kind in SAME_SHAPE_KINDS
    ]
    + [("forecast", "per step")],
)
def test_gradient(function_name, kind):
    for seed in range(3):
        args = create_example(kind, seed)
        tangent = create_tangent(args)
        expected = reduce_to_scalar(
            compute_central_difference(get_oracle_function(function_name), args, tangent)
        )
        assert_close(
            compute_inner_product(jit_gradient(function_name)(args), tangent), expected, 1e-6
        )


@pytest.mark.parametrize("function_name", ["log_likelihood", "smooth"])
def test_forward_mode(function_name):
    args = create_example("diagonal")
    tangent = create_tangent(args)
    assert_close(
        jax.jvp(get_library_function(function_name), args, tangent)[1],
        compute_central_difference(get_oracle_function(function_name), args, tangent),
        1e-7,
    )


@pytest.mark.parametrize("kind", SAME_SHAPE_KINDS)
@pytest.mark.parametrize("function_name", ["log_likelihood", "smooth"])
def test_second_derivative(function_name, kind):
    args = create_example(kind)
    tangent = create_tangent(args)

    def compute_derivative(*args):
        return reduce_to_scalar(
            compute_central_difference(get_oracle_function(function_name), args, tangent, 5e-4)
        )

    expected = compute_central_difference(compute_derivative, args, tangent, 5e-4)
    assert_close(jit_second_derivative(function_name)(args, tangent), expected, 1e-4)


def evaluate_local_level(function, theta, y):
    model = create_local_level().replace({"dynamics.cov": theta[:1], "emission.cov": theta[1:]})
    return reduce_to_scalar(function(model, y))


@pytest.mark.parametrize(
    "hessian",
    [
        jax.hessian,
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.jacrev(jax.jit(jax.jacfwd(f))),
    ],
    ids=["forward over reverse", "reverse over reverse", "reverse over forward"],
)
def test_hessians_in_any_order_with_vmap_inside_or_outside(hessian):
    ys, theta = np.random.default_rng(0).normal(size=(5, STEPS, 1)), np.array([0.0, 0.8])
    ys[0, 2] = np.nan
    compute_expected = functools.partial(evaluate_local_level, oracle.log_likelihood)
    expected = np.array(
        [
            [
                [
                    compute_central_difference(
                        lambda t, y=y, v=v: compute_central_difference(
                            lambda s: compute_expected(s, y), (t,), (v,)
                        ),
                        (theta,),
                        (u,),
                    )
                    for v in np.eye(2)
                ]
                for u in np.eye(2)
            ]
            for y in ys
        ]
    )
    compute_actual = functools.partial(evaluate_local_level, jl.log_likelihood)
    assert_close(jax.jit(jax.vmap(hessian(compute_actual), (None, 0)))(theta, ys), expected, 1e-5)
    assert_close(
        jax.jit(hessian(lambda t: jax.vmap(compute_actual, (None, 0))(t, ys)))(theta),
        expected,
        1e-5,
    )


def test_gradient_commutes_with_vmap_and_batching():
    models, ys, _ = zip(*(create_example("diagonal", seed) for seed in range(9)), strict=True)
    batch = stack_pytrees(models), np.array(ys)
    gradients = jax.vmap(jax.grad(jl.log_likelihood))(*batch)
    assert_close(
        index_batch(gradients, 8), jit_gradient("log_likelihood")((models[8], ys[8], None))[0]
    )
    assert_close(
        jax.grad(lambda *args: jax.vmap(jl.log_likelihood)(*args).sum())(*batch), gradients
    )
    assert_close(jax.grad(lambda *args: jl.log_likelihood(*args).sum())(*batch), gradients)


def test_gradient_inside_scan_and_checkpoint():
    y = np.arange(4.0)

    def compute_actual(r):
        term = jax.checkpoint(lambda s: jl.log_likelihood(create_local_level(r=r * s), y))
        return jax.lax.scan(lambda total, s: (total + term(s), None), 0.0, jnp.array([1.0, 2.0]))[0]

    def compute_expected(r):
        return sum(oracle.log_likelihood(create_local_level(r=r * s), y[:, None]) for s in (1, 2))

    assert_close(
        jax.grad(compute_actual)(0.7),
        compute_central_difference(compute_expected, (0.7,), (1.0,)),
        1e-8,
    )


@pytest.mark.parametrize(
    "sample",
    [
        lambda model, y, inputs: jl.sample_posterior(jax.random.key(0), model, y, inputs=inputs),
        lambda model, y, inputs: jl.simulate(jax.random.key(0), model, STEPS, inputs=inputs),
    ],
    ids=["sample_posterior", "simulate"],
)
def test_samples_are_differentiable(sample):
    gradient, args = (
        jax.jit(jax.grad(lambda args: reduce_to_scalar(sample(*args)))),
        create_example(),
    )
    tangent = create_tangent(args)
    assert_close(
        compute_inner_product(gradient(args), tangent),
        reduce_to_scalar(compute_central_difference(sample, args, tangent)),
        1e-6,
    )
    for kind in SAME_SHAPE_KINDS:
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient(create_example(kind))))


def create_diffuse_case():
    y = np.random.default_rng(0).normal(size=(40, 1)).cumsum(0)
    y[[0, 2, 9, -2, -1]] = np.nan
    return jl.structural.model(y, jl.structural.trend(), jl.structural.seasonal(12)), y, None


def create_steady_state_case():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(300, 3))
    y[150, 0] = y[-60:] = np.nan
    return create_random_model(rng, n=7, m=3, k=0, diagonal=True), y, None


def create_wide_case():
    rng = np.random.default_rng(0)
    return create_random_model(rng, n=2, m=40, k=0, diagonal=True), rng.normal(size=(9, 40)), None


@pytest.mark.parametrize(
    "create_case",
    [
        create_steady_state_case,
        create_diffuse_case,
        create_wide_case,
        lambda: (*create_steady_state_case()[:1], np.ones((1, 3)), None),
        lambda: (*create_steady_state_case()[:1], np.ones((2, 3)), None),
    ],
    ids=["steady state", "diffuse", "many channels", "one step", "two steps"],
)
def test_gradient_of_the_smoothed_means_alone(create_case):
    """This gradient needs only linear solves, and no derivative of a covariance."""
    args, smooth = create_case(), get_library_function("smooth")
    tangent = jax.tree.map(
        lambda x, dx: x * dx, jax.tree.map(np.nan_to_num, args), create_tangent(args)
    )
    value, gradient = jax.jit(
        jax.value_and_grad(lambda args: reduce_to_scalar(smooth(*args).mean))
    )(args)

    def compute_means(model, y, inputs):  # The oracle's cost is cubic in the length.
        return (oracle.smooth if len(y) < 10 else smooth)(model, y, inputs).mean

    assert_close(value, reduce_to_scalar(compute_means(*args)))
    assert_close(
        compute_inner_product(gradient, tangent),
        reduce_to_scalar(compute_central_difference(compute_means, args, tangent)),
        1e-6,
    )
