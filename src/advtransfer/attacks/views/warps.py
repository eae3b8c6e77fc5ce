"""A random geometric transformation of the whole image, in one resampling."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from advtransfer.attacks.views.resampling import make_centered_coordinates, resample_images, rotate_coordinates
from advtransfer.attacks.views.view import View
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import copy_to_device

_ELASTIC_MESH_SIZE = 4


@register_part("warp")
class Warp(View):
    """Random scaling, aspect ratio change, rotation, flip, translation and elastic deformation.

    Args:
        smallest: The minimum scale factor.
        largest: The maximum scale factor.
        stretch: The maximum factor by which the height and the width each deviate from the scale.
        degrees: The maximum rotation angle.
        flip: Whether to flip horizontally with probability 0.5.
        shift: The maximum translation beyond the margin that scaling leaves, as a fraction of the side.
        bend: The maximum elastic displacement, as a fraction of the side.
        fill: Zero padding ("black") or reflection padding ("mirror"). Reflections give a pixel several gradient
            contributions in one pass.
        antialias: Whether to blur before downscaling, so that every pixel receives gradient.
    """

    smallest: PositiveFloat = 0.65
    largest: PositiveFloat = 1.1
    stretch: float = Field(default=1.0, ge=1)
    degrees: float = Field(default=30, ge=0, le=180)
    flip: bool = True
    shift: NonNegativeFloat = 0.4
    bend: NonNegativeFloat = 0.0
    fill: Literal["black", "mirror"] = "mirror"
    antialias: bool = True

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        uniforms = (2 * rng.uniform(6) - 1).T
        scale_sample, aspect_sample, angle_sample, flip_sample = uniforms[:4]
        scale = self.smallest * (self.largest / self.smallest) ** ((scale_sample + 1) / 2)
        axis_scales = torch.stack([scale * self.stretch**aspect_sample, scale / self.stretch**aspect_sample])
        axis_shifts = uniforms[4:] * ((1 - axis_scales).abs() / 2 + self.shift)
        if self.antialias and self.smallest < 1:
            sigmas = (scale.clamp(max=1) ** -2 - 1).sqrt() / 2
            batch = _blur_rows(batch, sigmas, math.ceil(1 / self.smallest))
        if self.flip:
            axis_scales[1] *= flip_sample.sign()
        # Concatenated, so that they take a single transfer to the device.
        parameters = torch.cat([axis_scales, axis_shifts, angle_sample[None] * math.radians(self.degrees)])
        scale_y, scale_x, shift_y, shift_x, angle = copy_to_device(batch, parameters[..., None, None])

        height, width = batch.shape[2:]
        y = make_centered_coordinates(height, batch)[:, None] - shift_y * height
        x = make_centered_coordinates(width, batch) - shift_x * width
        if self.bend:
            displacements = self._sample_elastic_displacements(batch, rng.fold_in("bend"))
            y, x = y + displacements[:, 0] * height, x + displacements[:, 1] * width
        y, x = rotate_coordinates(y, x, angle)
        padding_mode = "reflection" if self.fill == "mirror" else "zeros"
        return resample_images(batch, y / scale_y, x / scale_x, padding_mode=padding_mode)

    def _sample_elastic_displacements(self, batch: Tensor, rng: RandomStreams) -> Tensor:
        """Return smooth displacements in y and x as fractions of the side, shape (R, 2, H, W)."""
        uniforms = rng.uniform(2 * _ELASTIC_MESH_SIZE**2).view(-1, 2, _ELASTIC_MESH_SIZE, _ELASTIC_MESH_SIZE)
        mesh = copy_to_device(batch, (2 * uniforms - 1) * self.bend)
        return F.interpolate(mesh, batch.shape[2:], mode="bicubic", align_corners=True)


def _blur_rows(batch: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """Blur each row with a Gaussian of its own standard deviation, as one separable depthwise convolution."""
    kernels = (-((torch.arange(-radius, radius + 1) / sigmas[:, None].clamp(min=1e-3)) ** 2) / 2).softmax(1)
    weight = copy_to_device(batch, kernels.repeat_interleave(batch.shape[1], 0))[:, None, None]
    blurred = F.conv2d(batch.flatten(0, 1)[None], weight, padding=(0, radius), groups=len(weight))
    return F.conv2d(blurred, weight.mT, padding=(radius, 0), groups=len(weight)).view_as(batch)
