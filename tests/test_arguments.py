"""The accepted formats of the data, and the errors for invalid arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pandas as pd
import pytest
from examples import (
    NOISE_ONLY,
    assert_close,
    cast_pytree,
    create_example,
    create_local_level,
    stack_pytrees,
)

import jaxlds as jl

Y = np.array([1.0, np.nan, 3.0, 2.0])
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "y",
    [
        Y[:, None],
        jnp.asarray(Y),
        [1, None, 3, 2],
        (1, np.nan, 3, 2),
        np.ma.array([1, 99, 3, 2], mask=[0, 1, 0, 0]),
        np.ma.masked_invalid([1, np.inf, 3, 2]),
        pd.Series([1, None, 3, 2], dtype="Int64"),
        pd.DataFrame({"a": pd.array([1, None, 3, 2], dtype="Float64")}),
    ],
)
def test_formats_of_one_sequence(y):
    expected = oracle.log_likelihood(create_local_level(), Y[:, None])
    assert_close(jl.log_likelihood(create_local_level(), y), expected)
    assert_close(jl.log_likelihood(create_local_level(), [y, y]), np.array([expected] * 2))


def test_results_take_the_floating_dtype_of_the_arguments():
    integers = np.array([1, 0, 3, 2])
    model32 = cast_pytree(create_local_level(), np.float32)
    for model, y, dtype in [
        (model32, integers, np.float32),
        (model32, np.ma.masked_equal(integers, 99), np.float32),
        (model32, np.float16(integers), np.float32),
        (model32, np.float64(integers), np.float64),
        (cast_pytree(model32, int), integers, np.float64),
        (cast_pytree(model32, int), np.float32(integers), np.float32),
    ]:
        result = jl.log_likelihood(model, y)
        assert result.dtype == dtype
        assert_close(result, oracle.log_likelihood(model32, 1.0 * integers[:, None]), 1e-6)
    assert jl.log_likelihood(model32, np.ma.masked_equal(integers, 0)).dtype == np.float32


def test_default_precision_and_strict_promotion():
    model, y, inputs = create_example("diagonal")
    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"):
        result, gradient = jax.value_and_grad(jl.log_likelihood)(model, y)
        fitted = jl.fit(create_local_level().constrain(NOISE_ONLY), Y)
    assert result.dtype == gradient.emission.cov.dtype == fitted.history.dtype == np.float32
    assert_close(result, oracle.log_likelihood(model, y, inputs), 1e-5)


def test_list_under_jit():
    ys = [Y, Y[:1], Y[:0]]
    expected = np.array(
        [oracle.log_likelihood(create_local_level(), y[:, None]) for y in ys[:2]] + [0]
    )
    assert_close(jax.jit(jl.log_likelihood)(create_local_level(), ys), expected)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("initial.mean", 0.0, r"initial.mean has shape \(\); expected \(n,\)"),
        ("dynamics.cov", 1.0, r"dynamics.cov has shape \(\); expected \(3, 3\) or \(3,\)"),
        ("dynamics.weights", np.ones((7, 3, 3)), r"expected \(3, 3\).*PerStep"),
        ("initial.mean", np.ones((7, 3)), r"stack of models.*PerStep"),
        ("emission.weights", np.ones(3), r"emission.weights has shape \(3,\); expected \(m, 3\)"),
        ("emission.bias", np.ones(3), r"emission.bias has shape \(3,\); expected \(2,\)"),
        ("emission.input_weights", np.ones((2, 5)), r"expected \(2, 2\)"),
        ("emission.cov", jl.PerStep(np.ones((6, 2))), r"emission.cov .* expected 7 steps"),
        ("emission.cov", jl.PerStep(np.ones(7)), r"expected \(T, 2, 2\) or \(T, 2\)"),
        ("initial.cov", jl.PerStep(np.ones((7, 3))), "initial.cov cannot be PerStep"),
    ],
)
def test_wrong_shape_names_the_field(path, value, message):
    model, y, inputs = create_example()
    with pytest.raises(ValueError, match=message):
        jl.smooth(model.replace({path: value}), y, inputs=inputs)


def bind_inference_functions(inputs):
    return [
        lambda model, y: jl.log_likelihood(model, y, inputs=inputs),
        lambda model, y: jl.filter(model, y, inputs=inputs),
        lambda model, y: jl.predict(model, y, inputs=inputs),
        lambda model, y: jl.smooth(model, y, inputs=inputs),
        lambda model, y: jl.forecast(model, y[:4], 3, inputs=inputs),
        lambda model, y: jl.sample_posterior(KEY, model, y, inputs=inputs),
        lambda model, y: jl.simulate(KEY, model, 7, inputs=inputs),
    ]


INVALID_FIELDS = [
    ("emission.cov", [[1.0, 2.0], [2.0, 1.0]], "emission.cov has a negative eigenvalue"),
    ("emission.cov", [[0.0, 1e-9], [1e-9, 1.0]], "emission.cov has a negative eigenvalue"),
    (
        "emission.cov",
        [[1.0, 0.5], [0.0, 1.0]],
        r"emission.cov\[0, 1\] is 0.5; expected a symmetric",
    ),
    (
        "dynamics.cov",
        np.diag([1.0, -1e-12, 1.0]),
        r"dynamics.cov\[1, 1\] is -1e-12; expected a variance",
    ),
    ("dynamics.bias", [0.0, np.nan, 0.0], r"dynamics.bias\[1\] is nan; expected a finite"),
    ("initial.mean", [0.0, 0.0, np.inf], r"initial.mean\[2\] is inf"),
]


@pytest.mark.parametrize("index", range(7))
def test_invalid_value_raises_when_concrete_and_gives_nan_when_traced(index):
    model, y, inputs = create_example()
    function = bind_inference_functions(inputs)[index]
    cases = [(model.replace({path: value}), y, message) for path, value, message in INVALID_FIELDS]
    if index < 6:
        cases.append((model, np.where(y == y[2, 1], np.inf, y), r"y\[2, 1\] is inf"))
    compiled = jax.jit(function)
    for invalid_model, invalid_y, message in cases:
        with pytest.raises(ValueError, match=message):
            function(invalid_model, invalid_y)
        assert all(
            np.isnan(x).all() for x in jax.tree.leaves(compiled(invalid_model, invalid_y))
        ), message


def test_invalid_value_in_gradients_fits_and_closures():
    invalid_model = create_local_level(r=-1.0)
    gradient = jax.jit(jax.grad(jl.log_likelihood))(invalid_model, Y)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(gradient))
    for call in (
        lambda: jl.fit(invalid_model, Y),
        lambda: jl.unconstrained(invalid_model),
        lambda: jax.jit(lambda y: jl.log_likelihood(invalid_model, y))(Y),
    ):
        with pytest.raises(ValueError, match=r"emission.cov\[0\] is -1.0"):
            call()
    assert jax.jit(jl.fit)(invalid_model, Y).status == jl.Status.FAILED


def test_rounded_singular_covariances_are_accepted():
    roots = np.random.default_rng(0).normal(size=(2000, 3, 2)).astype(np.float32)
    model, y, inputs = cast_pytree(create_example(), np.float32)
    models = stack_pytrees([model] * 2000).replace({"dynamics.cov": roots @ roots.mT})
    log_likelihoods = jl.log_likelihood(models, y, inputs=inputs)
    expected = [
        oracle.log_likelihood(model.replace({"dynamics.cov": r @ r.T}), y, inputs)
        for r in roots[::10]
    ]
    assert np.isfinite(log_likelihoods).all()
    assert_close(log_likelihoods[::10], np.array(expected), 1e-4)


WITH_INPUTS = create_local_level().replace({"dynamics.input_weights": [[1.0]]})
TWO_CHANNELS = jl.LDS(
    jl.Gaussian([0.0], [1.0]),
    jl.Linear([[1.0]], [1.0]),
    jl.Linear([[1.0], [1.0]], [[2.0, 1.0], [1.0, 2.0]]),
)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jl.filter(create_local_level(), np.ones((5, 4))),
            ValueError,
            r"\(N, T, 1\) for a batch",
        ),
        (
            lambda: jl.filter(TWO_CHANNELS, [[1, 2], [3, 4]]),
            ValueError,
            "A list is a batch of sequences",
        ),
        (lambda: jl.filter(create_local_level(), np.ones(0)), ValueError, "at least one step"),
        (lambda: jl.filter(create_local_level(), None), TypeError, "y is None"),
        (lambda: jl.filter(create_local_level(), np.array(["a"])), TypeError, "y has dtype"),
        (lambda: jl.filter(create_local_level(), Y * 1j), TypeError, "expected real numbers"),
        (lambda: jl.filter(Y, create_local_level()), TypeError, "expected an LDS"),
        (lambda: jl.filter(create_local_level(), Y, method="kalman"), TypeError, r"Kalman\(\)"),
        (lambda: jl.filter(create_local_level(), Y, inputs=Y), ValueError, "no input_weights"),
        (lambda: jl.filter(WITH_INPUTS, Y), ValueError, r"expected inputs of shape \(4, 1\)"),
        (lambda: jl.filter(WITH_INPUTS, Y, inputs=Y), ValueError, r"inputs\[1, 0\] is nan"),
        (
            lambda: jl.filter(WITH_INPUTS, [Y, Y[:2]], inputs=[np.ones(4)] * 2),
            ValueError,
            r"inputs\[1\] has 4 rows; expected 2",
        ),
        (lambda: jl.forecast(WITH_INPUTS, Y, 2, inputs=np.ones(4)), ValueError, "expected 6 rows"),
        (lambda: jl.forecast(create_local_level(), Y, 0), ValueError, "steps is 0"),
        (lambda: jax.jit(jl.forecast)(create_local_level(), Y, 2), TypeError, "static"),
        (lambda: jl.forecast(create_local_level(), Y, 1).interval(95), ValueError, "level is 95"),
        (
            lambda: jl.filter(stack_pytrees([create_local_level()] * 3), [Y] * 2),
            ValueError,
            "model has 3, y has 2",
        ),
        (
            lambda: create_local_level().constrain({"emision": jl.Fixed()}),
            ValueError,
            "emission.weights",
        ),
        (
            lambda: create_local_level().constrain({"emission": jl.Fixed}),
            TypeError,
            r"expected Fixed\(\)",
        ),
        (
            lambda: create_local_level().constrain({"emission.weights": jl.Free([1])}),
            ValueError,
            r"expected \(1, 1\)",
        ),
        (lambda: jl.Free([0.5]), ValueError, "booleans"),
        (
            lambda: TWO_CHANNELS.constrain({"emission.cov": jl.Free([[0, 1], [1, 1]])}),
            ValueError,
            "whole diagonal blocks",
        ),
        (
            lambda: jl.unconstrained(TWO_CHANNELS.constrain({"emission.cov": jl.Free(np.eye(2))})),
            ValueError,
            r"emission.cov\[0, 1\] is 1.0; expected 0",
        ),
        (
            lambda: create_example("per step")[0].constrain({"emission.cov": jl.Free()}),
            ValueError,
            "PerStep",
        ),
        (
            lambda: jl.fit(
                create_local_level().constrain(
                    dict.fromkeys(["initial", "dynamics", "emission"], jl.Fixed())
                ),
                Y,
            ),
            ValueError,
            "nothing to learn",
        ),
        (
            lambda: jl.fit(create_local_level(), Y, optax.adam(0.1)),
            TypeError,
            r"Gradient\(optimizer\)",
        ),
        (lambda: jl.Gradient(optax.adam), TypeError, "optax.adam"),
        (lambda: jl.fit(create_local_level(), Y, tol=-1), ValueError, "tol is -1"),
        (
            lambda: jl.fit(stack_pytrees([create_local_level()] * 2), [Y] * 2),
            ValueError,
            "use fit_each",
        ),
        (lambda: jl.fit_each(create_local_level(), Y), ValueError, "got one sequence"),
        (
            lambda: jax.grad(
                lambda y: jl.fit(create_local_level(), y, batch_size=1).log_likelihood
            )(np.array([Y, Y])[..., None]),
            NotImplementedError,
            "stop_gradient",
        ),
    ],
)
def test_invalid_call_raises_a_specific_error(call, error, message):
    with pytest.raises(error, match=message):
        call()
