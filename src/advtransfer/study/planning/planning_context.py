"""What every step of planning reads."""

from collections.abc import Set as AbstractSet
from dataclasses import dataclass

from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.execution.plan import compute_chunk_size
from advtransfer.study.execution.worker import HardwareInfo, Worker
from advtransfer.study.planning.manifest_builder import ManifestBuilder
from advtransfer.study.planning.model_catalog import ModelCatalog
from advtransfer.study.planning.run_images import RunImages
from advtransfer.study.resolution.resolve import ResolvedStudy


@dataclass(frozen=True)
class PlanningContext:
    study: ResolvedStudy
    run_directory: RunDirectory
    worker: Worker
    hardware: HardwareInfo
    catalog: ModelCatalog
    images: RunImages
    manifest_builder: ManifestBuilder
    # The names of the models that an earlier study added to the run directory.
    stored_models: AbstractSet[str]


def choose_chunk_size(study: ResolvedStudy, hardware: HardwareInfo, seconds_per_image: float) -> int:
    """Return the number of images per chunk of a new example set."""
    return study.chunk_size or compute_chunk_size(seconds_per_image, hardware.image_batch_size)
