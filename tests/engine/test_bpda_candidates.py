"""BPDA candidates restore the gradient of the unmasked network, and a plain network has none."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import CLASSES, WrappedModule, make_hybrid_net, make_noise_images, make_small_net
from skimage.transform import resize
from torch import nn

import advtransfer as at
from advtransfer.engine.bpda import list_bpda_candidates
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.tracing.hooks import HookPlan

IMAGES = make_noise_images(4)
LEVELS = torch.linspace(-1, 1, 65)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


class RoundWithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.mul(64).round_().div_(64)


def round_rows_in_numpy(x):
    return torch.stack([torch.from_numpy(row.round(2).transpose(2, 0, 1)) for row in x.permute(0, 2, 3, 1).numpy()])


@torch.inference_mode()
def copy_rows_in_inference_mode(x):
    output = torch.zeros_like(x)
    for index, row in enumerate(x):
        output[index].copy_(row)
    return output


def add_inner_gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        x.square().sum().backward()
    return (x + 0.001 * x.grad).detach()


def convert_to_one_hot(logits):
    return F.one_hot(logits.argmax(1), logits.shape[1]).float()


ACTIVATION_MASKS = {
    "round": lambda x: (x * 64).round() / 64,
    "floor division": lambda x: x // 0.02 * 0.02,
    "remainder": lambda x: x - x % 0.02,
    "bit shift": lambda x: ((x * 256).int() >> 2 << 2) / 256,
    "nearest level": lambda x: LEVELS[(x[..., None] - LEVELS).abs().argmin(-1)],
    "thermometer": lambda x: (x[..., None] > LEVELS).sum(-1) / 32 - 1,
    "sine": lambda x: x + 0.002 * torch.sin(3000 * x),
    "detach": lambda x: 2 * x.detach() - x,
    "data": lambda x: torch.autograd.Variable(x.data),
    "inference mode": copy_rows_in_inference_mode,
    "reversed backward": ReverseGradient.apply,
    "missing backward": RoundWithoutBackward.apply,
    "numpy": round_rows_in_numpy,
    "list": lambda x: x.new_tensor(x.tolist()),
    "nan gradient": lambda x: torch.where(x > 9, x.sqrt(), x),
    "inner gradient": add_inner_gradient,
}


def make_masked_model(mask):
    """Return `make_small_net(0)` with `mask` applied after its tanh."""
    layers = list(make_small_net(0))
    module = nn.Sequential(*layers[:3], WrappedModule(nn.Sequential(*layers[3:]), before=mask))
    return at.Model(module.eval(), name="masked", classes=CLASSES)


def compute_gradient(model, images=IMAGES):
    images = images.clone().requires_grad_()
    logits = model(images)
    return torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), images)[0]


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def get_candidate(model, label):
    candidates = {candidate.model.name: candidate for candidate in list_bpda_candidates(model, IMAGES)}
    return candidates[f"{model.name} (bpda: {label})"]


@pytest.mark.parametrize("name", ACTIVATION_MASKS)
def test_op_repair_keeps_logits_and_restores_gradient(name):
    model = make_masked_model(ACTIVATION_MASKS[name])
    candidate = get_candidate(model, "ops").model
    images = make_noise_images(3, seed=1)
    with torch.no_grad():
        expected_logits = model(images)
    torch.testing.assert_close(candidate(images.clone().requires_grad_()), expected_logits)
    expected_gradient = compute_gradient(make_small_net(0), images)
    assert compute_relative_error(compute_gradient(candidate, images), expected_gradient) < 0.25


@pytest.mark.parametrize(
    "binarize",
    [torch.sign, lambda x: (1e4 * x).tanh(), lambda x: (1e4 * x).clamp(-1, 1), lambda x: torch.where(x < 0, -1.0, 1.0)],
)
def test_step_function_gets_gradient_in_its_direction(binarize):
    gradient = compute_gradient(get_candidate(make_masked_model(binarize), "ops").model)
    assert F.cosine_similarity(gradient.flatten(), compute_gradient(make_small_net(0)).flatten(), 0) > 0.5


def test_input_bypass_fits_resize_and_channel_order():
    def preprocess(x):
        return F.interpolate(x.flip(1), 24, mode="bilinear") * 2

    def resize_in_numpy(x):
        return torch.from_numpy(2 * resize(x.numpy()[:, ::-1], (*x.shape[:2], 24, 24), order=1, mode="edge"))

    net = make_small_net(0)
    candidate = get_candidate(at.Model(WrappedModule(net, before=resize_in_numpy)), "input").model
    gradient, expected = compute_gradient(candidate), compute_gradient(WrappedModule(net, before=preprocess))
    assert F.cosine_similarity(gradient.flatten(), expected.flatten(), 0) > 0.99


@pytest.mark.parametrize(
    "postprocess", [convert_to_one_hot, lambda y: y.mul_(1000), lambda y: torch.tensor(y.numpy().round(3) * 9)]
)
def test_output_bypass_returns_logits_of_last_layer(postprocess):
    net = make_small_net(0)
    candidate = get_candidate(at.Model(WrappedModule(net, postprocess), classes=CLASSES), "output").model
    assert candidate.classes == tuple(CLASSES)
    with torch.no_grad():
        torch.testing.assert_close(candidate(IMAGES), net(IMAGES))
    torch.testing.assert_close(compute_gradient(candidate), compute_gradient(net))


def test_output_bypass_requires_same_predictions():
    assert list_bpda_candidates(at.Model(WrappedModule(make_small_net(0), torch.neg)), IMAGES) == []


@pytest.mark.parametrize(
    "model",
    [
        at.Model(make_small_net(0), mean=0.4, std=0.2, size=20),
        at.Model(make_hybrid_net(0)),
        at.Model(WrappedModule(make_small_net(0), lambda y: y.softmax(1))),
        at.Model(WrappedModule(make_small_net(0), before=lambda x: F.interpolate(x, 20, mode="bicubic")[..., 3:] - 1)),
        at.Model(make_small_net(0, classes=1), outputs="logits"),
        make_masked_model(lambda x: x + ((x * 64).round() / 64 - x).detach()),
        make_masked_model(lambda x: torch.where(x > 0, x, 0)),
    ],
)
def test_model_with_usable_gradient_has_no_candidates(model):
    assert list_bpda_candidates(model, IMAGES) == []


def test_exported_program_is_repaired(tmp_path):
    module = WrappedModule(make_small_net(0), convert_to_one_hot, ACTIVATION_MASKS["round"]).eval()
    torch.export.save(torch.export.export(module, (IMAGES[:1],)), tmp_path / "masked.pt2")
    candidate = get_candidate(at.load_model(tmp_path / "masked.pt2"), "output")
    assert "torch.round in forward" in candidate.cause
    assert compute_relative_error(compute_gradient(candidate.model), compute_gradient(make_small_net(0))) < 0.1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_int8_layer_gets_gradient_of_float_weights():
    net = make_small_net(0)
    model = at.Model(torch.ao.quantization.quantize_dynamic(net, {nn.Linear}), gradients=False)
    candidate = get_candidate(model, "ops").model
    assert candidate.traits.gradients
    assert compute_relative_error(compute_gradient(candidate), compute_gradient(net)) < 0.05


def test_candidate_runs_in_optimized_variant():
    candidate = get_candidate(make_masked_model(round_rows_in_numpy), "ops").model
    engine = GradientEngine([candidate], IMAGES.shape[1:], "fp32", "cpu")
    with engine.activate():
        _, pullback = engine.surrogates[0].forward(IMAGES, HookPlan([]))
        gradient = pullback(torch.tensor([1.0, -1, 0, 0]).expand(len(IMAGES), -1))
    assert engine.variants[candidate.name] == "fp32+folded-batch-norm+channels-last+cpu-kernels"
    assert compute_relative_error(gradient, compute_gradient(make_small_net(0))) < 0.05


def test_module_state_holds_no_graph():
    class RecordingModule(WrappedModule):
        def forward(self, x):
            self.last_input = x.detach()
            with torch.no_grad():
                self.total.add_(x.sum())
            return super().forward(self.last_input)

    module = RecordingModule(make_small_net(0)).train()
    module.total = nn.Buffer(torch.zeros(()))
    expected_state = copy.deepcopy(module.state_dict())
    assert len(list_bpda_candidates(at.Model(module), IMAGES)) == 1
    torch.testing.assert_close(module.state_dict(), expected_state, rtol=0, atol=0)
    assert module.training and not module.total.requires_grad and not hasattr(module, "last_input")
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())
