"""Gradient ascent: the method that combines views, edits, an ensemble, a loss, an estimator and updates."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from pydantic import model_validator
from torch import Tensor

from advtransfer.attacks.context import Context, State, create_placeholder_batch
from advtransfer.attacks.edits import Edit
from advtransfer.attacks.ensembles import Ensemble
from advtransfer.attacks.estimators import CurrentPoint, Estimator
from advtransfer.attacks.gradient import GradientFunction
from advtransfer.attacks.losses import CrossEntropy, Loss
from advtransfer.attacks.methods.method import Method
from advtransfer.attacks.return_checks import validate_tensor_and_state
from advtransfer.attacks.threats import Threat
from advtransfer.attacks.updates import Steepest, Update
from advtransfer.attacks.views import View
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.settings import OneOrMany
from advtransfer.engine.gradients import GradientEngine


@register_part("ascent")
class Ascent(Method):
    """One gradient ascent step.

    Args:
        views: Input transformations, applied in order. The gradient is averaged over all their combinations.
        edits: Modifications of the surrogates' forward or backward pass.
        ensemble: The fusion of several surrogates.
        loss: The loss to differentiate.
        estimator: Chooses the points at which the gradient is evaluated.
        update: Transformations from the gradient to a step, applied in order.
    """

    omit_if_unset = ("edits",)
    views: OneOrMany[View] = ()
    edits: OneOrMany[Edit] = ()
    ensemble: Ensemble = Ensemble()
    loss: Loss = CrossEntropy()
    estimator: Estimator = CurrentPoint()
    update: OneOrMany[Update] = (Steepest(),)

    @model_validator(mode="after")
    def _validate_updates(self) -> Self:
        key_counts = Counter(key for update in self.update for key in update.state_keys)
        duplicate_keys = [key for key, count in key_counts.items() if count > 1]
        if duplicate_keys:
            raise InputError(f"Two updates write the same state keys: {', '.join(duplicate_keys)}. Remove one.")
        for part in self.estimator.iter_parts():
            for key in getattr(part, "required_state_keys", ()):
                if key not in key_counts:
                    raise InputError(f"Estimator '{self.estimator.get_name()}' requires {key} among the updates.")
        for index, update in enumerate(self.update):
            if update.follows_steepest and Steepest() not in self.update[:index]:
                raise InputError(f"Update '{update.get_name()}' transforms a finished step. Put 'steepest' before it.")
        return self

    @model_validator(mode="after")
    def _validate_gradient_parts(self) -> Self:
        has_gradient_parts = self.views or self.edits or self.loss != CrossEntropy()
        if has_gradient_parts and not self.estimator.gradient_call_count:
            raise InputError(
                f"Cannot set views, edits or loss: estimator '{self.estimator.get_name()}' computes no gradient."
            )
        derivative_counts = Counter(edit.replaced_derivative for edit in self.edits if edit.replaced_derivative)
        for derivative, count in derivative_counts.items():
            if count > 1:
                raise InputError(f"Two edits both replace the derivative of {derivative}. Remove one.")
        fuses_logits = self.ensemble.fusion == "probabilities" or any(view.fuses_logits for view in self.views)
        if fuses_logits and self.loss.uses_features:
            raise InputError(
                f"Loss '{self.loss.get_name()}' is computed on features, so there are no logits to fuse. "
                "Remove fusion=probabilities and any view that averages logits."
            )
        return self

    @property
    def view_count(self) -> int:
        """The number of transformed copies per image in one gradient evaluation."""
        return math.prod(view.view_count for view in self.views)

    @property
    def gradient(self) -> GradientFunction:
        """The function `(images, context) -> gradient` through the views, edits, ensemble and loss."""
        return GradientFunction(self.loss, self.views, self.edits, self.ensemble)

    def count_passes(self, model_count: int) -> int:
        return model_count * self.view_count * self.estimator.gradient_call_count

    def count_setup_passes(self, model_count: int) -> int:
        return model_count * self.loss.setup_pass_count

    def check_setup(self, model_count: int, threat: Threat) -> None:
        self.ensemble.check_model_count(model_count)

    def check_surrogates(self, engine: GradientEngine) -> None:
        for surrogate in engine.surrogates:
            for edit in self.edits:
                edit.check_surrogate(surrogate, create_placeholder_batch(engine))
            self.loss.check_surrogate(surrogate)

    def find_ascent(self) -> Self:
        return self

    def map_ascent(self, transform: "Callable[[Ascent], Ascent]") -> Method:
        return transform(self)

    def prepare(self, context: Context) -> Context:
        return self.loss.prepare(replace(self.gradient, views=()), context)

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        direction, state = self.compute_direction(images, state, context)
        return self.apply_updates(direction, state, context)

    def compute_direction(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """Return the estimator's ascent direction at `images`, shape (N, C, H, W), and the next state."""
        result = self.estimator.estimate(self.gradient, images, state, context)
        return validate_tensor_and_state(result, images.shape, self.estimator.estimate)

    def apply_updates(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """Return the step that the updates compute from `direction`, scaled by the step size, and the next state."""
        for index, update in enumerate(self.update):
            result = update.apply(direction, state, context.derive_context("update", index))
            direction, state = validate_tensor_and_state(result, direction.shape, update.apply)
        return context.step_size * direction, state
