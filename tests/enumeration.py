"""An independent oracle for models with regimes: sum over every path of a short sequence."""

import itertools

import jax
import numpy as np
import oracle
from scipy import special, stats

import jaxlds as jl


def select_field(field, t, regime):
    """Return the value of `field` at time step `t` in `regime`."""
    if isinstance(field, jl.PerStep):
        field = jax.tree.map(lambda x: x[t], field.values)
    return field.values[regime] if isinstance(field, jl.PerRegime) else field


def compute_path_prior(chain, path, inputs):
    probability = chain.initial[path[0]]
    for t in range(1, len(path)):
        row = select_field(chain.transition, t, None)[path[t - 1]]
        if chain.input_weights is not None:
            row = row * np.exp(select_field(chain.input_weights, t, path[t - 1]) @ inputs[t])
        probability *= row[path[t]] / row.sum()
    return probability


def _compute_normal_density(y, mean, cov):
    observed_mask = ~np.isnan(y)
    return stats.multivariate_normal.pdf(
        y[observed_mask],
        mean[observed_mask],
        oracle.to_covariance_matrix(cov)[np.ix_(observed_mask, observed_mask)],
    )


def compute_emission_density(emission, y, t, regime, inputs):
    fields = {name: select_field(x, t, regime) for name, x in vars(emission).items()}
    if np.isnan(y[t]).all():
        return 1.0
    input_effect = 0 if fields.get("input_weights") is None else fields["input_weights"] @ inputs[t]
    match emission:
        case jl.Gaussian():
            return _compute_normal_density(y[t], fields["mean"], fields["cov"])
        case jl.Mixture():
            return fields["probs"] @ [
                _compute_normal_density(y[t], *x)
                for x in zip(fields["mean"], fields["cov"], strict=True)
            ]
        case jl.Poisson():
            return np.nanprod(stats.poisson.pmf(y[t], fields["rate"] * np.exp(input_effect)))
        case jl.Categorical():
            return special.softmax(np.log(fields["probs"]) + input_effect)[int(y[t, 0])]
    return _compute_normal_density(y[t], fields["bias"] + input_effect, fields["cov"])


def compute_autoregression_moments(emission, y, path, inputs):
    """Return the mean and covariance of the flattened `y` given `path`, and `first_step`.

    `first_step` follows the first p fully observed time steps. Earlier steps are constants.
    """
    (steps, m), lags = y.shape, np.shape(select_field(emission.weights, 0, 0))[1] // y.shape[1]
    first_step = next(t for t in range(lags, steps + 1) if not np.isnan(y[t - lags : t]).any())
    mean, loadings = np.nan_to_num(y), np.zeros((steps, m, steps, m))
    for t in range(first_step, steps):
        fields = {name: select_field(x, t, path[t]) for name, x in vars(emission).items()}
        input_effect = 0 if fields["input_weights"] is None else fields["input_weights"] @ inputs[t]
        mean[t] = (
            fields["weights"] @ mean[t - lags : t][::-1].ravel() + fields["bias"] + input_effect
        )
        past = loadings[t - lags : t][::-1].reshape(lags * m, steps, m)
        loadings[t] = np.tensordot(fields["weights"], past, 1)
        loadings[t, :, t] = np.linalg.cholesky(oracle.to_covariance_matrix(fields["cov"]))
    loadings = loadings.reshape(y.size, y.size)
    return mean.ravel(), loadings @ loadings.T, first_step


def condition_autoregression(emission, y, path, inputs):
    """Return the density of `y` given `path`, and its posterior mean and variance (T, m)."""
    mean, cov, first_step = compute_autoregression_moments(emission, y, path, inputs)
    observed_mask = (~np.isnan(y) & (np.arange(len(y)) >= first_step)[:, None]).ravel()
    residuals = (y.ravel() - mean)[observed_mask]
    observed_cov = cov[np.ix_(observed_mask, observed_mask)]
    gain = np.linalg.solve(observed_cov, cov[observed_mask]).T
    deviance = residuals @ np.linalg.solve(observed_cov, residuals)
    deviance += np.linalg.slogdet(2 * np.pi * observed_cov)[1]
    moments = mean + gain @ residuals, np.diag(cov - gain @ cov[observed_mask])
    return np.exp(-deviance / 2), *(x.reshape(y.shape) for x in moments)


def enumerate_hmm_paths(model, y, inputs=None):
    """Return every regime path (paths, T), and the joint density of each with `y`."""
    regime_count, steps = len(model.chain.initial), range(len(y))
    paths = np.array(list(itertools.product(range(regime_count), repeat=len(y))))
    priors = np.array([compute_path_prior(model.chain, path, inputs) for path in paths])
    if getattr(model.emission, "weights", None) is not None:
        densities = [condition_autoregression(model.emission, y, path, inputs)[0] for path in paths]
        return paths, priors * densities
    density_table = np.array(
        [
            [compute_emission_density(model.emission, y, t, k, inputs) for k in range(regime_count)]
            for t in steps
        ]
    )
    return paths, priors * density_table[steps, paths].prod(1)


def compute_regime_probs(paths, weights):
    return np.einsum("p,ptk->tk", weights / weights.sum(), np.eye(paths.max() + 1)[paths])


def compute_mixture_interval(level, weights, means, variances):
    """Return the central interval of a Gaussian mixture along the first axis, by bisection."""
    tails = np.reshape([1 - level, 1 + level], (2, *(1,) * (means.ndim - 1))) / 2
    low, high = np.full((2, 2, *means.shape[1:]), np.reshape([-1e4, 1e4], (2, *(1,) * means.ndim)))
    for _ in range(60):
        middle = (low + high) / 2
        cdfs = special.ndtr((middle[:, None] - means) / np.sqrt(variances))
        is_above = np.tensordot(weights / weights.sum(), cdfs, (0, 1)) >= tails
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return tuple(high)


def build_conditional_lds(model, path):
    """Return the LDS that the SLDS `model` reduces to, given the regimes in `path`."""

    def condition_block(block):
        fields = ([select_field(x, t, k) for t, k in enumerate(path)] for x in vars(block).values())
        return jl.Linear(*(None if x[0] is None else jl.PerStep(np.array(x)) for x in fields))

    initial = jl.Gaussian(*(select_field(x, 0, path[0]) for x in vars(model.initial).values()))
    return jl.LDS(initial, condition_block(model.dynamics), condition_block(model.emission))


class SwitchingPosterior:
    """The posterior of an SLDS: the regimes' `probs`, and the moments of (states, observations)."""

    def __init__(self, model, y, inputs=None, steps=None):
        paths = itertools.product(range(len(model.chain.initial)), repeat=steps or len(y))
        priors = {path: compute_path_prior(model.chain, path, inputs) for path in paths}
        paths = np.array([path for path, prior in priors.items() if prior > 0])
        joints = [
            oracle.JointGaussian(build_conditional_lds(model, path), len(path), inputs)
            for path in paths
        ]
        means, covs, log_weights = map(
            np.array, zip(*(joint.condition_on(y) for joint in joints), strict=True)
        )
        log_weights += np.log([priors[tuple(path)] for path in paths])
        weights, self.z, self.y = special.softmax(log_weights), joints[0].z, joints[0].y
        self.log_likelihood = special.logsumexp(log_weights)
        self.probs = compute_regime_probs(paths, weights)
        self.weights, self.means, self.variances = weights, means, np.diagonal(covs, 0, 1, 2)
        self.mean = weights @ means
        offsets = means - self.mean
        self.cov = np.tensordot(weights, covs, 1) + (offsets.T * weights) @ offsets

    def get_moments(self, index):
        return self.mean[index], self.cov[index[..., :, None], index[..., None, :]]

    @property
    def cross_cov(self):
        return self.cov[self.z[1:, :, None], self.z[:-1, None]]
