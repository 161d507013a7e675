"""The interface of an inference method, and helpers that build its results."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxlds.inference import probes
from jaxlds.inference.graph import Graph, Inputs, Observations
from jaxlds.inference.predictive import Distribution
from jaxlds.inference.statistics import Statistics, StatisticsRequest
from jaxlds.models.blocks import Gaussian, Linear
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import FlatModel
from jaxlds.models.graph_model import GraphLayout, flatten_for_graph
from jaxlds.models.initial import Diffuse, Mixed
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Predicted, Regimes, Smoothed, States
from jaxlds.typing import Array, IntScalar, KeyArray, PyTree, Scalar

# The `StreamUpdate.state` that replaces the initial state, or None at the start of a sequence.
StreamState: TypeAlias = dict[str, PyTree] | None
# Regimes (T,) in an HMM, both regimes and states in a switching model, and else states (T, n).
LatentPath: TypeAlias = Array | States


class StreamUpdate(NamedTuple):
    """The result of `Method.update`: the filter at the last row of a chunk of data.

    Attributes:
        latest: The result of `Method.filter` at that row, without the time axis.
        state: The arrays that the method needs in order to continue. It receives them as `after`,
            and `Method.build_graph` adds them to `Graph.fixed`.
        log_likelihood: The chunk's term in the log-likelihood, `()`. It is a number even while a
            diffuse state makes `latest.log_likelihood` NaN.

    Example:
        >>> import numpy as np
        >>> from jaxlds.extend import StreamUpdate
        >>> from jaxlds import Regimes
        >>> probs = np.array([[0.5, 0.5], [0.9, 0.1]])
        >>> filtered = Regimes(probs, np.float64(-3.0))
        >>> update = StreamUpdate.from_row(1, filtered, {"chain.first": np.log(probs)})
        >>> update.latest.probs, float(update.log_likelihood)
        (array([0.9, 0.1]), -3.0)
    """

    latest: Filtered | Regimes
    state: dict[str, PyTree]
    log_likelihood: Scalar

    @staticmethod
    def from_row(
        row: int | IntScalar, filtered: Filtered | Regimes, states: dict[str, PyTree]
    ) -> "StreamUpdate":
        """Select one row of the results for a whole chunk.

        Args:
            row: The index of the chunk's last step.
            filtered: The result of `Method.filter` for all T rows.
            states: The method's state at every row, each array with a leading axis of T.

        Returns:
            The update at `row`, with the log-likelihood of `filtered`.
        """
        latest, state = jax.tree.map(
            lambda leaf: leaf[row] if leaf.ndim else leaf, (filtered, states)
        )
        return StreamUpdate(latest, state, latest.log_likelihood)


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """The base class of inference methods. Subclass it as a frozen dataclass that is a pytree.

    A subclass implements `objection`, and whichever of `objective`, `filter`, `predict`, `smooth`,
    `sample_posterior` and `update` it supports. Each is a traceable function of one model and one
    sequence; the library validates the arguments and maps it over batches and devices. An invalid
    value must make the log-likelihood NaN. If `objective` adds `compute_probe_term` for each draw
    of each block, the method also works with `fit`.

    Attributes:
        KIND: The `likelihood_kind` of its results: "exact", "bound", "approximation" or
            "Monte Carlo".
        HAS_E_STEP: Whether its statistics are expectations under a posterior, so that an M-step
            cannot lower the objective.
        IS_RANDOM: Whether its results are Monte Carlo estimates.
        JOINT: Whether the components of a mixture emission are part of the graph's regime.
        READS_GRAPH: Whether `flatten_model` returns the flat model from which a `Graph` is built.
        ALLOWS_PADDING: Whether rows of NaN after the data leave all earlier results unchanged.
            Eager calls then pad sequences, so that one compiled program serves many lengths.
        SKIPS_PADDING: Whether such rows take no time in the objective and in a fit.

    Example:
        This method draws every regime from the initial distribution, as in a mixture model.

        >>> import dataclasses
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> @jax.tree_util.register_static
        ... @dataclasses.dataclass(frozen=True)
        ... class Memoryless(jl.Method):
        ...     JOINT = False
        ...
        ...     def objection(self, model):
        ...         return "it has a continuous state" if model.has_state else None
        ...
        ...     def objective(self, graph):
        ...         shape = graph.fixed["chain.next"].shape
        ...         log_transition = jnp.broadcast_to(graph.fixed["chain.first"], shape)
        ...         fixed = graph.fixed | {"chain.next": log_transition}
        ...         return jl.ForwardBackward().objective(graph._replace(fixed=fixed))
        >>> chain = jl.MarkovChain([0.25, 0.75], np.eye(2))
        >>> model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [2.0]]), [1.0]))
        >>> y = np.array([0.5, 2.0, -1.0])
        >>> print(f"{jl.log_likelihood(model, y, method=Memoryless()):.4f}")
        -5.6008
    """

    KIND: ClassVar[str] = "approximation"
    HAS_E_STEP: ClassVar[bool] = False
    IS_RANDOM: ClassVar[bool] = False
    JOINT: ClassVar[bool] = True
    READS_GRAPH: ClassVar[bool] = True
    ALLOWS_PADDING: ClassVar[bool] = False
    SKIPS_PADDING: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The method's name in error messages and in `Stream.origin`."""
        return f"{type(self).__name__}()"

    def _create_unsupported_error(self, operation: str) -> NotImplementedError:
        return NotImplementedError(f"{self.name} has no {operation} method")

    @abc.abstractmethod
    def objection(self, model: Composite) -> str | None:
        """Return the reason why the method does not support a model.

        Args:
            model: The model's blocks. Only their types and shapes may be read.

        Returns:
            A clause for the error message, such as "it has a continuous state", or None if the
            model is supported.
        """

    def get_density_blocks(self, model: Composite, learning: bool) -> tuple[str, ...]:
        """Return the blocks whose covariance must be positive definite.

        Args:
            model: The model's blocks.
            learning: Whether the call is a fit.

        Returns:
            Block names, such as `("emission",)`, which validation checks if a result is NaN.
        """
        return ()

    def for_sequence(self, index: IntScalar) -> Self:
        """Return the method for the sequence at `index` in a batch, such as one with a new key."""
        return self

    def for_stream(self) -> "Method":
        """Return the method that replaces this one in `update` and in calls with `after`."""
        return self

    def flatten_model(self, model: Model, y: Array, inputs: Array | None) -> FlatModel:
        """Convert a model to the flat form that `compute_statistics` reads.

        Args:
            model: One model, not a stack.
            y: Observations, `(..., m)`. Only their width and dtype are read.
            inputs: Inputs, `(..., k)`, or None. Only their width is read.

        Returns:
            The model's arrays by path, with its static structure.
        """
        return flatten_for_graph(model, y, inputs)

    def build_graph(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Graph:
        """Build the `Graph` of one sequence.

        Args:
            model: One model, not a stack.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.
            after: The `StreamUpdate.state` to start from, or None.

        Returns:
            The graph, with the regimes that `JOINT` selects.
        """
        graph = Graph.from_model(flatten_for_graph(model, y, inputs), y, inputs, self.JOINT)
        return graph.with_stream_state(after)

    def objective(self, graph: Graph) -> Scalar:
        """Compute the log-likelihood, plus `compute_probe_term` for each draw of each block.

        Args:
            graph: The model and one sequence.

        Returns:
            A scalar that is differentiable in the fields of `graph`.

        Raises:
            NotImplementedError: If the subclass does not implement it.
        """
        raise self._create_unsupported_error("objective")

    def log_likelihood(self, model: Model, y: Observations, inputs: Inputs) -> Scalar:
        """Compute log p(y), by default as the `objective` of `build_graph(model, y, inputs)`."""
        return self.objective(self.build_graph(model, y, inputs))

    def compute_fit_term(self, model: Model, y: Observations, inputs: Inputs) -> Scalar:
        """Compute the sequence's term in the objective of a fit.

        It equals `log_likelihood`, but is defined even for a sequence that is too short to
        determine a diffuse state.
        """
        return self.log_likelihood(model, y, inputs)

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Filtered | Regimes:
        """Compute the distribution of each latent variable given y[:t+1].

        Args:
            model: One model, not a stack.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.
            after: The `StreamUpdate.state` that replaces the initial state, or None. Row 0 then
                stands for the stream's last step, and adds nothing to the likelihood.

        Returns:
            `Filtered`, or `Regimes` for an HMM, with T rows.

        Raises:
            NotImplementedError: If the subclass does not implement it.
        """
        raise self._create_unsupported_error("filter")

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: int | IntScalar = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        """Compute the distribution of each observation and state given y[:t].

        Args:
            model: One model, not a stack.
            y: Observations, `(T, m)`. A forecast appends rows of NaN.
            inputs: Inputs, `(T, k)`, or None.
            start: The first step to return. It may be traced.
            rows: The number of steps to return, or None for all T.
            after: As in `filter`.

        Returns:
            `Predicted` for those steps, with the log-likelihood of all of `y`.

        Raises:
            NotImplementedError: If the subclass does not implement it.
        """
        raise self._create_unsupported_error("predict")

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Smoothed | Regimes:
        """Compute the distribution of each latent variable given all of `y`.

        Args:
            model: One model, not a stack.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.

        Returns:
            `Smoothed`, or `Regimes` for an HMM, with T rows.

        Raises:
            NotImplementedError: If the subclass does not implement it.
        """
        raise self._create_unsupported_error("smooth")

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[LatentPath, Scalar]:
        """Draw one path of the latent variables given all of `y`.

        Args:
            key: A PRNG key.
            model: One model, not a stack.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.

        Returns:
            The path, and an error indicator that is NaN if an argument is invalid. The path is
            states `(T, n)`, regimes `(T,)` for an HMM, or `States` if the model has both.

        Raises:
            NotImplementedError: If the subclass does not implement it.
        """
        raise self._create_unsupported_error("sample_posterior")

    def update(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState, row: IntScalar
    ) -> StreamUpdate:
        """Filter a chunk of a stream, and return the state from which to continue.

        Args:
            model: One model, not a stack.
            y: Observations, `(T, m)`. All rows after `row` are NaN.
            inputs: Inputs, `(T, k)`, or None.
            after: As in `filter`.
            row: The index of the chunk's last step.

        Returns:
            The filter's result and state at `row`.

        Raises:
            NotImplementedError: If the subclass does not implement it.
        """
        raise self._create_unsupported_error("update")

    def init_memory(self, model: Composite, y: Observations) -> PyTree:
        """Return the `request.memory` of `compute_statistics` in a fit's first iteration."""
        return None

    def compute_statistics(
        self, model: FlatModel, y: Observations, inputs: Inputs, request: StatisticsRequest
    ) -> tuple[Statistics, PyTree]:
        """Compute the expected sufficient statistics, by default from the gradient of `objective`.

        Args:
            model: The result of `flatten_model`.
            y: Observations, `(T, m)`. NaN marks a missing value.
            inputs: Inputs, `(T, k)`, or None.
            request: The free paths, and the memory from the fit's previous iteration.

        Returns:
            The statistics, and the memory for the next iteration.
        """
        assert isinstance(model.structure, GraphLayout)
        statistics = probes.compute_expected_statistics(
            self.objective,
            model,
            y,
            inputs,
            request.free_paths,
            joint=self.JOINT,
            uses_state_covariance=bool(model.structure.state_count),
        )
        return statistics, None


def find_objection(
    model: Composite, *, regimes: bool = True, kinds: tuple[type, ...] | None = (Linear,)
) -> str | None:
    """Return the `Method.objection` of a method for continuous states.

    Args:
        model: The model's blocks.
        regimes: Whether the method supports regimes and mixtures.
        kinds: The types of dynamics and emission that it supports, or None for all.
    """
    if not model.has_state:
        return "it has no continuous state"
    if isinstance(model.initial, Diffuse | Mixed):
        return "its initial state is Diffuse or a tuple of blocks"
    if model.regimes and not regimes:
        return "it has regimes or mixtures"
    for name in ("dynamics", "emission"):
        if kinds and not isinstance(block := getattr(model, name), kinds):
            return f"its {name} is {type(block).__name__}"
    return None


def unflatten_regimes(layout: GraphLayout, probs: Float[Array, "*batch R"]) -> Array | None:
    """Split the axis of joint regimes by chain and mixture. Return None if there are neither."""
    return probs.reshape(*probs.shape[:-1], *layout.regime_shape) if layout.regimes else None


def get_chain_regimes(
    layout: GraphLayout, joint_regimes: Int[Array, "*batch"]
) -> Int[Array, "*batch"]:
    """Return the regime of the Markov chain in each joint regime."""
    return joint_regimes // (layout.regime_count // layout.regime_shape[0])


def build_path(
    layout: GraphLayout, joint_regimes: Int[Array, "T"], states: Float[Array, "T n"]
) -> LatentPath:
    """Return a path as the API does: the chain's regimes, the states, or both."""
    if "chain" not in dict(layout.regimes):
        return states
    regimes = get_chain_regimes(layout, joint_regimes).astype(jnp.int32)
    return States(regimes, states) if layout.state_count else regimes


def build_predicted(
    moments: Sequence[Array],
    log_likelihood: Scalar,
    start: int | IntScalar,
    rows: int | None,
    kind: str,
    distributions: Sequence[Distribution | None] = (None, None),
    **other_fields: PyTree,
) -> Predicted:
    """Build the result of `Method.predict` from the predictions at all T steps.

    Args:
        moments: The mean and covariance of y, followed by those of the state if there is one.
        log_likelihood: That of the whole sequence.
        start: The first step to keep.
        rows: The number of steps to keep, or None for all.
        kind: The method's `KIND`.
        distributions: Those of y and of the state, each None if it is Gaussian.
        **other_fields: Further fields of `Predicted` with T rows, such as `probs`.
    """
    other_fields["distribution"], other_fields["state_distribution"] = distributions
    if rows is not None:
        moments, other_fields = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, start, rows), (moments, other_fields)
        )
    y_mean, y_cov, *state_moments = moments
    state = Gaussian(*state_moments) if state_moments else None
    return Predicted(y_mean, y_cov, log_likelihood, state, likelihood_kind=kind, **other_fields)
