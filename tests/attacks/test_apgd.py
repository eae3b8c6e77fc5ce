"""APGD and the DLR loss against their definitions, and APGD and Square Attack against pyautoattack."""

import pytest
import torch
import torch.nn.functional as F
from helpers import import_peer, load_first_images
from nets import make_noise_images, make_small_net

import advtransfer as at
from advtransfer.attacks import Dlr, Margin, RandomStreams
from advtransfer.attacks.methods.apgd import _list_checkpoints
from advtransfer.attacks.pass_budget import fit_to_pass_budget
from advtransfer.engine.gradients import GradientEngine

IMAGES = make_noise_images(4)
LOGITS = torch.tensor([[1.0, 7.0, 4.0, -3.0, 2.0]])


def test_checkpoints_of_100_steps():
    assert _list_checkpoints(100) == {22: 22, 41: 19, 57: 16, 70: 13, 80: 10, 87: 7, 93: 6, 99: 6}


def test_second_step_has_momentum():
    model, clean = make_small_net(0).double(), IMAGES.double()
    labels = model(clean).argmax(1)
    attack = at.attack("apgd:step_size=0.2", eps=0.3, norm="l2").replace(random_start=False)

    def take_step(images):
        images = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(images), labels), images)
        return attack.threat.project(images + 0.2 * F.normalize(gradient.flatten(1)).view_as(clean), clean).detach()

    first = take_step(clean)
    second = attack.threat.project(first + 0.75 * (take_step(first) - first) + 0.25 * (first - clean), clean)
    inputs = []
    model.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0].detach().clone()))
    attack.replace(steps=15)(model, clean, labels, device="cpu")
    iterates = [batch for batch in inputs if len(batch) == len(clean)]
    torch.testing.assert_close(iterates[:3], [clean, first, second])


def test_dlr_divides_margin_by_spread_of_three_largest_logits():
    assert Dlr().of(LOGITS, torch.tensor([1])).item() == pytest.approx((4 - 7) / (7 - 2))
    assert Dlr().of(LOGITS[:, :3], torch.tensor([2])).item() == pytest.approx((7 - 4) / (7 - 1))
    assert Dlr().of(LOGITS[:, :2], torch.tensor([1])).item() == 1 - 7


def test_rival_dlr_divides_by_spread_to_mean_of_third_and_fourth_logits():
    classes, rival_classes = torch.tensor([1]), torch.tensor([0])
    assert Dlr().compute_rival_loss(LOGITS, classes, rival_classes).item() == pytest.approx((1 - 7) / (7 - 1.5))
    for class_count in (2, 3):
        assert Dlr().compute_rival_loss(LOGITS[:, :class_count], classes, rival_classes).item() == 1 - 7


def test_dlr_has_gradient_for_class_of_rank_three():
    logits = LOGITS.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(Dlr().of(logits, torch.tensor([4])), logits)
    assert gradient[0].tolist() == pytest.approx([0, 0.2, 0, 0, -0.2])


@pytest.mark.parametrize("class_count", [2, 3, 4])
@pytest.mark.parametrize("spec", ["apgd", "apgd-dlr", "apgd-t", "apgd:loss=margin,views=gaussian-noise(samples=2)"])
def test_attack_moves_margin_for_few_classes(spec, class_count):
    model, attack = make_small_net(0, classes=class_count), at.attack(spec, steps=6)
    ranking = model(IMAGES).argsort(1, descending=True)
    labels, targets = ranking[:, 0], ranking[:, -1]
    untargeted, targeted = attack(model, IMAGES, labels), attack(model, IMAGES, labels, targets=targets)
    assert (Margin().of(model(untargeted), labels) > Margin().of(model(IMAGES), labels)).all()
    assert (Margin().of(model(targeted), targets) < Margin().of(model(IMAGES), targets)).all()


@pytest.mark.parametrize("stop_early", [False, True])
def test_success_that_victim_rejects_does_not_skip_later_rivals(stop_early):
    model = make_small_net(0)
    labels = model(IMAGES).argmin(1)  # the surrogate misclassifies every image
    engine, rng = GradientEngine([at.Model(model)], IMAGES.shape[1:], "fp32"), RandomStreams(tuple("abcd"))
    attack = at.attack("apgd-t:steps=2,rivals=3", stop_early=stop_early)
    result = attack.run_on_engine(engine, IMAGES, labels, False, rng, lambda _, rows: F.one_hot(labels[rows], 4))
    assert result.passes.tolist() == [6] * 4 and result.queries.max() <= attack.count_queries()
    assert attack.run_on_engine(engine, IMAGES, labels, False, rng).passes.max() <= 2


def test_budget_changes_steps_and_keeps_step_size():
    for spec, budget, expected_steps in [("apgd", 30, 30), ("apgd-t", 90, 10), ("apgd:steps=5", 30, 5)]:
        fitted = fit_to_pass_budget(at.attack(spec, 8 / 255), budget, 1)
        assert (fitted.steps, fitted.absolute_step_size) == (expected_steps, 16 / 255)
    assert fit_to_pass_budget(at.attack("apgd-t"), 17, 1) is None


@pytest.mark.parametrize(
    ("spec", "norm", "eps"),
    [
        ("apgd:steps=20", "linf", 3 / 255),
        ("apgd:steps=20", "l2", 0.3),
        ("square:queries=300", "linf", 8 / 255),
        ("square:queries=300", "l2", 1.0),
    ],
)
def test_robust_accuracy_agrees_with_pyautoattack(data_directory, cifar_cards, spec, norm, eps):
    model = at.load_model(cifar_cards["lenet"]).requires_grad_(False)
    images, labels = load_first_images(data_directory / "cifar10/test.parquet", 64, 32)
    attack, settings = at.attack(spec, eps, norm), {"norm": norm.capitalize(), "eps": eps, "seed": 0, "device": "cpu"}
    if spec.startswith("apgd"):
        peer = import_peer("pyautoattack.autopgd_base").APGDAttack(model, n_iter=attack.steps, **settings)
    else:
        peer = import_peer("pyautoattack.square").SquareAttack(model, n_queries=attack.steps, **settings)
    with torch.random.fork_rng():
        batches = images, peer.perturb(images, labels), attack(model, images, labels)
    clean_count, expected_count, actual_count = (int((model(batch).argmax(1) == labels).sum()) for batch in batches)
    assert 0 < expected_count < clean_count - 10 and abs(actual_count - expected_count) <= 4
