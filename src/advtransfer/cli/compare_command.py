"""`advtransfer compare`."""

from pathlib import Path
from typing import Annotated

import typer

from advtransfer.cli.shared_options import make_option

_EXIT_STATUSES = {"fail": 1, "inconclusive": 3}


def handle_compare(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE_DIR", help="The audit of the earlier model version.")],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE_DIR", help="The audit of the new model version.")],
    max_regression: Annotated[
        str | None,
        make_option(
            "--max-regression",
            "2%",
            "Exit with 1 if clean or worst-case robust accuracy falls by more points, and with 3 if it may.",
        ),
    ] = None,
    out: Annotated[
        Path | None, make_option("--out", "DIR", "Write compare.html, compare.json and compare.csv there.")
    ] = None,
) -> None:
    """Compare the audits of two model versions on the same images."""
    from advtransfer import compare_audits
    from advtransfer.cli.terminal import print_audit_comparison

    comparison = compare_audits(baseline, candidate, max_regression=max_regression, out=out)
    print_audit_comparison(comparison, out)
    if max_regression is not None and comparison.outcome in _EXIT_STATUSES:
        raise typer.Exit(_EXIT_STATUSES[comparison.outcome])
