"""The baselines of speed.py: each attack from another library or, if none has it, in plain PyTorch.

As a script, it is the baseline for `advtransfer run`: it reads images, attacks them, and saves and scores the results.
"""

import random
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from benchmark_utils import make_parser
from torchvision.io import decode_image, write_png
from torchvision.transforms import Normalize
from workloads import ATTACKS, EPS, MGAA_INNER_STEPS, MGAA_TRAIN_MODELS, SAMPLE_COUNT, load_benchmark_model


class LogitsAdapter(torch.nn.Module):
    """Unwraps the output object of a transformers model."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, images):
        output = self.module(images)
        return getattr(output, "logits", output)


def build_baseline_attack(library, attack_name, steps, models):
    """Return a function from images and labels to adversarial images."""
    classifiers = [
        torch.nn.Sequential(Normalize(model.traits.mean, model.traits.std), LogitsAdapter(model.module)).eval()
        for model in models
    ]
    classifier = classifiers[0]
    if library == "torchattacks":
        from torchattacks import MIFGSM, TIFGSM

        if attack_name == "mi-fgsm":
            return MIFGSM(classifier, EPS, EPS / steps, steps)
        return TIFGSM(classifier, EPS, EPS / steps, steps, decay=1, len_kernel=7, diversity_prob=0.7)
    if library == "torchattack":
        from torchattack import BSR, MIFGSM

        attack_class = MIFGSM if attack_name == "mi-fgsm" else BSR
        return attack_class(classifier, None, next(classifier.parameters()).device, eps=EPS, steps=steps)
    if attack_name == "mgaa":
        return partial(run_mgaa, classifiers, steps)
    return partial(run_vr_igsm, classifier, steps)


def compute_gradient(classifiers, images, labels):
    """Return the gradient, with respect to `images`, of the cross-entropy of the classifiers' mean logits."""
    images = images.detach().requires_grad_()
    logits = sum(classifier(images) for classifier in classifiers) / len(classifiers)
    return torch.autograd.grad(F.cross_entropy(logits, labels), images)[0]


def project_linf(images, clean):
    return images.clamp(clean - EPS, clean + EPS).clamp(0, 1)


def run_vr_igsm(classifier, steps, clean, labels):
    images = clean
    for _ in range(steps):
        gradient_sum = sum(
            compute_gradient([classifier], images + torch.randn_like(images) * 15 / 255, labels)
            for _ in range(SAMPLE_COUNT)
        )
        images = project_linf(images + EPS / 3 * gradient_sum.sign(), clean)
    return images


def run_mgaa(classifiers, task_count, clean, labels):
    """Run Algorithm 1 of Yuan et al. (2021) with I-FGSM as the base attack. The whole batch shares each task."""
    images = clean
    for _ in range(task_count):
        *train_models, test_model = random.sample(classifiers, MGAA_TRAIN_MODELS + 1)
        inner_images = images
        for _ in range(MGAA_INNER_STEPS):
            train_gradient = compute_gradient(train_models, inner_images, labels)
            inner_images = (inner_images + train_gradient.sign() / 255).clamp(0, 1)
        test_gradient = compute_gradient([test_model], inner_images, labels)
        images = project_linf(images + EPS / task_count * test_gradient.sign(), clean)
    return images


def main():
    parser = make_parser(__doc__)
    for option in ("--library", "--attack", "--model"):
        parser.add_argument(option, required=True)
    for option in ("--steps", "--batch-size"):
        parser.add_argument(option, type=int, required=True)
    for option in ("--images", "--out"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model_count = ATTACKS[options.attack].model_count
    models = [load_benchmark_model(options.model, options.random_weights).to(device) for _ in range(model_count)]
    attack = build_baseline_attack(options.library, options.attack, options.steps, models)
    paths = sorted(options.images.iterdir())
    success_count = 0
    for start in range(0, len(paths), options.batch_size):
        batch_paths = paths[start : start + options.batch_size]
        images = torch.stack([decode_image(str(path)) for path in batch_paths]).to(device) / 255
        with torch.no_grad():
            labels = models[0](images).argmax(1)
        adversarial = attack(images, labels).detach().mul(255).round()
        with torch.no_grad():
            success_count += int((models[0](adversarial / 255).argmax(1) != labels).sum())
        for path, image in zip(batch_paths, adversarial.byte().cpu(), strict=True):
            write_png(image, str(options.out / path.name), compression_level=1)
    print(f"The attack succeeded on {success_count} of {len(paths)} images.")


if __name__ == "__main__":
    main()
