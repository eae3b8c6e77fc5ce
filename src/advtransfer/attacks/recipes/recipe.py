"""Recipes, which are functions from settings to an `Attack`, and the registry of the built-in ones."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from advtransfer.attacks.attack import Attack

DEFAULT_ATTACK = "auto"
SCHEDULE_SETTINGS = ("steps", "step_size")


@dataclass(frozen=True)
class Recipe:
    """A function that builds an attack, with the metadata that `register_attack` documents."""

    name: str
    build: Callable[..., Attack]
    description: str = ""
    aliases: tuple[str, ...] = ()
    default_base: str | Callable[..., Any] | None = None
    schedule_settings: tuple[str, ...] | None = None

    @property
    def is_wrapper(self) -> bool:
        return self.default_base is not None

    @property
    def setting_names(self) -> list[str]:
        """The recipe's own settings, which are the parameters of `build`."""
        return list(inspect.signature(self.build).parameters)


# By name and by alias.
_recipes: dict[str, Recipe] = {}
_overrides: ContextVar[Mapping[str, Callable[..., Attack]]] = ContextVar("recipe_overrides")


def register_attack[**P](
    name: str,
    *,
    description: str,
    aliases: Sequence[str] = (),
    default_base: str | None = None,
    schedule_settings: tuple[str, ...] | None = SCHEDULE_SETTINGS,
) -> Callable[[Callable[P, Attack]], Callable[P, Attack]]:
    """Return a decorator that registers a built-in recipe.

    The function's parameters are the attack's own settings. Their values may be strings, which the parts convert
    and validate.

    Args:
        name: The name in specs and in stored results. It must never change.
        description: One line for `advtransfer list attacks` and the catalog, with the citation.
        aliases: Other names in specs.
        default_base: Declares a wrapper. The function receives an attack as `base`, which is built from this spec
            by default, and from the settings that the wrapper does not have. Those override the spec's own.
        schedule_settings: Which of "steps" and "step_size" a spec may set. None permits both if the attack that the
            function returns has several steps, and neither otherwise.

    Raises:
        ValueError: If `name` or an alias is already registered, or `default_base` does not match the parameters.
    """

    def register_recipe(build: Callable[P, Attack]) -> Callable[P, Attack]:
        recipe = Recipe(name, build, description, tuple(aliases), default_base, schedule_settings)
        for key in (name, *aliases):
            if key in _recipes:
                raise ValueError(f"The attack name '{key}' is already registered.")
        if recipe.is_wrapper != ("base" in recipe.setting_names):
            raise ValueError(f"Attack '{name}' must have both default_base and a parameter 'base', or neither.")
        _recipes.update(dict.fromkeys((name, *aliases), recipe))
        return build

    return register_recipe


def find_recipe(name: str) -> Recipe | None:
    """Return the built-in recipe with the name or alias `name`, ignoring case and treating _ as -."""
    recipe = _recipes.get(name.lower().replace("_", "-"))
    return recipe and replace(recipe, build=_overrides.get({}).get(recipe.name, recipe.build))


@contextmanager
def override_recipes(functions: Mapping[str, Callable[..., Attack]]) -> Iterator[None]:
    """Make `find_recipe` use `functions`, by recipe name, instead of the registered ones until the context exits."""
    token = _overrides.set(functions)
    try:
        yield
    finally:
        _overrides.reset(token)


def list_recipes() -> list[Recipe]:
    """Return the built-in recipes: the default attack first, then the others by name."""
    return sorted(set(_recipes.values()), key=lambda recipe: (recipe.name != DEFAULT_ATTACK, recipe.name))
