"""The diagnostics that precede an audit's attacks, and the gradient that they select. docs/audit.md explains each."""

from dataclasses import dataclass, field, replace

import numpy as np

from advtransfer.attacks import Threat, View
from advtransfer.audit.defense_view import DefenseView, RepeatedView, is_randomized
from advtransfer.audit.gradient_quality import MIN_PROGRESS_RATIO, SMOOTHING_VIEW, assess_gradient
from advtransfer.audit.gradient_tests import GradientSource, GradientTester
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import Indices, LabelSpace
from advtransfer.core.png import Pixels, get_image_shape
from advtransfer.core.tensors import convert_to_float
from advtransfer.defenses import Defense
from advtransfer.engine.bpda import list_bpda_candidates
from advtransfer.models.model import Model
from advtransfer.models.onnx_twin import build_differentiable_twin, is_onnx_model
from advtransfer.storage.manifest import Diagnostic
from advtransfer.study.execution.local_worker import LocalWorker
from advtransfer.study.execution.worker import VictimRequest
from advtransfer.study.resolution.model_specs import add_model

SAMPLE_SIZE = 16

_EOT_SAMPLE_COUNT = 8
_DRAW_COUNT = 16
_REPEAT_TOLERANCE = 1e-4
_MIN_TWIN_AGREEMENT = 0.8
_MAX_UNBOUNDED_SURVIVOR_FRACTION = 0.1
_QUERY_REMEDY = "Square attacks every surviving image."


@dataclass
class Diagnosis:
    """What the attacks need to know about the audited model."""

    has_scores: bool
    is_random: bool
    # The number of draws that a margin is averaged over.
    draw_count: int
    diagnostics: list[Diagnostic] = field(default_factory=list)
    # None if no gradient attack can run, for the reason `no_white_box`.
    gradient_source: GradientSource | None = None
    no_white_box: str = ""
    has_masked_gradient: bool = False
    # Whether that source's gradient is not exactly the audited model's.
    is_approximate: bool = False


def diagnose_model(
    models: dict[str, Model],
    worker: LocalWorker,
    victim_name: str,
    defense: Defense | None,
    twin_name: str | None,
    pixels: Pixels,
    threats: list[Threat],
) -> Diagnosis:
    """Test the audited model on the images `pixels`, and select the gradient for its white-box attack.

    Args:
        models: The models of `worker`. Each model that is tried as a gradient source is added.
        twin_name: The user's differentiable twin of the audited model.
    """
    shape = get_image_shape(pixels)
    tester = _create_tester(worker, victim_name, defense, pixels)
    margins, repeated_margins = worker.compute_margins(tester.victim, tester.pixels, tester.classes, 2).T
    is_random = (
        worker.describe_model(victim_name, shape).record.is_random
        or (defense is not None and is_randomized(defense, shape))
        # A defense may also randomize the output.
        or not np.allclose(margins, repeated_margins, rtol=_REPEAT_TOLERANCE, atol=_REPEAT_TOLERANCE)
    )
    draw_count = max(_DRAW_COUNT // (defense.victim_call_count if defense else 1), 2) if is_random else 1
    tester = replace(tester, draw_count=draw_count)
    has_scores = models[victim_name].has_scores and (len(margins) < SAMPLE_SIZE // 2 or np.ptp(margins) > 0)
    diagnosis = Diagnosis(bool(has_scores), is_random, draw_count)
    diagnosis.diagnostics.append(_describe_randomness(is_random, draw_count))

    sample_count = _EOT_SAMPLE_COUNT if is_random else 1
    views: tuple[View, ...] = (RepeatedView(samples=sample_count),) if is_random else ()
    if defense is not None:
        views = (DefenseView(defense=defense, samples=sample_count),)
    selector = _GradientSelector(models, tester, views, [threats[0], threats[-1]][: len(threats)], diagnosis)
    selector.select_gradient(twin_name)
    diagnosis.is_approximate |= is_random or diagnosis.has_masked_gradient or twin_name is not None
    if source := diagnosis.gradient_source:
        diagnosis.diagnostics.append(_check_unbounded_attack(tester, source, diagnosis.has_scores))
    if not diagnosis.has_scores:
        evidence = f"{victim_name} returns labels or constant scores, which give a query attack nothing to follow."
        diagnosis.diagnostics.append(
            Diagnostic(name="labels-only", detected=True, evidence=evidence, resolved=bool(source))
        )
    return diagnosis


def _create_tester(worker: LocalWorker, victim_name: str, defense: Defense | None, pixels: Pixels) -> GradientTester:
    """Return a tester on those of `pixels` that have a prediction. An attack's goal is to change it."""
    image_ids = [str(index) for index in range(len(pixels))]
    classes = worker.score_images(victim_name, defense, pixels, image_ids)["prediction"].to_numpy()
    if (classes < 0).all():
        raise InputError(
            f"{victim_name} abstains, or gives NaN or infinite output, on all of {len(pixels)} clean images. "
            "Check its weights, its normalization and the defense's settings."
        )
    pixels, classes = pixels[classes >= 0], classes[classes >= 0]
    class_count = worker.describe_model(victim_name, get_image_shape(pixels)).record.classes
    victim = VictimRequest(victim_name, defense, image_ids[: len(pixels)], np.arange(class_count))
    return GradientTester(worker, victim, pixels, classes, draw_count=1)


@dataclass(frozen=True)
class _GradientSelector:
    """Records in `diagnosis` the best gradient for the audited model, and the diagnostics that led to it."""

    models: dict[str, Model]
    tester: GradientTester
    views: tuple[View, ...]
    # The smallest and the largest.
    threats: list[Threat]
    diagnosis: Diagnosis

    def select_gradient(self, twin_name: str | None) -> None:
        victim = self.models[self.tester.victim.name]
        try:
            base = self.models[twin_name] if twin_name else self._build_base_model(victim)
        except InputError as error:
            self._report_no_gradient(f"{victim.name} gives no gradients, and has no differentiable twin: {error}")
            return
        own_source = self._add_source(base)
        own_error = self.tester.find_gradient_error(own_source)
        causes = {}
        sources = [] if own_error else [own_source]
        for candidate in list_bpda_candidates(base, convert_to_float(self.tester.pixels)):
            source = self._add_source(candidate.model)
            if not self.tester.find_gradient_error(source):
                sources.append(source)
                causes[source.model_name] = candidate.cause
        if not sources:
            self.diagnosis.has_masked_gradient = base.traits.gradients and "zero gradient" in own_error
            self._report_no_gradient(own_error)
            return
        source = self._select_source(sources, None if own_error else own_source, causes, own_error)
        self.diagnosis.gradient_source = source
        if base is not victim:
            self._check_twin(own_source, source)

    def _build_base_model(self, victim: Model) -> Model:
        if is_onnx_model(victim):
            return build_differentiable_twin(victim, get_image_shape(self.tester.pixels))
        return victim

    def _add_source(self, model: Model) -> GradientSource:
        name, shape = add_model(self.models, model), get_image_shape(self.tester.pixels)
        victim_space, source_space = (
            LabelSpace(self.tester.worker.describe_model(key, shape).record.classes, self.models[key].classes)
            for key in (self.tester.victim.name, name)
        )
        class_index_map: Indices = victim_space.map_indices_to(source_space)[:-1]
        if sorted(class_index_map) != list(range(source_space.count)):
            raise InputError(f"The twin {name} must have the classes of {self.tester.victim.name}.")
        return GradientSource(name, self.views, class_index_map)

    def _select_source(
        self, sources: list[GradientSource], own_source: GradientSource | None, causes: dict[str, str], own_error: str
    ) -> GradientSource:
        """Return the best of `sources` or its smoothed form, and record whether the model's own gradient misleads."""
        progress = [self.tester.measure_progress(source, self.threats) if len(sources) > 1 else 1 for source in sources]
        source = sources[int(np.argmax(progress))]
        quality = assess_gradient(self.tester, source, self.threats)
        is_repaired = source is not own_source
        is_masked, evidence, remedies = True, _get_first_sentence(own_error), []
        if own_source:
            own_quality = assess_gradient(self.tester, own_source, self.threats) if is_repaired else quality
            is_masked = not own_quality.is_reliable or progress[0] < MIN_PROGRESS_RATIO * max(progress)
            evidence = own_quality.evidence
            if is_repaired:
                evidence += (
                    f" A short attack removes {progress[0]:.0%} of the margin, and {max(progress):.0%} with BPDA."
                )
        if is_repaired:
            evidence += f" Cause: {causes[source.model_name]}."
            remedies.append("The attack uses BPDA.")
            if not quality.is_reliable:
                evidence += f" BPDA is not enough. {quality.evidence}"
        if quality.smoothed_source:
            remedies.append(f"The gradient is averaged over {SMOOTHING_VIEW.samples} noisy copies.")
        if not quality.is_reliable and self.diagnosis.has_scores:
            remedies.append(_QUERY_REMEDY)
        self.diagnosis.has_masked_gradient = is_masked or not quality.is_reliable
        self.diagnosis.is_approximate |= not quality.is_exact
        self.diagnosis.diagnostics.append(
            Diagnostic(
                name="zero-gradient" if own_error else "misleading-gradient",
                detected=self.diagnosis.has_masked_gradient,
                evidence=evidence,
                remedy=" ".join(remedies),
                resolved=quality.is_reliable,
            )
        )
        return quality.smoothed_source or source

    def _check_twin(self, twin: GradientSource, source: GradientSource) -> None:
        victim_name = self.tester.victim.name
        agreement = self.tester.measure_twin_agreement(twin.model_name, source)
        is_equivalent = agreement >= _MIN_TWIN_AGREEMENT
        evidence = f"The gradients come from a twin. Of its smallest adversarial examples, {agreement:.0%} fool "
        evidence += f"{victim_name}." if is_equivalent else f"{victim_name}, so it is another model."
        remedy = f"The attack runs on {twin.model_name}, and {victim_name} scores every example."
        self.diagnosis.diagnostics.append(
            Diagnostic(name="no-gradient", detected=True, evidence=evidence, remedy=remedy, resolved=is_equivalent)
        )

    def _report_no_gradient(self, reason: str) -> None:
        self.diagnosis.no_white_box = reason
        evidence = (
            f"{_get_first_sentence(reason)} Queries and transfer alone overestimate robust accuracy: "
            "pass the model that it was made from as --twin."
        )
        remedy = "Square attacks every image." if self.diagnosis.has_scores else ""
        self.diagnosis.diagnostics.append(
            Diagnostic(name="no-gradient", detected=True, evidence=evidence, remedy=remedy, resolved=False)
        )


def _describe_randomness(is_random: bool, draw_count: int) -> Diagnostic:
    if not is_random:
        return Diagnostic(name="random-output", detected=False, evidence="Repeated calls give the same output.")
    remedy = f"Gradients use EOT with {_EOT_SAMPLE_COUNT} draws, and examples are also scored on {draw_count} draws."
    return Diagnostic(name="random-output", detected=True, evidence="Repeated calls differ.", remedy=remedy)


def _check_unbounded_attack(tester: GradientTester, source: GradientSource, has_scores: bool) -> Diagnostic:
    survivor_count, image_count = tester.count_unbounded_survivors(source), len(tester.pixels)
    is_detected = survivor_count > _MAX_UNBOUNDED_SURVIVOR_FRACTION * image_count
    return Diagnostic(
        name="unbounded-attack",
        detected=is_detected,
        evidence=f"At eps 0.5, which no model withstands, the gradient attack left {survivor_count} of {image_count} "
        "predictions unchanged.",
        remedy=_QUERY_REMEDY if is_detected and has_scores else "",
        resolved=not is_detected,
    )


def _get_first_sentence(message: str) -> str:
    return message.partition(". ")[0].removesuffix(".") + "."
