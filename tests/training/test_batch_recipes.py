"""The training recipes."""

import pytest
import torch
from helpers import run_test_study
from nets import make_stripe_images

import advtransfer as at
from advtransfer.training.batch_recipes import Recipe


@pytest.mark.parametrize(
    "recipe",
    ["plain", "fgsm:eps=0.1", "least-likely:eps=0.1", "gaussian-noise", "ensemble-adversarial:eps=0.1,models={card}"],
)
def test_recipe_trains_accurate_mnist_model_with_loadable_card(data_directory, tmp_path, recipe):
    def train_linear_model(directory_name, recipe_spec):
        settings = {"limit": 1000, "epochs": 3, "batch_size": 32, "recipe": recipe_spec}
        return at.train("fnn0", data_directory / "mnist/train.parquet", tmp_path / directory_name, **settings)

    if "{card}" in recipe:
        train_linear_model("auxiliary", "plain")
    log = train_linear_model("model", recipe.format(card=tmp_path / "auxiliary/model.yaml"))
    assert log["train_accuracy"] > 0.8
    card = str(tmp_path / "model/model.yaml")
    summary = run_test_study(
        tmp_path / "run", images=data_directory / "mnist/test.parquet", limit=100, surrogates=card, victims=card
    )
    assert summary["correct"][0] > 70


@pytest.mark.parametrize("recipe", ["fgsm", "least-likely"])
def test_adversarial_recipe_perturbs_half_of_batch_in_expected_direction(project, recipe):
    model = at.load_model("a.yaml")
    images, labels = make_stripe_images(16, 0)
    inputs = Recipe.from_config(f"{recipe}:eps=1/255").transform_batch(model, images, labels)
    assert torch.equal(inputs[8:], images[8:])
    assert (inputs - images).abs().max() <= 2 / 255 + 1e-6
    log_probability_change = model(inputs).log_softmax(1) - model(images).log_softmax(1)
    if recipe == "fgsm":
        assert (log_probability_change[range(8), labels[:8]] < 0).all()
    else:
        assert (log_probability_change[range(8), model(images[:8]).argmin(1)] > 0).all()
