"""Checks of the values that a part's hooks return. They read only types and shapes, so they never synchronize a GPU."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from advtransfer.attacks.context import State
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part


def make_return_error(hook: Callable[..., Any], expected: str, actual: object) -> InputError:
    """Return the error for a `hook` that returned `actual`. `expected` describes the correct return value."""
    part = getattr(hook, "__self__", None)
    hook_name = getattr(hook, "__name__", type(hook).__name__)
    if part is not None:
        hook_name = f"{type(part).__name__}.{hook_name}"
    return InputError(f"{hook_name} must return {expected}, but returned {_describe_value(actual)}.")


def validate_tensor(result: object, shape: Sequence[int], hook: Callable[..., Any]) -> Tensor:
    """Return `result` if it is a tensor of shape `shape`, else raise an `InputError` that names `hook`."""
    if isinstance(result, Tensor) and result.shape == shape:
        return result
    raise make_return_error(hook, f"a tensor of shape {tuple(shape)}", result)


def validate_tensor_and_state(result: object, shape: Sequence[int], hook: Callable[..., Any]) -> tuple[Tensor, State]:
    """Return `result` if it is (tensor of shape `shape`, mapping), else raise an `InputError` that names `hook`."""
    match result:
        case (Tensor() as tensor, Mapping() as state) if tensor.shape == shape:
            return tensor, state
    raise make_return_error(hook, f"a tuple (tensor of shape {tuple(shape)}, state)", result)


def check_count_property(part: Part, name: str) -> None:
    """Raise `InputError` unless the attribute `name` of `part` is a non-negative integer."""
    count = getattr(part, name)
    if not isinstance(count, Integral) or int(count) < 0:
        cause = "it is a method. Decorate it with @property" if callable(count) else f"its value is {count!r}"
        raise InputError(f"{type(part).__name__}.{name} must be a property that returns an int >= 0, but {cause}.")


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe_value, value))})"
    if isinstance(value, list):
        return f"[{', '.join(map(_describe_value, value))}]"
    return "None" if value is None else type(value).__name__
