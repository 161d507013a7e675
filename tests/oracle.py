"""An independent oracle: the joint Gaussian of all states and observations, in NumPy."""

import numpy as np
from scipy.linalg import null_space, solve_discrete_lyapunov

import jaxlds as jl


def get_value_at(field, t):
    """The value of a field, constant or `PerStep`, at step `t`."""
    return np.asarray(field.values[t] if isinstance(field, jl.PerStep) else field, float)


def to_covariance_matrix(cov):
    return np.diag(cov) if cov.ndim == 1 else cov


def compute_offset(block, inputs, t):
    total = np.zeros(len(get_value_at(block.weights, t)))
    if block.bias is not None:
        total += get_value_at(block.bias, t)
    if block.input_weights is not None:
        total += get_value_at(block.input_weights, t) @ inputs[t]
    return total


def compute_initial_state(model, n):
    """Return `(mean, cov, diffuse_indices)`. A diffuse state may have any finite variance."""
    if isinstance(model.initial, jl.Gaussian):
        return model.initial.mean, to_covariance_matrix(get_value_at(model.initial.cov, 0)), []
    gaussian, stationary, diffuse = map(
        model.get_initial_states, (jl.Gaussian, jl.Stationary, jl.Diffuse)
    )
    mean, cov = np.zeros(n), np.eye(n)
    if len(gaussian):
        mean[gaussian], cov[np.ix_(gaussian, gaussian)] = (
            model.initial.mean,
            to_covariance_matrix(get_value_at(model.initial.cov, 0)),
        )
    if len(stationary):
        block, dynamics = np.ix_(stationary, stationary), model.dynamics
        weights = get_value_at(dynamics.weights, 1)[block]
        cov[block] = solve_discrete_lyapunov(
            weights, to_covariance_matrix(get_value_at(dynamics.cov, 1))[block]
        )
        if dynamics.bias is not None:
            mean[stationary] = np.linalg.solve(
                np.eye(len(stationary)) - weights, get_value_at(dynamics.bias, 1)[stationary]
            )
    return mean, cov, diffuse


class JointGaussian:
    """The distribution of the vector (z[0], ..., z[T-1], y[0], ..., y[T-1]).

    Attributes:
        z: The indices of the states in the vector, `(T, n)`.
        y: The indices of the observations, `(T, m)`.
        mean: The mean, with the diffuse states at zero.
        cov: The covariance, without the infinite part.
        diffuse_loadings: The derivative of the vector with respect to each diffuse initial state.
    """

    def __init__(self, model, steps, inputs=None):
        m, n = get_value_at(model.emission.weights, 0).shape
        self.z = np.arange(steps * n).reshape(steps, n)
        self.y = steps * n + np.arange(steps * m).reshape(steps, m)
        size = steps * (n + m)
        mean, cov = np.zeros(size), np.zeros((size, size))
        mean[:n], cov[:n, :n], diffuse = compute_initial_state(model, n)
        loadings = np.eye(size, n)[:, diffuse]
        for t in range(steps):
            edges = [(model.dynamics, self.z[t], self.z[t - 1])] if t else []
            for block, child, parent in [*edges, (model.emission, self.y[t], self.z[t])]:
                weights = get_value_at(block.weights, t)
                mean[child] = weights @ mean[parent] + compute_offset(block, inputs, t)
                loadings[child] = weights @ loadings[parent]
                cov[child] = weights @ cov[parent]
                cov[:, child] = cov[:, parent] @ weights.T
                cov[np.ix_(child, child)] += to_covariance_matrix(get_value_at(block.cov, t))
        self.mean, self.cov, self.diffuse_loadings = mean, cov, loadings

    def condition_on(self, y, size=None):
        """Condition on the first `len(y)` observations; return `(mean, cov, log_likelihood)`.

        The moments are those of the first `size` entries of the vector, by default all.
        """
        is_observed, kept = ~np.isnan(y), slice(size)
        index = self.y[: len(y)][is_observed]
        residual, residual_cov = y[is_observed] - self.mean[index], self.cov[np.ix_(index, index)]
        cross_cov, scaled_residual = self.cov[index, kept], np.linalg.solve(residual_cov, residual)
        gain = np.linalg.solve(residual_cov, cross_cov).T
        deviance = np.linalg.slogdet(2 * np.pi * residual_cov)[1] + residual @ scaled_residual
        mean, cov = self.mean[kept] + gain @ residual, self.cov[kept, kept] - gain @ cross_cov
        if self.diffuse_loadings.size:  # Generalised least squares for the diffuse states.
            design, loadings = self.diffuse_loadings[index], self.diffuse_loadings[kept]
            information = design.T @ np.linalg.solve(residual_cov, design)
            score, inverse = design.T @ scaled_residual, np.linalg.pinv(information, 1e-12)
            sensitivity = loadings - gain @ design
            mean = mean + sensitivity @ inverse @ score
            cov = cov + sensitivity @ inverse @ sensitivity.T
            spectrum = np.linalg.eigvalsh(information)  # A pseudo-determinant, if it is singular.
            deviance += np.log(spectrum[spectrum > 1e-12 * spectrum[-1]]).sum()
            deviance -= score @ inverse @ score
            undetermined = (abs(loadings @ null_space(information, 1e-12)) > 1e-7).any(1)
            mean[undetermined], cov[undetermined], cov[:, undetermined] = np.nan, np.inf, np.inf
        return mean, cov, -deviance / 2


def _extract_marginals(posteriors, indices):
    pairs = list(zip(posteriors, indices, strict=True))
    return (
        np.array([mean[i] for (mean, _, _), i in pairs]),
        np.array([cov[np.ix_(i, i)] for (_, cov, _), i in pairs]),
    )


def log_likelihood(model, y, inputs=None):
    return JointGaussian(model, len(y), inputs).condition_on(y, size=0)[2]


def filter(model, y, inputs=None):
    joint = JointGaussian(model, len(y), inputs)
    posteriors = [joint.condition_on(y[: t + 1]) for t in range(len(y))]
    return jl.Filtered(*_extract_marginals(posteriors, joint.z), posteriors[-1][2])


def predict(model, y, inputs=None):
    joint = JointGaussian(model, len(y), inputs)
    posteriors = [joint.condition_on(y[:t]) for t in range(len(y))]
    state = jl.Gaussian(*_extract_marginals(posteriors, joint.z))
    return jl.Predicted(
        *_extract_marginals(posteriors, joint.y), joint.condition_on(y, size=0)[2], state
    )


def smooth(model, y, inputs=None):
    joint = JointGaussian(model, len(y), inputs)
    posterior = joint.condition_on(y)
    lagged = [posterior[1][np.ix_(a, b)] for a, b in zip(joint.z[1:], joint.z, strict=False)]
    lagged = np.reshape(lagged, (len(y) - 1, *2 * joint.z.shape[1:]))
    return jl.Smoothed(*_extract_marginals([posterior] * len(y), joint.z), posterior[2], lagged)


def forecast(model, y, steps, inputs=None):
    joint = JointGaussian(model, len(y) + steps, inputs)
    posteriors = [joint.condition_on(y)] * steps
    state = jl.Gaussian(*_extract_marginals(posteriors, joint.z[len(y) :]))
    return jl.Forecast(*_extract_marginals(posteriors, joint.y[len(y) :]), posteriors[0][2], state)


def compute_em_step(model, ys, inputs):
    """One textbook EM step for a time-invariant model with every field set and free."""
    sums = dict.fromkeys(("initial", "dynamics", "emission"), 0)
    for y, u in zip(ys, inputs, strict=True):
        joint = JointGaussian(model, len(y), u)
        mean, cov, _ = joint.condition_on(y)

        def compute_second_moment(index, regressors, mean=mean, cov=cov):
            vector = np.concatenate([mean[index], regressors])
            return np.outer(vector, vector) + np.pad(
                cov[np.ix_(index, index)], (0, len(regressors))
            )

        sums["initial"] += compute_second_moment(joint.z[0], [1])
        for t in range(len(y)):
            if t:
                sums["dynamics"] += compute_second_moment(
                    [*joint.z[t], *joint.z[t - 1]], [*u[t], 1]
                )
            if not np.isnan(y[t]).all():
                sums["emission"] += compute_second_moment([*joint.y[t], *joint.z[t]], [*u[t], 1])

    def solve_regression(name, size):
        total = sums[name]
        coefficients = np.linalg.solve(total[size:, size:], total[size:, :size]).T
        explained = coefficients @ total[size:, :size]
        return coefficients, (total[:size, :size] - explained) / total[-1, -1]

    def fit_linear(name, size):
        coefficients, cov = solve_regression(name, size)
        return jl.Linear(coefficients[:, :n], cov, coefficients[:, -1], coefficients[:, n:-1])

    m, n = model.emission.weights.shape
    mean, cov = solve_regression("initial", n)
    return jl.LDS(
        jl.Gaussian(mean[:, 0], cov), fit_linear("dynamics", n), fit_linear("emission", m)
    )
