"""One sequence and its model, as the flat arrays that the Kalman kernels read."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxlds import backend
from jaxlds.inference.kalman.boundary import SegmentBoundary
from jaxlds.inference.kalman.priors import DiffusePrior, StreamPrior
from jaxlds.linalg import summation
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.blocks import PerStep
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.parametric import KnownStructure
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, IntScalar, PyTree

Fields: TypeAlias = dict[str, Array]  # By path.
FactoredFields: TypeAlias = dict[str, Any]  # Like `Fields`, with each covariance a `FactoredCov`.
Output = TypeVar("Output")  # Of a kernel.

WEIGHT_PATHS = ("dynamics.weights", "emission.weights")
EMISSION_PATHS = ("emission.weights", "emission.bias", "emission.cov")

# The sequential form is the faster one up to this many multiplications in a step, or, for a model
# that `has_unit_diffuse_weights`, up to this many states.
_MAX_SEQUENTIAL_COST = 1100
_MAX_SEQUENTIAL_SPARSE_STATES = 16
_MIN_LOADING = 0.01  # Of a diffuse state, for the exact diffuse recursion to be accurate.


def align_rows(block: str, values: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """Convert per-step `values` of a block from a model's convention to that of a `System`.

    In a model, row t of the dynamics leads into state t; here it leads out of state t. So the rows
    of the dynamics move up by one, and the last is zero.
    """
    if block != "dynamics":
        return values
    return jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])


def affects_covariances(path: str) -> bool:
    """Return whether the state covariances depend on a field. The others affect only the means."""
    return parse_path(path).name in ("weights", "cov", "observed_mask", "has_later_data")


@functools.lru_cache(maxsize=256)
def _may_have_small_loadings(structure: KnownStructure) -> bool:
    patterns, states = dict(structure.patterns), list(structure.diffuse_states)
    if not states or any(path not in patterns for path in WEIGHT_PATHS):
        return bool(states)
    # A free entry of a pattern is None, which becomes NaN.
    transition, emission = (np.array(patterns[path], float)[:, states] for path in WEIGHT_PATHS)
    values = np.concatenate([transition, emission])
    if np.isnan(values).any() or (values == values.round()).all():
        return bool(np.isnan(values).any())
    # Each step observes one more direction of the states, with a loading that is a pivot of the
    # observability matrix. Low-frequency harmonics make it very small.
    observability = [emission]
    for _ in states[1:]:
        observability.append(observability[-1] @ transition[states])
    pivots = np.diagonal(np.linalg.qr(np.concatenate(observability).T).R)
    return bool(abs(pivots).min() < _MIN_LOADING)


class UpdateForm(enum.Enum):
    """The arithmetic of a filter step. See `update`."""

    SEQUENTIAL = enum.auto()  # Givens rotations, for small or sparse models.
    JOINT = enum.auto()  # Matrix products. Covariances in a steady state are not recomputed.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """Static choices of how a kernel runs. None of them changes its results beyond rounding."""

    parallel: bool | None = None  # As in `Kalman`.
    may_share_covariance: bool = True  # False if the sequences are known to miss different values.
    form: UpdateForm | None = None  # By default, it is chosen from the sizes.
    # Whether all sequences of the batch have the same missing values, weights and covariances.
    shares_covariance: bool = False
    segment_length: int | None = None  # Steps between the checkpoints of a backward pass.


class System(NamedTuple):
    """A linear dynamical system and one sequence, with the inputs folded into the biases."""

    fixed: Fields
    varying: Fields  # T rows each, "y" among them. Row t of the dynamics leads out of state t.
    structure: KnownStructure
    plan: Plan = Plan()
    boundary: SegmentBoundary | None = None  # If this is one segment of a longer sequence.
    diffuse_prior: DiffusePrior | None = None  # Replaces the covariance of the diffuse states.
    stream: StreamPrior | None = None  # Replaces the initial state, if the data continue a stream.

    @staticmethod
    def from_model(
        model: FlatModel,
        y: Float[Array, "T m"],
        inputs: Float[Array, "T k"] | None,
        plan: Plan | None = None,
    ) -> "System":
        """Create the system of `model` for the observations `y`, in which NaN is missing."""
        fixed: Fields = {}
        varying: Fields = {"y": y}
        for path, value in model.fields.items():
            if isinstance(value, PerStep):
                varying[path] = align_rows(parse_path(path).block, value.values)
            else:
                fixed[path] = value
        if model.structure.regressors:
            assert inputs is not None
            states, columns = np.array(model.structure.regressors).T
            weights = jnp.repeat(fixed.pop("emission.weights")[None], len(y), 0)
            varying["emission.weights"] = weights.at[:, :, states].set(inputs[:, None, columns])
        for block, size in (("dynamics", len(fixed["initial.mean"])), ("emission", y.shape[1])):
            bias_path, weights_path = f"{block}.bias", f"{block}.input_weights"
            if bias_path not in varying:
                fixed.setdefault(bias_path, jnp.zeros(size, y.dtype))
            if inputs is not None and (weights_path in fixed or weights_path in varying):
                weights = pop_rows(fixed, varying, weights_path)
                input_terms = (weights * align_rows(block, inputs)[:, None]).sum(2)
                varying[bias_path] = pop_rows(fixed, varying, bias_path) + input_terms
        return System(fixed, varying, model.structure, plan or Plan())

    @property
    def dtype(self) -> np.dtype:
        return self.varying["y"].dtype

    @property
    def length(self) -> int:
        """The number of steps, T."""
        return len(self.varying["y"])

    @property
    def state_count(self) -> int:
        return len(self.fixed["initial.mean"])

    @property
    def channel_count(self) -> int:
        return self.varying["y"].shape[1]

    @property
    def tolerances(self) -> Tolerances:
        is_diffuse = bool(self.structure.diffuse_states)
        return Tolerances.from_dtype(self.dtype, is_diffuse, self.has_unit_diffuse_weights)

    @property
    def has_unit_diffuse_weights(self) -> bool:
        """Whether there is one channel, all states are diffuse, and all weights are -1, 0 or 1.

        Then the states have one unit, no finite variance is vague, and no gain is large.
        """
        patterns = dict(self.structure.patterns)
        weights = [np.array(patterns.get(path), object) for path in WEIGHT_PATHS]
        entries = {entry for matrix in weights for entry in np.ravel(matrix)}
        is_all_diffuse = len(self.structure.diffuse_states) == self.state_count
        return self.channel_count == 1 and is_all_diffuse and entries <= {-1, 0, 1}

    @property
    def needs_float64(self) -> bool:
        """Whether kernels must compute in float64 even if the operands are float32.

        The first observations may barely distinguish several diffuse states, as with a trend and
        low-frequency harmonics. Each such state multiplies the rounding error.
        """
        return len(self.structure.diffuse_states) > 2 and not self.has_unit_diffuse_weights

    @property
    def may_have_small_loadings(self) -> bool:
        """Whether the structure allows a diffuse state to have a very small nonzero loading."""
        return _may_have_small_loadings(self.structure)

    @property
    def needs_augmentation(self) -> bool:
        """Whether such a loading may be followed by a large one. See `augmentation`."""
        has_constant_weights = not any(parse_path(path).name == "weights" for path in self.varying)
        is_scalar = self.state_count == self.channel_count == 1
        has_one_loading = is_scalar and has_constant_weights and self.stream is None
        return self.may_have_small_loadings and not has_one_loading

    @property
    def is_wide(self) -> bool:
        """Whether the channels are independent and far outnumber the states."""
        has_many_channels = self.channel_count > 2 * self.state_count + 8
        is_diagonal = self.is_diagonal("emission.cov")
        return has_many_channels and is_diagonal and self.estimate_step_cost() > 260

    def estimate_step_cost(self) -> float:
        """Estimate the number of multiplications in a step of the sequential form."""
        n, m = self.state_count, self.channel_count
        decorrelation_cost = 0 if self.is_diagonal("emission.cov") else m / 2
        return n * n * (n + 2) + m * (n + 1) * (n + 2 + decorrelation_cost)

    def choose_form(self) -> UpdateForm:
        """Return the plan's form of the update, or else the faster one for these sizes."""
        if self.plan.form is not None:
            return self.plan.form
        is_sparse = (
            self.has_unit_diffuse_weights and self.state_count <= _MAX_SEQUENTIAL_SPARSE_STATES
        )
        is_small = self.estimate_step_cost() <= _MAX_SEQUENTIAL_COST
        return UpdateForm.SEQUENTIAL if is_sparse or self.is_wide or is_small else UpdateForm.JOINT

    def assume_structure(self, fields: FactoredFields) -> FactoredFields:
        """Replace the entries of one step's `fields` that the structure fixes by constants."""
        fields = dict(fields)
        for path, pattern in self.structure.patterns:
            if path in fields:
                known = np.array(pattern, fields[path].dtype)  # None becomes NaN.
                fields[path] = jnp.where(np.isnan(known), fields[path], np.nan_to_num(known))
        return fields

    def run(self, kernel: Callable[..., Output], /, *args: PyTree, **options: object) -> Output:
        """Call `kernel(self, *args, **options)`, compiled for the batch of any enclosing `vmap`."""
        widen = self.needs_float64 and self.dtype == np.float32
        return backend.compile_batch(kernel, widen=widen)(self, *args, **options)

    def split_precision(self, values: Float[Array, "*shape"]) -> Float[Array, "2 *shape"]:
        """Split `values` into a high and a low part, whose sum survives rounding to float32."""
        if not self.needs_float64:
            return jnp.stack([values, jnp.zeros_like(values)])
        high = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=23)
        return jnp.stack([high, values - high])

    def pad(self, length: int) -> "System":
        """Append steps with missing observations, up to `length` steps."""

        def pad_rows(path: str, rows: Array) -> Array:
            widths = [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1)
            return jnp.pad(rows, widths, constant_values=jnp.nan if path == "y" else 0)

        if length == self.length:
            return self
        varying = {path: pad_rows(path, rows) for path, rows in self.varying.items()}
        return self._replace(varying=varying)

    def get_rows(self, path: str) -> Array:
        """Return a field with a leading axis of time, which has length 1 if the field is fixed."""
        return self.fixed[path][None] if path in self.fixed else self.varying[path]

    def is_diagonal(self, path: str) -> bool:
        """Return whether the covariance at `path` is stored as a vector of variances."""
        return self.fixed[path].ndim == 1 if path in self.fixed else self.varying[path].ndim == 2

    def get_observed_mask(self) -> Bool[Array, "T m"]:
        """Return where `y` is observed. A batch that shares covariances supplies one such mask."""
        mask = self.varying.get("observed_mask")
        return ~jnp.isnan(self.varying["y"]) if mask is None else mask

    def count_observed_length(self) -> IntScalar:
        """Count the steps up to and including the last observation."""
        return summation.count_observed_length(self.get_observed_mask())

    def find_later_data(self, observed_length: IntScalar) -> Bool[Array, " T"]:
        """Return for each step whether a later step is within `observed_length`."""
        return jnp.arange(1, self.length + 1, dtype=jnp.int32) < observed_length


def pop_rows(fixed: Fields, varying: Fields, path: str) -> Array:
    """Remove a field from whichever dictionary has it, and return it as `System.get_rows` does."""
    return fixed.pop(path)[None] if path in fixed else varying.pop(path)
