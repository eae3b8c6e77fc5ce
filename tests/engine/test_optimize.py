"""Selection, caching and logging of surrogate variants, and the switch that disables optimization."""

import copy
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from nets import WrappedModule, make_noise_images, make_small_net
from torch import nn

import advtransfer as at
from advtransfer.attacks import RandomStreams
from advtransfer.engine.backends.optimize import OPTIMIZE_VARIABLE
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.tracing.hooks import HookPlan

IMAGES, LABELS = make_noise_images(2), [0, 1]
FASTEST_CPU_VARIANT = "fp32+folded-batch-norm+channels-last+cpu-kernels"


class UncopyableModule(WrappedModule):
    def __deepcopy__(self, memo):
        raise TypeError("deepcopy is not supported")


class CustomBatchNorm(nn.BatchNorm2d):
    pass


@pytest.fixture(autouse=True)
def default_settings(caplog, monkeypatch):
    caplog.set_level(logging.INFO, logger="advtransfer.engine")
    monkeypatch.delenv(OPTIMIZE_VARIABLE, raising=False)


def make_engine(module, precision="fp32"):
    return GradientEngine([at.Model(module, name="net")], IMAGES.shape[1:], precision, "cpu")


def require_contiguous_input(images):
    if not images.is_contiguous():
        raise ValueError("input is not contiguous")
    return images


def test_engine_reports_fastest_variant_of_each_surrogate_and_logs_nothing(caplog):
    models = [
        at.Model(make_small_net(0), name="convolutional"),
        at.Model(nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 4)), name="linear"),
    ]
    assert GradientEngine(models, IMAGES.shape[1:], "fp32", "cpu").variants == {
        "convolutional": FASTEST_CPU_VARIANT,
        "linear": "fp32+channels-last+cpu-kernels",
    }
    assert caplog.messages == []


def test_variant_omits_folding_for_unknown_batch_norm_class():
    module = make_small_net(0)
    module[1] = CustomBatchNorm(8)
    assert make_engine(module).variants == {"net": "fp32+channels-last+cpu-kernels"}


def test_variant_that_raises_is_logged_with_exception(caplog):
    engine = make_engine(WrappedModule(make_small_net(0), before=require_contiguous_input))
    assert engine.variants == {"net": "fp32+folded-batch-norm"}
    assert caplog.record_tuples == [
        (
            "advtransfer.engine.backends.optimize",
            logging.INFO,
            f"net: rejected variant {variant}: ValueError: input is not contiguous",
        )
        for variant in (FASTEST_CPU_VARIANT, "fp32+folded-batch-norm+channels-last")
    ]


def test_variant_with_wrong_logits_is_logged_with_error_and_tolerance(caplog):
    module = WrappedModule(make_small_net(0), before=lambda images: images if images.is_contiguous() else -images)
    assert make_engine(module).variants == {"net": "fp32+folded-batch-norm"}
    pattern = rf"net: rejected variant {re.escape(FASTEST_CPU_VARIANT)}: logit error (\S+) exceeds tolerance (\S+)"
    logit_error, tolerance = map(float, re.fullmatch(pattern, caplog.messages[0]).groups())
    assert logit_error > tolerance > 0


def test_uncopyable_model_runs_unmodified_and_is_logged(caplog):
    module = UncopyableModule(make_small_net(0))
    engine = make_engine(module)
    assert engine.variants == {"net": "fp32"} and engine.surrogates[0].model.module is module
    assert caplog.messages[-2:] == [
        "net: rejected variant fp32: TypeError: deepcopy is not supported",
        "net: no variant remains, running the unmodified model in fp32",
    ]


def test_invalid_half_precision_falls_back_to_fp32_unless_required(caplog):
    module = WrappedModule(make_small_net(0), before=lambda images: images.float())
    assert make_engine(module, torch.float16).variants == {"net": FASTEST_CPU_VARIANT}
    assert caplog.messages[-1].startswith("net: rejected variant fp16: RuntimeError")
    with pytest.raises(at.InputError, match="net does not run correctly in fp16"):
        make_engine(module, "fp16")


@pytest.mark.parametrize("is_cached", [False, True])
def test_failure_during_attack_logs_each_variant_once_and_updates_variants(is_cached, caplog):
    # The probe image passes, because it requires no gradient.
    module = WrappedModule(make_small_net(0), before=lambda x: require_contiguous_input(x) if x.requires_grad else x)
    engine = make_engine(module)
    if is_cached:
        first_model = engine.surrogates[0].model
        engine = make_engine(module)
        assert engine.surrogates[0].model is first_model
    assert engine.variants == {"net": FASTEST_CPU_VARIANT}
    rng = RandomStreams.from_image_ids(0, range(len(IMAGES)))
    result = at.attack("fgsm").run_on_engine(engine, IMAGES, torch.tensor(LABELS), False, rng)
    assert engine.variants == {"net": "fp32+folded-batch-norm"} and result.passes.tolist() == [1, 1]
    assert caplog.messages == [
        f"net: rejected variant {variant}: ValueError: input is not contiguous"
        for variant in (FASTEST_CPU_VARIANT, "fp32+folded-batch-norm+channels-last")
    ]


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_disabled_optimization_matches_plain_pytorch_exactly(precision, dtype, monkeypatch):
    monkeypatch.setenv("ADVTRANSFER_OPTIMIZE", "0")
    module = make_small_net(0)
    engine = make_engine(module, precision)
    assert engine.variants == {"net": precision}
    logit_gradient = torch.eye(4)[LABELS]
    with torch.profiler.profile() as profile:
        logits, pullback = engine.surrogates[0].forward(IMAGES, HookPlan())
        gradient = pullback(logit_gradient)
    assert {"aten::conv2d", "aten::batch_norm"} <= {event.key for event in profile.key_averages()}
    assert all(parameter.is_contiguous() for parameter in engine.surrogates[0].model.parameters())

    images = IMAGES.clone().requires_grad_()
    expected_logits = module.to(dtype)(images.to(dtype)).float()
    assert torch.equal(logits, expected_logits)
    assert torch.equal(gradient, torch.autograd.grad(expected_logits, images, logit_gradient)[0])


def test_optimize_variable_is_read_per_call_and_invalidates_cache(monkeypatch):
    module = make_small_net(0)
    for value, expected in [("1", FASTEST_CPU_VARIANT), ("0", "fp32"), ("", FASTEST_CPU_VARIANT)]:
        monkeypatch.setenv(OPTIMIZE_VARIABLE, value)
        assert make_engine(module).variants == {"net": expected}


def test_optimize_variable_rejects_unknown_value(monkeypatch):
    monkeypatch.setenv(OPTIMIZE_VARIABLE, "false")
    with pytest.raises(at.InputError, match=r"ADVTRANSFER_OPTIMIZE must be 0 .* got 'false'"):
        make_engine(make_small_net(0))


def test_cached_copy_never_modifies_shared_weights_and_detects_in_place_change():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.LazyLinear(3))
    module(IMAGES)
    initial_state = copy.deepcopy(module.state_dict())
    attack = at.attack("fgsm")
    attack(module, IMAGES, LABELS, precision="bf16")
    before_change = attack(module, IMAGES, LABELS, precision="fp32")
    torch.testing.assert_close(module.state_dict(), initial_state, rtol=0, atol=0)
    assert all(parameter.requires_grad and parameter.is_contiguous() for parameter in module.parameters())

    module[2].weight.data.neg_()
    after_change = attack(module, IMAGES, LABELS, precision="fp32")
    assert torch.equal(after_change, attack(copy.deepcopy(module), IMAGES, LABELS, precision="fp32"))
    assert not torch.equal(before_change, after_change)


def test_custom_attack_that_writes_weights_does_not_modify_original_model():
    def attack_with_shifted_weights(model, images, labels, eps):
        for parameter in model.parameters():
            parameter.add_(0.01)
        loss = F.cross_entropy(model(images.requires_grad_()), labels)
        return images + eps * torch.autograd.grad(loss, images)[0].sign()

    module = make_small_net(0)
    initial_state = copy.deepcopy(module.state_dict())
    at.attack(attack_with_shifted_weights)(module, IMAGES, LABELS, precision="fp32")
    torch.testing.assert_close(module.state_dict(), initial_state, rtol=0, atol=0)
