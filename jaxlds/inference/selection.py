"""Choose the default method for a model, or check that a given method supports it."""

from typing import NoReturn

import jax
import numpy as np

from jaxlds.inference.autoregressive.gaps import classify_gaps
from jaxlds.inference.autoregressive.method import AutoregressiveForwardBackward
from jaxlds.inference.autoregressive.particle import AutoregressiveParticle
from jaxlds.inference.hmm.method import ForwardBackward
from jaxlds.inference.kalman.method import Kalman, UnsharedKalman
from jaxlds.inference.method import Method
from jaxlds.inference.nonlinear import Extended, Unscented
from jaxlds.inference.particle.method import Particle
from jaxlds.inference.problem import is_traced
from jaxlds.inference.switching.gaussian_sum import GaussianSumKalman
from jaxlds.inference.switching.method import GPB2, IMM
from jaxlds.inference.switching.variational import Variational
from jaxlds.models.composite import Composite
from jaxlds.models.flat_model import get_abstract_blocks
from jaxlds.models.model import Model, cache_by_structure
from jaxlds.typing import PyTree

# The first that supports a model is its default.
_METHODS = (Kalman(), ForwardBackward(), Unscented(), Extended(), GPB2(), IMM(), Variational())
_INSPECTED_SEQUENCE_COUNT = 8


def choose_method(model: Model, method: object, y: PyTree = None) -> Method:
    """Return the implementation of `method` for `model`, or of its default if `method` is None.

    If the observations `y`, an array or a list of arrays, are concrete, the result may be a variant
    that compiles only the passes which their missing values need.

    Raises:
        TypeError: If `method` is not a `Method`.
        ValueError: If `method` does not support the model, or the model has no default.
    """
    chosen = _get_default_method(model) if method is None else _resolve_method(model, method)
    if type(chosen) is Kalman and not model.stack and _has_different_masks(y):
        return UnsharedKalman(chosen.parallel)
    if type(chosen) is ForwardBackward and _is_autoregressive(model):
        return AutoregressiveForwardBackward(classify_gaps(y))
    if type(chosen) is Particle and _is_autoregressive(model):
        return AutoregressiveParticle(**vars(chosen), known_gaps=classify_gaps(y))
    return chosen


def _has_different_masks(y: PyTree) -> bool:
    """Return whether the first sequences of a batch on the host differ in their missing values."""
    is_batch = isinstance(y, list) or (isinstance(y, np.ndarray) and y.ndim == 3)
    if not is_batch or len(y) <= _INSPECTED_SEQUENCE_COUNT:
        return False
    if is_traced(inspected := y[:_INSPECTED_SEQUENCE_COUNT]):
        return False
    first, *others = (np.asarray(sequence) for sequence in inspected)
    # `x != x` finds NaN in any dtype.
    return not all(np.array_equal(other != other, first != first) for other in others)


@cache_by_structure
def _is_autoregressive(model: Model) -> bool:
    blocks = get_abstract_blocks(model)
    return not blocks.has_state and "emission.weights" in blocks.fields()


@cache_by_structure
def _get_default_method(model: Model) -> Method:
    return _resolve_method(model, None)


def _resolve_method(model: Model, method: object) -> Method:
    blocks = get_abstract_blocks(model)
    if method is None:
        method = next((default for default in _METHODS if not default.objection(blocks)), None)
    if not isinstance(method, Method) or method.objection(blocks):
        _raise_unsupported(blocks, method)
    if isinstance(method, Kalman) and blocks.regimes:
        return GaussianSumKalman(method.parallel)
    return method


def _raise_unsupported(blocks: Composite, method: object) -> NoReturn:
    """Raise an error that says why `method` is invalid, and lists the valid methods."""
    supported_names = [other.name for other in _METHODS if not other.objection(blocks)]
    if not Particle(jax.random.key(0), 1).objection(blocks):
        supported_names.append("Particle(key, num_particles)")
    model_name = type(blocks).__name__
    if not supported_names:
        raise ValueError(
            f"No method supports this {model_name}: only Kalman() accepts a Diffuse initial state "
            "or a tuple of initial blocks, and it does not accept mixture noise. Start from a wide "
            "Gaussian."
        )
    advice = f"Pass method={' or '.join(supported_names)}"
    if method is None:
        raise ValueError(f"This {model_name} has no default method. {advice}")
    if not isinstance(method, Method):
        raise TypeError(f"method is {method!r}. {advice}")
    raise ValueError(
        f"{method.name} cannot serve this {model_name}: {method.objection(blocks)}. {advice}"
    )
