"""The destruction rate of an input transformation.

It has no `Measure` part: a run derives the table "destruction" from the predictions of its defended victims.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor

from advtransfer.core.tensors import resolve_image_ids, validate_images, validate_labels
from advtransfer.defenses import Defense
from advtransfer.engine.victim import VictimRunner
from advtransfer.evaluation.predictions import compute_predictions, compute_victim_logits
from advtransfer.measures.model_arguments import Device
from advtransfer.models.model import ModelLike, wrap_models
from advtransfer.results.rates import Rate, compute_destruction_rate, compute_success_masks


def destruction_rate(
    victim: ModelLike,
    images: Tensor,
    adversarial: Tensor,
    labels: Tensor | Sequence[int],
    transform: str | Defense,
    *,
    ids: Iterable[object] | None = None,
    device: Device = None,
) -> Rate:
    """Compute the fraction of successful adversarial images that a transformation makes correct again.

    An adversarial image is successful if the victim misclassifies it and classifies its clean image correctly
    (Kurakin et al., 2017).

    Args:
        victim: A model, or a list of models whose logits are averaged.
        images: The clean images, a float tensor (N, C, H, W) in [0, 1].
        adversarial: The adversarial images, with the same shape and range.
        labels: The true class indices, (N,).
        transform: A defense or its spec, such as "jpeg:quality=75". It applies only to the adversarial images.
        ids: One id per image, which seeds a randomized `transform`. Defaults to a digest of the clean pixels.
        device: The device of the victim. Defaults to a GPU if one is available.

    Returns:
        A named tuple of `successes` (the images that are correct again), `trials` (the successful adversarial
        images), `rate`, and the bounds `low` and `high` of its 95% Wilson interval. The last three are NaN if
        `trials` is 0.

    Raises:
        InputError: If a tensor or the spec `transform` is invalid.
    """
    images = validate_images(images).cpu()
    adversarial = validate_images(adversarial, "adversarial").cpu()
    runner = VictimRunner(wrap_models(victim), images.shape[1:], device)
    image_ids = resolve_image_ids(ids, images)
    labels, _ = validate_labels(labels, None, runner.class_count, range(len(adversarial)))
    defense = Defense.from_config(transform) if isinstance(transform, str) else transform
    clean_predictions = compute_predictions(compute_victim_logits(runner, None, images, image_ids))
    predictions = compute_predictions(compute_victim_logits(runner, None, adversarial, image_ids))
    defended_predictions = compute_predictions(compute_victim_logits(runner, defense, adversarial, image_ids))
    masks = compute_success_masks(labels, clean_predictions, predictions, None)
    return compute_destruction_rate(masks.correct & masks.success, defended_predictions == labels)
