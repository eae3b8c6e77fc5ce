"""Builds an `Attack` from a spec: a registered name, a reference to a user's file, or a callable."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.methods import Function
from advtransfer.attacks.recipes import Recipe, find_recipe, list_recipes
from advtransfer.attacks.recipes.recipe import SCHEDULE_SETTINGS
from advtransfer.attacks.shared_settings import ATTACK_FIELD_SETTINGS, SHARED_SETTINGS, apply_shared_settings
from advtransfer.attacks.threats import Threat
from advtransfer.core.errors import InputError, make_unknown_name_error
from advtransfer.core.settings import check_known_keys, parse_yaml_scalar
from advtransfer.core.sizes import parse_size
from advtransfer.core.specs import parse_spec
from advtransfer.core.user_code import is_reference, load_reference

# An attack function starts with (model, images, labels).
_FUNCTION_INPUT_COUNT = 3


def attack(
    name: str | Callable[..., Any] = "auto", eps: float | str | None = None, norm: str = "linf", **settings: Any
) -> Attack:
    """Build an attack.

    Args:
        name: A name from `advtransfer list attacks`, optionally with settings, such as "vr-igsm:samples=10". It can
            also be an `Attack`, a function that returns one, a `function(model, images, labels, eps)`, or a
            reference "file.py:name" to any of those.
        eps: The perturbation bound on the [0, 1] pixel scale, as a number or a string such as "8/255". It defaults
            to 16/255 under L-inf, and is required under L2.
        norm: "linf" or "l2".
        **settings: The attack's own settings, or the shared ones: steps, step_size, views, edits, estimator,
            updates, loss, weights, fusion and precision.

    Returns:
        An `Attack`. Calling it as `attack(model, images, labels)` with (N, C, H, W) images in [0, 1] returns
        adversarial images of the same shape.

    Raises:
        InputError: If the name or a setting is unknown, or a value or a combination of parts is invalid.
    """
    threat = Threat.from_config({"part": norm} if eps is None else {"part": norm, "eps": eps})
    return build_attack(name, threat, settings)


def build_attack(spec: str | Callable[..., Any], threat: Threat, extra_settings: Mapping[str, Any]) -> Attack:
    """Build the attack `spec` under `threat`. Its label is `spec` followed by the scalar `extra_settings`."""
    name, spec_settings = parse_spec(spec) if isinstance(spec, str) else (_get_callable_name(spec), {})
    for key in spec_settings:
        if key in extra_settings:
            raise InputError(f"{key} is set twice for attack '{name}': in the spec and as an argument. Remove one.")
        if key in ("eps", "norm"):
            raise InputError(f"{key} cannot be set in the spec of attack '{name}'. Pass it separately, as --{key}.")
    source = spec if callable(spec) else _resolve_name(name)
    try:
        built_attack = _build_from_source(source, name, spec_settings | dict(extra_settings), threat)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    label = spec if isinstance(spec, str) else name
    scalar_settings = [
        f"{key}={value}" for key, value in extra_settings.items() if isinstance(value, str | int | float)
    ]
    if scalar_settings:
        label += ("," if spec_settings else ":") + ",".join(scalar_settings)
    return built_attack.replace(name=label)


def list_attacks() -> dict[str, str]:
    """Return a one-line description of each built-in attack and alias, by name. The default attack is first."""
    recipes = list_recipes()
    descriptions = {recipe.name: recipe.description for recipe in recipes}
    return descriptions | {alias: f"Alias of {recipe.name}." for recipe in recipes for alias in recipe.aliases}


def _get_callable_name(source: Callable[..., Any]) -> str:
    return source.name if isinstance(source, Attack) else getattr(source, "__name__", type(source).__name__)


def _resolve_name(name: str) -> Recipe | Callable[..., Any]:
    """Return the built-in recipe `name`, or the user's callable if `name` is "file.py:name"."""
    if is_reference(name):
        source: object = load_reference(name)
        if not callable(source):
            raise InputError(f"{name} must be an Attack or a function, got {type(source).__name__}.")
        return source
    recipe = find_recipe(name)
    if recipe is None:
        raise make_unknown_name_error("attack", name, list_attacks())
    return recipe


def _build_from_source(
    source: Recipe | Callable[..., Any], name: str, settings: dict[str, Any], threat: Threat
) -> Attack:
    if isinstance(source, Recipe):
        return _build_from_recipe(source, settings, threat)
    if isinstance(source, Attack):
        return _build_from_recipe(Recipe(name, lambda: source), settings, threat)
    # A user's callable is not registered, so its signature determines its kind.
    parameters = inspect.signature(source).parameters
    settings = {key: _parse_user_setting(value) if key in parameters else value for key, value in settings.items()}
    if _count_required_arguments(source) >= _FUNCTION_INPUT_COUNT:
        return _build_from_function(source, list(parameters)[_FUNCTION_INPUT_COUNT:], settings, threat)
    recipe = Recipe(
        name,
        source,
        default_base=_get_default_base(parameters["base"], settings) if "base" in parameters else None,
        schedule_settings=("step_size",) if "tasks" in parameters else None,
    )
    return _build_from_recipe(recipe, settings, threat)


def _get_default_base(parameter: inspect.Parameter, settings: Mapping[str, Any]) -> str | Callable[..., Any] | None:
    """Return the attack that a user's recipe wraps by default, or None to leave its parameter `base` as it is."""
    if parameter.default is parameter.empty:
        return "ti-dim"
    default: object = settings.get("base") if parameter.default is None else parameter.default
    return default if isinstance(default, str) or callable(default) else None


def _count_required_arguments(function: Callable[..., Any]) -> int:
    return sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in inspect.signature(function).parameters.values()
    )


def _build_from_recipe(recipe: Recipe, settings: Mapping[str, Any], threat: Threat) -> Attack:
    setting_names = recipe.setting_names
    valid_keys = [*setting_names, *SHARED_SETTINGS]
    arguments, shared_settings, base_settings = {}, {}, {}
    for key, value in settings.items():
        if key in setting_names:
            arguments[key] = value
        elif recipe.is_wrapper and key not in (*SHARED_SETTINGS, *SCHEDULE_SETTINGS):
            base_settings[key] = value
        else:
            shared_settings[key] = value
    if recipe.is_wrapper:
        base_spec = arguments.get("base", recipe.default_base)
        if "base" not in arguments and isinstance(base_spec, str):
            base_name, default_settings = parse_spec(base_spec)
            if default_settings.keys() & base_settings.keys():
                base_spec, base_settings = base_name, default_settings | base_settings
        arguments["base"] = _build_base(base_spec, base_settings, threat, valid_keys)

    built_attack = recipe.build(**arguments)
    if not isinstance(built_attack, Attack):
        raise InputError(
            f"A recipe must return an Attack, got {type(built_attack).__name__}. "
            "A function that returns adversarial images must take (model, images, labels, eps)."
        )
    schedule_settings = recipe.schedule_settings
    if schedule_settings is None:  # with more steps, a single-step attack would be a different attack
        schedule_settings = SCHEDULE_SETTINGS if built_attack.steps > 1 else ()
    check_known_keys(shared_settings, [*valid_keys, *schedule_settings], recipe.name)
    return apply_shared_settings(built_attack.replace(threat=threat), shared_settings)


def _build_base(spec: Any, base_settings: dict[str, Any], threat: Threat, wrapper_keys: list[str]) -> Attack:
    """Build a wrapper's base attack. An error for an unknown key in `base_settings` also suggests `wrapper_keys`."""
    if isinstance(spec, str):
        name, spec_settings = parse_spec(spec)
        for key in ATTACK_FIELD_SETTINGS:
            if key in spec_settings:
                raise InputError(
                    f"{key} in base='{spec}' would be unused. Set it on the wrapper; MGAA's step count is tasks."
                )
        source = _resolve_name(name)
        if not isinstance(source, Attack):
            function = source.build if isinstance(source, Recipe) else source
            check_known_keys(base_settings, [*wrapper_keys, *inspect.signature(function).parameters], name)
    return build_attack(spec, threat, base_settings)


def _build_from_function(
    function: Callable[..., Any], setting_names: list[str], settings: dict[str, Any], threat: Threat
) -> Attack:
    check_known_keys(settings, [*setting_names, "precision"], "function")
    if "eps" not in setting_names:
        raise InputError("An attack function must take (model, images, labels, eps), but has no parameter 'eps'.")
    precision = settings.pop("precision", "auto")
    return Attack(threat=threat, method=Function(function=function, settings=settings), steps=1, precision=precision)


def _parse_user_setting(value: Any) -> Any:
    """Convert a string that is a YAML scalar or a size such as "2/255". A user's parameter has no schema to do so."""
    if not isinstance(value, str):
        return value
    parsed = parse_yaml_scalar(value)
    try:
        return parse_size(parsed) if isinstance(parsed, str) else parsed
    except InputError:
        return value
