"""Print what is being compiled, if stderr is a terminal and the wait exceeds a second."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 0.2  # Compilations at most this far apart count as one wait.
_wait = {"start": 0.0, "end": -float("inf")}


@contextlib.contextmanager
def announce_compilation(subject: str) -> Iterator[None]:
    """Show a notice that names `subject` while the block runs, after `QUIET_SECONDS`."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and sys.stderr is not None and sys.stderr.isatty()):
        yield
        return
    if (now := time.monotonic()) - _wait["end"] > _MAX_PAUSE_SECONDS:
        _wait["start"] = now
    text, has_ended = f"jaxlds is compiling {subject}...", threading.Event()

    def show_and_erase() -> None:
        if not has_ended.wait(max(0, _wait["start"] + QUIET_SECONDS - now)):
            print(text, end="\r", file=sys.stderr, flush=True)
            has_ended.wait()
            print(" " * len(text), end="\r", file=sys.stderr, flush=True)

    (thread := threading.Thread(target=show_and_erase, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        _wait["end"] = time.monotonic()
