"""The image set type, and lookup of its images by file name."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath

from advtransfer.data.decoding import IMAGE_SUFFIXES, decode_image, uses_full_range

_RANGE_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class ImageSet:
    """Images whose ids and labels are in memory, and whose pixels are read on demand.

    Attributes:
        ids: The unique id of each image.
        names: The name of each image in messages and label tables: its path relative to the image directory.
        read: A function that takes image indices and yields (index, encoded image), in the fastest read order.
        labels: The unparsed class name or index of each image, or None for an unlabeled set.
        targets: The unparsed target class of each image, with "" for a missing one, or None without targets.
        classes: The class names that numeric labels index, if the data set declares them.
        first_index: The numeric label of the first class: 1 in the NIPS 2017 layout, otherwise 0.
        label_source: A description of the origin of `labels`, for error messages.
        read_labels: A function from image indices to labels, for a set that must load an image to get its label.
            `labels` is then None, and `load_labeled_subset` reads them.
    """

    ids: Sequence[str]
    names: Sequence[str]
    read_encoded_images: Callable[[Sequence[int]], Iterator[tuple[int, bytes]]]
    labels: Sequence[str] | None = None
    targets: Sequence[str] | None = None
    class_names: Sequence[str] | None = None
    first_index: int = 0
    label_source: str = ""
    read_labels: Callable[[Sequence[int]], Sequence[str]] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def has_full_range(self) -> bool:
        """Whether `uses_full_range` is true for most high-bit-depth images in an evenly spaced sample."""
        files = self.read_encoded_images(range(0, len(self), max(1, len(self) // _RANGE_SAMPLE_SIZE)))
        results = [uses_full_range(decode_image(content, self.names[index])) for index, content in files]
        return results.count(True) > results.count(False)

    def select_images(self, source_indices: Sequence[int]) -> "ImageSet":
        """Return an unlabeled set of the images at `source_indices`, in that order."""
        subset_indices = {source_index: index for index, source_index in enumerate(source_indices)}

        def read_subset(indices: Sequence[int]) -> Iterator[tuple[int, bytes]]:
            for source_index, content in self.read_encoded_images([source_indices[index] for index in indices]):
                yield subset_indices[source_index], content

        ids = [self.ids[index] for index in source_indices]
        names = [self.names[index] for index in source_indices]
        return ImageSet(ids, names, read_subset)

    def load_labeled_subset(self, source_indices: Sequence[int]) -> "ImageSet":
        """Return the set of the images at `source_indices`, with their labels from `read_labels`."""
        assert self.read_labels is not None
        subset, labels = self.select_images(source_indices), self.read_labels(source_indices)
        return replace(subset, labels=labels, class_names=self.class_names, label_source=self.label_source)


class ImageFinder:
    """Finds images by name, with or without the suffix and the leading directories."""

    def __init__(self, names: Sequence[str]) -> None:
        self._indices_by_path: dict[str, list[int]] = defaultdict(list)
        self._indices_by_file_name: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(map(_normalize_path, names)):
            file_name = path.rpartition("/")[2]
            for key in {path, remove_image_suffix(path)}:
                self._indices_by_path[key].append(index)
            for key in {file_name, remove_image_suffix(file_name)}:
                self._indices_by_file_name[key].append(index)

    def find_candidates(self, name: str) -> list[int]:
        """Return the indices of the images whose path matches the longest trailing part of `name`.

        A `name` without directories also matches a file of that name in any subdirectory.
        """
        components = PurePosixPath(_normalize_path(name)).parts
        for start in range(len(components)):
            indices = _find_indices(self._indices_by_path, "/".join(components[start:]))
            if indices:
                return indices
        return _find_indices(self._indices_by_file_name, components[0]) if len(components) == 1 else []


def remove_image_suffix(name: str) -> str:
    """Return `name` without its suffix if that is one of `IMAGE_SUFFIXES`, and unchanged otherwise."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _find_indices(lookup_table: dict[str, list[int]], name: str) -> list[int]:
    return lookup_table.get(name) or lookup_table.get(remove_image_suffix(name), [])


def _normalize_path(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/")
