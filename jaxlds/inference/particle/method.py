"""The `Particle` method. `filtering`, `proposals` and `smoothing` hold its equations."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, Integer

from jaxlds.backend import straight_through
from jaxlds.inference import densities, derivatives, method, predictive, probes
from jaxlds.inference.gaussian_ops import DifferentiableOps, FactoredOps, add_noise_factors
from jaxlds.inference.graph import Graph, Inputs, Observations
from jaxlds.inference.hmm import method as hmm_method
from jaxlds.inference.method import LatentPath, StreamState, StreamUpdate
from jaxlds.inference.particle import smoothing, summaries
from jaxlds.inference.particle.filtering import (
    ParticleFilter,
    ParticleStep,
    ParticleStreamState,
    call_with_parents,
)
from jaxlds.inference.particle.proposals import (
    BootstrapProposal,
    GuidedProposal,
    Particles,
    RaoBlackwellProposal,
    UserProposal,
    create_score_term,
    select_regime_fields,
)
from jaxlds.inference.particle.smoothing import SmoothedPaths
from jaxlds.inference.statistics import Statistics, StatisticsRequest
from jaxlds.inference.switching import regime_paths
from jaxlds.inference.switching.regime_paths import SmoothedPathMixture
from jaxlds.linalg import histogram, log_space
from jaxlds.linalg.quantiles import GaussianMixture
from jaxlds.models.blocks import Density, Linear, Nonlinear
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import FlatModel, get_abstract_blocks
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Predicted, Regimes, Smoothed
from jaxlds.typing import Array, IntScalar, KeyArray, Scalar, Tree

_NO_DERIVATIVE_MESSAGE = (
    "sample_posterior with Particle selects a path by resampling, so the draw has no derivative. "
    "Differentiate smooth or log_likelihood, or apply jax.lax.stop_gradient to the model."
)

_PROPOSAL_TYPES: dict[str, type[BootstrapProposal]] = {
    "bootstrap": BootstrapProposal,
    "guided": GuidedProposal,
    "rao-blackwell": RaoBlackwellProposal,
}

# Numbers of paths to draw. A Rao-Blackwellised path costs a Kalman smoother.
_E_STEP_PATH_COUNT = 256
_RAO_BLACKWELL_E_STEP_PATH_COUNT = 32
_RAO_BLACKWELL_SMOOTH_PATH_COUNT = 256
# Metropolis steps for each path and time step. A single path can afford more.
_METROPOLIS_STEP_COUNT = 3
_SINGLE_PATH_METROPOLIS_STEP_COUNT = 32


class _FilterRecord(NamedTuple):
    """What `filter` keeps of each step."""

    state: tuple[Array, Array, GaussianMixture] | None  # The mean, covariance and distribution.
    probs: Float[Array, "*T R"]
    ess: Float[Array, "*T"]


class _PredictionRecord(NamedTuple):
    """What `predict` keeps of each step."""

    moments: tuple[Array, Array, Array, Array]  # The mean and covariance of y, then of the state.
    probs: Float[Array, "*T R"]
    distributions: tuple[predictive.Distribution, GaussianMixture]  # Of y, and of the state.
    ess: Float[Array, "*T"]


def _record_filtered(proposal: BootstrapProposal, step: ParticleStep) -> _FilterRecord:
    particles, state = step.aligned_particles, None
    if proposal.layout.state_count:
        means, covs = proposal.compute_state_moments(particles)
        mean, cov = summaries.compute_moments(step.probs, means, covs)
        state = mean, cov, histogram.summarise_mixture(step.probs, means, covs)
    probs = summaries.compute_regime_probs(proposal.layout, particles.regimes, step.probs)
    return _FilterRecord(state, probs, step.ess)


def _record_predicted(proposal: BootstrapProposal, step: ParticleStep) -> _PredictionRecord:
    def summarise_predictions(parents: Particles | None) -> _PredictionRecord:
        log_weights, regimes, y, state = proposal.predict(
            step.key, step.fields, parents, step.parent_log_weights
        )
        probs = jax.nn.softmax((step.parent_log_weights + log_weights).ravel())
        moments = *summaries.compute_moments(probs, *y), *summaries.compute_moments(probs, *state)
        particle_fields = select_regime_fields(step.fields, regimes)
        key = jax.random.fold_in(step.key, 2)  # `predict` splits `step.key` itself in two.
        y_distribution = predictive.mix_particles(
            key, proposal.layout, particle_fields, probs, y, state.means
        )
        distributions = y_distribution, histogram.summarise_mixture(probs, *state)
        regime_probs = summaries.compute_regime_probs(proposal.layout, regimes, probs)
        return _PredictionRecord(moments, regime_probs, distributions, step.ess)

    return call_with_parents(step.is_first, summarise_predictions, step.parents)


def _smooth_regime_paths(graph: Graph, regimes: Int[Array, "T I"]) -> SmoothedPathMixture:
    """Mix the exact posteriors of equally weighted paths, whose log-weights are score terms."""
    log_priors = jax.vmap(regime_paths.compute_log_prior, (None, 1))(graph, regimes)
    return regime_paths.smooth_paths(
        graph, regimes.T, lambda log_likelihoods: create_score_term(log_priors + log_likelihoods)
    )


def _summarise_state_paths(
    states: Float[Array, "T n I"], path_probs: Float[Array, "I"], log_total_weight: Scalar
) -> SmoothedPathMixture:
    mean, cov = jax.vmap(lambda z: summaries.compute_moments(path_probs, z, None))(states)
    mixture = jax.vmap(histogram.summarise_mixture, (None, 0))(path_probs, states)
    offsets = states - mean[..., None]
    cross_cov = (offsets[1:] * path_probs) @ offsets[:-1].mT
    return SmoothedPathMixture(mean, cov, cross_cov, mixture, path_probs, log_total_weight)


def _compute_regime_log_density(graph: Graph, regimes: Int[Array, "T"]) -> Scalar:
    """Compute log p(regimes, y), plus the terms of any probes."""
    log_prior = regime_paths.compute_log_prior(graph, regimes)
    return log_prior + regime_paths.compute_log_likelihood(graph, regimes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Particle(method.Method):
    """Sequential Monte Carlo, for any model with a proper initial distribution.

    The filter is sequential importance sampling with systematic resampling. With W the normalised
    weights before a step and w its incremental weights, the estimate::

        p(y) = prod_t sum_i W[t, i] w[t, i]

    is unbiased, so its logarithm is slightly too low. The smoother draws paths by backward
    simulation (Godsill, Doucet and West, 2004), in time linear in `num_particles`.

    Args:
        key: A JAX random key. Each sequence of a batch derives its own key from it.
        num_particles: The number of particles.
        ess_threshold: The filter resamples when the effective sample size falls below this
            fraction of `num_particles`. With 0 it never resamples, and with 1 at every step.
        proposal: How particles are drawn. With None, it is the first of these that is exact for
            the model: `"rao-blackwell"`, which draws only regimes and needs `Linear` blocks;
            `"guided"`, which draws states given the observation and linearises a `Nonlinear`
            emission; and `"bootstrap"`, which draws from the dynamics. It can also be a `Density`
            with `log_prob(z, previous_z, y)` and `sample(key, previous_z, y)`, both followed by
            any inputs. The dynamics replace it at the first step and where y has a missing value.

    Raises:
        ValueError: If `num_particles` is not a positive integer, `ess_threshold` is outside
            [0, 1], or `proposal` is an unknown name or a `Density` that has `params` or lacks
            `sample`.

    Example:
        Over one step of a linear model, the guided proposal gives the exact log-likelihood.

        >>> import jax
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> eye = np.eye(1)
        >>> model = jl.LDS(jl.Gaussian([0.0], eye), jl.Linear(eye, eye), jl.Linear(eye, eye))
        >>> method = jl.Particle(jax.random.key(0), num_particles=100)
        >>> print(f"{jl.log_likelihood(model, np.array([2.0]), method=method):.4f}")
        -2.2655
    """

    key: KeyArray
    num_particles: int = dataclasses.field(metadata={"static": True})
    ess_threshold: float = dataclasses.field(default=0.5, metadata={"static": True})
    proposal: str | Density | None = dataclasses.field(default=None, metadata={"static": True})

    ALLOWS_PADDING: ClassVar = True
    KIND: ClassVar = "Monte Carlo"
    HAS_E_STEP: ClassVar = True
    IS_RANDOM: ClassVar = True

    def __post_init__(self) -> None:
        count, proposal = self.num_particles, self.proposal
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"num_particles is {count!r}; expected a positive integer")
        if not 0 <= self.ess_threshold <= 1:
            raise ValueError(
                f"ess_threshold is {self.ess_threshold}; expected a fraction from 0 to 1"
            )
        if isinstance(proposal, Density):
            if proposal.sample is None or proposal.params is not None:
                raise ValueError("A Density as the proposal needs `sample`, and takes no params")
        elif proposal is not None and proposal not in _PROPOSAL_TYPES:
            raise ValueError(f"proposal is {proposal!r}; expected one of {list(_PROPOSAL_TYPES)}")

    @property
    def name(self) -> str:
        if self.proposal is None:
            return f"Particle(key, {self.num_particles})"
        proposal = "Density(...)" if isinstance(self.proposal, Density) else repr(self.proposal)
        return f"Particle(key, {self.num_particles}, proposal={proposal})"

    def objection(self, model: Composite) -> str | None:
        if self.proposal in (None, "bootstrap"):
            return method.find_objection(model, kinds=None) if model.has_state else None
        is_named = isinstance(self.proposal, str)
        proposal_type = _PROPOSAL_TYPES[str(self.proposal)] if is_named else UserProposal
        reason = method.find_objection(model, kinds=proposal_type.BLOCK_TYPES)
        return reason and f"{reason}, and this proposal does not support that"

    def get_density_blocks(self, model: Composite, learning: bool) -> tuple[str, ...]:
        dynamics_type = type(model.dynamics) if model.has_state else None
        emission_type = type(model.emission)
        proposal_type = self._choose_proposal_type(
            dynamics_type, emission_type, bool(model.regimes)
        )
        return proposal_type.get_density_blocks(emission_type, learning)

    def for_sequence(self, index: Integer[Array, ""]) -> Self:
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, index))

    def build_graph(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Graph:
        """Build the graph without the stream's particles, which `ParticleFilter` takes directly."""
        graph = super().build_graph(model, y, inputs, None if after is None else {})
        return self._extend_graph(graph, y, after)

    def log_likelihood(self, model: Model, y: Observations, inputs: Inputs) -> Scalar:
        graph = self.build_graph(model, y, inputs)
        # Frozen from the last observation on, the particles cannot overflow in any padding.
        stop = graph.count_observed_length() - 1
        log_likelihood, _, _ = self._run_filter(graph, lambda *_: None, stop=stop)
        return log_likelihood

    def filter(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState = None
    ) -> Filtered | Regimes:
        filtered, _ = self._compute_filtered(self.build_graph(model, y, inputs, after), after)
        return filtered

    def update(
        self, model: Model, y: Observations, inputs: Inputs, after: StreamState, row: IntScalar
    ) -> StreamUpdate:
        graph = self.build_graph(model, y, inputs, after)
        filtered, stream_state = self._compute_filtered(graph, after, stop=row + 1)
        return StreamUpdate.from_row(row, filtered, {})._replace(state=stream_state)

    def predict(
        self,
        model: Model,
        y: Observations,
        inputs: Inputs,
        start: IntScalar | int = 0,
        rows: int | None = None,
        after: StreamState = None,
    ) -> Predicted:
        if get_abstract_blocks(model).has_state:
            graph = self.build_graph(model, y, inputs, after)
            log_likelihood, records, _ = self._run_filter(graph, _record_predicted, after)
            return method.build_predicted(
                records.moments,
                log_likelihood,
                start,
                rows,
                self.KIND,
                records.distributions,
                probs=method.unflatten_regimes(graph.layout, records.probs),
                ess=records.ess,
            )
        # An HMM's predictions follow exactly from its filtered probabilities.
        filtered = self.filter(model, y, inputs, after)
        assert isinstance(filtered, Regimes)
        graph = hmm_method.ForwardBackward().build_graph(
            model, y, inputs, None if after is None else {}
        )
        moments, probs, distribution = hmm_method.predict_observations(
            graph, log_space.safe_log(filtered.probs)
        )
        return method.build_predicted(
            moments,
            filtered.log_likelihood,
            start,
            rows,
            self.KIND,
            (distribution, None),
            probs=probs,
            ess=filtered.ess,
        )

    def smooth(self, model: Model, y: Observations, inputs: Inputs) -> Smoothed | Regimes:
        """Average over paths from backward simulation.

        The paths have no derivatives. Those of the results come from the paths' log-weights, which
        are zero with the derivatives of log p(path, y).
        """
        graph = self.build_graph(model, y, inputs)
        layout, is_rao_blackwellised = graph.layout, self._is_rao_blackwellised(graph.layout)
        count = _RAO_BLACKWELL_SMOOTH_PATH_COUNT if is_rao_blackwellised else self.num_particles
        paths, log_likelihood, ess = self._sample_paths(graph, int(count))
        posterior = None
        if is_rao_blackwellised:
            posterior = _smooth_regime_paths(graph, paths.regimes)
            path_probs, log_total_weight = posterior.path_probs, posterior.log_total_weight
        else:
            log_densities, states = self._compute_path_log_densities(graph, paths)
            log_weights = create_score_term(log_densities)
            path_probs = jax.nn.softmax(log_weights)
            log_total_weight = jax.nn.logsumexp(log_weights)
            if states is not None:
                posterior = _summarise_state_paths(states, path_probs, log_total_weight)
        nan_flag = jnp.where(jnp.isnan(log_likelihood), log_likelihood, 0)
        probs = summaries.compute_regime_probs(layout, paths.regimes, path_probs) + nan_flag
        log_likelihood = straight_through(log_likelihood, log_total_weight)
        if posterior is None:
            chain_probs = summaries.compute_chain_probs(layout, probs)
            return Regimes(chain_probs, log_likelihood, ess=ess, likelihood_kind=self.KIND)
        return Smoothed(
            posterior.mean + nan_flag,
            posterior.cov + nan_flag,
            log_likelihood,
            posterior.cross_cov + nan_flag,
            probs=method.unflatten_regimes(layout, probs),
            distribution=posterior.mixture,
            ess=ess,
            likelihood_kind=self.KIND,
        )

    def sample_posterior(
        self, key: KeyArray, model: Model, y: Observations, inputs: Inputs
    ) -> tuple[LatentPath, Scalar]:
        graph = self.build_graph(model, y, inputs)
        path_key, state_key = jax.random.split(key)
        reseeded = self.for_sequence(jax.random.bits(path_key, dtype=jnp.uint32))
        paths, log_likelihood, _ = reseeded._sample_paths(graph, 1)
        regimes, states = jax.tree.map(lambda leaf: leaf[..., 0], paths)
        if not graph.layout.state_count:
            chain_regimes = method.get_chain_regimes(graph.layout, regimes)
            return hmm_method.mask_invalid_path(chain_regimes, log_likelihood)
        if self._is_rao_blackwellised(graph.layout):
            states = regime_paths.sample_states(state_key, graph, regimes)
        else:
            states = derivatives.forbid_derivatives(_NO_DERIVATIVE_MESSAGE, states, graph)
        # The states are NaN unless the log-likelihood is finite.
        return method.build_path(graph.layout, regimes, states + 0 * log_likelihood), log_likelihood

    def init_memory(self, model: Composite, y: Observations) -> IntScalar:
        """Return the number of E-steps so far, from which each derives its key."""
        return jnp.int32(0)

    def compute_statistics(
        self, model: FlatModel, y: Observations, inputs: Inputs, request: StatisticsRequest
    ) -> tuple[Statistics, IntScalar]:
        """Run a Monte Carlo E-step: average over new paths from the smoother."""
        graph = self._extend_graph(Graph.from_model(model, y, inputs), y)
        is_rao_blackwellised = self._is_rao_blackwellised(graph.layout)
        count = _RAO_BLACKWELL_E_STEP_PATH_COUNT if is_rao_blackwellised else _E_STEP_PATH_COUNT
        reseeded = self.for_sequence(request.memory)
        paths, log_likelihood, _ = reseeded._sample_paths(graph, count, learning=True)

        def compute_objective(paths: Particles, graph: Graph) -> Array:
            """Return the log-likelihood, with the mean derivatives of log p(path, y)."""
            if is_rao_blackwellised:
                log_probs = jax.vmap(_compute_regime_log_density, (None, 1))(graph, paths.regimes)
            else:
                log_probs, _ = self._compute_path_log_densities(self._extend_graph(graph, y), paths)
            return straight_through(log_likelihood, log_probs.mean())

        # The scores of a single path estimate the complete-data information. That exceeds the
        # observed information, so steps that are scaled by it are conservative.
        first_path = jax.tree.map(lambda leaf: leaf[..., :1], paths)
        statistics = probes.compute_expected_statistics(
            functools.partial(compute_objective, paths),
            model,
            y,
            inputs,
            request.free_paths,
            complete=functools.partial(compute_objective, first_path),
        )
        return statistics, request.memory + 1

    def _choose_proposal_type(
        self, dynamics_type: type | None, emission_type: type, has_regimes: bool
    ) -> type[BootstrapProposal]:
        """Resolve `proposal` for a model with these blocks. An HMM has no `dynamics_type`."""
        if isinstance(self.proposal, Density):
            return UserProposal
        if self.proposal is not None:
            return _PROPOSAL_TYPES[self.proposal]
        if emission_type is not Linear or dynamics_type not in (Linear, Nonlinear):
            return BootstrapProposal
        return RaoBlackwellProposal if has_regimes and dynamics_type is Linear else GuidedProposal

    def _get_proposal_type(self, layout: GraphLayout) -> type[BootstrapProposal]:
        dynamics_type = dict(layout.block_types).get("dynamics")
        emission_type = layout.get_block_type("emission")
        return self._choose_proposal_type(dynamics_type, emission_type, bool(layout.regimes))

    def _is_rao_blackwellised(self, layout: GraphLayout) -> bool:
        return self._get_proposal_type(layout) is RaoBlackwellProposal

    def _build_proposal(
        self, graph: Graph, ops_type: type[FactoredOps] = FactoredOps
    ) -> BootstrapProposal:
        layout, count, ops = graph.layout, int(self.num_particles), ops_type(graph.tolerances)
        if isinstance(self.proposal, Density):
            return UserProposal(layout, count, ops, self.proposal)
        return self._get_proposal_type(layout)(layout, count, ops)

    def _extend_graph(self, graph: Graph, y: Observations, after: StreamState = None) -> Graph:
        """Add any fields that a subclass's proposal reads."""
        return graph

    def _prepare_graph(self, graph: Graph, learning: bool = False) -> tuple[Graph, Scalar]:
        """Add the derived fields. Also return NaN if a value is invalid, and otherwise zero."""
        graph = densities.add_fill_value(densities.add_noise_terms(add_noise_factors(graph)))
        emission_type = graph.layout.get_block_type("emission")
        blocks = self._get_proposal_type(graph.layout).get_density_blocks(emission_type, learning)
        return graph, graph.compute_nan_flag() + sum(
            densities.compute_singularity_flag(graph, block) for block in blocks
        )

    def _compute_path_log_densities(
        self, graph: Graph, paths: Particles
    ) -> tuple[Float[Array, "I"], Float[Array, "T n I"] | None]:
        graph, _ = self._prepare_graph(graph)
        return smoothing.compute_path_log_densities(graph, paths)

    def _run_filter(
        self,
        graph: Graph,
        record_step: Callable[[BootstrapProposal, ParticleStep], Tree],
        after: StreamState = None,
        stop: IntScalar | None = None,
        keeps_stream_state: bool = False,
    ) -> tuple[Scalar, Tree, ParticleStreamState]:
        """Run `ParticleFilter`. The stream state is empty unless `keeps_stream_state`.

        A stream has no derivatives, so with `keeps_stream_state` no rule for them is attached.
        """

        def run_with_ops(
            ops_type: type[FactoredOps],
            graph: Graph,
            key: KeyArray,
            after: StreamState,
            stop: Array | None,
        ) -> tuple[Array, Tree, ParticleStreamState]:
            proposal = self._build_proposal(graph, ops_type)
            graph, nan_flag = self._prepare_graph(graph)
            particle_filter = ParticleFilter(key, graph, proposal, self.ess_threshold, after, stop)
            log_likelihood, records, stream_state = particle_filter.run(
                functools.partial(record_step, proposal)
            )
            log_likelihood, records = jax.tree.map(
                lambda leaf: leaf + nan_flag, (log_likelihood, records)
            )
            return log_likelihood, records, stream_state if keeps_stream_state else {}

        run: Callable[..., tuple[Array, Tree, ParticleStreamState]] = functools.partial(
            run_with_ops, FactoredOps
        )
        if self._build_proposal(graph).USES_KALMAN_UPDATE and not keeps_stream_state:
            run_differentiably = functools.partial(run_with_ops, DifferentiableOps)
            run = derivatives.with_derivatives_of(run, run_differentiably)
        return run(graph, self.key, after, stop)

    def _compute_filtered(
        self, graph: Graph, after: StreamState, stop: IntScalar | None = None
    ) -> tuple[Filtered | Regimes, ParticleStreamState]:
        """Filter. With `stop`, also return the stream state of the step before it."""
        log_likelihood, (state, probs, ess), stream_state = self._run_filter(
            graph, _record_filtered, after, stop, keeps_stream_state=stop is not None
        )
        if state is None:
            chain_probs = summaries.compute_chain_probs(graph.layout, probs)
            regimes = Regimes(chain_probs, log_likelihood, ess=ess, likelihood_kind=self.KIND)
            return regimes, stream_state
        mean, cov, mixture = state
        filtered = Filtered(
            mean,
            cov,
            log_likelihood,
            probs=method.unflatten_regimes(graph.layout, probs),
            distribution=mixture,
            ess=ess,
            likelihood_kind=self.KIND,
        )
        return filtered, stream_state

    def _sample_paths(self, graph: Graph, max_count: int, learning: bool = False) -> SmoothedPaths:
        """Draw `max_count` paths without derivatives, or one for each particle if that is fewer."""
        graph, nan_flag = self._prepare_graph(lax.stop_gradient(graph), learning)
        count = min(max_count, int(self.num_particles))
        step_count = _METROPOLIS_STEP_COUNT if count > 1 else _SINGLE_PATH_METROPOLIS_STEP_COUNT
        smoothed = smoothing.sample_paths(
            self.key, graph, self._build_proposal(graph), self.ess_threshold, count, step_count
        )
        return smoothed._replace(log_likelihood=smoothed.log_likelihood + nan_flag)
