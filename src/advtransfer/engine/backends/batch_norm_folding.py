"""Folding batch norms into the weights of the convolutions that precede them."""

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from advtransfer.engine.frozen_copy import has_hooks
from advtransfer.engine.tracing.profiling import ConvNormPair


def is_foldable(model: nn.Module, pair: ConvNormPair) -> bool:
    """Return whether `pair` has no module hooks and a known batch norm class. Any other subclass may do more."""
    convolution = model.get_submodule(pair.convolution_name)
    norm = model.get_submodule(pair.norm_name)
    is_known_class = type(norm) is nn.BatchNorm2d or _is_timm_norm_with_activation(norm)
    return is_known_class and not has_hooks(convolution) and not has_hooks(norm)


def fold_batch_norm(model: nn.Module, pair: ConvNormPair, dtype: torch.dtype) -> None:
    """Fold a foldable `pair` of `model` in place, computing in `dtype`. The convolution gets new weight tensors."""
    convolution = model.get_submodule(pair.convolution_name).to(dtype)
    norm = model.get_submodule(pair.norm_name).to(dtype)
    assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None and norm.running_var is not None
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    replacement = norm.get_submodule("act") if _is_timm_norm_with_activation(norm) else nn.Identity()
    parent_name, _, attribute_name = pair.norm_name.rpartition(".")
    setattr(model.get_submodule(parent_name), attribute_name, replacement)


def _is_timm_norm_with_activation(norm: nn.Module) -> bool:
    return type(norm).__name__ == "BatchNormAct2d" and type(norm).__module__.startswith("timm.")
