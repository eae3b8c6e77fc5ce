"""The fixed images that Admix and CFM mix in. Taking them from the batch would make results depend on the batch."""

from functools import lru_cache
from importlib import resources

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import convert_to_float

_BANK_SIZE = 20
# These files ship with scikit-image.
_PHOTO_FILENAMES = ("chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "astronaut.png")


@lru_cache(1)
def load_photo_bank(shape: tuple[int, ...]) -> Tensor:
    """Return 20 fixed random crops of photos for the image `shape` (C, H, W): float32, shape (20, C, H, W)."""
    channel_count, height, width = shape
    photos = []
    for filename in _PHOTO_FILENAMES:
        with (resources.files("skimage") / "data" / filename).open("rb") as file:
            photos.append(Image.open(file).convert("L" if channel_count == 1 else "RGB"))
    crop_parameters = RandomStreams.from_image_ids(0, range(_BANK_SIZE)).fold_in("bank").uniform(3).tolist()
    crops = []
    for index, (size_fraction, left_fraction, top_fraction) in enumerate(crop_parameters):
        photo = photos[index % len(photos)]
        side = (0.4 + 0.6 * size_fraction) * min(photo.size)
        left, top = left_fraction * (photo.width - side), top_fraction * (photo.height - side)
        crop = photo.resize((width, height), box=(left, top, left + side, top + side))
        crops.append(np.array(crop).reshape(height, width, -1))
    return convert_to_float(np.stack(crops))[:, torch.arange(channel_count) % 3]


def sample_photo_indices(rng: RandomStreams) -> Tensor:
    """Sample one index into the photo bank per stream: int64 on the CPU, shape (R,)."""
    return (rng.fold_in("partner").uniform(1)[:, 0] * _BANK_SIZE).long()
