"""Decoding of image files to 8-bit pixels, and resizing to a common shape."""

import io
import re
import warnings

import numpy as np
from pi_heif import register_heif_opener
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT, TiffImageFile

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.core.png import Pixels, Shape
from advtransfer.core.resize_policy import DEFAULT_RESIZE_POLICY, ResizePolicy

register_heif_opener()

IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".png", ".webp", ".bmp", ".dib")
IMAGE_SUFFIXES += (".tif", ".tiff", ".gif", ".heic", ".heif", ".hif", ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm")
# Pillow selects a decoder by content, not by suffix, and its EPS decoder runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "PPM", "TIFF", "HEIF", "WEBP", "AVIF", "JPEG2000")
_MAX_PIXEL_COUNT = 80_000_000
# The key in `Image.info` for the result of `uses_full_range`.
_FULL_RANGE_KEY = "advtransfer.uses_full_range"
# Matches Pillow's raw modes with 16 bits per channel, such as "RGB;16B", and not the packed "BGR;16".
_16_BIT_RAW_MODE_PATTERN = re.compile(r";16[BLN]")
# The 8-bit level of the maximum 14-bit value in a 16-bit file.
_MAX_DARK_LEVEL = 64
_TIFF_WHITE_IS_ZERO, _TIFF_SIGNED_INTEGER = 0, 2


def decode_image(content: bytes, name: str, is_legacy: bool = False) -> Image.Image:
    """Decode `content` to mode L or RGB, with its EXIF orientation applied. Error messages refer to `name`.

    With `is_legacy`, the pixels are those of release 0.4.0, which composites transparency over white and ignores
    the value range that a TIFF file declares.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > _MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        # Pillow reduces color images to 8 bits, and `load` clears the tiles that hold the file's raw mode.
        has_16_bit_channels = _16_BIT_RAW_MODE_PATTERN.search(str(getattr(image, "tile", "")))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError:
        raise InputError(f"{name} exceeds the limit of {_MAX_PIXEL_COUNT:,} pixels. Downscale it.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is empty, corrupt or in an unsupported format. Replace or remove it.") from None
    except Exception as error:  # Pillow's decoders have no common exception class
        raise InputError(f"{name} cannot be decoded ({get_first_line(error)}). Replace or remove it.") from None
    if image.mode.startswith(("I", "F")):  # Pillow's `convert` clips these modes at 255 instead of rescaling
        return _rescale_to_8_bit(image, name, is_legacy)
    image = _remove_alpha_and_palette(image, is_legacy)
    if has_16_bit_channels:
        image.info[_FULL_RANGE_KEY] = bool(np.asarray(image).max() > _MAX_DARK_LEVEL)
    return image


def uses_full_range(image: Image.Image) -> bool | None:
    """Return whether a result of `decode_image` exceeds a quarter of its file's value range. None for 8-bit files."""
    return image.info.get(_FULL_RANGE_KEY)


def resize_and_crop(image: Image.Image, shape: Shape, policy: ResizePolicy = DEFAULT_RESIZE_POLICY) -> Pixels:
    """Convert `image` to the (C, H, W) `shape` with `policy`, and return its (H, W, C) pixels."""
    channel_count, height, width = shape
    image = image.convert("L" if channel_count == 1 else "RGB")
    return np.atleast_3d(np.asarray(policy.resize_image(image, (width, height))))


def get_pil_shape(image: Image.Image) -> Shape:
    """Return the (C, H, W) shape of a Pillow image."""
    return len(image.getbands()), image.height, image.width


def _remove_alpha_and_palette(image: Image.Image, is_legacy: bool) -> Image.Image:
    """Convert `image` to mode L or RGB. The alpha channel is discarded, as `convert("RGB")` does in training."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if is_legacy and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.info.pop("transparency", None)  # `convert` warns about a palette with transparency
    return image if image.mode == mode else image.convert(mode)


def _rescale_to_8_bit(image: Image.Image, name: str, is_legacy: bool) -> Image.Image:
    """Convert an integer or floating-point grayscale `image` to mode L."""
    tags = image.tag_v2 if isinstance(image, TiffImageFile) and not is_legacy else None
    max_value = 1 if image.mode == "F" else 65535
    if tags and (bit_count := tags[BITSPERSAMPLE][0]) <= 16:
        sign_bit_count = int(_TIFF_SIGNED_INTEGER in tags.get(SAMPLEFORMAT, ()))
        max_value = 2 ** (bit_count - sign_bit_count) - 1
    values = np.asarray(image, np.float32)
    if not 0 <= values.min() <= values.max() <= max_value:
        raise InputError(
            f"{name} has values from {values.min():g} to {values.max():g}, outside [0, {max_value}], so its value "
            "range is unknown. Scale the images as in training, and save them with 8 bits per channel."
        )
    levels = (values * (255 / max_value)).round().astype(np.uint8)
    # Pillow inverts a white-is-zero file only if it has at most 8 bits.
    is_inverted = tags and tags.get(PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO
    rescaled_image = Image.fromarray(255 - levels if is_inverted else levels)
    rescaled_image.info[_FULL_RANGE_KEY] = bool(levels.max() > _MAX_DARK_LEVEL)
    return rescaled_image
