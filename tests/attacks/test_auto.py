"""The default attack."""

import pandas as pd
import pytest
import torch
from helpers import load_first_images
from nets import make_hybrid_net, make_noise_images, make_small_net

import advtransfer as at
from advtransfer.attacks.pass_budget import fit_to_pass_budget

LABELS = torch.tensor([0, 1, 2])
TARGETS = LABELS + 1


def test_auto_is_default_attack(project, run_cli):
    status, output = run_cli("run", "--images", "photos", "--surrogate", "a.yaml", "--victim", "b.yaml", "--out", "run")
    assert status == 0, output
    row = pd.read_csv("run/summary.csv").iloc[0]
    assert (row["attack"], row["passes"]) == ("auto", 100) and row["rate"] > 0.8
    assert at.attack().name == "auto"


@pytest.mark.parametrize("model_count", [1, 3, 4])
@pytest.mark.parametrize("budget", [1, 7, 110])
def test_auto_uses_entire_pass_budget_for_any_model_count(model_count, budget):
    assert fit_to_pass_budget(at.attack("auto"), budget, model_count).count_passes(model_count) == budget


def test_auto_uses_surrogates_in_round_robin_order():
    result = at.attack("auto:steps=7").run([make_small_net(seed) for seed in range(3)], make_noise_images(3), LABELS)
    assert result.model_passes.tolist() == [[3, 2, 2]] * 3


@pytest.mark.parametrize(
    ("field", "width", "targets"),
    [("small", 64, None), ("small_targeted", 64, TARGETS), ("usual", 66, None), ("targeted", 66, TARGETS)],
)
def test_auto_selects_ascent_by_image_size_and_targets(field, width, targets):
    auto, images, model = at.attack("auto:steps=3"), make_noise_images(3, shape=(3, 20, width)), make_hybrid_net(0)
    expected = auto.replace(method=getattr(auto.method, field))(model, images, LABELS, targets=targets)
    assert torch.equal(auto(model, images, LABELS, targets=targets), expected)


@pytest.mark.parametrize("targets", [None, TARGETS])
def test_auto_output_on_large_image_is_independent_of_batch(targets):
    auto, models = at.attack("auto:steps=4"), [make_hybrid_net(0), make_small_net(1)]
    images = make_noise_images(3, shape=(3, 70, 66)).double()
    single_output = auto(models, images[2:], LABELS[2:], targets=None if targets is None else targets[2:])
    assert torch.equal(single_output, auto(models, images, LABELS, targets=targets)[2:])


@pytest.mark.parametrize("targets", [None, TARGETS])
def test_auto_runs_on_model_without_editable_ops(targets):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d((1, 2)), torch.nn.Flatten())
    images = make_noise_images(3, shape=(3, 66, 66))
    assert at.attack("auto:steps=2").run(model, images, LABELS, targets=targets).flags == [""] * 3


def test_auto_rejects_ensemble_weights():
    with pytest.raises(at.InputError, match="one surrogate per step"):
        at.attack("auto:weights=[1,2]").count_passes(2)


def test_auto_transfers_better_than_mi_fgsm_between_pretrained_models(data_directory, resnet18):
    images, labels = load_first_images(data_directory / "nips17", 16, 224)
    victim = at.load_model("resnet50.a1_in1k")

    def count_successes(name):
        adversarial = at.attack(name, eps="8/255", steps=10)(resnet18, images, labels)
        return at.evaluate(victim, images, adversarial, labels).fooled

    assert count_successes("auto") >= count_successes("mi-fgsm") + 3
