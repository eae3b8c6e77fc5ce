"""The resize policy of a timm configuration or a transformers image processor."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, get_args

import numpy as np
from PIL import Image

from advtransfer.core.resize_policy import Interpolation, ResizePolicy

# In 8-bit levels. The resampling kernels of Pillow and PyTorch differ by less.
_MAX_MEAN_ERROR = 1.0
_RAMP_LENGTH = 1024
_SMOOTH_GRID_SIZE = 4


def convert_timm_data_config(config: Mapping[str, Any]) -> ResizePolicy:
    """Return the policy of timm's evaluation transform, for a result of `timm.data.resolve_data_config`."""
    fill = tuple(round(255 * value) for value in config["mean"]) if config["crop_mode"] == "border" else (0,)
    return ResizePolicy(
        mode=config["crop_mode"], crop_pct=config["crop_pct"], interpolation=config["interpolation"], fill=fill
    )


def infer_resize_policy(process_image: Callable[[Image.Image], np.ndarray], size: tuple[int, int]) -> ResizePolicy:
    """Return the policy that reproduces `process_image` on synthetic images, or the mode "none" if there is none.

    Args:
        process_image: Maps a grayscale image to its resized and cropped (H, W) levels, on the scale 0 to 255.
        size: The (height, width) of its output for a square image.
    """
    height, width = size
    # A horizontal ramp rises by 255 levels over the resized width, so its slope gives that width.
    ramp = np.tile((np.arange(_RAMP_LENGTH) * 256 // _RAMP_LENGTH).astype(np.uint8), (_RAMP_LENGTH, 1))
    row = process_image(Image.fromarray(ramp))[height // 2, width // 8 : width - width // 8]
    slope = np.polyfit(np.arange(len(row)), row, 1)[0] if len(row) > 1 else 0
    estimated_width = round(256 / slope) if slope > 0 else width
    policies = [
        ResizePolicy(mode=mode, crop_pct=width / resized_width, interpolation=interpolation, crop_rounding="down")
        for resized_width in range(estimated_width - 1, estimated_width + 2)
        if width / 2 <= resized_width <= 10 * width
        for mode, interpolation in product(("squash", "center"), get_args(Interpolation))
    ]
    probe_size = (2 * width + 3, 3 * height // 2 + 1)
    noise = Image.fromarray(np.random.RandomState(0).randint(256, size=probe_size[::-1], dtype=np.uint8))
    # The smooth image also matches a processor that rounds otherwise, such as one that crops before it resizes.
    smooth_image = noise.crop((0, 0, _SMOOTH_GRID_SIZE, _SMOOTH_GRID_SIZE)).resize(probe_size)
    for image in (noise, smooth_image):
        expected = process_image(image)
        if expected.shape != size:
            break
        errors = [np.abs(expected - policy.resize_image(image, (width, height))).mean() for policy in policies]
        if min(errors, default=np.inf) <= _MAX_MEAN_ERROR:
            return policies[np.argmin(errors)]
    return ResizePolicy(mode="none")
