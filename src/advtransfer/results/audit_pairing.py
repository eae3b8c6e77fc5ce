"""Two audits of the same images: reading them, checking that they match, and pairing their per-image outcomes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import NO_CLASS, LabelSpace
from advtransfer.core.sizes import format_size
from advtransfer.results.audit_outcomes import (
    QUERIES_ROLE,
    TRANSFER_ROLE,
    WHITE_BOX_ROLE,
    compute_white_box_only_mask,
    read_audit_outcomes,
)
from advtransfer.results.findings import Findings, compute_findings
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory

CLEAN = "clean"
WORST_CASE = "worst_case"


@dataclass(frozen=True)
class StoredAudit:
    """The latest audit in a run directory."""

    path: Path
    manifest: RunManifest
    image_table: pd.DataFrame
    # The result of `read_audit_outcomes`.
    outcomes: pd.DataFrame
    findings: Findings

    @property
    def eps_values(self) -> list[float]:
        return [result.eps for result in self.findings.levels]

    @property
    def label_space(self) -> LabelSpace:
        return LabelSpace(self.manifest.class_count, self.manifest.class_names)

    @property
    def clean_rows(self) -> pd.DataFrame:
        """One row of `outcomes` per finished image, by id."""
        return self.outcomes.drop_duplicates("row").set_index("id")


def read_stored_audit(path: str | Path) -> StoredAudit:
    """Read an audit without writing a file. Raise `InputError` if `path` has none, or none with a finished image."""
    run_directory = RunDirectory(path)
    manifest = run_directory.read_manifest()
    if manifest.audit is None:
        raise InputError(f"{path} holds a study and no audit. Pass the --out directory of `advtransfer audit`.")
    outcomes = read_audit_outcomes(run_directory, manifest)
    if outcomes.empty:
        raise InputError(f"The audit in {path} has no finished image. Repeat its command to resume it.")
    findings = compute_findings(run_directory, manifest, outcomes)
    return StoredAudit(run_directory.path, manifest, run_directory.read_image_table(), outcomes, findings)


def check_audits_match(baseline: StoredAudit, candidate: StoredAudit) -> None:
    """Raise `InputError` unless both audits have the same images, labels and norm, and an eps in common."""
    if baseline.path.samefile(candidate.path):
        raise InputError(
            f"The baseline and the candidate are the same run directory, {baseline.path}. "
            "Audit each model version with its own --out."
        )
    _check_threats_match(baseline, candidate)
    _check_images_match(baseline, candidate)
    _check_labels_match(baseline, candidate)


def list_common_eps(baseline: StoredAudit, candidate: StoredAudit) -> list[float]:
    return [eps for eps in baseline.eps_values if eps in candidate.eps_values]


def join_image_tables(baseline: StoredAudit, candidate: StoredAudit) -> pd.DataFrame:
    """Return the rows of both image tables by id. The candidate's columns have the suffix "_candidate"."""
    return baseline.image_table.merge(candidate.image_table, on="id", suffixes=("", "_candidate")).set_index("id")


def pair_outcomes(baseline: StoredAudit, candidate: StoredAudit) -> pd.DataFrame:
    """Return one row per threat model, common eps and image that both audits have a result for.

    The columns are "id", "label", "threat_model", "eps" (0 for CLEAN), and for "baseline" and "candidate" whether the
    image is correct, with its predicted class in "baseline_class" and "candidate_class". Without labels, the
    baseline's clean prediction is the label of both models.
    """
    eps_values = list_common_eps(baseline, candidate)
    baseline_table = _tabulate_outcomes(baseline, eps_values, "baseline")
    candidate_table = _tabulate_outcomes(candidate, eps_values, "candidate")
    pairs = baseline_table.merge(candidate_table, on=["id", "threat_model", "eps"])
    if not baseline.manifest.labelled:
        baseline_predictions = _map_classes(baseline.clean_rows["clean_prediction"], baseline, candidate)
        candidate_predictions = candidate.clean_rows["clean_prediction"]
        pairs["candidate"] &= pairs["id"].map(baseline_predictions) == pairs["id"].map(candidate_predictions)
    pairs.insert(1, "label", pairs["id"].map(baseline.clean_rows["label_name"]))
    return pairs


def _tabulate_outcomes(audit: StoredAudit, eps_values: list[float], name: str) -> pd.DataFrame:
    """Return the columns "id", "threat_model", "eps", `name` and `name`_class."""
    clean_rows, outcomes = audit.clean_rows.reset_index(), audit.outcomes
    clean_table = clean_rows.assign(robust=clean_rows["correct"], **{"class": clean_rows["clean_class"]})
    tables = [clean_table.assign(role=CLEAN, eps=0.0)]
    for eps in eps_values:
        eps_rows = outcomes[outcomes["eps"] == eps]
        # Each image's row of the smallest eps at which it is not robust, if there is one.
        worst_rows = outcomes[outcomes["eps"] <= eps].sort_values(["robust", "eps"], kind="stable")
        worst_rows = worst_rows.drop_duplicates("row").sort_values("row").assign(eps=eps)
        tables += [
            eps_rows[eps_rows["role"] == TRANSFER_ROLE],
            _select_query_rows(outcomes, worst_rows, eps).assign(role=QUERIES_ROLE),
            eps_rows[eps_rows["role"] == WHITE_BOX_ROLE],
            worst_rows.assign(role=WORST_CASE),
        ]
    table = pd.concat(tables, ignore_index=True)
    table["class"] = table["class"].where(table["correct"], table["clean_class"])
    column_names = {"id": "id", "role": "threat_model", "eps": "eps", "robust": name, "class": f"{name}_class"}
    return table[list(column_names)].rename(columns=column_names)


def _select_query_rows(outcomes: pd.DataFrame, worst_rows: pd.DataFrame, eps: float) -> pd.DataFrame:
    """Return the per-image rows behind `EpsResult.queries`; none if that is absent or estimated from a sample."""
    query_rows = outcomes[(outcomes["eps"] == eps) & (outcomes["role"] == QUERIES_ROLE)]
    is_white_box_only = compute_white_box_only_mask(outcomes, eps)
    white_box_only_rows = is_white_box_only.index[is_white_box_only]
    if query_rows.empty or not white_box_only_rows.isin(query_rows["row"]).all():
        return worst_rows[:0]
    rows = pd.concat([query_rows[query_rows["row"].isin(white_box_only_rows)], worst_rows])
    return rows.drop_duplicates("row").sort_values("row")


def _check_threats_match(baseline: StoredAudit, candidate: StoredAudit) -> None:
    norm = baseline.findings.norm
    if norm != candidate.findings.norm:
        raise InputError(
            f"The baseline has the norm {norm} and the candidate {candidate.findings.norm}. "
            "Audit both with the same --norm."
        )
    if not list_common_eps(baseline, candidate):
        baseline_eps, candidate_eps = (", ".join(map(format_size, audit.eps_values)) for audit in (baseline, candidate))
        raise InputError(
            f"The audits have no eps in common: the baseline has {baseline_eps} and the candidate {candidate_eps}. "
            "Audit both with the same --eps."
        )
    if norm == "l2" and baseline.manifest.shape != candidate.manifest.shape:
        raise InputError(
            f"The images have the shape {baseline.manifest.shape} in the baseline and {candidate.manifest.shape} in "
            "the candidate, so equal L2 bounds allow different changes per pixel. Audit both with the same --size, "
            "or with --norm linf."
        )


def _check_images_match(baseline: StoredAudit, candidate: StoredAudit) -> None:
    baseline_ids, candidate_ids = set(baseline.image_table["id"]), set(candidate.image_table["id"])
    unmatched_ids = {"baseline": baseline_ids - candidate_ids, "candidate": candidate_ids - baseline_ids}
    differences = [
        f"{len(ids)} only in the {name} ({format_names(sorted(ids))})" for name, ids in unmatched_ids.items() if ids
    ]
    if differences:
        raise InputError(
            f"The audits have different images: {'; '.join(differences)}. "
            "Audit both with the same --images, --limit, --sample, --skip and --seed."
        )
    # Each model has its own input size and crop, so equal source files may give different pixels.
    images = join_image_tables(baseline, candidate)
    is_different = (images["digest"] != images["digest_candidate"]) & (images["source"] != images["source_candidate"])
    if is_different.any():
        raise InputError(
            f"{is_different.sum()} of {len(images)} images have the same id in both audits, but different pixels and "
            f"source files: {format_names(images.index[is_different])}. Audit both on the same files."
        )


def _check_labels_match(baseline: StoredAudit, candidate: StoredAudit) -> None:
    if baseline.manifest.labelled != candidate.manifest.labelled:
        name = "baseline" if baseline.manifest.labelled else "candidate"
        raise InputError(f"Only the images of the {name} have labels. Audit both with the same --labels.")
    if not baseline.manifest.labelled:
        if (_map_classes(pd.Series(range(baseline.label_space.count)), baseline, candidate) == NO_CLASS).all():
            raise InputError(
                "The images have no labels, and the two models have no class name in common. "
                "Give both models the same names under 'classes'."
            )
        return
    images = join_image_tables(baseline, candidate)
    mismatches = images[_map_classes(images["label"], baseline, candidate) != images["label_candidate"]]
    if not mismatches.empty:
        descriptions = [
            f"{row.Index} ('{baseline.label_space.get_name(row.label)}' and "
            f"'{candidate.label_space.get_name(row.label_candidate)}')"
            for row in mismatches.itertuples()
        ]
        raise InputError(
            f"{len(mismatches)} of {len(images)} images have different labels in the baseline and the candidate: "
            f"{format_names(descriptions, 3)}. Audit both with the same --labels, --label-offset and class names."
        )


def _map_classes(classes: pd.Series, baseline: StoredAudit, candidate: StoredAudit) -> pd.Series:
    """Map class indices of `baseline` to those of `candidate`: by name if both have names, and else by index."""
    if not (baseline.label_space.names and candidate.label_space.names):
        return classes
    index_map = baseline.label_space.map_indices_to(candidate.label_space)
    return pd.Series(index_map[np.maximum(classes, NO_CLASS)], classes.index)
