"""The attacks of AutoAttack that adapt to each image: APGD and Square Attack."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.losses import Dlr
from advtransfer.attacks.methods import Apgd, Ascent, Square
from advtransfer.attacks.recipes.recipe import register_attack

_CITATION = "(Croce and Hein, 2020, arXiv:2003.01690)"


@register_attack("apgd", description=f"PGD with an adaptive step size per image {_CITATION}.", aliases=("apgd-ce",))
def build_apgd(stop_early: bool = False) -> Attack:
    return _build_attack(Apgd(stop_early=stop_early))


@register_attack("apgd-dlr", description=f"APGD on the difference of logits ratio {_CITATION}.")
def build_apgd_dlr(stop_early: bool = False) -> Attack:
    return _build_attack(Apgd(ascent=Ascent(loss=Dlr()), stop_early=stop_early))


@register_attack("apgd-t", description=f"APGD toward each of the most likely wrong classes in turn {_CITATION}.")
def build_targeted_apgd(rivals: int = 9, stop_early: bool = False) -> Attack:
    return _build_attack(Apgd(ascent=Ascent(loss=Dlr()), rivals=rivals, stop_early=stop_early))


@register_attack(
    "square",
    description="Random search on the scores, with no gradient (Andriushchenko et al., 2020, arXiv:1912.00049).",
    schedule_settings=(),
)
def build_square(queries: int = 5000, initial_area: float = 0.8) -> Attack:
    return Attack(method=Square(initial_area=initial_area), steps=queries)


def _build_attack(method: Apgd) -> Attack:
    return Attack(method=method, steps=100, step_size="eps/0.5", random_start=True)
