"""The base classes of defenses, and the defenses that preprocess the victim's input."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field, PositiveFloat
from torch import Tensor

from advtransfer.core.parts import Part, register_part
from advtransfer.core.png import convert_to_pil
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import PixelSize
from advtransfer.core.tensors import convert_to_float, convert_to_uint8

# Maps (N, C, H, W) images to (N, K) logits.
VictimFunction = Callable[[Tensor], Tensor]


class Defense(Part, ABC):
    """Base class of defenses, which wrap a victim for clean and adversarial images alike.

    Subclasses implement `compute_logits`, and override `victim_call_count` unless they call the victim once.
    """

    @abstractmethod
    def compute_logits(self, victim: VictimFunction, images: Tensor, rng: RandomStreams) -> Tensor:
        """Compute the defended victim's output.

        Args:
            victim: Maps (N, C, H, W) images to (N, K) logits.
            images: A float tensor on the CPU with values in [0, 1], shape (N, C, H, W).
            rng: One random stream per image, the same for a clean image and its adversarial versions.

        Returns:
            Class scores of shape (N, K). A row that is entirely -inf is an abstention.
        """

    @property
    def victim_call_count(self) -> int:
        """The number of victim calls per image, for cost estimates."""
        return 1

    def sample_victim_input(self, images: Tensor, rng: RandomStreams) -> Tensor:
        """Sample one of the victim's inputs for each image, shape (N, C, H, W), for EOT in a white-box attack."""
        victim_inputs = []

        def record_input(batch: Tensor) -> Tensor:
            victim_inputs.append(F.interpolate(batch, images.shape[2:], mode="bilinear"))
            return batch.new_zeros(len(batch), 2)

        self.compute_logits(record_input, images, rng)
        call_indices = (rng.fold_in("call").uniform(1)[:, 0] * len(victim_inputs)).long()
        return torch.stack(victim_inputs)[call_indices, torch.arange(len(images))]


class Transform(Defense, ABC):
    """Base class of defenses that preprocess the image and call the victim once. Subclasses implement `apply`."""

    @abstractmethod
    def apply(self, images: Tensor, rng: RandomStreams) -> Tensor:
        """Preprocess the victim's input.

        Args:
            images: A float tensor on the CPU with values in [0, 1], shape (N, C, H, W). Do not mutate it.
            rng: One random stream per image, the same for a clean image and its adversarial versions.

        Returns:
            Images of shape (N, C, H, W). If they have no gradient, an audit's white-box attack uses BPDA.
        """

    def compute_logits(self, victim: VictimFunction, images: Tensor, rng: RandomStreams) -> Tensor:
        return victim(self.apply(images, rng))


@register_part("jpeg")
class Jpeg(Transform):
    """JPEG compression."""

    quality: int = Field(75, ge=1, le=100)

    def apply(self, images: Tensor, rng: RandomStreams) -> Tensor:
        pixels = convert_to_uint8(images.detach())
        # JPEG stores gray or RGB. With any other channel count, each channel is compressed as a gray image.
        for image in pixels if pixels.shape[3] == 3 else chain(*np.split(pixels, pixels.shape[3], axis=3)):
            buffer = io.BytesIO()
            convert_to_pil(image).save(buffer, "JPEG", quality=self.quality)
            image[:] = np.atleast_3d(np.asarray(Image.open(buffer)))
        return _attach_identity_gradient(convert_to_float(pixels), images)


@register_part("bit-depth")
class BitDepth(Transform):
    """Quantization to `bits` bits per value."""

    bits: int = Field(4, ge=1, le=8)

    def apply(self, images: Tensor, rng: RandomStreams) -> Tensor:
        max_level: int = 2**self.bits - 1
        return _attach_identity_gradient((images.detach() * max_level).round() / max_level, images)


@register_part("rotate")
class Rotate(Transform):
    """A counterclockwise rotation about the center, with zero padding."""

    degrees: float = 10

    def apply(self, images: Tensor, rng: RandomStreams) -> Tensor:
        from torchvision.transforms import functional

        rotated: Tensor = functional.rotate(images, self.degrees, functional.InterpolationMode.BILINEAR)
        return rotated


@register_part("gaussian-noise")
class GaussianNoise(Transform):
    """Additive Gaussian noise, clipped to [0, 1]."""

    sigma: PixelSize = 15 / 255

    def apply(self, images: Tensor, rng: RandomStreams) -> Tensor:
        return (images + self.sigma * rng.normal_like(images)).clamp_(0, 1)


@register_part("gaussian-blur")
class GaussianBlur(Transform):
    """A Gaussian blur with a standard deviation of `radius` pixels."""

    radius: PositiveFloat = 1.0

    def apply(self, images: Tensor, rng: RandomStreams) -> Tensor:
        from torchvision.transforms import functional

        half_width = min(int(3 * self.radius + 1), min(images.shape[2:]) - 1)
        blurred: Tensor = functional.gaussian_blur(images, 2 * half_width + 1, self.radius)
        return blurred


@register_part("resize-pad")
class ResizePad(Transform):
    """R&P (Xie et al., 2018): random upscaling, zero padding at a random offset, and downscaling to the input size."""

    def apply(self, images: Tensor, rng: RandomStreams) -> Tensor:
        size = torch.tensor(images.shape[2:])
        # The published sizes are for 299 pixels: upscale to 310..330, and pad to 331.
        padded_size = (size * 331 / 299).round().long()
        results = []
        for image, uniforms in zip(images, rng.uniform(3), strict=True):
            upscaled_size = (size * (310 + (21 * uniforms[0]).floor()) / 299).round().long()
            total_padding = padded_size - upscaled_size
            leading_padding = (uniforms[1:] * (total_padding + 1)).long()
            top, left = leading_padding.tolist()
            bottom, right = (total_padding - leading_padding).tolist()
            upscaled = F.interpolate(image[None], upscaled_size.tolist(), mode="bilinear")
            results.append(F.interpolate(F.pad(upscaled, (left, right, top, bottom)), size.tolist(), mode="bilinear"))
        return torch.cat(results)


def _attach_identity_gradient(output: Tensor, images: Tensor) -> Tensor:
    """Return `output` with the identity as its Jacobian with respect to `images` (BPDA)."""
    return output + (images - images.detach()) if images.requires_grad else output
