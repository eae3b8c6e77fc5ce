"""Decision boundaries in a plane through each image."""

from collections.abc import Iterable

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from advtransfer.attacks import GaussianNoise
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import Count, PixelSize
from advtransfer.core.tensors import resolve_image_ids, validate_images
from advtransfer.engine.victim import VictimRunner
from advtransfer.evaluation.predictions import compute_predictions
from advtransfer.measures.loss_gradients import UNIT_L2_BALL, compute_loss_gradient, scale_to_unit_norm
from advtransfer.measures.measure import Measure, MeasureInput
from advtransfer.measures.model_arguments import Device, Labels, join_model_names, select_labels, wrap_victims
from advtransfer.models.model import ModelLike, wrap_models


def boundary_map(
    surrogate: ModelLike,
    victims: ModelLike,
    images: Tensor,
    labels: Labels,
    *,
    samples: int = 1000,
    sigma: float = 15 / 255,
    reach: float = 16 / 255,
    points: int = 31,
    seed: int = 0,
    ids: Iterable[object] | None = None,
    device: Device = None,
) -> pd.DataFrame:
    """Compute the predictions of the surrogate and each victim on a square grid around each image.

    The grid's x axis is the surrogate's smoothed gradient: its mean gradient over copies of the image with Gaussian
    noise. The y axis is the component of the unsmoothed gradient that is orthogonal to it. Coordinates are the root
    mean square change per value, on the [0, 1] scale.

    Args:
        surrogate: A model, or a list of models that form one ensemble.
        victims: A model, or a list of models with unique names.
        images: The clean images, a float tensor (N, C, H, W) in [0, 1].
        labels: Class indices (N,). For models with different label spaces, a mapping from each model's name to its
            indices; an ensemble's name is "a+b".
        samples: The number of noise samples in the smoothed gradient.
        sigma: The standard deviation of the noise, on the [0, 1] scale.
        reach: The grid's half-width: both coordinates run from `-reach` to `reach`.
        points: The number of grid points per axis.
        seed: The seed of the noise.
        ids: One id per image, which seeds its noise together with `seed`. Defaults to a digest of the pixels.
        device: The device of the models. Defaults to a GPU if one is available.

    Returns:
        `points ** 2` rows per image and model, with the columns "image" (the index into `images`), "model", "along"
        (x), "across" (y), "prediction" and "label".

    Raises:
        InputError: If `images` or `labels` are invalid, two victims have the same name, or the surrogate's gradient
            is zero or NaN on every image.
    """
    images = validate_images(images)
    surrogate_models = wrap_models(surrogate)
    noise = GaussianNoise(samples=samples, sigma=sigma)
    rng = RandomStreams.from_image_ids(seed, resolve_image_ids(ids, images))
    x_axes = scale_to_unit_norm(compute_loss_gradient(surrogate_models, images, labels, device, noise=noise, rng=rng))
    gradients = scale_to_unit_norm(compute_loss_gradient(surrogate_models, images, labels, device))
    y_axes = scale_to_unit_norm(gradients - (gradients * x_axes).sum((1, 2, 3), keepdim=True) * x_axes)

    coordinates = torch.linspace(-reach, reach, points, dtype=torch.float64)
    l2_offsets = (coordinates / UNIT_L2_BALL.compute_pixel_scale(images)).to(images).view(-1, 1, 1, 1)
    ensembles = {join_model_names(surrogate_models): surrogate_models}
    ensembles |= {victim.name: [victim] for victim in wrap_victims(victims)}
    tables = []
    for model_name, models in ensembles.items():
        runner = VictimRunner(models, images.shape[1:], device)
        model_labels = select_labels(labels, models)
        for index, image in enumerate(images):
            for y, y_offset in zip(coordinates.tolist(), l2_offsets, strict=True):
                grid_row = (image + l2_offsets * x_axes[index] + y_offset * y_axes[index]).clamp(0, 1)
                columns = {
                    "image": index,
                    "model": model_name,
                    "along": coordinates.numpy(),
                    "across": y,
                    "prediction": compute_predictions(runner(grid_row)).numpy(),
                    "label": int(model_labels[index]),
                }
                tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


@register_part("boundary-map")
class BoundaryMap(Measure):
    """Each model's predictions in the plane of the surrogate's smoothed and raw gradients, for the first images."""

    images: int = Field(1, ge=1, le=16)
    samples: Count = 1000
    sigma: PixelSize = 15 / 255
    reach: PixelSize = Field(16 / 255, gt=0)
    points: int = Field(31, ge=3, le=201)

    @property
    def max_image_count(self) -> int:
        return self.images

    def estimate_passes(self, attack_passes: int) -> int:
        return self.samples + self.points**2

    def compute(self, inputs: MeasureInput) -> pd.DataFrame:
        return boundary_map(
            inputs.surrogate,
            inputs.victims,
            inputs.images,
            inputs.labels,
            samples=self.samples,
            sigma=self.sigma,
            reach=self.reach,
            points=self.points,
            seed=inputs.seed,
            ids=inputs.ids,
            device=inputs.device,
        )
