"""An audit's findings as tables of text, shared by the terminal output and the report."""

import pandas as pd

from advtransfer.core.sizes import format_eps
from advtransfer.report.audit_summary import format_accuracy, format_threshold, has_threshold
from advtransfer.report.tables import format_quantity
from advtransfer.results.findings import Accuracy, EpsResult, Findings

# By field of `EpsResult`, in the order of display.
ACCURACY_TITLES = {
    "noise": "Random noise",
    "transfer": "Transfer",
    "queries": "Queries",
    "white_box": "White-box",
    "worst_case": "Worst case",
    "repeated_draws": "Repeated draws",
}
# By role of an example set.
STAGE_TITLES = ACCURACY_TITLES | {"survivor_queries": "Queries on survivors"}


def get_accuracies(findings: Findings) -> dict[str, list[Accuracy | None]]:
    """Return the accuracy at each eps, for each key of ACCURACY_TITLES that has one at some eps."""
    accuracies = {field: [getattr(result, field) for result in findings.levels] for field in ACCURACY_TITLES}
    return {field: values for field, values in accuracies.items() if any(values)}


def list_gated_titles(findings: Findings) -> list[str]:
    """Return the titles of the accuracies that thresholds apply to or, without thresholds, of the worst case."""
    is_transfer_gated = findings.gate == "transfer" and has_threshold(findings)
    fields = ["transfer"] if is_transfer_gated else ["worst_case", "repeated_draws"]
    return [ACCURACY_TITLES[field] for field in fields]


def format_accuracy_table(findings: Findings) -> pd.DataFrame:
    """Return one row per threat model, then the thresholds, with one column per eps."""
    rows = []
    for field, accuracies in get_accuracies(findings).items():
        cells = [format_accuracy(accuracy) if accuracy else "not run" for accuracy in accuracies]
        rows.append([ACCURACY_TITLES[field], *cells])
        if field == "queries" and any(0 < result.queried_images < findings.clean.images for result in findings.levels):
            counts = [result.queried_images for result in findings.levels]
            rows.append(["Query sample", *(f"{count:,} images" if count else "" for count in counts)])
    if has_threshold(findings):
        rows.append(["Threshold", *(_format_threshold_cell(findings, result) for result in findings.levels)])
    return pd.DataFrame(rows, columns=["eps", *(format_eps(result.eps, findings.norm) for result in findings.levels)])


def format_cost_table(findings: Findings) -> pd.DataFrame:
    total_seconds = sum(cost.seconds for cost in findings.costs)
    rows = [
        [
            STAGE_TITLES[cost.role],
            cost.attack,
            format_quantity(cost.passes),
            format_quantity(cost.queries),
            f"{cost.seconds:,.1f}",
            f"{cost.seconds / total_seconds:.0%}" if total_seconds else "n/a",
        ]
        for cost in findings.costs
    ]
    return pd.DataFrame(rows, columns=["Stage", "Attack", "Passes", "Queries", "Seconds", "Share"])


def _format_threshold_cell(findings: Findings, result: EpsResult) -> str:
    if result.fail_under is None:
        return "none"
    status = "met" if result.meets_threshold else "missed"
    if findings.partial or (result.meets_threshold and findings.inconclusive_causes):
        status = "undecided"
    return f"{format_threshold(result.fail_under)}: {status}"
