"""Stopping a transfer attack on each image that it has broken, or that it makes too little progress on."""

import torch

from advtransfer.attacks import Context, Method, State, Threat
from advtransfer.attacks.loop import run_projected_steps
from advtransfer.attacks.methods.search import Search, compute_margins
from advtransfer.core.parts import register_part
from advtransfer.engine.gradients import GradientEngine

# The numbers of steps after which the victim is queried. An image is abandoned if its remaining margin exceeds the
# given multiple of the decrease so far. docs/audit.md states what that costs in attack success.
_MAX_MARGIN_RATIOS = {4: 10, 8: 3, 12: 2, 16: 1.25, 24: 0.8, 32: 0.6, 48: 0.4, 64: 0.3, 80: 0.2}
_STATE_PREFIX = "method."


@register_part("early-stopping", selectable=False)
class EarlyStopping(Search):
    """Runs `method`, and queries the victim a few times to decide which images go on. No query changes a step.

    Args:
        method: The transfer attack's method.
        abandons: Whether to also stop on an image whose margin falls too slowly. That needs informative scores.
    """

    # Only the victim's scores are compared, so the surrogates may run in half precision.
    compares_scores = False
    method: Method
    abandons: bool

    def count_passes(self, model_count: int) -> int | None:
        return self.method.count_passes(model_count)

    def check_setup(self, model_count: int, threat: Threat) -> None:
        self.method.check_setup(model_count, threat)

    def check_surrogates(self, engine: GradientEngine) -> None:
        self.method.check_surrogates(engine)

    def prepare(self, context: Context) -> Context:
        return self.method.prepare(context)

    def advance(self, state: State, step_index: int, step_count: int, context: Context) -> State:
        previous_state = {key.removeprefix(_STATE_PREFIX): state[key] for key in state if key.startswith(_STATE_PREFIX)}
        images, method_state = run_projected_steps(self.method.move, state["images"], previous_state, 1, context)
        if step_index == 0:
            clean_margins = compute_margins(context.query_logits(context.clean), context)
            state = {"clean_margins": clean_margins, "best_margins": torch.full_like(clean_margins, torch.inf)}
            state = {**state, "best_images": images, "is_finished": torch.zeros_like(clean_margins, dtype=torch.bool)}
        state = {**state, "images": images, **{_STATE_PREFIX + key: value for key, value in method_state.items()}}
        if step_index + 1 not in (*_MAX_MARGIN_RATIOS, step_count):
            return state
        images = context.threat.round_to_levels(images, context.clean)
        margins = compute_margins(context.query_logits(images), context)
        best_margins = margins.minimum(state["best_margins"])
        is_finished = margins < 0
        if self.abandons:
            max_ratio = _MAX_MARGIN_RATIOS.get(step_index + 1, 0)
            is_finished |= best_margins > max_ratio * (state["clean_margins"] - best_margins)
        return {**state, "best_images": images, "best_margins": best_margins, "is_finished": is_finished}
