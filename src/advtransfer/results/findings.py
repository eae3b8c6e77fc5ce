"""The findings of an audit: its outcome, the robust accuracy under each threat model, and the diagnostics."""

import math
from typing import Literal, Self

import pandas as pd
from pydantic import BaseModel

from advtransfer.core.sizes import format_eps
from advtransfer.results.audit_checks import (
    UNINFORMATIVE_TRANSFER,
    check_outcomes,
    compare_queries_with_gradients,
    is_gradient_attack_beaten,
)
from advtransfer.results.audit_outcomes import (
    NOISE_ROLE,
    QUERIES_ROLE,
    TRANSFER_ROLE,
    WHITE_BOX_ROLE,
    compute_robust_mask,
    compute_white_box_only_mask,
    read_audit_outcomes,
)
from advtransfer.results.rates import Z_95, Rate, compute_wilson_interval
from advtransfer.storage.manifest import AuditGate, AuditRecord, Diagnostic, RunManifest
from advtransfer.storage.run_directory import RunDirectory

Outcome = Literal["pass", "fail", "inconclusive"]

_MAX_WEAK_CLASS_COUNT = 10


class Accuracy(BaseModel):
    """A clean or robust accuracy with its 95% Wilson interval.

    Attributes:
        right: The number of correct images.
        images: The number of images.
        accuracy: `right / images`.
        low: The interval's lower bound.
        high: The interval's upper bound.
    """

    right: int
    images: int
    accuracy: float
    low: float
    high: float

    @classmethod
    def from_outcomes(cls, is_correct: pd.Series) -> Self:
        return cls.from_counts(int(is_correct.sum()), len(is_correct))

    @classmethod
    def from_counts(cls, correct_count: int, image_count: int) -> Self:
        low, high = compute_wilson_interval(correct_count, image_count)
        return cls(right=correct_count, images=image_count, accuracy=correct_count / image_count, low=low, high=high)


class EpsResult(BaseModel):
    """The robust accuracies at one eps. An image counts if it is correct both when clean and when attacked.

    Attributes:
        eps: The perturbation bound.
        transfer: The robust accuracy under the transfer attack.
        noise: The accuracy under random noise.
        queries: The robust accuracy under transfer and score queries, estimated from `queried_images` of the images.
            None if the model gives no scores, or if the gradient attacks left no image at this eps.
        queried_images: The size of the query sample.
        white_box: The robust accuracy under transfer and gradient attacks; None if no gradient attack could run.
        repeated_draws: For a random model, the mean accuracy over repeated draws on the white-box examples.
        worst_case: The accuracy under the per-image worst case of all attacks at this and every smaller eps.
        fail_under: The minimum robust accuracy at this eps, or None.
        meets_threshold: Whether the lower bound of the gated robust accuracy reaches `fail_under`; None without one.
    """

    eps: float
    transfer: Accuracy
    noise: Accuracy
    queries: Accuracy | None = None
    queried_images: int = 0
    white_box: Accuracy | None = None
    repeated_draws: Accuracy | None = None
    worst_case: Accuracy
    fail_under: float | None = None
    meets_threshold: bool | None = None


class StageCost(BaseModel):
    """The cost of one stage of the cascade, summed over all eps.

    Attributes:
        role: "transfer", "noise", "white_box", "queries" or "survivor_queries".
        attack: The attack's label.
        passes: The mean number of passes per image of the audit.
        queries: The mean number of queries to the audited model per image of the audit.
        seconds: The attack time for all images.
    """

    role: str
    attack: str
    passes: float
    queries: float
    seconds: float


class WeakClass(BaseModel):
    """A class in which an attack succeeded at least once.

    Attributes:
        name: The class name.
        images: The number of images of the class.
        clean: The number of correct clean images.
        transfer: The number of correct images under the transfer attack, for each of `Findings.levels`.
        worst_case: The number of correct images under all attacks, likewise.
    """

    name: str
    images: int
    clean: int
    transfer: list[int]
    worst_case: list[int]


class Findings(BaseModel):
    """The result of an audit, which is also the content of audit.json.

    Attributes:
        outcome: "fail" if a threshold is missed; else "inconclusive" if there is a cause; else "pass", or None if
            there is no threshold.
        inconclusive_causes: Why the gated robust accuracy may be overestimated, as sentences.
        model: The name of the audited model.
        defense: The spec of its defense; empty without one.
        surrogates: The names of the models that the transfer attack took gradients from.
        heads_fitted_on: The number of images that the surrogates' linear probes were fitted on; 0 if the surrogates
            already had the audited model's classes.
        probe_accuracies: The leave-one-out accuracy of each linear probe, by surrogate name.
        passes: The mean cost of the transfer attack, in passes per image and eps.
        norm: The norm of the perturbation bounds: "linf" or "l2".
        labelled: Whether the images have labels. Without labels, the model's clean prediction counts as correct.
        partial: Whether some images are unfinished. All accuracies are over the finished images.
        clean: The clean accuracy.
        levels: The robust accuracies at each eps, in ascending order of eps.
        diagnostics: Each check for a failure of the attacks, with its evidence and its remedy.
        costs: The cost of each stage, in the order of the cascade.
        weakest_classes: Up to 10 classes with the lowest worst-case robust accuracy, weakest first.
        no_white_box: The reason why no white-box attack ran; empty if one did.
        masked_gradients: Each eps at which the model's own gradient was found to be masked, remedied or not.
        gate: The robust accuracy that thresholds apply to: "worst-case" or "transfer".
        fail_under: The minimum robust accuracy in [0, 1) for each eps without a threshold of its own, or None.
        passed: Whether `outcome` is "pass". None without any threshold.
    """

    outcome: Outcome | None
    inconclusive_causes: list[str]
    model: str
    defense: str
    surrogates: list[str]
    heads_fitted_on: int
    probe_accuracies: dict[str, float]
    passes: float
    norm: str
    labelled: bool
    partial: bool
    clean: Accuracy
    levels: list[EpsResult]
    diagnostics: list[Diagnostic]
    costs: list[StageCost]
    weakest_classes: list[WeakClass]
    no_white_box: str
    masked_gradients: list[float]
    gate: AuditGate
    fail_under: float | None
    passed: bool | None


def read_findings(run_directory: RunDirectory) -> Findings | None:
    """Return the latest audit's findings without writing a file; None if there is no audit or no finished image."""
    manifest = run_directory.read_manifest()
    outcomes = read_audit_outcomes(run_directory, manifest)
    return None if outcomes.empty else compute_findings(run_directory, manifest, outcomes)


def compute_findings(run_directory: RunDirectory, manifest: RunManifest, outcomes: pd.DataFrame) -> Findings:
    """Aggregate the non-empty `outcomes` of `read_audit_outcomes`."""
    audit = manifest.audit
    assert audit is not None
    victim = manifest.victims[audit.victim]
    image_rows = outcomes.drop_duplicates("row")
    is_partial = audit.has_pending_stage or len(image_rows) < len(run_directory.read_image_table())
    eps_results = [_compute_eps_result(outcomes, eps, audit) for eps in sorted(outcomes["eps"].unique())]
    transfer_outcomes = outcomes[outcomes["role"] == TRANSFER_ROLE]
    transfer_set = manifest.sets[transfer_outcomes["set"].iloc[0]]
    # An audit that ran no diagnostics keeps the outcome that it was reported with.
    diagnostics = audit.diagnostics and [*audit.diagnostics, *check_outcomes(outcomes, audit, manifest.class_count)]
    causes = _list_inconclusive_causes(diagnostics, audit.gate, is_partial)
    causes += _list_narrow_passes(eps_results, audit, transfer_set.norm)
    has_threshold = any(result.fail_under is not None for result in eps_results)
    outcome: Outcome | None = "pass" if has_threshold else None
    if not is_partial and any(result.meets_threshold is False for result in eps_results):
        outcome = "fail"
    elif causes:
        outcome = "inconclusive"
    return Findings(
        outcome=outcome,
        inconclusive_causes=causes,
        model=victim.victim,
        defense=victim.defense,
        surrogates=transfer_set.members,
        heads_fitted_on=audit.heads_fitted_on,
        probe_accuracies=audit.probe_accuracies,
        passes=transfer_outcomes["passes"].mean(),
        norm=transfer_set.norm,
        labelled=manifest.labelled,
        partial=is_partial,
        clean=Accuracy.from_outcomes(image_rows["correct"]),
        levels=eps_results,
        diagnostics=diagnostics,
        costs=_compute_costs(manifest, outcomes),
        weakest_classes=_find_weakest_classes(outcomes),
        no_white_box=audit.no_white_box,
        masked_gradients=_list_masked_eps(outcomes, eps_results, audit),
        gate=audit.gate,
        fail_under=audit.fail_under,
        passed=outcome == "pass" if has_threshold else None,
    )


def compute_min_image_count(threshold: float) -> int:
    """Return the fewest images with which the 95% interval's lower bound can reach `threshold`, if all are robust."""
    return max(math.ceil(Z_95**2 * threshold / (1 - threshold)), 1)


def _compute_eps_result(outcomes: pd.DataFrame, eps: float, audit: AuditRecord) -> EpsResult:
    rows_by_role = dict(iter(outcomes[outcomes["eps"] == eps].groupby("role")))
    accuracies: dict[str, Accuracy] = {
        role: Accuracy.from_outcomes(rows_by_role[role]["robust"])
        for role in (TRANSFER_ROLE, NOISE_ROLE, WHITE_BOX_ROLE)
        if role in rows_by_role
    }
    accuracies["worst_case"] = Accuracy.from_outcomes(compute_robust_mask(outcomes, eps))
    query_rows = rows_by_role.get(QUERIES_ROLE, outcomes[:0])
    if not query_rows.empty:
        accuracies[QUERIES_ROLE] = _estimate_query_accuracy(outcomes, query_rows, eps)
    white_box_rows = rows_by_role.get(WHITE_BOX_ROLE)
    if white_box_rows is not None and white_box_rows["correct_fraction"].notna().all():
        correct_count = int((white_box_rows["correct_fraction"] * white_box_rows["correct"]).sum())
        accuracies["repeated_draws"] = Accuracy.from_counts(correct_count, len(white_box_rows))
    gated_names = [TRANSFER_ROLE] if audit.gate == "transfer" else ["worst_case", "repeated_draws"]
    lower_bound = min(accuracies[name].low for name in gated_names if name in accuracies)
    threshold = audit.get_threshold(eps)
    meets_threshold = None if threshold is None else lower_bound >= threshold
    return EpsResult(
        eps=eps, fail_under=threshold, meets_threshold=meets_threshold, queried_images=len(query_rows), **accuracies
    )


def _estimate_query_accuracy(outcomes: pd.DataFrame, query_rows: pd.DataFrame, eps: float) -> Accuracy:
    """Add to the worst case the images that only gradients break, as estimated from those among `query_rows`.

    The interval combines the two sources of sampling error by the method of variance estimates recovery (MOVER).
    """
    is_robust, is_white_box_only = compute_robust_mask(outcomes, eps), compute_white_box_only_mask(outcomes, eps)
    sample = Rate.from_outcomes(query_rows.loc[is_white_box_only[query_rows["row"]].to_numpy(), "robust"])
    stratum_size = int(is_white_box_only.sum())
    rate, low, high = (sample.rate, sample.low, sample.high) if sample.trials else (0, 0, 1)
    accuracy = Accuracy.from_counts(int(is_robust.sum()) + round(rate * stratum_size), len(is_robust))
    # With the finite population correction, which is 0 if the whole stratum was queried.
    weight = math.sqrt(stratum_size * (stratum_size - sample.trials)) / len(is_robust)
    accuracy.low = max(accuracy.accuracy - math.hypot(accuracy.accuracy - accuracy.low, weight * (rate - low)), 0)
    accuracy.high = min(accuracy.accuracy + math.hypot(accuracy.high - accuracy.accuracy, weight * (high - rate)), 1)
    return accuracy


def _list_inconclusive_causes(diagnostics: list[Diagnostic], gate: AuditGate, is_partial: bool) -> list[str]:
    """Return the evidence of each unresolved diagnostic that concerns the gated robust accuracy."""
    causes = [
        diagnostic.evidence
        for diagnostic in diagnostics
        if not diagnostic.resolved and (gate != "transfer" or diagnostic.name == UNINFORMATIVE_TRANSFER)
    ]
    return ["The audit is unfinished.", *causes] if is_partial else causes


def _list_narrow_passes(eps_results: list[EpsResult], audit: AuditRecord, norm: str) -> list[str]:
    """Return a cause for each threshold that is met, but would be missed with the safety margin's images broken."""
    causes = []
    for result in eps_results:
        if result.meets_threshold and result.fail_under and audit.gate != "transfer":
            image_count = result.worst_case.images
            correct_count = max(result.worst_case.right - math.ceil(audit.safety_margin * image_count), 0)
            if Accuracy.from_counts(correct_count, image_count).low < result.fail_under:
                causes.append(
                    f"At {format_eps(result.eps, norm)}, the threshold is met by less than "
                    f"{100 * audit.safety_margin:g} points, which an attack with an approximate gradient (BPDA, EOT or "
                    "a twin) may miss."
                )
    return causes


def _list_masked_eps(outcomes: pd.DataFrame, eps_results: list[EpsResult], audit: AuditRecord) -> list[float]:
    if audit.has_masked_gradient or is_gradient_attack_beaten(compare_queries_with_gradients(outcomes)):
        return [result.eps for result in eps_results]
    return [
        result.eps
        for result in eps_results
        if result.white_box and min(result.transfer.right, result.noise.right) < result.white_box.right
    ]


def _compute_costs(manifest: RunManifest, outcomes: pd.DataFrame) -> list[StageCost]:
    image_count = outcomes["row"].nunique()
    return [
        StageCost(
            role=str(role),
            attack=manifest.sets[rows["set"].iloc[0]].attack,
            passes=rows["passes"].sum() / image_count,
            queries=rows["queries"].sum() / image_count,
            seconds=rows["seconds"].sum(),
        )
        for role, rows in outcomes.groupby("role", sort=False)
    ]


def _find_weakest_classes(outcomes: pd.DataFrame) -> list[WeakClass]:
    """Rank classes by the upper bound of their worst-case robust accuracy over all eps.

    The point estimate would rank a class with a single, misclassified image first.
    """
    robust_masks = [compute_robust_mask(outcomes, eps) for eps in sorted(outcomes["eps"].unique())]
    candidates = []
    for _, rows in outcomes[outcomes["role"] == TRANSFER_ROLE].groupby("label"):
        robust_counts = rows.groupby("eps")["robust"].sum()
        image_rows = rows.drop_duplicates("row")
        correct_count = image_rows["correct"].sum()
        class_masks = [is_robust[image_rows["row"]] for is_robust in robust_masks]
        if class_masks[-1].sum() < correct_count:
            weak_class = WeakClass(
                name=rows["label_name"].iloc[0],
                images=len(image_rows),
                clean=correct_count,
                transfer=robust_counts.tolist(),
                worst_case=[is_robust.sum() for is_robust in class_masks],
            )
            candidates.append((Rate.from_outcomes(pd.concat(class_masks)).high, weak_class))
    candidates.sort(key=lambda candidate: candidate[0])
    return [weak_class for _, weak_class in candidates[:_MAX_WEAK_CLASS_COUNT]]
