"""A fingerprint of a model's state, which tells whether a cached copy of the model is still valid."""

from collections.abc import Hashable
from typing import Any

import xxhash
from torch import Tensor, nn

from advtransfer.core.tensors import get_tensor_bytes
from advtransfer.engine.frozen_copy import has_hooks
from advtransfer.models.model import Model


def compute_model_fingerprint(model: Model) -> Hashable | None:
    """Return a value that changes with any state that a copy of `model` would contain.

    It hashes every weight, because writes through `.data` do not increment a tensor's version counter.

    Returns:
        None if the model has state that cannot be inspected: module hooks, closures, or objects with a default repr.
    """
    builder = _FingerprintBuilder()
    for layer in model.module.modules():
        if has_hooks(layer) or not builder.add_value(vars(layer)):
            return None
        builder.attributes.append(type(layer))
    return model.traits, tuple(model.output_indices or ()), builder.tensor_hash.digest(), tuple(builder.attributes)


class _FingerprintBuilder:
    def __init__(self) -> None:
        self.tensor_hash = xxhash.xxh3_128()
        self.attributes: list[object] = []
        # Every layer of a Hugging Face model holds the same config object, whose repr is slow.
        self._reprs_by_id: dict[int, str] = {}

    def add_value(self, value: Any) -> bool:
        """Add `value` recursively. Return False if it has state that cannot be inspected."""
        if isinstance(value, Tensor):
            self.tensor_hash.update(get_tensor_bytes(value))
        elif isinstance(value, dict):
            return all(map(self.add_value, value.items()))
        elif isinstance(value, list | tuple | set):
            return all(map(self.add_value, value))
        elif isinstance(value, nn.Module):
            self.attributes.append(id(value))
        elif isinstance(value, str | int | float | bytes | None):
            self.attributes.append(value)
        elif hasattr(value, "__dict__") and not callable(value):
            if id(value) not in self._reprs_by_id:
                self._reprs_by_id[id(value)] = repr(value)
            self.attributes.append(self._reprs_by_id[id(value)])
            return " at 0x" not in self._reprs_by_id[id(value)]
        elif getattr(value, "__closure__", None) is not None:
            return False
        else:
            self.attributes.append(repr(value))
        return True
