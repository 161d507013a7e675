"""Validate and standardise the data for an estimator, and convert estimates back to data units."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxlds.api import arrays, limits, validation
from jaxlds.api.arrays import Inputs, Observations
from jaxlds.inference.problem import is_traced
from jaxlds.models.model import ModelType
from jaxlds.typing import HostArray


class StandardizedColumns(NamedTuple):
    """Columns with mean 0 and variance 1 over their observed values, and 0 where missing."""

    values: Float[HostArray, "N T columns"]
    observed_mask: Bool[HostArray, "N T columns"]
    mean: Float[HostArray, "columns"]
    scale: Float[HostArray, "columns"]


class StandardizedData(NamedTuple):
    """Observations and inputs, standardised as in `StandardizedColumns`. Without inputs, k is 0."""

    y: Float[HostArray, "N T m"]
    observed_mask: Bool[HostArray, "N T m"]
    mean: Float[HostArray, "m"]
    scale: Float[HostArray, "m"]
    inputs: Float[HostArray, "N T k"]
    input_mean: Float[HostArray, "k"]
    input_scale: Float[HostArray, "k"]

    @property
    def observed_steps(self) -> Bool[HostArray, "N T"]:
        """A mask of the steps at which at least one channel is observed."""
        return np.asarray(self.observed_mask.any(axis=-1))

    def can_learn_initial_state(self, state_count: int) -> bool:
        """Return whether there are enough sequences to estimate a free Gaussian initial state.

        With fewer, its covariance could collapse to fit their first observations exactly.
        """
        return bool(np.count_nonzero(self.observed_steps.sum(1)) >= 3 * (state_count + 1))

    def restore_observations(self) -> Float[HostArray, "N T m"]:
        """Return the observations in their original units, with NaN for missing values."""
        return np.where(self.observed_mask, self.y * self.scale + self.mean, np.nan)

    def restore_inputs(self) -> Float[HostArray, "N T k"] | None:
        """Return the inputs in their original units, or None if there are none."""
        return self.inputs * self.input_scale + self.input_mean if self.inputs.size else None

    def restore_noise_units(
        self, cov: Float[HostArray, "K m m"], diagonal: bool
    ) -> Float[HostArray, "K m m"] | Float[HostArray, "K m"]:
        """Convert emission covariances to the original units, and to variances if `diagonal`."""
        cov = cov * self.scale * self.scale[:, None]
        return np.diagonal(cov, 0, -2, -1) if diagonal else cov

    def restore_input_units(
        self, input_weights: Float[HostArray, "K rows k"], bias: Float[HostArray, "K rows"]
    ) -> tuple[Float[HostArray, "K rows"], Float[HostArray, "K rows k"] | None]:
        """Return the bias and the input weights, if any, for inputs in their original units."""
        input_weights = input_weights / self.input_scale
        return bias - input_weights @ self.input_mean, input_weights if input_weights.size else None


def standardize_columns(values: Float[HostArray, "N T columns"]) -> StandardizedColumns:
    """Standardise each column, ignoring NaN. A constant column's scale is its magnitude, or 1."""
    observed_mask = ~np.isnan(values)
    count = np.maximum(observed_mask.sum((0, 1)), 1)
    mean = np.nansum(values, (0, 1)) / count
    deviations = np.where(observed_mask, values - mean, 0)
    scale = np.sqrt((deviations**2).sum((0, 1)) / count)
    scale = np.where(scale > 1e-12 * abs(mean), scale, np.where(mean == 0, 1, abs(mean)))
    return StandardizedColumns(deviations / scale, observed_mask, mean, scale)


def _standardize_data(
    y: Float[HostArray, "N T m"], u: Float[HostArray, "N T k"]
) -> StandardizedData:
    inputs = standardize_columns(u)
    return StandardizedData(*standardize_columns(y), inputs.values, inputs.mean, inputs.scale)


def _read_inputs(
    inputs: Inputs | None, sequence_count: int, length: int
) -> Float[HostArray, "N T k"]:
    if inputs is None:
        return np.zeros((sequence_count, length, 0))
    u = np.asarray(arrays.read_data(inputs, name="inputs"), float)
    if u.shape[-2] != length or u.shape[:-2] not in ((), (sequence_count,)):
        raise ValueError(
            f"inputs has shape {u.shape}; expected a row for each step of y, "
            f"{(sequence_count, length)}"
        )
    return np.broadcast_to(u, (sequence_count, length, u.shape[-1]))


def estimate_from_data(
    estimate: Callable[[StandardizedData], ModelType],
    y: Observations,
    inputs: Inputs | None,
    each: bool,
    feature_count: int,
) -> ModelType:
    """Run an estimator in float64 on the standardised data, and cast its model to their dtype.

    Args:
        estimate: The estimator. It returns a model in the original units of the data.
        y: The user's observations.
        inputs: The user's inputs.
        each: Whether to stack one model per sequence, instead of estimating one from all.
        feature_count: A lower bound on the number of values, such as states or lags, that
            `estimate` derives for each step. It enters the memory check.
    """
    if is_traced((y, inputs)):
        raise TypeError(
            "y or inputs is traced, but initial parameters need concrete data; "
            "estimate them outside jit and vmap"
        )
    batch = np.asarray(arrays.read_data(y))
    validation.check_data(batch, None)
    if each and batch.ndim < 3:
        raise ValueError(
            f"each=True got one sequence, of shape {batch.shape}; expected a batch or a list"
        )
    dtype, batch = batch.dtype, batch.reshape(-1, *batch.shape[-2:]).astype(float)
    sequence_count, length, channel_count = batch.shape
    u = _read_inputs(inputs, sequence_count, length)
    column_count = feature_count + channel_count + u.shape[-1]
    row_count = length * (1 if each else sequence_count)
    limits.check_memory(
        f"Initialisation from {row_count:,} steps of {channel_count:,} channels",
        # Three float64 copies of the design matrix and of its Gram matrix.
        8 * 3 * column_count * (row_count + column_count),
        "Pass a subset of the data, with time on the second-last axis, or ask for a smaller model",
    )
    # Inputs may be NaN at steps without an observation, such as padding.
    validation.check_data(batch, np.where(np.isnan(batch).all(-1, keepdims=True), 0, u))

    def estimate_model(y: HostArray, u: HostArray) -> ModelType:
        return jax.tree.map(lambda leaf: leaf.astype(dtype), estimate(_standardize_data(y, u)))

    if not each:
        return estimate_model(batch, u)
    models = map(estimate_model, batch[:, None], u[:, None])
    return jax.tree.map(lambda *leaves: np.stack(leaves), *models)
