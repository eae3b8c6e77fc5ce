"""A wrapper that runs a user's module with a repaired backward pass."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from advtransfer.engine.bpda.boundary_mode import BoundaryMode
from advtransfer.engine.bpda.input_slopes import apply_input_slopes
from advtransfer.engine.bpda.repair_mode import RepairMode, use_private_ops
from advtransfer.models.outputs import extract_output_tensor, select_output_item


@dataclass
class ForwardTrace:
    """What one call of a `BpdaModule` found.

    Attributes:
        inputs: The module's input.
        layer_inputs: The input of each first weighted layer.
        causes: A description of each kind of op that was repaired.
        has_head: Whether the last weighted layer gave class scores.
    """

    inputs: Tensor
    layer_inputs: list[Tensor] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    has_head: bool = False


class BpdaModule(nn.Module):
    """Returns the class scores of `module`, and repairs the gradient of each of its ops.

    Args:
        module: The user's module, which is not modified.
        logits_key: The index or key of the class scores in the output of `module`.
        input_slopes: For each first weighted layer, the slopes that replace the backward pass before it, or None.
        head_widths: If not empty, the output of the last weighted layer replaces the class scores, provided that it
            has one of these numbers of columns.

    Attributes:
        traces: If it is a list, each call appends to it.
    """

    def __init__(
        self,
        module: nn.Module,
        logits_key: int | str | None,
        input_slopes: Sequence[Tensor | None] = (),
        head_widths: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self.logits_key = logits_key
        self.input_slopes = tuple(input_slopes)
        self.head_widths = tuple(head_widths)
        self.traces: list[ForwardTrace] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if not (inputs.requires_grad and torch.is_grad_enabled()):
            boundary_mode = BoundaryMode(inputs, self.head_widths, lambda index, layer_input: layer_input)
            scores, heads = self._run_module(inputs, boundary_mode if self.head_widths else None)
            return _average_heads(heads) if heads else scores

        trace, module_inputs = ForwardTrace(inputs), inputs.clone()
        repair_mode = RepairMode(module_inputs, self.module.buffers())

        def replace_layer_input(index: int, layer_input: Tensor) -> Tensor:
            with use_private_ops():
                if self.traces is not None:
                    activation = repair_mode.proxies.convert_to_float(repair_mode.resolve_tensor(layer_input))
                    trace.layer_inputs.append(activation.clone())
                slopes = self.input_slopes[index] if index < len(self.input_slopes) else None
                proxy = None if slopes is None else apply_input_slopes(slopes, inputs, layer_input)
                return layer_input if proxy is None else repair_mode.override_gradient(layer_input, proxy)

        needs_boundaries = self.input_slopes or self.head_widths
        boundary_mode = BoundaryMode(module_inputs, self.head_widths, replace_layer_input)
        with saved_tensors_hooks(_copy_saved_tensor, lambda tensor: tensor), repair_mode:
            scores, heads = self._run_module(module_inputs, boundary_mode if needs_boundaries else None)
        with use_private_ops():
            scores, *heads = map(repair_mode.resolve_tensor, [scores, *heads])
        if self.traces is not None:
            trace.causes, trace.has_head = list(repair_mode.causes), bool(heads)
            self.traces.append(trace)
        return _average_heads(heads) if heads else scores

    def _run_module(self, inputs: Tensor, boundary_mode: BoundaryMode | None) -> tuple[Tensor, list[Tensor]]:
        """Return the class scores of `module`, and the outputs of its last weighted layers."""
        with boundary_mode or nullcontext():
            output = self.module(inputs)
        scores = extract_output_tensor(
            output if self.logits_key is None else select_output_item(output, self.logits_key)
        )
        return scores, boundary_mode.find_heads(scores) if boundary_mode else []


def _average_heads(heads: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(heads)).mean(0)


def _copy_saved_tensor(tensor: Tensor) -> Tensor:
    """Copy a tensor for the backward pass, since code that expects no graph may overwrite it."""
    with use_private_ops():
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
