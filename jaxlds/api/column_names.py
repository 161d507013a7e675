"""Match the columns of tables with the channel and input names that a model stores."""

import dataclasses
from collections.abc import Hashable, Sequence

from jaxlds.api import tables
from jaxlds.api.arrays import Inputs, Observations
from jaxlds.models.model import ColumnNames, ModelType, has_default_labels

_MAX_LISTED_NAMES = 10  # In an error message.


def set_names(model: ModelType, channel_names: ColumnNames, input_names: ColumnNames) -> ModelType:
    """Return `model` with these names."""
    if model.channel_names is channel_names and model.input_names is input_names:
        return model
    return dataclasses.replace(model, channel_names=channel_names, input_names=input_names)


def strip_names(model: ModelType) -> ModelType:
    """Remove the names. They are static, so each set of them would cause a compilation."""
    return set_names(model, None, None)


def _align_table(
    argument: str, table: Observations, expected: tables.ColumnLabels, source: str
) -> Observations:
    actual = tables.get_column_names(table)
    if actual is None or actual == expected:
        return table
    expected_set, actual_set = set(expected), set(actual)
    if expected_set == actual_set and len(actual) == len(expected) == len(expected_set):
        indices = {name: i for i, name in enumerate(actual)}
        return tables.select_columns(table, [indices[name] for name in expected])
    if has_default_labels(actual) or has_default_labels(expected):
        return table
    differences = {
        "missing": [name for name in expected if name not in actual_set],
        "unknown": [name for name in actual if name not in expected_set],
    }
    details = "".join(
        f"; {kind}: {names[:_MAX_LISTED_NAMES]}" for kind, names in differences.items() if names
    )
    raise ValueError(
        f"{argument} has the columns {list(actual[:_MAX_LISTED_NAMES])}; expected "
        f"{list(expected[:_MAX_LISTED_NAMES])} in any order, like {source}{details}. Select or "
        "rename the columns, or pass an array to match them by position"
    )


def align_columns(
    argument: str, data: Observations | None, expected: ColumnNames
) -> tuple[Observations, ColumnNames]:
    """Reorder the columns of `data` to match the `expected` names.

    Arrays and Series are matched by position. Without `expected`, the first frame sets the order.

    Returns:
        The reordered data, and the names that their columns then have.
    """
    items = data if tables.is_list_of_sequences(data) else [data]
    all_names = list(map(tables.get_column_names, items))
    first, source = next(filter(None, all_names), None), "the data that the model was made for"
    if first is None:
        return data, expected
    if expected is None:
        # Frames that share no column carry the ids of their series, not the names of channels.
        others = set(filter(None, all_names)) - {first}
        labels = [label for names in (first, *others) for label in names]
        if others and len(set(labels)) == len(labels):
            return data, None
        expected, source = first, "the first frame"
    if items is data:
        data = [_align_table(f"{argument}[{i}]", x, expected, source) for i, x in enumerate(items)]
    else:
        data = _align_table(argument, data, expected, source)
    if has_default_labels(expected) and set(first) != set(expected):
        expected = first
    return data, expected if len(set(expected)) == len(expected) else None


def _drop_stale_names(names: Sequence[Hashable] | None, column_count: int | None) -> ColumnNames:
    """Drop names that no longer fit, because `Model.replace` changed the model's sizes."""
    return tuple(names) if names is not None and column_count in (None, len(names)) else None


def align_data(
    model: ModelType, y: Observations, inputs: Inputs | None, after: object
) -> tuple[ModelType, Observations, Inputs | None]:
    """Align the columns of `y` and `inputs` with `model`.

    A model without names takes those of the stream `after`, or else those of the data.
    """
    sizes = model.sizes()
    channel_names = model.channel_names or getattr(after, "channel_names", None)
    y, channel_names = align_columns("y", y, _drop_stale_names(channel_names, sizes.channels))
    input_names = _drop_stale_names(model.input_names, sizes.inputs)
    inputs, input_names = align_columns("inputs", inputs, input_names)
    return set_names(model, channel_names, input_names), y, inputs
