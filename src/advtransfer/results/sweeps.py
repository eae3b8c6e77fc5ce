"""Sweep tables: the ASR as a function of one setting while all other settings are constant."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from advtransfer.core.errors import InputError
from advtransfer.core.sizes import parse_size
from advtransfer.core.specs import parse_spec
from advtransfer.results.summary import KEY_COLUMNS, RATE_COLUMNS

# For each column of specs, the prefix of its settings in table names.
_SETTING_PREFIXES = {"attack": "", "defense": "defense-"}


def iter_sweep_tables(summary: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield (setting, table) for eps, the pass budget, and each setting in an attack or defense spec.

    The column "value" holds the setting. A table contains the rows along which only that setting varies, and is
    empty if there are none.
    """
    rates = summary[[*KEY_COLUMNS, *RATE_COLUMNS, "passes", "white_box"]]
    tables = {name: rates.assign(value=rates[name].astype(float)).drop(columns=name) for name in ("eps", "budget")}
    for column, prefix in _SETTING_PREFIXES.items():
        settings = dict.fromkeys(setting for spec in rates[column] for setting in parse_spec_leniently(spec)[1])
        for setting in settings:
            remaining_specs, values = zip(*(extract_setting(spec, setting) for spec in rates[column]), strict=True)
            tables[prefix + setting] = rates.assign(**{column: remaining_specs}, value=values)
    for setting, table in tables.items():
        key_columns = [name for name in KEY_COLUMNS if name in table]
        curves = table.dropna(subset="value").groupby(key_columns, dropna=False, sort=False)
        yield setting, curves.filter(lambda curve: curve["value"].nunique() > 1).sort_values("value", kind="stable")


def parse_spec_leniently(spec: str) -> tuple[str, dict[str, Any]]:
    """Return (name, settings), or (`spec`, {}) for text that is not a spec, such as "" or a directory path."""
    try:
        return parse_spec(spec)
    except InputError:
        return spec, {}


def extract_setting(spec: str, setting: str) -> tuple[str, float]:
    """Return `spec` without `setting`, and the setting's value; (`spec`, NaN) if it is absent or not a number."""
    name, settings = parse_spec_leniently(spec)
    text = settings.pop(setting, None)
    if not isinstance(text, str):
        return spec, math.nan
    try:
        magnitude = parse_size(text.removeprefix("-"))
    except InputError:
        return spec, math.nan
    remaining_settings = ",".join(f"{key}={value}" for key, value in settings.items())
    remaining_spec = f"{name}:{remaining_settings}" if remaining_settings else name
    return remaining_spec, -magnitude if text.startswith("-") else magnitude
