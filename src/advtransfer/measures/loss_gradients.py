"""Input gradients of the cross-entropy loss, and the vector operations that compare them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advtransfer.attacks import L2, Ascent, Context, GaussianNoise
from advtransfer.core.errors import InputError
from advtransfer.core.random_streams import RandomStreams
from advtransfer.engine.gradients import GradientEngine, PassCounter
from advtransfer.measures.model_arguments import Device, Labels, join_model_names, resolve_labels
from advtransfer.models.model import Model

UNIT_L2_BALL = L2(eps=1)


def compute_loss_gradient(
    models: Sequence[Model],
    images: Tensor,
    labels: Labels,
    device: Device,
    *,
    noise: GaussianNoise | None = None,
    rng: RandomStreams | None = None,
) -> Tensor:
    """Return the cross-entropy gradient of the ensemble `models`, computed in float32, as a tensor like `images`.

    With `noise`, the gradient is the mean over its samples, which are drawn from `rng`. It is NaN for an image on
    which a model's gradient is zero or NaN.
    """
    image_count = len(images)
    engine = GradientEngine(models, images.shape[1:], "fp32", device)
    classes = resolve_labels(labels, models, engine.class_count, image_count)
    if image_count == 0:
        return images
    context = Context(
        engine=engine,
        pass_counter=PassCounter(image_count, len(models), engine.device),
        threat=UNIT_L2_BALL,
        clean=images.to(engine.device, torch.float32),
        classes=classes.to(engine.device),
        targeted=False,
        model_mask=torch.ones(image_count, len(models), dtype=torch.bool),
        step_size=0,
        draws=RandomStreams.from_image_ids(0, range(image_count)) if rng is None else rng,
        source_image_indices=torch.arange(image_count),
    )
    with engine.activate():
        gradient = Ascent(views=() if noise is None else (noise,)).gradient(context.clean, context)
    has_gradient = context.pass_counter.gradient_magnitude.amin(1) > 0
    gradient[~has_gradient] = torch.nan
    if bool(gradient.isnan().all()):
        raise InputError(f"{join_model_names(models)} gives a zero or NaN gradient on every image.")
    return gradient.to(images)


def scale_to_unit_norm(vectors: Tensor) -> Tensor:
    """Scale each image of `vectors` (N, C, H, W) to an L2 norm of 1."""
    return UNIT_L2_BALL.compute_steepest_step(vectors)


def compute_cosine_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine similarity (N,) of two tensors (N, C, H, W)."""
    return (scale_to_unit_norm(first) * scale_to_unit_norm(second)).sum((1, 2, 3))
