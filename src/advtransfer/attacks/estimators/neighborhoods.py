"""Estimators that evaluate the gradient at many points around the image."""

from abc import ABC
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.estimators.estimator import CurrentPoint, Estimator, Gradient
from advtransfer.attacks.norms import normalize_l2, normalize_mean_abs
from advtransfer.attacks.return_checks import validate_tensor_and_state
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.sizes import Count
from advtransfer.core.tensors import broadcast_per_image
from advtransfer.engine.batching import compute_image_batch_size


class SampleBatch(NamedTuple):
    """S samples of each of N images, in sample-major order.

    Attributes:
        sample_indices: Consecutive indices below `Neighbourhood.samples`, shape (S,).
        images: The images repeated S times, shape (S * N, C, H, W).
        context: The context of those rows, with one random stream per sample and image.
    """

    sample_indices: Tensor
    images: Tensor
    context: Context


class Neighbourhood(Estimator, ABC):
    """Base class of estimators that average over samples around the image. A pass budget adjusts `samples`.

    Subclasses implement `estimate`, usually with `compute_mean_gradient` or `iter_sample_batches`.

    Args:
        samples: The number of samples per image and step.

    Attributes:
        calls_per_sample: The gradient evaluations per sample.
        extra_call_count: The gradient evaluations per step that do not belong to a sample.
    """

    calls_per_sample: ClassVar[int] = 1
    extra_call_count: ClassVar[int] = 0
    samples: Count = 20

    @property
    def gradient_call_count(self) -> int:
        return self.samples * self.calls_per_sample + self.extra_call_count

    @property
    def pass_factor(self) -> int:
        return self.gradient_call_count

    def with_pass_factor(self, max_factor: int) -> Self:
        return self.replace(samples=max((max_factor - self.extra_call_count) // self.calls_per_sample, 1))

    def iter_sample_batches(self, images: Tensor, context: Context) -> Iterator[SampleBatch]:
        """Yield all samples of the (N, C, H, W) `images`, in batches that fill the engine's micro-batches."""
        max_row_count = compute_image_batch_size(images.shape[2] * images.shape[3], images.device) // 4
        for sample_indices in torch.arange(self.samples).split(max(max_row_count // len(images), 1)):
            repeated_images = images.repeat(len(sample_indices), 1, 1, 1)
            yield SampleBatch(sample_indices, repeated_images, context.repeat_for_samples(sample_indices))

    def compute_partial_mean(self, gradients: Tensor, images: Tensor) -> Tensor:
        """Return the contribution of one batch's (S * N, C, H, W) `gradients` to the mean over all samples."""
        return gradients.view(-1, *images.shape).sum(0) / self.samples

    def compute_mean_gradient(self, gradient: Gradient, images: Tensor, radius: float, context: Context) -> Tensor:
        """Return the mean gradient under uniform noise of up to `radius` * eps per value, shape (N, C, H, W)."""
        mean = torch.zeros_like(images)
        for batch in self.iter_sample_batches(images, context):
            mean += self.compute_partial_mean(gradient(_sample_neighbors(batch, radius), batch.context), images)
        return mean


@register_part("variance-tuning")
class VarianceTuning(Neighbourhood):
    """The `centre` gradient plus the previous step's variance term, sampled within `radius` x eps (VMI)."""

    extra_call_count = 1
    radius: NonNegativeFloat = 1.5
    centre: Estimator = CurrentPoint()

    @model_validator(mode="after")
    def _validate_center(self) -> Self:
        if self.centre.gradient_call_count != 1:
            raise InputError(
                f"centre must evaluate one gradient, but '{self.centre.get_name()}' evaluates "
                f"{self.centre.gradient_call_count}. Use 'here' or 'look-ahead'."
            )
        return self

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        result = self.centre.estimate(gradient, images, state, context)
        center_gradient, state = validate_tensor_and_state(result, images.shape, self.centre.estimate)
        variance = self.compute_mean_gradient(gradient, images, self.radius, context) - center_gradient
        return center_gradient + state.get("variance", 0), {**state, "variance": variance}


@register_part("relevance")
class Relevance(Neighbourhood):
    """The gradient and the neighborhood's mean gradient, interpolated by their cosine similarity (GRA)."""

    extra_call_count = 1
    radius: NonNegativeFloat = 3.5

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        center_gradient = gradient(images, context)
        mean_gradient = self.compute_mean_gradient(gradient, images, self.radius, context)
        cosine = (normalize_l2(center_gradient) * normalize_l2(mean_gradient)).sum((1, 2, 3), keepdim=True)
        return mean_gradient.lerp(center_gradient, cosine), state


@register_part("along-gradient")
class AlongGradient(Neighbourhood):
    """The mean gradient on a line along the previous gradient, up to `radius` steps in each direction (EMI)."""

    samples: Count = 11
    radius: NonNegativeFloat = 7.0

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        previous_gradient = state.get("previous_gradient", torch.zeros_like(images))
        mean = torch.zeros_like(images)
        for batch in self.iter_sample_batches(images, context):
            positions = (2 * batch.sample_indices.double() - (self.samples - 1)) / max(self.samples - 1, 1)
            distances = positions * self.radius * context.pixel_step_size
            offsets = broadcast_per_image(distances, previous_gradient[None]) * previous_gradient
            mean += self.compute_partial_mean(gradient(batch.images + offsets.flatten(0, 1), batch.context), images)
        return mean, {**state, "previous_gradient": normalize_mean_abs(mean)}


@register_part("two-point")
class TwoPoint(Neighbourhood):
    """Each neighbor's gradient interpolated with the gradient after one descent step, to favor flat maxima (PGN)."""

    calls_per_sample = 2
    radius: NonNegativeFloat = 3.0
    mix: float = Field(0.5, ge=0, le=1)

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        mean = torch.zeros_like(images)
        for batch in self.iter_sample_batches(images, context):
            neighbors = _sample_neighbors(batch, self.radius)
            first_gradient = gradient(neighbors, batch.context)
            descended = neighbors - context.pixel_step_size * normalize_mean_abs(first_gradient)
            second_gradient = gradient(descended, batch.context.derive_context("downhill"))
            mean += self.compute_partial_mean(first_gradient.lerp(second_gradient, self.mix), images)
        return mean, state


@register_part("worst-nearby")
class ConditionalSampling(Neighbourhood):
    """The mean gradient over neighbors, each offset by `reach` x eps times its own gradient momentum (MEF).

    The state holds one image-sized tensor per sample.
    """

    radius: NonNegativeFloat = 2.0
    reach: NonNegativeFloat = 0.15
    decay: NonNegativeFloat = 0.9

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        mean = torch.zeros_like(images)
        next_momenta = images.new_empty(self.samples, *images.shape)
        for batch in self.iter_sample_batches(images, context):
            sample_range = slice(int(batch.sample_indices[0]), int(batch.sample_indices[-1]) + 1)
            momenta = state["sample_momenta"][sample_range].flatten(0, 1) if "sample_momenta" in state else 0
            neighbors = _sample_neighbors(batch, self.radius) + self.reach * context.pixel_eps * momenta
            gradients = gradient(neighbors, batch.context)
            next_momenta[sample_range] = (normalize_mean_abs(gradients) - self.decay * momenta).view(-1, *images.shape)
            mean += self.compute_partial_mean(gradients, images)
        return mean, {**state, "sample_momenta": next_momenta}


def _sample_neighbors(batch: SampleBatch, radius: float) -> Tensor:
    noise = batch.context.draws.fold_in("nearby").uniform_like(batch.images).mul_(2).sub_(1)
    return batch.images.add(noise, alpha=radius * batch.context.pixel_eps)
