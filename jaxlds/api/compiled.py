"""The compiled programs behind the inference functions: each maps a method over a batch.

Each returns its result and an error indicator, as `execution.compile_inference` requires.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxlds.api.execution import compile_inference, mask_padding
from jaxlds.inference import simulation, streaming
from jaxlds.inference.hmm.method import ForwardBackward
from jaxlds.inference.method import Method
from jaxlds.inference.problem import Problem
from jaxlds.models.blocks import Gaussian
from jaxlds.models.flat_model import count_diffuse_states
from jaxlds.results import Filtered, Forecast, Predicted, Regimes, Smoothed, States, Stream
from jaxlds.typing import Array, KeyArray

_Moments = TypeVar("_Moments", Forecast, Gaussian)


@compile_inference("log_likelihood")
def compute_log_likelihood(
    problem: Problem, method: Method
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    log_likelihood = problem.map_with_method(
        method, lambda x, method: method.log_likelihood(x.model, x.y, x.inputs)
    )
    return log_likelihood, log_likelihood


@compile_inference("{3}", 2)
def compute_marginals(
    problem: Problem, method: Method, name: Literal["filter", "predict", "smooth"]
) -> tuple[Filtered | Predicted | Smoothed | Regimes, Array]:
    def infer_sequence(sequence: Problem, method: Method) -> Filtered:
        if sequence.after is None:
            result = getattr(method, name)(sequence.model, sequence.y, sequence.inputs)
        else:
            result = getattr(streaming, name)(sequence, method)
        return mask_padding(result, sequence)

    result = problem.map_with_method(method, infer_sequence)
    return result, result.log_likelihood


def _mask_undetermined_means(moments: _Moments) -> _Moments:
    is_undetermined = jnp.diagonal(moments.cov, 0, 1, 2) == jnp.inf
    return dataclasses.replace(moments, mean=jnp.where(is_undetermined, jnp.nan, moments.mean))


def _forecast_sequence(sequence: Problem, method: Method, steps: int) -> Forecast:
    """Forecast by predicting `steps` missing observations after the data."""
    end = len(sequence.y) if sequence.lengths is None else sequence.lengths
    y = jnp.pad(sequence.y, ((0, steps), (0, 0)), constant_values=jnp.nan)
    if sequence.after is None:
        predicted = method.predict(sequence.model, y, sequence.inputs, end, steps)
    else:
        predicted = streaming.predict(dataclasses.replace(sequence, y=y), method, end, steps)
    result = Forecast(**vars(predicted))
    if count_diffuse_states(sequence.model):
        assert result.state is not None
        state = _mask_undetermined_means(result.state)
        result = dataclasses.replace(_mask_undetermined_means(result), state=state)
    return jax.tree.map(lambda x: jnp.where(jnp.isnan(result.log_likelihood), jnp.nan, x), result)


@compile_inference("forecast", 2)
def compute_forecast(problem: Problem, method: Method, steps: int) -> tuple[Forecast, Array]:
    result = problem.map_with_method(method, functools.partial(_forecast_sequence, steps=steps))
    return result, result.log_likelihood


@compile_inference("update", 2)
def update_stream(problem: Problem, method: Method, origin: str) -> tuple[Stream, Array]:
    stream = problem.map_with_method(method, functools.partial(streaming.update, origin=origin))
    return stream, stream.memory.log_likelihood


def _get_sequence_key(key: KeyArray, sequence: Problem) -> KeyArray:
    """Derive a key from the index in the user's batch, so that chunking changes no draw."""
    return key if sequence.index is None else jax.random.fold_in(key, sequence.index)


@compile_inference("simulate")
def sample_prior(
    problem: Problem, _: None, key: KeyArray
) -> tuple[tuple[Array | States, Array], Array]:
    path, observations = problem.map(
        lambda x: simulation.simulate(_get_sequence_key(key, x), x.model, x.y, x.inputs)
    )
    return (path, observations), observations[..., 0, 0]


@compile_inference("sample_posterior")
def sample_posterior(
    problem: Problem, method: Method, key: KeyArray
) -> tuple[Array | States, Array]:
    def sample_sequence(sequence: Problem, method: Method) -> tuple[Array | States, Array]:
        path, error_indicator = method.sample_posterior(
            _get_sequence_key(key, sequence), sequence.model, sequence.y, sequence.inputs
        )
        return mask_padding(path, sequence), error_indicator

    return problem.map_with_method(method, sample_sequence)


@compile_inference("{3}", 2)
def infer_regimes(
    problem: Problem, method: ForwardBackward, name: Literal["viterbi", "pair_probs"]
) -> tuple[Array, Array]:
    return problem.map(lambda x: mask_padding(getattr(method, name)(x.model, x.y, x.inputs), x))
