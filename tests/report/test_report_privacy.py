"""report.html contains no absolute path, and the user's images only on request."""

import base64
import re
import shutil
from pathlib import Path

import pytest
from helpers import run_test_study

import advtransfer as at
from advtransfer.data import datasets
from advtransfer.report.redaction import PathRedactor
from advtransfer.storage.manifest import RunManifest
from advtransfer.study.demo import create_demo_study

OPTIONS = ["--images", "photos", "--surrogate", "a.yaml", "--eps", "16/255", "--limit", 4, "--out", "run"]


def has_embedded_images(out="run"):
    return "data:image/png" in Path(out, "report.html").read_text()


def read_page_text():
    """Return the text of the page and of its figures."""
    page = Path("run/report.html").read_text().replace("<wbr>", "")
    return re.sub(r"data:image/svg\+xml;base64,([^\"]+)", lambda match: base64.b64decode(match[1]).decode(), page)


@pytest.mark.parametrize("command", [["run", "--attack", "fgsm"], ["audit", "b.yaml", "--budget", 4]], ids=str)
def test_own_images_are_embedded_on_request_and_choice_is_stored(project, run_cli, command):
    steps = [
        ([*command, *OPTIONS], False),
        ([*command, *OPTIONS, "--embed-images"], True),
        ([*command, *OPTIONS], True),
        (["report", "run", "--no-embed-images"], False),
        (["report", "run", "--embed-images"], True),
        (["eval", "run", "--victim", "c.yaml"], True),
    ]
    for arguments, expected in steps:
        assert run_cli(*arguments)[0] == 0
        assert has_embedded_images() == expected, arguments


def test_public_data_set_is_embedded_but_local_directory_of_same_name_is_not(project, monkeypatch):
    monkeypatch.setattr(datasets, "fetch_dataset", lambda name: project / "photos")
    run_test_study(images="cifar10", limit=2)
    at.score_run("run", "c.yaml")
    assert has_embedded_images()
    run_test_study(images="cifar10", limit=2, embed_images=False)
    assert not has_embedded_images()
    shutil.copytree("photos", "cifar10")
    run_test_study("local", images="cifar10", limit=2)
    assert not has_embedded_images("local")


def test_demo_embeds_images():
    with create_demo_study() as study:
        assert study.embed_images


def test_page_and_figures_contain_no_absolute_path(project):
    directory = shutil.copytree(project, project.parent / "secret client (secret)")
    shutil.copytree(project, directory / "v2")
    Path(project.parent, "secret code").mkdir()
    plugin = Path(project.parent, "secret code", "mine.py")
    plugin.write_text("def brighten(model, images, labels, eps):\n    return (images + eps).clamp(0, 1)\n")
    examples = run_test_study("source", limit=4)["examples"][0]
    shutil.copytree(Path("source", examples), directory / "theirs")
    shutil.copytree(project, directory / "v1")
    run_test_study(
        images=directory / "photos",
        surrogates=str(directory / "a.yaml"),
        victims=[str(directory / "v1/b.yaml"), str(directory / "v2/b.yaml")],
        attacks=["fgsm", f"{plugin}:brighten"],
        adversarial=str(directory / "theirs"),
        limit=4,
        embed_images=True,
    )
    text = re.sub(r"base64,[^\"]+", "", read_page_text())
    assert "secret" not in text and "pytest" not in text
    for name in (".../a.yaml", ".../v1/b.yaml", ".../v2/b.yaml", ".../mine.py:brighten", ".../theirs"):
        assert f"{name}</text>" in text or f"{name}</td>" in text


def test_audit_page_contains_no_absolute_path(project):
    at.audit(
        str(project / "a.yaml"), project / "photos", "run", surrogates=[str(project / "b.yaml")], budget=2, limit=2
    )
    text = read_page_text()
    assert "pytest" not in text and ".../b.yaml" in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot open '/home/ann/x.pt'.", "Cannot open '.../x.pt'."),
        (r"a+C:\Users\ann\x.pt", "a+.../x.pt"),
        (r'{"file": "C:\\Users\\ann\\x.pt"}', '{"file": ".../x.pt"}'),
        (r"\\server\share\x.pt", ".../x.pt"),
        *((text, text) for text in ("eps=8/255,step_size=eps/4", "google/vit", "../a/b.yaml", "hf://a/b/c", "n / a")),
    ],
)
def test_redact_text_shortens_only_absolute_paths(text, expected):
    manifest = RunManifest(
        shape=(3, 8, 8), labelled=True, only_correct=False, class_count=2, class_names=None, clean_unit=1
    )
    assert PathRedactor(manifest).redact_text(text) == expected
