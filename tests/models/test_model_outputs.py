"""Logits and gradients for probability outputs and tuples."""

import random

import pytest
import torch
from torch import nn

import advtransfer as at

IMAGES = torch.randint(40, 216, (16, 3, 4, 4), generator=torch.Generator().manual_seed(0)) / 255


class ConfidentNet(nn.Module):
    def __init__(self, class_count, head):
        super().__init__()
        self.weight = nn.Parameter(80 * torch.randn(48, class_count, generator=torch.Generator().manual_seed(1)))
        self.head = head

    def forward(self, images):
        return self.head((images.flatten(1) - 0.5) @ self.weight)


def accumulate_in_place(logits):
    total = torch.zeros_like(logits)
    for _ in range(2):
        total += logits.softmax(1)
    total /= 2
    return total


HEADS = {
    "squeeze": (1, lambda logits: logits.sigmoid().squeeze(1)),
    "complement": (1, lambda logits: torch.cat([1 - logits.sigmoid(), logits.sigmoid()], 1)),
    "column": (2, lambda logits: logits.softmax(1)[:, 1]),
    "reshape": (5, lambda logits: logits[:, :, None].softmax(1).flatten(1).float()),
    "average": (5, lambda logits: torch.stack([logits.softmax(1), logits.softmax(-1)]).mean(0)),
    "in-place": (5, accumulate_in_place),
    "subset": (5, lambda logits: torch.cat([logits, logits], 1).softmax(1)[:, :5]),
    "percent": (5, lambda logits: 100 * logits.softmax(1)),
    "log": (5, lambda logits: logits.softmax(1).log()),
    "guarded-log": (5, lambda logits: (logits.softmax(1) + 1e-8).log()),
    "clamp": (5, lambda logits: logits.softmax(1).clamp(1e-7, 1)),
    "exp": (5, lambda logits: logits.log_softmax(1).exp()),
    "matmul": (5, lambda logits: logits.softmax(1) @ torch.eye(5)),
}


@pytest.mark.parametrize("name", HEADS)
def test_saturated_probabilities_give_same_examples_as_logits(name):
    class_count, head = HEADS[name]
    reference = at.Model(ConfidentNet(class_count, nn.Identity()), outputs="logits")
    model = at.Model(
        ConfidentNet(class_count, head), outputs="probabilities" if name in ("squeeze", "column") else "auto"
    )
    labels, attack = reference(IMAGES).argmax(1), at.attack("fgsm")
    assert torch.equal(model(IMAGES).argmax(1), labels)
    assert torch.equal(*(attack(item, IMAGES, labels, precision="fp32") for item in (model, reference)))


OUTPUT_FORMS = [
    lambda logits: logits,
    lambda logits: logits[:, :, None, None],
    lambda logits: logits.squeeze(),
    lambda logits: (logits, logits.sum()),
    lambda logits: [None, logits],
    lambda logits: {"logits": logits, "loss": logits.sum()},
    lambda logits: logits.softmax(1).clone(),
    lambda logits: (logits.log_softmax(1), logits.argmax(1)),
]


@pytest.mark.parametrize("seed", range(24))
def test_wrapper_does_not_change_predictions_or_examples(seed):
    rng = random.Random(seed)
    batch_sizes = rng.choice([[1], [2], [8], range(1, 4), range(1, 99)])
    dtype, images = rng.choice([torch.float32, torch.float64]), IMAGES[: rng.randint(1, 16)]

    def format_output(logits):
        assert len(logits) in batch_sizes
        return OUTPUT_FORMS[seed % len(OUTPUT_FORMS)](logits)

    module, reference = ConfidentNet(5, format_output).to(dtype), ConfidentNet(5, nn.Identity())
    labels, attack = reference(images).argmax(1), at.attack("fgsm")
    assert at.evaluate(module, images, images, labels).correct == len(images)
    assert torch.equal(*(attack(item, images, labels, precision="fp32") for item in (module, reference)))


class TupleNet(nn.Module):
    def __init__(self, feature_count, logits_index):
        super().__init__()
        self.body, self.head, self.logits_index = (
            nn.Linear(48, feature_count),
            nn.Linear(feature_count, 4),
            logits_index,
        )

    def forward(self, images):
        features = self.body(images.flatten(1))
        logits = self.head(features.relu())
        return (features, logits) if self.logits_index else (logits, features)


@pytest.mark.parametrize("feature_count", [3, 9])
@pytest.mark.parametrize(
    ("logits_index", "traits"), [(0, {}), (1, {"classes": list("abcd")}), (1, {"logits_key": "1"})]
)
def test_logits_are_selected_from_tuple(feature_count, logits_index, traits):
    module = TupleNet(feature_count, logits_index)
    assert torch.equal(at.Model(module, **traits)(IMAGES), module(IMAGES)[logits_index])


@pytest.mark.parametrize("feature_count", [3, 4, 9])
def test_features_first_tuple_requires_logits_key(feature_count):
    with pytest.raises(at.InputError, match="Set logits_key"):
        at.evaluate(TupleNet(feature_count, 1), IMAGES, IMAGES)
