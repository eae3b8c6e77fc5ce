"""Attacks that average the gradient over transformations of the input."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.estimators import ConstrainedWarping
from advtransfer.attacks.recipes.momentum import build_momentum_attack, build_ni_fgsm, build_tim
from advtransfer.attacks.recipes.recipe import register_attack
from advtransfer.attacks.views import (
    Blend,
    BlockShuffle,
    BlockTransforms,
    OperatorChains,
    ResizeLadder,
    ResizePad,
    ScaleCopies,
    SpectrumJitter,
)


@register_attack(
    "dim", description="MI-FGSM on randomly resized and padded inputs (Xie et al., 2019, arXiv:1803.06978)."
)
def build_dim(decay: float = 1.0, probability: float = 0.5, rate: float = 1.1) -> Attack:
    return build_momentum_attack(decay, views=ResizePad(probability=probability, rate=rate))


@register_attack("ti-dim", description="DIM with a blurred gradient (Dong et al., 2019, arXiv:1904.02884).")
def build_ti_dim(decay: float = 1.0, probability: float = 0.7, rate: float = 1.1, kernel_size: int = 15) -> Attack:
    return build_tim(decay, kernel_size).with_views(ResizePad(probability=probability, rate=rate))


@register_attack("sim", description="MI-FGSM over intensity-scaled copies (Lin et al., 2020, arXiv:1908.06281).")
def build_sim(decay: float = 1.0, scales: int = 5) -> Attack:
    return build_momentum_attack(decay, views=ScaleCopies(scales=scales))


@register_attack("si-ni", description="NI-FGSM over intensity-scaled copies (Lin et al., 2020, arXiv:1908.06281).")
def build_si_ni(decay: float = 1.0, scales: int = 5) -> Attack:
    return build_ni_fgsm(decay).with_views(ScaleCopies(scales=scales))


@register_attack("admix", description="SIM with other images blended in (Wang et al., 2021, arXiv:2102.00436).")
def build_admix(decay: float = 1.0, partners: int = 3, weight: float = 0.2, scales: int = 5) -> Attack:
    return build_sim(decay, scales).with_views(Blend(samples=partners, weight=weight))


@register_attack(
    "dem", description="Logits fused over several resize rates, in steps of eps (Zou et al., 2020, arXiv:2112.06011)."
)
def build_dem(decay: float = 1.0, samples: int = 5, lowest: float = 1.14, highest: float = 1.66) -> Attack:
    view = ResizeLadder(samples=samples, lowest=lowest, highest=highest)
    return build_momentum_attack(decay, views=view).replace(step_size="eps")


@register_attack("ssa", description="MI-FGSM over randomly scaled DCT spectra (Long et al., 2022, arXiv:2207.05382).")
def build_ssa(decay: float = 1.0, samples: int = 20, rho: float = 0.5, straight_through: bool = True) -> Attack:
    view = SpectrumJitter(samples=samples, rho=rho, straight_through=straight_through)
    return build_momentum_attack(decay, views=view)


@register_attack("sia", description="MI-FGSM with a random transform per block (Wang et al., 2023, arXiv:2309.14700).")
def build_sia(decay: float = 1.0, samples: int = 20, blocks: int = 3, all_transforms: bool = True) -> Attack:
    view = BlockTransforms(samples=samples, blocks=blocks, all_transforms=all_transforms)
    return build_momentum_attack(decay, views=view)


@register_attack("bsr", description="MI-FGSM with block shuffle and rotation (Wang et al., 2024, arXiv:2308.10299).")
def build_bsr(decay: float = 1.0, samples: int = 20, blocks: int = 3, degrees: float = 24) -> Attack:
    return build_momentum_attack(decay, views=BlockShuffle(samples=samples, blocks=blocks, degrees=degrees))


@register_attack(
    "decowa", description="MI-FGSM over deformation-constrained warps (Lin et al., 2024, arXiv:2402.03951)."
)
def build_decowa(decay: float = 1.0, samples: int = 20, mesh: int = 3, reach: float = 1.0, rho: float = 0.01) -> Attack:
    return build_momentum_attack(decay, estimator=ConstrainedWarping(samples=samples, mesh=mesh, reach=reach, rho=rho))


@register_attack("ops", description="MI-FGSM over noisy neighbors and random operator chains (Guo et al., CVPR 2025).")
def build_ops(decay: float = 1.0, neighbors: int = 30, operators: int = 30, radius: float = 3.0) -> Attack:
    return build_momentum_attack(decay, views=OperatorChains(neighbors=neighbors, operators=operators, radius=radius))
