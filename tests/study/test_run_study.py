"""A study from its settings to its run directory."""

import json
import shutil
from pathlib import Path

import nets
import pandas as pd
import pytest
import torch
from helpers import load_saved_images, read_file_versions, read_results, run_test_study, save_images

import advtransfer as at

PLUGIN_SOURCE = """
import torch
from advtransfer.attacks import View

class Identity(View):
    def apply(self, rows, copy, draws):
        return rows * 1

def take_step(model, images, labels, eps):
    images.requires_grad_()
    loss = torch.nn.functional.cross_entropy(model(images), labels, reduction="sum")
    return images + 9 * eps * torch.autograd.grad(loss, images)[0].sign()
"""
# Four ways to write FGSM.
PLUGIN_STUDY = """
images: photos
surrogate: a.yaml
victim: b.yaml
eps: 8/255
precision: fp32
attacks:
  - fgsm
  - plugin.py:take_step
  - {name: i-fgsm, steps: 1}
  - name: part-tree
    steps: 1
    method: {part: ascent, views: [plugin.py:Identity], update: [normalize, {part: steepest}]}
"""


def test_summary_has_product_of_settings_and_matches_saved_images(project):
    shutil.copy("a.yaml", "same.yaml")
    run_test_study(
        surrogates=["a.yaml", "a.yaml+c.yaml"],
        victims=["b.yaml", "same.yaml"],
        attacks=["fgsm", "vr-igsm:samples=2"],
        eps=["4/255", "8/255"],
        defenses=["none", "jpeg:quality=90"],
    )
    summary = pd.read_csv("run/summary.csv", keep_default_na=False)
    assert len(summary) == 32 == len(summary.drop_duplicates(["attack", "surrogate", "victim", "defense", "eps"]))
    assert set(summary["passes"]) == {1, 2, 10, 20} and summary["rate"].nunique() > 3
    image_table = read_results().drop_duplicates("id")
    clean, labels = load_saved_images("run/clean", image_table["id"]), image_table["label"].tolist()
    for row in summary.itertuples():
        victim, adversarial = at.load_model(row.victim), load_saved_images(f"run/{row.examples}", image_table["id"])
        scores = at.evaluate(victim, clean, adversarial, labels, eps=row.eps, defense=row.defense or None)
        assert (scores.correct, scores.fooled) == (row.correct, row.fooled)
        assert scores.raw_rate == pytest.approx(row.raw_rate)
        assert row.white_box == (row.victim == "same.yaml")


def test_study_saves_same_images_as_python_call(project):
    example_directory = run_test_study(attacks="dim", seeds=5)["examples"][0]
    ids, labels = read_results()["id"], read_results()["label"].tolist()
    clean = load_saved_images("run/clean", ids)
    expected = at.attack("dim", eps=8 / 255)(at.load_model("a.yaml"), clean, labels, ids=ids, seed=5)
    assert torch.equal(load_saved_images(f"run/{example_directory}", ids), expected)


def test_part_trees_and_plugins_run_like_builtin_attacks(project):
    Path("plugin.py").write_text(PLUGIN_SOURCE)
    Path("study.yaml").write_text(PLUGIN_STUDY)
    summary = at.run_study("study.yaml", "run")
    assert summary["passes"].tolist() == pytest.approx([1] * 4) and summary["fooled"].nunique() == 1
    assert read_results()["linf"].max() == pytest.approx(8 / 255)
    Path("plugin.py").write_text(PLUGIN_SOURCE.replace("rows * 1", "rows * 2"))
    with pytest.raises(at.InputError, match="code digest"):
        at.run_study("study.yaml", "run")


def test_score_run_needs_neither_source_images_nor_surrogate(project):
    expected = run_test_study("reference", victims="c.yaml", defenses="gaussian-noise", targeted=True)
    run_test_study(targeted=True)
    versions_before = read_file_versions("run")
    shutil.rmtree("photos")
    Path("a.pt").unlink()
    summary = at.score_run("run", "c.yaml", "gaussian-noise")
    assert versions_before.items() < read_file_versions("run").items()
    confidences = read_results().query("victim == 'c.yaml'")["confidence"]
    assert confidences.tolist() == read_results("reference")["confidence"].tolist()
    assert summary["fooled"][1] == expected["fooled"][0]


def test_images_with_zero_gradient_are_flagged_in_report(project):
    save_images("flat", torch.zeros(1, 3, nets.SIZE, nets.SIZE), ["black.png"])
    masked = nets.WrappedModule(at.load_model("a.yaml"), before=lambda x: x * (x.mean((1, 2, 3), keepdim=True) > 0.1))
    assert run_test_study(images="flat", surrogates=masked)["flagged"][0] == 1
    assert read_results().query("flag != ''")["id"].tolist() == ["black"]
    assert "1 of 25 images of fgsm" in Path("run/report.html").read_text()
    with pytest.raises(at.InputError, match="zero gradient on every image"):
        run_test_study("other", surrogates=nets.WrappedModule(masked, torch.Tensor.detach))


@pytest.mark.parametrize(("switch", "is_optimized"), [("1", True), ("0", False)])
def test_manifest_and_chunks_record_surrogate_variant(project, monkeypatch, switch, is_optimized):
    monkeypatch.setenv("ADVTRANSFER_OPTIMIZE", switch)
    run_test_study(precision="fp32")
    (example_set,) = json.loads(Path("run/run.json").read_text())["sets"].values()
    variant = example_set["variants"]["a.yaml"]
    assert variant.startswith("fp32") and ("channels-last" in variant) == is_optimized
    assert set(pd.read_parquet(next(Path("run/units").glob("fgsm*/attack/0.parquet")))["variant"]) == {variant}
