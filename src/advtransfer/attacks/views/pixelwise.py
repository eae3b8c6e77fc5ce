"""Views that change pixel values without a geometric transformation."""

from functools import lru_cache
from typing import Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from advtransfer.attacks.context import BatchContext
from advtransfer.attacks.photo_bank import load_photo_bank, sample_photo_indices
from advtransfer.attacks.views.view import Sampled, View
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import Count, PixelSize
from advtransfer.core.tensors import broadcast_per_image, copy_to_device


@register_part("gaussian-noise")
class GaussianNoise(Sampled):
    """Additive Gaussian noise without clipping, which gives the variance-reduced form of any attack."""

    sigma: PixelSize = 15 / 255

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        return batch.add(rng.normal_like(batch), alpha=self.sigma)


@register_part("scale-copies")
class ScaleCopies(View):
    """The image with its intensity scaled by 1, 1/2, 1/4 and so on (SIM)."""

    scales: Count = 5

    @property
    def view_count(self) -> int:
        return self.scales

    def with_view_count(self, max_count: int) -> Self:
        return self.replace(scales=min(max_count, self.scales))  # further scales would be almost black

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        return batch * broadcast_per_image(0.5 ** view_index.double(), batch)


@register_part("pixel-drop")
class PixelDrop(Sampled):
    """Dropout that sets each value to zero with `probability`, without rescaling (FIA)."""

    samples: Count = 30
    probability: float = Field(0.3, ge=0, lt=1)

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        return batch * (rng.uniform_like(batch) >= self.probability)


@register_part("blend")
class Blend(Sampled):
    """The image plus `weight` times a random image from the photo bank (Admix)."""

    samples: Count = 3
    weight: PositiveFloat = 0.2

    def apply(self, batch: Tensor, view_index: Tensor, rng: BatchContext) -> Tensor:
        photos = load_photo_bank(batch.shape[1:])[sample_photo_indices(rng.get_shared_streams(view_index))]
        return batch.add(copy_to_device(batch, photos), alpha=self.weight)


@register_part("spectrum-jitter")
class SpectrumJitter(Sampled):
    """Gaussian noise with standard deviation eps, then a random factor of 1 +/- `rho` per DCT coefficient (SSA).

    Args:
        straight_through: Whether to use the gradient with respect to the transformed image, as SSA's authors do.
            Otherwise the backward pass multiplies the gradient's spectrum by the same factors.
    """

    omit_if_unset = ("straight_through",)
    rho: float = Field(0.5, ge=0, le=1)
    straight_through: bool = False

    def apply(self, batch: Tensor, view_index: Tensor, rng: BatchContext) -> Tensor:
        dct_y, dct_x = (copy_to_device(batch, _compute_dct_matrix(size)) for size in batch.shape[2:])
        source = batch.detach() if self.straight_through else batch
        noisy = source.add(rng.normal_like(batch), alpha=rng.context.pixel_eps)
        factors = rng.fold_in("spectrum").uniform_like(batch).mul_(2 * self.rho).add_(1 - self.rho)
        transformed = dct_y.T @ (dct_y @ noisy @ dct_x.T * factors) @ dct_x
        return transformed + (batch - source) if self.straight_through else transformed


@lru_cache(2)
def _compute_dct_matrix(size: int) -> Tensor:
    from scipy.fft import dct  # slow to import, and only SSA needs it

    return torch.from_numpy(dct(np.eye(size), axis=0, norm="ortho"))
