"""Module attribute names and tensor shapes are stored in users' weights, so they must never change."""

import hashlib

import pytest
import torch

from advtransfer.models.small.architectures import ARCHITECTURES, build_architecture

# From release 0.4.0. Add an entry for a new architecture; never edit one.
EXPECTED_DIGESTS = {
    "fnn0": "4ac2d8ce7d9e70a3",
    "fnn2": "03c2ed8f4ce63dff",
    "fnn4": "0c3f411ed5930882",
    "fnn8": "32134b8f805190dd",
    "lenet": "bf9d8ea109d63898",
    "resnet20": "910d74d461b0cf82",
    "resnet32": "9ac28ec15f5d6455",
    "resnet44": "fa23be7e7d815077",
    "resnet56": "a3e4f387bf209133",
    "densenet40": "866709f0c96cb4e9",
    "densenet100": "eb8c55c766e58a18",
    "densenet121": "cdc0aaa77341a280",
    "resnet18": "2701173261c7fb62",
    "resnetv2-18": "872f4ea7c7a6cb9b",
    "googlenet": "8b9ff9ff4adf5271",
    "resnext29": "c61d321825fe983d",
    "senet18": "007551ad9eb334ea",
    "regnetx-200mf": "c6cffcbecbd86dca",
    "dla": "ba50865f94166e0b",
    "shake-resnet26": "5d7faae2add3686d",
    "pyramidnet164": "c92107bc2d7e2788",
    "cbam-resnext": "ee05081a6b8e1bd1",
    "adv-resnet18": "2701173261c7fb62",
    "adv-resnet18-ll": "2701173261c7fb62",
    "adv-densenet121": "cdc0aaa77341a280",
    "adv-googlenet": "8b9ff9ff4adf5271",
    "kwta": "2701173261c7fb62",
    "gbz": "4955e79635b7edb4",
    "adp": "275436b2fa2177fa",
}


def compute_layout_digest(name):
    with torch.device("meta"):
        module = build_architecture(name, shape=(3, 32, 32), num_classes=10)
    layout = [(key, tuple(tensor.shape)) for key, tensor in module.state_dict().items()]
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", sorted({*ARCHITECTURES, *EXPECTED_DIGESTS}))
def test_state_dict_keys_and_shapes_are_unchanged(name):
    assert compute_layout_digest(name) == EXPECTED_DIGESTS[name]
