"""Losses on one layer's output, with weights that are computed before the first step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.gradient import GradientFunction
from advtransfer.attacks.loop import run_projected_steps
from advtransfer.attacks.losses.logit_losses import CrossEntropy, Logit
from advtransfer.attacks.losses.loss import EarlyExit, Loss
from advtransfer.attacks.norms import normalize_l2
from advtransfer.attacks.return_checks import check_count_property, make_return_error, validate_tensor
from advtransfer.attacks.views import PixelDrop
from advtransfer.core.parts import register_part
from advtransfer.core.sizes import Count
from advtransfer.core.tensors import copy_to_device
from advtransfer.engine.surrogate import SurrogateRunner


class FeatureLoss(Loss, ABC):
    """Base class of losses on the output of an intermediate layer.

    Before the first step, `weights` computes a weight per feature, usually from the gradient of `of`. Each step then
    stops the forward pass at `layer` and maximizes `score_features`. Subclasses implement `of` (or inherit it from a
    loss such as `Logit`), `weights`, `passes` and `with_passes`.

    Args:
        layer: A module name in the surrogate. Defaults to the end of a stage or block near the middle.
    """

    uses_features = True
    layer: str | None = None

    @property
    @abstractmethod
    def passes(self) -> int:
        """The passes per image and surrogate that `weights` takes."""

    @abstractmethod
    def with_passes(self, max_passes: int) -> Self:
        """Return a copy whose `passes` is at most `max_passes`, or as small as possible."""

    @abstractmethod
    def weights(self, gradient: GradientFunction, context: Context) -> list[Tensor]:
        """Compute the direction in which each surrogate's features should move.

        Args:
            gradient: The ascent gradient of `of`, with the attack's edits but without its views.
                `gradient.compute_layer_gradient` returns it at a layer.
            context: Has the N clean images. `context.select_model(index)` restricts it to one surrogate.

        Returns:
            One tensor per surrogate, with the shape (N, ...) of the layer's output. Dimensions other than the first
            may have size 1. Each image's weights are then normalized to an L2 norm of 1.
        """

    def score_features(self, features: Tensor, weights: Tensor) -> Tensor:
        """Compute the score that the attack maximizes, whether it is targeted or not. The default is the weighted sum.

        Args:
            features: The output of `layer` in one surrogate, shape (R, ...), in the dtype of `weights`.
            weights: The normalized weights of each row's image, shape (R, ...).

        Returns:
            A differentiable tensor of shape (R,).
        """
        return (features * weights).flatten(1).sum(1)

    @model_validator(mode="after")
    def _validate_passes(self) -> Self:
        check_count_property(self, "passes")
        return self

    @property
    def setup_pass_count(self) -> int:
        return self.passes

    def check_surrogate(self, surrogate: SurrogateRunner) -> None:
        surrogate.wiring.find_output_op(self.layer)

    def prepare(self, gradient: GradientFunction, context: Context) -> Context:
        weights = self._validate_weights(self.weights(gradient, context.derive_context("weights")), context)
        return replace(context, feature_weights=tuple(map(normalize_l2, weights)))

    def make_early_exit(self, model_index: int, image_indices: Tensor, context: Context) -> EarlyExit | None:
        if not context.feature_weights:  # `weights` is running, and needs the logits
            return None
        row_indices = copy_to_device(context.clean, context.source_image_indices[image_indices])
        weights = context.feature_weights[model_index][row_indices]

        def compute_scores(features: Tensor) -> Tensor:
            scores = self.score_features(features.to(weights), weights)
            return validate_tensor(scores, image_indices.shape, self.score_features)[:, None]

        return context.engine.surrogates[model_index].wiring.find_output_op(self.layer), compute_scores

    def compute_objective(self, outputs: Tensor, classes: Tensor, context: Context) -> Tensor:
        return outputs[:, 0] if context.feature_weights else super().compute_objective(outputs, classes, context)

    def _validate_weights(self, result: object, context: Context) -> list[Tensor]:
        shapes = [
            (len(context.clean), *surrogate.wiring.find_output_op(self.layer).shape[1:])
            for surrogate in context.engine.surrogates
        ]
        weights = list(result) if isinstance(result, Iterable) else []
        if len(weights) != len(shapes) or not all(map(_has_feature_shape, weights, shapes)):
            raise make_return_error(self.weights, f"a list of one tensor per surrogate, with shapes {shapes}", result)
        return weights


def _has_feature_shape(weights: object, shape: Sequence[int]) -> bool:
    """Return whether `weights` is a tensor with one row per image that broadcasts to `shape`."""
    if not isinstance(weights, Tensor) or weights.ndim != len(shape) or len(weights) != shape[0]:
        return False
    return all(size in (1, expected_size) for size, expected_size in zip(weights.shape, shape, strict=True))


@register_part("feature-importance")
class FeatureImportance(FeatureLoss, Logit):
    """Weights are the logit's gradient at the layer, averaged over random pixel dropout (FIA)."""

    samples: Count = 30
    probability: float = Field(0.3, ge=0, lt=1)

    @property
    def passes(self) -> int:
        return self.samples

    def with_passes(self, max_passes: int) -> Self:
        return self.replace(samples=max(max_passes, 1))

    def weights(self, gradient: GradientFunction, context: Context) -> list[Tensor]:
        gradient = replace(gradient, views=(PixelDrop(samples=self.samples, probability=self.probability),))
        return [
            gradient.compute_layer_gradient(context.clean, context.select_model(model_index), self.layer)
            for model_index in range(context.model_count)
        ]


@register_part("fitted-importance")
class FittedImportance(FeatureLoss, Logit):
    """Weights are the logit's gradient at the layer, summed over adversarial images at L2 `distance` (BFA)."""

    samples: Count = 30
    distance: PositiveFloat = 28.0

    @property
    def passes(self) -> int:
        return 2 * self.samples

    def with_passes(self, max_passes: int) -> Self:
        return self.replace(samples=max(max_passes // 2, 1))

    def weights(self, gradient: GradientFunction, context: Context) -> list[Tensor]:
        return [
            self._sum_layer_gradients(gradient, context.select_model(model_index))
            for model_index in range(context.model_count)
        ]

    def _sum_layer_gradients(self, gradient: GradientFunction, context: Context) -> Tensor:
        cross_entropy_gradient = replace(gradient, loss=CrossEntropy())
        images, total = context.clean, context.clean.new_zeros(())
        for sample_index in range(self.samples):
            direction = cross_entropy_gradient(images, context.derive_context(sample_index, "push"))
            images = context.clean + self.distance * normalize_l2(direction)
            total = total + gradient.compute_layer_gradient(images, context.derive_context(sample_index), self.layer)
        return total


@register_part("feature-shift")
class FeatureShift(FeatureLoss, CrossEntropy):
    """Weights are the change in the features after `guide_steps` steps of I-FGSM (ILA)."""

    guide_steps: Count = 10

    @property
    def passes(self) -> int:
        return self.guide_steps + 2

    def with_passes(self, max_passes: int) -> Self:
        return self.replace(guide_steps=max(max_passes - 2, 1))

    def weights(self, gradient: GradientFunction, context: Context) -> list[Tensor]:
        threat, clean, engine = context.threat, context.clean, context.engine
        step_size = threat.eps / min(self.guide_steps, 10)

        def compute_guide_step(images: Tensor, state: State, step_context: Context) -> tuple[Tensor, State]:
            return step_size * threat.compute_steepest_step(gradient(images, step_context)), state

        guide_images, _ = run_projected_steps(compute_guide_step, clean, {}, self.guide_steps, context)
        return [
            engine.compute_features(guide_images, model_index, self.layer, context.pass_counter)
            - engine.compute_features(clean, model_index, self.layer, context.pass_counter)
            for model_index in range(context.model_count)
        ]
