"""Gradients through a defense, with BPDA and EOT."""

import nets
import pytest
import torch
from helpers import DEFENSES, load_first_images

import advtransfer as at
from advtransfer.audit.defense_view import DefenseView, is_randomized
from advtransfer.core.random_streams import RandomStreams
from advtransfer.defenses import Transform


class NumpyRounding(Transform):
    def apply(self, images, rng):
        return torch.from_numpy(images.numpy().round(2))


class Quantization(Transform):
    def apply(self, images, rng):
        return (images * 64).round() / 64


class Subsampling(Transform):
    def apply(self, images, rng):
        return images[:, :, ::2, ::2]


@pytest.mark.parametrize(
    "defense", [*map(at.defense, DEFENSES), NumpyRounding(), Quantization(), Subsampling()], ids=repr
)
def test_defense_view_has_gradient_for_every_image(defense):
    batch = nets.make_noise_images(3, shape=(3, 16, 16)).requires_grad_()
    output = DefenseView(defense=defense).apply(batch, torch.zeros(3), RandomStreams.from_image_ids(0, "abc"))
    (gradient,) = torch.autograd.grad(output.sum(), batch)
    assert not torch.equal(output, batch) and gradient.flatten(1).any(1).all()


@pytest.mark.parametrize(
    "defense", [at.defense("jpeg"), at.defense("bit-depth"), NumpyRounding(), Quantization()], ids=repr
)
def test_bpda_keeps_forward_values_and_uses_identity_backward(defense):
    batch, rng = nets.make_noise_images(2).requires_grad_(), RandomStreams.from_image_ids(0, "ab")
    output = DefenseView(defense=defense).apply(batch, torch.zeros(2), rng)
    output_gradient = nets.make_noise_images(2, seed=1)
    assert torch.equal(output, defense.apply(batch.detach(), rng))
    assert torch.equal(torch.autograd.grad(output, batch, output_gradient)[0], output_gradient)


@pytest.mark.parametrize(
    ("name", "expected"), [("jpeg", False), ("rotate", False), ("resize-pad", True), ("smoothing", True)]
)
def test_only_randomized_defenses_are_detected_as_such(name, expected):
    assert is_randomized(at.defense(name), (3, 32, 32)) == expected


def test_attack_through_defense_beats_attack_that_ignores_it(data_directory, cifar_cards):
    images, labels = load_first_images(data_directory / "cifar10/test.parquet", 32, 32)
    model, jpeg = at.load_model(cifar_cards["resnet20"]), at.defense("jpeg")

    def measure_success_rate(*views):
        attack = at.attack("apgd:steps=20", eps="2/255").with_views(*views)
        return at.evaluate(model, images, attack(model, images, labels), labels, defense=jpeg).rate

    assert measure_success_rate(DefenseView(defense=jpeg, samples=1)) > measure_success_rate() + 0.2
