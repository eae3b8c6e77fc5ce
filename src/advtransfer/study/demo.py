"""The demo: a small study, and the settings of an audit, on photos that scikit-image ships."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from advtransfer.study.config import Study

_PHOTO_NAMES = ("chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "astronaut.png", "camera.png")
_SURROGATE = "resnet18.a1_in1k+mobilenetv2_100.ra_in1k"
# `auto` and its baselines have the same number of passes.
_ATTACK_SPECS = ("noise", "mi-fgsm", "ti-dim", "auto:steps=20")

AUDITED_MODEL = "efficientnet_b0.ra_in1k"
# No image survives these bounds, so the audit ends before its costly stages.
AUDIT_SETTINGS = {
    "surrogates": "resnet18.a1_in1k",
    "eps": ["2/255", "8/255"],
    "fail_under": "50%",
    "embed_images": True,
}


@contextmanager
def create_demo_study() -> Iterator[Study]:
    """Yield the demo study. Its images are in a temporary directory that lasts as long as the context."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        # An audit's report shows this name.
        image_directory = Path(temporary_directory, "scikit-image photos")
        image_directory.mkdir()
        for name in _PHOTO_NAMES:
            (image_directory / name).write_bytes((resources.files("skimage") / "data" / name).read_bytes())
        yield Study(
            images=image_directory,
            surrogates=_SURROGATE,
            victims=["resnet50.a1_in1k", "densenet121.tv_in1k"],
            attacks=_ATTACK_SPECS,
            eps="8/255",
            embed_images=True,
        )
