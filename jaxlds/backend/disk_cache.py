"""A directory of compiled code that outlives the process.

Entries are executable code, so an entry is read only if this user owns it and no other user can
write it. Any failure is a cache miss.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pathlib
import sys
import tempfile

import jax
import jaxlib
import numpy as np

ENVIRONMENT_VARIABLE = "JAXLDS_CACHE_DIR"
MAX_BYTES = 2**28
_SUFFIX = ".jaxlds"  # The directory may hold other files, which are never touched.
_DIGEST_BYTES = hashlib.sha256().digest_size


def get_directory() -> pathlib.Path | None:
    """Return the cache directory, or None if the cache is disabled."""
    name = os.environ.get(ENVIRONMENT_VARIABLE)
    if name == "off" or os.name != "posix":
        return None
    import platformdirs

    return pathlib.Path(name).expanduser() if name else platformdirs.user_cache_path("jaxlds")


@functools.cache
def _describe_installation() -> str:
    """Describe the library's source, the versions of its compilers, and the processor."""
    import llvmlite.binding as llvm  # Loading LLVM would slow down `import jaxlds`.

    source, package = hashlib.sha256(), pathlib.Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py*")):
        if "__pycache__" not in path.parts:
            source.update(path.read_bytes())
    versions = (
        sys.version,
        jax.__version__,
        jaxlib.__version__,
        np.__version__,
        llvm.llvm_version_info,
    )
    host = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    return repr((source.hexdigest(), versions, host))


def _locate_entry(key: str) -> pathlib.Path | None:
    if (directory := get_directory()) is None:
        return None
    name = hashlib.sha256((_describe_installation() + key).encode()).hexdigest()
    return directory / (name + _SUFFIX)


def _compute_digest(path: pathlib.Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def read_entry(key: str) -> bytes | None:
    """Return the content stored under `key`, or None if it is missing, unsafe or corrupt."""
    if (path := _locate_entry(key)) is None:
        return None
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            digest, content = file.read(_DIGEST_BYTES), file.read(MAX_BYTES)
    except OSError:
        return None
    with contextlib.suppress(OSError):  # The time of the last use orders evictions.
        os.utime(path)
    return content if digest == _compute_digest(path, content) else None


def write_entries(entries: dict[str, bytes]) -> None:
    """Write each entry atomically, and then evict the least recently used entries."""
    if (directory := get_directory()) is None:
        return
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        for key, content in entries.items():
            path = _locate_entry(key)
            assert path is not None
            descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=directory)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_compute_digest(path, content) + content)
                os.replace(temporary, path)
            finally:
                pathlib.Path(temporary).unlink(missing_ok=True)
        _evict_entries(directory)
    except OSError as error:
        logging.getLogger("jaxlds").info("Compiled code was not stored: %s", error)


def _evict_entries(directory: pathlib.Path) -> None:
    entries, total = [], 0
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MAX_BYTES:
            pathlib.Path(path).unlink(missing_ok=True)
