"""The diagnostics that follow from an audit's per-image outcomes. docs/audit.md explains each."""

import math

import pandas as pd

from advtransfer.results.audit_outcomes import (
    NOISE_ROLE,
    QUERIES_ROLE,
    SURVIVOR_QUERIES_ROLE,
    TRANSFER_ROLE,
    WHITE_BOX_ROLE,
)
from advtransfer.storage.manifest import AuditRecord, Diagnostic

UNINFORMATIVE_TRANSFER = "uninformative-transfer"
# The number of times that the gradient attack adds steps for an image whose margin still falls.
MAX_EXTENSION_COUNT = 3

# Up to this fraction of the images may be unconverged or without a gradient.
_TOLERATED_FRACTION = 0.01
# By how much, relative to the white-box margin, a margin must be lower to count as lower.
_MARGIN_TOLERANCE = 0.02
_SIGNIFICANCE_LEVEL = 0.05
_QUERY_REMEDY = "Square attacked every surviving image."


def check_outcomes(outcomes: pd.DataFrame, audit: AuditRecord, class_count: int) -> list[Diagnostic]:
    """Return the diagnostics that apply to the attacks in `outcomes`."""
    diagnostics = []
    white_box = outcomes[(outcomes["role"] == WHITE_BOX_ROLE) & outcomes["margin"].notna()]
    if not white_box.empty:
        remedy = _QUERY_REMEDY if (outcomes["role"] == SURVIVOR_QUERIES_ROLE).any() else ""
        image_count = outcomes["row"].nunique()
        diagnostics += [
            _check_failed_gradients(white_box, image_count, remedy),
            _check_convergence(white_box, image_count),
        ]
        if not (comparison := compare_queries_with_gradients(outcomes)).empty:
            diagnostics.append(_check_queries(comparison, remedy))
    return [*diagnostics, _check_transfer(outcomes, audit, class_count)]


def compare_queries_with_gradients(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return "row", "eps", "is_broken" and "is_beaten" for each white-box survivor that queries attacked too.

    An image is beaten if the queries reached a lower margin, and broken if that margin is negative.
    """
    survivors = outcomes[(outcomes["role"] == WHITE_BOX_ROLE) & outcomes["robust"] & (outcomes["margin"] > 0)]
    queried = outcomes[outcomes["role"].isin([QUERIES_ROLE, SURVIVOR_QUERIES_ROLE])]
    query_margins = queried.groupby(["row", "eps"])["margin"].min().rename("query_margin")
    pairs = survivors.join(query_margins, on=["row", "eps"], how="inner")
    return pairs[["row", "eps"]].assign(
        is_broken=pairs["query_margin"] < 0,
        is_beaten=pairs["query_margin"] < (1 - _MARGIN_TOLERANCE) * pairs["margin"],
    )


def is_gradient_attack_beaten(comparison: pd.DataFrame) -> bool:
    """Return whether queries reached a lower margin on more than a chance few of `compare_queries_with_gradients`."""
    beaten_count = comparison.loc[comparison["is_beaten"], "row"].nunique()
    return bool(beaten_count > max(1, _TOLERATED_FRACTION * comparison["row"].nunique()))


def _check_queries(comparison: pd.DataFrame, remedy: str) -> Diagnostic:
    beaten_count = comparison.loc[comparison["is_beaten"], "row"].nunique()
    broken_count = comparison.loc[comparison["is_broken"], "row"].nunique()
    is_detected = is_gradient_attack_beaten(comparison)
    return Diagnostic(
        name="queries-beat-gradients",
        detected=is_detected,
        evidence=f"Of {comparison['row'].nunique()} images that survived the gradient attacks, queries reached a lower "
        f"margin on {beaten_count} and broke {broken_count}.",
        remedy=remedy if is_detected else "",
        resolved=not is_detected,
    )


def _check_failed_gradients(white_box: pd.DataFrame, image_count: int, remedy: str) -> Diagnostic:
    failed_count = white_box.loc[white_box["robust"] & (white_box["flag"] != ""), "row"].nunique()
    return Diagnostic(
        name="failed-gradient",
        detected=failed_count > 0,
        evidence=f"Surviving images whose gradient was zero or not finite throughout the attack: {failed_count}.",
        remedy=remedy if failed_count else "",
        resolved=failed_count == 0 or (bool(remedy) and failed_count <= _TOLERATED_FRACTION * image_count),
    )


def _check_convergence(white_box: pd.DataFrame, image_count: int) -> Diagnostic:
    extended_count = white_box.loc[white_box["extensions"] > 0, "row"].nunique()
    is_unconverged = white_box["robust"] & (white_box["extensions"] > MAX_EXTENSION_COUNT)
    unconverged_count = white_box.loc[is_unconverged, "row"].nunique()
    return Diagnostic(
        name="not-converged",
        detected=extended_count > 0,
        evidence=f"Images whose margin was near zero and still fell in the last scheduled run: {extended_count}.",
        remedy=f"More steps. Unconverged after those: {unconverged_count}." if extended_count else "",
        resolved=unconverged_count <= _TOLERATED_FRACTION * image_count,
    )


def _check_transfer(outcomes: pd.DataFrame, audit: AuditRecord, class_count: int) -> Diagnostic:
    """Compare transfer with noise by a sign test at the eps that favors transfer most, and check the linear probes."""
    is_robust = outcomes[outcomes["role"].isin([TRANSFER_ROLE, NOISE_ROLE])].pivot(
        index=["eps", "row"], columns="role", values="robust"
    )
    gain_counts = (is_robust[NOISE_ROLE] & ~is_robust[TRANSFER_ROLE]).groupby("eps").sum()
    loss_counts = (~is_robust[NOISE_ROLE] & is_robust[TRANSFER_ROLE]).groupby("eps").sum()
    counts = zip(map(int, gain_counts), map(int, loss_counts), strict=True)
    p_value, gain_count, loss_count = min((_compute_sign_test(*pair), *pair) for pair in counts)
    is_detected = p_value > _SIGNIFICANCE_LEVEL
    comparison = "no better than noise, within chance" if is_detected else "better than noise"
    evidence = (
        f"Transfer did {comparison}: at its best eps it broke {gain_count} images that noise did not, against "
        f"{loss_count} the other way."
    )
    best_accuracy = max(audit.probe_accuracies.values(), default=1.0)
    if best_accuracy < (1 + 1 / class_count) / 2:
        is_detected = True
        evidence += f" The surrogates' linear probes are inaccurate: the best has {best_accuracy:.0%} accuracy."
    # The worst case does not rest on transfer.
    is_resolved = not is_detected or audit.gate != "transfer"
    return Diagnostic(name=UNINFORMATIVE_TRANSFER, detected=is_detected, evidence=evidence, resolved=is_resolved)


def _compute_sign_test(gain_count: int, loss_count: int) -> float:
    """Return the probability of at most `loss_count` losses, if gains and losses are equally likely."""
    trial_count = gain_count + loss_count
    return sum(math.comb(trial_count, count) for count in range(loss_count + 1)) / (1 << trial_count)
