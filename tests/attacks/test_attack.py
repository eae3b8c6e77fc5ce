"""Calling an `Attack` from Python with invalid input and unusual models."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from nets import WrappedModule, make_noise_images, make_small_net

import advtransfer as at
from advtransfer.attacks import Ascent, Attack, View
from advtransfer.engine.surrogate import SurrogateRunner

IMAGES, LABELS = make_noise_images(4), torch.tensor([0, 1, 2, 3])
ATTACK = at.attack("mi-fgsm:steps=3", eps=9 / 255, precision="fp32")


@pytest.fixture(scope="module")
def reference_output():
    return ATTACK(make_small_net(0), IMAGES, LABELS)


def compute_match_fraction(actual, expected):
    return float(((actual - expected).abs() < 1e-3).float().mean())


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ((IMAGES - 0.5) / 0.25, r"-2(, | to )2"),
        (IMAGES * torch.nan, "nan"),
        ((IMAGES * 255).byte(), "uint8"),
        (IMAGES.permute(0, 2, 3, 1), "channels.last"),
        (IMAGES[0], r"\(N, C, H, W\)"),
        (IMAGES.numpy(), "from_numpy"),
    ],
)
def test_attack_rejects_invalid_images(images, message):
    with pytest.raises(at.InputError, match=message):
        ATTACK(make_small_net(0), images, LABELS)


def test_attack_clamps_pixels_within_range_tolerance(reference_output):
    assert torch.equal(ATTACK(make_small_net(0), IMAGES - 3e-8 * (IMAGES == 0), LABELS), reference_output)


@pytest.mark.parametrize("shape", [(0, 3, 12, 12), (2, 3, 9, 17), (2, 1, 12, 12)])
@pytest.mark.parametrize("spec", ["ti-dim", "vr-fgsm"])
def test_attack_accepts_empty_non_square_and_grayscale_batches(spec, shape):
    image_count, channel_count = shape[:2]
    images, labels = make_noise_images(image_count, shape=shape[1:]), LABELS[:image_count]
    model = make_small_net(0, channels=channel_count)
    adversarial = at.attack(spec)(model, images, labels)
    assert adversarial.shape == shape and (adversarial != images).flatten(1).any(1).all()
    assert at.evaluate(model, images, adversarial, labels).images == image_count


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attack_accepts_half_precision_model_and_preserves_its_dtype(dtype, reference_output):
    model = make_small_net(0).to(dtype)
    assert compute_match_fraction(ATTACK(model, IMAGES, LABELS), reference_output) > 0.9
    assert model[0].weight.dtype == dtype


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_approximates_fp32(precision, reference_output):
    adversarial = ATTACK(make_small_net(0), IMAGES, LABELS, precision=precision)
    assert compute_match_fraction(adversarial, reference_output) > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [0, 1, 4, 3]}, "label of image c is 4"),
        ({"labels": [0, -100, 2, 3]}, "label of image b is -100"),
        ({"labels": [0, 1]}, r"4 \w+ class indices"),
        ({"labels": LABELS, "targets": [1, 2, 3, 3]}, "target of image d equals its label"),
    ],
)
def test_attack_rejects_invalid_labels_and_targets(arguments, message):
    with pytest.raises(at.InputError, match=message):
        ATTACK(make_small_net(0), IMAGES, ids="abcd", **arguments)


def capture_module_state(module):
    parameters = [
        (parameter.requires_grad, None if parameter.grad is None else parameter.grad.tolist())
        for parameter in module.parameters()
    ]
    layers = [(layer.training, len(layer._forward_hooks), len(layer._backward_hooks)) for layer in module.modules()]
    return parameters, layers, [tensor.tolist() for tensor in module.state_dict().values()]


@pytest.mark.parametrize("should_fail", [False, True])
def test_attack_uses_eval_mode_and_restores_module_state(should_fail, reference_output):
    def preprocess_images(images):
        return 1 / 0 if should_fail and images.requires_grad else images

    model = WrappedModule(make_small_net(0), before=preprocess_images).train()
    model.module[3].eval().requires_grad_(False)
    model.module[0].weight.grad = torch.ones_like(model.module[0].weight)
    model.module[2].register_forward_hook(lambda *_: None)
    initial_state = capture_module_state(model)
    if should_fail:
        with pytest.raises(at.InputError, match="division by zero"):
            ATTACK(model, IMAGES, LABELS)
    else:
        assert torch.equal(ATTACK(model, IMAGES, LABELS), reference_output)
    assert capture_module_state(model) == initial_state


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_attack_ignores_caller_grad_and_autocast_modes(mode, reference_output):
    model = make_small_net(0)
    with mode():
        assert torch.equal(ATTACK(model, IMAGES.clone(), LABELS.clone()), reference_output)


@pytest.mark.parametrize("activation", [lambda logits: logits, lambda logits: logits.softmax(1)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cross_entropy_gradient_does_not_underflow_on_confident_model(activation, precision):
    model = make_small_net(0)
    labels = model(IMAGES).argmax(1)
    confident_model = WrappedModule(model, lambda logits: activation(logits * 40_000))
    assert (model(IMAGES).topk(2).values.diff() * -40_000).min() > 200
    expected = at.attack("fgsm:loss=margin", precision="fp32")(model, IMAGES, labels)
    actual = at.attack("fgsm", precision=precision)(confident_model, IMAGES, labels)
    assert compute_match_fraction(actual, expected) > 0.95


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (WrappedModule(make_small_net(0), before=torch.Tensor.detach), "zero gradient"),
        (WrappedModule(make_small_net(0), before=lambda images: (images * 255).round() / 255), "zero gradient"),
        (WrappedModule(make_small_net(0), lambda logits: logits * torch.nan), "NaN"),
        (
            [make_small_net(1), WrappedModule(make_small_net(0), torch.Tensor.detach)],
            "WrappedModule gives zero gradient",
        ),
    ],
)
def test_attack_raises_if_gradient_is_zero_or_nan_on_every_image(model, message):
    with pytest.raises(at.InputError, match=message):
        ATTACK(model, IMAGES, LABELS)


def test_nan_on_one_image_is_flagged_and_does_not_affect_other_images(reference_output):
    def inject_nan_for_black_images(images):
        return images + 0 * images.mean((1, 2, 3), keepdim=True).log()

    images = torch.cat([torch.zeros_like(IMAGES[:1]), IMAGES[1:]])
    model = WrappedModule(make_small_net(0), before=inject_nan_for_black_images)
    with pytest.warns(RuntimeWarning, match=r"image 0 \(NaN"):
        adversarial = ATTACK(model, images, LABELS)
    assert torch.equal(adversarial[1:], reference_output[1:]) and adversarial.isfinite().all()
    assert at.evaluate(model, images, adversarial, LABELS).flagged == 1


@pytest.mark.parametrize(
    "format_output",
    [
        lambda logits: (logits, logits * 0),
        lambda logits: {"features": logits * 0, "logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: logits.softmax(1),
        lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True),
        lambda logits: logits.log_softmax(1),
    ],
)
def test_attack_accepts_common_output_formats(format_output, reference_output):
    adversarial = ATTACK(WrappedModule(make_small_net(0), format_output), IMAGES, LABELS)
    assert compute_match_fraction(adversarial, reference_output) > 0.995


def test_gradient_includes_preprocessing_of_each_ensemble_member():
    first_net, second_net = make_small_net(0), make_small_net(1)
    manual_models = [
        WrappedModule(first_net, before=lambda images: (images - 0.5) / 0.2),
        WrappedModule(second_net, before=lambda images: F.interpolate(images, 20, mode="bilinear", antialias=True)),
    ]
    actual = ATTACK([at.Model(first_net, mean=0.5, std=0.2), at.Model(second_net, size=20)], IMAGES, LABELS)
    assert compute_match_fraction(actual, ATTACK(manual_models, IMAGES, LABELS)) > 0.995


def test_ensemble_aligns_classes_by_name_or_raises(reference_output):
    model = at.Model(make_small_net(0), classes=list("abcd"))
    reversed_model = at.Model(WrappedModule(make_small_net(0), lambda logits: logits.flip(1)), classes=list("dcba"))
    assert compute_match_fraction(ATTACK([model, reversed_model], IMAGES, LABELS), reference_output) > 0.995
    for incompatible_model in (at.Model(make_small_net(1), classes=list("wxyz")), make_small_net(1, classes=7)):
        with pytest.raises(at.InputError, match="ensemble"):
            ATTACK([model, incompatible_model], IMAGES, LABELS)


def test_in_place_weight_change_invalidates_model_cache():
    model = make_small_net(0)
    ATTACK(model, IMAGES, LABELS)
    for weight, new_weight in zip(model.state_dict().values(), make_small_net(1).state_dict().values(), strict=True):
        weight.data.copy_(new_weight)
    assert torch.equal(ATTACK(model, IMAGES, LABELS), ATTACK(make_small_net(1), IMAGES, LABELS))


class UncopyableModule(WrappedModule):
    def __deepcopy__(self, memo):
        raise TypeError("cannot be copied")


class SkipAroundBatchNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_small_net(0)

    def forward(self, images):
        convolved = self.net[0](images)
        features = self.net[1](convolved) + convolved
        for layer in list(self.net)[2:]:
            features = layer(features)
        return features


@pytest.mark.parametrize(
    "model",
    [
        UncopyableModule(make_small_net(0)),
        SkipAroundBatchNorm(),
        WrappedModule(make_small_net(0), before=lambda images: images.view(-1).view(images.shape)),
    ],
    ids=["no copy", "no batch norm folding", "no channels-last"],
)
def test_gradient_is_correct_for_model_that_cannot_be_optimized(model):
    images = IMAGES.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images), LABELS), images)
    expected = (IMAGES + 8 / 255 * gradient.sign()).clamp(0, 1)
    actual = at.attack("fgsm", eps=8 / 255, precision="fp32")(model, IMAGES, LABELS)
    assert compute_match_fraction(actual, expected) > 0.995


def test_out_of_memory_reduces_micro_batch_without_changing_result(monkeypatch):
    attack, original_forward = at.attack("vr-igsm:samples=5"), SurrogateRunner.forward
    expected = attack.run(make_small_net(0), IMAGES.double(), LABELS)

    def forward_with_memory_limit(self, batch, hook_plan):
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        return original_forward(self, batch, hook_plan)

    monkeypatch.setattr(SurrogateRunner, "forward", forward_with_memory_limit)
    actual = attack.run(make_small_net(0), IMAGES.double(), LABELS)
    assert torch.equal(actual.images, expected.images) and torch.equal(actual.passes, expected.passes)


def test_user_view_equals_transformation_inside_model():
    class HorizontalFlip(View):
        def apply(self, batch, view_index, rng):
            return batch.flip(3)

    actual = Attack(method=Ascent(views=[HorizontalFlip()]), steps=1)(make_small_net(0), IMAGES.double(), LABELS)
    flipping_model = WrappedModule(make_small_net(0), before=lambda images: images.flip(3))
    assert torch.equal(actual, at.attack("fgsm")(flipping_model, IMAGES.double(), LABELS))
