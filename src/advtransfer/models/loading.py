"""`load_model`, which dispatches a model name or path to its loader."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.core.random_streams import fork_global_rng
from advtransfer.core.user_code import is_reference, load_reference, resolve_path, use_base_directory
from advtransfer.models.card import ModelCard, read_card
from advtransfer.models.checkpoints import check_file_content, load_weights
from advtransfer.models.exported_program import load_exported_program
from advtransfer.models.hubs import AUXILIARY_HEAD_PREFIXES, load_hub_model, load_timm_model, load_torchvision_model
from advtransfer.models.model import Model
from advtransfer.models.onnx_graph import load_onnx_graph

_BUILTIN_PREFIX = "advtransfer/"
_LIBRARY_PREFIXES = ("timm/", "torchvision/", "hf-hub:", _BUILTIN_PREFIX)
_CARD_SUFFIXES = (".yaml", ".yml")
_MODEL_FILE_SUFFIXES = (*_CARD_SUFFIXES, ".pt2", ".onnx")
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".th", ".bin", ".ckpt", ".safetensors", ".tar")
_FOREIGN_SUFFIXES = (".keras", ".h5", ".hdf5", ".tflite", ".pb", ".mlmodel")


def load_model(name: str | os.PathLike[str]) -> Model:
    """Load a classifier together with its preprocessing and class names.

    Pretrained weights are downloaded on first use. Checkpoints are loaded as weights only, and a Hub model's own
    code is never executed. Loading a `.py` or `.pt2` file can execute code, so load only trusted ones.

    Args:
        name: One of:

            - a timm name, such as `resnet34.tv_in1k`;
            - a torchvision name, such as `torchvision/resnet50.IMAGENET1K_V1`;
            - a Hugging Face id or directory, such as `google/vit-base-patch16-224`;
            - a timm name or Hugging Face id followed by `@revision`;
            - a published CIFAR-10 ResNet, such as `advtransfer/resnet20.cifar10`;
            - `file.py:factory`, a function that returns a `Model`, or a module or function for pixels in [0, 1];
            - a `.pt2` file from `torch.export`, or an `.onnx` file, which gives no gradients;
            - a YAML model card.

    Returns:
        A `Model` in eval mode, with `name` as its name. It maps (N, C, H, W) pixels in [0, 1] to (N, K) logits.

    Raises:
        InputError: If the name is unknown, a file is missing or invalid, the weights do not match the architecture,
            or the download or the factory function fails.

    Example:
        >>> import advtransfer as at
        >>> at.load_model("resnet34.tv_in1k").size
        (224, 224)
    """
    name = os.fspath(name)
    try:
        with fork_global_rng("loading"), torch.inference_mode(False):
            model = _load_by_name(name)
    except InputError as error:
        raise InputError(f"Model {name}: {error}") from error
    except Exception as error:  # the libraries and the user's factory have no common exception class
        raise InputError(
            f"Cannot load model {name}: {type(error).__name__}: {get_first_line(error)}\n"
            "Check the name or file and, for a first download, the network connection."
        ) from error
    model.name = name
    return model.eval()


def _load_by_name(name: str) -> Model:
    path = resolve_path(name)
    suffix = path.suffix.lower()
    if is_reference(name):
        return _load_from_factory(name, {})
    if path.is_dir() and ((path / "config.json").exists() or "/" in name):
        return load_hub_model(path)
    if suffix in _FOREIGN_SUFFIXES:
        raise InputError(f"{suffix} files are not supported. Export the model to ONNX, and pass the .onnx file.")
    if suffix in (*_WEIGHTS_SUFFIXES, *_MODEL_FILE_SUFFIXES) and path.is_file():
        check_file_content(path)
    if suffix in _WEIGHTS_SUFFIXES:
        raise InputError(
            "A weights file does not specify its architecture. Pass a YAML model card instead, "
            f"with the keys architecture, weights ({path.name}), mean, std, size and classes."
        )
    if suffix == ".py":
        raise InputError(f"Append the name of the function that builds the model, as in {name}:build.")
    if (suffix in _MODEL_FILE_SUFFIXES or name.startswith((".", "/", "~"))) and not path.is_file():
        raise InputError(f"File or directory not found: {path}.")
    if suffix in _CARD_SUFFIXES:
        with use_base_directory(path.parent):
            return _load_from_card(read_card(path))
    if suffix == ".pt2":
        return load_exported_program(path)
    if suffix == ".onnx":
        return load_onnx_graph(path)
    if _is_library_architecture(name):
        return _load_from_library(name, pretrained=True, arguments={})
    return load_hub_model(name)


def _is_library_architecture(name: str) -> bool:
    """Return whether timm, torchvision or this package can build `name` without pretrained weights."""
    path = resolve_path(name)
    is_local = path.suffix.lower() in _MODEL_FILE_SUFFIXES or (path / "config.json").exists()
    return not is_local and ("/" not in name or name.startswith(_LIBRARY_PREFIXES))


def _load_from_library(name: str, pretrained: bool, arguments: Mapping[str, Any]) -> Model:
    if name.startswith(_BUILTIN_PREFIX):
        from advtransfer.models.small.architectures import build_architecture, load_published_model

        name = name.removeprefix(_BUILTIN_PREFIX)
        return load_published_model(name) if pretrained else Model(build_architecture(name, **arguments))
    if name.startswith("torchvision/"):
        return load_torchvision_model(name.removeprefix("torchvision/"), pretrained, arguments)
    return load_timm_model(name.removeprefix("timm/"), pretrained, arguments)


def _load_from_factory(reference: str, arguments: Mapping[str, Any]) -> Model:
    factory = load_reference(reference)
    module = factory if isinstance(factory, nn.Module) else factory(**arguments)
    return module if isinstance(module, Model) else Model(module)


def _load_from_card(card: ModelCard) -> Model:
    traits = card.get_explicit_traits()
    if is_reference(card.architecture):
        model = _load_from_factory(card.architecture, card.arguments)
    elif card.weights and _is_library_architecture(card.architecture):
        missing_keys = [key for key in ("mean", "std", "size") if key not in traits]
        if missing_keys:
            raise InputError(
                f"The card must set {', '.join(missing_keys)} as used in training; they cannot be inferred from "
                "the weights. For no normalization, set mean: 0 and std: 1."
            )
        model = _load_from_library(card.architecture, pretrained=False, arguments=_build_library_arguments(card))
    elif card.arguments:
        raise InputError("arguments requires a factory function, or a timm or torchvision architecture with weights.")
    else:
        model = _load_by_name(card.architecture)
    if card.weights:
        optional_prefixes = AUXILIARY_HEAD_PREFIXES.get(card.architecture.partition(".")[0], ())
        load_weights(model.module, resolve_path(card.weights), card.weights_key, card.weights_prefix, optional_prefixes)
        model.source = ""
    elif card.weights_key or card.weights_prefix:
        raise InputError("weights_key and weights_prefix require weights.")
    if card.background_class and model.classes and not model.traits.background_class:
        traits.setdefault("classes", model.classes[1:])
    return model.replace_traits(**traits)


def _build_library_arguments(card: ModelCard) -> dict[str, Any]:
    """Return the card's `arguments`, with defaults for `shape` and `num_classes` derived from its traits."""
    assert card.size
    defaults: dict[str, Any] = {}
    if card.architecture.startswith(_BUILTIN_PREFIX):
        defaults["shape"] = (card.channels or 3, card.size[0], card.size[-1])
    if card.classes:
        defaults["num_classes"] = len(card.classes) + (1 if card.background_class else 0)
    return defaults | card.arguments
