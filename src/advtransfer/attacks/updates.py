"""Updates: a chain of transformations from a gradient to a step, in units of the step size."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field, NonNegativeFloat
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.norms import normalize_mean_abs
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part, register_part
from advtransfer.core.sizes import SideCount
from advtransfer.core.tensors import copy_to_device


def _validate_kernel_size(size: int) -> int:
    if size % 2 == 0:
        raise InputError(f"{size} is even, which would shift the gradient. Use {size - 1} or {size + 1}.")
    return size


KernelSize = Annotated[SideCount, AfterValidator(_validate_kernel_size)]


class Update(Part, ABC):
    """Base class of updates: transformations of the ascent direction, such as momentum or the sign.

    `Ascent` applies its updates in order, and multiplies the last result by the step size. Subclasses implement
    `apply`.

    Attributes:
        state_keys: The keys that the update writes to the state. Two updates of one chain cannot share a key.
        follows_steepest: Whether the update transforms a finished step, and so must come after `Steepest`.
    """

    state_keys: ClassVar[tuple[str, ...]] = ()
    follows_steepest: ClassVar[bool] = False

    @abstractmethod
    def apply(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """Transform the ascent direction.

        Args:
            direction: The output of the estimator or of the previous update, shape (N, C, H, W).
            state: Tensors from the previous step, by key. It is empty in the first step. Do not mutate it.
            context: The threat model, the clean images and the random streams.

        Returns:
            The new direction, shape (N, C, H, W), and the next state, which keeps the other parts' keys.
        """


@register_part("blur")
class Blur(Update):
    """Gaussian blur with a kernel that is truncated at three standard deviations (TIM)."""

    kernel_size: KernelSize = 7

    def apply(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        kernel_1d = (-(torch.linspace(-3, 3, self.kernel_size, dtype=torch.float64) ** 2) / 2).softmax(0)
        return _convolve_channels(direction, torch.outer(kernel_1d, kernel_1d)), state


@register_part("normalize")
class Normalize(Update):
    """Normalization of each image's direction to a mean absolute value of 1."""

    def apply(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return normalize_mean_abs(direction), state


@register_part("momentum")
class Momentum(Update):
    """The sum of the direction and `decay` times the previous step's sum."""

    state_keys = ("momentum",)
    decay: NonNegativeFloat = 1.0

    def apply(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if "momentum" in state:
            direction = direction.add(state["momentum"], alpha=self.decay)
        return direction, {**state, "momentum": direction}


@register_part("steepest")
class Steepest(Update):
    """The steepest ascent step of norm 1: the sign under L-inf, the unit vector under L2."""

    def apply(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return context.threat.compute_steepest_step(direction), state


@register_part("overflow")
class Overflow(Update):
    """Redistribution of the accumulated steps' excess over eps to neighboring pixels (PI-FGSM)."""

    state_keys = ("accumulated_steps",)
    follows_steepest = True
    kernel_size: Annotated[KernelSize, Field(ge=3)] = 3

    def apply(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        pixel_scale = context.threat.compute_pixel_scale(direction)
        relative_step = context.step_size / context.threat.eps
        accumulated = state.get("accumulated_steps", 0) + relative_step / pixel_scale * direction  # in units of eps
        kernel = torch.ones(self.kernel_size, self.kernel_size)
        kernel[self.kernel_size // 2, self.kernel_size // 2] = 0
        # Round before the sign, so that excesses that cancel give 0 and not the sign of their rounding error.
        overflow = _convolve_channels(accumulated - accumulated.clamp(-1, 1), kernel).round(decimals=3).sign()
        next_state = {**state, "accumulated_steps": accumulated + relative_step * overflow}
        return direction + pixel_scale * overflow, next_state


@register_part("damping")
class Damping(Update):
    """A per-value step scale that is multiplied by `factor` at each sign change (GRA)."""

    state_keys = ("damping", "previous_sign")
    follows_steepest = True
    factor: float = Field(0.94, gt=0, le=1)

    def apply(self, direction: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        sign = direction.sign()
        damping = state.get("damping", torch.ones_like(direction))
        damping = damping.where(sign == state.get("previous_sign", sign), damping * self.factor)
        return direction * damping, {**state, "damping": damping, "previous_sign": sign}


def _convolve_channels(images: Tensor, kernel: Tensor) -> Tensor:
    """Convolve each channel of (N, C, H, W) `images` with the square `kernel`, with zero padding."""
    # Treat the batch as one image of N * C channels, because depthwise convolution is vectorized over channels.
    channel_count = images.shape[:2].numel()
    weight = copy_to_device(images, kernel).repeat(channel_count, 1, 1, 1)
    return F.conv2d(images.flatten(0, 1)[None], weight, padding=len(kernel) // 2, groups=channel_count).view_as(images)
