"""Auto-PGD (Croce and Hein, 2020, arXiv:2003.01690)."""

from collections.abc import Callable
from functools import cache
from typing import Self

import torch
from pydantic import NonNegativeInt, model_validator
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.methods.ascent import Ascent
from advtransfer.attacks.methods.method import Method
from advtransfer.attacks.methods.search import Search, SearchResult, compute_margins, confirm_successes
from advtransfer.attacks.threats import Threat
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.tensors import broadcast_per_image
from advtransfer.engine.gradients import GradientEngine

# The weight of the projected step. The previous move has the rest.
_STEP_WEIGHT = 0.75
# The step size is halved if the loss increased in at most this fraction of the steps since the last checkpoint.
_MIN_INCREASE_FRACTION = 0.75
# As fractions of the step count: the first interval between checkpoints, its decrement, and the shortest interval.
_FIRST_INTERVAL, _INTERVAL_DECREMENT, _MIN_INTERVAL = 0.22, 0.03, 0.06


@register_part("apgd")
class Apgd(Search):
    """Projected gradient ascent with momentum, whose step size is halved for each image whose loss stalls.

    Under L-inf the loss is evaluated on the 8-bit grid. The result is the successful point of highest loss or,
    without one, the point of highest loss.

    Args:
        ascent: The views, edits, ensemble and loss. Its estimator and updates must be the defaults.
        rivals: If positive, an untargeted attack runs once toward each of this many most likely wrong classes, on
            the images that the earlier runs left correct.
        stop_early: Whether to stop at an image's first success. That saves passes, but transfers poorly.
    """

    # The first step evaluates the starting point.
    min_steps = 2
    ascent: Ascent = Ascent()
    rivals: NonNegativeInt = 0
    stop_early: bool = False

    @model_validator(mode="after")
    def _validate_ascent(self) -> Self:
        ascent = self.ascent
        if ascent.loss.uses_features or (ascent.estimator, ascent.update) != (Ascent().estimator, Ascent().update):
            raise InputError("APGD has its own step rule and needs logits. Remove estimator, updates or feature loss.")
        return self

    def count_passes(self, model_count: int) -> int:
        return self.ascent.count_passes(model_count) * max(self.rivals, 1)

    def count_setup_passes(self, model_count: int) -> int:
        return self.ascent.count_setup_passes(model_count)

    def count_queries(self, step_count: int) -> int:
        # One query ranks the rivals, and one confirms the result of each run. `stop_early` may confirm every step.
        rival_query_count = 1 + self.rivals if self.rivals else 0
        return rival_query_count + self.stop_early * step_count * max(self.rivals, 1)

    def prepare(self, context: Context) -> Context:
        return self.ascent.prepare(context)

    def check_setup(self, model_count: int, threat: Threat) -> None:
        self.ascent.check_setup(model_count, threat)

    def check_surrogates(self, engine: GradientEngine) -> None:
        self.ascent.check_surrogates(engine)

    def map_ascent(self, transform: Callable[[Ascent], Ascent]) -> Method:
        return self.replace(ascent=transform(self.ascent))

    def search(self, images: Tensor, step_count: int, context: Context) -> SearchResult:
        if not self.rivals or context.targeted:
            return super().search(images, step_count, context)
        margins = images.new_full((len(images),), torch.inf)
        result = SearchResult(images.clone(), -margins, margins)
        for rank, rival_classes in enumerate(rank_rivals(context.query_logits(context.clean), self.rivals, context).T):
            (indices,) = torch.nonzero(result.margins >= 0, as_tuple=True)
            if len(indices) == 0:
                break
            rival_context = context.derive_context("rival", rank, rival_classes=rival_classes).select_images(indices)
            start = rival_context.sample_start() if rank else images
            rival_result = super().search(start, step_count, rival_context)
            # A success on the views, or before rounding, must not exclude the image from the later runs.
            is_confirmed = confirm_successes(rival_result.images, rival_result.margins < 0, rival_context)
            margins = rival_result.margins.where(is_confirmed, rival_result.margins.clamp(min=0))
            merge_results(result, SearchResult(rival_result.images, rival_result.losses, margins), indices)
        return result

    def advance(self, state: State, step_index: int, step_count: int, context: Context) -> State:
        state = self._evaluate(state, context) if step_index else self._evaluate(_initialize(state, context), context)
        if interval := _list_checkpoints(step_count).get(step_index):
            state = _adapt_step_size(state, interval)
        if step_index == step_count - 1:
            return state
        images, threat = state["images"], context.threat
        step = threat.compute_steepest_step(state["gradient"])
        moved = threat.project(
            torch.addcmul(images, step, broadcast_per_image(state["step_size"], step)), context.clean
        )
        if step_index:
            moved = (images - state["previous_images"]).add_(images).lerp_(moved, _STEP_WEIGHT)
            moved = threat.project(moved, context.clean)
        return {**state, "images": moved, "previous_images": images}

    def _evaluate(self, state: State, context: Context) -> State:
        """Return `state` with the gradient at its images, and with the best point updated."""
        images = context.threat.round_iterate(state["images"], context.clean)
        gradient, losses, logits = self.ascent.gradient.evaluate(images, context)
        margins = compute_margins(logits, context).where(losses.isfinite(), torch.inf)
        is_success, was_success = margins <= 0, state["best_margins"] <= 0
        is_better = torch.where(is_success == was_success, losses > state["best_losses"], is_success)
        is_better_image = is_better.view(-1, 1, 1, 1)
        return {
            **state,
            "gradient": gradient,
            "losses": losses,
            "increase_counts": state["increase_counts"] + (losses > state["losses"]),
            "best_images": images.where(is_better_image, state["best_images"]),
            "best_gradient": gradient.where(is_better_image, state["best_gradient"]),
            "best_losses": losses.where(is_better, state["best_losses"]),
            "best_margins": margins.where(is_better, state["best_margins"]),
            "is_finished": confirm_successes(images, is_better & is_success & self.stop_early, context),
        }


def rank_rivals(logits: Tensor, count: int, context: Context) -> Tensor:
    """Return up to `count` wrong classes per image by descending (N, K) `logits`, shape (N, min(count, K - 1))."""
    wrong_logits = logits.nan_to_num().scatter(1, context.classes[:, None], -torch.inf)
    return wrong_logits.topk(min(count, logits.shape[1] - 1)).indices


def merge_results(result: SearchResult, partial_result: SearchResult, indices: Tensor) -> None:
    """Update the rows `indices` of `result` in place, where `partial_result` has a lower margin."""
    is_better = partial_result.margins < result.margins[indices]
    result.images[indices[is_better]] = partial_result.images[is_better]
    result.losses[indices[is_better]] = partial_result.losses[is_better]
    result.margins[indices[is_better]] = partial_result.margins[is_better]


def _initialize(state: State, context: Context) -> State:
    images = state["images"]
    zeros = images.new_zeros(len(images))
    return {
        "images": images,
        "step_size": zeros + context.step_size,
        "losses": zeros + torch.inf,
        "increase_counts": zeros,
        "best_images": images,
        "best_gradient": torch.zeros_like(images),
        "best_losses": zeros - torch.inf,
        "best_margins": zeros + torch.inf,
        "checkpoint_losses": zeros - torch.inf,
        "was_halved": zeros == 0,
    }


@cache
def _list_checkpoints(step_count: int) -> dict[int, int]:
    """Return the number of steps since the previous checkpoint, by the step index of each checkpoint."""
    interval, decrement, min_interval = (
        max(int(fraction * step_count), 1) for fraction in (_FIRST_INTERVAL, _INTERVAL_DECREMENT, _MIN_INTERVAL)
    )
    checkpoints, step_index = {}, interval
    while step_index < step_count:
        checkpoints[step_index] = interval
        interval = max(interval - decrement, min_interval)
        step_index += interval
    return checkpoints


def _adapt_step_size(state: State, interval: int) -> State:
    """Halve the step size of each image whose loss has stalled, and return that image to its best point."""
    is_oscillating = state["increase_counts"] <= _MIN_INCREASE_FRACTION * interval
    should_halve = is_oscillating | (~state["was_halved"] & (state["best_losses"] <= state["checkpoint_losses"]))
    should_restart = should_halve.view(-1, 1, 1, 1)
    return {
        **state,
        "images": state["best_images"].where(should_restart, state["images"]),
        "gradient": state["best_gradient"].where(should_restart, state["gradient"]),
        "step_size": (state["step_size"] / 2).where(should_halve, state["step_size"]),
        "increase_counts": torch.zeros_like(state["increase_counts"]),
        "checkpoint_losses": state["best_losses"],
        "was_halved": should_halve,
    }
