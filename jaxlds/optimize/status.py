"""The status codes that say why a fit stopped."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxlds.typing import Array, HostArray

RUNNING = -1  # The status code of a run that has not ended. It never appears in a `Fit`.


class Status(enum.IntEnum):
    """Why a fit stopped. Compare a member with `Fit.status`.

    After `NO_DATA`, `FAILED` or `UNDETERMINED`, the free parameters of the model are NaN.

    Attributes:
        CONVERGED: The predicted improvement is at most `tol` nats, or rounding error stopped the
            progress with at most 0.001 nats predicted.
        MAX_STEPS: The fit took `max_steps` steps without converging.
        STALLED: The objective stopped increasing before it reached a maximum.
        DEGENERATE: A channel is predicted exactly, so its noise variance is at its lower bound.
        NO_DATA: All observations are missing.
        FAILED: The likelihood or a parameter left the range of the dtype.
        UNDETERMINED: There are no more observed values than diffuse states.
        EMPTY_REGIME: A regime or mixture component has fewer than 0.01 expected time steps.
        INTERRUPTED: The fit had not ended when it was interrupted.

    Example:
        >>> import jaxlds as jl
        >>> print(jl.Status(1), int(jl.Status.CONVERGED))
        MAX_STEPS 0
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    DEGENERATE = 3
    NO_DATA = 4
    FAILED = 5
    UNDETERMINED = 6
    EMPTY_REGIME = 7
    INTERRUPTED = 8

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


def has_no_estimates(
    status: Int[Array, "*batch"] | Int[HostArray, "*batch"],
) -> Bool[Array, "*batch"] | bool:
    """Return whether a fit with this status code has NaN in its free parameters."""
    return (status == Status.NO_DATA) | (status == Status.FAILED) | (status == Status.UNDETERMINED)


def has_regular_estimates(status: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
    """Return whether a run with this status code has estimates that are not degenerate."""
    return (status <= Status.STALLED) | (status == Status.EMPTY_REGIME)


class StatusArray(np.ndarray):
    """An array of integer `Status` codes that print by name."""

    def __str__(self) -> str:
        return np.array2string(np.asarray(self), formatter={"int": lambda x: Status(int(x)).name})

    __repr__ = __str__

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    # The overloaded signatures of `np.ndarray` require `Any` in the next two methods.
    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        return result if isinstance(result, np.ndarray) else Status(result)

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> Any:
        """Return a plain array: the result of arithmetic or of a comparison is not a status."""
        return np.asarray(array)
