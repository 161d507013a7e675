"""Time jaxlds beside dynamax inside larger programs: NUTS in NumPyro, and a deep Kalman model.

Both sides get the same model in float32, and their values and gradients are checked first.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from dynamax.linear_gaussian_ssm import lgssm_filter, lgssm_posterior_sample, lgssm_smoother
from jax.flatten_util import ravel_pytree
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.util import log_density
from peers import compute_dynamax_likelihood, make_problem, to_dynamax_params
from timing import check_agreement, time_call

import jaxlds as jl

NUTS_TARGET, LAYER_TARGET, DRAWS = 5, 3, 200
KEY = jax.random.key(0)


def define_numpyro_model(log_likelihood, base_model, ys):
    """The dynamics' damping and both noise levels are unknown."""
    damping = numpyro.sample("damping", dist.Uniform(0.5, 1.1))
    noise = numpyro.sample("noise", dist.LogNormal(jnp.zeros(2), 1))
    model = base_model.replace(
        {
            "dynamics.weights": damping * base_model.dynamics.weights,
            "dynamics.cov": noise[0] * base_model.dynamics.cov,
            "emission.cov": noise[1] * base_model.emission.cov,
        }
    )
    numpyro.factor("y", jax.vmap(log_likelihood, (None, 0))(model, ys).sum())


def time_sampling(model):
    """Return the seconds with and without compilation, and the samples."""
    kernel = NUTS(model, init_strategy=init_to_median)
    mcmc = MCMC(kernel, num_warmup=DRAWS, num_samples=DRAWS, progress_bar=False)

    @jax.jit
    def run(key):
        mcmc.run(key)
        return mcmc.get_samples()

    times = []
    for _ in range(2):
        start = time.perf_counter()
        draws = jax.block_until_ready(run(KEY))
        times.append(time.perf_counter() - start)
    return *times, np.column_stack(list(draws.values()))


def compare_nuts(n, m, count, steps):
    base_model, ys, _ = make_problem(n, m, count, steps, "float32", shared=True)
    models = [
        functools.partial(define_numpyro_model, f, base_model, ys)
        for f in (jl.log_likelihood, compute_dynamax_likelihood)
    ]
    point = {"damping": 0.9, "noise": jnp.array([1.2, 0.8])}
    gradients = [
        jax.value_and_grad(lambda x, f=f: log_density(f, (), {}, x)[0])(point) for f in models
    ]
    check_agreement(*(ravel_pytree(x)[0][None] for x in gradients), 2e-3, "log-density")
    (cold, warm, ours), (peer_cold, peer_warm, peer) = map(time_sampling, models)
    if (abs(ours.mean(0) - peer.mean(0)) > 0.6 * peer.std(0)).any():
        raise AssertionError("The posterior means differ")
    print(
        f"NUTS   n, m = {n}, {m}; {count:3} x {steps:4}  {warm:6.2f} s, "
        f"dynamax {peer_warm:6.2f} s: {peer_warm / warm:5.1f}x | "
        f"with compilation {cold:5.1f} s and {peer_cold:5.1f} s",
        *["MISSED"] * (peer_warm / warm < NUTS_TARGET),
        flush=True,
    )


def to_dense_dynamax_params(model):
    noise = jax.vmap(jnp.diag)(model.emission.cov.values)
    return to_dynamax_params(model.replace({"emission.cov": noise}))


LAYERS = {
    "mean": (
        lambda key, model, y: jl.smooth(model, y).mean,
        lambda key, model, y: lgssm_smoother(to_dense_dynamax_params(model), y).smoothed_means,
    ),
    "draw": (
        jl.sample_posterior,
        lambda key, model, y: lgssm_posterior_sample(key, to_dense_dynamax_params(model), y),
    ),
    "cov": (
        lambda key, model, y: jl.smooth(model, y).cov,
        lambda key, model, y: (
            lgssm_smoother(to_dense_dynamax_params(model), y).smoothed_covariances
        ),
    ),
    "filter": (
        lambda key, model, y: jl.filter(model, y).mean,
        lambda key, model, y: lgssm_filter(to_dense_dynamax_params(model), y).filtered_means,
    ),
}


def compare_layer(kind, n, count, steps):
    """The gradient of a loss on the states, in the dynamics and in each step's data and noise."""
    model, ys, _ = make_problem(n, n, count, steps, "float32", shared=True)
    variances = jnp.asarray(np.random.default_rng(0).uniform(0.5, 2, ys.shape), "float32")

    def compute_loss(infer_states, dynamics, ys, variances, key):
        def infer_sequence(key, y, variances):
            emission = jl.Linear(model.emission.weights, jl.PerStep(variances))
            return infer_states(key, jl.LDS(model.initial, dynamics, emission), y)

        return jnp.mean(jax.vmap(infer_sequence)(jax.random.split(key, count), ys, variances) ** 2)

    calls = [jax.jit(jax.grad(functools.partial(compute_loss, f), (0, 1, 2))) for f in LAYERS[kind]]
    ours, peer = (time_call(lambda f=f: f(model.dynamics, ys, variances, KEY)) for f in calls)
    keys = jax.random.split(KEY, 20 if kind == "draw" else 1)  # Draws agree only on average.
    gradients = (
        np.mean([f(model.dynamics, ys, variances, key)[0].weights for key in keys], 0)
        for f in calls
    )
    check_agreement(*(x[None] for x in gradients), 0.05 if kind == "draw" else 2e-3, kind)
    ratio = peer.seconds / ours.seconds
    print(
        f"{kind:6} n = {n}; {count:3} x {steps:4}  {1e3 * ours.seconds:6.1f} ms, "
        f"dynamax {1e3 * peer.seconds:6.1f} ms: {ratio:5.1f}x | "
        f"compile {ours.compile_seconds:4.1f} s and {peer.compile_seconds:4.1f} s",
        *["MISSED"] * (ratio < LAYER_TARGET),
        flush=True,
    )


def time_fit_gradient(count):
    """The gradient of the fitted variances in the data, beside the fit alone. It has no peer."""
    ys = make_problem(2, 1, count, 100, "float32")[1].cumsum(1)
    start = jl.structural.model(ys, jl.structural.level())

    def sum_variances(ys):
        return jl.fit_each(start, ys).model.params["level.variance"].sum()

    calls = jax.jit(sum_variances), jax.jit(jax.grad(sum_variances))
    fit, gradient = (time_call(lambda f=f: f(ys)) for f in calls)
    # Variances grow as the square of the data.
    check_agreement((gradient.result * ys).sum()[None], 2 * fit.result[None], 0.01, "gradient")
    print(
        f"fit    {count:5} x 100  {1e3 * fit.seconds:6.1f} ms, with its gradient "
        f"{1e3 * gradient.seconds:6.1f} ms | compile {fit.compile_seconds:4.1f} s and "
        f"{gradient.compile_seconds:4.1f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ["nuts", "layer", "fit"]
    parser.add_argument("--parts", nargs="+", default=groups, choices=groups)
    parts = parser.parse_args().parts
    if "nuts" in parts:
        for sizes in [
            (1, 1, 1, 200),
            (2, 1, 1, 1000),
            (4, 2, 1, 300),
            (3, 2, 30, 100),
            (8, 4, 1, 300),
        ]:
            compare_nuts(*sizes)
    if "layer" in parts:
        for sizes in [(2, 64, 100), (4, 256, 100), (10, 32, 100), (16, 32, 100)]:
            for kind in LAYERS:
                compare_layer(kind, *sizes)
    if "fit" in parts:
        for count in (1, 1000):
            time_fit_gradient(count)


if __name__ == "__main__":
    main()
