"""Conversion of a module's return value to logits of shape (N, K)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from advtransfer.core.errors import InputError


def get_op_name(func: Callable[..., Any]) -> str:
    """Return the name of a torch function without overload and underscores: "add" for `aten.add_.Tensor`."""
    return getattr(func, "__name__", "").partition(".")[0].strip("_")


def select_output_item(output: Any, key: int | str) -> Any:
    """Return the item of a module's `output` that the trait `logits_key` names."""
    try:
        if not isinstance(output, Tensor):
            return getattr(output, key) if isinstance(key, str) and not isinstance(output, Mapping) else output[key]
    except (LookupError, AttributeError, TypeError):
        pass
    raise InputError(f"logits_key is {key!r}, but the model returned a {type(output).__name__} without that item.")


def extract_output_tensor(output: Any) -> Tensor:
    """Return the class scores in `output`: a tensor, a transformers output, a mapping, or a sequence's first item."""
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return extract_output_tensor(output.logits)
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "out", "output") if key in output] or list(output)
        if len(keys) == 1 or "logits" in keys:
            return extract_output_tensor(output[keys[0]])
        raise InputError(
            f"The model returned a mapping with the keys {keys}. "
            "Use the key 'logits' for class scores, or set logits_key."
        )
    if isinstance(output, tuple | list) and output:
        return extract_output_tensor(output[0])
    raise InputError(f"The model must return a tensor of logits, got {type(output).__name__}.")


def validate_class_scores(output: Tensor, batch_size: int) -> Tensor:
    """Return `output` with shape (`batch_size`, K), in float32 or float64."""
    if output.ndim < 2 and (batch_size == 1 or output.numel() == batch_size):
        output = output.reshape(batch_size, -1)  # restore the dimension that a final squeeze() removed
    if output.ndim < 2 or output.shape[:2].numel() != output.numel() or len(output) != batch_size:
        raise InputError(
            f"The model returned shape {tuple(output.shape)} for {batch_size} image(s). A classifier must return "
            "one row of class scores per image."
        )
    if not output.is_floating_point():
        raise InputError(
            f"The model returned {output.dtype}. It must return class scores. If it returns predicted classes, set "
            "outputs to 'labels' in Model() or in a model card."
        )
    return output.flatten(1).to(torch.promote_types(output.dtype, torch.float32))


def is_probability_distribution(scores: Tensor, tolerance: float) -> bool:
    """Return whether each row of the (N, K) `scores` is non-negative and sums to 1 within `tolerance`."""
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < tolerance).all())


def convert_probabilities_to_logits(probabilities: Tensor) -> Tensor:
    """Return finite logits for (N, K) `probabilities`: log-odds if K is 1, otherwise log-probabilities."""
    if probabilities.shape[1] == 1:
        return torch.logit(probabilities, torch.finfo(probabilities.dtype).eps)
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()
