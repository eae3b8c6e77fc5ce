"""oneDNN convolution with prepacked weights. `torch.conv2d` reorders the weights in every call."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class PackedConvolution:
    """A convolution through the oneDNN operators that Inductor uses for frozen models.

    Args:
        make_weight: Returns the unpacked weight. It is called for each packing, so only packed weights use memory.
        stride: The stride for both height and width.
        padding: The zero padding on all four sides.
        groups: As in `F.conv2d`.
    """

    def __init__(self, make_weight: Callable[[], Tensor], stride: int, padding: int, groups: int) -> None:
        self._make_weight = make_weight
        dilation = [1, 1]
        self._arguments = ([padding, padding], [stride, stride], dilation, groups)
        # oneDNN selects one of a few layouts by input shape and thread count. A mismatched layout is 50 times slower.
        self._weights_by_call: dict[Hashable, Tensor] = {}
        self._weights_by_layout: dict[bytes, Tensor] = {}

    def __call__(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        key = (inputs.shape, torch.get_num_threads())
        if key not in self._weights_by_call:
            self._weights_by_call[key] = self._pack_weight(inputs.shape)
        output: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
            inputs, self._weights_by_call[key], bias, *self._arguments, "none", [], ""
        )
        return output

    def _pack_weight(self, input_shape: torch.Size) -> Tensor:
        """Return the weight in oneDNN's layout for `input_shape`. Shapes with the same layout share one tensor."""
        weight = torch.ops.mkldnn._reorder_convolution_weight(self._make_weight(), *self._arguments, input_shape)
        layout = torch.ops.mkldnn._get_mkldnn_serialized_md(weight).numpy().tobytes()
        return self._weights_by_layout.setdefault(layout, weight)
