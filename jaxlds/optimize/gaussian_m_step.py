"""The M-step and the preconditioner of one linear-Gaussian block, `x = B @ (z, 1) + N(0, Q)`.

The M-step is conditional (Meng and Rubin, 1993): it maximises over B given the old Q, in
`regression`, and then over Q given the new B, in `covariance_transforms`. Without constraints this
is the joint maximum of Shumway and Stoffer (1982).
"""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxlds.inference.statistics import BlockStatistics, RegressorSums
from jaxlds.linalg import semidefinite
from jaxlds.linalg.semidefinite import safe_reciprocal
from jaxlds.models.blocks import PerStep
from jaxlds.models.composite import Composite
from jaxlds.models.graph_model import get_graph_path
from jaxlds.optimize import regression
from jaxlds.optimize.covariance_transforms import Covariance, Variances
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.point import Point, average_ties, compute_inner_product
from jaxlds.optimize.preconditioner import Preconditioner
from jaxlds.optimize.regression import Coefficients
from jaxlds.optimize.transforms import Contraction
from jaxlds.typing import Array, HostArray

_ArrayT = TypeVar("_ArrayT", Array, HostArray)


@dataclasses.dataclass(frozen=True)
class GaussianBlock:
    """One Gaussian block that has free entries, at one point.

    The regimes of the block are stacked along the rows of one regression, in which the fields that
    they share are tied.

    Attributes:
        name: "initial", "dynamics" or "emission".
        parameterization: The coordinates of the fit.
        point: The current point.
        statistics: The expected sufficient statistics of the block.
        gradient: By path, the gradient with respect to the coordinates of the coefficients, and
            with respect to the value of the covariance.
        regime_gradient: By graph path, the gradient in each regime. It is None if the statistics
            have no axis of regimes.
    """

    name: str
    parameterization: Parameterization
    point: Point
    statistics: BlockStatistics
    gradient: dict[str, Array]
    regime_gradient: dict[str, Array] | None = None

    def compute_m_step(self) -> Point:
        """Compute the coordinates of the block's free fields after the M-step."""
        transform, path = self._cov_transform, self._cov_path
        is_free = self._model.free_entries(path)
        updated: Point = {}
        cross_term = quadratic_term = jnp.zeros_like(self.statistics.information)
        if self._column_indices and self.statistics.regressors is not None:
            cov = self._model.get_arrays()[path]
            if transform is not None:
                cov = jnp.where(is_free, transform.to_value_without_floor(self.point[path]), cov)
            gradient = self._join_coefficient_gradient()
            noise_cov = None if self._has_per_step_cov else self._broadcast_regimes(path, cov)
            step = self._create_solver(noise_cov)(gradient)
            for field_path, field_step in self._split_columns(step).items():
                updated[field_path] = self.point[field_path] + field_step
            if transform is not None:
                cross_term = self._multiply_rows(gradient, step)
                factors = regression.factor_quadratic_term(self._regressors, step)
                quadratic_term = self._multiply_rows(*factors)
        if transform is not None:
            statistics = self._pool_cov_statistics(cross_term, quadratic_term)
            updated[path] = transform.compute_m_step(self.point[path], is_free, *statistics)
        return updated

    def compute_preconditioners(self) -> list[Preconditioner]:
        """Compute the preconditioners of the free coefficients and of the free covariance.

        They have the form of the M-step, but use the observed information in each noise draw
        instead of the complete-data information. The predicted improvement therefore stays
        accurate where EM is slow, as near a zero variance.
        """
        preconditioners = []
        if self._column_indices:
            preconditioners.append(self._compute_coefficient_preconditioner())
        if (transform := self._cov_transform) is not None:
            path = self._cov_path
            counts, gradient, information = self._pool_cov_statistics(self.statistics.information)
            is_free = self._model.free_entries(path)
            preconditioners.append(
                transform.compute_preconditioner(
                    path, self.point[path], is_free, counts, information, gradient
                )
            )
        return preconditioners

    def _compute_coefficient_preconditioner(self) -> Preconditioner:
        counts, information = self.statistics.counts, self.statistics.information
        if self._is_diagonal:
            effective_cov = counts * safe_reciprocal(information)
        else:
            invert = jnp.vectorize(semidefinite.invert_semidefinite, signature="(r,r)->(r,r)")
            effective_cov = counts[..., :1, None] * invert(information)
        solve = self._create_solver(None if self._has_per_step_cov else effective_cov)

        def apply(vector: Point) -> Point:
            # A field that several regimes share gives each of them an equal part of its gradient.
            by_regime = {
                path: self._broadcast_regimes(path, vector[path]) / self._count_copies(path)
                for path in self._column_indices
            }
            return self._split_columns(solve(self._join_columns(by_regime)))

        improvement = compute_inner_product(apply(self.gradient), self.gradient) / 2
        at_boundary = {}
        for path in self._column_indices:
            transform, x = self.parameterization.transforms[path], self.point[path]
            if isinstance(transform, Contraction):
                at_boundary[path] = transform.is_at_boundary(x)
            else:
                at_boundary[path] = jnp.zeros(x.shape, bool)
        max_growth = jnp.zeros_like(improvement)
        return Preconditioner(apply, improvement, max_growth, at_boundary, lambda point: {})

    @property
    def _model(self) -> Composite:
        assert isinstance(self.parameterization.model, Composite)
        return self.parameterization.model

    @property
    def _cov_path(self) -> str:
        return f"{self._model.get_mixture_path(self.name) or self.name}.cov"

    @property
    def _cov_transform(self) -> Variances | Covariance | None:
        """The transform of the covariance, or None if the covariance is fixed."""
        transform = self.parameterization.transforms.get(self._cov_path)
        return transform if isinstance(transform, Variances | Covariance) else None

    @property
    def _is_diagonal(self) -> bool:
        return self.statistics.information.ndim == self.statistics.counts.ndim

    @property
    def _has_per_step_cov(self) -> bool:
        return isinstance(self._model.fields()[self._cov_path], PerStep)

    @property
    def _column_indices(self) -> dict[str, slice | int]:
        """The columns of B for each free field."""
        indices = regression.get_column_indices(self.name, self._model.get_parent_size(self.name))
        indices[f"{self.name}.cov.mean"] = -1  # The mean of a noise `Mixture` is an intercept.
        return {path: index for path, index in indices.items() if path in self.point}

    @property
    def _regressors(self) -> RegressorSums:
        """The regressor sums, with one set for all rows or one for each row of each regime."""
        regressors = self.statistics.regressors
        assert regressors is not None
        if self.regime_gradient is None or len(regressors.sums) == 1:
            return regressors
        rows_per_set = self.statistics.counts.size // len(regressors.sums)
        return regressors._replace(sums=jnp.repeat(regressors.sums, rows_per_set, 0))

    @property
    def _coefficient_shape(self) -> tuple[int, int]:
        return self.statistics.counts.size, len(self._regressors.origin) + 1

    def _broadcast_regimes(self, path: str, field: _ArrayT) -> _ArrayT:
        """Give an array in the shape of the field at `path` one leading axis of all regimes."""
        if self.regime_gradient is None:
            return field[None]
        return self._model.broadcast_over_regimes(path, field)  # type: ignore[arg-type, return-value]

    def _sum_regimes(self, path: str, by_regime: Array) -> Array:
        """Sum over the regimes of the statistics that share an entry of the field at `path`."""
        if self.regime_gradient is None:
            return by_regime
        return self._model.sum_over_regimes(path, by_regime)

    def _count_copies(self, path: str) -> int:
        """Count the regimes that share each entry of the field at `path`."""
        labels = self._model.get_labels(path)
        return int(self._broadcast_regimes(path, labels).size // labels.size)

    def _join_columns(self, by_regime: dict[str, Array]) -> Coefficients:
        """Assemble a matrix in the shape of B from the free fields, given in each regime."""
        matrix = jnp.zeros(self._coefficient_shape, self.statistics.counts.dtype)
        for path, index in self._column_indices.items():
            matrix = matrix.at[:, index].set(by_regime[path].reshape(matrix[:, index].shape))
        return matrix

    def _split_columns(self, matrix: Coefficients) -> Point:
        """Invert `_join_columns`, averaging over the regimes that share a field."""
        by_regime = matrix.reshape(*self.statistics.counts.shape, -1)
        return {
            path: self._sum_regimes(path, by_regime[..., index]) / self._count_copies(path)
            for path, index in self._column_indices.items()
        }

    def _join_coefficient_gradient(self) -> Coefficients:
        if (gradient := self.regime_gradient) is None:
            return self._join_columns(self.gradient)
        return self._join_columns(
            {path: gradient[get_graph_path(self._model, path)] for path in self._column_indices}
        )

    def _create_solver(self, noise_cov: Float[Array, "..."] | None) -> regression.Solver:
        labels = np.full(self._coefficient_shape, -1)
        for path, index in self._column_indices.items():
            field_labels = self._broadcast_regimes(path, self._model.get_labels(path))
            field_labels = field_labels.reshape(labels[:, index].shape)
            labels[:, index] = np.where(field_labels < 0, -1, field_labels + labels.max() + 1)
        if noise_cov is not None and self._is_diagonal:
            noise_cov = noise_cov.ravel()
        elif noise_cov is not None:
            noise_cov = noise_cov.reshape(-1, *noise_cov.shape[-2:])
        return regression.create_solver(self._regressors, labels, noise_cov, self._is_diagonal)

    def _pool_cov_statistics(self, *sums: Array) -> list[Array]:
        """Return the counts, the gradient and each of `sums`, in the shape of the covariance.

        Regimes that share the covariance are summed, and tied variances are averaged.
        """
        path, counts = self._cov_path, self.statistics.counts
        labels = self._model.get_labels(path)
        counts = counts if self._is_diagonal else counts[..., None, :]
        counts, *pooled_sums = (self._sum_regimes(path, x) for x in (counts, *sums))
        return [
            average_ties(labels, jnp.broadcast_to(x, labels.shape))
            for x in (counts, self.gradient[path], *pooled_sums)
        ]

    def _multiply_rows(self, left: Coefficients, right: Coefficients) -> Float[Array, "..."]:
        """Compute `left @ right.T` within each regime, or only its diagonal if Q is diagonal."""
        left, right = (x.reshape(*self.statistics.counts.shape, -1) for x in (left, right))
        return (left * right).sum(-1) if self._is_diagonal else left @ right.mT
