"""The base class of gradient estimators, and the estimators with at most one gradient call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.return_checks import check_count_property
from advtransfer.core.parts import Part, register_part

# (images, context) -> the ascent gradient through the method's views. The context determines the random numbers.
Gradient = Callable[[Tensor, Context], Tensor]


class Estimator(Part, ABC):
    """Base class of estimators, which choose the points at which a step evaluates the gradient.

    Subclasses implement `estimate`, and override `gradient_call_count` unless they call the gradient once.

    Attributes:
        required_state_keys: The state keys that one of the attack's updates must write, such as "momentum".
    """

    required_state_keys: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """Estimate the ascent direction at `images`.

        Args:
            gradient: `gradient(points, context)` returns the gradient at `points`, shape (N, C, H, W). Pass
                `context.derive_context(key)` to give a call its own random views.
            images: The current adversarial images, shape (N, C, H, W).
            state: Tensors from the previous step, by key. It is empty in the first step. Do not mutate it.
            context: The threat model, the clean images and the random streams.

        Returns:
            The direction, shape (N, C, H, W), and the next state, which keeps the other parts' keys.
        """

    @property
    def gradient_call_count(self) -> int:
        """The number of gradient evaluations per image and step."""
        return 1

    @property
    def pass_factor(self) -> int:
        """The factor of the cost that a pass budget may change. It is 1 for an estimator with a fixed cost."""
        return 1

    def with_pass_factor(self, max_factor: int) -> Self:
        """Return a copy whose `pass_factor` is at most `max_factor`, or as small as possible."""
        return self

    @model_validator(mode="after")
    def _validate_gradient_call_count(self) -> Self:
        check_count_property(self, "gradient_call_count")
        return self


@register_part("here")
class CurrentPoint(Estimator):
    """The gradient at the current image."""

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return gradient(images, context), state


@register_part("look-ahead")
class LookAhead(Estimator):
    """The Nesterov gradient, evaluated one momentum step ahead of the current image."""

    required_state_keys = ("momentum",)
    decay: NonNegativeFloat = 1.0

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if "momentum" in state:
            images = images + self.decay * context.pixel_step_size * state["momentum"]
        return gradient(images, context), state


@register_part("random-signs")
class RandomSigns(Estimator):
    """Random signs instead of a gradient: the control for the effect of noise alone."""

    @property
    def gradient_call_count(self) -> int:
        return 0

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return (context.draws.uniform_like(images) < 0.5).to(images.dtype) * 2 - 1, state
