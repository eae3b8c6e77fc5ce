"""Forward pass and input gradient of a 2D convolution with frozen weights on a CPU."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advtransfer.engine.backends.cpu import winograd
from advtransfer.engine.backends.cpu.onednn import PackedConvolution

# With fewer input channels, most SIMD lanes of oneDNN's backward kernel are idle.
_MIN_BACKWARD_CHANNELS = 8


class FrozenConvolution:
    """A convolution with a square kernel and no dilation. Packed and transformed weights are built on first use."""

    def __init__(self, weight: Tensor, stride: int, padding: int, groups: int) -> None:
        self._weight = weight
        self._kernel_size = weight.shape[2]
        self._stride = stride
        self._padding = padding
        self._groups = groups
        self._is_dense_3x3 = (self._kernel_size, stride, padding, groups) == (3, 1, 1, 1)
        # In bf16, oneDNN's strided depthwise backward kernel is 10 to 80 times slower than a convolution of
        # stride 1 over the zero-dilated gradient.
        is_depthwise = groups > 1 and weight.shape[1] == 1
        self._should_dilate_gradient = is_depthwise and weight.dtype == torch.bfloat16

        self._forward_convolution = PackedConvolution(lambda: weight, stride, padding, groups)
        if stride == 1 or self._should_dilate_gradient:
            subpixel_factor, backward_padding = 1, self._kernel_size - 1 - padding
        else:
            subpixel_factor, backward_padding = stride, (self._kernel_size - 1) // stride
        self._backward_convolution = PackedConvolution(
            partial(_transpose_weight, weight, subpixel_factor, groups), 1, backward_padding, groups
        )

    def compute_output(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve (N, C, H, W) `inputs` without recording an autograd graph."""
        if self._is_dense_3x3 and winograd.should_use_kernel(inputs, self._weight):
            return winograd.convolve_tiles(inputs, self._winograd_weight, bias)
        return self._forward_convolution(inputs, bias)

    def compute_input_gradient(self, output_gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """Return the gradient with respect to an input of shape `input_shape`."""
        if self._is_dense_3x3 and winograd.should_use_kernel(output_gradient, self._weight):
            return winograd.convolve_tiles(output_gradient, self._winograd_weight, transposed=True)
        if self._stride == 1:
            return self._backward_convolution(output_gradient)
        if self._should_dilate_gradient:
            return self._backward_convolution(self._dilate_gradient(output_gradient, input_shape))
        if input_shape[1] < _MIN_BACKWARD_CHANNELS:
            return self._compute_subpixel_gradient(output_gradient, input_shape)
        return self._compute_native_gradient(output_gradient, input_shape)

    @cached_property
    def _winograd_weight(self) -> Tensor:
        return winograd.transform_weight(self._weight)

    def _dilate_gradient(self, output_gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """Insert zeros into `output_gradient`, up to the output size of the same convolution with stride 1."""
        height, width = (size + 2 * self._padding - self._kernel_size + 1 for size in input_shape[2:])
        dilated = _allocate_channels_last((*output_gradient.shape[:2], height, width), output_gradient.dtype).zero_()
        dilated[..., :: self._stride, :: self._stride] = output_gradient
        return dilated

    def _compute_subpixel_gradient(self, output_gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """Compute the input gradient as a sub-pixel convolution, cropped or zero-padded to `input_shape`."""
        gradient = F.pixel_shuffle(self._backward_convolution(output_gradient), self._stride)
        bottom = input_shape[2] + self._padding - gradient.shape[2]
        right = input_shape[3] + self._padding - gradient.shape[3]
        return F.pad(gradient, (-self._padding, right, -self._padding, bottom))

    def _compute_native_gradient(self, output_gradient: Tensor, input_shape: torch.Size) -> Tensor:
        gradients: tuple[Tensor, ...] = torch.ops.aten.convolution_backward(
            output_gradient,
            # The kernel reads only the input's shape and memory format.
            _allocate_channels_last(input_shape, output_gradient.dtype),
            self._weight,
            bias_sizes=None,
            stride=[self._stride] * 2,
            padding=[self._padding] * 2,
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=self._groups,
            output_mask=[True, False, False],
        )
        return gradients[0]


class FrozenConv2d(torch.autograd.Function):
    """Autograd wrapper of a `FrozenConvolution`. It saves the input's shape instead of the input."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, convolution: FrozenConvolution, bias: Tensor | None) -> Tensor:
        context.convolution = convolution
        context.input_shape = inputs.shape
        return convolution.compute_output(inputs, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.convolution.compute_input_gradient(output_gradient, context.input_shape), None, None


def _allocate_channels_last(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


def _transpose_weight(weight: Tensor, subpixel_factor: int, groups: int) -> Tensor:
    """Return the weight that computes the input gradient as a forward convolution of stride 1.

    That convolution has `subpixel_factor ** 2` output channels per input channel, in `pixel_shuffle` order.
    """
    kernel_size = weight.shape[2]
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    if subpixel_factor > 1:
        padding = -kernel_size % subpixel_factor
        padded = F.pad(weight.transpose(0, 1), (0, padding, 0, padding))
        weight = F.pixel_unshuffle(padded, subpixel_factor).transpose(0, 1)
    return weight if kernel_size == 1 else weight.flip(2, 3)
