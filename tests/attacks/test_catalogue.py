"""The generated catalog of attacks and parts."""

import runpy
from pathlib import Path

import pytest

from advtransfer import attacks

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def test_catalog_equals_generator_output(capsys):
    runpy.run_path(DOCS_DIRECTORY / "make_catalogue.py", run_name="__main__")
    assert capsys.readouterr().out == (DOCS_DIRECTORY / "catalogue.md").read_text()


@pytest.mark.parametrize("base_name", ["View", "Edit", "Loss", "Estimator", "Update", "Method"])
def test_package_exports_every_catalog_class(base_name):
    part_classes = getattr(attacks, base_name).list_builtins().values()
    assert part_classes and {part_class.__name__ for part_class in part_classes} <= set(attacks.__all__)
