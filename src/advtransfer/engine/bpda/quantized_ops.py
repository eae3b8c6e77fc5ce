"""Floating-point equivalents of the int8 ops of torch.ao."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advtransfer.engine.bpda.op_calls import OpCall


def is_quantized_op(call: OpCall) -> bool:
    """Return whether `call` is in `torch.ops.quantized`."""
    return getattr(call.function, "__module__", None) == "torch._ops.quantized"


def run_float_equivalent(call: OpCall) -> Tensor | None:
    """Run a quantized op whose tensor arguments are dequantized. Return None if it has no known equivalent."""
    name, (inputs, *operands) = call.name.removesuffix("_fp16").removesuffix("_dynamic"), call.args
    match name.removesuffix("_relu"):
        case "linear":
            weight, bias = torch.ops.quantized.linear_unpack(operands[0])
            output = F.linear(inputs, weight.dequantize(), bias)
        case "conv2d":
            packed = operands[0]
            weight, bias = packed.unpack()
            settings = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
            output = F.conv2d(inputs, weight.dequantize(), bias, *settings)
        case "batch_norm2d":
            weight, bias, mean, variance, eps = operands[:5]
            output = F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)
        case "add" | "add_scalar":
            output = inputs + operands[0]
        case "mul" | "mul_scalar":
            output = inputs * operands[0]
        case "cat":
            output = torch.cat(inputs, operands[0] if operands else call.kwargs["dim"])
        case "relu6":
            output = F.relu6(inputs)
        case "hardswish":
            output = F.hardswish(inputs)
        case "leaky_relu":
            output = F.leaky_relu(inputs, operands[0])
        case _:
            return None
    return output.relu() if name.endswith("_relu") else output
