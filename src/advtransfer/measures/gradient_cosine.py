"""The cosine similarity between a surrogate's smoothed gradient and a victim's gradient."""

from collections.abc import Iterable

import pandas as pd
import torch
from torch import Tensor

from advtransfer.attacks import GaussianNoise
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.settings import OneOrMany
from advtransfer.core.sizes import Count, PixelSize
from advtransfer.core.tensors import resolve_image_ids, validate_images
from advtransfer.measures.loss_gradients import compute_cosine_similarity, compute_loss_gradient
from advtransfer.measures.measure import Measure, MeasureInput
from advtransfer.measures.model_arguments import Device, Labels, wrap_victims
from advtransfer.models.model import ModelLike, wrap_models

_DEFAULT_SAMPLE_COUNTS = (1, 2, 5, 10, 20, 50)


def gradient_cosine(
    surrogate: ModelLike,
    victims: ModelLike,
    images: Tensor,
    labels: Labels,
    *,
    samples: Iterable[int] = _DEFAULT_SAMPLE_COUNTS,
    sigma: float = 15 / 255,
    seed: int = 0,
    ids: Iterable[object] | None = None,
    device: Device = None,
) -> pd.DataFrame:
    """Compute the cosine similarity between each victim's gradient and the surrogate's smoothed gradient.

    Gradients are those of the cross-entropy loss, in float32. The smoothed gradient is the mean gradient over
    copies of the image with Gaussian noise.

    Args:
        surrogate: A model, or a list of models that form one ensemble.
        victims: A differentiable model, or a list of them with unique names.
        images: The clean images, a float tensor (N, C, H, W) in [0, 1].
        labels: Class indices (N,). For models with different label spaces, a mapping from each model's name to its
            indices; an ensemble's name is "a+b".
        samples: The numbers of noise samples at which to report the similarity.
        sigma: The standard deviation of the noise, on the [0, 1] scale.
        seed: The seed of the noise.
        ids: One id per image, which seeds its noise together with `seed`. Defaults to a digest of the pixels.
        device: The device of the models. Defaults to a GPU if one is available.

    Returns:
        One row per image, victim and sample count, with the columns "image" (the index into `images`), "victim",
        "samples" and "cosine". The rows with 0 samples are for the unsmoothed gradient.

    Raises:
        InputError: If `images` or `labels` are invalid, two victims have the same name, or a model's gradient is
            zero or NaN on every image.
    """
    images = validate_images(images)
    surrogate_models = wrap_models(surrogate)
    rng = RandomStreams.from_image_ids(seed, resolve_image_ids(ids, images))
    victim_gradients = {
        victim.name: compute_loss_gradient([victim], images, labels, device) for victim in wrap_victims(victims)
    }
    rows = []
    gradient_sum = torch.zeros_like(images)
    previous_count = 0
    for sample_count in sorted({0, *samples}):
        if sample_count == 0:
            gradient = compute_loss_gradient(surrogate_models, images, labels, device)
        else:
            # Each sum extends the previous one, so all sample counts together cost only as much as the largest.
            added_count = sample_count - previous_count
            noise = GaussianNoise(samples=added_count, sigma=sigma)
            mean_gradient = compute_loss_gradient(
                surrogate_models, images, labels, device, noise=noise, rng=rng.fold_in(sample_count)
            )
            gradient = gradient_sum = gradient_sum + added_count * mean_gradient
            previous_count = sample_count
        for victim_name, victim_gradient in victim_gradients.items():
            cosines = compute_cosine_similarity(gradient, victim_gradient).tolist()
            rows += [(index, victim_name, sample_count, cosine) for index, cosine in enumerate(cosines)]
    return pd.DataFrame(rows, columns=["image", "victim", "samples", "cosine"])


@register_part("gradient-cosine")
class GradientCosine(Measure):
    """Cosine similarity of the surrogate's gradient to each victim's, by the number of noise samples."""

    needs_victim_gradients = True

    samples: OneOrMany[Count] = _DEFAULT_SAMPLE_COUNTS
    sigma: PixelSize = 15 / 255

    def estimate_passes(self, attack_passes: int) -> int:
        return max(self.samples, default=0) + 2

    def compute(self, inputs: MeasureInput) -> pd.DataFrame:
        return gradient_cosine(
            inputs.surrogate,
            inputs.victims,
            inputs.images,
            inputs.labels,
            samples=self.samples,
            sigma=self.sigma,
            seed=inputs.seed,
            ids=inputs.ids,
            device=inputs.device,
        )
