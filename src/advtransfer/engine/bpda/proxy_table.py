"""Proxies for the integer, boolean and quantized tensors of one forward pass."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from advtransfer.engine.bpda.gradient_bridges import bridge_gradient, bridge_with_fitted_slope
from advtransfer.engine.bpda.op_calls import OpCall
from advtransfer.engine.tracing.profiling import find_tensors

_ARITHMETIC_OPS = ("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "true_divide")
_CONCATENATION_OPS = ("cat", "concat", "stack")
_SHAPE_OPS = (
    *("chunk", "expand", "flatten", "flip", "getitem", "movedim", "narrow", "pad", "permute", "repeat", "reshape"),
    *("select", "slice", "split", "squeeze", "sum", "transpose", "unbind", "unsqueeze", "view"),
)
# A selection is continuous, like a ReLU, if its jump at the threshold is below this fraction of the mean difference
# between its branches.
_MIN_RELATIVE_JUMP = 0.1


class ProxyTable:
    """Maps a tensor whose dtype has no gradient to a differentiable tensor that approximates it up to a scale."""

    def __init__(self) -> None:
        self._proxies = WeakIdKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._proxies

    def __setitem__(self, tensor: Tensor, proxy: Tensor) -> None:
        self._proxies[tensor] = proxy

    def convert_to_float(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in floating point with the gradient of its proxy, or unchanged if it has none."""
        if tensor not in self:
            return tensor
        if tensor.is_quantized:
            return bridge_gradient(tensor.dequantize(), self._proxies[tensor])
        return bridge_with_fitted_slope(tensor.float(), self._proxies[tensor])

    def convert_operands(self, call: OpCall) -> OpCall:
        """Return `call` with `convert_to_float` applied to all but indices, on a copy of what it overwrites."""
        operands = call.map_tensors(self.convert_to_float)
        if call.name in ("getitem", "setitem"):
            operands = replace(operands, args=(operands.args[0], call.args[1], *operands.args[2:]))
        return operands.replace_first_argument(operands.args[0].clone()) if call.is_in_place else operands

    def compute_proxies(self, call: OpCall, operands: OpCall, outputs: list[Tensor]) -> list[Tensor | None]:
        """Return a proxy or None for each of the `outputs` of `call`, some of whose arguments have proxies.

        `operands` is the result of `convert_operands`, from before the call.
        """
        tensors, is_differentiable = call.list_tensors(), outputs[0].requires_grad
        masks = [tensor for tensor in tensors if tensor.dtype == torch.bool and tensor in self]
        if masks and (branches := _get_branches(call, operands)):
            return [self._compute_selection_proxy(masks[0], *branches)]
        is_shape_op = call.name in _SHAPE_OPS and tensors[0] in self
        is_shape_op &= not any(isinstance(value, torch.dtype) for value in call.args)
        # A mask that multiplies an activation, as in a ReLU, leaves it a correct gradient.
        is_arithmetic = call.name in (*_ARITHMETIC_OPS, "setitem") and not (masks and is_differentiable)
        if is_shape_op or is_arithmetic or call.name in _CONCATENATION_OPS or outputs[0].is_quantized:
            result = operands.run()
            return [operands.args[0]] if call.is_in_place else [*find_tensors(result)]
        # Any other op, such as a cast, a bit shift or a table lookup, is approximated as affine.
        sources = {tensor.shape: tensor for tensor in tensors if tensor in self and not is_differentiable}
        return [
            bridge_with_fitted_slope(output.float(), self._proxies[sources[output.shape]])
            if output.shape in sources
            else None
            for output in outputs
        ]

    def _compute_selection_proxy(
        self, mask: Tensor, if_true: Tensor | float, if_false: Tensor | float
    ) -> Tensor | None:
        """Return a proxy for `torch.where(mask, if_true, if_false)`, or None if that is continuous."""
        jumps = torch.as_tensor(if_true - if_false, device=mask.device).detach().float()
        jumps, distances = torch.broadcast_tensors(jumps, self._proxies[mask].detach().abs())
        if not jumps.flatten()[distances.argmin()].abs() > _MIN_RELATIVE_JUMP * jumps.abs().mean():
            return None
        return torch.addcmul(torch.where(mask, if_true, if_false).float(), self.convert_to_float(mask), jumps)


def _get_branches(call: OpCall, operands: OpCall) -> tuple[Tensor | float, Tensor | float] | None:
    """Return the values that `call` selects where its mask is true and false, or None if it is no selection."""
    if len(call.args) != 3:
        return None
    first, second, third = operands.args
    if call.name == "where":
        return (first if call.function is Tensor.where else second), third
    is_scalar_assignment = call.name == "setitem" and isinstance(second, Tensor) and torch.as_tensor(third).ndim == 0
    if call.name == "masked_fill" or (is_scalar_assignment and second.shape == first.shape):
        return third, first
    return None
