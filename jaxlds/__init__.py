"""Linear dynamical systems on JAX: fast in batches, right in float32, differentiable throughout."""

from jaxlds.backend.targets import pause_garbage_collection as _pause_garbage_collection

# A full collection would scan all of JAX's objects, and add a fifth to the time of this import.
with _pause_garbage_collection():
    from jaxlds import extend, plot, structural
    from jaxlds.api.fitting import fit, fit_each
    from jaxlds.api.inference import (
        filter,
        forecast,
        log_likelihood,
        pair_probs,
        predict,
        sample_posterior,
        simulate,
        smooth,
        update,
        viterbi,
    )
    from jaxlds.api.supervision import Interrupted
    from jaxlds.api.tables import Panel
    from jaxlds.api.unconstrained import unconstrained
    from jaxlds.diagnostics.report import Diagnostics, diagnose
    from jaxlds.discretization import discretize
    from jaxlds.inference.hmm.method import ForwardBackward
    from jaxlds.inference.kalman.method import Kalman
    from jaxlds.inference.method import Method
    from jaxlds.inference.nonlinear import Extended, Unscented
    from jaxlds.inference.particle.method import Particle
    from jaxlds.inference.switching.method import GPB2, IMM
    from jaxlds.inference.switching.variational import Variational
    from jaxlds.initialization.initialize import initialize
    from jaxlds.io.files import load, save
    from jaxlds.io.panel import panel
    from jaxlds.io.to_frame import to_frame
    from jaxlds.models.blocks import (
        Density,
        Gaussian,
        Linear,
        MarkovChain,
        Mixture,
        Nonlinear,
        PerRegime,
        PerStep,
    )
    from jaxlds.models.constraints import (
        Between,
        Blocks,
        Fixed,
        Free,
        Invertible,
        Isotropic,
        Positive,
        Stable,
        Tied,
    )
    from jaxlds.models.emissions.base import Emission
    from jaxlds.models.emissions.categorical import Categorical
    from jaxlds.models.emissions.poisson import Poisson
    from jaxlds.models.family import HMM, SLDS, SSM
    from jaxlds.models.initial import Diffuse, Stationary, StationaryAt
    from jaxlds.models.lds import LDS
    from jaxlds.models.parametric import Parametric
    from jaxlds.optimize.em import EM
    from jaxlds.optimize.gradient import Gradient
    from jaxlds.optimize.learner import Learner
    from jaxlds.optimize.result import ConvergenceWarning, Fit
    from jaxlds.optimize.status import Status
    from jaxlds.results import (
        Filtered,
        Forecast,
        Marginals,
        Predicted,
        Regimes,
        Smoothed,
        States,
        Stream,
    )

__all__ = [
    "EM",
    "GPB2",
    "HMM",
    "IMM",
    "LDS",
    "SLDS",
    "SSM",
    "Between",
    "Blocks",
    "Categorical",
    "ConvergenceWarning",
    "Density",
    "Diagnostics",
    "Diffuse",
    "Emission",
    "Extended",
    "Filtered",
    "Fit",
    "Fixed",
    "Forecast",
    "ForwardBackward",
    "Free",
    "Gaussian",
    "Gradient",
    "Interrupted",
    "Invertible",
    "Isotropic",
    "Kalman",
    "Learner",
    "Linear",
    "Marginals",
    "MarkovChain",
    "Method",
    "Mixture",
    "Nonlinear",
    "Panel",
    "Parametric",
    "Particle",
    "PerRegime",
    "PerStep",
    "Poisson",
    "Positive",
    "Predicted",
    "Regimes",
    "Smoothed",
    "Stable",
    "States",
    "Stationary",
    "StationaryAt",
    "Status",
    "Stream",
    "Tied",
    "Unscented",
    "Variational",
    "diagnose",
    "discretize",
    "extend",
    "filter",
    "fit",
    "fit_each",
    "forecast",
    "initialize",
    "load",
    "log_likelihood",
    "pair_probs",
    "panel",
    "plot",
    "predict",
    "sample_posterior",
    "save",
    "simulate",
    "smooth",
    "structural",
    "to_frame",
    "unconstrained",
    "update",
    "viterbi",
]
