"""The base class for model files that contain their computation graph: `torch.export` programs and ONNX graphs."""

from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from advtransfer.core.errors import InputError
from advtransfer.models.model import Model


class ExportedModule(nn.Module):
    """An exported graph.

    Attributes:
        content: The content of the exported file. Pickling stores it instead of the loaded graph.
        input_shape: (N, C, H, W), with None for each dynamic dimension.
        batch_size_range: The smallest and largest batch that the graph accepts, with None for no limit.
    """

    input_shape: Sequence[int | None]
    batch_size_range: tuple[int, int | None]

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.content = content

    def train(self, mode: bool = True) -> Self:
        return self  # the export fixed the mode

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content,)


def wrap_exported_module(module: ExportedModule, has_gradients: bool) -> Model:
    """Return a `Model` with the channel count and input size of `module`, where those are static."""
    _, channel_count, height, width = module.input_shape
    size = (height, width) if height and width else None
    return Model(module, channels=channel_count, size=size, gradients=has_gradients)


def parse_input_shape(input_shapes: Sequence[Sequence[Any]]) -> tuple[int | None, ...]:
    """Return the shape of a graph's single 4-dimensional input, with None for each dynamic dimension."""
    if len(input_shapes) != 1 or len(input_shapes[0]) != 4:
        raise InputError(f"The graph has input shapes {input_shapes}. Export it with one input, a batch of images.")
    return tuple(size if isinstance(size, int) and size > 0 else None for size in input_shapes[0])
