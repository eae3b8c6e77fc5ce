"""Views: differentiable input transformations in front of the surrogate."""

from advtransfer.attacks.views.blockwise import BlockShuffle, BlockTransforms, PatchOut
from advtransfer.attacks.views.operator_chains import OperatorChains
from advtransfer.attacks.views.pixelwise import Blend, GaussianNoise, PixelDrop, ScaleCopies, SpectrumJitter
from advtransfer.attacks.views.resizing import ResizeLadder, ResizePad
from advtransfer.attacks.views.view import Sampled, View
from advtransfer.attacks.views.warps import Warp

__all__ = [
    "Blend",
    "BlockShuffle",
    "BlockTransforms",
    "GaussianNoise",
    "OperatorChains",
    "PatchOut",
    "PixelDrop",
    "ResizeLadder",
    "ResizePad",
    "Sampled",
    "ScaleCopies",
    "SpectrumJitter",
    "View",
    "Warp",
]
