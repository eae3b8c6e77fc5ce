"""The eight trained CIFAR-10 networks of the test data, and its test images. See docs/development.md."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import advtransfer as at
from advtransfer.core.tensors import convert_to_float
from advtransfer.data.discovery import open_images
from advtransfer.data.preprocessing import ResizeSpec
from advtransfer.models.small.architectures import CIFAR10_CLASSES, build_architecture

RESNET_NAMES = ("resnet20", "resnet32", "resnet44", "resnet56")
ADVERSARIALLY_TRAINED_NAMES = ("resnet2b_adv", "resnet4b_adv")
NETWORK_NAMES = (*RESNET_NAMES, "lenet", "preact_resnet32", *ADVERSARIALLY_TRAINED_NAMES)
_SHAPE = (3, 32, 32)


class _PlainBlock(nn.Module):
    def __init__(self, input_width, width, stride):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(input_width, width, 3, stride, 1), nn.Conv2d(width, width, 3, 1, 1)
        self.shortcut = nn.Sequential(*[nn.Conv2d(input_width, width, 1, stride)] if stride > 1 else [])

    def forward(self, x):
        return F.relu(self.conv2(F.relu(self.conv1(x))) + self.shortcut(x))


class PlainResNet(nn.Module):
    """A ResNet without batch norm, with one or two stages of two blocks."""

    def __init__(self, stem_width, stage_count):
        super().__init__()
        width = 2 * stem_width
        self.conv1 = nn.Conv2d(3, stem_width, 3, 2, 1)
        self.layer1 = nn.Sequential(_PlainBlock(stem_width, width, 2), _PlainBlock(width, width, 1))
        self.layer2 = nn.Sequential()
        if stage_count == 2:
            self.layer2 = nn.Sequential(_PlainBlock(width, width, 2), _PlainBlock(width, width, 1))
        self.linear1, self.linear2 = nn.Linear(width * (16 >> stage_count) ** 2, 100), nn.Linear(100, 10)

    def forward(self, x):
        features = self.layer2(self.layer1(F.relu(self.conv1(x))))
        return self.linear2(F.relu(self.linear1(features.flatten(1))))


class _PreActivationBlock(nn.Module):
    def __init__(self, input_width, width):
        super().__init__()
        self.is_strided = input_width != width
        self.bn1, self.bn2 = nn.BatchNorm2d(input_width, 1e-3), nn.BatchNorm2d(width, 1e-3)
        self.conv1 = nn.Conv2d(input_width, width, 3, *(2, 0) if self.is_strided else (1, 1))
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1)
        self.shortcut = nn.Conv2d(input_width, width, 1, 2) if self.is_strided else nn.Identity()

    def forward(self, x):
        branch = F.relu(self.bn1(x))
        branch = self.conv1(F.pad(branch, (0, 1, 0, 1)) if self.is_strided else branch)
        return self.conv2(F.relu(self.bn2(branch))) + self.shortcut(x)


class PreActivationResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                _PreActivationBlock(input_width, width), *(_PreActivationBlock(width, width) for _ in range(4))
            )
            for input_width, width in ((16, 16), (16, 32), (32, 64))
        )
        self.bn, self.linear = nn.BatchNorm2d(64, 1e-3), nn.Linear(64, 10)

    def forward(self, x):
        features = self.layer3(self.layer2(self.layer1(self.conv1(x))))
        return self.linear(F.relu(self.bn(features)).mean((2, 3)))


_BUILDERS = {
    "resnet2b_adv": lambda: PlainResNet(8, 1),
    "resnet4b_adv": lambda: PlainResNet(16, 2),
    "preact_resnet32": PreActivationResNet,
}


def load_cifar_network(data_directory, name):
    """Return one of `NETWORK_NAMES` as a `Model`, after checking its logits on the first test image."""
    weights_directory, file_name = Path(data_directory, "cifar10-weights"), f"cifar10_{name}.safetensors"
    metadata = json.loads((weights_directory / "index.json").read_text())[file_name]
    module = _BUILDERS[name]() if name in _BUILDERS else build_architecture(name, _SHAPE)
    module.load_state_dict(dict(load_file(weights_directory / file_name)))
    traits = {"mean": metadata["mean"], "std": metadata["std"], "size": 32, "classes": CIFAR10_CLASSES}
    model = at.Model(module.eval().requires_grad_(False), name=name, **traits)
    logits = model(load_test_images(data_directory, range(1))[0])[0]
    torch.testing.assert_close(logits, torch.tensor(metadata["logits_test_image_0"]), atol=0.01, rtol=0.01)
    return model


def load_test_images(data_directory, indices):
    """Return the CIFAR-10 test images at `indices` as floats in [0, 1], and their labels."""
    image_set = open_images(Path(data_directory, "cifar10", "test.parquet"))
    pixels = ResizeSpec(_SHAPE).load_batch(image_set, list(image_set.read_encoded_images(indices)))
    return convert_to_float(pixels), torch.tensor([int(image_set.labels[index]) for index in indices])
