"""Views that resize the image and pad it with zeros."""

import torch
from pydantic import Field
from torch import Tensor

from advtransfer.attacks.views.resampling import transform_masked_rows
from advtransfer.attacks.views.view import Sampled, View
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import Count
from advtransfer.core.tensors import copy_to_device


@register_part("resize-pad")
class ResizePad(View):
    """Random upscaling, zero padding to `rate` times the size, and downscaling to the original size (DIM)."""

    probability: float = Field(0.7, ge=0, le=1)
    rate: float = Field(1.1, gt=1, le=4)

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        uniforms = rng.uniform(4)
        rates = torch.full_like(uniforms[:, 0], self.rate)
        return transform_masked_rows(uniforms[:, 0] < self.probability, resize_and_pad, batch, rates, uniforms[:, 1:])


@register_part("resize-ladder")
class ResizeLadder(Sampled):
    """Resize-pad at evenly spaced rates from `lowest` to `highest`, with one loss on the mean logits (DEM)."""

    fuses_logits = True
    samples: Count = 5
    lowest: float = Field(1.14, gt=1, le=4)
    highest: float = Field(1.66, gt=1, le=4)

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        # A single sample uses the midpoint of the range.
        fractions = view_index.double() / (self.samples - 1) if self.samples > 1 else view_index.double() + 0.5
        return resize_and_pad(batch, self.lowest + fractions * (self.highest - self.lowest), rng.uniform(3))


def resize_and_pad(batch: Tensor, rates: Tensor, uniforms: Tensor) -> Tensor:
    """Upscale each row, pad it with zeros to its rate times the size, and downscale it to the original size.

    Args:
        batch: Images of shape (R, C, H, W).
        rates: The ratio of the padded size to the original size, shape (R,).
        uniforms: Values in [0, 1) for the upscaled size, the top padding and the left padding, shape (R, 3).
    """
    size_fractions, top_fractions, left_fractions = uniforms.T
    matrix_y = _build_resampling_matrix(batch.shape[2], rates, size_fractions, top_fractions, batch)
    matrix_x = _build_resampling_matrix(batch.shape[3], rates, size_fractions, left_fractions, batch)
    return matrix_y[:, None] @ batch @ matrix_x[:, None].mT


def _build_resampling_matrix(
    size: int, rates: Tensor, size_fractions: Tensor, offset_fractions: Tensor, like: Tensor
) -> Tensor:
    """Return the (R, size, size) matrices that upscale, pad and downscale one axis, on the device of `like`."""
    padded_size = (size * rates).floor().clamp(min=size + 1).view(-1, 1)
    upscaled_size = (size + (size_fractions.view(-1, 1) * (padded_size - size)).floor())[..., None]
    offset = (offset_fractions.view(-1, 1, 1) * (padded_size[..., None] - upscaled_size + 1)).floor()
    padded_indices, downscale_weights = compute_bilinear_weights(
        torch.arange(size, dtype=torch.float64), padded_size / size, padded_size - 1
    )
    upscaled_indices = padded_indices - offset
    source_indices, upscale_weights = compute_bilinear_weights(
        upscaled_indices, size / upscaled_size, torch.tensor(size - 1.0)
    )
    is_inside = (upscaled_indices >= 0) & (upscaled_indices < upscaled_size)
    weights = (downscale_weights * is_inside)[..., None] * upscale_weights
    return build_interpolation_matrix(source_indices, weights, like)


def build_interpolation_matrix(source_indices: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    """Return (R, size, size) matrices on the device of `like`, from (R, size, ...) source indices and their weights."""
    row_count, size = weights.shape[:2]
    return like.new_zeros(row_count, size, size).scatter_add_(
        2, copy_to_device(like, source_indices.flatten(2).long()), copy_to_device(like, weights.flatten(2))
    )


def compute_bilinear_weights(output_indices: Tensor, scale: Tensor, max_index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two source indices of each output pixel and their weights, along a new last dimension."""
    position = ((output_indices + 0.5) * scale - 0.5).clamp(min=0).minimum(max_index)
    lower_index = position.floor()
    upper_index = (lower_index + 1).minimum(max_index)
    fraction = position - lower_index
    return torch.stack([lower_index, upper_index], -1), torch.stack([1 - fraction, fraction], -1)
