"""Linear-Gaussian problems, and each task on them in jaxlds, dynamax and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_filter, lgssm_smoother
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
from statsmodels.tsa.statespace import kalman_smoother

import jaxlds as jl

EM_STEPS = 10
AGREEMENT = {"float32": 2e-3, "float64": 1e-5}  # dynamax adds a jitter of 1e-9.


def make_problem(n, m, count, steps, dtype, shared=False, diagonal=False):
    """Create a dense, stable model or stack, its samples, and those with 10% of values missing."""
    rng, model_count = np.random.default_rng(0), 1 if shared else count

    def sample_root(size):
        return np.eye(size) + 0.2 * min(1, 2 / size**0.5) * rng.normal(
            size=(model_count, size, size)
        )

    def sample_noise(sample_root, rows):
        return rng.normal(size=(count, rows, sample_root.shape[-1])) @ sample_root.mT

    A, C = (
        0.9 * np.linalg.qr(rng.normal(size=(model_count, n, n)))[0],
        rng.normal(size=(model_count, m, n)),
    )
    initial_root, dynamics_root = sample_root(n), 0.5 * sample_root(n)
    emission_root = (
        np.eye(m) * rng.uniform(0.7, 1.4, (model_count, 1, m)) if diagonal else sample_root(m)
    )
    states = np.concatenate(
        [sample_noise(initial_root, 1), sample_noise(dynamics_root, steps - 1)], 1
    )
    for lag in 2 ** np.arange((steps - 1).bit_length()):  # The recursion, by doubling.
        states[:, lag:] += states[:, :-lag] @ np.linalg.matrix_power(A, lag).mT
    y = states @ C.mT + sample_noise(emission_root, steps)
    model = jl.LDS(
        jl.Gaussian(np.zeros((model_count, n)), initial_root @ initial_root.mT),
        jl.Linear(A, dynamics_root @ dynamics_root.mT),
        jl.Linear(C, (emission_root**2).sum(2) if diagonal else emission_root @ emission_root.mT),
    )
    model = jax.tree.map(lambda x: x[0], model) if shared else model
    y_with_missing = np.where(rng.random(y.shape) < 0.1, np.nan, y)
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), (model, y, y_with_missing))


def build_em_call(fit):
    return lambda model, y: fit(model, y, jl.EM(accelerate=False), max_steps=EM_STEPS, tol=0)


# For each task: the eager call on a batch, the call on one sequence for vmap, and the answer.
OURS = {
    "likelihood": (jl.log_likelihood, jl.log_likelihood, lambda log_likelihood: log_likelihood),
    "gradient": (
        jax.jit(jax.grad(lambda model, y: jl.log_likelihood(model, y).sum())),
        jax.grad(jl.log_likelihood),
        lambda gradient: gradient.dynamics.weights,
    ),
    "smoother": (jl.smooth, jl.smooth, lambda posterior: posterior.mean),
    "EM": (
        build_em_call(jl.fit_each),
        build_em_call(jl.fit),
        lambda fit: fit.model.dynamics.weights,
    ),
}


def to_dynamax_params(model):
    return make_lgssm_params(*jax.tree.leaves(model))


def compute_dynamax_likelihood(model, y):
    return lgssm_filter(to_dynamax_params(model), y).marginal_loglik


def run_dynamax_smoother(model, y):
    posterior = lgssm_smoother(to_dynamax_params(model), y)
    return (
        posterior.smoothed_means,
        posterior.smoothed_covariances,
        posterior.smoothed_cross_covariances,
    )


def run_dynamax_em(model, y):
    m, n = model.emission.weights.shape
    peer = LinearGaussianSSM(n, m, has_dynamics_bias=False, has_emissions_bias=False)
    properties = peer.initialize()[1]

    def step(model, _):
        params = to_dynamax_params(model)
        statistics = jax.tree.map(lambda x: jnp.asarray(x)[None], peer.e_step(params, y)[0])
        initial, *blocks = peer.m_step(params, properties, statistics, None)[0]
        linears = (jl.Linear(block.weights, block.cov) for block in blocks)
        return jl.LDS(jl.Gaussian(initial.mean, initial.cov), *linears), None

    return jax.lax.scan(step, model, length=EM_STEPS)[0]


DYNAMAX = {
    "likelihood": (compute_dynamax_likelihood, lambda log_likelihood: log_likelihood),
    "gradient": (jax.grad(compute_dynamax_likelihood), lambda gradient: gradient.dynamics.weights),
    "smoother": (run_dynamax_smoother, lambda moments: moments[0]),
    "EM": (run_dynamax_em, lambda model: model.dynamics.weights),
}


def build_statsmodels_loop(task, model, y, **settings):
    """Build a loop over prepared filters. statsmodels has no EM and no analytic gradient.

    It keeps its default of freezing a covariance that has converged. Without `settings`, it takes
    independent channels one at a time.
    """
    output_flags = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
    output_flags |= kalman_smoother.SMOOTHER_STATE_AUTOCOV
    filters = []
    for i, sequence in enumerate(np.array(y, float)):
        m0, P0, A, Q, C, R = (
            np.array(x[i] if model.stack else x, float) for x in jax.tree.leaves(model)
        )
        matrices = {"transition": A, "state_cov": Q, "design": C}
        matrices["obs_cov"] = np.diag(R) if R.ndim == 1 else R
        smoother = kalman_smoother.KalmanSmoother(*C.shape, selection=np.eye(len(A)), **matrices)
        smoother.set_filter_method(**settings or {"filter_univariate": R.ndim == 1})
        smoother.bind(sequence)
        smoother.initialize_known(m0, P0)
        filters.append(smoother)
    if task == "likelihood":
        return lambda: [smoother.loglike() for smoother in filters]
    return lambda: [smoother.smooth(output_flags).smoothed_state.T for smoother in filters]
