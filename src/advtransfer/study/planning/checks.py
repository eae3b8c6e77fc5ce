"""Checks of the models on a few clean images, before any attack. docs/images.md explains each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.special import bdtr, bdtrc

from advtransfer.attacks.photo_bank import load_photo_bank
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import Indices
from advtransfer.core.png import Pixels, Shape
from advtransfer.core.tensors import convert_to_uint8
from advtransfer.data.label_parsing import TEXT_ORDER_HINT
from advtransfer.models.model import IMAGENET_STATISTICS
from advtransfer.storage.manifest import format_victim_name
from advtransfer.storage.run_directory import ATTACK_STAGE
from advtransfer.study.execution.stages import ScoringStage
from advtransfer.study.planning.planning_context import PlanningContext

# A check moves to the larger sample only if the smaller one leaves doubt.
_MIN_SAMPLE_SIZE, _SMALL_SAMPLE_SIZE, _LARGE_SAMPLE_SIZE = 4, 16, 128
# A model above this accuracy on the small sample passes at once.
_PASSING_ACCURACY = 0.8
_OVERRIDE_HINT = "If the labels and the model are as intended, pass --no-check."
_COMMON_NORMALIZATIONS: dict[str, dict[str, Any]] = {
    "mean: 0 and std: 1 (none)": {"mean": 0, "std": 1},
    "mean: [0.485, 0.456, 0.406] and std: [0.229, 0.224, 0.225] (ImageNet's)": IMAGENET_STATISTICS,
    "mean: 0.5 and std: 0.5": {"mean": 0.5, "std": 0.5},
    "mean: 0 and std: 0.00392157 (pixels from 0 to 255)": {"mean": 0, "std": 1 / 255},
}

# Returns up to the given number of the run's images, and their labels.
_SampleLoader = Callable[[int], tuple[Pixels, Indices]]


@dataclass(frozen=True)
class _CleanResult:
    """One model's predictions on a sample. Labels are in the model's own class order."""

    model_name: str
    class_count: int
    pixels: Pixels
    labels: Indices
    predictions: Indices

    @property
    def is_correct(self) -> np.ndarray:
        return np.equal(self.predictions, self.labels)

    def describe_accuracy(self) -> str:
        return f"{self.model_name} classifies {self.is_correct.sum()} of {len(self.labels)} clean images correctly"


def check_models(context: PlanningContext, scoring_stages: Sequence[ScoringStage]) -> None:
    """Raise `InputError` if a victim lacks a label's class or, unless --no-check is set, a model looks broken."""
    study, images, catalog = context.study, context.images, context.catalog
    catalog.check_victim_classes(images.label_space, images.labels, "label")
    if not study.should_check:
        return
    load_sample = cache(images.load_sample)
    skipped_models = set(study.unchecked_models)
    if not images.has_new_images:
        skipped_models.update(context.stored_models)
    for name, class_index_map in catalog.find_covering_models(images.label_space, images.labels).items():
        if name not in skipped_models:
            _check_clean_accuracy(context, name, class_index_map, load_sample)
    for stage in scoring_stages:
        _check_not_constant(context, stage, load_sample)


def check_stored_targets(context: PlanningContext, set_keys: Iterable[str]) -> None:
    """Raise `InputError` if a victim lacks a class that the stored example sets `set_keys` were targeted at."""
    for key in set_keys:
        if context.manifest_builder.manifest.sets[key].targeted:
            examples = context.run_directory.read_chunks(key, ATTACK_STAGE)
            if examples is not None:
                targets = examples["target"].to_numpy()
                context.catalog.check_victim_classes(context.images.label_space, targets, "target")


def _check_clean_accuracy(
    context: PlanningContext, name: str, class_index_map: Indices, load_sample: _SampleLoader
) -> None:
    def predict_sample(sample_size: int) -> _CleanResult:
        pixels, labels = load_sample(sample_size)
        predictions = context.worker.predict_classes((name,), pixels)
        return _CleanResult(
            name, context.catalog.label_spaces[name].count, pixels, class_index_map[labels], predictions
        )

    result = predict_sample(_SMALL_SAMPLE_SIZE)
    if (result.predictions < 0).all():
        raise InputError(f"{name} gives NaN or infinite output on every image. Check its weights and normalization.")
    if result.is_correct.mean() > _PASSING_ACCURACY:
        return
    if len(result.labels) == _SMALL_SAMPLE_SIZE:
        result = predict_sample(_LARGE_SAMPLE_SIZE)
    if context.images.label_offset is not None:
        _check_text_order(result)
    _check_label_shift(result, context.images.label_offset)
    _check_normalization(context, result)
    _check_above_chance(result)


def _is_much_more_accurate(result: _CleanResult, labels: Indices) -> bool:
    """Return whether the predictions agree with `labels` far more often than with `result.labels`."""
    image_count, match_count = len(labels), int((result.predictions == labels).sum())
    is_much_better = match_count > max(1, 2 * result.is_correct.sum(), image_count / 3)
    return bool(is_much_better and bdtrc(match_count - 1, image_count, 1 / result.class_count) < 0.01)


def _check_text_order(result: _CleanResult) -> None:
    """Refuse numeric labels if the model's classes are these numbers sorted as text, as `ImageFolder` sorts them."""
    shifted_count = max((result.predictions == result.labels + shift).sum() for shift in (-1, 1))
    for first_number in (0, 1):
        text_ranks = np.arange(first_number, first_number + result.class_count).astype(str).argsort().argsort()
        labels = text_ranks[result.labels]
        match_count = (result.predictions == labels).sum()
        if match_count > shifted_count and _is_much_more_accurate(result, labels):
            raise InputError(
                f"{result.describe_accuracy()}, but {match_count} with the class numbers in text order. "
                f"{TEXT_ORDER_HINT} {_OVERRIDE_HINT}"
            )


def _check_label_shift(result: _CleanResult, label_offset: int | None) -> None:
    for shift in (-1, 1):
        shifted_count = int((result.predictions == result.labels + shift).sum())
        if not _is_much_more_accurate(result, result.labels + shift):
            continue
        fixes = []
        is_in_range = result.labels.min() + shift >= 0 and result.labels.max() + shift < result.class_count
        if label_offset is not None and is_in_range:
            fixes.append(f"use --label-offset {label_offset + shift}")
        if shift > 0:
            fixes.append("if its output 0 is a background class, set 'background_class: true' in a model card")
        raise InputError(
            f"{result.describe_accuracy()}, but {shifted_count} with the labels shifted by {shift:+d}: they are off "
            f"by one. To fix it, {'; or, '.join(fixes) or 'check the order of its classes'}. {_OVERRIDE_HINT}"
        )


def _check_normalization(context: PlanningContext, result: _CleanResult) -> None:
    if result.is_correct.mean() >= 0.9:  # no alternative could gain the required 10 points
        return
    channel_count = context.study.models[result.model_name].channels or result.pixels.shape[3]
    for description, traits in _COMMON_NORMALIZATIONS.items():
        if np.size(traits["mean"]) > channel_count or not _may_improve_accuracy(context, result, traits):
            continue
        is_correct = context.worker.predict_classes((result.model_name,), result.pixels, traits) == result.labels
        gain_count, loss_count = (is_correct & ~result.is_correct).sum(), (result.is_correct & ~is_correct).sum()
        # A sign test on the images where the two normalizations differ.
        if gain_count - loss_count >= len(is_correct) / 10 and bdtr(loss_count, gain_count + loss_count, 0.5) < 0.002:
            raise InputError(
                f"{result.describe_accuracy()}, but {is_correct.sum()} under another normalization: {description}. "
                f"State the one that it was trained with in a model card. {_OVERRIDE_HINT}"
            )


def _may_improve_accuracy(context: PlanningContext, result: _CleanResult, traits: Mapping[str, Any]) -> bool:
    """Return whether `traits` does well enough on the first images to be tried on the whole sample."""
    first = slice(_SMALL_SAMPLE_SIZE)
    predictions = context.worker.predict_classes((result.model_name,), result.pixels[first], traits)
    required_count = result.is_correct[first].sum()
    if result.is_correct[first].mean() < _PASSING_ACCURACY:
        required_count += 1
    return bool((predictions == result.labels[first]).sum() >= required_count)


def _check_above_chance(result: _CleanResult) -> None:
    is_correct, chance = result.is_correct, 1 / result.class_count
    is_near_chance = is_correct.mean() < chance + 0.15 * (1 - chance)
    # The null hypothesis is a model halfway between guessing and perfect accuracy.
    is_significant = bdtr(is_correct.sum(), len(is_correct), (1 + chance) / 2) < 0.01
    if (is_near_chance and is_significant) or not is_correct.any():
        raise InputError(
            f"{result.describe_accuracy()}, which is near chance. Likely causes: a wrong normalization (mean and "
            f"std), a wrong class order, a wrong input size, or weights that were not loaded. {_OVERRIDE_HINT}"
        )


def _check_not_constant(context: PlanningContext, stage: ScoringStage, load_sample: _SampleLoader) -> None:
    """Refuse a victim that predicts one class for every input. No attack could fool it, so it would look robust.

    The run's images may all belong to one class, so the victim must be constant on unrelated control images too.
    """
    classes: set[int] = set()
    for pixels in _iter_constant_check_batches(load_sample, context.images.shape):
        image_ids = [str(index) for index in range(len(pixels))]
        classes.update(context.worker.score_images(stage.record.victim, stage.defense, pixels, image_ids)["prediction"])
        if len(classes) > 1:
            return
    (prediction,) = classes
    if prediction >= 0:  # NaN outputs and abstentions are reported with the results
        raise InputError(
            f"{format_victim_name(stage.record)} predicts class {prediction} for every image, including unrelated "
            "photos and noise, so no attack could fool it. Check its weights, and that mean and std are on the "
            f"scale of [0, 1] pixels and not 0 to 255. {_OVERRIDE_HINT}"
        )


def _iter_constant_check_batches(load_sample: _SampleLoader, shape: Shape) -> Iterator[Pixels]:
    """Yield the run's images and control images, cheapest first, since a working victim soon predicts two classes."""
    pixels, _ = load_sample(_MIN_SAMPLE_SIZE)
    yield pixels
    noise = np.random.RandomState(0).randint(256, size=pixels.shape[1:], dtype=np.uint8)
    yield np.stack([np.zeros_like(noise), np.full_like(noise, 255), noise])
    yield convert_to_uint8(load_photo_bank(shape))
    yield load_sample(_LARGE_SAMPLE_SIZE)[0]
