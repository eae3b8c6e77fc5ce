"""Planning the stages that run on saved images: one per victim and defense, and one per measure and subject."""

from collections.abc import Mapping
from dataclasses import dataclass

from advtransfer.core.errors import InputError
from advtransfer.core.label_space import NO_CLASS
from advtransfer.measures import Measure, MeasureSetup
from advtransfer.storage.manifest import CLEAN_KEY, MeasurementRecord, VictimRecord
from advtransfer.study.execution.sources import AttackSource, ExampleSource
from advtransfer.study.execution.stages import MeasureStage, ScoringStage
from advtransfer.study.execution.worker import ModelNames
from advtransfer.study.planning.manifest_builder import compute_part_identity
from advtransfer.study.planning.planning_context import PlanningContext


@dataclass(frozen=True)
class _MeasureSubject:
    """What a measure is computed for: a surrogate on the clean images, or an example set."""

    set_key: str
    surrogate: str
    model_names: ModelNames
    seed: int
    attack_source: AttackSource | None = None


def plan_scoring(context: PlanningContext) -> list[ScoringStage]:
    """Add each victim behind each defense to the manifest, and return their stages."""
    catalog, stages = context.catalog, []
    for name in context.study.victims:
        class_index_map = catalog.map_classes(context.images.label_space, [name])
        for label, defense in context.study.defenses.items():
            if defense is None:
                record, call_count = VictimRecord(victim=name), 1
            else:
                record = VictimRecord(victim=name, defense=label, **compute_part_identity(defense))
                call_count = defense.victim_call_count
            context.manifest_builder.add_victim(record)
            stage = ScoringStage(
                seconds_per_image=catalog.infos[name].seconds_per_pass * call_count,
                record=record,
                defense=defense,
                label_space=catalog.label_spaces[name],
                class_index_map=class_index_map,
            )
            stages.append(stage)
    return stages


def plan_measures(context: PlanningContext, sources: Mapping[str, ExampleSource]) -> list[MeasureStage]:
    """Check that each measure applies, add it to the manifest for each of its subjects, and return the stages."""
    study, stages = context.study, []
    for spec, measure in study.measures.items():
        if measure.is_per_example_set:
            subjects = [_describe_example_set(source) for source in sources.values()]
        else:
            subjects = [
                _MeasureSubject(CLEAN_KEY, surrogate, tuple(model_names), study.seed)
                for surrogate, model_names in study.surrogates.items()
            ]
        if not subjects:
            raise InputError(f"The measure {spec} needs a surrogate. Set --surrogate.")
        stages += [_plan_measure(context, spec, measure, subject) for subject in subjects]
    return stages


def _describe_example_set(source: ExampleSource) -> _MeasureSubject:
    example_set = source.example_set
    attack_source = source if isinstance(source, AttackSource) else None
    return _MeasureSubject(
        example_set.key, example_set.surrogate, tuple(example_set.members), example_set.seed, attack_source
    )


def _plan_measure(context: PlanningContext, spec: str, measure: Measure, subject: _MeasureSubject) -> MeasureStage:
    study, images, catalog, attack_source = context.study, context.images, context.catalog, subject.attack_source
    # Imported images may have no surrogate. The first victim then stands for the cost.
    model_groups: list[ModelNames] = [(name,) for name in study.victims]
    if subject.model_names:
        model_groups.insert(0, subject.model_names)
    class_index_maps = {names: catalog.map_classes(images.label_space, names) for names in model_groups}
    has_all_classes = bool((class_index_maps[model_groups[0]][:-1] != NO_CLASS).all())
    setup = MeasureSetup(
        can_measure_error=images.is_labeled and has_all_classes and not images.only_correct,
        has_untargeted_attack=attack_source is not None and not study.targeted,
        victims_without_gradients=[name for name in study.victims if not study.models[name].traits.gradients],
    )
    measure.check_setup(spec, setup)
    record = MeasurementRecord(
        measure=spec,
        examples=subject.set_key,
        surrogate=subject.surrogate,
        members=list(subject.model_names),
        victims=list(study.victims),
        seed=subject.seed,
        **compute_part_identity(measure),
    )
    context.manifest_builder.add_measurement(record)
    passes_per_image = measure.estimate_passes(attack_source.passes_per_image if attack_source else 0)
    return MeasureStage(
        seconds_per_image=passes_per_image * max(catalog.infos[name].seconds_per_pass for name in model_groups[0]),
        max_image_count=measure.max_image_count,
        record=record,
        measure=measure,
        class_index_maps=class_index_maps,
        attack=attack_source.attack if attack_source else None,
    )
