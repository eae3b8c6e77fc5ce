"""Threat models: the set of permitted perturbations. Tensors are (N, C, H, W), and nothing is reduced across images."""

import math
from abc import ABC, abstractmethod
from typing import Annotated

import torch
from pydantic import AfterValidator, field_validator
from torch import Tensor

from advtransfer.attacks.norms import normalize_l2, safe_divide
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part, register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import LEVEL_TOLERANCE, MAX_LEVEL, PixelSize, Size, restore_level
from advtransfer.core.tensors import broadcast_per_image, convert_to_float64


class Threat(Part, ABC):
    """Base class of threat models: a norm and a perturbation bound.

    Args:
        eps: The perturbation bound on the [0, 1] pixel scale: 0, or at least 1/255.
    """

    eps: Size

    @field_validator("eps")
    @classmethod
    def _validate_eps(cls, eps: float) -> float:
        if 0 < eps * MAX_LEVEL < 1 - LEVEL_TOLERANCE:
            raise InputError(
                f"{eps:.3g} is less than one 8-bit level, so the perturbation would round to zero. Use at least 1/255."
            )
        return eps

    @abstractmethod
    def compute_norm(self, perturbation: Tensor) -> Tensor:
        """Return the norm of each image, shape (N, 1, 1, 1)."""

    @abstractmethod
    def compute_steepest_step(self, gradient: Tensor) -> Tensor:
        """Return the step of norm 1 that has the largest inner product with `gradient`."""

    @abstractmethod
    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Project `images` onto the ball of radius eps around `clean`, then onto [0, 1]."""

    @abstractmethod
    def sample_perturbation(self, clean: Tensor, rng: RandomStreams) -> Tensor:
        """Sample a perturbation uniformly from the ball of radius eps."""

    @abstractmethod
    def quantize_levels(self, levels: Tensor, clean_levels: Tensor) -> Tensor:
        """Round `levels` to integers within the perturbation bound. Both arguments are float64 in [0, 255]."""

    def compute_pixel_scale(self, images: Tensor) -> float:
        """Return the per-value magnitude of a constant perturbation of norm 1, for the shape of `images`."""
        return 1 / float(self.compute_norm(torch.ones(1, *images.shape[1:], dtype=torch.float64)))

    def round_to_levels(self, images: Tensor, clean: Tensor) -> Tensor:
        """Round `images` in [0, 1] to the 8-bit grid, within the perturbation bound around `clean`."""
        levels = self.quantize_levels(convert_to_float64(images) * MAX_LEVEL, _convert_to_levels(clean))
        return levels.to(clean.dtype).to(clean.device) / MAX_LEVEL

    def round_iterate(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return the point at which a search evaluates `images`: on the 8-bit grid if that is cheap, else `images`."""
        return images

    def find_violations(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return a bool mask of shape (N,) of the images that exceed the perturbation bound."""
        norms = self.compute_norm(_convert_to_levels(images) - _convert_to_levels(clean)).flatten()
        return norms > self.eps * MAX_LEVEL * (1 + 1e-5) + LEVEL_TOLERANCE


@register_part("linf")
class Linf(Threat):
    """The L-inf threat model: no value changes by more than `eps`."""

    eps: Annotated[PixelSize, AfterValidator(restore_level)] = 16 / 255

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return perturbation.abs().amax((1, 2, 3), keepdim=True)

    def compute_steepest_step(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        return (images - clean).clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1)

    def sample_perturbation(self, clean: Tensor, rng: RandomStreams) -> Tensor:
        return (2 * rng.uniform_like(clean) - 1) * self.eps

    def round_iterate(self, images: Tensor, clean: Tensor) -> Tensor:
        radius = math.floor(self.eps * MAX_LEVEL + LEVEL_TOLERANCE)
        levels = (images - clean).mul_(MAX_LEVEL).round_().clamp_(-radius, radius)
        return torch.add(clean, levels, alpha=1 / MAX_LEVEL).clamp_(0, 1)

    def quantize_levels(self, levels: Tensor, clean_levels: Tensor) -> Tensor:
        radius = self.eps * MAX_LEVEL + LEVEL_TOLERANCE
        # A tie, such as five steps of 1.5 levels, rounds away from the clean value regardless of rounding error.
        rounded = (levels - clean_levels).sign_().mul_(1e-3).add_(levels).round_()
        return rounded.clamp_((clean_levels - radius).ceil_(), (clean_levels + radius).floor_())


@register_part("l2")
class L2(Threat):
    """The L2 threat model: the perturbation's norm over all values of an image is at most `eps`."""

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return torch.linalg.vector_norm(perturbation, dim=(1, 2, 3), keepdim=True)  # type: ignore[no-any-return]

    def compute_steepest_step(self, gradient: Tensor) -> Tensor:
        return normalize_l2(gradient)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        perturbation = images - clean
        scale = safe_divide(self.eps, self.compute_norm(perturbation)).clamp_(max=1)
        return (clean + perturbation * scale).clamp_(0, 1)

    def sample_perturbation(self, clean: Tensor, rng: RandomStreams) -> Tensor:
        radius = self.eps * rng.fold_in("radius").uniform(1) ** (1 / clean[0].numel())
        return self.compute_steepest_step(rng.normal_like(clean)) * broadcast_per_image(radius, clean)

    def round_to_levels(self, images: Tensor, clean: Tensor) -> Tensor:
        # The dither of `quantize_levels` can move a point that is already valid, and a search would lose its success.
        levels = _convert_to_levels(images)
        is_valid = (levels == levels.round()).all((1, 2, 3)) & ~self.find_violations(images, clean)
        rounded = super().round_to_levels(images, clean)
        return (levels.to(clean.dtype) / MAX_LEVEL).where(is_valid.view(-1, 1, 1, 1), rounded)

    def quantize_levels(self, levels: Tensor, clean_levels: Tensor) -> Tensor:
        # Plain rounding would erase a perturbation of many small values, or exceed the bound. Instead, bisect for the
        # scale at which the rounded perturbation has the norm of the exact one. A fixed dither breaks ties.
        perturbation = levels - clean_levels
        target_norm = self.compute_norm(perturbation).mul_(1 + 1e-6).clamp_(max=self.eps * MAX_LEVEL)
        indices = torch.arange(perturbation[0].numel(), dtype=perturbation.dtype, device=perturbation.device)
        perturbation *= (1 + (indices * math.pi % 1) / 100).view(perturbation.shape[1:])

        def round_at_scale(log2_scale: Tensor) -> Tensor:
            return torch.addcmul(clean_levels, perturbation, log2_scale.exp2()).round_().clamp_(0, MAX_LEVEL)

        log2_scale = torch.full_like(target_norm, -16)
        for bit in range(4, -15, -1):
            candidate = log2_scale + 2.0**bit
            norm = self.compute_norm(round_at_scale(candidate).sub_(clean_levels))
            log2_scale = torch.where(norm <= target_norm, candidate, log2_scale)
        return round_at_scale(log2_scale)


def _convert_to_levels(images: Tensor) -> Tensor:
    """Return `images` * 255 in float64, with values that are integers up to float32 error made exact."""
    levels = convert_to_float64(images) * MAX_LEVEL
    rounded = levels.round()
    return torch.where((levels - rounded).abs_() < LEVEL_TOLERANCE, rounded, levels)
