"""Distances between clean and adversarial images."""

import math

import numpy as np
from skimage.metrics import structural_similarity

from advtransfer.core.png import Pixels
from advtransfer.core.sizes import MAX_LEVEL
from advtransfer.core.threads import map_images

_SSIM_WINDOW_RADIUS = 5
# Small images are batched up to this many values per call of `structural_similarity`.
_SSIM_BATCH_VALUE_COUNT = 100_000


def compute_distances(clean: Pixels, adversarial: Pixels) -> dict[str, np.ndarray]:
    """Return float64 arrays (N,) for two uint8 batches (N, H, W, C).

    "linf" and "l2" are the perturbation's norms on the [0, 1] scale. "ssim" follows Wang et al. (2004).
    """
    absolute_difference = np.abs(adversarial.astype(np.float32) - clean).reshape(len(clean), -1)
    linf = absolute_difference.max(1).astype(np.float64)
    l2 = np.sqrt(np.square(absolute_difference).sum(1, dtype=np.float64))
    batch_size = max(_SSIM_BATCH_VALUE_COUNT // clean[0].size, 1)
    split_indices = range(batch_size, len(clean), batch_size)
    ssim_batches = map_images(
        _compute_ssim,
        np.split(clean, split_indices),
        np.split(adversarial, split_indices),
        bytes_per_image=batch_size * clean[0].size,
    )
    return {"linf": linf / MAX_LEVEL, "l2": l2 / MAX_LEVEL, "ssim": np.concatenate(ssim_batches)}


def _compute_ssim(clean: Pixels, adversarial: Pixels) -> np.ndarray:
    """Return the SSIM per image, or NaN if the images are smaller than the window."""
    image_count, height, width, _ = clean.shape
    if min(height, width) <= 2 * _SSIM_WINDOW_RADIUS:
        return np.full(image_count, math.nan)
    _, ssim_map = structural_similarity(
        _stack_channels(clean),
        _stack_channels(adversarial),
        data_range=MAX_LEVEL,
        gaussian_weights=True,
        use_sample_covariance=False,
        full=True,
    )
    # Stacked channels affect each other only within the window radius of their borders, which SSIM excludes anyway.
    interior = slice(_SSIM_WINDOW_RADIUS, -_SSIM_WINDOW_RADIUS)
    ssim_map = ssim_map.reshape(image_count, -1, height, width)[..., interior, interior]
    return np.asarray(ssim_map.mean((1, 2, 3), dtype=np.float64))


def _stack_channels(images: Pixels) -> np.ndarray:
    """Convert (N, H, W, C) to one float32 image (N * C * H, W)."""
    return images.transpose(0, 3, 1, 2).reshape(-1, images.shape[2]).astype(np.float32)
