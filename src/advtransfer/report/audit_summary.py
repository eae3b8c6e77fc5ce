"""An audit's findings as sentences, shared by the terminal output and the report."""

from advtransfer.core.sizes import format_eps
from advtransfer.results.audit_checks import UNINFORMATIVE_TRANSFER
from advtransfer.results.audit_outcomes import TRANSFER_ROLE
from advtransfer.results.audit_subject import AuditSubject
from advtransfer.results.findings import Accuracy, EpsResult, Findings, compute_min_image_count
from advtransfer.storage.manifest import Diagnostic

CAVEAT = "A failed attack does not prove robustness: each robust accuracy is an upper bound."
NORM_NAMES = {"linf": "L-inf", "l2": "L2"}


def has_threshold(findings: Findings) -> bool:
    return findings.passed is not None


def format_headline(findings: Findings) -> str:
    """Return the outcome, and the robust accuracy that it applies to."""
    if findings.outcome == "inconclusive":
        return "INCONCLUSIVE: the robust accuracy may be overestimated"
    if findings.outcome is None:
        return "NO THRESHOLD: set --fail-under for a pass or a fail"
    name = _name_gate(findings)
    if findings.outcome == "pass":
        return f"PASS: the {name} meets every threshold"
    eps_names = [format_eps(result.eps, findings.norm) for result in findings.levels if result.meets_threshold is False]
    return f"FAIL: the {name} misses its threshold at {', '.join(eps_names)}"


def explain_outcome(findings: Findings) -> list[str]:
    """Return the sentences below the headline: each missed threshold, each cause, and the limits of a pass."""
    sentences = []
    if findings.outcome == "fail":
        missed_results = [result for result in findings.levels if result.meets_threshold is False]
        sentences += [_describe_threshold(findings, result) for result in missed_results]
        sentences += [f"The true accuracy may be lower still. {cause}" for cause in findings.inconclusive_causes]
    elif findings.outcome == "inconclusive":
        sentences += findings.inconclusive_causes
    elif findings.outcome == "pass":
        sentences += [_describe_threshold(findings, result) for result in findings.levels]
    if findings.outcome != "inconclusive" and (findings.gate == "transfer" or findings.outcome is None):
        worst_cases = ", ".join(
            f"{result.worst_case.accuracy:.1%} at {format_eps(result.eps, findings.norm)}" for result in findings.levels
        )
        prefix = "The thresholds apply to transfer only. " if has_threshold(findings) else ""
        sentences.append(f"{prefix}The worst-case robust accuracy is {worst_cases}.")
    if not findings.diagnostics:
        sentences.append(
            "This audit ran the attacks of version 0.4.0: at most PGD as the white-box attack, no queries and no "
            "diagnostics. Its robust accuracy may be overestimated; audit the model again with a new --out."
        )
    return sentences


def list_subject_facts(findings: Findings, subject: AuditSubject) -> dict[str, str]:
    """Return what the outcome applies to, by title."""
    eps_names = ", ".join(format_eps(result.eps, findings.norm).removeprefix("L2 ") for result in findings.levels)
    facts = describe_subject(subject, findings.labelled)
    version = facts.pop("Version")
    threat = f"Untargeted, {NORM_NAMES[findings.norm]} norm, eps {eps_names}; verified on saved 8-bit images"
    return facts | {"Threat model": threat, "Version": version}


def describe_subject(subject: AuditSubject, is_labeled: bool) -> dict[str, str]:
    """Return the model, the data and the software version, by title."""
    _, height, width = subject.shape
    images = f"{subject.image_count:,} {'labeled' if is_labeled else 'unlabeled'} images of {width}x{height} pixels"
    return {
        "Model": f"{subject.model} with {subject.defense}" if subject.defense else subject.model,
        "Weights digest": subject.weights_digest or "None: the model exposes no weights",
        "Data": f"{subject.data}: {images}" if subject.data else images,
        "Data digest": subject.data_digest,
        "Version": f"advtransfer {', '.join(subject.versions)}",
    }


def describe_clean_accuracy(findings: Findings) -> str:
    if not findings.labelled:
        return f"The {findings.clean.images:,} images have no labels, so the clean predictions count as correct."
    return f"Clean accuracy: {format_accuracy(findings.clean)} on {findings.clean.images:,} images."


def describe_transfer(findings: Findings) -> list[str]:
    """Return sentences on the surrogates, their linear probes, and transfer that was no better than noise."""
    sentences = [f"Surrogates: {', '.join(findings.surrogates)}."]
    # Only a transfer attack that stops early queries the model.
    if any(cost.role == TRANSFER_ROLE and cost.queries > 0 for cost in findings.costs):
        sentences[0] += " Transfer may stop early on an image; --budget runs it in full."
    if findings.heads_fitted_on:
        probes = (
            "Surrogates with other classes predict these with a linear probe, fitted on "
            f"{findings.heads_fitted_on} of the images."
        )
        if findings.probe_accuracies:
            accuracies = ", ".join(f"{accuracy:.0%} for {name}" for name, accuracy in findings.probe_accuracies.items())
            probes += f" Leave-one-out accuracy of the probes: {accuracies}."
        sentences.append(f"{probes} A surrogate trained on similar data can transfer much better: see --surrogate.")
    # Otherwise a diagnostic reports it.
    if not findings.diagnostics and all(result.transfer.right >= result.noise.right for result in findings.levels):
        sentences.append("Transfer did no better than noise, so it says little about the model.")
    return sentences


def describe_diagnostic_status(diagnostic: Diagnostic) -> str:
    if not diagnostic.resolved:
        return "unresolved"
    if diagnostic.name == UNINFORMATIVE_TRANSFER:
        return "detected; the worst case does not depend on transfer"
    return "detected and remedied" if diagnostic.remedy else "detected"


def split_diagnostics(findings: Findings) -> tuple[list[Diagnostic], list[Diagnostic]]:
    """Return the detected or unresolved diagnostics, the unresolved ones first, and the others."""
    detected = [diagnostic for diagnostic in findings.diagnostics if diagnostic.detected or not diagnostic.resolved]
    others = [diagnostic for diagnostic in findings.diagnostics if diagnostic not in detected]
    return sorted(detected, key=lambda diagnostic: diagnostic.resolved), others


def list_audit_warnings(findings: Findings) -> list[str]:
    """Return a sentence for each failure of the white-box attack that no diagnostic reports."""
    warnings = []
    if findings.masked_gradients and not findings.diagnostics:
        counts = "; ".join(
            f"{min(result.transfer.right, result.noise.right)} against {result.white_box.right} correct images at "
            f"{format_eps(result.eps, findings.norm)}"
            for result in findings.levels
            if result.white_box and result.eps in findings.masked_gradients
        )
        warnings.append(
            f"Transfer or noise lowered the accuracy more than the white-box attack did ({counts}). Unless the gap is "
            "one or two images, this indicates gradient masking, and the white-box robust accuracy is overestimated."
        )
    if findings.no_white_box:
        warnings.append(f"No white-box attack ran: {findings.no_white_box}")
    return warnings


def describe_cost(findings: Findings) -> str:
    total_seconds = sum(cost.seconds for cost in findings.costs)
    transfer_seconds = sum(cost.seconds for cost in findings.costs if cost.role == TRANSFER_ROLE)
    share = f", of which transfer took {transfer_seconds / total_seconds:.0%}" if total_seconds else ""
    return f"The attacks took {total_seconds:,.1f} s{share}. Passes and queries are per image, summed over all eps."


def format_accuracy(accuracy: Accuracy) -> str:
    return f"{accuracy.accuracy:.1%} ({100 * accuracy.low:.0f} to {100 * accuracy.high:.0f})"


def format_threshold(threshold: float) -> str:
    return f"{100 * threshold:g}%"


def _name_gate(findings: Findings) -> str:
    return "robust accuracy under transfer" if findings.gate == "transfer" else "worst-case robust accuracy"


def _describe_threshold(findings: Findings, result: EpsResult) -> str:
    """Compare the gated accuracy of `result` with its threshold."""
    accuracy, qualifier = result.transfer if findings.gate == "transfer" else result.worst_case, ""
    if findings.gate != "transfer" and result.repeated_draws and result.repeated_draws.low < accuracy.low:
        accuracy, qualifier = result.repeated_draws, " over repeated draws"
    sentence = f"At {format_eps(result.eps, findings.norm)}, it is {accuracy.accuracy:.1%}{qualifier}"
    if result.fail_under is None:
        return f"{sentence}, and there is no threshold."
    threshold = format_threshold(result.fail_under)
    if result.meets_threshold:
        return f"{sentence}, and the lower bound of its 95% interval, {accuracy.low:.1%}, is at least {threshold}."
    if accuracy.accuracy < result.fail_under:
        sentence += f", below {threshold}."
    else:
        sentence += f". Only the 95% interval misses {threshold}, with the lower bound {accuracy.low:.1%}."
    if accuracy.images < (min_count := compute_min_image_count(result.fail_under)):
        return f"{sentence} No model can pass on {accuracy.images:,} images: {threshold} takes at least {min_count:,}."
    return f"{sentence} More images narrow the interval." if accuracy.accuracy > result.fail_under else sentence
