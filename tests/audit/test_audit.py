"""`advtransfer audit`, from its settings to its findings."""

import itertools
import json
import shutil
from pathlib import Path

import nets
import pandas as pd
import pytest
import torch
from helpers import load_saved_images, read_file_versions, read_results, write_modified_card

import advtransfer as at
from advtransfer.audit import surrogates
from advtransfer.audit.cascade import Cascade
from advtransfer.core.sizes import format_size
from advtransfer.models.small.architectures import CIFAR10_CLASSES
from advtransfer.results.rates import compute_wilson_interval
from advtransfer.study.planning import example_sets

AUDIT_COMMAND = ["audit", "a.yaml", "--images", "photos", "--out", "run", "--budget", "10"]


@pytest.fixture(autouse=True)
def small_public_surrogates(monkeypatch):
    monkeypatch.setattr(surrogates, "IMAGENET_SURROGATES", ("b.yaml", "a.yaml", "c.yaml"))


def run_audit(model="a.yaml", **settings):
    return at.audit(model, "photos", "run", **{"budget": 10, "eps": ["2/255", "8/255"]} | settings)


def read_audit_json():
    return json.loads(Path("run/audit.json").read_text())


def compute_correct_mask(model, directory):
    """Return for each PNG file in run/`directory` whether `model` classifies it correctly."""
    paths = sorted(Path("run", directory).rglob("*.png"))
    labels = torch.tensor([nets.CLASSES.index(path.parent.name) for path in paths])
    return model(load_saved_images(".", [path.with_suffix("") for path in paths])).argmax(1) == labels


def test_findings_match_saved_images(project):
    findings, model, results = run_audit(budget=None), at.load_model("a.yaml"), read_results()
    assert findings.surrogates == ["b.yaml", "c.yaml"] and 0 < findings.passes < 50
    is_clean_correct = is_robust = compute_correct_mask(model, "clean")
    assert findings.clean.right == is_clean_correct.sum() > 20
    for level in findings.levels:
        # Sorted by attack: apgd, auto, noise, and perhaps square.
        directories = results[results["eps"] == level.eps].groupby("attack")["examples"].first()
        for accuracy, directory in zip((level.white_box, level.transfer, level.noise), directories[:3], strict=True):
            is_correct = compute_correct_mask(model, directory)
            assert accuracy.right == (is_clean_correct & is_correct).sum()
            assert (accuracy.low, accuracy.high) == compute_wilson_interval(accuracy.right, 24)
            is_robust = is_robust & is_correct
        assert level.worst_case.right == is_robust.sum()
        is_fooled = pd.read_csv("run/audit.csv")["least_eps"] <= level.eps + 1e-9
        assert is_fooled.sum() == is_clean_correct.sum() - is_robust.sum()
    assert (results["linf"] <= results["eps"] + 1e-6).all()
    assert level.white_box.right <= level.transfer.right < level.noise.right and not findings.masked_gradients
    assert read_audit_json() == findings.model_dump() and findings.outcome is None
    weakest_classes = findings.weakest_classes
    assert {entry.name for entry in weakest_classes} <= set(nets.CLASSES) and weakest_classes[0].images == 6
    correct_counts = [sum(entry.worst_case) for entry in weakest_classes]
    assert correct_counts == sorted(correct_counts)


def test_cascade_attacks_only_surviving_images(project):
    run_audit(budget=None, eps=["4/255", "5/255"])
    results = read_results()
    results["is_broken"] = results["correct"] & results["hit"]
    stages = {(attack[:4], eps): rows.set_index("id") for (attack, eps), rows in results.groupby(["attack", "eps"])}
    small, large = 4 / 255, 5 / 255
    is_settled = (
        stages["apgd", small]["is_broken"] | stages["auto", large]["is_broken"] | stages["nois", large]["is_broken"]
    )
    white_box = stages["apgd", large]
    assert is_settled.any() and white_box["is_broken"][is_settled].all()
    assert ((white_box["passes"] == 0) == (is_settled | ~white_box["correct"])).all()
    assert stages["apgd", small]["passes"].between(1, 9).any()  # stopped at the first success


def test_extended_audit_equals_single_audit(project):
    settings = {"budget": None, "eps": ["1/255", "4/255"]}
    run_audit(**settings, limit=7)
    extended, single = run_audit(**settings), at.audit("a.yaml", "photos", "single", **settings)
    for name in ("transfer", "white_box", "worst_case"):
        assert [getattr(level, name) for level in extended.levels] == [getattr(level, name) for level in single.levels]


def test_stage_with_smaller_chunks_waits_for_its_predecessors(project, monkeypatch):
    expected = at.audit("a.yaml", "photos", "single", eps=["1/255", "4/255"])
    chunk_sizes = itertools.cycle([16, 4, 8])
    monkeypatch.setattr(example_sets, "choose_chunk_size", lambda *_, **__: next(chunk_sizes))
    findings = run_audit(budget=None, eps=["1/255", "4/255"])
    assert [level.worst_case for level in findings.levels] == [level.worst_case for level in expected.levels]


def test_query_sample_is_the_only_part_of_its_summary_row(project):
    (level,) = run_audit(eps="2/255").levels
    summary = pd.read_csv("run/summary.csv")
    (row,) = summary[summary["attack"].str.startswith("square")].itertuples()
    assert 0 < level.queried_images == row.images == row.planned < 24 and not row.partial
    assert level.worst_case.right <= level.queries.right <= level.transfer.right


def test_query_budget_covers_every_image(project):
    (level,) = run_audit(eps="8/255", queries=50).levels
    results = read_results()
    queried = results[results["attack"].str.startswith("square")]
    assert level.queried_images == len(queried) == 24 and queried["queries"].max() <= 50
    assert level.queries.right == (queried["correct"] & ~queried["hit"]).sum()


def test_l2_audit_keeps_its_bound(project):
    (level,) = run_audit(norm="l2", eps=0.5, budget=None).levels
    assert read_results()["l2"].max() <= 0.5 + 1e-6 and level.worst_case.right < level.noise.right - 5


def test_two_class_function_on_tensors_is_audited(project):
    model, (images, labels) = at.load_model("a.yaml"), nets.make_stripe_images(32, seed=5)
    surrogate = at.Model(nets.WrappedModule(at.load_model("b.yaml"), after=lambda logits: logits[:, :2]))
    dataset = torch.utils.data.TensorDataset(images[labels < 2], labels[labels < 2])
    findings = at.audit(lambda x: model(x)[:, :2], dataset, "run", surrogates=surrogate, eps="8/255", budget=2)
    assert findings.clean.right > 12 and findings.levels[0].white_box.right == 0 and not findings.masked_gradients


def test_report_opens_with_outcome_and_is_reproducible(project, run_cli):
    status, output = run_cli(*AUDIT_COMMAND, "--embed-images")
    page, findings = Path("run/report.html").read_text(), read_audit_json()
    assert status == 0 and [format_size(level["eps"]) for level in findings["levels"]] == ["4/255", "8/255", "16/255"]
    assert "NO THRESHOLD" in output and page.index("NO THRESHOLD") < page.index("<h2>")
    for text in (f"{findings['clean']['accuracy']:.1%}", "does not prove robustness"):
        assert text in output and text in page
    assert "Weakest classes" in page and "Adversarial at " in page
    versions_before = read_file_versions("run")
    output = output.removeprefix(f"Importing Python file {project / 'nets.py'}\n")
    assert run_cli(*AUDIT_COMMAND) == run_cli("report", "run", "--export") == (0, output)
    assert read_file_versions("run") == versions_before
    assert Path("run/report.html").read_text() == page and Path("run/figures/audit.svg").is_file()


def test_fail_under_uses_lower_end_of_worst_case_interval(project, run_cli):
    worst_case = run_audit(eps="1/255").levels[0].worst_case
    assert 0.1 < worst_case.low < worst_case.accuracy - 0.05
    cases = [(f"{100 * worst_case.low - 1:.0f}%", 0), (worst_case.low + 0.01, 1)]
    for threshold, expected_status in cases:
        status, output = run_cli(*AUDIT_COMMAND, "--eps", "1/255", "--fail-under", threshold)
        assert status == expected_status and ("FAIL" if expected_status else "PASS") in output
        assert read_audit_json()["passed"] == (expected_status == 0)


def test_gate_on_transfer_is_an_explicit_choice(project):
    settings = {"eps": "4/255", "budget": 2, "surrogates": "c.yaml"}
    (level,) = run_audit(**settings).levels
    threshold = (level.worst_case.low + level.transfer.low) / 2
    assert level.worst_case.low < threshold < level.transfer.low
    assert run_audit(**settings, fail_under=threshold).outcome == "fail"
    assert run_audit(**settings, fail_under=threshold, gate="transfer").levels[0].meets_threshold


def test_transfer_that_is_no_better_than_noise_cannot_pass(project):
    findings = run_audit(eps="1/255", surrogates=nets.make_small_net(9), gate="transfer", fail_under=0.1, check=False)
    assert findings.outcome == "inconclusive" and "no better than noise" in findings.inconclusive_causes[0]


def test_each_eps_takes_its_own_threshold(project, run_cli):
    assert run_cli(*AUDIT_COMMAND, "--fail-under", "1/255=10%", "--fail-under", "16/255=0")[0] == 0
    assert [(level["eps"], level["fail_under"]) for level in read_audit_json()["levels"]] == [
        (1 / 255, 0.1),
        (16 / 255, 0),
    ]
    findings = run_audit(eps=["1/255", "16/255"], fail_under={None: 0.1, 1 / 255: 0.2})
    assert findings.outcome == "fail" and [level.meets_threshold for level in findings.levels] == [True, False]


def test_unfinished_audit_never_passes(project):
    assert run_audit(eps="1/255", fail_under=0, limit=8).passed
    assert run_audit(eps="1/255", fail_under=0).passed
    next(Path("run/units").glob("auto*/attack/8.parquet")).unlink()
    at.write_report("run")
    findings = read_audit_json()
    assert (findings["outcome"], findings["passed"], findings["clean"]["images"]) == ("inconclusive", False, 8)
    shutil.rmtree(next(Path("run/units").glob("auto*")))
    at.write_report("run")
    assert not Path("run/audit.json").exists()


def test_audit_interrupted_before_its_queries_is_inconclusive_and_resumes(project, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Cascade, "list_sample_queries", interrupt)
        run_audit(eps="1/255", fail_under=0)
    assert read_audit_json()["outcome"] == "inconclusive"
    assert run_audit(eps="1/255", fail_under=0).outcome == "pass"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fail-under", "100%"], "below 100%"),
        (["--fail-under", "1"], "0.6 or 60%"),
        (["--fail-under", "nan"], "0.6 or 60%"),
        (["--fail-under", "60%", "--fail-under", "50%"], "two values"),
        (["--eps", "4/255", "--fail-under", "8/255=50%"], "Add it with --eps"),
        (["--gate", "white-box"], "worst-case"),
        (["--eps", "0"], "above 0"),
        (["--budget", "0"], "greater than 0"),
        (["--norm", "l2"], "--eps"),
        (["--defense", "jpeg:quality=50|75"], "one defense"),
        (["--surrogate", "a.yaml"], "is the audited model"),
    ],
)
def test_invalid_audit_option_exits_with_2(project, run_cli, arguments, message):
    status, output = run_cli(*AUDIT_COMMAND, *arguments)
    assert status == 2 and message in output and not Path("run/run.json").exists()


def test_audited_model_under_another_name_is_not_a_surrogate(project):
    findings = run_audit(write_modified_card("a.yaml", "mine.yaml"))
    assert findings.surrogates == ["b.yaml", "c.yaml"] and "a.yaml" not in Path("run/report.html").read_text()


def test_image_size_ignores_surrogates(project):
    model = write_modified_card("a.yaml", "any-size.yaml", size=None)
    run_audit(model, surrogates=[write_modified_card("b.yaml", "larger.yaml", size=18)])
    assert json.loads(Path("run/run.json").read_text())["shape"] == [3, 16, 16]


def test_unlabeled_audit_uses_clean_predictions_as_labels(project, run_cli):
    status, output = run_cli(*AUDIT_COMMAND, "--labels", "none", "--eps", "8/255")
    assert status == 0 and "no labels" in output
    assert set(pd.read_csv("run/audit.csv")["label"]) <= set(nets.CLASSES)


@pytest.mark.parametrize(("threshold", "is_too_small"), [("86%", False), ("87%", True)])
def test_dry_run_lists_stages_and_says_if_sample_is_too_small(project, run_cli, threshold, is_too_small):
    assert 0.86 < compute_wilson_interval(24, 24)[0] < 0.87
    status, output = run_cli(*AUDIT_COMMAND, "--dry-run", "--eps", "2/255", "--fail-under", threshold)
    assert status == 0 and all(name in output for name in ("auto", "noise", "apgd", "square"))
    assert ("too small ever to pass" in output) == is_too_small and not Path("run").exists()


def test_eval_says_that_cascade_examples_underestimate_transfer(project, run_cli):
    run_audit(budget=None, eps="8/255")
    assert "too low" not in Path("run/report.html").read_text()
    status, output = run_cli("eval", "run", "--victim", "c.yaml")
    assert status == 0 and "too low" in output and read_audit_json()["model"] == "a.yaml"


def test_findings_include_only_latest_audit(project):
    undefended, defended = run_audit(), run_audit(defense="bit-depth:bits=6", eps="2/255")
    assert len(defended.levels) == 1 and defended.defense == "bit-depth:bits=6"
    assert run_audit() == undefended


@pytest.mark.parametrize("labels", [None, "none"])
def test_surrogate_with_other_classes_gets_linear_probe(project, labels):
    projection = torch.randn(4, 7, generator=torch.Generator().manual_seed(0))
    module = nets.WrappedModule(at.load_model("b.yaml"), after=lambda logits: logits @ projection.to(logits))
    settings = {"surrogates": [at.Model(module, name="other-task")], "labels": labels, "eps": "8/255"}
    assert run_audit(**settings, limit=8).clean.images == 8
    findings = run_audit(**settings)
    (level,) = findings.levels
    assert findings.heads_fitted_on == 24 and level.transfer.right < level.noise.right - 5
    assert findings.probe_accuracies.popitem()[1] > 0.8
    assert "24 of the images" in Path("run/report.html").read_text()


def test_public_surrogates_match_cifar10_classes():
    cifar10_names = [name.title() for name in reversed(CIFAR10_CLASSES)]
    assert surrogates.choose_public_surrogates(cifar10_names) == surrogates.CIFAR10_SURROGATES
    for class_names in (["ship", "cat"], None):
        assert surrogates.choose_public_surrogates(class_names) == surrogates.IMAGENET_SURROGATES
