"""What a user's edit and a user's recipe receive."""

import pytest
import torch
from nets import make_noise_images, make_small_net

import advtransfer as at
from advtransfer.attacks import Edit
from advtransfer.engine.tracing.hooks import make_output_hook


def test_edit_reads_context_in_check_and_in_attack():
    clean_rows = []

    class RecordClean(Edit):
        def taps(self, surrogate, rng):
            clean_rows.append(rng.context.clean[rng.image_indices])
            return [(surrogate.wiring.ops[-1], make_output_hook(torch.clone))]

    images = make_noise_images(1)
    at.attack("fgsm", edits=RecordClean())(make_small_net(0), images, [0], device="cpu")
    assert clean_rows[0].shape == images.shape
    assert torch.equal(clean_rows[-1], images)


@pytest.mark.parametrize("default", ["sim", at.attack("sim"), None])
def test_recipe_uses_own_default_base_unless_overridden(default):
    def build_wrapper(base=default):
        return base or at.attack("sim")

    assert at.attack(build_wrapper).method == at.attack("sim").method
    assert at.attack(build_wrapper, base="dim").method == at.attack("dim").method


def test_recipe_without_default_base_wraps_ti_dim():
    assert at.attack(lambda base: base).method == at.attack("ti-dim").method
