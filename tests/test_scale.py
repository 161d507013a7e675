"""Chunking, minibatches and sharding leave the results unchanged."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import oracle
import pytest
import test_hmm
from examples import (
    NOISE_ONLY,
    assert_close,
    create_example,
    create_local_level,
    create_random_walks,
    index_batch,
    stack_pytrees,
)

import jaxlds as jl
from jaxlds.api import arguments, chunking, fitting, padding

KEY, LEVEL = jax.random.key(0), create_local_level().constrain(NOISE_ONLY)


def simulate_level(sequence_count, length):
    return create_random_walks(sequence_count, length, step_scale=0.5)


@pytest.fixture
def run_in_chunks(monkeypatch):
    """A function that returns `call()`, computed in small chunks, and the shapes of the chunks."""

    def run(call, working_bytes=2000):
        shapes, take = [], arguments.Arguments.read_chunk

        def record_shape(batch, chunk):
            shapes.append((chunk.padded_count, chunk.length))
            return take(batch, chunk)

        with monkeypatch.context() as patch:
            patch.setattr(chunking, "WORKING_BYTES", working_bytes)
            patch.setattr(chunking, "FREE_PADDING", 0)
            patch.setattr(padding, "_BUDGET_SECONDS", 0)
            patch.setattr(arguments.Arguments, "read_chunk", record_shape)
            return call(), shapes

    return run


def test_ragged_list_in_buckets_with_inputs_and_per_step_fields(run_in_chunks):
    models, ys, inputs = zip(*(create_example("per step", seed) for seed in range(5)), strict=True)
    lengths = [1, 7, 1, 1, 1]
    ys, inputs = ([x[:t] for x, t in zip(xs, lengths, strict=True)] for xs in (ys, inputs))
    result, shapes = run_in_chunks(
        lambda: jl.filter(stack_pytrees(models), ys, inputs=inputs), 10**6
    )
    assert sorted(shapes) == [(1, 7), (4, 1)]
    assert np.isnan(result.mean[..., 0]).sum(1).tolist() == [6, 0, 6, 6, 6]
    assert_close(index_batch(result, 1), oracle.filter(models[1], ys[1], inputs[1]))
    assert_close(result.cov[4, :1], oracle.filter(models[4], ys[4], inputs[4]).cov)


def test_padding_and_the_number_of_shapes_are_bounded():
    lengths = np.maximum(1, np.random.default_rng(0).pareto(0.8, 20_000).clip(0, 1e6)).astype(int)
    batch = arguments.check_arguments(LEVEL, [np.broadcast_to(0.0, t) for t in lengths], None)
    buckets = chunking.group_by_length(batch)
    assert sorted(np.concatenate([indices for indices, _ in buckets])) == list(range(len(lengths)))
    assert len(buckets) <= 8
    padded = sum(len(indices) * length for indices, length in buckets)
    assert padded <= 1.5 * lengths.sum() + len(buckets) * chunking.FREE_PADDING


def test_samples_do_not_depend_on_the_chunking(run_in_chunks):
    def sample():
        return jl.sample_posterior(KEY, LEVEL, simulate_level(7, 10))

    actual, shapes = run_in_chunks(sample)
    assert len(shapes) > 2 and len(set(shapes)) == 1
    assert_close(actual, sample())


def test_fits_from_a_memory_mapped_file_in_chunks(run_in_chunks, tmp_path, monkeypatch):
    np.save(tmp_path / "y.npy", simulate_level(7, 30))
    ys = np.load(tmp_path / "y.npy", mmap_mode="r")
    expected = jl.fit_each(LEVEL, ys)
    monkeypatch.setattr(fitting, "_MAX_HISTORY_VALUES", 0)
    monkeypatch.setattr(fitting, "_MIN_HISTORY_LENGTH", 4)
    actual, shapes = run_in_chunks(lambda: jl.fit_each(LEVEL, ys), 5000)
    assert set(shapes) == {(2, 30)} and actual.converged.all()
    assert_close(actual.model, expected.model, 1e-7)
    assert_close(actual.history, expected.history[:, [0, 1, 2, -1]])


def test_error_message_gives_the_index_in_the_whole_batch(run_in_chunks):
    ys = simulate_level(7, 10)
    ys[6, 2] = np.inf
    for call in (lambda: jl.sample_posterior(KEY, LEVEL, ys), lambda: jl.fit_each(LEVEL, ys)):
        with pytest.raises(ValueError, match=r"y\[6, 2, 0\] is inf"):
            run_in_chunks(call)


def test_pooled_fit_of_buckets(run_in_chunks):
    ys = [y[:t] for y, t in zip(simulate_level(6, 60), [5, 60, 4, 5, 3, 5], strict=True)]
    actual, shapes = run_in_chunks(lambda: jl.fit(LEVEL, ys))
    assert sorted(shapes) == [(1, 60), (5, 5)]
    log_likelihood, gradient = jax.value_and_grad(lambda x: jl.log_likelihood(x, ys).sum())(
        actual.check().model
    )
    assert_close(actual.log_likelihood, log_likelihood)
    assert abs(np.hstack([gradient.dynamics.cov, gradient.emission.cov])).max() < 1e-3


def test_result_larger_than_memory_raises_before_any_computation():
    ys, start = np.broadcast_to(0.0, (10**6, 10**6, 1)), time.perf_counter()
    with pytest.raises(MemoryError, match=r"needs 24,000.0 GB.*fewer sequences at a time"):
        jl.smooth(LEVEL, ys)
    with pytest.raises(MemoryError, match="fewer steps"):
        jl.forecast(LEVEL, np.ones(3), 10**12)
    assert time.perf_counter() - start < 60  # The computation itself would take hours.


@pytest.fixture(scope="module")
def pooled_fit():
    ys = simulate_level(400, 30)
    model = create_local_level(q=3.0, r=0.1).constrain({"emission.weights": jl.Fixed()})
    return model, ys, jl.fit(model, ys).check()


@pytest.mark.parametrize(
    ("learner", "settings"),
    [
        (jl.EM(), {}),
        (jl.Gradient(optax.adam(0.05)), {}),
        # Natural gradients underestimate the remaining improvement by about four times here.
        (jl.Gradient(), {"tol": 0.1, "max_steps": 50_000}),
    ],
    ids=["EM", "adam", "Gradient"],
)
def test_minibatch_fit_is_within_1_of_the_maximum_log_likelihood(pooled_fit, learner, settings):
    model, ys, full_batch_fit = pooled_fit
    fit = jl.fit(model, ys, learner, batch_size=12, **settings).check()
    assert_close(fit.log_likelihood, jl.log_likelihood(fit.model, ys).sum())
    assert 0 <= full_batch_fit.log_likelihood - fit.log_likelihood <= 1


def simulate_gaussian_hmm(model, sequence_count, length):
    rng, emission = np.random.default_rng(0), model.emission
    factors = np.linalg.cholesky(emission.cov.values)
    probs, ys = model.chain.initial, []
    for _ in range(length):
        regimes = (rng.random((sequence_count, 1)) > probs.cumsum(-1)).sum(1)
        noise = factors[regimes] @ rng.normal(size=(sequence_count, factors.shape[-1], 1))
        ys.append(emission.mean.values[regimes] + noise[..., 0])
        probs = model.chain.transition[regimes]
    return np.stack(ys, 1)


def test_online_em_for_an_hmm():
    truth = test_hmm.create_example("gaussian")[0]
    ys = simulate_gaussian_hmm(truth, 600, 30)
    fit = jl.fit(truth, ys, jl.EM(), batch_size=16, max_steps=50_000).check()
    assert 0 <= jl.fit(truth, ys).log_likelihood - fit.log_likelihood <= 1


@pytest.mark.usefixtures("quick_subprocesses")
def test_derivatives_under_shard_map_and_an_explicit_vmap():
    program = Path(__file__).with_name("under_a_mesh.py")
    process = subprocess.run(
        [sys.executable, program], stderr=subprocess.PIPE, text=True, timeout=400
    )
    assert process.returncode == 0, process.stderr


def test_batch_size_is_validated():
    with pytest.raises(ValueError, match="batch_size is 0"):
        jl.fit(LEVEL, simulate_level(3, 5), batch_size=0)


@pytest.mark.parametrize("process_count", [1, 2])
@pytest.mark.usefixtures("quick_subprocesses")
def test_sharded_results_match_those_of_one_device(process_count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, str(Path(__file__).with_name("on_devices.py")), address]
    workers = [
        subprocess.Popen([*command, str(process_count), str(i)], stderr=subprocess.PIPE, text=True)
        for i in range(process_count)
    ]
    try:
        for worker in workers:
            stderr = worker.communicate(timeout=400)[1]
            assert worker.returncode == 0, stderr
    finally:
        for worker in workers:
            worker.kill()
