"""Saving and loading. The files in `format_1` and `format_2` must always load."""

import dataclasses
import json
import os
import pathlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import cast_pytree, create_local_level, stack_pytrees

import jaxlds as jl
from jaxlds import structural

FORMAT_1_DIRECTORY = pathlib.Path(__file__).parent / "format_1"


def create_ramp(*shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape) / 8


class Gains(NamedTuple):
    scale: Any
    shifts: Any


def apply_gains(params, z):
    return params.scale * z + params.shifts["up"][0]


def build_level_model(params):
    return create_local_level(q=params["q"])


def create_models():
    """Return models that cover every type of the format, with values exact in any dtype."""
    chain = jl.MarkovChain([0.5, 0.5], [[0.75, 0.25], [0.5, 0.5]], create_ramp(2, 1))
    noise = jl.Mixture([0.75, 0.25], None, create_ramp(2, 1))
    lds = jl.LDS(
        (jl.Diffuse(1), jl.Stationary(1), jl.Gaussian([0.0], [1.0])),
        jl.Linear(np.eye(3) / 2, np.eye(3), jl.PerStep(create_ramp(4, 3))),
        jl.Linear(create_ramp(2, 3), create_ramp(2), create_ramp(2), create_ramp(2, 1)),
    ).constrain(
        {
            "initial": jl.Fixed(),
            "dynamics.weights": jl.Stable(0.5),
            "dynamics.cov": jl.Blocks([2, 1]),
            "emission.weights": jl.Tied([[0, 0, -1], [1, 2, 2]]),
            "emission.cov": jl.Isotropic(),
            "emission.bias": jl.Free([True, False]),
        }
    )
    components = [
        structural.trend(damped=True),
        structural.seasonal(4.5, 2),
        structural.cycle(3, 9),
    ]
    components += [structural.regression(2), structural.arma(1, 1)]
    structural_model = structural.model([create_ramp(9), create_ramp(5)], *components)
    level = structural.model(create_ramp(9), structural.level(stochastic=False))
    dynamics = jl.Linear(jl.PerRegime(create_ramp(2, 1, 1)), noise)
    return {
        "lds": lds,
        "stack": cast_pytree(
            stack_pytrees([create_local_level(), create_local_level(q=2.0)]), np.float32
        ),
        "structural": jax.tree.map(lambda x: create_ramp(*x.shape), structural_model),
        "level": jax.tree.map(lambda x: np.array(0.5), level),
        "hmm": dataclasses.replace(
            jl.HMM(chain, jl.Categorical(jl.PerRegime(np.eye(2)))), restarts=3
        ),
        "slds": jl.SLDS(
            chain, jl.Gaussian([0], [1]), dynamics, jl.Poisson(jnp.ones(1, jnp.bfloat16))
        ),
        "functions": jl.SSM(
            jl.Gaussian([0.0], [1.0]),
            jl.Nonlinear(apply_gains, [1.0], Gains(np.array(0.5), {"up": (create_ramp(1),)})),
            jl.Density(jax.scipy.stats.norm.logpdf),
        ).constrain({"dynamics.params.scale": jl.Between(0, 1)}),
        "parametric": jl.Parametric(build_level_model, {"q": np.array(2.0)}).constrain(
            {"q": jl.Positive()}
        ),
    }


MODELS = create_models()
MODELS_WITH_FUNCTIONS = ("functions", "parametric")


def assert_bitwise_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.mark.parametrize("name", MODELS)
def test_saved_and_format_1_files_load_bitwise_equal(name, tmp_path):
    model = MODELS[name]
    like = dataclasses.replace(jax.tree.map(lambda x: 0 * x, model), constraints=())
    jl.save(tmp_path / "model", model)
    assert os.listdir(tmp_path) == ["model"] and np.load(tmp_path / "model")["format"] == 2
    with jax.enable_x64(False):
        for path in (tmp_path / "model", FORMAT_1_DIRECTORY / f"{name}.npz"):
            assert_bitwise_equal(
                jl.load(path, like if name in MODELS_WITH_FUNCTIONS else None), model
            )


def test_format_2_file_loads_with_its_names():
    model = dataclasses.replace(MODELS["lds"], channel_names=("a", ("b", 2)), input_names=(7,))
    assert_bitwise_equal(jl.load(FORMAT_1_DIRECTORY.with_name("format_2") / "named.npz"), model)


def test_loading_functions_requires_a_matching_template():
    path, model = FORMAT_1_DIRECTORY / "functions.npz", MODELS["functions"]
    for like in (None, create_local_level()):
        with pytest.raises(ValueError, match=r"model.dynamics.fn is bend.*like="):
            jl.load(path, like)
    mismatched_template = dataclasses.replace(
        model, dynamics=jl.Nonlinear(apply_gains, [1.0], {"scale": 1.0})
    )
    with pytest.raises(ValueError, match=r"model.dynamics.params is a Gains"):
        jl.load(path, mismatched_template)


def test_corrupt_file_raises_or_loads_the_same_model(tmp_path):
    content, path = (FORMAT_1_DIRECTORY / "stack.npz").read_bytes(), tmp_path / "model.npz"
    for size in range(0, len(content), 97):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            jl.load(path)
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :])
        try:
            actual = jl.load(path)
        except ValueError as error:
            assert "truncated or damaged" in str(error)
        else:
            assert_bitwise_equal(actual, MODELS["stack"])


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"format": 3}, "has format 3.*Upgrade"),
        ({"x": np.ones(3)}, "not from save"),
        ({"format": 1, "model": np.array(print, object)}, "not from save"),
        ({"format": 1, "model": json.dumps({"type": "Path", "fields": {}})}, "not from save"),
    ],
)
def test_unknown_file_formats_are_rejected(arrays, message, tmp_path):
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        jl.load(tmp_path / "other.npz")


def test_failed_save_preserves_the_existing_file(tmp_path, monkeypatch):
    path, link = tmp_path / "model.npz", tmp_path / "latest.npz"
    jl.save(path, MODELS["lds"])
    path.chmod(0o600)
    link.symlink_to(path)
    jl.save(link, MODELS["hmm"])
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        jl.save(path, MODELS["stack"])
    assert sorted(os.listdir(tmp_path)) == ["latest.npz", "model.npz"]
    assert_bitwise_equal(jl.load(path), MODELS["hmm"])
