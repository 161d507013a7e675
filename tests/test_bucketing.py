"""Eager calls pad their data to a few shapes, which avoids compilation and changes no result."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import test_autoregressive
import test_hmm
import test_switching
from examples import NOISE_ONLY, assert_close, create_example, create_local_level

import jaxlds as jl
from jaxlds import structural
from jaxlds.api import padding
from jaxlds.backend import bucketing

KEY, LEVEL = jax.random.key(0), create_local_level().constrain(NOISE_ONLY)


def simulate_random_walks(*shape):
    noise = np.random.default_rng(0).normal(size=(2, *shape, 1))
    return noise[0].cumsum(-2) + noise[1]


def run_structural_workflow(y):
    model = structural.model(y, structural.level())
    fit = (jl.fit_each if model.stack else jl.fit)(model, y)
    fit.converged, jl.diagnose(fit, y).summary()
    jl.forecast(fit.model, y, 3).interval()
    return structural.contributions(fit.model, y)["level"].interval()


def run_hmm_workflow(y):
    model = jl.initialize(y, regimes=2)
    return jl.viterbi(model, y), jl.pair_probs(model, y), jl.predict(model, y).interval()


CALLS = {
    "log_likelihood": lambda y: jl.log_likelihood(LEVEL, jax.device_put(y)),
    "filter": lambda y: jl.filter(LEVEL, y),
    "predict": lambda y: jl.predict(LEVEL, y).interval(),
    "smooth": lambda y: jl.smooth(LEVEL, y),
    "update": lambda y: jl.update(LEVEL, y, jl.update(LEVEL, y)),
    "simulate": lambda y: jl.simulate(KEY, LEVEL, y.shape[-2]),
    "sample_posterior": lambda y: jl.sample_posterior(KEY, LEVEL, y),
    "fit": lambda y: jl.fit(LEVEL, y),
    "discretize": lambda y: jl.discretize([[-1.0]], [1.0], abs(y[..., 0]).cumsum(-1)),
    "structural": run_structural_workflow,
    "HMM": run_hmm_workflow,
}


@pytest.mark.parametrize("batch_shapes", [((), ()), ((5,), (9,))], ids=["single", "batch"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_new_size_in_the_same_bucket_compiles_nothing(call, batch_shapes, caplog):
    call(simulate_random_walks(*batch_shapes[0], 37))
    with jax.log_compiles():
        call(simulate_random_walks(*batch_shapes[1], 58))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("seconds", [1e-9, 1e-7, 1e-3])
def test_rounded_sizes_are_few_and_their_padding_is_bounded(seconds):
    sizes, cost = np.arange(1, 10_001), bucketing.PaddingCost(seconds, seconds, 0.005)
    lengths = np.array([bucketing.round_length(int(x), 8, 1, cost) for x in sizes])
    max_padding = cost.budget / (8 * seconds)
    assert (lengths >= sizes).all() and len(set(lengths)) <= 50
    assert (lengths - sizes <= np.maximum(max_padding, sizes / 4)).all()
    for is_divisible in (False, True):
        widths = np.array(
            [bucketing.round_batch_size(int(x), max_padding, is_divisible) for x in sizes]
        )
        assert len(set(widths)) <= 50 and (is_divisible or (widths >= sizes).all())
        assert (-sizes % widths <= np.maximum(max_padding, sizes / 4)).all()


def build_explosive_model(dynamics):
    return jl.SSM(jl.Gaussian([1.0], [1.0]), dynamics, jl.Linear([[1.0]], [0.5]))


def create_cases():
    """Return (model, y, inputs, method) by name. Most of the models overflow in the padding."""
    y, particles = np.array([[1.0], [2.0], [np.nan], [1.5], [3.0]]), jl.Particle(KEY, 64)
    cubic = build_explosive_model(jl.Nonlinear(lambda state: state + state**3 / 4, [1.0]))
    linear = create_local_level().replace({"dynamics.weights": [[1e40]], "initial.cov": [1e-80]})
    slds, slds_y, inputs, _ = test_switching.create_example()
    slds = slds.with_arrays({"dynamics.weights": 30 * slds.get_arrays()["dynamics.weights"]})
    scalar_dynamics = jl.Linear(jl.PerRegime([[[27.0]], [[-27.0]]]), jl.PerRegime([[1.0], [2.0]]))
    scalar_slds = jl.SLDS(slds.chain, LEVEL.initial, scalar_dynamics, LEVEL.emission)
    autoregressive = test_autoregressive.create_example()
    return {
        "Kalman": (linear, y[:2], None, None),
        "per step": (*create_example("per step"), None),
        "Extended": (cubic, y, None, jl.Extended()),
        "Unscented": (cubic, y, None, jl.Unscented()),
        "Particle": (cubic, y, None, particles),
        "GPB2": (slds, slds_y, inputs, jl.GPB2()),
        "Variational": (scalar_slds, y, None, jl.Variational(20)),
        "Rao-Blackwell": (scalar_slds, y, None, particles),
        "HMM": (*test_hmm.create_example("driven"), None),
        "autoregressive": (*autoregressive[:3], None),
    }


@pytest.mark.parametrize("name", create_cases())
def test_padding_changes_no_posterior_and_no_sample(name, monkeypatch):
    model, y, inputs, method = create_cases()[name]
    options = {"inputs": inputs, "method": method}

    def smooth_and_sample():
        draws = [jl.sample_posterior(key, model, y, **options) for key in jax.random.split(KEY, 8)]
        return jl.smooth(model, y, **options), draws

    monkeypatch.setattr(bucketing, "round_length", lambda *_: 200)
    actual = smooth_and_sample()
    monkeypatch.setattr(padding, "_can_pad", lambda *_: False)
    assert_close(actual, smooth_and_sample())


@pytest.mark.parametrize(
    "model", [LEVEL, test_hmm.create_example("gaussian")[0]], ids=["LDS", "HMM"]
)
def test_shorter_simulation_is_a_prefix_of_a_longer_one(model):
    expected = jax.jit(jl.simulate, static_argnums=2)(KEY, model, 9)
    assert_close(jax.tree.map(lambda x: x[:9], jl.simulate(KEY, model, 2000)), expected)


def test_simulation_is_not_padded_if_the_key_is_not_prefix_stable():
    key = jax.random.key(0, impl="rbg")
    assert_close(jl.simulate(key, LEVEL, 9), jax.jit(jl.simulate, static_argnums=2)(key, LEVEL, 9))


def test_empty_sequences_add_nothing_to_a_fit_with_shared_covariances():
    model, _, _ = create_example("diagonal")
    ys = np.random.default_rng(0).normal(size=(40, 7, 3))
    actual = jl.fit(model, ys, jl.EM(accelerate=False), max_steps=1, tol=0)
    assert_close(actual.log_likelihood, sum(oracle.log_likelihood(actual.model, y) for y in ys))
    expected = jax.jit(lambda: jl.fit(model, ys, jl.EM(accelerate=False), max_steps=1, tol=0))()
    assert_close(actual.model, expected.model)


def test_fit_returns_per_step_fields_at_their_original_length():
    variances = jl.PerStep(np.linspace(1, 2, 30)[:, None])
    model, ys = LEVEL.replace({"emission.cov": variances}), simulate_random_walks(3, 30)
    for fit in (jl.fit(model, ys), jl.fit_each(model, ys)):
        assert_close(
            fit.model.emission.cov.values, np.tile(variances.values, (*fit.model.stack, 1, 1))
        )


def test_trailing_missing_values_are_skipped_per_sequence_group():
    model, _, _ = create_example("diagonal")
    ys = np.random.default_rng(0).normal(size=(70, 9, 3))
    for y, length in zip(
        ys, itertools.chain([0] * 20, [4] * 20, itertools.cycle(range(10))), strict=False
    ):
        y[length:] = np.nan

    def compute_value_and_gradient(model, y):
        return jax.value_and_grad(jl.log_likelihood, 1)(model, y)

    values, gradients = jax.jit(jax.vmap(compute_value_and_gradient, (None, 0)))(
        model, jnp.asarray(ys)
    )
    assert_close(
        values[20:],
        np.array(
            [oracle.log_likelihood(model, y) if i % 10 or i < 40 else 0 for i, y in enumerate(ys)]
        )[20:],
    )
    assert not values[:20].any() and not gradients[np.isnan(ys)].any()
    assert np.isfinite(gradients).all() and gradients[~np.isnan(ys)].all()


@pytest.mark.parametrize("name", ["GPB2", "HMM", "autoregressive"])
def test_regimes_after_the_last_observation_are_sampled_from_the_posterior(name):
    model, y, inputs, method = create_cases()[name]
    y, options = np.array(y, float), {"inputs": inputs, "method": method}
    y[-2:] = np.nan
    if name == "GPB2":
        model = test_switching.create_example()[0]
    sample_paths = jax.vmap(lambda key: jl.sample_posterior(key, model, y, **options))
    regimes = np.asarray(jax.tree.leaves(jax.jit(sample_paths)(jax.random.split(KEY, 20_000)))[0])
    probs = np.asarray(jl.smooth(model, y, **options).probs)
    assert_close((regimes[..., None] == np.arange(probs.shape[1])).mean(0), probs, 0.015)
