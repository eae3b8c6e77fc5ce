"""The entry points of an audit."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from advtransfer.audit.audit_config import AuditConfig
from advtransfer.audit.resolve_audit import ResolvedAudit, resolve_audit
from advtransfer.core.memory import convert_allocation_errors
from advtransfer.core.progress import NULL_PROGRESS, Progress
from advtransfer.core.settings import check_known_keys
from advtransfer.report.page import write_report
from advtransfer.results.audit_outcomes import read_audit_outcomes
from advtransfer.results.findings import Findings, read_findings
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.api import check_attacks_worked, estimate_cost, prepare_run
from advtransfer.study.execution.execute import execute_plan
from advtransfer.study.execution.local import LocalExecutor
from advtransfer.study.planning.cost import CostEstimate


@convert_allocation_errors()
def audit(
    model: Any,
    images: Any,
    out: str | Path,
    *,
    device: str | None = None,
    progress: Progress = NULL_PROGRESS,
    **settings: Any,
) -> Findings:
    """Measure the robust accuracy of one model under transfer, gradient and query attacks.

    Args:
        model: A model name, the path of a model card or an export, a module, or a function of the images.
        images: A directory, a Parquet file, the name of a data set, a tensor or array, or a `Dataset`.
        out: The run directory. The same call again resumes.
        device: "cpu", "cuda" or "cuda:N". By default CUDA if it is available.
        progress: Receives progress updates.
        settings: The options of `advtransfer audit`: fail_under (an accuracy, or a mapping from eps to accuracy),
            gate, twin, surrogates, defense, eps, norm, budget, queries, seed, precision, labels, limit, sample, skip,
            size, resize, label_offset, allow_unmatched, check and embed_images.

    Returns:
        The content of audit.json.

    Raises:
        InputError: A setting is invalid, the model looks broken, or `out` holds conflicting results.
    """
    config, run_directory = _create_config(images, settings), RunDirectory(out)
    run_directory.check_no_foreign_files()
    resolved_audit = resolve_audit(model, config, device, progress)
    # Each stage reads the results of the earlier ones, so a second process waits and does not share the work.
    with run_directory.get_lock("audit"):
        plan = prepare_run(resolved_audit.study, run_directory, resolved_audit.worker, progress)
        try:
            execute_plan(plan, run_directory, LocalExecutor(resolved_audit.worker), None, progress)
            _run_query_stages(resolved_audit, run_directory, progress)
        finally:
            progress.begin_stage("Writing the report")
            summary = write_report(run_directory.path)
        check_attacks_worked(plan, summary, run_directory)
        findings = read_findings(run_directory)
    assert findings is not None
    return findings


@convert_allocation_errors()
def estimate_audit_cost(
    model: Any, images: Any, out: str | Path | None, *, device: str | None, progress: Progress, **settings: Any
) -> CostEstimate:
    """Run the diagnostics, and time the stages that every audit with these arguments of `audit` may run."""
    resolved_audit = resolve_audit(model, _create_config(images, settings), device, progress)
    study = resolved_audit.study
    assert study.images is not None
    sample_queries = resolved_audit.cascade.list_expected_queries(study.images.selection.requested_count)
    return estimate_cost(replace(study, attacks=[*study.attacks, *sample_queries]), out, device, progress)


def _create_config(images: Any, settings: dict[str, Any]) -> AuditConfig:
    check_known_keys(settings, AuditConfig.model_fields, "audit")
    return AuditConfig(images=images, **{name: value for name, value in settings.items() if value is not None})


def _run_query_stages(resolved_audit: ResolvedAudit, run_directory: RunDirectory, progress: Progress) -> None:
    """Add and run the stages that depend on the results of all images, then mark the audit as finished."""
    study, cascade, worker = resolved_audit.study, resolved_audit.cascade, resolved_audit.worker
    models = {name: study.models[name] for name in study.victims}
    for list_attacks in (cascade.list_sample_queries, cascade.list_survivor_queries):
        manifest = run_directory.read_manifest()
        if attacks := list_attacks(read_audit_outcomes(run_directory, manifest)):
            stage = replace(
                study, models=models, images=None, attacks=attacks, should_check=False, audit=manifest.audit
            )
            plan = prepare_run(stage, run_directory, worker, NULL_PROGRESS)
            execute_plan(plan, run_directory, LocalExecutor(worker), None, progress, "Querying the model")
    with run_directory.get_lock():
        manifest = run_directory.read_manifest()
        assert manifest.audit is not None
        manifest.audit.has_pending_stage = False
        run_directory.write_manifest(manifest)
