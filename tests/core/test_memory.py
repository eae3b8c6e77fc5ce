"""Refusal of work that does not fit in memory."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import run_test_study

import advtransfer as at
from advtransfer.core import memory
from advtransfer.study.execution import runner


@pytest.mark.parametrize("option", ["--out=run", "--dry-run"])
def test_size_above_container_limit_is_refused_before_any_work(project, run_cli, monkeypatch, option):
    Path("memory.max").write_text("2000000000\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMIT_FILE", Path("memory.max"))
    status, output = run_cli("run", "--images", "photos", "--surrogate", "a.yaml", "--size", 4096, option)
    assert status == 2 and "at least 3.2 GB of memory, but the limit is 2.0 GB" in output
    assert not Path("run").exists()


@pytest.mark.parametrize("allocate", [np.empty, torch.empty], ids=["numpy", "torch"])
def test_failed_allocation_names_size_option(project, monkeypatch, allocate):
    monkeypatch.setattr(runner, "compute_distances", lambda *images: allocate(2**58))
    with pytest.raises(at.InputError, match=r"Out of memory.*--size"):
        run_test_study(limit=2)


def test_other_runtime_errors_are_not_converted():
    with pytest.raises(RuntimeError, match="other"), memory.convert_allocation_errors():
        raise RuntimeError("other")
