"""Float32 linear layers over tokens through oneDNN. PyTorch's default, MKL, does not use AVX-512 on AMD CPUs."""

from typing import Any

import torch
from torch import Tensor, nn


def should_use_kernel(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether `FrozenLinear` supports these arguments and is faster than `F.linear` on this CPU."""
    tensors = [inputs, weight] if bias is None else [inputs, weight, bias]
    return (
        all(_is_dense_float32(tensor) for tensor in tensors)
        and inputs.ndim > 2
        and weight.ndim == 2
        and inputs.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and has_onednn_avx512()
    )


def has_onednn_avx512() -> bool:
    """Return whether oneDNN is enabled and PyTorch dispatches to AVX-512 on this CPU."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.backends.mkldnn.enabled)


class FrozenLinear(torch.autograd.Function):
    """`F.linear` through oneDNN, differentiable only with respect to the input."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _run_onednn_linear(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return _run_onednn_linear(output_gradient, context.weight.T, None), None, None


def _run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    # Autograd forbids in-place operations on a view that a custom function returns.
    return output.detach()


def _is_dense_float32(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0
