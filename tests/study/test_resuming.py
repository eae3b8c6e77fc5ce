"""Extending and resuming runs: after kills, on full disks, in shards, and after changes that must be refused."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import time
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import read_file_versions, read_results, read_run_outputs, run_test_study, write_modified_card

import advtransfer as at

STUDY_SETTINGS = {
    "surrogates": "a.yaml+c.yaml",
    "attacks": ["vr-igsm:samples=2", "mgaa:tasks=3,inner_steps=1"],
    "defenses": ["none", "gaussian-noise"],
    "unit_size": 3,
}
# Its processes start with everything imported, so a kill interrupts the study and not the imports.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["advtransfer.study.api", "pandas.io.parquet", "pytest"])


def run_in_directory(working_directory, out, shard):
    os.chdir(working_directory)
    run_test_study(out, shard, **STUDY_SETTINGS)


def start_study_process(out, shard=None):
    process = FORKSERVER.Process(target=run_in_directory, args=(Path.cwd(), out, shard))
    process.start()
    return process


def join_processes(*processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0


def count_output_files(out):
    """Return the number of PNG and Parquet files in clean/, examples/ and units/."""
    return len(list(Path(out).glob("[ceu]*/**/*.p*")))


def test_extending_run_computes_only_new_results(project):
    run_test_study(limit=5, unit_size=4)
    for settings in ({}, {"attacks": ["fgsm", "pgd"]}, {"victims": ["b.yaml", "c.yaml"]}, {"limit": 11}):
        versions_before = read_file_versions("run")
        summary = run_test_study(**{"limit": 5} | settings)
        assert versions_before.items() <= read_file_versions("run").items()
        assert (versions_before != read_file_versions("run")) == bool(settings)
    assert summary[["attack", "victim", "images", "partial"]].values.tolist() == [
        ["fgsm", "b.yaml", 11, False],
        ["fgsm", "c.yaml", 5, True],
        ["pgd", "b.yaml", 5, True],
    ]
    for out in ("run", "reference"):
        run_test_study(out, limit=11, attacks=["fgsm", "pgd"], victims=["b.yaml", "c.yaml"])
    columns = ["attack", "victim", "id", "prediction"]
    assert read_results()[columns].equals(read_results("reference")[columns])


def test_run_killed_20_times_equals_uninterrupted_run(project):
    join_processes(start_study_process("reference"))
    rng, file_count = random.Random(0), count_output_files("reference")
    # Each kill comes a random delay after the run has written a random number of files.
    for threshold in sorted([0, 1] + [rng.randrange(file_count * 9 // 10) for _ in range(18)]):
        process = start_study_process("killed")
        while process.is_alive() and count_output_files("killed") < threshold:
            time.sleep(0.005)
        time.sleep(rng.random() * 0.03)
        process.kill()
        process.join()
        assert not Path("killed/report.html").exists()
    join_processes(start_study_process("killed"))
    assert read_run_outputs("killed") == read_run_outputs("reference")


@pytest.mark.parametrize("shards", [("0/2", "1/2"), ("1/3", "2/3", "3/3"), (None, None)])
def test_concurrent_processes_equal_single_process(project, shards):
    join_processes(start_study_process("reference"), *(start_study_process("shared", shard) for shard in shards))
    assert read_run_outputs("shared") == read_run_outputs("reference")


def test_single_shard_leaves_summary_marked_partial(project, run_cli, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    run_test_study(shard="auto", unit_size=3)
    (row,) = pd.read_csv("run/summary.csv").itertuples()
    assert row.partial and row.images < row.planned == 24
    assert "Partial results" in run_cli("report", "run")[1] and "Partial results" in Path("run/report.html").read_text()
    assert run_cli("eval", "run", "--victim", "c.yaml")[0] == 0
    assert not run_test_study(shard="0/2", unit_size=3)["partial"][0]


@pytest.mark.parametrize("max_write_count", [3, 25, 40])
def test_full_disk_keeps_finished_chunks(project, run_cli, monkeypatch, max_write_count):
    command = ["run", "--images", "photos", "--surrogate", "a.yaml", "--attack", "pgd", "--unit-size", 4, "--out"]
    run_cli(*command, "reference")
    remaining_writes, original_replace = iter(range(max_write_count)), Path.replace

    def replace_until_full(source, target):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_full)
        status, output = run_cli(*command, "run")
    assert status == 2 and "the same command resumes" in output
    chunk_versions = {path: version for path, version in read_file_versions("run").items() if path.suffix == ".parquet"}
    assert bool(chunk_versions) == (max_write_count == 40)
    assert run_cli(*command, "run")[0] == 0 and read_run_outputs("run") == read_run_outputs("reference")
    assert chunk_versions.items() <= read_file_versions("run").items()


def modify_weights():
    weights = torch.load("b.pt")
    weights["7.bias"] += 0.01
    torch.save(weights, "b.pt")


def replace_in_file(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("modify_project", "settings", "message"),
    [
        (modify_weights, {}, "weights digest of model 'b.yaml'"),
        (lambda: replace_in_file("nets.py", "nn.SiLU()", "nn.GELU()"), {}, "its code has changed"),
        (lambda: write_modified_card("a.yaml", "a.yaml", std=0.05), {}, r"preprocessing .* of model 'a.yaml'"),
        (lambda: shutil.copy("flat/0004.png", "flat/0000.png"), {}, "different pixels now: 0000"),
        (lambda: replace_in_file("table.csv", "3.png,3", "3.png,2"), {}, "different label"),
        (None, {"limit": 3}, "not in the current selection: 0003"),
        (None, {"size": 20}, r"stored \(3, 16, 16\), current \(3, 20, 20\)"),
        (None, {"precision": "bf16"}, "stored fp32, current bf16"),
        (None, {"labels": "none"}, "presence of labels .* stored True, current False"),
        (None, {"only_correct": True}, "only_correct .* stored False"),
        (None, {"attacks": at.attack("fgsm").replace(random_start=True)}, "at random_start, stored False"),
    ],
)
def test_conflicting_study_is_refused_and_changes_nothing(project, modify_project, settings, message):
    base_settings = {"images": "flat", "labels": "table.csv", "precision": "fp32"}
    run_test_study(**base_settings)
    outputs, manifest = read_run_outputs("run"), Path("run/run.json").read_bytes()
    if modify_project:
        modify_project()
    with pytest.raises(at.InputError, match=message):
        run_test_study(**base_settings | settings)
    assert read_run_outputs("run") == outputs and Path("run/run.json").read_bytes() == manifest


def test_modified_example_is_never_scored(project):
    example_directory = run_test_study()["examples"][0]
    shutil.copy("run/clean/level/01.png", f"run/{example_directory}/level/01.png")
    with pytest.raises(at.InputError, match=r"level/01\.png"):
        at.score_run("run", "c.yaml")
    shutil.rmtree(Path("run/units", Path(example_directory).name))
    assert run_test_study(victims=["b.yaml", "c.yaml"])["images"].tolist() == [24, 24]


def test_newer_format_is_refused(project):
    run_test_study()
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | {"format": 2}))
    with pytest.raises(at.InputError, match="Upgrade"):
        at.write_report("run")


def test_stored_format_1_project_opens_resumes_and_extends(tmp_path, monkeypatch):
    """The archive holds a run, its model cards and its images. It is never written again."""
    zipfile.ZipFile(Path(__file__).parents[1] / "stored/format-1.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    stored_summary, versions_before = pd.read_csv("run/summary.csv"), read_file_versions("run")
    stored_sets = json.loads(Path("run/run.json").read_text())["sets"]
    at.write_report("run")
    pd.testing.assert_frame_equal(pd.read_csv("run/summary.csv")[stored_summary.columns], stored_summary)
    at.run_study("study.yaml", "run")
    assert read_file_versions("run") == versions_before
    at.run_study(at.Study.from_file("study.yaml", limit=6), "run")
    summary = at.score_run("run", "c.yaml")
    assert len(summary) > len(stored_summary) and (summary["images"] == 6).all()
    assert versions_before.items() < read_file_versions("run").items()
    current_sets = json.loads(Path("run/run.json").read_text())["sets"]
    assert current_sets.keys() == stored_sets.keys()
    assert all(stored_sets[key].items() <= current_sets[key].items() for key in stored_sets)
