"""The ONNX operators of image classifiers, as PyTorch functions.

Each function takes a node's inputs as positional arguments, with None for an omitted one, and its attributes as keyword
arguments. Parameter names are those of the ONNX specification, so a value that is an attribute in old opsets and an
input in new ones has one parameter. Quantized activations are floats with integer values, so they carry a gradient.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

type _Integers = Tensor | Sequence[int]

# By the values of `onnx.TensorProto.DataType`.
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    16: torch.bfloat16,
}
_PAD_MODES = {"edge": "replicate", "wrap": "circular"}


def _to_list(values: Tensor | Sequence[Any] | None) -> list[Any]:
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values or ())


def _move_to_common_device(*tensors: Tensor) -> list[Tensor]:
    """Move shapes and indices, which are on the CPU, to the device of the other `tensors`. Scalars need no copy."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return [tensor.to(device) if device and tensor.is_cpu and tensor.ndim else tensor for tensor in tensors]


def _make_variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: reduce(function, _move_to_common_device(*tensors))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    bounds = [bound.item() if isinstance(bound, Tensor) else bound for bound in (min, max)]
    return x if bounds == [None, None] else torch.clamp(x, *bounds)


def _apply_softmax(function: Callable[..., Tensor], x: Tensor, axis: int = -1, flattens: bool = False) -> Tensor:
    """Apply `function` along `axis` or, with `flattens` as before opset 13, along all axes from `axis` on."""
    if flattens and axis % x.ndim != x.ndim - 1:
        return function(x.flatten(axis), -1).reshape(x.shape)
    return function(x, axis)


def _resolve_pads(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int], mode: str
) -> list[int]:
    """Return the (top, left, bottom, right) padding for the `auto_pad` value `mode`."""
    if len(kernel) != 2:
        raise NotImplementedError(f"the kernel has {len(kernel)} dimensions, and only 2 are supported")
    if not mode.startswith("SAME"):
        return list(pads)
    totals = [
        max((math.ceil(size / stride) - 1) * stride + (kernel_size - 1) * dilation + 1 - size, 0)
        for size, kernel_size, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    pads = _resolve_pads(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if pads[:2] != pads[2:]:
        x, pads = _pad(x, pads, axes=(2, 3)), [0, 0]
    return F.conv2d(x, weight, bias, tuple(strides), tuple(pads[:2]), tuple(dilations), group)


def _pool(
    is_max: bool,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    storage_order: int = 0,
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    pads = _resolve_pads(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool: Callable[..., Tensor] = partial(F.max_pool2d, dilation=dilations) if is_max else F.avg_pool2d
    pool = partial(pool, kernel_size=kernel_shape, stride=strides, ceil_mode=bool(ceil_mode))
    if pads[:2] == pads[2:] and all(2 * pad <= size for pad, size in zip(pads[:2], kernel_shape, strict=True)):
        options = {} if is_max else {"count_include_pad": bool(count_include_pad)}
        return pool(x, padding=pads[:2], **options)
    pooled = pool(_pad(x, pads, -math.inf if is_max else 0, (2, 3)))
    if is_max or count_include_pad:
        return pooled
    return pooled / pool(_pad(torch.ones_like(x[:1, :1]), pads, 0, (2, 3)))


def _pad(
    x: Tensor,
    pads: _Integers,
    value: Tensor | float | None = None,
    axes: _Integers | None = None,
    mode: str = "constant",
) -> Tensor:
    amounts, padded_axes = _to_list(pads), _to_list(axes) or range(x.ndim)
    pairs = {axis % x.ndim: amounts[index :: len(padded_axes)] for index, axis in enumerate(padded_axes)}
    padding = [amount for axis in reversed(range(x.ndim)) for amount in pairs.get(axis, (0, 0))]
    if mode == "constant":
        return F.pad(x, padding, value=0 if value is None else float(value))
    if x.ndim == 4 and padding[:2] == [0, 0] and any(padding[4:6]):  # channels last
        return F.pad(x.movedim(3, 1), padding[2:6], _PAD_MODES.get(mode, mode)).movedim(1, 3)
    return F.pad(x, padding[:4], _PAD_MODES.get(mode, mode))


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **unused_attributes: Any,
) -> Tensor:
    """Resize the last two axes with the closest mode of `F.interpolate`. Verifying the twin detects a mismatch."""
    target: dict[str, Any] = (
        {"size": _to_list(sizes)[-2:]} if _to_list(sizes) else {"scale_factor": _to_list(scales)[-2:]}
    )
    interpolate: Callable[..., Tensor] = partial(F.interpolate, x, **target)
    if mode == "nearest":
        return interpolate(mode="nearest" if coordinate_transformation_mode == "asymmetric" else "nearest-exact")
    align_corners = coordinate_transformation_mode == "align_corners"
    return interpolate(mode=f"bi{mode}", align_corners=align_corners, antialias=bool(antialias))


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    return F.linear(a, b.T) if b.ndim == 2 else torch.matmul(a, b)


def _apply_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, weight = a.T if transA else a, b if transB else b.T
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(a, weight, c)
    return alpha * F.linear(a, weight) + (0 if c is None else beta * c)


def _apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    **unused_attributes: Any,
) -> Tensor:
    mask = None if mask is None else mask.to(query.device)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=bool(is_causal), scale=scale)


def _apply_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float = 1e-5, **unused_attributes: Any
) -> Tensor:
    return F.batch_norm(x, mean, var, scale, bias, eps=epsilon)


def _apply_layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _apply_lrn(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    return F.local_response_norm(x, size, alpha, beta, bias)


def _reduce_axes(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: _Integers | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if noop_with_empty_axes and not _to_list(axes):
        return x
    return function(x, dim=_to_list(axes) or list(range(x.ndim)), keepdim=bool(keepdims))


def _reshape(x: Tensor, shape: _Integers, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(_to_list(shape))])


def _unsqueeze(x: Tensor, axes: _Integers) -> Tensor:
    new_axes = _to_list(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(new_axes)) for axis in new_axes), x)


def _slice(
    x: Tensor, starts: _Integers, ends: _Integers, axes: _Integers | None = None, steps: _Integers | None = None
) -> Tensor:
    starts = _to_list(starts)
    axes, steps = _to_list(axes) or range(len(starts)), _to_list(steps) or [1] * len(starts)
    for axis, *bounds in zip(axes, starts, _to_list(ends), steps, strict=True):
        size = x.shape[axis]
        start, end, step = slice(*bounds).indices(size)
        if step < 0:  # tensors have no negative strides
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if indices.ndim == 0:
        return x.select(axis, int(indices))
    x, indices = _move_to_common_device(x, indices)
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def _split(x: Tensor, split: _Integers | None = None, *, num_outputs: int, axis: int = 0) -> tuple[Tensor, ...]:
    return torch.split(x, _to_list(split) or math.ceil(x.shape[axis] / num_outputs), axis)


def _fill_shape(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(1) if value is None else value).reshape(()).expand(_to_list(shape))


def _broadcast_along_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return a per-tensor or per-axis quantization `parameter` in a form that broadcasts to `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    return parameter.to(x.device).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _subtract_zero_point(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    x = x if x.is_floating_point() else x.float()
    return x if zero_point is None else x - _broadcast_along_axis(zero_point, x, axis).to(x.dtype)


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    output_dtype: int = 0,
    is_after_last_layer: bool = False,
    **unused: Any,
) -> Tensor:
    """Quantize `x`. A saturated hidden value has no gradient, as it may be a fused ReLU. A saturated score has one."""
    if zero_point is None:
        zero_point = torch.zeros((), dtype=DTYPES[output_dtype or 2])
    limits, scaled = torch.iinfo(zero_point.dtype), x / _broadcast_along_axis(scale, x, axis)
    levels = scaled.detach().round() + _broadcast_along_axis(zero_point, x, axis).to(x.dtype)
    clamped_levels, residual = levels.clamp(limits.min, limits.max), scaled - scaled.detach()
    return clamped_levels + (residual if is_after_last_layer else residual * (levels == clamped_levels))


def _dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = 1, **unused: Any) -> Tensor:
    return _subtract_zero_point(x, zero_point, axis) * _broadcast_along_axis(scale, x, axis)


def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    min_value, max_value = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    scale = torch.where(max_value > min_value, (max_value - min_value) / 255, 1)
    zero_point = (-min_value / scale).round()
    levels = ((x.detach() / scale).round() + zero_point).clamp(0, 255)
    return levels + (x - x.detach()) / scale, scale, zero_point


def _convolve_integers(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    weight = _subtract_zero_point(weight.to(x), weight_zero, 0)
    return _convolve(_subtract_zero_point(x, x_zero, 1), weight, **attributes)


def _multiply_integer_matrices(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _multiply_matrices(_subtract_zero_point(a, a_zero, -2), _subtract_zero_point(b.to(a), b_zero, -1))


# The operators that map each element of their only tensor input to one output element.
ELEMENTWISE_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Cast": lambda x, to, **unused: x.to(DTYPES[to]),
    "Ceil": torch.ceil,
    "Clip": _clip,
    "Cos": torch.cos,
    "Dropout": lambda x, *unused, **unused_attributes: x,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Log": torch.log,
    "Mish": F.mish,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Relu": F.relu,
    "Round": torch.round,
    "Selu": lambda x, **unused_attributes: F.selu(x),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Sqrt": torch.sqrt,
    "Swish": lambda x, alpha=1.0: x * torch.sigmoid(alpha * x),
    "Tanh": torch.tanh,
}
_BINARY_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Pow": torch.pow,
    "Sub": torch.sub,
    "Sum": torch.add,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE_OPERATORS,
    **{name: _make_variadic(function) for name, function in _BINARY_FUNCTIONS.items()},
    "Attention": _apply_attention,
    "AveragePool": partial(_pool, False),
    "BatchNormalization": _apply_batch_norm,
    "CastLike": lambda x, reference, **unused: x.to(reference.dtype),
    "Concat": lambda *tensors, axis: torch.cat(_move_to_common_device(*tensors), axis),
    "Constant": lambda **attributes: torch.as_tensor(*attributes.values()),
    "ConstantOfShape": _fill_shape,
    "Conv": _convolve,
    "ConvInteger": _convolve_integers,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Einsum": lambda *tensors, equation: torch.einsum(equation, *tensors),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _to_list(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": _gather,
    "Gemm": _apply_gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, bias, epsilon),
    "LayerNormalization": _apply_layer_norm,
    "LogSoftmax": partial(_apply_softmax, torch.log_softmax),
    "LRN": _apply_lrn,
    "MatMul": _multiply_matrices,
    "MatMulInteger": _multiply_integer_matrices,
    "MaxPool": partial(_pool, True),
    "Mod": lambda a, b, fmod=0: (torch.fmod if fmod else torch.remainder)(*_move_to_common_device(a, b)),
    "Pad": _pad,
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "QuantizeLinear": _quantize,
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item()),
    "ReduceL2": partial(_reduce_axes, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduce_axes, torch.amax),
    "ReduceMean": partial(_reduce_axes, torch.mean),
    "ReduceMin": partial(_reduce_axes, torch.amin),
    "ReduceSum": partial(_reduce_axes, torch.sum),
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": partial(_apply_softmax, torch.softmax),
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(_to_list(axes) or list(range(x.ndim))),
    "Tile": lambda x, repeats: x.repeat(_to_list(repeats)),
    "Transpose": lambda x, perm=(): x.permute(list(perm or reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Where": lambda *tensors: torch.where(*_move_to_common_device(*tensors)),
}
