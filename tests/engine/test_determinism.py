"""Attacks are deterministic on CUDA, and need no float64 on the device. The meta device mocks a GPU."""

import copy
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attack_cases import ATTACK_SPECS, IMAGES, LABELS, STEPWISE_SPECS, make_surrogates
from helpers import read_run_outputs
from nets import make_noise_images
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import advtransfer as at
from advtransfer.attacks import L2, Linf, RandomStreams
from advtransfer.attacks.context import create_context
from advtransfer.attacks.loop import run_projected_steps
from advtransfer.core import deterministic_ops
from advtransfer.engine.devices import reset_torch_modes, use_deterministic_kernels
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.tracing.profiling import find_tensors

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
# From the documentation of `torch.use_deterministic_algorithms`: the CUDA ops without a deterministic kernel.
NONDETERMINISTIC_OP_PREFIXES = (
    *("grid_sampler_2d_backward", "_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "max_unpool"),
    *("_upsample_bilinear2d_aa_backward", "upsample_bilinear2d_backward", "upsample_bicubic2d_backward"),
    *("reflection_pad2d_backward", "nll_loss2d", "put_", "histc", "bincount", "scatter_reduce", "median", "kthvalue"),
)


class DeviceOpChecker(TorchDispatchMode):
    """Raises on a meta tensor in float64, and on an op on the meta device that is nondeterministic on CUDA."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in find_tensors([result]):
            if tensor.is_meta:
                assert tensor.dtype != torch.float64 and not func.__name__.startswith(NONDETERMINISTIC_OP_PREFIXES), (
                    func
                )
        return result


class MpsTensor(torch.Tensor):
    """Mocks a tensor on MPS, which raises for float64."""

    is_mps = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, cls) and result.dtype == torch.float64:
            raise TypeError("MPS does not support float64")
        return result


class RecurrentNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.classifier = nn.LSTM(IMAGES.shape[3], 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 4)

    def forward(self, images):
        return self.classifier(self.lstm(images.mean(1))[0].mean(1))


def compute_output_and_gradients(function, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    weights = torch.rand(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output, *torch.autograd.grad(output, inputs, weights, materialize_grads=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding_mode", ["zeros", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_sampling_by_indexing_equals_grid_sample(mode, padding_mode, device):
    images = make_noise_images(3, shape=(2, 7, 10)).double().to(device)
    grid = 1.5 * torch.randn(3, 20, 15, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(device)
    actual = compute_output_and_gradients(
        lambda *inputs: deterministic_ops._sample_grid_by_indexing(*inputs, mode, padding_mode), images, grid
    )
    expected = compute_output_and_gradients(
        lambda *inputs: F.grid_sample(*inputs, mode, padding_mode, align_corners=False), images, grid
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(5, 4), (20, 31), (12, 6), (1, 17)])
def test_deterministic_resize_equals_interpolate(size, device):
    images = make_noise_images(2, shape=(3, 12, 17)).double().to(device)
    actual = compute_output_and_gradients(
        lambda batch: deterministic_ops._DeterministicResize.apply(batch, size), images
    )
    expected = compute_output_and_gradients(
        lambda batch: F.interpolate(batch, size, mode="bilinear", antialias=True), images
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("spec", STEPWISE_SPECS)
def test_attack_step_uses_no_nondeterministic_op_and_no_float64_on_device(spec, monkeypatch):
    monkeypatch.setattr(RandomStreams, "_sample_noise", lambda self, batch, distribution: torch.empty_like(batch))
    models = [at.Model(module, size=20) for module in make_surrogates(spec)[:2]]
    engine, attack = GradientEngine(models, IMAGES.shape[1:], torch.float64, "cpu"), at.attack(spec)
    meta_models = [copy.deepcopy(surrogate.model).to("meta", torch.float32) for surrogate in engine.surrogates]
    for surrogate, model in zip(engine.surrogates, meta_models, strict=True):
        instance = surrogate._optimized.instance
        surrogate._optimized.instance = replace(
            instance, model=model, variant=replace(instance.variant, dtype=torch.float32)
        )
    with engine.activate(), DeviceOpChecker():
        engine.device, rng = torch.device("meta"), RandomStreams.from_image_ids(0, range(len(IMAGES)))
        context = create_context(engine, attack.threat, attack.absolute_step_size, IMAGES, LABELS, False, rng)
        images, _ = run_projected_steps(attack.method.move, context.clean, {}, 1, attack.method.prepare(context))
    # The engine would handle an error inside a surrogate by falling back to another variant.
    assert images.is_meta and [surrogate.model for surrogate in engine.surrogates] == meta_models


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: batch.double(),
        lambda batch: F.interpolate(batch, 3, mode="bilinear", antialias=True),
        lambda batch: F.grid_sample(batch, batch.detach(), align_corners=False),
    ],
    ids=["float64", "interpolate", "grid_sample"],
)
def test_checker_raises_on_unsupported_op(function):
    with pytest.raises(AssertionError), DeviceOpChecker():
        function(torch.empty(2, 2, 2, 2, device="meta", requires_grad=True)).sum().backward()


@pytest.mark.parametrize("threat", [Linf(eps=8 / 255), L2(eps=0.5)], ids=["linf", "l2"])
def test_rounding_on_mps_equals_rounding_on_cpu(threat):
    images = threat.project(IMAGES.flip(0), IMAGES)
    mps_images, mps_clean = images.as_subclass(MpsTensor), IMAGES.as_subclass(MpsTensor)
    assert torch.equal(threat.round_to_levels(mps_images, mps_clean), threat.round_to_levels(images, IMAGES))
    assert threat.find_violations(mps_clean.flip(0), mps_clean).tolist() == [True, True, False, True, True]
    with pytest.raises(TypeError, match="float64"):
        mps_images.double()


def test_gpu_modes_enable_deterministic_kernels_and_restore_settings():
    def read_settings():
        return torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory

    with warnings.catch_warnings(action="ignore"), reset_torch_modes(torch.device("cuda")):
        assert read_settings() == (1, False)
    with reset_torch_modes(torch.device("cpu")):
        assert read_settings() == (0, True)
    with use_deterministic_kernels(is_strict=True), use_deterministic_kernels(is_strict=False):
        assert read_settings() == (2, False)


@pytest.mark.parametrize("has_nondeterministic_op", [False, True])
def test_surrogate_runs_in_strict_mode_unless_an_op_has_no_deterministic_kernel(has_nondeterministic_op, caplog):
    caplog.set_level(logging.INFO, logger="advtransfer.engine")
    backward_modes = []

    def record_mode(gradient):
        if has_nondeterministic_op:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # it has no deterministic kernel on a CPU either
        backward_modes.append(torch.get_deterministic_debug_mode())

    def register_gradient_hook(module, inputs, output):
        if output.requires_grad:
            output.register_hook(record_mode)

    attack, module = at.attack("i-fgsm:steps=2"), make_surrogates()[0]
    expected = attack(module, IMAGES.double(), LABELS, device="cpu")
    module.register_forward_hook(register_gradient_hook)
    with use_deterministic_kernels(is_strict=False), warnings.catch_warnings(action="error"):
        result = attack.run(module, IMAGES.double(), LABELS, device="cpu")
    assert torch.equal(result.images, expected) and result.passes.tolist() == [2] * len(IMAGES)
    assert set(backward_modes) == {1 if has_nondeterministic_op else 2}
    assert ("allowing nondeterministic kernels" in caplog.text) == has_nondeterministic_op


class RecurrentOpRecorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.cudnn_states = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith("lstm"):
            self.cudnn_states.append(torch.backends.cudnn.enabled)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("is_exported", [False, True])
def test_recurrent_layer_avoids_cudnn_only_for_gradients(is_exported, tmp_path):
    model = at.Model(RecurrentNet().eval())
    if is_exported:
        torch.export.save(torch.export.export(model.module, (IMAGES,)), tmp_path / "model.pt2")
        model = at.load_model(str(tmp_path / "model.pt2"))
    with RecurrentOpRecorder() as recorder:
        model(IMAGES.clone().requires_grad_())
        model(IMAGES)
    assert recorder.cudnn_states == [False, True]


@requires_cuda
@pytest.mark.parametrize("spec", ["i-fgsm:steps=20", "auto:steps=4"])
def test_recurrent_surrogate_on_cuda_matches_cpu(spec, caplog):
    caplog.set_level(logging.INFO, logger="advtransfer.engine.backends.optimize")
    module, attack = RecurrentNet().eval(), at.attack(spec, precision="fp32")
    actual, expected = (attack(module, IMAGES, LABELS, device=device) for device in ("cuda", "cpu"))
    assert (actual == expected).float().mean() > 0.95 and "rejected variant" not in caplog.text


def assert_repeatable_on_cuda(attack, models, images):
    outputs = [attack.run(models, images, [0] * len(images), device="cuda") for _ in range(3)]
    for output in outputs[1:]:
        # The sign hides most rounding differences from the pixels, but the magnitude shows them.
        assert torch.equal(output.gradient_magnitude, outputs[0].gradient_magnitude)
        assert torch.equal(output.images, outputs[0].images)


@requires_cuda
@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_attack_on_cuda_is_repeatable_in_strict_mode(spec):
    models = [at.Model(module, size=40) for module in make_surrogates(spec)]
    with use_deterministic_kernels(is_strict=True):
        assert_repeatable_on_cuda(at.attack(spec, eps=2, norm="l2"), models, make_noise_images(8, shape=(3, 72, 72)))


@requires_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("architecture", ["resnet18", "vit_tiny_patch16_224", "vgg11"])
def test_auto_on_cuda_is_repeatable_with_imagenet_architecture(architecture, precision):
    import timm
    import torchvision

    # torchvision's VGG has an adaptive pooling, whose backward pass has no deterministic kernel.
    module = torchvision.models.vgg11() if architecture == "vgg11" else timm.create_model(architecture)
    model, images = at.Model(module.eval(), size=224), make_noise_images(8, shape=(3, 299, 299))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*deterministic")
        assert_repeatable_on_cuda(at.attack("auto:steps=30", precision=precision), model, images)


@requires_cuda
def test_extended_run_on_cuda_equals_complete_run(project):
    settings = {"images": "photos", "surrogates": "a.yaml", "victims": "b.yaml", "size": 72, "unit_size": 4}
    settings |= {"attacks": ["auto", "bsr:samples=4", "ti-dim"], "check": False}
    for out, limit in [("run", 4), ("run", 12), ("expected", 12)]:
        at.run_study(at.Study(limit=limit, **settings), Path(out), device="cuda")
    assert read_run_outputs("run") == read_run_outputs("expected")
