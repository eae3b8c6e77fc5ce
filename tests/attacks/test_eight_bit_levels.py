"""Images and perturbation bounds that are 8-bit levels up to the precision of their format."""

import json

import pytest
import torch
from helpers import run_test_study
from nets import make_noise_images, make_small_net

import advtransfer as at
from advtransfer.core.tensors import validate_images


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_images_give_float32_result(dtype):
    levels = torch.arange(256).view(1, 1, 16, 16) / 255
    assert torch.equal(validate_images(levels.to(dtype)), levels)
    attack, model, images = at.attack("pgd:steps=2", eps="2/255"), make_small_net(0), make_noise_images(2)
    assert torch.equal(attack(model, images.to(dtype), [0, 1]), attack(model, images, [0, 1]))


def test_half_precision_value_between_levels_is_unchanged():
    images = torch.full((1, 1, 8, 8), 0.5)
    assert torch.equal(validate_images(images.half()), images)


@pytest.mark.parametrize(
    ("eps", "expected_level_count"),
    [("0.0627", 16), (0.031, 8), (0.0313, 8), (0.0039, 1), (0.063, 16), (0.03, 7), (0.05, 12), (0.0625, 15)],
)
def test_decimal_eps_allows_expected_level_count(eps, expected_level_count):
    images = make_noise_images(1)
    adversarial = at.attack("noise", eps=eps)(make_small_net(0), images, [0])
    assert round(float((adversarial - images).abs().max()) * 255) == expected_level_count


def test_l2_eps_is_unchanged():
    assert at.attack("pgd", eps=0.0627, norm="l2").threat.eps == 0.0627


def test_study_records_restored_eps_in_row_of_exact_level(project):
    summary = run_test_study(attacks=["noise"], eps=["0.0627", "16/255"])
    assert set(summary["eps"]) == {16 / 255}
    assert summary["examples"].nunique() == 1
    assert "eps 0.0627 is read as 16/255." in json.loads((project / "run/run.json").read_text())["notes"]
