"""Conversion of predicted labels, as class indices or class names, to one-hot logits."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from advtransfer.core.errors import InputError
from advtransfer.core.label_space import ClassFinder, LabelSpace
from advtransfer.models.outputs import extract_output_tensor

# The logit of the predicted class. The others are 0, so its softmax probability rounds to 1.
LABEL_LOGIT = 100.0
_CLASSES_HINT = "Set classes to the list of all class names, or to their number, as in Model(function, classes=10)."


def is_label_output(output: Any, batch_size: int) -> bool:
    """Return whether the output of a `FunctionModule` is class names, class indices or integer one-hot rows."""
    if isinstance(output, Tensor):
        return not output.is_floating_point() and (output.numel() == batch_size or is_one_hot(output))
    return isinstance(output, np.ndarray)


def is_one_hot(output: Any) -> bool:
    """Return whether `output` is an (N, K) tensor with K > 1, whose rows have a single 1 and are otherwise 0."""
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
        return False
    return bool((((output == 1).sum(1) == 1) & ((output != 0).sum(1) == 1)).all())


def extract_labels(output: Any, batch_size: int, model_name: str) -> NDArray[Any]:
    """Return the (`batch_size`,) class indices or class names in `output`."""
    labels = output if isinstance(output, np.ndarray) else extract_output_tensor(output).double().numpy(force=True)
    if labels.size != batch_size:
        raise InputError(f"{model_name} must return one label per image, got {labels.size} for {batch_size} image(s).")
    return labels.reshape(batch_size)


def encode_labels(labels: NDArray[Any], label_space: LabelSpace | None, model_name: str) -> Tensor:
    """Return (N, K) float32 logits on the CPU for N `labels`: `LABEL_LOGIT` times their one-hot encoding."""
    if label_space is None:
        raise InputError(f"{model_name} returns only labels, and there are no labeled images. {_CLASSES_HINT}")
    if labels.dtype.kind == "U":
        labels = np.array([_find_class_index(name, label_space, model_name) for name in labels.tolist()])
    invalid_labels = labels[~np.isin(labels, range(label_space.count))]
    if len(invalid_labels):
        raise InputError(
            f"{model_name} returned the label {invalid_labels[0]:g}, but the known class indices are 0 to "
            f"{label_space.count - 1}. {_CLASSES_HINT}"
        )
    return LABEL_LOGIT * F.one_hot(torch.tensor(labels).long(), label_space.count).float()


def _find_class_index(name: str, label_space: LabelSpace, model_name: str) -> int:
    indices = _get_class_finder(tuple(label_space.names or ())).find_candidates(name)
    if len(indices) != 1:
        raise InputError(
            f"{model_name} returned the class name '{name}', which matches {len(indices)} of the known class names. "
            "List all class names in Model(function, classes=[...]), or return class indices."
        )
    return indices[0]


_get_class_finder = lru_cache(ClassFinder)
