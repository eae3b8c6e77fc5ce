"""The input of the execution phase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from advtransfer.storage.manifest import RunManifest
from advtransfer.study.execution.sources import ExampleSource
from advtransfer.study.execution.stages import MeasureStage, ScoringStage, Stage

# The expected duration of a chunk, and so the most work that a killed process loses.
_CHUNK_SECONDS = 45
_MAX_CHUNK_SIZE = 512


@dataclass(frozen=True)
class Plan:
    # The run directory's manifest with this study added.
    manifest: RunManifest
    # One row per image of the run: id, source, digest, label and target.
    image_table: pd.DataFrame
    # The PNG files of the images that the run directory does not hold yet, by image id.
    staged_files: Mapping[str, Path]
    # The example sets to work on.
    set_keys: Sequence[str]
    # By set key. A set without a source is only scored, as under `eval`.
    sources: Mapping[str, ExampleSource]
    scoring_stages: Sequence[ScoringStage]
    measure_stages: Sequence[MeasureStage]

    def get_stages(self, set_key: str) -> dict[str, Stage]:
        """Return the stages for one example set, or for the clean set, by the key of their chunks."""
        stages: dict[str, Stage] = {stage.record.key: stage for stage in self.scoring_stages}
        return stages | {stage.record.key: stage for stage in self.measure_stages if stage.record.examples == set_key}


def compute_chunk_size(seconds_per_image: float, max_size: int = _MAX_CHUNK_SIZE) -> int:
    """Return the number of images per chunk. It is a power of two, which fills micro-batches."""
    size = max(min(int(_CHUNK_SECONDS / max(seconds_per_image, 1e-6)), max_size), 1)
    return 1 << (size.bit_length() - 1)
