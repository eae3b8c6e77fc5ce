"""Every registered attack runs on CUDA."""

import logging

import pytest
import torch
from attack_cases import ATTACK_SPECS, IMAGES, LABELS, make_surrogates

import advtransfer as at
from advtransfer.attacks import RandomStreams

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_attack_on_cuda_respects_bound_and_needs_no_fallback(spec, caplog):
    caplog.set_level(logging.INFO, logger="advtransfer.engine")
    modules = make_surrogates(spec)
    result = at.attack(spec, eps=8 / 255).run(modules, IMAGES, LABELS, device="cuda")
    assert result.images.is_cpu and not any(result.flags)
    assert 2 / 255 < (result.images - IMAGES).abs().max() < 8.01 / 255
    # Without this check, the test would also pass after a fallback to the unmodified models on the CPU.
    assert caplog.messages == []
    assert all(parameter.is_cpu for module in modules for parameter in module.parameters())


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_attack_on_cuda_matches_cpu_in_float64(spec, monkeypatch):
    # The CPU and CUDA generators produce different noise from one seed, so both runs draw it on the CPU.
    draw_noise = RandomStreams._sample_noise
    monkeypatch.setattr(
        RandomStreams,
        "_sample_noise",
        lambda self, batch, distribution: draw_noise(self, batch.cpu(), distribution).to(batch.device),
    )
    attack, modules, images = at.attack(spec, eps=8 / 255), make_surrogates(spec), IMAGES.double()
    actual = attack.run(modules, images, LABELS, device="cuda")
    expected = attack.run(modules, images, LABELS, device="cpu")
    assert torch.equal(actual.passes, expected.passes)
    assert ((actual.images - expected.images).abs() < 1e-4).float().mean() > 0.95
