"""Data augmentation for training."""

import torch

from advtransfer.core.random_streams import fork_global_rng
from advtransfer.training.augmentation import augment_images


def test_augment_images_only_flips_and_shifts_by_up_to_four_pixels():
    images = torch.zeros(200, 2, 20, 20)
    images[:, :, 9, 4] = 1
    with fork_global_rng(0):
        _, _, y, x = augment_images(images).nonzero().T
    assert len(y) == 400
    assert set(y.tolist()) == set(range(5, 14))
    assert set(x.tolist()) == {*range(9), *range(11, 20)}
