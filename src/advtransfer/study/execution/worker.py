"""The interface to the models of a study. Arguments and results are picklable, so a worker may be remote."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from advtransfer.attacks import Attack
from advtransfer.core.label_space import Indices
from advtransfer.core.png import Pixels, Shape
from advtransfer.core.random_streams import RandomStreams
from advtransfer.defenses import Defense
from advtransfer.measures import Measure
from advtransfer.storage.manifest import ModelRecord

# One model, or the members of an ensemble.
ModelNames = tuple[str, ...]


@dataclass(frozen=True)
class HardwareInfo:
    description: str
    # How many images of the run's shape are attacked together.
    image_batch_size: int


@dataclass(frozen=True)
class ModelInfo:
    record: ModelRecord
    # From a formula and not from a timing, so that chunk sizes are reproducible.
    seconds_per_pass: float


@dataclass(frozen=True)
class SurrogateInfo:
    """How a surrogate runs on a worker."""

    precision: str
    # The optimized variant of each member, by model name.
    variants: dict[str, str]


@dataclass(frozen=True)
class VictimRequest:
    """A victim that an attack may query."""

    name: str
    defense: Defense | None
    image_ids: Sequence[str]
    # From the victim's classes to the surrogate's, which are the same in some order.
    class_index_map: Indices


@dataclass(frozen=True)
class AttackRequest:
    attack: Attack
    model_names: ModelNames
    # The precision that the example set was planned in.
    precision: str
    clean: Pixels
    # In the surrogate's class order: the labels to leave or, if `targeted`, the targets to reach.
    attack_classes: Indices
    targeted: bool
    rng: RandomStreams
    victim: VictimRequest | None = None


@dataclass(frozen=True)
class MeasureRequest:
    measure: Measure
    surrogate_names: ModelNames
    victim_names: ModelNames
    clean: Pixels
    # The clean images again, for a measure that is not per example set.
    adversarial: Pixels
    # In each model's own class order, by its name; an ensemble's name is "a+b".
    labels: Mapping[str, Indices]
    image_ids: Sequence[str]
    seed: int
    attack: Attack | None


class Worker(Protocol):
    """Keeps a study's models loaded, and runs them on (N, H, W, C) uint8 pixels."""

    # Called with the number of passes after each micro-batch of an attack. A remote worker does not call it.
    progress_callback: Callable[[float], object]

    def describe_hardware(self, shape: Shape) -> HardwareInfo:
        """Return the worker's device, and its batch size for images of `shape` (C, H, W)."""

    def describe_model(self, name: str, shape: Shape) -> ModelInfo:
        """Return what identifies a model in the manifest, and its cost."""

    def compute_gradient_signature(self, name: str, shape: Shape) -> list[float]:
        """Return fixed projections of a model's float32 input gradient on fixed images."""

    def predict_classes(self, names: ModelNames, pixels: Pixels, traits: Mapping[str, Any] | None = None) -> Indices:
        """Return the class of each image. `traits` overrides the models' preprocessing."""

    def check_gradient(self, names: ModelNames, precision: str, pixels: Pixels) -> SurrogateInfo:
        """Take one attack step, and raise `InputError` if no image has a usable gradient."""

    def check_scores(self, names: ModelNames, precision: str, pixels: Pixels) -> SurrogateInfo:
        """Query each image once, and raise `InputError` if no image has a finite output."""

    def check_surrogates(self, attack: Attack, names: ModelNames, shape: Shape) -> None:
        """Raise `InputError` if a part of `attack` does not apply to the models' architectures."""

    def run_attack(self, request: AttackRequest) -> tuple[Pixels, pd.DataFrame]:
        """Return the adversarial images, and a table with each one's passes, queries, seconds, flag and variant."""

    def score_images(self, name: str, defense: Defense | None, pixels: Pixels, ids: Sequence[str]) -> pd.DataFrame:
        """Return a table with each image's prediction, confidence and top5."""

    def compute_margins(self, victim: VictimRequest, pixels: Pixels, classes: Indices, draw_count: int) -> np.ndarray:
        """Return the (N, draw_count) lead of the victim's logit of `classes`, negative where it is not predicted.

        A random victim's draws are independent of the one that `score_images` uses.
        """

    def compute_measure(self, request: MeasureRequest) -> pd.DataFrame:
        """Return the measure's table, whose column `image` is the index in the batch."""
