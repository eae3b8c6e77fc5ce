"""Training recipes: transformations of each training batch, such as noise or adversarial perturbations."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from advtransfer.attacks import CrossEntropy, Linf
from advtransfer.core.parts import Part, register_part
from advtransfer.core.settings import OneOrMany
from advtransfer.core.sizes import PixelSize
from advtransfer.engine.tracing.profiling import use_eval_mode
from advtransfer.models.loading import load_model
from advtransfer.models.model import Model


class Recipe(Part, ABC):
    """Base class of training recipes."""

    @property
    def auxiliary_models(self) -> list[Model]:
        """The frozen models that the recipe uses in addition to the one in training."""
        return []

    @abstractmethod
    def transform_batch(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        """Return the (N, C, H, W) inputs on which `model` trains, given `images` and their (N,) `labels`.

        An implementation may use the global generator, which the trainer seeds for each step.
        """


@register_part("plain")
class Plain(Recipe):
    """Train on unmodified images."""

    def transform_batch(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        return images


@register_part("gaussian-noise")
class GaussianNoise(Recipe):
    """Add Gaussian noise, as randomized smoothing requires (Cohen et al., 2019)."""

    sigma: PixelSize = 0.25

    def transform_batch(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        return images + self.sigma * torch.randn_like(images)


@register_part("fgsm")
class Fgsm(Recipe):
    """Replace half of each batch with FGSM examples, with random step sizes up to 2 `eps` (Kurakin et al., 2017)."""

    eps: PixelSize = 8 / 255

    def transform_batch(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        adversarial_count = len(images) // 2
        candidates = [model, *self.auxiliary_models]
        surrogate = candidates[int(torch.randint(len(candidates), ()))]
        inputs = images[:adversarial_count].clone().requires_grad_()
        with use_eval_mode(surrogate):
            loss = self.compute_attack_loss(surrogate(inputs), labels[:adversarial_count]).sum()
            (gradient,) = torch.autograd.grad(loss, inputs)
        # With a fixed step size, the network would overfit to that size.
        step_sizes = (self.eps * torch.randn_like(inputs[:, :1, :1, :1])).abs().clamp(max=2 * self.eps)
        adversarial = (images[:adversarial_count] + step_sizes * Linf().compute_steepest_step(gradient)).clamp(0, 1)
        return torch.cat([adversarial, images[adversarial_count:]])

    def compute_attack_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the (N,) loss that the FGSM step increases."""
        return CrossEntropy().of(logits, labels)


@register_part("least-likely")
class LeastLikely(Fgsm):
    """Like `fgsm`, but step toward the least likely class."""

    def compute_attack_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -CrossEntropy().of(logits, logits.argmin(1))


@register_part("ensemble-adversarial")
class EnsembleAdversarial(Fgsm):
    """Like `fgsm`, but pick each batch's surrogate among the network and `models` (Tramer et al., 2018)."""

    models: OneOrMany[str]

    @cached_property
    def auxiliary_models(self) -> list[Model]:
        return [load_model(name).requires_grad_(False) for name in self.models]
