"""Runs the examples and commands of docs/extending.md as they appear on the page."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

GUIDE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
SECTIONS = {section.partition("\n")[0]: section for section in GUIDE.split("\n## ")}
# The measured passes of each attack in a section's command. The first attack is the baseline without the example.
ATTACK_SECTION_PASSES = {
    "View": [50, 50, 50],
    "Edit": [10, 10],
    "Loss": [10, 10],
    "FeatureLoss": [11, 11],
    "Estimator": [10, 20],
    "Update": [10, 10],
    "Method": [10, 10],
    "Attack function": [0, 1],
}


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_section(title, run_cli):
    """Write the section's files, run its command, and return the run directory and its summary."""
    for source in find_code_blocks(GUIDE, "yaml") + find_code_blocks(SECTIONS[title], "python"):
        filename = source.partition("\n")[0].removeprefix("# ")
        Path(filename).write_text(source)
    (command,) = find_code_blocks(SECTIONS[title], "sh")
    program, *arguments = shlex.split(command.replace("\\\n", ""))
    status, output = run_cli(*arguments)
    assert (program, status) == ("advtransfer", 0), output
    run_directory = Path(arguments[arguments.index("--out") + 1])
    return run_directory, pd.read_csv(run_directory / "summary.csv")


def test_every_section_with_an_example_is_tested():
    titles = {title for title, section in SECTIONS.items() if find_code_blocks(section, "(?:python|sh)")}
    assert titles == {*ATTACK_SECTION_PASSES, "Transform", "Defense"}


@pytest.mark.parametrize("title", ATTACK_SECTION_PASSES)
def test_attack_example_succeeds_and_differs_from_baseline(project, run_cli, title):
    run_directory, summary = run_section(title, run_cli)
    assert summary["passes"].tolist() == pytest.approx(ATTACK_SECTION_PASSES[title])
    assert summary["fooled"][1:].min() > 0
    images_per_attack = {
        tuple(path.read_bytes() for path in sorted((run_directory / directory).rglob("*.png")))
        for directory in summary["examples"]
    }
    assert len(images_per_attack) == len(summary)


def test_transform_example_changes_predictions(project, run_cli):
    _, summary = run_section("Transform", run_cli)
    undefended, defended = summary[["correct", "fooled"]].to_numpy().tolist()
    assert defended != undefended


def test_defense_example_abstains_on_some_images(project, run_cli):
    _, summary = run_section("Defense", run_cli)
    undefended, defended = summary["abstained"].tolist()
    assert undefended == 0 < defended < summary["images"][1]
