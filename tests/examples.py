"""Models and data for the tests. They use few distinct shapes, because each needs a compilation."""

import jax
import numpy as np
import optax
import oracle
import pytest
import statsmodels.datasets

import jaxlds as jl

STEPS = 7
NOISE_ONLY = {"initial": jl.Fixed(), "dynamics.weights": jl.Fixed(), "emission.weights": jl.Fixed()}
PLAIN_EM, LBFGS = jl.EM(accelerate=False), jl.Gradient(optax.lbfgs())
LEARNERS = {"EM": jl.EM(), "Gradient": jl.Gradient()}
ALL_LEARNERS = LEARNERS | {"plain EM": PLAIN_EM, "optax.lbfgs": LBFGS}
all_learners = pytest.mark.parametrize("learner", ALL_LEARNERS.values(), ids=ALL_LEARNERS)
both_learners = pytest.mark.parametrize("learner", LEARNERS.values(), ids=LEARNERS)
NILE = statsmodels.datasets.nile.load().data["volume"].to_numpy()


def create_random_covariance(rng, size, rank=None):
    root = rng.normal(size=(size, size + 2 if rank is None else rank))
    return root @ root.T / size


def create_random_model(rng, n=3, m=2, k=2, diagonal=False):
    """An LDS with `n` states, `m` channels and `k` inputs. With `k=0` it has no biases either."""

    def create_cov(size):
        return rng.uniform(0.3, 1.5, size) if diagonal else create_random_covariance(rng, size)

    def create_linear(weights):
        extras = (rng.normal(size=len(weights)), rng.normal(size=(len(weights), k))) if k else ()
        return jl.Linear(weights, create_cov(len(weights)), *extras)

    return jl.LDS(
        jl.Gaussian(rng.normal(size=n), create_cov(n)),
        create_linear(0.9 * np.linalg.qr(rng.normal(size=(n, n)))[0]),
        create_linear(rng.normal(size=(m, n))),
    )


def stack_pytrees(models):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *models)


def index_batch(tree, i):
    return jax.tree.map(lambda x: np.asarray(x)[i], tree)


def cast_pytree(tree, dtype):
    return jax.tree.map(lambda x: np.asarray(x, dtype), tree)


def create_per_step_model(models):
    fields = stack_pytrees(models).fields()
    return models[0].replace({p: jl.PerStep(x) for p, x in fields.items() if "initial" not in p})


def create_local_level(q=1.0, r=1.0, p0=1.0):
    return jl.LDS(jl.Gaussian([0.0], [p0]), jl.Linear([[1.0]], [q]), jl.Linear([[1.0]], [r]))


def _create_singular_model(rng):
    ranks = {"initial.cov": (3, 1), "dynamics.cov": (3, 2), "emission.cov": (2, 1)}
    return create_random_model(rng).replace(
        {p: create_random_covariance(rng, *size) for p, size in ranks.items()}
    )


def _create_deterministic_model(rng):
    zero = np.zeros((3, 3))
    return create_random_model(rng).replace({"initial.cov": zero, "dynamics.cov": zero})


def _create_repeated_state_model(rng):
    """State 1 is 0.3 times state 0: the covariances have a singular leading 2 x 2 block."""
    model, loadings = create_random_model(rng), np.array([[1, 0], [0.3, 0], [0, 1]])
    covs = {
        p: loadings @ create_random_covariance(rng, 2) @ loadings.T
        for p in ("initial.cov", "dynamics.cov")
    }
    return model.replace(covs | {"dynamics.weights": loadings @ model.dynamics.weights[:2]})


KINDS = {
    "dense": create_random_model,
    "singular": _create_singular_model,
    "deterministic": _create_deterministic_model,
    "repeated state": _create_repeated_state_model,
    "noiseless": lambda rng: create_random_model(rng).replace({"emission.cov": np.zeros((2, 2))}),
    "diagonal": lambda rng: create_random_model(rng, n=2, m=3, k=0, diagonal=True),
    "per step": lambda rng: create_per_step_model(
        [create_random_model(rng, n=2) for _ in range(STEPS)]
    ),
    "large": lambda rng: create_random_model(rng, n=9, m=10, k=0),
}
SAME_SHAPE_KINDS = ["dense", "singular", "deterministic", "repeated state", "noiseless"]


def create_example(kind="dense", seed=0):
    """Return `(model, y, inputs)`. Steps 1 and 4 of `y` are partly missing, and step 3 wholly."""
    rng = np.random.default_rng(seed)
    model = KINDS[kind](rng)
    _, m, k, _ = model.sizes()
    y = 2 * rng.normal(size=(STEPS, m))
    y[1, 0] = y[3] = y[4, -1] = np.nan
    return model, y, None if k is None else rng.normal(size=(STEPS, k))


def assert_close(actual, expected, tol=1e-9, *, scale=None, allow_nan=False):
    """Each array agrees to `tol`, relative to the largest finite entry of the expected array.

    That magnitude is capped at 1, and `scale` replaces it where the expected value is zero in
    theory. NaN is the library's error signal, so it fails unless `allow_nan`; even then it must be
    in the same entries, and not in all of them.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True))
    assert not all(
        np.size(expected_leaf) and np.isnan(expected_leaf).all() for _, expected_leaf in pairs
    )
    for (path, actual_leaf), expected_leaf in pairs:
        assert np.shape(actual_leaf) == np.shape(expected_leaf)
        magnitude = min(
            1, np.max(np.abs(expected_leaf), where=np.isfinite(expected_leaf), initial=0)
        )
        np.testing.assert_allclose(
            actual_leaf,
            expected_leaf,
            rtol=tol,
            atol=tol * (magnitude if scale is None else scale),
            equal_nan=allow_nan,
            err_msg=jax.tree_util.keystr(path),
        )


def simulate_sequences(model, seed, sequence_count, length, missing_rate=0.1):
    """Return `(ys, inputs)`, sampled from the dense oracle. All sequences share the inputs."""
    rng, input_count = np.random.default_rng(seed), model.sizes().inputs
    inputs = None if input_count is None else rng.normal(size=(length, input_count))
    joint = oracle.JointGaussian(model, length, inputs)
    ys = rng.multivariate_normal(joint.mean, joint.cov, sequence_count)[:, joint.y]
    return np.where(rng.random(ys.shape) < missing_rate, np.nan, ys), inputs


def create_random_walks(sequence_count, length, step_scale=1.0):
    """Random walks with standard normal observation noise, `(sequence_count, length, 1)`."""
    increments, noise = np.random.default_rng(0).normal(size=(2, sequence_count, length, 1))
    return step_scale * increments.cumsum(1) + noise


def assert_nondecreasing(history, tolerance=1e-9):
    assert np.isfinite(history).all()
    assert np.diff(history).min() >= -tolerance
