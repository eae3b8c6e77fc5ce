"""Run directories with a victim whose forward pass is random."""

import json
from pathlib import Path

import nets
import pytest
import torch
from helpers import run_test_study

import advtransfer as at


def test_random_victim_is_reported_and_not_mixed_with_unseeded_results(project):
    victim = nets.WrappedModule(at.load_model("b.yaml"), before=lambda x: x + 0.01 * torch.randn_like(x))
    run_test_study(victims=victim, limit=4)
    assert "WrappedModule has a random forward pass" in Path("run/report.html").read_text()
    manifest = json.loads(Path("run/run.json").read_text())
    del manifest["models"]["WrappedModule"]["is_random"]  # as 0.4.0 wrote it
    Path("run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(at.InputError, match="randomness of model 'WrappedModule'"):
        run_test_study(victims=victim, limit=8)


def test_random_victim_is_never_fooled_at_eps_zero(project):
    victim = nets.WrappedModule(at.load_model("b.yaml"), before=lambda x: x + 0.3 * torch.randn_like(x))
    summary = run_test_study(victims=victim, eps=0, check=False)
    assert 0 < summary["correct"][0] < 24 and summary["rate"][0] == 0
