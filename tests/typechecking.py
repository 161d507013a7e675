"""Check the package's annotations, shapes included, on every call that the tests make."""

from typing import Any, Self

import beartype
import jaxtyping

CHECKED_MODULES = """api diagnostics discretization inference initialization io linalg models
optimize plot printing results structural""".split()  # noqa: SIM905


def check_types(function):
    """The type checker for `jaxtyping.jaxtyped`, which passes two stubs of each function.

    The stub that returns `Any` runs before the call. It is skipped, so that invalid arguments get
    the library's own errors; the other stub checks the arguments with the result. Also skipped are
    constructors, which JAX calls with placeholder leaves, and closures, which would be decorated
    again on each call of their parent. beartype cannot resolve `Self` in a stub.
    """
    is_skipped = function.__name__ == "__init__" or "<locals>" in function.__qualname__
    if is_skipped or function.__annotations__.get("return", Any) in (Any, Self):
        return function
    return beartype.beartype(function, conf=beartype.BeartypeConf(is_pep484_tower=True))


def install_import_hook():
    modules = [f"jaxlds.{name}" for name in CHECKED_MODULES]
    jaxtyping.install_import_hook(modules, "typechecking.check_types")
