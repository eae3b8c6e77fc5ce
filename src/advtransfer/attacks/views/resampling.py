"""Geometric transformations with different parameters per row, without a loop over the rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from advtransfer.core.deterministic_ops import sample_grid
from advtransfer.core.tensors import copy_to_device


def transform_masked_rows(mask: Tensor, transform: Callable[..., Tensor], batch: Tensor, *parameters: Tensor) -> Tensor:
    """Apply `transform(rows, *parameters)` to the rows of `batch` where `mask` is true, and keep the other rows.

    `mask` and `parameters` are CPU tensors with one entry per row.
    """
    if not bool(mask.any()):
        return batch
    row_indices = copy_to_device(batch, mask.nonzero().flatten())
    transformed = transform(batch.index_select(0, row_indices), *(parameter[mask] for parameter in parameters))
    return batch.index_copy(0, row_indices, transformed)


def make_centered_coordinates(size: int, like: Tensor) -> Tensor:
    """Return the coordinates of `size` pixels relative to their center, with the dtype and device of `like`."""
    return torch.arange(size, dtype=like.dtype, device=like.device) - (size - 1) / 2


def resample_images(batch: Tensor, y: Tensor, x: Tensor, mode: str = "bilinear", padding_mode: str = "zeros") -> Tensor:
    """Sample the (R, C, H, W) `batch` at the centered pixel coordinates `y` and `x`, each of shape (R, H, W)."""
    grid = torch.stack([x * (2 / batch.shape[3]), y * (2 / batch.shape[2])], -1)
    return sample_grid(batch, grid, mode, padding_mode)


def rotate_coordinates(y: Tensor, x: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Return the source coordinates (y, x) of a counterclockwise rotation about the origin by `angle` radians."""
    return angle.cos() * y + angle.sin() * x, angle.cos() * x - angle.sin() * y
