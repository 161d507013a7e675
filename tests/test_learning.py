"""The learners, the constraints and the fit loop."""

import jax
import numpy as np
import optax
import oracle
import pytest
from examples import (
    LEARNERS,
    NILE,
    NOISE_ONLY,
    PLAIN_EM,
    all_learners,
    assert_close,
    assert_nondecreasing,
    both_learners,
    cast_pytree,
    create_example,
    create_local_level,
    create_random_covariance,
    create_random_model,
    index_batch,
    simulate_sequences,
    stack_pytrees,
)

import jaxlds as jl


def create_nile_model(q=1e3, r=1e4, unit=1.0):
    return create_local_level(q * unit**2, r * unit**2, 1e7 * unit**2).constrain(NOISE_ONLY)


@all_learners
def test_nile(learner):
    result = jl.fit(create_nile_model(), NILE, learner).check()
    assert result.model.emission.cov[0] == pytest.approx(15099.7, abs=0.2)
    assert result.model.dynamics.cov[0] == pytest.approx(1468.5, abs=0.1)
    assert result.log_likelihood == pytest.approx(-641.5856, abs=1e-4)
    assert_close(result.log_likelihood, oracle.log_likelihood(result.model, NILE[:, None]))
    assert result.history[result.steps] == result.history[-1] == result.log_likelihood


@both_learners
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nile_from_poor_initial_parameters_and_in_any_units(learner, dtype):
    for q, r, unit in [
        (1, 1, 1),
        (1e9, 1e9, 1),
        (1e-4, 1e6, 1),
        (1e6, 1e-4, 1),
        (1e3, 1e4, 1e-8),
        (1e3, 1e4, 1e6),
    ]:
        result = jl.fit(
            *cast_pytree((create_nile_model(q, r, unit), NILE * unit), dtype), learner
        ).check()
        assert result.log_likelihood.dtype == result.model.emission.cov.dtype == dtype
        assert result.log_likelihood + 100 * np.log(unit) == pytest.approx(-641.5856, abs=1e-3)
        assert result.model.dynamics.cov[0] / unit**2 == pytest.approx(1468.5, rel=0.01)


def test_first_order_optimizer_is_invariant_to_units():
    learner, histories = jl.Gradient(optax.adam(0.05)), []
    for unit in (1.0, 1e-5):
        model = create_nile_model(unit=unit).replace(
            {"emission.bias": np.zeros(1), "initial.cov": [1e4 * unit**2]}
        )
        result = jl.fit(model, NILE * unit, learner, max_steps=50, tol=0)
        histories.append(result.history + 100 * np.log(unit))
    assert histories[0][-1] > histories[0][0] + 10
    assert_close(*histories, 1e-7)


def create_ragged_example(seed):
    model, y, inputs = create_example("dense", seed)
    lengths = [7, 5, 6, 3]
    rng = np.random.default_rng(seed)
    ys = [y[:t] + rng.normal(size=(t, 2)) for t in lengths]
    return model, ys, [inputs[:t] + rng.normal(size=(t, 2)) for t in lengths]


def test_em_step_matches_the_oracle():
    for seed in range(3):
        model, ys, inputs = create_ragged_example(seed)
        result = jl.fit(model, ys, PLAIN_EM, inputs=inputs, max_steps=1, tol=0)
        assert_close(result.model, oracle.compute_em_step(model, ys, inputs))
        assert result.steps == 1


def test_order_duplicates_and_padding_change_no_em_step():
    model, ys, inputs = create_ragged_example(0)

    def pad_sequences(sequences):
        return np.array(
            [np.pad(x, ((0, 9 - len(x)), (0, 0)), constant_values=np.nan) for x in sequences]
        )

    result = jl.fit(
        model,
        pad_sequences(ys[::-1] * 2),
        PLAIN_EM,
        inputs=pad_sequences(inputs[::-1] * 2),
        max_steps=1,
        tol=0,
    )
    assert_close(result.model, oracle.compute_em_step(model, ys, inputs))


def create_masked_model(rng):
    """The free parameters include single entries of the weights, a block of Q and a full R."""
    block = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 1]], bool)
    cov = create_random_covariance(rng, 3) * (block | np.eye(3, dtype=bool))
    return (
        create_random_model(rng)
        .replace({"dynamics.cov": cov})
        .constrain(
            {
                "initial.cov": jl.Fixed(),
                "dynamics.weights": jl.Free(np.eye(3)),
                "dynamics.cov": jl.Free(block),
                "emission.weights": jl.Free([[0, 0, 0], [1, 0, 0]]),
                "emission.bias": jl.Free([1, 0]),
                "emission.input_weights": jl.Fixed(),
                "dynamics.bias": jl.Fixed(),
            }
        )
    )


def create_diagonal_model(rng):
    return create_random_model(rng, n=2, m=3, k=1, diagonal=True).constrain(
        {
            "initial": jl.Fixed(),
            "dynamics.cov": jl.Free([0, 1]),
            "dynamics.bias": jl.Fixed(),
            "emission.weights": jl.Free([[0, 0], [1, 0], [1, 1]]),
        }
    )


def create_known_noise_model(rng):
    """Free weights with fixed, time-varying noise: a full Q and a diagonal R."""
    model = create_random_model(rng, n=2, m=2, k=0)
    return model.replace(
        {
            "dynamics.cov": jl.PerStep(
                np.array([create_random_covariance(rng, 2) for _ in range(25)])
            ),
            "emission.cov": jl.PerStep(rng.uniform(0.1, 2, (25, 2))),
            "emission.bias": np.ones(2),
        }
    ).constrain({"initial": jl.Fixed()})


CONSTRAINED_MODELS = {
    "masked": create_masked_model,
    "diagonal": create_diagonal_model,
    "known noise": create_known_noise_model,
}


@pytest.mark.parametrize("create_model", CONSTRAINED_MODELS.values(), ids=CONSTRAINED_MODELS)
def test_learners_keep_the_constraints_and_reach_the_same_maximum(create_model):
    for seed in range(3):
        model = create_model(np.random.default_rng(seed))
        ys, inputs = simulate_sequences(model, seed, sequence_count=40, length=25)
        plain = jl.fit(model, ys, PLAIN_EM, inputs=inputs, max_steps=30, tol=0)
        fits = [jl.fit(model, ys, learner, inputs=inputs).check() for learner in LEARNERS.values()]
        assert_close(fits[0].log_likelihood, fits[1].log_likelihood)
        assert_close(fits[0].model, fits[1].model, 1e-3)
        for result in (plain, *fits):
            assert_nondecreasing(result.history)
            for path, initial_value in model.fields().items():
                is_fixed = ~model.free_entries(path)
                (before,), (after,) = map(
                    jax.tree.leaves, (initial_value, result.model.fields()[path])
                )
                assert after.shape == before.shape
                assert (np.asarray(after)[..., is_fixed] == before[..., is_fixed]).all()
                assert (np.asarray(after)[..., ~is_fixed] != before[..., ~is_fixed]).all()


@pytest.mark.parametrize("create_model", CONSTRAINED_MODELS.values(), ids=CONSTRAINED_MODELS)
def test_m_step_maximises_the_expected_log_density_over_free_weights(create_model):
    """The expected log-density under the old posterior has zero gradient at the new weights."""
    model = create_model(np.random.default_rng(0))
    ys, inputs = simulate_sequences(model, 0, sequence_count=40, length=25, missing_rate=0)
    ys[1, 5] = np.nan  # With different missing values, the fit reuses the previous test's programs.
    old, new = (
        jl.fit(model, ys, PLAIN_EM, inputs=inputs, max_steps=k, tol=0).model for k in (29, 30)
    )
    joint = oracle.JointGaussian(old, 25, inputs)
    means, covs, _ = map(np.array, zip(*map(joint.condition_on, ys), strict=True))
    for name, children, parents, first_step in [
        ("dynamics", joint.z, np.roll(joint.z, 1, 0), 1),
        ("emission", joint.y, joint.z, 0),
    ]:
        block, gradient = getattr(new, name), 0
        for t in range(first_step, 25):
            child, parent, weights = children[t], parents[t], np.asarray(block.weights)
            is_counted = ~np.isnan(ys[:, t, 0]) | (name == "dynamics")
            mean, cov = means[is_counted], covs[is_counted][..., parent].sum(0)
            offset = oracle.compute_offset(block, inputs, t)
            residual = mean[:, child] - mean[:, parent] @ weights.T - offset
            cross_moment = residual.T @ mean[:, parent] + cov[child] - weights @ cov[parent]
            noise = oracle.to_covariance_matrix(oracle.get_value_at(getattr(old, name).cov, t))
            gradient += np.linalg.solve(noise, cross_moment)
        assert abs(gradient[model.free_entries(f"{name}.weights")]).max() < 1e-7


def test_em_never_decreases_the_likelihood():
    kinds = ["dense", "singular", "deterministic", "repeated state", "noiseless"] * 4
    models = [create_example(kind, seed)[0] for seed, kind in enumerate(kinds)]
    ys, inputs = zip(
        *(simulate_sequences(model, 0, sequence_count=1, length=60) for model in models),
        strict=True,
    )
    initial_model = stack_pytrees(models).constrain({"initial": jl.Fixed()})
    result = jl.fit_each(
        initial_model, np.concatenate(ys), PLAIN_EM, inputs=np.array(inputs), max_steps=25, tol=0
    )
    assert_nondecreasing(result.history, 1e-7)
    assert (result.steps == 25).all()
    assert (result.history[:, -1] > result.history[:, 0]).all()
    assert (result.model.dynamics.cov[2] == 0).all()


@both_learners
def test_float32_fit_at_a_high_level_matches_float64(learner):
    truth = create_local_level(q=1.0, r=0.5).replace({"dynamics.weights": [[0.8]]})
    y = 1e4 + simulate_sequences(truth, 0, sequence_count=1, length=300)[0][0]
    model = truth.replace(
        {"initial.mean": [1e4], "dynamics.weights": [[0.5]], "dynamics.bias": [5e3]}
    )
    model = model.constrain({"initial": jl.Fixed(), "emission.weights": jl.Fixed()})
    fit32, fit64 = (
        jl.fit(*cast_pytree((model, y), dtype), learner) for dtype in (np.float32, np.float64)
    )
    assert fit32.converged and fit64.converged
    assert_close(fit32.model.dynamics.weights, fit64.model.dynamics.weights, 0.005)
    assert fit32.log_likelihood == pytest.approx(float(fit64.log_likelihood), abs=0.1)


@both_learners
def test_maximum_at_zero_variance_converges(learner):
    y = np.cos(np.pi * np.arange(100))  # Less persistent than any random walk plus noise.
    result = jl.fit(create_local_level().constrain(NOISE_ONLY), y, learner).check()
    assert result.model.dynamics.cov[0] < 1e-9


def test_fit_composes_with_jit_and_vmap():
    ys = np.stack([NILE, NILE[::-1]])[..., None]
    mapped = jax.jit(jax.vmap(lambda y: jl.fit(create_nile_model(), y)))(ys)
    for i, y in enumerate(ys):
        assert_close(index_batch(mapped.model, i), jl.fit(create_nile_model(), y).model, 1e-6)


def test_failure_gives_no_estimates_and_keeps_the_history():
    result = jl.fit(create_nile_model(), NILE, jl.Gradient(optax.sgd(1e9)))
    assert result.status == jl.Status.FAILED
    assert np.isnan([result.log_likelihood, *result.model.emission.cov]).all()
    assert_close(result.history[-1], oracle.log_likelihood(create_nile_model(), NILE[:, None]))
    with pytest.raises(RuntimeError, match="FAILED"):
        result.check()


def test_unconstrained_supports_a_custom_optimization_loop():
    model = create_masked_model(np.random.default_rng(0))
    params, build = jl.unconstrained(model)
    assert_close(build(params), model)
    assert sum(x.size for x in params.values()) == 3 + 3 + 3 + 6 + 1 + 3 + 1
    perturbed = build(jax.tree.map(lambda x: x - 2.5, params))
    assert np.linalg.eigvalsh(perturbed.dynamics.cov).min() > 0
    assert perturbed.dynamics.cov[1, 1] == model.dynamics.cov[1, 1]
    params, build = jl.unconstrained(stack_pytrees([model, perturbed]))
    assert_close(build(params), stack_pytrees([model, perturbed]))

    params, build = jl.unconstrained(create_nile_model())
    optimizer = optax.adam(0.05)

    def run_step(carry, _):
        params, state = carry
        updates, state = optimizer.update(
            jax.grad(lambda p: -jl.log_likelihood(build(p), NILE))(params), state
        )
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(run_step, (params, optimizer.init(params)), length=400)
    assert build(params).dynamics.cov[0] == pytest.approx(1468.5, abs=0.1)
