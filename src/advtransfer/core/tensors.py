"""Validation and conversion of image batches, labels and image ids."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from advtransfer.core.errors import InputError
from advtransfer.core.sizes import MAX_LEVEL

# Values this far outside [0, 1] are treated as floating-point rounding errors.
_RANGE_TOLERANCE = 1e-5
_MAX_CHANNEL_COUNT = 4


def validate_images(images: object, argument_name: str = "images") -> Tensor:
    """Return an (N, C, H, W) batch detached, in float32 or float64, with rounding errors clamped to [0, 1].

    Raises:
        InputError: If the type, shape or value range is invalid. The message refers to `argument_name`.
    """
    requirement = f"{argument_name} must be a float tensor of shape (N, C, H, W) with values in [0, 1]"
    if not isinstance(images, Tensor):
        hint = " Convert it with torch.from_numpy." if isinstance(images, np.ndarray) else ""
        raise InputError(f"{requirement}, got {type(images).__name__}.{hint}")
    shape = tuple(images.shape)
    if images.ndim != 4:
        hint = f" For a single image, pass {argument_name}[None]." if images.ndim == 3 else ""
        raise InputError(f"{requirement}, got shape {shape}.{hint}")
    if shape[3] <= _MAX_CHANNEL_COUNT < min(shape[1], shape[2]):
        raise InputError(
            f"{requirement}, got shape {shape} with channels last. Pass {argument_name}.permute(0, 3, 1, 2)."
        )
    if not images.is_floating_point():
        raise InputError(f"{requirement}, got {images.dtype}. Pass {argument_name} / 255.")
    images = _promote_to_float32(images.detach())
    if images.numel() == 0:
        return images
    min_value, max_value = map(float, images.aminmax())
    if not -_RANGE_TOLERANCE <= min_value <= max_value <= 1 + _RANGE_TOLERANCE:
        raise InputError(
            f"{argument_name} must be in [0, 1], got values from {min_value:.4g} to {max_value:.4g}. Pass pixels that "
            "are divided by 255 but not normalized, and set the normalization with Model(module, mean=, std=)."
        )
    return images.clamp(0, 1) if min_value < 0 or max_value > 1 else images


def _promote_to_float32(images: Tensor) -> Tensor:
    """Return `images` in at least float32. A value that is an 8-bit level up to its dtype's precision becomes exact."""
    if images.dtype in (torch.float32, torch.float64):
        return images
    values = images.float()
    nearest_levels = (values * MAX_LEVEL).round_() / MAX_LEVEL
    is_level = torch.isclose(values, nearest_levels, rtol=torch.finfo(images.dtype).eps, atol=0)
    return torch.where(is_level, nearest_levels, values)


def resolve_image_ids(ids: Iterable[object] | None, images: Tensor) -> list[str]:
    """Return `ids` as strings, or a digest of each image's 8-bit pixels if `ids` is None."""
    if ids is None:
        return [xxhash.xxh3_64_hexdigest(convert_to_uint8(image[None]).tobytes()) for image in images]
    if isinstance(ids, Tensor):
        ids = ids.tolist()
    image_ids = [str(image_id) for image_id in ids]
    if len(image_ids) != len(images):
        raise InputError(f"ids must have one entry per image, got {len(image_ids)} ids for {len(images)} images.")
    return image_ids


def validate_labels(
    labels: Any, targets: Any, class_count: int, image_names: Sequence[object]
) -> tuple[Tensor, Tensor | None]:
    """Return `labels` and the optional `targets` as int64 CPU tensors of shape (N,).

    Raises:
        InputError: If an index is outside `range(class_count)`, or a target equals its label. The message identifies
            the image by its entry in `image_names`.
    """
    labels = _validate_class_indices(labels, "label", class_count, image_names)
    if targets is None:
        return labels, None
    targets = _validate_class_indices(targets, "target", class_count, image_names)
    index = _find_first_true(labels == targets)
    if index is not None:
        raise InputError(
            f"The target of image {image_names[index]} equals its label, {int(labels[index])}. "
            "Use a different target class."
        )
    return labels, targets


def _validate_class_indices(values: Any, kind: str, class_count: int, image_names: Sequence[object]) -> Tensor:
    requirement = f"{kind}s must be {len(image_names)} integer class indices, one per image"
    try:
        indices = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{requirement}, got a {type(values).__name__} that is not convertible to a tensor.") from None
    if indices.shape != (len(image_names),) or bool((indices != indices.long()).any()):
        raise InputError(f"{requirement}, got {indices.dtype} of shape {tuple(indices.shape)}.")
    indices = indices.long().clone()
    image_index = _find_first_true((indices < 0) | (indices >= class_count))
    if image_index is not None:
        raise InputError(
            f"The {kind} of image {image_names[image_index]} is {int(indices[image_index])}, but the model's class "
            f"indices are 0 to {class_count - 1}."
        )
    return indices


def _find_first_true(mask: Tensor) -> int | None:
    indices = mask.nonzero()
    return int(indices[0]) if len(indices) else None


def convert_to_uint8(images: Tensor) -> NDArray[np.uint8]:
    """Convert an (N, C, H, W) float tensor in [0, 1] to an (N, H, W, C) uint8 array."""
    return (images * MAX_LEVEL).round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def convert_to_float(pixels: NDArray[np.uint8]) -> Tensor:
    """Convert an (N, H, W, C) uint8 array to an (N, C, H, W) float32 tensor in [0, 1]."""
    return torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / MAX_LEVEL


def convert_to_float64(tensor: Tensor) -> Tensor:
    """Convert a floating-point `tensor` to float64. A tensor on MPS, which has no float64, moves to the CPU."""
    tensor = tensor.cpu() if tensor.is_mps else tensor
    return tensor.double() if tensor.is_floating_point() else tensor


def broadcast_per_image(values: Tensor, images: Tensor) -> Tensor:
    """Reshape (N,) `values` to (N, 1, ..., 1) on the device of `images`, so that they broadcast over `images`."""
    return copy_to_device(images, values).view(-1, *[1] * (images.ndim - 1))


def copy_to_device(reference: Tensor, values: Tensor) -> Tensor:
    """Return `values` on the device of `reference`, and in its dtype if both are floating-point tensors.

    A copy from the CPU to a CUDA device is asynchronous.
    """
    dtype = reference.dtype if values.is_floating_point() and reference.is_floating_point() else values.dtype
    if reference.is_mps:  # convert on the CPU, since MPS has no float64
        return values.to(dtype).to(reference.device)
    if values.is_cpu and reference.is_cuda:
        values = values.to(dtype).contiguous().pin_memory()
    return values.to(reference.device, dtype, non_blocking=values.is_cpu)


def get_tensor_bytes(tensor: Tensor) -> Any:
    """Return the bytes of `tensor` as a flat uint8 array for hashing. A quantized tensor is dequantized first."""
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    return values.cpu().contiguous().view(-1).view(torch.uint8).numpy()
