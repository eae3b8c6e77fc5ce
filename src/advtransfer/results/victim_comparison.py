"""The tables "asymmetry" (two models in both roles) and "destruction" (a victim with and without a defense)."""

from itertools import groupby

import numpy as np
import pandas as pd

from advtransfer.results.per_image import iter_results
from advtransfer.results.rates import compute_destruction_rate
from advtransfer.results.summary import KEY_COLUMNS, RATE_COLUMNS, THREAT_COLUMNS
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory


def compute_asymmetry_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Return one row per pair of models that attacked each other: both ASRs, and their difference with an interval."""
    forward = summary.query("not white_box and defense == '' and correct > 0")
    forward = forward[[*KEY_COLUMNS, *RATE_COLUMNS]].reset_index()
    reverse = forward.rename(columns={"surrogate": "victim", "victim": "surrogate"})
    pairs = forward.merge(reverse, on=KEY_COLUMNS, suffixes=("", "_back")).query("index < index_back")
    gap = pairs["rate"] - pairs["rate_back"]
    # Newcombe's interval for the difference of two independent proportions.
    lower_margin = np.hypot(pairs["rate"] - pairs["rate_low"], pairs["rate_high_back"] - pairs["rate_back"])
    upper_margin = np.hypot(pairs["rate_high"] - pairs["rate"], pairs["rate_back"] - pairs["rate_low_back"])
    table = pairs[["attack", "surrogate", "victim", *THREAT_COLUMNS, "rate", "rate_back"]]
    return table.assign(gap=gap, gap_low=gap - lower_margin, gap_high=gap + upper_margin)


def compute_destruction_table(run_directory: RunDirectory, manifest: RunManifest) -> pd.DataFrame:
    """Return the destruction rate of each defense whose victim was also scored without a defense."""
    model_names = [victim.victim for victim in manifest.victims.values()]
    if len(set(model_names)) == len(model_names):  # no model has two entries, so the chunks need not be read
        return pd.DataFrame()
    rows = []
    for _, group in groupby(iter_results(run_directory, manifest), key=lambda results: results.example_set.key):
        set_results = list(group)
        undefended_tables = {victim.victim: table for _, victim, table, _ in set_results if not victim.defense}
        for example_set, victim, table, _ in set_results:
            if not victim.defense or victim.victim not in undefended_tables:
                continue
            joined = undefended_tables[victim.victim].join(table["prediction"].rename("defended"), how="inner")
            rate = compute_destruction_rate(joined["correct"] & joined["hit"], joined["defended"] == joined["label"])
            fields = dict(example_set) | dict(victim)
            rows.append(
                {
                    **{name: fields[name] for name in KEY_COLUMNS},
                    "fooled": rate.trials,
                    "destroyed": rate.rate,
                    "destroyed_low": rate.low,
                    "destroyed_high": rate.high,
                }
            )
    return pd.DataFrame(rows)
