"""The cosine similarity between a perturbation and a victim's gradient."""

import pandas as pd
from torch import Tensor

from advtransfer.core.parts import register_part
from advtransfer.core.tensors import validate_images
from advtransfer.evaluation.perturbation_checks import check_same_shape
from advtransfer.measures.loss_gradients import compute_cosine_similarity, compute_loss_gradient
from advtransfer.measures.measure import Measure, MeasureInput
from advtransfer.measures.model_arguments import Device, Labels
from advtransfer.models.model import ModelLike, wrap_models


def perturbation_cosine(
    victim: ModelLike, images: Tensor, adversarial: Tensor, labels: Labels, *, device: Device = None
) -> Tensor:
    """Compute the cosine similarity between each perturbation and the victim's gradient at the clean image.

    The gradient is that of the cross-entropy loss, in float32.

    Args:
        victim: A differentiable model, or a list of models that form one ensemble.
        images: The clean images, a float tensor (N, C, H, W) in [0, 1].
        adversarial: The adversarial images, with the same shape and range.
        labels: Class indices (N,), or a mapping from the victim's name to them.
        device: The device of the victim. Defaults to a GPU if one is available.

    Returns:
        A float tensor (N,) with values in [-1, 1].

    Raises:
        InputError: If a tensor is invalid, the two shapes differ, or the victim's gradient is zero or NaN on every
            image.
    """
    images = validate_images(images)
    adversarial = validate_images(adversarial, "adversarial")
    check_same_shape(images, adversarial)
    gradient = compute_loss_gradient(wrap_models(victim), images, labels, device)
    return compute_cosine_similarity(adversarial - images, gradient)


@register_part("perturbation-cosine")
class PerturbationCosine(Measure):
    """Cosine similarity of each perturbation to each victim's gradient at the clean image."""

    is_per_example_set = True
    needs_victim_gradients = True

    def estimate_passes(self, attack_passes: int) -> int:
        return 3

    def compute(self, inputs: MeasureInput) -> pd.DataFrame:
        rows = []
        for victim in inputs.victims:
            cosines = perturbation_cosine(
                victim, inputs.images, inputs.adversarial, inputs.labels, device=inputs.device
            )
            rows += [(index, victim.name, cosine) for index, cosine in enumerate(cosines.tolist())]
        return pd.DataFrame(rows, columns=["image", "victim", "cosine"])
