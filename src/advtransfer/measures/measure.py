"""The interface between a study and its measures."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from advtransfer.attacks import Attack
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part
from advtransfer.models.model import Model


@dataclass(frozen=True)
class MeasureInput:
    """One batch of images, with the models to measure."""

    surrogate: Sequence[Model]
    victims: Sequence[Model]
    # The clean images, float32 (N, C, H, W).
    images: Tensor
    # Class indices (N,) by the name of each victim, and by the surrogate's model names joined with "+".
    labels: Mapping[str, Tensor]
    ids: Sequence[str]
    seed: int
    device: torch.device
    # The example set's attack and images. A measure that is not per example set gets None and the clean images.
    attack: Attack | None
    adversarial: Tensor


@dataclass(frozen=True)
class MeasureSetup:
    """The facts about a run that decide whether a measure applies to it."""

    # Labels are present, the surrogate has all their classes, and images were not filtered by --only-correct.
    can_measure_error: bool
    # The example set comes from an untargeted attack that can be run again.
    has_untargeted_attack: bool
    victims_without_gradients: Sequence[str]


class Measure(Part, ABC):
    """A per-image analysis that a study computes and stores in chunks."""

    # Whether the measure is computed for each example set, rather than once per surrogate on the clean images.
    is_per_example_set: ClassVar[bool] = False
    needs_victim_gradients: ClassVar[bool] = False

    @property
    def max_image_count(self) -> int | None:
        """The number of leading images to measure; None for all."""
        return None

    def check_setup(self, spec: str, setup: MeasureSetup) -> None:
        """Raise `InputError` if this measure, written as `spec`, does not apply to the run."""
        if self.needs_victim_gradients and setup.victims_without_gradients:
            raise InputError(
                f"{spec} needs the victims' gradients, but {setup.victims_without_gradients[0]} is not "
                "differentiable. Remove the measure or that victim."
            )

    @abstractmethod
    def estimate_passes(self, attack_passes: int) -> int:
        """Return the approximate passes per image and model, if the attack costs `attack_passes` per image."""

    @abstractmethod
    def compute(self, inputs: MeasureInput) -> pd.DataFrame:
        """Return any number of rows per image. The column "image" must hold the index into `inputs.images`."""


def list_measures() -> dict[str, str]:
    """Return the one-line description of each built-in measure, by name."""
    return {name: inspect.getdoc(measure_class) or "" for name, measure_class in Measure.list_builtins().items()}
