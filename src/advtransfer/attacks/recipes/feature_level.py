"""Attacks on the features of an intermediate layer."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.losses import FeatureImportance, FeatureShift, FittedImportance
from advtransfer.attacks.methods import Ascent
from advtransfer.attacks.recipes.momentum import build_momentum_attack
from advtransfer.attacks.recipes.recipe import register_attack


@register_attack(
    "fia", description="Suppresses features by importance under pixel dropout (Wang et al., 2021, arXiv:2107.14185)."
)
def build_fia(decay: float = 1.0, layer: str | None = None, samples: int = 30, probability: float = 0.3) -> Attack:
    return build_momentum_attack(decay, loss=FeatureImportance(layer=layer, samples=samples, probability=probability))


@register_attack("ila", description="Amplifies the feature shift of I-FGSM (Huang et al., 2019, arXiv:1907.10823).")
def build_ila(layer: str | None = None, guide_steps: int = 10) -> Attack:
    return Attack(method=Ascent(loss=FeatureShift(layer=layer, guide_steps=guide_steps)))


@register_attack(
    "bfa", description="Suppresses features by importance on adversarial images (Wang et al., Neurocomputing 2024)."
)
def build_bfa(decay: float = 1.0, layer: str | None = None, samples: int = 30, distance: float = 28) -> Attack:
    return build_momentum_attack(decay, loss=FittedImportance(layer=layer, samples=samples, distance=distance))
