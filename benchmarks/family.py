"""Time the HMM, the nonlinear filters and the particle filters beside their peers, in float32.

Both sides run under jit: jaxlds on the whole batch, and a JAX peer under vmap. A row is printed
only once the answers agree. Times are in ns per step, and per sequence or particle.
"""

import argparse
import functools

import cuthbert
import jax
import jax.numpy as jnp
import numpy as np
import smcx
from cuthbert.smc import particle_filter
from cuthbertlib.resampling import adaptive, systematic
from dynamax import hidden_markov_model as dynamax_hmm
from dynamax import nonlinear_gaussian_ssm as dynamax_nonlinear
from dynamax.slds import inference as dynamax_slds
from hmmlearn.hmm import GaussianHMM
from jax.scipy.stats import norm
from timing import check_agreement, measure_best_time, time_call

import jaxlds as jl

TARGETS = {"hmm": 5, "one hmm sequence": 2, "nonlinear": 5, "bootstrap": 2, "rao-blackwell": 2}
KEY, EM_STEPS = jax.random.key(0), 10


def print_comparison(group, label, units, ours, peers):
    for _ in range(3):  # Interleaved, so that drift in the machine's speed affects both sides.
        ours, *others = (
            x._replace(seconds=min(x.seconds, measure_best_time(x.call))) if x.seconds < 0.1 else x
            for x in (ours, *peers.values())
        )
        peers = dict(zip(peers, others, strict=True))
    ratio = min(peer.seconds for peer in peers.values()) / ours.seconds
    others = ", ".join(f"{name} {peer.seconds * 1e9 / units:.0f}" for name, peer in peers.items())
    print(
        f"{label:42} {ours.seconds * 1e9 / units:6.1f} ns {ratio:5.1f}x "
        f"compile {ours.compile_seconds:4.1f} s | {others}",
        *["MISSED"] * (ratio < TARGETS[group]),
        flush=True,
    )


def time_jitted(function, *args):
    function = jax.jit(function)
    return time_call(lambda: function(*args))


def simulate_batch(model, count, steps):
    return jax.vmap(lambda key: jl.simulate(key, model, steps)[1])(jax.random.split(KEY, count))


def compare_hmm(regimes, channels, count, steps):
    rng = np.random.default_rng(0)
    initial, means = np.full(regimes, 1 / regimes), 2 * rng.normal(size=(regimes, channels))
    transition = 0.8 * np.eye(regimes) + 0.2 * rng.dirichlet([5] * regimes, regimes)
    roots = np.eye(channels) + 0.2 * rng.normal(size=(regimes, channels, channels))
    arrays = initial, transition, means, roots @ roots.mT
    float32_arrays = [jnp.asarray(x, jnp.float32) for x in arrays]
    model = jl.HMM(
        jl.MarkovChain(*float32_arrays[:2]), jl.Gaussian(*map(jl.PerRegime, float32_arrays[2:]))
    )
    ys = simulate_batch(model, count, steps)

    peer = dynamax_hmm.GaussianHMM(regimes, channels)
    names = "initial_probs", "transition_matrix", "emission_means", "emission_covariances"
    params, properties = peer.initialize(KEY, **dict(zip(names, float32_arrays, strict=True)))

    def run_dynamax_em(params, ys):
        def step(params, _):
            statistics, totals = jax.vmap(functools.partial(peer.e_step, params))(ys)
            state = peer.initialize_m_step_state(params, properties)
            return peer.m_step(params, properties, statistics, state)[0], totals.sum()

        return jax.lax.scan(step, params, length=EM_STEPS)[0].emissions.means

    rows, lengths = np.array(ys, float).reshape(-1, channels), [steps] * count

    def create_hmmlearn_model():
        options = {"n_iter": EM_STEPS, "tol": -np.inf, "implementation": "scaling"}
        result = GaussianHMM(regimes, "full", init_params="", **options)
        result.startprob_, result.transmat_, result.means_, result.covars_ = map(np.copy, arrays)
        return result

    def map_sequences(function):
        return jax.vmap(function, (None, 0))

    learner = jl.EM(accelerate=False)
    tasks = {
        "likelihood": (
            lambda model, ys: jl.log_likelihood(model, ys).sum(keepdims=True),
            lambda *args: map_sequences(peer.marginal_log_prob)(*args).sum(keepdims=True),
            lambda: [create_hmmlearn_model().score(rows, lengths)],
        ),
        "smoother": (
            lambda model, ys: jl.smooth(model, ys).probs,
            lambda *args: map_sequences(peer.smoother)(*args).smoothed_probs,
            lambda: create_hmmlearn_model().predict_proba(rows, lengths).reshape(count, -1),
        ),
        "Viterbi": (
            jl.viterbi,
            map_sequences(peer.most_likely_states),
            lambda: create_hmmlearn_model().predict(rows, lengths).reshape(count, -1),
        ),
        "EM": (
            lambda model, ys: (
                jl.fit(model, ys, learner, max_steps=EM_STEPS, tol=0).model.emission.mean.values
            ),
            run_dynamax_em,
            lambda: create_hmmlearn_model().fit(rows, lengths).means_,
        ),
    }
    for task, (call, dynamax, other) in tasks.items():
        ours = time_jitted(call, model, ys)
        peers = {"dynamax": time_jitted(dynamax, params, ys), "hmmlearn": time_call(other)}
        for name, timing in peers.items():
            if task == "Viterbi":  # Rounding decides between paths that almost tie.
                check_agreement([np.mean(ours.result != timing.result)], [0], 2e-3, name)
            else:
                check_agreement(ours.result, timing.result, 2e-2 if task == "EM" else 2e-3, name)
        units = count * steps * (EM_STEPS if task == "EM" else 1)
        print_comparison(
            "hmm" if count > 1 else "one hmm sequence",
            f"HMM {task}, K={regimes} m={channels} N={count}",
            units,
            ours,
            peers,
        )


def advance_pendulum(z):
    return jnp.array([z[0] + 0.05 * z[1], 0.98 * z[1] - 0.25 * jnp.sin(z[0])])


def advance_lorenz(z):
    x, y, height = z
    return z + 0.01 * jnp.array([10 * (y - x), x * (28 - height) - y, x * y - 8 / 3 * height])


def advance_with_drag(z):
    return jnp.concatenate([z[:2] + 0.1 * z[2:], z[2:] * (1 - 0.01 * jnp.sqrt(z[2:] @ z[2:] + 1))])


def observe_radar(z):
    return jnp.array([jnp.hypot(z[0], z[1]), 30 * jnp.arctan2(z[1], z[0])])


NONLINEAR = {
    "pendulum": (advance_pendulum, lambda z: jnp.sin(z[:1]), [0.5, 0.0], 0.002, 1),
    "Lorenz": (advance_lorenz, lambda z: z[::2], [1.0, 1.0, 20.0], 0.05, 2),
    "radar": (advance_with_drag, observe_radar, [60.0, 10.0, 1.0, 1.0], 0.02, 2),
}


def compare_nonlinear(name, count=1000, steps=200):
    dynamics_fn, emission_fn, mean, noise, channels = NONLINEAR[name]
    mean, n = jnp.array(mean), len(mean)
    start, dynamics_cov, emission_cov = (
        0.05 * jnp.eye(n),
        noise * (jnp.eye(n) + 0.1),
        0.1 * jnp.eye(channels),
    )
    model = jl.SSM(
        jl.Gaussian(mean, start),
        jl.Nonlinear(dynamics_fn, dynamics_cov),
        jl.Nonlinear(emission_fn, emission_cov),
    )
    ys = simulate_batch(model, count, steps)
    params = dynamax_nonlinear.ParamsNLGSSM(
        mean, start, dynamics_fn, dynamics_cov, emission_fn, emission_cov
    )
    output_options = {"output_fields": ["filtered_means", "filtered_covariances"]}
    hyperparameters = dynamax_nonlinear.UKFHyperParams(1.0, 2, 0)
    filters = {
        jl.Extended(): lambda y: dynamax_nonlinear.extended_kalman_filter(
            params, y, **output_options
        ),
        jl.Unscented(): lambda y: dynamax_nonlinear.unscented_kalman_filter(
            params, y, hyperparameters, **output_options
        ),
    }
    for method, dynamax in filters.items():
        ours = time_jitted(functools.partial(jl.filter, method=method), model, ys)
        peer = time_jitted(jax.vmap(dynamax), ys)
        check_agreement(ours.result.mean, peer.result.filtered_means, 5e-3, "dynamax")
        label = f"{type(method).__name__} filter, {name}, n={n} m={channels}"
        print_comparison("nonlinear", label, count * steps, ours, {"dynamax": peer})


def compute_volatility_log_prob(y, z):
    return norm.logpdf(y, scale=jnp.exp(z / 2)).sum()


def compare_bootstrap(n, particles, steps=200):
    """Stochastic volatility in n independent channels."""
    emission = jl.Density(
        compute_volatility_log_prob, lambda key, z: jnp.exp(z / 2) * jax.random.normal(key, (n,))
    )
    dynamics = jl.Linear(0.95 * jnp.eye(n), jnp.full(n, 0.3**2))
    model = jl.SSM(jl.Gaussian(jnp.zeros(n), jnp.ones(n)), dynamics, emission)
    y = jl.simulate(KEY, model, steps)[1]

    def dynamics_fn(key, z):
        return 0.95 * z + 0.3 * jax.random.normal(key, (n,))

    def run_smcx(key, y):
        def sample_initial(key, count):
            return jax.random.normal(key, (count, n))

        result = smcx.bootstrap_filter(
            key,
            sample_initial,
            dynamics_fn,
            compute_volatility_log_prob,
            y,
            particles,
            store_history=False,
        )
        return result.marginal_loglik

    def run_cuthbert(key, y):
        # Its first state comes one transition before the first observation.
        peer = particle_filter.build_filter(
            lambda key: jax.random.normal(key, (n,)),
            lambda key, z, _: dynamics_fn(key, z),
            lambda _, z, y: compute_volatility_log_prob(y, z),
            particles,
            adaptive.ess_decorator(systematic.resampling, 0.5),
        )
        first, second = jax.random.split(key)
        states = cuthbert.filter(peer, y, peer.init_prepare(key=first), key=second)
        return states.log_normalizing_constant[-1]

    peers = {"smcx": time_jitted(run_smcx, KEY, y), "cuthbert": time_jitted(run_cuthbert, KEY, y)}
    method = jl.Particle(KEY, particles)
    for infer in (jl.log_likelihood, jl.filter):
        ours = time_jitted(lambda *x, infer=infer: infer(*x[:2], method=x[2]), model, y, method)
        for name, peer in peers.items():
            total = getattr(ours.result, "log_likelihood", ours.result)
            check_agreement([total], [peer.result], 5e-3, name)
        label = f"Bootstrap {infer.__name__}, n={n} N={particles}"
        print_comparison("bootstrap", label, particles * steps, ours, peers)


def compare_rao_blackwell(regimes, n, m, particles, steps=200):
    """Regimes are independent over time: dynamax's particles never update their last regime."""
    rng = np.random.default_rng(0)
    probs = jnp.full((regimes, regimes), 1 / regimes)
    dynamics_weights = jnp.asarray(
        0.9 * np.linalg.qr(np.eye(n) + 0.2 * rng.normal(size=(regimes, n, n)))[0]
    )
    rows, dynamics_cov, emission_cov = (
        jnp.asarray(rng.normal(size=(m, n))),
        0.3 * jnp.eye(n),
        jnp.eye(m),
    )
    model = jl.SLDS(
        jl.MarkovChain(probs[0], probs),
        jl.Gaussian(jnp.zeros(n), jnp.eye(n)),
        jl.Linear(jl.PerRegime(dynamics_weights), dynamics_cov),
        jl.Linear(rows, emission_cov),
    )
    y = jl.simulate(KEY, model, steps)[1]
    blocks = (
        jnp.zeros(n),
        jnp.eye(n),
        dynamics_weights,
        dynamics_cov,
        None,
        None,
        rows,
        emission_cov,
        None,
        None,
    )
    params = dynamax_slds.ParamsSLDS(
        dynamax_slds.DiscreteParamsSLDS(probs[0], probs, probs), dynamax_slds.LGParamsSLDS(*blocks)
    ).initialize(regimes, n, m)

    def run_dynamax(key, y):
        result = dynamax_slds.rbpfilter(particles, params, y, key)
        return (result["weights"][..., None] * result["means"]).sum(1)

    peer = time_jitted(run_dynamax, KEY, y)
    ours = time_jitted(
        lambda *x: jl.filter(*x[:2], method=jl.Particle(x[2], particles)), model, y, KEY
    )
    deviations = np.sqrt(np.diagonal(ours.result.cov, 0, 1, 2))
    check_agreement(
        [np.mean(abs(ours.result.mean - peer.result) / deviations)], [0], 0.15, "dynamax"
    )
    label = f"Rao-Blackwell, K={regimes} n={n} m={m} N={particles}"
    print_comparison("rao-blackwell", label, particles * steps, ours, {"dynamax": peer})


GROUPS = {
    "hmm": (
        compare_hmm,
        [
            (5, 2, 500, 200),
            (2, 1, 500, 200),
            (10, 4, 500, 200),
            (30, 2, 100, 200),
            (5, 2, 1, 50_000),
        ],
    ),
    "nonlinear": (compare_nonlinear, [(name,) for name in NONLINEAR]),
    "bootstrap": (compare_bootstrap, [(1, 1000), (1, 10_000), (4, 4000)]),
    "rao-blackwell": (compare_rao_blackwell, [(2, 2, 1, 100), (3, 4, 2, 100), (3, 4, 2, 300)]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(GROUPS), choices=GROUPS)
    parser.add_argument("--sizes", type=int, help="run only this many sizes of each part")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for group in options.parts:
        run, sizes = GROUPS[group]
        for size in sizes[: options.sizes]:
            run(*size)
            jax.clear_caches()


if __name__ == "__main__":
    main()
