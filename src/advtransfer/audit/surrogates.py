"""The surrogates of an audit. They have the audited model's classes, and never its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np

from advtransfer.audit.linear_probe import ProbeTrainingSet, attach_linear_probe
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import NO_CLASS, LabelSpace, match_classes
from advtransfer.data.labels import read_labels
from advtransfer.models.model import Model
from advtransfer.models.small.architectures import CIFAR10_CLASSES, PUBLISHED_WEIGHT_DIGESTS
from advtransfer.study.execution.local_worker import LocalWorker
from advtransfer.study.resolution.image_selection import DECODE_BATCH_SIZE, sample_indices
from advtransfer.study.resolution.model_specs import add_model, parse_ensemble
from advtransfer.study.resolution.resolve import ImageInput

# Residual, attention, dense and depthwise architectures, from three training recipes.
IMAGENET_SURROGATES = (
    "resnet34.tv_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "densenet121.tv_in1k",
    "mobilenetv2_100.ra_in1k",
)
CIFAR10_SURROGATES = tuple(f"advtransfer/{name}" for name in PUBLISHED_WEIGHT_DIGESTS)
_MAX_PROBE_IMAGE_COUNT = 256


@dataclass(frozen=True)
class AuditSurrogates:
    models: list[Model]
    # The leave-one-out accuracy of those that got a linear probe, by name.
    probe_accuracies: dict[str, float]
    # The number of images that the probes were fitted on; 0 without probes.
    probe_image_count: int


def choose_public_surrogates(class_names: Sequence[str] | None) -> tuple[str, ...]:
    """Return the CIFAR-10 networks for CIFAR-10's classes, and the ImageNet networks for any other task."""
    cifar10_space = LabelSpace(len(CIFAR10_CLASSES), CIFAR10_CLASSES)
    if class_names and _has_same_classes(LabelSpace(len(class_names), class_names), cifar10_space):
        return CIFAR10_SURROGATES
    return IMAGENET_SURROGATES


def load_surrogates(specs: Sequence[Any], audited: Model, worker: LocalWorker, images: ImageInput) -> AuditSurrogates:
    """Load the surrogates `specs`, or the public ones. One with other classes than `audited` gets a linear probe.

    Args:
        worker: Runs `audited`.
    """
    shape = images.resize_spec.shape
    audited_record = worker.describe_model(audited.name, shape).record
    label_space = LabelSpace(audited_record.classes, audited.classes)
    public_names = choose_public_surrogates(label_space.names or images.selection.image_set.class_names)
    loaded_models = {audited.name: audited}
    surrogate_worker = LocalWorker(loaded_models, str(worker.device))
    surrogates, probe_accuracies, training_set = [], {}, None
    for source in dict.fromkeys(parse_ensemble(list(specs) or public_names)):
        name = add_model(loaded_models, source)
        model, record = loaded_models[name], surrogate_worker.describe_model(name, shape).record
        if record.is_same_network(audited_record):  # under any name, and as an export
            if specs:
                raise InputError(
                    f"The surrogate {name} is the audited model. Remove it: the white-box attack runs anyway."
                )
            continue
        if not _has_same_classes(label_space, LabelSpace(record.classes, model.classes)):
            training_set = training_set or _load_probe_training_set(audited.name, label_space, worker, images)
            model, accuracy = attach_linear_probe(model, training_set, worker.device)
            probe_accuracies[model.name] = accuracy
        surrogates.append(model)
    return AuditSurrogates(surrogates, probe_accuracies, len(training_set.labels) if training_set else 0)


def _has_same_classes(first: LabelSpace, second: LabelSpace) -> bool:
    if first.count != second.count:
        return False
    return None not in match_classes(first.names, first.count, second.names, second.count)


def _load_probe_training_set(
    audited_name: str, label_space: LabelSpace, worker: LocalWorker, images: ImageInput
) -> ProbeTrainingSet:
    """Return random images with their labels or, without labels, with the audited model's predictions.

    They come from the whole image set and not from the selection, so that extending an audit keeps its probes.
    """
    image_set = images.selection.image_set
    labels = read_labels(image_set, {audited_name: label_space}, images.selection.label_offset, False, None)
    indices, batches = [], []
    files = image_set.read_encoded_images(sorted(sample_indices(_MAX_PROBE_IMAGE_COUNT, len(image_set))))
    for batch in batched(files, DECODE_BATCH_SIZE):
        indices += [index for index, _ in batch]
        batches.append(images.resize_spec.load_batch(image_set, batch))
    pixels = np.concatenate(batches)
    if labels.is_labeled:
        classes = labels.label_space.map_indices_to(label_space)[labels.labels[indices]]
    else:
        classes = worker.predict_classes((audited_name,), pixels)
    has_class = classes != NO_CLASS
    if not has_class.any():
        raise InputError(
            f"{audited_name} has none of the labels' classes, or gives only NaN. Check its classes and weights."
        )
    return ProbeTrainingSet(pixels[has_class], classes[has_class], label_space)
