"""Adding a study to a run directory's manifest. Whatever is stored under the same name must be identical."""

import json
import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

from pydantic import BaseModel

from advtransfer.core.code_digests import compute_code_digests, compute_source_digest
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part, shorten_part_name
from advtransfer.storage.manifest import (
    AuditRecord,
    ExampleSet,
    MeasurementRecord,
    ModelRecord,
    RunManifest,
    VictimRecord,
)

_RECORDED_PACKAGES = ("advtransfer", "torch", "torchvision", "timm", "pillow", "numpy")
# Relative. Rounding on another device flips a few ReLUs, which changes the gradient by more than the logits.
_GRADIENT_TOLERANCE = 0.1
_MAX_VALUE_LENGTH = 60
# How messages describe a manifest field, where its key does not.
_FIELD_DESCRIPTIONS = {
    "config": "settings",
    "user_code": "code digest",
    "members": "surrogate models",
    "weights": "weights digest",
    "preprocessing": "preprocessing (normalization, input size or classes)",
    "is_random": "randomness",
    "labelled": "presence of labels",
    "goal": "source of attack labels",
}


class PartIdentity(TypedDict):
    """The manifest fields that identify an attack, a defense or a measure."""

    config: dict[str, Any]
    user_code: str
    code_digests: dict[str, str]


def compute_part_identity(part: Part) -> PartIdentity:
    # Through JSON, so that it equals what is read back. The resolved precision has a field of its own.
    config = json.loads(json.dumps(part.to_config(), default=repr))
    config.pop("precision", None)
    return PartIdentity(config=config, user_code=compute_source_digest(part), code_digests=compute_code_digests(part))


@dataclass(frozen=True)
class ManifestBuilder:
    """Updates `manifest` in memory. Each method raises `InputError` if its argument conflicts with a stored entry."""

    run_path: Path
    manifest: RunManifest

    def check_images(self, new_manifest: RunManifest) -> None:
        fields = ("shape", "labelled", "only_correct", "class_count", "class_names")
        self._compare_fields("the images", self.manifest, new_manifest, fields)

    def add_model(self, name: str, record: ModelRecord) -> None:
        stored = self.manifest.models.setdefault(name, record)
        self._compare_fields(f"model '{name}'", stored, record, ("weights", "preprocessing", "is_random"))
        if not stored.has_same_outputs(record):
            raise self._make_conflict_error(f"model '{name}'", "logits", "same weights, so its code has changed")

    def add_gradient_signature(self, name: str, signature: list[float]) -> None:
        """Record a surrogate's gradient, which an edit of its backward pass changes while its logits stay the same."""
        stored = self.manifest.models[name]
        stored.gradient_signature = stored.gradient_signature or signature
        if math.dist(stored.gradient_signature, signature) > _GRADIENT_TOLERANCE * math.hypot(*signature):
            raise self._make_conflict_error(f"model '{name}'", "gradient", "same weights, so its code has changed")

    def add_example_set(self, example_set: ExampleSet) -> ExampleSet:
        """Return the stored entry if there is one, since it keeps the chunk size that it began with."""
        stored = self.manifest.sets.setdefault(example_set.key, example_set)
        subject = f"attack '{example_set.attack}'"
        self._compare_parts(subject, stored, example_set)
        self._compare_fields(subject, stored, example_set, ("members", "precision", "goal"))
        return stored

    def add_victim(self, record: VictimRecord) -> None:
        self._compare_parts(f"defense '{record.defense}'", self.manifest.victims.setdefault(record.key, record), record)

    def add_measurement(self, record: MeasurementRecord) -> None:
        stored = self.manifest.measurements.setdefault(record.key, record)
        self._compare_parts(f"measure '{record.measure}'", stored, record)

    def add_pairs(self, set_keys: Sequence[str], victim_keys: Sequence[str]) -> None:
        """Add a summary row for each example set and victim. Rows are in the order that their entries were added."""
        pairs = {*self.manifest.pairs, *((set_key, victim_key) for set_key in set_keys for victim_key in victim_keys)}
        self.manifest.pairs = [
            (set_key, victim_key)
            for set_key in self.manifest.sets
            for victim_key in self.manifest.victims
            if (set_key, victim_key) in pairs
        ]

    def set_audit(self, audit: AuditRecord, set_keys: Sequence[str], victim_key: str) -> None:
        """Mark these rows, after those that `audit` has already, as the run directory's latest audit."""
        self.manifest.audit = audit.model_copy(update={"victim": victim_key, "sets": [*audit.sets, *set_keys]})

    def add_study(self, settings: Mapping[str, Any], hardware: str, notes: Sequence[str]) -> None:
        versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in _RECORDED_PACKAGES}
        entry = {"settings": dict(settings), "versions": versions, "hardware": f"{platform.machine()}; {hardware}"}
        if entry not in self.manifest.studies:
            self.manifest.studies.append(entry)
        self.manifest.notes = list(dict.fromkeys([*self.manifest.notes, *notes]))

    def _compare_parts[R: (ExampleSet, VictimRecord, MeasurementRecord)](
        self, subject: str, stored: R, current: R
    ) -> None:
        """Compare the fields of a `PartIdentity`. Code digests that `stored` lacks are added to it."""
        if stored.config != _shorten_part_names(current.config):
            self._compare_fields(subject, stored, current, ("config",))
        self._compare_fields(subject, stored, current, ("user_code",))
        # "module ..." keys come first, since they name the edited file.
        for key, digest in sorted(current.code_digests.items(), reverse=True):
            if stored.code_digests.setdefault(key, digest) != digest:
                raise self._make_conflict_error(subject, "code digest", f"{key} has changed")

    def _compare_fields(self, subject: str, stored: BaseModel, current: BaseModel, fields: Sequence[str]) -> None:
        for field in fields:
            stored_value, current_value = getattr(stored, field), getattr(current, field)
            if stored_value != current_value:
                detail = _describe_difference(stored_value, current_value)
                raise self._make_conflict_error(subject, _FIELD_DESCRIPTIONS.get(field, field), detail)

    def _make_conflict_error(self, subject: str, field_description: str, detail: str) -> InputError:
        return InputError(
            f"Mismatch in the {field_description} of {subject} in {self.run_path / 'run.json'}: {detail}. Results "
            "would be mixed. Undo the change, or use a different --out directory."
        )


def _describe_difference(stored: Any, current: Any, path: str = "") -> str:
    """Return the first value at which two nested configs differ, with its path."""
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        stored, current = dict(enumerate(stored)), dict(enumerate(current))
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in stored | current:
            if stored.get(key) != current.get(key):
                return _describe_difference(stored.get(key), current.get(key), f"{path}.{key}" if path else str(key))
    values = f"stored {stored!s:.{_MAX_VALUE_LENGTH}}, current {current!s:.{_MAX_VALUE_LENGTH}}"
    return f"at {path}, {values}" if path else values


def _shorten_part_names(config: Any) -> Any:
    """Return `config` as 0.4.0 stored it, with unqualified names for the user's parts."""
    if isinstance(config, list):
        return [_shorten_part_names(item) for item in config]
    if not isinstance(config, dict):
        return config
    shortened = {key: _shorten_part_names(value) for key, value in config.items()}
    if isinstance(config.get("part"), str):
        shortened["part"] = shorten_part_name(config["part"])
    return shortened
