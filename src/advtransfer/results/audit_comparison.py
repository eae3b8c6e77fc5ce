"""The comparison of two model versions: paired differences in accuracy, and the regression gate."""

from typing import Any, Literal

import pandas as pd
from pydantic import BaseModel

from advtransfer.core.sizes import format_eps
from advtransfer.results.audit_checks import UNINFORMATIVE_TRANSFER
from advtransfer.results.audit_outcomes import QUERIES_ROLE, TRANSFER_ROLE
from advtransfer.results.audit_pairing import CLEAN, WORST_CASE, StoredAudit, join_image_tables, list_common_eps
from advtransfer.results.audit_subject import AuditSubject, describe_audit_subject
from advtransfer.results.findings import Accuracy, Findings, Outcome
from advtransfer.results.paired_interval import compute_min_paired_image_count, compute_paired_interval


class AccuracyChange(BaseModel):
    """One accuracy of two model versions on the same images.

    Attributes:
        threat_model: "clean", "transfer", "queries", "white_box" or "worst_case".
        eps: The perturbation bound; 0 for "clean".
        baseline: The baseline's accuracy.
        candidate: The candidate's accuracy.
        gained: The number of images that are correct only for the candidate.
        lost: The number of images that are correct only for the baseline.
        difference: The candidate's accuracy minus the baseline's.
        low: The lower bound of the difference's paired 95% interval.
        high: The upper bound of that interval.
        outcome: "pass" if `low` is at least `-max_regression`, and "fail" if `difference` is below that; "inconclusive"
            otherwise, or if an overestimated accuracy could change that result. None if this row is not gated.
    """

    threat_model: Literal["clean", "transfer", "queries", "white_box", "worst_case"]
    eps: float
    baseline: Accuracy
    candidate: Accuracy
    gained: int
    lost: int
    difference: float
    low: float
    high: float
    outcome: Outcome | None = None


class AuditComparison(BaseModel):
    """The result of `compare_audits`, which is also the content of compare.json.

    Attributes:
        outcome: "fail" if one of `changes` fails; else "inconclusive" if there is a cause; else "pass", or None if
            there is no `max_regression`.
        inconclusive_causes: Why the comparison cannot pass, apart from a failure, as sentences.
        max_regression: The largest accepted loss of clean or worst-case robust accuracy, in [0, 1), or None.
        baseline: The model and the images of the baseline's audit.
        candidate: Those of the candidate's audit.
        norm: The norm of the perturbation bounds: "linf" or "l2".
        labelled: Whether the images have labels. Without labels, the baseline's clean prediction counts as correct.
        changes: The clean accuracy, then each threat model that both audits have, in ascending order of eps.
        notes: The differences between the audits that affect how `changes` reads, as sentences.
    """

    outcome: Outcome | None
    inconclusive_causes: list[str]
    max_regression: float | None
    baseline: AuditSubject
    candidate: AuditSubject
    norm: str
    labelled: bool
    changes: list[AccuracyChange]
    notes: list[str]


def compute_comparison(
    baseline: StoredAudit, candidate: StoredAudit, pairs: pd.DataFrame, max_regression: float | None
) -> AuditComparison:
    """Aggregate the `pairs` of `pair_outcomes`, and apply the regression gate."""
    changes = [_compute_change(rows) for _, rows in pairs.groupby(["eps", "threat_model"], sort=False)]
    audits = {"baseline": baseline, "candidate": candidate}
    causes = [
        f"The {name}'s audit is unfinished, so only {changes[0].baseline.images} of {len(audit.image_table)} images "
        "are compared, and some attacks may be missing. Repeat its command to resume it."
        for name, audit in audits.items()
        if audit.findings.partial
    ]
    is_partial = bool(causes)
    baseline_doubts = _list_overestimation_causes(baseline.findings, "baseline")
    candidate_doubts = _list_overestimation_causes(candidate.findings, "candidate")
    causes += candidate_doubts
    if max_regression is not None and not is_partial:
        gated_changes = [change for change in changes if change.threat_model in (CLEAN, WORST_CASE)]
        for change in gated_changes:
            change.outcome = _decide_change(change, max_regression)
            # An overestimated candidate invalidates a pass, and an overestimated baseline a failure.
            doubts = candidate_doubts if change.outcome == "pass" else baseline_doubts
            if doubts and change.threat_model == WORST_CASE:
                change.outcome = "inconclusive"
        causes += _explain_inconclusive_changes(gated_changes, max_regression, baseline.findings.norm)
    outcome: Outcome | None = None if max_regression is None else "pass"
    if any(change.outcome == "fail" for change in changes):
        outcome = "fail"
    elif causes:
        outcome = "inconclusive"
    return AuditComparison(
        outcome=outcome,
        inconclusive_causes=causes,
        max_regression=max_regression,
        baseline=describe_audit_subject(baseline.manifest, baseline.image_table),
        candidate=describe_audit_subject(candidate.manifest, candidate.image_table),
        norm=baseline.findings.norm,
        labelled=baseline.manifest.labelled,
        changes=changes,
        notes=[*baseline_doubts, *_list_notes(baseline, candidate, changes)],
    )


def list_changed_images(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return compare.csv: the rows of `pair_outcomes` in which exactly one model is correct."""
    changed = pairs[pairs["baseline"] != pairs["candidate"]]
    changed = changed.assign(change=changed["candidate"].map({True: "gained", False: "lost"}))
    return changed[["id", "label", "threat_model", "eps", "change", "baseline_class", "candidate_class"]]


def name_gated_accuracy(change: AccuracyChange, norm: str) -> str:
    if change.threat_model == CLEAN:
        return "clean accuracy"
    return f"worst-case robust accuracy at {format_eps(change.eps, norm)}"


def _compute_change(rows: pd.DataFrame) -> AccuracyChange:
    gained_count = int((rows["candidate"] & ~rows["baseline"]).sum())
    lost_count = int((rows["baseline"] & ~rows["candidate"]).sum())
    low, high = compute_paired_interval(gained_count, lost_count, len(rows))
    return AccuracyChange(
        threat_model=rows["threat_model"].iloc[0],
        eps=rows["eps"].iloc[0],
        baseline=Accuracy.from_outcomes(rows["baseline"]),
        candidate=Accuracy.from_outcomes(rows["candidate"]),
        gained=gained_count,
        lost=lost_count,
        difference=(gained_count - lost_count) / len(rows),
        low=low,
        high=high,
    )


def _decide_change(change: AccuracyChange, max_regression: float) -> Outcome:
    if change.low >= -max_regression:
        return "pass"
    return "fail" if change.difference < -max_regression else "inconclusive"


def _explain_inconclusive_changes(changes: list[AccuracyChange], max_regression: float, norm: str) -> list[str]:
    causes, limit = [], f"{100 * max_regression:g} points"
    inconclusive_changes = [
        change for change in changes if change.outcome == "inconclusive" and change.low < -max_regression
    ]
    for change in inconclusive_changes:
        name = name_gated_accuracy(change, norm)
        if change.difference < -max_regression:
            causes.append(
                f"The {name} is {-100 * change.difference:.1f} points lower, but the baseline's may be overestimated."
            )
        else:
            causes.append(
                f"The {name} changed by {100 * change.difference:+.1f} points, but its 95% interval includes a loss "
                f"of {-100 * change.low:.1f}, above the limit of {limit}. More images narrow the interval."
            )
    if inconclusive_changes:
        image_count = changes[0].baseline.images
        if max_regression == 0:
            causes.append("With a limit of 0 points, only a significant improvement in every accuracy passes.")
        elif image_count < (min_count := compute_min_paired_image_count(max_regression)):
            causes.append(
                f"On {image_count:,} images, even an identical model cannot pass a limit of {limit}: that takes at "
                f"least {min_count:,} images."
            )
    return causes


def _list_overestimation_causes(findings: Findings, name: str) -> list[str]:
    """Return why the worst case of the audit `name` may be overestimated, whatever gate that audit used."""
    if not findings.diagnostics:
        return [
            f"The {name}'s audit ran the weaker attacks of version 0.4.0 and no diagnostics, so its robust accuracy "
            f"may be overestimated. Audit the {name} again with a new --out."
        ]
    return [
        f"The {name}'s audit is inconclusive. {diagnostic.evidence}"
        for diagnostic in findings.diagnostics
        # Uninformative transfer does not affect the worst case, but an inconclusive candidate never passes.
        if not diagnostic.resolved and (name == "candidate" or diagnostic.name != UNINFORMATIVE_TRANSFER)
    ]


def _list_notes(baseline: StoredAudit, candidate: StoredAudit, changes: list[AccuracyChange]) -> list[str]:
    notes = []
    if not baseline.manifest.labelled:
        notes.append(
            "The images have no labels, so the baseline's clean predictions are the labels of both models. An image "
            "on which the candidate predicts another class counts as incorrect, even if that class is the true one."
        )
    common_eps = list_common_eps(baseline, candidate)
    for name, audit in (("baseline", baseline), ("candidate", candidate)):
        if other_eps := [format_eps(eps, audit.findings.norm) for eps in audit.eps_values if eps not in common_eps]:
            notes.append(f"Not compared, because only the {name} was audited there: eps {', '.join(other_eps)}.")
    queried_eps = [
        {result.eps for result in audit.findings.levels if result.queries} for audit in (baseline, candidate)
    ]
    if set.intersection(*queried_eps) - {change.eps for change in changes if change.threat_model == QUERIES_ROLE}:
        notes.append("Queries are not compared where they ran on a sample. To compare them, audit both with --queries.")
    if candidate.findings.outcome == "fail":
        notes.append(
            "The candidate fails the threshold of its own audit. The comparison does not apply that threshold."
        )
    images = join_image_tables(baseline, candidate)
    if (images["digest"] != images["digest_candidate"]).any():
        notes.append(
            "The audits resized, cropped or decoded the images differently, so they are matched by source file. "
            "Each eps bounds the change of that model's own input."
        )
    if _get_transfer_settings(baseline) != _get_transfer_settings(candidate):
        notes.append(
            "The transfer attacks had different surrogates or settings, so a difference under transfer may not come "
            "from the models."
        )
    return notes


def _get_transfer_settings(audit: StoredAudit) -> tuple[list[str], dict[str, Any]]:
    """Return the surrogates, and the method and step count of the transfer attack."""
    set_key = audit.outcomes.loc[audit.outcomes["role"] == TRANSFER_ROLE, "set"].iloc[0]
    config = audit.manifest.sets[set_key].config or {}
    return audit.findings.surrogates, {key: config.get(key) for key in ("method", "steps")}
