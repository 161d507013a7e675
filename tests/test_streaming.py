"""Incremental updates match the filter on the whole sequence."""

import hard_cases
import jax
import numpy as np
import oracle
import pytest
import test_hmm
import test_nonlinear
import test_switching
from examples import (
    NILE,
    assert_close,
    cast_pytree,
    create_example,
    create_local_level,
    index_batch,
    stack_pytrees,
)
from test_hard_cases import to_model

import jaxlds as jl
from jaxlds import structural

KEY = jax.random.key(0)


def select_rows(inputs, index):
    return None if inputs is None else inputs[index]


def get_moments(result, t=...):
    fields = [getattr(result, name, None) for name in ("mean", "cov", "probs")]
    return [None if x is None else x[t] for x in fields]


@pytest.mark.parametrize("kind", ["singular", "large", "diagonal"])
def test_steps_and_chunks_match_dense_conditioning(kind):
    model, y, inputs = create_example(kind)
    expected, stream = oracle.filter(model, y, inputs), None
    for t in range(len(y)):
        stream = jl.update(model, y[t], stream, inputs=select_rows(inputs, t))
        # The singular model's first covariance is zero in theory; its variances are near 1.
        assert_close((stream.mean, stream.cov), (expected.mean[t], expected.cov[t]), scale=1)
        if t == 3:
            midpoint_stream = stream
    assert stream.steps == len(y)
    assert_close(stream.log_likelihood, expected.log_likelihood)
    continued = jl.filter(
        model, y[4:], inputs=select_rows(inputs, slice(4, None)), after=midpoint_stream
    )
    assert_close(continued, jax.tree.map(lambda x: x[4:] if np.ndim(x) else x, expected))
    future = jl.forecast(model, midpoint_stream, 3, inputs=select_rows(inputs, slice(4, None)))
    assert_close(future, oracle.forecast(model, y[:4], 3, inputs))


def test_per_step_fields_apply_to_the_new_steps():
    model, y, inputs = create_example("per step")
    per_step_paths = [path for path, x in model.fields().items() if isinstance(x, jl.PerStep)]
    stream = None
    for index in (slice(3), slice(3, 7)):
        chunk_model = model.with_arrays(
            {path: model.get_arrays()[path][index] for path in per_step_paths}
        )
        stream = jl.update(chunk_model, y[index], stream, inputs=inputs[index])
    expected = oracle.filter(model, y, inputs)
    assert_close(get_moments(stream), get_moments(expected, -1))
    assert_close(stream.log_likelihood, expected.log_likelihood)


def test_ragged_batch_of_diffuse_models_in_a_scan():
    ys = [NILE[:1], NILE[:9], NILE[20:25]]
    models = structural.model([NILE, 2 * NILE, NILE / 2], structural.trend())
    first_stream = jl.update(models, ys)
    assert np.isnan(first_stream.log_likelihood[0]) and np.isinf(first_stream.cov[0, 1, 1])
    new_ys = NILE[50:62].reshape(4, 3)
    last_stream, _ = jax.lax.scan(
        lambda stream, y: (jl.update(models, y, stream), None), first_stream, new_ys
    )
    expected = jl.filter(models, [np.append(y, x) for y, x in zip(ys, new_ys.T, strict=True)])
    assert last_stream.steps.tolist() == [5, 13, 9]
    assert last_stream.state_names == ("level", "slope")
    assert_close(
        get_moments(last_stream), get_moments(expected, (np.arange(3), last_stream.steps - 1))
    )
    assert_close(last_stream.log_likelihood, expected.log_likelihood)


def create_autoregressive_case():
    model, y, _ = test_hmm.create_example("gaussian")
    weights = jl.PerRegime(np.random.default_rng(0).normal(size=(3, 2, 4)) / 3)
    emission = jl.Linear(weights, model.emission.cov, model.emission.mean)
    return jl.HMM(model.chain, emission), np.nan_to_num(y), None


def create_initial_mixture_case():
    _, y, inputs, lds = test_switching.create_example()
    initial = jl.Mixture([0.3, 0.7], [[1.0, 0.0], [-2.0, 1.0]], [[1.0, 2.0], [0.5, 0.5]])
    return jl.LDS(initial, lds.dynamics, lds.emission), y, inputs


def create_pendulum_case():
    y = np.array([[0.9], [1.0], [np.nan], [0.8], [0.9], [0.6]])
    return test_nonlinear.build_pendulum(), y, None


def create_switching_case():
    return test_switching.create_example()[:3]


METHOD_CASES = {
    "autoregression": (create_autoregressive_case, None),
    "Extended": (create_pendulum_case, jl.Extended()),
    "IMM": (create_switching_case, jl.IMM()),
    "bootstrap": (create_pendulum_case, jl.Particle(KEY, 50, proposal="bootstrap")),
    "driven chain": (lambda: test_hmm.create_example("driven"), None),
    "Poisson": (lambda: test_hmm.create_example("poisson"), None),
    "Unscented": (create_pendulum_case, None),
    "GPB2": (create_switching_case, None),
    "Variational": (create_switching_case, jl.Variational()),
    "initial mixture": (create_initial_mixture_case, None),
    "Rao-Blackwell": (create_switching_case, jl.Particle(KEY, 50)),
    "particle HMM": (lambda: test_hmm.create_example("gaussian"), jl.Particle(KEY, 50)),
}


@pytest.mark.parametrize("create_case, method", METHOD_CASES.values(), ids=METHOD_CASES)
def test_stream_matches_the_batch_forecast_for_every_method(create_case, method):
    model, y, inputs = create_case()
    y = y[:6] if inputs is None else np.nan_to_num(y[:6])
    inputs, stream = select_rows(inputs, slice(6)), None
    for index in (slice(2), slice(2, 4)):
        stream = jl.update(
            model, y[index], stream, inputs=select_rows(inputs, index), method=method
        )
    expected = jl.forecast(model, y[:4], 2, inputs=inputs, method=method)
    future = jl.forecast(model, stream, 2, inputs=select_rows(inputs, slice(4, 6)), method=method)
    assert stream.likelihood_kind == expected.likelihood_kind
    assert_close(stream.log_likelihood, expected.log_likelihood)
    assert_close(future, expected)


def scan_updates(model, y):
    """Return the stream after one `update` per row of `y`, all but the first in a scan."""
    stream = jl.update(model, y[0])
    return jax.lax.scan(lambda stream, row: (jl.update(model, row, stream), None), stream, y[1:])[0]


@pytest.mark.parametrize("name", list(hard_cases.CASES), ids=str)
def test_hard_case_step_by_step_in_float32(name):
    case = hard_cases.CASES[name](0)
    model, y = cast_pytree((to_model(case), case.y), np.float32)
    last_stream = scan_updates(model, y)
    reference = hard_cases.compute_reference(case)
    assert last_stream.mean.dtype == np.float32
    last_reference = hard_cases.Reference(reference.loglik, *(x[-1:] for x in reference[1:]))
    errors = hard_cases.compute_errors(
        case,
        last_reference,
        last_stream.log_likelihood,
        last_stream.mean[None],
        last_stream.cov[None],
    )
    assert np.max(errors) <= 0.05


def test_long_period_seasonality_keeps_float32_precision_across_updates():
    time = np.arange(200)
    y = 0.01 * time + np.sin(time / 58.13) + np.random.default_rng(0).normal(size=200) / 10
    model = structural.model(y, structural.trend(), structural.seasonal(365.25, harmonics=2))
    model, y = cast_pytree((model, y), np.float32)
    last_stream = scan_updates(model, y)
    assert abs(last_stream.log_likelihood - jl.log_likelihood(model, y)) < 0.01


def test_single_stream_broadcasts_to_a_batch():
    model, futures = create_local_level(), np.array([[[1.0]], [[5.0]]])
    streams = jl.update(model, futures, jl.update(model, 2.0))
    expected = [oracle.filter(model, np.array([[2.0], *y])) for y in futures]
    assert_close(get_moments(streams), get_moments(stack_pytrees(expected), (slice(None), -1)))
    assert index_batch(streams, 1).steps == 2


def test_invalid_updates_raise_descriptive_errors():
    model, stream = create_local_level(), jl.update(create_local_level(), 2.0)
    three_channel_model = create_example("diagonal")[0]
    with pytest.raises(ValueError, match=r"comes from Kalman.*1 state.*Extended"):
        jl.update(model, 1.0, stream, method=jl.Extended())
    with pytest.raises(ValueError, match=r"expected \(3,\) for one step"):
        jl.update(three_channel_model, [1.0, 2.0])
    with pytest.raises(TypeError, match="after is a ndarray"):
        jl.update(model, 1.0, np.ones(3))
    with pytest.raises(ValueError, match="expected a finite"):
        jl.update(model, np.inf, stream)
    with pytest.raises(NotImplementedError, match="no derivatives"):
        jax.grad(lambda y: jl.update(model, y, stream).mean[0])(1.0)
