"""Selection of the class scores among the items of a tuple that a module returns."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from advtransfer.core.errors import InputError
from advtransfer.models.outputs import get_op_name

_LAYER_OPS = ("conv2d", "convolution", "linear", "matmul", "mm", "addmm")


class DepthRecorder(TorchFunctionMode):
    """Records each tensor's depth: the largest number of weighted layers on a path from the input to it."""

    def __init__(self) -> None:
        super().__init__()
        self._depths = WeakIdKeyDictionary()

    def get_depth(self, value: Any) -> int:
        """Return the largest depth of the tensors in `value`."""
        depths = (self._depths.get(leaf, 0) for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        return max(depths, default=0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        depth = self.get_depth((args, kwargs)) + (get_op_name(func) in _LAYER_OPS)
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._depths[leaf] = depth
        return result


def find_logits_index(items: Sequence[Any], batch_size: int, class_count: int | None, recorder: DepthRecorder) -> int:
    """Return the index of the class scores in `items`.

    Candidates have one row per image and, if possible, `class_count` columns. The first is selected unless another
    is more likely to be the classifier's output, because it is deeper, or equally deep and narrower.

    Raises:
        InputError: If the selection is ambiguous.
    """
    widths = {index: item.numel() // batch_size for index, item in enumerate(items) if _has_rows(item, batch_size)}
    candidates = [index for index, width in widths.items() if width == class_count] or list(widths)
    if not candidates:
        return 0
    ranks = [(recorder.get_depth(items[index]), widths[index] > 1, -widths[index]) for index in candidates]
    if max(ranks) > ranks[0]:
        shapes = ", ".join(f"{index}: {tuple(items[index].shape)}" for index in candidates)
        raise InputError(
            f"The model returned several tensors that could be the class scores ({shapes}). Set logits_key to the "
            "index of the class scores, in Model() or in a model card."
        )
    return candidates[0]


def _has_rows(item: Any, batch_size: int) -> bool:
    """Return whether `item` is a floating-point tensor of shape (N,), (N, K) or (N, K, 1, ...), or a squeezed row."""
    if not isinstance(item, Tensor) or not item.is_floating_point() or item.ndim == 0 or item.numel() == 0:
        return False
    return item.shape[:2].numel() == item.numel() and (len(item) == batch_size or (item.ndim, batch_size) == (1, 1))
