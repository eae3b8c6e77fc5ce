"""The fusion of several surrogates' outputs into one loss."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part, register_part
from advtransfer.core.settings import OneOrMany
from advtransfer.core.tensors import copy_to_device


@register_part("ensemble")
class Ensemble(Part):
    """A weighted mean over the surrogates.

    Args:
        fusion: What is averaged: "logits", "probabilities" or "losses".
        weights: One positive weight per surrogate. Defaults to equal weights.
    """

    fusion: Literal["logits", "probabilities", "losses"] = "logits"
    weights: OneOrMany[PositiveFloat] | None = None

    def check_model_count(self, model_count: int) -> None:
        if self.weights is not None and len(self.weights) != model_count:
            raise InputError(
                f"Got {len(self.weights)} weights for {model_count} surrogate(s). Pass one weight per surrogate."
            )

    def compute_loss(self, logits: Tensor, model_mask: Tensor, loss_function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the fused loss of each row, shape (R,).

        Args:
            logits: The surrogates' outputs, shape (models, R, K).
            model_mask: Which surrogates processed which row: bool on the CPU, shape (R, models).
            loss_function: Maps (R, K) logits to (R,) losses.
        """
        model_weights = torch.tensor(self.weights or (1,), dtype=logits.dtype)
        weights = copy_to_device(logits, model_mask.T * model_weights[:, None])
        weights = weights / weights.sum(0)
        if self.fusion == "losses":
            return (weights * torch.stack([loss_function(model_logits) for model_logits in logits])).sum(0)
        if self.fusion == "probabilities":
            return loss_function((logits.log_softmax(2) + weights.log()[..., None]).logsumexp(0))
        return loss_function((weights[..., None] * logits).sum(0))
