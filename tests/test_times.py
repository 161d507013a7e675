"""`discretize` on timestamps of every type, against the dense Ornstein-Uhlenbeck density."""

import datetime

import jax
import numpy as np
import pandas as pd
import pytest
from examples import assert_close
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

import jaxlds as jl

SECONDS = np.array([0, 20, 20, 33, 71, 80, 150, 151, 200, 260])
Y = np.random.default_rng(0).normal(size=len(SECONDS))
DATES = np.datetime64("2024-03-31T00:58:00") + SECONDS  # Summer time begins at 01:00 UTC.
ZONED_DATES = pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Europe/Berlin")
RATE, NOISE_VARIANCE = 1 / 60, 0.04


def compute_intervals(times, **options):
    """The variance of a standard Wiener process over an interval is its length."""
    return jl.discretize([[0.0]], [1.0], times, **options).cov.values[..., 0, 0]


def build_model(dynamics):
    return jl.LDS(jl.Stationary(), dynamics, jl.Linear([[1.0]], [NOISE_VARIANCE]))


def discretize_process(times, rate=RATE, **options):
    return jl.discretize([[-rate]], [2 / 60], times, **options)


def compute_dense_likelihood(times, y, rate=RATE):
    cov = np.exp(-rate * abs(times[:, None] - times)) / (60 * rate)
    return multivariate_normal.logpdf(y, cov=cov + NOISE_VARIANCE * np.eye(len(y)))


TIMESTAMPS = {
    "datetime64": DATES,
    "nanoseconds": DATES.astype("M8[ns]"),
    "timedelta64": DATES - DATES[0],
    "index": ZONED_DATES,
    "series": pd.Series(ZONED_DATES),
    "timestamps": list(ZONED_DATES),
    "periods": pd.PeriodIndex(DATES, freq="s"),
    "datetimes": DATES.tolist(),
    "zoned datetimes": list(ZONED_DATES.to_pydatetime()),
    "timedeltas": (DATES - DATES[0]).tolist(),
    "int64": 1_700_000_000_000_000_001 + SECONDS,
    "float64": 1.7e9 + 0.1 + SECONDS,
    "float32": np.float32(0.25 + SECONDS),
    "float32 integers": np.float32(16_000_000 + SECONDS),
}


@pytest.mark.parametrize("times", TIMESTAMPS.values(), ids=TIMESTAMPS)
def test_intervals_are_exact_in_float32(times):
    with jax.enable_x64(False):
        assert_close(compute_intervals(times)[1:], np.diff(SECONDS), 1e-6)


def test_time_unit_scales_the_intervals():
    for unit in ("m", np.timedelta64(60, "s"), datetime.timedelta(minutes=1), pd.Timedelta("1min")):
        assert_close(compute_intervals(DATES, time_unit=unit)[1:], np.diff(SECONDS) / 60)
    months = np.datetime64("2024-01") + np.arange(len(SECONDS))
    assert_close(compute_intervals(months, time_unit="D")[1:3], np.array([31.0, 29]))


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (np.float32(1.7e9 + SECONDS), {}, "times is too large for float32"),
        (np.float32(1.7e9 + 3600 * SECONDS), {}, "times is too large for float32"),
        (np.float32(60_000 + SECONDS / 1000), {}, "times is too large for float32"),
        (np.float32([SECONDS, 1.7e9 + SECONDS]), {}, r"times\[1\] is too large"),
        (np.float32(1.7e9), {"previous_time": 1.7e9 - 5}, "times is too large"),
        (np.uint8([3, 2]), {}, r"times\[1\] is 2; .* never decrease"),
        ([[0, 1], [0, 2, 1]], {}, r"times\[1\]\[2\] is 1"),
        ([[0, 1], []], {}, r"times\[1\] has shape \(0,\)"),
        (np.array(["2024-01-01", "NaT"], "M8[D]"), {}, r"times\[1\] is NaT"),
        (["2024-01-01"], {}, "times holds strings"),
        (3.0, {}, "one time together with previous_time"),
        ([3.0], {"previous_time": 4.0}, "starting from previous_time"),
        (SECONDS, {"previous_time": [0, 0]}, r"previous_time has shape \(2,\)"),
        (ZONED_DATES, {"previous_time": DATES[0]}, "previous_time holds dates without a time zone"),
        (DATES, {"time_unit": "M"}, "no fixed length"),
        (DATES, {"time_unit": 60}, "time_unit is 60"),
        (SECONDS, {"time_unit": "s"}, "times holds numbers"),
    ],
)
def test_invalid_times_raise_descriptive_errors(times, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute_intervals(times, **options)


def test_invalid_traced_times_give_nan_per_sequence():
    times = np.array([SECONDS / 7, 1.7e9 + SECONDS, SECONDS[::-1], 16_000_000 + SECONDS])
    with jax.enable_x64(False):
        intervals = np.asarray(jax.jit(compute_intervals)(times))[:, 1:]
    assert np.isnan(intervals[1:3]).all()
    assert_close(intervals[[0, 3]], np.diff(times[[0, 3]]), 1e-5)


@jax.jit
def compute_likelihood(rate, times):
    return jl.log_likelihood(build_model(discretize_process(times, rate)), Y)


@given(
    first_interval=st.sampled_from([0, 1e-9, 1e-4, 0.1, 5]),
    repeat_count=st.integers(0, len(SECONDS)),
    rate=st.floats(0.002, 0.5),
)
def test_stationary_initial_state_for_any_first_interval_in_float32(
    first_interval, repeat_count, rate
):
    times = np.where(np.arange(len(SECONDS)) < repeat_count, 0, SECONDS) + first_interval
    times[0] = 0
    with jax.enable_x64(False):
        actual = jax.value_and_grad(compute_likelihood)(rate, times)
    low, expected, high = (compute_dense_likelihood(times, Y, rate * x) for x in (0.999, 1, 1.001))
    assert_close(actual[0], expected, 1e-4)
    assert_close(actual[1] * rate, (high - low) / 0.002, 1e-3, scale=1)


@pytest.mark.parametrize("method", [None, jl.Extended()], ids=["Kalman", "Extended"])
def test_ragged_times_give_a_stack_of_models(method):
    slices = [slice(1, 10), slice(1), slice(3, 7)]
    models = jax.vmap(build_model)(discretize_process([DATES[index] for index in slices]))
    actual = jl.log_likelihood(models, [Y[index] for index in slices], method=method)
    assert_close(
        actual, np.array([compute_dense_likelihood(SECONDS[index], Y[index]) for index in slices])
    )


def test_stream_with_previous_time_matches_the_dense_likelihood():
    @jax.jit
    def update_stream(stream, y, time, previous_time):
        dynamics = discretize_process(time, previous_time=previous_time)
        return jl.update(build_model(dynamics), y, stream)

    times = 1_700_000_000 + SECONDS
    first_model = build_model(discretize_process(times[:1]))
    stream = jl.update(first_model, Y[0])
    for step in range(1, len(times)):
        stream = update_stream(stream, Y[step], times[step], times[step - 1])
    assert_close(stream.log_likelihood, compute_dense_likelihood(SECONDS, Y))
    with pytest.raises(ValueError, match="pass previous_time="):
        jl.update(first_model, Y[0], stream)


def test_concrete_model_with_a_repeated_first_time_is_accepted_under_jit():
    model = build_model(discretize_process(SECONDS[1:]))
    assert jax.eval_shape(lambda y: jl.log_likelihood(model, y), Y[1:]).shape == ()
    unstable = build_model(discretize_process(SECONDS[1:], -RATE))
    with pytest.raises(ValueError, match="spectral radius"):
        jax.eval_shape(lambda y: jl.log_likelihood(unstable, y), Y[1:])
