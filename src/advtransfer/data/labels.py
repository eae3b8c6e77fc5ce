"""The labels and targets of an image set as class indices, and the choice of their label space."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import NO_CLASS, Indices, LabelSpace
from advtransfer.data.image_set import ImageSet
from advtransfer.data.label_parsing import LabelParser, is_integer_column, parse_integer


@dataclass(frozen=True)
class Labels:
    """The parsed labels and targets of N images.

    Attributes:
        label_space: The label space that `labels` and `targets` index.
        labels: An int64 array of shape (N,). It is filled with `NO_CLASS` for an unlabeled set.
        targets: An int64 array of shape (N,). It is filled with `NO_CLASS` for a set without targets.
        is_numeric: Whether the source gave the labels as integers rather than class names.
    """

    label_space: LabelSpace
    labels: Indices
    targets: Indices
    is_numeric: bool

    @property
    def is_labeled(self) -> bool:
        """Whether every image has a label."""
        return bool((self.labels != NO_CLASS).all())


def read_labels(
    images: ImageSet, models: Mapping[str, LabelSpace], offset: int, targeted: bool, run_label_space: LabelSpace | None
) -> Labels:
    """Parse the labels and targets of `images`.

    Args:
        images: The image set. If it declares class names, they are the label space of the result.
        models: The label space of each model, by model name. The fallback label space is the first model's or, for
            labels that are class names, the first one with names.
        offset: The value of `--label-offset`, which is added to numeric labels.
        targeted: Whether invalid targets raise an error. Otherwise they are dropped.
        run_label_space: The label space of an existing run, which takes precedence over `models`.
    """
    is_numeric = images.labels is not None and is_integer_column(images.labels)
    if offset and not is_numeric:
        raise InputError(f"--label-offset {offset} requires labels that are numbers, but these images have none.")
    targets = np.full(len(images), NO_CLASS)
    if images.labels is None:
        return Labels(run_label_space or next(iter(models.values())), targets.copy(), targets, is_numeric)

    owner_name, label_space = _select_label_space(images, models, run_label_space, is_numeric)
    parser = LabelParser(images, label_space, owner_name, offset)
    labels = parser.parse_column(images.labels, "label")
    if images.targets is not None:
        try:
            parsed_targets = parser.parse_column(images.targets, "target")
            _validate_targets(images, labels, parsed_targets)
            targets = parsed_targets
        except InputError:
            if targeted:  # an untargeted study does not use the targets
                raise
    return Labels(label_space, labels, targets, is_numeric)


def infer_label_space(images: ImageSet) -> LabelSpace:
    """Return the label space of labeled `images` without a model: their sorted class names, or their index range."""
    if images.class_names:
        return LabelSpace(len(images.class_names), list(images.class_names))
    unique_labels = set(images.labels or ())
    integers = [number for number in map(parse_integer, unique_labels) if number is not None]
    if len(integers) < len(unique_labels):
        return LabelSpace(len(unique_labels), sorted(unique_labels))
    if max(integers) > 2 * len(integers) + 10:
        raise InputError(
            f"The maximum label is {max(integers)}, but there are only {len(integers)} distinct labels. "
            "Number the classes consecutively from 0."
        )
    return LabelSpace(max(integers) + 1 - images.first_index, None)


def _select_label_space(
    images: ImageSet, models: Mapping[str, LabelSpace], run_label_space: LabelSpace | None, is_numeric: bool
) -> tuple[str, LabelSpace]:
    """Return the label space for the labels of `images`, preceded by the name of its owner for error messages."""
    if images.class_names and not is_integer_column(images.class_names):
        return "the data set", LabelSpace(len(images.class_names), list(images.class_names))
    if run_label_space:
        return "this run", run_label_space
    if not is_numeric:
        for model_name, label_space in models.items():
            if label_space.names:
                return model_name, label_space
    return next(iter(models.items()))


def _validate_targets(images: ImageSet, labels: Indices, targets: Indices) -> None:
    invalid_names = [images.names[index] for index in np.flatnonzero(labels == targets).tolist()]
    if invalid_names:
        raise InputError(
            f"The target equals the label for {format_names(invalid_names)}. Use a different target class."
        )
