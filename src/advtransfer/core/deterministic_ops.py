"""Resampling whose backward pass is deterministic on a GPU.

PyTorch's GPU kernels for these backward passes add with atomics, in an order that varies between runs, and have no
deterministic variant. The CPU kernels are deterministic, so they remain in use.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_grid(images: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros") -> Tensor:
    """Return `F.grid_sample` without aligned corners, for "bilinear" or "nearest" and "zeros" or "reflection"."""
    if images.is_cpu or not (images.requires_grad or grid.requires_grad):
        return F.grid_sample(images, grid, mode, padding_mode, align_corners=False)
    return _sample_grid_by_indexing(images, grid, mode, padding_mode)


def _sample_grid_by_indexing(images: Tensor, grid: Tensor, mode: str, padding_mode: str) -> Tensor:
    """Sample with one indexing op. On CUDA, its backward pass sorts the indices and adds in that order."""
    row_count, _, height, width = images.shape
    y, x = _compute_positions(grid[..., 1], height, padding_mode), _compute_positions(grid[..., 0], width, padding_mode)
    round_positions = torch.round if mode == "nearest" else torch.floor
    top, left = round_positions(y.detach()), round_positions(x.detach())
    is_inside = (top >= -1) & (top < height) & (left >= -1) & (left < width)
    # Masked pixels wrap around. Clamping would give many equal indices, which the backward pass adds serially.
    indices = (
        torch.arange(row_count, device=images.device)[:, None, None],
        (top.long() + 1) % (height + 1),
        (left.long() + 1) % (width + 1),
    )
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    if mode == "nearest":
        output = padded[indices]
    else:
        corners = torch.stack([padded[:, :-1, :-1], padded[:, :-1, 1:], padded[:, 1:, :-1], padded[:, 1:, 1:]], 3)
        y_fraction, x_fraction = y - top, x - left
        y_weights, x_weights = (torch.stack([1 - fraction, fraction], -1) for fraction in (y_fraction, x_fraction))
        weights = (y_weights[..., None] * x_weights[..., None, :]).flatten(-2)
        output = (corners[indices] * weights[..., None]).sum(3)
    return (output * is_inside[..., None]).permute(0, 3, 1, 2).contiguous()


def _compute_positions(coordinates: Tensor, size: int, padding_mode: str) -> Tensor:
    """Convert `coordinates` in [-1, 1] to fractional pixel indices on an axis of `size` pixels."""
    if padding_mode == "reflection":
        coordinates = 1 - ((coordinates + 1) % 4 - 2).abs()
    positions = ((coordinates + 1) * size - 1) / 2
    return positions.clamp(0, size - 1) if padding_mode == "reflection" else positions


def resize_antialiased(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (N, C, H, W) `images` to `size` with antialiased bilinear interpolation."""
    if images.is_cpu or not images.requires_grad:
        return _interpolate(images, size)
    return _DeterministicResize.apply(images, size)  # type: ignore[no-any-return]


def _interpolate(images: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True)


class _DeterministicResize(torch.autograd.Function):
    """PyTorch's forward kernel, with two matrix products as the backward pass."""

    @staticmethod
    def forward(context: Any, images: Tensor, size: tuple[int, int]) -> Tensor:
        context.axis_sizes = list(zip(images.shape[2:], size, strict=True))
        return _interpolate(images, size)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        matrix_y, matrix_x = (
            _compute_resize_matrix(*sizes, gradient.device, gradient.dtype) for sizes in context.axis_sizes
        )
        return matrix_y.T @ gradient @ matrix_x, None


@cache  # unbounded, since a CUDA graph keeps the address of each matrix that it has captured
def _compute_resize_matrix(input_size: int, output_size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the (`output_size`, `input_size`) matrix that resizes one axis."""
    identity = torch.eye(input_size, dtype=torch.float64, device="cpu")
    return _interpolate(identity[None, None], (output_size, input_size))[0, 0].to(dtype).to(device)
