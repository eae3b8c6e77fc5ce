"""Scoring adversarial images from Python."""

import pytest
import torch
from nets import WrappedModule
from scipy.stats import binomtest

import advtransfer as at
from advtransfer.results.rates import compute_wilson_interval


def test_evaluate_counts_success_only_on_correctly_classified_images():
    # The predicted class is the brightest of four pixels.
    victim = WrappedModule(torch.nn.Flatten(), lambda pixels: 10 * pixels - 1)
    class_images, labels = torch.eye(4).view(4, 1, 2, 2), [0, 1, 2, 3]
    clean, adversarial = class_images[[0, 1, 2, 0]], class_images[[1, 1, 3, 0]]
    scores = at.evaluate(victim, clean, adversarial, labels)
    assert (scores.images, scores.correct, scores.fooled, scores.raw_rate) == (4, 3, 2, 0.75)
    assert scores.rate == 2 / 3 and scores.rate_low < scores.rate < scores.rate_high
    targeted_scores = at.evaluate(victim, clean, adversarial, labels, targets=[1, 0, 0, 0])
    assert (targeted_scores.fooled, targeted_scores.raw_rate) == (1, 0.5)
    with pytest.raises(at.InputError, match=r"linf.*8/255"):
        at.evaluate(victim, clean, adversarial, labels, eps=8 / 255)


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 7), (7, 7), (61, 100), (1, 3)])
def test_wilson_interval_matches_scipy(success_count, trial_count):
    expected = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(tuple(expected))
