"""Export for CUDA, reuse of compiled programs, and side effects of the import."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import test_hmm
import test_nonlinear
import test_switching
from examples import (
    NOISE_ONLY,
    cast_pytree,
    create_example,
    create_local_level,
    create_random_model,
    stack_pytrees,
)

import jaxlds as jl
from jaxlds.backend import disk_cache, programs

KEY = jax.random.key(0)
CALLS = {
    "log_likelihood": jl.log_likelihood,
    "gradient": jax.grad(lambda model, y: jl.log_likelihood(model, y).sum()),
    "filter": jl.filter,
    "predict": jl.predict,
    "smooth": jl.smooth,
    "smoother gradient": jax.grad(lambda model, y: jl.smooth(model, y).mean.sum()),
    "forecast": lambda model, y: jl.forecast(model, y, 2),
    "update": lambda model, y: jl.update(model, y[:, 0], jl.update(model, y)),
    "simulate": lambda model, y: jl.simulate(KEY, model, 3),
    "sample_posterior": lambda model, y: jl.sample_posterior(KEY, model, y),
    "EM": lambda model, y: jl.fit_each(model, y, jl.EM()),
    "Gradient": lambda model, y: jl.fit_each(model, y, jl.Gradient()),
    "structural": lambda _, y: jl.fit_each(
        jl.structural.model(y[..., :1], jl.structural.trend()), y[..., :1]
    ),
}


def create_batch(count=5):
    models, ys, _ = zip(*(create_example("dense", seed) for seed in range(count)), strict=True)
    without_inputs = {"dynamics.input_weights": None, "emission.input_weights": None}
    return stack_pytrees(models).replace(without_inputs), np.array(ys)


def assert_exports_for_cuda(call, *args):
    exported = jax.export.export(jax.jit(call), platforms=["cuda"])(*cast_pytree(args, np.float32))
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @(?!AllocateBuffer)|cholesky|<(?!(1x)*f64)[0-9x]*f64>", text)
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_lowers_for_cuda_under_export(call):
    assert_exports_for_cuda(call, *create_batch())


def widen_emission(model, y):
    wide_fields = {"emission.weights": np.ones((5, 40, 3)), "emission.cov": np.ones((5, 40))}
    return model.replace(wide_fields | {"emission.bias": None}), y.repeat(20, -1)


@pytest.mark.parametrize("fast_path", ["parallel", "observation reduction", "matrix products"])
def test_fast_path_lowers_for_cuda(fast_path):
    large_case = create_random_model(np.random.default_rng(0), n=48, m=2, k=0), create_batch()[1][0]
    args = {
        "parallel": create_batch(),
        "observation reduction": widen_emission(*create_batch()),
        "matrix products": large_case,
    }[fast_path]
    method = jl.Kalman(parallel=fast_path == "parallel")
    assert_exports_for_cuda(jax.grad(lambda *x: jl.log_likelihood(*x, method=method).sum()), *args)


def create_family_case(name):
    model, y, inputs, _ = test_switching.create_example()
    hmm, hmm_y, _ = test_hmm.create_example("gaussian")
    pendulum, particles = test_nonlinear.build_pendulum(), jl.Particle(KEY, 128)
    return {
        "HMM": (lambda x, y: (jl.viterbi(x, y), jl.smooth(x, y), jl.fit(x, y)), hmm, hmm_y),
        "SLDS": (lambda x, y, u: jl.smooth(x, y, inputs=u), model, y, inputs),
        "particles": (
            lambda x, y, u: jl.filter(x, y, inputs=u, method=particles),
            model,
            y,
            inputs,
        ),
        "nonlinear": (jax.value_and_grad(jl.log_likelihood), pendulum, y[:, :1]),
    }[name]


@pytest.mark.parametrize("name", ["HMM", "SLDS", "particles", "nonlinear"])
def test_family_lowers_for_cuda(name):
    assert_exports_for_cuda(*create_family_case(name))


@pytest.mark.parametrize(
    "call", [*CALLS.values(), jax.vmap(jl.smooth, (None, 0))], ids=[*CALLS, "vmap"]
)
def test_second_eager_call_compiles_nothing(call, caplog, monkeypatch):
    monkeypatch.setenv(disk_cache.ENVIRONMENT_VARIABLE, "off")
    programs.clear_programs()
    rng = np.random.default_rng(0)

    def call_and_detect_compilation():
        model = create_local_level(q=rng.uniform()).constrain(
            NOISE_ONLY | {"dynamics.cov": jl.Free([True])}
        )
        caplog.clear()
        with jax.log_compiles():
            call(model, rng.normal(size=(3, 11, 1)))
        return "Compiling" in caplog.text

    assert [call_and_detect_compilation(), call_and_detect_compilation()] == [True, False]


def test_import_does_not_change_the_jax_config():
    code = "import jax, optax; a = dict(jax.config.values); import jaxlds\n"
    code += "assert a == jax.config.values"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
