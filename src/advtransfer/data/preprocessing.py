"""Loading of encoded images as pixel arrays of a common shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from advtransfer.core.errors import InputError
from advtransfer.core.png import Pixels, Shape
from advtransfer.core.resize_policy import DEFAULT_RESIZE_POLICY, ResizePolicy
from advtransfer.core.threads import map_images
from advtransfer.data.decoding import decode_image, get_pil_shape, resize_and_crop, uses_full_range
from advtransfer.data.image_set import ImageSet

EXPLICIT_POLICY_SOURCE = "--resize"


@dataclass(frozen=True)
class ResizeSpec:
    """The shape that images are converted to, and the rules of that conversion.

    Attributes:
        shape: The output shape (C, H, W).
        size_is_inferred: Whether H and W come from the first image. An image of another size is then an error.
        grayscale_is_inferred: Whether C = 1 comes from the first image. A color image is then an error.
        should_check_range: Whether high-bit-depth images that use little of their value range are an error.
        is_legacy_decoding: Whether to decode as release 0.4.0 does, for a run directory that it created.
        policy: How an image of another size is resized and cropped.
        policy_source: `EXPLICIT_POLICY_SOURCE`, the name of the model that `policy` belongs to, or "" for neither.
    """

    shape: Shape
    size_is_inferred: bool = False
    grayscale_is_inferred: bool = False
    should_check_range: bool = True
    is_legacy_decoding: bool = False
    policy: ResizePolicy = DEFAULT_RESIZE_POLICY
    policy_source: str = ""

    def load_batch(self, images: ImageSet, files: Sequence[tuple[int, bytes]]) -> Pixels:
        """Return (N, H, W, C) pixels for `files`, which are N (index, encoded image) pairs from `images.read`."""
        indices, contents = zip(*files, strict=True)
        load_image = partial(self._load_image, images)
        return np.stack(map_images(load_image, indices, contents, bytes_per_image=max(map(len, contents))))

    def _load_image(self, images: ImageSet, index: int, content: bytes) -> Pixels:
        name = images.names[index]
        image = decode_image(content, name, self.is_legacy_decoding)
        # A single dark image is valid if the other images show that the set uses the full range.
        if self.should_check_range and uses_full_range(image) is False and not images.has_full_range:
            raise InputError(
                f"{name} uses at most a quarter of the value range of its bit depth, like 12-bit data in a 16-bit "
                "file, so its white level is unknown. Scale the images as in training, and save them with 8 bits "
                "per channel."
            )
        channel_count, height, width = get_pil_shape(image)
        if self.size_is_inferred and (height, width) != self.shape[1:]:
            raise InputError(
                f"{name} is {width}x{height}, but other images are {self.shape[2]}x{self.shape[1]}, and no model "
                "declares an input size. Pass --size, or set 'size' in a model card."
            )
        if self.grayscale_is_inferred and channel_count > 1:
            raise InputError(
                f"{name} is a color image, but other images are grayscale. Set 'channels' in a model card."
            )
        if self.policy.mode == "none" and (height, width) != self.shape[1:]:
            raise InputError(
                f"{name} is {width}x{height}, not {self.shape[2]}x{self.shape[1]}, and the resize mode from "
                f"{self.policy_source} is 'none', as for an image processor that no mode reproduces. Resize the images "
                "as in training, or set --resize to center, squash or border."
            )
        return resize_and_crop(image, self.shape, self.policy)


def read_image_shape(images: ImageSet, index: int) -> Shape:
    """Decode the image at `index`, and return its (C, H, W) shape."""
    _, content = next(images.read_encoded_images([index]))
    return get_pil_shape(decode_image(content, images.names[index]))
