"""Conversion of tensors, NumPy arrays and Pillow images to 8-bit pixels, and of label arrays to strings."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from advtransfer.core.errors import InputError
from advtransfer.core.png import Pixels
from advtransfer.core.sizes import MAX_LEVEL

_CHANNEL_COUNTS = (1, 3)
# A value this far outside [0, 1] still rounds to a valid 8-bit level.
_RANGE_TOLERANCE = 0.49 / MAX_LEVEL


def convert_to_array(value: Any) -> NDArray[Any]:
    """Return a tensor on any device, or a nested sequence, as an array. Half precision becomes float32."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype in (torch.float16, torch.bfloat16) else value).numpy(force=True)
    return np.asarray(value)


def convert_to_pixels(image: object, name: str) -> Pixels:
    """Return one image as (H, W, C) pixels. Error messages refer to `name`.

    Args:
        image: A Pillow image, or a tensor or array of shape (C, H, W), (H, W, C) or (H, W). Floats are in [0, 1],
            and are rounded to the nearest 8-bit level. Integers are in [0, 255].
    """
    if isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")):  # `convert` would clip these modes
            return np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")))
    elif not isinstance(image, Tensor | np.ndarray):
        raise InputError(f"{name} must be a tensor, a NumPy array or a Pillow image, got {type(image).__name__}.")
    values = _move_channels_last(convert_to_array(image), name)
    if values.dtype.kind not in "buif":
        raise InputError(f"{name} has dtype {values.dtype}. Pass floats in [0, 1] or uint8.")
    is_integer = values.dtype.kind in "ui"
    _check_value_range(float(values.min()), float(values.max()), is_integer, name)
    return (values if is_integer else (values.astype(np.float32) * MAX_LEVEL).round()).astype(np.uint8)


def format_label(label: object, name: str) -> str:
    """Return a class index, a class name or a one-hot vector as a label string. Error messages refer to `name`."""
    values = convert_to_array(label).squeeze()
    if values.ndim == 1 and values.dtype.kind in "buif" and values[values != 0].tolist() == [1]:
        return str(values.argmax())
    value = values.item() if values.ndim == 0 else None
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and float(value).is_integer():
        return str(int(value))
    raise InputError(f"The label of {name} must be a class index, a class name or a one-hot vector, got {label!r:.60}.")


def _move_channels_last(values: NDArray[Any], name: str) -> NDArray[Any]:
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or values.size == 0 or {values.shape[0], values.shape[2]}.isdisjoint(_CHANNEL_COUNTS):
        raise InputError(
            f"{name} has shape {values.shape}. An image must have shape (C, H, W), (H, W, C) or (H, W), "
            "with 1 or 3 channels."
        )
    if values.shape[0] not in _CHANNEL_COUNTS:
        return values
    if values.shape[2] in _CHANNEL_COUNTS:
        raise InputError(
            f"{name} has shape {values.shape}, which is ambiguous: it may be (C, H, W) or (H, W, C). "
            "Pass Pillow images instead."
        )
    return values.transpose(1, 2, 0)


def _check_value_range(min_value: float, max_value: float, is_integer: bool, name: str) -> None:
    if not np.isfinite([min_value, max_value]).all():
        raise InputError(f"{name} contains NaN or infinite values. Replace or remove it.")
    if min_value >= -_RANGE_TOLERANCE and max_value <= (MAX_LEVEL if is_integer else 1 + _RANGE_TOLERANCE):
        return
    if is_integer:
        fix = "Integers must be in [0, 255]. Scale the images as in training, to floats in [0, 1]."
    elif min_value < -_RANGE_TOLERANCE:
        fix = (
            "It looks normalized, but floats must be in [0, 1]. Remove the normalization from the images, and set "
            "it with Model(module, mean=, std=). If the excess comes from interpolation, clamp the images."
        )
    else:
        fix = (
            "Floats must be in [0, 1]. Divide pixels in [0, 255] by 255; for a model that expects that range, set "
            "Model(module, std=1 / 255). If the images are normalized, move that to Model(module, mean=, std=)."
        )
    raise InputError(f"{name} has values from {min_value:.4g} to {max_value:.4g}. {fix}")
