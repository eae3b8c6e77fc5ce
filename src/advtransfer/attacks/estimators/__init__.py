"""Estimators: the points at which a step evaluates the gradient."""

from advtransfer.attacks.estimators.constrained_warping import ConstrainedWarping
from advtransfer.attacks.estimators.estimator import CurrentPoint, Estimator, Gradient, LookAhead, RandomSigns
from advtransfer.attacks.estimators.neighborhoods import (
    AlongGradient,
    ConditionalSampling,
    Neighbourhood,
    Relevance,
    TwoPoint,
    VarianceTuning,
)

__all__ = [
    "AlongGradient",
    "ConditionalSampling",
    "ConstrainedWarping",
    "CurrentPoint",
    "Estimator",
    "Gradient",
    "LookAhead",
    "Neighbourhood",
    "RandomSigns",
    "Relevance",
    "TwoPoint",
    "VarianceTuning",
]
