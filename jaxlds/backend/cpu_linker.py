"""Compile LLVM modules for the host, load them into this process, and register kernels with XLA.

A kernel is registered at once and compiled in the background. All kernels share the handler of
`cpu_driver`, which waits for one only when XLA first runs it.
"""

import ctypes
import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from jaxlds.backend import background, codegen, cpu_driver, disk_cache

KERNEL_PREFIX = "jaxlds_kernel_"
_KEY_DIGITS = 15  # Hexadecimal, so that a key is a positive int64.


class ObjectCode(NamedTuple):
    name: str  # The name of the one function that it exports.
    content: bytes
    dependencies: tuple[str, ...]


# XLA cannot unregister a target, so loaded code is never freed.
_objects: dict[str, Future[ObjectCode]] = {}
_entries: dict[int, ctypes.Array[ctypes.c_int64]] = {}  # The handler's pairs (key, address).
_lock, _worker = threading.RLock(), background.LLVM_WORKER


def _create_machine(level: int) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=level, jit=True)


_get_machine = functools.cache(_create_machine)


@functools.cache
def _get_engine() -> llvm.ExecutionEngine:
    llvm.add_symbol(cpu_driver.FIND_KERNEL, ctypes.cast(_find_kernel, ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_machine(0))


def get_key(name: str) -> int:
    """Return the integer by which the handler looks up the kernel `name`."""
    return int(name.removeprefix(KERNEL_PREFIX), 16)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)  # type: ignore[untyped-decorator]
def _find_kernel(key: int) -> int | None:
    try:
        wait_until_loaded([f"{KERNEL_PREFIX}{key:0{_KEY_DIGITS}x}"])
    except BaseException:  # Through ctypes, any exception would give an undefined result.
        logging.getLogger("jaxlds").exception("A kernel did not finish compiling")
        return None
    return ctypes.addressof(_entries[key])


def wait_until_loaded(names: Iterable[str]) -> list[ObjectCode]:
    return [_objects[name].result() for name in names]


def _load_object(code: ObjectCode) -> ObjectCode:
    with codegen.LLVM_LOCK:
        engine = _get_engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code.content))
        engine.finalize_object()
        address = engine.get_function_address(code.name)
    if code.name.startswith(KERNEL_PREFIX):
        key = get_key(code.name)
        _entries[key] = (ctypes.c_int64 * 2)(key, address)
    return code


def _compile_object(name: str, text: str, level: int, dependencies: tuple[str, ...]) -> ObjectCode:
    wait_until_loaded(dependencies)
    if (content := disk_cache.read_entry(name)) is None:
        with codegen.LLVM_LOCK:
            machine, module = _get_machine(level), llvm.parse_assembly(text)
            codegen.optimize_module(module, machine, level)
            content = machine.emit_object(module)
            module.close()
    return _load_object(ObjectCode(name, content, dependencies))


def define_function(name: str, build_module: Callable[[], ir.Module]) -> str:
    """Compile a function that kernels share, unless it exists."""
    with _lock:
        if name not in _objects:
            _objects[name] = _worker.submit(_compile_object, name, str(build_module()), 1, ())
    return name


@functools.cache
def _get_handler() -> object:
    wait_until_loaded([cpu_driver.HANDLER])
    with codegen.LLVM_LOCK:
        address = _get_engine().get_function_address(cpu_driver.HANDLER)
    return jax.ffi.pycapsule(ctypes.c_void_p(address))


def define_handler() -> str:
    return define_function(cpu_driver.HANDLER, cpu_driver.build_module)


def define_kernel(text: str, level: int, dependencies: Sequence[str]) -> str:
    """Start compiling the LLVM IR `text`, and return the name of its FFI target.

    The function in `text` must be named `KERNEL_PREFIX`. `level` is LLVM's optimisation level.
    """
    name = KERNEL_PREFIX + hashlib.sha256(f"{level}{text}".encode()).hexdigest()[:_KEY_DIGITS]
    with _lock:
        if name not in _objects:
            needed = (define_handler(), *dependencies)
            jax.ffi.register_ffi_target(name, _get_handler(), platform="cpu")
            text = text.replace(KERNEL_PREFIX, name)
            _objects[name] = _worker.submit(_compile_object, name, text, level, needed)
    return name


def export_kernels(names: Iterable[str]) -> list[ObjectCode]:
    """Return the object code of the kernels `names`, preceded by that of their dependencies."""
    kernels = wait_until_loaded(names)
    return wait_until_loaded(dict.fromkeys(x for y in kernels for x in y.dependencies)) + kernels


def import_kernels(objects: Iterable[ObjectCode]) -> None:
    """Load and register the result of `export_kernels` from another process."""
    with _lock:
        for code in objects:
            if code.name not in _objects:
                wait_until_loaded(code.dependencies)
                _objects[code.name] = background.create_finished_future(_load_object(code))
                if code.name.startswith(KERNEL_PREFIX):
                    jax.ffi.register_ffi_target(code.name, _get_handler(), platform="cpu")
