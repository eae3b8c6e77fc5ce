"""3x3 convolutions by Winograd's F(4x4, 3x3), with a quarter of the multiplications (Lavin and Gray, 2016).

oneDNN has no such kernel for AVX2, where its direct convolution already runs at the CPU's peak throughput.
Each 4x4 output tile is computed from a 6x6 input tile, at 36 interpolation points.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_PIXELS_PER_TILE = _OUTPUT_TILE_SIZE**2
_POINTS_PER_TILE = _INPUT_TILE_SIZE**2
# The point (1, 1) contributes to every pixel of its tile with weight 1, so the bias can be added there.
_BIAS_POINT_INDEX = 7

# With fewer channels, the transforms' memory traffic costs more than the multiplications save.
_MIN_CHANNELS = 64
# The sparse transforms take 6 kB per tile.
_MAX_TILES = 4096


def _build_vandermonde_matrix(coefficient_count: int) -> Tensor:
    """Return the (6, coefficient_count) matrix that evaluates a polynomial at 0, 1, -1, 2, -2 and infinity."""
    points = torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64, device="cpu")
    return torch.cat([points[:, None] ** torch.arange(coefficient_count), torch.eye(coefficient_count)[-1:]])


def _build_2d_transform(matrix: Tensor) -> Tensor:
    """Return the float32 matrix that applies `matrix` along both axes of a flattened tile."""
    return torch.kron(matrix.contiguous(), matrix.contiguous()).round(decimals=12).float()


_INPUT_TRANSFORM = _build_2d_transform(_build_vandermonde_matrix(_INPUT_TILE_SIZE).inverse().T)
_WEIGHT_TRANSFORM = _build_2d_transform(_build_vandermonde_matrix(3))
_OUTPUT_TRANSFORM = _build_2d_transform(_build_vandermonde_matrix(_OUTPUT_TILE_SIZE).T)


def should_use_kernel(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether Winograd is faster than oneDNN for a dense 3x3 convolution with stride 1 and padding 1."""
    batch_size, _, height, width = inputs.shape
    full_tile_count = batch_size * ((height + 1) // _OUTPUT_TILE_SIZE) * ((width + 1) // _OUTPUT_TILE_SIZE)
    # With fewer tiles, reading the transformed weight dominates the time.
    min_tile_count = max(weight.shape[:2]) // 16
    return (
        inputs.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
        and min(weight.shape[:2]) >= _MIN_CHANNELS
        and min_tile_count <= full_tile_count <= _MAX_TILES
    )


def transform_weight(weight: Tensor) -> Tensor:
    """Transform an (out, in, 3, 3) `weight` to its (36, out, in) values at the interpolation points."""
    return (_WEIGHT_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(_POINTS_PER_TILE, *weight.shape[:2])


def convolve_tiles(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    """Convolve (N, C, H, W) float32 `inputs` with a `weight` from `transform_weight`.

    With `transposed`, compute the input gradient from the output gradient in `inputs`. This flips the image instead
    of the kernel, which avoids a second copy of the weight.
    """
    batch_size, channel_count, height, width = inputs.shape
    input_transform, output_transform = _build_sparse_transforms(batch_size, height, width, transposed)
    pixels = inputs.detach().permute(0, 2, 3, 1).reshape(-1, channel_count)
    points = (input_transform @ pixels).view(-1, _POINTS_PER_TILE, channel_count)
    products = torch.bmm(points.transpose(0, 1), weight if transposed else weight.mT)
    if bias is not None:
        products[_BIAS_POINT_INDEX] += bias
    output = (output_transform @ products.flatten(0, 1)).view(batch_size, height, width, -1)
    # Autograd forbids in-place operations on a view that a custom function returns.
    return output.permute(0, 3, 1, 2).detach()


@dataclass(frozen=True)
class _SparseMatrix:
    """A CSR matrix that multiplies through `embedding_bag`, which pads, tiles and transforms in one pass."""

    column_indices: Tensor
    row_offsets: Tensor
    values: Tensor

    @classmethod
    def from_padded_rows(cls, column_indices: Tensor, values: Tensor) -> Self:
        """Build the matrix from the same number of entries per row, along the last axis. Zeros are dropped."""
        nonzero_mask = values != 0
        row_lengths = nonzero_mask.sum(-1).flatten()
        return cls(
            column_indices=column_indices.expand_as(nonzero_mask)[nonzero_mask].int(),
            row_offsets=(row_lengths.cumsum(0) - row_lengths).int(),
            values=values[nonzero_mask],
        )

    def __matmul__(self, matrix: Tensor) -> Tensor:
        return F.embedding_bag(
            self.column_indices, matrix, self.row_offsets, mode="sum", per_sample_weights=self.values
        )


@lru_cache(maxsize=32)
def _build_sparse_transforms(
    batch_size: int, height: int, width: int, flipped: bool
) -> tuple[_SparseMatrix, _SparseMatrix]:
    """Return the input transform, from (image, y, x) to (tile, point), and the output one, from (point, tile) back."""
    tile_rows = math.ceil(height / _OUTPUT_TILE_SIZE)
    tile_columns = math.ceil(width / _OUTPUT_TILE_SIZE)
    tile_count = batch_size * tile_rows * tile_columns
    tiled_height, tiled_width = _OUTPUT_TILE_SIZE * tile_rows, _OUTPUT_TILE_SIZE * tile_columns
    flip_axes = (1, 2) if flipped else ()

    # The pixel index of each element of each input tile; -1 is padding.
    input_indices = torch.arange(batch_size * height * width).view(batch_size, height, width).flip(flip_axes)
    input_indices = F.pad(input_indices, (1, tiled_width + 1 - width, 1, tiled_height + 1 - height), value=-1)
    for axis in (1, 2):
        input_indices = input_indices.unfold(axis, _INPUT_TILE_SIZE, _OUTPUT_TILE_SIZE)
    input_indices = input_indices.reshape(tile_count, 1, _POINTS_PER_TILE)
    input_transform = _SparseMatrix.from_padded_rows(input_indices, _INPUT_TRANSFORM * (input_indices >= 0))

    # For each output pixel, its index into the flattened output tiles.
    output_indices = torch.arange(tile_count * _PIXELS_PER_TILE)
    output_indices = output_indices.view(batch_size, tile_rows, tile_columns, _OUTPUT_TILE_SIZE, _OUTPUT_TILE_SIZE)
    output_indices = output_indices.transpose(2, 3).reshape(batch_size, tiled_height, tiled_width)
    output_indices = output_indices[:, :height, :width].flip(flip_axes).flatten()
    point_indices = output_indices[:, None] // _PIXELS_PER_TILE + tile_count * torch.arange(_POINTS_PER_TILE)
    point_weights = _OUTPUT_TRANSFORM[output_indices % _PIXELS_PER_TILE]
    return input_transform, _SparseMatrix.from_padded_rows(point_indices, point_weights)
