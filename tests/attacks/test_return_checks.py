"""A user's part that returns the wrong type or shape raises an InputError that names it."""

import pytest
import torch
from nets import make_noise_images, make_small_net

import advtransfer as at
from advtransfer.attacks import (
    Attack,
    Edit,
    Estimator,
    FeatureImportance,
    Loss,
    MetaGradient,
    Method,
    Update,
    VarianceTuning,
    View,
)

# With two images, a bare tensor would unpack into (tensor, state) without an error.
IMAGES, LABELS = make_noise_images(2), [0, 1]
INVALID_STEP_RESULTS = {
    "bare tensor": lambda tensor, state: tensor,
    "None": lambda tensor, state: None,
    "wrong shape": lambda tensor, state: (tensor[0], state),
    "wrong order": lambda tensor, state: (state, tensor),
    "no state": lambda tensor, state: (tensor, None),
}


def run_attack(attack):
    return attack([make_small_net(0), make_small_net(1)], IMAGES, LABELS)


@pytest.mark.parametrize("mistake", INVALID_STEP_RESULTS)
def test_invalid_step_result_names_part_and_expected_tuple(mistake):
    make_result = INVALID_STEP_RESULTS[mistake]

    class MyUpdate(Update):
        def apply(self, direction, state, context):
            return make_result(direction, state)

    class MyEstimator(Estimator):
        def estimate(self, gradient, images, state, context):
            return make_result(images, state)

    class MyMethod(Method):
        def move(self, images, state, context):
            return make_result(images, state)

        def count_passes(self, model_count):
            return 0

    cases = [
        ("MyUpdate.apply", at.attack("fgsm", updates=MyUpdate())),
        ("MyEstimator.estimate", at.attack("fgsm", estimator=MyEstimator())),
        ("MyEstimator.estimate", at.attack("fgsm", estimator=VarianceTuning(centre=MyEstimator()))),
        ("MyMethod.move", Attack(method=MyMethod())),
        ("MyMethod.move", Attack(method=MetaGradient(base=MyMethod(), inner_steps=0))),
    ]
    for hook_name, attack in cases:
        with pytest.raises(at.InputError) as error:
            run_attack(attack)
        assert f"{hook_name} must return a tuple (tensor of shape (2, 3, 12, 12), state)" in str(error.value)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda batch: None, r"a tensor of shape \(2, 3, 12, 12\), but returned None"),
        (lambda batch: batch[:, :, 1:], r"a tensor of shape \(2, 3, 12, 12\), but .* \(2, 3, 11, 12\)"),
        (torch.Tensor.detach, "a tensor with a gradient"),
    ],
)
def test_invalid_view_result_names_view(transform, message):
    class MyView(View):
        def apply(self, batch, view_index, rng):
            return transform(batch)

    with pytest.raises(at.InputError, match=f"MyView.apply must return {message}"):
        run_attack(at.attack("fgsm", views=MyView()))


@pytest.mark.parametrize(
    "select_hooks", [lambda ops: None, lambda ops: ops, lambda ops: [(op.name, abs) for op in ops]]
)
def test_invalid_edit_result_names_edit(select_hooks):
    class MyEdit(Edit):
        def taps(self, surrogate, rng):
            return select_hooks(surrogate.wiring.find_ops("conv2d"))

    with pytest.raises(at.InputError, match=r"MyEdit\.taps must return an iterable of \(op, hook\) pairs"):
        run_attack(at.attack("fgsm", edits=MyEdit()))


def test_loss_reduced_over_rows_names_loss():
    class MyLoss(Loss):
        def of(self, logits, classes):
            return torch.nn.functional.cross_entropy(logits, classes)

    with pytest.raises(at.InputError, match=r"MyLoss\.of must return a tensor of shape \(2,\)"):
        run_attack(at.attack("fgsm", loss=MyLoss()))


@pytest.mark.parametrize(
    "corrupt_weights",
    [
        lambda weights: None,
        lambda weights: weights[0],
        lambda weights: weights[:1],
        lambda weights: [tensor[:1] for tensor in weights],
        lambda weights: [tensor[:, :2] for tensor in weights],
    ],
    ids=["None", "bare tensor", "too few tensors", "too few rows", "wrong channel count"],
)
def test_invalid_feature_weights_name_loss(corrupt_weights):
    class MyLoss(FeatureImportance):
        def weights(self, gradient, context):
            return corrupt_weights(super().weights(gradient, context))

    with pytest.raises(at.InputError, match=r"MyLoss\.weights must return a list of one tensor per surrogate"):
        run_attack(at.attack("fgsm", loss=MyLoss(samples=1)))


def test_feature_weights_may_broadcast_over_positions():
    class ChannelImportance(FeatureImportance):
        def weights(self, gradient, context):
            return [tensor.mean((2, 3), keepdim=True) for tensor in super().weights(gradient, context)]

    assert not torch.equal(run_attack(at.attack("fgsm", loss=ChannelImportance(samples=1))), IMAGES)


def test_feature_scores_reduced_over_rows_name_loss():
    class MyLoss(FeatureImportance):
        def score_features(self, features, weights):
            return (features * weights).sum()

    with pytest.raises(at.InputError, match=r"MyLoss\.score_features must return a tensor of shape \(2,\)"):
        run_attack(at.attack("fgsm", loss=MyLoss(samples=1)))


@pytest.mark.parametrize(
    ("base_class", "name"),
    [(FeatureImportance, "passes"), (at.attacks.Warp, "view_count"), (at.attacks.CurrentPoint, "gradient_call_count")],
)
def test_count_defined_as_method_suggests_property(base_class, name):
    part_class = type("MyPart", (base_class,), {"__module__": __name__, name: lambda self: 1})
    with pytest.raises(at.InputError, match=rf"MyPart\.{name} must be a property .* @property"):
        part_class()


def test_attack_function_with_wrong_shape_is_named():
    def crop_images(model, images, labels, eps):
        return images[:, :, 1:]

    with pytest.raises(at.InputError, match=r"crop_images must return a tensor of shape \(2, 3, 12, 12\)"):
        run_attack(at.attack(crop_images))
