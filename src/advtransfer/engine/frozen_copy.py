"""Frozen copies of a model, which the engine can convert without modifying the caller's model."""

import copy
from typing import Any

from torch import nn

from advtransfer.models.model import Model


def make_frozen_copy(model: Model) -> Model:
    """Return a copy of `model` in eval mode whose parameters require no gradient.

    Plain convolution and linear layers never write to their weights, so the copy shares those tensors' memory with
    `model` until they are converted or replaced. Callers must not modify them in place.
    """
    shared_parameters: dict[int, Any] = {}
    for layer in model.modules():
        if type(layer) in (nn.Conv2d, nn.Linear) and not has_hooks(layer):
            for parameter in layer.parameters():
                if type(parameter) is nn.Parameter:
                    shared_parameters[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    model_copy = copy.deepcopy(model, memo=shared_parameters).eval().requires_grad_(False)
    model_copy.zero_grad()
    return model_copy


def has_hooks(layer: nn.Module) -> bool:
    """Return whether a forward or backward module hook is registered on `layer` itself."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
