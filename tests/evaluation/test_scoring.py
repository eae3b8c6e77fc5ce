"""`evaluate`."""

import torch
from nets import WrappedModule

import advtransfer as at


def test_evaluate_computes_top5_rate_for_labels_and_targets():
    # Each of the 8 pixels is the logit of one class.
    victim = WrappedModule(torch.nn.Flatten(), lambda pixels: 10 * pixels - 1)
    descending = torch.linspace(1, 0, 8)
    clean = descending.expand(2, 1, 1, 8)
    adversarial = torch.stack([descending.roll(-4), descending.roll(7)]).view(2, 1, 1, 8)
    adversarial[0, 0, 0, 0] = 0
    untargeted_scores = at.evaluate(victim, clean, adversarial, [0, 0])
    assert (untargeted_scores.rate, untargeted_scores.top5_rate) == (1, 0.5)
    targeted_scores = at.evaluate(victim, clean, adversarial, [0, 0], targets=[5, 1])
    assert (targeted_scores.rate, targeted_scores.top5_rate) == (0, 1)
