"""From a model and an `AuditConfig` to a `ResolvedAudit`: the diagnosed model, and the first stages of its cascade."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from advtransfer.attacks import Threat
from advtransfer.audit.audit_config import AuditConfig
from advtransfer.audit.cascade import Cascade
from advtransfer.audit.diagnostics import SAMPLE_SIZE, diagnose_model
from advtransfer.audit.surrogates import load_surrogates
from advtransfer.core.errors import InputError
from advtransfer.core.memory import check_image_fits_in_memory
from advtransfer.core.progress import Progress
from advtransfer.core.sizes import format_size
from advtransfer.models.model import Model
from advtransfer.storage.manifest import AuditRecord
from advtransfer.study.config import CommonSettings, Study
from advtransfer.study.execution.local_worker import LocalWorker
from advtransfer.study.resolution.image_selection import choose_resize_spec, select_images
from advtransfer.study.resolution.image_sources import open_image_set
from advtransfer.study.resolution.model_specs import add_model, add_victims, set_default_classes
from advtransfer.study.resolution.part_specs import resolve_defenses, resolve_threats
from advtransfer.study.resolution.resolve import ImageInput, ResolvedStudy, resolve_study

# The most by which the audit of a masked network is expected to exceed that of the unmasked one.
_SAFETY_MARGIN = 0.05


@dataclass(frozen=True)
class ResolvedAudit:
    # Its attacks are `cascade.list_initial_attacks()`.
    study: ResolvedStudy
    cascade: Cascade
    # Has all models of `study`, some of them already prepared by the diagnostics.
    worker: LocalWorker


def resolve_audit(model_spec: Any, config: AuditConfig, device: str | None, progress: Progress) -> ResolvedAudit:
    """Load the audited model and its surrogates, run the diagnostics, and configure the attacks accordingly."""
    progress.begin_stage("Loading models")
    threats = sorted(set(resolve_threats(config)), key=lambda threat: threat.eps)
    eps_thresholds, defenses = _resolve_eps_thresholds(config, threats), resolve_defenses(config.defense)
    if len(defenses) > 1:
        raise InputError(f"An audit takes one defense, got {len(defenses)}. Audit each, or compare them with `run`.")
    (defense,) = defenses.values()
    selection = select_images(open_image_set(config), config, config.seed, only_correct=False)
    models: dict[str, Model] = {}
    (model_name,) = add_victims(models, [model_spec])
    set_default_classes(models, selection.image_set, selection.label_offset)
    model, worker = models[model_name], LocalWorker(models, device)
    # The images take the size of the audited model, and not that of a surrogate.
    resize_spec = choose_resize_spec(config, [model], selection)
    check_image_fits_in_memory(resize_spec.shape)
    images = ImageInput(selection, resize_spec, is_size_required=config.size is not None)

    surrogates = load_surrogates(config.surrogates, model, worker, images)
    transfer_study = Study(
        **{name: getattr(config, name) for name in CommonSettings.model_fields},
        surrogates=[surrogates.models],
        victims=[model],
        defenses=config.defense,
        seeds=config.seed,
    )
    study = resolve_study(transfer_study, images)
    for surrogate in surrogates.models:
        add_model(models, surrogate)
    twin_name = None if config.twin is None else add_victims(models, [config.twin])[0]

    progress.begin_stage("Running the diagnostics")
    sample, _ = selection.load_sample(SAMPLE_SIZE, resize_spec)
    diagnosis = diagnose_model(models, worker, model_name, defense, twin_name, sample, threats)
    (transfer_surrogate,) = study.surrogates
    cascade = Cascade(
        config, diagnosis, threats, model_name, defense.victim_call_count if defense else 1, transfer_surrogate
    )
    source_names = {model_name, *([diagnosis.gradient_source.model_name] if diagnosis.gradient_source else [])}
    attacks = cascade.list_initial_attacks()
    audit_record = AuditRecord(
        fail_under=config.fail_under.get(None),
        eps_thresholds=eps_thresholds,
        gate=config.gate,
        heads_fitted_on=surrogates.probe_image_count,
        probe_accuracies=surrogates.probe_accuracies,
        no_white_box=diagnosis.no_white_box,
        diagnostics=diagnosis.diagnostics,
        has_masked_gradient=diagnosis.has_masked_gradient,
        safety_margin=_SAFETY_MARGIN if diagnosis.is_approximate else 0,
        has_pending_stage=True,
    )
    study = replace(
        study,
        models={**study.models, **{name: models[name] for name in sorted(source_names)}},
        surrogates={**study.surrogates, **{name: [name] for name in source_names}},
        attacks=attacks,
        recorded_settings={
            **study.recorded_settings,
            "attacks": [*dict.fromkeys(item.attack.name for item in attacks)],
        },
        unchecked_models=[*surrogates.probe_accuracies, *source_names - {model_name}],
        audit=audit_record,
    )
    return ResolvedAudit(study, cascade, worker)


def _resolve_eps_thresholds(config: AuditConfig, threats: Sequence[Threat]) -> list[tuple[float, float]]:
    """Return (eps, threshold) for each threshold that names an eps, which must be one of `threats`."""
    eps_thresholds = []
    for written_eps, threshold in config.fail_under.items():
        if written_eps is not None:
            eps = threats[0].replace(eps=written_eps).eps
            matches = [threat.eps for threat in threats if math.isclose(threat.eps, eps)]
            if not matches:
                raise InputError(
                    f"--fail-under names eps {format_size(eps)}, which the audit lacks. Add it with --eps."
                )
            eps_thresholds.append((matches[0], threshold))
    return eps_thresholds
