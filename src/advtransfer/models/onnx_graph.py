"""Loading of ONNX graphs, including their external data files."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advtransfer.core.errors import InputError, import_extra
from advtransfer.models.exported import ExportedModule, parse_input_shape, wrap_exported_module
from advtransfer.models.model import Model

# Any other input type gets float32.
_INPUT_DTYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64}


def load_onnx_graph(path: Path) -> Model:
    """Load the graph at `path` as a model that runs on the CPU and has no gradients."""
    content = path.read_bytes()
    return wrap_exported_module(OnnxModule(content, _read_external_data(content, path.parent)), has_gradients=False)


class OnnxModule(ExportedModule):
    """A graph that ONNX Runtime runs. It returns a list of the outputs, or a dict if one is named "logits"."""

    def __init__(self, content: bytes, external_data: Mapping[str, bytes]) -> None:
        super().__init__(content)
        self.external_data = external_data
        onnxruntime = import_extra("onnxruntime", "onnx")
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        graph_source = self._write_snapshot() if external_data else content
        self.session = onnxruntime.InferenceSession(graph_source, options, providers=["CPUExecutionProvider"])
        shape = parse_input_shape([graph_input.shape for graph_input in self.session.get_inputs()])
        self.is_channels_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        self.input_shape = (shape[0], shape[3], shape[1], shape[2]) if self.is_channels_last else shape
        self.batch_size_range = (shape[0] or 1, shape[0])

    def forward(self, images: Tensor) -> Any:
        graph_input = self.session.get_inputs()[0]
        pixels = (images.permute(0, 2, 3, 1) if self.is_channels_last else images).detach().cpu().numpy()
        dtype = _INPUT_DTYPES.get(graph_input.type, np.float32)
        outputs = self.session.run(None, {graph_input.name: np.ascontiguousarray(pixels, dtype)})
        output_names = [graph_output.name for graph_output in self.session.get_outputs()]
        outputs = [
            torch.from_numpy(item).to(images.device) if isinstance(item, np.ndarray) else item for item in outputs
        ]
        return dict(zip(output_names, outputs, strict=True)) if "logits" in output_names else outputs

    def get_extra_state(self) -> Tensor:
        """Return the files' bytes, so that the state dict, and with it the model's digest, covers the weights."""
        return torch.frombuffer(bytearray().join([self.content, *self.external_data.values()]), dtype=torch.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content, self.external_data)

    def _write_snapshot(self) -> Path:
        """Write the graph and its external data to a directory that lives as long as this module.

        Given only bytes, ONNX Runtime would read external data from the working directory.
        """
        directory = Path(tempfile.mkdtemp(prefix="advtransfer-"))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        graph_name = f"{directory.name}.onnx"
        for name, content in {graph_name: self.content, **self.external_data}.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        return directory / graph_name


def _read_external_data(content: bytes, directory: Path) -> dict[str, bytes]:
    """Return the weight files that the ONNX graph `content` refers to, by their path relative to `directory`."""
    graph = import_extra("onnx", "onnx").load_from_string(content)
    files = {}
    for location in sorted(set(_find_data_locations(graph))):
        if Path(location).anchor or ".." in Path(location).parts:
            raise InputError(f"External data file '{location}' is outside the graph's directory. Export it again.")
        if not (directory / location).is_file():
            raise InputError(f"External data file not found: {directory / location}. Copy it along with the graph.")
        files[location] = (directory / location).read_bytes()
    return files


def _find_data_locations(message: Any) -> Iterator[str]:
    """Yield the file name of each external tensor in a protobuf `message`, including subgraphs and attributes."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in value if isinstance(value, Sequence) else [value]:
                yield from _find_data_locations(child)
