"""Loading of `torch.export` programs from `.pt2` files."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass

from advtransfer.core.errors import InputError
from advtransfer.models.exported import ExportedModule, parse_input_shape, wrap_exported_module
from advtransfer.models.model import Model


def load_exported_program(path: Path) -> Model:
    """Load the program at `path` as a differentiable model."""
    return wrap_exported_module(_ProgramModule(path.read_bytes()), has_gradients=True)


class _ProgramModule(ExportedModule):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        program = torch.export.load(io.BytesIO(content))
        if any(map(_is_in_training_mode, program.graph.nodes)):
            raise InputError("The program was exported in training mode. Call model.eval(), then export it again.")
        input_names = program.graph_signature.user_inputs
        input_nodes = [node for node in program.graph.nodes if node.name in input_names]
        self.input_shape = parse_input_shape([node.meta["val"].shape for node in input_nodes])
        batch_size = input_nodes[0].meta["val"].shape[0]
        if isinstance(batch_size, int):
            self.batch_size_range = (batch_size, batch_size)
        else:
            bounds = program.range_constraints[batch_size.node.expr]
            # A lower bound of 2 is an artifact of tracing, and is not enforced.
            min_size = int(bounds.lower) if bounds.lower > 2 else 1
            self.batch_size_range = (min_size, int(bounds.upper) if bounds.upper.is_Integer else None)
        self._device = input_nodes[0].meta["val"].device
        self.network = program.module()

    def forward(self, images: Tensor) -> Any:
        if images.device != self._device:
            self._move_graph(images.device)
        return self.network(images)

    def _move_graph(self, device: torch.device) -> None:
        """Rebuild the graph for `device`, since `Module.to` does not change its constants and device arguments."""
        with torch.inference_mode(False), torch._C.DisableTorchFunction():
            network = move_to_device_pass(torch.export.load(io.BytesIO(self.content)), device).module()
            network.load_state_dict(self.network.state_dict(keep_vars=True), assign=True)
        self.network, self._device = network, device


def _is_in_training_mode(node: torch.fx.Node) -> bool:
    """Return whether `node` is a batch norm or dropout whose training flag changes its output."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return False
    arguments = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
    # A batch norm without running statistics uses batch statistics in both modes, and dropout with p=0 is a no-op.
    depends_on_mode = arguments.get("running_mean") is not None or bool(arguments.get("p"))
    return depends_on_mode and bool(arguments.get("training") or arguments.get("train"))
