import gc
import itertools
import os
import pathlib
import tempfile

# Idle BLAS threads spin, which takes a core from the other worker. Set before NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest
import typechecking

typechecking.install_import_hook()

# Each run starts with an empty cache, which its workers and subprocesses inherit.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE_DIRECTORY = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["JAXLDS_CACHE_DIR"] = CACHE_DIRECTORY.name

# These make XLA compile sooner: on JAX 0.10, the older code generator by a factor of two.
FLAGS = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
FLAGS += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
with pytest.MonkeyPatch.context() as patch:  # Subprocesses keep the default.
    patch.setenv("XLA_FLAGS", " ".join(FLAGS))
    jax.numpy.zeros(2).block_until_ready()  # XLA reads its flags once.

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # They slow down lowering.
gc.set_threshold(100_000, 50, 100)  # Tracing makes so many objects that collecting them is slow.
# Seeded, so a failure repeats. The first example compiles, which no deadline allows for.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
TEST_COUNTER = itertools.count()


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """Most tests run tiny inputs, so optimising their machine code takes longer than it saves.

    Those that run long, or test rounding, have the mark `optimised` and compile as for users.
    """
    is_optimised = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimised)


@pytest.fixture
def quick_subprocesses(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", " ".join(FLAGS))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.fixture(autouse=True)
def release_compiled_code():
    """Each program holds memory maps, and XLA crashes when a process runs out of those."""
    yield
    gc.freeze()  # What JAX has cached would otherwise be scanned again and again.
    maps = pathlib.Path("/proc/self/maps")
    if next(TEST_COUNTER) % 16 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        from jaxlds import backend  # The controller of the workers need not import the package.

        jax.clear_caches()
        backend.clear_caches()
        gc.unfreeze()
        gc.collect()
