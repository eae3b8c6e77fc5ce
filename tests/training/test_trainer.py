"""`train`: resuming, the output directory, and the command line."""

from pathlib import Path

import pytest
from helpers import run_test_study, save_images
from nets import CLASSES, make_stripe_images

import advtransfer as at
from advtransfer.core.progress import Progress
from advtransfer.training import training_loop


class InterruptingProgress(Progress):
    """Raises `KeyboardInterrupt` once more than `max_step_count` steps have run."""

    def __init__(self, max_step_count):
        self.remaining_step_count = max_step_count

    def advance(self, amount):
        self.remaining_step_count -= amount
        if self.remaining_step_count < 0:
            raise KeyboardInterrupt


def test_resumed_training_reproduces_uninterrupted_weights(project, monkeypatch):
    monkeypatch.setattr(training_loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    settings = {"epochs": 3, "batch_size": 8, "recipe": "fgsm"}  # 9 steps
    at.train("resnet20", "photos", "uninterrupted", **settings)
    with pytest.raises(KeyboardInterrupt):
        at.train("resnet20", "photos", "resumed", progress=InterruptingProgress(4), **settings)
    at.train("resnet20", "photos", "resumed", progress=InterruptingProgress(5), **settings)
    assert Path("resumed/model.safetensors").read_bytes() == Path("uninterrupted/model.safetensors").read_bytes()


def test_train_rejects_checkpoint_with_different_settings(project):
    at.train("fnn0", "photos", "model", epochs=1)
    with pytest.raises(at.InputError, match="different settings: epochs"):
        at.train("fnn0", "photos", "model", epochs=2)


@pytest.mark.parametrize(("output_path", "message"), [("flat", "contains other files"), ("table.csv", "is a file")])
def test_train_rejects_occupied_output_path(project, output_path, message):
    with pytest.raises(at.InputError, match=message):
        at.train("resnet20", "photos", output_path)


def test_train_command_writes_card_for_class_directories(project, run_cli):
    images, labels = make_stripe_images(400, seed=1)
    save_images("training-images", images, [f"{CLASSES[label]}/{index}.png" for index, label in enumerate(labels)])
    options = ["--data", "training-images", "--validation", "photos", "--epochs", 5, "--batch-size", 20, "--no-augment"]
    status, output = run_cli("train", "lenet", *options, "--out", "model")
    assert status == 0
    assert "validation images: 100.00%" in output
    assert at.load_model("model/model.yaml").classes == tuple(sorted(CLASSES))
    assert run_test_study(victims="model/model.yaml")["correct"][0] == 24
