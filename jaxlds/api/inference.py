"""The public inference functions. Each checks its arguments, chooses a method and runs it.

Results have a leading axis N for a batch. Those for a list are padded to its longest sequence.
"""

from __future__ import annotations

import dataclasses
from typing import cast, overload

import numpy as np
from jaxtyping import Float, Int

from jaxlds.api import chunking, compiled, limits
from jaxlds.api.arguments import add_time_axis, check_arguments, prepare_model
from jaxlds.api.arrays import Inputs, Observations, parse_count
from jaxlds.api.execution import run_inference
from jaxlds.api.reading import Arguments
from jaxlds.inference import streaming
from jaxlds.inference.hmm.method import ForwardBackward
from jaxlds.inference.method import Method
from jaxlds.inference.selection import choose_method
from jaxlds.models.family import HMM, SLDS
from jaxlds.models.flat_model import count_diffuse_states
from jaxlds.models.model import Model
from jaxlds.results import Filtered, Forecast, Predicted, Regimes, Smoothed, States, Stream
from jaxlds.typing import Array, KeyArray


def _prepare_call(
    model: Model,
    y: Observations,
    inputs: Inputs | None,
    method: Method | None,
    horizon: int = 0,
    after: Stream | None = None,
) -> tuple[Arguments, Method]:
    arguments = check_arguments(model, y, inputs, horizon, after)
    method = choose_method(arguments.model, method, arguments.y)
    if after is None:
        return arguments, method
    method = method.for_stream()
    origin = streaming.describe_origin(arguments.model, method, arguments.channel_count)
    if origin != after.origin:
        raise ValueError(f"The stream comes from {after.origin}; it cannot continue with {origin}")
    return arguments, method


def log_likelihood(
    model: Model, y: Observations, *, inputs: Inputs | None = None, method: Method | None = None
) -> Float[Array, "*batch"]:
    """Compute log p(y) for each sequence. Its gradient takes one backward pass.

    Args:
        model: One model, or a stack with a leading axis N.
        y: Observations: `(T, m)`, `(T,)` if m = 1, a batch `(N, T, m)`, or a list of sequences.
            NaN marks a missing value.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.

    Returns:
        A scalar, or `(N,)` for a batch.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or `method` does not support
            the model. An invalid traced value gives NaN instead.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> print(f"{jl.log_likelihood(model, np.array([2.0])):.4f}")
        -2.2655
    """
    arguments, method = _prepare_call(model, y, inputs, method)
    return run_inference(
        compiled.compute_log_likelihood, arguments.for_likelihood(), method, has_moments=False
    )


@overload
def filter(
    model: HMM,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
    after: Stream | None = None,
) -> Regimes: ...
@overload
def filter(
    model: Model,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
    after: Stream | None = None,
) -> Filtered: ...
def filter(
    model: Model,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
    after: Stream | None = None,
) -> Filtered | Regimes:
    """Compute the posterior of each state given the observations so far, p(z[t] | y[:t+1]).

    Args:
        model: One model, or a stack with a leading axis N.
        y: Observations: `(T, m)`, `(T,)` if m = 1, a batch `(N, T, m)`, or a list of sequences.
            NaN marks a missing value.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.
        after: A `Stream` that `y` continues.

    Returns:
        `Filtered`, with `mean` `(..., T, n)`, `cov` `(..., T, n, n)` and `log_likelihood` `(...)`.
        For an HMM, `Regimes`, with `probs` `(..., T, K)`.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or `method` does not support
            the model. An invalid traced value gives NaN instead.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> print(jl.filter(model, np.array([2.0, 3.0])).mean.ravel().round(2))
        [1.  2.2]
    """
    arguments, method = _prepare_call(model, y, inputs, method, after=after)
    result = run_inference(compiled.compute_marginals, arguments, method, "filter", is_causal=True)
    return cast(Filtered | Regimes, result)


def predict(
    model: Model,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
    after: Stream | None = None,
) -> Predicted:
    """Compute the one-step prediction of each observation, p(y[t] | y[:t]).

    Args:
        model: One model, or a stack with a leading axis N.
        y: Observations: `(T, m)`, `(T,)` if m = 1, a batch `(N, T, m)`, or a list of sequences.
            NaN marks a missing value.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.
        after: A `Stream` that `y` continues.

    Returns:
        `Predicted`, with `mean` `(..., T, m)` and `cov` `(..., T, m, m)`. Its `state` holds the
        moments of p(z[t] | y[:t]).

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or `method` does not support
            the model. An invalid traced value gives NaN instead.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> print(jl.predict(model, np.array([2.0, 3.0])).mean.ravel().round(2))
        [0. 1.]
    """
    arguments, method = _prepare_call(model, y, inputs, method, after=after)
    result = run_inference(
        compiled.compute_marginals,
        arguments,
        method,
        "predict",
        is_causal=True,
        prediction_count=arguments.length,
    )
    return cast(Predicted, result)


def update(
    model: Model,
    y: Observations,
    after: Stream | None = None,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> Stream:
    """Filter new observations, in time and memory that do not grow with the earlier ones.

    Args:
        model: One model, or a stack with a leading axis N. `PerStep` fields cover the new steps.
        y: One observation, a number or `(m,)`; for a batch of streams or a stack of models, `(N,)`
            or `(N, m)`. Or several steps, in any form that `filter` takes.
        after: The result of the previous `update`; None for the first observations.
        inputs: Known inputs for the new steps, if the model takes them.
        method: The inference algorithm, which must be the same for the whole stream.

    Returns:
        `Stream`, with the latest `mean` `(..., n)` and `cov` `(..., n, n)`.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or `after` comes from another
            method or a model of other sizes.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> stream = jl.update(model, 3.0, jl.update(model, 2.0))
        >>> print(f"{stream.mean[0]:.2f} after {stream.steps} steps")
        2.20 after 2 steps
    """
    model, y, inputs = add_time_axis(model, y, inputs, after)
    arguments, method = _prepare_call(model, y, inputs, method, after=after)
    if after is None and arguments.lengths is not None and not arguments.lengths.all():
        raise ValueError(
            f"y[{arguments.lengths.argmin()}] is empty; a stream starts with at least one step, "
            "which may be NaN"
        )
    method = method.for_stream()
    origin = streaming.describe_origin(arguments.model, method, arguments.channel_count)
    return run_inference(
        compiled.update_stream, arguments.for_last_step(), method, origin, is_causal=True
    )


@overload
def smooth(
    model: HMM, y: Observations, *, inputs: Inputs | None = None, method: Method | None = None
) -> Regimes: ...
@overload
def smooth(
    model: Model, y: Observations, *, inputs: Inputs | None = None, method: Method | None = None
) -> Smoothed: ...
def smooth(
    model: Model, y: Observations, *, inputs: Inputs | None = None, method: Method | None = None
) -> Smoothed | Regimes:
    """Compute the posterior of each state given all observations, p(z[t] | y[:T]).

    Args:
        model: One model, or a stack with a leading axis N.
        y: Observations: `(T, m)`, `(T,)` if m = 1, a batch `(N, T, m)`, or a list of sequences.
            NaN marks a missing value.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.

    Returns:
        `Smoothed`, with `mean` `(..., T, n)`, `cov` `(..., T, n, n)`, `cross_cov`
        `(..., T - 1, n, n)` and `log_likelihood` `(...)`. For an HMM, `Regimes`, with `probs`
        `(..., T, K)`.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or `method` does not support
            the model. An invalid traced value gives NaN instead.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> print(jl.smooth(model, np.array([2.0, 3.0])).mean.ravel().round(2))
        [1.4 2.2]
    """
    arguments, method = _prepare_call(model, y, inputs, method)
    result = run_inference(
        compiled.compute_marginals, arguments, method, "smooth", has_backward_pass=True
    )
    return cast(Smoothed | Regimes, result)


def forecast(
    model: Model,
    y: Observations | Stream,
    steps: int,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> Forecast:
    """Compute the distribution of each future observation, p(y[T + h] | y[:T]) for h < `steps`.

    Args:
        model: One model, or a stack with a leading axis N. `PerStep` fields cover T + `steps`.
        y: Observations, as for `filter`. Each sequence of a list ends at its own length. For a
            `Stream`, inputs and `PerStep` fields cover only the `steps` future steps.
        steps: The forecast horizon. It must be static under `jit`.
        inputs: Known inputs, `(T + steps, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.

    Returns:
        `Forecast`, with `mean` `(..., steps, m)` and `cov` `(..., steps, m, m)`. Its `state` holds
        the moments of the future states.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or `method` does not support
            the model. An invalid traced value gives NaN instead.
        MemoryError: If the result would exceed the device's memory.

    Example:
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> print(jl.forecast(model, np.array([2.0, 3.0]), steps=2).cov.ravel().round(2))
        [2.6 3.6]
    """
    steps = parse_count("steps", steps, least=1)
    limits.check_limit("steps", steps, limits.MAX_HORIZON, "Pass fewer steps", MemoryError)
    if isinstance(y, Stream):
        no_data = np.empty((0, y.memory.lagged_y.shape[-1]), int)
        arguments, method = _prepare_call(model, no_data, inputs, method, steps, after=y)
    else:
        arguments, method = _prepare_call(model, y, inputs, method, steps)
    return run_inference(
        compiled.compute_forecast, arguments.for_last_step(), method, steps, prediction_count=steps
    )


@overload
def simulate(
    key: KeyArray,
    model: SLDS,
    steps: int,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> tuple[States, Array]: ...
@overload
def simulate(
    key: KeyArray,
    model: Model,
    steps: int,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> tuple[Array, Array]: ...
def simulate(
    key: KeyArray,
    model: Model,
    steps: int,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> tuple[Array | States, Float[Array, "*batch steps m"]]:
    """Sample a latent path and its observations from the model.

    Args:
        key: A PRNG key.
        model: One model, or a stack, which gives one sequence per member.
        steps: The length of each sequence. It must be static under `jit`.
        inputs: Known inputs, `(steps, k)` or one array per sequence, if the model takes them.
        method: Checked against the model but not used: the samples are always exact.

    Returns:
        The path and the observations `(..., steps, m)`. A path is states `(..., steps, n)`; for an
        HMM, regimes `(..., steps)`; for an SLDS, `States` with both.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or the initial state is
            `Diffuse`.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> states, y = jl.simulate(jax.random.key(0), model, steps=5)
        >>> states.shape, y.shape
        ((5, 1), (5, 1))
    """
    steps = parse_count("steps", steps, least=1)
    model = prepare_model(model)
    if count_diffuse_states(model):
        raise ValueError(
            "A Diffuse initial state has no distribution to draw from; give a Gaussian"
        )
    if method is not None:
        choose_method(model, method)
    no_data = np.empty((0, model.sizes().channels or 0), int)
    arguments = check_arguments(model, no_data, inputs, horizon=steps)
    chunking.check_length(arguments)
    missing_y = np.broadcast_to(arguments.dtype.type(np.nan), (steps, arguments.channel_count))
    arguments = dataclasses.replace(arguments, y=missing_y, length=steps, horizon=0)
    return run_inference(compiled.sample_prior, arguments, None, key, key=key)


@overload
def sample_posterior(
    key: KeyArray,
    model: SLDS,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> States: ...
@overload
def sample_posterior(
    key: KeyArray,
    model: Model,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> Array: ...
def sample_posterior(
    key: KeyArray,
    model: Model,
    y: Observations,
    *,
    inputs: Inputs | None = None,
    method: Method | None = None,
) -> Array | States:
    """Sample one latent path from its joint posterior. Gaussian samples are differentiable.

    Args:
        key: A PRNG key.
        model: One model, or a stack with a leading axis N.
        y: Observations: `(T, m)`, `(T,)` if m = 1, a batch `(N, T, m)`, or a list of sequences.
            NaN marks a missing value.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: The inference algorithm. By default, the first that supports the model.

    Returns:
        States `(..., T, n)`; for an HMM, regimes `(..., T)`; for an SLDS, `States` with both.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or `method` does not support
            the model. An invalid traced value gives NaN instead.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> import jaxlds as jl
        >>> one = np.ones((1, 1))
        >>> model = jl.LDS(jl.Gaussian([0.0], one), jl.Linear(one, one), jl.Linear(one, one))
        >>> jl.sample_posterior(jax.random.key(0), model, np.array([2.0, 3.0])).shape
        (2, 1)
    """
    arguments, method = _prepare_call(model, y, inputs, method)
    return run_inference(
        compiled.sample_posterior, arguments, method, key, key=key, has_backward_pass=True
    )


def _infer_regimes(
    name: str, model: Model, y: Observations, inputs: Inputs | None, method: Method | None
) -> Array:
    arguments, method = _prepare_call(model, y, inputs, method)
    if not isinstance(method, ForwardBackward):
        raise ValueError(
            f"{name} needs an HMM and ForwardBackward(); otherwise see smooth(...).probs, "
            "or draw paths with sample_posterior"
        )
    return run_inference(compiled.infer_regimes, arguments, method, name)


def viterbi(
    model: Model, y: Observations, *, inputs: Inputs | None = None, method: Method | None = None
) -> Int[Array, "*batch T"]:
    """Find the most probable path of an HMM's regimes, by the Viterbi algorithm.

    Args:
        model: An `HMM`, or a stack with a leading axis N.
        y: Observations, as for `filter`.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: None or `ForwardBackward()`.

    Returns:
        Regimes `(..., T)`. They are all -1 if the data have probability zero.

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or the model is not an HMM.

    Example:
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [5.0]]), [1.0]))
        >>> print(jl.viterbi(model, [0.3, float("nan"), -1.0, 4.2, 5.5]))
        [0 0 0 1 1]
    """
    return _infer_regimes("viterbi", model, y, inputs, method)


def pair_probs(
    model: Model, y: Observations, *, inputs: Inputs | None = None, method: Method | None = None
) -> Float[Array, "*batch transitions K K"]:
    """Compute the joint posterior of each two consecutive regimes of an HMM.

    Args:
        model: An `HMM`, or a stack with a leading axis N.
        y: Observations, as for `filter`.
        inputs: Known inputs, `(T, k)` or one array per sequence, if the model takes them.
        method: None or `ForwardBackward()`.

    Returns:
        `(..., T - 1, K, K)`. Entry `[t, i, j]` is P(regime i at t and j at t + 1 | y).

    Raises:
        ValueError: If shapes disagree, a concrete value is invalid, or the model is not an HMM.

    Example:
        >>> import jaxlds as jl
        >>> chain = jl.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
        >>> model = jl.HMM(chain, jl.Gaussian(jl.PerRegime([[0.0], [5.0]]), [1.0]))
        >>> print(jl.pair_probs(model, [0.0, 5.0]).round(2).tolist())
        [[[0.0, 1.0], [0.0, 0.0]]]
    """
    return _infer_regimes("pair_probs", model, y, inputs, method)
