"""One process of `test_scale`'s run on four CPU devices: ADDRESS PROCESS_COUNT PROCESS_INDEX."""

import gc
import re
import sys
import tempfile

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxlds as jl
from jaxlds.api import arguments


def assert_shards_match(sharded, expected):
    for array, reference in zip(jax.tree.leaves(sharded), jax.tree.leaves(expected), strict=True):
        for shard in array.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(reference)[shard.index], 1e-9, 1e-9)


def main(address, process_count, process_index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4 // process_count)
    if process_count > 1:
        jax.distributed.initialize(
            address, process_count, process_index, coordinator_bind_address=address
        )

    local_level = jl.LDS(
        jl.Gaussian([0.0], [1.0]), jl.Linear([[1.0]], [1.0]), jl.Linear([[1.0]], [1.0])
    )
    local_level = local_level.constrain({"initial": jl.Fixed(), "emission.weights": jl.Fixed()})
    rng = np.random.default_rng(0)
    ys = rng.normal(size=(8, 40, 1)).cumsum(1) + rng.normal(size=(8, 40, 1))
    ys[3, 30:] = np.nan

    def bind_fit(fit):
        return lambda y: fit(local_level, y, jl.EM(accelerate=False), max_steps=5, tol=0)

    calls = [bind_fit(jl.fit_each), bind_fit(jl.fit), lambda y: jl.smooth(local_level, y)]
    expected = [call(ys) for call in calls]
    for axis_type in [AxisType.Explicit, AxisType.Auto][: 2 // process_count]:
        sharding = NamedSharding(
            jax.make_mesh((4,), ("data",), (axis_type,)), PartitionSpec("data")
        )
        y = jax.make_array_from_process_local_data(
            sharding, np.split(ys, process_count)[process_index]
        )
        results = [call(y) for call in calls]
        assert_shards_match(results, expected)
        assert results[0].log_likelihood.addressable_shards[0].data.shape == (2,)
        with tempfile.TemporaryDirectory() as directory:
            jl.save(f"{directory}/model.npz", results[1].model)
            assert_shards_match(results[1].model, jl.load(f"{directory}/model.npz"))
        assert jl.to_frame(results[1])["steps"][0] == 5
        if axis_type is AxisType.Explicit and process_count == 1:
            fit_each_hlo, fit_hlo = (
                jax.jit(call).lower(y).compile().as_text() for call in calls[:2]
            )
            assert not re.search(
                "all-reduce|all-gather|all-to-all|collective-permute", fit_each_hlo
            )
            assert "all-reduce" in fit_hlo and not re.search(
                r"\[(1,)?8,40,1\]\S* all-gather", fit_hlo
            )
            compute_gradient = jax.grad(lambda model, y: jl.log_likelihood(model, y).sum())
            model = arguments.prepare_model(local_level)
            with jax.set_mesh(sharding.mesh):
                actual = jax.jit(compute_gradient)(model, y)
            assert_shards_match(actual, compute_gradient(model, ys))


if __name__ == "__main__":
    gc.disable()  # The process is short, and collection slows down tracing.
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
