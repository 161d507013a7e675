"""Programs that one process stores on disk and another reuses."""

import errno
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from examples import NOISE_ONLY, assert_close, create_local_level
from test_backend import run_python

import jaxlds as jl
from jaxlds import backend
from jaxlds.backend import disk_cache, fingerprint, notice, programs

Y = np.array([0.5, 1.5, np.nan, 2.5])
SCRIPT = """
    import sys, jax, numpy as np
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda x, _, **k: events.append((x, k)))
    import jaxlds as jl
    print(sorted({"optax", "scipy.special", "pandas", "matplotlib"} & sys.modules.keys()))
    y = np.random.default_rng(0).normal(size=LENGTH).cumsum().astype("f") + 1234.5
    fit = jl.fit(jl.structural.model(y, jl.structural.level()), y)
    total = jl.forecast(fit.model, y, 2).log_likelihood
    np.testing.assert_allclose(total, fit.check().log_likelihood, 1e-5)
    traced = {k["fun_name"] for x, k in events if "trace" in x} & {"advance", "compute_forecast"}
    print(len(traced), any("compile_duration" in x for x, _ in events), y[:1].tobytes().hex())
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    programs.wait_until_stored()
    programs.clear_programs()
    monkeypatch.setenv(disk_cache.ENVIRONMENT_VARIABLE, str(tmp_path / "cache"))
    yield tmp_path / "cache"
    programs.wait_until_stored()


def call_with_empty_memory_cache(function, *args, **options):
    """Return `(result, has_compiled)` for a call that can reuse only the programs on disk."""
    programs.clear_programs()
    with pytest.MonkeyPatch.context() as patch:
        calls, submit = [], programs._compiler.submit
        patch.setattr(programs._compiler, "submit", lambda f: calls.append(f) or submit(f))
        result = function(*args, **options)
    programs.wait_until_stored()
    return result, bool(calls)


def test_a_second_process_traces_and_compiles_nothing_at_another_length(tmp_path):
    environment = {
        disk_cache.ENVIRONMENT_VARIABLE: "",
        "XDG_CACHE_HOME": str(tmp_path),
        "HOME": str(tmp_path),
    }
    first, second = (run_python(SCRIPT.replace("LENGTH", x), **environment) for x in ("50", "333"))
    assert first.split()[:3] == ["[]", "2", "True"] and second.split()[:3] == ["[]", "0", "False"]
    entries = list(tmp_path.rglob("jaxlds/*"))
    assert {x.stat().st_mode & 0o777 for x in entries} == {0o600}
    assert entries[0].parent.stat().st_mode & 0o777 == 0o700
    assert not any(bytes.fromhex(first.split()[3]) in x.read_bytes() for x in entries)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt", [truncate, flip_bit, lambda x: x.chmod(0o666), os.remove])
def test_corrupt_or_world_writable_entry_is_recompiled(cache_directory, corrupt):
    expected, _ = call_with_empty_memory_cache(jl.log_likelihood, create_local_level(), Y)
    for path in cache_directory.iterdir():
        corrupt(path)
    assert call_with_empty_memory_cache(jl.log_likelihood, create_local_level(), Y) == (
        expected,
        True,
    )
    assert call_with_empty_memory_cache(jl.log_likelihood, create_local_level(), Y) == (
        expected,
        False,
    )


def test_full_disk_or_invalid_directory_causes_no_error(cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(disk_cache.os, "replace", raise_disk_full)
        expected, _ = call_with_empty_memory_cache(jl.log_likelihood, create_local_level(), Y)
    assert not list(cache_directory.iterdir())
    shutil.rmtree(cache_directory)
    cache_directory.write_text("A file")
    assert call_with_empty_memory_cache(jl.log_likelihood, create_local_level(), Y) == (
        expected,
        True,
    )


def test_environment_variable_disables_the_cache(cache_directory, monkeypatch):
    monkeypatch.chdir(cache_directory.parent)
    monkeypatch.setenv(disk_cache.ENVIRONMENT_VARIABLE, "off")
    assert [
        call_with_empty_memory_cache(jl.log_likelihood, create_local_level(), Y)[1]
        for _ in range(2)
    ] == [True, True]
    assert not list(cache_directory.parent.iterdir())


def test_concurrent_writes_are_atomic_and_the_size_is_bounded(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 50_000)
    cache_directory.mkdir()
    (cache_directory / "notes.txt").write_bytes(bytes(60_000))

    def write_and_read(i):
        disk_cache.write_entries({str(i % 9): bytes([i]) * 10_000})
        return disk_cache.read_entry(str(i % 9))

    with ThreadPoolExecutor(8) as pool:
        entries = list(filter(None, pool.map(write_and_read, range(200))))
    assert entries and all(x == x[:1] * 10_000 for x in entries)
    disk_cache.write_entries({})
    assert 60_000 < sum(x.stat().st_size for x in cache_directory.iterdir()) <= 110_000


def test_key_includes_settings_and_structure(cache_directory):
    model = create_local_level()
    call_with_empty_memory_cache(jl.log_likelihood, model, Y)
    assert not call_with_empty_memory_cache(jl.log_likelihood, create_local_level(q=2.0), Y[:3])[1]
    with jax.enable_x64(False):
        assert call_with_empty_memory_cache(jl.log_likelihood, model, Y)[0].dtype == np.float32
    constraints = jl.Stable(0.9), jl.Stable(0.95), jl.Free([[True]]), jl.Free([[False]])
    trees = [jax.tree.structure(model.constrain({"dynamics.weights": x})) for x in constraints]
    assert len(set(map(fingerprint.describe_static, trees))) == 4


def compute_scaled_likelihood(factor):
    blocks = create_local_level()
    model = jl.SSM(
        blocks.initial,
        jl.Nonlinear(lambda z: (factor * z).sum(keepdims=True), [1.0]),
        blocks.emission,
    )
    return jl.log_likelihood(model, Y, method=jl.Extended())


def test_key_of_a_function_is_its_lowered_program(cache_directory):
    for factor, must_compile in [(0.5, True), (0.25, True), (0.5, False)]:
        log_likelihood, has_compiled = call_with_empty_memory_cache(
            compute_scaled_likelihood, factor
        )
        assert_close(
            log_likelihood,
            jl.log_likelihood(create_local_level().replace({"dynamics.weights": [[factor]]}), Y),
        )
        assert has_compiled == must_compile


def test_arrays_that_a_function_closes_over_are_not_stored(cache_directory):
    captured = np.array([0.123456789, 0.2])

    def build(q):
        return create_local_level().replace(
            {"dynamics.cov": [q], "emission.cov": jl.PerStep(np.tile(captured, 2)[:, None])}
        )

    def compute_prior(model):
        return -((model.dynamics.cov[0] - captured) ** 2).sum()

    call_with_empty_memory_cache(compute_scaled_likelihood, captured)
    call_with_empty_memory_cache(jl.log_likelihood, jl.Parametric(build, 1.0), Y)
    fit, _ = call_with_empty_memory_cache(
        jl.fit, create_local_level().constrain(NOISE_ONLY), Y, prior=compute_prior
    )
    call_with_empty_memory_cache(jl.diagnose, fit, Y)
    contents = [x.read_bytes() for x in cache_directory.iterdir()]
    assert not any(captured[:1].tobytes() in x for x in contents)
    assert call_with_empty_memory_cache(compute_scaled_likelihood, captured)[1]


def test_programs_in_memory_are_bounded(cache_directory, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    double = backend.jit(lambda x: 2 * x, "a test")
    assert [float(double(np.ones(size)).sum()) for size in range(6)] == [0, 2, 4, 6, 8, 10]
    assert len(programs._programs) == 3


def test_a_long_compilation_is_announced_only_at_a_terminal(monkeypatch, capsys):
    def compile_slowly(seconds):
        time.sleep(0.3)  # Otherwise it would count as part of the previous compilation.
        with notice.announce_compilation("smooth"):
            time.sleep(seconds)
        return capsys.readouterr().err

    monkeypatch.setattr(notice, "QUIET_SECONDS", 0)
    assert not compile_slowly(0.1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert compile_slowly(0.5).startswith("jaxlds is compiling smooth...\r ")
    monkeypatch.setattr(notice, "QUIET_SECONDS", 60)
    assert not compile_slowly(0)


def test_an_objective_traces_the_same_program_under_any_hash_seed():
    code = """
        import hashlib, jax, numpy as np, jaxlds as jl
        from jaxlds.extend import Objective, Problem
        one, y = np.ones((1, 1)), np.ones((3, 1))
        block = jl.Linear(one, one, one[0], one)
        lds = jl.LDS(jl.Gaussian(one[0], one), block, block)
        hmm = jl.HMM(jl.MarkovChain(one[0], one), jl.Linear(None, one, one[0], one))
        for model, method in ((lds, jl.Kalman()), (hmm, jl.ForwardBackward())):
            def compute_gradient(y):
                objective = Objective.from_problems([Problem(model, y, y)], method)
                return objective.evaluate(objective.get_initial_point()).gradient
            jaxpr = jax.make_jaxpr(compute_gradient)(y)
            print(hashlib.sha256(str(jaxpr).encode()).hexdigest())
    """
    assert run_python(code, PYTHONHASHSEED="1") == run_python(code, PYTHONHASHSEED="2")


def test_a_loaded_program_returns_the_types_of_a_compiled_one(cache_directory):
    (expected, _), (actual, has_compiled) = (
        call_with_empty_memory_cache(jl.update, create_local_level(), 1.0) for _ in range(2)
    )
    assert not has_compiled
    assert jax.typeof(actual.mean) == jax.typeof(expected.mean)
