"""Filter one chunk of a stream, and keep the state from which the next chunk continues."""

import jax

from jaxlds.inference.kalman import augmentation
from jaxlds.inference.kalman.forward import KalmanFilter, RowSelection
from jaxlds.inference.kalman.outputs import FilteredMoments
from jaxlds.inference.kalman.priors import Augmentation, StreamPrior
from jaxlds.inference.kalman.system import System
from jaxlds.linalg import ud_factor
from jaxlds.typing import IntScalar


def _filter_plain(system: System, row: IntScalar) -> tuple[FilteredMoments, StreamPrior]:
    kalman = KalmanFilter(system, system.choose_form())
    initial = kalman.initial_carry
    final, _ = kalman.scan(
        lambda _: None,
        initial._replace(accumulator=RowSelection(row, initial.state)),
        kalman.varying,
        accumulate=lambda selection, step: selection.advance(step.filtered),
    )
    state = final.accumulator.values
    upper, variances = state.factor
    cov = ud_factor.compute_limit_covariance(upper, variances, 0, system.tolerances)
    moments = FilteredMoments(state.mean, cov, final.deviance / -2)
    return moments, jax.tree.map(system.split_precision, StreamPrior(state))


def _filter_augmented(system: System, row: IntScalar) -> tuple[FilteredMoments, StreamPrior]:
    base, (response, evidence), total = augmentation.filter_to_row(system, row)
    state = augmentation.marginalise_delta(base, Augmentation(response, evidence))
    moments = FilteredMoments(state.mean, state.compute_covariance(system.tolerances), total)
    # The last entry is the residual sum of squares, which is in the stream's log-likelihood.
    evidence = evidence._replace(diagonal=evidence.diagonal.at[-1].set(0))
    prior = StreamPrior(base, Augmentation(response, evidence))
    return moments, jax.tree.map(system.split_precision, prior)


def filter_chunk(system: System, row: IntScalar) -> tuple[FilteredMoments, StreamPrior]:
    """Return the filtered moments at `row`, without an axis of time, and the state there."""
    # The test is not `needs_augmentation`, because a later chunk may have any loadings.
    return system.run(_filter_augmented if system.may_have_small_loadings else _filter_plain, row)
