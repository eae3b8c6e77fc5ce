"""`advtransfer compare` and `at.compare_audits`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from synthetic_audits import UNRESOLVED, write_audit

import advtransfer as at
from advtransfer.results.findings import read_findings
from advtransfer.results.paired_interval import compute_paired_interval
from advtransfer.storage.run_directory import RunDirectory

REGRESSION = {("white_box", 8): range(20)}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(baseline=None, candidate=None, **settings):
    """Write the audits v1 and v2 with the given arguments of `write_audit`, and compare them."""
    paths = write_audit("v1", **baseline or {}), write_audit("v2", **candidate or {})
    return at.compare_audits(*paths, **{"max_regression": "2%"} | settings)


def count_changes(comparison):
    return {
        (change.threat_model, round(255 * change.eps)): (change.gained, change.lost) for change in comparison.changes
    }


def edit_image_table(path, edit):
    run_directory = RunDirectory(path)
    run_directory.write_image_table(edit(run_directory.read_image_table()))


def test_changes_count_gained_and_lost_images():
    baseline = {("transfer", 2): [5], ("white_box", 8): [6, 7], ("queries", 8): [8]}
    candidate = {("transfer", 8): [7, 100], ("white_box", 2): [101]}
    comparison = compare(
        {"broken_rows": baseline, "misclassified_rows": [0, 1], "sample_sizes": {2: 16, 8: 16}, "eps_levels": [2, 8]},
        {"broken_rows": candidate, "misclassified_rows": [1, 2, 3], "sample_sizes": {8: 120}, "eps_levels": [2, 8]},
        out="out",
    )
    assert list(count_changes(comparison).items()) == [
        (("clean", 0), (1, 2)),
        (("transfer", 2), (2, 2)),
        (("white_box", 2), (2, 3)),
        (("worst_case", 2), (2, 3)),
        (("transfer", 8), (1, 4)),
        (("queries", 8), (3, 4)),
        (("white_box", 8), (2, 3)),
        (("worst_case", 8), (4, 4)),
    ]
    assert [comparison.changes[5].baseline, comparison.changes[5].candidate] == [
        read_findings(RunDirectory(path)).levels[1].queries for path in ("v1", "v2")
    ]
    change = comparison.changes[3]
    assert (change.baseline.right, change.candidate.right, change.difference) == (197, 196, -1 / 200)
    assert (change.low, change.high) == compute_paired_interval(2, 3, 200)
    assert json.loads(Path("out/compare.json").read_text()) == comparison.model_dump(mode="json")
    table = pd.read_csv("out/compare.csv").query("threat_model == 'worst_case' and eps > 0.03").set_index("id")
    assert list(table.index[table["change"] == "lost"]) == ["image-2", "image-3", "image-100", "image-101"]
    columns = ["label", "change", "baseline_class", "candidate_class"]
    assert table.loc["image-5", columns].tolist() == ["ship", "gained", "cat", "ship"]


@pytest.mark.parametrize(
    ("baseline", "candidate", "expected_status", "expected_text"),
    [
        ({}, {}, 0, "PASS"),
        ({"broken_rows": REGRESSION}, {}, 0, "PASS"),
        ({}, {"broken_rows": REGRESSION}, 1, "at 8/255 fell from 100.0% to 90.0%"),
        ({"broken_rows": {("white_box", 8): range(99)}}, {"misclassified_rows": range(5)}, 1, "clean accuracy fell"),
        ({}, {"broken_rows": {("white_box", 8): range(4)}}, 3, "-2.0 points, but its 95% interval includes"),
        ({"image_count": 182}, {"image_count": 182}, 3, "at least 183 images"),
        ({}, {"diagnostics": [UNRESOLVED]}, 3, UNRESOLVED.evidence),
        ({}, {"diagnostics": [UNRESOLVED], "gate": "transfer"}, 3, UNRESOLVED.evidence),
        ({}, {"gate": "transfer"}, 3, "no better than noise"),
        ({}, {"diagnostics": [UNRESOLVED], "broken_rows": REGRESSION}, 1, "FAIL"),
        ({}, {"has_pending_stage": True}, 3, "candidate's audit is unfinished"),
        ({"has_pending_stage": True}, {"broken_rows": REGRESSION}, 3, "baseline's audit is unfinished"),
        ({}, {"diagnostics": []}, 3, "candidate's audit ran the weaker attacks of version 0.4.0"),
        ({"diagnostics": []}, {}, 0, "baseline's audit ran the weaker attacks"),
        ({"diagnostics": []}, {"broken_rows": REGRESSION}, 3, "baseline's may be overestimated"),
        ({"diagnostics": [UNRESOLVED]}, {"broken_rows": REGRESSION}, 3, "baseline's may be overestimated"),
        ({"diagnostics": []}, {"misclassified_rows": range(20)}, 1, "clean accuracy fell"),
        ({"eps_levels": [2, 8]}, {"eps_levels": [2]}, 0, "only the baseline was audited there: eps 8/255"),
        ({"sample_sizes": {8: 9}, "broken_rows": REGRESSION}, {"sample_sizes": {8: 9}}, 0, "Queries are not compared"),
        ({}, {"size": 64}, 0, "matched by source file"),
        ({}, {"classes": ["ship", "cat", "frog", "dog"]}, 0, "PASS"),
    ],
)
def test_gate_sets_exit_status(run_cli, baseline, candidate, expected_status, expected_text):
    paths = write_audit("v1", **baseline), write_audit("v2", **candidate)
    status, output = run_cli("compare", *paths, "--max-regression", "2%")
    assert status == expected_status and expected_text in output
    assert output.lstrip().startswith({0: "PASS", 1: "FAIL", 3: "INCONCLUSIVE"}[status])


@pytest.mark.parametrize(("diagnostics", "expected"), [({}, None), ({"diagnostics": [UNRESOLVED]}, "inconclusive")])
def test_without_limit_status_is_0_and_nothing_is_written(run_cli, diagnostics, expected):
    comparison = compare(candidate={"broken_rows": REGRESSION, **diagnostics}, max_regression=None)
    paths_before = set(Path().rglob("*"))
    assert comparison.outcome == expected and run_cli("compare", "v1", "v2")[0] == 0
    assert set(Path().rglob("*")) == paths_before


def test_overestimated_candidate_passes_only_on_clean_accuracy():
    comparison = compare(candidate={"diagnostics": [UNRESOLVED]})
    assert [change.outcome for change in comparison.changes] == ["pass", None, None, "inconclusive"]
    assert len(comparison.inconclusive_causes) == 1


def test_unlabeled_candidate_loses_images_with_another_clean_prediction():
    candidate = {"is_labeled": False, "misclassified_rows": range(30), "classes": ["dog", "ship", "cat"]}
    comparison = compare({"is_labeled": False}, candidate)
    assert comparison.outcome == "fail" and set(count_changes(comparison).values()) == {(0, 30)}
    assert "no labels" in comparison.notes[0]


def test_images_are_paired_by_id_and_not_by_row():
    write_audit("v1", {("white_box", 8): [0]})
    write_audit("v2", {("white_box", 8): [3]})
    row_order = [3, 1, 2, 0, *range(4, 200)]
    edit_image_table("v2", lambda table: table.iloc[row_order])
    comparison = at.compare_audits("v1", "v2")
    assert set(count_changes(comparison).values()) == {(0, 0)}
    assert comparison.baseline.data_digest == comparison.candidate.data_digest


@pytest.mark.parametrize(
    ("baseline", "candidate", "message"),
    [
        ({}, {"image_count": 199}, r"1 only in the baseline \(image-199\)"),
        ({}, {"image_count": 202}, "2 only in the candidate"),
        ({}, {"norm": "l2"}, "same --norm"),
        ({}, {"eps_levels": [4]}, "no eps in common"),
        ({}, {"is_labeled": False}, "Only the images of the baseline have labels"),
        ({"norm": "l2"}, {"norm": "l2", "size": 64}, "equal L2 bounds"),
    ],
)
def test_mismatched_audits_are_refused(baseline, candidate, message):
    with pytest.raises(at.InputError, match=message):
        compare(baseline, candidate, out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"source": "other", "digest": "other"}, "different pixels"), ({"label": 0}, r"image-1 \('dog' and 'cat'\)")],
)
def test_changed_image_or_label_is_refused(changes, message):
    compare()
    edit_image_table("v2", lambda table: pd.concat([table[:2].assign(**changes), table[2:]]))
    with pytest.raises(at.InputError, match=message):
        at.compare_audits("v1", "v2")


def test_directory_without_another_finished_audit_is_refused(run_cli):
    compare()
    shutil.rmtree("v2/units")
    shutil.copytree("v1", "study")
    study = RunDirectory("study")
    study.write_manifest(study.read_manifest().model_copy(update={"audit": None}))
    messages = {"v1/../v1": "same run directory", "v2": "no finished image", "study": "no audit", "v3": "no run.json"}
    for path, message in messages.items():
        status, output = run_cli("compare", "v1", path)
        assert status == 2 and message in output


@pytest.mark.parametrize("limit", ["2", 0.5, "-1%", "100%", "nan", "two", ""])
def test_invalid_limit_is_refused(limit):
    with pytest.raises(at.InputError, match="such as 2%"):
        at.compare_audits("v1", "v2", max_regression=limit)


def test_only_own_unedited_files_are_replaced():
    compare(out="out")
    assert at.compare_audits("v1", "v2", max_regression=0.1, out="out").max_regression == 0.1
    assert "10 points" in Path("out/compare.html").read_text()
    Path("foreign").mkdir()
    for directory in ("out", "foreign"):
        Path(directory, "compare.csv").write_text("mine")
        contents_before = {path: path.read_bytes() for path in Path(directory).iterdir()}
        with pytest.raises(at.InputError, match=r"Cannot replace .*compare\.csv"):
            at.compare_audits("v1", "v2", out=directory)
        assert {path: path.read_bytes() for path in Path(directory).iterdir()} == contents_before
    with pytest.raises(at.InputError, match="is a file"):
        at.compare_audits("v1", "v2", out="out/compare.csv")


def test_page_escapes_names_and_contains_no_path():
    models = [{"model": f"/home/secret client/{version}/<b>net.yaml"} for version in ("old", "new")]
    compare(*models, out="out")
    page = Path("out/compare.html").read_text()
    assert "secret" not in page and "<b>net" not in page
    assert ".../old/&lt;b&gt;net.yaml" in page and ".../new/&lt;b&gt;net.yaml" in page


def test_compare_command_does_not_import_torch():
    paths = write_audit("v1"), write_audit("v2")
    command = [sys.executable, "-X", "importtime", "-m", "advtransfer", "compare", *paths, "--out", "out"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "pandas" in modules and "torch" not in modules
