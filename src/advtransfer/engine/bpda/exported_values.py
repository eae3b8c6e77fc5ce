"""Matching a tensor that was built from NumPy, PIL or list data to the activation that the data came from."""

from collections.abc import Iterator

import torch
from torch import Tensor

from advtransfer.engine.bpda.gradient_bridges import compute_correlation

_MIN_CORRELATION = 0.3
# A match with this correlation ends the search, which keeps a loop over the images linear in the batch size.
_SUFFICIENT_CORRELATION = 0.9


class ExportedValues:
    """The activations that one forward pass has converted to arrays or lists."""

    def __init__(self) -> None:
        self._activations: list[Tensor] = []
        # The activations and their rows by id, in the order of the search: a match moves to the end.
        self._sources: dict[int, Tensor] = {}

    def add_activation(self, activation: Tensor) -> None:
        """Store a copy of `activation`, since the model may write to the array, which shares its memory."""
        activation = activation.clone()
        self._activations.append(activation)
        rows = activation.unbind() if activation.ndim > 1 and len(activation) > 1 else ()
        self._sources |= {id(source): source for source in (activation, *rows)}

    def find_source(self, imported: Tensor) -> Tensor | None:
        """Return the exported values that correlate best with `imported`, in its shape, or None if none do."""
        best_key, best_layout, best_correlation = 0, None, _MIN_CORRELATION
        for source in self._iterate_sources(imported.numel()):
            for layout in _list_layouts(source, imported.shape):
                correlation = abs(compute_correlation(imported, layout))
                if correlation > best_correlation:
                    best_key, best_layout, best_correlation = id(source), layout, correlation
            if best_correlation > _SUFFICIENT_CORRELATION:
                break
        if best_key in self._sources:
            self._sources[best_key] = self._sources.pop(best_key)
        return best_layout

    def _iterate_sources(self, element_count: int) -> Iterator[Tensor]:
        """Yield the exported values that have `element_count` elements."""
        yield from [source for source in self._sources.values() if source.numel() == element_count]
        # The images may have been exported one by one, and imported as a batch.
        rows = [activation for activation in self._activations if activation.shape == self._activations[-1].shape]
        row_count, remainder = divmod(element_count, max(rows[0].numel(), 1))
        if 1 < row_count <= len(rows) and remainder == 0:
            yield torch.stack(rows[-row_count:])

    def __bool__(self) -> bool:
        return bool(self._activations)


def _list_layouts(activation: Tensor, shape: torch.Size) -> list[Tensor]:
    """Return `activation` reshaped to `shape`, and its channels-first and channels-last forms that have `shape`."""
    layouts = [activation.reshape(shape)]
    if activation.ndim >= 3:
        permutations = (activation.movedim(-3, -1), activation.movedim(-1, -3))
        layouts += [layout.reshape(shape) for layout in permutations if layout.shape[-3:] == shape[-3:]]
    return layouts
