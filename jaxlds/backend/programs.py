"""`jax.jit` for the library's entry points, with programs that later processes reuse.

An eager call is looked up by its signature, first in memory and then on disk, so a hit traces
nothing. If the signature has a function of the user's, the key on disk is the lowered program.
"""

import collections
import functools
import hashlib
import logging
import os
import pickle
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import jax
from jax import Array
from jax.core import ShapedArray
from jax.experimental import serialize_executable
from jax.stages import Compiled
from jax.typing import ArrayLike

from jaxlds.backend import background, compat, disk_cache, fingerprint, notice, targets, tracing
from jaxlds.backend.jax_types import TreeDef
from jaxlds.backend.tracing import Result
from jaxlds.typing import PyTree

MAX_PROGRAMS = 128  # Each loaded program uses up to 250 of Linux's 65,530 memory maps.
_logger = logging.getLogger("jaxlds")


_Result_co = TypeVar("_Result_co", covariant=True)


@runtime_checkable
class JittedFunction(Protocol[_Result_co]):
    """The function or method that `jit` returns.

    The parameter types are not preserved, because a NumPy array may replace any `jax.Array`.
    """

    def __call__(self, *args: PyTree) -> _Result_co: ...

    def prepare(self, *args: PyTree) -> _Result_co | None:
        """Start compiling in the background for `args`, whose leaves may be shapes.

        Returns:
            The result with shapes as leaves, or None if `can_use_programs(args)` is false.
        """


class _Program(NamedTuple):
    executable: Future[Compiled]  # Maps the leaves of the arguments to those of the results.
    result_tree: TreeDef
    result_shapes: list[jax.ShapeDtypeStruct]
    kernels: Future[None]  # Done once LLVM has compiled them.


_programs: collections.OrderedDict[Hashable, _Program] = collections.OrderedDict()
_lock = threading.Lock()
_compiler, _writer = background.Worker("jaxlds_xla"), background.Worker("jaxlds_disk")


def can_use_programs(tree: PyTree) -> bool:
    """Whether a call on these arrays is eager, not being debugged, and on the default device."""
    config = compat.config
    is_debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    return (
        compat.HAS_JAX_INTERNALS
        and not (is_debugging or tracing.is_checking_leaks() or tracing.is_transformed())
        and jax.sharding.get_abstract_mesh().empty
        and not any(map(compat.is_traced_or_committed, jax.tree.leaves(tree)))
    )


def _load_executable(key: str) -> tuple[Compiled, Any] | None:
    """Load the executable for `key`, and the result tree if one was stored. None on a miss."""
    from jaxlds.backend import cpu_linker

    if (content := disk_cache.read_entry(key)) is None:
        return None
    serialized, objects, result_tree = pickle.loads(content)
    cpu_linker.import_kernels(objects)
    device = targets.get_default_device()
    options = {"backend": device.client, "execution_devices": [device]}
    return serialize_executable.deserialize_and_load(*serialized, **options), result_tree


def _store_executable(
    key: str, executable: Future[Compiled], text: str, result_tree: TreeDef | None
) -> None:
    """Store `executable` with the object code of the kernels that its StableHLO `text` calls."""
    from jaxlds.backend import cpu_linker

    try:
        names = dict.fromkeys(re.findall(rf"@({cpu_linker.KERNEL_PREFIX}[0-9a-f]+)\(", text))
        objects = cpu_linker.export_kernels(names)
        content = pickle.dumps(
            (serialize_executable.serialize(executable.result()), objects, result_tree)
        )
    except Exception as error:
        _logger.info("A program cannot be stored: %r", error)
    else:
        disk_cache.write_entries({key: content} | {x.name: x.content for x in objects})


def _create_program(
    function: Callable[..., PyTree],
    identity: Hashable,
    tree: TreeDef,
    avals: Sequence[ShapedArray],
    donated: Sequence[int],
) -> _Program:
    """Load a program from disk, or trace `function` and start compiling it.

    `function` takes the leaves of `tree`. `identity` holds its name and its static arguments.
    """
    should_store, key = disk_cache.get_directory() is not None, None
    arrays = [(x.shape, str(x.dtype), x.weak_type) for x in avals]
    context = f"{arrays}{fingerprint.describe_settings()}"
    try:
        key = fingerprint.describe_static((identity, tree)) + context
    except fingerprint.ExternalValueError:
        should_store &= not fingerprint.has_extension((identity, tree))
    if key and (entry := _load_executable(key)):
        compiled, result_tree = entry
        return _Program(
            background.create_finished_future(compiled),
            result_tree,
            compiled.out_info,
            background.create_finished_future(None),
        )

    result_trees = []

    def call_flat(*leaves: Array) -> list[Array]:
        results, result_tree = jax.tree.flatten(function(*leaves))
        result_trees.append(result_tree)
        return results

    call_flat.__name__ = function.__name__  # For JAX's logs and profiles.
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    with targets.pause_garbage_collection(), compat.limit_source_locations(0):
        traced = jax.jit(call_flat, donate_argnums=donated, keep_unused=True).trace(*shapes)
        with compat.limit_embedded_constants(2**62):  # The text then determines the program.
            lowered = traced.lower()
    kernels = background.LLVM_WORKER.submit(lambda: None)
    should_store = should_store and (bool(key) or not fingerprint.is_private(traced.jaxpr))
    text, stored_tree = lowered.as_text() if should_store else "", result_trees[0] if key else None
    if should_store and not key:
        key = hashlib.sha256(text.encode()).hexdigest() + f"{lowered.out_info}{context}"
        if entry := _load_executable(key):
            compiled, _ = entry
            executable = background.create_finished_future(compiled)
            return _Program(executable, result_trees[0], lowered.out_info, kernels)
    executable = _compiler.submit(lowered.compile)
    if should_store:
        _writer.submit(_store_executable, key, executable, text, stored_tree)
    return _Program(executable, result_trees[0], lowered.out_info, kernels)


def jit(
    function: Callable[..., Result],
    subject: str,
    static_argnums: Sequence[int] = (),
    donate_argnums: Sequence[int] = (),
) -> JittedFunction[Result]:
    """Compile a module-level function or a method with positional arguments, as `jax.jit` does.

    Args:
        function: The function to compile. Its qualified name identifies it in the disk cache.
        subject: The name in the compilation notice; a format string that receives the arguments.
        static_argnums: As in `jax.jit`.
        donate_argnums: As in `jax.jit`.

    Returns:
        The compiled function, whose `prepare` starts a compilation in the background.
    """
    jitted = jax.jit(function, static_argnums=static_argnums, donate_argnums=donate_argnums)
    name = f"{function.__module__}.{function.__qualname__}"

    def get_program(args: tuple[PyTree, ...]) -> tuple[_Program, list[ArrayLike], Hashable] | None:
        """Return the program, the leaves to pass to it and its key, or None to use `jax.jit`."""
        static = {i: args[i] for i in static_argnums}
        tree: TreeDef
        leaves, tree = jax.tree.flatten([None if i in static else x for i, x in enumerate(args)])
        if not can_use_programs(leaves):
            return None
        identity, avals = (name, *static.values()), tuple(map(jax.typeof, leaves))
        device = compat.config.jax_default_device
        settings = compat.get_trace_context(), device, os.environ.get(targets.ENVIRONMENT_VARIABLE)
        key = identity, tree, avals, settings
        with _lock:
            if (program := _programs.get(key)) is not None:
                _programs.move_to_end(key)
                return program, leaves, key

        @functools.wraps(function, ("__name__",), ())
        def call_on_leaves(*leaves: Array) -> Result:
            return function(*(static.get(i, x) for i, x in enumerate(tree.unflatten(leaves))))

        indices = tree.unflatten(range(len(leaves)))
        donated = jax.tree.leaves([indices[i] for i in donate_argnums])
        with notice.announce_compilation(subject.format(*args)):
            program = _create_program(call_on_leaves, identity, tree, avals, donated)
        with _lock:
            _programs[key] = program
            if len(_programs) > MAX_PROGRAMS:
                _programs.popitem(last=False)
        return program, leaves, key

    @functools.wraps(function)
    def call(*args: PyTree) -> Result:
        # A model's functions are part of any cache key, and they may close over tracers.
        if tracing.is_checking_leaks():
            return function(*args)
        if (entry := get_program(args)) is None:
            return jitted(*args)
        (executable, result_tree, _, kernels), leaves, key = entry
        if not (executable.done() and kernels.done()):  # Unlike XLA's, this wait is interruptible.
            with notice.announce_compilation(subject.format(*args)):
                futures.wait(list[Future[Any]]([executable, kernels]))
        if executable.exception() is not None:
            _programs.pop(key, None)
        return result_tree.unflatten(executable.result()(*leaves))

    def prepare(*args: PyTree) -> Result | None:
        if (entry := get_program(args)) is None:
            return None
        program, _, _ = entry
        return program.result_tree.unflatten(program.result_shapes)

    vars(call)["prepare"] = prepare
    return cast(JittedFunction[Result], call)


def clear_programs() -> None:
    """Remove all programs from memory. The disk cache is unchanged."""
    with _lock:
        _programs.clear()


def wait_until_stored() -> None:
    """Block until all pending writes to the disk cache have finished."""
    _writer.submit(lambda: None).result()
