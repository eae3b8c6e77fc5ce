"""The settings of an audit."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from advtransfer.core.errors import InputError
from advtransfer.core.settings import OneOrMany, convert_to_sequence
from advtransfer.core.sizes import Count, parse_size
from advtransfer.storage.manifest import AuditGate
from advtransfer.study.config import CommonSettings

_DEFAULT_LINF_EPS = ("4/255", "8/255", "16/255")


def _parse_accuracy(value: Any) -> float:
    """Parse 0.6, 60 or "60%" as a fraction."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    fraction = number / 100 if number > 1 or text.endswith("%") else number
    if not 0 <= fraction < 1:
        raise InputError(
            f"--fail-under must be an accuracy below 100%, such as 0.6 or 60%, or 8/255=60% for one eps, got {value}."
        )
    return fraction


def _parse_thresholds(value: Any) -> dict[float | None, float]:
    """Parse an accuracy, "eps=accuracy", a list of those, or a mapping by eps. The key None stands for every eps."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [str(item).rpartition("=")[::2] for item in convert_to_sequence(value)]
    thresholds: dict[float | None, float] = {}
    for eps, accuracy in pairs:
        key = None if eps in (None, "") else parse_size(eps)
        if key in thresholds:
            raise InputError(f"--fail-under has two values for {eps or 'every eps'}. Write each as 8/255=60%.")
        thresholds[key] = _parse_accuracy(accuracy)
    return thresholds


class AuditConfig(CommonSettings):
    # They replace the public surrogates.
    surrogates: OneOrMany[Any] = ()
    defense: OneOrMany[Any] = ()
    # A differentiable model with the audited model's outputs.
    twin: Any = None
    # The pass budget of the transfer attack, which then runs in full on every image.
    budget: PositiveInt | None = None
    # The query budget of Square, which then runs on every image.
    queries: Count | None = None
    seed: NonNegativeInt = 0
    fail_under: Annotated[dict[float | None, float], BeforeValidator(_parse_thresholds)] = {}  # noqa: RUF012
    gate: AuditGate = "worst-case"

    def __init__(self, /, **values: Any) -> None:
        thresholds = _parse_thresholds(values.get("fail_under", ()))
        if thresholds and None not in thresholds:
            values.setdefault("eps", list(thresholds))
        if values.get("norm", "linf") == "linf":
            values.setdefault("eps", _DEFAULT_LINF_EPS)
        super().__init__(**values)

    @model_validator(mode="after")
    def _validate_eps(self) -> Self:
        if 0 in self.eps:
            raise InputError("An audit needs every --eps to be above 0.")
        return self
