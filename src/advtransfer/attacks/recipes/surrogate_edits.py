"""Attacks that modify the surrogate's forward or backward pass."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.edits import Erosion, LinearBackward, SkipAttention, SkipGradient, SmoothBackward, TrimTokens
from advtransfer.attacks.recipes.momentum import build_momentum_attack
from advtransfer.attacks.recipes.recipe import register_attack
from advtransfer.attacks.views import PatchOut


@register_attack(
    "sgm", description="Scales down the gradient of residual branches (Wu et al., 2020, arXiv:2002.05990)."
)
def build_sgm(decay: float = 1.0, gamma: float = 0.2) -> Attack:
    return build_momentum_attack(decay, edits=SkipGradient(gamma=gamma))


@register_attack("linbp", description="Linear backpropagation through late ReLUs (Guo et al., 2020, arXiv:2012.03528).")
def build_linbp(decay: float = 1.0, start: str | None = None) -> Attack:
    return build_momentum_attack(decay, edits=LinearBackward(start=start))


@register_attack(
    "bpa", description="Smooth derivatives for ReLU and max pooling (Wang et al., 2023, arXiv:2306.12685)."
)
def build_bpa(decay: float = 1.0, start: str | None = None, temperature: float = 10) -> Attack:
    return build_momentum_attack(decay, edits=SmoothBackward(start=start, temperature=temperature))


@register_attack("ghost", description="A randomly perturbed surrogate per step (Li et al., 2020, arXiv:1812.03413).")
def build_ghost(decay: float = 1.0, spread: float = 0.22, dropout: float = 0.012) -> Attack:
    return build_momentum_attack(decay, edits=Erosion(spread=spread, dropout=dropout))


@register_attack(
    "pna", description="For ViTs: no gradient through attention, and PatchOut (Wei et al., 2022, arXiv:2109.04176)."
)
def build_pna(decay: float = 1.0, patches: int = 130) -> Attack:
    return build_momentum_attack(decay, views=PatchOut(patches=patches), edits=SkipAttention())


@register_attack("tgr", description="For ViTs: token gradient regularization (Zhang et al., 2023, arXiv:2303.15754).")
def build_tgr(decay: float = 1.0, attention: float = 0.25, qkv: float = 0.75, mlp: float = 0.5) -> Attack:
    return build_momentum_attack(decay, edits=TrimTokens(attention=attention, qkv=qkv, mlp=mlp))
