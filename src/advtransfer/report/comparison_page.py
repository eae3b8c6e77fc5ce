"""The entry point of a comparison of two model versions, and its files compare.json, compare.csv and compare.html."""

import math
import os
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.png import compute_digest
from advtransfer.report.redaction import PathRedactor
from advtransfer.report.templates import load_template
from advtransfer.results.audit_comparison import AuditComparison, compute_comparison, list_changed_images
from advtransfer.results.audit_pairing import check_audits_match, pair_outcomes, read_stored_audit
from advtransfer.storage.files import format_csv, write_atomically
from advtransfer.storage.manifest import RunManifest

# Holds the digest of each file that a comparison wrote to its directory, and may therefore replace.
_DIGEST_FILE = ".advtransfer-compare"
# From here on, a number without a percent sign is more likely meant in points than as a fraction.
_MAX_BARE_FRACTION = 0.25


def compare_audits(
    baseline: str | Path,
    candidate: str | Path,
    *,
    max_regression: float | str | None = None,
    out: str | Path | None = None,
) -> AuditComparison:
    """Compare the audits of two model versions on the same images. No model runs, and PyTorch is not imported.

    Args:
        baseline: The run directory of the earlier version's audit.
        candidate: The run directory of the new version's audit.
        max_regression: The largest accepted loss of clean accuracy, and of worst-case robust accuracy at each eps:
            "2%" or 0.02 for two points. None applies no gate.
        out: The directory for compare.json, compare.csv and compare.html. None writes no file.

    Returns:
        The content of compare.json.

    Raises:
        InputError: The audits differ in their images, labels or norm, or have no eps in common; `max_regression` is
            invalid; or a file in `out` would be replaced that no comparison wrote.
    """
    limit = None if max_regression is None else _parse_max_regression(max_regression)
    baseline_audit, candidate_audit = read_stored_audit(baseline), read_stored_audit(candidate)
    check_audits_match(baseline_audit, candidate_audit)
    pairs = pair_outcomes(baseline_audit, candidate_audit)
    comparison = compute_comparison(baseline_audit, candidate_audit, pairs, limit)
    if out is not None:
        contents = {
            "compare.json": comparison.model_dump_json(indent=1),
            "compare.csv": format_csv(list_changed_images(pairs)),
            "compare.html": _render_page(comparison, baseline_audit.manifest, candidate_audit.manifest),
        }
        _write_files(Path(out).expanduser(), {name: text.encode() for name, text in contents.items()})
    return comparison


def _parse_max_regression(value: float | str) -> float:
    text = str(value).strip()
    is_percent = text.endswith("%")
    try:
        # In binary floating point, 1.4 / 100 is below 14 / 1000.
        fraction = float(Decimal(text.removesuffix("%")) / (100 if is_percent else 1))
    except InvalidOperation:
        fraction = math.nan
    if not 0 <= fraction < (1 if is_percent else _MAX_BARE_FRACTION):
        raise InputError(
            f"--max-regression must be a percentage below 100%, such as 2%, or a fraction below "
            f"{_MAX_BARE_FRACTION}, such as 0.02, got {value}."
        )
    return fraction


def _render_page(comparison: AuditComparison, baseline: RunManifest, candidate: RunManifest) -> str:
    # One redactor for both runs keeps v1/model.yaml and v2/model.yaml distinct.
    entries = {name: getattr(baseline, name) | getattr(candidate, name) for name in ("models", "sets", "victims")}
    redactor = PathRedactor(baseline.model_copy(update=entries))
    return load_template("comparison_page.html", redactor).render(comparison=comparison)


def _write_files(output_directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write `contents` by file name. Raise `InputError` rather than replace a foreign or an edited file."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file. Choose a directory for --out.")
    digest_path = output_directory / _DIGEST_FILE
    digests = set(digest_path.read_bytes().split()) if digest_path.is_file() else set()
    foreign_paths = [
        path
        for path in (output_directory / name for name in contents)
        if os.path.lexists(path) and not (path.is_file() and compute_digest(path.read_bytes()).encode() in digests)
    ]
    if foreign_paths:
        raise InputError(
            f"Cannot replace {format_names(foreign_paths)}: no comparison wrote it, or it was edited since. "
            "Move it, or choose another directory for --out."
        )
    digests |= {compute_digest(content).encode() for content in contents.values()}
    output_directory.mkdir(parents=True, exist_ok=True)
    # The digests come first, so that the files of an interrupted call can be replaced.
    for name, content in {_DIGEST_FILE: b"\n".join(sorted(digests)), **contents}.items():
        with write_atomically(output_directory / name, output_directory) as temporary_path:
            temporary_path.write_bytes(content)
