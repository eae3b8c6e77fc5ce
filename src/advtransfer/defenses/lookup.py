"""Builds a `Defense` from a spec."""

import inspect
from typing import Any

from advtransfer.core.specs import parse_spec
from advtransfer.defenses.transforms import Defense


def defense(name: str, **settings: Any) -> Defense:
    """Build a defense.

    Args:
        name: A name from `advtransfer list defenses` or a reference "file.py:Class", optionally with settings, such
            as "jpeg:quality=75".
        **settings: The defense's settings. They override those in `name`.

    Returns:
        A `Defense`, for the `defense` argument of `evaluate` and `audit`, or the `defenses` of a `Study`.

    Raises:
        InputError: If the name or a setting is unknown, or a value is invalid.
    """
    part_name, spec_settings = parse_spec(name)
    return Defense.from_config({"part": part_name} | spec_settings | settings)


def list_defenses() -> dict[str, str]:
    """Return the first docstring line of each built-in defense, by name."""
    return {
        name: (inspect.getdoc(defense_class) or "").partition("\n")[0]
        for name, defense_class in Defense.list_builtins().items()
    }
