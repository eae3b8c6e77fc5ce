"""The gallery: clean image, amplified perturbation and adversarial image, with each victim's predictions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from advtransfer.core.label_space import LabelSpace
from advtransfer.core.png import Pixels, convert_to_pil, encode_png
from advtransfer.report.tables import format_threat
from advtransfer.results.per_image import iter_results
from advtransfer.storage.manifest import CLEAN_KEY, RunManifest, format_victim_name
from advtransfer.storage.run_directory import ATTACK_STAGE, RunDirectory

MAX_GALLERY_SET_COUNT = 24
_MAX_IMAGES_PER_SET = 6
# Larger images are reduced to this many pixels on their longer side.
_THUMBNAIL_SIZE = 224
# The total over all sets, which keeps the page at about 8 MB.
_MAX_PIXEL_COUNT = 28 * _THUMBNAIL_SIZE**2

type Outcome = Literal["fooled", "not fooled", "misclassified when clean"]


@dataclass(frozen=True)
class Prediction:
    """One victim's predicted class names for a clean image and its adversarial version."""

    victim: str
    clean_class: str
    adversarial_class: str
    # The probability of `adversarial_class`.
    confidence: float
    outcome: Outcome

    @classmethod
    def from_result(cls, victim: str, result: Mapping[str, Any]) -> Self:
        """Build the prediction from one row of the per-image results."""
        outcome: Outcome
        if not result["correct"]:
            outcome = "misclassified when clean"
        elif result["hit"]:
            outcome = "fooled"
        else:
            outcome = "not fooled"
        return cls(victim, result["clean_class"], result["class"], result["confidence"], outcome)


@dataclass
class GalleryItem:
    """One image of one example set."""

    image_id: str
    label: str
    target: str
    flag: str
    # The factor by which `perturbation_png` amplifies the perturbation.
    amplification: float
    clean_png: bytes
    perturbation_png: bytes
    adversarial_png: bytes
    predictions: list[Prediction] = field(default_factory=list)


def build_gallery(run_directory: RunDirectory, manifest: RunManifest) -> dict[str, list[GalleryItem]]:
    """Return the items of each example set, by section title.

    They are the run's first images regardless of outcome, so that the selection favors no attack.
    """
    set_keys = list(islice(manifest.sets, MAX_GALLERY_SET_COUNT))
    _, height, width = manifest.shape
    thumbnail_pixel_count = min(height * width, _THUMBNAIL_SIZE**2)
    images_per_set = int(np.clip(_MAX_PIXEL_COUNT // (len(set_keys) * thumbnail_pixel_count), 1, _MAX_IMAGES_PER_SET))
    row_range = range(images_per_set)
    items_by_set = {key: load_gallery_items(run_directory, manifest, key, row_range) for key in set_keys}
    has_multiple_seeds = len({example_set.seed for example_set in manifest.sets.values()}) > 1
    sections = {}
    for example_set, victim, table, _ in iter_results(run_directory, manifest, row_range):
        items = items_by_set.get(example_set.key)
        if not items:
            continue
        title = f"{example_set.attack} on {example_set.surrogate}" if example_set.surrogate else example_set.attack
        sections[f"{title} ({format_threat(example_set, include_seed=has_multiple_seeds)})"] = items
        results = {result["id"]: result for result in table.to_dict("records")}
        for item in items:
            if item.image_id in results:
                item.predictions.append(Prediction.from_result(format_victim_name(victim), results[item.image_id]))
    return sections


def load_gallery_items(
    run_directory: RunDirectory, manifest: RunManifest, set_key: str, row_range: range
) -> list[GalleryItem]:
    """Return items without predictions for `row_range`, except for images that are unfinished, deleted or damaged."""
    attack_table = run_directory.read_chunks(set_key, ATTACK_STAGE, range(row_range.stop))
    if attack_table is None:
        return []
    label_space = LabelSpace(manifest.class_count, manifest.class_names)
    image_table = run_directory.read_image_table()[["id", "label", "digest"]].rename(columns={"digest": "clean_digest"})
    rows = attack_table.iloc[row_range.start : row_range.stop].join(image_table)
    items = []
    for row in rows.itertuples():
        clean = run_directory.read_verified_image(CLEAN_KEY, row.id, row.clean_digest)
        adversarial = run_directory.read_verified_image(set_key, row.id, row.digest)
        # Users may delete PNG files to save disk space. The rest of the report does not need them.
        if clean is None or adversarial is None:
            continue
        perturbation_png, amplification = _render_perturbation(clean, adversarial)
        item = GalleryItem(
            image_id=row.id,
            label=label_space.get_name(row.label),
            target=label_space.get_name(row.target),
            flag=row.flag,
            amplification=amplification,
            clean_png=_encode_thumbnail(clean),
            perturbation_png=perturbation_png,
            adversarial_png=_encode_thumbnail(adversarial),
        )
        items.append(item)
    return items


def _render_perturbation(clean: Pixels, adversarial: Pixels) -> tuple[bytes, float]:
    """Return a PNG of the difference, centered on mid-gray and amplified to the full range, and that factor."""
    perturbation = adversarial.astype(np.float32) - clean
    amplification = 127 / max(float(np.abs(perturbation).max()), 1)
    pixels = (128 + perturbation * amplification).round().astype(np.uint8)
    # Averaging neighbors would turn a noise-like perturbation into uniform gray.
    return _encode_thumbnail(pixels, Image.Resampling.NEAREST), amplification


def _encode_thumbnail(pixels: Pixels, resampling: Image.Resampling = Image.Resampling.LANCZOS) -> bytes:
    image = convert_to_pil(pixels)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), resampling, reducing_gap=None)
    return encode_png(np.atleast_3d(np.asarray(image)))
