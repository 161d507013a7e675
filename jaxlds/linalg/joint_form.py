"""Conditioning and marginalising of `UDFactor`s by matrix products, for larger arrays.

Matrix products and one elimination take a fraction of the time of the Givens sweeps in
`ud_factor`, but they subtract variances. Each call checks how much cancelled, and falls back on the
sweeps if that was more than a few digits. So a vague prior costs a few slow steps and no accuracy.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float

from jaxlds import backend
from jaxlds.linalg import triangular, ud_factor
from jaxlds.linalg.matrices import create_diagonal, get_diagonal
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.linalg.ud_factor import (
    FactoredCov,
    Reversal,
    Rotations,
    ScalarUpdate,
    Tolerances,
    UDFactor,
)
from jaxlds.typing import Array, BoolScalar


def has_cancelled(
    sums: Float[Array, " n"], magnitudes: Float[Array, " n"], tolerances: Tolerances
) -> BoolScalar:
    """Return whether any of `sums` is too small a fraction of the `magnitudes` of its terms."""
    has_underflowed = (magnitudes > 0) & (magnitudes < tolerances.underflow)
    return ((sums < tolerances.cancellation * magnitudes) | has_underflowed).any()


def _as_matrix(cov: FactoredCov) -> Float[Array, "n n"]:
    return ud_factor.compute_covariance(*cov) if isinstance(cov, UDFactor) else create_diagonal(cov)


def _factorise_affine(
    factor: UDFactor,
    matrix: Float[Array, "m n"],
    noise_cov: Float[Array, "m m"],
    tolerances: Tolerances,
) -> tuple[Float[Array, "n m"], UDFactor, BoolScalar]:
    """Factor the covariance of `matrix @ x` plus noise.

    Returns:
        The loadings of the components of x on that vector, its factor, and whether the factor is
        inaccurate, because of cancellation or a diffuse component.
    """
    upper, variances = factor
    loadings = triangular.multiply_upper(upper, matrix.T)
    cov = triangular.multiply_transposed(loadings, variances[:, None] * loadings) + noise_cov
    magnitudes = matrix**2 @ (variances @ upper**2) + get_diagonal(noise_cov)
    new_factor = triangular.factorise_symmetric(cov)
    magnitudes = jnp.maximum(magnitudes, get_diagonal(cov))
    has_failed = has_cancelled(new_factor.diagonal, magnitudes, tolerances) | (variances < 0).any()
    return loadings, new_factor, has_failed


class VectorUpdate(NamedTuple):
    """The effect of observing m channels on a Gaussian.

    The prior components s and the noise v map to innovations e and posterior components f. The
    innovations are independent: each is the part of its channel that earlier ones do not predict::

        e = innovation_from_state @ s + innovation_from_noise @ v
        f = state_from_state @ s + state_from_noise @ v
        s = component_gain.T @ e + posterior_loadings.T @ f
    """

    factor: UDFactor  # Of the posterior covariance.
    innovation_variances: Float[Array, " m"]
    gain: Float[Array, "m n"]  # The loadings of the innovations on the state.
    component_gain: Float[Array, "m n"]
    posterior_loadings: Float[Array, "n n"]
    innovation_from_state: Float[Array, "m n"]
    innovation_from_noise: Float[Array, "m m"]
    state_from_state: Float[Array, "n n"]
    state_from_noise: Float[Array, "n m"]


def _condition_by_rotations(
    factor: UDFactor,
    rows: Float[Array, "m n"],
    noise: FactoredCov,
    observed_mask: Bool[Array, " m"],
    tolerances: Tolerances,
) -> VectorUpdate:
    (m, n), dtype = rows.shape, rows.dtype
    mixing, rows, noise_variances = ud_factor.decorrelate_channels(
        noise, observed_mask, rows, tolerances
    )

    def observe_channel(
        factor: UDFactor, channel: tuple[Array, Array]
    ) -> tuple[UDFactor, ScalarUpdate]:
        update = ud_factor.condition_on_scalar(factor, *channel, tolerances)
        return update.factor, update

    def apply_sweep(components: Array, xs: tuple[Rotations, Array]) -> tuple[Array, Array]:
        rotations, channel_noise = xs
        innovation, components = rotations.apply(channel_noise, components)
        return components, innovation

    posterior, updates = lax.scan(observe_channel, factor, (rows, noise_variances))
    whitener = jnp.eye(m, dtype=dtype) if mixing is None else ud_factor.compute_whitener(mixing)
    rotations, zeros = updates.rotations, jnp.zeros((m, n), dtype)
    state_from_state, innovation_from_state = lax.scan(
        apply_sweep, jnp.eye(n, dtype=dtype), (rotations, zeros)
    )
    state_from_noise, innovation_from_noise = lax.scan(apply_sweep, zeros.T, (rotations, whitener))
    posterior_loadings, component_gain = rotations.build_matrices()
    return VectorUpdate(
        posterior,
        updates.innovation_variance,
        updates.gain,
        component_gain,
        posterior_loadings,
        innovation_from_state,
        innovation_from_noise,
        state_from_state,
        state_from_noise,
    )


@functools.partial(jax.jit, static_argnames="tolerances")
def condition_on_vector(
    factor: UDFactor,
    rows: Float[Array, "m n"],
    noise: FactoredCov,
    observed_mask: Bool[Array, " m"],
    tolerances: Tolerances,
) -> VectorUpdate:
    """Condition on the observed entries of `rows @ x` plus noise with the covariance R.

    For the factor U' D U, the covariance D of the components is updated and factored again::

        H = rows U',    S = H D H' + R,    D <- D - D H' inv(S) H D
    """
    rows = jnp.where(observed_mask[:, None], rows, 0)
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    noise_cov = jnp.where(observed_mask[:, None] & observed_mask, _as_matrix(noise), identity)
    loadings, (mixing, innovation_variances), has_failed = _factorise_affine(
        factor, rows, noise_cov, tolerances
    )
    innovation_from_noise = triangular.invert_transposed(mixing)
    innovation_from_state = innovation_from_noise @ loadings.T
    cross_cov = innovation_from_state * factor.diagonal
    component_gain = cross_cov * safe_reciprocal(innovation_variances)[:, None]
    posterior_loadings, posterior_variances = triangular.factorise_symmetric(
        create_diagonal(factor.diagonal) - triangular.multiply_transposed(component_gain, cross_cov)
    )

    def finish_by_products() -> VectorUpdate:
        inverse = triangular.invert_transposed(posterior_loadings)
        state_from_noise = -inverse @ (component_gain.T @ innovation_from_noise)
        upper = triangular.multiply_upper(
            posterior_loadings, factor.unit_upper, is_matrix_upper=True
        )
        return VectorUpdate(
            UDFactor(upper, posterior_variances),
            innovation_variances,
            component_gain @ factor.unit_upper,
            component_gain,
            posterior_loadings,
            innovation_from_state,
            innovation_from_noise,
            inverse + state_from_noise @ loadings.T,
            state_from_noise,
        )

    has_failed |= has_cancelled(posterior_variances, factor.diagonal, tolerances)
    return lax.cond(
        backend.any_in_group(has_failed),
        lambda: _condition_by_rotations(factor, rows, noise, observed_mask, tolerances),
        finish_by_products,
    )


class DenseMarginal(NamedTuple):
    """The interface of `ud_factor.Marginal`, with its matrices already computed."""

    factor: UDFactor
    response: Float[Array, "n n"]
    reversal: Reversal | None

    def compute_response(self) -> Float[Array, "n n"]:
        return self.response

    def compute_reversal(self, tolerances: Tolerances) -> Reversal:
        assert self.reversal is not None, "propagate was called with is_reversible=False"
        return self.reversal


@functools.partial(jax.jit, static_argnames=("tolerances", "is_reversible"))
def propagate(
    factor: UDFactor,
    matrix: Float[Array, "n n"],
    noise: FactoredCov,
    tolerances: Tolerances,
    is_reversible: bool,
) -> DenseMarginal:
    """Factor `A P A' + Q`. The result has a reversal only if `is_reversible`."""
    loadings, new_factor, has_failed = _factorise_affine(
        factor, matrix, _as_matrix(noise), tolerances
    )
    response, reversal = triangular.solve_transposed(new_factor.unit_upper, loadings.T), None
    if is_reversible:
        cross_cov = response * factor.diagonal
        backward_gain = cross_cov * safe_reciprocal(new_factor.diagonal)[:, None]
        residual_cov = create_diagonal(factor.diagonal) - backward_gain.T @ cross_cov
        has_failed |= has_cancelled(get_diagonal(residual_cov), factor.diagonal, tolerances)
        reversal = Reversal(backward_gain, residual_cov, jnp.zeros_like(factor.diagonal))

    def propagate_by_rotations() -> DenseMarginal:
        marginal = ud_factor.propagate(factor, matrix, ud_factor.as_factor(noise), tolerances)
        reversal = marginal.compute_reversal(tolerances) if is_reversible else None
        return DenseMarginal(marginal.factor, marginal.compute_response(), reversal)

    return lax.cond(
        backend.any_in_group(has_failed),
        propagate_by_rotations,
        lambda: DenseMarginal(new_factor, response, reversal),
    )
