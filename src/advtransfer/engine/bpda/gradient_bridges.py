"""Tensors that have the values of one tensor and the gradient of another, its proxy."""

from typing import Any

import torch
from torch import Tensor


class _GradientBridge(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, proxy: Tensor, slope: Tensor | float) -> Tensor:
        context.slope, context.device = slope, proxy.device
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, (gradient * context.slope).to(context.device), None


def bridge_gradient(value: Tensor, proxy: Tensor, slope: Tensor | float = 1.0) -> Tensor:
    """Return a copy of `value` with the gradient of `slope * proxy`. The shape of `proxy` must broadcast to it."""
    return _GradientBridge.apply(value.detach(), proxy, slope)  # type: ignore[no-any-return]


def bridge_with_fitted_slope(value: Tensor, proxy: Tensor) -> Tensor:
    """Call `bridge_gradient` with each row's least-squares slope of `value` on `proxy`, or 1 if either is constant."""
    centered_value, centered_proxy = _center_rows(value), _center_rows(proxy.to(value.device).expand_as(value))
    slope = (centered_value * centered_proxy).sum(1) / centered_proxy.square().sum(1)
    slope = slope.where(slope.isfinite() & (slope != 0), 1.0)
    return bridge_gradient(value, proxy, _broadcast_rows(slope, value).to(value.dtype))


def compute_correlation(first: Tensor, second: Tensor) -> float:
    """Return the Pearson correlation of two tensors of equal shape, or 0 if either is constant."""
    first, second = _center_rows(first.flatten()), _center_rows(second.flatten().to(first.device))
    return float(((first * second).sum() / (first.norm() * second.norm())).nan_to_num(0, 0, 0))


def compute_soft_sign(values: Tensor) -> Tensor:
    """Return a smooth approximation of the sign of `values`, whose width is each row's mean magnitude."""
    magnitude = _flatten_rows(values).abs().mean(1).clamp_min(1e-12)
    return (values / _broadcast_rows(magnitude, values)).tanh()


def _flatten_rows(tensor: Tensor) -> Tensor:
    """Return `tensor` detached, in float32, with shape (N, -1). A vector or a scalar is one row."""
    return tensor.detach().float().flatten(1) if tensor.ndim > 1 else tensor.detach().float().reshape(1, -1)


def _center_rows(tensor: Tensor) -> Tensor:
    rows = _flatten_rows(tensor)
    rows = rows - rows[:, :1]  # makes a constant row exactly zero
    return rows - rows.mean(1, keepdim=True)


def _broadcast_rows(row_values: Tensor, reference: Tensor) -> Tensor:
    return row_values.view([-1] + [1] * (reference.ndim - 1)) if reference.ndim > 1 else row_values[0]
