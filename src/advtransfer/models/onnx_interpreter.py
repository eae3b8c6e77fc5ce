"""`OnnxInterpreter`: an ONNX graph as a PyTorch module."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from advtransfer.core.errors import InputError, format_names, get_first_line, import_extra
from advtransfer.models.onnx_graph import OnnxModule
from advtransfer.models.onnx_operators import ELEMENTWISE_OPERATORS, OPERATORS

_SOFTMAX_OPERATORS = ("Softmax", "LogSoftmax")
# From this opset on, a softmax applies to one axis, which is the last by default.
_SINGLE_AXIS_SOFTMAX_OPSET = 13
_LAYER_OPERATORS = ("Conv", "Gemm", "MatMul")
_STANDARD_DOMAINS = ("", "ai.onnx")
# ONNX Runtime's quantizer may emit these in its own domain, with the standard meaning.
_QUANTIZATION_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


class Node(NamedTuple):
    operator: str
    # An omitted optional input has the name "".
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class OnnxInterpreter(nn.Module):
    """Computes the output `output_name` of the graph of `source` for an (N, C, H, W) batch.

    Float weights are parameters. Scalars, shapes and indices stay on the CPU, so reading them never synchronizes a GPU.

    Attributes:
        nodes: The nodes that depend on the input, in execution order. The others are evaluated once.
        activation_names: The values that depend on the pixels, and not only on the input's shape.
        fixed_batch_size: The batch size that the graph was exported with, or None if it is dynamic.
        uses_vmap: For a fixed batch size, whether to map the graph over groups of that many images. Otherwise each
            Reshape gets the actual batch size, which is faster, but only valid for some graphs.

    Raises:
        InputError: If the output depends on an unsupported operator.
    """

    def __init__(self, source: OnnxModule, output_name: str) -> None:
        super().__init__()
        self.input_name, self.output_name = source.session.get_inputs()[0].name, output_name
        self.is_channels_last = source.is_channels_last
        self.fixed_batch_size = source.batch_size_range[1]
        self.uses_vmap = False
        self.nodes, constants = _fold_constants(*_read_graph(source, output_name))
        weights = {name: value for name, value in constants.items() if value.is_floating_point() and value.ndim > 0}
        self.weight_names = list(weights)
        self.weights = nn.ParameterList(
            nn.Parameter(weight.float().contiguous(), requires_grad=False) for weight in weights.values()
        )
        self.cpu_constants = {name: value for name, value in constants.items() if name not in weights}
        self.activation_names = {self.input_name}
        for node in self.nodes:
            if node.operator != "Shape" and not self.activation_names.isdisjoint(node.inputs):
                self.activation_names.update(filter(None, node.outputs))
        # For each value, the index of the last node that reads it.
        self.last_uses = {name: index for index, node in enumerate(self.nodes) for name in node.inputs}

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self.is_channels_last else images
        if not (self.uses_vmap and self.fixed_batch_size):
            return self._run_nodes(images)
        image_count = len(images)
        if padding_count := -image_count % self.fixed_batch_size:
            images = torch.cat([images, images[:1].expand(padding_count, -1, -1, -1)])
        return self._run_nodes(images.unflatten(0, (-1, self.fixed_batch_size))).reshape(len(images), -1)[:image_count]

    def _run_nodes(self, images: Tensor) -> Tensor:
        values = {self.input_name: images, **self.cpu_constants}
        values.update(zip(self.weight_names, self.weights, strict=True))
        for index, node in enumerate(self.nodes):
            inputs: list[Any] = [values[name] if name else None for name in node.inputs]
            if node.outputs[0] in self.activation_names:
                outputs = self._compute_activations(
                    node, [_match_float_type(value, images) for value in inputs], len(images)
                )
            elif self.uses_vmap and node.inputs[0] in self.activation_names:  # the shape of one group
                outputs = _run_node(node, inputs[0][0])
            else:
                outputs = _run_node(node, *inputs)
            values.update(zip(node.outputs, outputs, strict=False))
            for name in node.inputs:
                if self.last_uses[name] == index:
                    values.pop(name, None)
        return values[self.output_name]

    def _compute_activations(self, node: Node, inputs: list[Any], batch_size: int) -> tuple[Tensor, ...]:
        if self.uses_vmap:
            return _run_mapped_node(node, inputs, [name in self.activation_names for name in node.inputs])
        if node.operator == "Reshape" and inputs[1][:1].tolist() == [self.fixed_batch_size]:
            inputs[1] = [batch_size, *inputs[1][1:].tolist()]
        return _run_node(node, *inputs)


def _run_node(node: Node, *inputs: Any) -> tuple[Tensor, ...]:
    try:
        outputs = OPERATORS[node.operator](*inputs, **node.attributes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # Not an InputError, so that the engine can fall back to another variant.
        raise RuntimeError(f"operator {node.operator} ({node.outputs[0]}) failed: {get_first_line(error)}") from error
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _run_mapped_node(node: Node, inputs: Sequence[Any], is_mapped: Sequence[bool]) -> tuple[Tensor, ...]:
    """Run `node` for each group. Activations run outside `vmap`, so that they can be traced and hooked."""
    if node.operator in _SOFTMAX_OPERATORS:
        axis = node.attributes["axis"]
        return _run_node(node._replace(attributes=node.attributes | {"axis": axis + (axis >= 0)}), *inputs)
    if node.operator in ELEMENTWISE_OPERATORS and not any(is_mapped[1:]):
        return _run_node(node, *inputs)
    in_dims = tuple(0 if has_group_axis else None for has_group_axis in is_mapped)
    outputs: tuple[Tensor, ...] = torch.vmap(partial(_run_node, node), in_dims)(*inputs)
    return outputs


def _match_float_type(value: Tensor | None, images: Tensor) -> Tensor | None:
    """Return a float tensor other than a scalar in the dtype and on the device of `images`."""
    if value is None or value.ndim == 0 or not value.is_floating_point():
        return value
    return value if (value.dtype, value.device) == (images.dtype, images.device) else value.to(images)


def _read_graph(source: OnnxModule, output_name: str) -> tuple[list[Node], dict[str, Tensor]]:
    """Return the nodes and the initializers that `output_name` depends on."""
    onnx = import_extra("onnx", "onnx")
    model = import_extra("onnx.inliner", "onnx").inline_local_functions(onnx.load_from_string(source.content))
    opset = max(entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS)
    required_names, nodes = {output_name}, []
    for message in reversed(model.graph.node):
        if not required_names.isdisjoint(message.output):
            required_names.update(filter(None, message.input))
            nodes.append(_parse_node(message, opset, source.external_data))
    for node in takewhile(lambda node: node.operator not in _LAYER_OPERATORS, nodes):
        if node.operator == "QuantizeLinear":
            node.attributes["is_after_last_layer"] = True
    if unsupported_operators := sorted({node.operator for node in nodes} - OPERATORS.keys()):
        raise InputError(f"the graph has the unsupported operator {format_names(unsupported_operators)}")
    initializers = (tensor for tensor in model.graph.initializer if tensor.name in required_names)
    return nodes[::-1], {tensor.name: _parse_tensor(tensor, source.external_data) for tensor in initializers}


def _parse_node(message: Any, opset: int, external_data: Mapping[str, bytes]) -> Node:
    onnx = import_extra("onnx", "onnx")
    is_standard = message.domain in _STANDARD_DOMAINS or message.op_type in _QUANTIZATION_OPERATORS
    operator = message.op_type if is_standard else f"{message.domain}.{message.op_type}"
    attributes: dict[str, Any] = {}
    if operator in _SOFTMAX_OPERATORS:
        attributes = {"axis": -1} if opset >= _SINGLE_AXIS_SOFTMAX_OPSET else {"axis": 1, "flattens": True}
    elif operator == "Split":
        attributes = {"num_outputs": len(message.output)}
    for attribute in message.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            value = _parse_tensor(value, external_data)
        attributes[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return Node(operator, tuple(message.input), tuple(message.output), attributes)


def _parse_tensor(message: Any, external_data: Mapping[str, bytes]) -> Tensor:
    if message.data_location == message.EXTERNAL:
        entries = {entry.key: entry.value for entry in message.external_data}
        content, offset = external_data[entries["location"]], int(entries.get("offset", 0))
        message.raw_data = content[offset : offset + int(entries.get("length", len(content)))]
        message.data_location = message.DEFAULT
    values = import_extra("onnx", "onnx").numpy_helper.to_array(message)
    try:
        return torch.from_numpy(np.array(values))
    except TypeError:
        raise InputError(f"the tensor '{message.name}' has the unsupported type {values.dtype}") from None


def _fold_constants(nodes: Sequence[Node], initializers: dict[str, Tensor]) -> tuple[list[Node], dict[str, Tensor]]:
    """Evaluate the nodes with constant inputs. Return the other nodes, and the constants that they read."""
    constants, remaining_nodes = dict(initializers), []
    for node in nodes:
        if all(name in constants for name in node.inputs if name):
            constants.update(zip(node.outputs, _run_node(node, *map(constants.get, node.inputs)), strict=False))
        else:
            remaining_nodes.append(node)
    used_names = {name for node in remaining_nodes for name in node.inputs}
    return remaining_nodes, {name: value for name, value in constants.items() if name in used_names}
