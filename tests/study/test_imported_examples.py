"""Adversarial images that another tool made."""

import shutil
from functools import partial
from pathlib import Path

import nets
import pytest
from helpers import run_test_study, save_images
from PIL import Image

import advtransfer as at

run_import_study = partial(run_test_study, adversarial="theirs", attacks=None)


@pytest.fixture
def expected_scores(project):
    """The scores on b.yaml of the adversarial images that this fixture writes to theirs/."""
    images, labels = nets.make_stripe_images(24, seed=77)
    adversarial = at.attack("i-fgsm", eps=8 / 255)(at.load_model("a.yaml"), images, labels)
    save_images("theirs", adversarial, [f"{index:02}.png" for index in range(24)])
    return at.evaluate(at.load_model("b.yaml"), images, adversarial, labels)


def test_imported_images_are_scored_against_originals(expected_scores):
    summary = run_import_study(victims=["b.yaml", "a.yaml"])
    assert summary["fooled"][0] == expected_scores.fooled > 0
    assert summary["white_box"].tolist() == [False, True] and summary["passes"].isna().all()
    assert run_import_study("no-surrogate", surrogates=None)["fooled"][0] == expected_scores.fooled


def test_replaced_import_is_refused_and_unchanged_image_is_flagged(expected_scores):
    run_import_study()
    shutil.copy("flat/0005.png", "theirs/05.png")
    with pytest.raises(at.InputError, match="different pixels for level/05"):
        run_import_study()
    assert run_import_study("new")["flagged"][0] == 1


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (lambda: shutil.copy("theirs/06.png", "theirs/05.png"), r"8/255.*level/05 \(\d+/255\)"),
        (lambda: Path("theirs/05.png").unlink(), "no adversarial image for level/05"),
        (lambda: Image.new("RGB", (20, 20)).save("theirs/05.png"), r"05.png has the shape \(3, 20, 20\)"),
        (lambda: shutil.copy("theirs/06.png", "theirs/99.png"), "99.png in theirs match no single original"),
    ],
)
def test_invalid_import_is_refused_before_any_file_is_written(expected_scores, corrupt_directory, message):
    corrupt_directory()
    with pytest.raises(at.InputError, match=message):
        run_import_study()
    assert not list(Path().glob("run/[!.]*"))
