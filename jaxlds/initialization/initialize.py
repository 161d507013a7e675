"""The public `initialize`: validate the options, and dispatch to the estimator for the model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import overload

import numpy as np

from jaxlds.api import arrays, column_names, limits, validation
from jaxlds.api.arrays import Inputs, Observations, parse_count
from jaxlds.initialization import hmm, slds, subspace
from jaxlds.initialization.data import estimate_from_data
from jaxlds.models.family import HMM, SLDS
from jaxlds.models.lds import LDS

_EMISSIONS = ("gaussian", "poisson", "categorical")
_HMM_RESTARTS = 7
_LDS_RESTARTS = 4
# From this many observed values, the subspace estimate is close enough to the global maximum.
_MIN_VALUES_WITHOUT_RESTARTS = 5000


def _reject_options(context: str, **is_set_by_name: bool) -> None:
    for name, is_set in is_set_by_name.items():
        if is_set:
            raise ValueError(f"{name}= does not apply {context}")


def _count_categories(y: Observations, emission: str) -> int | None:
    """Validate discrete observations; return the number of categories, or None for counts."""
    values = np.asarray(arrays.read_data(y))
    is_invalid = (values < 0) | (values > np.floor(values))
    validation.raise_if_any("y", is_invalid, "expected a whole number of at least 0", values)
    if emission == "categorical" and values.shape[-1] > 1:
        raise ValueError(f"y has shape {values.shape}; a categorical emission has one channel")
    validation.check_data(values, None)
    if emission != "categorical":
        return None
    category_count = int(np.nanmax(values, initial=0)) + 1
    advice = "Number the categories 0, 1, 2, ..., as np.unique(y, return_inverse=True) does"
    limits.check_limit("The number of categories", category_count, limits.MAX_CATEGORIES, advice)
    return category_count


def _initialize_hmm(
    y: Observations,
    inputs: Inputs | None,
    each: bool,
    diagonal: bool,
    regime_count: int,
    emission: str,
    components: int,
    lags: int,
) -> HMM:
    if emission not in _EMISSIONS:
        raise ValueError(f"emission is {emission!r}; expected one of {_EMISSIONS}")
    lags, components = parse_count("lags", lags, 0), parse_count("components", components, 1)
    limits.check_limit("regimes * components", regime_count * components, limits.MAX_REGIMES)
    if emission == "gaussian":
        lagged_count = lags * arrays.read_data(y).shape[-1] if lags else 0
        limits.check_limit("lags * channels", lagged_count, limits.MAX_STATES)
        feature_count = lagged_count + regime_count * components
        estimate = functools.partial(
            hmm.estimate_gaussian_hmm,
            regime_count=regime_count,
            component_count=components,
            lag_count=lags,
            diagonal=diagonal,
        )
    else:
        _reject_options(
            f"to a {emission} emission", components=components > 1, lags=lags > 0, diagonal=diagonal
        )
        category_count = _count_categories(y, emission)
        feature_count = regime_count + (category_count or 0)
        estimate = functools.partial(
            hmm.estimate_discrete_hmm, regime_count=regime_count, category_count=category_count
        )
    model = estimate_from_data(estimate, y, inputs, each, feature_count)
    return dataclasses.replace(model, restarts=_HMM_RESTARTS if regime_count > 1 else 0)


def _initialize_lds(
    y: Observations, inputs: Inputs | None, each: bool, diagonal: bool, state_count: int
) -> LDS:
    estimate = functools.partial(subspace.estimate_lds, n=state_count, diagonal=diagonal)
    model = estimate_from_data(estimate, y, inputs, each, state_count)
    value_counts = (~np.isnan(arrays.read_data(y))).sum((-2, -1) if each else None)  # By model.
    needs_restarts = np.median(value_counts) < _MIN_VALUES_WITHOUT_RESTARTS
    return dataclasses.replace(model, restarts=_LDS_RESTARTS if needs_restarts else 0)


def _initialize_slds(
    y: Observations,
    inputs: Inputs | None,
    each: bool,
    diagonal: bool,
    state_count: int,
    regime_count: int,
    switching: tuple[str, ...],
) -> SLDS:
    if not switching or set(switching) - {"dynamics", "emission"}:
        raise ValueError(f"switching is {switching}; expected 'dynamics', 'emission' or both")
    estimate = functools.partial(
        slds.estimate_slds,
        n=state_count,
        regime_count=regime_count,
        switching=switching,
        diagonal=diagonal,
    )
    return estimate_from_data(estimate, y, inputs, each, state_count * regime_count)


@overload
def initialize(
    y: Observations,
    state_dim: int,
    *,
    regimes: None = None,
    inputs: Inputs | None = None,
    diagonal: bool = False,
    each: bool = False,
) -> LDS: ...


@overload
def initialize(
    y: Observations,
    state_dim: None = None,
    *,
    regimes: int,
    inputs: Inputs | None = None,
    diagonal: bool = False,
    each: bool = False,
    emission: str = "gaussian",
    components: int = 1,
    lags: int = 0,
) -> HMM: ...


@overload
def initialize(
    y: Observations,
    state_dim: int,
    *,
    regimes: int,
    inputs: Inputs | None = None,
    diagonal: bool = False,
    each: bool = False,
    switching: Sequence[str] = ("dynamics",),
) -> SLDS: ...


def initialize(
    y: Observations,
    state_dim: int | None = None,
    *,
    regimes: int | None = None,
    inputs: Inputs | None = None,
    diagonal: bool = False,
    each: bool = False,
    emission: str = "gaussian",
    components: int = 1,
    lags: int = 0,
    switching: Sequence[str] = ("dynamics",),
) -> LDS | HMM | SLDS:
    """Estimate a model from the data alone, as the starting point of a fit.

    An `LDS` comes from subspace identification by canonical variate analysis (Larimore, 1990). For
    an `HMM` or an `SLDS`, k-means proposes several segmentations into regimes, a model is estimated
    from each by least squares, and the most likely one is returned. The result is deterministic.

    The emission has a bias. The initial state is a free `Gaussian` if there are at least
    `3 * (state_dim + 1)` sequences to learn it from. With fewer, it is stationary in an `LDS`, and
    has a fixed covariance in an `SLDS`. Where local maxima are likely, the model's `restarts` is
    set: to 7 for an `HMM` with several regimes, and to 4 for an `LDS` with under 5,000 observed
    values.

    Args:
        y: Concrete observations: `(T,)`, `(T, m)`, a batch `(N, T, m)`, a list of sequences or a
            `Panel`. NaN marks a missing value.
        state_dim: The number of continuous states, n.
        regimes: The number of regimes, K.
        inputs: `(T, k)` or `(N, T, k)`. They drive the emission and the dynamics, not the chain.
        diagonal: If True, the emission covariance is diagonal, and is stored as a vector.
        each: If True, return a stack with one model per sequence, as `fit_each` takes. Otherwise
            return one model for all sequences.
        emission: For an `HMM`: `"gaussian"`, `"poisson"` or `"categorical"`. Categories are
            numbered 0, 1, 2, ..., in one channel.
        components: For a Gaussian `HMM` without lags or inputs: the number of mixture components
            in each regime.
        lags: For a Gaussian `HMM`: the order of its autoregression.
        switching: For an `SLDS`: the blocks that vary by regime, `"dynamics"`, `"emission"` or
            both.

    Returns:
        An `LDS` given only `state_dim`, an `HMM` given only `regimes`, and an `SLDS` given both.
        Its arrays are NumPy arrays in the floating-point dtype of `y`.

    Raises:
        TypeError: If neither `state_dim` nor `regimes` is given, or the data are traced.
        ValueError: If an option does not apply to the kind of model, a count is out of range, the
            data are invalid, or `each` is True and `y` is one sequence.
        MemoryError: If the regressions would not fit in memory.

    Example:
        >>> import jaxlds as jl
        >>> import numpy as np
        >>> y = np.random.default_rng(0).normal(size=(100, 3))
        >>> model = jl.initialize(y, state_dim=2)
        >>> type(model).__name__, model.dynamics.weights.shape, model.emission.weights.shape
        ('LDS', (2, 2), (3, 2))
    """
    if state_dim is None and regimes is None:
        raise TypeError("initialize needs state_dim for an LDS, regimes for an HMM, or both")
    switching = (switching,) if isinstance(switching, str) else tuple(switching)
    if state_dim is None or regimes is None:
        _reject_options("without both state_dim and regimes", switching=switching != ("dynamics",))
    y, channel_names = column_names.align_columns("y", y, None)
    inputs, input_names = column_names.align_columns("inputs", inputs, None)
    regime_count = 1 if regimes is None else parse_count("regimes", regimes, 1, limits.MAX_REGIMES)
    model: LDS | HMM | SLDS
    if state_dim is None:
        model = _initialize_hmm(y, inputs, each, diagonal, regime_count, emission, components, lags)
    else:
        n = parse_count("state_dim", state_dim, 1, limits.MAX_STATES)
        _reject_options(
            "with state_dim",
            emission=emission != "gaussian",
            components=components > 1,
            lags=bool(lags),
        )
        if regimes is None:
            model = _initialize_lds(y, inputs, each, diagonal, n)
        else:
            model = _initialize_slds(y, inputs, each, diagonal, n, regime_count, switching)
    return column_names.set_names(model, channel_names, input_names)
