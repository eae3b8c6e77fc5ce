"""Pass counts, and fitting attacks to a pass budget."""

import pytest
import torch
from helpers import run_test_study

import advtransfer as at
from advtransfer.attacks import ResizeLadder
from advtransfer.attacks.pass_budget import fit_to_pass_budget

SPECS_BY_PASS_COUNT = {
    10: ["pi-fgsm", "sgm", "linbp", "bpa", "ghost", "pna", "tgr"],
    22: ["ila"],
    40: ["fia"],
    50: ["dem"],
    70: ["bfa"],
    110: ["emi-fgsm"],
    150: ["admix"],
    200: ["ssa", "sia", "bsr"],
    210: ["vmi-fgsm", "vni-fgsm", "gra", "ops:neighbors=5,operators=4"],
    300: ["logit", "cfm"],
    400: ["pgn", "mef", "decowa"],
    9010: ["ops"],
}
PASS_COUNTS = {spec: pass_count for pass_count, specs in SPECS_BY_PASS_COUNT.items() for spec in specs}


def test_default_settings_cost_published_pass_counts():
    assert {spec: at.attack(spec).count_passes() for spec in PASS_COUNTS} == PASS_COUNTS
    assert (at.attack("svre").count_passes(3), at.attack("cwa").count_passes(3)) == (270, 60)


@pytest.mark.parametrize("spec", [spec for spec in PASS_COUNTS if ":" not in spec])
def test_fit_uses_most_of_budget_and_changes_steps_only_for_one_pass_per_step(spec):
    attack = at.attack(spec)
    fitted = fit_to_pass_budget(attack, 50, 1)
    assert 40 <= fitted.count_passes() <= 50
    assert fitted.steps == (50 if PASS_COUNTS[spec] == attack.steps else attack.steps)


def test_fit_reduces_view_count_of_multi_view_attack():
    fitted = fit_to_pass_budget(at.attack("vr-igsm"), 50, 1)
    assert (fitted.steps, fitted.method.view_count) == (5, 10)
    assert fit_to_pass_budget(at.attack("dem"), 10, 1).method.views == (ResizeLadder(samples=1),)


def test_fit_rescales_step_size_with_step_count():
    fitted = fit_to_pass_budget(at.attack("mi-fgsm"), 50, 1)
    assert (fitted.steps, fitted.absolute_step_size) == (50, pytest.approx(16 / 255 / 50))


@pytest.mark.parametrize(("budget", "neighbors", "operators"), [(50, 2, 2), (210, 5, 4)])
def test_fit_balances_neighbors_and_operators_of_ops(budget, neighbors, operators):
    expected = at.attack("ops", neighbors=neighbors, operators=operators)
    assert fit_to_pass_budget(at.attack("ops"), budget, 1).method == expected.method


@pytest.mark.parametrize(("spec", "budget"), [("vr-igsm", 4), ("pgn", 10)])
def test_fit_returns_none_below_minimum_cost(spec, budget):
    assert fit_to_pass_budget(at.attack(spec), budget, 1) is None


@pytest.mark.parametrize(
    "spec",
    [
        "vr-igsm:samples=10",
        "mi-fgsm:steps=10",
        "admix:partners=3",
        "ila:guide_steps=10",
        "sgm:views=gaussian-noise(samples=5)",
        "mgaa:base=mi-fgsm,tasks=4",
    ],
)
def test_fit_keeps_explicit_count(spec):
    attack = at.attack(spec)
    pass_count = attack.count_passes(2)
    assert fit_to_pass_budget(attack, 4 * pass_count, 2) == attack
    assert fit_to_pass_budget(attack, pass_count // 3, 2) is None


def test_fit_changes_counts_that_label_does_not_state():
    fitted = fit_to_pass_budget(at.attack("bsr", steps=20), 40, 1)
    assert (fitted.steps, fitted.method.view_count) == (20, 2)
    fitted = fit_to_pass_budget(at.attack("mi-fgsm:step_size=1/255"), 5, 1)
    assert (fitted.steps, fitted.absolute_step_size) == (5, 1 / 255)


def run_three_steps(model, images, labels, eps):
    for _ in range(3):
        images = images.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        images = images + eps / 3 * torch.autograd.grad(loss, images)[0].sign()
    return images


def test_attack_function_runs_within_pass_budget_and_fails_above_it(project):
    assert set(run_test_study(attacks=[run_three_steps], budgets=[3])["passes"]) == {3}
    with pytest.raises(at.InputError, match="took 3 passes per image, but the pass budget is 2"):
        run_test_study("other", attacks=[run_three_steps], budgets=[2])
