"""The entry points of a study. Each calls the phases in order: resolve, plan, execute, report."""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from advtransfer.core.errors import InputError
from advtransfer.core.memory import check_image_fits_in_memory, convert_allocation_errors
from advtransfer.core.progress import NULL_PROGRESS, Progress
from advtransfer.core.settings import convert_to_sequence
from advtransfer.report.page import write_report
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.config import Study
from advtransfer.study.execution.execute import Executor, execute_plan
from advtransfer.study.execution.local import LocalExecutor, choose_shard_device
from advtransfer.study.execution.local_worker import LocalWorker
from advtransfer.study.execution.plan import Plan
from advtransfer.study.execution.ray_executor import open_ray_executor
from advtransfer.study.execution.tasks import Shard, parse_shard
from advtransfer.study.execution.worker import Worker
from advtransfer.study.planning.commit import commit_plan, open_staging_directory
from advtransfer.study.planning.cost import CostEstimate, estimate_plan_cost
from advtransfer.study.planning.planner import build_plan
from advtransfer.study.resolution.resolve import ResolvedStudy, resolve_evaluation, resolve_study


@dataclass(frozen=True)
class Placement:
    """Where the work runs."""

    device: str | None = None
    # None to do all tasks.
    shard: Shard | None = None
    ray_address: str | None = None


@convert_allocation_errors()
def run_study(
    study: Study | str | Path,
    out: str | Path,
    *,
    device: str | None = None,
    shard: str | None = None,
    ray: str | None = None,
    progress: Progress = NULL_PROGRESS,
) -> pd.DataFrame:
    """Run, resume or extend a study, and write its report.

    Args:
        study: A `Study`, or the path of a study file.
        out: The run directory.
        device: "cpu", "cuda" or "cuda:N". By default CUDA if it is available.
        shard: "I/N" or "auto", to do one shard of the work.
        ray: The address of a Ray cluster, or "local".
        progress: Receives progress updates.

    Returns:
        The rows of summary.csv, including those of earlier studies in `out`.

    Raises:
        InputError: A setting is invalid, `out` holds conflicting results, or an attack failed on every image.
    """
    if not isinstance(study, Study):
        study = Study.from_file(study)
    placement = Placement(device, parse_shard(shard), ray)
    run_directory = RunDirectory(out)
    run_directory.check_no_foreign_files()
    progress.begin_stage("Loading models")
    return run_resolved_study(resolve_study(study), run_directory, placement, progress)


def score_run(
    out: str | Path,
    victims: Any = (),
    defenses: Any = (),
    *,
    check: bool = True,
    device: str | None = None,
    shard: str | None = None,
    ray: str | None = None,
    progress: Progress = NULL_PROGRESS,
) -> pd.DataFrame:
    """Score the saved adversarial images of a run on more victims or defenses. No attack runs again.

    Args:
        out: The run directory.
        victims: A model or a list of models, each a name, a module or a function.
        defenses: A defense or a list of defenses, each a spec or a `Defense`.
        check: Whether to check the victims on the clean images first.
        device, shard, ray, progress: As for `run_study`.

    Returns:
        All rows of summary.csv.
    """
    placement = Placement(device, parse_shard(shard), ray)
    run_directory = RunDirectory(out)
    manifest = run_directory.read_manifest()  # refuses another directory before any model loads
    if not victims:
        raise InputError("There is no model to score the examples on. Set --victim.")
    progress.begin_stage("Loading models")
    study = resolve_evaluation(convert_to_sequence(victims), convert_to_sequence(defenses), check, manifest)
    return run_resolved_study(study, run_directory, placement, progress)


@convert_allocation_errors()
def run_resolved_study(
    study: ResolvedStudy, run_directory: RunDirectory, placement: Placement, progress: Progress
) -> pd.DataFrame:
    """Plan `study`, execute the plan and write the report. Return the summary."""
    _check_image_size(study, run_directory)
    with _open_executor(study, placement) as executor:
        plan = prepare_run(study, run_directory, executor.primary_worker, progress)
        try:
            execute_plan(plan, run_directory, executor, placement.shard, progress)
        finally:
            progress.begin_stage("Writing the report")
            summary = write_report(run_directory.path)
    check_attacks_worked(plan, summary, run_directory)
    return summary


def prepare_run(study: ResolvedStudy, run_directory: RunDirectory, worker: Worker, progress: Progress) -> Plan:
    """Plan `study`, and commit the plan to `run_directory`."""
    progress.begin_stage("Checking")
    with open_staging_directory(run_directory) as staging_directory:
        plan = build_plan(study, run_directory, staging_directory, worker, progress)
        _record_image_visibility(study, plan.manifest)
        commit_plan(plan, run_directory)
    return plan


def estimate_cost(
    study: ResolvedStudy, out: str | Path | None, device: str | None, progress: Progress = NULL_PROGRESS
) -> CostEstimate:
    """Plan `study` as a run would, and time its remaining work on this machine. Nothing is written to `out`."""
    with tempfile.TemporaryDirectory() as staging_directory:
        run_directory = RunDirectory(out or Path(staging_directory, "new"))
        run_directory.check_no_foreign_files()
        _check_image_size(study, run_directory)
        worker = LocalWorker(study.models, device)
        plan = build_plan(study, run_directory, Path(staging_directory), worker, progress)
        progress.begin_stage("Timing")
        return estimate_plan_cost(plan, run_directory, worker)


def _check_image_size(study: ResolvedStudy, run_directory: RunDirectory) -> None:
    # An existing run directory keeps its own size, unless the study requires another one.
    if study.images and (study.images.is_size_required or not run_directory.has_manifest):
        check_image_fits_in_memory(study.images.resize_spec.shape)


def _open_executor(study: ResolvedStudy, placement: Placement) -> AbstractContextManager[Executor]:
    if placement.ray_address:
        return open_ray_executor(study.models, placement.device, placement.ray_address)
    device = choose_shard_device(placement.device) if placement.shard else placement.device
    return nullcontext(LocalExecutor(LocalWorker(study.models, device)))


def _record_image_visibility(study: ResolvedStudy, manifest: RunManifest) -> None:
    """Copy to `manifest` the settings that decide whether the report embeds images. `eval` has neither."""
    for name in ("public_images", "embed_images"):
        if (value := study.recorded_settings.get(name)) is not None:
            setattr(manifest, name, value)


def check_attacks_worked(plan: Plan, summary: pd.DataFrame, run_directory: RunDirectory) -> None:
    """Raise if every image of an example set is flagged, since its victims would look robust."""
    directories = [plan.manifest.sets[key].directory for key in plan.sources]
    failed = summary[summary["examples"].isin(directories) & (summary["flagged"] == summary["planned"])]
    if not failed.empty:
        row = failed.iloc[0]
        raise InputError(
            f"{row['attack']} failed on every image (zero gradient, NaN or no change), so its success rates say "
            f"nothing about {row['victim']}. See the column 'flag' of {run_directory.path / 'results.parquet'}."
        )
