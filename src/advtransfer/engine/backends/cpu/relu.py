"""ReLU and in-place hardtanh (ReLU6) with less work than PyTorch's CPU kernels.

PyTorch converts bf16 to float32 and back for every comparison. Viewed as int16, bf16 values keep their sign and,
above zero, their order, so integer kernels give the same result several times faster:

    -32768 to -128    -0 to -inf
    -127 to -1        NaN with the sign bit set
    0 to 32640        0 to inf
    32641 to 32767    NaN without the sign bit
"""

from typing import Any

import torch
from torch import Tensor

_NEGATIVE_INFINITY_BITS = -128
_POSITIVE_INFINITY_BITS = 32640


class Bf16Relu(torch.autograd.Function):
    """ReLU for bf16. Every NaN propagates to the output.

    The gradient at a NaN with the sign bit set is zero, where PyTorch passes the output gradient through.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, in_place: bool) -> Tensor:
        output = inputs if in_place else torch.empty_like(inputs)
        _zero_negative_values(inputs, output)
        if in_place:
            context.mark_dirty(inputs)
        context.save_for_backward(output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        (output,) = context.saved_tensors
        gradient_bits = torch.ops.aten.threshold_backward(_view_bits(output_gradient), _view_bits(output), 0)
        return gradient_bits.view(torch.bfloat16), None


class ClampInPlace(torch.autograd.Function):
    """In-place hardtanh that derives its gradient mask from the output. PyTorch saves a copy of the input for it."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, min_value: float, max_value: float) -> Tensor:
        context.bounds = (min_value, max_value)
        if inputs.dtype == torch.bfloat16 and inputs.numel() > 0 and min_value == 0 and max_value > 0:
            _clamp_bf16_in_place(inputs, max_value)
        else:
            inputs.clamp_(min_value, max_value)
        context.mark_dirty(inputs)
        context.save_for_backward(inputs)
        return inputs

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        (output,) = context.saved_tensors
        return torch.ops.aten.hardtanh_backward(output_gradient, output, *context.bounds), None, None


def _zero_negative_values(inputs: Tensor, output: Tensor) -> None:
    """Write bf16 `inputs` to `output`, with 0 in place of -0 to -inf. All NaNs are above the threshold."""
    torch.threshold(_view_bits(inputs), _NEGATIVE_INFINITY_BITS, 0, out=_view_bits(output))


def _clamp_bf16_in_place(values: Tensor, max_value: float) -> None:
    """Clamp non-empty bf16 `values` to [0, max_value], preserving NaNs."""
    _zero_negative_values(values, values)
    bits = _view_bits(values)
    if bits.amax() > _POSITIVE_INFINITY_BITS:  # an integer clamp would turn this NaN into max_value
        values.clamp_max_(max_value)
    else:
        bits.clamp_max_(int(_view_bits(values.new_tensor(max_value))))


def _view_bits(values: Tensor) -> Tensor:
    return values.view(torch.int16)
