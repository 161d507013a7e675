"""Kernels under transformations, threads and fallbacks, and the driver's contract with XLA."""

import logging
import os
import pathlib
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from examples import assert_close, create_local_level, create_random_model
from jax import lax

import jaxlds as jl
from jaxlds import backend
from jaxlds.backend import compat, cpu, cpu_driver, targets, unrolling

pytestmark = pytest.mark.optimised
RNG = np.random.default_rng(0)
MATRICES, INPUTS = RNG.normal(size=(2, 3, 3)) / 2, RNG.normal(size=(5, 30, 3))


def run_recurrence(matrix, inputs):
    def step(state, x):
        return (jnp.tanh(matrix @ state + x),) * 2

    return lax.scan(step, inputs[0], inputs)[1], (inputs > 0).sum()


def count_kernels(function, *args):
    return len(
        re.findall(r"custom_call @(jaxlds_|\"?__gpu)", jax.jit(function).lower(*args).as_text())
    )


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def build_loss(function):
    return lambda matrix, inputs: (jax.vmap(function, (None, 0))(matrix, inputs)[0] ** 2).sum()


TRANSFORMATIONS = {
    "nested vmap": lambda f: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(MATRICES, INPUTS),
    "last axis": lambda f: jax.vmap(f, (None, 2), -1)(MATRICES[0], INPUTS.transpose(1, 2, 0)),
    "grad": lambda f: jax.grad(build_loss(f), (0, 1))(MATRICES[0], INPUTS),
    "jacfwd": lambda f: jax.jacfwd(build_loss(f))(MATRICES[0], INPUTS),
    "hessian": lambda f: jax.hessian(build_loss(f))(MATRICES[0], INPUTS),
    "reverse twice": lambda f: jax.jacrev(jax.grad(build_loss(f)))(MATRICES[0], INPUTS),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(build_loss(f)))(MATRICES[0], INPUTS),
    "scan": lambda f: lax.map(lambda x: f(MATRICES[0], x), INPUTS),
    "empty batch": lambda f: jax.vmap(f, (None, 0))(MATRICES[0], INPUTS[:0]),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformation_of_a_kernel_equals_that_of_its_function(transform):
    actual, expected = (
        jax.jit(lambda f=f: transform(f))()
        for f in (backend.compile_batch(run_recurrence), run_recurrence)
    )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-10, 1e-12, strict=True), actual, expected
    )


def test_nested_vmaps_make_one_kernel():
    assert (
        count_kernels(lambda: TRANSFORMATIONS["nested vmap"](backend.compile_batch(run_recurrence)))
        == 1
    )


def test_the_algorithm_is_chosen_in_the_jaxpr():
    model, ys = create_random_model(RNG, k=0), np.zeros((300, 50, 2))
    one, batch = (str(jax.make_jaxpr(jl.log_likelihood)(model, y)) for y in (ys[0], ys))
    assert (one.count("jaxlds_kernel"), batch.count("jaxlds_kernel")) == (1, 2)


def test_unbatched_loop_runs_in_a_separate_kernel():
    def scale(limit, x):
        return x * lax.while_loop(lambda y: y < limit, lambda y: 2 * y, 1.0)

    run = jax.vmap(backend.compile_batch(scale), (None, 0))
    assert count_kernels(run, 5.0, INPUTS) == 2
    assert_close(run(5.0, INPUTS), 8 * INPUTS)


def test_environment_variable_forces_xla(monkeypatch):
    model, y = create_random_model(RNG, k=0), RNG.normal(size=(3, 20, 2))
    expected = jl.smooth(model, y)
    monkeypatch.setenv(targets.ENVIRONMENT_VARIABLE, "xla")
    assert count_kernels(lambda y: jl.smooth(model, y), y) == 0
    assert_close(jax.jit(lambda y: jl.smooth(model, y))(y), expected)
    monkeypatch.setenv(targets.ENVIRONMENT_VARIABLE, "llvm")
    with pytest.raises(ValueError, match="JAXLDS_BACKEND is 'llvm'; expected 'native' or 'xla'"):
        count_kernels(lambda y: jl.smooth(model, y), y)


def test_export_and_disable_jit_use_xla(monkeypatch):
    model, y = create_local_level(), RNG.normal(size=(3, 4, 1))
    expected = jl.log_likelihood(model, y)
    monkeypatch.delattr(targets, "_compile_natively")
    exported = jax.export.export(jax.jit(lambda y: jl.log_likelihood(model, y)))(y)
    assert_close(exported.call(y), expected)
    with jax.disable_jit():
        assert_close(jl.log_likelihood(model, y), expected)


def build_nonlinear_model(function, size=1):
    ones = np.ones(size)
    return jl.SSM(
        jl.Gaussian(0 * ones, ones), jl.Nonlinear(function, ones), jl.Linear(ones[None], ones[:1])
    )


def compute_extended_likelihood(function, y, size=1):
    return jl.log_likelihood(build_nonlinear_model(function, size), y, method=jl.Extended())


def test_a_primitive_without_a_rule_runs_under_xla(caplog):
    y = RNG.normal(size=(3, 10, 1))
    with caplog.at_level(logging.INFO, "jaxlds"):
        actual = compute_extended_likelihood(lambda z: jnp.sort(z) / 2, y)
    assert "does not support the primitive sort" in caplog.text
    assert_close(actual, compute_extended_likelihood(lambda z: z / 2, y))


def test_ordered_callbacks_run_in_time_order():
    states, y = [], np.arange(1.0, 5.0)

    def record_state(z):
        jax.debug.callback(states.append, z, ordered=True)
        return z

    jax.block_until_ready(compute_extended_likelihood(record_state, y))
    jax.effects_barrier()
    assert_close(
        np.array(states),
        jl.filter(build_nonlinear_model(lambda z: z), y, method=jl.Extended()).mean,
    )


def test_a_network_in_the_dynamics_compiles_natively(monkeypatch):
    a, b, c = (jnp.asarray(RNG.normal(size=shape) / 4) for shape in ((16, 2), (16, 16), (2, 16)))
    y = RNG.normal(size=(64, 20, 1))

    def compute(y):
        return compute_extended_likelihood(lambda z: c @ jnp.tanh(b @ jnp.tanh(a @ z)), y, 2)

    assert count_kernels(compute, y) == 1
    actual = compute(y)
    monkeypatch.setenv(targets.ENVIRONMENT_VARIABLE, "xla")
    assert_close(actual, jax.jit(lambda y: compute(y))(y))


def test_no_cache_leaks_a_tracer():
    with jax.checking_leaks():
        actual = jax.jit(lambda a: compute_extended_likelihood(lambda z: a * z, np.zeros(5)))(0.5)
        jax.jit(
            lambda a: jl.smooth(build_nonlinear_model(lambda z: a * z), np.zeros(5, "f"))
        ).trace(0.5)
    assert_close(actual, compute_extended_likelihood(lambda z: 0.5 * z, np.zeros(5)))


def test_concurrent_calls_share_the_thread_pool():
    inputs = RNG.normal(size=(2003, 30, 3))
    run = jax.jit(jax.vmap(backend.compile_batch(run_recurrence), (None, 0)))

    def compute(i):  # Each size compiles on first use, so compilations overlap too.
        return np.asarray(run(MATRICES[i % 2], inputs[: 2003 - i % 3])[0])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(compute, range(120)))
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result, results[i % 6])
    assert_close(results[0], jax.vmap(run_recurrence, (None, 0))(MATRICES[0], inputs)[0])


def test_a_large_model_runs_on_a_small_stack():
    model, y, results = create_random_model(RNG, n=150, m=2, k=0), RNG.normal(size=(3, 2)), []
    run = jax.jit(jl.log_likelihood).lower(model, y).compile()
    previous = threading.stack_size(256 * 1024)
    try:
        (thread := threading.Thread(target=lambda: results.append(float(run(model, y))))).start()
    finally:
        threading.stack_size(previous)
    thread.join()
    assert_close(results[0], oracle.log_likelihood(model, y))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Only Linux has CPU affinity")
def test_single_core_affinity_and_a_call_after_the_main_thread_exits():
    output = run_python("""
        import os, threading
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import jax, jaxlds as jl, numpy as np
        model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1.0]), jl.Linear([[1.0]], [1.0]))
        ys = np.zeros((4000, 200, 1))

        jl.log_likelihood(model, ys[0])
        assert threading.active_count() == 1

        def call_late():
            threading.main_thread().join()
            print(np.isfinite(jl.log_likelihood(model, ys)).all())

        print(jax.jit(jl.log_likelihood).lower(model, ys).as_text())
        threading.Thread(target=call_late).start()
        """, JAX_PLATFORMS="cpu")  # fmt: skip
    assert re.findall(r"tensor<(\d+)x\d+xui8>", output)[0] == "1"  # A row of scratch per thread.
    assert output.endswith("True\n")


def test_scratch_memory_has_a_row_for_each_core(monkeypatch):
    monkeypatch.setattr(cpu, "count_cores", lambda: 5)
    inputs = RNG.normal(size=(5000, 30, 3))
    with jax.default_device(jax.devices("cpu")[0]):
        run = jax.jit(jax.vmap(backend.compile_batch(run_recurrence), (None, 0)))
        assert re.search(r"tensor<5x\d+xui8>", run.lower(MATRICES[0], inputs).as_text())
        assert_close(
            run(MATRICES[0], inputs), jax.vmap(run_recurrence, (None, 0))(MATRICES[0], inputs)
        )


@pytest.mark.usefixtures("quick_subprocesses")
def test_the_library_falls_back_if_jax_lacks_a_name():
    output = run_python("""
        import jax, jax.interpreters.partial_eval as pe, numpy as np, optax
        del pe.dce_rules
        import jaxlds as jl
        from jaxlds.backend import compat
        assert not compat.HAS_JAX_INTERNALS
        model = jl.LDS(jl.Gaussian([0.0], [1.0]), *[jl.Linear([[1.0]], [1.0])] * 2)
        value, gradient = jax.value_and_grad(jl.log_likelihood)(model, np.array([2.0]))
        fit = jl.fit(model, np.array([2.0, 1.0]), jl.EM(), max_steps=1, tol=0)
        print(f"{value:.4f} {gradient.emission.cov[0]:.4f} {fit.history[1] > fit.history[0]}")
        """)  # fmt: skip
    assert output == "-2.2655 0.2500 True\n"


def parse_struct_layouts(header):
    """For each struct of the C header: its size, and the offset of each field."""
    text, layouts = re.sub(r"//.*", "", header), {}
    text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", text, re.S):
        end, offsets = 0, {}
        for type_, field in re.findall(r"\s*([^;]*?[\s*])(\w+);", body):
            type_ = type_.strip()
            is_wide = "*" in type_ or type_ in ("size_t", "int64_t")
            size = layouts[type_][0] if type_ in layouts else 8 if is_wide else 4
            offsets[field] = end + -end % min(size, 8)
            end = offsets[field] + size
        layouts[name] = end + -end % 8, offsets
    return layouts


def test_offsets_match_the_jaxlib_header():
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    layouts = parse_struct_layouts(header)
    for name, offsets in cpu_driver.OFFSETS.items():
        assert {field: layouts[name][1][field] for field in offsets} == offsets, name
        if name.endswith(("Schedule_Args", "Create_Args", "Destroy_Args")):
            assert layouts[name][0] == max(offsets.values()) + 8
    assert "XLA_FFI_Error_Code_INTERNAL = 13" in header
    assert "XLA_FFI_Extension_Metadata = 1" in header
    assert "#define XLA_FFI_API_MAJOR 0" in header


@pytest.mark.parametrize("size, loop_count", [(8, 1), (9, 3)])
def test_short_inner_scans_are_unrolled_for_xla(size, loop_count):
    def add_row(total, row):
        return lax.scan(lambda x, value: (jnp.sin(x) + value, None), total, row)[0], None

    def add_matrix(total, matrix):
        return lax.cond(total > 0, lambda: lax.scan(add_row, total, matrix), lambda: (-total, None))

    matrices = RNG.normal(size=(3, size, size))
    jaxpr = jax.make_jaxpr(lambda x: lax.scan(add_matrix, x[0, 0, 0], x)[0])(matrices)
    unrolled = jax.jit(compat.jaxpr_as_fun(unrolling.unroll_inner_scans(jaxpr)))
    assert unrolled.lower(matrices).as_text().count("stablehlo.while") == loop_count
    assert_close(unrolled(matrices), compat.jaxpr_as_fun(jaxpr)(matrices))
