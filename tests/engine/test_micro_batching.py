"""The micro-batch size is halved after an out-of-memory error."""

import logging

import pytest
import torch
from nets import WrappedModule, make_noise_images, make_small_net

import advtransfer as at
from advtransfer.engine.victim import VictimRunner

IMAGES, LABELS = make_noise_images(5), [0, 1, 2, 3, 0]


@pytest.fixture(params=["cpu", "cuda"])
def device(request, caplog):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("CUDA is not available")
    caplog.set_level(logging.INFO, logger="advtransfer.engine")
    return request.param


def raise_out_of_memory(device):
    if device.type == "cuda":
        torch.empty(1 << 50, dtype=torch.uint8, device=device)
    raise torch.OutOfMemoryError


def limit_batch_size(images):
    if len(images) > 2:
        raise_out_of_memory(images.device)
    return images


def forbid_gradient(images):
    if images.requires_grad:
        raise_out_of_memory(images.device)
    return images


def assert_reductions_are_logged(caplog):
    assert all(record.levelno == logging.INFO for record in caplog.records)
    assert all(message.startswith("net: out of memory on ") for message in caplog.messages)
    assert caplog.messages[-1].endswith("reducing the micro-batch size from 4 to 2")


def test_attack_halves_micro_batch_after_out_of_memory(device, caplog):
    model = at.Model(WrappedModule(make_small_net(0), before=limit_batch_size), name="net")
    attack = at.attack("i-fgsm:steps=2")
    result = attack.run(model, IMAGES.double(), LABELS, device=device)
    assert_reductions_are_logged(caplog)
    assert result.passes.tolist() == [2] * len(IMAGES)
    assert torch.equal(result.images, attack(make_small_net(0), IMAGES.double(), LABELS, device=device))


def test_attack_raises_input_error_if_one_image_exhausts_memory(device):
    module = WrappedModule(make_small_net(0), before=forbid_gradient)
    with pytest.raises(at.InputError, match="micro-batch size of 1"):
        at.attack("fgsm")(module, IMAGES, LABELS, device=device)


def test_victim_halves_micro_batch_after_out_of_memory(device, caplog):
    model = at.Model(WrappedModule(make_small_net(0), before=limit_batch_size), name="net")
    logits = VictimRunner([model], IMAGES.shape[1:], device)(IMAGES)
    assert_reductions_are_logged(caplog)
    torch.testing.assert_close(logits, make_small_net(0)(IMAGES))
