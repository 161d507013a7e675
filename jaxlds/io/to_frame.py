"""Convert results to pandas data frames."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Shaped

from jaxlds.api.arrays import fetch_values
from jaxlds.api.tables import DataFrame
from jaxlds.diagnostics.report import Diagnostics, select_entry
from jaxlds.io import labels
from jaxlds.io.bands import Band, compute_band, compute_state_band
from jaxlds.io.labels import ChannelLabels, LabelSource
from jaxlds.models.model import list_free_parameters
from jaxlds.optimize.result import Fit
from jaxlds.optimize.status import Status
from jaxlds.results import Forecast, Marginals, Predicted, Regimes, States, Stream, check_level
from jaxlds.typing import AnyArray, HostArray


class _ColumnGroup(NamedTuple):
    """The columns that hold one statistic."""

    values: Shaped[HostArray, "*batch T columns"]
    names: ChannelLabels


_ColumnGroups: TypeAlias = dict[str, _ColumnGroup]  # By statistic.
_NO_STATISTIC = ""  # The key of a plain array, whose columns have only one level of labels.


def _group_band(band: Band, names: ChannelLabels) -> _ColumnGroups:
    return {statistic: _ColumnGroup(values, names) for statistic, values in band._asdict().items()}


def _group_contributions(terms: dict[str, Marginals], level: float) -> _ColumnGroups:
    bands = [compute_band(term, level) for term in terms.values()]
    band = jax.tree.map(lambda *columns: np.concatenate(columns, -1), *bands)
    return _group_band(band, list(terms))


def _group_moments(
    result: Marginals,
    like: LabelSource | None,
    level: float,
    names: list[Hashable] | None,
    state: bool,
) -> _ColumnGroups:
    """Group the statistics of the states or of the predicted observations, if there are any."""
    default_names: ChannelLabels | None = list(result.state_names or []) or None
    if isinstance(result, Predicted) and state:
        if result.state is None:
            return {}
        band = compute_state_band(result, level)
    elif result.mean is None:
        return {}
    else:
        band = compute_band(result, level)
        if isinstance(result, Predicted):
            default_names = labels.get_channel_labels(like, result.channel_names)
    size = band.mean.shape[-1]
    name_count = len(default_names) if isinstance(default_names, list) else 1
    if default_names is None or name_count != size:
        default_names = list(range(size))
    return _group_band(band, names or default_names)


def _group_probabilities(result: Marginals | Regimes, names: list[Hashable] | None) -> _ColumnGroup:
    """Flatten the regime axes of `probs`. The default label of a joint regime is like "0, 1"."""
    probs, regime_axis = np.asarray(result.probs), result.log_likelihood.ndim + 1
    default_names: list[Hashable] = [
        ", ".join(map(str, index)) if len(index) > 1 else index[0]
        for index in np.ndindex(probs.shape[regime_axis:])
    ]
    return _ColumnGroup(probs.reshape(*probs.shape[:regime_axis], -1), names or default_names)


def _group_result(
    result: Marginals | Regimes,
    like: LabelSource | None,
    level: float,
    names: list[Hashable] | None,
    state: bool,
) -> _ColumnGroups:
    groups = (
        {} if isinstance(result, Regimes) else _group_moments(result, like, level, names, state)
    )
    # Predictions of a Series have one level of column labels, which cannot name the regimes.
    is_series = bool(groups) and not isinstance(groups["mean"].names, list)
    if result.probs is not None and not is_series:
        groups["probability"] = _group_probabilities(result, None if groups else names)
    return groups


def _build_frame(groups: _ColumnGroups, like: LabelSource | None, is_forecast: bool) -> DataFrame:
    import pandas as pd

    column_labels = []
    for statistic, (values, names) in groups.items():
        if isinstance(names, list):
            if len(names) != values.shape[-1]:
                raise ValueError(f"names has {len(names)} entries; expected {values.shape[-1]}")
            column_labels += [(statistic, name) for name in names]
    first = next(iter(groups.values()))
    row_mask: HostArray | slice = slice(None)
    if first.values.ndim == 2:
        index = labels.build_time_index(like, len(first.values), is_forecast)
    else:
        series_count, step_count = first.values.shape[:2]
        index, row_mask = labels.build_batch_rows(like, series_count, step_count, is_forecast)
    if not isinstance(first.names, list):
        columns = pd.Index(list(groups))
    elif _NO_STATISTIC in groups:
        columns = pd.Index(first.names)
    else:
        columns = pd.MultiIndex.from_tuples(column_labels)
    # pandas stores each column contiguously, so the table is assembled transposed.
    blocks = [np.moveaxis(group.values, -1, 0)[:, row_mask] for group in groups.values()]
    return pd.DataFrame(np.concatenate(blocks).T, index, columns, copy=False)


def _convert_array(
    array: AnyArray, like: LabelSource | None, names: list[Hashable] | None
) -> DataFrame:
    """Convert a path, a sample, or one number for each series."""
    import pandas as pd

    values, is_batch = np.asarray(array), labels.is_batch(like)
    if is_batch and values.ndim == 1:
        ids = labels.get_series_ids(like, len(values))
        return pd.DataFrame({names[0] if names else "value": values}, ids)
    if values.ndim == 1 + is_batch:
        values = values[..., None]
        names = names or ["regime" if values.dtype.kind == "i" else "value"]
    if values.ndim not in (2, 3):
        raise ValueError(f"result has shape {values.shape}; expected a row for each step")
    group = _ColumnGroup(values, names or list(range(values.shape[-1])))
    return _build_frame({_NO_STATISTIC: group}, like, is_forecast=False)


def _convert_fit(fit: Fit, like: LabelSource | None) -> DataFrame:
    import pandas as pd

    arrays = fit.model.get_arrays()
    columns = {
        name: np.ravel(select_entry(arrays[path], field_index))
        for name, path, field_index in list_free_parameters(fit.model)
    }
    status = pd.Categorical.from_codes(np.ravel(fit.status_code), [code.name for code in Status])
    columns |= {"log_likelihood": np.ravel(fit.log_likelihood), "steps": np.ravel(fit.steps)}
    index = labels.get_series_ids(like, len(status)) if fit.model.stack else None
    return pd.DataFrame(columns | {"status": status}, index)


def _convert_diagnostics(report: Diagnostics, like: LabelSource | None, level: float) -> DataFrame:
    import pandas as pd

    parameters, intervals = list_free_parameters(report.fit.model), report.interval(level)
    statistics = {
        "estimate": report.estimates,
        "sd": report.standard_errors,
        "lower": {path: lower for path, (lower, _) in intervals.items()},
        "upper": {path: upper for path, (_, upper) in intervals.items()},
    }
    columns = {}
    for statistic, arrays in statistics.items():
        entries = [select_entry(arrays[path], index) for _, path, index in parameters]
        columns[statistic] = np.stack(entries, -1).ravel()
    rows = pd.Index([name for name, _, _ in parameters], name="parameter")
    if stack := report.fit.model.stack:
        ids = labels.get_series_ids(like, stack[0])
        rows = pd.MultiIndex.from_product([ids.to_flat_index(), rows])
    return pd.DataFrame(columns, rows)


def _has_time_axis(result: object) -> bool:
    return isinstance(result, Marginals | Regimes) and not isinstance(result, Stream)


def to_frame(
    result: Marginals | Regimes | dict[str, Marginals] | States | AnyArray | Fit | Diagnostics,
    like: LabelSource | None = None,
    *,
    level: float = 0.95,
    names: Sequence[Hashable] | None = None,
    state: bool = False,
) -> DataFrame:
    """Convert a result to a pandas DataFrame, with the labels of the data that it came from.

    Args:
        result: The result of `filter`, `smooth`, `predict`, `forecast`, `structural.contributions`,
            `fit`, `fit_each` or `diagnose`; a path or a sample; or one number for each series.
        like: The data, which supply the times, the series ids and the channel names. For a
            forecast it may also be an Index of the future times. By default rows are numbered.
        level: The probability of the central interval from `"lower"` to `"upper"`.
        names: Labels for the states or channels, or for the regimes if the result has neither.
        state: If True, show the states of a prediction or forecast instead of the observations.

    Returns:
        A DataFrame. Its rows are times, or (series, time) for a batch, without padding. A forecast
        continues the times of `like`. Its columns are (statistic, name), with the statistics
        `"mean"`, `"sd"`, `"lower"`, `"upper"` and, for regimes, `"probability"`. For predictions of
        a Series, the columns are the first four statistics alone. Where `"sd"` is infinite, the
        mean and the interval are NaN.

        A `Fit` gives a row for each series, with each free parameter, `"log_likelihood"`, `"steps"`
        and `"status"`. `Diagnostics` give a row for each parameter, with `"estimate"`, `"sd"`,
        `"lower"` and `"upper"`.

    Raises:
        TypeError: If `result` is of another type, such as a `Stream`, or is traced.
        ValueError: If `like` or `names` does not match the shape of `result`, `level` is not a
            probability, or the times of `like` have no regular step for a forecast to continue.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> import pandas as pd
        >>> y = pd.Series([0.3, 4.2], index=[2023, 2024])
        >>> result = jl.Regimes(np.array([[0.9, 0.1], [0.2, 0.8]]), log_likelihood=np.zeros(()))
        >>> jl.to_frame(result, like=y, names=["low", "high"])["probability"]
              low  high
        2023  0.9   0.1
        2024  0.2   0.8
    """
    check_level(level)
    column_names = None if names is None else list(names)
    if isinstance(result, Diagnostics):
        return _convert_diagnostics(result, like, level)
    if isinstance(result, dict) and result and all(map(_has_time_axis, result.values())):
        # Each term is fetched on its own, because JAX would sort the keys of the dict.
        terms = {name: fetch_values("to_frame", term) for name, term in result.items()}
        return _build_frame(_group_contributions(terms, level), like, is_forecast=False)
    result = fetch_values("to_frame", result)
    if isinstance(result, Fit):
        return _convert_fit(result, like)
    if isinstance(result, States):
        regimes = _convert_array(result.regimes, like, None)["regime"].to_numpy()
        return _convert_array(result.values, like, column_names).assign(regime=regimes)
    if isinstance(result, np.ndarray | jax.Array):
        return _convert_array(result, like, column_names)
    if isinstance(result, dict) or not _has_time_axis(result):
        raise TypeError(
            f"result is a {type(result).__name__}; expected the result of an inference function "
            "such as smooth or forecast, of fit or diagnose, or of structural.contributions"
        )
    groups = _group_result(result, like, level, column_names, state)
    return _build_frame(groups, like, isinstance(result, Forecast))
