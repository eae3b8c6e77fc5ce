"""The base class of surrogate edits."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from advtransfer.attacks.context import BatchContext
from advtransfer.attacks.return_checks import make_return_error
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part
from advtransfer.engine.surrogate import SurrogateRunner
from advtransfer.engine.tracing.graph import Op
from advtransfer.engine.tracing.hooks import OpHooks


class Edit(Part, ABC):
    """Base class of edits, which hook ops in the surrogate's forward or backward pass without modifying the module.

    Subclasses implement `taps`.

    Args:
        where_possible: Whether a surrogate without matching ops runs unedited. Otherwise it is an error.

    Attributes:
        requirement: What a surrogate must contain, for the error message.
        replaced_derivative: The kind of op whose derivative the edit replaces, if any. Two edits of one attack cannot
            have the same value.
    """

    requirement: ClassVar[str] = "matching operations"
    replaced_derivative: ClassVar[str] = ""
    omit_if_unset = ("where_possible",)
    where_possible: bool = False

    @abstractmethod
    def taps(self, surrogate: SurrogateRunner, rng: BatchContext) -> OpHooks:
        """Select the ops to hook in one forward pass.

        Args:
            surrogate: `surrogate.wiring` is its op graph, with `find_ops(*names)` and `skips`.
            rng: One random stream per batch row. `rng.context` is the attack's context. In one call before the attack,
                it is a placeholder with a gray image.

        Returns:
            An iterable of (op, hook) pairs. `hook(run, *args, **kwargs)` is called instead of the op, and returns its
            output; `run` computes the original op. See `make_output_hook` and `attach_gradient_hook`.
        """

    def check_surrogate(self, surrogate: SurrogateRunner, rng: BatchContext) -> None:
        """Raise `InputError` if `taps` returns no (op, hook) pairs for `surrogate`, unless `where_possible` is set."""
        if self.where_possible:
            return
        result = self.taps(surrogate, rng)
        hooks = list(result) if isinstance(result, Iterable) else [result]
        if not all(map(_is_hook_pair, hooks)):
            raise make_return_error(self.taps, "an iterable of (op, hook) pairs", result)
        if not hooks:
            raise InputError(
                f"Edit '{self.get_name()}' requires {self.requirement}, but found none in "
                f"{surrogate.original_model.name}. Use a different surrogate or attack."
            )


def _is_hook_pair(value: object) -> bool:
    match value:
        case (Op(), hook):
            return callable(hook)
    return False
