"""Structural time series models and dynamic factor models, initialised from the data."""

from jaxlds.structural.components import arma, cycle, level, regression, seasonal, trend
from jaxlds.structural.construction import model
from jaxlds.structural.contributions import contributions
from jaxlds.structural.factors import dynamic_factor
from jaxlds.structural.sum import Structural

__all__ = [
    "Structural",
    "arma",
    "contributions",
    "cycle",
    "dynamic_factor",
    "level",
    "model",
    "regression",
    "seasonal",
    "trend",
]
