"""What is done with saved images: scoring them on a victim, or computing a measure."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from advtransfer.attacks import Attack
from advtransfer.core.label_space import NO_CLASS, Indices, LabelSpace
from advtransfer.core.png import Pixels
from advtransfer.defenses import Defense
from advtransfer.measures import Measure
from advtransfer.results.rates import ABSTAINED
from advtransfer.storage.manifest import CLEAN_KEY, MeasurementRecord, VictimRecord
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.execution.worker import MeasureRequest, ModelNames, Worker


@dataclass(frozen=True)
class SavedBatch:
    """Consecutive images of one example set, or of the clean set. Pixels are read from the PNG files on first use."""

    run_directory: RunDirectory
    set_key: str
    # The columns id, label, target, digest (of the clean image) and example_digest.
    image_table: pd.DataFrame

    @cached_property
    def pixels(self) -> Pixels:
        return self.run_directory.read_pixels(self.set_key, self.image_table["id"], self.image_table["example_digest"])

    @cached_property
    def clean_pixels(self) -> Pixels:
        return self.run_directory.read_pixels(CLEAN_KEY, self.image_table["id"], self.image_table["digest"])


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    seconds_per_image: float
    # Set if the stage applies only to the first images of the run.
    max_image_count: int | None = None

    def limit_rows(self, row_range: range) -> range:
        """Return the part of `row_range` that this stage applies to."""
        return range(row_range.start, min(row_range.stop, self.max_image_count or row_range.stop))

    @abstractmethod
    def run_batch(self, worker: Worker, batch: SavedBatch) -> pd.DataFrame:
        """Return a table with one row per image of `batch`."""


@dataclass(frozen=True, kw_only=True)
class ScoringStage(Stage):
    """Scores images on one victim behind one defense."""

    record: VictimRecord
    defense: Defense | None
    label_space: LabelSpace
    # From the run's classes to the victim's.
    class_index_map: Indices

    def run_batch(self, worker: Worker, batch: SavedBatch) -> pd.DataFrame:
        image_table = batch.image_table
        table = worker.score_images(self.record.victim, self.defense, batch.pixels, image_table["id"].tolist())
        table["class"] = [self._get_class_name(prediction) for prediction in table["prediction"]]
        table["label"] = self.class_index_map[image_table["label"]]
        table["target"] = self.class_index_map[image_table["target"]]
        return table

    def _get_class_name(self, prediction: int) -> str:
        return "(abstains)" if prediction == ABSTAINED else self.label_space.get_name(prediction)


@dataclass(frozen=True, kw_only=True)
class MeasureStage(Stage):
    """Computes one measure, for one surrogate or one example set."""

    record: MeasurementRecord
    measure: Measure
    # From the run's classes to those of the surrogate and of each victim.
    class_index_maps: Mapping[ModelNames, Indices]
    attack: Attack | None

    def run_batch(self, worker: Worker, batch: SavedBatch) -> pd.DataFrame:
        """Return the column `values`: each image's rows of the measure's table, as JSON."""
        request = MeasureRequest(
            measure=self.measure,
            surrogate_names=tuple(self.record.members),
            victim_names=tuple(self.record.victims),
            clean=batch.clean_pixels,
            adversarial=batch.pixels,
            labels={"+".join(names): self._compute_labels(worker, names, batch) for names in self.class_index_maps},
            image_ids=batch.image_table["id"].tolist(),
            seed=self.record.seed,
            attack=self.attack,
        )
        table = worker.compute_measure(request)
        values = [
            table[table["image"] == index].drop(columns="image").to_json(orient="records", double_precision=15)
            for index in range(len(batch.image_table))
        ]
        return pd.DataFrame({"values": values})

    def _compute_labels(self, worker: Worker, names: ModelNames, batch: SavedBatch) -> Indices:
        """Return the labels in the model's class order or, if it lacks one of them, its clean predictions."""
        labels: Indices = self.class_index_maps[names][batch.image_table["label"]]
        if (labels == NO_CLASS).any():
            return worker.predict_classes(names, batch.clean_pixels).clip(0)
        return labels
