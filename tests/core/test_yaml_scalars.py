"""Implicit typing of settings that have no schema, and YAML files that are easily mistyped."""

import pytest

from advtransfer.core.errors import InputError
from advtransfer.core.settings import parse_yaml_scalar, read_yaml


@pytest.mark.parametrize(
    ("text", "expected"), [("3", 3), ("1e-5", 1e-5), ("0.5", 0.5), ("true", True), ("null", None), ("'3'", "3")]
)
def test_parse_yaml_scalar_converts_scalars(text, expected):
    value = parse_yaml_scalar(text)
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize("text", ["relu", "a: b", "[" * 3000, "*alias", "=", "2027-13-45"], ids=lambda text: text[:10])
def test_parse_yaml_scalar_keeps_other_text(text):
    assert parse_yaml_scalar(text) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size: 32\nimages:\u00a0photos\nlimit: 4\n", r"no-break spaces \(U\+00A0\) in line 2"),
        ("label-offset: 1\nlabel_offset: 0\n", "both label-offset and label_offset"),
    ],
)
def test_read_yaml_error_names_cause(tmp_path, text, message):
    (tmp_path / "study.yaml").write_bytes(text.encode())
    with pytest.raises(InputError, match=message):
        read_yaml(tmp_path / "study.yaml")
