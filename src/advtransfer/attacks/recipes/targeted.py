"""Attacks that are designed for targeted transfer."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.edits import FeatureMix
from advtransfer.attacks.losses import Logit
from advtransfer.attacks.methods import Ascent
from advtransfer.attacks.recipes.recipe import register_attack
from advtransfer.attacks.updates import Blur, Momentum, Normalize, Steepest
from advtransfer.attacks.views import ResizePad
from advtransfer.core.settings import Settings


class _LogitSettings(Settings):
    """Converts and validates the settings of `build_logit` that belong to no part."""

    normalize: bool


@register_attack("logit", description="300 steps of TI-DIM on the logit loss (Zhao et al., 2021, arXiv:2012.11207).")
def build_logit(
    decay: float = 1.0, probability: float = 0.7, rate: float = 1.1, kernel_size: int = 5, normalize: bool = False
) -> Attack:
    normalization = (Normalize(),) if _LogitSettings(normalize=normalize).normalize else ()
    update = (Blur(kernel_size=kernel_size), *normalization, Momentum(decay=decay), Steepest())
    view = ResizePad(probability=probability, rate=rate)
    return Attack(method=Ascent(views=(view,), loss=Logit(), update=update), steps=300, step_size="eps/8")


@register_attack("cfm", description="The logit attack with clean feature mixup (Byun et al., 2023, arXiv:2305.14846).")
def build_cfm(decay: float = 1.0, probability: float = 0.1, ratio: float = 0.75) -> Attack:
    attack = build_logit(decay, probability=1, rate=340 / 299, normalize=True)
    return attack.replace(method=attack.method.replace(edits=FeatureMix(probability=probability, ratio=ratio)))
