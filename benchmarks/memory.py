"""Time and peak memory at a usual size and at ten times that. Each run is a process of its own.

Memory is the peak resident size above what was resident once the data were made, so it includes
compilation. For the million fits it is the whole process, and the time includes compilation.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import psutil

import jaxlds as jl
from jaxlds import structural

LIMIT_GB = 4  # For the long gradient and the million fits.
RNG = np.random.default_rng(0)


def create_random_model(n, m, *stack):
    weights = 0.9 * np.linalg.qr(RNG.normal(size=(*stack, n, n)))[0]
    return jl.LDS(
        jl.Gaussian(np.zeros((*stack, n)), np.ones((*stack, n))),
        jl.Linear(weights, np.ones((*stack, n))),
        jl.Linear(RNG.normal(size=(*stack, m, n)), np.ones((*stack, m))),
    )


def sample_noise(*shape):
    """Every tenth step has a missing value, so that no covariance reaches a steady state."""
    y = RNG.standard_normal(shape, np.float32)
    y[..., ::10, 0] = np.nan
    return y


def sample_trends(count, steps):
    slopes = 0.1 * RNG.standard_normal((count, steps, 1), np.float32).cumsum(1)
    return slopes.cumsum(1) + RNG.standard_normal(slopes.shape, np.float32)


def fit_trends(ys):
    return jl.fit_each(structural.model(ys[:1000], structural.trend(), pooled=True), ys)


def sample_ragged_list(count):
    return [sample_noise(int(t), 1) for t in 20 + np.minimum(20 * RNG.pareto(1, count), 20_000)]


gradient = jax.jit(jax.grad(lambda model, y: jl.log_likelihood(model, y).sum()))
CASES = {  # For a factor on the usual size: the call and its arguments.
    "likelihood, T": lambda k: (
        jl.log_likelihood,
        create_random_model(4, 2),
        sample_noise(k * 10**6, 2),
    ),
    "smoother, N": lambda k: (
        jl.smooth,
        create_random_model(4, 2, k * 5000),
        sample_noise(k * 5000, 200, 2),
    ),
    "smoother, m": lambda k: (
        jl.smooth,
        create_random_model(5, k * 500),
        sample_noise(5000, k * 500),
    ),
    "gradient, T": lambda k: (
        gradient,
        create_random_model(16, 8, 64),
        sample_noise(64, k * 10_000, 8),
    ),
    "ragged likelihood, N": lambda k: (
        jl.log_likelihood,
        create_random_model(4, 1),
        sample_ragged_list(k * 10_000),
    ),
    "fit_each, N": lambda k: (fit_trends, sample_trends(k * 5000, 100)),
}


def get_peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes.


def measure_case(name, factor):
    call, *args = CASES[name](factor)
    before = psutil.Process().memory_info().rss / 1e9
    jax.block_until_ready(call(*args))
    start = time.perf_counter()
    jax.block_until_ready(call(*args))
    seconds = time.perf_counter() - start
    return f"{seconds:8.3f} s {get_peak_gb() - before:5.2f} GB ({get_peak_gb():.2f} in all)"


def measure_million_fits(path):
    start = time.perf_counter()
    converged = fit_trends(np.load(path, mmap_mode="r")).converged.mean()
    mark = "*" * (get_peak_gb() > LIMIT_GB)
    seconds = time.perf_counter() - start
    return f"{seconds:.0f} s, {get_peak_gb():.2f} GB{mark}, {converged:.2%} converged"


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", nargs="*", default=[*CASES, "million"], choices=[*CASES, "million"]
    )
    for name in parser.parse_args().cases:
        if name in CASES:
            print(
                f"{name:22}",
                *(run_in_subprocess(measure_case, name, k) for k in (1, 10)),
                sep=" | ",
                flush=True,
            )
            continue
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "series.npy")
            ys = np.lib.format.open_memmap(path, "w+", np.float32, (10**6, 100, 1))
            for rows in np.split(ys, 100):
                rows[:] = sample_trends(*rows.shape[:2])
            print(
                "1,000,000 fits from a memory-mapped file:",
                run_in_subprocess(measure_million_fits, path),
            )


if __name__ == "__main__":
    main()
