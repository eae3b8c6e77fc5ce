"""`measures_of`: all tables that a run has the data for, derived from its summary and chunks."""

from pathlib import Path

import pandas as pd

from advtransfer.results.attack_comparison import compare_attacks
from advtransfer.results.measurements import AggregationInput, read_measurements
from advtransfer.results.summary import compute_summary, convert_to_top5
from advtransfer.results.sweeps import iter_sweep_tables
from advtransfer.results.table_specs import SWEEP_PREFIX, TOP5_SWEEP_PREFIX, get_table_spec
from advtransfer.results.victim_comparison import compute_asymmetry_table, compute_destruction_table
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory


def measures_of(out: str | Path) -> dict[str, pd.DataFrame]:
    """Compute the measure tables of a finished or unfinished run. No file is written, so `out` may be read-only.

    Args:
        out: The run directory.

    Returns:
        The tables that have rows, by name. A column `x` with a 95% interval has the bounds `x_low` and `x_high`.

        - "passes": each attack's mean attack success rate (ASR) over the black-box victims, and its passes per image.
        - "differences": the paired ASR difference of each two attacks, per victim and for the transfer mean.
        - "asymmetry": the ASRs in both directions between two models that are both surrogate and victim.
        - "destruction": the destruction rate of each defense whose victim was also scored without it.
        - "sweep-<setting>": the ASR against eps, the pass budget, or a setting of an attack or defense. A targeted
          run also has "top5-sweep-<setting>".
        - One table for each of the study's `measures`, under its name, such as "gradient-cosine".

    Raises:
        InputError: If `out` is not a run directory, or one of its files is damaged.
    """
    run_directory = RunDirectory(out)
    manifest = run_directory.read_manifest()
    return compute_measure_tables(run_directory, manifest, compute_summary(run_directory, manifest))


def compute_measure_tables(
    run_directory: RunDirectory, manifest: RunManifest, summary: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """Return the tables of `measures_of` for an already computed `summary`."""
    tables = compare_attacks(run_directory, manifest)
    tables["asymmetry"] = compute_asymmetry_table(summary)
    tables["destruction"] = compute_destruction_table(run_directory, manifest)
    for setting, table in iter_sweep_tables(summary):
        tables[SWEEP_PREFIX + setting] = table
    # Targeted top-1 transfer is so rare that papers report the top-5 ASR.
    targeted_summary = summary[summary["targeted"]]
    if not targeted_summary.empty:
        for setting, table in iter_sweep_tables(convert_to_top5(targeted_summary)):
            tables[TOP5_SWEEP_PREFIX + setting] = table
    for part_name, rows in read_measurements(run_directory, manifest).items():
        aggregate = get_table_spec(part_name).aggregate
        tables[part_name] = aggregate(AggregationInput(rows, manifest, summary)) if aggregate else rows
    return {name: table.reset_index(drop=True) for name, table in tables.items() if not table.empty}
