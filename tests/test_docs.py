"""The manual's links, examples, generated API reference and study files."""

import re
import runpy
from collections import Counter
from pathlib import Path

import nets
import pytest
import yaml

import advtransfer as at
from advtransfer.core.specs import expand_sweep
from advtransfer.measures import Measure

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PAGES += sorted(REPOSITORY_ROOT.glob("benchmarks/*/README.md"))
STUDY_FILES = sorted(REPOSITORY_ROOT.glob("benchmarks/claims/*.yaml"))


def read_page(path):
    return path.read_text(encoding="utf-8")


def remove_code_blocks(markdown):
    return re.sub(r"^```.*?^```", "", markdown, flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`. Duplicates get a numeric suffix."""
    headings = re.findall(r"^#+ (.+)$", remove_code_blocks(read_page(page)), re.MULTILINE)
    slug_counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return [f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)]


def find_broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", remove_code_blocks(read_page(page)))
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def expand_sweeps(specs):
    return [expanded_spec for spec in specs for expanded_spec in expand_sweep(spec)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY_ROOT).as_posix())
def test_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](#a-title) [b](page.md#missing) [c](missing.md) [d](https://example.org)\n")
    assert find_broken_links(page) == ["page.md#missing", "missing.md"]


def test_api_reference_matches_generator_output(capsys):
    runpy.run_path(REPOSITORY_ROOT / "docs/make_api_reference.py", run_name="__main__")
    expected = capsys.readouterr().out
    actual = read_page(REPOSITORY_ROOT / "docs/api.md")
    assert actual == expected, "Run: python docs/make_api_reference.py > docs/api.md"


def test_readme_python_example_runs_with_substitute_models(monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", read_page(REPOSITORY_ROOT / "README.md"), re.DOTALL)
    model = at.Model(nets.make_small_net(0))
    monkeypatch.setattr(at, "load_model", lambda name: model)
    images = nets.make_noise_images(2)
    namespace = {"images": images, "labels": model(images).argmax(1)}

    exec(example, namespace)

    assert (namespace["adversarial"] - images).abs().max().item() == pytest.approx(8 / 255, abs=1e-6)
    assert namespace["scores"].correct == 2
    assert capsys.readouterr().out.startswith(f"{namespace['scores'].rate} ")


def test_manual_names_every_study_file():
    documented_names = {name for page in PAGES for name in re.findall(r"[\w-]+\.yaml", read_page(page))}
    assert STUDY_FILES
    assert {path.name for path in STUDY_FILES} <= documented_names


@pytest.mark.parametrize("path", STUDY_FILES, ids=lambda path: path.name)
def test_study_file_specs_build(path):
    # `Study.attacks` defaults to `auto`, so only the file shows whether attacks are set.
    assert yaml.safe_load(read_page(path)).keys() & {"attack", "attacks"}
    study = at.Study.from_file(path)
    for spec in expand_sweeps(study.attacks):
        assert at.attack(spec, norm=study.norm).name == spec
    for spec in expand_sweeps(study.defenses):
        if spec != "none":
            assert spec.startswith(at.defense(spec).get_name())
    for spec in expand_sweeps(study.measures):
        assert spec.startswith(Measure.from_config(spec).get_name())
