"""Validated, immutable settings, and a reader for YAML settings files."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from advtransfer.core.errors import InputError, format_names, make_unknown_name_error

_MAX_YAML_DEPTH = 50
# The number of values that all aliases of a YAML file may expand to.
_MAX_ALIASED_VALUE_COUNT = 100_000
# YAML 1.1 reads 1e-5 as a string.
_EXPONENT_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+")


def convert_to_sequence(value: Any) -> Any:
    """Return a list or tuple unchanged, and wrap any other `value` in a tuple."""
    return value if isinstance(value, list | tuple) else (value,)


# A tuple field that also accepts a single item.
type OneOrMany[T] = Annotated[tuple[T, ...], BeforeValidator(convert_to_sequence)]


class Settings(BaseModel):
    """A frozen pydantic model that raises `InputError` for unknown keys and invalid values."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        check_known_keys(values, type(self).model_fields, type(self).__name__)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _convert_validation_error(error) from None


def check_known_keys(keys: Iterable[str], valid_keys: Iterable[str], owner_name: str) -> None:
    """Raise an `InputError` for the first of `keys` that is not among `valid_keys`, the settings of `owner_name`."""
    valid_keys = list(valid_keys)
    for key in keys:
        if key not in valid_keys:
            raise make_unknown_name_error(f"{owner_name} setting", key, valid_keys)


def _convert_validation_error(error: ValidationError) -> InputError:
    """Return an `InputError` that names the first invalid field in `error`."""
    details = error.errors()[0]
    field_path = ".".join(name for name in details["loc"] if isinstance(name, str) and name.isidentifier())
    if details["type"].startswith("missing"):
        return InputError(f"'{field_path}' is required.")
    cause = details.get("ctx", {}).get("error")
    message = str(cause) if cause else f"{details['msg']}, got {details['input']!r}."
    return InputError(f"{field_path}: {message}" if field_path else message)


class _StringLoader(yaml.BaseLoader):
    """Loads scalars as strings, which preserves class names such as `no` or `0012`. Pydantic converts the types."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._aliased_value_count = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        _check_yaml_depth(self._depth)
        node = super().compose_node(parent, index)
        if is_alias:
            self._count_aliased_values(node, self._depth)
        self._depth -= 1
        return node

    def _count_aliased_values(self, node: yaml.Node, depth: int) -> None:
        """Apply both limits to the expansion of an alias at `depth`."""
        _check_yaml_depth(depth)
        self._aliased_value_count += 1
        if self._aliased_value_count > _MAX_ALIASED_VALUE_COUNT:
            raise yaml.YAMLError(f"Aliases expand to more than the limit of {_MAX_ALIASED_VALUE_COUNT:,} values.")
        if isinstance(node, yaml.CollectionNode):
            for child in chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self._count_aliased_values(child, depth + 1)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        key_counts = Counter(str(key_node.value) for key_node, _ in node.value)
        duplicate_keys = [key for key, count in key_counts.items() if count > 1]
        if duplicate_keys:
            raise yaml.YAMLError(
                f"Key {format_names(duplicate_keys)} is set twice. Set it once, and use a list for several values."
            )
        return super().construct_mapping(node, deep)


def _check_yaml_depth(depth: int) -> None:
    if depth > _MAX_YAML_DEPTH:
        raise yaml.YAMLError(f"Values are nested deeper than the limit of {_MAX_YAML_DEPTH} levels.")


def parse_yaml_scalar(text: str) -> Any:
    """Return the number, boolean or None that YAML reads `text` as, and otherwise the string without its quotes."""
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if _EXPONENT_PATTERN.fullmatch(text):
        return float(text)
    # Unlike `yaml.safe_load`, this builds no collections, which the limits of `read_yaml` would not cover.
    loader = yaml.SafeLoader("")
    node = yaml.ScalarNode(loader.resolve(yaml.ScalarNode, text, (True, False)), text)
    try:
        return loader.construct_object(node)
    except (yaml.YAMLError, ValueError):
        return text


def read_yaml(path: Path, keep_hyphens: bool = False) -> dict[str, Any]:
    """Return the top-level mapping of a YAML file, without null entries and with all scalars as strings.

    Args:
        path: The YAML file.
        keep_hyphens: Whether to keep hyphens in top-level keys. By default they are replaced with underscores.
    """
    try:
        source = path.read_bytes()
        content = yaml.load(source, _StringLoader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    except yaml.YAMLError as error:
        line_numbers = [str(number) for number, line in enumerate(source.splitlines(), 1) if b"\xc2\xa0" in line]
        hint = f"\nReplace the no-break spaces (U+00A0) in line {format_names(line_numbers)} with spaces."
        raise InputError(f"Cannot read {path} as YAML in UTF-8: {error}{hint if line_numbers else ''}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a YAML mapping, with lines of the form 'key: value'.")
    empty_keys = [key for key, value in content.items() if value == ""]
    if empty_keys:
        raise InputError(f"Key {format_names(empty_keys)} has no value in {path}. Set a value or remove the key.")
    for key in content:
        if not keep_hyphens and "-" in key and key.replace("-", "_") in content:
            raise InputError(f"{path} sets both {key} and {key.replace('-', '_')}. Remove one.")
    return {
        key if keep_hyphens else key.replace("-", "_"): value
        for key, value in content.items()
        if value not in ("~", "null")
    }
