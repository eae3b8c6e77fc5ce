"""Losses on the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advtransfer.attacks.context import Context
from advtransfer.attacks.losses.loss import Loss
from advtransfer.core.parts import register_part

# The derivative of cross-entropy is 1 - p, which float32 rounds to zero on a confident model. This is its floor.
_MIN_DERIVATIVE = 1e-12
_MIN_SPREAD = 1e-12


@register_part("cross-entropy")
class CrossEntropy(Loss):
    """Cross-entropy, in a form whose gradient does not underflow on a confident model."""

    def of(self, logits: Tensor, classes: Tensor) -> Tensor:
        log_odds_against = _mask_class_logits(logits, classes).logsumexp(1) - _gather_class_logits(logits, classes)
        return F.softplus(log_odds_against) + _MIN_DERIVATIVE * log_odds_against


@register_part("logit")
class Logit(Loss):
    """The negated logit of the class."""

    def of(self, logits: Tensor, classes: Tensor) -> Tensor:
        return -_gather_class_logits(logits, classes)


@register_part("margin")
class Margin(Loss):
    """The largest logit of the other classes, minus the logit of the class."""

    def of(self, logits: Tensor, classes: Tensor) -> Tensor:
        return _mask_class_logits(logits, classes).amax(1) - _gather_class_logits(logits, classes)


@register_part("dlr")
class Dlr(Margin):
    """The difference of logits ratio: the margin, divided by the spread of the largest logits to remove their scale.

    The spread needs three classes, and four toward a rival class. With fewer, the loss is the margin. A targeted
    attack also uses the margin, because it could lower the ratio by widening the spread and never reach the target.
    """

    def of(self, logits: Tensor, classes: Tensor) -> Tensor:
        margins, spread = super().of(logits, classes), _compute_spread(logits, 3)
        # If the class ranks third, the margin equals the spread, and their gradients would cancel.
        is_third = (logits > _gather_class_logits(logits, classes)[:, None]).sum(1) == 2
        return margins / spread.detach().where(is_third, spread)

    def compute_objective(self, outputs: Tensor, classes: Tensor, context: Context) -> Tensor:
        return -super().of(outputs, classes) if context.targeted else self.of(outputs, classes)

    def compute_rival_loss(self, logits: Tensor, classes: Tensor, rival_classes: Tensor) -> Tensor:
        differences = _gather_class_logits(logits, rival_classes) - _gather_class_logits(logits, classes)
        return differences / _compute_spread(logits, 4)


def _compute_spread(logits: Tensor, top_count: int) -> Tensor:
    """Return the largest logit minus the mean of those from rank 3 to `top_count`, or 1 with too few classes."""
    if logits.shape[1] < top_count:
        return logits.new_ones(len(logits))
    top_logits = logits.topk(top_count).values
    return top_logits[:, 0] - top_logits[:, 2:].mean(1) + _MIN_SPREAD


def _gather_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _mask_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)
