"""From a `Study`, or the arguments of `eval`, to a `ResolvedStudy`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from advtransfer.attacks import Attack, Threat
from advtransfer.attacks.pass_budget import fit_to_pass_budget
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import LabelSpace
from advtransfer.core.png import Shape
from advtransfer.core.sizes import format_size
from advtransfer.core.user_code import resolve_path
from advtransfer.data.discovery import open_images
from advtransfer.data.image_set import ImageSet
from advtransfer.data.preprocessing import ResizeSpec, read_image_shape
from advtransfer.defenses import Defense
from advtransfer.engine.tracing.profiling import profile_model
from advtransfer.measures import Measure
from advtransfer.models.model import Model
from advtransfer.storage.manifest import AuditRecord, AuditRole, RunManifest
from advtransfer.study.config import Study
from advtransfer.study.resolution.image_selection import ImageSelection, choose_resize_spec, select_images
from advtransfer.study.resolution.image_sources import open_image_set
from advtransfer.study.resolution.model_specs import add_model, add_victims, parse_ensemble, set_default_classes
from advtransfer.study.resolution.part_specs import resolve_attacks, resolve_defenses, resolve_measures, resolve_threats


@dataclass(frozen=True)
class CascadeStage:
    """What makes an attack a stage of an audit's cascade. See `CascadeSource`."""

    role: AuditRole
    # It takes over the successes of the audit's earlier example sets with these roles, at the same or a smaller eps.
    inherited_roles: Sequence[AuditRole]
    draw_count: int
    selected_rows: frozenset[int] | None = None


@dataclass(frozen=True)
class AttackConfig:
    """One attack on one surrogate, fitted to one pass budget, with one seed."""

    attack: Attack
    surrogate: str
    pass_budget: int | None
    seed: int
    cascade_stage: CascadeStage | None = None


@dataclass(frozen=True)
class ImportConfig:
    """A directory of adversarial images that another tool made."""

    name: str
    image_set: ImageSet
    threat: Threat
    # Whether it may hold files that match no original.
    allow_unmatched: bool


@dataclass(frozen=True)
class ImageInput:
    """The source images of a study, and how they are resized."""

    selection: ImageSelection
    resize_spec: ResizeSpec
    # If false, an existing run directory keeps its own size.
    is_size_required: bool


@dataclass(frozen=True)
class ResolvedStudy:
    """Everything that a run needs, loaded and built. Models are referred to by their key in `models`."""

    models: Mapping[str, Model]
    victims: Sequence[str]
    # By label; "" is no defense.
    defenses: Mapping[str, Defense | None]
    should_check: bool
    # The settings as run.json records them.
    recorded_settings: Mapping[str, Any]
    # None to score the example sets that the run directory already holds, on its own images.
    images: ImageInput | None = None
    # The model names of each surrogate, by its label.
    surrogates: Mapping[str, Sequence[str]] = field(default_factory=dict)
    attacks: Sequence[AttackConfig] = ()
    imports: Sequence[ImportConfig] = ()
    measures: Mapping[str, Measure] = field(default_factory=dict)
    targeted: bool = False
    # For imports and measures of clean images.
    seed: int = 0
    chunk_size: int | None = None
    notes: Sequence[str] = ()
    # Models that the clean accuracy check skips.
    unchecked_models: Sequence[str] = ()
    audit: AuditRecord | None = None


def resolve_study(study: Study, images: ImageInput | None = None) -> ResolvedStudy:
    """Build the parts, open the images and load the models of `study`, so that cheap errors come first.

    Args:
        images: Replaces the study's own image settings, for a caller that has resolved them already.
    """
    with study.resolve_paths_for("defenses"):
        defenses = resolve_defenses(study.defenses)
    with study.resolve_paths_for("measures"):
        measures = resolve_measures(study.measures)
    with study.resolve_paths_for("attacks"):
        attacks = resolve_attacks(study)
    selection = images.selection if images else _open_selection(study)
    imports = _open_imports(study)
    models: dict[str, Model] = {}
    surrogates = _add_surrogates(models, study, attacks)
    with study.resolve_paths_for("victims"):
        victims = add_victims(models, study.victims) or list(models)
    set_default_classes(models, selection.image_set, selection.label_offset)
    attack_configs, notes = _configure_attacks(study, attacks, surrogates)
    images = images or _choose_image_input(selection, study, list(models.values()), imports)
    _detect_outputs(models, images.resize_spec.shape)
    labels = {
        "surrogates": list(surrogates),
        "victims": victims,
        "defenses": list(defenses),
        "measures": list(measures),
        "attacks": list(dict.fromkeys(config.attack.name for config in attack_configs)),
    }
    return ResolvedStudy(
        models=models,
        victims=victims,
        defenses=defenses,
        should_check=study.check,
        recorded_settings=study.model_dump(mode="json", exclude={*labels, "origins"}) | labels,
        images=images,
        surrogates=surrogates,
        attacks=attack_configs,
        imports=imports,
        measures=measures,
        targeted=study.targeted,
        seed=study.seeds[0],
        chunk_size=study.unit_size,
        notes=[*_list_eps_notes(study), *notes],
    )


def resolve_evaluation(
    victim_specs: Sequence[Any], defense_specs: Sequence[Any], should_check: bool, manifest: RunManifest
) -> ResolvedStudy:
    """Return a study without images or attacks, which scores the stored example sets on more victims."""
    defenses = resolve_defenses(defense_specs)
    models: dict[str, Model] = {}
    victims = add_victims(models, victim_specs)
    label_space = LabelSpace(manifest.class_count, manifest.class_names)
    models = {name: model.apply_default_classes(label_space) for name, model in models.items()}
    _detect_outputs(models, manifest.shape)
    recorded_settings = {"victims": victims, "defenses": list(defenses), "check": should_check}
    return ResolvedStudy(models, victims, defenses, should_check, recorded_settings)


def _detect_outputs(models: Mapping[str, Model], shape: Shape) -> None:
    """Call the models whose traits depend on their output here, since a worker may run a copy of them."""
    for model in models.values():
        if model.needs_output_detection:
            profile_model(model, shape)


def _open_selection(study: Study) -> ImageSelection:
    return select_images(open_image_set(study), study, study.seeds[0], study.only_correct)


def _open_imports(study: Study) -> list[ImportConfig]:
    imports = []
    for name in dict.fromkeys(study.adversarial):
        with study.resolve_paths_for("adversarial"):
            image_set = open_images(resolve_path(name), labels="none")
        (threat,) = resolve_threats(study)
        imports.append(ImportConfig(name, image_set, threat, study.allow_unmatched))
    return imports


def _add_surrogates(models: dict[str, Model], study: Study, attacks: Sequence[Attack]) -> dict[str, list[str]]:
    """Add the surrogates' members to `models`, and return their names by surrogate label."""
    surrogates = {}
    with study.resolve_paths_for("surrogates"):
        ensembles = [parse_ensemble(spec) for spec in study.surrogates]
        for attack, members in product(attacks, ensembles):
            attack.method.check_setup(len(members), attack.threat)
        for spec, members in zip(study.surrogates, ensembles, strict=True):
            model_names = [add_model(models, member) for member in members]
            surrogates[spec if isinstance(spec, str) else "+".join(model_names)] = model_names
    return surrogates


def _configure_attacks(
    study: Study, attacks: Sequence[Attack], surrogates: Mapping[str, Sequence[str]]
) -> tuple[list[AttackConfig], list[str]]:
    """Return the product of surrogates, attacks, pass budgets and seeds, and a note for each attack that is skipped."""
    configs, notes = [], []
    pass_budgets: list[int | None] = list(dict.fromkeys(study.budgets)) or [None]
    for (surrogate, model_names), attack, pass_budget in product(surrogates.items(), attacks, pass_budgets):
        fitted = attack if pass_budget is None else fit_to_pass_budget(attack, pass_budget, len(model_names))
        if fitted is None:
            notes.append(f"{attack.name} on {surrogate} is left out: it cannot fit {pass_budget} passes.")
        else:
            configs += [AttackConfig(fitted, surrogate, pass_budget, seed) for seed in study.seeds]
    if not configs and not study.adversarial:
        raise InputError(
            f"No attack fits the pass budget. {notes[0]} Increase --budget, or remove explicit counts such as steps= "
            "and samples=, which a pass budget never changes."
        )
    return configs, notes


def _list_eps_notes(study: Study) -> list[str]:
    """Return a note for each eps that is an 8-bit level written with few decimals."""
    threats = resolve_threats(study) if study.eps else []
    return [
        f"eps {eps:g} is read as {format_size(threat.eps)}."
        for eps, threat in zip(study.eps, threats, strict=True)
        if eps != threat.eps
    ]


def _choose_image_input(
    selection: ImageSelection, study: Study, models: Sequence[Model], imports: Sequence[ImportConfig]
) -> ImageInput:
    if not imports:
        return ImageInput(selection, choose_resize_spec(study, models, selection), study.size is not None)
    # Resizing adversarial images would change their perturbation, so the originals take their shape.
    channels, height, width = read_image_shape(imports[0].image_set, 0)
    shape = channels, study.size or height, study.size or width
    return ImageInput(selection, choose_resize_spec(study, models, selection, shape), is_size_required=True)
