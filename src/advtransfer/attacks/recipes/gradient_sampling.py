"""Attacks that sample the gradient in a neighborhood of the image."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.estimators import (
    AlongGradient,
    ConditionalSampling,
    LookAhead,
    Relevance,
    TwoPoint,
    VarianceTuning,
)
from advtransfer.attacks.recipes.baselines import build_fgsm
from advtransfer.attacks.recipes.momentum import build_momentum_attack
from advtransfer.attacks.recipes.recipe import register_attack
from advtransfer.attacks.updates import Damping
from advtransfer.attacks.views import GaussianNoise


@register_attack(
    "vr-fgsm",
    description="FGSM on the gradient averaged over Gaussian noise (Wu et al., 2018, arXiv:1802.09707).",
    schedule_settings=(),
)
def build_vr_fgsm(samples: int = 20, sigma: float = 15 / 255) -> Attack:
    return build_fgsm().with_views(GaussianNoise(samples=samples, sigma=sigma))


@register_attack(
    "vr-igsm", description="I-FGSM on the gradient averaged over Gaussian noise (Wu et al., 2018, arXiv:1802.09707)."
)
def build_vr_igsm(samples: int = 20, sigma: float = 15 / 255) -> Attack:
    return build_vr_fgsm(samples, sigma).replace(steps=5, step_size="eps/3")


@register_attack("m-vr-igsm", description="vr-IGSM with momentum (Wu et al., 2018, arXiv:1802.09707).")
def build_m_vr_igsm(decay: float = 1.0, samples: int = 20, sigma: float = 15 / 255) -> Attack:
    view = GaussianNoise(samples=samples, sigma=sigma)
    return build_momentum_attack(decay, views=view).replace(steps=5, step_size="eps/3")


@register_attack("vmi-fgsm", description="MI-FGSM with variance tuning (Wang and He, 2021, arXiv:2103.15571).")
def build_vmi_fgsm(decay: float = 1.0, samples: int = 20, radius: float = 1.5) -> Attack:
    return build_momentum_attack(decay, estimator=VarianceTuning(samples=samples, radius=radius))


@register_attack("vni-fgsm", description="NI-FGSM with variance tuning (Wang and He, 2021, arXiv:2103.15571).")
def build_vni_fgsm(decay: float = 1.0, samples: int = 20, radius: float = 1.5) -> Attack:
    estimator = VarianceTuning(samples=samples, radius=radius, centre=LookAhead(decay=decay))
    return build_momentum_attack(decay, estimator=estimator)


@register_attack(
    "emi-fgsm", description="MI-FGSM averaged along the previous gradient (Wang et al., 2021, arXiv:2103.10609)."
)
def build_emi_fgsm(decay: float = 1.0, samples: int = 11, radius: float = 7.0) -> Attack:
    return build_momentum_attack(decay, estimator=AlongGradient(samples=samples, radius=radius))


@register_attack(
    "gra", description="Gradient relevance weighting, and step decay at sign changes (Zhu et al., ICCV 2023)."
)
def build_gra(decay: float = 1.0, samples: int = 20, radius: float = 3.5, damping: float = 0.94) -> Attack:
    estimator = Relevance(samples=samples, radius=radius)
    return build_momentum_attack(decay, step_updates=[Damping(factor=damping)], estimator=estimator)


@register_attack("pgn", description="A gradient norm penalty for flat maxima (Ge et al., 2023, arXiv:2306.05225).")
def build_pgn(decay: float = 1.0, samples: int = 20, radius: float = 3.0, mix: float = 0.5) -> Attack:
    return build_momentum_attack(decay, estimator=TwoPoint(samples=samples, radius=radius, mix=mix))


@register_attack(
    "mef", description="Maximizes the worst-case loss in a neighborhood (Qiu et al., 2024, arXiv:2405.16181)."
)
def build_mef(
    decay: float = 0.5, samples: int = 20, radius: float = 2.0, reach: float = 0.15, inner_decay: float = 0.9
) -> Attack:
    estimator = ConditionalSampling(samples=samples, radius=radius, reach=reach, decay=inner_decay)
    return build_momentum_attack(decay, estimator=estimator).replace(steps=20, step_size="eps/10")
