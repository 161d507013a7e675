"""The public `diagnose`, and the `Diagnostics` that it returns."""

from __future__ import annotations

import dataclasses
import statistics
from types import EllipsisType

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxlds import printing
from jaxlds.api import arguments
from jaxlds.api.arrays import Inputs, Observations, parse_count
from jaxlds.diagnostics import parameter_counts, residuals, uncertainty
from jaxlds.diagnostics.residuals import HypothesisTest
from jaxlds.inference.method import Method
from jaxlds.inference.problem import is_traced
from jaxlds.inference.selection import choose_method
from jaxlds.models.constraints import Positive
from jaxlds.models.flat_model import count_diffuse_states
from jaxlds.models.model import Model, list_free_parameters
from jaxlds.optimize.result import Fit
from jaxlds.optimize.status import Status, has_no_estimates
from jaxlds.results import check_level
from jaxlds.typing import AnyArray, HostArray

_MAX_LISTED_CHANNELS = 12


def select_entry(field: AnyArray | np.generic | float, field_index: tuple[int, ...]) -> HostArray:
    """Select one entry of a field, for one model or for each model of a stack."""
    index: tuple[EllipsisType | int, ...] = (..., *field_index)
    return np.asarray(field)[index]


def _find_variance_entries(model: Model, path: str) -> Bool[HostArray, "..."] | bool:
    """Find the entries of a field that are variances or have a `Positive` constraint."""
    if not model.is_covariance(path):
        return isinstance(model.get_constraint(path), Positive)
    shape = model.get_shape(path)[len(model.get_regime_shape(path)) :]
    return True if len(shape) == 1 else np.eye(shape[0], dtype=bool)


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """Standard errors, information criteria and residual tests of a fit, from `diagnose`.

    All arrays are NumPy arrays. After `fit_each`, each has a leading axis N of sequences; after a
    pooled fit, only the residuals and their tests do. The keys of each dict are the paths of the
    free fields. Printing the object shows its `summary`.

    Attributes:
        fit: The fit that was examined.
        estimates: The fitted value of each field.
        standard_errors: Arrays with the shapes of `estimates`. An entry is 0 if it is fixed, and
            NaN if it is unidentified or on a boundary.
        unidentified: Masks with the shapes of `estimates`, True for each entry in which the
            likelihood has no strict maximum.
        aic: Akaike's information criterion, `-2 log_likelihood + 2 p`. The count p includes the
            free parameters and the diffuse states.
        bic: The Bayesian information criterion, `-2 log_likelihood + p log(observed steps)`.
        residuals: The standardised one-step prediction errors, `(..., T, m)`. They are NaN at
            missing values and while the prediction is diffuse.
        ljung_box: The test that the residuals have no autocorrelation, with `statistic` and
            `p_value` `(..., m)`. Its degrees of freedom are not reduced for fitted parameters.
        jarque_bera: The test that the residuals are normal, with the same fields.

    Example:
        >>> import jaxlds as jl
        >>> y = [3.0, 6.0, 4.0, 7.0]
        >>> fit = jl.fit(jl.structural.model(y, jl.structural.level(stochastic=False)), y)
        >>> print(jl.diagnose(fit, y).residuals[:, 0].round(1))
        [ nan  1.2 -0.2  1.3]
    """

    fit: Fit
    estimates: dict[str, Float[HostArray, "..."]]
    standard_errors: dict[str, Float[HostArray, "..."]]
    unidentified: dict[str, Bool[HostArray, "..."]]
    aic: Float[HostArray, "..."]
    bic: Float[HostArray, "..."]
    residuals: Float[HostArray, "*batch T m"]
    ljung_box: HypothesisTest
    jarque_bera: HypothesisTest

    def __repr__(self) -> str:
        return self.summary()

    def interval(
        self, level: float = 0.95
    ) -> dict[str, tuple[Float[HostArray, "..."], Float[HostArray, "..."]]]:
        """Compute Wald confidence intervals for the estimates.

        The interval of a variance is symmetric in its logarithm, so both ends are positive.

        Args:
            level: The confidence level.

        Returns:
            By path, the lower and upper ends, each with the shape of the estimate.

        Raises:
            ValueError: Unless `0 < level < 1`.

        Example:
            >>> import jaxlds as jl
            >>> y = [3.0, 6.0, 4.0, 7.0]
            >>> fit = jl.fit(jl.structural.model(y, jl.structural.level(stochastic=False)), y)
            >>> lower, upper = jl.diagnose(fit, y).interval(0.9)["irregular.variance"]
            >>> print(f"{lower:.1f} to {upper:.1f}")
            0.9 to 12.8
        """
        check_level(level)
        quantile = -statistics.NormalDist().inv_cdf((1 - level) / 2)
        intervals = {}
        for path, estimate in self.estimates.items():
            half_width = quantile * self.standard_errors[path]
            is_variance = _find_variance_entries(self.fit.model, path)
            with np.errstate(all="ignore"):
                factor = np.exp(np.where(half_width == 0, 0, half_width / estimate))
                intervals[path] = (
                    np.where(is_variance, estimate / factor, estimate - half_width),
                    np.where(is_variance, estimate * factor, estimate + half_width),
                )
        return intervals

    def summary(self, sequence: int | None = None) -> str:
        """Format the estimates, the information criteria and the residual tests as text.

        Args:
            sequence: After `fit_each`, the index of the fit to show. By default the table shows
                the quartiles of the estimates over all fits.

        Returns:
            A table with one row for each free parameter, and a line for each test.

        Raises:
            ValueError: If `sequence` is given and the fit is not from `fit_each`.

        Example:
            >>> import jaxlds as jl
            >>> y = [3.0, 6.0, 4.0, 7.0]
            >>> fit = jl.fit(jl.structural.model(y, jl.structural.level(stochastic=False)), y)
            >>> print(jl.diagnose(fit, y).summary().splitlines()[1])
            log-likelihood -7.675, AIC 19.350, BIC 18.122
        """
        if self.fit.model.stack:
            return self._format_batch() if sequence is None else self._format_fit((sequence,))
        if sequence is not None:
            raise ValueError("sequence picks one of the fits from fit_each, but this is one fit")
        return self._format_fit(())

    def _format_fit(self, batch_index: tuple[int | np.integer, ...]) -> str:
        fit, intervals = jax.device_get(self.fit), self.interval()
        rows = [["", "estimate", "std. error", "2.5%", "97.5%"]]
        for name, path, field_index in list_free_parameters(fit.model):
            index = batch_index + field_index
            columns = (self.estimates[path], self.standard_errors[path], *intervals[path])
            cells = [f"{column[index]:.5g}" for column in columns]
            if fit.at_boundary[path][index]:
                cells[1:] = "at boundary", "", ""
            elif self.unidentified[path][index]:
                cells[1:] = "unidentified", "", ""
            rows.append([name, *cells])
        lines = [
            f"{Status(int(fit.status[batch_index])).name} after {fit.steps[batch_index]} steps",
            f"log-likelihood {fit.log_likelihood[batch_index]:.3f}, "
            f"AIC {self.aic[batch_index]:.3f}, BIC {self.bic[batch_index]:.3f}",
            printing.format_table(rows, numbers=True),
        ]
        return "\n".join(lines + self._format_tests(batch_index))

    def _format_batch(self) -> str:
        fit = jax.device_get(self.fit)
        rows = [["", "25%", "median", "75%", "at boundary", "unidentified"]]
        for name, path, field_index in list_free_parameters(fit.model):
            estimates = select_entry(self.estimates[path], field_index)
            estimates = estimates[~np.isnan(estimates)]  # A failed fit has no estimates.
            quartiles = np.quantile(estimates if estimates.size else np.nan, [0.25, 0.5, 0.75])
            masks = fit.at_boundary[path], self.unidentified[path]
            counts = [str(select_entry(mask, field_index).sum()) for mask in masks]
            rows.append([name, *(f"{quartile:.5g}" for quartile in quartiles), *counts])
        table = printing.format_table(rows, numbers=True)
        return "\n".join([fit.outcome(), table, *self._format_tests(())])

    def _format_tests(self, batch_index: tuple[int | np.integer, ...]) -> list[str]:
        """Format each test by channel if the channels are few and named, or else as a count."""
        lines, channels = [], self.fit.model.channel_names or ()
        for name, test in {"Ljung-Box": self.ljung_box, "Jarque-Bera": self.jarque_bera}.items():
            statistic, p_value = (field[batch_index] for field in test)
            if p_value.size == 1:
                lines.append(f"{name} {statistic.item():.2f}, p = {p_value.item():.3f}")
            elif p_value.shape == (len(channels),) and len(channels) <= _MAX_LISTED_CHANNELS:
                lines += [
                    f"{name} for {channel}: {statistic[i]:.2f}, p = {p_value[i]:.3f}"
                    for i, channel in enumerate(channels)
                ]
            else:
                rejected_count, tested_count = (p_value < 0.05).sum(), np.isfinite(p_value).sum()
                lines.append(f"{name} rejects {rejected_count} of {tested_count} series at 5%")
        return lines


def _check_arguments(fit: object, y: Observations, inputs: Inputs | None) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"fit is a {type(fit).__name__}; expected the result of fit or fit_each")
    if is_traced((fit, y, inputs)):
        raise TypeError("diagnose needs concrete values; call it outside jit and vmap")
    if fit.likelihood_kind not in ("exact", "approximation"):
        raise ValueError(
            "diagnose needs a smooth likelihood, but fit.likelihood_kind is "
            f"{fit.likelihood_kind!r}; first fit again from fit.model with the default method"
        )
    if not fit.model.stack and has_no_estimates(fit.status):
        raise ValueError(f"The fit ended {fit.status}, so it has no estimates; see fit.check()")


def diagnose(
    fit: Fit,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
    lags: int | None = None,
) -> Diagnostics:
    """Compute standard errors, information criteria and residual tests for a fit.

    The standard errors come from the observed information of the fit's objective, which includes
    any prior. The function always computes in float64, and must be called outside `jit` and `vmap`.

    Args:
        fit: The result of `fit` or `fit_each`, with at most 2,000 parameters per model.
        y: The observations of the fit: `(T, m)`, `(N, T, m)`, a list of sequences or a `Panel`.
        inputs: The inputs of the fit, `(T, k)` or `(N, T, k)`.
        method: The inference method of the fit. It cannot be `Variational` or `Particle`.
        lags: The number of lags in the Ljung-Box test. The default is a fifth of the number of
            residuals, from 1 to 10.

    Returns:
        `Diagnostics`, which prints as a table.

    Raises:
        TypeError: If `fit` is not a `Fit`, or an argument is traced.
        ValueError: If the likelihood is a bound or a Monte Carlo estimate, a single fit has no
            estimates, the model has too many parameters, or the data and method do not reproduce
            `fit.log_likelihood`.

    Example:
        >>> import jaxlds as jl
        >>> y = [3.0, 6.0, 4.0, 7.0]
        >>> fit = jl.fit(jl.structural.model(y, jl.structural.level(stochastic=False)), y)
        >>> report, path = jl.diagnose(fit, y), "irregular.variance"
        >>> print(f"{report.estimates[path]:.1f} +/- {report.standard_errors[path]:.1f}")
        3.3 +/- 2.7
    """
    _check_arguments(fit, y, inputs)
    lags = None if lags is None else parse_count("lags", lags, least=1)
    host_fit = jax.device_get(fit)
    with jax.enable_x64():
        model = jax.tree.map(lambda leaf: np.asarray(leaf, float), fit.model)
        batch = arguments.check_arguments(model, y, inputs).for_likelihood()
        method = choose_method(batch.model, method)
        standardized, log_likelihood, step_count = residuals.compute_standardized_residuals(
            batch, method
        )
    if not model.stack:
        log_likelihood, step_count = log_likelihood.sum(), step_count.sum()
    is_mismatch = abs(log_likelihood - host_fit.log_likelihood) > 1 + 1e-3 * abs(log_likelihood)
    if is_mismatch[fit.status <= Status.STALLED].any():
        raise ValueError(
            "The log-likelihood of y differs from fit.log_likelihood; pass the data that the model "
            "was fitted to, and the same method"
        )
    with jax.enable_x64():
        errors = uncertainty.compute_standard_errors(batch, method, host_fit)
    parameter_count = (
        parameter_counts.count_parameters(model)
        - parameter_counts.count_redundant_parameters(model, fit)
        + count_diffuse_states(model)
    )
    deviance = -2 * np.asarray(fit.log_likelihood, float)
    return Diagnostics(
        fit,
        estimates={path: model.get_arrays()[path] for path in errors.values},
        standard_errors=errors.values,
        unidentified=errors.unidentified,
        aic=deviance + 2 * parameter_count,
        bic=deviance + np.log(np.maximum(step_count, 1)) * parameter_count,
        residuals=standardized,
        ljung_box=residuals.compute_ljung_box(standardized, lags),
        jarque_bera=residuals.compute_jarque_bera(standardized),
    )
