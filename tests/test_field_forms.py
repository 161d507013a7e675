"""Every method for continuous states, on every form of field, against the dense oracle.

The chain alternates deterministically, so `PerRegime` fields differ and every method is exact.
"""

import functools
import itertools

import jax
import numpy as np
import oracle
import pytest
from examples import assert_close, create_random_covariance
from hypothesis import given
from hypothesis import strategies as st

import jaxlds as jl

STEP_COUNT, STATE_COUNT, CHANNEL_COUNT, REGIME_COUNT = 5, 2, 3, 2
CHAIN = jl.MarkovChain([1.0, 0.0], [[0.0, 1.0], [1.0, 0.0]])
METHODS = {
    "Kalman": jl.Kalman(),
    "Extended": jl.Extended(),
    "Unscented": jl.Unscented(),
    "GPB2": jl.GPB2(),
    "IMM": jl.IMM(),
    "Variational": jl.Variational(),
    "Particle": jl.Particle(jax.random.key(0), 4, proposal="rao-blackwell"),
}
CHAINLESS_METHODS = ("Kalman", "Extended", "Unscented")
WRAPPERS = {
    "constant": ((), lambda x: x),
    "step": ((STEP_COUNT,), jl.PerStep),
    "regime": ((REGIME_COUNT,), jl.PerRegime),
    "step_regime": ((STEP_COUNT, REGIME_COUNT), lambda x: jl.PerStep(jl.PerRegime(x))),
}


def list_forms(method_name):
    """A block's form names its covariance's shape and wrapper, then its weights' wrapper."""
    wrappers = list(WRAPPERS)[: 2 if method_name in CHAINLESS_METHODS else None]
    return [f"{shape} {x} {x}" for shape, x in itertools.product(("full", "diagonal"), wrappers)]


def build_model(seed, dynamics_form, emission_form, has_chain):
    rng = np.random.default_rng(seed)

    def sample_field(wrapper, sample_value):
        shape, wrap = WRAPPERS[wrapper]
        values = np.array([sample_value() for _ in np.ndindex(shape)])
        return wrap(values.reshape(shape + values.shape[1:]))

    def sample_cov(shape, size):
        cov = create_random_covariance(rng, size) + 0.1 * np.eye(size)
        return cov if shape == "full" else np.diag(cov)

    def sample_block(form, row_count):
        shape, cov_wrapper, weights_wrapper = form.split()
        return jl.Linear(
            sample_field(weights_wrapper, lambda: 0.7 * rng.normal(size=(row_count, STATE_COUNT))),
            sample_field(cov_wrapper, lambda: sample_cov(shape, row_count)),
            sample_field(weights_wrapper, lambda: rng.normal(size=row_count)),
        )

    initial_cov = sample_cov(emission_form.split()[0], STATE_COUNT)
    initial = jl.Gaussian(rng.normal(size=STATE_COUNT), initial_cov)
    blocks = sample_block(dynamics_form, STATE_COUNT), sample_block(emission_form, CHANNEL_COUNT)
    y = rng.normal(size=(STEP_COUNT, CHANNEL_COUNT))
    y[1, 0] = y[2] = np.nan
    return jl.SLDS(CHAIN, initial, *blocks) if has_chain else jl.LDS(initial, *blocks), y


def build_equivalent_lds(model):
    """Return the LDS conditional on the only regime path that `CHAIN` allows."""

    def select_regimes(field):
        values = [field.values if isinstance(field, jl.PerStep) else field] * STEP_COUNT
        if isinstance(field, jl.PerStep):
            values = [jax.tree.map(lambda x, t=t: x[t], field.values) for t in range(STEP_COUNT)]
        pairs = zip(values, itertools.cycle(range(REGIME_COUNT)))
        return jl.PerStep([x.values[k] if isinstance(x, jl.PerRegime) else x for x, k in pairs])

    blocks = [
        jl.Linear(*map(select_regimes, (block.weights, block.cov, block.bias)))
        for block in (model.dynamics, model.emission)
    ]
    return jl.LDS(model.initial, *blocks)


@pytest.mark.parametrize("method_name", METHODS)
def test_every_form_traces(method_name):
    for form in list_forms(method_name):
        model, y = build_model(0, form, form, method_name not in CHAINLESS_METHODS)
        run_filter = functools.partial(jl.filter, method=METHODS[method_name])
        shapes = jax.eval_shape(run_filter, model, y)
        assert shapes.cov.shape == (STEP_COUNT, STATE_COUNT, STATE_COUNT)


# Each method runs with both covariance shapes and each wrapper that it accepts, and each wrapper
# occurs with both shapes.
PAIRWISE_CASES = [
    ("Kalman", "diagonal step constant", "full constant step"),
    ("Extended", "full step constant", "diagonal constant step"),
    ("Unscented", "diagonal constant step", "full step constant"),
    ("GPB2", "diagonal regime step", "full step_regime constant"),
    ("IMM", "full step_regime step", "diagonal regime constant"),
    ("Variational", "full regime step", "diagonal step_regime constant"),
    ("Particle", "diagonal step_regime constant", "full regime step"),
]


@pytest.mark.parametrize(("method_name", "dynamics_form", "emission_form"), PAIRWISE_CASES)
@given(seed=st.integers(0, 2**32 - 1))
def test_moments_match_the_oracle(method_name, dynamics_form, emission_form, seed):
    model, y = build_model(seed, dynamics_form, emission_form, method_name not in CHAINLESS_METHODS)
    # The smoothers of IMM and Particle mostly share their code with those of GPB2 and Kalman.
    function_name = "filter" if method_name in ("IMM", "Particle") else "smooth"
    actual = getattr(jl, function_name)(model, y, method=METHODS[method_name])
    expected = getattr(oracle, function_name)(build_equivalent_lds(model), y)
    for name in ("mean", "cov", "log_likelihood") + ("cross_cov",) * (function_name == "smooth"):
        assert_close(getattr(actual, name), getattr(expected, name), 1e-8)
