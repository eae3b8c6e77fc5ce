"""Conversions between uint8 pixel arrays, Pillow images and PNG files."""

import io

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

# Channels last: (H, W, C) for an image, (N, H, W, C) for a batch.
Pixels = NDArray[np.uint8]
# (C, H, W)
Shape = tuple[int, int, int]


def get_image_shape(batch: Pixels) -> Shape:
    """Return (C, H, W) for an (N, H, W, C) `batch`."""
    _, height, width, channel_count = batch.shape
    return channel_count, height, width


def convert_to_pil(pixels: Pixels) -> Image.Image:
    """Convert (H, W, C) `pixels` to a Pillow image, in mode L if C is 1."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def encode_png(pixels: Pixels) -> bytes:
    """Return the content of a PNG file for (H, W, C) `pixels`."""
    buffer = io.BytesIO()
    convert_to_pil(pixels).save(buffer, "PNG", compress_level=1)  # adversarial perturbations compress poorly
    return buffer.getvalue()


def decode_png(content: bytes) -> Pixels:
    """Return the (H, W, C) pixels of a file that `encode_png` wrote. Raise `OSError` if it is no valid PNG file."""
    try:
        return np.atleast_3d(np.asarray(Image.open(io.BytesIO(content), formats=["PNG"])))
    except (SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise OSError(f"Cannot decode the PNG file: {error}") from error


def compute_digest(content: bytes | Pixels) -> str:
    """Return the 128-bit XXH3 digest of `content` in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(content if isinstance(content, bytes) else content.tobytes())
