"""A custom emission, method and learner, each defined entirely outside the package."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import NILE, NOISE_ONLY, assert_close, both_learners, create_local_level
from scipy import stats

import jaxlds as jl
from jaxlds.extend import Proposal

KEY = jax.random.key(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogNormal(jl.Emission):
    mean: Any
    log_sd: Any
    weights: Any = None

    POSITIVE: ClassVar = ("log_sd",)
    TYPICAL: ClassVar = 1.0

    def log_prob(self, y, effect):
        return jax.scipy.stats.norm.logpdf(jnp.log(y), self.mean + effect, self.log_sd) - jnp.log(y)

    def sample(self, key, effect):
        return jnp.exp(self.mean + effect + self.log_sd * jax.random.normal(key, effect.shape))

    def moments(self, effect):
        mean = jnp.exp(self.mean + effect + self.log_sd**2 / 2)
        return mean, mean**2 * jnp.expm1(self.log_sd**2)

    @staticmethod
    def unsupported(y, rows):
        return y <= 0, "a positive number"


def test_custom_emission_in_a_hidden_markov_model(tmp_path):
    """A log-normal HMM of y is equivalent to a Gaussian HMM of log(y)."""
    chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]])
    means = jl.PerRegime([[0.0], [2.0]])
    model = jl.HMM(chain, LogNormal(means, [0.5]))
    y = np.array(jl.simulate(KEY, model, 100)[1])
    y[10] = np.nan
    fit = jl.fit(model, y).check()
    gaussian_fit = jl.fit(jl.HMM(chain, jl.Gaussian(means, [0.25])), np.log(y))
    assert_close(fit.log_likelihood, gaussian_fit.log_likelihood - np.nansum(np.log(y)), 1e-8)
    assert_close(fit.model.emission.log_sd**2, gaussian_fit.model.emission.cov, 1e-4)
    future = jl.forecast(model, y, 1)
    assert_close(future.mean[0, 0], future.probs[0] @ stats.lognorm.mean(0.5, scale=np.exp([0, 2])))
    jl.save(tmp_path / "model.npz", fit.model)
    assert_close(jl.load(tmp_path / "model.npz", like=model), fit.model, 0)
    with pytest.raises(ValueError, match=r"y\[0, 0\] is -1.0; expected a positive number"):
        jl.fit(model, [-1.0])
    with pytest.raises(ValueError, match=r"emission.log_sd\[0\] is -1.0"):
        jl.forecast(model.replace({"emission.log_sd": [-1.0]}), y, 1)


def test_custom_emission_over_a_continuous_state():
    level, y = create_local_level(r=0.25), np.exp([0.3, np.nan, 1.0, 0.2])
    model = jl.SSM(level.initial, level.dynamics, LogNormal([0.0], [0.5], [[1.0]]))
    actual = jl.smooth(model, y, method=jl.Particle(KEY, 20_000))
    assert_close(actual.mean, jl.smooth(level, np.log(y)).mean, 0.03)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counts(jl.Emission):
    visits: Any  # A Poisson rate.

    POSITIVE: ClassVar = ("visits",)
    IS_COUNTED: ClassVar = True

    def log_prob(self, y, effect):
        return jax.scipy.stats.poisson.logpmf(y, self.visits)

    def sample(self, key, effect):
        return jax.random.poisson(key, self.visits + effect)

    def moments(self, effect):
        return self.visits, self.visits


@both_learners
def test_counted_emission_is_learned_with_any_field_name(learner):
    y = np.random.default_rng(0).poisson(np.repeat([1, 6] * 2, 20)).astype(float)
    y[7] = np.nan
    chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
    model = jl.HMM(chain, Counts(jl.PerRegime([[0.5], [3.0]]))).constrain({"chain": jl.Fixed()})
    fitted = jl.fit(model, y, learner).check().model
    # At the maximum, each rate is the mean of y under its regime's posterior probabilities.
    rates = fitted.emission.visits
    probs = np.array(jl.smooth(jl.HMM(chain, jl.Poisson(rates)), y).probs)[~np.isnan(y)]
    assert_close(rates.values[:, 0], y[~np.isnan(y)] @ probs / probs.sum(0), 1e-4)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Memoryless(jl.Method):
    """Uses the initial regime probabilities at every time step, as a mixture model does."""

    JOINT: ClassVar = False

    def objection(self, model):
        return "it has a continuous state" if model.has_state else None

    def objective(self, graph):
        transition = jnp.broadcast_to(graph.fixed["chain.first"], graph.fixed["chain.next"].shape)
        return jl.ForwardBackward().objective(
            graph._replace(fixed=graph.fixed | {"chain.next": transition})
        )


def test_custom_method_computes_and_maximises_its_likelihood():
    chain, y = jl.MarkovChain([0.25, 0.75], np.eye(2)), np.array([0.5, 2.0, -1.0])
    model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [2.0]]), [1.0]))
    expected = np.log(stats.norm.pdf(y[:, None], [0, 2]) @ chain.initial).sum()
    assert_close(jl.log_likelihood(model, y, method=Memoryless()), expected)
    with pytest.raises(NotImplementedError, match=r"Memoryless\(\) has no smooth"):
        jl.smooth(model, y, method=Memoryless())
    model = model.constrain({"chain.transition": jl.Fixed(), "emission": jl.Fixed()})
    mixing_probs = jl.fit(model, y, method=Memoryless()).check().model.chain.initial
    joint = stats.norm.pdf(y[:, None], [0, 2]) * np.asarray(mixing_probs)
    assert_close(mixing_probs, (joint / joint.sum(1, keepdims=True)).mean(0), 1e-4)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class HalfStepLearner(jl.Learner):
    def init(self, objective):
        return None

    def step(self, state, objective, evaluation):
        trial = jax.tree.map(
            lambda x, dx: x + dx / 2,
            evaluation.point,
            evaluation.preconditioner.apply(evaluation.gradient),
        )
        return Proposal(None, jnp.ones((), bool), trial, jnp.zeros_like(evaluation.value))


def test_custom_learner_reaches_the_maximum():
    level = create_local_level(q=1e3, r=1e3)
    model = jl.LDS(jl.Diffuse(), level.dynamics, level.emission).constrain(NOISE_ONLY)
    fit = jl.fit(model, NILE, HalfStepLearner()).check()
    assert abs(fit.log_likelihood + 633.4646) < 1e-3  # Durbin and Koopman's maximum.
