"""A received run directory cannot cause a write outside itself."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import run_test_study

import advtransfer as at


@pytest.fixture
def outside_directory(project):
    """An empty directory beside a finished run."""
    run_test_study(limit=2)
    Path("outside").mkdir()
    return project / "outside"


@pytest.mark.parametrize("name", ["figures", "tables", ".advtransfer", "examples", "units", "clean"])
def test_symbolic_link_to_outside_directory_is_refused(outside_directory, name):
    shutil.rmtree(Path("run", name), ignore_errors=True)
    Path("run", name).symlink_to(outside_directory)
    with pytest.raises(at.InputError, match=f"run/{name}"):
        run_test_study(limit=3)
        at.write_report("run", export=True)
    assert not list(outside_directory.iterdir())


def test_symbolic_link_to_outside_file_is_replaced(outside_directory):
    Path("run/summary.csv").unlink()
    Path("run/summary.csv").symlink_to(outside_directory / "file")
    at.write_report("run")
    assert Path("run/summary.csv").is_file() and not list(outside_directory.iterdir())


def test_run_directory_may_be_symbolic_link(outside_directory):
    Path("link").symlink_to("run")
    assert run_test_study("link", limit=3)["images"].tolist() == [3]


@pytest.mark.parametrize("field", ["sets", "victims", "pairs"])
def test_manifest_key_with_path_is_refused(outside_directory, field):
    manifest = json.loads(Path("run/run.json").read_text())
    if field == "pairs":
        manifest["pairs"][0][0] = "../../outside/x"
    else:
        manifest[field]["../../outside/x"] = next(iter(manifest[field].values()))
    Path("run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(at.InputError, match=r"run\.json is damaged.*\.\./\.\./outside/x"):
        at.score_run("run", "c.yaml")
    assert not list(outside_directory.iterdir())
