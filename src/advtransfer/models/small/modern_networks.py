"""The CIFAR-10 networks of the MGAA paper: ImageNet architectures with a 3x3 stem and less downsampling.

The order in which layers are constructed determines the initial weights for a given seed.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.models import resnet
from torch import Tensor, nn
from torchvision import models

from advtransfer.core.png import Shape


def build_resnet18(class_count: int, shape: Shape, **block_options: Any) -> nn.Module:
    """Build ResNet-18. `block_options` are passed to timm's `BasicBlock`."""
    build_block = partial(resnet.BasicBlock, **block_options)
    return _build_residual_network(class_count, shape, build_block, expansion=1, stage_depths=(2, 2, 2, 2))


def build_resnext29(class_count: int, shape: Shape, **block_options: Any) -> nn.Module:
    """Build ResNeXt-29 2x64d. `block_options` are passed to timm's `Bottleneck`."""
    build_block = partial(resnet.Bottleneck, cardinality=2, base_width=64, **block_options)
    return _build_residual_network(class_count, shape, build_block, expansion=4, stage_depths=(3, 3, 3))


def build_resnetv2_18(class_count: int, shape: Shape) -> nn.Module:
    network: nn.Module = timm.create_model("resnetv2_18", num_classes=class_count)
    network.stem = _build_conv3x3(shape[0], 64)
    return network


def build_regnetx_200mf(class_count: int, shape: Shape) -> nn.Module:
    network: nn.Module = timm.create_model("regnetx_002", num_classes=class_count, in_chans=shape[0])
    _remove_downsampling(network, ("stem", "s1", "s2"))
    return network


def build_dla34(class_count: int, shape: Shape) -> nn.Module:
    network: nn.Module = timm.create_model("dla34", num_classes=class_count, in_chans=shape[0])
    _remove_downsampling(network, ("level1", "level2"))
    return network


def build_googlenet(class_count: int, shape: Shape) -> nn.Module:
    network: nn.Module = models.GoogLeNet(class_count, aux_logits=False, init_weights=False)
    network.conv1 = _build_conv_bn_relu(shape[0], 192)
    network.maxpool1 = network.conv2 = network.conv3 = network.maxpool2 = nn.Identity()
    return network


def build_densenet(class_count: int, shape: Shape, growth_rate: int, block_depths: Sequence[int]) -> nn.Module:
    network = models.DenseNet(growth_rate, block_depths, 2 * growth_rate, num_classes=class_count)
    network.features.conv0 = _build_conv3x3(shape[0], 2 * growth_rate)
    network.features.norm0 = network.features.relu0 = network.features.pool0 = nn.Identity()
    return network  # type: ignore[no-any-return]


def build_shake_resnet26(class_count: int, shape: Shape) -> nn.Module:
    """Build Shake-Shake ResNet-26 2x64d (Gastaldi, 2017)."""
    widths = [16] + [64] * 4 + [128] * 4 + [256] * 4
    blocks = [
        ShakeShakeBlock(in_channels, out_channels, stride=2 if index in (4, 8) else 1)
        for index, (in_channels, out_channels) in enumerate(pairwise(widths))
    ]
    stem = [_build_conv3x3(shape[0], 16), nn.BatchNorm2d(16)]
    return nn.Sequential(*stem, *blocks, nn.ReLU(), _build_classifier_head(widths[-1], class_count))


def build_pyramidnet164(class_count: int, shape: Shape) -> nn.Module:
    """Build PyramidNet-164 (Han et al., 2017): 54 bottleneck blocks with a total widening of alpha = 270."""
    widths = [16] + [4 * (16 + 5 * block_number) for block_number in range(1, 55)]
    blocks = [
        _PyramidBlock(in_channels, out_channels, stride=2 if index in (18, 36) else 1)
        for index, (in_channels, out_channels) in enumerate(pairwise(widths))
    ]
    final_layers = [nn.BatchNorm2d(widths[-1]), nn.ReLU(), _build_classifier_head(widths[-1], class_count)]
    stem = [_build_conv3x3(shape[0], 16), nn.BatchNorm2d(16)]
    return nn.Sequential(*stem, *blocks, *final_layers)


class ShakeShakeBlock(nn.Module):
    """A residual block with two branches, which are averaged in eval mode and mixed randomly in training."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()

        def build_branch() -> nn.Module:
            return nn.Sequential(
                nn.ReLU(),
                _build_conv_bn_relu(in_channels, out_channels, stride),
                _build_conv3x3(out_channels, out_channels),
                nn.BatchNorm2d(out_channels),
            )

        self.left = build_branch()
        self.right = build_branch()
        self.shortcut = _build_projection_shortcut(in_channels, out_channels, stride) or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.left(x), self.right(x)
        # In training, each image has one random mixing weight for the forward pass and another for the backward pass.
        forward_weight, backward_weight = torch.rand(2, len(x), 1, 1, 1).to(left) if self.training else (0.5, 0.5)
        difference = left - right
        residual = right + backward_weight * difference + (forward_weight - backward_weight) * difference.detach()
        output: Tensor = residual + self.shortcut(x)
        return output


class _PyramidBlock(nn.Module):
    """A pre-activation bottleneck block whose skip connection zero-pads the added channels."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        bottleneck_channels = out_channels // 4
        self.branch = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            nn.Conv2d(in_channels, bottleneck_channels, 1, bias=False),
            nn.BatchNorm2d(bottleneck_channels),
            nn.ReLU(),
            _build_conv_bn_relu(bottleneck_channels, bottleneck_channels, stride),
            nn.Conv2d(bottleneck_channels, out_channels, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.pool = nn.AvgPool2d(stride, ceil_mode=True)
        self.channel_padding = out_channels - in_channels

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.branch(x) + F.pad(self.pool(x), (0, 0, 0, 0, 0, self.channel_padding))
        return output


def _build_residual_network(
    class_count: int, shape: Shape, build_block: Callable[..., nn.Module], expansion: int, stage_depths: Sequence[int]
) -> nn.Module:
    """Build a ResNet whose stages double the width and halve the resolution. `expansion` is the block's."""
    in_channels = 64
    layers = [_build_conv_bn_relu(shape[0], in_channels)]
    for stage_index, depth in enumerate(stage_depths):
        stage_width = 64 * 2**stage_index
        out_channels = stage_width * expansion
        for block_index in range(depth):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            shortcut = _build_projection_shortcut(in_channels, out_channels, stride)
            layers.append(build_block(in_channels, stage_width, stride, shortcut))
            in_channels = out_channels
    return nn.Sequential(*layers, _build_classifier_head(in_channels, class_count))


def _build_projection_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Module | None:
    """Return a 1x1 convolution with batch norm, or None if the block preserves the shape."""
    if in_channels == out_channels and stride == 1:
        return None
    shortcut: nn.Module = resnet.downsample_conv(in_channels, out_channels, 1, stride)
    return shortcut


def _build_conv3x3(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)


def _build_conv_bn_relu(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_build_conv3x3(in_channels, out_channels, stride), nn.BatchNorm2d(out_channels), nn.ReLU())


def _build_classifier_head(in_channels: int, class_count: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, class_count))


def _remove_downsampling(network: nn.Module, submodule_names: Iterable[str]) -> None:
    """Set the stride of each convolution in the named submodules to 1, and make their max pooling the identity."""
    for submodule_name in submodule_names:
        for layer in network.get_submodule(submodule_name).modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
            elif isinstance(layer, nn.MaxPool2d):
                layer.kernel_size = layer.stride = 1
