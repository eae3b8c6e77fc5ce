import copy
import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from helpers import read_results
from nets import CLASSES, WrappedModule, make_noise_images, make_small_net, make_stripe_images
from scipy.special import softmax

import advtransfer as at

IMAGES, NET = make_noise_images(5), make_small_net(0).requires_grad_(False)
LOGITS = NET(IMAGES)
LABELS = LOGITS.argmax(1)
SETTINGS = {"scale": 1.0}


@dataclass
class Classifier:
    net: torch.nn.Module
    call_count: int = 0

    def __call__(self, images):
        self.call_count += 1
        return self.net(images)


def predict_with_global_settings(images):
    return NET(images * SETTINGS["scale"])


def compute_digest_after_call(function):
    model = at.Model(function, classes=4)
    model(IMAGES)
    return model.compute_digest()


def run_fgsm_study(victim, out="run", **settings):
    settings = {"images": "photos", "surrogate": "a.yaml", "attack": "fgsm"} | settings
    return at.run_study(at.Study(victim=victim, **settings), out)


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize(
    ("function", "has_gradients"),
    [
        (lambda x: NET(x), True),
        (lambda x: NET(x).softmax(1), True),
        (lambda x: [NET(image[None])[0] for image in x], True),
        (lambda x: {"logits": NET(x), "version": None}, True),
        (Classifier(NET), True),
        (lambda x: NET(x).numpy(), False),
        (lambda x: NET(x).tolist(), False),
        (lambda x: NET(x).softmax(1).tolist(), False),
        (lambda x: softmax(np.asarray(NET(x)), 1).astype(np.float64), False),
        (lambda x: [NET(image[None]).numpy() for image in x], False),
        (lambda x: (NET(x).argmax(1).numpy(), NET(x).numpy()), False),
        (lambda x: NET(torch.from_numpy(x.astype(np.float32))).numpy(), False),
    ],
)
def test_scores_in_any_container_give_the_same_probabilities(function, has_gradients, batch_size):
    model = at.Model(function)
    logits = model(IMAGES[:batch_size].clone().requires_grad_())
    torch.testing.assert_close(logits.softmax(1), LOGITS[:batch_size].softmax(1))
    assert model.has_scores
    assert model.traits.gradients == logits.requires_grad == has_gradients


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize(
    "convert_labels",
    [
        lambda labels: labels,
        lambda labels: labels.squeeze().numpy().astype(np.uint8),
        lambda labels: labels[:, None].tolist(),
        lambda labels: list(labels),
        lambda labels: np.eye(4, dtype=bool)[labels.numpy()],
        lambda labels: [CLASSES[label].upper() for label in labels],
        lambda labels: np.array(CLASSES, object)[labels.numpy()],
    ],
)
def test_labels_become_one_hot_logits(convert_labels, batch_size):
    expected = torch.tensor([3, 0, 2, 1, 3])[:batch_size]
    model = at.Model(lambda x: convert_labels(expected), classes=CLASSES)
    assert torch.equal(model(IMAGES[:batch_size]), 100 * torch.eye(4)[expected])
    assert not model.has_scores and not model.traits.gradients
    assert not model.replace_traits(mean=0.5).has_scores


def test_module_that_returns_labels_must_declare_them():
    module = WrappedModule(NET, after=lambda logits: logits.argmax(1))
    with pytest.raises(at.InputError, match="outputs to 'labels'"):
        at.Model(module)(IMAGES)
    model = at.Model(module, outputs="labels", classes=4)
    assert not model.has_scores and not model.traits.gradients
    assert torch.equal(model(IMAGES).argmax(1), LABELS)


@pytest.mark.parametrize(
    ("function", "traits", "message"),
    [
        (lambda x: [0] * len(x), {}, "Set classes"),
        (lambda x: [4] * len(x), {"classes": 4}, "label 4, but the known class indices are 0 to 3"),
        (lambda x: [-1] * len(x), {"classes": 4}, "label -1"),
        (lambda x: ["cat"] * len(x), {"classes": CLASSES}, "class name 'cat'"),
        (lambda x: [0.0] * len(x), {}, "or 'labels'"),
        (lambda x: [[0.0, 1.0]], {}, "1 rows for 5 images"),
        (lambda x: None, {}, "returned None"),
        (lambda x: NET(x), {"classes": 5}, "4 outputs, but its class count is 5"),
        (lambda x: 1 / 0, {}, "ZeroDivisionError"),
        (Classifier, {}, "must be an instance"),
    ],
)
def test_invalid_function_raises_an_error_that_names_the_cause(function, traits, message):
    with pytest.raises(at.InputError, match=message):
        at.evaluate(at.Model(function, **traits), IMAGES, IMAGES)


def test_evaluate_accepts_a_prediction_above_the_largest_label():
    scores = at.evaluate(lambda x: np.where(x.flatten(1).amax(1) > 0, 1, 7), IMAGES, IMAGES * 0, [1] * 5)
    assert (scores.correct, scores.fooled, scores.top5_rate) == (5, 5, 1)


@pytest.mark.parametrize(
    "make_function",
    [
        lambda net: lambda x: net(x),
        lambda net: net.forward,
        Classifier,
        lambda net: partial(torch.nn.Module.__call__, net),
    ],
)
def test_attack_through_a_function_equals_that_on_its_module_and_leaves_it_unchanged(make_function):
    net = make_small_net(0).train()
    state_dict, attack = copy.deepcopy(net.state_dict()), at.attack("mi-fgsm", precision="fp32")
    model = at.Model(make_function(net)).double().eval().requires_grad_(False)
    actual = attack(model, IMAGES, LABELS)
    assert (actual == attack(NET, IMAGES, LABELS)).float().mean() > 0.99
    model(IMAGES.clone().requires_grad_()).sum().backward()
    torch.testing.assert_close(net.state_dict(), state_dict, rtol=0, atol=0)
    assert all(layer.training for layer in net.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in net.parameters())


def test_function_with_a_numpy_step_is_a_victim_but_not_a_surrogate():
    def predict(images):
        return NET(torch.from_numpy(np.clip(images.numpy(), 0, 1)))

    torch.testing.assert_close(at.Model(predict)(IMAGES.clone().requires_grad_()), LOGITS)
    with pytest.raises(at.InputError, match="gradient"):
        at.attack("fgsm")(predict, IMAGES, LABELS)


def test_digest_covers_code_and_data_but_not_call_counters(monkeypatch):
    def make_function(net=NET, offset=0.0, rounding=torch.round):
        batch_sizes, offsets = [], np.array([offset], np.float32)

        def predict(images):
            batch_sizes.append(len(images))
            return net(rounding(images * 31) / 31 + torch.tensor(offsets)).argmax(1)

        return predict

    functions = [
        make_function(),
        make_function(net=make_small_net(1)),
        make_function(offset=1e-3),
        make_function(rounding=torch.floor),
        lambda x: NET(x[..., 1:]),
        lambda x: NET(x[..., 2:]),
        Classifier(NET),
        predict_with_global_settings,
    ]
    digests = list(map(compute_digest_after_call, functions))
    assert len(set(digests)) == len(functions)
    assert list(map(compute_digest_after_call, functions)) == digests
    assert compute_digest_after_call(pickle.loads(pickle.dumps(Classifier(NET)))) == digests[-2]
    monkeypatch.setitem(SETTINGS, "scale", 0.999)
    assert compute_digest_after_call(predict_with_global_settings) != digests[-1]


def test_study_scores_functions_like_their_module_and_refuses_a_changed_one(project):
    surrogate, victim = at.load_model("a.yaml"), at.load_model("b.yaml")
    expected = run_fgsm_study("b.yaml", "expected", precision="fp32")

    def predict_names(images):
        return [CLASSES[index] for index in victim(images).argmax(1)]

    settings = {"surrogate": at.Model(lambda x: surrogate(x), classes=CLASSES)}
    run_fgsm_study(predict_names, limit=20, **settings)
    actual = run_fgsm_study(predict_names, **settings)
    assert actual[["correct", "fooled"]].equals(expected[["correct", "fooled"]])
    assert actual["victim"].item() == "predict_names"
    victim.module[-1].bias.data += 1e-3
    with pytest.raises(at.InputError, match="digest of model 'predict_names'"):
        run_fgsm_study(predict_names, **settings)


def test_class_count_comes_from_the_labels_or_the_run(project):
    victim, (images, labels) = at.load_model("b.yaml"), make_stripe_images(8, seed=77)

    def predict_indices(batch):
        return victim(batch).argmax(1).numpy()

    run_fgsm_study(predict_indices, images=images, labels=labels)
    at.score_run("run", [lambda x: predict_indices(x), "b.yaml"])
    predictions = read_results().groupby("victim")["prediction"].agg(list)
    assert predictions["predict_indices"] == predictions["lambda"] == predictions["b.yaml"]
    with pytest.raises(at.InputError, match="Set classes"):
        run_fgsm_study(predict_indices, "unlabeled", images=images)


def test_audit_takes_functions(project):
    victim, images = at.load_model("b.yaml"), make_stripe_images(8, seed=77)
    settings = {"surrogates": "a.yaml", "eps": "8/255", "budget": 2}
    at.audit(lambda x: victim(x), images, "scores", **settings)
    assert "lambda" in set(read_results("scores")["surrogate"])
    findings = at.audit(at.Model(lambda x: victim(x).argmax(1), classes=4), images, "labels", **settings)
    assert findings.clean.images == 8
    assert "lambda" not in set(read_results("labels")["surrogate"])
