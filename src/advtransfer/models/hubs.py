"""Loaders for timm, torchvision and Hugging Face Hub models. Weights are downloaded on first use."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from advtransfer.core.errors import InputError, format_names, import_extra, make_unknown_name_error
from advtransfer.core.resize_policy import ResizePolicy
from advtransfer.models.checkpoints import check_file_content
from advtransfer.models.model import Model
from advtransfer.models.resize_inference import convert_timm_data_config, infer_resize_policy

_IMAGENET_CLASS_COUNT = 1000
# Copies of the ImageNet class list differ in a few names.
_MIN_MATCHING_IMAGENET_NAMES = 991
# The state dict prefixes of the classifiers that only run in training mode.
AUXILIARY_HEAD_PREFIXES = {"torchvision/googlenet": ("aux1.", "aux2."), "torchvision/inception_v3": ("AuxLogits.",)}


@cache
def load_imagenet_classes() -> tuple[str, ...]:
    """Return the ImageNet class names, each as a WordNet id and synonyms: "n01440764 tench, Tinca tinca"."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return tuple(f"{wordnet_id} {info.label_name_to_description(wordnet_id)}" for wordnet_id in info.label_names())


def load_timm_model(name: str, pretrained: bool = True, arguments: Mapping[str, Any] | None = None) -> Model:
    """Create the timm model `name` with the keyword `arguments`, and the preprocessing of its pretrained config."""
    import timm

    arguments = dict(arguments or {})
    if ":" not in name:  # "hf-hub:" and "local-dir:" names are not in timm's registry
        name, _, revision = name.partition("@")
        _validate_timm_name(name, pretrained)
        if revision:
            registry_config = timm.models.get_pretrained_cfg(name)
            if not (pretrained and registry_config and registry_config.hf_hub_id):
                raise InputError(f"@{revision} requires pretrained weights from the Hugging Face Hub.")
            arguments["pretrained_cfg_overlay"] = {"hf_hub_id": f"{registry_config.hf_hub_id}@{revision}"}
    module = timm.create_model(name, pretrained=pretrained, **arguments)
    if not module.num_classes:
        raise InputError(f"{name} has no classifier head. Use fine-tuned weights, such as *_in1k.")
    config = module.pretrained_cfg
    default_channel_count, *size = config["input_size"]
    channel_count = arguments.get("in_chans", default_channel_count)
    class_names = config.get("label_names")
    if isinstance(class_names, dict):
        class_names = [class_names[key] for key in sorted(class_names, key=int)]
    if pretrained and not class_names and module.num_classes == _IMAGENET_CLASS_COUNT:
        class_names = load_imagenet_classes()
    traits = {"mean": config["mean"], "std": config["std"], "size": size, "channels": channel_count}
    resize = convert_timm_data_config(timm.data.resolve_data_config(pretrained_cfg=config)) if pretrained else None
    model = Model(module, classes=class_names, resize=resize, **traits)
    if pretrained and config.get("hf_hub_id"):
        model.source = _resolve_hub_revision(config["hf_hub_id"])
    elif pretrained and ":" not in name:
        model.source = f"{config['architecture']}.{config.get('tag', '')}".rstrip(".")
    return model


def _resolve_hub_revision(hub_name: str) -> str:
    """Return "<id>@<commit>" for the downloaded model `hub_name`, which is "<id>" or "<id>@<revision>"."""
    from huggingface_hub import try_to_load_from_cache

    hub_id, _, revision = hub_name.partition("@")
    for file_name in ("model.safetensors", "pytorch_model.bin", "config.json"):
        path = try_to_load_from_cache(hub_id, file_name, revision=revision or None)
        if isinstance(path, str):
            return f"{hub_id}@{Path(path).parent.name}"
    return hub_name


def _validate_timm_name(name: str, pretrained: bool) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise make_unknown_name_error("model", name, timm.list_pretrained() if pretrained else timm.list_models())
    tagged_names = timm.list_pretrained(f"{architecture}.*")
    if (tag and name not in tagged_names) or (pretrained and not tagged_names):
        raise make_unknown_name_error("pretrained model", name, tagged_names or timm.list_pretrained())


def load_torchvision_model(name: str, pretrained: bool = True, arguments: Mapping[str, Any] | None = None) -> Model:
    """Create the torchvision classifier `name`, given as `architecture` or `architecture.WEIGHTS`."""
    from torchvision import models

    architecture, _, tag = name.partition(".")
    classifier_names = models.list_models(module=models)
    if architecture not in classifier_names:
        raise make_unknown_name_error("torchvision classifier", architecture, classifier_names)
    weights_by_tag = models.get_model_weights(architecture).__members__
    weights = weights_by_tag.get(tag or "DEFAULT")
    if weights is None:
        raise make_unknown_name_error(f"weights of {architecture}:", tag, weights_by_tag)
    arguments = dict(arguments or {})
    if not pretrained and architecture in ("googlenet", "inception_v3") and "transform_input" not in arguments:
        if not tag:
            raise InputError(
                "The weights do not store transform_input. Add 'arguments: {transform_input: true}' "
                "to the card if training began from torchvision's pretrained weights, or false if it did not."
            )
        arguments["transform_input"] = True  # as torchvision sets it for pretrained weights
    module = models.get_model(architecture, weights=weights if pretrained else None, **arguments)
    transform = weights.transforms()
    class_names = load_imagenet_classes() if pretrained else None
    traits = {"mean": transform.mean, "std": transform.std, "size": transform.crop_size, "channels": 3}
    crop_pct = transform.crop_size[0] / transform.resize_size[0]
    resize = ResizePolicy(mode="center", crop_pct=crop_pct, interpolation=transform.interpolation.value)
    model = Model(module, classes=class_names, resize=resize if pretrained else None, **traits)
    model.source = f"torchvision/{architecture}.{weights.name}" if pretrained else ""
    return model


def load_hub_model(source: str | Path) -> Model:
    """Load a model in timm or transformers format from a Hub id (`str`) or a local directory (`Path`)."""
    from huggingface_hub import hf_hub_download

    location, revision = str(source), None
    if isinstance(source, Path):
        config_path, timm_name = source / "config.json", f"local-dir:{source}"
    else:
        if "@" in source:
            location, revision = source.split("@", 1)
        config_path, timm_name = Path(hf_hub_download(location, "config.json", revision=revision)), f"hf-hub:{source}"
    if not config_path.is_file():
        raise InputError(f"Directory {source} has no config.json. To load a weights file, write a model card.")
    # Both libraries prefer safetensors, so the other format may remain a Git LFS pointer.
    directory = config_path.parent
    for path in list(directory.glob("model*.safetensors")) or directory.glob("pytorch_model*.bin"):
        check_file_content(path)
    config = json.loads(config_path.read_bytes())
    if "pretrained_cfg" in config and "model_type" not in config:
        return load_timm_model(timm_name)
    model = _load_transformers_model(location, revision)
    model.source = "" if isinstance(source, Path) else _resolve_hub_revision(source)
    return model


def _load_transformers_model(source: str, revision: str | None) -> Model:
    transformers = import_extra("transformers", "transformers")
    transformers.utils.logging.disable_progress_bar()
    module, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        source, revision=revision, trust_remote_code=False, weights_only=True, output_loading_info=True
    )
    if loading_info["missing_keys"]:
        raise InputError(
            f"{source} has no weights for {format_names(sorted(loading_info['missing_keys']))}, which would remain "
            "randomly initialized. Use a model that is fine-tuned for classification."
        )
    class_names = tuple(name for _, name in sorted(module.config.id2label.items()))
    has_placeholder_names = all(re.fullmatch(r"LABEL_\d+", name) for name in class_names)
    processor = transformers.AutoImageProcessor.from_pretrained(source, revision=revision, trust_remote_code=False)
    classes = None if has_placeholder_names else _add_wordnet_ids(class_names)
    return Model(module, classes=classes, **_infer_preprocessing(processor))


def _infer_preprocessing(processor: Any) -> dict[str, Any]:
    """Infer the preprocessing traits from synthetic images, since processor classes share no option names."""
    probe_images = [Image.new("RGB", (256, 256), color) for color in ("black", "white", "red")]
    pixel_values = processor(probe_images, return_tensors="pt")["pixel_values"]
    height, width = pixel_values.shape[2:]
    black, white, red = pixel_values[:, :, height // 2, width // 2].double()
    std = 1 / (white - black)

    def process_image(image: Image.Image) -> np.ndarray:
        values = processor(image.convert("RGB"), return_tensors="pt")["pixel_values"][0, 0]
        return np.asarray(255 * (values - black[0]) * std[0])

    timm_config = getattr(processor, "data_config", None)  # of a TimmWrapperImageProcessor
    resize = (
        convert_timm_data_config(timm_config) if timm_config else infer_resize_policy(process_image, (height, width))
    )
    return {
        "mean": torch.round(-black * std, decimals=6),
        "std": torch.round(std, decimals=6),
        "size": (height, width),
        "channels": len(std),
        "bgr": bool((red - black).argmax() == 2),
        "resize": resize,
    }


def _add_wordnet_ids(class_names: tuple[str, ...]) -> tuple[str, ...]:
    """Replace the ImageNet class names, after an optional background class, with those that have WordNet ids."""
    if len(class_names) not in (_IMAGENET_CLASS_COUNT, _IMAGENET_CLASS_COUNT + 1):
        return class_names
    background_names, object_names = class_names[:-_IMAGENET_CLASS_COUNT], class_names[-_IMAGENET_CLASS_COUNT:]
    imagenet_names = load_imagenet_classes()
    match_count = sum(
        name == imagenet_name.partition(" ")[2]
        for name, imagenet_name in zip(object_names, imagenet_names, strict=True)
    )
    return background_names + imagenet_names if match_count >= _MIN_MATCHING_IMAGENET_NAMES else class_names
