"""Deciding whether an attack can rely on a gradient."""

from dataclasses import dataclass, replace

from advtransfer.attacks import GaussianNoise, Threat
from advtransfer.audit.gradient_tests import GradientSource, GradientTester
from advtransfer.core.sizes import MAX_LEVEL

SMOOTHING_VIEW = GaussianNoise(sigma=1 / MAX_LEVEL, samples=8)
# A gradient is masked if an attack with it makes less than this fraction of the progress that another gradient allows.
MIN_PROGRESS_RATIO = 0.9

_MIN_AGREEMENT = 0.9
# In levels. Over so short a segment a network is nearly linear, and float32 still resolves the difference.
_INFINITESIMAL_RADIUS = 1 / 64


@dataclass(frozen=True)
class GradientQuality:
    is_reliable: bool
    # Whether it is the derivative of the forward pass, and not that of an approximation.
    is_exact: bool
    evidence: str
    # Set if averaging over noisy copies makes an unreliable gradient stronger.
    smoothed_source: GradientSource | None = None


def assess_gradient(tester: GradientTester, source: GradientSource, threats: list[Threat]) -> GradientQuality:
    """Compare the gradient of `source` with finite differences over one level, and explain a disagreement.

    Two causes are harmless: a fine quantization that a wider difference looks past, and the roughness of a deep
    network, where the gradient is exact and smoothing it gains nothing.
    """
    agreement = tester.measure_agreement(source, radius=1, block_size=1)
    evidence = f"The gradient and finite differences over one level have a cosine of {agreement:.2f}"
    if agreement >= _MIN_AGREEMENT:
        return GradientQuality(True, True, f"{evidence}.")
    is_exact = tester.measure_agreement(source, _INFINITESIMAL_RADIUS, block_size=1) >= _MIN_AGREEMENT
    if not is_exact:
        wide_agreement = tester.measure_agreement(source, radius=8, block_size=2)
        evidence += f", and over 8 levels {wide_agreement:.2f}"
        if wide_agreement >= _MIN_AGREEMENT:
            return GradientQuality(True, False, f"{evidence}.")
    smoothed_source = replace(source, views=(SMOOTHING_VIEW, *(view.with_view_count(1) for view in source.views)))
    progress = tester.measure_progress(source, threats)
    # Progress is at most 1, so smoothing could not gain enough on an attack that is nearly there.
    smoothed_progress = tester.measure_progress(smoothed_source, threats) if progress < MIN_PROGRESS_RATIO else progress
    if is_exact and progress >= MIN_PROGRESS_RATIO * smoothed_progress:
        return GradientQuality(True, True, f"{evidence}, but the gradient is exact and needs no smoothing.")
    evidence += f", where {_MIN_AGREEMENT} is required: the gradient may be masked."
    return GradientQuality(False, is_exact, evidence, smoothed_source if smoothed_progress > progress else None)
