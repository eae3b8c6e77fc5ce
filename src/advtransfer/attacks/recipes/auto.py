"""The default attack. Its settings come from the search in benchmarks/search; docs/auto.md gives the reasons."""

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.edits import Edit, FeatureMix, SkipGradient
from advtransfer.attacks.losses import CrossEntropy, Logit, Loss
from advtransfer.attacks.methods import Ascent, RoundRobin
from advtransfer.attacks.recipes.recipe import register_attack
from advtransfer.attacks.updates import Momentum, Normalize, Steepest
from advtransfer.attacks.views import Warp


@register_attack("auto", description="The default: one pass per step, with a random warp and round-robin surrogates.")
def build_auto() -> Attack:
    skip_gradient = SkipGradient(gamma=0.6, where_possible=True)
    # Flips and larger shifts raise the success rate slightly on CIFAR-10, but make the attack fail on digits.
    small_image_warp = Warp(smallest=0.9, degrees=0, flip=False, shift=0.03, fill="black", antialias=False)
    method = RoundRobin(
        usual=_build_ascent(Warp(), (skip_gradient,), CrossEntropy()),
        targeted=_build_ascent(Warp(), (skip_gradient, FeatureMix(where_possible=True)), Logit()),
        small=_build_ascent(small_image_warp, (), CrossEntropy()),
        small_targeted=_build_ascent(small_image_warp, (skip_gradient,), Logit()),
    )
    return Attack(method=method, steps=100, step_size="eps/5")


def _build_ascent(view: Warp, edits: tuple[Edit, ...], loss: Loss) -> Ascent:
    return Ascent(views=(view,), edits=edits, loss=loss, update=(Normalize(), Momentum(), Steepest()))
