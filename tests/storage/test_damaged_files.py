"""Damaged images and chunks in a run directory."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_run_outputs, run_test_study
from PIL import Image

import advtransfer as at
from advtransfer.core.png import decode_png
from advtransfer.report.gallery import build_gallery
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.execution.sources import AttackSource

DAMAGE_FUNCTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:80]),
    "empty": lambda path: path.write_bytes(b""),
    "replaced": lambda path: shutil.copy("flat/0007.png", path),
    "resized": lambda path: Image.new("RGB", (5, 7)).save(path),
}


def damage_first_example(summary, kind):
    path = Path("run", summary["examples"][0], f"{pd.read_parquet('run/images.parquet')['id'][0]}.png")
    DAMAGE_FUNCTIONS[kind](path)
    return str(path.relative_to("run"))


@pytest.mark.parametrize("kind", DAMAGE_FUNCTIONS)
def test_damaged_example_is_named_omitted_and_regenerated(project, run_cli, kind):
    settings = {"limit": 3, "attacks": "pgd", "embed_images": True}
    summary, run_directory = run_test_study(**settings), RunDirectory("run")
    outputs, (items,) = read_run_outputs("run"), build_gallery(run_directory, run_directory.read_manifest()).values()
    name = damage_first_example(summary, kind)

    status, output = run_cli("report", "run")
    assert status == 0 and name in output and name in Path("run/report.html").read_text()
    assert list(build_gallery(run_directory, run_directory.read_manifest()).values()) == [items[1:]]
    run_test_study(**settings)
    assert read_run_outputs("run") == outputs and name not in Path("run/report.html").read_text()


def test_regenerated_example_with_other_pixels_is_not_saved(project, monkeypatch):
    name = damage_first_example(run_test_study(limit=2), "empty")
    monkeypatch.setattr(AttackSource, "create_examples", lambda self, worker, image_table, clean: (clean, None))
    run_test_study(limit=2)
    assert Path("run", name).read_bytes() == b"" and name in Path("run/report.html").read_text()


@pytest.mark.parametrize("name", ["0 2.parquet", "0 (conflicted copy).parquet", "0.sync-conflict-1.parquet"])
def test_sync_copy_of_chunk_is_named_and_ignored(project, run_cli, name):
    run_test_study(limit=3)
    outputs = read_run_outputs("run")
    for path in list(Path("run/units").rglob("0.parquet")):
        shutil.copy(path, path.with_name(name))
    status, output = run_cli("report", "run")
    assert status == 0 and name in output and read_run_outputs("run") == outputs


@pytest.mark.parametrize("row_slice", [slice(0, 0), slice(1, None)], ids=["empty", "shifted"])
def test_chunk_with_wrong_rows_is_named(project, row_slice):
    run_test_study(limit=3)
    path = next(Path("run/units").glob("*/attack/0.parquet"))
    pd.read_parquet(path)[row_slice].to_parquet(path)
    with pytest.raises(at.InputError, match=r"attack/0\.parquet"):
        run_test_study(limit=3)


def test_decode_png_rejects_other_formats():
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "BMP")
    with pytest.raises(OSError, match="cannot identify"):
        decode_png(buffer.getvalue())
