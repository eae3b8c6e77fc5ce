"""One call that a torch function mode intercepts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from advtransfer.engine.tracing.profiling import find_tensors
from advtransfer.models.outputs import get_op_name

_AUGMENTED_ASSIGNMENTS = frozenset(
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "lshift", "rshift")
)


@dataclass(frozen=True)
class OpCall:
    """A torch function with its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def full_name(self) -> str:
        """The function's name with its underscores, such as "add_" or "__get__"."""
        return str(getattr(self.function, "__name__", "")).partition(".")[0]

    @property
    def name(self) -> str:
        """The name that all forms of the op share, such as "add", or the name of the attribute that it accesses."""
        if self.full_name in ("__get__", "__set__"):
            return get_op_name(self.function.__self__)  # type: ignore[attr-defined]
        name = get_op_name(self.function)
        return name[1:] if self.full_name in _AUGMENTED_ASSIGNMENTS else name

    @property
    def is_in_place(self) -> bool:
        """Whether the call writes to its first positional argument."""
        name = self.full_name
        has_suffix = name.endswith("_") and not name.endswith("__")
        is_writer = has_suffix or name == "__setitem__" or name in _AUGMENTED_ASSIGNMENTS or self.kwargs.get("inplace")
        return bool(is_writer and self.args) and isinstance(self.args[0], Tensor)

    def list_tensors(self) -> list[Tensor]:
        return find_tensors([self.args, self.kwargs])

    def map_tensors(self, convert: Callable[[Tensor], Tensor]) -> "OpCall":
        """Return the same call with `convert` applied to each tensor argument."""
        kwargs = {key: _map_tensors(value, convert) for key, value in self.kwargs.items()}
        return OpCall(self.function, _map_tensors(self.args, convert), kwargs)

    def replace_first_argument(self, value: Any) -> "OpCall":
        return replace(self, args=(value, *self.args[1:]))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def _map_tensors(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, convert) for item in value)
    return convert(value) if isinstance(value, Tensor) else value
