"""Attacks that change the update rule: momentum, and filters on the gradient or the step."""

from collections.abc import Sequence
from typing import Any

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.estimators import LookAhead
from advtransfer.attacks.methods import Ascent
from advtransfer.attacks.recipes.recipe import register_attack
from advtransfer.attacks.updates import Blur, Momentum, Normalize, Overflow, Steepest, Update


def build_momentum_attack(
    decay: float, *, gradient_updates: Sequence[Update] = (), step_updates: Sequence[Update] = (), **parts: Any
) -> Attack:
    """Build MI-FGSM with additional parts.

    Args:
        decay: The momentum decay.
        gradient_updates: Updates that run before the normalization and the momentum.
        step_updates: Updates that run after the sign.
        parts: Other settings of `Ascent`.
    """
    update = (*gradient_updates, Normalize(), Momentum(decay=decay), Steepest(), *step_updates)
    return Attack(method=Ascent(update=update, **parts))


@register_attack(
    "mi-fgsm", description="I-FGSM with momentum (Dong et al., 2018, arXiv:1710.06081).", aliases=("mim", "m-igsm")
)
def build_mi_fgsm(decay: float = 1.0) -> Attack:
    return build_momentum_attack(decay)


@register_attack("ni-fgsm", description="I-FGSM with Nesterov momentum (Lin et al., 2020, arXiv:1908.06281).")
def build_ni_fgsm(decay: float = 1.0) -> Attack:
    return build_momentum_attack(decay, estimator=LookAhead(decay=decay))


@register_attack("tim", description="MI-FGSM with a blurred gradient (Dong et al., 2019, arXiv:1904.02884).")
def build_tim(decay: float = 1.0, kernel_size: int = 15) -> Attack:
    return build_momentum_attack(decay, gradient_updates=[Blur(kernel_size=kernel_size)])


@register_attack(
    "pi-fgsm", description="Large steps whose excess goes to neighboring pixels (Gao et al., 2020, arXiv:2007.06765)."
)
def build_pi_fgsm(kernel_size: int = 3) -> Attack:
    return Attack(method=Ascent(update=(Steepest(), Overflow(kernel_size=kernel_size))), step_size="eps")
