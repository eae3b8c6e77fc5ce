"""Differentiable proxies for the floating-point ops whose own gradient is zero or misleading."""

from collections.abc import Callable

from torch import Tensor

from advtransfer.engine.bpda.gradient_bridges import compute_soft_sign
from advtransfer.engine.bpda.op_calls import OpCall

type ProxyRule = Callable[[OpCall], Tensor]

_ROUNDING_OPS = ("round", "floor", "ceil", "trunc", "fix")
_SAMPLING_OPS = ("normal", "poisson", "bernoulli")
_FLOOR_DIVISION_OPS = ("floor_divide", "floordiv")
_SAWTOOTH_OPS = ("remainder", "fmod", "mod", "frac")
_SIGN_OPS = ("sign", "sgn")
_CLAMP_OPS = ("clamp", "clip", "hardtanh")
_ROOT_AND_LOGARITHM_OPS = ("sqrt", "rsqrt", "log", "log2", "log10")
_COMPARISON_OPS = ("gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal")
# A sine whose argument has a larger standard deviation, in radians, oscillates several times over the data's range.
_MAX_PHASE_DEVIATION = 10.0
# A sigmoid or tanh acts as a step function if this fraction of its nonzero arguments has a larger magnitude.
_SATURATED_MAGNITUDE = 5.0
_MIN_SATURATED_FRACTION = 0.6
# A clamp acts as one if this many times more values lie above its range than inside it.
_MIN_CLAMPED_RATIO = 3


def find_proxy_rule(call: OpCall) -> ProxyRule | None:
    """Return the function that computes a proxy for the result of `call`, or None if the op's gradient is usable."""
    name = call.name
    if name in _ROUNDING_OPS or name in _SAMPLING_OPS or "fake_quant" in name:
        return _get_input
    if name in _FLOOR_DIVISION_OPS or call.kwargs.get("rounding_mode"):
        return lambda call: _get_input(call) / _get_other_operand(call)
    if name in _SAWTOOTH_OPS or (name in ("sin", "cos") and _is_high_frequency(_get_input(call))):
        return lambda call: _get_input(call) * 0
    if name in _SIGN_OPS or (name == "tanh" and _is_saturated(_get_input(call))):
        return lambda call: compute_soft_sign(_get_input(call))
    if name == "heaviside" or (name == "sigmoid" and _is_saturated(_get_input(call))):
        return lambda call: compute_soft_sign(_get_input(call)) / 2
    if name in _COMPARISON_OPS:
        scale = 0.5 if name.startswith("g") else -0.5
        return lambda call: compute_soft_sign(_get_input(call) - _get_other_operand(call)) * scale
    if name in _CLAMP_OPS and (bounds := _find_saturated_bounds(call)):
        lower, upper = bounds
        return lambda call: compute_soft_sign(_get_input(call) - (lower + upper) / 2) * ((upper - lower) / 2)
    return _run_with_finite_gradient if _is_singular(call) else None


def _get_input(call: OpCall) -> Tensor:
    return call.list_tensors()[0]


def _get_other_operand(call: OpCall) -> Tensor | float:
    return call.args[1] if len(call.args) > 1 else call.kwargs["other"]  # type: ignore[no-any-return]


def _run_with_finite_gradient(call: OpCall) -> Tensor:
    """Run `call` so that zeros replace the NaN and infinite elements of its arguments' gradients."""

    def guard_gradient(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return tensor

    return call.map_tensors(guard_gradient).run()  # type: ignore[no-any-return]


def _is_singular(call: OpCall) -> bool:
    """Return whether `call` has a non-finite derivative at some element, which spreads even from an unused branch."""
    operand = call.args[1] if len(call.args) > 1 else None
    if call.name in _ROOT_AND_LOGARITHM_OPS or (call.name == "pow" and isinstance(operand, float) and operand % 1):
        return bool((_get_input(call) <= 0).any())
    return call.name in ("div", "truediv") and isinstance(operand, Tensor) and not operand.all()


def _find_saturated_bounds(call: OpCall) -> tuple[float, float] | None:
    """Return the constant bounds of a clamp that acts as a step function on a feature map, or else None."""
    values = _get_input(call)
    bounds = [value for value in (*call.args, *call.kwargs.values()) if type(value) in (int, float)]
    if len(bounds) != 2 or not _is_feature_map(values):
        return None
    lower, upper = sorted(bounds)
    inside_count = ((values > lower) & (values < upper)).sum()
    return (lower, upper) if (values > upper).sum() > _MIN_CLAMPED_RATIO * inside_count else None


def _is_feature_map(values: Tensor) -> bool:
    """Return False for class scores and channel gates, which saturate in ordinary networks."""
    return values.is_floating_point() and values.shape[:2].numel() < values.numel()


def _is_high_frequency(phases: Tensor) -> bool:
    return phases.numel() > 1 and bool(phases.detach().float().std() > _MAX_PHASE_DEVIATION)


def _is_saturated(values: Tensor) -> bool:
    if not _is_feature_map(values):
        return False
    saturated_count = (values.detach().abs() > _SATURATED_MAGNITUDE).sum()
    return bool(saturated_count > _MIN_SATURATED_FRACTION * values.count_nonzero())
