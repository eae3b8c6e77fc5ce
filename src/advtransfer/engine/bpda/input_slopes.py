"""An affine approximation of the preprocessing between a module's input and its first weighted layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# The allowed relative difference between a finite difference and the gradient's prediction of it.
_AFFINE_TOLERANCE = 1e-3
# An approximation that explains a smaller fraction of the variance has the wrong geometry.
_MIN_EXPLAINED_VARIANCE = 0.2
# Relative to the largest eigenvalue. It discards the directions in which the channels of gray images do not vary.
_RANK_TOLERANCE = 1e-5


def fit_input_slopes(inputs: Sequence[Tensor], layer_inputs: Sequence[Tensor]) -> Tensor | None:
    """Return the least-squares slope of each channel of a layer's input on each channel of the module's input.

    Args:
        inputs: The module's (N, C, H, W) input in each call, with at least two different images in total.
        layer_inputs: The layer's input in each call, connected to the graph of `inputs` if it is differentiable.

    Returns:
        A (layer channels, C) matrix, or None if the preprocessing is affine with a matching gradient, or if no affine
        function of the resized input approximates it.
    """
    shapes = {_get_image_shape(*pair) for pair in zip(inputs, layer_inputs, strict=True)}
    shape = shapes.pop()
    if shapes or shape is None or _is_affine(inputs, layer_inputs):
        return None
    sources = _center_channels(_resize_images(torch.cat(list(inputs)), shape))
    targets = _center_channels(torch.cat(list(layer_inputs)).reshape(-1, *shape))
    slopes = targets @ sources.T @ torch.linalg.pinv(sources @ sources.T, rtol=_RANK_TOLERANCE, hermitian=True)
    is_accurate = (slopes @ sources).square().sum() > _MIN_EXPLAINED_VARIANCE * targets.square().sum()
    return slopes.float() if is_accurate else None


def apply_input_slopes(slopes: Tensor, inputs: Tensor, layer_input: Tensor) -> Tensor | None:
    """Return the linear approximation of `layer_input` from `inputs`, or None if `slopes` does not fit its shape."""
    shape = _get_image_shape(inputs, layer_input)
    if shape is None or shape[0] != len(slopes):
        return None
    proxy = torch.einsum("oc,nchw->nohw", slopes.to(inputs.device), _resize_images(inputs, shape))
    return proxy.reshape(layer_input.shape)


def _get_image_shape(inputs: Tensor, layer_input: Tensor) -> torch.Size | None:
    """Return the (C, H, W) of `layer_input` as images, which may be flattened, or None if it has another layout."""
    if layer_input.shape == inputs.flatten(1).shape:
        return inputs.shape[1:]
    return layer_input.shape[1:] if layer_input.ndim == 4 and len(layer_input) == len(inputs) else None


def _is_affine(inputs: Sequence[Tensor], layer_inputs: Sequence[Tensor]) -> bool:
    """Return whether the gradient predicts the difference between the layer's inputs for consecutive images."""
    images, values = torch.cat(list(inputs)).detach().double(), torch.cat(list(layer_inputs))
    if not values.requires_grad:
        return False
    differences = (values - values.roll(1, 0)).detach()
    gradients = torch.autograd.grad(values, inputs, differences, retain_graph=True, materialize_grads=True)
    predicted = (torch.cat(gradients) * (images - images.roll(1, 0))).flatten(1).sum(1)
    actual = differences.double().square().flatten(1).sum(1)
    tolerance = max(_AFFINE_TOLERANCE, 4 * torch.finfo(values.dtype).eps)
    return bool((predicted - actual).norm() <= tolerance * actual.norm())


def _resize_images(images: Tensor, shape: torch.Size) -> Tensor:
    if images.shape[2:] == shape[1:]:
        return images.float()
    return F.interpolate(images.float(), shape[1:], mode="bilinear", antialias=True)


def _center_channels(images: Tensor) -> Tensor:
    """Return (C, N * H * W) float64 values on the CPU, with zero mean in each channel of each image."""
    values = images.detach().cpu().double()
    return (values - values.mean((2, 3), keepdim=True)).transpose(0, 1).flatten(1)
