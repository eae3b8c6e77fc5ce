"""Defenses on images that are neither gray nor RGB."""

import pytest
import torch
from nets import make_noise_images

from advtransfer.core.random_streams import RandomStreams
from advtransfer.defenses import Defense
from advtransfer.defenses.transforms import Jpeg


@pytest.mark.parametrize("channel_count", [2, 4, 13])
@pytest.mark.parametrize("name", Defense.list_builtins())
def test_defense_passes_all_channels_to_victim(name, channel_count):
    images, rng = make_noise_images(2, shape=(channel_count, 16, 16)), RandomStreams.from_image_ids(0, "ab")
    logits = Defense.from_config(name).compute_logits(lambda batch: batch.mean((2, 3)), images, rng)
    assert logits.shape == (2, channel_count)
    assert not logits.isnan().any()


@pytest.mark.parametrize("channel_count", [2, 4])
def test_jpeg_compresses_each_channel_as_gray_image(channel_count):
    images, rng = make_noise_images(2, shape=(channel_count, 16, 16)), RandomStreams.from_image_ids(0, "ab")
    compressed = Jpeg().apply(images, rng)
    assert not torch.equal(compressed, images)
    assert torch.equal(compressed, torch.cat([Jpeg().apply(channel, rng) for channel in images.split(1, 1)], 1))
