"""The stored per-image rows of a study's `Measure` parts, and the functions that aggregate them."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from advtransfer.results.rates import Z_95, Rate
from advtransfer.results.summary import KEY_COLUMNS, RATE_COLUMNS, THREAT_COLUMNS
from advtransfer.storage.manifest import CLEAN_KEY, RunManifest
from advtransfer.storage.run_directory import RunDirectory

# The columns that identify a per-image row, as far as a measure has them.
_ROW_KEY_COLUMNS = ["id", "measure", "attack", "surrogate", *THREAT_COLUMNS, "victim"]
_ROW_KEY_COLUMNS += ["samples", "model", "along", "across"]


@dataclass(frozen=True)
class AggregationInput:
    """The per-image rows of one measure, with the run that they belong to."""

    rows: pd.DataFrame
    manifest: RunManifest
    summary: pd.DataFrame


def read_measurements(run_directory: RunDirectory, manifest: RunManifest) -> dict[str, pd.DataFrame]:
    """Return the per-image rows of each measure that has any, by the measure's part name."""
    if not manifest.measurements:
        return {}
    image_ids = run_directory.read_image_table()["id"]
    tables_by_part: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for key, measurement in manifest.measurements.items():
        chunks = run_directory.read_chunks(measurement.examples, key)
        if chunks is None:
            continue
        rows = [
            {"id": image_ids[row]} | values for row, text in chunks["values"].items() for values in json.loads(text)
        ]
        if not rows:
            continue
        columns = {"measure": measurement.measure, "surrogate": measurement.surrogate, "seed": measurement.seed}
        if measurement.examples != CLEAN_KEY:
            example_set = manifest.sets[measurement.examples]
            columns |= {name: getattr(example_set, name) for name in ("attack", *THREAT_COLUMNS)}
        # A measure's own "eps" would collide with the example set's.
        table = pd.DataFrame(rows).rename(columns={"eps": "least_eps"}).assign(**columns)
        tables_by_part[measurement.config["part"]].append(table)
    return {part_name: _concatenate_unique_rows(tables) for part_name, tables in tables_by_part.items()}


def aggregate_means(
    inputs: AggregationInput, *, group_columns: Sequence[str], value_columns: Sequence[str], count_column: str
) -> pd.DataFrame:
    """Return the mean of each of `value_columns` per group, with a 95% normal interval.

    NaN values are excluded. "images" counts all rows of a group, and `count_column` those that have a value.
    """
    rows = inputs.rows.astype(dict.fromkeys(value_columns, float))
    groups = rows.groupby(list(group_columns), dropna=False, sort=False)
    table = pd.DataFrame({"images": groups.size(), count_column: groups[value_columns[0]].count()})
    for name in value_columns:
        mean = groups[name].mean()
        half_width = Z_95 * groups[name].sem()
        table[name] = mean
        table[f"{name}_low"] = mean - half_width
        table[f"{name}_high"] = mean + half_width
    return table.reset_index()


def aggregate_capacity(inputs: AggregationInput) -> pd.DataFrame:
    """Return the black-box rows of the summary, each with its surrogate's parameter count and clean error rate."""
    manifest = inputs.manifest
    model_names = {measurement.surrogate: measurement.members for measurement in manifest.measurements.values()}
    surrogate_rows = []
    for surrogate, is_misclassified in inputs.rows.drop_duplicates(["surrogate", "id"]).groupby("surrogate")["wrong"]:
        error = Rate.from_outcomes(is_misclassified)
        surrogate_rows.append(
            {
                "surrogate": surrogate,
                "parameters": sum(manifest.models[name].parameters for name in model_names[surrogate]),
                "error": error.rate,
                "error_low": error.low,
                "error_high": error.high,
            }
        )
    black_box_rates = inputs.summary.query("not white_box")[[*KEY_COLUMNS, *RATE_COLUMNS]]
    return black_box_rates.merge(pd.DataFrame(surrogate_rows), on="surrogate")


def _concatenate_unique_rows(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Drop repeated rows: adding a victim creates a new measurement, which also covers the earlier victims."""
    table = pd.concat(tables, keys=range(len(tables)), names=["measurement", None])
    key_columns = [name for name in _ROW_KEY_COLUMNS if name in table]
    # A user's measure can have several rows with one key, such as one per layer.
    ordinals = table.groupby([pd.Grouper(level=0), *key_columns], dropna=False).cumcount()
    return table[~table[key_columns].assign(ordinal=ordinals).duplicated()].droplevel(0)
