"""The stages of an audit, in order: noise and transfer, gradient attacks, queries on a sample, queries on survivors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from advtransfer.attacks import Attack, Square, Threat
from advtransfer.attacks.registry import build_attack
from advtransfer.audit.audit_config import AuditConfig
from advtransfer.audit.diagnostics import Diagnosis
from advtransfer.audit.early_stopping import EarlyStopping
from advtransfer.audit.ranked_apgd import RankedApgd
from advtransfer.core.png import compute_digest
from advtransfer.results.audit_checks import compare_queries_with_gradients, is_gradient_attack_beaten
from advtransfer.results.audit_outcomes import (
    NOISE_ROLE,
    QUERIES_ROLE,
    SURVIVOR_QUERIES_ROLE,
    TRANSFER_ROLE,
    WHITE_BOX_ROLE,
    compute_robust_mask,
    compute_white_box_only_mask,
)
from advtransfer.storage.manifest import AuditRole
from advtransfer.study.resolution.resolve import AttackConfig, CascadeStage

_FULL_QUERY_COUNT = 5000
_SAMPLE_QUERY_COUNT = 1000
_MIN_QUERY_COUNT = 100
# Each stratum of the query sample is a fraction of the images within these limits, and at most so many per survivor.
_SAMPLE_FRACTION, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 0.04, 16, 128
_SAMPLE_SIZE_PER_SURVIVOR = 2


@dataclass(frozen=True)
class Cascade:
    """Builds the attack configs of each stage, one per threat."""

    config: AuditConfig
    diagnosis: Diagnosis
    # In ascending order of eps.
    threats: Sequence[Threat]
    victim_name: str
    # The calls of the audited model per query, which a defense may multiply.
    victim_call_count: int
    transfer_surrogate: str

    def list_initial_attacks(self) -> list[AttackConfig]:
        """Return the stages that do not depend on the results of all images."""
        attacks = [self._configure_transfer("noise", threat) for threat in self.threats]
        attacks += [self._configure_auto(threat) for threat in self.threats]
        if self.diagnosis.gradient_source:
            attacks += [self._configure_gradient_attack(threat) for threat in self.threats]
        return attacks + [self._configure_queries(threat, None) for threat in self.threats if self._queries_every_image]

    def list_sample_queries(self, outcomes: pd.DataFrame) -> list[AttackConfig]:
        """Return the queries on a stratified random sample, at each eps at which an image has survived.

        The survivors of the gradient attacks test those attacks. The images that only gradients broke tell how far
        queries get without them.
        """
        if not self._queries_sample:
            return []
        image_ids = outcomes.drop_duplicates("row").set_index("row")["id"]
        rows = image_ids.map(lambda image_id: compute_digest(f"queries\0{image_id}".encode())).sort_values().index
        attacks = []
        for threat in self.threats:
            is_robust = compute_robust_mask(outcomes, threat.eps)[rows]
            size = min(_compute_stratum_size(len(rows)), _SAMPLE_SIZE_PER_SURVIVOR * int(is_robust.sum()))
            is_white_box_only = compute_white_box_only_mask(outcomes, threat.eps)[rows]
            if size:
                sample = frozenset([*rows[is_robust][:size], *rows[is_white_box_only][:size]])
                attacks.append(self._configure_queries(threat, sample))
        return attacks

    def list_expected_queries(self, image_count: int) -> list[AttackConfig]:
        """Return what `list_sample_queries` costs at most, for a cost estimate."""
        rows = frozenset(range(2 * _compute_stratum_size(image_count)))
        return [self._configure_queries(threat, rows) for threat in self.threats if self._queries_sample]

    def list_survivor_queries(self, outcomes: pd.DataFrame) -> list[AttackConfig]:
        """Return the queries on every survivor, if a diagnostic or the sample puts the gradient attacks in doubt."""
        has_run_in_full = self._queries_every_image and self.config.queries is None
        if has_run_in_full or not self.diagnosis.has_scores:
            return []
        comparison = compare_queries_with_gradients(outcomes)
        white_box = outcomes[outcomes["role"] == WHITE_BOX_ROLE]
        is_in_doubt = (
            any(not diagnostic.resolved for diagnostic in self.diagnosis.diagnostics)
            or is_gradient_attack_beaten(comparison)
            or comparison["is_broken"].any()
            or (white_box["robust"] & (white_box["flag"] != "")).any()
        )
        if not is_in_doubt or white_box.empty:
            return []
        inherited_roles = [NOISE_ROLE, TRANSFER_ROLE, WHITE_BOX_ROLE, QUERIES_ROLE, SURVIVOR_QUERIES_ROLE]
        stage = CascadeStage(SURVIVOR_QUERIES_ROLE, inherited_roles, self.diagnosis.draw_count)
        attacks = [self._build_square(threat, _FULL_QUERY_COUNT, "survivors") for threat in self.threats]
        return [AttackConfig(attack, self.victim_name, None, self.config.seed, stage) for attack in attacks]

    @property
    def _queries_every_image(self) -> bool:
        return self.diagnosis.has_scores and bool(self.config.queries or not self.diagnosis.gradient_source)

    @property
    def _queries_sample(self) -> bool:
        return self.diagnosis.has_scores and not self._queries_every_image

    def _configure_transfer(self, spec: str, threat: Threat) -> AttackConfig:
        attack = build_attack(spec, threat, {}).replace(precision=self.config.precision)
        return AttackConfig(attack, self.transfer_surrogate, None, self.config.seed)

    def _configure_auto(self, threat: Threat) -> AttackConfig:
        budget, diagnosis = self.config.budget, self.diagnosis
        config = self._configure_transfer(f"auto:steps={budget}" if budget else "auto", threat)
        # On a random model, stopping at a success would select a lucky draw.
        if budget or self.config.gate == "transfer" or diagnosis.is_random:
            return config
        abandons = diagnosis.has_scores and all(diagnostic.resolved for diagnostic in diagnosis.diagnostics)
        name = f"auto, {'stopped early' if abandons else 'stopped at success'} on {self.victim_name}"
        attack = config.attack.replace(name=name, method=EarlyStopping(method=config.attack.method, abandons=abandons))
        stage = CascadeStage(TRANSFER_ROLE, [TRANSFER_ROLE], diagnosis.draw_count)
        return AttackConfig(attack, config.surrogate, None, config.seed, stage)

    def _configure_gradient_attack(self, threat: Threat) -> AttackConfig:
        diagnosis, source = self.diagnosis, self.diagnosis.gradient_source
        assert source is not None
        views = ",".join(f"{view.get_name()}*{view.view_count}" for view in source.views)
        attack = Attack(
            name=f"apgd cascade ({views})" if views else "apgd cascade",
            threat=threat,
            method=RankedApgd(views=source.views, stop_early=not diagnosis.is_random),
            steps=1,
            step_size="eps/0.5",
            random_start=True,
            # In half precision, the margins near the decision boundary are rounding error.
            precision="fp32",
        )
        inherited_roles: list[AuditRole] = [] if diagnosis.is_random else [NOISE_ROLE, TRANSFER_ROLE, WHITE_BOX_ROLE]
        stage = CascadeStage(WHITE_BOX_ROLE, inherited_roles, diagnosis.draw_count)
        return AttackConfig(attack, source.model_name, None, self.config.seed, stage)

    def _configure_queries(self, threat: Threat, rows: frozenset[int] | None) -> AttackConfig:
        if rows is None:
            attack = self._build_square(threat, self.config.queries or _FULL_QUERY_COUNT, "all images")
        else:
            attack = self._build_square(threat, _SAMPLE_QUERY_COUNT, "a sample")
        stage = CascadeStage(QUERIES_ROLE, [NOISE_ROLE, TRANSFER_ROLE, QUERIES_ROLE], self.diagnosis.draw_count, rows)
        return AttackConfig(attack, self.victim_name, None, self.config.seed, stage)

    def _build_square(self, threat: Threat, query_count: int, scope: str) -> Attack:
        if query_count != self.config.queries:
            query_count = max(query_count // self.victim_call_count, _MIN_QUERY_COUNT)
        name = f"square:queries={query_count} on {scope}"
        return Attack(name=name, threat=threat, method=Square(), steps=query_count, precision="fp32")


def _compute_stratum_size(image_count: int) -> int:
    return min(max(math.ceil(_SAMPLE_FRACTION * image_count), _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
