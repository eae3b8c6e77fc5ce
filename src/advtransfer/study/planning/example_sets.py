"""Planning the example sets of a study: one per attack config, and one per imported directory."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal

import numpy as np
import pandas as pd

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import NO_CLASS, Indices
from advtransfer.core.png import compute_digest
from advtransfer.core.sizes import PASSES_PER_QUERY
from advtransfer.data.image_set import ImageFinder, ImageSet
from advtransfer.storage.manifest import ExampleSet
from advtransfer.storage.run_directory import ATTACK_STAGE
from advtransfer.study.execution.cascade_source import CascadeSource
from advtransfer.study.execution.sources import AttackSource, DirectorySource
from advtransfer.study.execution.stages import ScoringStage
from advtransfer.study.execution.worker import SurrogateInfo
from advtransfer.study.planning.manifest_builder import compute_part_identity
from advtransfer.study.planning.planning_context import PlanningContext, choose_chunk_size
from advtransfer.study.planning.staging import StagedImages, read_clean_pixels
from advtransfer.study.planning.stored_recipes import restore_stored_recipe
from advtransfer.study.resolution.image_selection import GRADIENT_CHECK_IMAGE_COUNT
from advtransfer.study.resolution.resolve import AttackConfig, CascadeStage, ImportConfig

# For chunk sizes and progress bars, where an attack does not state its cost.
_ASSUMED_PASSES_PER_IMAGE = 50


def plan_attacks(context: PlanningContext, scoring_stages: Sequence[ScoringStage]) -> list[AttackSource]:
    """Check that each surrogate suits its attacks, and add the example sets to the manifest."""
    study, worker = context.study, context.worker
    if not study.attacks:
        return []
    sample, _ = context.images.load_sample(GRADIENT_CHECK_IMAGE_COUNT)
    keys = [(item.surrogate, item.attack.engine_precision, item.attack.method.uses_gradients) for item in study.attacks]
    surrogate_infos = {}
    for key in dict.fromkeys(keys):
        surrogate, precision, uses_gradients = key
        check_surrogate = worker.check_gradient if uses_gradients else worker.check_scores
        surrogate_infos[key] = check_surrogate(tuple(study.surrogates[surrogate]), precision, sample)
    gradient_surrogates = [surrogate for surrogate, _, uses_gradients in surrogate_infos if uses_gradients]
    for name in dict.fromkeys(name for surrogate in gradient_surrogates for name in study.surrogates[surrogate]):
        signature = worker.compute_gradient_signature(name, context.images.shape)
        context.manifest_builder.add_gradient_signature(name, signature)
    sources: list[AttackSource] = []
    for config, key in zip(study.attacks, keys, strict=True):
        audited_victim = scoring_stages[0].record.key if config.cascade_stage else ""
        source = _plan_attack(context, config, surrogate_infos[key], audited_victim)
        if config.cascade_stage:
            source = _convert_to_cascade_source(context, source, config.cascade_stage, scoring_stages[0], sources)
        sources.append(source)
    return sources


def _plan_attack(
    context: PlanningContext, config: AttackConfig, surrogate_info: SurrogateInfo, audited_victim: str
) -> AttackSource:
    study, images = context.study, context.images
    model_names = tuple(study.surrogates[config.surrogate])
    attack = restore_stored_recipe(context.manifest_builder.manifest, config, len(model_names))
    context.worker.check_surrogates(attack, model_names, images.shape)
    class_index_map = context.catalog.map_classes(images.label_space, model_names)
    if study.targeted:
        _check_targets(context, config.surrogate, class_index_map)
    passes_per_image = attack.count_passes(len(model_names))
    if passes_per_image is None:
        passes_per_image = _ASSUMED_PASSES_PER_IMAGE
    passes_per_image += math.ceil(attack.count_queries() * len(model_names) * PASSES_PER_QUERY)
    if config.cascade_stage and config.cascade_stage.selected_rows and len(images.stored_table):
        selected_fraction = len(config.cascade_stage.selected_rows) / len(images.stored_table)
        passes_per_image = math.ceil(passes_per_image * min(selected_fraction, 1))
    seconds_per_pass = fmean(context.catalog.infos[name].seconds_per_pass for name in model_names)
    example_set = ExampleSet(
        attack=attack.name,
        surrogate=config.surrogate,
        eps=attack.threat.eps,
        norm=attack.threat.get_name(),
        targeted=study.targeted,
        seed=config.seed,
        budget=config.pass_budget,
        members=list(model_names),
        precision=surrogate_info.precision,
        variants=surrogate_info.variants,
        goal=_choose_label_source(class_index_map, images.candidate_labels),
        unit=choose_chunk_size(study, context.hardware, passes_per_image * seconds_per_pass),
        role=config.cascade_stage.role if config.cascade_stage else None,
        audited_victim=audited_victim,
        **compute_part_identity(attack),
    )
    return AttackSource(
        example_set=context.manifest_builder.add_example_set(example_set),
        passes_per_image=passes_per_image,
        seconds_per_pass=seconds_per_pass,
        attack=attack,
        class_index_map=class_index_map,
    )


def _convert_to_cascade_source(
    context: PlanningContext,
    source: AttackSource,
    stage: CascadeStage,
    victim: ScoringStage,
    earlier_sources: Sequence[AttackSource],
) -> CascadeSource:
    manifest, audit = context.manifest_builder.manifest, context.study.audit
    assert audit is not None
    earlier_sets = [*(manifest.sets[key] for key in audit.sets), *(item.example_set for item in earlier_sources)]
    predecessors = [
        example_set
        for example_set in earlier_sets
        if example_set.eps <= source.example_set.eps
        and manifest.get_audit_role(example_set, victim.record) in stage.inherited_roles
    ]
    return CascadeSource(
        **vars(source),
        run_directory=context.run_directory,
        victim=victim,
        victim_class_map=context.catalog.map_classes(victim.label_space, source.example_set.members)[:-1],
        is_labeled=context.images.is_labeled,
        predecessor_keys=[example_set.key for example_set in sorted(predecessors, key=lambda item: item.eps)],
        selected_rows=stage.selected_rows,
        draw_count=stage.draw_count,
    )


def _choose_label_source(
    class_index_map: Indices, labels: Indices
) -> Literal["label", "label by name", "own prediction"]:
    """Return what the attack moves away from, given the map from the run's classes to the surrogate's."""
    if (class_index_map[labels] == NO_CLASS).any():
        return "own prediction"
    has_same_order = np.array_equal(class_index_map[:-1], np.arange(len(class_index_map) - 1))
    return "label" if has_same_order else "label by name"


def _check_targets(context: PlanningContext, surrogate: str, class_index_map: Indices) -> None:
    images = context.images
    given_targets = images.candidate_targets[images.candidate_targets != NO_CLASS]
    shared_classes = np.flatnonzero(class_index_map != NO_CLASS)
    lacks_labels = images.is_labeled and (class_index_map[images.candidate_labels] == NO_CLASS).any()
    if lacks_labels or len(shared_classes) < 2 or (class_index_map[given_targets] == NO_CLASS).any():
        raise InputError(
            f"A targeted attack needs the classes of all labels and targets, and the surrogate {surrogate} lacks "
            "some. Use a surrogate with the victim's classes, or remove --targeted."
        )
    possible_targets = given_targets if len(given_targets) else shared_classes
    context.catalog.check_victim_classes(images.label_space, possible_targets, "target")


def plan_imports(context: PlanningContext, staged_images: StagedImages) -> list[DirectorySource]:
    """Match each imported directory with the run's images, verify every file, and add the sets to the manifest."""
    return [_plan_import(context, config, staged_images) for config in context.study.imports]


def _plan_import(context: PlanningContext, config: ImportConfig, staged_images: StagedImages) -> DirectorySource:
    study, image_table = context.study, staged_images.image_table
    assert study.images is not None
    if study.targeted:
        if (image_table["target"] == NO_CLASS).any():
            raise InputError(f"Cannot score {config.name} as targeted: the label table has no targets. Add them.")
        context.catalog.check_victim_classes(context.images.label_space, image_table["target"].to_numpy(), "target")
    surrogate = next(iter(study.surrogates), "")
    example_set = ExampleSet(
        attack=config.name,
        surrogate=surrogate,
        eps=config.threat.eps,
        norm=config.threat.get_name(),
        targeted=study.targeted,
        seed=study.seed,
        members=list(study.surrogates.get(surrogate, ())),
        config=None,
        unit=choose_chunk_size(study, context.hardware, seconds_per_image=0),
    )
    source = DirectorySource(
        example_set=context.manifest_builder.add_example_set(example_set),
        image_set=config.image_set,
        threat=config.threat,
        file_indices=_match_files(config, study.images.selection.image_set, image_table["id"]),
    )
    _verify_files(context, source, staged_images)
    return source


def _match_files(config: ImportConfig, originals: ImageSet, required_ids: Iterable[str]) -> dict[str, int]:
    """Return the index of each imported file by the id of the original with the same name."""
    files, finder = config.image_set, ImageFinder(originals.names)
    file_indices: dict[str, int] = {}
    unmatched_names = []
    for index, (name, file_id) in enumerate(zip(files.names, files.ids, strict=True)):
        candidates = finder.find_candidates(name) or finder.find_candidates(file_id)
        candidate_ids = [originals.ids[candidate] for candidate in candidates]
        if file_id in candidate_ids:
            candidate_ids = [file_id]
        if len(candidate_ids) != 1:
            unmatched_names.append(name)
        elif candidate_ids[0] in file_indices:
            first_name = files.names[file_indices[candidate_ids[0]]]
            raise InputError(f"{first_name} and {name} in {config.name} match the same original. Keep one.")
        else:
            file_indices[candidate_ids[0]] = index
    if missing_ids := [image_id for image_id in required_ids if image_id not in file_indices]:
        raise InputError(
            f"{config.name} has no adversarial image for {format_names(missing_ids)}. Name each file like its "
            "original, or select fewer images. Omitting those where an attack failed would inflate its success rate."
        )
    if unmatched_names and not config.allow_unmatched:
        raise InputError(
            f"{format_names(unmatched_names)} in {config.name} match no single original. Remove them, or use "
            "--allow-unmatched."
        )
    return file_indices


def _verify_files(context: PlanningContext, source: DirectorySource, staged_images: StagedImages) -> None:
    """Read every file once. It must be within the perturbation bound, and equal to its saved copy if there is one."""
    example_set, image_table = source.example_set, staged_images.image_table
    stored_examples = context.run_directory.read_chunks(example_set.key, ATTACK_STAGE)
    for start in range(0, len(image_table), example_set.unit):
        chunk_table = image_table.iloc[start : start + example_set.unit]
        clean = read_clean_pixels(chunk_table, staged_images.staged_files, context.run_directory)
        adversarial = source.read_examples(chunk_table["id"].tolist(), clean)
        if stored_examples is None:
            continue
        digests = pd.Series(map(compute_digest, adversarial), chunk_table.index)
        has_changed = stored_examples["digest"].reindex(chunk_table.index).fillna(digests) != digests
        if has_changed.any():
            raise InputError(
                f"{context.run_directory.path} holds results for {example_set.attack} with different pixels for "
                f"{format_names(chunk_table['id'][has_changed])}. Use a different --out directory."
            )
