"""Large structural models and low-frequency harmonics, against generalised least squares."""

import jax
import numpy as np
import pytest
import scipy.linalg
from examples import assert_close, cast_pytree

import jaxlds as jl
from jaxlds import structural
from jaxlds.inference.kalman import moments, sparse
from jaxlds.inference.kalman.system import System
from jaxlds.models.flat_model import build_blocks, flatten_lds

SEASONS = {
    "long": [structural.seasonal(24)],
    "harmonics": [structural.seasonal(7), structural.seasonal(365.25, harmonics=6)],
}


def create_example(seasons, length=400):
    rng = np.random.default_rng(0)
    y = 1000 + 0.2 * rng.normal(size=length).cumsum() + rng.normal(size=length)
    y[[0, 5, *range(50, 60), -1]] = np.nan
    model = structural.model(y, structural.trend(), *seasons)
    variances = {"irregular.variance": 1.0, "level.variance": 2.0**-4}
    return model.replace({p: np.float64(variances.get(p, 2.0**-16)) for p in model.params}), y


def solve_by_least_squares(model, y):
    """The diffuse log-likelihood, and the smoothed first state."""
    blocks, is_observed = jax.device_get(build_blocks(model)), ~np.isnan(y)
    rows = [blocks.emission.weights[0]]
    for _ in y[1:]:
        rows.append(rows[-1] @ blocks.dynamics.weights)
    rows, cov = np.array(rows), blocks.emission.cov * np.eye(len(y))
    for variance, response in zip(blocks.dynamics.cov, rows.T, strict=True):
        if variance:
            effects = scipy.linalg.toeplitz(np.append(0, response[:-1]), np.zeros(len(y)))
            cov = cov + variance * (effects @ effects.T)
    root = np.linalg.cholesky(cov[np.ix_(is_observed, is_observed)])
    upper = np.linalg.qr(np.linalg.solve(root, np.column_stack([rows, y])[is_observed]), "r")
    pivots = abs(upper.diagonal())
    log_likelihood = (
        -(len(root) * np.log(2 * np.pi) + pivots[-1] ** 2) / 2 - np.log(root.diagonal()).sum()
    )
    return log_likelihood - np.log(pivots[:-1]).sum(), np.linalg.solve(
        upper[:-1, :-1], upper[:-1, -1]
    )


@jax.jit
def is_sparse_result_valid(system):
    return sparse.run(system, moments.log_likelihood)[1]


@pytest.mark.parametrize("seasons", SEASONS.values(), ids=SEASONS)
def test_likelihood_and_gradient(seasons):
    model, y = create_example(seasons)
    system = System.from_model(flatten_lds(model), y[:, None], None)
    assert sparse.is_applicable(system, moments.log_likelihood, frozenset())
    assert is_sparse_result_valid(system)
    log_likelihood, gradient = jax.jit(jax.value_and_grad(jl.log_likelihood))(model, y)
    assert_close(log_likelihood, solve_by_least_squares(model, y)[0])
    for path, x in model.params.items():
        above, below = (
            solve_by_least_squares(model.replace({path: x * k}), y)[0] for k in (1.001, 0.999)
        )
        assert_close(x * gradient.params[path], (above - below) / 0.002, 1e-4, scale=1)


@pytest.mark.optimised
def test_low_frequency_harmonics_are_accurate_in_float32():
    """The first observations barely identify the diffuse states."""
    model, y = create_example(SEASONS["harmonics"])
    log_likelihood, first_state = solve_by_least_squares(model, y := y.astype("f").astype(float))
    model, y = cast_pytree((model, y), np.float32)
    smoothed, stream = jl.smooth(model, y), jl.update(model, y[100:], jl.update(model, y[:100]))
    for result in (smoothed, jl.forecast(model, y, 1), stream):
        assert_close(float(result.log_likelihood), log_likelihood, 1e-5)
    assert_close(np.asarray(smoothed.mean)[0], first_state, 1e-3)


def test_a_season_that_is_never_observed_falls_back():
    model, y = create_example(SEASONS["long"])
    y[::24] = y[1::24] = np.nan
    system = System.from_model(flatten_lds(model), y[:, None], None)
    assert not is_sparse_result_valid(system)
    assert_close(jl.log_likelihood(model, y), jl.filter(model, y).log_likelihood)
