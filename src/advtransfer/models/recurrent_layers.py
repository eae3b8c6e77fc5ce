"""Gradients through recurrent layers. cuDNN differentiates them only in training mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_SCRIPTED_CLASS_NAMES = ("LSTM", "GRU", "RNN")
_EXPORTED_OP_PREFIXES = ("aten.lstm.", "aten.gru.", "aten.rnn_tanh.", "aten.rnn_relu.")


def has_recurrent_layers(module: nn.Module) -> bool:
    """Return whether an eager, scripted or exported `module` contains an LSTM, GRU or Elman layer."""
    return any(_is_recurrent(layer) for layer in module.modules())


def _is_recurrent(layer: nn.Module) -> bool:
    if isinstance(layer, torch.fx.GraphModule):
        return any(str(node.target).startswith(_EXPORTED_OP_PREFIXES) for node in layer.graph.nodes)
    if isinstance(layer, torch.jit.ScriptModule):
        return layer.original_name in _SCRIPTED_CLASS_NAMES
    return isinstance(layer, nn.RNNBase)


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Select PyTorch's own CUDA kernels. Unlike `cudnn.flags`, this leaves the other cuDNN settings as they are."""
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
