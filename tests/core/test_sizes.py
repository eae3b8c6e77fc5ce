"""Parsing, validation and formatting of sizes on the [0, 1] pixel scale."""

import math

import numpy as np
import pytest

from advtransfer.core.errors import InputError
from advtransfer.core.sizes import format_size, parse_size, validate_pixel_range


@pytest.mark.parametrize(
    ("value", "expected"), [("16/255", 16 / 255), (" 1 / 4 ", 0.25), ("0.0627", 0.0627), (0, 0), (2.5, 2.5)]
)
def test_parse_size_accepts_fractions_and_numbers(value, expected):
    assert parse_size(value) == expected


@pytest.mark.parametrize("value", ["", "large", "16/", "1/0", "1/2/3", None])
def test_parse_size_rejects_malformed_value(value):
    with pytest.raises(InputError, match="Cannot parse"):
        parse_size(value)


@pytest.mark.parametrize("value", ["-1/255", -0.1, math.inf, math.nan])
def test_parse_size_rejects_negative_or_nonfinite_value(value):
    with pytest.raises(InputError, match="finite and non-negative"):
        parse_size(value)


def test_validate_pixel_range_suggests_fraction_from_one_upward():
    assert validate_pixel_range(254 / 255) == 254 / 255
    for size in (1, 16):
        with pytest.raises(InputError, match=f"Did you mean {size}/255"):
            validate_pixel_range(size)


def test_format_size_recognizes_every_level_after_float32_rounding():
    for level in range(1, 255):
        assert format_size(float(np.float32(level / 255))) == f"{level}/255"


@pytest.mark.parametrize(("size", "expected"), [(0, "0"), (0.03, "0.03"), (1, "1"), (2, "2")])
def test_format_size_uses_decimal_for_other_values(size, expected):
    assert format_size(size) == expected
