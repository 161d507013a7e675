"""A fast path for the likelihood of a large structural model, and its gradient in the variances.

A factor would fill in, so this is the covariance form, in float64, with O(n^2) work in a step:

    F = c' P c + R,    K = A P c / F,    P <- A P A' - F K K' + Q,    m <- A m + K (y - c' m)

The diffuse states are de Jong's (1991) augmentation: m has a further row for its derivative in
each, and they are then estimated by least squares. The backward pass is that of Durbin and Koopman
(2012, sections 4.5 and 5.7), for the innovation v:

    u = v / F - K' r,    D = 1 / F + K' N K
    r <- A' r + c u,     N <- A' N A - c K' N A - A' N K c' + c D c'

The path reports whether cancellation left enough digits.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxlds import backend
from jaxlds.inference.kalman.kernel import Kernel
from jaxlds.inference.kalman.outputs import Score
from jaxlds.inference.kalman.system import Fields, Output, System, UpdateForm
from jaxlds.linalg import summation, triangular
from jaxlds.linalg.matrices import get_diagonal
from jaxlds.typing import Array, BoolScalar, HostArray, IntScalar

_VARIANCE_PATHS = frozenset({"dynamics.cov", "emission.cov"})
_MAX_DENSE_ROWS = 4
_MAX_RECORD_VALUES = 2**22
# The smallest ratio of a pivot or an F to the value that it was reduced from, by the data's dtype.
_MIN_RATIOS = {"float32": 1e-9, "float64": 1e-6}


class _SparseMatrix(NamedTuple):
    """A tridiagonal matrix plus `left.T @ right`, which has a low rank."""

    tridiagonal: Float[HostArray, "n n"]
    left: Float[HostArray, "rank n"]
    right: Float[HostArray, "rank n"]

    @staticmethod
    def from_dense(matrix: Float[HostArray, "n n"]) -> "_SparseMatrix":
        tridiagonal = np.triu(np.tril(matrix, 1), -1)
        dense_rows = np.flatnonzero((matrix != tridiagonal).any(1))
        tridiagonal[dense_rows] = 0
        return _SparseMatrix(tridiagonal, np.eye(len(matrix))[dense_rows], matrix[dense_rows])

    def transpose(self) -> "_SparseMatrix":
        return _SparseMatrix(self.tridiagonal.T, self.right, self.left)

    def apply(self, x: Float[Array, "*shape"], axis: int = -1) -> Float[Array, "*shape"]:
        """Multiply each vector along `axis` of `x` by the matrix."""
        size, axis = len(self.tridiagonal), axis % x.ndim
        shape = [size if i == axis else 1 for i in range(x.ndim)]
        padded = jnp.pad(x, [(int(i == axis),) * 2 for i in range(x.ndim)])
        bands = [np.diagonal(np.pad(self.tridiagonal, ((0, 0), (1, 1))), i) for i in range(3)]
        terms = [
            band.reshape(shape) * lax.slice_in_dim(padded, i, i + size, axis=axis)
            for i, band in enumerate(bands)
            if band.any()
        ]
        for left, right in zip(self.left, self.right, strict=True):
            terms.append(left.reshape(shape) * (right.reshape(shape) * x).sum(axis, keepdims=True))
        return sum(terms, jnp.zeros_like(x))

    def transform_covariance(self, cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
        """Compute A cov A'."""
        return self.apply(self.apply(cov, 0), 1)


def _get_pattern(system: System, path: str) -> HostArray:
    """Return the entries of a field that the structure fixes, with NaN for the others."""
    return np.array(dict(system.structure.patterns).get(path), float)


def is_applicable(system: System, kernel: Kernel[Output], gradient_paths: frozenset[str]) -> bool:
    """Return whether this path can compute `kernel`, and is the faster one for `system`."""
    n, transition = system.state_count, _get_pattern(system, "dynamics.weights")
    return (
        kernel.IS_PART_OF_SCORE
        and gradient_paths <= _VARIANCE_PATHS
        and system.varying.keys() == {"y"}
        and system.channel_count == 1
        and len(system.structure.diffuse_states) == n
        and system.stream is None
        and system.diffuse_prior is None
        and all(map(system.is_diagonal, _VARIANCE_PATHS))
        and not np.isnan([transition.sum(), _get_pattern(system, "emission.weights").sum()]).any()
        and len(_SparseMatrix.from_dense(transition).left) <= _MAX_DENSE_ROWS
        and system.length * n <= _MAX_RECORD_VALUES
        and not system.plan.parallel
        and system.boundary is None
        and system.choose_form() is UpdateForm.JOINT
    )


def _multiply_symmetric(matrix: Float[Array, "n n"], vector: Array) -> Float[Array, " n"]:
    """Multiply by the symmetric part of `matrix`, so that asymmetry from rounding cannot grow."""
    return (matrix @ vector + vector @ matrix) / 2


def _run_filter(
    system: System, transition: _SparseMatrix, row: Float[Array, " n"], stop: IntScalar
) -> tuple[Float[Array, "T n+1"], Float[Array, "T n"], Float[Array, " T"]]:
    """Return the innovations, their gains and their variances. Rows from `stop` on are unspecified.

    Column 0 of the innovations is v, and the others are its derivatives in the diffuse states.
    """
    n, y, fixed = len(row), system.varying["y"][:, 0], system.fixed
    process_variances, noise_variance = fixed["dynamics.cov"], fixed["emission.cov"][0]
    identity, is_mean_row = jnp.eye(n), jnp.arange(n + 1) == 0

    def advance(
        state: tuple[Array, Array], observation: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
        (means, cov), (value, is_observed) = state, observation
        cross_cov = _multiply_symmetric(cov, row)
        variance = row @ cross_cov + noise_variance
        innovations = jnp.where(is_mean_row, value - fixed["emission.bias"][0], 0) - means @ row
        innovations = jnp.where(is_observed, innovations, 0)
        gain = transition.apply(cross_cov) * jnp.where(is_observed, 1 / variance, 0)
        means = transition.apply(means) + jnp.outer(innovations, gain)
        means += jnp.where(is_mean_row[:, None], fixed["dynamics.bias"], 0)
        cov = transition.transform_covariance(cov) - jnp.outer(variance * gain, gain)
        return (means, cov + identity * process_variances), (innovations, gain, variance)

    # A finite variance added to a diffuse one changes nothing, and keeps F away from zero.
    initial = jnp.eye(n + 1, n, -1), identity * (process_variances.sum() + noise_variance)
    return lax.scan(backend.limit_steps(advance, stop), initial, (y, ~jnp.isnan(y)))[1]


class _FilterRecords(NamedTuple):
    residuals: Float[Array, " T"]  # The innovations at the estimate of the diffuse states.
    loadings: Float[Array, "T n"]  # Their derivatives in the whitened diffuse states.
    gains: Float[Array, "T n"]
    precisions: Float[Array, " T"]  # 1 / F; zero for a missing value.


class _BackwardCarry(NamedTuple):
    gradients: Float[Array, "n+1 n"]  # r, and its derivatives in the whitened diffuse states.
    information: Float[Array, "n n"]  # N.
    square_sums: Fields  # By path: the sum over time of r^2 or u^2.
    information_sums: Fields  # By path: the sum over time of the diagonal of N, or of D.


def _run_backward(
    records: _FilterRecords, transition: _SparseMatrix, row: Float[Array, " n"], stop: IntScalar
) -> tuple[Fields, Fields]:
    """Return the gradient for each path of variances, and its information."""
    n, transposed = len(row), transition.transpose()

    def advance(carry: _BackwardCarry, step: _FilterRecords) -> tuple[_BackwardCarry, None]:
        (gradients, information, *sums), (residual, loading, gain, precision) = carry, step
        noise_gradients = jnp.concatenate([residual[None], loading]) * precision - gradients @ gain
        weighted_gain = _multiply_symmetric(information, gain)
        noise_information = precision + gain @ weighted_gain
        squares = {"dynamics.cov": gradients[0] ** 2, "emission.cov": noise_gradients[:1] ** 2}
        # The rows after the first give the information that estimating the diffuse states uses.
        net_information = {
            "dynamics.cov": get_diagonal(information) - (gradients[1:] ** 2).sum(0),
            "emission.cov": noise_information - (noise_gradients[1:] ** 2).sum(keepdims=True),
        }
        correction = transposed.apply(weighted_gain) - row * noise_information / 2
        information = transposed.transform_covariance(information)
        information -= jnp.outer(row, correction) + jnp.outer(correction, row)
        gradients = transposed.apply(gradients) + jnp.outer(noise_gradients, row)
        sums = jax.tree.map(jnp.add, sums, [squares, net_information])
        return _BackwardCarry(gradients, information, *sums), None

    zeros = functools.partial(jnp.zeros, dtype=records.gains.dtype)
    sums: Fields = {"dynamics.cov": zeros(n), "emission.cov": zeros(1)}
    initial = _BackwardCarry(zeros((n + 1, n)), zeros((n, n)), sums, sums)
    final, _ = lax.scan(backend.limit_steps(advance, stop), initial, records, reverse=True)
    information = final.information_sums
    gradient = {path: (final.square_sums[path] - information[path]) / 2 for path in information}
    return gradient, information


def _compute_score(system: System, min_ratio: float) -> tuple[Score, BoolScalar]:
    """Return the score for both paths of variances, and whether it is accurate."""
    transition = _SparseMatrix.from_dense(_get_pattern(system, "dynamics.weights"))
    row = cast(Array, _get_pattern(system, "emission.weights")[0])
    is_observed = ~jnp.isnan(system.varying["y"][:, 0])
    stop = backend.max_in_group(system.count_observed_length())
    innovations, gains, variances = _run_filter(system, transition, row, stop)

    # Estimate the diffuse states by generalised least squares.
    precisions = jnp.where(is_observed, 1 / variances, 0)
    innovations = summation.zero_rows_from(stop, innovations)
    gram = innovations.T @ (precisions[:, None] * innovations)
    upper, pivots = triangular.factorise_symmetric(gram[1:, 1:])
    whitener = triangular.invert_transposed(upper) * lax.rsqrt(pivots)[:, None]
    loadings = innovations[:, 1:] @ whitener.T
    residuals = innovations[:, 0] - loadings @ (whitener @ gram[0, 1:])
    terms = jnp.where(is_observed, jnp.log(2 * math.pi * variances) + precisions * residuals**2, 0)
    total = (terms.sum() + jnp.log(pivots).sum()) / -2

    records = _FilterRecords(residuals, loadings, gains, precisions)
    gradient, information = _run_backward(records, transition, row, stop)

    process_variances = system.fixed["dynamics.cov"]
    noise_variance = system.fixed["emission.cov"][0]
    is_accurate = (pivots > min_ratio * get_diagonal(gram)[1:]).all()
    is_accurate &= ((precisions > min_ratio * precisions.max()) == is_observed).all()
    is_accurate &= jnp.isfinite(total) & (process_variances >= 0).all() & (noise_variance >= 0)
    is_empty = ~is_observed.any() & jnp.isfinite(process_variances.sum() + noise_variance)
    score = Score(total, gradient, {}, information, {})
    return jax.tree.map(lambda leaf: jnp.where(is_empty, 0, leaf), score), is_accurate | is_empty


def run(system: System, kernel: Kernel[Output]) -> tuple[Output, BoolScalar]:
    """Compute the output of `kernel`, and whether it is accurate."""
    compute_score = backend.compile_batch(_compute_score, widen=system.dtype == np.float32)
    score, is_valid = compute_score(system, min_ratio=_MIN_RATIOS[system.dtype.name])
    # All states are diffuse, so the data carry no information on the initial covariance.
    information = score.information | {"initial.cov": jnp.zeros_like(system.fixed["initial.cov"])}
    return kernel.select_from_score(score._replace(information=information)), is_valid
