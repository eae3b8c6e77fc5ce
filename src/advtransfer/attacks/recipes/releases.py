"""The recipes of earlier releases, so that a run directory continues with the definitions that it began with."""

from collections.abc import Callable, Mapping
from functools import partial

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.recipes.input_transforms import build_dim, build_sia, build_ssa, build_ti_dim
from advtransfer.attacks.recipes.momentum import build_tim
from advtransfer.attacks.recipes.targeted import build_logit

type RecipeFunctions = Mapping[str, Callable[..., Attack]]

# For each release, oldest first: its definition of each recipe that the next release changed.
_CHANGED_RECIPES: dict[str, RecipeFunctions] = {
    "0.4.0": {
        "dim": partial(build_dim, probability=0.7),
        "logit": partial(build_logit, normalize=True),
        "sia": partial(build_sia, all_transforms=False),
        "ssa": partial(build_ssa, straight_through=False),
        "ti-dim": partial(build_ti_dim, kernel_size=7),
        "tim": partial(build_tim, kernel_size=7),
    },
}


def list_earlier_recipes() -> dict[str, RecipeFunctions]:
    """Return for each earlier release, newest first, its definition of every recipe that has changed since."""
    recipes_by_release: dict[str, RecipeFunctions] = {}
    functions: RecipeFunctions = {}
    for release, changed_functions in reversed(_CHANGED_RECIPES.items()):
        functions = recipes_by_release[release] = {**functions, **changed_functions}
    return recipes_by_release
