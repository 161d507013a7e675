"""Time what surrounds a fit: tables in and out, streaming, saving, printing and plotting.

The series are monthly, of 40 to 140 steps, with their own starts. Each gets a local linear trend.
Converting a table in and a forecast out should together cost no more than the fit.
"""

import argparse
import io
import pathlib
import tempfile

import jax
import matplotlib
import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from timing import check_agreement, measure_best_time, time_call

import jaxlds as jl
from jaxlds import structural
from jaxlds.api import arguments


def create_long_table(count):
    """Shuffled, with text ids, a time zone, a nullable column and 2% of the rows left out."""
    rng = np.random.default_rng(0)
    lengths, starts = rng.integers(40, 141, count), rng.integers(0, 60, count)
    months = pd.date_range("2000-01-01", periods=200, freq="MS", tz="Europe/Paris")
    series_indices, offsets = np.nonzero(np.arange(140) < lengths[:, None])
    values = rng.normal(size=(count, 140)).cumsum(1) + rng.normal(size=(count, 140))
    table = pd.DataFrame(
        {
            "id": pd.Index([f"item {i}" for i in range(count)])[series_indices],
            "month": months[starts[series_indices] + offsets],
            "sales": pd.array(values[series_indices, offsets], "Float64"),
        }
    )
    return table.sample(frac=0.98, random_state=0)


def render_figure(draw):
    draw()
    plt.gcf().savefig(io.BytesIO(), format="png")
    plt.close("all")


def time_tables(count):
    table = create_long_table(count)
    ys = jl.panel(table, "id", "month", "sales", freq="MS")
    start = structural.model(ys, structural.trend())
    fit = time_call(lambda: jl.fit_each(start, ys))
    model = fit.result.model
    future, smoothed = jl.forecast(model, ys, 12), jl.smooth(model, ys)
    series_list = [y.set_axis(pd.DatetimeIndex(y.index, freq=None)) for y in ys]
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory) / "model.npz"
        calls = {
            "long table in": lambda: jl.panel(table, "id", "month", "sales", freq="MS"),
            "forecast out": lambda: jl.to_frame(future, like=ys),
            "list of Series in": lambda: arguments.check_arguments(
                model, series_list, None
            ).read_all(),
            "forecast out, for the list": lambda: jl.to_frame(future, like=series_list),
            "smoothed states out": lambda: jl.to_frame(smoothed, like=ys),
            "parameters out": lambda: jl.to_frame(fit.result, like=ys),
            "save": lambda: jl.save(path, model),
            "load": lambda: jl.load(path),
            "print": lambda: repr(fit.result),
            "plot one forecast": lambda: render_figure(
                lambda: jl.plot.forecast(future, ys, series="item 3")
            ),
        }
        seconds = {name: measure_best_time(call) for name, call in calls.items()}
    print(f"\n{count:,} series, {len(table):,} rows: the fit takes {1e3 * fit.seconds:.1f} ms")
    for name, value in seconds.items():
        print(f"  {name:28}{1e3 * value:9.1f} ms")
    pairs = np.reshape(list(seconds.values())[:4], (2, 2)).sum(1) / fit.seconds
    print(
        "  in and out, over the fit: table {:.2f}, list {:.2f}".format(*pairs),
        *["MISSED"] * bool(count >= 10_000 and pairs.max() > 1),
        flush=True,
    )


def time_stream(name, model, history):
    y = history[..., -1, :]
    before = jl.update(model, history[..., :-1, :])
    eager = time_call(lambda: jl.update(model, y, before))
    expected = jl.log_likelihood(model, history)
    check_agreement(np.ravel(eager.result.log_likelihood), np.ravel(expected), 1e-4, name)
    model, compiled = jax.device_put(model), jax.jit(jl.update)
    jitted = time_call(lambda: compiled(model, y, before))
    print(
        f"  {name:38} eager {1e6 * eager.seconds:6.0f} us, "
        f"under jit {1e6 * jitted.seconds:6.0f} us; compile {eager.compile_seconds:.1f} s",
        flush=True,
    )


def time_streams():
    rng = np.random.default_rng(0)

    def sample_random_walk(*shape):
        return rng.normal(size=shape).cumsum(-2).astype(np.float32)

    dynamics = jl.Linear(np.eye(4) + np.eye(4, k=2), [0.0, 0.0, 0.1, 0.1])
    tracker = jl.LDS(
        jl.Gaussian(np.zeros(4), np.ones(4)), dynamics, jl.Linear(np.eye(2, 4), np.eye(2))
    )
    chain = jl.MarkovChain(np.full(5, 0.2), 0.9 * np.eye(5) + 0.02)
    regimes = jl.HMM(chain, jl.Gaussian(jl.PerRegime(5 * rng.normal(size=(5, 1))), [9.0]))
    single_y, batch_y = sample_random_walk(100, 1), sample_random_walk(10_000, 100, 1)
    print("\nOne update")
    time_stream("tracker, after 100 steps", tracker, sample_random_walk(100, 2))
    time_stream("tracker, after 100,000 steps", tracker, sample_random_walk(100_000, 2))
    time_stream(
        "trend and 12 seasons",
        structural.model(single_y, structural.trend(), structural.seasonal(12)),
        single_y,
    )
    time_stream("HMM with 5 regimes", regimes, single_y)
    time_stream(
        "10,000 trends, each with its own model",
        structural.model(batch_y, structural.trend()),
        batch_y,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", nargs="*", type=int, default=[10, 10_000])
    matplotlib.use("Agg")
    for count in parser.parse_args().series:
        time_tables(count)
    time_streams()


if __name__ == "__main__":
    main()
