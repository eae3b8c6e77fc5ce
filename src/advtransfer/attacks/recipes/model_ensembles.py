"""Attacks that wrap a base attack and run it on several surrogates."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.methods import CommonWeakness, MetaGradient, ReducedVariance
from advtransfer.attacks.recipes.recipe import register_attack

# MGAA's step count is its setting `tasks`.
_MGAA_SCHEDULE_SETTINGS = ("step_size",)
# The MGAA paper blurs with a smaller kernel than TI-DIM's authors.
_MGAA_BASE = "ti-dim(kernel_size=7)"


@register_attack(
    "mgaa",
    description="Meta Gradient Adversarial Attack over any base attack (Yuan et al., 2021, arXiv:2108.04204).",
    default_base=_MGAA_BASE,
    schedule_settings=_MGAA_SCHEDULE_SETTINGS,
)
def build_mgaa(
    base: Attack,
    tasks: int = 40,
    inner_steps: int = 5,
    train_models: int | None = None,
    inner_step_size: float | str | None = None,
) -> Attack:
    method = MetaGradient(
        base=base.method, inner_steps=inner_steps, train_models=train_models, inner_step_size=inner_step_size
    )
    return Attack(method=method, steps=tasks, random_start=base.random_start)


@register_attack(
    "mgaa-no-meta-train",
    description="MGAA ablation: one random surrogate per step (Yuan et al., 2021, arXiv:2108.04204).",
    default_base=_MGAA_BASE,
    schedule_settings=_MGAA_SCHEDULE_SETTINGS,
)
def build_mgaa_no_meta_train(base: Attack, tasks: int = 40) -> Attack:
    return build_mgaa(base, tasks, inner_steps=0)


@register_attack(
    "mgaa-no-meta-test",
    description="MGAA ablation: one step on all surrogates per task (Yuan et al., 2021, arXiv:2108.04204).",
    default_base=_MGAA_BASE,
    schedule_settings=_MGAA_SCHEDULE_SETTINGS,
)
def build_mgaa_no_meta_test(base: Attack, tasks: int = 40) -> Attack:
    return base.replace(steps=tasks, step_size=None)


@register_attack(
    "svre",
    description="Stochastic variance reduction over an ensemble (Xiong et al., 2022, arXiv:2111.10752).",
    default_base="mi-fgsm",
    schedule_settings=None,
)
def build_svre(base: Attack, rounds: int = 4, inner_decay: float = 1.0) -> Attack:
    return base.replace(method=ReducedVariance(base=base.method, rounds=rounds, inner_decay=inner_decay))


@register_attack(
    "cwa",
    description="Common Weakness Attack on an ensemble (Chen et al., 2024, arXiv:2303.09105).",
    default_base="mi-fgsm",
    schedule_settings=None,
)
def build_cwa(base: Attack, back_step: str = "eps/15", inner_step: float = 250, inner_decay: float = 1.0) -> Attack:
    method = CommonWeakness(base=base.method, back_step=back_step, inner_step=inner_step, inner_decay=inner_decay)
    return base.replace(method=method, step_size="eps/5")
