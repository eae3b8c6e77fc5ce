"""The networks of the variance-reduced attack paper. Layer names match the published checkpoints."""

import math
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from advtransfer.core.png import Shape

_HIDDEN_WIDTH = 500


def build_fully_connected_network(depth: int, class_count: int, shape: Shape) -> nn.Module:
    """Build a ReLU network with `depth` hidden layers of 500 units."""
    widths = [math.prod(shape), *[_HIDDEN_WIDTH] * depth]
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], class_count))


class LeNet(nn.Module):
    """LeNet-5 with ReLU and max pooling."""

    def __init__(self, class_count: int, shape: Shape) -> None:
        super().__init__()
        channel_count, height, width = shape
        # Each of the two stages is an unpadded 5x5 convolution and a 2x2 pooling.
        feature_map_area = math.prod(((side - 4) // 2 - 4) // 2 for side in (height, width))
        self.conv1 = nn.Conv2d(channel_count, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * feature_map_area, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, class_count)

    def forward(self, x: Tensor) -> Tensor:
        for convolution in (self.conv1, self.conv2):
            x = F.max_pool2d(convolution(x).relu(), 2)
        logits: Tensor = self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())
        return logits


class ResNet(nn.Module):
    """The CIFAR-10 ResNet of He et al. (2016), of depth 6n + 2."""

    def __init__(self, depth: int, class_count: int, shape: Shape) -> None:
        super().__init__()
        block_count = (depth - 2) // 6
        self.conv1 = nn.Conv2d(shape[0], 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _build_stage(16, 16, block_count)
        self.layer2 = _build_stage(16, 32, block_count)
        self.layer3 = _build_stage(32, 64, block_count)
        self.linear = nn.Linear(64, class_count)

    def extract_features(self, x: Tensor) -> Tensor:
        """Return the globally pooled features of shape (N, 64)."""
        feature_maps: Tensor = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return feature_maps.mean((2, 3))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.extract_features(x))
        return logits


class _ZeroPaddingShortcut(nn.Module):
    """A parameter-free skip connection that subsamples by 2 and zero-pads the channel dimension."""

    def __init__(self, added_channel_count: int) -> None:
        super().__init__()
        self.channel_padding = added_channel_count // 2

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.channel_padding, self.channel_padding))


def _build_stage(in_channels: int, out_channels: int, block_count: int) -> nn.Module:
    from torchvision.models.resnet import BasicBlock

    shortcut = _ZeroPaddingShortcut(out_channels - in_channels) if out_channels > in_channels else None
    blocks = [BasicBlock(in_channels, out_channels, stride=out_channels // in_channels, downsample=shortcut)]
    blocks += [BasicBlock(out_channels, out_channels) for _ in range(block_count - 1)]
    return nn.Sequential(*blocks)
