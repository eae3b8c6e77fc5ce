"""The read-only data that parts receive while an attack runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advtransfer.attacks.threats import Linf, Threat
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import copy_to_device
from advtransfer.engine.gradients import GradientEngine, PassCounter

# Tensors that parts carry between steps, by key. A part returns a new mapping and never mutates its argument.
State = Mapping[str, Tensor]
# Maps (N, C, H, W) images and their (N,) source image indices to a victim's (N, K) logits.
VictimQuery = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Context:
    """The inputs and settings of an attack on one batch of N images.

    Attributes:
        engine: Runs the surrogates.
        pass_counter: Accumulates the passes per image and surrogate.
        threat: The norm and the perturbation bound `threat.eps`.
        clean: The clean images, shape (N, C, H, W).
        classes: The targets if `targeted`, else the labels: int64, shape (N,).
        targeted: Whether the attack is targeted.
        model_mask: Which surrogates process which image: bool on the CPU, shape (N, models).
        step_size: The size of one step, in the threat model's norm.
        draws: One random stream per image, specific to the current step and part.
        source_image_indices: Each image's row in `pass_counter` and `feature_weights`, shape (N,). It differs from
            the image's own index after `repeat_for_samples`.
        feature_weights: One tensor per surrogate, computed by a `FeatureLoss` before the first step.
        rival_classes: In a run of an untargeted attack toward one wrong class per image, that class; shape (N,).
        victim: In an audit, the model that answers `query_logits`.
    """

    engine: GradientEngine
    pass_counter: PassCounter
    threat: Threat
    clean: Tensor
    classes: Tensor
    targeted: bool
    model_mask: Tensor
    step_size: float
    draws: RandomStreams
    source_image_indices: Tensor
    feature_weights: tuple[Tensor, ...] = ()
    rival_classes: Tensor | None = None
    victim: VictimQuery | None = None

    @property
    def model_count(self) -> int:
        """The number of surrogates, including those that `model_mask` excludes."""
        return self.model_mask.shape[1]

    @property
    def pixel_eps(self) -> float:
        """The per-value magnitude of a constant perturbation of norm eps. Under L-inf it equals eps."""
        return self.threat.eps * self.threat.compute_pixel_scale(self.clean)

    @property
    def pixel_step_size(self) -> float:
        """The per-value magnitude of a constant perturbation of norm `step_size`."""
        return self.step_size * self.threat.compute_pixel_scale(self.clean)

    def derive_context(self, *keys: object, **changes: Any) -> "Context":
        """Return a copy with `keys` folded into its random streams and `changes` applied to its fields."""
        return replace(self, draws=self.draws.fold_in(*keys), **changes)

    def select_model(self, model_index: Tensor | int) -> "Context":
        """Return a copy that uses one surrogate per image. `model_index` is an int or has one entry per image."""
        model_mask = torch.arange(self.model_count) == torch.as_tensor(model_index).view(-1, 1)
        return replace(self, model_mask=model_mask.expand_as(self.model_mask))

    def repeat_for_samples(self, sample_indices: Tensor) -> "Context":
        """Return the context of the batch repeated once per entry of `sample_indices`, in sample-major order."""
        image_count = len(self.clean)
        image_indices = torch.arange(image_count).repeat(len(sample_indices))
        row_sample_indices = sample_indices.repeat_interleave(image_count)
        rng = self.draws.fold_in("sample").fold_in_per_row(image_indices.tolist(), row_sample_indices.tolist())
        return replace(self.select_images(image_indices), draws=rng)

    def select_images(self, image_indices: Tensor) -> "Context":
        """Return the context of the images at the int64 `image_indices`, which keep their random streams."""
        image_indices = image_indices.cpu()

        def select_rows(values: Tensor) -> Tensor:
            return values[copy_to_device(values, image_indices)]

        return replace(
            self,
            draws=RandomStreams(tuple(self.draws.keys[index] for index in image_indices.tolist())),
            clean=select_rows(self.clean),
            classes=select_rows(self.classes),
            model_mask=select_rows(self.model_mask),
            source_image_indices=select_rows(self.source_image_indices),
            rival_classes=None if self.rival_classes is None else select_rows(self.rival_classes),
        )

    def sample_start(self) -> Tensor:
        """Return a uniformly sampled point within the perturbation bound for each image."""
        perturbation = self.threat.sample_perturbation(self.clean, self.draws.fold_in("start"))
        return self.threat.project(self.clean + perturbation, self.clean)

    def query_logits(self, images: Tensor) -> Tensor:
        """Return the (N, K) logits of the victim or else the surrogates' mean, and count one query per image."""
        self.pass_counter.record_queries(self.source_image_indices)
        self.engine.report_queries(len(images))
        if self.victim:
            return self.victim(images, self.source_image_indices).to(images)
        logits = self.engine.compute_logits(images)
        self.pass_counter.record_outputs(self.source_image_indices, logits)
        return logits


def create_context(
    engine: GradientEngine,
    threat: Threat,
    step_size: float,
    images: Tensor,
    classes: Tensor,
    targeted: bool,
    rng: RandomStreams,
) -> Context:
    """Return the context of an attack on the clean `images` with all surrogates of `engine`."""
    image_count, model_count = len(images), len(engine.surrogates)
    return Context(
        engine=engine,
        pass_counter=PassCounter(image_count, model_count, engine.device),
        threat=threat,
        clean=images.to(engine.device, memory_format=torch.contiguous_format, copy=True),
        classes=classes.to(engine.device),
        targeted=targeted,
        model_mask=torch.ones(image_count, model_count, dtype=torch.bool),
        step_size=step_size,
        draws=rng,
        source_image_indices=torch.arange(image_count),
    )


@dataclass(frozen=True)
class BatchContext(RandomStreams):
    """One random stream for each of the R rows of a micro-batch. A row is one view of one image.

    Attributes:
        context: The attack's context, with the threat model and the clean images.
        image_indices: Each row's index into `context.clean`: int64 on the CPU, shape (R,).
    """

    context: Context
    image_indices: Tensor

    @classmethod
    def create(cls, context: Context, image_indices: Tensor, view_indices: Tensor, *keys: object) -> "BatchContext":
        """Create a stream for each pair of an image index and a view index, with `keys` folded in."""
        rng = context.draws.fold_in_per_row(image_indices.tolist(), view_indices.tolist()).fold_in(*keys)
        return cls(rng.keys, context.derive_context(*keys), image_indices)

    def get_shared_streams(self, group_indices: Tensor) -> RandomStreams:
        """Return streams that are equal for the rows of one image that have the same entry in `group_indices`."""
        return self.context.draws.fold_in_per_row(self.image_indices.tolist(), group_indices.tolist())


def create_placeholder_batch(engine: GradientEngine) -> BatchContext:
    """Return the `BatchContext` of one gray image under the default threat model, for checks before an attack."""
    images, indices = torch.full((1, *engine.surrogates[0].image_shape), 0.5), torch.zeros(1, dtype=torch.int64)
    threat = Linf()
    context = create_context(engine, threat, threat.eps, images, indices, False, RandomStreams(("",)))
    return BatchContext.create(context, indices, indices)
