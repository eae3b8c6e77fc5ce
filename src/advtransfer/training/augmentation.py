"""Data augmentation for training."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_SHIFT = 4


def augment_images(images: Tensor) -> Tensor:
    """Apply a random horizontal flip and a zero-padded shift of up to 4 pixels to each of (N, C, H, W) `images`."""
    image_count, _, height, width = images.shape
    flipped = torch.where(torch.rand(image_count, 1, 1, 1).to(images) < 0.5, images.flip(3), images)
    crops = F.pad(flipped, (_MAX_SHIFT,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * _MAX_SHIFT + 1, (2, image_count))
    return crops[torch.arange(image_count), :, top, left]
