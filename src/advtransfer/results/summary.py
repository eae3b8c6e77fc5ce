"""summary.csv and results.parquet. Both are derived from the chunks, so they can be regenerated at any time."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from advtransfer.results.per_image import PER_IMAGE_TYPES, PairResults, compute_mean_distortion, iter_results
from advtransfer.results.rates import Scores
from advtransfer.storage.files import format_csv
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory

# The threat model, with the seed and the pass budget.
THREAT_COLUMNS = ["eps", "norm", "targeted", "seed", "budget"]
# The columns that identify a row of the summary.
KEY_COLUMNS = ["attack", "surrogate", "victim", "defense", *THREAT_COLUMNS]
RATE_COLUMNS = ["rate", "rate_low", "rate_high"]

_SUMMARY_COLUMNS = [
    *("attack", "surrogate", "victim", "defense", "eps", "norm", "targeted", "seed"),
    *("images", "correct", "fooled", "rate", "rate_low", "rate_high", "raw_rate", "white_box"),
    *("passes", "seconds", "examples", "top5_rate", "top5_rate_low", "top5_rate_high"),
    *("clean_abstained", "abstained", "flagged", "planned", "partial", "budget", "precision", "l2", "psnr", "ssim"),
    "queries",
]
# The columns of the summary that results.parquet repeats for each image.
_PER_PAIR_TYPES = {
    "attack": pa.string(),
    "surrogate": pa.string(),
    "victim": pa.string(),
    "defense": pa.string(),
    "eps": pa.float64(),
    "norm": pa.string(),
    "targeted": pa.bool_(),
    "seed": pa.int64(),
    "budget": pa.int64(),
    "white_box": pa.bool_(),
    "examples": pa.string(),
}
_RESULTS_SCHEMA = pa.schema(_PER_PAIR_TYPES | PER_IMAGE_TYPES)


def compute_summary(run_directory: RunDirectory, manifest: RunManifest | None = None) -> pd.DataFrame:
    """Return the rows of summary.csv without writing a file or taking the lock.

    Pass `manifest` if it was already read, so that the rows match it even while another process extends the run.
    """
    if manifest is None:
        manifest = run_directory.read_manifest()
    return _build_summary(row for row, _ in _iter_summary_rows(run_directory, manifest))


def write_results(run_directory: RunDirectory) -> pd.DataFrame:
    """Write results.parquet and summary.csv in one pass over the chunks, and return the summary."""
    with run_directory.get_lock():
        manifest = run_directory.read_manifest()
        rows = []
        with (
            run_directory.write_atomically("results.parquet") as temporary_path,
            pq.ParquetWriter(temporary_path, _RESULTS_SCHEMA) as writer,
        ):
            for row, per_image_table in _iter_summary_rows(run_directory, manifest):
                rows.append(row)
                if not per_image_table.empty:
                    table = per_image_table.assign(**{name: row[name] for name in _PER_PAIR_TYPES})
                    writer.write_table(pa.Table.from_pandas(table, _RESULTS_SCHEMA, preserve_index=False))
        summary = _build_summary(rows)
        with run_directory.write_atomically("summary.csv") as temporary_path:
            temporary_path.write_text(format_csv(summary), "utf-8")
    return summary


def convert_to_top5(summary: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `summary` whose "fooled" and RATE_COLUMNS hold the top-5 values."""
    fooled_counts = (summary["top5_rate"].fillna(0) * summary["correct"]).round().astype(int)
    return summary.assign(fooled=fooled_counts, **{name: summary[f"top5_{name}"] for name in RATE_COLUMNS})


def _iter_summary_rows(
    run_directory: RunDirectory, manifest: RunManifest
) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Yield each row of the summary with the per-image table that it aggregates."""
    planned_count = len(run_directory.read_image_table())
    for results in iter_results(run_directory, manifest):
        yield _compute_summary_row(manifest, results, planned_count), results.table


def _compute_summary_row(manifest: RunManifest, results: PairResults, planned_count: int) -> dict[str, Any]:
    example_set, victim, table, skipped_rows = results
    planned_count -= len(skipped_rows)
    scores = Scores.from_predictions(
        labels=table["label"],
        clean_predictions=table["clean_prediction"],
        predictions=table["prediction"],
        top5_classes=table["top5"],
        targets=table["target"] if example_set.targeted else None,
        is_flagged=table["flag"] != "",
    )
    values = {
        **dict(example_set),
        **dict(victim),
        **asdict(scores),
        **table[["passes", "queries", "seconds"]].mean(),
        **compute_mean_distortion(table, manifest.shape),
        "white_box": manifest.is_white_box(example_set, victim),
        "examples": example_set.directory,
        "planned": planned_count,
        "partial": len(table) < planned_count,
    }
    return {name: values[name] for name in _SUMMARY_COLUMNS}


def _build_summary(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(list(rows)).astype({"budget": "Int64"})
