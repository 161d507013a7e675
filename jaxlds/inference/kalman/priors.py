"""The distributions that may replace a model's initial state in a `System`.

A kernel that computes in float64 from float32 operands returns only float32. So an array marked
*split* has a leading axis of length 2, whose sum is the value: see `System.split_precision`.
"""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Float

from jaxlds.inference.kalman import update
from jaxlds.inference.kalman.update import GaussianState
from jaxlds.linalg.ud_factor import UDFactor
from jaxlds.typing import Array, Scalar


class DiffusePrior(NamedTuple):
    """The covariance of the diffuse states, from `augmentation.replace_prior`."""

    unit_upper: Float[Array, "2 d d"]  # Split.
    # Signed square roots of the components' variances. A negative one remains diffuse.
    deviations: Float[Array, " d"]


class Augmentation(NamedTuple):
    """The dependence of a filter on the unknown vector `delta`. See `augmentation`."""

    response: Float[Array, "d n"]  # The state's mean is `base + delta @ response`.
    # Of size d + 1. The deviance of the data is `sum(diagonal * (unit_upper @ (delta, -1)) ** 2)`.
    evidence: UDFactor


class StreamPrior(NamedTuple):
    """The filtered state at the end of a stream's earlier data."""

    state: GaussianState  # Split.
    augmentation: Augmentation | None = None  # Split. If it is given, `state` is the base filter's.
    observation_count: Scalar | None = None  # At most the number of diffuse states; None if none.

    def to_dict(self) -> dict[str, Array]:
        """Convert to the entries of a `Stream`'s memory."""
        entries = update.to_stream_fields(self.state)
        if self.augmentation is not None:
            response, evidence = self.augmentation
            entries["after.response"] = response
            entries["after.evidence_upper"], entries["after.evidence_diagonal"] = evidence
        if self.observation_count is not None:
            entries["after.observation_count"] = self.observation_count
        return entries

    @staticmethod
    def from_dict(entries: dict[str, Array]) -> "StreamPrior":
        """Invert `to_dict`."""
        augmentation = None
        if "after.response" in entries:
            evidence = UDFactor(entries["after.evidence_upper"], entries["after.evidence_diagonal"])
            augmentation = Augmentation(entries["after.response"], evidence)
        state = update.from_stream_fields(entries)
        return StreamPrior(state, augmentation, entries.get("after.observation_count"))
