"""Methods that keep the best point of each image, and drop an image from the batch when it is finished."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.losses import Margin
from advtransfer.attacks.methods.method import Method
from advtransfer.core.errors import InputError

_MARGIN = Margin()


@dataclass(frozen=True)
class SearchResult:
    """The best point of each of N images.

    Attributes:
        images: The points, shape (N, C, H, W).
        losses: The value that the search maximizes, shape (N,).
        margins: Their `compute_margins`, shape (N,).
    """

    images: Tensor
    losses: Tensor
    margins: Tensor

    def select_rows(self, selection: Tensor) -> "SearchResult":
        """Return a copy of the rows that a bool mask or an index tensor selects."""
        return SearchResult(self.images[selection], self.losses[selection], self.margins[selection])


class Search(Method, ABC):
    """Base class of methods that return the best point that they evaluated, and not the last one.

    Subclasses implement `advance`. Every tensor of their state is a scalar or has one row per unfinished image.
    """

    compares_scores = True

    @abstractmethod
    def advance(self, state: State, step_index: int, step_count: int, context: Context) -> State:
        """Compute one step for the unfinished images, and return the next state.

        Args:
            state: In the first step, only the starting points under "images". Do not mutate it.
            step_index: The index of this step, from 0.
            step_count: The number of steps of the whole search.
            context: The context of the unfinished images, with this step's random streams.

        Returns:
            The state, with the keys "best_images" (within the perturbation bound), "best_margins" and "is_finished",
            and with "best_losses" if the loss is not the negated margin.
        """

    def search(self, images: Tensor, step_count: int, context: Context) -> SearchResult:
        """Run up to `step_count` steps from `images`, and return each image's best point."""
        result = SearchResult(images.clone(), images.new_zeros(len(images)), images.new_zeros(len(images)))
        row_indices = torch.arange(len(images), device=images.device)
        state: State = {"images": images}
        for step_index in range(step_count):
            state = self.advance(state, step_index, step_count, context.derive_context(step_index))
            is_finished = state["is_finished"] | (step_index == step_count - 1)
            if not is_finished.any():
                continue
            result.images[row_indices[is_finished]] = state["best_images"][is_finished]
            result.margins[row_indices[is_finished]] = state["best_margins"][is_finished].to(result.margins)
            losses = state.get("best_losses", -state["best_margins"])
            result.losses[row_indices[is_finished]] = losses[is_finished].to(result.losses)
            (remaining,) = torch.nonzero(~is_finished, as_tuple=True)
            if len(remaining) == 0:
                break
            state = {key: value[remaining] if value.ndim else value for key, value in state.items()}
            row_indices, context = row_indices[remaining], context.select_images(remaining)
        return result

    def run(self, images: Tensor, step_count: int, context: Context) -> Tensor:
        return self.search(images, step_count, self.prepare(context)).images

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        raise InputError(f"Method '{self.get_name()}' has no single step, so it cannot be the base of another method.")


def compute_margins(logits: Tensor, context: Context) -> Tensor:
    """Return `compute_class_margins` for the classes of `context`."""
    return compute_class_margins(logits, context.classes, context.targeted)


def compute_class_margins(logits: Tensor, classes: Tensor, targeted: bool) -> Tensor:
    """Return the logit difference that separates each row of (N, K) `logits` from success. It is negative on success.

    A row without a prediction, such as an abstention, is a success only for an untargeted attack. A tie is resolved
    as in a prediction, in favor of the first class.
    """
    margins = _MARGIN.of(logits, classes)
    max_logits, predictions = logits.max(1)
    is_success = (predictions == classes) == targeted
    margins = margins if targeted else -margins
    margins = margins.clamp(max=-torch.finfo(margins.dtype).tiny).where(is_success, margins)
    return margins.where(max_logits.isfinite(), torch.inf if targeted else -torch.inf)


def confirm_successes(images: Tensor, is_candidate: Tensor, context: Context) -> Tensor:
    """Return the bool mask of the candidates among `images` that succeed after rounding to the 8-bit grid."""
    (indices,) = torch.nonzero(is_candidate, as_tuple=True)
    is_confirmed = torch.zeros_like(is_candidate)
    if len(indices):
        context = context.select_images(indices)
        logits = context.query_logits(context.threat.round_to_levels(images[indices], context.clean))
        is_confirmed[indices] = compute_margins(logits, context) < 0
    return is_confirmed
