"""Recovery of the gradient that a saturated softmax or sigmoid loses.

In float32, the probabilities of a confident model round to 0 and 1, and their gradient vanishes. The operations from
the last softmax or sigmoid to the output are therefore recorded, and replayed in float64 on unsaturated inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from advtransfer.core.tensors import convert_to_float64
from advtransfer.models.outputs import get_op_name

_ACTIVATION_OPS = ("softmax", "sigmoid", "exp")
# These consume hidden activations, such as attention weights, and never class probabilities.
_HIDDEN_LAYER_OPS = ("conv2d", "convolution", "batch_norm", "layer_norm")
# The replay skips casts, and the clamps and small constants that guard a logarithm.
_SKIPPED_OPS = ("to", "to_copy", "type", "type_as", "float", "half", "bfloat16", "clamp", "clamp_min", "clip")
_MAX_GUARD_CONSTANT = 1e-4
# The logit magnitudes up to which float64 represents p and 1 - p accurately.
_MAX_LOGIT = 300.0
_MAX_COMPLEMENT_LOGIT = 20.0
# Covers the rounding errors of bfloat16.
_REPLAY_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class ProbabilityTrace:
    """The computation of one tensor from the nearest activations before it.

    Attributes:
        replay: Maps a maximum logit magnitude to the tensor in float64.
        op_names: The names of the operations, including the activations.
        has_other_inputs: Whether the tensor also depends on weights or features that bypass the activations.
        activation_input: The argument of the softmax or sigmoid, if the tensor is its direct result.
    """

    replay: Callable[[float], Tensor]
    op_names: frozenset[str]
    has_other_inputs: bool
    activation_input: Tensor | None = None

    def recover_logits(self, scores: Tensor, default_logits: Tensor) -> Tensor:
        """Return (N, K) logits for the traced `scores`, with `default_logits` where the replay does not match."""
        is_logarithm = "log" in self.op_names
        is_binary = scores.shape[1] == 1
        needs_complement = is_binary or not self.op_names.isdisjoint(("sigmoid", "sub", "rsub"))
        replayed = self.replay(_MAX_COMPLEMENT_LOGIT if needs_complement else _MAX_LOGIT).reshape(scores.shape)
        probabilities, expected = (replayed.exp(), scores.exp()) if is_logarithm else (replayed, scores)
        is_valid = torch.isclose(probabilities, convert_to_float64(expected), _REPLAY_TOLERANCE, _REPLAY_TOLERANCE)
        is_valid = (is_valid & (probabilities > 0)).all(1, keepdim=True)
        logits = probabilities.where(is_valid, 1.0).log()
        if is_binary or "softmax" not in self.op_names:
            # Independent probabilities, unlike a distribution over the classes, correspond to log-odds.
            is_independent = ((probabilities.sum(1, keepdim=True) - 1).abs() > 1e-12) | is_binary
            is_independent &= (probabilities < 1).all(1, keepdim=True) & ("sigmoid" in self.op_names or is_binary)
            logits = logits - (1 - probabilities.where(is_independent, 0.0)).log()
        return logits.to(default_logits).where(is_valid.to(scores.device), default_logits)


class ProbabilityRecorder(TorchFunctionMode):
    """Records a `ProbabilityTrace` for each tensor that is computed from a softmax, sigmoid or exponential."""

    def __init__(self) -> None:
        super().__init__()
        # By tensor id. Holding the tensor prevents reuse of its id.
        self._traces: dict[int, tuple[Tensor, ProbabilityTrace]] = {}

    def get_trace(self, value: Any) -> ProbabilityTrace | None:
        return self._traces[id(value)][1] if id(value) in self._traces else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = get_op_name(func)
        if name in _ACTIVATION_OPS:
            inputs = args[0] if args else kwargs["input"]
            inputs = inputs.clone() if _is_in_place(func) else inputs
            result = func(*args, **kwargs)
            dimension = args[1] if len(args) > 1 else kwargs.get("dim")
            self._traces[id(result)] = result, _trace_activation(name, inputs, dimension)
            return result
        if name in _HIDDEN_LAYER_OPS or not self._traces or not any(map(self.get_trace, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        return self._record_call(func, args, kwargs)

    def _record_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, is_in_place = get_op_name(func), _is_in_place(func)
        operands, keyword_operands = tree_map(lambda value: self.get_trace(value) or value, (list(args), kwargs))
        leaves = tree_leaves((operands, keyword_operands))
        traces = [leaf for leaf in leaves if isinstance(leaf, ProbabilityTrace)]
        op_names = frozenset([name]).union(*(trace.op_names for trace in traces))
        has_other_inputs = any(trace.has_other_inputs for trace in traces) or any(
            isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() > 1 for leaf in leaves
        )
        if is_in_place and isinstance(operands[0], Tensor):
            operands[0] = operands[0].clone()
        adds_guard = name == "add" and any(
            isinstance(leaf, float) and 0 < leaf <= _MAX_GUARD_CONSTANT for leaf in leaves
        )

        @cache
        def replay_call(max_logit: float) -> list[Any]:
            values, keyword_values = tree_map(
                lambda value: _replay_operand(value, max_logit), (operands, keyword_operands)
            )
            if values and (name in _SKIPPED_OPS or adds_guard):
                return list(values[:1])
            if is_in_place:
                values[0] = values[0].clone()
            output = func(*values, **keyword_values)
            return values[:1] if is_in_place else tree_leaves(output)

        def make_trace(index: int) -> ProbabilityTrace:
            return ProbabilityTrace(lambda max_logit: replay_call(max_logit)[index], op_names, has_other_inputs)

        result = func(*args, **kwargs)
        for index, output in enumerate(args[:1] if is_in_place else tree_leaves(result)):
            is_unchanged = not is_in_place and bool(args) and output is args[0]
            if isinstance(output, Tensor) and output.is_floating_point() and not is_unchanged:
                self._traces[id(output)] = output, make_trace(index)
        return result


def _trace_activation(name: str, inputs: Tensor, dimension: int | None) -> ProbabilityTrace:
    if dimension is None:  # the implicit dimension of F.softmax
        dimension = 0 if inputs.ndim in (0, 1, 3) else 1

    def replay(max_logit: float) -> Tensor:
        logits = convert_to_float64(inputs)
        if name == "softmax":
            return _compress_logits(logits - logits.detach().amax(dimension, True), max_logit).softmax(dimension)
        logits = _compress_logits(logits, max_logit)
        return logits.sigmoid() if name == "sigmoid" else logits.exp()

    is_exponential = name == "exp"
    return ProbabilityTrace(replay, frozenset([name]), is_exponential, None if is_exponential else inputs)


def _compress_logits(logits: Tensor, max_logit: float) -> Tensor:
    """Compress magnitudes above `max_logit` logarithmically, which keeps their order. The gradient is the identity."""
    excess = (logits.detach().abs() - max_logit).clamp_min(0).nan_to_num(posinf=0)
    return logits - logits.detach().sign() * (excess - excess.log1p())


def _replay_operand(value: Any, max_logit: float) -> Any:
    if isinstance(value, ProbabilityTrace):
        return value.replay(max_logit)
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return convert_to_float64(value) if isinstance(value, Tensor) else value


def _is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
