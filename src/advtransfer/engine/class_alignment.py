"""Aligning the output classes of an ensemble's models."""

from collections.abc import Sequence

from advtransfer.core.errors import InputError
from advtransfer.core.label_space import match_classes
from advtransfer.models.model import Model


def align_classes(models: Sequence[Model], class_counts: Sequence[int]) -> list[Model]:
    """Return `models` with their logits in the class order of the first model that has class names.

    A model that is already in that order is returned as the same object.

    Raises:
        InputError: If a model lacks a class of the reference model.
    """
    reference_index = next((index for index, model in enumerate(models) if model.classes), 0)
    reference, reference_count = models[reference_index], class_counts[reference_index]
    aligned_models = []
    for model, class_count in zip(models, class_counts, strict=True):
        matches = match_classes(reference.classes, reference_count, model.classes, class_count)
        columns = [column for column in matches if column is not None]
        if len(columns) < reference_count:
            raise InputError(
                f"{reference.name} ({reference_count} classes) and {model.name} ({class_count} classes) cannot form "
                f"an ensemble: only {len(columns)} classes match by name. Set `classes` on both models and list the "
                "one with fewer classes first. If output 0 is an extra class, set `background_class`."
            )
        aligned_models.append(model if columns == list(range(class_count)) else model.select_outputs(columns))
    return aligned_models
