"""Eval mode for modules that give `train` another meaning, such as starting a training job."""

import inspect
from contextlib import suppress

from torch import nn


def set_eval_mode(module: nn.Module) -> None:
    """Put `module` in eval mode. Unlike `nn.Module.eval`, it calls no `train` method that is not a mode switch."""
    if not any(_overrides(layer, "eval") or not _has_mode_switch(layer) for layer in module.modules()):
        module.eval()
        return
    module.training = False
    for child in module.children():
        set_eval_mode(child)
    if _overrides(module, "eval"):
        parameters = inspect.signature(module.eval).parameters.values()
        if not any(item.default is item.empty and item.kind is item.POSITIONAL_OR_KEYWORD for item in parameters):
            with suppress(NotImplementedError):  # the mode of a torch.export module is fixed
                module.eval()


def _overrides(module: nn.Module, method_name: str) -> bool:
    return getattr(getattr(module, method_name), "__func__", None) is not getattr(nn.Module, method_name)


def _has_mode_switch(module: nn.Module) -> bool:
    """Return whether the first parameter of `module.train` is the training flag."""
    if not _overrides(module, "train"):
        return True
    parameters = list(inspect.signature(module.train).parameters.values())
    return any(
        item.name in ("mode", "training") or isinstance(item.default, bool) or item.kind is item.VAR_POSITIONAL
        for item in parameters[:1]
    )
