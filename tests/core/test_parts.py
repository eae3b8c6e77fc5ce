"""The registry of built-in parts, and the names of users' parts."""

import pytest
from helpers import run_test_study

import advtransfer as at
from advtransfer import attacks
from advtransfer.attacks import Attack, View
from advtransfer.core.parts import register_part
from advtransfer.defenses import Defense, Transform


class Warp(attacks.Warp):
    """Has the name and the settings of a built-in view."""


class Jpeg(Transform):
    def apply(self, images, rng):
        return images


class Identity(Jpeg):
    pass


def test_user_part_with_builtin_class_name_round_trips_to_itself():
    attack = at.attack("fgsm", views=Warp())
    assert attack.to_config()["method"]["views"][0]["part"] == "test_parts.Warp"
    assert type(Attack.from_config(attack.to_config()).method.views[0]) is Warp
    assert type(View.from_config("warp")) is attacks.Warp


def test_user_parts_are_not_listed_or_selectable_by_short_name(run_cli):
    status, output = run_cli("list", "defenses")
    assert status == 0 and "jpeg" in output and "identity" not in output.lower()
    assert Jpeg not in Defense.list_builtins().values()
    with pytest.raises(at.InputError, match="Unknown defense 'identity'"):
        at.defense("identity")


def test_summary_distinguishes_user_defense_from_builtin_of_same_name(project):
    assert run_test_study(defenses=["jpeg", Jpeg(), Identity()])["defense"].tolist() == [
        "jpeg",
        "test_parts.Jpeg",
        "identity",
    ]


def test_run_with_builtin_part_refuses_user_part_of_same_name(project):
    run_test_study(attacks=at.attack("fgsm", views=attacks.Warp()))
    with pytest.raises(at.InputError, match="fgsm"):
        run_test_study(attacks=at.attack("fgsm", views=Warp()))


def test_register_part_refuses_user_class_and_duplicate_name():
    with pytest.raises(TypeError, match="Cannot register Warp"):
        register_part("my-warp")(Warp)
    with pytest.raises(ValueError, match="View name 'blend' is already registered"):
        register_part("blend")(attacks.Warp)
