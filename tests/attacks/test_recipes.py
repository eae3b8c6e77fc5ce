"""Recipes against single-image reference implementations of their papers' formulas."""

import pytest
import torch
import torch.nn.functional as F
from nets import make_noise_images, make_small_net
from scipy.fft import dctn, idctn
from scipy.stats import norm

import advtransfer as at
from advtransfer.attacks import FeatureImportance, RandomStreams
from advtransfer.attacks.views.resizing import resize_and_pad

IMAGE, LABEL, EPS = make_noise_images(1).double(), torch.tensor([1]), 20 / 255
MODELS = [at.Model(make_small_net(seed).double(), mean=0.5, std=0.1) for seed in range(2)]
LAYERS = list(MODELS[0].module)
RNG = RandomStreams.from_image_ids(0, ["a"])


def compute_gradient(image, forward=MODELS[0]):
    image = image.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(forward(image), LABEL), image)[0]


def compute_ensemble_logits(image):
    return (MODELS[0](image) + MODELS[1](image)) / 2


def normalize_gradient(gradient):
    return gradient / gradient.abs().mean()


def project_image(image):
    return image.clamp(IMAGE - EPS, IMAGE + EPS).clamp(0, 1)


def sample_neighbors(image, step, sample_count, radius):
    uniforms = [RNG.fold_in(step, "sample", index, "nearby").uniform_like(IMAGE) for index in range(sample_count)]
    return [image + (2 * uniform - 1) * radius * EPS for uniform in uniforms]


def run_momentum_steps(compute_direction, step_size=EPS / 4, decay=1.0):
    """Return the image after four MI-FGSM steps along `compute_direction(image, step)`."""
    image, momentum = IMAGE, 0
    for step in range(4):
        momentum = decay * momentum + normalize_gradient(compute_direction(image, step))
        image = project_image(image + step_size * momentum.sign())
    return image


def assert_attack_output(spec, expected, models=MODELS[0]):
    """Assert that four steps of `spec` give `expected`, and that plain MI-FGSM does not."""
    actual = at.attack(spec, eps=EPS, steps=4)(models, IMAGE, LABEL, ids=["a"])
    assert (actual - expected).abs().max() < 0.51 / 255
    assert (at.attack("mi-fgsm", eps=EPS, steps=4)(models, IMAGE, LABEL) - expected).abs().max() > 1 / 255


def test_sim_averages_gradients_of_intensity_scaled_images():
    model, labels = make_small_net(0).double(), torch.tensor([0, 1, 2])
    images = make_noise_images(3).double().requires_grad_()
    loss = sum(F.cross_entropy(model(images / 2**exponent), labels) for exponent in range(5))
    expected = (images + 8 / 255 * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1)
    actual = at.attack("sim:steps=1", eps=8 / 255)(model, images, labels)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_vmi_fgsm_matches_reference():
    variances = [0]

    def compute_direction(image, step):
        gradient = compute_gradient(image)
        variances.append(sum(map(compute_gradient, sample_neighbors(image, step, 3, 1.5))) / 3 - gradient)
        return gradient + variances[-2]

    assert_attack_output("vmi-fgsm:samples=3", run_momentum_steps(compute_direction))


def test_vni_fgsm_looks_ahead_for_the_center_gradient_but_not_for_neighbors():
    image, momentum, variance = IMAGE, 0, 0
    for step in range(4):
        gradient = compute_gradient(image + EPS / 4 * momentum)
        momentum = momentum + normalize_gradient(gradient + variance)
        variance = sum(map(compute_gradient, sample_neighbors(image, step, 3, 1.5))) / 3 - gradient
        image = project_image(image + EPS / 4 * momentum.sign())
    assert_attack_output("vni-fgsm:samples=3", image)


def blur_gradient(gradient, kernel_size):
    density = torch.tensor(norm.pdf(torch.linspace(-3, 3, kernel_size, dtype=torch.float64)))
    kernel = torch.outer(density, density) / density.sum() ** 2
    return F.conv2d(gradient, kernel.expand(3, 1, -1, -1), padding="same", groups=3)


def apply_input_diversity(image, step, probability, rate=1.1):
    uniforms = RNG.fold_in(step, 0, "view", 0).uniform(4)
    is_transformed = uniforms[0, 0] < probability
    return resize_and_pad(image, torch.tensor([rate]).double(), uniforms[:, 1:]) if is_transformed else image


@pytest.mark.parametrize(("spec", "probability", "kernel_size"), [("dim", 0.5, 1), ("tim", 0, 15), ("ti-dim", 0.7, 15)])
def test_dim_and_tim_match_reference(spec, probability, kernel_size):
    def compute_direction(image, step):
        gradient = compute_gradient(image, lambda point: MODELS[0](apply_input_diversity(point, step, probability)))
        return blur_gradient(gradient, kernel_size)

    assert_attack_output(spec, run_momentum_steps(compute_direction))
    assert [view.probability for view in at.attack(spec).method.views] == [probability] * bool(probability)


@pytest.mark.parametrize(("spec", "is_normalized"), [("logit", False), ("logit:normalize=true", True)])
def test_logit_accumulates_blurred_gradients_without_normalization(spec, is_normalized):
    image, momentum = IMAGE, 0
    for step in range(4):
        point = image.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(-MODELS[0](apply_input_diversity(point, step, 0.7))[0, LABEL], point)
        gradient = blur_gradient(gradient, 5)
        momentum = momentum + (normalize_gradient(gradient) if is_normalized else gradient)
        image = project_image(image + EPS / 4 * momentum.sign())
    assert_attack_output(spec, image)


def test_ssa_averages_gradients_at_the_transformed_images():
    def compute_direction(image, step):
        total = 0
        for index in range(2):
            rng = RNG.fold_in(step, index, "view", 0)
            factors = 0.5 + rng.fold_in("spectrum").uniform_like(image)
            spectrum = dctn((image + EPS * rng.normal_like(image)).numpy(), axes=(2, 3)) * factors.numpy()
            total += compute_gradient(torch.tensor(idctn(spectrum, axes=(2, 3))))
        return total

    assert_attack_output("ssa:samples=2", run_momentum_steps(compute_direction))


@pytest.mark.parametrize(("spec", "kernel_size"), [("mgaa", 7), ("mgaa:kernel_size=5", 5), ("mgaa:base=ti-dim", 15)])
def test_mgaa_blurs_as_its_paper_unless_a_base_or_kernel_size_is_given(spec, kernel_size):
    assert at.attack(spec).method.base.update[0].kernel_size == kernel_size


def test_emi_fgsm_matches_reference():
    directions = [0]

    def compute_direction(image, step):
        gradients = [compute_gradient(image + offset * EPS / 4 * directions[-1]) for offset in (-7, 0, 7)]
        directions.append(normalize_gradient(sum(gradients)))
        return directions[-1]

    assert_attack_output("emi-fgsm:samples=3", run_momentum_steps(compute_direction))


def test_pgn_matches_reference():
    def compute_direction(image, step):
        total = 0
        for neighbor in sample_neighbors(image, step, 2, 3):
            gradient = compute_gradient(neighbor)
            total += 0.7 * gradient + 0.3 * compute_gradient(neighbor - EPS / 4 * normalize_gradient(gradient))
        return total

    assert_attack_output("pgn:samples=2,mix=0.3", run_momentum_steps(compute_direction))


def test_mef_matches_reference():
    momenta = [0, 0]

    def compute_direction(image, step):
        total = 0
        for index, neighbor in enumerate(sample_neighbors(image, step, 2, 2)):
            gradient = compute_gradient(neighbor + 0.15 * EPS * momenta[index])
            momenta[index] = normalize_gradient(gradient) - 0.9 * momenta[index]
            total += gradient
        return total

    assert_attack_output("mef:samples=2", run_momentum_steps(compute_direction, decay=0.5))


def test_gra_matches_reference():
    image, momentum, damping = IMAGE, torch.zeros_like(IMAGE), 1 / 0.5
    for step in range(4):
        gradient = compute_gradient(image)
        mean_gradient = sum(map(compute_gradient, sample_neighbors(image, step, 2, 3.5))) / 2
        relevance = F.cosine_similarity(gradient.flatten(), mean_gradient.flatten(), 0, eps=0)
        previous_sign = momentum.sign()
        momentum = momentum + normalize_gradient(relevance * gradient + (1 - relevance) * mean_gradient)
        damping = damping * torch.where(previous_sign == momentum.sign(), 1, 0.5)
        image = project_image(image + EPS / 4 * damping * momentum.sign())
    assert_attack_output("gra:samples=2,damping=0.5", image)


def test_pi_fgsm_matches_reference():
    kernel = torch.tensor([[1, 1, 1], [1, 0, 1], [1, 1, 1]], dtype=torch.float64).expand(3, 1, 3, 3)
    image, accumulated = IMAGE, 0
    for _ in range(4):
        sign = compute_gradient(image).sign()
        accumulated = accumulated + sign
        overflow = F.conv2d((accumulated.abs() - 1).relu() * accumulated.sign(), kernel, padding=1, groups=3).sign()
        image = project_image(image + EPS * (sign + overflow))
        accumulated = accumulated + overflow
    assert_attack_output("pi-fgsm", image)


def test_dem_computes_one_loss_on_mean_logits():
    rates = torch.tensor([1.14, 1.27, 1.4, 1.53, 1.66], dtype=torch.float64)

    def compute_direction(image, step):
        uniforms = RNG.fold_in(step).fold_in_per_row([0] * 5, range(5)).fold_in("view", 0).uniform(3)

        def compute_mean_logits(point):
            return MODELS[0](resize_and_pad(point.repeat(5, 1, 1, 1), rates, uniforms)).mean(0, keepdim=True)

        return compute_gradient(image, compute_mean_logits)

    assert_attack_output("dem", run_momentum_steps(compute_direction, step_size=EPS))


def test_decowa_equals_mi_fgsm_without_warps_and_depends_on_rho():
    def run_attack(spec):
        return at.attack(spec, eps=EPS)(MODELS[0], IMAGE, LABEL)

    assert torch.equal(run_attack("decowa:samples=2,reach=0,rho=0"), run_attack("mi-fgsm"))
    assert not torch.equal(run_attack("decowa:samples=2,rho=0"), run_attack("decowa:samples=2,rho=1"))


def test_svre_matches_reference():
    def compute_direction(image, step):
        ensemble_gradient = compute_gradient(image, compute_ensemble_logits)
        inner_image, momentum = image, 0
        for inner_step in range(4):
            model = MODELS[int(2 * RNG.fold_in(step, "inner", inner_step, "model").uniform(1))]
            gradient = compute_gradient(inner_image, model) - compute_gradient(image, model) + ensemble_gradient
            momentum = momentum + normalize_gradient(gradient)
            inner_image = project_image(inner_image + EPS / 4 * momentum.sign())
        return momentum

    assert_attack_output("svre:rounds=2", run_momentum_steps(compute_direction), MODELS)


def test_cwa_matches_reference():
    momenta = [0]

    def compute_direction(image, step):
        inner_image = project_image(image - EPS / 15 * compute_gradient(image, compute_ensemble_logits).sign())
        for model in MODELS:
            gradient = compute_gradient(inner_image, model)
            momenta.append(momenta[-1] + gradient / gradient.norm())
            inner_image = project_image(inner_image + 0.5 * momenta[-1])
        return inner_image - image

    assert_attack_output("cwa:inner_step=0.5", run_momentum_steps(compute_direction), MODELS)


def compute_features(image):
    """Return the output of the first model's layer "2"."""
    return torch.nn.Sequential(*LAYERS[:3])(MODELS[0].preprocess(image))


def make_feature_direction(score_features):
    def compute_direction(image, step):
        image = image.detach().requires_grad_()
        return torch.autograd.grad(score_features(compute_features(image)).sum(), image)[0]

    return compute_direction


def compute_feature_importance(image):
    features = compute_features(image).detach().requires_grad_()
    return torch.autograd.grad(torch.nn.Sequential(*LAYERS[3:])(features)[0, LABEL], features)[0]


def test_fia_matches_reference():
    masks = [RNG.fold_in("weights", index, "view", 0).uniform_like(IMAGE) >= 0.3 for index in range(3)]
    weights = -sum(compute_feature_importance(IMAGE * mask) for mask in masks)
    expected = run_momentum_steps(make_feature_direction(lambda features: weights * features))
    assert_attack_output("fia:samples=3,layer=2", expected)


def test_ila_matches_reference():
    guide_image = at.attack("i-fgsm", eps=EPS)(MODELS[0], IMAGE, LABEL)
    weights = (compute_features(guide_image) - compute_features(IMAGE)).detach()
    expected = run_momentum_steps(make_feature_direction(lambda features: weights * features), decay=0)
    assert_attack_output("ila:layer=2", expected)


def test_feature_loss_subclass_maximizes_nonlinear_score():
    class SquaredImportance(FeatureImportance):
        def score_features(self, features, weights):
            return (weights * features**2).flatten(1).sum(1)

    weights = -compute_feature_importance(IMAGE)
    expected = run_momentum_steps(make_feature_direction(lambda features: weights * features**2))
    assert_attack_output(at.attack("mi-fgsm", loss=SquaredImportance(layer="2", samples=1, probability=0)), expected)
