"""Training hyperparameters, and the learning rate schedule."""

import math
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from advtransfer.core.settings import Settings
from advtransfer.training.batch_recipes import Recipe

DEFAULT_LEARNING_RATES = {"sgd": 0.1, "adam": 0.002}
_WARMUP_FRACTION = 0.25


class Schedule(Settings):
    """The settings of `train`, which documents the fields. Training logs and checkpoints store the field names."""

    recipe: Recipe | None = None
    epochs: PositiveInt = 30
    batch_size: PositiveInt = 128
    optimizer: Literal["sgd", "adam"] | None = None
    learning_rate: PositiveFloat | None = None
    augment: bool | None = None
    limit: PositiveInt | None = None
    size: PositiveInt | None = None
    seed: NonNegativeInt = 0


def compute_learning_rate_factor(elapsed_fraction: float) -> float:
    """Return the one-cycle multiplier of the peak learning rate: linear warmup, then cosine decay."""
    if elapsed_fraction < _WARMUP_FRACTION:
        return elapsed_fraction / _WARMUP_FRACTION
    return (1 + math.cos(math.pi * (elapsed_fraction - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2
