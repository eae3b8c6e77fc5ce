"""Views that split the image into blocks."""

import math
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from advtransfer.attacks.context import BatchContext
from advtransfer.attacks.views.resampling import (
    make_centered_coordinates,
    resample_images,
    rotate_coordinates,
    transform_masked_rows,
)
from advtransfer.attacks.views.resizing import build_interpolation_matrix, compute_bilinear_weights
from advtransfer.attacks.views.view import Sampled, View
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import Count, SideCount
from advtransfer.core.tensors import copy_to_device

_BASIC_TRANSFORM_COUNT = 7
_FULL_TRANSFORM_COUNT = 10
_BLOCK_NOISE_AMPLITUDE = 16 / 255
_BLOCK_RESIZE_FACTOR = 0.8
_REMOVED_FREQUENCY_FRACTION = 0.4
_CHANNEL_DROPOUT_PROBABILITY = 0.1


class _Segments(NamedTuple):
    """A partition of one image axis. Each tensor has one entry per pixel, which describes the pixel's segment."""

    indices: Tensor
    starts: Tensor
    lengths: Tensor


@register_part("block-shuffle")
class BlockShuffle(Sampled):
    """Shuffled strips, each rotated and then split into shuffled blocks (BSR)."""

    blocks: SideCount = 3
    degrees: float = Field(24, ge=0, le=180)

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        # One partition into strips, then one into blocks per strip. Each has values for the lengths and the order.
        uniforms = rng.uniform((self.blocks + 1) * 2 * self.blocks).view(len(batch), self.blocks + 1, 2, self.blocks)
        angles = (2 * rng.fold_in("angle").uniform(self.blocks) - 1) * math.radians(self.degrees)
        is_vertical = rng.fold_in("axis").uniform(1)[:, 0] < 0.5
        batch = transform_masked_rows(~is_vertical, _shuffle_horizontal_strips, batch, uniforms, angles)
        return transform_masked_rows(is_vertical, _shuffle_vertical_strips, batch, uniforms, angles)


def _shuffle_horizontal_strips(batch: Tensor, uniforms: Tensor, angles: Tensor) -> Tensor:
    height, width = batch.shape[2:]
    strips, strip_offsets = _shuffle_segments(uniforms[:, 0], height)
    _, block_offsets = _shuffle_segments(uniforms[:, 1:], width)
    offset_x = copy_to_device(batch, block_offsets.double()).take_along_dim(
        copy_to_device(batch, strips.indices[..., None]), 1
    )
    strip_centers = strips.starts + strips.lengths / 2 - height / 2
    # Stacked, so that they take a single transfer to the device.
    strip_parameters = torch.stack([strip_centers, angles.gather(1, strips.indices), strips.lengths, strip_offsets])
    center_y, angle, strip_height, offset_y = copy_to_device(batch, strip_parameters[..., None]).unbind()
    y, x = rotate_coordinates(
        make_centered_coordinates(height, batch)[:, None] - center_y,
        make_centered_coordinates(width, batch) + offset_x,
        angle,
    )
    # Pixels that rotate in from an adjacent strip are black.
    strip_mask = ((strip_height + 1) / 2 - y.abs()).clamp_(0, 1)
    return resample_images(batch, y + center_y + offset_y, x) * strip_mask[:, None]


def _shuffle_vertical_strips(batch: Tensor, uniforms: Tensor, angles: Tensor) -> Tensor:
    return _shuffle_horizontal_strips(batch.mT, uniforms, angles).mT


def _shuffle_segments(uniforms: Tensor, size: int) -> tuple[_Segments, Tensor]:
    """Split an axis of `size` pixels into segments of relative lengths in [1, 2), and shuffle them.

    Args:
        uniforms: Values in [0, 1) for the lengths and for the order, shape (..., 2, segments).
        size: The length of the axis.

    Returns:
        The segments after shuffling, and each pixel's offset to its source pixel. All have shape (..., size).
    """
    cumulative_lengths = (1 + uniforms[..., 0, :]).cumsum(-1)
    source_ends = (cumulative_lengths / cumulative_lengths[..., -1:] * size).round().long()
    order = uniforms[..., 1, :].argsort(-1)
    lengths = source_ends.diff(dim=-1, prepend=torch.zeros_like(source_ends[..., :1])).gather(-1, order)
    ends = lengths.cumsum(-1)
    indices = _find_segment_indices(ends, size)
    segments = _Segments(indices, (ends - lengths).gather(-1, indices), lengths.gather(-1, indices))
    return segments, (source_ends.gather(-1, order) - ends).gather(-1, indices)


@register_part("block-transforms")
class BlockTransforms(Sampled):
    """A random roll, flip, 180-degree rotation, intensity scaling or noise in each block of a random grid (SIA).

    Args:
        all_transforms: Whether to also sample resizing, DCT low-pass filtering and channel dropout, as SIA's authors
            do.
    """

    omit_if_unset = ("all_transforms",)
    blocks: SideCount = 3
    all_transforms: bool = False

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        row_count, channel_count, height, width = batch.shape
        y_partition = self._sample_segments(height, rng.fold_in("down"))
        x_partition = self._sample_segments(width, rng.fold_in("across"))
        y_segments = _Segments(*(copy_to_device(batch, values)[:, :, None] for values in y_partition))
        x_segments = _Segments(*(copy_to_device(batch, values)[:, None] for values in x_partition))
        block_indices = (y_segments.indices * self.blocks + x_segments.indices).flatten(1)

        uniforms = copy_to_device(batch, rng.uniform(2 * self.blocks**2).view(row_count, 2, -1))
        pixel_uniforms = uniforms.take_along_dim(block_indices[:, None], 2).view(row_count, 2, height, width)
        choice, magnitude = pixel_uniforms.unbind(1)
        transform_count = _FULL_TRANSFORM_COUNT if self.all_transforms else _BASIC_TRANSFORM_COUNT
        transform_indices = (choice * transform_count).floor()
        masks = [transform_indices == index for index in range(transform_count)]
        rolls_y, rolls_x, flips_y, flips_x, rotates, scales, adds_noise = masks[:_BASIC_TRANSFORM_COUNT]

        y = torch.arange(height, device=batch.device)[:, None]
        x = torch.arange(width, device=batch.device)
        source_y = _compute_source_indices(y, y_segments, rolls_y * magnitude, flips_y | rotates)
        source_x = _compute_source_indices(x, x_segments, rolls_x * magnitude, flips_x | rotates)
        source_indices = (source_y * width + source_x).view(row_count, 1, -1).expand(-1, channel_count, -1)
        permuted = batch.flatten(2).gather(2, source_indices).view_as(batch)
        noisy = (permuted + (2 * rng.fold_in("noise").uniform_like(batch) - 1) * _BLOCK_NOISE_AMPLITUDE).clamp(0, 1)
        output = torch.where(adds_noise[:, None], noisy, permuted * magnitude.where(scales, 1)[:, None])
        if not self.all_transforms:
            return output

        resizes, filters, drops_channels = (mask[:, None] for mask in masks[_BASIC_TRANSFORM_COUNT:])
        resized = _build_resize_matrix(y_partition, batch) @ batch @ _build_resize_matrix(x_partition, batch).mT
        filtered = _build_low_pass_matrix(y_partition, batch) @ batch @ _build_low_pass_matrix(x_partition, batch)
        channel_uniforms = rng.fold_in("dropout").uniform(channel_count * self.blocks**2)
        channel_factors = (channel_uniforms >= _CHANNEL_DROPOUT_PROBABILITY).double() / (
            1 - _CHANNEL_DROPOUT_PROBABILITY
        )
        pixel_factors = copy_to_device(batch, channel_factors.view(row_count, channel_count, -1))
        dropped = batch * pixel_factors.take_along_dim(block_indices[:, None], 2).view_as(batch)
        return resized.clamp(0, 1).where(resizes, filtered.where(filters, dropped.where(drops_channels, output)))

    def _sample_segments(self, size: int, rng: RandomStreams) -> _Segments:
        """Split an axis of `size` pixels at distinct random positions. The tensors have shape (R, size)."""
        splits = rng.uniform(size - 1).argsort(1)[:, : self.blocks - 1].sort(1).values + 1
        edges = torch.cat([splits.new_zeros(len(splits), 1), splits, splits.new_full((len(splits), 1), size)], 1)
        indices = _find_segment_indices(edges[:, 1:], size)
        return _Segments(indices, edges.gather(1, indices), edges.diff(dim=1).gather(1, indices))


def _compute_source_indices(pixels: Tensor, segments: _Segments, roll_fraction: Tensor, flip_mask: Tensor) -> Tensor:
    """Return the source index of each of `pixels` after rolling and flipping it within its segment."""
    rolled = (pixels - segments.starts - (roll_fraction * segments.lengths).long()) % segments.lengths
    return segments.starts + torch.where(flip_mask, segments.lengths - 1 - rolled, rolled)


def _build_resize_matrix(segments: _Segments, like: Tensor) -> Tensor:
    """Return the (R, 1, size, size) matrices that downscale and upscale each segment of one axis bilinearly."""
    lengths = segments.lengths.double()
    reduced_lengths = (lengths * _BLOCK_RESIZE_FACTOR).floor() + 1
    positions = torch.arange(lengths.shape[1], dtype=torch.float64) - segments.starts
    reduced_indices, upscale_weights = compute_bilinear_weights(
        positions, reduced_lengths / lengths, reduced_lengths - 1
    )
    source_indices, downscale_weights = compute_bilinear_weights(
        reduced_indices, (lengths / reduced_lengths)[..., None], lengths[..., None] - 1
    )
    weights = upscale_weights[..., None] * downscale_weights
    return build_interpolation_matrix(source_indices + segments.starts[..., None, None], weights, like)[:, None]


def _build_low_pass_matrix(segments: _Segments, like: Tensor) -> Tensor:
    """Return the symmetric (R, 1, size, size) matrices that remove the highest DCT frequencies of each segment."""
    lengths = segments.lengths.double()
    # A pixel's position in its segment is also the frequency of its row in the block-diagonal DCT matrix.
    positions = torch.arange(lengths.shape[1], dtype=torch.float64) - segments.starts
    is_kept = positions < lengths - (lengths * _REMOVED_FREQUENCY_FRACTION).floor()
    amplitudes = ((1 + (positions > 0)) / lengths).sqrt() * is_kept
    # Stacked, so that they take a single transfer to the device.
    parameters = torch.stack([math.pi * positions / lengths, positions + 0.5, amplitudes, segments.indices])
    frequencies, centers, amplitudes, indices = copy_to_device(like, parameters[:, :, None, :, None]).unbind()
    dct_matrix = (frequencies * centers.mT).cos_() * amplitudes * (indices == indices.mT)
    return dct_matrix.mT @ dct_matrix


def _find_segment_indices(segment_ends: Tensor, size: int) -> Tensor:
    return (torch.arange(size)[:, None] >= segment_ends[..., None, :]).sum(-1)


@register_part("patch-out")
class PatchOut(View):
    """The perturbation on only `patches` random cells of a `grid` x `grid` partition (PNA)."""

    patches: Count = 130
    grid: SideCount = 14

    def apply(self, batch: Tensor, view_index: Tensor, rng: BatchContext) -> Tensor:
        patch_y, patch_x = (torch.arange(size) * self.grid // size for size in batch.shape[2:])
        patch_mask = rng.uniform(self.grid**2).argsort(1) < self.patches
        pixel_mask = patch_mask[:, patch_y[:, None] * self.grid + patch_x]
        clean = rng.context.clean[copy_to_device(batch, rng.image_indices)]
        return batch.where(copy_to_device(batch, pixel_mask[:, None]), clean)
