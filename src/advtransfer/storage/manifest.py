"""The schema of run.json: the attacks, models, data and software versions of a run.

Field names are the storage format. A new field needs a default, so that existing run directories still open.
"""

import json
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from advtransfer.core.png import Shape, compute_digest
from advtransfer.core.resize_policy import DEFAULT_RESIZE_POLICY, ResizePolicy

FORMAT_VERSION = 1
# The clean images are stored and scored under this key, like an example set under its own.
CLEAN_KEY = "clean"

_SIGNATURE_RELATIVE_TOLERANCE = 2e-3
_SIGNATURE_ABSOLUTE_TOLERANCE = 1e-5

# A result of `_make_key`. Keys become directory and lock file names, so they must not contain a path separator.
_Key = Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]

AuditRole = Literal["transfer", "noise", "white_box", "queries", "survivor_queries"]
# Which robust accuracy an audit's thresholds apply to.
AuditGate = Literal["worst-case", "transfer"]


class ModelRecord(BaseModel):
    """The digests and signatures that identify a model across commands."""

    # Digest of the weights; empty for a model without any.
    weights: str
    # Digest of the normalization, input size and class names.
    preprocessing: str
    # Logits on fixed images. They detect a change in the model's code, and match an export to its original.
    signature: list[float]
    # For a surrogate, random projections of its input gradient on the same images.
    gradient_signature: list[float] = []
    # The parameter count and the class count.
    parameters: int
    classes: int
    # The resolved name and revision of pretrained weights; empty for other weights.
    source: str = ""
    # The results of profiling: see `Model` and `ModelProfile`.
    output_format: str = ""
    logits_key: int | str | None = None
    is_random: bool = False
    changes_buffers: bool = False
    batch_size_range: tuple[int, int | None] = (1, None)

    def has_same_outputs(self, other: "ModelRecord") -> bool:
        """Return whether the two logit signatures are equal within rounding error."""
        if len(self.signature) != len(other.signature):
            return False
        signature = np.array(self.signature)
        tolerance = _SIGNATURE_RELATIVE_TOLERANCE * np.linalg.norm(signature) + _SIGNATURE_ABSOLUTE_TOLERANCE
        return bool(np.linalg.norm(signature - np.array(other.signature)) <= tolerance)

    def is_same_network(self, other: "ModelRecord") -> bool:
        """Return whether the models have the same weights digest or the same outputs, whatever their names."""
        has_same_weights = bool(self.weights) and self.weights == other.weights
        return has_same_weights or self.has_same_outputs(other)


class ExampleSet(BaseModel):
    """The output of one attack on one surrogate: an adversarial image for each clean image."""

    # The attack spec and the surrogate spec, as the user wrote them.
    attack: str
    surrogate: str
    eps: float
    norm: str
    targeted: bool
    seed: int
    # The pass budget per image.
    budget: int | None = None
    # The surrogate's model names.
    members: list[str]
    # The resolved attack config; None for imported images.
    config: dict[str, Any] | None
    user_code: str = ""
    code_digests: dict[str, str] = {}
    precision: str = ""
    # For each surrogate's model name, the optimized variant that it ran as when the set was planned.
    variants: dict[str, str] = {}
    # The source of the class that the attack's loss was computed for.
    goal: Literal["label", "label by name", "own prediction"] = "label"
    # Images per chunk. It is stored with the set, so that a resumed run forms the same batches.
    unit: int
    # For a stage of an audit's cascade, its role, and the key of the victim whose predictions steered it.
    role: AuditRole | None = None
    audited_victim: str = ""

    @property
    def key(self) -> str:
        """The set's directory name, and its key in `RunManifest.sets`."""
        identity = [self.attack, self.surrogate, self.eps, self.norm, self.targeted, self.seed, self.budget]
        return _make_key(self.attack, [*identity, self.audited_victim] if self.audited_victim else identity)

    @property
    def directory(self) -> str:
        """The directory of the set's PNG files, relative to the run directory."""
        return f"examples/{self.key}"


class VictimRecord(BaseModel):
    """A victim model with an optional defense."""

    victim: str
    defense: str = ""
    # The resolved defense config.
    config: dict[str, Any] | None = None
    user_code: str = ""
    code_digests: dict[str, str] = {}

    @property
    def key(self) -> str:
        """The stage name of the victim's chunks, and its key in `RunManifest.victims`."""
        return _make_key(self.victim, [self.victim, self.defense])


class MeasurementRecord(BaseModel):
    """One measure, computed on one example set, or on the clean images for one surrogate."""

    measure: str
    config: dict[str, Any]
    user_code: str = ""
    code_digests: dict[str, str] = {}
    # The key of the example set, or CLEAN_KEY.
    examples: str
    surrogate: str
    members: list[str]
    victims: list[str]
    seed: int

    @property
    def key(self) -> str:
        """The stage name of the measurement's chunks, and its key in `RunManifest.measurements`."""
        return _make_key(self.measure, [self.measure, self.examples, self.surrogate, self.victims, self.seed])


class Diagnostic(BaseModel):
    """The result of one check for a failure of an audit's attacks.

    Attributes:
        name: The symptom, such as "misleading-gradient".
        detected: Whether the model shows it.
        evidence: What was measured, as a sentence.
        remedy: What the audit did about it, as a sentence; empty if nothing.
        resolved: False if the robust accuracy may still be overestimated, so that the audit cannot pass.
    """

    name: str
    detected: bool
    evidence: str
    remedy: str = ""
    resolved: bool = True


class AuditRecord(BaseModel):
    """The victim key and the example set keys of the latest audit in a run directory."""

    victim: str = ""
    sets: list[str] = []
    # The threshold of each eps that has none in `eps_thresholds`, which holds (eps, threshold) pairs.
    fail_under: float | None = None
    eps_thresholds: list[tuple[float, float]] = []
    # A record without this key gated on transfer.
    gate: AuditGate = "transfer"
    # The number of images that the surrogates' linear probes were fitted on; 0 without linear probes.
    heads_fitted_on: int = 0
    # The reason why no white-box attack ran; empty if one did.
    no_white_box: str = ""
    # The leave-one-out accuracy of each linear probe, by surrogate name.
    probe_accuracies: dict[str, float] = {}
    # The diagnostics that ran before the attacks.
    diagnostics: list[Diagnostic] = []
    # Whether they found gradient masking.
    has_masked_gradient: bool = False
    # By how much the robust accuracy must exceed a threshold, because the attack's gradient is only approximate.
    safety_margin: float = 0.0
    # Whether more example sets will be added, depending on the results of these.
    has_pending_stage: bool = False

    def get_threshold(self, eps: float) -> float | None:
        """Return the minimum robust accuracy at `eps`, or None."""
        return dict(self.eps_thresholds).get(eps, self.fail_under)


class RunManifest(BaseModel):
    """The content of run.json."""

    format: Literal[1] = 1
    # (C, H, W) of every image.
    shape: Shape
    labelled: bool
    only_correct: bool
    # The label space that labels and targets index: its size, and its class names if known.
    class_count: int
    class_names: list[str] | None
    # Images per chunk of the clean images.
    clean_unit: int
    # The rules by which source images are decoded: 1 for those of release 0.4.0.
    decoding_version: Literal[1, 2] = 1
    # How source images are resized and cropped, and the model or option that this policy came from.
    resize: ResizePolicy = DEFAULT_RESIZE_POLICY
    resize_source: str = ""
    models: dict[str, ModelRecord] = {}
    sets: dict[_Key, ExampleSet] = {}
    victims: dict[_Key, VictimRecord] = {}
    # (set key, victim key) for each row of the summary.
    pairs: list[tuple[str, str]] = []
    measurements: dict[_Key, MeasurementRecord] = {}
    notes: list[str] = []
    audit: AuditRecord | None = None
    # The relative paths of the optional outputs that the run has written and may replace.
    exports: list[str] = []
    # Whether the images come from a named public data set.
    public_images: bool = False
    # The user's latest choice of whether report.html contains images; None if there was none.
    embed_images: bool | None = None
    # Each study that added to the run directory, with its software versions and hardware.
    studies: list[dict[str, Any]] = []

    @property
    def should_embed_images(self) -> bool:
        return self.public_images if self.embed_images is None else self.embed_images

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        set_keys = {set_key for set_key, _ in self.pairs} | {record.examples for record in self.measurements.values()}
        victim_keys = {victim_key for _, victim_key in self.pairs}
        model_names = {record.victim for record in self.victims.values()}
        model_names.update(*(example_set.members for example_set in self.sets.values()))
        undefined_keys = (
            (set_keys - {*self.sets, CLEAN_KEY}) | (victim_keys - {*self.victims}) | (model_names - {*self.models})
        )
        if undefined_keys:
            raise ValueError(f"the key '{min(undefined_keys)}' is used but not defined")
        return self

    def is_white_box(self, example_set: ExampleSet, victim: VictimRecord) -> bool:
        """Return whether the model of `victim` is one of the surrogate models of `example_set`."""
        return any(self.models[name].is_same_network(self.models[victim.victim]) for name in example_set.members)

    def get_audit_role(self, example_set: ExampleSet, victim: VictimRecord) -> AuditRole:
        """Return the role of one of the example sets of an audit of `victim`."""
        if example_set.role:
            return example_set.role
        if self.is_white_box(example_set, victim):
            return "white_box"
        return "noise" if example_set.attack == "noise" else "transfer"


def format_victim_name(row: Any) -> str:
    """Return "<victim> with <defense>", or the victim alone, for a `VictimRecord` or a summary row."""
    return f"{row.victim} with {row.defense}" if row.defense else str(row.victim)


def _make_key(name: str, identity: list[Any]) -> str:
    """Return a slug of `name` followed by a digest of `identity`. It is a valid directory name for any input."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:32].strip("-") or "x"
    return f"{slug}-{compute_digest(json.dumps(identity).encode())[:10]}"
