"""A torch function mode that dispatches the operations of a frozen model to faster CPU kernels."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advtransfer.engine.backends.cpu import linear
from advtransfer.engine.backends.cpu.convolution import FrozenConv2d, FrozenConvolution
from advtransfer.engine.backends.cpu.relu import Bf16Relu, ClampInPlace


def has_cpu_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether `CpuKernelMode` supports a model in `dtype` on `device`."""
    return device.type == "cpu" and dtype in (torch.float32, torch.bfloat16) and bool(torch.backends.mkldnn.enabled)


class CpuKernelMode(TorchFunctionMode):
    """Replaces operations of `model` with kernels that compute the same values and only the input gradient.

    It dispatches below the model's code and below op hooks, so both see the usual operations. Each `_run_*` method
    has the signature of the function that it replaces, and returns None for arguments that it does not support.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Excludes weights that the model computes in `forward`. Holding the tensors prevents reuse of their ids.
        self._frozen_tensors = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        self._convolutions: dict[Hashable, FrozenConvolution] = {}
        self._affine_transforms: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        kernel = _KERNELS.get(func)
        output = None if kernel is None else kernel(self, *args, **kwargs)
        return func(*args, **kwargs) if output is None else output

    def _run_conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        kernel_size = _get_uniform_size(weight.shape[2:])
        stride = _get_uniform_size(stride)
        padding = _get_uniform_size(padding)
        if input.ndim != 4 or not kernel_size or not stride or _get_uniform_size(dilation) != 1:
            return None
        if padding not in range(kernel_size) or not self._has_frozen_tensors(weight, bias):
            return None
        key = (id(weight), stride, padding, groups)
        if key not in self._convolutions:
            self._convolutions[key] = FrozenConvolution(weight, stride, padding, groups)
        return FrozenConv2d.apply(input, self._convolutions[key], bias)  # type: ignore[no-any-return]

    def _run_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if self._has_frozen_tensors(weight, bias) and linear.should_use_kernel(input, weight, bias):
            return linear.FrozenLinear.apply(input, weight, bias)  # type: ignore[no-any-return]
        return None

    def _run_batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        """Apply the batch norm as a per-channel scale and shift, whose backward pass is one multiplication."""
        if training or input.ndim != 4 or not self._has_frozen_tensors(running_mean, running_var, weight, bias):
            return None
        key = (id(running_mean), id(running_var), id(weight), id(bias), eps)
        if key not in self._affine_transforms:
            scale = (running_var.double() + eps).rsqrt() * (1 if weight is None else weight)
            shift = (0 if bias is None else bias) - running_mean * scale
            self._affine_transforms[key] = (scale.to(input).view(-1, 1, 1), shift.to(input).view(-1, 1, 1))
        scale, shift = self._affine_transforms[key]
        return torch.addcmul(shift, input, scale)

    def _run_relu(self, input: Tensor, inplace: bool = False) -> Tensor | None:
        return Bf16Relu.apply(input, inplace) if input.dtype == torch.bfloat16 else None

    def _run_hardtanh(
        self, input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
    ) -> Tensor | None:
        return ClampInPlace.apply(input, min_val, max_val) if inplace else None

    def _has_frozen_tensors(self, *tensors: Tensor | None) -> bool:
        """Return whether each of `tensors` is None, or a parameter or buffer of the model."""
        return all(tensor is None or id(tensor) in self._frozen_tensors for tensor in tensors)


_KERNELS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: CpuKernelMode._run_conv2d,
    torch.ops.aten.conv2d.default: CpuKernelMode._run_conv2d,
    F.linear: CpuKernelMode._run_linear,
    F.batch_norm: CpuKernelMode._run_batch_norm,
    F.relu: CpuKernelMode._run_relu,
    F.hardtanh: CpuKernelMode._run_hardtanh,
}


def _get_uniform_size(size: int | str | Sequence[int]) -> int | None:
    """Return the value of `size` if it is the same for height and width, else None, as for padding="same"."""
    if isinstance(size, int):
        return size
    if isinstance(size, str) or size[0] != size[-1]:
        return None
    return size[0]
