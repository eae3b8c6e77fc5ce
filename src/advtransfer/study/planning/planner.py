"""The entry point of the planning phase, for `run`, `audit` and `eval` alike."""

from pathlib import Path

from advtransfer.core.progress import Progress
from advtransfer.data.preprocessing import ResizeSpec
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.execution.plan import Plan
from advtransfer.study.execution.worker import Worker
from advtransfer.study.planning.checks import check_models, check_stored_targets
from advtransfer.study.planning.example_sets import plan_attacks, plan_imports
from advtransfer.study.planning.manifest_builder import ManifestBuilder
from advtransfer.study.planning.model_catalog import build_model_catalog
from advtransfer.study.planning.planning_context import PlanningContext, choose_chunk_size
from advtransfer.study.planning.run_images import RunImages, choose_run_resize_spec, open_run_images
from advtransfer.study.planning.stage_planning import plan_measures, plan_scoring
from advtransfer.study.resolution.resolve import ResolvedStudy


def build_plan(
    study: ResolvedStudy, run_directory: RunDirectory, staging_directory: Path, worker: Worker, progress: Progress
) -> Plan:
    """Check everything that can be checked before an attack runs, and return the work to do.

    New images are written to `staging_directory`. The run directory does not change until `commit_plan`.
    """
    context = _create_context(study, run_directory, worker)
    scoring_stages = plan_scoring(context)
    check_models(context, scoring_stages)
    attack_sources = plan_attacks(context, scoring_stages)
    # Decoding all images is the slowest step, so it follows the checks that do not need it.
    staged_images = context.images.stage_images(staging_directory, progress)
    sources = [*attack_sources, *plan_imports(context, staged_images)]
    sources_by_key = {source.example_set.key: source for source in sources}
    measure_stages = plan_measures(context, sources_by_key)

    builder = context.manifest_builder
    set_keys = list(sources_by_key or builder.manifest.sets)
    check_stored_targets(context, [key for key in set_keys if key not in sources_by_key])
    victim_keys = [stage.record.key for stage in scoring_stages]
    builder.add_pairs(set_keys, victim_keys)
    if study.audit:
        builder.set_audit(study.audit, set_keys, victim_keys[0])
    builder.add_study(study.recorded_settings, context.hardware.description, study.notes)
    return Plan(
        manifest=builder.manifest,
        image_table=staged_images.image_table,
        staged_files=staged_images.staged_files,
        set_keys=set_keys,
        sources=sources_by_key,
        scoring_stages=scoring_stages,
        measure_stages=measure_stages,
    )


def _create_context(study: ResolvedStudy, run_directory: RunDirectory, worker: Worker) -> PlanningContext:
    """Inspect the models, read the labels, and compare both with the stored manifest."""
    stored_manifest = run_directory.read_manifest() if run_directory.has_manifest else None
    resize_spec = choose_run_resize_spec(study.images, stored_manifest)
    hardware = worker.describe_hardware(resize_spec.shape)
    catalog = build_model_catalog(study, worker, resize_spec.shape)
    images = open_run_images(study, run_directory, stored_manifest, resize_spec, catalog)
    new_manifest = _create_manifest(images, resize_spec, choose_chunk_size(study, hardware, seconds_per_image=0))
    builder = ManifestBuilder(run_directory.path, stored_manifest or new_manifest)
    builder.check_images(new_manifest)
    stored_models = set(builder.manifest.models)
    for name, info in catalog.infos.items():
        builder.add_model(name, info.record)
    return PlanningContext(study, run_directory, worker, hardware, catalog, images, builder, stored_models)


def _create_manifest(images: RunImages, resize_spec: ResizeSpec, clean_chunk_size: int) -> RunManifest:
    class_names = images.label_space.names
    return RunManifest(
        shape=images.shape,
        labelled=images.is_labeled,
        only_correct=images.only_correct,
        class_count=images.label_space.count,
        class_names=list(class_names) if class_names else None,
        clean_unit=clean_chunk_size,
        decoding_version=2,
        resize=resize_spec.policy,
        resize_source=resize_spec.policy_source,
    )
