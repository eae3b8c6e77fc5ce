"""Defenses that wrap any victim."""

from advtransfer.core.random_streams import RandomStreams
from advtransfer.defenses.randomized import NipsR3, Smoothing
from advtransfer.defenses.transforms import (
    BitDepth,
    Defense,
    GaussianBlur,
    GaussianNoise,
    Jpeg,
    ResizePad,
    Rotate,
    Transform,
    VictimFunction,
)

__all__ = [
    "BitDepth",
    "Defense",
    "GaussianBlur",
    "GaussianNoise",
    "Jpeg",
    "NipsR3",
    "RandomStreams",
    "ResizePad",
    "Rotate",
    "Smoothing",
    "Transform",
    "VictimFunction",
]
