"""On whatever device JAX picks: test the kernels, then time the workloads that have GPU targets.

The cases compile in parallel processes and are timed in turn. A row is printed only once the
answers agree with dynamax's. Times are in ms; a star marks a miss.
"""

import argparse
import functools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share the card.

import jax
import jax.numpy as jnp
import numpy as np
from dynamax import hidden_markov_model, nonlinear_gaussian_ssm
from peers import AGREEMENT, DYNAMAX, OURS, make_problem
from timing import check_agreement, measure_best_time

import jaxlds as jl

STEPS, FIT_TARGET = 100, 20
KERNEL_TESTS = ["test_backend_rules.py", "test_inference.py", "test_hard_cases.py", "test_hmm.py"]


def build_lds_tasks(n, m, count):
    """Map each label to its target, and each side's function, arguments and answer getter."""
    args = make_problem(n, m, count, STEPS, "float32")[:2]
    return {
        f"{task}, n={n} m={m}": (
            20 if n <= 8 else 3,
            (jax.vmap(OURS[task][1]), args, OURS[task][2]),
            (jax.vmap(DYNAMAX[task][0]), args, DYNAMAX[task][1]),
        )
        for task in ("likelihood", "smoother", "gradient")
    }


def build_family_tasks(count):
    rng, regimes = np.random.default_rng(0), 5
    ys = jnp.asarray(rng.normal(size=(count, STEPS, 1)), jnp.float32)
    chain = jnp.full(regimes, 1 / regimes), 0.9 * jnp.eye(regimes) + 0.1 / regimes
    means = jnp.linspace(-2, 2, regimes)
    hmm = jl.HMM(jl.MarkovChain(*chain), jl.Gaussian(jl.PerRegime(means[:, None]), jnp.ones(1)))

    def smooth_with_dynamax(y):
        return hidden_markov_model.hmm_smoother(*chain, -0.5 * (y - means) ** 2).smoothed_probs

    def advance_pendulum(z):
        return jnp.array([z[0] + 0.05 * z[1], 0.98 * z[1] - 0.25 * jnp.sin(z[0])])

    blocks = (
        jnp.zeros(2),
        0.1 * jnp.eye(2),
        advance_pendulum,
        0.01 * jnp.eye(2),
        lambda z: z[:1],
        jnp.eye(1),
    )
    ssm = jl.SSM(jl.Gaussian(*blocks[:2]), jl.Nonlinear(*blocks[2:4]), jl.Nonlinear(*blocks[4:]))
    params = nonlinear_gaussian_ssm.ParamsNLGSSM(*blocks)
    fields = ["filtered_means", "filtered_covariances"]
    extended = functools.partial(
        nonlinear_gaussian_ssm.extended_kalman_filter, params, output_fields=fields
    )
    return {
        "HMM smoother, K=5": (
            3,
            (functools.partial(jl.smooth, hmm), (ys,), lambda x: x.probs),
            (jax.vmap(smooth_with_dynamax), (ys,), lambda x: x),
        ),
        "extended filter": (
            3,
            (functools.partial(jl.filter, ssm, method=jl.Extended()), (ys,), lambda x: x.mean),
            (jax.vmap(extended), (ys,), lambda x: x.filtered_means),
        ),
    }


def compare_tasks(lock, build, *sizes):
    with jax.default_matmul_precision("highest"):
        tasks = {
            label: (
                target,
                [
                    (jax.jit(f).lower(*args).compile(), args, get_answer)
                    for f, args, get_answer in sides
                ],
            )
            for label, (target, *sides) in build(*sizes).items()
        }
    with lock:
        for label, (target, sides) in tasks.items():
            answers = [np.asarray(get_answer(f(*args))[:200]) for f, args, get_answer in sides]
            check_agreement(*answers, AGREEMENT["float32"], label)
            ours, peer = (
                1e3 * measure_best_time(functools.partial(f, *args)) for f, args, _ in sides
            )
            row = f"{label:24} N={sizes[-1]:<7} {ours:8.2f} dynamax {peer:8.2f} {peer / ours:6.1f}x"
            print(row + "*" * (peer / ours < target), flush=True)


def time_fits(lock, count):
    """Return the seconds to fit a local linear trend to each series, and the mean likelihood."""
    noise = np.random.default_rng(0).normal(size=(2, count, STEPS, 1)).astype(np.float32)
    ys = noise[0].cumsum(1) + noise[1]
    model = jl.structural.model(ys, jl.structural.trend())
    total = float(jl.fit_each(model, ys, progress=False).log_likelihood.mean())
    with lock:
        return measure_best_time(
            lambda: jl.fit_each(model, ys, progress=False).log_likelihood
        ), total


def time_fits_on_two_cores(lock, count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    return time_fits(lock, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--sequences", nargs="+", type=int, default=[1000, 100_000])
    parser.add_argument("--states", nargs="+", type=int, default=[2, 4, 8, 16, 32])
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    worker_count = min(os.cpu_count(), 12)
    if not options.skip_tests:
        command = [sys.executable, "-m", "pytest", "-q", "-n", str(worker_count), *KERNEL_TESTS]
        subprocess.run(command, cwd=Path(__file__).parents[1] / "tests", check=True)
    with context.Manager() as manager:
        lock, largest = manager.Lock(), max(options.sequences)
        with ProcessPoolExecutor(worker_count, context, max_tasks_per_child=1) as pool:
            fits = [pool.submit(f, lock, largest) for f in (time_fits, time_fits_on_two_cores)]
            cases = [(build_family_tasks, count) for count in options.sequences]
            for n in options.states:  # dynamax's gradient keeps about 10 n^2 numbers for each step.
                counts = {min(count, 2_000_000 // n**2) for count in options.sequences}
                cases += [(build_lds_tasks, n, min(n // 2, 8), count) for count in sorted(counts)]
            for future in [pool.submit(compare_tasks, lock, *case) for case in cases]:
                future.result()
            (ours, total), (on_cpu, expected) = (future.result() for future in fits)
    check_agreement([total], [expected], AGREEMENT["float32"], "fit_each")
    row = f"{'fit_each':24} N={largest:<7} {1e3 * ours:8.0f} "
    row += f"2 cores {1e3 * on_cpu:8.0f} {on_cpu / ours:6.1f}x"
    print(row + "*" * (on_cpu / ours < FIT_TARGET))
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
