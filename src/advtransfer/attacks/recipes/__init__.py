"""The built-in attacks, grouped by technique. Each is a short function with its paper's default settings."""

# Importing a module registers its recipes.
from advtransfer.attacks.recipes import (  # noqa: F401
    auto,
    baselines,
    feature_level,
    gradient_sampling,
    input_transforms,
    model_ensembles,
    momentum,
    surrogate_edits,
    targeted,
    white_box,
)
from advtransfer.attacks.recipes.recipe import Recipe, find_recipe, list_recipes, register_attack

__all__ = ["Recipe", "find_recipe", "list_recipes", "register_attack"]
