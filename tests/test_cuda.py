"""The CUDA code of every family and both learners, checked without a GPU.

`test_backend_rules` runs the code of one thread on the CPU, and the real kernels on a GPU.
"""

import importlib.util
import pathlib
import re
import subprocess

import jax
import numpy as np
import pytest
import test_hmm
import test_nonlinear
import test_switching
from examples import cast_pytree, create_random_model
from test_backend import run_python

import jaxlds as jl
from jaxlds.backend import compat, cuda, targets

RNG = np.random.default_rng(0)


def create_lds_case(function, n=3, m=2):
    return function, create_random_model(RNG, n=n, m=m, k=0), np.zeros((40, 20, m))


def create_switching_case(function):
    model, y, inputs, _ = test_switching.create_example()
    return lambda model, y: function(model, y, inputs=inputs), model, y


def compute_gradient(model, y, **options):
    return jax.grad(lambda model: jl.log_likelihood(model, y, **options).sum())(model)


CASES = {
    "smoother": lambda: create_lds_case(jl.smooth),
    "warp": lambda: create_lds_case(compute_gradient, n=20, m=3),
    "parallel": lambda: create_lds_case(
        lambda *x: jl.filter(*x, method=jl.Kalman(parallel=True)), n=2, m=1
    ),
    "EM": lambda: create_lds_case(lambda *x: jl.fit_each(*x, jl.EM()), n=1, m=1),
    "Gradient": lambda: create_lds_case(lambda *x: jl.fit_each(*x, jl.Gradient()), n=1, m=1),
    "HMM": lambda: (
        lambda *x: (jl.viterbi(*x), compute_gradient(*x)),
        *test_hmm.create_example("gaussian")[:2],
    ),
    "SLDS": lambda: create_switching_case(jl.filter),
    "particles": lambda: create_switching_case(
        lambda *x, **options: jl.filter(*x, method=jl.Particle(jax.random.key(0), 64), **options)
    ),
    "nonlinear": lambda: (jl.smooth, test_nonlinear.build_pendulum(), np.zeros((40, 20, 1))),
}


def find_cuda_directory():
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvcc")
    if spec is None:
        pytest.skip("nvidia-cuda-nvcc-cu12 is not installed")
    return pathlib.Path(spec.submodule_search_locations[0])


@pytest.mark.parametrize("name", CASES)
def test_every_kernel_lowers_to_valid_ptx(name, monkeypatch, tmp_path):
    cuda_directory, sources, call_ptx = find_cuda_directory(), [], compat.call_ptx
    monkeypatch.setenv("CUDA_HOME", str(cuda_directory))
    monkeypatch.setattr(compat, "call_ptx", lambda *x: sources.append(x[1]) or call_ptx(*x))
    monkeypatch.setattr(targets, "run_with_xla", lambda *_, **__: pytest.fail("Fell back to XLA"))
    function, *args = CASES[name]()
    jax.jit(function).trace(*cast_pytree(args, np.float32)).lower(lowering_platforms=("cuda",))
    assert sources
    assert any("bar.warp.sync" in x for x in sources) == (name == "warp")
    for i, source in enumerate(set(sources)):
        (path := tmp_path / f"{i}.ptx").write_text(source)
        architecture = "sm_120" if name == "smoother" else "sm_75"
        options = ["-O0", "-arch", architecture, "-o", tmp_path / "out"]
        subprocess.run([cuda_directory / "bin/ptxas", *options, path], check=True)


def test_device_that_fails_the_self_check_uses_xla(monkeypatch):
    monkeypatch.setattr(cuda, "passes_self_check", lambda: False)
    function, *args = CASES["smoother"]()
    text = (
        jax.jit(lambda *x: function(*x)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    )
    assert "stablehlo.while" in text
    assert "ptx" not in text


T4_TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1024
  core_count: 40 fpus_per_core: 64 clock_rate_ghz: 1.5
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 65536 shared_memory_per_core: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 320000000000 l2_cache_size: 4194304 device_memory_size: 16000000000
  cuda_compute_capability { major: 7 minor: 5 }
}
platform_name: "CUDA"
"""


def compile_for_t4(name):
    """Return the optimised HLO of `CASES[name]`, from XLA's GPU compiler for a T4."""
    from jax.experimental import topologies

    jax.devices()  # This registers the plugin.
    device = topologies.get_topology_desc(
        "t4", "cuda", target_config=T4_TARGET_CONFIG, topology="1x1x1"
    ).devices[0]
    function, *args = CASES[name]()
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        cast_pytree(args, np.float32),
    )
    return jax.jit(function).lower(*shapes).compile().as_text()


@pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="Requires JAX's CUDA plugin"
)
def test_xla_gpu_compiler_accepts_the_kernel_launches():
    code = "import test_cuda\nfor name in test_cuda.CASES:\n"
    code += "    print(name, test_cuda.compile_for_t4(name).count('__gpu$xla.gpu.ptx'))"
    path = f"{pathlib.Path(__file__).parent}:{pathlib.Path(jl.__file__).parents[1]}"
    output = run_python(code, JAX_PLATFORMS="cpu", PYTHONPATH=path)
    assert re.findall(r"(\w+) [1-9]", output) == list(CASES)
