"""The base class of losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

from advtransfer.attacks.context import Context
from advtransfer.attacks.gradient import GradientFunction
from advtransfer.attacks.return_checks import validate_tensor
from advtransfer.core.parts import Part
from advtransfer.engine.surrogate import SurrogateRunner
from advtransfer.engine.tracing.graph import Op

# The op at which the forward pass stops, and a function from its output to scores of shape (R, 1).
EarlyExit = tuple[Op, Callable[[Tensor], Tensor]]


class Loss(Part, ABC):
    """Base class of losses. An untargeted attack maximizes the loss, and a targeted attack minimizes it.

    Subclasses implement `of`. The other methods have the defaults for a loss on logits; `FeatureLoss` overrides them.

    Attributes:
        uses_features: Whether the attack steps optimize a layer's features, so that there are no logits to fuse.
    """

    uses_features: ClassVar[bool] = False

    @abstractmethod
    def of(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Compute the loss of each row, without reduction.

        Args:
            logits: A float tensor of shape (R, K), for R rows and K classes.
            classes: The label or target of each row: int64, shape (R,).

        Returns:
            A differentiable tensor of shape (R,) that is low where the logits predict `classes`.
        """

    def compute_rival_loss(self, logits: Tensor, classes: Tensor, rival_classes: Tensor) -> Tensor:
        """Return the (R,) losses of a run toward one wrong class per row: by default, `of` on those two logits."""
        return self.of(logits.gather(1, torch.stack([classes, rival_classes], 1)), torch.zeros_like(classes))

    @property
    def setup_pass_count(self) -> int:
        """The passes per image and surrogate that `prepare` takes."""
        return 0

    def with_passes(self, max_passes: int) -> Self:
        """Return a copy whose setup takes at most `max_passes` passes, or as few as possible."""
        return self

    def check_surrogate(self, surrogate: SurrogateRunner) -> None:
        """Raise `InputError` if the loss does not apply to the architecture of `surrogate`."""

    def prepare(self, gradient: GradientFunction, context: Context) -> Context:
        """Return the context for the attack steps. It is called once per batch, with a `gradient` without views."""
        return context

    def make_early_exit(self, model_index: int, image_indices: Tensor, context: Context) -> EarlyExit | None:
        """Return where a forward pass of the images `image_indices` stops, or None to compute the logits."""
        return None

    def compute_objective(self, outputs: Tensor, classes: Tensor, context: Context) -> Tensor:
        """Return the (R,) values to maximize, given the logits or the early exit's scores as `outputs`."""
        losses = validate_tensor(self.of(outputs, classes), classes.shape, self.of)
        return -losses if context.targeted else losses
