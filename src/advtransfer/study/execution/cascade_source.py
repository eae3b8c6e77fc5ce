"""The example source of one stage of an audit's cascade, which attacks only the images that earlier stages left."""

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass

import numpy as np
import pandas as pd

from advtransfer.core.label_space import NO_CLASS, Indices
from advtransfer.core.png import Pixels
from advtransfer.core.random_streams import RandomStreams
from advtransfer.storage.manifest import CLEAN_KEY
from advtransfer.storage.run_directory import ATTACK_STAGE, RunDirectory
from advtransfer.study.execution.sources import AttackSource
from advtransfer.study.execution.stages import ScoringStage
from advtransfer.study.execution.worker import AttackRequest, VictimRequest, Worker

# The table's values for an image that is not attacked.
_UNATTACKED_VALUES = {
    "passes": 0.0,
    "queries": 0.0,
    "seconds": 0.0,
    "flag": "",
    "variant": "",
    "extensions": 0,
    "margin": np.nan,
}


@dataclass(frozen=True, kw_only=True)
class CascadeSource(AttackSource):
    """Takes over each saved example that fooled the victim in a predecessor set, and attacks the other correct images.

    Its table has these further columns: "is_skipped"; "extensions"; "margin", the victim's logit margin on an
    attacked image; and for a random victim, "correct_fraction" of repeated draws.
    """

    run_directory: RunDirectory
    victim: ScoringStage
    # From the victim's classes to the surrogate's.
    victim_class_map: Indices
    is_labeled: bool
    predecessor_keys: Sequence[str]
    # The rows of the image table that the set covers; None for all.
    selected_rows: AbstractSet[int] | None
    # The number of draws that a margin is averaged over; above 1 only for a random victim.
    draw_count: int

    @property
    def prerequisite_keys(self) -> Sequence[str]:
        return [CLEAN_KEY, *self.predecessor_keys]

    def count_covered_images(self, image_count: int) -> int:
        return image_count if self.selected_rows is None else min(image_count, len(self.selected_rows))

    def create_examples(self, worker: Worker, image_table: pd.DataFrame, clean: Pixels) -> tuple[Pixels, pd.DataFrame]:
        rows, adversarial = image_table.index, clean.copy()
        clean_scores = self._read_rows(CLEAN_KEY, self.victim.record.key, rows)
        classes = clean_scores["prediction"].to_numpy()
        is_skipped = np.zeros(len(rows), bool) if self.selected_rows is None else ~rows.isin(self.selected_rows)
        is_pending = (classes >= 0) & ~is_skipped
        if self.is_labeled:
            is_pending &= classes == clean_scores["label"].to_numpy()
        for key in self.predecessor_keys:
            predictions = self._read_rows(key, self.victim.record.key, rows)["prediction"].to_numpy()
            is_broken = is_pending & (predictions != classes)
            if is_broken.any():
                examples = self._read_rows(key, ATTACK_STAGE, rows)
                image_ids, digests = image_table["id"][is_broken], examples["digest"][is_broken]
                adversarial[is_broken] = self.run_directory.read_pixels(key, image_ids, digests)
                is_pending &= ~is_broken
        table = pd.DataFrame(index=range(len(rows)), data=_UNATTACKED_VALUES)
        if self.draw_count > 1:
            table["correct_fraction"] = 0.0
        if is_pending.any():
            image_ids = image_table["id"][is_pending].tolist()
            adversarial[is_pending], results = self._attack(worker, clean[is_pending], classes[is_pending], image_ids)
            for name in table.columns:
                table.loc[is_pending, name] = results[name].to_numpy()
        return adversarial, table.assign(target=NO_CLASS, is_skipped=is_skipped)

    def _attack(
        self, worker: Worker, clean: Pixels, classes: Indices, image_ids: list[str]
    ) -> tuple[Pixels, pd.DataFrame]:
        example_set = self.example_set
        victim = VictimRequest(self.victim.record.victim, self.victim.defense, image_ids, self.victim_class_map)
        request = AttackRequest(
            attack=self.attack,
            model_names=tuple(example_set.members),
            precision=example_set.precision,
            clean=clean,
            attack_classes=self.victim_class_map[classes],
            targeted=False,
            rng=RandomStreams.from_image_ids(example_set.seed, image_ids),
            victim=victim,
        )
        adversarial, table = worker.run_attack(request)
        margins = worker.compute_margins(victim, adversarial, classes, self.draw_count)
        return adversarial, table.assign(margin=margins.mean(1), correct_fraction=(margins > 0).mean(1))

    def _read_rows(self, key: str, stage: str, rows: pd.Index) -> pd.DataFrame:
        return self.run_directory.read_finished_rows(key, stage, range(rows[0], rows[-1] + 1))
