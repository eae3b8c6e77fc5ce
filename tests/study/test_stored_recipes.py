"""A run directory keeps the recipe definitions that it began with."""

import json
from pathlib import Path

import pytest
from helpers import read_file_versions, read_run_outputs, run_test_study

import advtransfer as at
from advtransfer.attacks import Attack, GaussianNoise
from advtransfer.attacks.recipes import releases
from advtransfer.attacks.recipes.recipe import override_recipes

RELEASE_RECIPES = releases.list_earlier_recipes()["0.4.0"]
PLUGIN = """
from advtransfer.attacks import View

class Darken(View):
    def apply(self, batch, view_index, rng):
        return batch * 0.9
"""


def run_earlier_study(out="run", functions=RELEASE_RECIPES, **settings):
    with override_recipes(functions):
        return run_test_study(out, **{"limit": 2, "unit_size": 2} | settings)


def read_manifest(out="run"):
    return json.loads(Path(out, "run.json").read_text())


@pytest.mark.parametrize(
    "settings",
    [
        {"attacks": ["dim", "tim", "ti-dim:probability=1", "logit:steps=3,updates=damping", "cfm:steps=2"]},
        {"attacks": ["ssa", "sia"], "budgets": 20},
        {"attacks": ["mgaa:tasks=2", "mgaa:base=dim,tasks=2"], "surrogates": "a.yaml+c.yaml"},
        {"attacks": "dim:views=plugin.py:Darken"},
    ],
    ids=["settings", "budget", "wrapper", "user-part"],
)
def test_extended_run_equals_complete_run_of_earlier_release(project, settings):
    Path("plugin.py").write_text(PLUGIN)
    run_earlier_study(**settings)
    file_versions = read_file_versions("run")
    run_test_study(limit=4, unit_size=2, **settings)
    assert read_file_versions("run").items() > file_versions.items()
    run_earlier_study("expected", limit=4, **settings)
    assert read_run_outputs("run") == read_run_outputs("expected")
    assert any("as release 0.4.0 defined it" in note for note in read_manifest()["notes"])


def test_new_seed_eps_and_budget_use_stored_recipe_and_new_label_does_not(project):
    run_earlier_study(attacks="tim")
    run_test_study(attacks=["tim", "tim:decay=1"], limit=2, seeds=[1], eps="4/255", budgets=3)
    sets = read_manifest()["sets"].values()
    kernel_sizes = [(item["attack"], item["config"]["method"]["update"][0]["kernel_size"]) for item in sets]
    assert kernel_sizes == [("tim", 7), ("tim", 7), ("tim:decay=1", 15)]


def test_attack_object_with_settings_outside_its_label_resumes(project):
    with override_recipes(RELEASE_RECIPES):
        earlier_attack = at.attack("dim", views=GaussianNoise(samples=2)).replace(steps=3)
    run_test_study(attacks=earlier_attack, limit=2)
    stored_sets = read_manifest()["sets"]
    summary = run_test_study(attacks=at.attack("dim", views=GaussianNoise(samples=2)).replace(steps=3), limit=4)
    assert summary["images"].tolist() == [4] and read_manifest()["sets"] == stored_sets
    for changed_attack in ("dim", at.attack("dim", views=GaussianNoise(samples=3)).replace(steps=3)):
        with pytest.raises(at.InputError, match="Mismatch in the settings of attack 'dim'"):
            run_test_study(attacks=changed_attack, limit=4)


@pytest.mark.parametrize(
    ("stored_spec", "spec", "label"),
    [
        ("dim:probability=0.9", "dim", "dim"),
        ("dim:probability=0.7", "dim:probability=0.9", "dim"),
        ("dim:probability=0.7", "dim", "mine"),
        ("dim", "dim:probability=0.7", "dim"),
    ],
)
def test_changed_setting_is_refused(project, stored_spec, spec, label):
    run_test_study(attacks=at.attack(stored_spec).replace(name=label), limit=2)
    with pytest.raises(at.InputError, match=r"Mismatch in the settings .* at method\.views\.0\.probability"):
        run_test_study(attacks=at.attack(spec).replace(name=label), limit=2)


def test_changed_user_code_is_refused(project):
    Path("plugin.py").write_text(PLUGIN)
    run_earlier_study(attacks="dim:views=plugin.py:Darken")
    Path("plugin.py").write_text(PLUGIN.replace("0.9", "0.85"))
    with pytest.raises(at.InputError, match="Mismatch in the code digest"):
        run_test_study(attacks="dim:views=plugin.py:Darken", limit=2)


@pytest.mark.parametrize("release", ["1", "2"])
def test_recipe_with_another_method_and_schedule_resumes_from_each_release(project, monkeypatch, release):
    changed_recipes = {
        "1": {"auto": lambda: Attack(steps=4).with_views(GaussianNoise(samples=2))},
        "2": {"auto": lambda: Attack(steps=7, step_size="eps/2")},
    }
    monkeypatch.setattr(releases, "_CHANGED_RECIPES", changed_recipes)
    run_earlier_study(functions=changed_recipes[release], attacks="auto", budgets=12)
    stored_sets = read_manifest()["sets"]
    summary = run_test_study(attacks="auto", budgets=12, limit=4)
    assert summary["images"].tolist() == [4] and read_manifest()["sets"] == stored_sets
