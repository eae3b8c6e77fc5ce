"""The model and label arguments that the measure functions share."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from advtransfer.core.errors import InputError
from advtransfer.core.tensors import validate_labels
from advtransfer.models.model import Model, ModelLike, wrap_models

# Class indices (N,) or, for models with different label spaces, such a tensor under each model's name.
Labels = Tensor | Sequence[int] | Mapping[str, Tensor]
Device = str | torch.device | None


def join_model_names(models: Sequence[Model]) -> str:
    """Return the name of the ensemble `models`, such as "a+b"."""
    return "+".join(model.name for model in models)


def select_labels(labels: Labels, models: Sequence[Model]) -> Tensor | Sequence[int]:
    """Return the class indices in the label space of the ensemble `models`."""
    return labels[join_model_names(models)] if isinstance(labels, Mapping) else labels


def resolve_labels(labels: Labels, models: Sequence[Model], class_count: int, image_count: int) -> Tensor:
    """Return the validated class indices for the ensemble `models`, as int64 (image_count,)."""
    class_indices, _ = validate_labels(select_labels(labels, models), None, class_count, range(image_count))
    return class_indices


def wrap_victims(victims: ModelLike) -> list[Model]:
    """Return `victims` as a list of models. Their names must be unique, since they identify result rows."""
    models = wrap_models(victims)
    if len({model.name for model in models}) < len(models):
        raise InputError("Two victims have the same name. Set unique names with Model(module, name=...).")
    return models
