"""Checkpoints of training frameworks, torchvision's Inception models, and files that hold no weights."""

from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models

import advtransfer as at
from advtransfer.models.checkpoints import load_weights

REGULAR, EMA = ({"weight": torch.full((2, 2), value), "bias": torch.zeros(2)} for value in (1.0, 2.0))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add_prefix(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def load_first_weight(checkpoint, **options):
    torch.save(checkpoint, "model.ckpt")
    module = nn.Linear(2, 2)
    load_weights(module, Path("model.ckpt"), **options)
    return module.weight[0, 0].item()


def test_checkpoint_with_ema_requires_weights_key():
    checkpoint = {"state_dict": REGULAR, "state_dict_ema": EMA}
    with pytest.raises(at.InputError, match=r"weights_key.*state_dict, state_dict_ema"):
        load_first_weight(checkpoint)
    assert [load_first_weight(checkpoint, weights_key=key) for key in checkpoint] == [1, 2]


def test_lightning_checkpoint_loads_with_prefix_loss_state_and_metadata():
    state_dict = add_prefix("net.backbone.", EMA) | {"criterion.weight": torch.ones(2)}
    metadata = {"score": np.float64(0.5), "counts": np.arange(3), "data_directory": Path("data")}
    assert load_first_weight({"state_dict": state_dict, "hyper_parameters": metadata}) == 2


def test_other_network_in_state_dict_requires_weights_prefix():
    state_dict = add_prefix("student.", REGULAR) | add_prefix("teacher.", EMA)
    with pytest.raises(at.InputError, match="Set weights_prefix"):
        load_first_weight(state_dict)
    assert load_first_weight(state_dict, weights_prefix="teacher") == 2
    with pytest.raises(at.InputError, match=r"unexpected: head\.scale"):
        load_first_weight(add_prefix("backbone.", REGULAR) | {"head.scale": torch.ones(2)})


@pytest.mark.filterwarnings("ignore:The default weight initialization")
@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_fine_tuned_model_keeps_transform_input(name):
    options = {"num_classes": 2, "aux_logits": False, "init_weights": False, "transform_input": True}
    module, images = models.get_model(name, **options), torch.rand(4, 3, 75, 75)
    for layer in module.modules():  # the default running statistics make the logits independent of the input
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    module(images)
    torch.save(module.eval().state_dict(), "tuned.pt")
    card = "weights: tuned.pt\nmean: 0\nstd: 1\nsize: 75\nclasses: [a, b]\narguments: {init_weights: false}\n"
    Path("tagged.yaml").write_text(card + f"architecture: torchvision/{name}.IMAGENET1K_V1")
    Path("untagged.yaml").write_text(card + f"architecture: torchvision/{name}")
    torch.testing.assert_close(at.load_model("tagged.yaml")(images), module(images))
    with pytest.raises(at.InputError, match="transform_input: true"):
        at.load_model("untagged.yaml")


def test_timm_name_resolves_to_tag_and_revision(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = Path("cache/models--timm--test_resnet.r160_in1k")
    digests = {}
    for commit in ("a" * 40, "b" * 40):
        module = timm.create_model("test_resnet")
        (repository / "snapshots" / commit).mkdir(parents=True)
        save_file(module.state_dict(), repository / "snapshots" / commit / "model.safetensors")
        digests[commit] = at.Model(module).compute_digest()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    for name, commit in (("test_resnet", "a" * 40), (f"test_resnet@{'b' * 40}", "b" * 40)):
        model = at.load_model(name)
        assert (model.source, model.compute_digest()) == (f"timm/test_resnet.r160_in1k@{commit}", digests[commit])


@pytest.mark.parametrize("file_name", ["model.pt", "model.safetensors", "model.pt2", "model.onnx"])
@pytest.mark.parametrize(
    ("content", "message"), [("", "is empty"), ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull")]
)
def test_file_without_weights_names_cause(file_name, content, message):
    Path(file_name).write_text(content)
    with pytest.raises(at.InputError, match=message):
        at.load_model(file_name)
    with pytest.raises(at.InputError, match=message):
        load_weights(nn.Linear(2, 2), Path(file_name))


@pytest.mark.parametrize("file_name", ["model.keras", "model.tflite"])
def test_tensorflow_file_suggests_onnx(file_name):
    with pytest.raises(at.InputError, match="Export the model to ONNX"):
        at.load_model(file_name)


@pytest.mark.parametrize("traits", [{"mean": [103.9, 116.8, 123.7]}, {"mean": 0, "std": 255}])
def test_normalization_in_0_to_255_units_is_rejected(traits):
    with pytest.raises(at.InputError, match="Divide both by 255"):
        at.Model(nn.Identity(), **traits)
