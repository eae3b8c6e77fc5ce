"""Square Attack (Andriushchenko et al., 2020, arXiv:1912.00049)."""

from bisect import bisect_left
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.losses import CrossEntropy
from advtransfer.attacks.methods.search import Search, compute_margins
from advtransfer.attacks.methods.square_samplers import select_sampler
from advtransfer.attacks.threats import Threat
from advtransfer.core.parts import register_part
from advtransfer.core.tensors import copy_to_device

# In a search of `_SCHEDULE_LENGTH` queries, the area of the square is halved after each of these.
_HALVING_INDICES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_SCHEDULE_LENGTH = 10_000
# The number of steps whose random numbers are drawn in one call. Changing it changes every result.
_STEPS_PER_DRAW = 128
# The largest float32 below 1. MPS has no float64.
_MAX_DRAW = 1 - 2**-24


@register_part("square")
class Square(Search):
    """Random search that changes one square of the image per step, and keeps the change unless the loss increases.

    Each step is one score query of an image on the 8-bit grid. An image stops at its first success.

    Args:
        initial_area: The fraction of the image that the first square covers.
        from_start: Whether to continue from the attack's starting images, in place of the initial pattern.
    """

    uses_gradients = False
    initial_area: Annotated[float, Field(gt=0, le=1)] = 0.8
    from_start: bool = False

    def count_passes(self, model_count: int) -> int:
        return 0

    def count_queries(self, step_count: int) -> int:
        return step_count

    def check_setup(self, model_count: int, threat: Threat) -> None:
        select_sampler(threat)

    def advance(self, state: State, step_index: int, step_count: int, context: Context) -> State:
        sampler = select_sampler(context.threat)
        if step_index == 0:
            images, state = state["images"], sampler.create_state(context)
            if self.from_start:
                images = context.threat.round_to_levels(images, context.clean)
            else:
                images = sampler.sample_start(state, context)
            losses, margins = _query_losses(images, context)
        else:
            draw_index = (step_index - 1) % _STEPS_PER_DRAW
            if draw_index == 0:
                draws = context.draws.uniform(_STEPS_PER_DRAW * sampler.count_draws(context.clean.shape[1]))
                draws = draws.view(len(draws), _STEPS_PER_DRAW, -1).float().clamp_(max=_MAX_DRAW)
                draws = copy_to_device(context.clean, draws)
                state = {**state, "draws": draws}
            area = self.initial_area * compute_area_factor(step_index - 1, step_count)
            images = sampler.sample_candidate(state, area, state["draws"][:, draw_index], context)
            losses, margins = _query_losses(images, context)
            # Accepting a tie makes the search a random walk on a plateau.
            is_accepted = (losses <= state["best_losses"]) | (margins < 0)
            # With weights of 0 and 1, `lerp` is exact, and several times faster than `where`.
            images = state["best_images"].lerp(images, is_accepted.to(images).view(-1, 1, 1, 1))
            losses = losses.where(is_accepted, state["best_losses"])
            margins = margins.where(is_accepted, state["best_margins"])
        best_point = {"best_images": images, "best_losses": losses, "best_margins": margins}
        return {**state, **best_point, "is_finished": margins < 0}


def compute_area_factor(candidate_index: int, query_count: int) -> float:
    """Return the area of the square of a candidate relative to the first, in a search of `query_count` queries."""
    return 0.5 ** bisect_left(_HALVING_INDICES, candidate_index * _SCHEDULE_LENGTH // query_count)


def _query_losses(images: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """Return the (N,) losses to minimize, which are cross-entropies if the attack is targeted, and the margins."""
    logits = context.query_logits(images)
    margins = compute_margins(logits, context)
    if not context.targeted:
        return margins, margins
    return CrossEntropy().of(logits, context.classes).where(margins.isfinite(), torch.inf), margins
