"""Continuing a run directory's attack after the definition of a built-in recipe has changed.

An attack's label is built twice, with the current recipes and with those of an earlier release. Only the differences
between those two configs are reverted, so a changed setting or user part still conflicts with the stored set.
"""

from typing import Any

from advtransfer.attacks import Attack, Threat
from advtransfer.attacks.pass_budget import fit_to_pass_budget
from advtransfer.attacks.recipes.recipe import override_recipes
from advtransfer.attacks.recipes.releases import RecipeFunctions, list_earlier_recipes
from advtransfer.attacks.registry import build_attack
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part, is_builtin
from advtransfer.core.specs import parse_spec
from advtransfer.storage.manifest import ExampleSet, RunManifest
from advtransfer.study.resolution.resolve import AttackConfig

_MISSING = object()


def restore_stored_recipe(manifest: RunManifest, config: AttackConfig, model_count: int) -> Attack:
    """Return the attack of `config` with the recipe definitions of the sets that `manifest` holds under its label.

    This also applies to a new seed, eps, surrogate or pass budget, so that one label has one meaning per run
    directory. If the definitions are those of an earlier release, a note is added to `manifest`.
    """
    attack = config.attack
    stored = next((item for item in manifest.sets.values() if item.attack == attack.name and item.config), None)
    if stored is None:
        return attack
    for release, functions in list_earlier_recipes().items():
        if _was_built_with(stored, functions):
            current, earlier = (
                _build_label_config(attack.name, attack.threat, config.pass_budget, model_count, overrides)
                for overrides in ({}, functions)
            )
            if current is None or earlier is None:  # the pass budget is too small for one of them
                continue
            note = f"{attack.name} runs as release {release} defined it, like the examples that this run began with."
            if note not in manifest.notes:
                manifest.notes.append(note)
            return Attack.from_config(_apply_differences(_expand_builtin_parts(attack), current, earlier))
    return attack


def _was_built_with(stored: ExampleSet, functions: RecipeFunctions) -> bool:
    """Return whether the config of `stored` has values that only `functions` give, and none of their replacements."""
    assert stored.config is not None
    threat = Threat.from_config({"part": stored.norm, "eps": stored.eps})
    current, earlier = (
        _build_label_config(stored.attack, threat, stored.budget, len(stored.members), overrides)
        for overrides in ({}, functions)
    )
    if current is None or earlier is None:
        return False
    has_earlier_values = _apply_differences(stored.config, earlier, current) != stored.config
    has_current_values = _apply_differences(stored.config, current, earlier) != stored.config
    return bool(has_earlier_values and not has_current_values)


def _build_label_config(
    label: str, threat: Threat, pass_budget: int | None, model_count: int, functions: RecipeFunctions
) -> dict[str, Any] | None:
    """Return the config of the built-in attack that `label` specifies, or None if it specifies none.

    Settings that refer to a user's file are left out, since a label does not record the directory of that path.
    """
    try:
        name, settings = parse_spec(label)
        if ".py:" in name:
            return None
        builtin_settings = {key: value for key, value in settings.items() if ".py:" not in str(value)}
        with override_recipes(functions):
            attack = build_attack(name, threat, builtin_settings)
        fitted = attack if pass_budget is None else fit_to_pass_budget(attack, pass_budget, model_count)
    except InputError:  # a name that the user chose
        return None
    return None if fitted is None else fitted.to_config()


def _expand_builtin_parts(value: Any) -> Any:
    """Return the config of `value`, except that the user's parts and functions stay objects."""
    if isinstance(value, tuple):
        return [_expand_builtin_parts(item) for item in value]
    if isinstance(value, Part) and is_builtin(type(value)):
        config = value.to_config()
        return config | {name: _expand_builtin_parts(setting) for name, setting in value if name in config}
    return value


def _apply_differences(value: Any, source: Any, target: Any) -> Any:
    """Return the config `value` with the changes that turn `source` into `target`, wherever it agrees with `source`."""
    if source == target:
        return value
    if value == source:
        return target
    configs = (value, source, target)
    if all(isinstance(config, dict) for config in configs) and value.get("part") == source["part"] == target["part"]:
        merged = {key: _apply_differences(*(config.get(key, _MISSING) for config in configs)) for key in value | target}
        return {key: setting for key, setting in merged.items() if setting is not _MISSING}
    if all(isinstance(config, list) for config in configs):
        # The user's views, edits and updates surround those of the recipe.
        for start in reversed(range(len(value) - len(source) + 1)):
            if value[start : start + len(source)] == source:
                return value[:start] + target + value[start + len(source) :]
    return value
