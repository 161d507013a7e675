"""Argument validation and error messages for models with regimes, mixtures and functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import create_local_level

import jaxlds as jl
from jaxlds import PerRegime
from jaxlds.models.graph_model import flatten_for_graph

KEY, Y = jax.random.key(0), np.array([0.0, 1.0, 2.0])
CHAIN, LEVEL = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]), create_local_level()
GAUSSIAN_HMM = jl.HMM(CHAIN, jl.Gaussian(PerRegime([[0.0], [1.0]]), [1.0]))
CATEGORICAL_HMM = jl.HMM(CHAIN, jl.Categorical(PerRegime([[0.2, 0.3, 0.5], [0.6, 0.2, 0.2]])))
POISSON_HMM = jl.HMM(CHAIN, jl.Poisson(PerRegime([[1.0], [3.0]])))
SLDS = jl.SLDS(CHAIN, LEVEL.initial, jl.Linear([[1.0]], PerRegime([[1.0], [0.0]])), LEVEL.emission)
MIXTURE_NOISE = jl.Mixture([0.9, 0.1], None, [[1.0], [9.0]])


def build_ssm(emission):
    return jl.SSM(LEVEL.initial, LEVEL.dynamics, emission)


DENSITY_SSM = build_ssm(jl.Density(lambda y, z: -((y - z) ** 2).sum()))
PARTICLES = jl.Particle(KEY, 10)

INVALID_VALUES = {
    r"sum of chain.transition\[1\] is 0.75": (
        GAUSSIAN_HMM.replace({"chain.transition": [[0.5, 0.5], [0.5, 0.25]]}),
        Y,
    ),
    r"chain.initial\[1\] is -0.5": (GAUSSIAN_HMM.replace({"chain.initial": [1.5, -0.5]}), Y),
    r"sum of emission.probs\[0\]": (
        CATEGORICAL_HMM.with_arrays({"emission.probs": np.ones((2, 3))}),
        Y,
    ),
    r"y\[2, 0\] is 3.0.*category from 0 to 2.*emission.probs": (
        CATEGORICAL_HMM,
        np.array([0.0, 1, 3]),
    ),
    r"y\[0, 0\] is 0.5.*category": (CATEGORICAL_HMM, Y + 0.5),
    r"y\[0, 0\] is -1.0.*Poisson": (POISSON_HMM, Y - 1),
    r"emission.rate\[0, 0\] is -1": (
        POISSON_HMM.with_arrays({"emission.rate": -np.ones((2, 1))}),
        Y,
    ),
    r"y\[1, 0\] is inf": (GAUSSIAN_HMM, np.array([0, np.inf, 1])),
    r"emission.cov\[0\] is -1": (GAUSSIAN_HMM.replace({"emission.cov": [-1.0]}), Y),
    "emission.cov is singular": (GAUSSIAN_HMM.replace({"emission.cov": [0.0]}), Y),
    "sum of emission.cov.probs": (
        LEVEL.replace({"emission.cov": MIXTURE_NOISE}).replace({"emission.cov.probs": [0.9, 0.9]}),
        Y,
    ),
    r"dynamics.cov\[1, 0\] is -1": (SLDS.with_arrays({"dynamics.cov": [[1.0], [-1.0]]}), Y),
    r"y\[0, 0\] is -inf": (SLDS, np.array([-np.inf, 0, 1])),
}


@pytest.mark.parametrize("message", INVALID_VALUES)
def test_invalid_value_raises_eagerly_and_gives_nan_under_jit(message):
    model, y = INVALID_VALUES[message]
    for function in (jl.log_likelihood, jl.fit):
        with pytest.raises(ValueError, match=message):
            function(model, y)
    assert np.isnan(jax.jit(jl.log_likelihood)(model, y))


UNSUPPORTED_CASES = {
    r"Kalman\(\) cannot serve this HMM.*ForwardBackward\(\) or Particle": (
        GAUSSIAN_HMM,
        jl.Kalman(),
    ),
    r"regimes or mixtures.*GPB2\(\) or IMM\(\) or Variational\(\) or Part": (SLDS, jl.Extended()),
    r"no default method. Pass method=Particle\(key, num_particles\)$": (DENSITY_SSM, None),
    r"emission is Nonlinear.*Unscented\(\) or Extended": (
        build_ssm(jl.Nonlinear(jnp.sin, [1.0])),
        jl.IMM(),
    ),
    "emission is Density, and this proposal": (DENSITY_SSM, jl.Particle(KEY, 9, proposal="guided")),
    "Start from a wide Gaussian": (
        jl.LDS(jl.Diffuse(), LEVEL.dynamics, jl.Linear([[1.0]], MIXTURE_NOISE)),
        None,
    ),
    r"emission.mean has shape \(2, 1\); expected \(1,\).*PerRegime": (
        GAUSSIAN_HMM.replace({"emission.mean": np.zeros((2, 1))}),
        None,
    ),
    r"emission.mean has shape \(3, 1\); expected \(2, 1\)": (
        GAUSSIAN_HMM.with_arrays({"emission.mean": np.zeros((3, 1))}),
        None,
    ),
    "PerRegime, but the model has no chain": (
        LEVEL.replace({"emission.cov": PerRegime([[1.0]])}),
        None,
    ),
    r"PerStep\(PerRegime\(x\)\)": (
        GAUSSIAN_HMM.replace({"emission.cov": PerRegime(jl.PerStep(np.ones((2, 3, 1))))}),
        None,
    ),
    r"emission.fn returns shape \(2,\); expected \(1,\)": (
        build_ssm(jl.Nonlinear(lambda z: jnp.tile(z, 2), [1.0])),
        None,
    ),
    "a function of the model returned NaN": (
        build_ssm(jl.Density(lambda y, z: jnp.log(-z * z))),
        PARTICLES,
    ),
}


@pytest.mark.parametrize("message", UNSUPPORTED_CASES)
def test_unsupported_model_or_method_raises_with_the_cause(message):
    model, method = UNSUPPORTED_CASES[message]
    with pytest.raises(ValueError, match=message):
        jl.log_likelihood(model, Y, method=method)


def test_unsupported_calls_raise_with_the_cause():
    with pytest.raises(ValueError, match=r"dynamics.cov\[1\] is singular.*GPB2"):
        jl.fit(SLDS, Y, method=jl.Variational())
    with pytest.raises(ValueError, match="viterbi needs an HMM"):
        jl.viterbi(SLDS, Y)
    with pytest.raises(ValueError, match="without `sample`"):
        jl.forecast(DENSITY_SSM, Y, 2, method=PARTICLES)
    with pytest.raises(ValueError, match="one term per channel"):
        jl.log_likelihood(DENSITY_SSM, np.array([[0.0, np.nan]]), method=PARTICLES)
    with pytest.raises(ValueError, match="rows that share a label must share all"):
        GAUSSIAN_HMM.constrain({"chain.transition": jl.Tied([[0, 1], [0, 2]])})
    with pytest.raises(ValueError, match=r"2000 free parameters.*unconstrained"):
        jl.fit(build_ssm(jl.Nonlinear(lambda w, z: w.sum() * z, [1.0], np.ones(2000))), Y)
    with pytest.raises(ValueError, match="lags= does not apply"):
        jl.initialize(Y, regimes=2, emission="poisson", lags=1)


def test_impossible_data_give_zero_likelihood_and_no_path():
    model = CATEGORICAL_HMM.with_arrays({"emission.probs": np.array([[0.5, 0.5, 0]] * 2)})
    filtered = jl.filter(model, Y)
    assert filtered.log_likelihood == -np.inf
    assert np.isfinite(filtered.probs).all(1).tolist() == [True, True, False]
    assert (jl.viterbi(model, Y) == -1).all()


def test_integers_and_masked_values_are_read_as_numbers():
    expected = jl.log_likelihood(CATEGORICAL_HMM, np.array([0, np.nan, 2]))
    assert jl.log_likelihood(CATEGORICAL_HMM, np.ma.array([0, 7, 2], mask=[0, 1, 0])) == expected
    assert jl.log_likelihood(CATEGORICAL_HMM, [0, 1, 2]) == jl.log_likelihood(CATEGORICAL_HMM, Y)


def test_the_name_of_a_function_parameter_has_no_meaning():
    def flatten_parameter(name):
        noise = jl.Mixture([0.5, 0.3, 0.2], None, np.ones((3, 1)))
        params = {name: jl.PerRegime([0.5, 0.9])}
        model = jl.SLDS(
            jl.MarkovChain([0.5, 0.5], np.eye(2)),
            jl.Gaussian([0.0], [1.0]),
            jl.Nonlinear(lambda params, z: params[name] * z, noise, params),
            jl.Linear([[1.0]], [1.0]),
        )
        return flatten_for_graph(model, np.ones((3, 1)), None).fields[f"dynamics.params.{name}"]

    for name in ("gain", "mixing"):
        np.testing.assert_array_equal(flatten_parameter(name), np.repeat([0.5, 0.9], 3))
