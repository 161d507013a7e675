"""One sequence and its model, as the flat dictionaries of arrays that each time step reads.

A field is in `Graph.fixed` if it is constant, and in `Graph.varying`, with a leading axis of T, if
it varies in time. The table gives the shapes at one step. An array's value axes come first and its
batch axes last, where they broadcast. V is R if the block varies by regime, and 1 otherwise.
`<block>` is "initial", "dynamics" or "emission", and r is its number of rows: n or m.

============================== ================== ================================================
Key                            Shape              Value
============================== ================== ================================================
From `Graph.from_model`
y                              (m, 1)             The observation. NaN marks a missing value.
chain.first                    (R,)               log p(s[0]). Unless `joint`, R is K here.
chain.next                     (R, R)             log p(s[t] = j | s[t-1] = i), at [i, j].
emission.mixing                (R,)               Unless `joint`: log p(component | chain regime).
emission.lags                  (lags * m, 1)      (y[t-1], ..., y[t-lags]), in an HMM with lags.
<block>.weights                (r, n, V)          In an HMM with lags, n is lags * m.
<block>.bias                   (r, V)             Also the `mean` of a `Gaussian` or `Mixture`.
<block>.cov                    (r, r, V), (r, V)  A covariance matrix, or variances.
<block>.input_weights          (r, k, V)          The coefficients of the inputs.
<block>.inputs                 (k, 1)             The inputs, if the block reads them.
<block>.params...              (..., V)           The operands of a user's function.
emission.<field>               (rows, ..., V)     Each field of an `Emission`.

From a stream, by `Graph.with_stream_state`, which may also replace chain.first
after.mean                     (n, V)             The mean of the last filtered state.
after.upper, after.weights     (n, n, V), (n, V)  The UD factor of its covariance.

From `densities.mask_missing` and `densities.add_fill_value`
observed_mask                  (m, 1)             1 where y is observed, 0 where it is missing.
fill_value                     (m, 1)             The value that replaces missing entries of y.

From `densities.add_noise_terms`, where cov = upper.T @ diag(deviations**2) @ upper
<block>.upper                  (r, r, V)          Only if cov is a matrix.
<block>.whitener               (r, r, V)          Likewise: the inverse of upper.T.
<block>.deviations             (r, V)             The standard deviations of the components.
<block>.scale                  (r, V)             1 / deviations, or 0 where a deviation is 0.
<block>.log_scale              (r, V)             log(scale), or 0 where a deviation is 0.

From `gaussian_ops.add_noise_factors`: the UD factor of a matrix cov, without derivatives
<block>.factor_upper           (r, r, V)          The unit upper triangular matrix.
<block>.factor_diagonal        (r, V)             The diagonal.

From `recursion`, in each step
has_later_data                 ()                 Whether any later step has an observation.
is_before_end                  ()                 Whether this or any later step has one.

From `probes.compute_expected_statistics`, for d regressors and G groups of channels
emission.probe.occupancy       (R,)               The probe for the expected regime counts.
<block>.probe.sums             (G, d, d, V)       The probe for the regressors' second moments.
<block>.probe.origin           (d, 1)             The point about which those are taken.
<block>.probe.covariance_sum   (n, n, V)          The probe for the sum of state covariances.

Read by `hmm.forward_backward`, which adds the last two
log_densities                  (K,)               Optional: log p(y[t] | s[t]), precomputed.
chain.next_probs               (K, K)             exp(chain.next).
chain.is_well_mixed            ()                 Whether the passes may carry probabilities.
============================== ================== ================================================

A method may add keys for its own use, as `autoregressive.gaps` does for its per-step flags.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlds.linalg import log_space, summation
from jaxlds.linalg.ud_factor import Tolerances
from jaxlds.models.blocks import PerStep, unwrap_field
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.paths import parse_path
from jaxlds.typing import Array, IntScalar, Scalar

Fields: TypeAlias = dict[str, Array]  # By the keys in the table above.
ModelFields: TypeAlias = dict[str, Array | PerStep]  # As in a `FlatModel`, with V first.
Observations: TypeAlias = Float[Array, "T m"]
Inputs: TypeAlias = Float[Array, "_ k"] | None  # One row for each step.


class Graph(NamedTuple):
    """One sequence and its model, in the form that `Method.objective` reads.

    Every model is reduced to a Markov chain of regimes s[t], an optional continuous state z[t]
    and an observation y[t]. The chain's regimes and the components of all mixtures form one joint
    regime with R values. A model without regimes has R = 1.

    The keys are dotted paths, such as "emission.cov", "chain.first" (log p(s[0])) and "chain.next"
    (the log transition matrix). The docstring of `jaxlds.inference.graph` lists all keys with
    their shapes. The fields of "initial", "dynamics" and "emission" end with an axis of length R,
    or of length 1 if the block is the same in all regimes.

    Attributes:
        fixed: The fields that are constant in time.
        varying: The fields with a leading axis of T: "y", the inputs, and each `PerStep` field.
            Row t of a transition field leads into step t.
        layout: The static structure of the model.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.25, 0.75], np.eye(2))
        >>> model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [2.0]]), [1.0]))
        >>> graph = jl.ForwardBackward().build_graph(model, np.zeros((3, 1)), None)
        >>> sorted(graph.fixed)
        ['chain.first', 'chain.next', 'emission.bias', 'emission.cov']
        >>> graph.y.shape, graph.get_over_time("emission.bias").shape
        ((3, 1, 1), (1, 1, 2))
    """

    fixed: Fields
    varying: Fields
    layout: GraphLayout

    @staticmethod
    def from_model(
        model: FlatModel, y: Observations, inputs: Inputs, joint: bool = True
    ) -> "Graph":
        """Build the graph of one sequence.

        Args:
            model: The result of `Method.flatten_model`.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.
            joint: Whether the components of a mixture emission are part of the regime. If False,
                the regime is the chain's alone, and the graph has the field "emission.mixing".

        Returns:
            The graph. Probabilities that do not sum to 1 become NaN.
        """
        layout = model.structure
        assert isinstance(layout, GraphLayout)
        fields = {path: _replace_unused_row(path, field) for path, field in model.fields.items()}
        if len(y) == 1:
            fields = {path: _get_only_row(path, field) for path, field in fields.items()}
        chain_fields = _pop_chain_fields(fields, layout, inputs, joint)
        varying = _build_data_fields(fields, layout, y, inputs)
        fixed: Fields = {}
        for path, field in (fields | chain_fields).items():
            array, is_per_step, _ = unwrap_field(field)
            if path not in chain_fields:
                array = jnp.moveaxis(array, int(is_per_step), -1)
            (varying if is_per_step else fixed)[path] = array
        return Graph(fixed, varying, layout)

    @property
    def y(self) -> Float[Array, "T m 1"]:
        """The observations, `(T, m, 1)`. NaN marks a missing value."""
        return self.varying["y"]

    @property
    def tolerances(self) -> Tolerances:
        """The numerical tolerances for the dtype of `y`."""
        return Tolerances.from_dtype(self.y.dtype)

    def get_over_time(self, path: str) -> Array:
        """Return the field `path` with a leading axis of T, or of 1 if it is constant."""
        return self.fixed[path][None] if path in self.fixed else self.varying[path]

    def add_derived_fields(self, function: Callable[[Array], Fields], path: str) -> "Graph":
        """Add fields that are computed from another, and vary in time if it does.

        Args:
            function: Maps the value of the field at one step to the new fields, by key.
            path: The key of the field that `function` reads.

        Returns:
            A graph that also has the new fields.
        """
        if path in self.fixed:
            return self._replace(fixed=self.fixed | function(self.fixed[path]))
        return self._replace(varying=self.varying | jax.vmap(function)(self.varying[path]))

    def with_stream_state(self, after: Fields | None) -> "Graph":
        """Return a graph that starts from the `StreamUpdate.state` in `after`, unless it is None.

        The leading rows of a continued autoregression only supply lags, so the regime does not
        change between them.
        """
        if after is None:
            return self
        graph = self._replace(fixed=self.fixed | after)
        if self.layout.lag_count < 2:
            return graph
        log_transitions = self.get_over_time("chain.next")
        log_identity = np.where(np.eye(log_transitions.shape[1]), 0, log_space.LOG_ZERO)
        is_lag_row = np.arange(len(self.y))[:, None, None] < self.layout.lag_count
        log_transitions = jnp.where(
            is_lag_row, log_identity.astype(log_transitions.dtype), log_transitions
        )
        return graph.drop_fields(["chain.next"])._replace(
            varying=self.varying | {"chain.next": log_transitions}
        )

    def drop_fields(self, paths: Iterable[str]) -> "Graph":
        """Return a graph without the fields in `paths`."""
        dropped = set(paths)
        fixed, varying = (
            {path: field for path, field in fields.items() if path not in dropped}
            for fields in (self.fixed, self.varying)
        )
        return Graph(fixed, varying, self.layout)

    def shift_transitions(self) -> "Graph":
        """Return a graph in which row t of each transition field leads from step t to t + 1."""
        transitions = {path: rows for path, rows in self.varying.items() if _is_transition(path)}
        shifted = jax.tree.map(lambda rows: jnp.concatenate([rows[1:], rows[-1:]]), transitions)
        return self._replace(varying=self.varying | shifted)

    def count_observed_length(self) -> IntScalar:
        """Count the steps up to and including the last observation."""
        return summation.count_observed_length(~jnp.isnan(self.y))

    def count_remaining(self) -> Int[Array, "T"]:
        """Count the steps from each step up to and including the last observation."""
        return self.count_observed_length() - jnp.arange(len(self.y), dtype=jnp.int32)

    def compute_nan_flag(self) -> Scalar:
        """Return NaN if a field other than "y" is invalid or not finite, and 0 otherwise."""
        fields = self.fixed | self.varying
        values = [field for path, field in fields.items() if path != "y"]
        positive_names = getattr(self.layout.get_block_type("emission"), "POSITIVE", ())
        values += [
            log_space.safe_log(self.get_over_time(f"emission.{name}")) for name in positive_names
        ]
        if "emission.probs" in fields:
            values.append(_compute_log_probs(self.get_over_time("emission.probs"), axis=1))
        is_finite = [jnp.isfinite(value).all() for value in jax.tree.leaves(values)]
        return create_nan_flag(jnp.stack(is_finite).all(), self.y)


def create_nan_flag(is_valid: Bool[Array, "*shape"], like: Array) -> Float[Array, "*shape"]:
    """Return 0 where `is_valid` and NaN elsewhere, in the dtype of `like`, to add to a result."""
    return jnp.where(is_valid, jnp.zeros((), like.dtype), jnp.nan)


def _compute_log_probs(probs: Float[Array, "*shape"], axis: int = -1) -> Float[Array, "*shape"]:
    """Return log(probs), or NaN where `probs` do not sum to 1 along `axis`."""
    total = probs.sum(axis, keepdims=True)
    tolerance = Tolerances.from_dtype(probs.dtype).validation
    return log_space.safe_log(probs) + create_nan_flag(abs(total - 1) <= tolerance, probs)


def _is_transition(path: str) -> bool:
    return parse_path(path).is_transition and path != "chain.first"


def _replace_unused_row(path: str, field: Array | PerStep) -> Array | PerStep:
    """Overwrite row 0 of a `PerStep` transition field, which is unused and may hold any value."""
    if not (isinstance(field, PerStep) and _is_transition(path)):
        return field
    rows = unwrap_field(field).array
    return PerStep(jnp.concatenate([rows[1:2], rows[1:]]) if len(rows) > 1 else 0 * rows)


def _get_only_row(path: str, field: Array | PerStep) -> Array:
    """Make a field constant for T = 1. No transition occurs, so any valid one will do."""
    if not isinstance(field, PerStep):
        return field
    row = unwrap_field(field).array[0]
    if path in ("chain.transition", "dynamics.mixing"):
        return jnp.full_like(row, 1 / row.shape[-1])
    return jnp.nan_to_num(row) if _is_transition(path) else row


def _pop_over_time(fields: ModelFields, path: str) -> Array:
    """Remove a field, and return it with a leading axis of T, or of 1 if it is constant."""
    array, is_per_step, _ = unwrap_field(fields.pop(path))
    return array if is_per_step else array[None]


def _wrap_rows(rows: Array) -> Array | PerStep:
    return PerStep(rows) if len(rows) > 1 else rows[0]


def _pop_chain_fields(
    fields: ModelFields, layout: GraphLayout, inputs: Inputs, joint: bool
) -> ModelFields:
    """Remove the regimes' probabilities from `fields`, and return "chain.first" and "chain.next".

    Unless `joint`, they describe the chain alone, and "emission.mixing" stays in `fields`, as
    log-probabilities.
    """
    sizes = {block: size for block, size in layout.regimes if joint or block == "chain"}
    count = int(np.prod(list(sizes.values())))
    dtype = jnp.result_type(*jax.tree.leaves(fields))
    # By block, the index of its regime or component in each joint regime.
    grid = np.indices(list(sizes.values())).reshape(len(sizes), count)
    indices = dict(zip(sizes, grid, strict=True))
    chain_index = indices.get("chain", np.zeros(count, int))

    log_initial, log_transitions = jnp.zeros(count, dtype), jnp.zeros((1, count, count), dtype)
    if "chain" in sizes:
        log_probs = _compute_log_probs(_pop_over_time(fields, "chain.transition"))
        if inputs is not None and "chain.input_weights" in fields:
            input_weights = _pop_over_time(fields, "chain.input_weights")
            logits = log_probs + (input_weights * inputs[:, None, None]).sum(-1)
            log_probs = jax.nn.log_softmax(logits)
        initial_probs = unwrap_field(fields.pop("chain.initial")).array
        log_initial += _compute_log_probs(initial_probs)[chain_index]
        log_transitions += log_probs[:, chain_index[:, None], chain_index]
    for block in [block for block in sizes if block != "chain"]:
        component = indices[block]
        log_probs = _compute_log_probs(_pop_over_time(fields, f"{block}.mixing"))
        log_probs = log_probs[:, chain_index % log_probs.shape[1], component]
        log_initial += log_probs[min(int(block == "dynamics"), len(log_probs) - 1)]
        if block == "initial":  # Its component is drawn once, and those of noise at every step.
            is_same = component[:, None] == component
            log_transitions += np.where(is_same, 0, log_space.LOG_ZERO).astype(dtype)
        else:
            log_transitions += log_probs[:, None]
    if "emission.mixing" in fields:
        log_probs = _compute_log_probs(_pop_over_time(fields, "emission.mixing"))
        log_probs = jnp.broadcast_to(log_probs, (len(log_probs), *layout.regime_shape))
        fields["emission.mixing"] = _wrap_rows(log_probs.reshape(len(log_probs), -1))
    return {"chain.first": log_initial, "chain.next": _wrap_rows(log_transitions)}


def _build_lags(y: Observations, lag_count: int) -> tuple[Observations, Float[Array, "T lagged"]]:
    """Return `y`, with NaN at steps that lack a lag, and (y[t-1], ..., y[t-lag_count])."""
    padded = jnp.pad(y, ((lag_count, 0), (0, 0)), constant_values=jnp.nan)
    shifted = [padded[lag_count - lag :][: len(y)] for lag in range(1, lag_count + 1)]
    lags = jnp.concatenate(shifted, 1)
    has_all_lags = ~jnp.isnan(lags).any(1, keepdims=True)
    return jnp.where(has_all_lags, y, jnp.nan), jnp.where(has_all_lags, lags, 0)


def _build_data_fields(
    fields: ModelFields, layout: GraphLayout, y: Observations, inputs: Inputs
) -> Fields:
    """Return "y", "emission.lags" and each block's "inputs", with a batch axis of length 1."""
    data = {"y": y}
    if layout.lag_count:
        data["y"], data["emission.lags"] = _build_lags(y, layout.lag_count)
    function_blocks = {parse_path(path).block for path, _ in layout.functions}
    for block, _ in layout.block_types:
        if inputs is not None and (block in function_blocks or f"{block}.input_weights" in fields):
            data[f"{block}.inputs"] = inputs
    return {path: rows[..., None] for path, rows in data.items()}
