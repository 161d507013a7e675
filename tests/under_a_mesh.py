"""The program of `test_scale` that differentiates inference on a mesh of four CPU devices."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxlds as jl


def build_level(variance):
    dynamics = jl.Linear([[0.9]], variance[None])
    return jl.LDS(jl.Stationary(), dynamics, jl.Linear([[1.0]], [1.0]))


def compute_likelihood(variance, y):
    return jl.log_likelihood(build_level(variance), y).sum()


def compute_smoothed_sum(variance, y):
    result = jl.smooth(build_level(variance), y)
    return result.mean.sum() + result.cov.sum()


def compute_closure_likelihood(gain, y):
    dynamics = jl.Nonlinear(lambda z: gain * jnp.sin(z), [1.0])
    model = jl.SSM(jl.Gaussian([0.0], [1.0]), dynamics, jl.Linear([[1.0]], [1.0]))
    return jl.log_likelihood(model, y, method=jl.Extended()).sum()


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)
    ys = np.random.default_rng(0).normal(size=(8, 10, 1)).cumsum(1).astype(np.float32)
    mesh, data_spec, replicated_spec = (
        jax.make_mesh((4,), ("data",)),
        PartitionSpec("data"),
        PartitionSpec(),
    )
    y = jax.device_put(ys, NamedSharding(mesh, data_spec))
    for loss in (compute_likelihood, compute_smoothed_sum, compute_closure_likelihood):

        def sum_over_devices(x, y, loss=loss):
            return jax.lax.psum(loss(x, y), "data")

        def sum_over_sequences(x, y, loss=loss):
            return jax.vmap(loss, (None, 0))(x, y).sum()

        expected = jax.jit(jax.value_and_grad(loss))(0.5, ys)
        sharded = jax.shard_map(
            sum_over_devices,
            mesh=mesh,
            in_specs=(replicated_spec, data_spec),
            out_specs=replicated_spec,
        )
        for function in (sharded, sum_over_sequences):
            with jax.set_mesh(mesh):
                value, gradient = jax.jit(jax.value_and_grad(function))(0.5, y)
            np.testing.assert_allclose(value, expected[0], 1e-5)
            for shard in gradient.addressable_shards:
                np.testing.assert_allclose(shard.data, expected[1], 1e-5)


if __name__ == "__main__":
    gc.disable()  # The process is short, and collection slows down tracing.
    main()
