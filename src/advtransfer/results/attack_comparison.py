"""The tables "passes" (ASR against cost) and "differences" (paired differences between attacks)."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import pandas as pd

from advtransfer.core.sizes import PASSES_PER_QUERY
from advtransfer.results.bootstrap import TRANSFER_MEAN, Estimate, bootstrap_rates, compute_interval_columns
from advtransfer.results.per_image import compute_mean_distortion, iter_results
from advtransfer.storage.manifest import RunManifest, format_victim_name
from advtransfer.storage.run_directory import RunDirectory

# Attacks are compared only if they agree in these columns.
_CONDITION_COLUMNS = ["surrogate", "eps", "norm", "targeted", "budget"]


def compare_attacks(run_directory: RunDirectory, manifest: RunManifest) -> dict[str, pd.DataFrame]:
    """Return those of the tables "passes" and "differences" that have rows. Seeds are pooled within each image."""
    if len({(example_set.attack, example_set.budget) for example_set in manifest.sets.values()}) < 2:
        return {}
    outcomes = _read_black_box_outcomes(run_directory, manifest)
    if outcomes.empty:
        return {}
    cost_rows: list[dict[str, Any]] = []
    difference_rows: list[dict[str, Any]] = []
    for condition_values, group in outcomes.groupby(_CONDITION_COLUMNS, dropna=False, sort=False):
        condition = dict(zip(_CONDITION_COLUMNS, condition_values, strict=True))
        for victim, estimates in bootstrap_rates(group).items():
            for leading_attack, other_attack in combinations(_rank_attacks(estimates), 2):
                gap = compute_interval_columns("gap", estimates[leading_attack] - estimates[other_attack])
                difference_rows.append(
                    {"attack": leading_attack, "against": other_attack, **condition, "victim": victim, **gap}
                )
            if victim == TRANSFER_MEAN:
                cost_rows.extend(_iter_cost_rows(manifest, group, condition, estimates))
    if not any(row["queries"] > 0 for row in cost_rows):
        for row in cost_rows:
            del row["queries"], row["pass_equivalents"]
    rows_by_table = {"passes": cost_rows, "differences": difference_rows}
    return {name: pd.DataFrame(rows).astype({"budget": "Int64"}) for name, rows in rows_by_table.items() if rows}


def select_best_attack_rows(differences: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of "differences" that compare the best attack with each other one, on the transfer mean.

    Without a transfer mean, the rows of all victims are used. The full table is too long to display.
    """
    is_mean = differences["victim"] == TRANSFER_MEAN
    rows = differences[is_mean] if is_mean.any() else differences
    # Rows are in rank order, so the first attack of a group is the best one.
    best_attacks = rows.groupby(["against", "victim", *_CONDITION_COLUMNS], dropna=False)["attack"].transform("first")
    return rows[rows["attack"] == best_attacks]


def _rank_attacks(estimates: Mapping[str, Estimate]) -> list[str]:
    """Return the attacks by descending observed ASR."""
    return sorted(estimates, key=lambda attack: -estimates[attack].observed)


def _iter_cost_rows(
    manifest: RunManifest, outcomes: pd.DataFrame, condition: Mapping[str, Any], estimates: Mapping[str, Estimate]
) -> Iterator[dict[str, Any]]:
    for attack in _rank_attacks(estimates):
        attack_outcomes = outcomes[outcomes["attack"] == attack]
        yield {
            "attack": attack,
            **condition,
            "seeds": attack_outcomes["seed"].nunique(),
            **{name: attack_outcomes[name].mean() for name in ("passes", "queries", "pass_equivalents")},
            **compute_interval_columns("rate", estimates[attack]),
            **compute_mean_distortion(attack_outcomes, manifest.shape),
        }


def _read_black_box_outcomes(run_directory: RunDirectory, manifest: RunManifest) -> pd.DataFrame:
    """Return one row per image, example set and victim that is not a surrogate of that set."""
    tables = []
    for example_set, victim, table, _ in iter_results(run_directory, manifest):
        if not table["correct"].any() or manifest.is_white_box(example_set, victim):
            continue
        set_columns = {name: getattr(example_set, name) for name in ("attack", "seed", *_CONDITION_COLUMNS)}
        outcomes = table[["correct", "passes", "queries", "l2", "ssim"]].rename_axis("image").reset_index()
        query_passes = outcomes["queries"] * len(example_set.members) * PASSES_PER_QUERY
        outcomes["pass_equivalents"] = outcomes["passes"] + query_passes
        is_fooled = (table["correct"] & table["hit"]).to_numpy()
        tables.append(outcomes.assign(fooled=is_fooled, victim=format_victim_name(victim), **set_columns))
    return pd.concat(tables) if tables else pd.DataFrame()
