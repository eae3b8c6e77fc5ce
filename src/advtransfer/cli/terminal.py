"""The results of each command, as the terminal shows them."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from advtransfer import measures_of
from advtransfer.cli.console import format_duration, print_line, print_table
from advtransfer.core.sizes import format_size
from advtransfer.report import audit_summary, audit_tables, comparison_summary
from advtransfer.report.file_warnings import list_file_warnings
from advtransfer.report.tables import build_matrices, format_matrix, format_measure_table, format_quantity
from advtransfer.results.audit_comparison import AuditComparison
from advtransfer.results.audit_subject import describe_audit_subject
from advtransfer.results.findings import Findings, Outcome, compute_min_image_count
from advtransfer.results.notes import list_notes, list_warnings
from advtransfer.results.summary import compute_summary
from advtransfer.storage.run_directory import RunDirectory

if TYPE_CHECKING:  # it imports PyTorch, which `report` does not need
    from advtransfer.study.planning.cost import CostEstimate

_OUTCOME_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow", None: "bold"}


def print_results(run_path: Path, summary: pd.DataFrame) -> None:
    """Print a matrix of attack success rates for each threat model."""
    for matrix in build_matrices(summary):
        heading = f"\nAttack success rate in % (95% interval): {matrix.title}"
        # The report has room for the distances.
        cells = format_matrix(matrix).drop(columns=["l2", "ssim"])
        surrogates = {row.surrogate for row in matrix.rows}
        if len(surrogates) == 1:
            cells = cells.drop(columns="surrogate")
            if surrogate := surrogates.pop():
                heading += f", from {surrogate}"
        print_line(heading, "bold")
        print_table(cells, label_column_count=2 if "surrogate" in cells else 1)
    if summary["white_box"].any():
        print_line("* White-box: the victim was a surrogate. Excluded from the transfer mean.")
    _print_footer(run_path, summary)


def print_findings(run_path: Path, findings: Findings, summary: pd.DataFrame) -> None:
    """Print an audit's outcome, subject, robust accuracies, diagnostics and cost."""
    run_directory = RunDirectory(run_path)
    subject = describe_audit_subject(run_directory.read_manifest(), run_directory.read_image_table())
    _print_outcome(findings.outcome, audit_summary.format_headline(findings), audit_summary.explain_outcome(findings))
    for title, fact in audit_summary.list_subject_facts(findings, subject).items():
        print_line(f"{title + ':':16}{fact}")
    print_line(f"\n{audit_summary.describe_clean_accuracy(findings)}")
    print_line("Robust accuracy (95% interval)", "bold")
    print_table(audit_tables.format_accuracy_table(findings), label_column_count=1)
    print_line("\n".join(["", audit_summary.CAVEAT, *audit_summary.describe_transfer(findings)]))
    for warning in audit_summary.list_audit_warnings(findings):
        print_line(warning, "yellow")
    if findings.diagnostics:
        _print_diagnostics(findings)
    print_line("\nCost", "bold")
    print_table(audit_tables.format_cost_table(findings), label_column_count=2)
    print_line(f"{audit_summary.describe_cost(findings)}\n")
    _print_warnings_and_report_path(run_path, summary)


def print_audit_comparison(comparison: AuditComparison, output_directory: Path | None) -> None:
    headline = comparison_summary.format_headline(comparison)
    _print_outcome(comparison.outcome, headline, comparison_summary.explain_outcome(comparison))
    print_table(comparison_summary.format_subject_table(comparison), label_column_count=3)
    print_line(f"\n{comparison_summary.describe_columns(comparison)}")
    print_table(comparison_summary.format_change_table(comparison), label_column_count=2)
    for note in comparison.notes:
        print_line(note, "yellow")
    if output_directory is not None:
        print_line(f"Report: {output_directory / 'compare.html'}")


def print_comparison(run_path: Path, comparison: pd.DataFrame, measure_name: str | None) -> None:
    """Print published and measured values or, for a figure without published values, the table `measure_name`."""
    if not comparison.empty:
        print_table(comparison, label_column_count=4)
    elif measure_name != "boundary-map" and measure_name in (tables := measures_of(run_path)):
        print_table(format_measure_table(tables[measure_name]), label_column_count=3)
    print_line(f"Figures and tables: {run_path / 'figures'}, {run_path / 'tables'}")
    _print_footer(run_path, compute_summary(RunDirectory(run_path)))


def print_cost_estimate(estimate: "CostEstimate") -> None:
    rows, total_passes, total_seconds = [], 0, 0.0
    for item in estimate.items:
        seconds = math.nan if item.seconds_per_image is None else item.seconds_per_image * item.pending_image_count
        total_passes += (item.passes_per_image or 0) * item.pending_image_count
        total_seconds += 0 if math.isnan(seconds) else seconds
        row = {
            "work": item.description,
            "model": item.model,
            "eps": "" if item.eps is None else format_size(item.eps),
            "images to do": f"{item.pending_image_count:,}",
            "passes per image": "" if item.passes_per_image is None else format_quantity(item.passes_per_image),
            "queries per image": format_quantity(item.queries_per_image) if item.queries_per_image else "",
            "time": format_duration(seconds),
        }
        rows.append(row)
    total_queries = sum(item.queries_per_image * item.pending_image_count for item in estimate.items)
    print_table(pd.DataFrame(rows).drop(columns=[] if total_queries else "queries per image"), label_column_count=2)
    for note in list_notes(estimate.manifest):
        print_line(note)
    _, height, width = estimate.manifest.shape
    work = f"{total_passes:,} passes" + (f" and at most {total_queries:,} queries" if total_queries else "")
    print_line(
        f"{estimate.image_count:,} images of {width}x{height}; {work} to do, about "
        f"{format_duration(total_seconds)} on this machine."
    )


def print_audit_estimate(estimate: "CostEstimate") -> None:
    """Print the cost of an audit, what its diagnostics found, and whether it has enough images to pass."""
    print_cost_estimate(estimate)
    print_line("Attacks stop early on most images, so expect less. Gradient masking can add queries on every image.")
    audit = estimate.manifest.audit
    assert audit is not None
    for diagnostic in audit.diagnostics:
        if diagnostic.detected:
            print_line(f"{diagnostic.name}: {diagnostic.evidence} {diagnostic.remedy}".strip(), "yellow")
    thresholds = [audit.get_threshold(estimate.manifest.sets[key].eps) or 0 for key in audit.sets]
    if estimate.image_count < (min_count := compute_min_image_count(max(thresholds))):
        print_line(
            f"The sample is too small ever to pass: even if every image is robust, --fail-under {max(thresholds):.4g} "
            f"needs at least {min_count:,} images, and there are {estimate.image_count:,}.",
            "red",
        )


def _print_outcome(outcome: Outcome | None, headline: str, sentences: list[str]) -> None:
    print_line(f"\n{headline}", _OUTCOME_STYLES[outcome])
    print_line("\n".join([*sentences, ""]))


def _print_diagnostics(findings: Findings) -> None:
    detected_diagnostics, other_diagnostics = audit_summary.split_diagnostics(findings)
    print_line("\nDiagnostics", "bold")
    for diagnostic in detected_diagnostics:
        status = audit_summary.describe_diagnostic_status(diagnostic)
        print_line(f"{diagnostic.name}: {status}", "yellow" if diagnostic.resolved else "red")
        print_line(f"  {diagnostic.evidence}")
        if diagnostic.remedy:
            print_line(f"  Remedy: {diagnostic.remedy}")
    if other_diagnostics:
        print_line(f"Not detected: {', '.join(diagnostic.name for diagnostic in other_diagnostics)}.")


def _print_footer(run_path: Path, summary: pd.DataFrame) -> None:
    for note in list_notes(RunDirectory(run_path).read_manifest()):
        print_line(note)
    _print_warnings_and_report_path(run_path, summary)


def _print_warnings_and_report_path(run_path: Path, summary: pd.DataFrame) -> None:
    run_directory = RunDirectory(run_path)
    for warning in list_warnings(summary) + list_file_warnings(run_directory, run_directory.read_manifest()):
        print_line(warning, "yellow")
    print_line(f"Report: {run_path / 'report.html'}")
