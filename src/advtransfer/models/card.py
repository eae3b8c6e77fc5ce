"""Model cards: YAML files that specify the architecture and preprocessing for a weights file."""

from pathlib import Path
from typing import Any, Literal

from advtransfer.core.errors import InputError
from advtransfer.core.settings import parse_yaml_scalar, read_yaml
from advtransfer.core.text_files import is_unicode, read_text_file
from advtransfer.core.user_code import resolve_path
from advtransfer.models.hubs import load_imagenet_classes
from advtransfer.models.model import ModelTraits

_KEY_ALIASES = {"class_names": "classes", "input_size": "size"}


class ModelCard(ModelTraits):
    """The content of a model card. It also has the fields of `ModelTraits`.

    Attributes:
        format: The version of the card format.
        architecture: Any name that `load_model` accepts.
        weights: The path of a checkpoint, relative to the card.
        weights_key: The key of the state dict in the checkpoint.
        weights_prefix: The prefix of the state dict keys to load. Other keys are ignored.
        arguments: Keyword arguments for the factory function or the library's model constructor.
    """

    format: Literal["1"] = "1"
    architecture: str
    weights: str | None = None
    weights_key: str | None = None
    weights_prefix: str | None = None
    arguments: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)

    def get_explicit_traits(self) -> dict[str, Any]:
        """Return the `ModelTraits` fields that the card sets explicitly."""
        return {key: value for key, value in self if key in self.model_fields_set and key in ModelTraits.model_fields}


def read_card(path: Path) -> ModelCard:
    """Parse the model card at `path`. The caller sets the base directory for its relative paths."""
    values = read_yaml(path)
    for alias, key in _KEY_ALIASES.items():
        if alias in values:
            if key in values:
                raise InputError(f"The card sets both '{key}' and its alias '{alias}'. Remove one.")
            values[key] = values.pop(alias)
    if "classes" in values:
        values["classes"] = _resolve_class_names(values["classes"])
    if "arguments" in values:
        values["arguments"] = _parse_scalars(values["arguments"])
    if ("mean" in values) != ("std" in values):
        raise InputError("The card must set mean and std together, or neither.")
    return ModelCard(**values)


def _resolve_class_names(value: Any) -> Any:
    """Convert an index-to-name mapping, "imagenet" or a path to a list of names. Return other values unchanged."""
    if isinstance(value, dict):
        if set(value) != {str(index) for index in range(len(value))}:
            raise InputError("classes must be a list in output order, or map consecutive indices from 0 to names.")
        return [value[str(index)] for index in range(len(value))]
    if value == "imagenet":
        return load_imagenet_classes()
    if not isinstance(value, str):
        return value
    path = resolve_path(value)
    if path.is_dir():  # the class order of torchvision's ImageFolder
        return sorted(entry.name for entry in path.iterdir() if entry.is_dir())
    if path.is_file():
        return _read_class_list(path)
    raise InputError(f"classes must be a list such as [cat, dog], 'imagenet' or a path, but {path} does not exist.")


def _read_class_list(path: Path) -> list[str]:
    text, encoding = read_text_file(path)
    if not is_unicode(encoding):
        raise InputError(
            f"The encoding of {path} is a code page such as {encoding}, so its non-ASCII characters are ambiguous. "
            "Save it in UTF-8."
        )
    if not text.strip():
        raise InputError(f"The class list {path} is empty. Write one class name per line.")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _parse_scalars(value: Any) -> Any:
    """Convert the strings in `value` by YAML's implicit typing, since a factory's arguments have no schema."""
    if isinstance(value, dict):
        return {key: _parse_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_scalars(item) for item in value]
    return parse_yaml_scalar(value)
