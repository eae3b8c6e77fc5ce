"""Loading the models of a study, each under the name that the user gave it."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from advtransfer.core.errors import InputError
from advtransfer.core.label_space import LabelSpace
from advtransfer.core.user_code import resolve_path
from advtransfer.data.image_set import ImageSet
from advtransfer.data.label_parsing import is_integer_column, parse_integer
from advtransfer.models.function_module import FunctionModule
from advtransfer.models.loading import load_model
from advtransfer.models.model import Model, wrap_models


def parse_ensemble(spec: Any) -> list[str | nn.Module]:
    """Split "a+b", a list or a single model into its members."""
    if isinstance(spec, list | tuple):
        return [member for item in spec for member in parse_ensemble(item)]
    if isinstance(spec, nn.Module):
        return [spec]
    if callable(spec):
        return [Model(spec)]
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"A model must be a name, a path, a torch.nn.Module or a function, got {spec!r}.")
    text = os.fspath(spec)
    # The name of an existing file may contain a plus sign.
    is_single_path = resolve_path(text.partition(":")[0]).exists() and ".py:" not in text
    members = [text] if is_single_path else text.split("+")
    if not all(member.strip() for member in members):
        raise InputError(f"The model spec '{text}' has an empty name. Write an ensemble as a+b+c.")
    return [member.strip() for member in members]


def add_model(models: dict[str, Model], source: str | nn.Module) -> str:
    """Load or wrap `source`, add it to `models` unless it is there, and return its name."""
    if isinstance(source, str):
        if source not in models:
            models[source] = load_model(source)
        return source
    (model,) = wrap_models(source)
    existing = models.setdefault(model.name, model)
    if _get_classifier(existing) != _get_classifier(model) or existing.traits != model.traits:
        raise InputError(f"Two different models have the name '{model.name}'. Set names with Model(module, name=...).")
    return model.name


def add_victims(models: dict[str, Model], specs: Iterable[Any]) -> list[str]:
    """Add the model of each victim spec to `models`, and return their distinct names."""
    names = []
    for spec in specs:
        members = parse_ensemble(spec)
        if len(members) != 1:
            raise InputError(f"A victim must be one model, got {spec}. Repeat --victim for several.")
        names.append(add_model(models, members[0]))
    return list(dict.fromkeys(names))


def set_default_classes(models: dict[str, Model], image_set: ImageSet, label_offset: int) -> None:
    """Give the classes of the labels of `image_set` to those `models` that return only labels and declare none."""
    if image_set.labels is not None and any(model.needs_output_detection for model in models.values()):
        label_space = _infer_label_space(image_set, label_offset)
        models.update({name: model.apply_default_classes(label_space) for name, model in models.items()})


def _infer_label_space(image_set: ImageSet, label_offset: int) -> LabelSpace:
    if image_set.class_names and not is_integer_column(image_set.class_names):
        return LabelSpace(len(image_set.class_names), image_set.class_names)
    labels = sorted({*(image_set.labels or ()), *(image_set.targets or ()), *(image_set.class_names or ())} - {""})
    if not is_integer_column(labels):
        return LabelSpace(max(len(labels), 2), labels if len(labels) > 1 else None)
    max_index = max((parse_integer(label) or 0 for label in labels), default=0) - image_set.first_index + label_offset
    return LabelSpace(max(max_index + 1, 2), None)


def _get_classifier(model: Model) -> object:
    """Return the module or function that the user passed."""
    return model.module.function if isinstance(model.module, FunctionModule) else model.module
