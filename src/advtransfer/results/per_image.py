"""Per-image results: the attack's chunks joined with a victim's clean and adversarial predictions."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from advtransfer.core.png import Shape
from advtransfer.results.rates import compute_success_masks
from advtransfer.storage.manifest import CLEAN_KEY, ExampleSet, RunManifest, VictimRecord
from advtransfer.storage.run_directory import ATTACK_STAGE, RunDirectory

# Class indices are in the victim's label space.
PER_IMAGE_TYPES = {
    "id": pa.string(),
    "label": pa.int64(),
    "target": pa.int64(),
    "clean_prediction": pa.int64(),
    "prediction": pa.int64(),
    "clean_class": pa.string(),
    "class": pa.string(),
    "clean_confidence": pa.float64(),
    "confidence": pa.float64(),
    "clean_top5": pa.list_(pa.int64()),
    "top5": pa.list_(pa.int64()),
    "correct": pa.bool_(),
    "hit": pa.bool_(),
    "flag": pa.string(),
    "linf": pa.float64(),
    "l2": pa.float64(),
    "psnr": pa.float64(),
    "ssim": pa.float64(),
    "passes": pa.float64(),
    "seconds": pa.float64(),
    "queries": pa.float64(),
}
_NONFINITE_OUTPUT_FLAG = "NaN or infinite output of the victim"


class PairResults(NamedTuple):
    """The results of one victim on one example set, which make one row of the summary."""

    example_set: ExampleSet
    victim: VictimRecord
    # One row per finished image, indexed like the image table, with the columns of PER_IMAGE_TYPES.
    table: pd.DataFrame
    # The finished rows that the example set does not cover, such as those outside an audit's query sample.
    skipped_rows: pd.Index


def iter_results(
    run_directory: RunDirectory, manifest: RunManifest, row_range: range | None = None
) -> Iterator[PairResults]:
    """Yield the results for each of `manifest.pairs`, from all chunks or from those that cover `row_range`."""
    image_ids = run_directory.read_image_table()["id"]

    @lru_cache(maxsize=1)  # the pairs of one example set are adjacent
    def read_attack_chunks(set_key: str) -> pd.DataFrame | None:
        return run_directory.read_chunks(set_key, ATTACK_STAGE, row_range)

    @cache
    def read_clean_chunks(victim_key: str) -> pd.DataFrame | None:
        return run_directory.read_chunks(CLEAN_KEY, victim_key, row_range)

    for set_key, victim_key in manifest.pairs:
        example_set = manifest.sets[set_key]
        attack_table = read_attack_chunks(set_key)
        clean_table = read_clean_chunks(victim_key)
        adversarial_table = run_directory.read_chunks(set_key, victim_key, row_range)
        skipped_rows = image_ids.index[:0]
        if attack_table is None or clean_table is None or adversarial_table is None:
            table = pa.schema(PER_IMAGE_TYPES).empty_table().to_pandas()
        else:
            clean_table = clean_table.drop(columns=["label", "target"]).add_prefix("clean_")
            tables = [image_ids, attack_table.drop(columns="target"), clean_table, adversarial_table]
            table = pd.concat(tables, axis=1, join="inner")
            if "is_skipped" in table:
                skipped_rows = table.index[table["is_skipped"]]
            table = _add_derived_columns(table.drop(skipped_rows), manifest, example_set)
        yield PairResults(example_set, manifest.victims[victim_key], table, skipped_rows)


def compute_mean_distortion(table: pd.DataFrame, shape: Shape) -> dict[str, float]:
    """Return the mean "l2" and "ssim" of per-image rows, and the "psnr" of their mean squared error.

    The mean of the per-image PSNR would be infinite if a single image is unchanged.
    """
    psnr = float(_compute_psnr((table["l2"] ** 2).mean(), shape))
    return {"l2": table["l2"].mean(), "psnr": psnr, "ssim": table["ssim"].mean(skipna=False)}


def _add_derived_columns(table: pd.DataFrame, manifest: RunManifest, example_set: ExampleSet) -> pd.DataFrame:
    # Chunks from an earlier release have no column "ssim".
    table = table.assign(psnr=_compute_psnr(table["l2"] ** 2, manifest.shape), ssim=table.get("ssim", np.nan))
    # Nor do they have "queries". Imported examples lack it too, and their cost is unknown: NaN, like their passes.
    table["queries"] = table.reindex(columns=["queries"])["queries"].fillna(table["passes"] * 0)
    if not manifest.labelled:
        table["label"] = table["clean_prediction"]
    targets = table["target"] if example_set.targeted else None
    masks = compute_success_masks(table["label"], table["clean_prediction"], table["prediction"], targets)
    table["correct"] = masks.correct
    table["hit"] = masks.success
    table["flag"] = table["flag"].mask(masks.nonfinite, _NONFINITE_OUTPUT_FLAG)
    return table[list(PER_IMAGE_TYPES)]


def _compute_psnr(squared_l2_norm: Any, shape: Shape) -> Any:
    """Return the PSNR in dB, as a scalar or an array like `squared_l2_norm`. A zero norm gives infinity."""
    with np.errstate(divide="ignore"):
        return -10 * np.log10(squared_l2_norm / math.prod(shape))
