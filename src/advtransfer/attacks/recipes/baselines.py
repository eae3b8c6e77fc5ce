"""Random noise and plain gradient attacks."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.estimators import RandomSigns
from advtransfer.attacks.methods import Ascent
from advtransfer.attacks.recipes.recipe import register_attack


@register_attack("noise", description="The control: random signs at the full perturbation bound.", schedule_settings=())
def build_noise() -> Attack:
    return Attack(method=Ascent(estimator=RandomSigns()), steps=1)


@register_attack(
    "fgsm",
    description="One step along the gradient's sign (Goodfellow et al., 2015, arXiv:1412.6572).",
    schedule_settings=(),
)
def build_fgsm() -> Attack:
    return Attack(steps=1)


@register_attack(
    "i-fgsm", description="Iterative FGSM (Kurakin et al., 2017, arXiv:1607.02533).", aliases=("bim", "igsm")
)
def build_i_fgsm() -> Attack:
    return Attack()


@register_attack("pgd", description="Steps of eps/4 from a random start (Madry et al., 2018, arXiv:1706.06083).")
def build_pgd() -> Attack:
    return Attack(step_size="eps/4", random_start=True)
