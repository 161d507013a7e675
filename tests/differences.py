"""Finite differences and random tangents, for checking derivatives."""

import jax
import numpy as np


def compute_central_difference(function, args, tangent, h=1e-4):
    """The fourth-order central difference of `function(*args)` along `tangent`, with step `h`."""
    values = [
        function(*jax.tree.map(lambda x, dx, s=s: x + s * h * dx, args, tangent))
        for s in (1, -1, 2, -2)
    ]
    return jax.tree.map(
        lambda a, b, c, d: (8 * (a - b) - (c - d)) / (12 * h), *jax.device_get(values)
    )


def compute_inner_product(a, b):
    """The inner product of two pytrees."""
    pairs = zip(*jax.device_get((jax.tree.leaves(a), jax.tree.leaves(b))), strict=True)
    return sum((x * y).sum() for x, y in pairs)


@jax.jit
def reduce_to_scalar(result):
    """Reduce a pytree to a scalar, with a different weight for each entry of an array."""
    return sum(
        (x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in jax.tree.leaves(result)
    )


def create_random_tangent(model, rng):
    """A random tangent that keeps covariances symmetric and probabilities summing to one."""
    arrays = {path: rng.normal(size=np.shape(x)) for path, x in model.get_arrays().items()}
    for path, x in arrays.items():
        if path.endswith(("chain.initial", "transition", "probs")):
            arrays[path] = x - x.mean(-1, keepdims=True)
        elif (
            path.endswith("cov")
            and len(model.get_shape(path)) - len(model.get_regime_shape(path)) == 2
        ):
            arrays[path] = x + x.swapaxes(-1, -2)
    return model.with_arrays({path: 0.1 * x for path, x in arrays.items()})
