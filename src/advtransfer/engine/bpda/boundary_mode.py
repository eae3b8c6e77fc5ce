"""A torch function mode that finds the boundaries between a network and its pre- and postprocessing."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from advtransfer.engine.bpda.op_calls import OpCall
from advtransfer.engine.bpda.quantized_ops import is_quantized_op
from advtransfer.engine.tracing.profiling import WEIGHTED_OPS, find_tensors

_LAYER_OPS = (*WEIGHTED_OPS, "conv1d", "matmul", "mm", "addmm", "einsum")
# Directly after the last layer, these belong to the network: a bias, a normalization, or a selection of classes.
_WEIGHTED_HEAD_OPS = ("add", "batch_norm", "native_batch_norm_legit_no_training", "layer_norm")
_SELECTION_OPS = ("getitem", "index", "index_select")


@dataclass(frozen=True)
class _Lineage:
    """How a tensor depends on the input.

    Attributes:
        is_after_layer: Whether a weighted layer lies between them.
        heads: Copies of the class scores that the last weighted layers before the tensor gave.
        is_head: Whether the tensor is itself such scores.
    """

    is_after_layer: bool
    heads: tuple[Tensor, ...] = ()
    is_head: bool = False


class BoundaryMode(TorchFunctionMode):
    """Finds the inputs of the first weighted layers, and the class scores that the last ones give.

    A weighted layer is a convolution or a matrix product with parameters. An ensemble has several first and last ones.

    Args:
        inputs: The (N, C, H, W) input of one forward pass.
        head_widths: The numbers of columns that the class scores can have.
        replace_layer_input: Maps the index of a first layer, in execution order, and its input to the input to use.
    """

    def __init__(
        self, inputs: Tensor, head_widths: Collection[int], replace_layer_input: Callable[[int, Tensor], Tensor]
    ) -> None:
        super().__init__()
        self._batch_size = len(inputs)
        self._head_widths = head_widths
        self._replace_layer_input = replace_layer_input
        self._first_layer_count = 0
        self._lineages = WeakIdKeyDictionary({inputs: _Lineage(is_after_layer=False)})
        self._derived_weights = WeakIdKeyDictionary()
        self._last_heads: tuple[Tensor, ...] = ()

    def find_heads(self, scores: Tensor) -> list[Tensor]:
        """Return the (N, K) outputs of the last weighted layers from which the module's `scores` were computed."""
        heads = self._lineages.get(scores, _Lineage(True)).heads or self._last_heads
        width = max((head.shape[1] for head in heads), default=0)
        return [head for head in heads if head.shape[1] == width]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = OpCall(func, tuple(args), kwargs or {})
        tensors = call.list_tensors()
        operands = [tensor for tensor in tensors if not self._is_weight(tensor)]
        lineages = [self._lineages[tensor] for tensor in operands if tensor in self._lineages]
        has_weights = len(operands) < len(tensors)
        is_layer = has_weights and call.name in _LAYER_OPS
        is_layer |= is_quantized_op(call) and call.name.startswith(("conv", "linear"))
        is_layer &= bool(operands)
        if is_layer and self._is_first_layer(lineages):
            layer_input = self._replace_layer_input(self._first_layer_count, operands[0])
            call = call.map_tensors(lambda tensor: layer_input if tensor is operands[0] else tensor)
            self._first_layer_count += 1
        result = call.run()
        for output in call.args[:1] if call.is_in_place else find_tensors(result):
            if is_layer:
                self._lineages[output] = self._find_head(output) or _Lineage(is_after_layer=True)
            elif lineages:
                self._lineages[output] = self._derive_lineage(call, output, lineages, has_weights)
            elif has_weights and not operands:
                self._derived_weights[output] = True
        return result

    def _is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._derived_weights

    def _is_first_layer(self, lineages: list[_Lineage]) -> bool:
        """An input without a lineage came from NumPy, so only the execution order tells its position."""
        return not any(lineage.is_after_layer for lineage in lineages) if lineages else self._first_layer_count == 0

    def _derive_lineage(self, call: OpCall, output: Tensor, lineages: list[_Lineage], has_weights: bool) -> _Lineage:
        is_after_layer = any(lineage.is_after_layer for lineage in lineages)
        heads = tuple({id(head): head for lineage in lineages for head in lineage.heads}.values())
        is_head_op = call.name in _SELECTION_OPS or (has_weights and call.name in _WEIGHTED_HEAD_OPS)
        extends_head = is_head_op and len(lineages) == 1 and lineages[0].is_head
        head = self._find_head(output) if is_after_layer and (extends_head or not heads) else None
        return head or _Lineage(is_after_layer, heads)

    def _find_head(self, output: Tensor) -> _Lineage | None:
        """Return the lineage of `output` as class scores, or None if it has another shape or dtype."""
        with DisableTorchFunction():
            shape = output.shape
            is_matrix = len(shape) > 1 and shape[0] == self._batch_size and shape[:2].numel() == shape.numel()
            if not (is_matrix and shape[1] in self._head_widths and torch.is_floating_point(output)):
                return None
        # Copied, since the postprocessing may work in place.
        self._last_heads = (output.clone().flatten(1),)
        return _Lineage(True, self._last_heads, is_head=True)
