"""The CPU kernels compute the outputs and input gradients of the PyTorch operations that they replace."""

import random

import pytest
import timm
import torch
import torch.nn.functional as F
from nets import WrappedModule, make_noise_images
from torch import nn

import advtransfer as at
from advtransfer.engine.backends.cpu import linear, winograd
from advtransfer.engine.backends.cpu.kernel_mode import CpuKernelMode
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.tracing.hooks import HookPlan

ALL_BF16_VALUES = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
RELU_LAYERS = [
    nn.ReLU(),
    nn.ReLU(inplace=True),
    nn.ReLU6(inplace=True),
    nn.Hardtanh(-2, 3, inplace=True),
    nn.Hardtanh(1, 3, inplace=True),
]


def compute_output_and_gradient(layer, inputs):
    inputs = inputs.clone().requires_grad_()
    output = layer(inputs.clone())
    (gradient,) = torch.autograd.grad(output.clone().mul_(2).sin().sum(), inputs)
    return output.detach().clone(), gradient


def get_op_names(profile):
    return {event.key for event in profile.key_averages()}


def compare_with_pytorch(layer, inputs, tolerance=2e-5):
    """Assert that the kernels match PyTorch within the relative `tolerance`. Return the names of the ops that ran."""
    layer.eval().requires_grad_(False)
    with CpuKernelMode(layer), torch.profiler.profile() as profile:
        kernel_results = compute_output_and_gradient(layer, inputs)
    for actual, expected in zip(kernel_results, compute_output_and_gradient(layer, inputs), strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= tolerance * expected.norm()
    return get_op_names(profile)


@pytest.mark.parametrize("seed", range(40))
def test_convolution_matches_pytorch_for_random_stride_padding_and_groups(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kernel_size, groups = rng.choice([1, 2, 3, 4, 7]), rng.choice([1, 1, 3])
    layer = nn.Conv2d(
        in_channels=groups * rng.choice([1, 3, 9]),
        out_channels=groups * rng.choice([1, 5]),
        kernel_size=kernel_size,
        stride=rng.choice([1, 2, 3, 4]),
        padding=rng.randrange(kernel_size),
        groups=groups,
        bias=rng.choice([False, True]),
    )
    inputs = torch.randn(2, layer.in_channels, rng.randrange(7, 15), rng.randrange(7, 15))
    assert "aten::conv2d" not in compare_with_pytorch(layer, inputs)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN does not support bf16 on this CPU")
@pytest.mark.parametrize("seed", range(20))
def test_depthwise_convolution_matches_pytorch_in_bf16(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kernel_size, groups = rng.choice([1, 2, 3, 5]), rng.choice([3, 16])
    layer = nn.Conv2d(
        in_channels=groups,
        out_channels=groups * rng.choice([1, 2]),
        kernel_size=kernel_size,
        stride=rng.choice([1, 2, 3]),
        padding=rng.randrange(kernel_size),
        groups=groups,
    )
    inputs = torch.randn(2, groups, rng.randrange(7, 15), rng.randrange(7, 15))
    assert "aten::convolution_backward" not in compare_with_pytorch(layer.bfloat16(), inputs.bfloat16(), tolerance=0.02)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("size", [(8, 8), (7, 13), (14, 5)])
def test_winograd_convolution_matches_pytorch(size, bias, monkeypatch):
    monkeypatch.setattr(winograd, "should_use_kernel", lambda inputs, weight: True)
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Conv2d(5, 6, 3, padding=1, bias=bias), nn.ReLU(inplace=True))
    assert "aten::embedding_bag" in compare_with_pytorch(layer, torch.randn(3, 5, *size))


@pytest.mark.parametrize(
    "arguments",
    [{"dilation": 2}, {"padding": "same"}, {"padding": 3}, {"stride": (1, 2)}, {"kernel_size": (1, 3)}],
    ids=str,
)
def test_unsupported_convolution_uses_pytorch_kernel(arguments):
    layer = nn.Conv2d(3, 4, **({"kernel_size": 3} | arguments))
    assert "aten::conv2d" in compare_with_pytorch(layer, torch.randn(2, 3, 9, 9))


def test_kernel_mode_does_not_cache_computed_weight():
    layer = nn.Conv2d(3, 4, 3).requires_grad_(False)
    inputs = torch.randn(1, 3, 5, 5)
    with CpuKernelMode(layer):
        output = F.conv2d(inputs, layer.weight * 1)
        doubled_output = F.conv2d(inputs, layer.weight * 2)
    torch.testing.assert_close(doubled_output, 2 * output)


@pytest.mark.parametrize("bias", [False, True])
def test_linear_kernel_matches_pytorch_on_tokens(bias, monkeypatch):
    monkeypatch.setattr(linear, "has_onednn_avx512", lambda: True)
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(5, 7, bias), nn.ReLU(inplace=True))
    assert "aten::linear" not in compare_with_pytorch(layer, torch.randn(2, 5, 3, 4).permute(0, 2, 3, 1))


@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_and_relu6_match_pytorch(affine):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4, affine=affine)
    for parameter in norm.parameters():
        parameter.data.normal_()
    norm(3 * torch.randn(2, 4, 3, 3) + 5)  # updates the running statistics
    op_names = compare_with_pytorch(nn.Sequential(norm, nn.ReLU6(inplace=True)), 6 * torch.randn(2, 4, 5, 5))
    assert op_names.isdisjoint({"aten::batch_norm", "aten::hardtanh_"})


def test_batch_norm_without_running_statistics_uses_pytorch_kernel():
    layer = nn.BatchNorm2d(4, track_running_stats=False)
    assert "aten::batch_norm" in compare_with_pytorch(layer, torch.randn(2, 4, 5, 5))


@pytest.mark.parametrize("layer", RELU_LAYERS, ids=str)
# The int16 view of a NaN without the sign bit exceeds 32640, which selects another code path in `ClampInPlace`.
@pytest.mark.parametrize("max_bits", [32640, 32767], ids=["negative-nans", "all-nans"])
def test_bf16_relu_matches_float64_on_all_bit_patterns(layer, max_bits):
    values = ALL_BF16_VALUES[ALL_BF16_VALUES.view(torch.int16) <= max_bits]
    inputs, reference_inputs = values.clone().requires_grad_(), values.double().requires_grad_()
    with CpuKernelMode(layer):
        output = layer(inputs.clone())
    expected = layer(reference_inputs.clone())
    assert type(output.grad_fn).__name__ in ("Bf16ReluBackward", "ClampInPlaceBackward")
    assert torch.equal(output.isnan(), values.isnan())

    output.backward(torch.full_like(output, -3))
    expected.backward(torch.full_like(expected, -3))
    # Whether a subnormal value is flushed to zero depends on the CPU.
    is_subnormal = (values != 0) & (values.abs() < torch.finfo(torch.bfloat16).tiny)
    is_compared = ~values.isnan() & ~is_subnormal
    assert torch.equal(output[is_compared].double(), expected[is_compared])
    assert torch.equal(inputs.grad[is_compared].double(), reference_inputs.grad[is_compared])
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("layer", RELU_LAYERS, ids=str)
def test_bf16_relu_accepts_empty_tensor(layer):
    with CpuKernelMode(layer):
        assert layer(torch.empty(0, 3, dtype=torch.bfloat16)).shape == (0, 3)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.ReLU6(inplace=True)], ids=str)
@pytest.mark.parametrize("nan_bits", [-64, 32704], ids=["negative-nan", "positive-nan"])
def test_attack_flags_image_with_nan_before_bf16_relu(layer, nan_bits):
    def replace_zeros_with_nan(images):
        images = images.clone()
        images.view(torch.int16).masked_fill_(images == 0, nan_bits)
        return images

    torch.manual_seed(0)
    # The original is bf16 too, so that the int16 view fits it. The probe image has no zeros.
    network = nn.Sequential(layer, nn.Flatten(), nn.Linear(3 * 12 * 12, 4)).bfloat16()
    module = WrappedModule(network, before=replace_zeros_with_nan)
    images = make_noise_images(2).clamp_min(1 / 255)
    images[0, 0, 0, 0] = 0
    engine = GradientEngine([at.Model(module)], images.shape[1:], "bf16", "cpu")
    assert engine.variants["WrappedModule"].endswith("+cpu-kernels")
    flags = at.attack("fgsm").run(module, images, [0, 1], precision="bf16", device="cpu").flags
    assert "NaN" in flags[0] and flags[1] == ""


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "mobilenetv2_050", "convnext_atto", "regnety_002"])
def test_surrogate_gradient_with_cpu_kernels_matches_pytorch(name):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=10)
    images, logit_gradient = torch.rand(4, 3, 64, 64), torch.randn(4, 10)
    with torch.no_grad():
        for _ in range(10):  # updates the running statistics
            module(images)
    (surrogate,) = GradientEngine([at.Model(module.eval())], (3, 64, 64), "fp32", "cpu").surrogates
    with torch.profiler.profile() as profile:
        _, pullback = surrogate.forward(images, HookPlan())
        actual = pullback(logit_gradient)
    (expected,) = torch.autograd.grad(module(images.requires_grad_()), images, logit_gradient)
    assert "aten::conv2d" not in get_op_names(profile)
    # Rounding can change the sign of a ReLU input near zero.
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("spec", ["sgm", "linbp", "bpa", "ghost", "fia:samples=2", "bfa:samples=2"])
def test_edits_and_feature_losses_with_cpu_kernels_match_float64(spec):
    torch.manual_seed(0)
    module = timm.create_model("resnet18", zero_init_last=False).eval()
    images, labels = make_noise_images(2, shape=(3, 64, 64)), [1, 2]
    attack = at.attack(spec, steps=1, step_size="eps")
    attack(module, images, labels, precision="fp32", device="cpu")  # the profiled call uses the cached copy
    with torch.profiler.profile() as profile:
        actual = attack(module, images, labels, ids=[0, 1], precision="fp32", device="cpu")
    assert "FrozenConv2dBackward" in get_op_names(profile)
    expected = attack(module, images.double(), labels, ids=[0, 1], device="cpu")
    assert ((actual - expected).abs() < 1e-4).float().mean() > 0.99
