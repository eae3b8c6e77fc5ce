"""Building the threats, attacks, defenses and measures of a study from their specs. No model is needed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from advtransfer.attacks import Attack, Threat
from advtransfer.attacks.registry import build_attack
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part, shorten_part_name
from advtransfer.core.specs import expand_sweep
from advtransfer.defenses import Defense
from advtransfer.measures import Measure
from advtransfer.study.config import CommonSettings, Study


def resolve_threats(settings: CommonSettings) -> list[Threat]:
    """Return one threat per perturbation bound, or the norm's default."""
    if settings.eps:
        return [Threat.from_config({"part": settings.norm, "eps": eps}) for eps in settings.eps]
    if settings.norm == "l2":
        raise InputError("--norm l2 has no default perturbation bound. Set --eps.")
    return [Threat.from_config({"part": settings.norm})]


def resolve_attacks(study: Study) -> list[Attack]:
    """Return each attack of `study` at each perturbation bound, without duplicates."""
    attacks: dict[str, Attack] = {}
    overrides_threat = not study.model_fields_set.isdisjoint({"eps", "norm"})
    for spec in _expand_sweeps(study.attacks):
        keeps_threat = isinstance(spec, Attack) and not overrides_threat
        for threat in [spec.threat] if keeps_threat else resolve_threats(study):
            attack = _build_study_attack(spec, threat)
            if attack.precision == "auto":
                attack = attack.replace(precision=study.precision)
            _add_unique(attacks, f"{attack.name} at eps {attack.threat.eps}", attack, "attacks")
    return list(attacks.values())


def resolve_defenses(specs: Sequence[Any]) -> dict[str, Defense | None]:
    """Return the defenses by label. The undefended case has the label "" and the value None."""
    defenses: dict[str, Defense | None] = {}
    for spec in _expand_sweeps(specs or ["none"]):
        label, defense = ("", None) if spec in (None, "none") else _build_labeled_part(Defense, spec)
        _add_unique(defenses, label, defense, "defenses")
    return defenses


def resolve_measures(specs: Sequence[Any]) -> dict[str, Measure]:
    """Return the measures by label."""
    measures: dict[str, Measure] = {}
    for spec in _expand_sweeps(specs):
        label, measure = _build_labeled_part(Measure, spec)
        _add_unique(measures, label, measure, "measures")
    return measures


def _build_study_attack(spec: Any, threat: Threat) -> Attack:
    """Build an attack from anything that `at.attack` takes, or from a study file's mapping."""
    if isinstance(spec, str) or callable(spec):
        return build_attack(spec, threat, {})
    if not isinstance(spec, Mapping):
        raise InputError(f"An attack must be a name, an Attack or a function, got {type(spec).__name__}.")
    if "name" not in spec:
        raise InputError(f"The attack {dict(spec)} has no 'name' key. Write settings without spaces, as name:a=1,b=2.")
    if spec.keys() & {"eps", "norm", "threat"}:
        raise InputError(f"The attack '{spec['name']}' sets eps or norm, which are study settings. Move them there.")
    settings = {key.replace("-", "_"): value for key, value in spec.items() if key != "name"}
    if "method" in settings:
        return Attack(name=spec["name"], threat=threat, **settings)
    return build_attack(spec["name"], threat, settings)


def _expand_sweeps(specs: Iterable[Any]) -> list[Any]:
    expanded: list[Any] = []
    for spec in specs:
        expanded += expand_sweep(spec) if isinstance(spec, str) else [spec]
    return expanded


def _build_labeled_part[P: Part](part_class: type[P], spec: Any) -> tuple[str, P]:
    """Return a part and its label: a string spec as it is, or else the part's name and settings."""
    part = part_class.from_config(spec) if isinstance(spec, str | Mapping) else spec
    if not isinstance(part, part_class):
        raise InputError(
            f"A {part_class.get_name()} must be a name or a {part_class.__name__}, got {type(part).__name__}."
        )
    if isinstance(spec, str):
        return spec, part
    name, settings = shorten_part_name(part.get_name()), ",".join(f"{key}={value}" for key, value in part)
    return f"{name}:{settings}" if settings else name, part


def _add_unique[T](values: dict[str, T], label: str, value: T, kind: str) -> None:
    if values.setdefault(label, value) != value:
        raise InputError(f"Two different {kind} have the name '{label}'. Give each its own name.")
