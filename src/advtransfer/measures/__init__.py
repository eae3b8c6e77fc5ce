"""Measures beyond the attack success rate. Each module has one measure's function and its `Measure` part.

Importing this package registers every built-in measure. Their aggregation and plots are declared in
`advtransfer.results.table_specs`, which does not import PyTorch.
"""

from advtransfer.measures.boundary_map import BoundaryMap
from advtransfer.measures.capacity import Capacity
from advtransfer.measures.gradient_cosine import GradientCosine
from advtransfer.measures.least_perturbation import LeastPerturbation
from advtransfer.measures.measure import Measure, MeasureInput, MeasureSetup, list_measures
from advtransfer.measures.perturbation_cosine import PerturbationCosine

__all__ = [
    "BoundaryMap",
    "Capacity",
    "GradientCosine",
    "LeastPerturbation",
    "Measure",
    "MeasureInput",
    "MeasureSetup",
    "PerturbationCosine",
    "list_measures",
]
