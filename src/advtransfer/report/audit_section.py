"""The first section of an audit's report, and the files audit.json and audit.csv."""

from dataclasses import dataclass

import pandas as pd

from advtransfer.core.sizes import format_eps
from advtransfer.report.audit_chart import build_accuracy_chart
from advtransfer.report.audit_tables import STAGE_TITLES
from advtransfer.report.charts import Chart
from advtransfer.report.gallery import GalleryItem, Prediction, load_gallery_items
from advtransfer.results.audit_outcomes import compute_worst_cases, read_audit_outcomes
from advtransfer.results.audit_subject import AuditSubject, describe_audit_subject
from advtransfer.results.findings import Findings, compute_findings
from advtransfer.storage.files import format_csv
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory

_MAX_EXAMPLE_COUNT = 4


@dataclass(frozen=True)
class AuditSection:
    findings: Findings
    subject: AuditSubject
    chart: Chart
    # (the eps and the attack as a caption, item) for successful attacks.
    examples: list[tuple[str, GalleryItem]]


def write_audit_files(run_directory: RunDirectory, manifest: RunManifest) -> AuditSection | None:
    """Write audit.json and audit.csv, and return the content of the report's audit section.

    Without an audit that has a finished image, remove the files of an earlier audit and return None.
    """
    outcomes = read_audit_outcomes(run_directory, manifest)
    if outcomes.empty:
        for name in ("audit.json", "audit.csv"):
            if name in manifest.exports:
                (run_directory.path / name).unlink(missing_ok=True)
        return None
    findings = compute_findings(run_directory, manifest, outcomes)
    run_directory.write_exports(
        {
            "audit.json": findings.model_dump_json(indent=1).encode(),
            "audit.csv": format_csv(compute_worst_cases(outcomes)).encode(),
        }
    )
    examples = _load_examples(run_directory, manifest, findings, outcomes) if manifest.should_embed_images else []
    subject = describe_audit_subject(manifest, run_directory.read_image_table())
    return AuditSection(findings, subject, build_accuracy_chart(findings), examples)


def _load_examples(
    run_directory: RunDirectory, manifest: RunManifest, findings: Findings, outcomes: pd.DataFrame
) -> list[tuple[str, GalleryItem]]:
    """Return the first success on some images: those of the smallest eps, from each stage of the cascade in turn."""
    successes = outcomes[outcomes["correct"] & outcomes["hit"]].sort_values("eps", kind="stable").drop_duplicates("row")
    successes = successes.assign(rank=successes.groupby("role").cumcount())
    selected_rows = successes.sort_values("rank", kind="stable").head(_MAX_EXAMPLE_COUNT)
    examples = []
    for result in selected_rows.to_dict("records"):
        row_range = range(result["row"], result["row"] + 1)
        for item in load_gallery_items(run_directory, manifest, result["set"], row_range):
            item.predictions.append(Prediction.from_result(findings.model, result))
            caption = f"at {format_eps(result['eps'], findings.norm)}: {STAGE_TITLES[result['role']].lower()}"
            examples.append((caption, item))
    return examples
