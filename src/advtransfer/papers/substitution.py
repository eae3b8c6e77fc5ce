"""Resolves an experiment and the user's overrides to a study, and lists every deviation from the paper."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from advtransfer.core.errors import InputError, make_unknown_name_error
from advtransfer.core.settings import convert_to_sequence
from advtransfer.papers.experiments import Experiment, load_paper_models
from advtransfer.study.config import Study

# Matches key=value and key=[list] in a spec.
_SETTING_PATTERN = re.compile(r"(?P<key>\w+)=(?P<value>\[.*?]|[^,]+)")


@dataclass(frozen=True)
class ExperimentOverrides:
    """The options of `advtransfer reproduce` that change an experiment."""

    images: str | None = None
    limit: int | None = None
    # By the paper's model name: the model to use instead, or "none" to omit it.
    models: Mapping[str, str] = field(default_factory=dict)
    # The directory of <architecture>/model.yaml, as `advtransfer train` writes it.
    trained_directory: Path = Path("models")
    # Each replaces the value of that setting in every attack or measure spec that has it.
    settings: Mapping[str, str] = field(default_factory=dict)
    precision: str = "fp32"


class ResolvedModel(NamedTuple):
    model: str
    # A defense spec; empty without a defense.
    defense: str


@dataclass(frozen=True)
class ResolvedExperiment:
    """An experiment with the study that runs it. The mappings are keyed by the paper's names."""

    experiment: Experiment
    # Has only the undefended victims. The defended ones are scored afterward.
    study: Study
    attacks: dict[str, str]
    surrogates: dict[str, str]
    victims: dict[str, ResolvedModel]
    # One sentence per deviation from the paper.
    substitutions: list[str]


def resolve_experiments(
    parts: Mapping[str, Experiment], overrides: ExperimentOverrides
) -> dict[str, ResolvedExperiment]:
    """Resolve each of `parts`. Raise `InputError` for an override that applies to none of them."""
    model_names = []
    setting_names = []
    for experiment in parts.values():
        model_names += _list_model_names(experiment)
        for spec in (*experiment.attacks.values(), *_list_measure_specs(experiment)):
            setting_names += re.findall(r"(\w+)=", spec)
    _check_known_names("model of this experiment:", overrides.models, model_names)
    _check_known_names("setting of this experiment:", overrides.settings, setting_names)
    return {name: _resolve_experiment(experiment, overrides) for name, experiment in parts.items()}


def _check_known_names(kind: str, names: Iterable[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            raise make_unknown_name_error(kind, name, dict.fromkeys(known_names))


def _resolve_experiment(experiment: Experiment, overrides: ExperimentOverrides) -> ResolvedExperiment:
    models, substitutions = _resolve_models(experiment, overrides)
    surrogates = {}
    for spec in experiment.surrogates:
        model_names = [models[name].model for name in spec.split("+") if name in models]
        if model_names:
            surrogates[spec] = "+".join(model_names)
    victims = {name: models[name] for name in experiment.victims if name in models}
    undefended_victims = [victim.model for victim in victims.values() if not victim.defense]
    if not surrogates or not undefended_victims:
        raise InputError("No surrogate or no undefended victim is left. Substitute one with --model NAME=MODEL.")
    attacks = {name: _override_settings(spec, overrides.settings) for name, spec in experiment.attacks.items()}
    measures = [_override_settings(spec, overrides.settings) for spec in _list_measure_specs(experiment)]

    images = overrides.images or experiment.images
    if images == "imagenet":
        images = "nips17"
        substitutions.append("Images: nips17 instead of the ImageNet validation set. Pass your copy with --images.")
    elif images != experiment.images:
        substitutions.append(f"Images: {images} instead of {experiment.images}.")
    study_settings = experiment.study | {"images": images, "measures": measures}
    if overrides.limit:
        study_settings |= {"limit": overrides.limit, "sample": None}
        substitutions.append(f"Only the first {overrides.limit:,} images.")
    substitutions += [f"{name}={value} instead of the paper's value." for name, value in overrides.settings.items()]
    if overrides.precision != "fp32":
        substitutions.append(f"Precision {overrides.precision} instead of fp32.")

    study = Study(
        surrogates=list(surrogates.values()),
        victims=undefended_victims,
        attacks=list(attacks.values()),
        precision=overrides.precision,
        **study_settings,
    )
    return ResolvedExperiment(
        experiment=experiment,
        study=study,
        attacks=attacks,
        surrogates=surrogates,
        victims=victims,
        substitutions=substitutions,
    )


def _resolve_models(
    experiment: Experiment, overrides: ExperimentOverrides
) -> tuple[dict[str, ResolvedModel], list[str]]:
    """Return the models that are not omitted, by the paper's name, and a sentence for each substitution."""
    paper_models = load_paper_models()
    models = {}
    substitutions = []
    training_commands = []
    for name in _list_model_names(experiment):
        entry = paper_models[name]
        model, note = entry.model, entry.note
        if name in overrides.models:
            model = None if overrides.models[name] == "none" else overrides.models[name]
            note = "set with --model"
        elif entry.train:
            model_directory = overrides.trained_directory / entry.train
            model = str(model_directory / "model.yaml")
            note = "trained locally"
            if not Path(model).is_file():
                training_commands.append(
                    f"  advtransfer train {entry.train} --data {experiment.images}-train --out {model_directory}"
                )
        if model:
            models[name] = ResolvedModel(model, entry.defense or "")
        if note:
            substitutions.append(f"{name}: {model or 'omitted'} ({note}).")
    if training_commands:
        heading = "These models have no pretrained weights. Train them, or substitute with --model NAME=MODEL:"
        raise InputError("\n".join([heading, *training_commands]))
    return models, substitutions


def _list_model_names(experiment: Experiment) -> list[str]:
    """Return the paper's names of all surrogate models and victims, without duplicates."""
    surrogate_names = [name for spec in experiment.surrogates for name in spec.split("+")]
    return list(dict.fromkeys([*surrogate_names, *experiment.victims]))


def _list_measure_specs(experiment: Experiment) -> list[str]:
    return list(convert_to_sequence(experiment.study.get("measures", ())))


def _override_settings(spec: str, settings: Mapping[str, str]) -> str:
    """Replace the values of those `settings` that `spec` contains."""
    return _SETTING_PATTERN.sub(lambda match: f"{match['key']}={settings.get(match['key'], match['value'])}", spec)
