"""A victim that always predicts one class is refused, since no attack could fool it."""

import shutil
from pathlib import Path

import nets
import pytest
from helpers import run_test_study, write_modified_card

import advtransfer as at
from advtransfer.defenses import Transform


@pytest.fixture
def constant_card(project):
    """A card whose mean adds an offset that dominates every image."""
    return write_modified_card("b.yaml", "constant.yaml", mean=-1000)


def test_audit_refuses_mean_in_0_to_255_units(project, run_cli):
    card = write_modified_card("b.yaml", "scaled.yaml", mean=[255 * value for value in nets.MEAN])
    status, output = run_cli("audit", card, "--images", "flat", "--surrogate", "a.yaml", "--out", "run")
    assert status == 2 and "Divide both by 255" in " ".join(output.split())


def test_unlabeled_audit_of_constant_model_exits_with_error(constant_card, run_cli):
    options = ["--images", "flat", "--surrogate", "a.yaml", "--budget", 2, "--fail-under", "60%", "--out", "run"]
    status, output = run_cli("audit", constant_card, *options)
    assert status == 2 and "for every image" in output and "0 to 255" in output
    assert not Path("run/audit.json").exists()


def test_run_and_eval_refuse_constant_victim(constant_card):
    with pytest.raises(at.InputError, match="for every image"):
        run_test_study(images="flat", victims=constant_card)
    run_test_study(images="flat")
    with pytest.raises(at.InputError, match="for every image"):
        at.score_run("run", constant_card)


class Erase(Transform):
    def apply(self, images, draws):
        return images * 0


def test_defense_that_makes_victim_constant_is_refused(project):
    with pytest.raises(at.InputError, match="for every image"):
        run_test_study(images="flat", defenses=Erase())


@pytest.mark.parametrize("class_name", nets.CLASSES)
def test_working_model_on_unlabeled_images_of_one_class_is_accepted(project, class_name):
    shutil.copytree(f"photos/{class_name}", "one-class")
    assert run_test_study(images="one-class")["correct"].tolist() == [6]
