"""Image sets from Python objects: tensors, NumPy arrays and map-style data sets. An image's id is its index."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from advtransfer.core.errors import InputError, format_names, get_first_line
from advtransfer.core.png import Pixels, encode_png
from advtransfer.data.arrays import convert_to_pixels, format_label
from advtransfer.data.image_set import ImageSet
from advtransfer.data.label_parsing import is_integer_column

# The keys of an item that is a mapping, in order of preference.
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "fine_label", "class", "target")
# The number of images that are checked when the set is opened. Any other image is checked when it is read.
_CHECKED_IMAGE_COUNT = 32


def open_python_images(images: Any, labels: Any = None) -> ImageSet:
    """Return the image set of a Python object. Items are read on demand, and `images` is not copied.

    Args:
        images: A batch as a tensor or an array; a map-style data set or a list, whose items are an image or
            (image, label); a `DataLoader` of such a data set; or a pair of any of these and the labels.
        labels: One label per image, which replaces those in `images`; "none" to drop them; or None to keep them.
    """
    if _is_images_and_labels(images):
        if labels is not None and not isinstance(labels, str):
            raise InputError("The labels are set twice, in images=(images, labels) and in labels=. Keep one.")
        images, labels = images[0], images[1] if labels is None else labels
    dataset = _get_dataset(images)
    reader = _ItemReader(dataset, _find_class_names(dataset))
    reader.check_sample()
    ids = [str(index) for index in range(len(dataset))]
    image_set = ImageSet(ids, ids, reader.read_encoded_images)
    if isinstance(labels, str) and labels == "none":
        return image_set
    if labels is not None:
        return replace(image_set, labels=_format_labels(labels, len(ids)), label_source="the argument labels")
    if reader.read_item(0)[1] is None:
        return image_set
    return replace(
        image_set, read_labels=reader.read_labels, class_names=reader.class_names, label_source="the items of images"
    )


@dataclass(frozen=True)
class _ItemReader:
    dataset: Any
    class_names: Sequence[str] | None

    def read_item(self, index: int) -> tuple[object, object]:
        """Return the image at `index`, and its label or None."""
        try:
            item = self.dataset[index]
        except Exception as error:  # the user's `__getitem__` can raise anything
            raise InputError(f"images[{index}] raised {type(error).__name__}: {get_first_line(error)}") from error
        if isinstance(item, Mapping):
            image, label = (
                next((item[key] for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)
            )
            if image is None:
                raise InputError(f"images[{index}] has the keys {format_names(item)}. Use 'image' and 'label'.")
            return image, label
        if not isinstance(item, tuple | list):
            return item, None
        if len(item) not in (1, 2):
            raise InputError(f"images[{index}] has {len(item)} elements. An item must be an image or (image, label).")
        return item[0], item[1] if len(item) == 2 else None

    def read_pixels(self, index: int) -> Pixels:
        """Return the (H, W, C) pixels at `index`. The item is read twice, to detect a random transform."""
        first, second = (convert_to_pixels(self.read_item(index)[0], f"images[{index}]") for _ in range(2))
        if not np.array_equal(first, second):
            raise InputError(
                f"images[{index}] has different pixels each time it is read, so the data set has a random transform. "
                "Pass it with the deterministic transform that you use for evaluation."
            )
        return first

    def read_encoded_images(self, indices: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        return ((index, encode_png(self.read_pixels(index))) for index in indices)

    def read_labels(self, indices: Sequence[int]) -> list[str]:
        labels = [format_label(self.read_item(index)[1], f"images[{index}]") for index in indices]
        if not (self.class_names and is_integer_column(self.class_names)):
            return labels
        # `ImageFolder` sorts numbered directories as text. As for a directory, the label is the directory's number.
        names_by_label = {str(index): name for index, name in enumerate(self.class_names)}
        return [names_by_label.get(label, label) for label in labels]

    def check_sample(self) -> None:
        """Read evenly spaced images, so that an invalid layout, range or transform is reported before models load."""
        indices = np.linspace(0, len(self.dataset) - 1, _CHECKED_IMAGE_COUNT).astype(int).tolist()
        if max(self.read_pixels(index).max() for index in indices) == 1:
            raise InputError(
                "The images are almost black: the largest value is 1/255. Floats were probably divided by 255 twice, "
                "or floats in [0, 1] were cast to integers. Pass floats in [0, 1] or integers in [0, 255]."
            )


def _is_images_and_labels(images: object) -> bool:
    """Return whether `images` is the pair (images, labels), and not a list of two items."""
    if not isinstance(images, tuple | list) or len(images) != 2:
        return False
    first, second = images
    if isinstance(second, tuple | list):
        return all(np.isscalar(label) or getattr(label, "ndim", None) == 0 for label in second)
    return getattr(first, "ndim", None) == 4 or getattr(second, "ndim", None) == 1 or isinstance(second, range)


def _get_dataset(images: Any) -> Any:
    """Return an object with a length, whose items are those of `images`."""
    dataset = _unwrap_data_loader(images) if isinstance(images, DataLoader) else images
    if isinstance(dataset, Tensor | np.ndarray) and dataset.dtype != object:
        _check_batch_shape(tuple(dataset.shape))
    is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not is_map_style or isinstance(dataset, IterableDataset | Mapping):
        raise InputError(
            "images must be a path, a data set name, a tensor, a NumPy array, a list of images or a map-style Dataset "
            f"(with __len__ and __getitem__), got {type(dataset).__name__}. Collect an iterable's items in a list."
        )
    if len(dataset) == 0:
        raise InputError("images is empty. Pass at least one image.")
    return dataset


def _unwrap_data_loader(loader: DataLoader[Any]) -> Any:
    """Return the data set of `loader`, unless the loader selects or transforms its items."""
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else loader.batch_sampler
    is_complete = (
        isinstance(sampler, SequentialSampler | RandomSampler)
        and isinstance(loader.dataset, Sized)
        and len(sampler) == len(loader.dataset)
    )
    if not is_complete or loader.collate_fn is not default_collate:
        raise InputError(
            "images is a DataLoader with a custom sampler or collate_fn, so its batches may differ from its data set. "
            "Pass loader.dataset, or a Subset of it."
        )
    return loader.dataset


def _check_batch_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (3, 4):
        raise InputError(f"images must have shape (N, C, H, W), (N, H, W, C) or (N, H, W), got {shape}.")
    if len(shape) == 3 and (shape[0] == 3 or shape[2] in (1, 3, 4)):
        raise InputError(
            f"images has shape {shape}, which is ambiguous. Pass images[None] for one image, or images[:, None] for "
            f"{shape[0]} grayscale images."
        )


def _find_class_names(dataset: Any) -> list[str] | None:
    """Return the `classes` that the labels of `dataset` index, or None if they are unknown."""
    if isinstance(dataset, Subset):
        return _find_class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first_names, *other_names = map(_find_class_names, dataset.datasets)
        if first_names and any(names not in (None, first_names) for names in other_names):
            raise InputError("The parts of the ConcatDataset have different classes, so their labels conflict.")
        return first_names
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple | np.ndarray) or getattr(dataset, "target_transform", None) is not None:
        return None
    # torchvision's ImageNet has a tuple of synonyms for each class.
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes] or None


def _format_labels(labels: Any, image_count: int) -> list[str]:
    if isinstance(labels, str | Mapping | set) or not isinstance(labels, Iterable) or getattr(labels, "ndim", 1) == 0:
        raise InputError(
            "For images that are not files, labels must be 'none' or a tensor, an array or a sequence with one label "
            f"per image, got {labels!r:.60}."
        )
    values = list(labels.cpu() if isinstance(labels, Tensor) else labels)
    if len(values) != image_count:
        raise InputError(f"labels must have one entry per image, got {len(values)} for {image_count} images.")
    return [format_label(value, f"images[{index}]") for index, value in enumerate(values)]
