"""The limits on the size of a request, which docs/scaling.md lists, and the available memory."""

import functools
from pathlib import Path, PurePosixPath

import psutil

MAX_STATES = 2048  # In a model that is built from a count, not from the user's matrices.
MAX_REGRESSORS = 100_000
MAX_REGIMES = 1024
MAX_CATEGORIES = 16_384
MAX_HORIZON = 10**8
MAX_SEQUENCE_LENGTH = 2 * 10**9  # Step counters are int32.
MAX_PARTICLES = 10**8
MAX_RESTARTS = 10_000
MAX_FIT_STEPS = 10**9
MAX_COMPRESSION_RATIO = 100

_REFERENCE = "docs/scaling.md, Limits"


def check_limit(
    name: str, value: int, limit: int, advice: str = "", error: type[Exception] = ValueError
) -> None:
    """Raise `error` if `value` exceeds `limit`."""
    if value > limit:
        raise error(f"{name} is {value:,}; the limit is {limit:,} ({_REFERENCE}). {advice}".strip())


def read_cgroup_limit(membership_file: Path, mount_directory: Path) -> int | None:
    """Read the lowest memory limit in bytes of this process's cgroup, v1 or v2, and its parents."""
    try:
        lines = membership_file.read_text().splitlines()
    except OSError:
        return None
    limits = []
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container may see its own cgroup as the root of the mount, under the host's path.
        cgroup = PurePosixPath(path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            try:
                limits.append(
                    int((mount_directory / controllers / directory / file_name).read_text())
                )
            except (OSError, ValueError):  # No such cgroup here, or "max".
                continue
    return min(limits, default=None)


@functools.cache
def get_host_memory() -> int:
    """Get the machine's memory in bytes, or its container's limit if that is lower."""
    total: int = psutil.virtual_memory().total
    return min(total, read_cgroup_limit(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")) or total)


def check_memory(subject: str, size: float, advice: str, capacity: int | None = None) -> None:
    """Raise if `size` bytes exceed `capacity`, which by default is the host's memory."""
    if size > (capacity := capacity or get_host_memory()):
        raise MemoryError(
            f"{subject} needs {size / 1e9:,.1f} GB; the limit is the {capacity / 1e9:,.1f} GB of "
            f"memory ({_REFERENCE}). {advice}"
        )
