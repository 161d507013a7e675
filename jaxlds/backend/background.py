"""Threads for LLVM and XLA, which compile without the GIL while the caller continues to trace."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from jaxlds.backend.targets import count_cores

Result = TypeVar("Result")


class Worker:
    """Runs functions in the order of their submission; on a single core, in the caller's thread."""

    def __init__(self, name: str):
        self._executor = ThreadPoolExecutor(1, name)

    def submit(self, function: Callable[..., Result], *args: object) -> Future[Result]:
        """Schedule `function(*args)`, and return the future of its result."""
        if count_cores() > 1:
            try:
                return self._executor.submit(function, *args)
            except RuntimeError:  # The main thread has ended, and with it all executors.
                self._executor.shutdown()
        return create_finished_future(function(*args))


def create_finished_future(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future


LLVM_WORKER = Worker("jaxlds_llvm")
