"""Time jaxlds beside dynamax and statsmodels at every shape: the targets, or a sweep with a plot.

Both JAX libraries run under jit, jaxlds on the batch and dynamax under vmap.
A row is printed only once the answers agree.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import lgssm_posterior_sample
from peers import (
    AGREEMENT,
    DYNAMAX,
    EM_STEPS,
    OURS,
    build_statsmodels_loop,
    make_problem,
    to_dynamax_params,
)
from timing import check_agreement, measure_best_time, time_call

import jaxlds as jl

COMPILE_SECONDS = 10
TASKS_WITH_TARGETS, CHECKED_SEQUENCES = ["likelihood", "smoother", "gradient"], 2
STATSMODELS_STEPS, DYNAMAX_STEPS, HORIZON = 50_000, 50_000, 12
KEY = jax.random.key(0)


class Shape(NamedTuple):
    n: int
    m: int
    count: int
    steps: int = 200
    dtype: str = "float32"
    shared: bool = False
    diagonal: bool = False


def create_wide_shape(n, m, steps):
    return Shape(n, m, 1, steps, shared=True, diagonal=True)


def create_long_shape(n, m, steps):
    return Shape(n, m, 1, steps, "float64", shared=True)


# The target ratio, the target with missing values (against statsmodels), and the shapes.
WORKLOADS = {
    "hundreds": (15, 15, [Shape(5, 2, 300), Shape(8, 4, 300)]),
    "tens": (5, 3, [Shape(12, 4, 40), Shape(20, 10, 30)]),
    "few": (3, 2, [Shape(24, 12, 6), Shape(40, 10, 4), Shape(60, 30, 4), Shape(100, 20, 2)]),
    "shared": (
        4,
        10,
        [
            Shape(3, 2, 30, shared=True),
            Shape(2, 1, 4000, shared=True),
            Shape(5, 3, 2000, shared=True),
        ],
    ),
    "channels": (
        10,
        3,
        [
            create_wide_shape(3, 100, 1000),
            create_wide_shape(8, 300, 500),
            create_wide_shape(10, 2000, 30),
        ],
    ),
    "long": (
        15,
        15,
        [
            create_long_shape(1, 1, 50_000),
            create_long_shape(3, 2, 1_000_000),
            create_long_shape(4, 2, 50_000),
        ],
    ),
}
SWEEPS = {
    "states n (m = n / 2, N = 16)": {n: Shape(n, n // 2, 16) for n in (2, 4, 8, 9, 16, 17, 33, 34)},
    "channels m (n = 4, diagonal R, N = 4)": {
        m: Shape(4, m, 4, diagonal=True) for m in (2, 6, 16, 17, 256)
    },
    "steps T (n, m = 3, 2; N = 1)": {t: Shape(3, 2, 1, t) for t in (100, 2000, 19_000, 20_000)},
    "sequences N (n, m = 6, 3)": {count: Shape(6, 3, count) for count in (1, 4, 9, 18, 130, 1024)},
}


def build_jaxlds_call(task, model):
    if task == "forecast":
        return lambda model, y: jl.forecast(model, y, HORIZON)
    if task == "sample":
        return lambda model, y: jl.sample_posterior(KEY, model, y)
    if task == "EM" and not model.stack:
        return OURS[task][1]
    return OURS[task][0]


def build_dynamax_call(task, model):
    def map_sequences(function):
        return jax.vmap(function, (0 if model.stack else None, 0))

    if task == "sample":
        return map_sequences(
            lambda model, y: lgssm_posterior_sample(KEY, to_dynamax_params(model), y)
        )
    if task == "gradient":
        return jax.grad(lambda model, y: map_sequences(DYNAMAX["likelihood"][0])(model, y).sum())
    # Its forecast is a filter and then a few steps. Its EM is for one sequence each.
    return map_sequences(DYNAMAX["likelihood" if task == "forecast" else task][0])


def check_results(task, model, y, y_with_missing, results):
    """Check against statsmodels, and the gradient against finite differences of its likelihood."""
    tolerance = AGREEMENT[y.dtype.name]
    for data, result in zip((y, y_with_missing), results, strict=True):
        if task in ("likelihood", "smoother"):
            expected = build_statsmodels_loop(task, model, data[:CHECKED_SEQUENCES])()
            check_agreement(OURS[task][2](result), expected, tolerance, "statsmodels")
        elif task == "gradient":
            weights, data = (
                np.array(model.dynamics.weights, float),
                data[: CHECKED_SEQUENCES if model.stack else None],
            )
            up, down = (
                build_statsmodels_loop("likelihood", model.replace({"dynamics.weights": x}), data)()
                for x in (weights * (1 + 1e-5), weights * (1 - 1e-5))
            )
            derivatives = np.subtract(up, down) / 2e-5
            ours = np.atleast_1d((weights * np.asarray(result.dynamics.weights)).sum((-2, -1)))
            scale = data.size**0.5  # Of a derivative at the true parameters.
            expected = derivatives if model.stack else [derivatives.sum()]
            check_agreement(ours / scale, np.divide(expected, scale), tolerance, "differences")


def time_statsmodels(task, model, y):
    """Time its fastest setting. Wide data are truncated, since it stores m x m values per step."""
    y = y[:CHECKED_SEQUENCES, : min(STATSMODELS_STEPS, 20_000_000 // y.shape[-1] ** 2)]
    settings = [{}]
    if (
        y.shape[-1] > model.sizes().states
        and model.emission.cov.shape[len(model.stack) :] == y.shape[-1:]
    ):
        settings = [{"filter_univariate": True}, {"filter_collapsed": True}]
    task = "smoother" if task == "smoother" else "likelihood"
    return (
        min(measure_best_time(build_statsmodels_loop(task, model, y, **x)) for x in settings)
        * 1e9
        / y[..., 0].size
    )


def measure_task(task, model, y, y_with_missing):
    """Measure nanoseconds per step, without and with missing values, and the compile time."""
    call, passes = jax.jit(build_jaxlds_call(task, model)), EM_STEPS if task == "EM" else 1
    ours, unit = time_call(lambda: call(model, y)), 1e9 / y[..., 0].size / passes
    check_results(task, model, y, y_with_missing, (ours.result, call(model, y_with_missing)))
    row = {
        "ours": [unit * ours.seconds, unit * measure_best_time(lambda: call(model, y_with_missing))]
    }
    row |= {"compile": ours.compile_seconds, "statsmodels": [np.nan] * 2, "dynamax": np.nan}
    if task != "EM" or model.stack:
        peer, truncated_y = jax.jit(build_dynamax_call(task, model)), y[:, :DYNAMAX_STEPS]
        row["dynamax"] = (
            measure_best_time(lambda: peer(model, truncated_y))
            * 1e9
            / truncated_y[..., 0].size
            / passes
        )
    if task in ("likelihood", "smoother", "forecast"):
        row["statsmodels"] = [time_statsmodels(task, model, data) for data in (y, y_with_missing)]
    elif task == "gradient":  # statsmodels has none; its smoother is a lower bound.
        row["statsmodels"][1] = time_statsmodels("smoother", model, y_with_missing)
    row["ratios"] = [
        np.fmin(row["dynamax"], row["statsmodels"][0]) / row["ours"][0],
        row["statsmodels"][1] / row["ours"][1],
    ]
    return row


def compare_shape(shape, tasks, targets=(0, 0), marked=TASKS_WITH_TARGETS):
    jax.config.update("jax_enable_x64", shape.dtype == "float64")
    problem, rows = make_problem(*shape), {}
    for task in tasks:
        row = rows[task] = measure_task(task, *problem)
        missed = [*np.less(row["ratios"], targets), row["compile"] > COMPILE_SECONDS]
        marks = ["*" if is_missed and task in marked else " " for is_missed in missed]
        times = (*row["ours"], row["dynamax"], *row["statsmodels"])
        text = (
            "{:4}{:5}{:6}{:8} ".format(*shape[:4])
            + f"{task:10}"
            + "".join(f"{x:10.0f}" for x in times)
        )
        values = (*row["ratios"], row["compile"])
        print(text, *(f"{x:7.1f}{mark}" for x, mark in zip(values, marks, strict=True)), flush=True)
    jax.clear_caches()
    return rows


def plot_sweeps(sweeps, path):
    from matplotlib import pyplot as plt

    figure, axes = plt.subplots(2, len(sweeps), figsize=(13, 6), sharey=True, layout="constrained")
    for column, (name, points) in zip(np.reshape(axes, (2, -1)).T, sweeps.items(), strict=True):
        sizes = [int(size) for size in points]
        for has_missing, axis in enumerate(column):
            for task in next(iter(points.values())):
                if not (has_missing and task == "gradient"):
                    ratios = [point[task]["ratios"][has_missing] for point in points.values()]
                    axis.loglog(sizes, ratios, "o-", label=task)
            axis.axhline(1, color="black", linewidth=0.8)
            axis.grid(alpha=0.3)
            axis.tick_params(which="minor", labelbottom=False)
        column[1].set_xlabel(name)
    figure.axes[0].set_ylabel("speed-up over the faster peer")
    figure.axes[len(sweeps)].set_ylabel("with 10% gaps, over statsmodels")
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


def print_heading():
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; ns per step; * marks a miss")
    columns = "".join(f"{x:>10}" for x in ("ours", "gaps", "dynamax", "statsm", "gaps"))
    print(f"{'n':>4}{'m':>5}{'N':>6}{'T':>8} {'task':10}{columns}   ratio     gaps  compile")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument(
        "--tasks",
        nargs="+",
        default=TASKS_WITH_TARGETS,
        choices=[*TASKS_WITH_TARGETS, "EM", "forecast", "sample"],
    )
    parser.add_argument("--sweep", type=Path, metavar="PNG", help="sweep instead, and plot to here")
    options = parser.parse_args()
    print_heading()
    if options.sweep:
        sweeps = {
            name: {size: compare_shape(shape, options.tasks) for size, shape in points.items()}
            for name, points in SWEEPS.items()
        }
        plot_sweeps(sweeps, options.sweep)
        return
    for name in options.workloads:
        *targets, shapes = WORKLOADS[name]
        print(f"{name}: targets {targets[0]}x, and {targets[1]}x with gaps")
        for shape in shapes:
            compare_shape(shape, options.tasks, targets)


if __name__ == "__main__":
    main()
