"""The components of a structural model (Harvey, 1989; Durbin and Koopman, 2012, chapter 3).

Each component describes its parameters and its states, and `sum.py` assembles the matrices. The
names of the component classes and of their fields are part of the file format.
"""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxlds.api.arrays import parse_count
from jaxlds.models.constraints import Between, Constraint, Free, Invertible, Positive, Stable
from jaxlds.models.initial import Diffuse, Stationary
from jaxlds.typing import Array, HostArray, Scalar

# A matrix entry: a Python number if it is constant, and a JAX scalar if it depends on a parameter.
Coefficient: TypeAlias = float | Scalar
ParameterValues: TypeAlias = Mapping[str, Array]  # By path, such as "level.variance".
InitialKind: TypeAlias = type[Diffuse] | type[Stationary]

_DAMPING_BOUNDS = Between(0, 0.999)


class StateSpec(NamedTuple):
    """One state of a component, and its entries in the model's matrices."""

    name: str
    # Its row of the transition matrix, keyed by the index of a state within the same component.
    weights: dict[int, Coefficient]
    variance: Coefficient = 0  # Of its process noise.
    loading: Coefficient = 0  # Its emission weight.
    initial: InitialKind = Diffuse


class ParameterSpec(NamedTuple):
    """The constraint on one parameter, and the value from which a fit starts."""

    constraint: Constraint
    # For a variance, this is a fraction of the variance of the first differences of the data.
    initial_value: float | HostArray


def _declare_variance(
    name: str, fraction: float | HostArray, is_stochastic: bool = True
) -> dict[str, ParameterSpec]:
    return {f"{name}.variance": ParameterSpec(Positive(), fraction)} if is_stochastic else {}


def _build_rotating_pair(
    name: str,
    cosine: Coefficient,
    sine: Coefficient,
    first_index: int,
    variance: Coefficient,
    initial: InitialKind,
) -> list[StateSpec]:
    """Build two states with transition [[cosine, sine], [-sine, cosine]]; the first is observed."""
    second_index = first_index + 1
    return [
        StateSpec(name, {first_index: cosine, second_index: sine}, variance, 1, initial),
        StateSpec(f"{name}*", {first_index: -sine, second_index: cosine}, variance, 0, initial),
    ]


@dataclasses.dataclass(frozen=True)
class Component(abc.ABC):
    """One additive term of a structural model."""

    name: str

    @property
    def size(self) -> int:
        """The number of states, or of input columns, computed without building them."""
        return 1

    @abc.abstractmethod
    def get_parameters(self) -> dict[str, ParameterSpec]:
        """Return the component's parameters, by path."""

    @abc.abstractmethod
    def build_states(self, params: ParameterValues) -> list[StateSpec]:
        """Build the component's states for the given parameter values."""


@dataclasses.dataclass(frozen=True)
class Level(Component):
    """The component that `level` returns."""

    stochastic: bool

    def get_parameters(self) -> dict[str, ParameterSpec]:
        return _declare_variance("level", 0.1, self.stochastic)

    def build_states(self, params: ParameterValues) -> list[StateSpec]:
        return [StateSpec("level", {0: 1}, params.get("level.variance", 0), loading=1)]


@dataclasses.dataclass(frozen=True)
class Trend(Level):
    """The component that `trend` returns."""

    stochastic_slope: bool
    damped: bool

    @property
    def size(self) -> int:
        return 2

    def get_parameters(self) -> dict[str, ParameterSpec]:
        variance = _declare_variance("slope", 0.03, self.stochastic_slope)
        damping = {"slope.damping": ParameterSpec(_DAMPING_BOUNDS, 0.9)} if self.damped else {}
        return super().get_parameters() | variance | damping

    def build_states(self, params: ParameterValues) -> list[StateSpec]:
        (level_state,) = super().build_states(params)
        slope_state = StateSpec(
            "slope",
            {1: params.get("slope.damping", 1)},
            params.get("slope.variance", 0),
            initial=Stationary if self.damped else Diffuse,
        )
        return [level_state._replace(weights={0: 1, 1: 1}), slope_state]


@dataclasses.dataclass(frozen=True)
class Seasonal(Component):
    """The component that `seasonal` returns."""

    period: float
    harmonics: int | None
    stochastic: bool

    @property
    def size(self) -> int:
        if self.harmonics is None:
            return int(self.period) - 1
        return 2 * self.harmonics - (2 * self.harmonics == self.period)

    def get_parameters(self) -> dict[str, ParameterSpec]:
        return _declare_variance(self.name, 0.03 / (self.harmonics or 1) ** 2, self.stochastic)

    def build_states(self, params: ParameterValues) -> list[StateSpec]:
        variance = params.get(f"{self.name}.variance", 0)
        if self.harmonics is None:
            return self._build_dummy_states(variance)
        return self._build_trigonometric_states(self.harmonics, variance)

    def _build_dummy_states(self, variance: Coefficient) -> list[StateSpec]:
        lags = range(int(self.period) - 1)
        lagged_states = [StateSpec(f"{self.name}.lag{lag}", {lag - 1: 1}) for lag in lags[1:]]
        return [StateSpec(self.name, dict.fromkeys(lags, -1), variance, loading=1), *lagged_states]

    def _build_trigonometric_states(self, harmonics: int, variance: Coefficient) -> list[StateSpec]:
        states: list[StateSpec] = []
        for harmonic in range(1, harmonics + 1):
            name, index = f"{self.name}.harmonic{harmonic}", len(states)
            angle = 2 * math.pi * harmonic / self.period
            if 2 * harmonic == self.period:  # The Nyquist frequency has no phase, so one state.
                states.append(StateSpec(name, {index: -1}, variance, loading=1))
            else:
                # An exact zero keeps the matrix sparse; `math.cos(pi / 2)` is 6e-17.
                cosine = 0 if 4 * harmonic == self.period else math.cos(angle)
                sine = math.sin(angle)
                states += _build_rotating_pair(name, cosine, sine, index, variance, Diffuse)
        return states


@dataclasses.dataclass(frozen=True)
class Cycle(Component):
    """The component that `cycle` returns."""

    shortest: float
    longest: float
    damped: bool

    @property
    def size(self) -> int:
        return 2

    def get_parameters(self) -> dict[str, ParameterSpec]:
        geometric_mean = (self.shortest * self.longest) ** 0.5
        parameters = _declare_variance(self.name, 0.2)
        parameters[f"{self.name}.period"] = ParameterSpec(
            Between(self.shortest, self.longest), geometric_mean
        )
        if self.damped:
            parameters[f"{self.name}.damping"] = ParameterSpec(_DAMPING_BOUNDS, 0.85)
        return parameters

    def build_states(self, params: ParameterValues) -> list[StateSpec]:
        angle = 2 * math.pi / params[f"{self.name}.period"]
        damping, variance = params.get(f"{self.name}.damping", 1), params[f"{self.name}.variance"]
        cosine, sine = damping * jnp.cos(angle), damping * jnp.sin(angle)
        initial: InitialKind = Stationary if self.damped else Diffuse
        return _build_rotating_pair(self.name, cosine, sine, 0, variance, initial)


@dataclasses.dataclass(frozen=True)
class Regression(Component):
    """The component that `regression` returns."""

    columns: int
    drifting: bool

    @property
    def size(self) -> int:
        return self.columns

    def get_parameters(self) -> dict[str, ParameterSpec]:
        if self.drifting:
            return _declare_variance(self.name, np.full(self.columns, 0.03))
        return {f"{self.name}.weights": ParameterSpec(Free(), np.zeros(self.columns))}

    def build_states(self, params: ParameterValues) -> list[StateSpec]:
        if not self.drifting:
            return []
        # An input replaces each loading at every step. The placeholder is a JAX scalar, because a
        # Python 0 would mark the entry as constant.
        return [
            StateSpec(f"{self.name}.weight{index}", {index: 1}, variance, loading=jnp.zeros(()))
            for index, variance in enumerate(params[f"{self.name}.variance"])
        ]


@dataclasses.dataclass(frozen=True)
class Arma(Component):
    """The component that `arma` returns."""

    p: int
    q: int

    @property
    def size(self) -> int:
        return max(self.p, self.q + 1)

    def get_parameters(self) -> dict[str, ParameterSpec]:
        parameters = _declare_variance(self.name, 0.5)
        if self.p:
            parameters[f"{self.name}.ar"] = ParameterSpec(Stable(), 0.5 * np.eye(1, self.p)[0])
        if self.q:
            parameters[f"{self.name}.ma"] = ParameterSpec(Invertible(), 0.1 * np.eye(1, self.q)[0])
        return parameters

    def build_states(self, params: ParameterValues) -> list[StateSpec]:
        ar: list[Coefficient] = list(params.get(f"{self.name}.ar", ()))
        ma: list[Coefficient] = list(params.get(f"{self.name}.ma", ()))
        ma += [0] * (self.p - 1 - self.q)
        variance = params[f"{self.name}.variance"]
        current_state = StateSpec(self.name, dict(enumerate(ar)), variance, 1, Stationary)
        lagged_states = [
            StateSpec(f"{self.name}.lag{lag}", {lag - 1: 1}, 0, coefficient, Stationary)
            for lag, coefficient in enumerate(ma, 1)
        ]
        return [current_state, *lagged_states]


def level(stochastic: bool = True) -> Component:
    """Create a local level: a random walk with a diffuse initial state.

    The component adds `level[t]` to the observation::

        level[t] = level[t-1] + N(0, level.variance)

    Args:
        stochastic: If False, the level is an unknown constant and has no parameter.

    Returns:
        A component for `structural.model`.

    Example:
        >>> from jaxlds import structural
        >>> model = structural.model([3.0, 5.0, 4.0, 8.0], structural.level())
        >>> sorted(model.params)
        ['irregular.variance', 'level.variance']
    """
    return Level("level", stochastic)


def trend(
    *, damped: bool = False, stochastic_level: bool = True, stochastic_slope: bool = True
) -> Component:
    """Create a local linear trend: a level and its slope.

    The component adds `level[t]` to the observation::

        level[t] = level[t-1] + slope[t-1] + N(0, level.variance)
        slope[t] = slope.damping * slope[t-1] + N(0, slope.variance)

    The initial level is diffuse. The initial slope is stationary if damped, and otherwise diffuse.

    Args:
        damped: If True, `slope.damping` is a parameter between 0 and 0.999, so the slope decays
            to zero. Otherwise it is 1, and the slope is a random walk.
        stochastic_level: If False, `level.variance` is zero and is not a parameter.
        stochastic_slope: If False, `slope.variance` is zero and is not a parameter.

    Returns:
        A component for `structural.model`.

    Raises:
        ValueError: If `damped` is True and `stochastic_slope` is False.

    Example:
        >>> from jaxlds import structural
        >>> model = structural.model([3.0, 5.0, 4.0, 8.0], structural.trend(damped=True))
        >>> sorted(model.params)
        ['irregular.variance', 'level.variance', 'slope.damping', 'slope.variance']
    """
    if damped and not stochastic_slope:
        raise ValueError(
            "With damped=True and stochastic_slope=False the slope is always zero; use level()"
        )
    return Trend("trend", stochastic_level, stochastic_slope, damped)


def seasonal(period: float, harmonics: int | None = None, *, stochastic: bool = True) -> Component:
    """Create a seasonal pattern with a diffuse initial state.

    The dummy form, which is the default, has one effect per season and `period - 1` states::

        s[t] = -(s[t-1] + ... + s[t-period+1]) + N(0, variance)

    The trigonometric form is the sum of `harmonics` sinusoids. Sinusoid j is an undamped `cycle`
    with the fixed period `period / j`, and all share one variance. This form suits a long period,
    and allows a fractional one such as 52.18.

    Args:
        period: The number of time steps after which the pattern repeats, at least 2. It names the
            component, as in `"seasonal_12"` or `"seasonal_365_25"`.
        harmonics: The number of sinusoids, at most `period / 2`, or None for the dummy form.
        stochastic: If False, the pattern is constant in time and has no parameter. Otherwise its
            parameter is `<name>.variance`.

    Returns:
        A component for `structural.model`.

    Raises:
        ValueError: If `period` is below 2, or is fractional without `harmonics`; or if `harmonics`
            is not an integer from 1 to `period / 2`.

    Example:
        >>> from jaxlds import structural
        >>> model = structural.model([3.0, 5.0, 4.0, 8.0], structural.seasonal(12, harmonics=1))
        >>> model.state_names
        ['seasonal_12.harmonic1', 'seasonal_12.harmonic1*']
    """
    if not 2 <= period < math.inf or (harmonics is None and period != int(period)):
        raise ValueError(
            f"period is {period}; expected at least 2, and an integer unless harmonics is given"
        )
    if harmonics is not None and 2 * parse_count("harmonics", harmonics, least=1) > period:
        raise ValueError(f"harmonics is {harmonics}; expected at most half the period of {period}")
    return Seasonal(f"seasonal_{period:g}".replace(".", "_"), period, harmonics, stochastic)


def cycle(
    shortest: float, longest: float, *, damped: bool = True, name: str = "cycle"
) -> Component:
    """Create a stochastic cycle, whose period is a parameter.

    With `w = 2 pi / period`, the component adds `c[t]` to the observation::

        c[t]  = damping * ( cos(w) c[t-1] + sin(w) c*[t-1]) + N(0, variance)
        c*[t] = damping * (-sin(w) c[t-1] + cos(w) c*[t-1]) + N(0, variance)

    Args:
        shortest: The lower bound on the period, in time steps. It must exceed 2.
        longest: The upper bound on the period.
        damped: If True, `damping` is a parameter between 0 and 0.999, and the initial state is
            stationary. Otherwise `damping` is 1, and the initial state is diffuse.
        name: The prefix of the parameters `<name>.variance`, `<name>.period` and `<name>.damping`.

    Returns:
        A component for `structural.model`.

    Raises:
        ValueError: Unless `2 < shortest < longest < inf`.

    Example:
        >>> from jaxlds import structural
        >>> model = structural.model([3.0, 5.0, 4.0, 8.0], structural.cycle(4, 16))
        >>> float(model.params["cycle.period"])
        8.0
    """
    if not 2 < shortest < longest < math.inf:
        raise ValueError(
            f"shortest is {shortest} and longest is {longest}; expected 2 < shortest < longest"
        )
    return Cycle(name, shortest, longest, damped)


def regression(columns: int = 1, *, drifting: bool = False, name: str | None = None) -> Component:
    """Create a linear regression on columns of `inputs`.

    The component adds `weights @ u[t]` to the observation, where `u[t]` holds its columns of
    `inputs`. The regressions of a model take consecutive columns, in the order of the components.

    Args:
        columns: The number of input columns.
        drifting: If False, the weights are the parameter `<name>.weights`, of shape `(columns,)`.
            If True, they are diffuse states that follow independent random walks, and the
            parameter is `<name>.variance`, of shape `(columns,)`.
        name: The component's name; by default `"regression"` or `"drifting_regression"`.

    Returns:
        A component for `structural.model`.

    Raises:
        ValueError: If `columns` is not a positive integer.

    Example:
        >>> from jaxlds import structural
        >>> components = structural.level(), structural.regression(2)
        >>> structural.model([3.0, 5.0, 4.0, 8.0], *components).params["regression.weights"].shape
        (2,)
    """
    name = name or ("drifting_regression" if drifting else "regression")
    return Regression(name, parse_count("columns", columns, least=1), drifting)


def arma(p: int, q: int = 0, *, name: str = "arma") -> Component:
    """Create a stationary, invertible ARMA(p, q) process.

    The states are the latest `max(p, q + 1)` values of an autoregression x, and the component adds
    their moving average to the observation (Hamilton, 1994, chapter 13)::

        x[t]    = ar[0] x[t-1] + ... + ar[p-1] x[t-p] + N(0, variance)
        arma[t] = x[t] + ma[0] x[t-1] + ... + ma[q-1] x[t-q]

    By default it replaces the irregular term of the model.

    Args:
        p: The autoregressive order.
        q: The moving-average order.
        name: The prefix of the parameters `<name>.variance`, `<name>.ar`, of shape `(p,)`, and
            `<name>.ma`, of shape `(q,)`. An order of zero has no parameter.

    Returns:
        A component for `structural.model`.

    Raises:
        ValueError: If `p` or `q` is not a non-negative integer.

    Example:
        >>> from jaxlds import structural
        >>> sorted(structural.model([3.0, 5.0, 4.0, 8.0], structural.arma(2, 1)).params)
        ['arma.ar', 'arma.ma', 'arma.variance']
    """
    return Arma(name, parse_count("p", p, least=0), parse_count("q", q, least=0))
