"""The table of stored types covers their classes, and the names in files never change."""

import dataclasses
import inspect
import json
import pathlib
import sys

import numpy as np
import pytest

import jaxlds as jl
from jaxlds.io import file_format
from jaxlds.models.blocks import Block
from jaxlds.models.constraints import Constraint
from jaxlds.models.model import Model
from jaxlds.structural.components import Component

MODEL_FIELDS = "constraints restarts channel_names input_names"
# Existing files contain these names. Add to this table, but never change or remove a name.
STORED_FIELD_NAMES = {
    "LDS": f"{MODEL_FIELDS} initial dynamics emission",
    "HMM": f"{MODEL_FIELDS} chain emission",
    "SLDS": f"{MODEL_FIELDS} chain initial dynamics emission",
    "SSM": f"{MODEL_FIELDS} initial dynamics emission",
    "Parametric": f"{MODEL_FIELDS} build params ranks",
    "Structural": f"{MODEL_FIELDS} build params ranks",
    "Gaussian": "mean cov",
    "Linear": "weights cov bias input_weights",
    "Mixture": "probs mean cov",
    "MarkovChain": "initial transition input_weights",
    "Nonlinear": "fn cov params angle_indices",
    "Density": "log_prob sample params",
    "Poisson": "rate weights input_weights",
    "Categorical": "probs weights input_weights",
    "Diffuse": "size",
    "Stationary": "size",
    "StationaryAt": "size inputs",
    "Mixed": "kinds mean cov",
    "PerStep": "values",
    "PerRegime": "values",
    "Fixed": "",
    "Free": "mask",
    "Tied": "groups",
    "Isotropic": "",
    "Blocks": "sizes",
    "Stable": "radius",
    "Invertible": "radius",
    "Positive": "",
    "Between": "low high",
    "Sum": "components irregular",
    "Level": "name stochastic",
    "Trend": "name stochastic stochastic_slope damped",
    "Seasonal": "name period harmonics stochastic",
    "Cycle": "name shortest longest damped",
    "Regression": "name columns drifting",
    "Arma": "name p q",
}


def test_stored_names_are_unchanged():
    actual = {
        name: " ".join(stored_type.attributes)
        for name, stored_type in file_format.STORED_TYPES.items()
    }
    assert actual == STORED_FIELD_NAMES


@pytest.mark.parametrize("name", file_format.STORED_TYPES)
def test_table_covers_every_field_and_constructor_argument(name):
    cls, attributes = file_format.STORED_TYPES[name]
    stored_attributes = sorted(attributes.values())
    assert stored_attributes == sorted(field.name for field in dataclasses.fields(cls))
    assert stored_attributes == sorted(inspect.signature(cls).parameters)


def list_subclasses(cls):
    return [item for child in cls.__subclasses__() for item in (child, *list_subclasses(child))]


def test_table_covers_every_concrete_class_of_the_library():
    """A class outside the table would be saved as a template, which `load` needs `like=` for."""
    subclasses = [
        cls for base in (Model, Block, Constraint, Component) for cls in list_subclasses(base)
    ]
    library_classes = {
        cls
        for cls in subclasses
        if cls.__module__.startswith("jaxlds.")
        and hasattr(sys.modules[cls.__module__], cls.__name__)  # Doctests define subclasses too.
        and not inspect.isabstract(cls)
    }
    stored_classes = {stored_type.cls for stored_type in file_format.STORED_TYPES.values()}
    unstored_names = {cls.__name__ for cls in library_classes - stored_classes}
    assert unstored_names == {"ArrayBlock", "Composite"}


def test_saving_a_stored_file_reproduces_its_entries(tmp_path):
    stored_path = pathlib.Path(__file__).parent / "format_2" / "named.npz"
    jl.save(tmp_path / "model.npz", jl.load(stored_path))
    with np.load(stored_path) as expected, np.load(tmp_path / "model.npz") as actual:
        assert actual.files == expected.files
        for name in expected.files:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def test_renaming_a_class_and_its_fields_leaves_the_format_unchanged(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Interval(Constraint):
        lower: float
        upper: float

    node = file_format.serialize(jl.Between(0.0, 1.0), {})
    stored_type = file_format.StoredType(Interval, {"low": "lower", "high": "upper"})
    monkeypatch.setitem(file_format.STORED_TYPES, "Between", stored_type)
    monkeypatch.setitem(file_format._STORED_NAMES, Interval, "Between")
    assert file_format.deserialize(node, {}) == Interval(0.0, 1.0)
    assert file_format.serialize(Interval(0.0, 1.0), {}) == node


def test_unknown_field_is_rejected(tmp_path):
    path = tmp_path / "model.npz"
    jl.save(path, jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [1.0]), jl.Linear([[1.0]], [1.0])))
    with np.load(path) as archive:
        entries = dict(archive)
    tree = json.loads(entries["model"].item())
    tree["fields"]["dynamics"]["fields"]["offset"] = 1.0
    np.savez(path, **entries | {"model": np.bytes_(json.dumps(tree))})
    with pytest.raises(ValueError, match=r"not from save.*offset"):
        jl.load(path)
