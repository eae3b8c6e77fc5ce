"""Parsing of spec strings: `name:key=value,key=part(key=value),key=[1,2]`."""

import math
import re
from typing import Any

from advtransfer.core.errors import InputError

_SPEC_PATTERN = re.compile(
    r"""
    (?P<name> (?:\w:[\\/])? [^:=]+ \.py:\w+   # file.py:name, with an optional Windows drive
            | [^:()]+ )
    (?: :(?P<colon_settings>.*) | \((?P<parenthesized_settings>.*)\) )?
    """,
    re.DOTALL | re.VERBOSE,
)
# It bounds the recursion depth of building a part from a spec.
_MAX_NESTED_SETTING_COUNT = 64
_MAX_SWEEP_SIZE = 10_000
_SWEEP_PATTERN = re.compile(r"(?<==)[^=,()|]+(\|[^=,()|]+)+")


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Split `spec` into its name and settings. Values are unvalidated strings or lists of strings."""
    match = _SPEC_PATTERN.fullmatch(spec.strip())
    if match is None:
        raise InputError(f"Cannot parse spec '{spec}'. Use the form name:setting=value,setting=value.")
    settings: dict[str, Any] = {}
    for item in _split_top_level_items(match["colon_settings"] or match["parenthesized_settings"] or ""):
        key, _, value = item.partition("=")
        key, value = key.strip().replace("-", "_"), value.strip()
        if not key or not value:
            raise InputError(f"Cannot parse '{item}' in spec '{spec}'. Use the form setting=value.")
        if key in settings:
            raise InputError(f"Spec '{spec}' sets {key} twice. Remove one of the values.")
        if value.count("=") > _MAX_NESTED_SETTING_COUNT:
            raise InputError(f"The value of {key} has more than the limit of {_MAX_NESTED_SETTING_COUNT} settings.")
        is_list = value.startswith("[") and value.endswith("]")
        settings[key] = _split_top_level_items(value[1:-1]) if is_list else value
    return match["name"].strip(), settings


def expand_sweep(spec: str) -> list[str]:
    """Return one spec per combination of swept values: `vr-fgsm:samples=5|10` gives two specs."""
    if math.prod(sweep[0].count("|") + 1 for sweep in _SWEEP_PATTERN.finditer(spec)) > _MAX_SWEEP_SIZE:
        raise InputError(f"Spec '{spec}' sweeps more than the limit of {_MAX_SWEEP_SIZE:,} combinations.")
    match = _SWEEP_PATTERN.search(spec)
    if match is None:
        return [spec]
    prefix, suffix = spec[: match.start()], spec[match.end() :]
    expanded_specs = []
    for value in match[0].split("|"):
        expanded_specs += expand_sweep(prefix + value.strip() + suffix)
    return expanded_specs


def _split_top_level_items(text: str) -> list[str]:
    """Split `text` at the commas outside brackets and parentheses, and drop empty items."""
    items = [""]
    depth = 0
    for character in text:
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    if depth != 0:
        raise InputError(f"Unbalanced brackets or parentheses in '{text}'.")
    return [item.strip() for item in items if item.strip()]
