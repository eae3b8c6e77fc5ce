"""The settings that every attack accepts in addition to those of its recipe."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.estimators import CurrentPoint
from advtransfer.attacks.methods import Ascent
from advtransfer.attacks.recipes.recipe import SCHEDULE_SETTINGS
from advtransfer.attacks.updates import Update
from advtransfer.core.errors import InputError
from advtransfer.core.settings import convert_to_sequence

_ENSEMBLE_SETTINGS = ("weights", "fusion")
SHARED_SETTINGS = ("views", "edits", "estimator", "updates", "loss", *_ENSEMBLE_SETTINGS, "precision")
# These are fields of `Attack`. The other shared settings change its `Ascent`.
ATTACK_FIELD_SETTINGS = (*SCHEDULE_SETTINGS, "precision")


def apply_shared_settings(attack: Attack, settings: Mapping[str, Any]) -> Attack:
    """Return a copy of `attack` with `settings`, whose keys are shared settings or schedule settings."""
    if settings.keys() - set(ATTACK_FIELD_SETTINGS):
        attack = attack.replace(method=attack.method.map_ascent(partial(_configure_ascent, settings=settings)))
    if "steps" in settings and "step_size" not in settings:
        attack = attack.with_steps(settings["steps"])
    return attack.replace(**_select_settings(settings, ATTACK_FIELD_SETTINGS))


def _configure_ascent(ascent: Ascent, settings: Mapping[str, Any]) -> Ascent:
    # Without its own estimator or feature loss, the attack would no longer be the one that its name states.
    if "estimator" in settings and ascent.estimator != CurrentPoint():
        raise InputError(f"Cannot set estimator: the attack already uses estimator='{ascent.estimator.get_name()}'.")
    if "loss" in settings and ascent.loss.uses_features:
        raise InputError(f"Cannot set loss: the attack already uses the feature loss '{ascent.loss.get_name()}'.")
    leading_updates, trailing_updates = [], []
    for value in convert_to_sequence(settings.get("updates", ())):
        update = Update.from_config(value) if isinstance(value, str | Mapping) else value
        if getattr(update, "follows_steepest", False):  # `Ascent` reports a value that is not an update
            trailing_updates.append(update)
        else:
            leading_updates.append(update)
    return ascent.replace(
        views=(*convert_to_sequence(settings.get("views", ())), *ascent.views),
        edits=(*convert_to_sequence(settings.get("edits", ())), *ascent.edits),
        update=(*leading_updates, *ascent.update, *trailing_updates),
        ensemble=ascent.ensemble.replace(**_select_settings(settings, _ENSEMBLE_SETTINGS)),
        **_select_settings(settings, ("estimator", "loss")),
    )


def _select_settings(settings: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}
