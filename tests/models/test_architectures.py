"""The small architectures and their published weights."""

import hashlib

import pytest
import torch
from nets import make_noise_images

import advtransfer as at
from advtransfer.models.small import architectures
from advtransfer.models.small.defended_networks import CustomLossModule, KWinnersTakeAll
from advtransfer.models.small.modern_networks import ShakeShakeBlock


@pytest.mark.parametrize("name", [name for name in architectures.ARCHITECTURES if not name.startswith("adv-")])
def test_architecture_returns_logits_and_finite_gradient_for_every_parameter(name):
    network = architectures.build_architecture(name, shape=(3, 16, 16), num_classes=7)
    images, labels = make_noise_images(2, shape=(3, 16, 16)), torch.tensor([0, 6])
    if isinstance(network, CustomLossModule):
        network.compute_training_loss(images, labels).backward()
    else:
        network(images)[:, labels].sum().backward()
    for key, parameter in network.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key
    assert network.eval()(images).shape == (2, 7)


def test_k_winners_take_all_keeps_largest_fifth_of_activations():
    activations = torch.arange(-15.0, 5).view(1, 5, 2, 2) + 0.5
    assert KWinnersTakeAll()(activations).flatten().tolist() == [0] * 16 + [1.5, 2.5, 3.5, 4.5]


def test_shake_shake_block_is_random_only_in_training_mode():
    block, inputs = ShakeShakeBlock(4, 4, stride=1), torch.rand(3, 4, 5, 5)
    assert not torch.equal(block(inputs), block(inputs))
    block.eval()
    torch.testing.assert_close(block(inputs), inputs + (block.left(inputs) + block.right(inputs)) / 2)


def test_published_weights_load_only_with_matching_digest(cifar_cards, tmp_path, monkeypatch):
    reference_model = at.load_model(cifar_cards["resnet20"])
    state_dict = {f"module.{key}": tensor for key, tensor in reference_model.module.state_dict().items()}
    checkpoint_path = tmp_path / "checkpoint"
    torch.save({"best_prec1": 91.7, "state_dict": state_dict}, checkpoint_path)
    digest = hashlib.sha256(checkpoint_path.read_bytes()).hexdigest()
    checkpoint_path.rename(tmp_path / f"resnet20-{digest[:8]}.th")
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr(architectures, "PUBLISHED_WEIGHTS_URL", tmp_path.as_uri())
    monkeypatch.setattr(architectures, "user_cache_path", lambda *args, **kwargs: tmp_path / "cache")

    monkeypatch.setitem(architectures.PUBLISHED_WEIGHT_DIGESTS, "resnet20.cifar10", digest[:8] + "0" * 56)
    with pytest.raises(at.InputError, match="invalid hash"):
        at.load_model("advtransfer/resnet20.cifar10")

    monkeypatch.setitem(architectures.PUBLISHED_WEIGHT_DIGESTS, "resnet20.cifar10", digest)
    images = make_noise_images(1, shape=(3, 32, 32))
    assert torch.equal(at.load_model("advtransfer/resnet20.cifar10")(images), reference_model(images))
