"""The base classes of views."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from advtransfer.attacks.context import BatchContext
from advtransfer.attacks.return_checks import check_count_property
from advtransfer.core.parts import Part
from advtransfer.core.sizes import Count


class View(Part, ABC):
    """Base class of views: differentiable input transformations in front of the surrogate.

    The gradient is averaged over `view_count` transformed copies of each image. In a chain of views, each view is
    applied to every copy of the previous one, so the counts multiply. Subclasses implement `apply`.

    Attributes:
        fuses_logits: Whether the loss is computed on the mean logits of the copies, and not on each copy.
    """

    fuses_logits: ClassVar[bool] = False

    @abstractmethod
    def apply(self, batch: Tensor, view_index: Tensor, rng: BatchContext) -> Tensor:
        """Transform each row of a micro-batch independently of the other rows.

        Args:
            batch: Copies of the current adversarial images, shape (R, C, H, W).
            view_index: Each row's index in `range(view_count)`: int64 on the CPU, shape (R,).
            rng: One random stream per row. `rng.context` has the threat model and the clean images.

        Returns:
            A tensor of shape (R, C, H, W) that is differentiable with respect to `batch`.
        """

    @property
    def view_count(self) -> int:
        """The number of transformed copies per image."""
        return 1

    def with_view_count(self, max_count: int) -> Self:
        """Return a copy with as many views as are useful, up to `max_count`. By default the count is fixed."""
        return self

    @property
    def pass_factor(self) -> int:
        """The factor of the cost that a pass budget may change."""
        return self.view_count

    def with_pass_factor(self, max_factor: int) -> Self:
        """Return a copy for a pass budget. Subclasses override `with_view_count` instead."""
        return self.with_view_count(max_factor)

    @model_validator(mode="after")
    def _validate_view_count(self) -> Self:
        check_count_property(self, "view_count")
        return self


class Sampled(View, ABC):
    """Base class of views with any number of copies. A pass budget adjusts `samples`.

    Args:
        samples: The number of transformed copies per image.
    """

    samples: Count = 20

    @property
    def view_count(self) -> int:
        return self.samples

    def with_view_count(self, max_count: int) -> Self:
        return self.replace(samples=max_count)
