"""Every experiment of both papers, end to end with small models and few steps."""

import re
from itertools import cycle
from pathlib import Path

import pandas as pd
import pytest
import timm
import torchvision
from helpers import read_file_versions, run_test_study

import advtransfer as at
from advtransfer.attacks import Blur, ResizePad
from advtransfer.attacks.recipes.recipe import override_recipes
from advtransfer.attacks.recipes.releases import list_earlier_recipes
from advtransfer.core.specs import expand_sweep
from advtransfer.models.small.architectures import ARCHITECTURES, PUBLISHED_WEIGHT_DIGESTS
from advtransfer.papers.experiments import list_experiments, load_experiment_parts, load_paper_models
from advtransfer.papers.published import _write_substitution_notes
from advtransfer.storage.run_directory import RunDirectory

REDUCED_SETTINGS = {"steps": "2", "tasks": "2", "inner_steps": "1", "train_models": "2", "points": "3"}


def list_model_names(experiments):
    names = []
    for experiment in experiments:
        names += "+".join(experiment.surrogates).split("+")
        names += experiment.victims
    return list(dict.fromkeys(names))


def list_published_values(experiment):
    values = []
    for values_by_attack in experiment.published.values():
        for values_by_surrogate in values_by_attack.values():
            values += [float(value) for row in values_by_surrogate.values() for value in row if value != "-"]
    return values


def test_list_experiments_returns_all_tables_and_figures_in_order():
    assert list(list_experiments()) == [
        *(f"mgaa/table-{number}" for number in (2, 3, 4, 5, 7, 8, 9, 10, 11, 12)),
        "mgaa/figure-2",
        *(f"vr/table-{number}" for number in range(1, 10)),
        *(f"vr/figure-{number}" for number in range(1, 6)),
    ]


def test_paper_models_exist_in_their_libraries():
    torchvision_names = {
        f"torchvision/{architecture}.{weights.name}"
        for architecture in ("alexnet", "squeezenet1_1")
        for weights in torchvision.models.get_model_weights(architecture)
    }
    known_names = {
        *timm.list_pretrained(),
        *torchvision_names,
        *(f"advtransfer/{name}" for name in PUBLISHED_WEIGHT_DIGESTS),
    }
    for entry in load_paper_models().values():
        assert entry.model is None or entry.model in known_names
        assert entry.train is None or entry.train in ARCHITECTURES


@pytest.mark.parametrize("name", list_experiments())
def test_experiment_attacks_are_valid_at_published_settings(name):
    for experiment in load_experiment_parts(name).values():
        model_count = len(experiment.surrogates[0].split("+"))
        for sweep in experiment.attacks.values():
            for spec in expand_sweep(sweep):
                attack = at.attack(spec)
                attack.method.check_setup(model_count, attack.threat)
                for part in attack.iter_parts():  # the MGAA paper's settings; the other paper uses neither part
                    assert not isinstance(part, Blur) or part.kernel_size == 7
                    assert not isinstance(part, ResizePad) or part.probability == 0.7


@pytest.mark.parametrize("name", list_experiments())
def test_reproduce_runs_experiment_and_exports_results(project, run_cli, name):
    experiments = load_experiment_parts(name).values()
    model_cards = dict(zip(list_model_names(experiments), cycle(["a.yaml", "b.yaml", "c.yaml"])))
    specs = " ".join(f"{experiment.attacks} {experiment.study}" for experiment in experiments)
    options = [f"--model={model_name}={card}" for model_name, card in model_cards.items()]
    options += [f"--set={key}={value}" for key, value in REDUCED_SETTINGS.items() if re.search(rf"\b{key}=", specs)]
    status, output = run_cli("reproduce", name, "--images", "photos", "--limit", 4, *options, "--out", "run")
    assert status == 0
    assert output.index("passes to do") < output.index("Report:")
    for model_name, card in model_cards.items():
        assert f"Substitution: {model_name}: {card}" in output
    run_directories = sorted(path.parent for path in Path("run").rglob("run.json"))
    for experiment, run_directory in zip(experiments, run_directories, strict=True):
        assert "Only the first 4 images" in (run_directory / "report.html").read_text()
        assert set(pd.read_csv(run_directory / "summary.csv")["precision"]) == {"fp32"}
        if experiment.result_table:
            assert (run_directory / f"figures/{experiment.result_table}.pdf").is_file()
        if experiment.published:
            comparison = pd.read_csv(run_directory / "comparison.csv")
            assert sorted(comparison["paper"]) == sorted(list_published_values(experiment))


def test_comparison_pairs_each_result_with_its_published_value(project, run_cli):
    options = ["--model=resnet18=a.yaml", "--model=densenet121=b.yaml", "--model=vgg13_bn=none"]
    status, output = run_cli("reproduce", "vr/table-6", "--images", "photos", *options, "--out", "run")
    assert status == 0
    assert "vgg13_bn: omitted" in output
    row = pd.read_csv("run/comparison.csv").query("surrogate == 'densenet121' and attack == 'vr-IGSM'").iloc[0]
    summary_row = pd.read_csv("run/summary.csv").query("surrogate == 'b.yaml' and victim == 'a.yaml'").iloc[1]
    assert summary_row["attack"].startswith("vr-igsm")
    assert (row["victim"], row["paper"]) == ("resnet18", 84.5)
    assert [row["here"], row["low"]] == pytest.approx([100 * summary_row["rate"], 100 * summary_row["rate_low"]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vr/tabel-2"], "Did you mean 'vr/table-2'"),
        (["vr/table-2a"], "advtransfer train fnn8 --data mnist-train --out models/fnn8"),
        (["vr/table-6", "--model", "resnet81=a.yaml"], "Did you mean 'resnet18'"),
        (["vr/table-6", "--set", "tasks=3"], "Unknown setting"),
        (["vr/table-6", "--model", "resnet18"], "NAME=VALUE"),
    ],
)
def test_reproduce_exits_with_status_2_on_invalid_arguments(project, run_cli, arguments, message):
    status, output = run_cli("reproduce", *arguments, "--out", "run")
    assert status == 2
    assert message in output


def test_reproduce_resumes_sets_that_an_earlier_release_stored_under_other_specs(project, run_cli):
    (experiment,) = load_experiment_parts("mgaa/table-11").values()
    model_cards = dict(zip(list_model_names([experiment]), cycle(["a.yaml", "b.yaml", "c.yaml"])))
    surrogate = "+".join(model_cards[name] for name in experiment.surrogates[0].split("+"))
    earlier_specs = ["ti-dim:steps=2", "mgaa:base=ti-dim,tasks=2,inner_steps=1,train_models=5"]
    with override_recipes(list_earlier_recipes()["0.4.0"]):
        run_test_study(surrogates=surrogate, attacks=earlier_specs, eps="16/255", limit=2, precision="fp32")
    file_versions = read_file_versions("run")
    options = [f"--model={model_name}={card}" for model_name, card in model_cards.items()]
    options += ["--set=steps=2", "--set=tasks=2", "--set=inner_steps=1", "--images=photos", "--limit=2", "--out=run"]
    assert run_cli("reproduce", "mgaa/table-11", *options)[0] == 0
    assert [item.attack for item in RunDirectory("run").read_manifest().sets.values()] == earlier_specs
    assert read_file_versions("run").items() >= file_versions.items()
    assert pd.read_csv("run/comparison.csv")["here"].notna().all()


def test_substitution_notes_replace_only_those_of_the_same_experiment(project):
    run_test_study(limit=2)
    run_directory = RunDirectory("run")
    for name, substitution in [("vr/table-2a", "Kept."), ("vr/table-2", "Replaced."), ("vr/table-2", "New.")]:
        _write_substitution_notes(run_directory, name, [substitution])
    assert run_directory.read_manifest().notes == ["vr/table-2a, substitution: Kept.", "vr/table-2, substitution: New."]
