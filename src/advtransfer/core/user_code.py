"""Loading of `file.py:name` references, and resolution of the relative paths in config files."""

import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import xxhash

from advtransfer.core.errors import InputError, get_first_line, make_unknown_name_error
from advtransfer.core.imports import find_imported_files


class _SourceFile(NamedTuple):
    path: Path
    content: bytes


# Names each file before it is executed. The command line prints these records.
IMPORT_LOGGER = logging.getLogger(__name__)

_MODULE_NAME_PREFIX = "advtransfer_user_"
_base_directory = ContextVar("base_directory", default=Path())
# The directories that were appended to `sys.path`, so that a plug-in can import its sibling files.
_plugin_directories: set[str] = set()
# Each sibling file as of the last time that a plug-in imported it, by module name.
_sibling_sources: dict[str, _SourceFile] = {}


@contextmanager
def use_base_directory(directory: Path) -> Iterator[None]:
    """Make `resolve_path` start from `directory`, the parent of a study file or model card, inside the context."""
    token = _base_directory.set(directory)
    try:
        yield
    finally:
        _base_directory.reset(token)


def resolve_path(path: str | Path) -> Path:
    """Expand `~` in `path`, and join it to the base directory, which defaults to the working directory."""
    # `Path.expanduser` raises for a name such as "~x" if there is no such user.
    return _base_directory.get() / os.path.expanduser(path)  # noqa: PTH111


def is_reference(text: str) -> bool:
    """Return whether `text` has the form `file.py:name`."""
    return re.fullmatch(r".+\.py:\w+", text) is not None


def load_reference(reference: str) -> Any:
    """Import the file of a `file.py:name` reference, and return its attribute `name`."""
    file_name, _, attribute_name = reference.rpartition(":")
    path = resolve_path(file_name)
    if not os.path.isfile(path):  # noqa: PTH113 (before Python 3.14, `Path.is_file` raises for a long name)
        raise InputError(f"Python file not found: {path.absolute()}.")
    module = _import_file(path.resolve())
    if not hasattr(module, attribute_name):
        public_names = [name for name in vars(module) if not name.startswith("_")]
        raise make_unknown_name_error(f"name in {file_name}:", attribute_name, public_names)
    return getattr(module, attribute_name)


def list_user_modules() -> list[ModuleType]:
    """Return the loaded plug-in modules, and the loaded modules and packages from the same directories."""
    module_paths = [
        (module, Path(vars(module)["__file__"]))
        for module in list(sys.modules.values())
        if module and vars(module).get("__file__")
    ]
    directories = {path.parent for module, path in module_paths if module.__name__.startswith(_MODULE_NAME_PREFIX)}
    return [
        module
        for module, path in module_paths
        if path.parent in directories or (path.parent.name == module.__name__ and path.parent.parent in directories)
    ]


def _import_file(path: Path) -> ModuleType:
    """Import `path` under a module name derived from its source and imports, so that an edit causes a new import."""
    source = path.read_bytes()
    imported_files = {name: _SourceFile(file, file.read_bytes()) for name, file in find_imported_files(path).items()}
    _add_plugin_directory(path.parent)
    _unload_stale_siblings(path.parent, imported_files)
    module_name = _MODULE_NAME_PREFIX + xxhash.xxh3_64_hexdigest(repr((path, source, imported_files)).encode())
    if module_name not in sys.modules:
        IMPORT_LOGGER.info("Importing Python file %s", path)
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[module_name]
            raise InputError(f"Cannot import {path}: {type(error).__name__}: {get_first_line(error)}") from error
    return sys.modules[module_name]


def _add_plugin_directory(directory: Path) -> None:
    """Put `directory` on `sys.path` after the regular entries, but before other plug-ins' directories."""
    new_entry = str(directory)
    if new_entry not in sys.path:
        _plugin_directories.add(new_entry)
    if new_entry in _plugin_directories:
        regular_entries = [entry for entry in sys.path if entry not in _plugin_directories]
        other_plugin_entries = [entry for entry in sys.path if entry in _plugin_directories and entry != new_entry]
        sys.path[:] = [*regular_entries, new_entry, *other_plugin_entries]


def _unload_stale_siblings(directory: Path, imported_files: dict[str, _SourceFile]) -> None:
    """Unload the modules imported from `directory` if one was edited, or its name refers to another plug-in's file."""
    siblings = {name: file for name, file in imported_files.items() if file.path.is_relative_to(directory)}
    if any(_sibling_sources.get(name, file) != file for name, file in siblings.items()):
        for name in siblings:
            sys.modules.pop(name, None)
            sys.modules.pop(name.partition(".")[0], None)  # a namespace package has no file of its own
    _sibling_sources.update(siblings)
