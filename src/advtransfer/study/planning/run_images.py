"""The images that planning works on: a study's selection or, under `eval`, those that the run directory holds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from advtransfer.core.errors import InputError
from advtransfer.core.label_space import Indices, LabelSpace
from advtransfer.core.png import Pixels, Shape
from advtransfer.core.progress import Progress
from advtransfer.data.labels import Labels, read_labels
from advtransfer.data.preprocessing import EXPLICIT_POLICY_SOURCE, ResizeSpec
from advtransfer.storage.manifest import CLEAN_KEY, RunManifest
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.planning.model_catalog import ModelCatalog
from advtransfer.study.planning.staging import IMAGE_COLUMNS, ImageStager, StagedImages
from advtransfer.study.resolution.image_selection import ImageSelection, sample_indices
from advtransfer.study.resolution.resolve import ImageInput, ResolvedStudy


@dataclass(frozen=True, kw_only=True)
class RunImages(ABC):
    run_directory: RunDirectory
    # The images that the run directory holds already.
    stored_table: pd.DataFrame
    shape: Shape
    label_space: LabelSpace
    is_labeled: bool
    only_correct: bool
    # Of every image that the run may use, as indices into `label_space`. NO_CLASS where there is none.
    labels: Indices
    # Also of the images that a larger --limit would add, so that extending a run does not change its attacks.
    candidate_labels: Indices
    candidate_targets: Indices
    # The --label-offset in effect. None if that option cannot shift the labels.
    label_offset: int | None = None
    has_new_images: bool = False

    @abstractmethod
    def load_sample(self, count: int) -> tuple[Pixels, Indices]:
        """Return up to `count` random images as (N, H, W, C) pixels, and their labels."""

    @abstractmethod
    def stage_images(self, staging_directory: Path, progress: Progress) -> StagedImages:
        """Return the run's image table. New images are decoded, and written to `staging_directory`."""


@dataclass(frozen=True, kw_only=True)
class _StoredImages(RunImages):
    def load_sample(self, count: int) -> tuple[Pixels, Indices]:
        sample = self.stored_table.iloc[sample_indices(count, len(self.stored_table))]
        return self.run_directory.read_pixels(CLEAN_KEY, sample["id"], sample["digest"]), sample["label"].to_numpy()

    def stage_images(self, staging_directory: Path, progress: Progress) -> StagedImages:
        return StagedImages(self.stored_table, {})


@dataclass(frozen=True, kw_only=True)
class _SelectedImages(RunImages):
    selection: ImageSelection
    resize_spec: ResizeSpec
    # Of the whole image set.
    all_labels: Labels
    catalog: ModelCatalog

    def load_sample(self, count: int) -> tuple[Pixels, Indices]:
        # A run directory that holds all its images must resume, whatever their value range.
        should_check_range = self.resize_spec.should_check_range and self.has_new_images
        resize_spec = replace(self.resize_spec, should_check_range=should_check_range)
        pixels, indices = self.selection.load_sample(count, resize_spec)
        return pixels, self.all_labels.labels[indices]

    def stage_images(self, staging_directory: Path, progress: Progress) -> StagedImages:
        filter_models = self.catalog.find_covering_models(self.label_space, self.labels) if self.only_correct else {}
        stager = ImageStager(
            selection=self.selection,
            labels=self.all_labels,
            resize_spec=self.resize_spec,
            stored_table=self.stored_table,
            staging_directory=staging_directory,
            catalog=self.catalog,
            filter_models=filter_models,
        )
        return stager.stage_selection(self.run_directory.path, progress)


def choose_run_resize_spec(images: ImageInput | None, stored_manifest: RunManifest | None) -> ResizeSpec:
    """Return how images are resized. A run directory keeps its policy, and its shape unless the study requires another.

    Raises:
        InputError: If `--resize`, or the model that the stored policy came from, specifies another policy.
    """
    if images is None:
        assert stored_manifest is not None
        return ResizeSpec(stored_manifest.shape)
    if stored_manifest is None:
        return images.resize_spec
    resize_spec, stored_policy = images.resize_spec, stored_manifest.resize
    source = resize_spec.policy_source
    if (
        source
        and source in (EXPLICIT_POLICY_SOURCE, stored_manifest.resize_source)
        and resize_spec.policy != stored_policy
    ):
        raise InputError(
            f"The run directory resizes images with '{stored_policy}', but {source} specifies '{resize_spec.policy}'. "
            f"Results would be mixed. Pass --resize '{stored_policy}', or use a different --out directory."
        )
    if stored_manifest.shape != resize_spec.shape:
        _, height, width = resize_spec.shape if images.is_size_required else stored_manifest.shape
        resize_spec = ResizeSpec((stored_manifest.shape[0], height, width))
    is_legacy = stored_manifest.decoding_version == 1
    resize_spec = replace(resize_spec, policy=stored_policy, policy_source=stored_manifest.resize_source)
    return replace(resize_spec, is_legacy_decoding=is_legacy, should_check_range=not is_legacy)


def open_run_images(
    study: ResolvedStudy,
    run_directory: RunDirectory,
    stored_manifest: RunManifest | None,
    resize_spec: ResizeSpec,
    catalog: ModelCatalog,
) -> RunImages:
    """Read the labels of the study's images, or of the stored ones if it has none. No image is decoded."""
    if stored_manifest is None:
        stored_table, stored_space = pd.DataFrame(columns=IMAGE_COLUMNS), None
    else:
        stored_table = run_directory.read_image_table()
        stored_space = LabelSpace(stored_manifest.class_count, stored_manifest.class_names)
    if study.images is None:
        assert stored_manifest is not None and stored_space is not None
        return _StoredImages(
            run_directory=run_directory,
            stored_table=stored_table,
            shape=resize_spec.shape,
            label_space=stored_space,
            is_labeled=stored_manifest.labelled,
            only_correct=stored_manifest.only_correct,
            labels=stored_table["label"].to_numpy(),
            candidate_labels=stored_table["label"].to_numpy(),
            candidate_targets=stored_table["target"].to_numpy(),
        )
    selection = study.images.selection
    image_set, candidates = selection.image_set, list(selection.candidates)
    labels = read_labels(image_set, catalog.label_spaces, selection.label_offset, study.targeted, stored_space)
    if selection.only_correct and not labels.is_labeled:
        raise InputError("--only-correct needs labels, and these images have none.")
    preferred_ids = {image_set.ids[index] for index in candidates[: selection.requested_count]}
    return _SelectedImages(
        run_directory=run_directory,
        stored_table=stored_table,
        shape=resize_spec.shape,
        label_space=labels.label_space,
        is_labeled=labels.is_labeled,
        only_correct=selection.only_correct,
        labels=labels.labels[selection.eligible_indices],
        candidate_labels=labels.labels[candidates],
        candidate_targets=labels.targets[candidates],
        label_offset=selection.label_offset if labels.is_numeric else None,
        has_new_images=not preferred_ids <= set(stored_table["id"]),
        selection=selection,
        resize_spec=resize_spec,
        all_labels=labels,
        catalog=catalog,
    )
