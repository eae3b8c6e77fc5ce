"""Validation of settings, and reading of YAML files."""

from typing import Annotated

import pytest
from pydantic import Field, PositiveFloat, PositiveInt

from advtransfer.core.errors import InputError
from advtransfer.core.settings import OneOrMany, Settings, read_yaml


class ExampleSettings(Settings):
    counts: Annotated[OneOrMany[PositiveInt], Field(min_length=1)]
    weights: OneOrMany[PositiveFloat] = ()


def test_one_or_many_accepts_single_item_or_list():
    assert dict(ExampleSettings(counts="3", weights=[0.5, 2])) == {"counts": (3,), "weights": (0.5, 2.0)}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "'counts' is required"),
        ({"count": 1}, "Did you mean 'counts'"),
        ({"counts": []}, "counts: .*at least 1"),
        ({"counts": [1, 0]}, "counts: .*greater than 0, got 0"),
        ({"counts": 1, "weights": "inf"}, "weights: .*finite"),
    ],
)
def test_settings_error_names_invalid_field(values, message):
    with pytest.raises(InputError, match=message):
        ExampleSettings(**values)


def test_read_yaml_keeps_scalars_as_strings_and_drops_null_entries(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text("class-names: [no, 0012]\nlimit: null\n")
    assert read_yaml(path) == {"class_names": ["no", "0012"]}


def make_alias_chain(level_count, width):
    lines = [f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * width)}]" for level in range(level_count)]
    return "\n".join(["a0: &a0 x", *lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: " + "[" * 3000 + "]" * 3000, "limit of 50 levels"),
        ("a: " + "{a: " * 3000 + "}" * 3000, "limit of 50 levels"),
        ("a: &a [*a]", "recursive node"),
        (make_alias_chain(3000, width=1), "limit of 50 levels"),
        (make_alias_chain(9, width=9), "limit of 100,000 values"),
    ],
    ids=["lists", "mappings", "cycle", "deep aliases", "wide aliases"],
)
def test_read_yaml_limits_depth_and_alias_expansion(tmp_path, content, message):
    (tmp_path / "study.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        read_yaml(tmp_path / "study.yaml")


def test_read_yaml_expands_aliases_within_limits(tmp_path):
    (tmp_path / "study.yaml").write_text(make_alias_chain(2, width=2))
    assert read_yaml(tmp_path / "study.yaml")["a2"] == [["x", "x"], ["x", "x"]]
