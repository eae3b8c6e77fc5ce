"""The base class of methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.loop import run_projected_steps
from advtransfer.attacks.threats import Threat
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part
from advtransfer.engine.gradients import GradientEngine

if TYPE_CHECKING:
    from advtransfer.attacks.methods.ascent import Ascent


class Method(Part, ABC):
    """Base class of methods: the algorithm of one outer step.

    Subclasses implement `move`. For a pass budget to adjust their step count, they also implement `count_passes`.

    Attributes:
        uses_gradients: Whether the surrogates must be differentiable.
        compares_scores: Whether the method compares the losses of nearby points, which rounding errors would
            reorder. The precision "auto" is then float32.
        min_steps: The smallest step count at which the method attacks.
    """

    uses_gradients: ClassVar[bool] = True
    compares_scores: ClassVar[bool] = False
    min_steps: ClassVar[int] = 1

    @abstractmethod
    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """Compute one step. The attack loop adds it to `images` and projects the sum onto the threat model.

        Args:
            images: The current adversarial images, shape (N, C, H, W).
            state: Tensors from the previous step, by key. It is empty in the first step. Do not mutate it.
            context: The threat model, the step size, the clean images and the random streams.

        Returns:
            The change to `images`, shape (N, C, H, W), already scaled by `context.step_size`, and the next state.
        """

    def run(self, images: Tensor, step_count: int, context: Context) -> Tensor:
        """Return the adversarial images after `step_count` projected steps from `images`."""
        return run_projected_steps(self.move, images, {}, step_count, self.prepare(context))[0]

    def count_passes(self, model_count: int) -> int | None:
        """Return the passes per image of one step with `model_count` surrogates, or None if they are unknown."""
        return None

    def count_queries(self, step_count: int) -> int:
        """Return the maximum number of score queries per image in `step_count` steps."""
        return 0

    def prepare(self, context: Context) -> Context:
        """Return the context for the attack steps. It is called once per batch, before the first step."""
        return context

    def count_setup_passes(self, model_count: int) -> int:
        """Return the passes per image that `prepare` takes with `model_count` surrogates."""
        return 0

    def check_setup(self, model_count: int, threat: Threat) -> None:
        """Raise `InputError` if the method does not support `model_count` or `threat`. No model is loaded yet."""

    def check_surrogates(self, engine: GradientEngine) -> None:
        """Raise `InputError` if the method does not apply to the architectures in `engine`."""

    def find_ascent(self) -> "Ascent | None":
        """Return the first `Ascent` among this method and its nested methods, or None."""
        for part in self.iter_parts():
            if part is not self and isinstance(part, Method) and (ascent := part.find_ascent()):
                return ascent
        return None

    def map_ascent(self, transform: "Callable[[Ascent], Ascent]") -> "Method":
        """Return a copy with `transform` applied to each nested `Ascent`. Shared settings such as `views` use it."""
        raise InputError(
            f"Cannot set views, edits, estimator, updates, loss, weights or fusion: method '{self.get_name()}' "
            "does not implement map_ascent."
        )
