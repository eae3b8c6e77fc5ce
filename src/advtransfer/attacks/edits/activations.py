"""Edits that replace the derivatives of ReLU and max pooling, and leave the forward values unchanged."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from advtransfer.attacks.edits.edit import Edit
from advtransfer.attacks.norms import safe_divide
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import broadcast_per_image
from advtransfer.engine.surrogate import SurrogateRunner
from advtransfer.engine.tracing.graph import RELUS
from advtransfer.engine.tracing.hooks import OpFunction, OpHooks, attach_gradient_hook


@register_part("linear-backward")
class LinearBackward(Edit):
    """The identity as the derivative of late ReLUs, with each residual branch's gradient norm preserved (LinBP).

    Args:
        start: The name of the first edited module. By default, editing starts after the first block of the
            second-to-last stage.
    """

    requirement = "ReLUs in the late layers"
    replaced_derivative = "ReLUs"
    start: str | None = None

    def taps(self, surrogate: SurrogateRunner, rng: RandomStreams) -> OpHooks:
        late_ops = surrogate.wiring.find_late_ops(self.start)
        late_skips = [skip for skip in surrogate.wiring.skip_connections if skip.branch[0] in late_ops]
        if not late_skips:
            yield from ((op, _LinearBranch().run_relu) for op in late_ops if op.name in RELUS)
        for skip in late_skips:
            if relus := [op for op in skip.branch if op.name in RELUS]:
                branch = _LinearBranch()
                yield from ((op, branch.run_relu) for op in relus)
                yield skip.branch[0], branch.run_first_op
                yield skip.branch[-1], branch.run_last_op


class _LinearBranch:
    """The hooks of one residual branch.

    The backward pass first measures the norm of the true gradient, then rescales the linear gradient to that norm.
    """

    def __init__(self) -> None:
        self._is_linear = True
        self._branch_inputs: list[Tensor] = []
        self._true_norm = torch.empty(0)

    def run_relu(self, run: OpFunction, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = run(inputs.detach(), *args, **kwargs)
        is_active = output == inputs
        return _replace_backward(inputs, output, lambda gradient: gradient if self._is_linear else gradient * is_active)

    def run_first_op(self, run: OpFunction, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._branch_inputs.append(attach_gradient_hook(inputs, self._rescale_gradient))
        return run(self._branch_inputs[-1], *args, **kwargs)

    def run_last_op(self, run: OpFunction, *args: Any, **kwargs: Any) -> Tensor:
        output = run(*args, **kwargs)
        # Pop the input: a hook that references its own tensor would keep the autograd graph alive.
        return attach_gradient_hook(output, partial(self._measure_true_norm, self._branch_inputs.pop(), output))

    def _measure_true_norm(self, branch_input: Tensor, branch_output: Tensor, gradient: Tensor) -> None:
        self._is_linear = False
        (true_gradient,) = torch.autograd.grad(branch_output, branch_input, gradient, retain_graph=True)
        self._true_norm = _compute_row_norms(true_gradient)
        self._is_linear = True

    def _rescale_gradient(self, gradient: Tensor) -> Tensor | None:
        if not self._is_linear:
            return None
        return gradient * broadcast_per_image(safe_divide(self._true_norm, _compute_row_norms(gradient)), gradient)


@register_part("smooth-backward")
class SmoothBackward(Edit):
    """The derivative of SiLU for late ReLUs, and a softmax as the derivative of max pooling (BPA).

    Args:
        start: The name of the first module whose ReLUs are edited, with the default of `LinearBackward`.
        temperature: The factor on the softmax's inputs.
    """

    requirement = "max pooling, or ReLUs in the late layers"
    replaced_derivative = "ReLUs"
    start: str | None = None
    temperature: PositiveFloat = 10.0

    def taps(self, surrogate: SurrogateRunner, rng: RandomStreams) -> OpHooks:
        yield from ((op, _run_smooth_relu) for op in surrogate.wiring.find_late_ops(self.start) if op.name in RELUS)
        yield from ((op, self._run_smooth_max_pool) for op in surrogate.wiring.find_ops("max_pool2d"))

    def _run_smooth_max_pool(self, run: OpFunction, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = run(inputs.detach(), *args, **kwargs)
        pooled = _compute_logsumexp_pool(inputs * self.temperature, *args, **kwargs)
        smooth_output = pooled[:, :, : output.shape[2], : output.shape[3]] / self.temperature
        return output + (smooth_output - smooth_output.detach())


def _run_smooth_relu(run: OpFunction, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    preactivation = inputs.detach().clone()
    output = run(preactivation, *args, **kwargs)
    is_unsaturated = output >= preactivation  # the derivative of ReLU6 stays zero above 6
    return _replace_backward(
        inputs, output, lambda gradient: torch.ops.aten.silu_backward(gradient, preactivation) * is_unsaturated
    )


def _compute_logsumexp_pool(
    inputs: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *_: Any, **__: Any
) -> Tensor:
    """Pool by log-sum-exp, whose gradient is a softmax. It takes the arguments of `F.max_pool2d`.

    The result may have extra rows and columns at the bottom and right, which cover `ceil_mode`.
    """
    strides = _expand_to_pair(stride or kernel_size)
    top, left = _expand_to_pair(padding)
    pooled = F.pad(inputs, (left, left + strides[1], top, top + strides[0]))
    # Pool dimension 2 and transpose, once for the height and once for the width.
    for size, step, spacing in zip(_expand_to_pair(kernel_size), strides, _expand_to_pair(dilation), strict=True):
        start_count = pooled.shape[2] - spacing * (size - 1)
        offsets = range(0, size * spacing, spacing)
        pooled = reduce(torch.logaddexp, [pooled[:, :, offset : offset + start_count : step] for offset in offsets]).mT
    return pooled


def _expand_to_pair(value: Any) -> list[int]:
    return torch.tensor(value).expand(2).tolist()


def _replace_backward(inputs: Tensor, output: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the detached `output` as a function of `inputs` whose vector-Jacobian product is `backward`."""
    return output + attach_gradient_hook(inputs - inputs.detach(), backward)


def _compute_row_norms(gradient: Tensor) -> Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(gradient, dim=tuple(range(1, gradient.ndim)), dtype=dtype)
    return norms
