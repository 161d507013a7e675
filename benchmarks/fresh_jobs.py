"""One side of one job of `fresh_process.py`: `python fresh_jobs.py function arguments results`.

Each function imports what it needs, since imports count. It returns a row of estimates for each
fit: the variances of the irregular, the level and the slope, and then of each seasonal component.
"""

import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

HORIZON = 12


def build_jaxlds_model(y, seasons):
    from jaxlds import structural

    parts = [structural.seasonal(period, harmonics=count) for period, count in seasons]
    return structural.model(y, structural.trend(), *parts)


def get_variances(fit):
    params = dict(fit.model.params)
    first = [params.pop(f"{name}.variance") for name in ("irregular", "level", "slope")]
    rest = [params[f"{name}.variance"] for name in fit.model.build.names[1:-1]]
    return np.stack([*first, *rest], -1)


def build_statsmodels_model(y, seasons):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    dummy = next((period for period, count in seasons if count is None), None)
    waves = [{"period": period, "harmonics": count} for period, count in seasons if count]
    # Its exact diffuse start is wrong for slow waves, so those get its default, a wide Gaussian.
    options = (
        {"freq_seasonal": waves, "loglikelihood_burn": 0} if waves else {"use_exact_diffuse": True}
    )
    return UnobservedComponents(y, "lltrend", seasonal=dummy, **options)


def fit_batch_with_jaxlds(ys, seasons):
    import jaxlds as jl

    return get_variances(jl.fit_each(build_jaxlds_model(ys, seasons), ys))


def fit_batch_with_ssfortran(ys, seasons):
    import ssfortran as ss

    def build_components():
        return [ss.Irregular(), ss.Trend(), *(ss.Seasonal(period) for period, _ in seasons)]

    fits = ss.fit_many([ss.StructuralModel(y, build_components()) for y in ys], compute_cov=False)
    return [np.full(3 + len(seasons), np.nan) if fit is None else fit.params for fit in fits]


def fit_in_turn_with_jaxlds(ys, seasons, diagnose=False):
    import jaxlds as jl

    rows = []
    for y in ys:
        fit = jl.fit(build_jaxlds_model(y, seasons), y)
        np.asarray(jl.forecast(fit.model, y, HORIZON).interval(0.95))
        rows.append(get_variances(fit))
        if diagnose:
            jl.diagnose(fit, y).summary()
    return rows


def fit_in_turn_with_statsmodels(ys, seasons, diagnose=False):
    rows = []
    for y in ys:
        fit = build_statsmodels_model(y, seasons).fit(
            disp=False, cov_type="approx" if diagnose else "none"
        )
        fit.get_forecast(HORIZON).conf_int()
        rows.append(fit.params)
        if diagnose:
            str(fit.summary())
    return rows


def fit_hmm_with_jaxlds(ys, regime_count):
    """It returns the log-likelihood instead."""
    import jaxlds as jl

    return [float(jl.fit(jl.initialize(y, regimes=regime_count), y).log_likelihood) for y in ys]


def fit_hmm_with_hmmlearn(ys, regime_count):
    from hmmlearn.hmm import GaussianHMM

    model = GaussianHMM(regime_count, "full", n_iter=1000, tol=1e-3, random_state=0)
    return [model.fit(y).score(y) for y in ys]


if __name__ == "__main__":
    name, argument_file, result_file = sys.argv[1:]
    warnings.simplefilter("ignore")
    results = globals()[name](*pickle.loads(Path(argument_file).read_bytes()))
    np.save(result_file, np.asarray(results, float))
