"""Time jaxlds beside jit(vmap(dynamax)) and statsmodels on batches of small, dense models.

Every sequence has its own parameters. Times are the best of several runs, in ns per step per
sequence, and a row is printed only once the answers agree. Run with --help for the sizes.
"""

import argparse
import time
import tracemalloc

import jax
import numpy as np
from peers import AGREEMENT, DYNAMAX, EM_STEPS, OURS, build_statsmodels_loop, make_problem
from timing import Timing, check_agreement, measure_best_time, time_call

TARGETS = {
    "float32": {"likelihood": 60, "gradient": 60, "smoother": 25, "EM": 25},
    "float64": {"likelihood": 30, "gradient": 30, "smoother": 12, "EM": 12},
}
MAX_MISSING_VALUE_COST = 1.5
STATSMODELS_SEQUENCES, CHECKED_SEQUENCES = 20, 200


def time_compiled(function, *args):
    """Time `jit(vmap(function))`. Its memory is that of XLA's temporaries and results."""
    start = time.perf_counter()
    compiled = jax.jit(jax.vmap(function)).lower(*args).compile()
    compile_seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    megabytes = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
    return Timing(
        measure_best_time(lambda: compiled(*args)), compile_seconds, megabytes, compiled(*args)
    )


def measure_peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def evaluate_in_float64(function, *args):
    """Compute the peer's reference answer, since its float32 EM diverges on some sequences."""
    with jax.enable_x64():
        args = jax.tree.map(lambda x: np.asarray(x[:CHECKED_SEQUENCES], float), args)
        return jax.device_get(jax.jit(jax.vmap(function))(*args))


def compare_task(task, model, y, y_with_missing):
    """Return the row for one task, and the names of the targets that it misses."""
    (batched, single, get_answer), (peer, get_peer_answer) = OURS[task], DYNAMAX[task]
    count, steps, _ = y.shape
    dtype, unit = y.dtype.name, 1e9 / count / steps / (EM_STEPS if task == "EM" else 1)
    batch = time_call(lambda: batched(model, y))
    missing_value_cost = measure_best_time(lambda: batched(model, y_with_missing)) / batch.seconds
    mapped, dynamax = time_compiled(single, model, y), time_compiled(peer, model, y)
    expected = get_peer_answer(
        dynamax.result if dtype == "float64" else evaluate_in_float64(peer, model, y)
    )
    for ours in (batch, mapped):
        check_agreement(get_answer(ours.result), expected, AGREEMENT[dtype], "dynamax")
    loop_seconds = loop_megabytes = np.nan
    if task in ("likelihood", "smoother"):
        call = build_statsmodels_loop(task, model, y[:STATSMODELS_SEQUENCES])
        loop = time_call(call)
        check_agreement(get_answer(batch.result), loop.result, AGREEMENT[dtype], "statsmodels")
        scale = count / len(loop.result)
        loop_seconds, loop_megabytes = scale * loop.seconds, scale * measure_peak_megabytes(call)

    fastest = np.nanmin([dynamax.seconds, loop_seconds])
    ratios, target = (fastest / batch.seconds, fastest / mapped.seconds), TARGETS[dtype][task]
    compile_seconds = max(batch.compile_seconds, mapped.compile_seconds)
    missed = {
        "speed": ratios[1] < target,
        "gaps": missing_value_cost > MAX_MISSING_VALUE_COST,
        "compile": compile_seconds > dynamax.compile_seconds,
    }
    row = (
        f"{task:10} {batch.seconds * unit:6.1f} {mapped.seconds * unit:6.1f} "
        f"{dynamax.seconds * unit:7.0f} {loop_seconds * unit:6.0f} | "
        f"{ratios[0]:5.1f} {ratios[1]:5.1f} {target:6} {missing_value_cost:5.2f} | "
        f"{compile_seconds:4.1f} {dynamax.compile_seconds:7.1f} | "
        f"{mapped.megabytes:5.1f} {dynamax.megabytes:7.1f} {loop_megabytes:6.1f}"
    )
    return row.replace("nan", "  -"), [name for name, is_missed in missed.items() if is_missed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes",
        nargs="+",
        default=["1,1", "2,1", "4,1", "2,2", "4,2", "4,4"],
        help="n,m pairs, or 'all'",
    )
    parser.add_argument("--dtypes", nargs="+", default=list(TARGETS), choices=TARGETS)
    parser.add_argument("--tasks", nargs="+", default=list(OURS), choices=OURS)
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.sizes == ["all"]:
        options.sizes = [f"{n},{m}" for n in range(1, 5) for m in range(1, 5)]
    print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; "
        f"{options.sequences} sequences of {options.steps} steps"
    )
    print(f"{'':23}{'ns per step':^28} | {'speed-up':^24} | {'compile, s':^12} | {'peak MB':^20}")
    print(
        "dtype   n,m task        batch   vmap dynamax statsm | batch  vmap target  gaps | "
        "ours dynamax |  ours dynamax statsm"
    )
    for dtype in options.dtypes:
        jax.config.update("jax_enable_x64", dtype == "float64")
        for size in options.sizes:
            problem = make_problem(
                *map(int, size.split(",")), options.sequences, options.steps, dtype
            )
            for task in options.tasks:
                row, missed = compare_task(task, *problem)
                print(dtype, size, row, *(f"MISSED {name}" for name in missed), flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main()
