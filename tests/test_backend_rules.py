"""Each rule of the back end against XLA, under every schedule, on seeded inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlds import backend
from jaxlds.backend import (
    batch_axis,
    codegen,
    compat,
    cpu,
    cuda,
    elementwise,
    lowering,
    tracing,
)
from jaxlds.backend.arrays import Schedule, UnrollLimits

pytestmark = pytest.mark.optimised
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-30, 1e30, 88.5, -87.0]
LOOPED = Schedule(UnrollLimits(1, 1), UnrollLimits(1, 1), np.inf)
# The maximum group size, the row width, and a schedule in place of the default ones.
CPU_MODES = {
    "scalar": (1, 1, None),
    "SIMD": (8, 1, None),
    "SIMD in loops": (4, 1, LOOPED),
    "rows": (1, 4, None),
    "cooperative tiles": (1, 1, LOOPED._replace(is_cooperative=True)),
}
CUDA_MODES = {"thread": False, "warp": True}
MODES = CUDA_MODES if jax.default_backend() == "gpu" else CPU_MODES


def compile_in_mode(mode, jaxpr, is_batched, count):
    if mode in CUDA_MODES:
        return cuda, cuda.generate_kernel(jaxpr, is_batched, count, CUDA_MODES[mode])
    group_size, row_width, schedule = CPU_MODES[mode]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codegen.Emitter, "emit_parallel", codegen.Emitter.emit_loop, raising=False)
        patch.setattr(lowering, "SCHEDULES", [schedule] if schedule else lowering.SCHEDULES)
        return cpu, cpu.generate_kernel.__wrapped__(jaxpr, is_batched, group_size, row_width, 8)


def assert_matches_xla(function, *operands, ulps=None, modes=MODES):
    """Operands have a leading axis of sequences, of length 1 if they are shared."""
    jaxpr, _ = tracing.trace_function(function, [x[0] for x in operands], enable_x64=True)
    count, is_batched = batch_axis.count_sequences(operands), tuple(len(x) > 1 for x in operands)
    with jax.default_device(jax.devices("cpu")[0]):
        run = functools.partial(backend.map_sequences, compat.jaxpr_as_fun(jaxpr))
        expected = jax.device_get(jax.jit(run)(*operands))
    for mode in modes:
        target, kernel = compile_in_mode(mode, jaxpr, is_batched, count)
        call = functools.partial(target.call_kernel, kernel, list(tracing.get_shapes(expected)))
        for i, (a, b) in enumerate(
            zip(jax.device_get(jax.jit(call)(*operands)), expected, strict=True)
        ):
            label = f"result {i} in the mode {mode!r}"
            if b.dtype.kind != "f":
                np.testing.assert_array_equal(a, b, label)
                continue
            eps, largest = np.finfo(b.dtype).eps, np.max(abs(b), where=np.isfinite(b), initial=0)
            tolerances = (
                (ulps * eps, np.finfo(b.dtype).tiny) if ulps else (64 * eps, 64 * eps * largest)
            )
            np.testing.assert_allclose(a, b, *tolerances, err_msg=label)


def sample_normal(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def create_pairs(values, dtype):
    """Every pair, as two arrays of len(values) sequences."""
    return np.meshgrid(*[np.array(values, dtype)] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_on_special_values(dtype):
    def compute(a, b):
        binary = "add sub mul div rem max min eq ne lt le gt ge pow atan2".split()  # noqa: SIM905
        unary = "neg abs sign floor ceil round sqrt rsqrt square is_finite".split()  # noqa: SIM905
        return [
            *(getattr(lax, name)(a, b) for name in binary),
            *(getattr(lax, name)(a) for name in unary),
            *(a**k for k in (-2, 0, 1, 2, 3)),
            *(a.astype(x) for x in (bool, np.int32, np.uint8, np.int64, np.float32, np.float64)),
            *(
                jnp.signbit(x) & (x == 0)
                for x in (-a, abs(a), a * b, a - b, lax.sign(a), lax.ceil(a))
            ),
            *(0 * a, 0 / a, 1 / a, jnp.round(a), lax.clamp(-abs(b), a, abs(b))),
            lax.reduce_precision(a / 3, 8, 23),
        ]

    assert_matches_xla(compute, *create_pairs(SPECIAL, dtype), ulps=4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions_against_numpy_in_extended_precision(dtype):
    """XLA's own approximations are less accurate than these limits."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 400)) * 10 ** rng.uniform(-8, 2.5, (5, 400))
    x[0, : len(SPECIAL)], x[1] = SPECIAL, np.pi / 2 * rng.integers(-(10**6), 10**6, 400)
    x, names = x.astype(dtype), ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos"]
    run = backend.compile_batch(lambda x: [getattr(lax, name)(x) for name in names])
    info = np.finfo(dtype)
    for name, actual in zip(names, jax.vmap(run)(x), strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
        np.testing.assert_allclose(actual, expected, 4 * info.eps, info.tiny, err_msg=name)
        assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), name


def test_every_library_function():
    def compute(x):
        unary = [
            name for name in elementwise.MATH_FUNCTIONS if name not in ("atan2", "nextafter", "pow")
        ]
        gradient = jax.grad(lambda x: jnp.tanh(x).sum())(x)
        return (
            [getattr(lax, name)(x) for name in [*unary, "logistic"]],
            gradient,
            jnp.log2(x),
            lax.nextafter(x, x + 1),
        )

    assert_matches_xla(compute, 2 * sample_normal(0, (3, 9), np.float64))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.int8])
def test_integer_arithmetic_at_its_limits(dtype):
    def compute(a, b):
        names = """add sub mul div rem max min eq lt ge bitwise_and bitwise_or bitwise_xor
        shift_left shift_right_arithmetic shift_right_logical""".split()  # noqa: SIM905
        flags = a > b, a < 3
        return [
            *(getattr(lax, name)(a, b) for name in names),
            *(~a, -a, abs(a), lax.sign(a), a // 7, a % 7),
            *(a.astype(x) for x in (np.float32, np.int16, np.uint64, bool)),
            *(
                f(*flags)
                for f in (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.min)
            ),
            lax.select_n(jnp.clip(a, 0, 2).astype(np.int32), a, b, a + b),
        ]

    info = np.iinfo(dtype)
    values = [
        info.min,
        info.max,
        0,
        1,
        2,
        7,
        31,
        32,
        64,
        100,
        -1 if info.min else 5,
        -9 if info.min else 9,
    ]
    assert_matches_xla(compute, *create_pairs(values, dtype))


def move_elements(x):
    n, m = x.shape
    return [
        *(
            x.T,
            x[::-1],
            x[1:, ::2],
            x.reshape(m, n),
            (x.T + 1).ravel(),
            x[:, None] * x[None, :, :1],
        ),
        *(jnp.concatenate([x, 2 * x[:2]]), jnp.stack([x, -x], 1), jnp.tile(x, (2, 2)), x[:0]),
        *(jnp.roll(x, 2, 1), jnp.diagonal(x), jnp.diag(x[0]), jnp.triu(x), jnp.eye(n, m) + x),
        *(
            *jnp.split(x, [1], 1),
            *jnp.unstack(x[:2]),
            jnp.repeat(x, 2, 0),
            lax.reshape(x, (m, n), (1, 0)),
        ),
        lax.pad(x, x[0, 0], [(1, 2, 1), (-1, 0, 0)]),
        lax.pad(x, np.zeros((), x.dtype), [(-3, -1, 1), (2, -1, 2)]),
        x * sample_normal(1, (n, m), x.dtype),
    ]


def reduce_axes(x):
    cube, is_positive = x[:, :, None] * x[:, None, :3], x > 0
    return [
        *(f(x, axis) for f in (jnp.sum, jnp.max, jnp.min, jnp.argmax) for axis in (0, 1, None)),
        *(is_positive.any(0), is_positive.all(1), is_positive.sum(1), x[:0].sum(0), x[:3].prod(0)),
        *(cube.sum((0, 2)), cube.sum(1), jnp.argmin(x, 0), jnp.cumsum(x, 1), jnp.cumprod(x[:4], 0)),
        *(lax.cummax(x, 0, reverse=True), lax.cummin(x, 1)),
        *(x @ x.T, x.T @ x, x @ x[0], x[:, 0] @ x, x[0] @ x[1], jnp.outer(x[0], x[1])),
        *(jnp.einsum("ijk,ijl->ikl", cube, cube), jnp.einsum("ijk,ij->k", cube, x)),
    ]


def index_dynamically(x, indices):
    i, j = indices[:2]
    return [
        *(x[i], x[:, j], x[i, j], x[indices], x[indices, indices[::-1]]),
        x.at[indices].get(mode="fill", fill_value=7),
        jnp.take_along_axis(x, jnp.resize(indices, (len(x), 2)), 1),
        lax.dynamic_slice(x, (i, j), (2, 2)),
        lax.dynamic_update_slice(x + 1, x[:2, 1:], (i, j)),
        *(x.at[i].set(x[0]), x.at[indices].add(x[1]), x.at[indices, 0].max(x[0, 1], mode="clip")),
        *(
            x.at[1].set(0.0),
            x.at[np.array([0, 0, 2])].add(x[:3]),
            x.at[:, j].mul(2.0),
            x.at[i, j].min(0.0),
        ),
        jax.grad(lambda x: (x[indices] ** 2).sum())(x),
    ]


def run_control_flow(x, indices):
    def update_in_place(carry, i):
        a, b = carry
        row, old = a[i], a + 0.5
        a = a.at[(i + 1) % len(a)].set(row + b[0])
        return (lax.dynamic_update_slice(b, a[1:, ::-1], (0, 0)), a), (row, old, a[0, 0], 2.0)

    def iterate(state):
        count, y = state
        y = lax.cond(y[0, 0] > 0, lambda: y.T.reshape(y.shape) - 1, lambda: y.at[1].add(0.5))
        return count + 1, lax.fori_loop(0, count % 3, lambda k, y: y.at[k, 1].add(0.25), y)

    def scan_rows(state, row):
        inner = lax.scan(lambda total, y: (total / 2 + y, total), state[0], row, reverse=True)
        return jnp.tanh(inner[1] + inner[0]), state

    return [
        lax.scan(update_in_place, (x, x * 2), indices),
        lax.while_loop(lambda state: state[0] < indices[0], iterate, (0, x)),
        lax.switch(indices[1], [lambda: x, lambda: x[::-1], lambda: x * x]),
        lax.cond(backend.any_in_group(x > 2), lambda: x + x, lambda: 2 * x),
        lax.scan(scan_rows, x[0], x, reverse=True),
        lax.scan(scan_rows, x[0], x[:0]),
        jax.grad(lambda x: lax.scan(jax.checkpoint(scan_rows), x[0], x)[1].sum())(x),
        jax.vmap(backend.compile_batch(lambda a, b: a @ b), (0, None))(x, x[0]),
    ]


@pytest.mark.parametrize("shape", [(3, 4), (19, 6), (5, 21)], ids=str)
@pytest.mark.parametrize(
    "function", [move_elements, reduce_axes, index_dynamically, run_control_flow]
)
def test_array_rules(function, shape):
    x = sample_normal(0, (11, *shape))
    x[3, 1, 2], x[4, 2, 0] = np.nan, np.inf
    if function is run_control_flow:
        x = np.nan_to_num(x, posinf=0)
    indices = np.random.default_rng(1).integers(-25, 25, (11, 5)) // [[1], [4], *[[8]] * 9]
    operands = (x, indices)[: function.__code__.co_argcount]
    assert_matches_xla(function, *operands)


def create_random_program(seed):
    """A scan whose step applies random operations to a list of square matrices."""
    operations = [
        lambda a, b, i: jnp.tanh(a @ b),
        lambda a, b, i: a.T - b / 2,
        lambda a, b, i: jnp.where(a > b, a, b[::-1]),
        lambda a, b, i: lax.dynamic_update_slice(a, b[i][None], (i + 1, 0)),
        lambda a, b, i: a.at[:, i].add(b[0]),
        lambda a, b, i: jnp.sin(a) * b.max(0),
        lambda a, b, i: jnp.concatenate([a[1:], b[:1]]),
        lambda a, b, i: lax.cond(i > 1, lambda: a, lambda: b.at[0, i].set(1)),
        lambda a, b, i: lax.fori_loop(0, i, lambda k, c: c.at[k].set(a[k] - c[0]), b),
        lambda a, b, i: lax.scan(lambda c, row: (c / 2 + row, c), a[i], b)[1],
        lambda a, b, i: a,
    ]

    def step(carry, i):
        rng, matrices = np.random.default_rng(seed), list(carry)
        for _ in range(10):
            operation, (a, b) = rng.choice(operations), rng.choice(len(matrices), 2)
            matrices.append(operation(matrices[a], matrices[b], i))
        chosen = [matrices[k] for k in rng.choice(len(matrices), 4)]
        return tuple(chosen[:3]), (chosen[3], matrices[-1])

    return lambda a, b, indices: lax.scan(step, (a, b, a * b), indices, reverse=seed % 2 == 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed):
    rng = np.random.default_rng(seed)
    n, counts = (2, 5, 9)[seed % 3], np.where(rng.random(3) < 0.3, 1, 7)
    matrices = (sample_normal(seed + i, (counts[i], n, n), np.float64) / 3 for i in range(2))
    assert_matches_xla(
        create_random_program(seed), *matrices, rng.integers(-2, n + 2, (counts[2], 3))
    )


def test_every_remainder_of_the_batch_size():
    run = jax.vmap(backend.compile_batch(lambda x, y: (jnp.cumsum(x) * y, x > 0)), (0, None))
    for count in [*range(1, 18), *range(64, 81)]:
        x = sample_normal(count, (count, 7))
        totals, flags = run(x, np.float32(2))
        np.testing.assert_array_equal(totals, 2 * x.cumsum(1))
        np.testing.assert_array_equal(flags, x > 0)


def test_long_float32_sum_is_accurate():
    x = np.full(2_000_000, 0.1, np.float32)
    np.testing.assert_allclose(backend.compile_batch(jnp.sum)(x), x.sum(dtype=float), 1e-7)


def test_zeros_in_arrays_are_structural_but_a_literal_zero_propagates_nan():
    run = backend.compile_batch(
        lambda x: (jnp.eye(2) @ x, 0 * x, backend.is_constant(jnp.eye(2) * x))
    )
    product, flags, is_folded = run(np.array([np.inf, 1.0]))
    np.testing.assert_array_equal(product, [np.inf, 1])
    np.testing.assert_array_equal(flags, [np.nan, 0])
    np.testing.assert_array_equal(is_folded, ~np.eye(2, dtype=bool))
