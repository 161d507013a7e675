"""Infer the dimensions of a `Composite` model from its fields, and check that all shapes agree."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from jaxlds.models.blocks import (
    Density,
    Field,
    Gaussian,
    Linear,
    Mixture,
    Nonlinear,
    UnwrappedField,
    is_wrapped,
    unwrap_field,
)
from jaxlds.models.emissions.base import Emission
from jaxlds.models.initial import Mixed, Stationary
from jaxlds.models.model import Sizes
from jaxlds.models.paths import parse_path
from jaxlds.typing import Shape

if TYPE_CHECKING:
    from jaxlds.models.composite import Composite
else:  # That module imports this one.
    Composite = object

# A size; or, if the fields do not determine it, a symbol such as "m" for an error message.
_Dimension: TypeAlias = int | str
_ExpectedShape: TypeAlias = tuple[_Dimension, ...]

# The axes of these fields in one model. The first field that a model has is its reference field,
# and any further leading axis of that field is the axis of a stack.
_REFERENCE_AXES = {"chain.initial": ("K",), "initial.mean": ("n",), "dynamics.weights": ("n", "n")}


class _Dimensions(NamedTuple):
    regime_count: _Dimension  # K
    state_count: _Dimension  # n
    gaussian_state_count: _Dimension  # The states that `initial.mean` and `initial.cov` cover.
    channel_count: _Dimension  # m; for an `Emission`, the number of its rows.
    input_count: _Dimension | None  # k; None if there are no input weights.
    parent_size: _Dimension  # The columns of `weights`: n, or the lagged values of an HMM.


def compute_stack_shape(model: Composite) -> Shape:
    """Return `(N,)` for a stack of models and `()` for one model, without checking shapes."""
    fields = model.fields()
    path, axes = _find_reference_field(model, fields)
    array, is_per_step, is_per_regime = unwrap_field(fields[path])
    return np.shape(array)[: -len(axes) - is_per_step - is_per_regime]


def compute_sizes(model: Composite) -> Sizes:
    """Return the model's dimensions. Raise a ValueError if its blocks or shapes disagree."""
    fields = model.fields()
    _check_wrappers(model, fields)
    shapes = {path: np.shape(unwrap_field(field).array) for path, field in fields.items()}
    (reference, axes), stack = _find_reference_field(model, fields), model.stack
    _check_blocks(model, fields)
    if len(stack) > 1 or not shapes[reference] or 0 in shapes[reference]:
        raise ValueError(
            f"{reference} has shape {shapes[reference]}; expected {_format_shape(axes)}, "
            f"or {_format_shape(('N', *axes))} in a stack of models"
        )

    dimensions = _infer_dimensions(model, shapes)
    for path, shape in shapes.items():
        field = unwrap_field(fields[path])
        expected_shapes = _list_expected_shapes(model, path, field, shapes, stack, dimensions)
        _check_shape(
            path, shape, expected_shapes, stack, field.is_per_step, "chain" in model.BLOCK_TYPES
        )
    _check_angle_indices("dynamics", getattr(model, "dynamics", None), dimensions.state_count)
    _check_angle_indices("emission", model.emission, dimensions.channel_count)

    # A symbol matches no shape, so the dimensions that remain after the checks are integers.
    channel_count = cast(int | None, dimensions.channel_count)
    if isinstance(model.emission, Density):
        channel_count = None
    elif isinstance(model.emission, Emission) and not model.emission.IS_NUMERIC:
        channel_count = 1
    input_count = cast(int | None, dimensions.input_count)
    return Sizes(cast(int, dimensions.state_count), channel_count, input_count, stack)


def _find_reference_field(
    model: Composite, fields: dict[str, Field]
) -> tuple[str, tuple[str, ...]]:
    """Return the path of the reference field, and the symbols of its axes in one model."""
    path = next((path for path in _REFERENCE_AXES if path in fields), None)
    if path is None:
        raise ValueError("A Stationary() start needs Linear dynamics; pass a Gaussian as initial")
    is_mixture = isinstance(getattr(model, parse_path(path).block), Mixture)
    return path, ("M",) * is_mixture + _REFERENCE_AXES[path]


def _check_wrappers(model: Composite, fields: dict[str, Field]) -> None:
    for path, field in fields.items():
        (array, is_per_step, is_per_regime), parsed = unwrap_field(field), parse_path(path)
        if is_wrapped(array):
            raise ValueError(
                f"{path} is wrapped wrongly; "
                "to vary it by step and by regime, write PerStep(PerRegime(x))"
            )
        if is_per_step and "initial" in (parsed.block, parsed.attribute):
            raise ValueError(f"{path} cannot be PerStep: it applies to the first step only")
        if is_per_regime and "chain" not in model.BLOCK_TYPES:
            raise ValueError(f"{path} is PerRegime, but the model has no chain; use SLDS or HMM")
        if is_per_regime and path in ("chain.initial", "chain.transition"):
            raise ValueError(f"{path} cannot be PerRegime: it has the axes of the regimes already")


def _check_blocks(model: Composite, fields: dict[str, Field]) -> None:
    """Reject the combinations of blocks and fields that no method supports."""
    for name in ("dynamics", "emission"):
        if {f"{name}.bias", f"{name}.cov.mean"} <= fields.keys():
            raise ValueError(
                f"{name} has a bias and its noise has means; add {name}.bias to {name}.cov.mean"
            )
    if not model.has_state:
        if "emission.weights" in fields and not isinstance(model.emission, Linear):
            raise ValueError("An HMM has no state for emission.weights to act on; leave them None")
    elif isinstance(model.dynamics, Density) and model.dynamics.sample is None:
        raise ValueError("dynamics is a Density without `sample`, so states cannot be drawn")
    elif isinstance(model.initial, Stationary) and "dynamics.cov" not in fields:
        raise ValueError("A Stationary() start needs Linear dynamics with Gaussian noise")


def _read_dimension(shapes: dict[str, Shape], symbol: str, *sources: tuple[str, int]) -> _Dimension:
    """Read a size from the first of the `sources`, pairs (path, axis), whose path is in `shapes`.

    Return `symbol` if there is no such field, or if its axis is missing or empty.
    """
    shape, axis = next(((shapes[path], axis) for path, axis in sources if path in shapes), ((), -1))
    return shape[axis] if len(shape) >= -axis and shape[axis] else symbol


def _infer_state_count(model: Composite, shapes: dict[str, Shape]) -> _Dimension:
    if not model.has_state:
        return 0
    if isinstance(model.initial, Mixed):
        return len(model.initial.block_types)
    sources = ("initial.mean", -1), ("dynamics.weights", -1)
    return getattr(model.initial, "size", None) or _read_dimension(shapes, "n", *sources)


def _infer_dimensions(model: Composite, shapes: dict[str, Shape]) -> _Dimensions:
    state_count, initial = _infer_state_count(model, shapes), getattr(model, "initial", None)

    is_family = isinstance(model.emission, Emission)
    names = list(vars(model.emission)) if is_family else ["mean", "cov", "cov.cov"]
    channel_sources = [("emission.weights", -2), *((f"emission.{name}", -1) for name in names)]
    channel_count = _read_dimension(shapes, "m", *channel_sources)
    input_sources = [(path, -1) for path in shapes if parse_path(path).attribute == "input_weights"]

    parent_size = state_count
    if not model.has_state:  # The weights of an HMM multiply a whole number of past observations.
        parent_size = _read_dimension(shapes, "m", ("emission.weights", -1))
        if (
            not isinstance(parent_size, str)
            and not isinstance(channel_count, str)
            and parent_size % channel_count
        ):
            parent_size = f"a multiple of {channel_count}"

    return _Dimensions(
        regime_count=_read_dimension(shapes, "K", ("chain.initial", -1)),
        state_count=state_count,
        gaussian_state_count=(
            initial.block_types.count(Gaussian) if isinstance(initial, Mixed) else state_count
        ),
        channel_count=channel_count,
        input_count=_read_dimension(shapes, "k", *input_sources) if input_sources else None,
        parent_size=parent_size,
    )


def _list_expected_shapes(
    model: Composite,
    path: str,
    field: UnwrappedField,
    shapes: dict[str, Shape],
    stack: Shape,
    dimensions: _Dimensions,
) -> list[_ExpectedShape]:
    """List the shapes that a field may have, without the axes of a stack and of time."""
    parsed = parse_path(path)
    regime_shape = (dimensions.regime_count,) * field.is_per_regime
    if parsed.is_function_operand:  # A user's params have any shape.
        return [regime_shape + shapes[path][len(stack) + field.is_per_step + field.is_per_regime :]]

    rows = {
        "chain": dimensions.regime_count,
        "initial": dimensions.gaussian_state_count,
        "dynamics": dimensions.state_count,
        "emission": dimensions.channel_count,
    }[parsed.block]
    input_count = dimensions.input_count or "k"
    shapes_by_name: dict[str, list[_ExpectedShape]] = {
        "weights": [(rows, dimensions.parent_size)],
        "cov": [(rows, rows), (rows,)],
        "transition": [(rows, rows)],
        "input_weights": [(rows, input_count)],
        "inputs": [(input_count,)],
    }
    alternatives = shapes_by_name.get(parsed.name, [(rows,)])
    if model.is_mixture_field(path):
        component_count = _read_dimension(shapes, "M", (f"{parsed.owner}.probs", -1))
        component_shapes = [()] if parsed.name == "probs" else alternatives
        alternatives = [(component_count, *shape) for shape in component_shapes]
    return [regime_shape + shape for shape in alternatives]


def _format_shape(shape: _ExpectedShape) -> str:
    return str(shape).replace("'", "")


def _check_shape(
    path: str,
    shape: Shape,
    expected_shapes: list[_ExpectedShape],
    stack: Shape,
    is_per_step: bool,
    has_chain: bool,
) -> None:
    """Raise unless `shape` is `stack`, then any length T if `is_per_step`, then an expected one."""
    time_shape = (shape[len(stack) :][:1] or ("T",)) if is_per_step else ()
    if shape in [(*stack, *time_shape, *expected) for expected in expected_shapes]:
        return
    leading: _ExpectedShape = (*stack, "T") if is_per_step else stack
    options = " or ".join(_format_shape((*leading, *expected)) for expected in expected_shapes)
    message = f"{path} has shape {shape}; expected {options}."
    if stack:
        message += (
            f" The first field has a leading axis of {stack[0]}, so this is a stack of models."
        )
    if stack or (not is_per_step and shape[1:] in expected_shapes):
        message += (
            f" Wrap a field in {'PerRegime to vary it by regime, or ' * has_chain}PerStep to vary "
            "it in time; in a stack of models, every field has the extra leading axis."
        )
    if stack and not is_per_step:
        message += (
            " To share the other blocks among a stack of dynamics, as from discretize, build the "
            "model with jax.vmap(lambda dynamics: LDS(initial, dynamics, emission))(dynamics)."
        )
    raise ValueError(message)


def _check_angle_indices(name: str, block: object, row_count: _Dimension) -> None:
    if not isinstance(block, Nonlinear) or not block.angle_indices:
        return
    # The constructor stored a tuple, and the checked shape of the block's `cov` gave its rows.
    indices, size = cast(tuple[int, ...], block.angle_indices), cast(int, row_count)
    if any(not -size <= index < size for index in indices):
        raise ValueError(
            f"{name}.angle_indices is {indices}; expected indices from {-size} to "
            f"{size - 1} into the output of {name}.fn"
        )
