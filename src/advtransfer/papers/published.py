"""Runs a resolved experiment and compares its results with the paper's published values."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from advtransfer.attacks import registry
from advtransfer.core.sizes import MAX_LEVEL
from advtransfer.core.specs import expand_sweep
from advtransfer.papers.substitution import ResolvedExperiment
from advtransfer.report.export import format_latex
from advtransfer.report.page import write_report
from advtransfer.results.measure_tables import measures_of
from advtransfer.results.rates import compute_wilson_interval
from advtransfer.storage.files import format_csv
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.api import run_study, score_run

# For each result column: the factor that converts it to the paper's unit, and the column with its sample size.
_SCALE_AND_COUNT_COLUMN = {
    "raw_rate": (100, "images"),
    "rate": (100, "correct"),
    "top5_rate": (100, "correct"),
    "cosine": (1, "with_gradient"),
    "linf": (MAX_LEVEL, "fooled"),
    "l1": (MAX_LEVEL, "fooled"),
    "l2": (MAX_LEVEL, "fooled"),
}
_KEY_COLUMNS = ["measure", "surrogate", "victim", "attack"]
_COMPARISON_COLUMNS = [*_KEY_COLUMNS, "paper", "here", "low", "high", "images"]
# In `Experiment.published`: the key of an experiment's only surrogate, and the value of an empty cell.
_SINGLE_SURROGATE_KEY = "zoo"
_MISSING_VALUE = "-"


def adopt_stored_specs(resolved: ResolvedExperiment, out: Path) -> ResolvedExperiment:
    """Return `resolved` with the labels under which the run directory `out` already holds its attacks.

    An experiment's spec changes when a recipe's default does. With the stored label, the stored set resumes.
    """
    run_directory = RunDirectory(out)
    if not run_directory.has_manifest:
        return resolved
    stored_sets = run_directory.read_manifest().sets.values()
    stored_labels = {item.attack for item in stored_sets}
    attacks = dict(resolved.attacks)
    for paper_name, spec in resolved.attacks.items():
        if spec not in stored_labels and len(expand_sweep(spec)) == 1:
            config = registry.attack(spec).to_config()
            labels = (item.attack for item in stored_sets if item.config and _has_same_algorithm(item.config, config))
            attacks[paper_name] = next(labels, spec)
    study = resolved.study.model_copy(update={"attacks": tuple(attacks.values())})
    return replace(resolved, attacks=attacks, study=study)


def _has_same_algorithm(stored_config: dict[str, Any], config: dict[str, Any]) -> bool:
    return all(stored_config.get(key) == config[key] for key in config.keys() - {"name", "threat", "precision"})


def reproduce_experiment(name: str, resolved: ResolvedExperiment, out: Path, **run_options: Any) -> pd.DataFrame:
    """Run the experiment `name` in the run directory `out`, and export its figures and tables.

    `run_options`, such as `device` and `shard`, are passed to `run_study` and `score_run`. Returns the content of
    comparison.csv: one row per published value, or no rows if the paper has only a figure.
    """
    run_study(resolved.study, out, **run_options)
    for model, defense in dict.fromkeys(resolved.victims.values()):
        if defense:
            score_run(out, model, defense, **run_options)
    run_directory = RunDirectory(out)
    with run_directory.get_lock():
        _write_substitution_notes(run_directory, name, resolved.substitutions)
        summary = write_report(out, export=True)
    experiment = resolved.experiment
    if not experiment.published:
        return pd.DataFrame(columns=_COMPARISON_COLUMNS)

    if experiment.result_table:
        results = measures_of(out).get(experiment.result_table, pd.DataFrame())
    else:
        results = _add_raw_rate_interval(summary)
    comparison = _compare_with_published(resolved, results)
    caption = " ".join([f"{name}: {experiment.title}", *resolved.substitutions])
    run_directory.write_exports(
        {
            "comparison.csv": format_csv(comparison).encode(),
            "comparison.tex": format_latex(format_comparison(comparison), caption).encode(),
        }
    )
    return comparison


def format_comparison(comparison: pd.DataFrame) -> pd.DataFrame:
    """Return `comparison` with text cells, and each reproduced value in one cell with its interval."""
    digits = 3 if (comparison["measure"] == "cosine").any() else 1
    reproduced_values = [
        "n/a" if pd.isna(row.here) else f"{row.here:.{digits}f} ({row.low:.{digits}f} to {row.high:.{digits}f})"
        for row in comparison.itertuples()
    ]
    value_columns = {
        "paper": comparison["paper"].map("{:g}".format),
        "here (95% interval)": reproduced_values,
        "images": comparison["images"].map("{:,}".format),
    }
    return comparison[_KEY_COLUMNS].assign(**value_columns)


def _write_substitution_notes(run_directory: RunDirectory, name: str, substitutions: list[str]) -> None:
    """Replace the notes of the experiment `name`, so that the report lists the latest command's substitutions."""
    manifest = run_directory.read_manifest()
    prefix = f"{name}, substitution: "
    manifest.notes = [note for note in manifest.notes if not note.startswith(prefix)]
    manifest.notes += [prefix + substitution for substitution in substitutions]
    run_directory.write_manifest(manifest)


def _add_raw_rate_interval(summary: pd.DataFrame) -> pd.DataFrame:
    success_counts = (summary["raw_rate"].fillna(0) * summary["images"]).round().astype(int)
    lows, highs = zip(*map(compute_wilson_interval, success_counts, summary["images"]), strict=True)
    return summary.assign(raw_rate_low=lows, raw_rate_high=highs)


def _compare_with_published(resolved: ResolvedExperiment, results: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each published value that has a matching row in `results`, in the paper's unit."""
    experiment = resolved.experiment
    results_by_key = {
        (row["attack"], row["surrogate"], row["victim"], row.get("defense", "")): row
        for row in results.to_dict("records")
    }
    rows = []
    for column, values_by_attack in experiment.published.items():
        scale, count_column = _SCALE_AND_COUNT_COLUMN[column]
        for surrogate, victim, attack in product(resolved.surrogates, resolved.victims, values_by_attack):
            surrogate_key = surrogate if len(experiment.surrogates) > 1 else _SINGLE_SURROGATE_KEY
            published_value = values_by_attack[attack][surrogate_key][experiment.victims.index(victim)]
            model, defense = resolved.victims[victim]
            result = results_by_key.get((resolved.attacks[attack], resolved.surrogates[surrogate], model, defense))
            if result is None or published_value == _MISSING_VALUE:
                continue
            rows.append(
                {
                    "measure": column,
                    "surrogate": surrogate_key,
                    "victim": f"{victim} (white-box)" if result.get("white_box") else victim,
                    "attack": attack,
                    "paper": float(published_value),
                    "here": scale * result[column],
                    "low": scale * result[f"{column}_low"],
                    "high": scale * result[f"{column}_high"],
                    "images": result[count_column],
                }
            )
    return pd.DataFrame(rows, columns=_COMPARISON_COLUMNS)
