"""Gradients through a defense or a random model: BPDA and EOT (Athalye et al., 2018)."""

from contextlib import suppress

import torch
from torch import Tensor

from advtransfer.attacks import Sampled
from advtransfer.core.parts import register_part
from advtransfer.core.png import Shape
from advtransfer.core.random_streams import RandomStreams
from advtransfer.defenses import Defense

_RANDOMNESS_TEST_COUNT = 8


@register_part("defended", selectable=False)
class DefenseView(Sampled):
    """The input that a defense passes to its victim. Where that has no gradient, BPDA uses the identity."""

    defense: Defense

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        with suppress(RuntimeError):  # the defense calls NumPy or detaches its output
            output = self._apply_defense(batch.clone(), rng)
            (gradient,) = torch.autograd.grad(output, batch, output.detach() + 1, retain_graph=True)
            if gradient.any():
                return output
        # `fold_in` restarts the streams, so that the defense draws the same numbers again.
        return self._apply_defense(batch.detach().clone(), rng.fold_in()).detach() + (batch - batch.detach())

    def _apply_defense(self, batch: Tensor, rng: RandomStreams) -> Tensor:
        # Defenses expect float32 on the CPU, as when they are scored.
        return self.defense.sample_victim_input(batch.to("cpu", torch.float32), rng).to(batch)


@register_part("repeated", selectable=False)
class RepeatedView(Sampled):
    """Unchanged copies of the image, each of which gets its own draw in a random model."""

    def apply(self, batch: Tensor, view_index: Tensor, rng: RandomStreams) -> Tensor:
        return batch


def is_randomized(defense: Defense, shape: Shape) -> bool:
    """Return whether `defense` passes different inputs to its victim for one image of `shape` (C, H, W)."""
    image = torch.linspace(0, 1, torch.Size(shape).numel()).view(1, *shape)
    outputs = [
        defense.sample_victim_input(image.clone(), RandomStreams.from_image_ids(seed, [""]))
        for seed in range(_RANDOMNESS_TEST_COUNT)
    ]
    return not all(torch.equal(outputs[0], output) for output in outputs[1:])
