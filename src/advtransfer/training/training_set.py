"""Labeled images in memory, for training and validation."""

import math
from dataclasses import dataclass
from itertools import batched
from typing import Self

import numpy as np

from advtransfer.core.errors import InputError
from advtransfer.core.label_space import NO_CLASS, Indices, LabelSpace
from advtransfer.core.png import Pixels, Shape, compute_digest, get_image_shape
from advtransfer.data.datasets import resolve_image_source
from advtransfer.data.discovery import open_images
from advtransfer.data.image_set import ImageSet
from advtransfer.data.labels import infer_label_space, read_labels
from advtransfer.data.preprocessing import ResizeSpec, read_image_shape

_MAX_PIXEL_BYTES = 4 * 2**30
_DECODE_BATCH_SIZE = 64


@dataclass(frozen=True)
class LabeledImages:
    """N decoded images with their labels.

    Attributes:
        pixels: A uint8 array of shape (N, H, W, C).
        labels: An int64 array of shape (N,).
        label_space: The label space that `labels` index.
    """

    pixels: Pixels
    labels: Indices
    label_space: LabelSpace

    @classmethod
    def load_images(
        cls, source: str, limit: int | None, size: int | None, training_set: "LabeledImages | None" = None
    ) -> Self:
        """Load labeled images into memory.

        Args:
            source: A path or a data set name.
            limit: The number of leading images to load, or None for all.
            size: The side length to resize to, or None if all images have the same size.
            training_set: For a validation set, the training set whose shape and label space to use.
        """
        images = open_images(resolve_image_source(source))
        if images.labels is None:
            raise InputError(f"{source} has no labels. Training requires class directories, a label table or Parquet.")
        image_count = min(limit or len(images), len(images))
        resize_spec = ResizeSpec(training_set.shape) if training_set else _infer_resize_spec(images, size)
        pixels = _load_pixels(images, image_count, resize_spec)
        label_space = training_set.label_space if training_set else infer_label_space(images)
        labels = read_labels(images, {source: label_space}, offset=0, targeted=False, run_label_space=None)
        class_indices = labels.label_space.map_indices_to(label_space)[labels.labels[:image_count]]
        if label_space.count < 2:
            raise InputError(f"Training requires at least 2 classes, but {source} has {label_space.count}.")
        if (class_indices == NO_CLASS).any():
            raise InputError(f"{source} has classes that the training set lacks. Use images of the same classes.")
        return cls(pixels, class_indices, label_space)

    @property
    def image_count(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> Shape:
        """The (C, H, W) shape of each image."""
        return get_image_shape(self.pixels)

    def compute_digest(self) -> str:
        """Return a digest of the pixels and labels, which identifies the data in a checkpoint."""
        return compute_digest(self.pixels) + compute_digest(self.labels.tobytes())


def _infer_resize_spec(images: ImageSet, size: int | None) -> ResizeSpec:
    """Return a spec with the first image's channel count and, if `size` is None, its height and width."""
    channel_count, height, width = read_image_shape(images, 0)
    shape = (channel_count, size or height, size or width)
    return ResizeSpec(shape, size_is_inferred=size is None, grayscale_is_inferred=channel_count == 1)


def _load_pixels(images: ImageSet, image_count: int, resize_spec: ResizeSpec) -> Pixels:
    if image_count * math.prod(resize_spec.shape) > _MAX_PIXEL_BYTES:
        raise InputError(
            f"{image_count:,} images of shape {resize_spec.shape} exceed the limit of 4 GiB. Use --size or --limit."
        )
    channel_count, height, width = resize_spec.shape
    pixels = np.empty((image_count, height, width, channel_count), np.uint8)
    for files in batched(images.read_encoded_images(range(image_count)), _DECODE_BATCH_SIZE):
        pixels[[index for index, _ in files]] = resize_spec.load_batch(images, files)
    return pixels
