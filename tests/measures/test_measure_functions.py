"""The measure functions, mostly on linear models for which the result is known in closed form."""

import math

import pytest
import torch
from nets import WrappedModule, make_noise_images, make_small_net
from torch import nn

import advtransfer as at

GRAY_IMAGE = torch.full((1, 1, 2, 2), 128 / 255)


def make_linear_model(name, weights, margin):
    """Return a model that predicts class 1 if `weights` @ (the pixel levels - 128) exceeds `margin`, else class 0."""
    weights = torch.tensor(weights, dtype=torch.float32)

    def compute_logits(pixels):
        class_1_logits = ((pixels * 255 - 128) @ weights - margin) / 9
        return nn.functional.pad(class_1_logits[:, None], (1, 0))

    return at.Model(WrappedModule(nn.Flatten(), compute_logits), name=name, outputs="logits")


def test_gradient_cosine_of_linear_models_equals_cosine_of_weights():
    surrogate = make_linear_model("surrogate", [1, 0, 0, 0], 5)
    victims = [make_linear_model("parallel", [2, 0, 0, 0], 5), make_linear_model("oblique", [1, 1, 1, 1], 5)]
    table = at.gradient_cosine(surrogate, victims, GRAY_IMAGE, [0], samples=[3])
    assert table["victim"].tolist() == ["parallel", "oblique", "parallel", "oblique"]
    assert table["samples"].tolist() == [0, 0, 3, 3]
    assert table["cosine"].tolist() == pytest.approx([1, 0.5, 1, 0.5])


def test_gradient_cosine_increases_with_samples_for_oscillating_gradient():
    victim = at.Model(make_small_net(0), name="victim")
    surrogate = WrappedModule(make_small_net(0), before=lambda x: x + 0.01 * torch.sin(300 * x))
    table = at.gradient_cosine(surrogate, victim, make_noise_images(3), [0, 1, 2], samples=[4, 64])
    mean_cosines = table.groupby("samples")["cosine"].mean()
    assert mean_cosines[0] < mean_cosines[4] < mean_cosines[64]
    assert mean_cosines[64] > 0.9


def test_gradient_cosine_rejects_duplicate_victim_names():
    model = make_linear_model("victim", [1, 0, 0, 0], 5)
    with pytest.raises(at.InputError, match="same name"):
        at.gradient_cosine(model, [model, model], GRAY_IMAGE, [0])


def test_perturbation_cosine_of_linear_model_equals_cosine_to_weights():
    adversarial = GRAY_IMAGE + torch.tensor([[1, 1], [0, 0]]) / 255
    cosines = at.perturbation_cosine(make_linear_model("victim", [1, 0, 0, 0], 5), GRAY_IMAGE, adversarial, [0])
    assert cosines.item() == pytest.approx(math.sqrt(0.5))


def test_perturbation_cosine_rejects_zero_gradient():
    with pytest.raises(at.InputError, match="zero or NaN gradient"):
        at.perturbation_cosine(make_linear_model("constant", [0, 0, 0, 0], 5), GRAY_IMAGE, GRAY_IMAGE + 1 / 255, [0])


def test_boundary_map_locates_boundary_of_linear_victim():
    def add_oscillation(images):
        return images + 0.002 * torch.sin(900 * images * images * torch.arange(1, 5).view(2, 2))

    linear_model = make_linear_model("linear", [1, 1, 1, 1], 10)
    surrogate = at.Model(WrappedModule(linear_model, before=add_oscillation), name="surrogate")
    victim = make_linear_model("victim", [1, 1, 1, 1], 18)
    table = at.boundary_map(surrogate, victim, GRAY_IMAGE, [0], samples=4000, reach=8 / 255, points=17)
    victim_rows = table.assign(level=(table["along"] * 255).round()).query("model == 'victim'")
    assert set(table["model"]) == {"surrogate", "victim"}
    assert len(victim_rows) == 17 * 17
    # Four values that each change by 4.5 levels reach the margin of 18, at any orthogonal offset.
    assert set(victim_rows.query("level < 4")["prediction"]) == {0}
    assert set(victim_rows.query("level > 5")["prediction"]) == {1}


def test_least_perturbation_finds_first_level_beyond_margin():
    weights = [1, 1, 0, 0]
    margins = {"small margin": 5, "large margin": 99, "misclassifies": -1}
    victims = [make_linear_model(name, weights, margin) for name, margin in margins.items()]
    surrogate = make_linear_model("surrogate", weights, 5)
    table = at.least_perturbation(at.attack("fgsm"), surrogate, victims, GRAY_IMAGE, [0]).set_index("victim")
    levels = table.loc["small margin", ["eps", "linf", "l1", "l2"]] * 255
    assert levels.tolist() == pytest.approx([3, 3, 1.5, 1.5], abs=1e-3)
    assert list(table.index) == ["small margin", "large margin"]
    assert math.isnan(table.loc["large margin", "eps"])


def test_destruction_rate_counts_only_successful_adversarial_images():
    clean = torch.tensor([0, 0, 0, 200]).view(4, 1, 1, 1) / 255
    adversarial = torch.tensor([90, 120, 140, 120]).view(4, 1, 1, 1) / 255
    # The victim predicts class 1 above level 100. One bit maps levels up to 127 to 0, and the others to 255.
    rate = at.destruction_rate(make_linear_model("victim", [1], -28), clean, adversarial, [0] * 4, "bit-depth:bits=1")
    assert (rate.successes, rate.trials, rate.rate) == (1, 2, 0.5)
