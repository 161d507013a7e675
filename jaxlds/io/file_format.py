"""The format of a saved model: a JSON tree that refers to a set of named arrays.

`STORED_TYPES` defines the names that files use, apart from the names in the source. Only the
classes in that table are ever constructed from a file. Each JSON node is one of these::

    null, true, 1, 0.5, "text"             the same Python value
    [...]                                  a tuple
    {"list": [...]}                        a list
    {"dict": [[key, value], ...]}          a dictionary
    {"array": key, "dtype": name}          the array that is stored under key
    {"scalar": key, "dtype": name}         a NumPy scalar, stored likewise
    {"class": name}                        a class in STORED_TYPES
    {"type": name, "fields": {...}}        an instance of such a class
    {"template": name}                     a user's function or object, which `like` supplies
    {"template": name, "children": {...}}  a user's pytree node, whose type `like` supplies
"""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxlds.models import blocks, constraints, family, initial
from jaxlds.models.emissions.categorical import Categorical
from jaxlds.models.emissions.poisson import Poisson
from jaxlds.models.lds import LDS
from jaxlds.models.parametric import Parametric
from jaxlds.structural import components
from jaxlds.structural.sum import Structural, Sum
from jaxlds.typing import HostArray, PyTree

JsonNode: TypeAlias = bool | int | float | str | list[Any] | dict[str, Any] | None


class StoredType(NamedTuple):
    """A class that files can hold."""

    cls: type
    # From each field's name in files to the attribute that holds it, which is also the keyword of
    # the constructor. Fields are written in this order.
    attributes: dict[str, str]


def _define_type(cls: type, /, **attributes: str) -> StoredType:
    return StoredType(cls, attributes)


def _define_model(cls: type, /, **attributes: str) -> StoredType:
    return _define_type(
        cls,
        constraints="constraints",
        restarts="restarts",
        channel_names="channel_names",
        input_names="input_names",
        **attributes,
    )


# The keys of this table and the keywords in its rows are the file format, and must never change.
# To rename a class or an attribute, change only the class or the string that names the attribute.
# A new field needs a default in its class, because earlier files do not have it.
STORED_TYPES: dict[str, StoredType] = {
    # Models.
    "LDS": _define_model(LDS, initial="initial", dynamics="dynamics", emission="emission"),
    "HMM": _define_model(family.HMM, chain="chain", emission="emission"),
    "SLDS": _define_model(
        family.SLDS, chain="chain", initial="initial", dynamics="dynamics", emission="emission"
    ),
    "SSM": _define_model(family.SSM, initial="initial", dynamics="dynamics", emission="emission"),
    "Parametric": _define_model(Parametric, build="build", params="params", ranks="ranks"),
    "Structural": _define_model(Structural, build="build", params="params", ranks="ranks"),
    # Blocks, and the wrappers of their fields.
    "Gaussian": _define_type(blocks.Gaussian, mean="mean", cov="cov"),
    "Linear": _define_type(
        blocks.Linear, weights="weights", cov="cov", bias="bias", input_weights="input_weights"
    ),
    "Mixture": _define_type(blocks.Mixture, probs="probs", mean="mean", cov="cov"),
    "MarkovChain": _define_type(
        blocks.MarkovChain,
        initial="initial",
        transition="transition",
        input_weights="input_weights",
    ),
    "Nonlinear": _define_type(
        blocks.Nonlinear, fn="fn", cov="cov", params="params", angle_indices="angle_indices"
    ),
    "Density": _define_type(blocks.Density, log_prob="log_prob", sample="sample", params="params"),
    "Poisson": _define_type(Poisson, rate="rate", weights="weights", input_weights="input_weights"),
    "Categorical": _define_type(
        Categorical, probs="probs", weights="weights", input_weights="input_weights"
    ),
    "Diffuse": _define_type(initial.Diffuse, size="size"),
    "Stationary": _define_type(initial.Stationary, size="size"),
    "StationaryAt": _define_type(initial.StationaryAt, size="size", inputs="inputs"),
    "Mixed": _define_type(initial.Mixed, kinds="block_types", mean="mean", cov="cov"),
    "PerStep": _define_type(blocks.PerStep, values="values"),
    "PerRegime": _define_type(blocks.PerRegime, values="values"),
    # Constraints.
    "Fixed": _define_type(constraints.Fixed),
    "Free": _define_type(constraints.Free, mask="mask"),
    "Tied": _define_type(constraints.Tied, groups="labels"),
    "Isotropic": _define_type(constraints.Isotropic),
    "Blocks": _define_type(constraints.Blocks, sizes="sizes"),
    "Stable": _define_type(constraints.Stable, radius="radius"),
    "Invertible": _define_type(constraints.Invertible, radius="radius"),
    "Positive": _define_type(constraints.Positive),
    "Between": _define_type(constraints.Between, low="low", high="high"),
    # The `build` of a structural model, and its components.
    "Sum": _define_type(Sum, components="components", irregular="irregular"),
    "Level": _define_type(components.Level, name="name", stochastic="stochastic"),
    "Trend": _define_type(
        components.Trend,
        name="name",
        stochastic="stochastic",
        stochastic_slope="stochastic_slope",
        damped="damped",
    ),
    "Seasonal": _define_type(
        components.Seasonal,
        name="name",
        period="period",
        harmonics="harmonics",
        stochastic="stochastic",
    ),
    "Cycle": _define_type(
        components.Cycle, name="name", shortest="shortest", longest="longest", damped="damped"
    ),
    "Regression": _define_type(
        components.Regression, name="name", columns="columns", drifting="drifting"
    ),
    "Arma": _define_type(components.Arma, name="name", p="p", q="q"),
}
_STORED_NAMES = {stored_type.cls: name for name, stored_type in STORED_TYPES.items()}


class TemplateError(ValueError):
    """The file is valid, but `like` does not supply a function or a type that it refers to."""


def serialize(value: PyTree, arrays: dict[str, HostArray]) -> JsonNode:
    """Convert `value` to a JSON tree, and add the arrays to which the tree refers to `arrays`."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array, key = np.asarray(value), f"array_{len(arrays)}"
        # NumPy's format has no name for dtypes such as bfloat16, so their bits are stored.
        arrays[key] = array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return {tag: key, "dtype": array.dtype.name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is tuple:
        return [serialize(item, arrays) for item in value]
    if type(value) is list:
        return {"list": serialize(tuple(value), arrays)}
    if type(value) is dict:
        return {"dict": serialize(tuple(value.items()), arrays)}
    if isinstance(value, type) and value in _STORED_NAMES:
        return {"class": _STORED_NAMES[value]}
    if type_name := _STORED_NAMES.get(type(value)):
        fields = {
            stored_name: serialize(getattr(value, attribute), arrays)
            for stored_name, attribute in STORED_TYPES[type_name].attributes.items()
        }
        return {"type": type_name, "fields": fields}
    if jax.tree_util.all_leaves([value]):
        return {"template": getattr(value, "__name__", type(value).__name__)}
    children, _ = _flatten_one_level(value)
    return {
        "template": type(value).__name__,
        "children": {key: serialize(child, arrays) for key, child in children.items()},
    }


def deserialize(
    node: Any, arrays: dict[str, HostArray], like: PyTree = None, path: str = "model"
) -> PyTree:
    """Invert `serialize`.

    Args:
        node: A JSON tree, which may be malformed.
        arrays: The arrays to which it refers. Each is removed when it is read.
        like: The value at the same position in the template, which supplies the functions and the
            user's types; None if there is none.
        path: The position of `node` in the model, for error messages.
    """
    match node:
        case list():
            templates = dict(enumerate(like)) if isinstance(like, tuple | list) else {}
            return tuple(
                deserialize(item, arrays, templates.get(index), f"{path}.{index}")
                for index, item in enumerate(node)
            )
        case {"array": key, "dtype": dtype}:
            return _pop_array(arrays, key, dtype)
        case {"scalar": key, "dtype": dtype}:
            return _pop_array(arrays, key, dtype)[()]
        case {"list": items}:
            return list(deserialize(items, arrays, like, path))
        case {"dict": pairs}:
            templates = like if isinstance(like, dict) else {}
            items = [(deserialize(key, arrays), item) for key, item in pairs]
            return {
                key: deserialize(item, arrays, templates.get(key), f"{path}.{key}")
                for key, item in items
            }
        case {"class": type_name}:
            return STORED_TYPES[type_name].cls
        case {"type": type_name, "fields": fields}:
            return _construct_instance(STORED_TYPES[type_name], fields, arrays, like, path)
        case {"template": _}:
            return _restore_from_template(node, arrays, like, path)
        case dict():
            raise ValueError(f"{path} has the unknown keys {list(node)}")
    return node


def _pop_array(arrays: dict[str, HostArray], key: str, dtype_name: str) -> HostArray:
    # Each array is read once: with repeated references, a small file could make a huge model.
    array = arrays.pop(key)
    return array if array.dtype.name == dtype_name else array.view(jnp.dtype(dtype_name))


def _construct_instance(
    stored_type: StoredType,
    fields: dict[str, JsonNode],
    arrays: dict[str, HostArray],
    like: PyTree,
    path: str,
) -> object:
    arguments = {}
    for stored_name, node in fields.items():
        attribute = stored_type.attributes[stored_name]
        template = getattr(like, attribute, None)
        arguments[attribute] = deserialize(node, arrays, template, f"{path}.{attribute}")
    # `save` never writes this form. The constructor would allocate for any size that it declares.
    if stored_type.cls is LDS and isinstance(arguments["initial"], tuple | list):
        raise ValueError(f"{path}.initial is a sequence of blocks; expected a Mixed")
    return stored_type.cls(**arguments)


def _flatten_one_level(tree: PyTree) -> tuple[dict[str, PyTree], jax.tree_util.PyTreeDef]:
    """Return the direct children of a pytree node by key, and the structure of that node."""
    pairs, treedef = jax.tree.flatten_with_path(tree, lambda child: child is not tree)
    return {jax.tree_util.keystr(key, simple=True): child for key, child in pairs}, treedef


def _restore_from_template(
    node: dict[str, Any], arrays: dict[str, HostArray], like: PyTree, path: str
) -> PyTree:
    """Take a function from `like`; or the type of a pytree node, with children from the file."""
    name = node["template"]
    if like is None:
        raise TemplateError(
            f"{path} is {name}, and a file holds no code. "
            "Pass like=, a model that has it at the same path"
        )
    if "children" not in node:
        if isinstance(like, np.ndarray | jax.Array | int | float):
            raise TemplateError(f"{path} is {name} in the file, but a number in like")
        return like
    templates, treedef = _flatten_one_level(like)
    if type(like).__name__ != name or list(templates) != list(node["children"]):
        raise TemplateError(
            f"{path} is a {name} of {list(node['children'])} in the file, "
            f"but a {type(like).__name__} of {list(templates)} in like"
        )
    children = [
        deserialize(child, arrays, templates[key], f"{path}.{key}")
        for key, child in node["children"].items()
    ]
    return jax.tree.unflatten(treedef, children)
