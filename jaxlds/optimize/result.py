"""The result of a fit, and the warning and error that report a fit that did not converge."""

from __future__ import annotations

import dataclasses
import pathlib
import traceback
import warnings
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlds import backend, printing
from jaxlds.models.model import Model
from jaxlds.optimize.objective import Prior
from jaxlds.optimize.status import Status, StatusArray
from jaxlds.typing import Array

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13.
    import typing_extensions

    ModelT_co = typing_extensions.TypeVar("ModelT_co", bound=Model, covariant=True, default=Model)
else:
    ModelT_co = TypeVar("ModelT_co", bound=Model, covariant=True)


class ConvergenceWarning(UserWarning):
    """The warning that an eager fit issues if any status is not `CONVERGED`.

    Example:
        >>> import warnings
        >>> import jaxlds as jl
        >>> with warnings.catch_warnings():  # Within this block, such a fit raises.
        ...     warnings.simplefilter("error", jl.ConvergenceWarning)
    """


# The predicate of the sentence that `Fit.check` reports for each status.
_STATUS_MESSAGES = {
    Status.MAX_STEPS: "reached max_steps. Increase max_steps, or fit again from .model.",
    Status.STALLED: "stopped improving before a maximum. Try float64, or other initial parameters.",
    Status.DEGENERATE: (
        "predicts a channel exactly, so its noise variance is near zero. "
        "Check y for a constant column."
    ),
    Status.NO_DATA: "has no observed value in y, so its estimates are NaN.",
    Status.FAILED: (
        "reached a likelihood or a parameter outside the range of its dtype, so its estimates are "
        "NaN. Check the initial parameters, and centre any inputs."
    ),
    Status.UNDETERMINED: (
        "has too few observations for its Diffuse initial state, so its estimates are NaN."
    ),
    Status.EMPTY_REGIME: (
        "leaves a regime or mixture component unused (see .occupancy). Try fewer of them."
    ),
    Status.INTERRUPTED: "was interrupted. Call Interrupted.resume(), or fit again from .model.",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fit(Generic[ModelT_co]):
    """The result of `fit` or `fit_each`. From `fit_each`, every array has a leading axis N.

    Attributes:
        model: The fitted model, of the type of the initial one. Its free parameters are NaN if the
            status is `NO_DATA`, `FAILED` or `UNDETERMINED`.
        log_likelihood: The log-likelihood of `model`, without the prior, `([N])`.
        history: The objective at the initial parameters and after each step,
            `([N,] max_steps + 1)`. The final value fills the remaining entries. To save memory, a
            very large batch keeps only the first steps and the final value.
        steps: The number of steps taken, `([N])`.
        status_code: The `Status` as a plain integer array, `([N])`.
        at_boundary: For each free path, a mask of the entries whose maximum is at zero or on a
            bound.
        occupancy: The expected number of observed time steps in each regime, with the regime axes
            of a result's `probs`. It is None for a model without regimes.
        prior: The `prior` argument of the fit.
        likelihood_kind: "exact", or the way in which the method approximates the likelihood.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> fixed = dict.fromkeys(["initial", "dynamics", "emission.weights"], jl.Fixed())
        >>> fit = jl.fit(model.constrain(fixed), np.array([2.0])).check()
        >>> print(fit.status, fit.converged, f"{fit.model.emission.cov.item():.1f}")
        CONVERGED True 3.0
        >>> fit.outcome()  # doctest: +ELLIPSIS
        'CONVERGED after ...'
    """

    model: ModelT_co
    log_likelihood: Float[Array, "*batch"]
    history: Float[Array, "*batch history"]
    steps: Int[Array, "*batch"]
    status_code: Int[Array, "*batch"]
    at_boundary: dict[str, Bool[Array, "..."]]
    occupancy: Float[Array, "..."] | None = None
    prior: Prior | None = dataclasses.field(default=None, metadata={"static": True}, repr=False)
    likelihood_kind: str = dataclasses.field(default="exact", metadata={"static": True})

    @property
    def status(self) -> StatusArray | Array:
        """The `Status` codes, `([N])`. They print by name unless they are traced."""
        code = self.status_code
        if printing.is_readable(code) and np.asarray(code).dtype.kind == "i":
            return np.asarray(code).view(StatusArray)
        return code

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether the status is `CONVERGED`, `([N])`."""
        if not backend.can_use_programs(self.status_code):
            return self.status_code == Status.CONVERGED
        # Comparing on the host avoids compiling a program.
        return jax.device_put(np.asarray(self.status_code) == Status.CONVERGED)

    def __repr__(self) -> str:
        if self.status_code is None or not isinstance(self.status, StatusArray):
            return f"Fit(model={self.model!r}, status={self.status_code!r})"
        kind = "" if self.likelihood_kind == "exact" else f" ({self.likelihood_kind})"
        lines = [
            self.outcome(),
            f"log-likelihood {printing.format_array(self.log_likelihood, 8)}{kind}",
        ]
        if paths := [path for path, mask in self.at_boundary.items() if np.asarray(mask).any()]:
            qualifier = " in some" if np.ndim(self.status) else ""
            lines.append(f"at a boundary{qualifier}: {', '.join(paths)}")
        return "\n".join([*lines, repr(self.model)])

    def outcome(self) -> str:
        """Summarise the status in one line.

        Returns:
            For example "CONVERGED after 7 steps", or for a batch "3 fits: 2 CONVERGED, 1 STALLED".
        """
        if not np.ndim(self.status):
            return f"{self.status} after {printing.format_count(int(self.steps), 'step')}"
        pairs = zip(*np.unique(self.status_code, return_counts=True), strict=True)
        counts = ", ".join(f"{count} {Status(code).name}" for code, count in pairs)
        return f"{np.size(self.status)} fits: {counts}"

    def check(self) -> Self:
        """Raise an error unless every fit has converged.

        Returns:
            This result, so that calls can be chained: `jl.fit(model, y).check().model`.

        Raises:
            RuntimeError: If any status is not `CONVERGED`. For each such status, the message gives
                the indices of the fits, the cause and what to change.
        """
        status, lines = np.asarray(self.status), []
        for code, message in _STATUS_MESSAGES.items():
            indices = np.flatnonzero(status == code)
            if indices.size:
                index_list = np.array2string(indices, separator=", ", threshold=10)
                batch_subject = f"{indices.size} of {status.size} fits {index_list}: each"
                subject = batch_subject if status.ndim else "the fit"
                lines.append(f"{code.name}: {subject} {message}")
        if lines:
            raise RuntimeError("\n".join(lines))
        return self


def warn_if_unconverged(fit: Fit[ModelT_co]) -> Fit[ModelT_co]:
    """Issue one `ConvergenceWarning` if any concrete status is not `CONVERGED`; return `fit`."""
    if isinstance(fit.status, StatusArray) and fit.status.any():
        package = pathlib.Path(__file__).parents[1]
        files = (pathlib.Path(frame.filename) for frame in reversed(traceback.extract_stack()))
        # Attribute the warning to the caller of this package's outermost frame.
        level = max((i for i, x in enumerate(files, 2) if x.is_relative_to(package)), default=1)
        message = f"Not converged. {fit.outcome()}. Call .check() on the result for details."
        warnings.warn(message, ConvergenceWarning, stacklevel=level)
    return fit
