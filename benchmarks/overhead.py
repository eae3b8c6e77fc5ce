"""Measure the fraction of a 50-pass attack's time that is spent outside the surrogate: in views, losses and updates.

    python benchmarks/overhead.py --images nips17

It runs on the CPU. Run it on an idle machine.
"""

import tempfile
import time
from pathlib import Path

import torch
from benchmark_utils import make_parser
from torchvision.io import decode_image

import advtransfer as at
from advtransfer.attacks.pass_budget import fit_to_pass_budget

PASS_BUDGET = 50


class TimedModule(torch.nn.Module):
    """Adds the time of its module's forward and backward calls to `total_seconds`."""

    # A class attribute, because the attack runs a copy of the module.
    total_seconds = 0.0

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, images):
        self.start_timer()
        output = self.module(images)
        self.stop_timer()
        logits = getattr(output, "logits", output)
        if images.requires_grad:
            logits.register_hook(self.start_timer)
            images.register_hook(self.stop_timer)
        return logits

    @classmethod
    def start_timer(cls, _gradient=None):
        cls.total_seconds -= time.perf_counter()

    @classmethod
    def stop_timer(cls, _gradient=None):
        cls.total_seconds += time.perf_counter()


def load_images(source, image_count, model):
    """Return the first `image_count` images as a study resizes them for `model`: (N, C, H, W) floats in [0, 1]."""
    with tempfile.TemporaryDirectory() as run_directory:
        study = at.Study(images=source, limit=image_count, surrogate=model, attack="noise", check=False)
        at.run_study(study, run_directory, device="cpu")
        paths = sorted(Path(run_directory, "clean").rglob("*.png"))
        return torch.stack([decode_image(str(path)) for path in paths]) / 255


def main():
    parser = make_parser(__doc__)
    parser.add_argument("attacks", nargs="*", default=["mi-fgsm", "ti-dim", "vr-igsm", "bsr", "ops", "ssa"])
    parser.add_argument("--images", required=True)
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--surrogate", default="resnet34.tv_in1k")
    options = parser.parse_args()

    model = at.load_model(options.surrogate)
    images = load_images(options.images, options.limit, model)
    with torch.no_grad():
        labels = model(images).argmax(1)
    timed_model = at.Model(TimedModule(model.module), **dict(model.traits))
    at.attack("fgsm")(timed_model, images, labels, device="cpu")  # optimizes the surrogate before any timing
    for spec in options.attacks:
        attack = fit_to_pass_budget(at.attack(spec), PASS_BUDGET, 1)
        if attack is None:
            parser.error(f"The attack {spec} does not fit a pass budget of {PASS_BUDGET}.")
        TimedModule.total_seconds = 0.0
        start_time = time.perf_counter()
        attack(timed_model, images, labels, device="cpu")
        attack_seconds = time.perf_counter() - start_time
        print(f"{spec}: {1 - TimedModule.total_seconds / attack_seconds:.1%}", flush=True)


if __name__ == "__main__":
    main()
