"""Parts: small immutable objects that are also their own config, and the registry of the built-in ones."""

import inspect
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

from pydantic import ModelWrapValidatorHandler, model_validator

from advtransfer.core.errors import InputError, make_unknown_name_error
from advtransfer.core.settings import Settings
from advtransfer.core.specs import parse_spec
from advtransfer.core.user_code import is_reference, load_reference


class Part(Settings):
    """Base class of views, losses, defenses and all other configurable components.

    A field whose type is a part class accepts an instance, a spec such as `name(key=value)`, or a mapping such as
    `{part: name, key: value}`. The name is a built-in one or `file.py:Class`.
    """

    # Settings that `to_config` omits while they are falsy, so that run directories that predate them still resume.
    omit_if_unset: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if not is_builtin(cls):
            _user_parts[cls.get_name()] = cls

    @classmethod
    def get_name(cls) -> str:
        """Return the name in configs: a built-in part's registered name, or `module.Class` for a user's part.

        An abstract built-in class has no registered name, and returns a name for messages, such as "view".
        """
        if cls in _builtin_parts:
            return _builtin_parts[cls].name
        if is_builtin(cls):
            return _convert_to_kebab_case(cls.__name__)
        # The file's stem is the same for a script, an import and `file.py:Class`; the module's name is not.
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        return f"{Path(file).stem if file else cls.__module__}.{cls.__name__}"

    @classmethod
    def list_builtins(cls) -> dict[str, type[Self]]:
        """Return the built-in parts that are this class or its subclasses, by name."""
        return {
            entry.name: part_class
            for part_class, entry in _builtin_parts.items()
            if entry.selectable and issubclass(part_class, cls)
        }

    @classmethod
    def from_config(cls, config: str | Mapping[str, Any]) -> Self:
        """Build a part of this class or a subclass from a spec string, or from a mapping with the key "part"."""
        if isinstance(config, str):
            name, settings = parse_spec(config)
            return cls._find_subclass(name)(**settings)
        settings = dict(config)
        if "part" in settings:
            return cls._find_subclass(settings.pop("part"))(**settings)
        if inspect.isabstract(cls):
            raise InputError(f"The {cls.get_name()} needs the key 'part', one of: {', '.join(cls.list_builtins())}.")
        return cls(**settings)

    @classmethod
    def _find_subclass(cls, name: str) -> type[Self]:
        builtins = cls.list_builtins()
        part_class = load_reference(name) if is_reference(name) else builtins.get(name) or _user_parts.get(name)
        if part_class is None:
            raise make_unknown_name_error(cls.get_name(), name, builtins)
        if not (isinstance(part_class, type) and issubclass(part_class, cls)):
            raise InputError(f"{name} must be a subclass of {cls.__name__}.")
        if inspect.isabstract(part_class):
            raise InputError(f"{name} must implement {', '.join(sorted(part_class.__abstractmethods__))}.")
        return part_class

    @model_validator(mode="wrap")
    @classmethod
    def _build_from_config(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        is_config = isinstance(value, Mapping) and ("part" in value or inspect.isabstract(cls))
        return cls.from_config(value) if isinstance(value, str) or is_config else handler(value)

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        """Yield (name, value) for the settings only. Pydantic would also yield cached properties."""
        return ((name, getattr(self, name)) for name in type(self).model_fields)

    def to_config(self) -> dict[str, Any]:
        """Return plain data that `from_config` turns back into an equal part."""
        settings = {name: _serialize(value) for name, value in self if value or name not in self.omit_if_unset}
        return {"part": self.get_name()} | settings

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied to its settings."""
        return type(self)(**dict(self) | changes)

    def iter_parts(self) -> Iterator[Any]:
        """Yield this part, then every part and function in its settings, recursively."""
        yield self
        for _, value in self:
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Part):
                    yield from item.iter_parts()
                elif callable(item):
                    yield item


@dataclass(frozen=True)
class _RegistryEntry:
    name: str
    selectable: bool


_builtin_parts: dict[type[Part], _RegistryEntry] = {}
# The latest definition under each qualified name, so that a config with a user's part can be read back.
_user_parts: WeakValueDictionary[str, type[Part]] = WeakValueDictionary()


def register_part[P: Part](name: str, *, selectable: bool = True) -> Callable[[type[P]], type[P]]:
    """Return a class decorator that registers a built-in part.

    Args:
        name: The name in specs and in run.json. It must never change, and must be unique in the part's family:
            among views, among defenses, and so on.
        selectable: Whether specs may name the part. False for parts that only this package builds.
    """

    def register(part_class: type[P]) -> type[P]:
        if not is_builtin(part_class):
            raise TypeError(f"Cannot register {part_class.__name__} as built in. Refer to it as file.py:Class.")
        family = next(base for base in part_class.__mro__ if Part in base.__bases__)
        if any(entry.name == name and issubclass(other, family) for other, entry in _builtin_parts.items()):
            raise ValueError(f"The {family.__name__} name '{name}' is already registered.")
        _builtin_parts[part_class] = _RegistryEntry(name, selectable)
        return part_class

    return register


def is_builtin(definition: Any) -> bool:
    """Return whether this package defines the class or function `definition`."""
    return bool(definition.__module__.startswith("advtransfer."))


def shorten_part_name(name: str) -> str:
    """Return "my-view" for the user's part "module.MyView", or `name` if a built-in part has the short name."""
    short_name = _convert_to_kebab_case(name.rpartition(".")[2])
    return name if any(entry.name == short_name for entry in _builtin_parts.values()) else short_name


def _convert_to_kebab_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", class_name).lower()


def _serialize(value: Any) -> Any:
    if isinstance(value, Part):
        return value.to_config()
    if isinstance(value, tuple):
        return [_serialize(item) for item in value]
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) else value
