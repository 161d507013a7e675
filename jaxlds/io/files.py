"""Save a model to a `.npz` archive, and load it.

The archive holds the format version as "format", the JSON tree of `file_format` as "model", and
the arrays to which that tree refers.
"""

import json
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import overload

import numpy as np

from jaxlds.api import arguments, limits
from jaxlds.api.arrays import fetch_values
from jaxlds.io import file_format
from jaxlds.models.model import Model, ModelType
from jaxlds.typing import PyTree

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)
# What zipfile, NumPy, json and the constructors raise on a corrupt or foreign file.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    tokenize.TokenError,  # From a damaged array header.
    SyntaxError,
    ValueError,
)


def save(path: str | os.PathLike[str], model: Model) -> None:
    """Write a model, or a stack of models, to a file.

    The file holds the arrays with their dtypes, the constraints and the column names. It holds no
    code: `load` takes functions and your own types from its `like` argument. An existing file is
    replaced atomically and keeps its permissions, so a crash leaves the old file intact.

    Args:
        path: The file to write. No suffix is added, and a symbolic link is followed.
        model: A model with concrete arrays, such as `fit.model`.

    Raises:
        TypeError: If `model` is not a model.
        ValueError: If the model's shapes are inconsistent.
        FileNotFoundError: If the directory of `path` does not exist.

    Example:
        >>> import pathlib, tempfile
        >>> import jaxlds as jl
        >>> model = jl.LDS(jl.Diffuse(), jl.Linear([[1.0]], [0.5]), jl.Linear([[1.0]], [2.0]))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "model.npz")
        ...     jl.save(path, model)
        ...     jl.load(path).emission.cov
        array([2.])
    """
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}; expected a model, such as fit.model")
    model = arguments.convert_fields(fetch_values("save", model))
    model.sizes()
    arrays: dict[str, PyTree] = {}
    json_text = json.dumps(file_format.serialize(model, arrays))
    target_path = Path(path).resolve()
    if not target_path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {path}: there is no directory {target_path.parent}"
        )
    temporary_path = target_path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            np.savez(
                file,
                allow_pickle=False,
                format=FORMAT_VERSION,
                model=np.bytes_(json_text),
                **arrays,
            )
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


@overload
def load(path: str | os.PathLike[str], like: ModelType) -> ModelType: ...
@overload
def load(path: str | os.PathLike[str], like: None = None) -> Model: ...
def load(path: str | os.PathLike[str], like: Model | None = None) -> Model:
    """Read a model that `save` wrote, in this or an earlier version. No code in the file is run.

    Args:
        path: The file to read.
        like: A template for a model that contains functions or your own types, such as a
            `Parametric`, a `Nonlinear` block or a subclass of `Emission`: a model of the same
            class that has them at the same paths. All values and constraints come from the file.

    Returns:
        The saved model, whose arrays are NumPy arrays of the saved dtypes.

    Raises:
        ValueError: If the file is damaged, is not from `save`, has a newer format or exceeds a
            size limit; or if it refers to a function or a type that `like` does not supply.
        OSError: If the file cannot be opened.

    Example:
        >>> import pathlib, tempfile
        >>> import jaxlds as jl
        >>> def build(params):
        ...     dynamics = jl.Linear([[1.0]], [params["q"]])
        ...     return jl.LDS(jl.Diffuse(), dynamics, jl.Linear([[1.0]], [1.0]))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "model.npz")
        ...     jl.save(path, jl.Parametric(build, {"q": 0.25}))
        ...     model = jl.load(path, like=jl.Parametric(build, {"q": 1.0}))
        >>> float(model.params["q"])
        0.25
    """
    with open(path, "rb") as file:
        try:
            entries = np.lib.npyio.NpzFile(file, allow_pickle=False)
            assert entries.zip is not None
            _check_declared_sizes(entries.zip, os.fstat(file.fileno()).st_size)
            if damaged_name := entries.zip.testzip():
                raise ValueError(f"{damaged_name} fails its checksum")
            if (version := int(entries["format"])) in _READABLE_VERSIONS:
                tree = json.loads(entries["model"].item())
                model = file_format.deserialize(tree, dict(entries), like)
        except file_format.TemplateError as error:
            raise ValueError(f"Cannot load {path}: {error}") from None
        except _CORRUPTION_ERRORS as error:
            raise ValueError(
                f"{path} is truncated or damaged, or not from save: {error}"
            ) from error
    if version not in _READABLE_VERSIONS:
        advice = "Upgrade jaxlds" if version > FORMAT_VERSION else "It is not from save"
        raise ValueError(
            f"{path} has format {version}, and this jaxlds reads 1 to {FORMAT_VERSION}. {advice}"
        )
    if not isinstance(model, Model):
        raise ValueError(f"{path} holds no model")
    model.sizes()
    return model


def _check_declared_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    """Check the sizes in the zip and array headers, before any array is allocated."""
    size = sum(entry.file_size for entry in archive.infolist())
    if size > limits.MAX_COMPRESSION_RATIO * max(file_size, 2**20):
        raise ValueError(
            f"its {file_size:,} bytes claim to hold {size:,}; the limit is a compression ratio of "
            f"{limits.MAX_COMPRESSION_RATIO} (docs/scaling.md, Limits)"
        )
    limits.check_memory("The saved model", size, "Load it on a larger machine")
    for entry in archive.infolist():
        with archive.open(entry) as stream:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            shape, _, dtype = (
                np.lib.format.read_array_header_1_0(stream)
                if is_first_version
                else np.lib.format.read_array_header_2_0(stream)
            )
        if math.prod(shape) * max(dtype.itemsize, 1) > entry.file_size:
            raise ValueError(
                f"{entry.filename} claims the shape {shape}; the limit is the {entry.file_size:,} "
                "bytes that it holds (docs/scaling.md, Limits)"
            )
