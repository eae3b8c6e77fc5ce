"""The built-in defenses, alone and in a study."""

from pathlib import Path

import pytest
import torch
from helpers import DEFENSES, read_results, run_test_study
from nets import WrappedModule, make_noise_images, make_small_net, make_stripe_images

import advtransfer as at
from advtransfer.defenses import RandomStreams

IMAGES = make_noise_images(4, shape=(3, 40, 40))
RANDOMIZED_DEFENSES = {"gaussian-noise", "resize-pad", "nips-r3", "smoothing"}


def record_victim_inputs(spec, images=IMAGES, ids="abcd"):
    """Return the images that the defense passes to its victim, shape (N, calls, C, H, W)."""
    inputs = []

    def record_input(batch):
        inputs.append(batch)
        return batch.flatten(1)[:, :4]

    at.defense(spec).compute_logits(record_input, images, RandomStreams.from_image_ids(0, ids))
    return torch.stack(inputs, 1)


@pytest.mark.parametrize("name", DEFENSES)
def test_victim_input_depends_on_image_id_and_not_on_batch(name):
    inputs = record_victim_inputs(name)
    assert inputs.shape == (4, at.defense(name).victim_call_count, 3, 40, 40)
    assert not torch.equal(inputs[:, 0], IMAGES)
    torch.testing.assert_close(record_victim_inputs(name, IMAGES[[2, 0]], "ca"), inputs[[2, 0]])
    assert torch.equal(record_victim_inputs(name, ids="wxyz"), inputs) == (name not in RANDOMIZED_DEFENSES)


def test_bit_depth_of_two_gives_four_levels():
    assert (record_victim_inputs("bit-depth:bits=2") * 3).round(decimals=4).unique().tolist() == [0, 1, 2, 3]


def test_rotate_by_90_degrees_equals_rot90():
    rotated = record_victim_inputs("rotate:degrees=90")[:, 0]
    torch.testing.assert_close(rotated, IMAGES.rot90(1, (2, 3)), atol=1e-4, rtol=0)


def test_jpeg_error_decreases_with_quality():
    errors = [(record_victim_inputs(f"jpeg:quality={quality}")[:, 0] - IMAGES).abs().mean() for quality in (10, 95)]
    assert errors[0] > errors[1] > 0


def test_smoothing_abstains_on_decision_boundary_without_counting_success():
    # The predicted class is whether the only pixel exceeds 0.5.
    victim = WrappedModule(torch.nn.Flatten(), lambda pixel: torch.cat([0.5 - pixel, pixel - 0.5], 1))
    clean = torch.tensor([0, 0, 0, 0.5]).view(4, 1, 1, 1)
    adversarial = torch.tensor([0, 0.5, 1, 1]).view(4, 1, 1, 1)
    scores = at.evaluate(victim, clean, adversarial, [0] * 4, defense="smoothing:sigma=0.2", ids="abcd")
    assert (scores.correct, scores.fooled, scores.clean_abstained, scores.abstained, scores.flagged) == (3, 1, 1, 1, 0)


def test_smoothing_rejects_too_few_samples_for_alpha():
    with pytest.raises(at.InputError, match="always abstains"):
        at.defense("smoothing:samples=5")


def test_smoothing_propagates_nan_logits():
    victim = WrappedModule(make_small_net(0), lambda logits: logits * torch.nan)
    with pytest.raises(at.InputError, match="NaN"):
        at.evaluate(victim, IMAGES, IMAGES, defense="smoothing:samples=12")


def test_study_measures_clean_accuracy_through_defense_and_reports_abstentions(project):
    summary = run_test_study(defenses=["none", "bit-depth:bits=1", "smoothing:sigma=0.25,samples=12"])
    assert summary["correct"][0] == 24 > summary["correct"][2] and summary["clean_abstained"][2] > 0
    assert (read_results()["class"] == "(abstains)").sum() == summary["abstained"][2]
    assert f"abstained on {summary['clean_abstained'][2]} clean images" in Path("run/report.html").read_text()
    images, labels = make_stripe_images(24, seed=77)
    one_bit_predictions = at.load_model("b.yaml")(images.round()).argmax(1)
    assert summary["correct"][1] == (one_bit_predictions == labels).sum()
