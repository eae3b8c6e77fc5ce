"""Magnitudes on the [0, 1] pixel scale, such as `eps` and step sizes. `16/255` is sixteen 8-bit levels."""

import math
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from advtransfer.core.errors import InputError

# The maximum 8-bit level.
MAX_LEVEL = 255
# An upper bound, in levels, on the float32 rounding error of k/255. A larger deviation is a different value.
LEVEL_TOLERANCE = 1e-4
# The maximum number of steps, samples or passes per step, and the maximum pass budget.
MAX_COUNT = 1_000_000
# The cost of a score query on one model. A pass is a forward and a backward pass, which take about equally long.
PASSES_PER_QUERY = 0.5
# The maximum side length of a kernel, or of a grid of blocks or patches.
MAX_SIDE_COUNT = 1024


def parse_size(value: Any) -> float:
    """Convert a number, or a string such as "16/255" or "0.0627", to a finite, non-negative float."""
    try:
        if isinstance(value, str) and "/" in value:
            numerator, _, denominator = value.partition("/")
            size = float(numerator) / float(denominator)
        else:
            size = float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"Cannot parse {value!r} as a size. Use a value such as 16/255 or 0.0627.") from None
    if not 0 <= size < math.inf:
        raise InputError(f"A size must be finite and non-negative, got {value}.")
    return size


def validate_pixel_range(size: float) -> float:
    """Return `size`, or raise an `InputError` if it is 1 or more, which suggests the 0 to 255 scale."""
    if size >= 1:
        raise InputError(f"A size must be below 1 on the [0, 1] pixel scale, got {size:g}. Did you mean {size:g}/255?")
    return size


def restore_level(size: float) -> float:
    """Return k/255 if `size` is just below it because it is written with few decimals, else `size`.

    That is k/255 rounded to three decimals, such as 0.031, or rounded or truncated to more, such as 0.0313.
    """
    level = math.ceil(size * MAX_LEVEL - LEVEL_TOLERANCE)
    decimal_count = -int(Decimal(repr(size)).as_tuple().exponent)
    if decimal_count < 3:
        return size
    max_error = 0.0005 if decimal_count == 3 else 10.0**-decimal_count
    return level / MAX_LEVEL if LEVEL_TOLERANCE < level - size * MAX_LEVEL < max_error * MAX_LEVEL else size


def format_size(size: float) -> str:
    """Format `size` as "k/255" if it is an 8-bit level strictly between 0 and 1, and as a decimal otherwise."""
    level = size * MAX_LEVEL
    is_integer_level = abs(level - round(level)) < LEVEL_TOLERANCE
    return f"{round(level)}/255" if is_integer_level and 0 < size < 1 else f"{size:.6g}"


def format_eps(eps: float, norm: str) -> str:
    """Format the perturbation bound `eps` of the norm "linf" or "l2"."""
    return format_size(eps) if norm == "linf" else f"L2 {eps:g}"


Size = Annotated[float, BeforeValidator(parse_size)]
PixelSize = Annotated[Size, AfterValidator(validate_pixel_range)]
Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]
SideCount = Annotated[int, Field(gt=0, le=MAX_SIDE_COUNT)]
