"""CONVERGED implies a maximum, and a fit without estimates gives NaN in later calls."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from examples import assert_close, assert_nondecreasing, stack_pytrees
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import optimize

import jaxlds as jl
from jaxlds import structural
from jaxlds.optimize import fit_state, loop

STEPS = 60
RNG = np.random.default_rng(3)
INPUTS = np.c_[RNG.normal(size=STEPS), np.arange(STEPS) / 12]
Y = 50 + RNG.normal(size=STEPS).cumsum() + RNG.normal(size=STEPS) + INPUTS @ [2, 6]


@pytest.fixture(autouse=True)
def use_default_precision():
    with jax.enable_x64(False):
        yield


def solve_least_squares(variances):
    """Return the diffuse log-likelihood, maximised over the input weights, and those weights."""
    time = np.arange(STEPS)
    cov = variances[0] * np.minimum(time[:, None], time) + variances[1] * np.eye(STEPS)
    design, precision = np.c_[np.ones(STEPS), INPUTS], np.linalg.inv(cov)
    weights = np.linalg.solve(design.T @ precision @ design, design.T @ precision @ Y)
    residual = Y - design @ weights
    log_determinant = np.linalg.slogdet(2 * np.pi * cov)[1] + np.log(precision.sum())
    return -(log_determinant + residual @ precision @ residual) / 2, weights[1:]


@functools.cache
def find_maximum():
    best = optimize.minimize(lambda x: -solve_least_squares(np.exp(x))[0], [0, 0])
    return solve_least_squares(np.exp(best.x))


@given(
    offsets=st.tuples(*[st.sampled_from([0, 30, -2000, 1e4])] * 2),
    exponents=st.tuples(*[st.integers(-6, 6)] * 2),
    mixing=st.sampled_from([0, 1, -30, 300]),
    is_swapped=st.booleans(),
    unit=st.sampled_from([1e-5, 1, 1e5]),
)
@example(offsets=(1e4, 2000), exponents=(0, 0), mixing=0, is_swapped=False, unit=1)
def test_maximum_is_invariant_to_an_affine_change_of_the_inputs(
    offsets, exponents, mixing, is_swapped, unit
):
    matrix = np.array([[1, mixing], [0, 1]]) * 10.0 ** np.array(exponents)
    matrix = matrix[:, ::-1] if is_swapped else matrix
    inputs, y = (
        INPUTS @ matrix + offsets * np.linalg.norm(matrix, axis=0) / max(1, abs(mixing)),
        unit * Y,
    )
    model = structural.model(y, structural.level(), structural.regression(2))
    fit = jl.fit(model, y, inputs=inputs).check()
    log_likelihood, weights = find_maximum()
    assert fit.log_likelihood + (STEPS - 1) * np.log(unit) == pytest.approx(
        log_likelihood, abs=0.02
    )
    assert_close(matrix @ fit.model.params["regression.weights"] / unit, weights, 0.02)


def build_level(params):
    emission = jl.Linear(
        [[1.0]], [params["emission"]["cov"]], input_weights=params["weights"][None]
    )
    return jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [params["dynamics"]["cov"]]), emission)


def build_with_captured_inputs(params):
    """The fit cannot centre these inputs, so only the Hessian reveals their offset."""
    bias = jl.PerStep((INPUTS + np.array([300, 2000])) @ params["weights"][:, None])
    return build_level(params).replace({"emission.bias": bias, "emission.input_weights": None})


@pytest.mark.parametrize(
    ("build", "inputs"),
    [(build_level, INPUTS + np.array([1e4, 2000])), (build_with_captured_inputs, None)],
    ids=["inputs", "closure"],
)
def test_uncentred_inputs_of_a_parametric_model(build, inputs):
    """The keys of `params` equal field paths of an LDS, and must not be interpreted as such."""
    params = {"dynamics": {"cov": 1.0}, "emission": {"cov": 1.0}, "weights": [0.0, 0.0]}
    positive = dict.fromkeys(["dynamics", "emission"], jl.Positive())
    fit = jl.fit(jl.Parametric(build, params).constrain(positive), Y, inputs=inputs)
    assert fit.check().log_likelihood == pytest.approx(find_maximum()[0], abs=0.03)
    assert_nondecreasing(fit.history, tolerance=1e-3)


def test_poisson_regression_on_the_calendar_year():
    api = pytest.importorskip("statsmodels.api")
    inputs = INPUTS + np.array([100, 2000])
    y = np.random.default_rng(0).poisson(40 * np.exp(INPUTS @ [0.1, 0.02])).astype(float)
    expected = api.GLM(y, api.add_constant(inputs), api.families.Poisson()).fit()
    model = jl.HMM(jl.MarkovChain([1.0], [[1.0]]), jl.Poisson([1.0], input_weights=[[0.0, 0.0]]))
    fit = jl.fit(model, y, jl.EM(), inputs=inputs).check()
    assert_close(fit.model.emission.input_weights[0], expected.params[1:], 2e-3)
    assert np.log(fit.model.emission.rate[0]) == pytest.approx(expected.params[0], rel=5e-3)

    # Here the rate in the year zero would be exp(-600).
    steep = np.round(y * np.exp(0.3 * INPUTS[:, 1]))
    with pytest.warns(jl.ConvergenceWarning):
        assert jl.fit(model, steep, jl.EM(), inputs=inputs).status == jl.Status.FAILED


def simulate_factor_data():
    rng, z = np.random.default_rng(0), np.zeros((200, 2))
    for t in range(1, len(z)):
        z[t] = [0.9, -0.6] * z[t - 1] + rng.normal(size=2)
    return z @ [[1, 2, -1], [1, 0, 1]] + 0.5 * rng.normal(size=(len(z), 3))


@pytest.mark.parametrize(
    ("transition", "loadings"),
    [
        (0.5 * np.eye(2), np.zeros((3, 2))),
        (np.zeros((2, 2)), np.zeros((3, 2))),
        (0.5 * np.eye(2), np.ones((3, 2))),
        (0.5 * np.eye(2), np.outer([1, 2, 3], [1, -2])),  # Only the Hessian detects this one.
    ],
    ids=["zero loadings", "all zero", "identical states", "rank one"],
)
def test_fit_escapes_a_saddle_point_of_the_loadings(transition, loadings):
    def run_fit(transition, loadings):
        model = jl.LDS(
            jl.Stationary(), jl.Linear(transition, np.ones(2)), jl.Linear(loadings, np.ones(3))
        )
        return jl.fit(model.constrain({"dynamics.cov": jl.Fixed()}), simulate_factor_data()).check()

    expected = run_fit(np.diag([0.9, -0.6]), np.array([[1.0, 1], [2, 0], [-1, 1]]))
    assert run_fit(transition, loadings).log_likelihood == pytest.approx(
        float(expected.log_likelihood), abs=0.01
    )


@pytest.mark.parametrize("stay_probability", [0.9, 0.5])
def test_fit_separates_identical_regimes(stay_probability):
    """With independent regimes the saddle is flat to second order."""
    y = np.repeat([0, 5.0] * 5, 30) + np.random.default_rng(0).normal(size=300)
    chain = jl.MarkovChain(
        [0.5, 0.5],
        [[stay_probability, 1 - stay_probability], [1 - stay_probability, stay_probability]],
    )
    model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[1.0], [1.0]]), [1.0]))
    fit = jl.fit(model, y, jl.EM()).check()
    assert_close(np.sort(fit.model.emission.mean.values[:, 0]), np.array([0, 5]), 0.15)
    assert_nondecreasing(fit.history, tolerance=1e-3)


def build_random_walk(deviation):
    return jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [deviation**2]), jl.Linear([[1.0]], [1.0]))


def test_optax_resumes_from_the_point_that_the_convergence_check_found():
    """At a standard deviation of zero, the gradient and the preconditioner both vanish."""
    y, learner = Y - INPUTS @ [2, 6], jl.Gradient(optax.adam(np.float64(0.05)))
    with jax.enable_x64():  # The optimiser's step size then has a wider dtype than the data.
        model = jl.Parametric(build_random_walk, np.float32(0))
        fit = jl.fit(model, y.astype(np.float32), learner, tol=1e-4).check()
    assert fit.model.params.dtype == np.float32
    api = pytest.importorskip("statsmodels.api")
    reference = api.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True)
    best = optimize.minimize_scalar(
        lambda x: -reference.loglike(np.array([1, x**2])), bounds=(0, 5)
    )
    assert abs(fit.model.params) == pytest.approx(best.x, rel=0.01)


def test_constant_series_are_degenerate_without_white_noise():
    ys = np.ones((3, 40, 1)) * np.array([7.0, 0.0, 1234567.0])[:, None, None]
    model = structural.model(ys, structural.level(stochastic=False), structural.arma(1, 1))
    with pytest.warns(jl.ConvergenceWarning, match="3 fits: 3 DEGENERATE"):
        fit = jl.fit_each(model, ys)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(fit.model))


def test_best_of_degenerate_restarts_is_kept():
    status = jl.Status
    statuses = [[status.DEGENERATE] * 3, [status.DEGENERATE, status.STALLED, status.FAILED]]
    statuses += [[status.FAILED, status.DEGENERATE, status.DEGENERATE]]
    values = jnp.array([1.0, 3, 2, 9, 1, 5, 7, 1, 2])
    outcomes = fit_state.RunOutcome(
        None, values, None, None, None, None, jnp.ravel(jnp.array(statuses))
    )
    assert loop.select_best_runs(outcomes, 3).tolist() == [1, 4, 8]


def test_fits_without_estimates_give_nan_results():
    ys = np.random.default_rng(0).normal(size=(4, 20, 1)).cumsum(1) + 100
    ys[1, :-1] = ys[2] = np.nan
    ys[3] *= 1e25  # Its squares overflow.
    model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1.0]), jl.Linear([[1.0]], [1.0]))
    model = model.constrain(dict.fromkeys(["dynamics.weights", "emission.weights"], jl.Fixed()))
    with warnings.catch_warnings(record=True) as caught, jax.debug_nans(True):
        warnings.simplefilter("always")
        fit = inspect.unwrap(jl.fit_each)(model, ys)  # The type checker would be the caller.
    (warning,) = caught
    assert (warning.category, warning.filename) == (jl.ConvergenceWarning, __file__)
    assert "1 CONVERGED, 1 NO_DATA, 1 FAILED, 1 UNDETERMINED" in str(warning.message)
    assert str(fit.status) == "[CONVERGED UNDETERMINED NO_DATA FAILED]"
    assert f"{fit.status[1]} {jl.Status.FAILED}" == "UNDETERMINED FAILED"
    assert (fit.model.dynamics.weights == 1).all()

    valid_ys = ys[[0] * 4]
    results = [
        jl.forecast(fit.model, ys, 2).interval(0.95),
        jl.smooth(fit.model, valid_ys).mean,
        jl.log_likelihood(fit.model, valid_ys),
        jl.update(fit.model, valid_ys).mean,
    ]
    for x in jax.tree.leaves(results):
        assert np.isfinite(x[0]).all()
        assert np.isnan(x[1:]).all()
    with pytest.raises(ValueError, match="no estimates"):
        jl.log_likelihood(jax.tree.map(lambda x: x[1], fit.model), ys[0])
    invalid = stack_pytrees(
        [model.replace({"emission.cov": np.array([x])}) for x in (1, 1, np.nan, 1)]
    )
    with pytest.raises(ValueError, match=r"emission.cov\[2, 0\] is nan"):
        jl.log_likelihood(invalid, valid_ys)
