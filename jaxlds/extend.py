"""The types and functions for writing an `Emission`, a `Method` or a `Learner`.

`Model` and `Result` are the base classes whose members all models and all results share. The
other types here mirror the implementation, so they may change between versions.
"""

from jaxlds.inference.graph import Graph
from jaxlds.inference.method import StreamUpdate
from jaxlds.inference.probes import compute_probe_term
from jaxlds.inference.problem import Problem
from jaxlds.models.graph_model import GraphLayout
from jaxlds.models.model import Model
from jaxlds.optimize.learner import Proposal
from jaxlds.optimize.objective import Evaluation, Objective
from jaxlds.optimize.parameterization import Parameterization
from jaxlds.optimize.preconditioner import Preconditioner
from jaxlds.results import Result

__all__ = [
    "Evaluation",
    "Graph",
    "GraphLayout",
    "Model",
    "Objective",
    "Parameterization",
    "Preconditioner",
    "Problem",
    "Proposal",
    "Result",
    "StreamUpdate",
    "compute_probe_term",
]
