"""A comparison of two model versions as sentences and tables, shared by the terminal output and the page."""

import pandas as pd

from advtransfer.core.sizes import format_eps
from advtransfer.report.audit_summary import NORM_NAMES, describe_subject
from advtransfer.report.audit_tables import ACCURACY_TITLES
from advtransfer.results.audit_comparison import AccuracyChange, AuditComparison, name_gated_accuracy
from advtransfer.results.audit_pairing import CLEAN, WORST_CASE

_TITLES = {CLEAN: "Clean", **ACCURACY_TITLES}
GATED_TITLES = [_TITLES[CLEAN], _TITLES[WORST_CASE]]


def format_headline(comparison: AuditComparison) -> str:
    if comparison.outcome == "inconclusive":
        return "INCONCLUSIVE: a regression cannot be excluded"
    if comparison.max_regression is None:
        return "NO THRESHOLD: set --max-regression for a pass or a fail"
    limit = f"{100 * comparison.max_regression:g} points"
    if comparison.outcome == "fail":
        return f"FAIL: the candidate loses more than {limit} of accuracy"
    return f"PASS: the candidate loses at most {limit} of clean and of worst-case robust accuracy"


def explain_outcome(comparison: AuditComparison) -> list[str]:
    """Return the sentences below the headline: each failure or, without one, each cause."""
    failures = [
        f"The {name_gated_accuracy(change, comparison.norm)} fell from {change.baseline.accuracy:.1%} to "
        f"{change.candidate.accuracy:.1%}, a difference in points of {_format_difference(change)}."
        for change in comparison.changes
        if change.outcome == "fail"
    ]
    return failures or comparison.inconclusive_causes


def describe_columns(comparison: AuditComparison) -> str:
    return (
        f"Accuracy under untargeted {NORM_NAMES[comparison.norm]} attacks. Gained and lost count the images that only "
        "the candidate, or only the baseline, keeps correct. Differences are in points, with paired 95% intervals."
    )


def format_subject_table(comparison: AuditComparison) -> pd.DataFrame:
    baseline = describe_subject(comparison.baseline, comparison.labelled)
    candidate = describe_subject(comparison.candidate, comparison.labelled)
    rows = [[title, fact, candidate[title]] for title, fact in baseline.items()]
    return pd.DataFrame(rows, columns=["", "Baseline", "Candidate"])


def format_change_table(comparison: AuditComparison) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            "Threat model": _TITLES[change.threat_model],
            "eps": "" if change.threat_model == CLEAN else format_eps(change.eps, comparison.norm),
            "Difference": _format_difference(change),
            "Gate": change.outcome or "",
            "Baseline": f"{change.baseline.accuracy:.1%}",
            "Candidate": f"{change.candidate.accuracy:.1%}",
            "Gained": f"{change.gained:,}",
            "Lost": f"{change.lost:,}",
            "Images": f"{change.baseline.images:,}",
        }
        for change in comparison.changes
    )
    return table if any(table["Gate"]) else table.drop(columns="Gate")


def _format_difference(change: AccuracyChange) -> str:
    return f"{100 * change.difference:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"
