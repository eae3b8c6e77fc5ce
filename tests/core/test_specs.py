"""Parsing of spec strings and expansion of sweeps."""

import pytest

from advtransfer.core.errors import InputError
from advtransfer.core.specs import expand_sweep, parse_spec


@pytest.mark.parametrize(
    ("spec", "expected_name", "expected_settings"),
    [
        ("fgsm", "fgsm", {}),
        ("pgd:steps=5,step_size=2/255", "pgd", {"steps": "5", "step_size": "2/255"}),
        (" pgd : step-size = 2/255 , ", "pgd", {"step_size": "2/255"}),
        ("jpeg(quality=75)", "jpeg", {"quality": "75"}),
        ("mgaa:base=dim(a=1,b=2),tasks=3", "mgaa", {"base": "dim(a=1,b=2)", "tasks": "3"}),
        ("fgsm:views=[warp(a=1,b=2), blend]", "fgsm", {"views": ["warp(a=1,b=2)", "blend"]}),
        ("fgsm:views=[]", "fgsm", {"views": []}),
        ("plugins/my_view.py:Band:width=3", "plugins/my_view.py:Band", {"width": "3"}),
        (r"C:\code\my_view.py:Band", r"C:\code\my_view.py:Band", {}),
        ("fgsm:views=my_view.py:Band", "fgsm", {"views": "my_view.py:Band"}),
    ],
)
def test_parse_spec_returns_name_and_string_settings(spec, expected_name, expected_settings):
    assert parse_spec(spec) == (expected_name, expected_settings)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "Cannot parse spec"),
        ("jpeg(quality=75", "Cannot parse spec"),
        ("pgd:steps", "Cannot parse 'steps'"),
        ("pgd:=5", "Cannot parse '=5'"),
        ("pgd:step-size=1,step_size=2", "sets step_size twice"),
        ("fgsm:views=[warp", "Unbalanced brackets"),
    ],
)
def test_parse_spec_rejects_malformed_spec(spec, message):
    with pytest.raises(InputError, match=message):
        parse_spec(spec)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("pgd:steps=5", ["pgd:steps=5"]),
        ("pgd:a=1|2,b=3 | 4", ["pgd:a=1,b=3", "pgd:a=1,b=4", "pgd:a=2,b=3", "pgd:a=2,b=4"]),
        ("mgaa:base=dim(a=1|2)", ["mgaa:base=dim(a=1)", "mgaa:base=dim(a=2)"]),
    ],
)
def test_expand_sweep_returns_cartesian_product(spec, expected):
    assert expand_sweep(spec) == expected
