"""Which images a study selects, and the shape that they are resized to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from advtransfer.core.errors import InputError
from advtransfer.core.png import Pixels, Shape, compute_digest
from advtransfer.core.resize_policy import DEFAULT_RESIZE_POLICY
from advtransfer.data.image_set import ImageSet
from advtransfer.data.preprocessing import EXPLICIT_POLICY_SOURCE, ResizeSpec, read_image_shape
from advtransfer.engine.tracing.profiling import profile_model
from advtransfer.models.model import Model
from advtransfer.study.config import CommonSettings

# The number of images that are decoded together.
DECODE_BATCH_SIZE = 32
GRADIENT_CHECK_IMAGE_COUNT = 4
# Where labels are read item by item: the minimum number of candidates, and the number of random images, to read.
_MIN_LABELED_CANDIDATE_COUNT, _LABELED_SAMPLE_SIZE = 1000, 256
# The image size and the file names of the NIPS 2017 development set.
_NIPS_IMAGE_SIZE = (299, 299)
_NIPS_NAME_PATTERN = re.compile(r"(.*/)?[0-9a-f]{16}\.png")


@dataclass(frozen=True)
class ImageSelection:
    image_set: ImageSet
    # Indices into `image_set`, in order of preference. A larger --limit or --sample takes more of them.
    candidates: Sequence[int]
    requested_count: int
    # Whether to reject images that any model misclassifies.
    only_correct: bool
    label_offset: int

    @property
    def eligible_indices(self) -> list[int]:
        """The candidates that this run may take: the first ones or, where some may be rejected, all."""
        return list(self.candidates if self.only_correct else self.candidates[: self.requested_count])

    @property
    def first_shape(self) -> Shape:
        """The shape of the first candidate before resizing."""
        return read_image_shape(self.image_set, self.candidates[0])

    def load_sample(self, count: int, resize_spec: ResizeSpec) -> tuple[Pixels, list[int]]:
        """Return up to `count` random eligible images as (N, H, W, C) pixels, and their indices in `image_set`."""
        eligible_indices = self.eligible_indices
        indices = [eligible_indices[index] for index in sample_indices(count, len(eligible_indices))]
        images: dict[int, Pixels] = {}
        for index, content in self.image_set.read_encoded_images(indices):
            images[index] = resize_spec.load_batch(self.image_set, [(index, content)])[0]
        return np.stack([images[index] for index in indices]), indices


def select_images(image_set: ImageSet, settings: CommonSettings, seed: int, only_correct: bool) -> ImageSelection:
    """Apply --skip, --limit and --sample. For one seed, a larger sample contains a smaller one."""
    candidates = list(range(settings.skip, len(image_set)))
    if not candidates:
        raise InputError(f"--skip {settings.skip} leaves none of the {len(image_set)} images.")
    if settings.sample:
        candidates.sort(key=lambda index: compute_digest(f"{seed}\0{image_set.ids[index]}".encode()))
    requested_count = min(settings.limit or settings.sample or len(candidates), len(candidates))
    if image_set.read_labels:
        # The extra images keep the label space and an audit's linear probes the same when a run is extended.
        candidates = candidates if only_correct else candidates[: max(requested_count, _MIN_LABELED_CANDIDATE_COUNT)]
        source_indices = sorted({*candidates, *sample_indices(_LABELED_SAMPLE_SIZE, len(image_set))})
        image_set = image_set.load_labeled_subset(source_indices)
        candidates = np.searchsorted(source_indices, candidates).tolist()
    return ImageSelection(image_set, candidates, requested_count, only_correct, settings.label_offset)


def sample_indices(count: int, population_size: int) -> list[int]:
    """Return up to `count` indices below `population_size`. They are shuffled, as tables are often sorted by class."""
    indices: list[int] = np.random.RandomState(0).permutation(population_size)[:count].tolist()
    return indices


def choose_resize_spec(
    settings: CommonSettings, models: Sequence[Model], selection: ImageSelection, shape: Shape | None = None
) -> ResizeSpec:
    """Return the run's image shape and resize policy. Of the `models`, the first that states its input decides.

    Args:
        shape: The (C, H, W) shape, if it does not depend on the models.
    """
    first_shape = selection.first_shape
    resize_spec = ResizeSpec(shape) if shape else _choose_shape(settings.size, models, first_shape)
    if settings.resize:
        return replace(resize_spec, policy=settings.resize, policy_source=EXPLICIT_POLICY_SOURCE)
    model = next((model for model in models if model.size or model.traits.resize), None)
    # These images are already cropped to Inception's input, and published attacks resize them whole.
    is_nips17 = first_shape[1:] == _NIPS_IMAGE_SIZE and all(
        map(_NIPS_NAME_PATTERN.fullmatch, selection.image_set.names)
    )
    if model is None or is_nips17:
        return resize_spec
    return replace(resize_spec, policy=model.traits.resize or DEFAULT_RESIZE_POLICY, policy_source=model.name)


def _choose_shape(size: int | None, models: Sequence[Model], first_shape: Shape) -> ResizeSpec:
    """Return the run's image shape: from `size`, else from the first model that states one, else `first_shape`."""
    stated_size = (size, size) if size else next((model.size for model in models if model.size), None)
    height, width = stated_size or first_shape[1:]
    channels = next((model.channels for model in models if model.channels), None)
    if channels not in (None, 1, 3):
        raise InputError(f"A model takes {channels} channels, but image files have 1 or 3. Use the Python API.")
    if channels:
        return ResizeSpec((channels, height, width), size_is_inferred=not stated_size)
    preferred_channels = (1, 3) if first_shape[0] == 1 else (3, 1)
    accepted = [count for count in preferred_channels if _accepts_shape(models[0], (count, height, width))]
    channels = accepted[0] if accepted else first_shape[0]
    return ResizeSpec((channels, height, width), not stated_size, grayscale_is_inferred=accepted == [1, 3])


def _accepts_shape(model: Model, shape: Shape) -> bool:
    try:
        profile_model(model, shape)
    except InputError:
        return False
    return True
