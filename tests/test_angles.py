"""Outputs that are angles: their detection, and invariance under rotation of the scene."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from examples import assert_close
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy import stats

import jaxlds as jl
from jaxlds.api import arguments
from jaxlds.diagnostics import residuals
from jaxlds.models.graph_model import flatten_for_graph

KEY, STEP_COUNT = jax.random.key(0), 8


def wrap_angle(x):
    return (x + np.pi) % (2 * np.pi) - np.pi


def compute_bearing(z):
    return jnp.arctan2(z[1], z[0])


def measure_polar(z):
    return jnp.array([jnp.hypot(z[0], z[1]), compute_bearing(z)])


def measure_landmarks(z):
    return jax.vmap(lambda landmark: measure_polar(landmark - z))(np.eye(2)).ravel()


DETECTION_CASES = {
    "array": (measure_polar, (1,)),
    "scalar": (compute_bearing, (0,)),
    "reversed jit": (lambda z: jax.jit(measure_polar)(z)[::-1], (0,)),
    "slice": (lambda z: measure_polar(z)[:1], ()),
    "gather": (lambda z: measure_polar(z)[np.array([1, 0])], (0,)),
    "scatter": (lambda z: z.at[1].set(compute_bearing(z)).at[1].add(z[0]), (1,)),
    "offset": (lambda z: jnp.stack([np.pi / 2 - compute_bearing(z) - z[0], z[1]]), (0,)),
    "negation": (lambda z: -1.0 * -measure_polar(z), (1,)),
    "complex": (lambda z: jnp.angle(z[0] + 1j * z[1]), (0,)),
    "remainder": (lambda z: wrap_angle(compute_bearing(z)), (0,)),
    "remainder only": (lambda z: z % np.array([360, 2 * np.pi]), (1,)),
    "guarded": (lambda z: jnp.where(z[0] != 0, compute_bearing(z), 0.0), (0,)),
    "range or bearing": (lambda z: jnp.where(z[0] > 0, *measure_polar(z)), ()),
    "unknown index": (lambda z: measure_polar(z)[1 - z.argmax()], ()),
    "cond": (lambda z: jax.lax.cond(z[0] > 0, measure_polar, lambda z: -measure_polar(z), z), (1,)),
    "vmap": (measure_landmarks, (1, 3)),
    "map": (lambda z: jax.lax.map(lambda x: measure_polar(x - z), np.eye(2)).ravel(), (1, 3)),
    "degrees": (lambda z: jnp.degrees(measure_polar(z)), ()),
    "back to radians": (lambda z: jnp.radians(jnp.degrees(measure_polar(z))), (1,)),
    "sine": (lambda z: jnp.sin(measure_polar(z)), ()),
    "half": (lambda z: measure_polar(z) / 2, ()),
}


def find_emission_angles(function, angle_indices=None, dynamics=None):
    channel_count = jax.eval_shape(function, np.ones(2)).size
    emission = jl.Nonlinear(function, np.ones(channel_count), angle_indices=angle_indices)
    dynamics = dynamics or jl.Linear(np.eye(2), np.ones(2))
    model = jl.SSM(jl.Gaussian(np.ones(2), np.ones(2)), dynamics, emission)
    y = np.zeros((1, channel_count))
    return jax.eval_shape(lambda: flatten_for_graph(model, y, None)).structure.get_angle_indices(
        "emission"
    )


@pytest.mark.parametrize(("function", "expected"), DETECTION_CASES.values(), ids=DETECTION_CASES)
def test_angles_are_detected(function, expected):
    assert find_emission_angles(function) == expected


def test_explicit_indices_override_detection():
    assert find_emission_angles(measure_polar, ()) == ()
    assert find_emission_angles(measure_polar, [-2]) == (0,)
    dynamics = jl.Nonlinear(lambda z: z, np.ones(2), angle_indices=0)
    assert find_emission_angles(lambda z: z[::-1] + 1, dynamics=dynamics) == (1,)


def build_radar_model(initial_mean, angle_indices=None):
    emission = jl.Nonlinear(measure_polar, [1.0, 4e-4], angle_indices=angle_indices)
    return jl.SSM(jl.Gaussian(initial_mean, [4.0, 4.0]), jl.Linear(np.eye(2), [4.0, 4.0]), emission)


def test_angle_indices_are_validated_and_saved(tmp_path):
    for invalid in ([1.0], [False, True], "1", [[1]]):
        with pytest.raises(TypeError, match=r"angle_indices is .* expected integer indices"):
            build_radar_model(np.ones(2), invalid)
    with pytest.raises(ValueError, match=r"emission.angle_indices is \(2,\); expected .* -2 to 1"):
        jl.filter(build_radar_model(np.ones(2), [2]), np.ones((3, 2)))
    jl.save(tmp_path / "radar.npz", build_radar_model(np.ones(2), np.array([1])))
    loaded = jl.load(tmp_path / "radar.npz", like=build_radar_model(np.ones(2)))
    assert loaded.emission.angle_indices == (1,)


PERIOD_COUNTS = st.lists(st.integers(-3, 3), min_size=STEP_COUNT, max_size=STEP_COUNT).map(np.array)
RADAR_PATH = np.c_[np.full(STEP_COUNT, 100.0), np.linspace(4, -4, STEP_COUNT)]
RADAR_Y = np.c_[np.hypot(*RADAR_PATH.T), np.arctan2(*RADAR_PATH.T[::-1])]
RADAR_Y += np.random.default_rng(0).normal(size=RADAR_Y.shape) * [1, 0.02]
RADAR_Y[2, 1] = np.nan


@pytest.mark.parametrize("method", [jl.Extended(), jl.Unscented()], ids=["Extended", "Unscented"])
@given(angle=st.just(np.pi) | st.floats(-4, 4), period_counts=PERIOD_COUNTS)
def test_radar_track_is_rotation_equivariant_in_float32(method, angle, period_counts):
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    y = np.c_[RADAR_Y[:, 0], wrap_angle(RADAR_Y[:, 1] + angle) + 2 * np.pi * period_counts]
    with jax.enable_x64(False):
        expected = jl.smooth(build_radar_model(RADAR_PATH[0]), RADAR_Y, method=method)
        actual = jl.smooth(build_radar_model(rotation @ RADAR_PATH[0]), y, method=method)
    assert abs(np.asarray(expected.mean) - RADAR_PATH).max() < 4
    # Sigma points follow the coordinate axes, which leaves differences of higher order.
    assert_close(np.asarray(actual.mean) @ rotation, expected.mean, 2e-3)
    assert_close(actual.log_likelihood, expected.log_likelihood, 2e-3, scale=1)


# A heading that is wrapped in both blocks. On the real line the model is linear, so the dense
# oracle gives the exact answer.
TURN_RATE = 0.05
HEADING_Y = np.pi - 0.2 + TURN_RATE * np.arange(STEP_COUNT)[:, None]
HEADING_Y += 0.2 * np.random.default_rng(1).normal(size=HEADING_Y.shape)
HEADING_Y[3] = np.nan
WRAPPED_Y = wrap_angle(HEADING_Y) + 2 * np.pi * (np.arange(STEP_COUNT)[:, None] % 3)


def advance_heading(rate, z):
    return jnp.arctan2(jnp.sin(z + rate), jnp.cos(z + rate))


def build_heading_model(rate=TURN_RATE, initial_variance=0.04):
    dynamics = jl.Nonlinear(advance_heading, [0.01], rate)
    initial = jl.Gaussian([np.pi - 0.2], [initial_variance])
    return jl.SSM(initial, dynamics, jl.Nonlinear(wrap_angle, [0.04]))


def build_unwrapped_model(rate=TURN_RATE, initial_variance=0.04):
    initial = jl.Gaussian([np.pi - 0.2], [initial_variance])
    return jl.LDS(initial, jl.Linear([[1.0]], [0.01], [rate]), jl.Linear([[1.0]], [0.04]))


def assert_same_angles(actual, expected, tolerance):
    assert_close(wrap_angle(actual.mean - expected.mean), 0 * expected.mean, tolerance, scale=0.2)
    assert_close(actual.cov, expected.cov, tolerance)
    assert_close(actual.log_likelihood, expected.log_likelihood, tolerance, scale=1)


@pytest.mark.parametrize("function_name", ["predict", "smooth"])
@pytest.mark.parametrize("initial_variance", [0.04, 25.0], ids=["narrow", "sigma points past pi"])
def test_unscented_heading_matches_the_unwrapped_model(function_name, initial_variance):
    actual = getattr(jl, function_name)(
        build_heading_model(initial_variance=initial_variance), WRAPPED_Y
    )
    expected = getattr(oracle, function_name)(
        build_unwrapped_model(TURN_RATE, initial_variance), HEADING_Y
    )
    assert_same_angles(actual, expected, 1e-9)


def test_heading_gradient_matches_the_unwrapped_model():
    def compute_likelihood(rate):
        return jl.log_likelihood(build_heading_model(rate), WRAPPED_Y, method=jl.Extended())

    actual = jax.grad(compute_likelihood)(0.1)
    low, high = (oracle.log_likelihood(build_unwrapped_model(x), HEADING_Y) for x in (0.0, 0.2))
    assert_close(actual, (high - low) / 0.2)  # The log-likelihood is quadratic in the rate.


def test_diagnostic_residuals_are_wrapped():
    batch = arguments.check_arguments(build_heading_model(), WRAPPED_Y, None)
    predicted = oracle.predict(build_unwrapped_model(), HEADING_Y)
    expected = (HEADING_Y - predicted.mean) / np.sqrt(predicted.cov[:, 0])
    assert_close(
        residuals.compute_standardized_residuals(batch, jl.Extended())[0], expected, allow_nan=True
    )


MIDPOINT_PROPOSAL = jl.Density(
    lambda x, z, y: stats.norm.logpdf(x, 0.8 * z + 0.2 * y, 0.15),
    lambda key, z, y: 0.8 * z + 0.2 * y + 0.15 * jax.random.normal(key, z.shape),
)


@pytest.mark.parametrize(
    ("function_name", "proposal"),
    [("predict", "bootstrap"), ("filter", "guided"), ("smooth", "bootstrap")],
)
def test_particle_heading_matches_the_unwrapped_model(function_name, proposal):
    method = jl.Particle(KEY, 20_000, proposal=proposal)
    actual = getattr(jl, function_name)(build_heading_model(), WRAPPED_Y, method=method)
    expected = getattr(oracle, function_name)(build_unwrapped_model(), HEADING_Y)
    assert_same_angles(actual, expected, 0.04)
    if function_name == "predict":
        assert_close(actual.state.cov, expected.state.cov, 0.04)


def test_custom_proposal_gets_observations_on_the_branch_of_the_particle():
    method = jl.Particle(KEY, 20_000, proposal=MIDPOINT_PROPOSAL)
    model = dataclasses.replace(build_heading_model(), emission=jl.Nonlinear(jnp.copy, [0.04]))
    compute_likelihood = functools.partial(jl.log_likelihood, model, method=method)
    actual = compute_likelihood(WRAPPED_Y)
    assert_close(actual, compute_likelihood(HEADING_Y))
    assert_close(actual, oracle.log_likelihood(build_unwrapped_model(), HEADING_Y), 0.04, scale=1)
