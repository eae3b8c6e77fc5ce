"""Ensemble fusion against its definition."""

import pytest
import torch
import torch.nn.functional as F
from nets import make_noise_images, make_small_net

import advtransfer as at


@pytest.mark.parametrize("fusion", ["logits", "probabilities", "losses"])
def test_weighted_fusion_matches_definition(fusion):
    models = [make_small_net(seed).double() for seed in range(2)]
    images, labels = make_noise_images(3).double().requires_grad_(), torch.tensor([0, 1, 2])
    first_logits, second_logits = (model(images) for model in models)
    losses = {
        "logits": F.cross_entropy(0.75 * first_logits + 0.25 * second_logits, labels),
        "probabilities": F.nll_loss((0.75 * first_logits.softmax(1) + 0.25 * second_logits.softmax(1)).log(), labels),
        "losses": 0.75 * F.cross_entropy(first_logits, labels) + 0.25 * F.cross_entropy(second_logits, labels),
    }
    (gradient,) = torch.autograd.grad(losses[fusion], images)
    actual = at.attack("fgsm", eps=8 / 255, weights=[3, 1], fusion=fusion)(models, images, labels)
    torch.testing.assert_close(actual, (images + 8 / 255 * gradient.sign()).clamp(0, 1), atol=1e-6, rtol=0)
