import json
import os
import shutil
import sys
from pathlib import Path

import nets
import pytest
import torch
import yaml
from helpers import save_images

import advtransfer as at
from advtransfer.cli.main import main


def pytest_configure(config):
    if config.option.numprocesses:  # the workers already use every core
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def data_directory():
    """The directory with nips17/, cifar10/, mnist/ and cifar10-weights/. See docs/development.md."""
    if not os.environ.get("ADVTRANSFER_TEST_DATA"):
        pytest.skip("ADVTRANSFER_TEST_DATA is not set")
    return Path(os.environ["ADVTRANSFER_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def cifar_cards(data_directory, tmp_path_factory):
    """The path of a model card for each trained CIFAR-10 network, by architecture."""
    weights_directory, card_directory = data_directory / "cifar10-weights", tmp_path_factory.mktemp("cifar")
    metadata = json.loads((weights_directory / "index.json").read_text())
    card_paths = {}
    for name in ("lenet", "resnet20", "resnet32", "resnet44", "resnet56"):
        file_name = f"cifar10_{name}.safetensors"
        card = {"architecture": f"advtransfer/{name}", "weights": str(weights_directory / file_name), "size": 32}
        card |= {key: metadata[file_name][key] for key in ("mean", "std")}
        card_paths[name] = str(card_directory / f"{name}.yaml")
        Path(card_paths[name]).write_text(yaml.safe_dump(card))
    return card_paths


@pytest.fixture(scope="session")
def resnet18():
    return at.load_model("resnet18.a1_in1k")


@pytest.fixture(scope="session")
def project_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    shutil.copy(nets.__file__, directory)
    for seed, (name, width) in enumerate({"a": 8, "b": 12, "c": 10}.items()):
        torch.save(nets.train_small_net(seed, width).state_dict(), directory / f"{name}.pt")
        card = {"architecture": "nets.py:Small", "arguments": {"width": width}, "weights": f"{name}.pt"}
        card |= {"mean": nets.MEAN, "std": nets.STD, "size": nets.SIZE, "classes": nets.CLASSES}
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(card))
    images, labels = nets.make_stripe_images(24, seed=77)
    indexed_labels = list(enumerate(labels.tolist()))
    save_images(directory / "photos", images, [f"{nets.CLASSES[label]}/{i:02}.png" for i, label in indexed_labels])
    save_images(directory / "flat", images, [f"{i:04}.png" for i in range(len(images))])
    rows = "".join(f"{i:04}.png,{label},{(label + 1) % 4}\n" for i, label in indexed_labels)
    (directory / "table.csv").write_text("filename,label,targeted_label\n" + rows)
    return directory


@pytest.fixture
def project(project_template, tmp_path, monkeypatch):
    """A working directory with three trained models, and 24 images in class directories and in a flat one."""
    monkeypatch.chdir(shutil.copytree(project_template, tmp_path / "project"))
    return Path.cwd()


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command in this process, and returns its exit status and its output."""

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["advtransfer", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_main
