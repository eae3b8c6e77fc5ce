"""The registry of small architectures, and the published weights for some of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import nn

from advtransfer.core.errors import InputError, make_unknown_name_error
from advtransfer.core.png import Shape
from advtransfer.models.checkpoints import load_weights
from advtransfer.models.model import IMAGENET_STATISTICS, Model
from advtransfer.models.small.classic_networks import LeNet, ResNet, build_fully_connected_network
from advtransfer.models.small.defended_networks import DiverseEnsemble, GenerativeClassifier, KWinnersTakeAll

type ModuleBuilder = Callable[[int, Shape], nn.Module]


@dataclass(frozen=True)
class Architecture:
    """An entry of `ARCHITECTURES`.

    Attributes:
        build_module: A function that takes the class count and the (C, H, W) input shape.
        description: One line for `advtransfer list architectures`.
        default_recipe: The training recipe unless the user sets one.
        default_optimizer: The optimizer unless the user sets one.
    """

    build_module: ModuleBuilder
    description: str
    default_recipe: str = "plain"
    default_optimizer: str = "sgd"


def _make_lazy_builder(function_name: str, **options: Any) -> ModuleBuilder:
    """Return a builder that imports `modern_networks` only when called, since importing timm takes seconds."""

    def build_module(class_count: int, shape: Shape) -> nn.Module:
        from advtransfer.models.small import modern_networks

        module: nn.Module = getattr(modern_networks, function_name)(class_count, shape, **options)
        return module

    return build_module


_build_resnet18 = _make_lazy_builder("build_resnet18")
_build_googlenet = _make_lazy_builder("build_googlenet")
_build_densenet121 = _make_lazy_builder("build_densenet", growth_rate=32, block_depths=(6, 12, 24, 16))

ARCHITECTURES = {
    **{
        f"fnn{depth}": Architecture(
            partial(build_fully_connected_network, depth),
            f"Fully connected, with {depth} hidden layers of 500 units.",
            default_optimizer="adam",
        )
        for depth in (0, 2, 4, 8)
    },
    "lenet": Architecture(LeNet, "LeNet-5.", default_optimizer="adam"),
    **{
        f"resnet{depth}": Architecture(partial(ResNet, depth), f"The CIFAR ResNet of depth {depth}.")
        for depth in (20, 32, 44, 56)
    },
    "densenet40": Architecture(
        _make_lazy_builder("build_densenet", growth_rate=12, block_depths=(6, 6, 6)), "DenseNet-BC-40, growth rate 12."
    ),
    "densenet100": Architecture(
        _make_lazy_builder("build_densenet", growth_rate=12, block_depths=(16, 16, 16)),
        "DenseNet-BC-100, growth rate 12.",
    ),
    "densenet121": Architecture(_build_densenet121, "DenseNet-121."),
    "resnet18": Architecture(_build_resnet18, "ResNet-18."),
    "resnetv2-18": Architecture(_make_lazy_builder("build_resnetv2_18"), "Pre-activation ResNet-18."),
    "googlenet": Architecture(_build_googlenet, "GoogLeNet."),
    "resnext29": Architecture(_make_lazy_builder("build_resnext29"), "ResNeXt-29, 2x64d."),
    "senet18": Architecture(
        _make_lazy_builder("build_resnet18", attn_layer="se"), "ResNet-18 with squeeze-and-excitation."
    ),
    "regnetx-200mf": Architecture(_make_lazy_builder("build_regnetx_200mf"), "RegNetX-200MF."),
    "dla": Architecture(_make_lazy_builder("build_dla34"), "Deep layer aggregation, DLA-34."),
    "shake-resnet26": Architecture(_make_lazy_builder("build_shake_resnet26"), "Shake-Shake ResNet-26, 2x64d."),
    "pyramidnet164": Architecture(_make_lazy_builder("build_pyramidnet164"), "PyramidNet-164, alpha 270."),
    "cbam-resnext": Architecture(
        _make_lazy_builder("build_resnext29", attn_layer="cbam"), "ResNeXt-29 with CBAM attention."
    ),
    "adv-resnet18": Architecture(_build_resnet18, "ResNet-18, trained on FGSM examples.", default_recipe="fgsm"),
    "adv-resnet18-ll": Architecture(
        _build_resnet18, "ResNet-18, trained on least-likely-class examples.", default_recipe="least-likely"
    ),
    "adv-densenet121": Architecture(
        _build_densenet121, "DenseNet-121, trained on FGSM examples.", default_recipe="fgsm"
    ),
    "adv-googlenet": Architecture(_build_googlenet, "GoogLeNet, trained on FGSM examples.", default_recipe="fgsm"),
    "kwta": Architecture(
        _make_lazy_builder("build_resnet18", act_layer=KWinnersTakeAll), "ResNet-18 with k-winners-take-all."
    ),
    "gbz": Architecture(
        GenerativeClassifier, "A generative classifier on ResNet-20 features.", default_optimizer="adam"
    ),
    "adp": Architecture(DiverseEnsemble, "Three ResNet-20s, trained for diversity.", default_optimizer="adam"),
}

CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# Yerlan Idelbayev's CIFAR-10 ResNets (BSD-2-Clause), with the SHA-256 digest of each checkpoint.
PUBLISHED_WEIGHTS_URL = "https://github.com/akamaster/pytorch_resnet_cifar10/raw/master/pretrained_models"
PUBLISHED_WEIGHT_DIGESTS = {
    "resnet20.cifar10": "12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8",
    "resnet32.cifar10": "d509ac1820d7f25398913559d7e81a13229b1e7adc5648e3bfa5e22dc137f850",
    "resnet44.cifar10": "014dd6541728a1c700b1642ab640e211dc6eb8ed507d70697458dc8f8a0ae2e4",
    "resnet56.cifar10": "4bfd97631478d6b638d2764fd2baff3edb1d7d82252d54439343b6596b9b5367",
}


def get_architecture(name: str) -> Architecture:
    """Return the entry of `ARCHITECTURES` for `name`, or raise an `InputError` that suggests the closest name."""
    if name not in ARCHITECTURES:
        raise make_unknown_name_error("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]


def build_architecture(name: str, shape: Shape, num_classes: int = 10) -> nn.Module:
    """Build the architecture `name` with random weights, for (C, H, W) inputs of `shape`.

    Model cards store the parameter names `shape` and `num_classes` under `arguments`.
    """
    return get_architecture(name).build_module(num_classes, shape)


def load_published_model(name: str) -> Model:
    """Load a model in `PUBLISHED_WEIGHT_DIGESTS`, downloading and verifying its checkpoint on first use."""
    if name in ARCHITECTURES and f"{name}.cifar10" not in PUBLISHED_WEIGHT_DIGESTS:
        raise InputError(
            f"Architecture {name} has no published weights. Train it: advtransfer train {name} --data PATH --out DIR"
        )
    if name not in PUBLISHED_WEIGHT_DIGESTS:
        valid_names = [f"advtransfer/{published_name}" for published_name in PUBLISHED_WEIGHT_DIGESTS]
        raise make_unknown_name_error("model", f"advtransfer/{name}", valid_names)
    architecture_name, digest = name.partition(".")[0], PUBLISHED_WEIGHT_DIGESTS[name]
    path = user_cache_path("advtransfer", ensure_exists=True) / f"{architecture_name}-{digest[:8]}.th"
    if not path.exists():
        torch.hub.download_url_to_file(f"{PUBLISHED_WEIGHTS_URL}/{path.name}", str(path), hash_prefix=digest)
    module = build_architecture(architecture_name, (3, 32, 32))
    load_weights(module, path)
    return Model(module, size=32, classes=CIFAR10_CLASSES, **IMAGENET_STATISTICS)


def list_architectures() -> dict[str, str]:
    """Return the description of each architecture, by name."""
    return {name: architecture.description for name, architecture in ARCHITECTURES.items()}
