"""Computing results is read-only, and agrees with the written files."""

import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from helpers import run_test_study

import advtransfer as at
from advtransfer.results.findings import read_findings
from advtransfer.results.summary import compute_summary, write_results
from advtransfer.storage.run_directory import RunDirectory


def stat_directory_tree(directory):
    """Return the inode and modification time of `directory` and of everything below it."""
    paths = [Path(directory), *Path(directory).rglob("*")]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def test_reading_results_modifies_no_file_and_creates_no_lock(project):
    at.audit("b.yaml", "photos", "run", surrogates=["a.yaml"], eps="8/255", budget=2, limit=8)
    run_test_study(attacks=["fgsm", "i-fgsm:steps=2"], defenses=["none", "jpeg"], measures="capacity", limit=8)
    run_directory = RunDirectory("run")
    shutil.rmtree(run_directory.scratch_directory)
    Path("run/summary.csv").unlink()
    expected_stats = stat_directory_tree("run")
    assert {"passes", "destruction", "capacity"} <= set(at.measures_of("run"))
    assert not compute_summary(run_directory).empty
    assert read_findings(run_directory) is not None
    assert stat_directory_tree("run") == expected_stats


def test_measures_of_rejects_directory_without_manifest(tmp_path):
    with pytest.raises(at.InputError, match="not a run directory"):
        at.measures_of(tmp_path)
    assert not list(tmp_path.iterdir())


def test_compute_summary_equals_written_summary_for_unfinished_run(project):
    run_test_study(victims=["b.yaml", "c.yaml"], unit_size=8)
    shutil.rmtree(next(Path("run/units").glob("fgsm*/c-yaml*")))
    next(Path("run/units").glob("fgsm*/b-yaml*/16.parquet")).unlink()
    run_directory = RunDirectory("run")
    summary = compute_summary(run_directory)
    assert summary["images"].tolist() == [16, 0]
    pd.testing.assert_frame_equal(summary, write_results(run_directory))
    assert len(pd.read_parquet("run/results.parquet")) == 16


def test_write_report_reads_all_chunks_once(project, monkeypatch):
    run_test_study(victims=["b.yaml", "c.yaml"])
    read_chunks = RunDirectory.read_chunks
    read_counts = Counter()

    def count_full_reads(self, key, stage, row_range=None):
        if row_range is None:  # the gallery reads only the first rows
            read_counts[key, stage] += 1
        return read_chunks(self, key, stage, row_range)

    monkeypatch.setattr(RunDirectory, "read_chunks", count_full_reads)
    at.write_report("run")
    # The attack's chunks, and each victim's clean and adversarial chunks.
    assert list(read_counts.values()) == [1] * 5
