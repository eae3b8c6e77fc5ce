"""Victims run as plain PyTorch in float32."""

import logging

import pytest
import timm
import torch
from nets import WrappedModule, make_noise_images, make_small_net

import advtransfer as at
from advtransfer.engine.backends.cpu import linear, winograd
from advtransfer.engine.victim import VictimRunner

IMAGES = make_noise_images(5)


class UncopyableModule(WrappedModule):
    def __deepcopy__(self, memo):
        raise TypeError("deepcopy is not supported")


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_resnet"])
def test_victim_runs_without_backend_kernels_or_modes(name, monkeypatch):
    monkeypatch.setattr(linear, "has_onednn_avx512", lambda: True)
    monkeypatch.setattr(winograd, "should_use_kernel", lambda inputs, weight: True)
    module, images = timm.create_model(name).eval(), torch.rand(2, 3, 160, 160)
    victim = VictimRunner([at.Model(module, outputs="logits")], images.shape[1:], "cpu")
    mode_stacks = []
    with (
        module.register_forward_pre_hook(
            lambda module, inputs: mode_stacks.append(torch.overrides._get_current_function_mode_stack())
        ),
        torch.profiler.profile() as profile,
    ):
        logits = victim(images)
    assert mode_stacks == [[]]
    op_names = {event.key for event in profile.key_averages()}
    assert {"aten::conv2d", "aten::linear"} <= op_names
    assert not any(op_name.startswith("mkldnn::") for op_name in op_names)
    with torch.no_grad():
        assert torch.equal(logits, module(images))


def test_half_precision_victim_runs_as_float32_copy():
    module = make_small_net(0).bfloat16()
    logits = VictimRunner([at.Model(module)], IMAGES.shape[1:], "cpu")(IMAGES)
    assert module[0].weight.dtype == torch.bfloat16
    torch.testing.assert_close(logits, module.float()(IMAGES))


def test_uncopyable_victim_runs_unconverted_and_is_logged(caplog):
    caplog.set_level(logging.INFO, logger="advtransfer.engine")
    module = UncopyableModule(make_small_net(0)).double()
    logits = VictimRunner([at.Model(module, name="net")], IMAGES.shape[1:], "cpu")(IMAGES)
    torch.testing.assert_close(logits, module(IMAGES.double()).float())
    assert caplog.messages == [
        "net: cannot copy the victim to fp32 on cpu, running it in torch.float64 on cpu: deepcopy is not supported"
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")
def test_victim_logits_on_cuda_match_cpu():
    module = make_small_net(0, width=64)
    victim = VictimRunner([at.Model(module)], IMAGES.shape[1:], "cuda")
    assert victim.models[0].get_first_weight().is_cuda and module[0].weight.is_cpu
    torch.testing.assert_close(victim(IMAGES), module(IMAGES), rtol=0, atol=1e-5)
