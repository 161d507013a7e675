"""Timing and checks that the benchmarks share."""

import os
import time
from typing import NamedTuple

import jax
import numpy as np

os.environ["JAXLDS_CACHE_DIR"] = "off"  # The time of a first call includes its compilation.


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float
    megabytes: float
    result: object
    call: object = None


def measure_best_time(call):
    """Return the shortest time of at least two runs, repeated for at least 0.3 seconds."""
    times = []
    while len(times) < 2 or sum(times) < 0.3:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def time_call(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    first = time.perf_counter() - start
    seconds = measure_best_time(call)
    return Timing(seconds, first - seconds, np.nan, result, call)


def check_agreement(actual, expected, tolerance, label):
    expected = np.reshape(expected, (len(expected), -1))
    actual = np.reshape(np.asarray(actual)[: len(expected)], expected.shape)
    errors = abs(actual - expected).max(1) / np.maximum(1, abs(expected).max(1))
    if not (errors <= tolerance).all():
        raise AssertionError(f"{label}: relative differences up to {errors.max():.1e}")
