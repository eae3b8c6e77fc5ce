"""`evaluate`: the attack success rate of adversarial images on one victim."""

import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from advtransfer.attacks import Threat
from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import LabelSpace
from advtransfer.core.tensors import resolve_image_ids, validate_images, validate_labels
from advtransfer.defenses.lookup import defense as build_defense
from advtransfer.defenses.transforms import Defense
from advtransfer.engine.victim import VictimRunner
from advtransfer.evaluation.perturbation_checks import check_perturbation_bound, check_same_shape
from advtransfer.evaluation.predictions import compute_predictions, compute_top5, compute_victim_logits
from advtransfer.models.model import ModelLike, wrap_models
from advtransfer.results.rates import Scores

# A model that returns only labels may predict a class above the largest label. Unused classes change no count.
_MIN_DEFAULT_CLASS_COUNT = 1000


def evaluate(
    model: ModelLike,
    images: Tensor,
    adversarial: Tensor,
    labels: Tensor | Sequence[int] | None = None,
    *,
    targets: Tensor | Sequence[int] | None = None,
    defense: str | Defense | None = None,
    eps: float | str | None = None,
    norm: str = "linf",
    ids: Iterable[object] | None = None,
    device: str | torch.device | None = None,
) -> Scores:
    """Compute the attack success rate (ASR) of adversarial images on a victim, in float32.

    The ASR counts only the images that the victim classifies correctly when they are clean.

    Args:
        model: The victim: a `Model`, or an `nn.Module` or function that takes pixels in [0, 1]. A list is one victim
            that averages its models' logits.
        images: The clean images, a float tensor (N, C, H, W) in [0, 1].
        adversarial: The adversarial images, with the same shape and range.
        labels: The true class indices, (N,). Defaults to the victim's clean predictions.
        targets: The target class indices, (N,). With targets, a success is a prediction of the target class;
            without, it is any misclassification.
        defense: A defense or its spec, such as "jpeg:quality=75". It applies to clean and adversarial images.
        eps: A perturbation bound to verify, such as "16/255", for images from another tool.
        norm: The norm of `eps`: "linf" or "l2".
        ids: One id per image, which seeds a randomized defense or model and names the image in errors. The default
            seed is a digest of the clean pixels.
        device: The device of the victim. Defaults to a GPU if one is available.

    Returns:
        The counts and rates, with their 95% Wilson intervals.

    Raises:
        InputError: If a tensor has an invalid shape, dtype or range, a perturbation exceeds `eps`, or the victim's
            output is NaN or infinite on every image.
    """
    images = validate_images(images).cpu()
    adversarial = validate_images(adversarial, "adversarial").cpu()
    check_same_shape(images, adversarial)
    image_names = range(len(images)) if ids is None else resolve_image_ids(ids, images)
    if eps is not None:
        check_perturbation_bound(Threat.from_config({"part": norm, "eps": eps}), adversarial, images, image_names)
    if isinstance(defense, str):
        defense = build_defense(defense)

    default_label_space = None if labels is None else _infer_label_space(labels, image_names)
    models = [victim.apply_default_classes(default_label_space) for victim in wrap_models(model)]
    runner = VictimRunner(models, images.shape[1:], device)
    rng_ids = resolve_image_ids(None, images) if (defense or runner.is_random) and ids is None else image_names
    if labels is not None:
        labels, targets = validate_labels(labels, targets, runner.class_count, image_names)
    elif targets is not None:
        targets, _ = validate_labels(targets, None, runner.class_count, image_names)

    clean_predictions = compute_predictions(compute_victim_logits(runner, defense, images, rng_ids))
    adversarial_logits = compute_victim_logits(runner, defense, adversarial, rng_ids)
    scores = Scores.from_predictions(
        labels=clean_predictions if labels is None else labels,
        clean_predictions=clean_predictions,
        predictions=compute_predictions(adversarial_logits),
        top5_classes=compute_top5(adversarial_logits),
        targets=targets,
    )
    if len(images) > 0 and scores.flagged == len(images):
        raise InputError(
            f"{format_names(victim.name for victim in models)} gives NaN or infinite output on every image."
        )
    return scores


def _infer_label_space(labels: Tensor | Sequence[int], image_names: Sequence[object]) -> LabelSpace:
    try:
        indices, _ = validate_labels(labels, None, sys.maxsize, image_names)
    except InputError:  # it is raised again with the victim's class count
        return LabelSpace(_MIN_DEFAULT_CLASS_COUNT, None)
    return LabelSpace(max([_MIN_DEFAULT_CLASS_COUNT - 1, *indices.tolist()]) + 1, None)
