"""Per-image normalization that maps a zero gradient to zero."""

import torch
from torch import Tensor


def safe_divide(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    """Divide by a non-negative `denominator`, such that 0 / 0 is 0."""
    return numerator / denominator.clamp_min(torch.finfo(denominator.dtype).tiny)


def normalize_l2(values: Tensor) -> Tensor:
    """Scale each row of the (N, ...) tensor `values` to an L2 norm of 1."""
    dimensions = tuple(range(1, values.ndim))
    # Divide by the maximum first, because the squares of a tiny gradient would underflow.
    scaled = safe_divide(values, values.abs().amax(dimensions, keepdim=True))
    return safe_divide(scaled, torch.linalg.vector_norm(scaled, dim=dimensions, keepdim=True))


def normalize_mean_abs(values: Tensor) -> Tensor:
    """Scale each image of the (N, C, H, W) tensor `values` to a mean absolute value of 1."""
    return safe_divide(values, values.abs().mean((1, 2, 3), keepdim=True))
