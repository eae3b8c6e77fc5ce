"""Attacks: one loop, one module for each kind of part, and the published methods as recipes."""

from advtransfer.attacks.attack import Attack, AttackResult
from advtransfer.attacks.context import BatchContext, Context, State
from advtransfer.attacks.custom import Function
from advtransfer.attacks.edits import (
    Edit,
    Erosion,
    FeatureMix,
    LinearBackward,
    SkipAttention,
    SkipGradient,
    SmoothBackward,
    TrimTokens,
)
from advtransfer.attacks.ensembles import Ensemble
from advtransfer.attacks.estimators import CurrentPoint, Estimator, LookAhead, RandomSigns
from advtransfer.attacks.features import FeatureImportance, FeatureLoss, FeatureShift, FittedImportance
from advtransfer.attacks.losses import CrossEntropy, Logit, Loss, Margin
from advtransfer.attacks.methods import Ascent, Method
from advtransfer.attacks.multi_model import CommonWeakness, MetaGradient, ReducedVariance
from advtransfer.attacks.neighbourhoods import (
    AlongGradient,
    GentleWarps,
    Neighbourhood,
    Relevance,
    TwoPoint,
    VarianceTuning,
    WorstNearby,
)
from advtransfer.attacks.round_robin import RoundRobin
from advtransfer.attacks.threats import L2, Linf, Threat
from advtransfer.attacks.updates import Blur, Damping, Momentum, Normalize, Overflow, Steepest, Update
from advtransfer.attacks.views import (
    Blend,
    BlockShuffle,
    BlockTransforms,
    GaussianNoise,
    OperatorChains,
    PatchOut,
    PixelDrop,
    ResizeLadder,
    ResizePad,
    Sampled,
    ScaleCopies,
    SpectrumJitter,
    View,
    Warp,
)
from advtransfer.core.random_streams import RandomStreams

__all__ = [
    "L2",
    "AlongGradient",
    "Ascent",
    "Attack",
    "AttackResult",
    "BatchContext",
    "Blend",
    "BlockShuffle",
    "BlockTransforms",
    "Blur",
    "CommonWeakness",
    "Context",
    "CrossEntropy",
    "CurrentPoint",
    "Damping",
    "Edit",
    "Ensemble",
    "Erosion",
    "Estimator",
    "FeatureImportance",
    "FeatureLoss",
    "FeatureMix",
    "FeatureShift",
    "FittedImportance",
    "Function",
    "GaussianNoise",
    "GentleWarps",
    "LinearBackward",
    "Linf",
    "Logit",
    "LookAhead",
    "Loss",
    "Margin",
    "MetaGradient",
    "Method",
    "Momentum",
    "Neighbourhood",
    "Normalize",
    "OperatorChains",
    "Overflow",
    "PatchOut",
    "PixelDrop",
    "RandomSigns",
    "RandomStreams",
    "ReducedVariance",
    "Relevance",
    "ResizeLadder",
    "ResizePad",
    "RoundRobin",
    "Sampled",
    "ScaleCopies",
    "SkipAttention",
    "SkipGradient",
    "SmoothBackward",
    "SpectrumJitter",
    "State",
    "Steepest",
    "Threat",
    "TrimTokens",
    "TwoPoint",
    "Update",
    "VarianceTuning",
    "View",
    "Warp",
    "WorstNearby",
]
