"""The code and data that a Python callable depends on: its closure, globals, attributes and weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from pydantic import BaseModel
from torch import Tensor, nn

from advtransfer.core.code_digests import SCALAR_TYPES, CodeHasher
from advtransfer.core.tensors import get_tensor_bytes

_SCALAR_TYPES = (*SCALAR_TYPES, slice, Enum, PurePath, torch.dtype)
# The attributes of a library's object that can hold a model. Others, such as a logger's, vary between processes.
_MODEL_ATTRIBUTE_TYPES = (np.ndarray, Tensor, nn.Module, bytes, FunctionType, MethodType, partial)

# The child indices that lead from the callable to a value.
type _Path = tuple[int, ...]


def find_reachable_objects[T](function: object, object_type: type[T]) -> list[T]:
    """Return the instances of `object_type` that `function` refers to, directly or indirectly."""
    return [value for _, value, _ in _StateWalker().iter_values(function) if isinstance(value, object_type)]


def compute_callable_digest(function: object, call_function: Callable[[], object]) -> bytes:
    """Return a digest of the code and data of `function`.

    Values that change during `call_function()`, such as call counters and logs, are excluded.
    """
    before = _take_snapshot(function)
    call_function()
    changed_paths = {path for path, token in _take_snapshot(function).items() if before.get(path) != token}
    digest = xxhash.xxh3_128()
    for path, token in before.items():
        if changed_paths.isdisjoint(path[:length] for length in range(len(path) + 1)):
            digest.update(f"{token},".encode())
    return digest.digest()


def _take_snapshot(function: object) -> dict[_Path, str]:
    return {path: _format_value(value, count) for path, value, count in _StateWalker().iter_values(function)}


def _format_value(value: Any, child_count: int) -> str:
    if isinstance(value, Tensor):
        return xxhash.xxh3_128_hexdigest(get_tensor_bytes(value.to_dense()))
    if isinstance(value, np.ndarray) and value.dtype != object:
        return xxhash.xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    return repr(value) if isinstance(value, _SCALAR_TYPES) else f"{type(value).__qualname__} {child_count}"


class _StateWalker(CodeHasher):
    """Traverses the graph of `CodeHasher`, and also mutable globals and the weights in a library's objects."""

    def iter_values(self, value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any, int]]:
        """Yield each reachable value with its path and its number of children."""
        children = []
        if not isinstance(value, _SCALAR_TYPES) and (isinstance(value, tuple) or id(value) not in self._visited):
            self._visited[id(value)] = value
            children = list(self._list_children(value))
        yield path, value, len(children)
        for index, child in enumerate(children):
            yield from self.iter_values(child, (*path, index))

    def _list_children(self, value: Any) -> Iterable[Any]:
        match value:
            case Tensor():
                return []
            case np.ndarray():
                return value.flat if value.dtype == object else []
            case nn.Module():
                attributes = {name: item for name, item in vars(value).items() if name[0] != "_" and name != "training"}
                # The state dict of a quantized layer holds its packed weights.
                is_leaf = next(value.children(), None) is None
                weights = value.state_dict() if is_leaf else [*value.parameters(False), *value.buffers(False)]
                return type(value), attributes, weights, list(value.children())
            case BaseModel():
                return [vars(value)]
            case FunctionType() if not hasattr(value, "__wrapped__"):
                return [*super()._list_children(value), *_iter_closure(value)]
            case type() | ModuleType() | FunctionType() | MethodType():
                return super()._list_children(value)
            case _:
                attributes = getattr(value, "__dict__", {})
                model_attributes = [item for item in attributes.values() if _may_hold_model(item)]
                return [*super()._list_children(value), getattr(value, "__name__", None), *model_attributes]

    def _includes_global(self, namespace: Mapping[str, Any], value: Any) -> bool:
        return True


def _may_hold_model(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, _MODEL_ATTRIBUTE_TYPES) for item in items)


def _iter_closure(function: FunctionType) -> Iterator[Any]:
    """Yield the closure of any function. That of a library's function can hold the user's model."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            yield cell.cell_contents
