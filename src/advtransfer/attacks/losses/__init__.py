"""Losses on the logits or on the features of an intermediate layer."""

from advtransfer.attacks.losses.feature_losses import FeatureImportance, FeatureLoss, FeatureShift, FittedImportance
from advtransfer.attacks.losses.logit_losses import CrossEntropy, Dlr, Logit, Margin
from advtransfer.attacks.losses.loss import Loss

__all__ = [
    "CrossEntropy",
    "Dlr",
    "FeatureImportance",
    "FeatureLoss",
    "FeatureShift",
    "FittedImportance",
    "Logit",
    "Loss",
    "Margin",
]
