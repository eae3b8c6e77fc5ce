"""The state that a forward pass can read or change: global random generators, tensors and module attributes."""

import operator
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from advtransfer.core.random_streams import fork_global_rng

_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, deque, set)
# Copying larger weights would double the memory of a model.
_MAX_TENSOR_SIZE = 2**16


@contextmanager
def fork_all_rngs(key: object) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python from `str(key)`, and restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with fork_global_rng(key):
            random.seed(torch.initial_seed())
            np.random.seed(torch.initial_seed() % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def get_rng_states(device: torch.device) -> list[object]:
    """Return a value that changes when a global generator of PyTorch, NumPy or Python is sampled."""
    torch_states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps"):
        torch_states.append(torch.get_device_module(device).get_rng_state(device))
    numpy_state = [np.asarray(item).tobytes() for item in np.random.get_state()]
    return [random.getstate(), numpy_state, [state.numpy().tobytes() for state in torch_states]]


class StateSnapshot:
    """A copy of the state that is reachable from `module`: its tensors, arrays, containers and attributes.

    It covers submodules, and helper objects whose class is defined next to a submodule's. The values of tensors
    above `_MAX_TENSOR_SIZE` elements are only copied for buffers.
    """

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self._buffers = [
            (layer, name, buffer, None if buffer is None else _TensorCopy(buffer))
            for layer in layers
            for name, buffer in layer._buffers.items()
            if not isinstance(buffer, nn.UninitializedBuffer)
        ]
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[_TensorCopy] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        helper_modules = {type(layer).__module__ for layer in layers}
        visited_ids = {id(buffer) for _, _, buffer, _ in self._buffers}
        # A lazy layer changes its own class when it is initialized, which cannot be undone.
        pending: list[Any] = [vars(layer) for layer in layers if not isinstance(layer, LazyModuleMixin)]
        while pending:
            value = pending.pop()
            if id(value) not in visited_ids:
                visited_ids.add(id(value))
                pending += self._copy_value(value, helper_modules)

    def has_changed(self) -> bool:
        return (
            self.has_changed_buffers()
            or any(_has_other_items(container, items) for container, items in self._containers)
            or any(saved.has_changed() for saved in self._tensors)
            or any(array.tobytes() != saved.tobytes() for array, saved in self._arrays)
        )

    def has_changed_buffers(self) -> bool:
        return any(
            name not in layer._buffers
            or layer._buffers[name] is not buffer
            or (saved is not None and saved.has_changed())
            for layer, name, buffer, saved in self._buffers
        )

    def restore_state(self) -> None:
        for container, items in self._containers:
            if _has_other_items(container, items):
                _replace_items(container, items)
        for layer, name, buffer, saved_buffer in self._buffers:
            if layer._buffers[name] is not buffer:  # a TorchScript module stores its buffers outside Python
                layer._buffers[name] = buffer
            if saved_buffer is not None:
                saved_buffer.restore_values()
        for saved_tensor in self._tensors:
            saved_tensor.restore_values()
        for array, saved_array in self._arrays:
            array[...] = saved_array

    def _copy_value(self, value: Any, helper_modules: set[str]) -> Sequence[Any]:
        """Copy the state of `value` itself, and return the values that it refers to."""
        if type(value) in _CONTAINER_TYPES:
            items = _list_items(value)
            self._containers.append((value, items))
            return items
        if isinstance(value, tuple):
            return value
        if type(value) in (Tensor, nn.Parameter):
            if value.numel() <= _MAX_TENSOR_SIZE and not value.is_meta:
                self._tensors.append(_TensorCopy(value))
        elif type(value) is np.ndarray:
            if value.size <= _MAX_TENSOR_SIZE and value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif hasattr(value, "__dict__") and not isinstance(value, nn.Module):
            is_helper = isinstance(value, SimpleNamespace) or type(value).__module__ in helper_modules
            return [vars(value)] if is_helper else ()
        return ()


class _TensorCopy:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data, self._values = tensor, tensor.data, tensor.detach().clone()

    def has_changed(self) -> bool:
        return not _is_equal(self._tensor, self._values)

    def restore_values(self) -> None:
        if self.has_changed():
            # The original memory is reused, since a frozen copy of the model may share it.
            if not _is_equal(self._data, self._values):
                self._data.copy_(self._values)
            self._tensor.data = self._data


@contextmanager
def preserve_state(module: nn.Module) -> Iterator[None]:
    """Restore the state of `module` on exit."""
    snapshot = StateSnapshot(module)
    try:
        yield
    finally:
        snapshot.restore_state()


def _list_items(container: Any) -> list[Any]:
    """Return the items of a list, deque or set, or the keys of a dict followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _has_other_items(container: Any, items: list[Any]) -> bool:
    current_items = _list_items(container)
    return len(current_items) != len(items) or any(map(operator.is_not, current_items, items))


def _replace_items(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    first, second = first.to_dense(), second.to_dense()
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or (first.is_floating_point() and torch.allclose(first, second, 0, 0, True))
