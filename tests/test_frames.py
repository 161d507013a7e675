"""Conversion of pandas objects to arrays, and of results to data frames."""

import datetime
import decimal

import numpy as np
import oracle
import pandas as pd
import pytest
from examples import NOISE_ONLY, assert_close, create_example, create_local_level
from scipy import stats

import jaxlds as jl
from jaxlds import structural
from jaxlds.api import arguments

MODEL, VALUES = create_local_level(), np.array([1, np.nan, 3, 2])
DAYS = pd.date_range("2024-01-01", periods=4)


def create_date_index(*days, **options):
    return pd.DatetimeIndex(days, **options)


def convert_observations(y, model=MODEL, inputs=None):
    return arguments.check_arguments(model, y, inputs).read_all().y


REGULAR_INDEXES = {
    "positions": pd.RangeIndex(6),
    "years": pd.Index([1990, 1995, 2000, 2005, 2010, 2015], name="year"),
    "periods": pd.period_range("2020Q3", periods=6, freq="Q"),
    "month ends": pd.date_range("2023-11-30", periods=6, freq="ME"),
    "mid-month": create_date_index(*(f"2024-{month:02}-15" for month in range(1, 7))),
    "mid-year": create_date_index(*(f"{year}-07-15" for year in range(2020, 2026))),
    "third Fridays": pd.date_range("2020-01-01", periods=6, freq="WOM-3FRI"),
    "business days": pd.date_range("2024-01-03", periods=6, freq="B"),
    "days over a clock change": pd.date_range("2024-03-27", periods=6, tz="Europe/Oslo"),
    "hours over a clock change": pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Oslo"),
    "durations": pd.timedelta_range(0, periods=6, freq="250ms"),
    "fractions": pd.Index(np.arange(6) / 4),
}


@pytest.mark.parametrize("index", REGULAR_INDEXES.values(), ids=REGULAR_INDEXES)
def test_forecast_extends_the_index(index):
    without_freq = (
        index[[0, 1, 2, 3]] if index.dtype.kind not in "mM" else type(index)(list(index[:4]))
    )
    y = pd.Series(VALUES, without_freq, name="sales")
    table = jl.to_frame(jl.forecast(MODEL, y, 2), like=y, level=0.9)
    assert list(table.index) == list(index[4:]) and table.index.name == index.name
    expected = oracle.forecast(MODEL, VALUES[:, None], 2)
    mean, sd = expected.mean[:, 0], expected.cov[:, 0, 0] ** 0.5
    assert list(table) == ["mean", "sd", "lower", "upper"]
    assert_close(table.to_numpy().T, np.array([mean, sd, *stats.norm.interval(0.9, mean, sd)]))


@pytest.mark.parametrize(
    "y",
    [
        pd.Series([1, None, 3, 2], DAYS, "UInt8"),
        pd.Series([1, pd.NA, decimal.Decimal(3), 2.0], dtype=object).map(
            lambda x: x if x is pd.NA else float(x)
        ),
        pd.Series([decimal.Decimal(1), None, decimal.Decimal(3), decimal.Decimal(2)]),
        pd.Series([1, None, 3, 2], dtype="category"),
        pd.Series(VALUES, [datetime.date(2024, 1, day) for day in range(1, 5)]),
        pd.Series(VALUES, [1959.0, 1959.08, 1959.17, 1959.25]),
        pd.array([1, None, 3, 2], "Int64"),
    ],
)
def test_series_dtypes_and_indexes_are_converted(y):
    np.testing.assert_array_equal(convert_observations(y)[:, 0], VALUES)


INVALID_OBSERVATIONS = {
    "not sorted.*sort_index": pd.Series(VALUES, DAYS[::-1]),
    "not sorted: 1 comes after 2": pd.Series(VALUES, [0, 2, 1, 3]),
    "duplicates, such as 2024-01-02": pd.Series(VALUES, DAYS[[0, 1, 1, 2]]),
    "irregular.*from 2024-01-02.*to 2024-01-04": pd.Series(
        VALUES, create_date_index(*DAYS[[0, 1, 3]], "2024-01-05")
    ),
    "irregular: it goes from 2 to 4": pd.Series([1, 2, 3, None, 5]).dropna(),
    "missing time": pd.Series(VALUES, create_date_index(*DAYS[:3], pd.NaT)),
    "string values.*to_datetime": pd.Series(VALUES, ["1/2", "2/2", "3/2", "4/2"]),
    "MultiIndex.*panel": pd.Series(VALUES, pd.MultiIndex.from_product([[0, 1], [0, 1]])),
    "Column 'note' of y holds string": pd.DataFrame({"note": ["1", "2"]}),
    "such as 'n/a'": pd.Series([1.0, "n/a"]),
    "Column 'day'.*Make it the index": pd.DataFrame({"day": DAYS, "y": VALUES}),
    r"y\[1\] is not sorted": [pd.Series(VALUES, DAYS), pd.Series(VALUES, DAYS[::-1])],
    r"y\[1\] has the columns \['b', 'c'\]": [pd.DataFrame(0.0, [0], list(x)) for x in ("ab", "bc")],
    "irregular: it goes from 2020-05-15": pd.Series(
        1.0,
        create_date_index(*pd.date_range("2020-01-01", periods=12, freq="WOM-3FRI").delete([5, 6])),
    ),
    "irregular: it goes from 2024-01-05 15": pd.Series(
        1.0,
        create_date_index(
            *pd.date_range("2024-01-01 09:00", periods=80, freq="bh") - pd.Timedelta("1h")
        ),
    ),
    "list of 4 items of length 1": VALUES[:, None].tolist(),
    "many series, see panel": pd.DataFrame(np.ones((4, 3))),
    r"list\(y.values\(\)\)": {"a": VALUES},
}


@pytest.mark.parametrize("message", INVALID_OBSERVATIONS)
def test_ambiguous_observations_are_rejected(message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert_observations(INVALID_OBSERVATIONS[message])


def test_per_step_model_accepts_an_irregular_index():
    y = pd.Series(VALUES, [0.0, 0.1, 0.1, 5.0])
    model = MODEL.replace({"dynamics.cov": jl.PerStep(np.diff(y.index, prepend=0)[:, None])})
    np.testing.assert_array_equal(convert_observations(y, model)[:, 0], VALUES)


def test_inputs_must_have_the_index_of_y():
    model, y = MODEL.replace({"emission.input_weights": [[1.0]]}), pd.Series(VALUES, DAYS)
    for index in (DAYS, None):
        assert convert_observations(y, model, pd.Series(np.ones(4), index)).shape == (4, 1)
    with pytest.raises(ValueError, match="Row 0 of inputs is for 2024-01-02"):
        convert_observations(y, model, pd.Series(np.ones(4), DAYS.shift()))
    table = create_long_table()
    ys = jl.panel(table, "id", "when", "v", freq="MS")
    table["when"] = table["when"] + pd.offsets.MonthBegin()
    with pytest.raises(ValueError, match=r"Row 0 of inputs\['a'\]"):
        convert_observations(ys, model, jl.panel(table, "id", "when", "v", freq="MS"))


def test_list_of_rows_is_not_interpreted_as_a_batch():
    rows = np.arange(20.0).reshape(10, 2).tolist()
    with pytest.raises(ValueError, match=r"10 items of length 2.*np.array\(y\)"):
        jl.initialize(rows, 1)
    with pytest.raises(ValueError, match="items of length 1"):
        structural.model(list(VALUES[:, None]), structural.level())
    assert convert_observations(rows).shape == (10, 2, 1)  # The model has one channel.


def test_forecast_requires_past_inputs():
    model, y = MODEL.replace({"emission.input_weights": [[1.0]]}), pd.Series(VALUES, DAYS)
    future = pd.Series(1.0, DAYS.shift(4)[:2])
    for data, inputs in ((y, future), ([y, y[1:]], [future] * 2), (VALUES, np.ones((3, 2, 1)))):
        with pytest.raises(ValueError, match="expected 6 rows: 4 for the past"):
            jl.forecast(model, data, 2, inputs=inputs)


def test_arrow_date_dtypes_are_treated_as_dates():
    model = MODEL.replace({"emission.input_weights": [[1.0]]})
    for dtype in ("date32[pyarrow]", "timestamp[s][pyarrow]"):
        y = pd.Series(VALUES, pd.Index(pd.Series(DAYS).astype(dtype), name="day"), name="v")
        assert list(jl.panel(y.reset_index().assign(id=0), "id", "day", "v").times) == list(DAYS)
        assert convert_observations(y, model, pd.Series(1.0, DAYS)).shape == (4, 1)
        future = jl.to_frame(jl.forecast(MODEL, y, 2), like=y)
        assert list(future.index) == list(DAYS.shift(4)[:2]) and future.index.name == "day"


def test_wide_table_is_reindexed_to_freq():
    wide_table = pd.DataFrame({"a": VALUES, "b": 1}, DAYS.rename("t")).iloc[[3, 0, 2]]
    from_long_table = jl.panel(
        wide_table.reset_index().melt("t"), "variable", "t", "value", freq="12h"
    )
    from_wide_table = jl.panel(wide_table, freq="12h")
    assert len(from_wide_table.times) == 7 and from_wide_table.times.equals(from_long_table.times)
    np.testing.assert_array_equal(from_wide_table.sequences, from_long_table.sequences)
    with pytest.raises(ValueError, match="not a whole number of steps"):
        jl.panel(wide_table, freq="MS")
    with pytest.raises(ValueError, match="duplicate rows at 2024-01-04"):
        jl.panel(wide_table.iloc[[0, 0, 1]], freq="D")


def create_long_table():
    """Return shuffled rows. Series "a" lacks its second month, and "b" starts years later."""
    months = ["2020-01", "2020-03", "2020-04", "2024-11", "2024-12"]
    table = pd.DataFrame(
        {"id": list("aaabb"), "when": pd.to_datetime(months), "v": [1, 3, 2, 7, 8]}
    )
    return table.iloc[[3, 2, 0, 4, 1]].astype({"v": "Int64"})


def test_long_table_round_trips_through_panel_and_to_frame():
    ys = jl.panel(create_long_table(), "id", "when", "v", freq="MS")
    np.testing.assert_array_equal(ys["a"], VALUES)
    assert "2 series of 2 to 4 steps" in repr(ys)
    smoothed = jl.to_frame(jl.smooth(MODEL, ys), like=ys, names=["level"])
    future = jl.to_frame(jl.forecast(MODEL, ys, 2), like=ys)
    assert smoothed.index.names == ["id", "when"] and len(smoothed) == 6
    for series_id, y, month in (("a", VALUES, "2020-06"), ("b", np.array([7.0, 8]), "2025-02")):
        assert smoothed.loc[series_id].index.equals(ys[series_id].index)
        assert_close(
            smoothed.loc[series_id]["mean", "level"].to_numpy(),
            oracle.smooth(MODEL, y[:, None]).mean[:, 0],
        )
        assert_close(
            future.loc[(series_id, pd.Timestamp(month)), "mean"],
            oracle.forecast(MODEL, y[:, None], 2).mean[1, 0],
        )
    series_list = [ys[series_id].rename(series_id) for series_id in "ab"]
    from_series_list = jl.to_frame(jl.forecast(MODEL, series_list, 2), like=series_list)
    assert (
        list(from_series_list.index) == list(future.index)
        and (from_series_list.to_numpy() == future.to_numpy()).all()
    )
    from_arrays = jl.to_frame(jl.forecast(MODEL, ys, 2), like=ys.sequences)
    assert list(from_arrays.index) == [(0, 4), (0, 5), (1, 2), (1, 3)]
    assert list(jl.to_frame(jl.log_likelihood(MODEL, ys), like=ys).index) == ["a", "b"]


@pytest.mark.parametrize("index", REGULAR_INDEXES.values(), ids=REGULAR_INDEXES)
def test_forecast_extends_the_index_of_each_series_in_a_list(index):
    ys = [pd.Series(1.0, index[:4]), pd.Series(1.0, index[2:5])]
    future = jl.Forecast(np.zeros((2, 1, 1)), np.ones((2, 1, 1, 1)), np.zeros(2), None)
    assert list(jl.to_frame(future, like=ys).index) == [(0, index[4]), (1, index[5])]


def test_panel_matches_groupby():
    rng = np.random.default_rng(0)
    for name, times in REGULAR_INDEXES.items():
        table = pd.DataFrame({"id": np.repeat([5, 1, 3], 6), "t": times[np.tile(range(6), 3)]})
        table[["u", "v"]] = rng.normal(size=(18, 2))
        table = table.drop([0, 8, 17]).sample(frac=1, random_state=0)
        ys = jl.panel(table.set_index(["id", "t"]), "id", "t", ["v", "u"])
        for series_id, rows in table.groupby("id"):
            expected = rows.set_index("t")[["v", "u"]].reindex(
                times[int(series_id == 5) : 6 - (series_id == 3)]
            )
            assert list(ys[series_id].index) == list(expected.index), name
            np.testing.assert_array_equal(ys[series_id], expected)
    wide_table = pd.DataFrame(rng.normal(size=(4, 3)), DAYS, list("zxy"))
    np.testing.assert_array_equal(convert_observations(jl.panel(wide_table))[..., 0], wide_table.T)


def create_table(ids, times):
    return pd.DataFrame({"id": list(ids), "when": times, "v": 1.0})


@pytest.mark.parametrize(
    "table, freq, message",
    [
        (create_long_table(), None, "irregular. Pass freq="),
        (create_long_table(), "QS", "2020-03-01 00:00:00 is not a whole number of steps"),
        (create_long_table(), "s", "coarser freq"),
        (create_table("aab", [1, 1, 2]), None, "duplicate rows for 'a' at 1"),
        (create_table("aaaaabbb", [1, 2, 3, 4, 5, 1, 3, 5]), None, "'b' has a coarser step"),
        (create_table(["a", None], [1, 2]), None, "Row 1 of table has no 'id'"),
        (create_table("aa", [1, None]), None, "missing time"),
        (create_table("aa", ["May", "June"]), None, "Column 'when' holds string"),
        (
            create_table("a", [1]).rename(columns={"when": "t"}),
            None,
            "time is 'when'; expected one of",
        ),
    ],
)
def test_invalid_long_table_is_rejected(table, freq, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jl.panel(table, "id", "when", "v", freq=freq)


def test_channels_and_regimes_have_names():
    model, y, _ = create_example("diagonal")
    y = pd.DataFrame(y, columns=["x", "y", "z"]).astype("Float64")
    predicted = jl.predict(model, y)
    assert_close(jl.to_frame(predicted, like=y)["mean", "z"].to_numpy(), predicted.mean[:, 2])
    assert list(jl.to_frame(predicted, like=y, state=True)["sd"]) == [0, 1]
    probs = np.array([[0.2, 0.8]] * 4)
    table = jl.to_frame(
        jl.Regimes(probs, np.zeros(())), pd.Series(VALUES, DAYS), names=["low", "high"]
    )
    assert table.loc["2024-01-03", ("probability", "high")] == 0.8
    with pytest.raises(ValueError, match="like has 4 steps, but the result has 7"):
        jl.to_frame(predicted, like=y[:4])


def test_states_components_and_fits_have_names():
    y = pd.Series(VALUES, DAYS)
    model = structural.model(y, structural.level())
    contributions = jl.to_frame(structural.contributions(model, y), like=y)["mean"]
    assert_close(contributions.sum(axis=1)[y.notna()].to_numpy(), y.dropna().to_numpy())
    assert jl.to_frame(jl.smooth(model, y), like=y)["mean", "level"].equals(contributions["level"])
    table = create_long_table().assign(price=0.0, promo=0.0)
    ys, inputs = (jl.panel(table, "id", "when", x, freq="MS") for x in (["v"], ["price", "promo"]))
    inputs = [inputs[series_id].fillna(0) for series_id in "ab"]
    model = MODEL.replace({"emission.input_weights": [[1.0, 2.0]]})
    model = model.constrain(NOISE_ONLY | {"emission.input_weights": jl.Fixed()})
    fit = jl.fit_each(model, ys, inputs=inputs)
    assert fit.model.input_names == ("price", "promo") and "price, promo" in repr(fit)
    row = jl.to_frame(fit, like=ys).loc["b"]
    assert row["emission.cov[v]"] == fit.model.emission.cov[1, 0]
    assert row["status"] == jl.Status(int(fit.status[1])).name
