"""One small timm architecture per family, with random weights, from a model card to the scores of `auto`."""

import pytest
import timm
import torch
import yaml
from helpers import load_saved_images, read_results, save_images
from skimage import data
from torch import nn

import advtransfer as at

# Above the size up to which `auto` edits no layer.
SIZE = 96
# The constructor arguments of each architecture.
ARCHITECTURES = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "test_vit": {"img_size": SIZE},
    "densenet121": {"block_config": [2, 2, 2, 2]},
    "regnety_002": {},
    "mobilenetv3_small_050": {},
    "ghostnet_050": {},
    "dla46_c": {},
    "mobilevit_xxs": {},
    "edgenext_xx_small": {},
    "pvt_v2_b0": {},
    "levit_128s": {"img_size": SIZE, "depth": [1, 1, 1]},
    "xcit_nano_12_p16_224": {"img_size": SIZE, "depth": 2},
    "cait_xxs24_224": {"img_size": SIZE, "depth": 2},
    "eva02_tiny_patch14_224": {"img_size": SIZE, "patch_size": 16, "depth": 2},
    "swinv2_tiny_window8_256": {"img_size": SIZE, "window_size": 3, "embed_dim": 24, "depths": [2, 2, 2, 2]},
    "gmlp_ti16_224": {"img_size": SIZE},
}
CLASSES = list("abcde")
PHOTOS = torch.stack([torch.tensor(photo[:288:3, :288:3]) for photo in (data.chelsea(), data.astronaut())])
IMAGES = PHOTOS.permute(0, 3, 1, 2) / 255


def create_random_module(name, arguments):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=len(CLASSES), **arguments)
    with torch.no_grad():
        for parameter in module.parameters():  # zero-initialized heads and residual branches have no gradient
            parameter += 0.02 * torch.randn_like(parameter)
        for layer in module.modules():  # the default running statistics make the activations vanish
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.momentum = 1.0
        module(2 * torch.cat([IMAGES, IMAGES.flip(2), 1 - IMAGES]) - 1)
    return module.eval()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_is_loaded_attacked_and_scored(name, tmp_path):
    arguments = ARCHITECTURES[name]
    module = create_random_module(name, arguments)
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    card = {"architecture": name, "arguments": arguments, "weights": "weights.pt", "classes": CLASSES}
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(card | {"mean": 0.5, "std": 0.5, "size": SIZE}))
    save_images(tmp_path / "photos", IMAGES, ["0.png", "1.png"])
    settings = {"surrogates": str(tmp_path / "model.yaml"), "attacks": ["auto:steps=2", "fgsm"], "precision": "fp32"}
    summary = at.run_study(at.Study(images=tmp_path / "photos", check=False, **settings), tmp_path / "run")

    auto_examples, fgsm_examples = (load_saved_images(tmp_path / "run" / path, "01") for path in summary["examples"])
    images, results = IMAGES.clone().requires_grad_(), read_results(tmp_path / "run").query("attack != 'fgsm'")
    clean_logits, adversarial_logits = module(2 * images - 1), module(2 * auto_examples - 1)
    assert summary["flagged"].sum() == 0 and (auto_examples != IMAGES).float().mean() > 0.3
    assert results["clean_prediction"].tolist() == clean_logits.argmax(1).tolist()
    assert results["prediction"].tolist() == adversarial_logits.argmax(1).tolist()
    assert results["confidence"].tolist() == pytest.approx(adversarial_logits.softmax(1).amax(1).tolist(), abs=1e-4)
    # On random weights, a few randomly warped steps need not raise the loss, so FGSM verifies the gradient.
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(clean_logits, clean_logits.argmax(1)), images)
    expected = (IMAGES + 16 / 255 * gradient.sign()).clamp(0, 1)
    assert ((fgsm_examples - expected).abs() < 1e-5).float().mean() > 0.98
