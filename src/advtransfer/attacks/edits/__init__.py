"""Edits: modifications of the surrogate's forward or backward pass."""

from advtransfer.attacks.edits.activations import LinearBackward, SmoothBackward
from advtransfer.attacks.edits.attention import SkipAttention, TrimTokens
from advtransfer.attacks.edits.edit import Edit
from advtransfer.attacks.edits.feature_mix import FeatureMix
from advtransfer.attacks.edits.skip_connections import Erosion, SkipGradient

__all__ = [
    "Edit",
    "Erosion",
    "FeatureMix",
    "LinearBackward",
    "SkipAttention",
    "SkipGradient",
    "SmoothBackward",
    "TrimTokens",
]
