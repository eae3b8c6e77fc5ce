"""A huge count is rejected when the part is built, with the limit in the message."""

import pytest

import advtransfer as at
from advtransfer.attacks.pass_budget import fit_to_pass_budget
from advtransfer.attacks.recipes import list_recipes
from advtransfer.defenses import Defense

COUNT_NAMES = {"tasks", "inner_steps", "guide_steps", "rounds", "samples", "scales", "partners", "neighbors"}
COUNT_NAMES |= {"operators", "patches", "blocks", "kernel_size"}
COUNT_SETTINGS = [(recipe.name, key) for recipe in list_recipes() for key in recipe.setting_names if key in COUNT_NAMES]


@pytest.mark.parametrize(("name", "key"), [("auto", "steps"), ("mi-fgsm", "steps"), *COUNT_SETTINGS])
def test_attack_rejects_huge_count(name, key):
    with pytest.raises(at.InputError, match=r"less than or equal to (1000000|1024),"):
        at.attack(name, **{key: 10**20 + 1})


def test_product_of_counts_is_limited():
    with pytest.raises(at.InputError, match="100000000 passes per step, but the limit is 1000000"):
        at.attack("admix:partners=10000,scales=10000")


def test_pass_budget_and_defense_samples_are_limited():
    with pytest.raises(at.InputError, match="at most 1000000"):
        fit_to_pass_budget(at.attack("bsr"), 10**400, 1)
    with pytest.raises(at.InputError, match="1000000,"):
        Defense.from_config(f"smoothing:samples={10**20}")
