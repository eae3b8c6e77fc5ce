"""Decoding a study's images into a staging directory, where they wait until the whole plan is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import Indices
from advtransfer.core.png import Pixels, compute_digest, decode_png, encode_png
from advtransfer.core.progress import Progress
from advtransfer.core.threads import map_images
from advtransfer.data.labels import Labels
from advtransfer.data.preprocessing import ResizeSpec
from advtransfer.storage.manifest import CLEAN_KEY
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.planning.model_catalog import ModelCatalog
from advtransfer.study.resolution.image_selection import DECODE_BATCH_SIZE, ImageSelection


class _ImageRow(NamedTuple):
    """A row of images.parquet."""

    id: str
    # The digests of the source file and of the resized pixels.
    source: str
    digest: str
    label: int
    target: int


IMAGE_COLUMNS = list(_ImageRow._fields)


@dataclass(frozen=True)
class StagedImages:
    # The stored images, followed by the new ones.
    image_table: pd.DataFrame
    # The PNG file of each new image, by id.
    staged_files: Mapping[str, Path]


def read_clean_pixels(
    image_table: pd.DataFrame, staged_files: Mapping[str, Path], run_directory: RunDirectory
) -> Pixels:
    """Return (N, H, W, C) pixels for the rows of `image_table`, whether they are staged or stored."""
    images = []
    for image_id, digest in zip(image_table["id"], image_table["digest"], strict=True):
        if image_id in staged_files:
            images.append(decode_png(staged_files[image_id].read_bytes()))
        else:
            images.append(run_directory.read_pixels(CLEAN_KEY, [image_id], [digest])[0])
    return np.stack(images)


@dataclass(frozen=True, kw_only=True)
class ImageStager:
    selection: ImageSelection
    labels: Labels
    resize_spec: ResizeSpec
    stored_table: pd.DataFrame
    staging_directory: Path
    catalog: ModelCatalog
    # The class index map of each model that must classify a new image correctly. Empty to accept all images.
    filter_models: Mapping[str, Indices]

    def stage_selection(self, run_path: Path, progress: Progress) -> StagedImages:
        """Decode the selected images, compare them with those stored in `run_path`, and stage the new ones."""
        selected_table = self._build_selected_table(progress)
        _check_stored_images_unchanged(self.stored_table, selected_table, run_path)
        new_table = selected_table[~selected_table["id"].isin(self.stored_table["id"])]
        staged_files = {row.id: self.staging_directory / row.digest for row in new_table.itertuples()}
        if self.stored_table.empty:
            return StagedImages(selected_table, staged_files)
        return StagedImages(pd.concat([self.stored_table, new_table], ignore_index=True), staged_files)

    @cached_property
    def _stored_rows(self) -> dict[str, _ImageRow]:
        return {row.id: _ImageRow(*row) for row in self.stored_table[IMAGE_COLUMNS].itertuples(index=False)}

    def _build_selected_table(self, progress: Progress) -> pd.DataFrame:
        """Read candidates until the requested number is accepted or none is left."""
        candidates, requested_count = self.selection.candidates, self.selection.requested_count
        rows: dict[int, _ImageRow] = {}
        progress.begin_stage("Reading images", requested_count)
        while len(rows) < requested_count and candidates:
            missing_count = requested_count - len(rows)
            indices, candidates = sorted(candidates[:missing_count]), candidates[missing_count:]
            for files in batched(self.selection.image_set.read_encoded_images(indices), DECODE_BATCH_SIZE):
                accepted_rows = self._read_batch(files)
                rows |= accepted_rows
                progress.advance(len(accepted_rows))
        if not rows:
            raise InputError("No image is classified correctly by every model. Remove --only-correct.")
        return pd.DataFrame([rows[index] for index in sorted(rows)], columns=IMAGE_COLUMNS)

    def _read_batch(self, files: Sequence[tuple[int, bytes]]) -> dict[int, _ImageRow]:
        """Return the row of each accepted file by index. A file that is stored and unchanged is not decoded."""
        image_ids = self.selection.image_set.ids
        source_digests = {index: compute_digest(content) for index, content in files}
        pixel_digests = {}
        for index, source_digest in source_digests.items():
            stored_row = self._stored_rows.get(image_ids[index])
            if stored_row and stored_row.source == source_digest:
                pixel_digests[index] = stored_row.digest
        if new_files := [(index, content) for index, content in files if index not in pixel_digests]:
            pixel_digests |= self._stage_files(new_files)
        labels, targets = self.labels.labels, self.labels.targets
        return {
            index: _ImageRow(image_ids[index], source_digests[index], digest, labels[index], targets[index])
            for index, digest in pixel_digests.items()
        }

    def _stage_files(self, files: Sequence[tuple[int, bytes]]) -> dict[int, str]:
        """Decode `files`, write the accepted ones as PNG, and return their pixel digests by index."""
        image_set, indices = self.selection.image_set, [index for index, _ in files]
        pixels = self.resize_spec.load_batch(image_set, files)
        is_accepted = self.catalog.compute_correct_mask(self.filter_models, pixels, self.labels.labels[indices])
        # A stored image stays selected, so that a change of its pixels is reported as that.
        is_accepted |= np.array([image_set.ids[index] in self._stored_rows for index in indices])
        accepted = pixels[is_accepted]
        digests = [compute_digest(image) for image in accepted]
        for digest, content in zip(
            digests, map_images(encode_png, accepted, bytes_per_image=pixels[0].size), strict=True
        ):
            (self.staging_directory / digest).write_bytes(content)
        return dict(zip(compress(indices, is_accepted), digests, strict=True))


def _check_stored_images_unchanged(stored_table: pd.DataFrame, selected_table: pd.DataFrame, run_path: Path) -> None:
    merged = stored_table.merge(selected_table, on="id", how="left", suffixes=("", "_selected"), indicator=True)
    is_selected = merged["_merge"] == "both"
    conflicts = {
        "are not in the current selection": ~is_selected,
        "have different pixels now": is_selected & (merged["digest"] != merged["digest_selected"]),
        "have a different label now": is_selected & (merged["label"] != merged["label_selected"]),
        "have a different target now": is_selected & (merged["target"] != merged["target_selected"]),
    }
    for description, has_conflict in conflicts.items():
        if has_conflict.any():
            raise InputError(
                f"{run_path} holds results for images that {description}: {format_names(merged['id'][has_conflict])}. "
                "Select the same images as before, or use a different --out directory."
            )
