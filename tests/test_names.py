"""A model stores its channel and input names, and table columns are matched by them."""

import dataclasses
import datetime
import decimal

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from examples import assert_close, create_example, create_local_level

import jaxlds as jl
from jaxlds import structural
from jaxlds.api import arguments
from jaxlds.models.model import list_free_parameters

UNNAMED_MODEL, Y, INPUTS = create_example()
CHANNELS, REGRESSORS = ("north", "south"), ("price", "promo")
MODEL = dataclasses.replace(UNNAMED_MODEL, channel_names=CHANNELS, input_names=REGRESSORS)
Y_FRAME, INPUT_FRAME = pd.DataFrame(Y, columns=CHANNELS), pd.DataFrame(INPUTS, columns=REGRESSORS)


def create_panel(frame):
    return jl.panel(frame.assign(id=0, t=range(len(frame))), "id", "t", list(frame))


CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow table": pa.Table.from_pandas,
    "arrow batch": pa.RecordBatch.from_pandas,
    "list": lambda frame: [frame, pl.from_pandas(frame[frame.columns[::-1]])],
    "panel": create_panel,
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@hypothesis.given(channels=st.permutations(CHANNELS), regressors=st.permutations(REGRESSORS))
def test_columns_are_matched_by_name_in_any_order(container, channels, regressors):
    y, inputs = container(Y_FRAME[list(channels)]), container(INPUT_FRAME[list(regressors)])
    problem = arguments.check_arguments(MODEL, y, inputs).read_all()
    np.testing.assert_array_equal(problem.y, np.broadcast_to(Y, problem.y.shape))
    np.testing.assert_array_equal(problem.inputs, np.broadcast_to(INPUTS, problem.inputs.shape))


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_unknown_column_names_are_rejected(container):
    with pytest.raises(ValueError, match=r"y.* missing: \['south'\]; unknown: \['west'\]"):
        jl.filter(MODEL, container(Y_FRAME.rename(columns={"south": "west"})), inputs=INPUTS)
    with pytest.raises(ValueError, match=r"inputs.* unknown: \['rain'\]"):
        jl.fit(MODEL, Y, inputs=container(INPUT_FRAME.assign(rain=0.0)))


def test_arrays_default_labels_and_series_are_matched_by_position():
    for y in (Y, pd.DataFrame(Y), pl.DataFrame(Y)):
        np.testing.assert_array_equal(arguments.check_arguments(MODEL, y, INPUTS).read_all().y, Y)
    level = dataclasses.replace(create_local_level(), channel_names=("north",))
    assert arguments.check_arguments(level, Y_FRAME["south"], None).channel_names == ("north",)
    named_frames = [Y_FRAME[[name]] for name in CHANNELS]
    assert arguments.check_arguments(create_local_level(), named_frames, None).channel_names is None


def test_names_label_results_without_recompilation(caplog):
    expected = jl.predict(UNNAMED_MODEL, Y, inputs=INPUTS)
    swapped_frame = Y_FRAME[["south", "north"]]
    with jax.log_compiles():
        result = jl.predict(MODEL, swapped_frame, inputs=INPUT_FRAME[["promo", "price"]])
    assert "_marginals" not in caplog.text
    assert result.channel_names == CHANNELS
    assert_close(result.log_likelihood, oracle.log_likelihood(UNNAMED_MODEL, Y, INPUTS))
    for like in (None, swapped_frame, pl.from_pandas(swapped_frame), Y):
        table = jl.to_frame(result, like)
        np.testing.assert_array_equal(table["mean", "south"], expected.mean[:, 1])


def test_rows_of_a_stream_are_matched_by_name():
    y, inputs = Y_FRAME[["south", "north"]], INPUT_FRAME[["promo", "price"]]
    stream = None
    for t in range(len(Y)):
        row_indexers = [slice(t, t + 1), t]
        stream = jl.update(
            MODEL, y.iloc[row_indexers[t % 2]], stream, inputs=inputs.iloc[row_indexers[t // 2 % 2]]
        )
    assert_close(stream.log_likelihood, oracle.log_likelihood(UNNAMED_MODEL, Y, INPUTS))
    with pytest.raises(
        ValueError, match=r"unknown: \['west'\]"
    ):  # The stream also stores the names.
        jl.update(UNNAMED_MODEL, y.iloc[0].rename({"south": "west"}), stream, inputs=INPUTS[0])


def test_initial_models_store_column_names():
    y = pd.DataFrame(np.random.default_rng(0).normal(size=(7, 2)), columns=CHANNELS)
    batch = [y, y[["south", "north"]]]
    model = jl.initialize(batch, 1, inputs=INPUT_FRAME)
    assert (model.channel_names, model.input_names) == (CHANNELS, REGRESSORS)
    expected = jl.initialize([y.to_numpy()] * 2, 1, inputs=INPUTS)
    assert_close(jax.tree.leaves(model), jax.tree.leaves(expected))
    assert structural.dynamic_factor(batch, 1).channel_names == CHANNELS
    components = structural.regression(), structural.regression(drifting=True)
    model = structural.model(y["north"], *components, inputs=INPUT_FRAME)
    assert model.channel_names is None and model.state_names == ["drifting_regression.promo"]
    assert "regression.weights[price]" in [name for name, *_ in list_free_parameters(model)]


def test_labels_of_any_type_round_trip_through_a_file(tmp_path):
    for columns in (
        pd.date_range("2024-01-01", periods=2),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]),
        [7, np.nan],
    ):
        y = pd.DataFrame(Y, columns=columns)
        jl.save(tmp_path / "model.npz", jl.initialize(y, 1))
        batch = arguments.check_arguments(jl.load(tmp_path / "model.npz"), y.iloc[:, ::-1], None)
        np.testing.assert_array_equal(batch.y, Y)


@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_table_libraries_convert_columns_identically(create_table):
    for column in (
        [1, None, 0],
        [True, None, False],
        [decimal.Decimal(1), None, decimal.Decimal(0)],
    ):
        y = arguments.check_arguments(create_local_level(), create_table({"y": column}), None).y
        np.testing.assert_array_equal(y[:, 0], [1, np.nan, 0])
    day = datetime.date(2024, 1, 1)
    for value in (day, datetime.datetime(2024, 1, 1), datetime.timedelta(1), "1"):
        with pytest.raises(TypeError, match="Column 'other' of y holds"):
            jl.initialize(create_table({"sales": [1.0, 2.0], "other": [value] * 2}), 1)
    table = create_table({"id": ["a", "a"], "day": [day.replace(day=3), day], "v": [2, 1]})
    np.testing.assert_array_equal(jl.panel(table, "id", "day", "v", freq="D")["a"], [1, np.nan, 2])
