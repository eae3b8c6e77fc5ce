"""Digests of the user's own code, which keep a run directory from mixing results of two versions of it."""

import dis
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

from advtransfer.core.imports import find_imported_files, is_user_file
from advtransfer.core.parts import Part, is_builtin

SCALAR_TYPES = (str, bytes, int, float, complex, range, np.generic, type(None))
_MUTABLE_CONTAINERS = (list, dict, set)


def compute_source_digest(part: Part) -> str:
    """Return a digest of the files that define the user's parts and functions in `part`, or "" without any."""
    sources = set()
    for _, definition in _list_user_definitions(part):
        with suppress(OSError, TypeError):  # defined at a prompt
            sources.add(Path(inspect.getfile(definition)).read_bytes())
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(sources))) if sources else ""


def compute_code_digests(part: Part) -> dict[str, str]:
    """Return digests of the code that the user's parts and functions in `part` depend on.

    There are two kinds of key. "module <name>" is the source file of an imported module. "<interpreter> <name>" is a
    definition as it is loaded: its bytecode, and the defaults, closure and globals that it reads. That covers code
    without a file, such as a notebook's. Bytecode differs between Python versions, so only equal keys are comparable.
    """
    digests: dict[str, str] = {}
    for item, definition in _list_user_definitions(part):
        hasher = CodeHasher()
        hasher.update(item)
        key = f"{sys.implementation.cache_tag} {definition.__qualname__}"
        digests[key] = xxhash.xxh3_64_hexdigest((digests.get(key, "") + hasher.digest.hexdigest()).encode())
        for file, package in hasher.source_files.items():
            for name, path in find_imported_files(file, package).items():
                digests[f"module {name}"] = xxhash.xxh3_64_hexdigest(path.read_bytes())
    return digests


def _list_user_definitions(part: Part) -> Iterator[tuple[object, Any]]:
    """Yield each of the user's parts and callables in `part`, with the class or function that defines it."""
    for item in part.iter_parts():
        definition = item if inspect.isroutine(item) else type(item)
        if not is_builtin(definition):
            yield item, definition


class CodeHasher:
    """Hashes an object graph by value. Library code contributes only its name."""

    def __init__(self) -> None:
        self.digest = xxhash.xxh3_64()
        # The files of the user's functions that were reached, each with its package.
        self.source_files: dict[Path, str] = {}
        # Holds the objects, so that no id is reused.
        self._visited: dict[int, object] = {}

    def update(self, value: Any) -> None:
        if isinstance(value, SCALAR_TYPES):
            self.digest.update(f"{value!r},".encode())
        elif isinstance(value, np.ndarray | torch.Tensor):
            self.update(repr(value.tolist()) if isinstance(value, np.ndarray) else _compute_tensor_digest(value))
        elif isinstance(value, tuple) or id(value) not in self._visited:
            self._visited[id(value)] = value
            self.update(type(value).__qualname__)
            for child in self._list_children(value):
                self.update(child)

    def _list_children(self, value: Any) -> Iterable[Any]:
        match value:
            case tuple() | list():
                return value
            case set() | frozenset():
                return sorted(repr(item) for item in value if isinstance(item, SCALAR_TYPES))
            case dict():
                return list(value.items())
            case CodeType():
                return value.co_code, value.co_names, value.co_consts
            case FunctionType():
                return self._list_function_inputs(value)
            case MethodType():
                return value.__func__, value.__self__
            case partial():
                return value.func, value.args, value.keywords
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
            case type():
                return _list_class_members(value)
            case Part():  # its config records its settings
                return [type(value)]
            case Namespace() | SimpleNamespace():
                return [vars(value)]
            case torch.nn.Module():
                return type(value), value.state_dict()
            case ModuleType():
                return []
            case _ if is_user_module(inspect.getmodule(type(value))):
                return type(value), getattr(value, "__dict__", None)
            case _:  # a static method, a class method or a cached function has its definition here
                return [getattr(value, "__wrapped__", None)]

    def _list_function_inputs(self, function: FunctionType) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", function.__name__)
        file = Path(function.__globals__.get("__file__") or "")
        if file.is_file():
            if not is_user_file(file):
                return
            self.source_files[file] = function.__globals__.get("__package__") or ""
        yield function.__code__, function.__defaults__, function.__kwdefaults__
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                yield cell.cell_contents
        instructions = list(_list_instructions(function.__code__))
        attributes = sorted({item.argval for item in instructions if item.opname == "LOAD_ATTR"})
        read, assigned = (
            {item.argval for item in instructions if item.opname == opname}
            for opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
        )
        yield from self._list_globals(function.__globals__, sorted(read - assigned), attributes)

    def _list_globals(
        self, namespace: Mapping[str, Any], names: Sequence[str], attributes: Sequence[str]
    ) -> Iterator[Any]:
        """Yield the values of `names` in `namespace`, and the `attributes` of those that are the user's modules."""
        for name in names:
            value = namespace.get(name)
            if isinstance(value, ModuleType) and is_user_module(value):
                yield from self._list_globals(vars(value), attributes, ())
            elif self._includes_global(namespace, value):
                yield value

    def _includes_global(self, namespace: Mapping[str, Any], value: Any) -> bool:
        # A file's containers may be caches or logs, and the file's digest covers their initial content.
        return "__file__" not in namespace or not isinstance(value, _MUTABLE_CONTAINERS)


def _list_class_members(cls: type) -> Iterator[Any]:
    yield cls.__qualname__
    for base in cls.__mro__:
        if is_user_module(sys.modules.get(base.__module__)):
            for name, member in vars(base).items():
                is_generated = name.startswith(("__", "_abc_", "model_")) and name not in ("__init__", "__call__")
                if not is_generated:
                    yield name, member


def _list_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_instructions(constant)


def is_user_module(module: ModuleType | None) -> bool:
    """Return whether `module` is the user's file, or a prompt. Code from `exec` has no module and counts too."""
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return file is not None and is_user_file(Path(file))


def _compute_tensor_digest(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
