"""The method of `auto`: one surrogate per step, and an `Ascent` that depends on the image size and the goal."""

from collections.abc import Callable

import torch
from pydantic import PositiveInt
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.ensembles import Ensemble
from advtransfer.attacks.methods.ascent import Ascent
from advtransfer.attacks.methods.method import Method
from advtransfer.attacks.threats import Threat
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.engine.gradients import GradientEngine


@register_part("in-turn")
class RoundRobin(Method):
    """One surrogate per step, in round-robin order, with separate steps for small images and targeted attacks.

    Args:
        usual: The step for untargeted attacks on large images.
        targeted: The step for targeted attacks on large images.
        small: The step for untargeted attacks on small images.
        small_targeted: The step for targeted attacks on small images.
        small_side: The maximum height and width of a small image, in pixels.
    """

    usual: Ascent
    targeted: Ascent
    small: Ascent
    small_targeted: Ascent
    small_side: PositiveInt = 64

    def count_passes(self, model_count: int) -> int:
        return self.usual.count_passes(1)

    def count_setup_passes(self, model_count: int) -> int:
        return self.usual.count_setup_passes(model_count)

    def check_setup(self, model_count: int, threat: Threat) -> None:
        ascents = self._get_ascents().values()
        if len({(ascent.count_passes(1), ascent.count_setup_passes(1)) for ascent in ascents}) > 1:
            raise InputError(
                "usual, targeted, small and small_targeted of method 'in-turn' must have equal pass counts, "
                "so that the cost is known before the images are."
            )
        if any(ascent.ensemble != Ensemble() for ascent in ascents):
            raise InputError("Cannot set weights or fusion: method 'in-turn' uses one surrogate per step.")

    def check_surrogates(self, engine: GradientEngine) -> None:
        for ascent in self._get_ascents().values():
            ascent.check_surrogates(engine)

    def map_ascent(self, transform: Callable[[Ascent], Ascent]) -> Method:
        return self.replace(**{name: transform(ascent) for name, ascent in self._get_ascents().items()})

    def prepare(self, context: Context) -> Context:
        return self._select_ascent(context).prepare(context)

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        step_index = state.get("round_robin_index", torch.tensor(0, device="cpu"))
        available = context.model_mask
        model_mask = available & (available.cumsum(1) == step_index % available.sum(1, keepdim=True) + 1)
        state = {**state, "round_robin_index": step_index + 1}
        return self._select_ascent(context).move(images, state, context.derive_context(model_mask=model_mask))

    def _select_ascent(self, context: Context) -> Ascent:
        if max(context.clean.shape[2:]) <= self.small_side:
            return self.small_targeted if context.targeted else self.small
        return self.targeted if context.targeted else self.usual

    def _get_ascents(self) -> dict[str, Ascent]:
        return {name: getattr(self, name) for name in ("usual", "targeted", "small", "small_targeted")}
