"""Warnings and notes about a run, shared by the terminal output and the report."""

import math

import pandas as pd

from advtransfer.core.errors import format_names
from advtransfer.core.sizes import LEVEL_TOLERANCE, MAX_LEVEL
from advtransfer.storage.manifest import ExampleSet, RunManifest

NO_LABELS_NOTE = (
    "The images have no labels. Each victim's clean prediction counts as correct, and each attack used its "
    "surrogate's own prediction as the label."
)
# By `ExampleSet.goal`.
_LABEL_SPACE_NOTES = {
    "label by name": "{surrogate} has a different label space than the labels, so classes were mapped by name.",
    "own prediction": "{surrogate} lacks the labels' classes, so the attack used its own prediction as the label.",
}


def list_warnings(summary: pd.DataFrame) -> list[str]:
    """Return a sentence for each condition that biases an attack success rate or leaves it undefined."""
    warnings = []
    if summary["partial"].any():
        warnings.append(
            f"Partial results: {summary['partial'].sum()} of {len(summary)} rows are unfinished, with "
            f"{summary['images'].sum():,} of {summary['planned'].sum():,} predictions. Repeat the command to resume."
        )
    most_flagged_rows = summary[summary["flagged"] > 0].sort_values("flagged").drop_duplicates("examples", keep="last")
    for row in most_flagged_rows.itertuples():
        warnings.append(
            f"{row.flagged} of {row.images} images of {row.attack} on {row.surrogate or 'its surrogate'} are flagged "
            "(zero gradient, NaN or no change), so its attack success rates are underestimated. The column 'flag' of "
            "results.parquet identifies them."
        )
    for (victim, defense), rows in summary.groupby(["victim", "defense"], sort=False):
        if rows[["clean_abstained", "abstained"]].any(axis=None):
            warnings.append(
                f"{victim} with {defense} abstained on {rows['clean_abstained'].max()} clean images and on up to "
                f"{rows['abstained'].max()} adversarial images, of {rows['images'].max()}. An abstention counts as "
                "neither correct nor a successful attack; summary.csv has the counts per row."
            )
    has_undefined_rate = (summary["images"] > 0) & (summary["correct"] == 0)
    if has_undefined_rate.any():
        warnings.append(
            f"{format_names(summary.loc[has_undefined_rate, 'victim'].unique())} classifies no clean image correctly "
            "in some rows, so their attack success rate is undefined."
        )
    return warnings


def list_notes(manifest: RunManifest) -> list[str]:
    """Return sentences on how the study's labels and settings were interpreted, then the stored notes."""
    notes = []
    if not manifest.labelled:
        notes.append(NO_LABELS_NOTE)
    if manifest.only_correct:
        notes.append("Only images that every model classified correctly at selection time are included.")
    for name, model in manifest.models.items():
        if model.is_random:
            notes.append(f"{name} has a random forward pass. As a victim, it is scored on one draw per image id.")
    if any(manifest.sets[set_key].audited_victim not in ("", victim_key) for set_key, victim_key in manifest.pairs):
        notes.append(
            "An audit's attacks stop as soon as they have decided an image for the audited model, so their success "
            "rates on other victims are too low. To measure transfer, use `run` or `audit --budget`."
        )
    for example_set in manifest.sets.values():
        notes += _list_example_set_notes(example_set, has_labels=manifest.labelled)
    return list(dict.fromkeys(notes + manifest.notes))


def _list_example_set_notes(example_set: ExampleSet, has_labels: bool) -> list[str]:
    notes = []
    if example_set.config is None:
        notes.append(f"The images of {example_set.attack} were imported; their perturbation bound was verified.")
    elif has_labels and example_set.goal in _LABEL_SPACE_NOTES:
        notes.append(_LABEL_SPACE_NOTES[example_set.goal].format(surrogate=example_set.surrogate))
    level_count = math.floor(example_set.eps * MAX_LEVEL + LEVEL_TOLERANCE)
    if example_set.norm == "linf" and example_set.eps * MAX_LEVEL - level_count > LEVEL_TOLERANCE:
        notes.append(f"eps {example_set.eps:g} lies between 8-bit levels, so {level_count}/255 is the largest change.")
    return notes
