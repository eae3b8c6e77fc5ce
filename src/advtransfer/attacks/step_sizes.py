"""Step sizes, which are absolute (2/255) or relative to the perturbation bound ("eps/4")."""

import re
from typing import Annotated, Any

from pydantic import PlainValidator

from advtransfer.attacks.threats import Linf, Threat
from advtransfer.core.errors import InputError
from advtransfer.core.sizes import parse_size, validate_pixel_range

_RELATIVE_STEP_PATTERN = re.compile(r"eps(?:/(?P<divisor>\d+(?:\.\d+)?))?")


def _parse_step_size(value: Any) -> float | str:
    match = _RELATIVE_STEP_PATTERN.fullmatch(value.replace(" ", "")) if isinstance(value, str) else None
    number = float(match["divisor"] or 1) if match else parse_size(value)
    if number == 0:
        raise InputError(f"A step size must be positive and finite, got {value}. Use a value such as 2/255 or eps/4.")
    return f"eps/{number:g}" if match else number


StepSize = Annotated[float | str, PlainValidator(_parse_step_size)]


def resolve_step_size(step_size: float | str, threat: Threat) -> float:
    """Return a parsed `StepSize` as a number in the norm of `threat`."""
    if isinstance(step_size, str):
        return threat.eps / float(step_size.removeprefix("eps/"))
    return validate_pixel_range(step_size) if isinstance(threat, Linf) else step_size
