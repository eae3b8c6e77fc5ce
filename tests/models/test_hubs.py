"""Local directories in the Hugging Face formats of timm and transformers."""

import json
from pathlib import Path

import nets
import pytest
import timm
import torch

import advtransfer as at

IMAGES, _ = nets.make_stripe_images(6, seed=5)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def transformers_module():
    """A transformers classifier that is saved in `hub`, with a processor that normalizes to [-1, 1]."""
    import transformers

    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], id2label=dict(enumerate(nets.CLASSES)))
    module = transformers.ResNetForImageClassification(config).eval()
    module.save_pretrained("hub")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("hub")
    return module


def test_timm_directory_loads_weights_and_class_names():
    module = timm.create_model("test_resnet", num_classes=4).eval()
    timm.models._hub.save_for_hf(module, "hub", {"label_names": nets.CLASSES})
    model = at.load_model("hub")
    assert list(model.classes) == nets.CLASSES
    assert model.compute_digest() == at.Model(module).compute_digest()


def test_transformers_directory_loads_weights_and_preprocessing(transformers_module):
    expected = transformers_module(2 * IMAGES - 1).logits
    torch.testing.assert_close(at.load_model("hub")(IMAGES), expected, atol=1e-4, rtol=1e-4)


def test_transformers_directory_without_classifier_weights_is_rejected(transformers_module):
    transformers_module.resnet.save_pretrained("hub")
    with pytest.raises(at.InputError, match="randomly initialized"):
        at.load_model("hub")


def test_directory_with_custom_code_is_rejected_without_execution():
    Path("hub").mkdir()
    Path("hub/custom.py").write_text("import os; os.mkdir('executed')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForImageClassification": "custom.Net"}
    Path("hub/config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    with pytest.raises(at.InputError, match="custom code"):
        at.load_model("hub")
    assert not Path("executed").exists()
