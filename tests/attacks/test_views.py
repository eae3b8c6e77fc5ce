"""The batched views against single-image reference implementations."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from nets import make_noise_images, make_small_net
from scipy.fft import dctn, idctn

import advtransfer as at
from advtransfer.attacks import (
    BatchContext,
    Blend,
    BlockShuffle,
    BlockTransforms,
    Context,
    Linf,
    OperatorChains,
    PatchOut,
    PixelDrop,
    RandomStreams,
    ResizeLadder,
    ResizePad,
    SpectrumJitter,
    View,
    Warp,
)
from advtransfer.attacks.photo_bank import load_photo_bank
from advtransfer.attacks.views import operator_chains

# Each pixel's value identifies its position.
INDEX_IMAGE = (1 + torch.arange(18 * 24, dtype=torch.float64)).view(1, 1, 18, 24) / 1000
IDENTITY_WARP = Warp(smallest=1, largest=1, degrees=0, flip=False, shift=0)


def sample_views(image, view, count=None, eps=0.0, clean=None):
    """Return `count` views of the (1, C, H, W) `image`; by default, `view.view_count` of them."""
    view_indices = torch.arange(count or view.view_count)
    unused_fields = ["engine", "pass_counter", "classes", "targeted", "model_mask", "step_size", "source_image_indices"]
    context = Context(
        threat=Linf(eps=eps),
        clean=image if clean is None else clean,
        draws=RandomStreams.from_image_ids(0, "a"),
        **dict.fromkeys(unused_fields),
    )
    rng = BatchContext.create(context, torch.zeros_like(view_indices), view_indices)
    return view.apply(image.repeat(len(view_indices), 1, 1, 1), view_indices, rng)


def apply_view(view, images):
    return view.apply(images, torch.zeros(len(images)), RandomStreams.from_image_ids(0, range(len(images))))


def test_two_draws_in_user_view_are_independent():
    class Offsets(View):
        def apply(self, batch, view_index, rng):
            return torch.cat([rng.uniform(1), rng.uniform(1)], 1)

    assert abs(sample_views(INDEX_IMAGE, Offsets(), count=1000).T.corrcoef()[0, 1]) < 0.1


def test_resize_pad_equals_interpolate_pad_interpolate():
    images = make_noise_images(20, shape=(3, 50, 50)).double()
    outputs = apply_view(ResizePad(probability=0.7), images)
    uniforms = RandomStreams.from_image_ids(0, range(20)).uniform(4).tolist()
    for image, output, (gate, size_fraction, top_fraction, left_fraction) in zip(
        images, outputs, uniforms, strict=True
    ):
        size = 50 + int(size_fraction * 5)
        top, left = int(top_fraction * (56 - size)), int(left_fraction * (56 - size))
        upscaled = F.interpolate(image[None], size, mode="bilinear")
        padded = F.pad(upscaled, (left, 55 - size - left, top, 55 - size - top))
        torch.testing.assert_close(output, F.interpolate(padded, 50, mode="bilinear")[0] if gate < 0.7 else image)


def test_block_shuffle_without_rotation_permutes_whole_blocks():
    for shuffled in sample_views(INDEX_IMAGE, BlockShuffle(degrees=0)):
        torch.testing.assert_close(shuffled.flatten().sort().values, INDEX_IMAGE.flatten())
        assert 1 < (shuffled - INDEX_IMAGE).round(decimals=6).unique().numel() <= 9


def test_block_shuffle_with_one_block_rotates_by_up_to_24_degrees():
    ramp = torch.linspace(0, 1, 31, dtype=torch.float64).expand(1, 1, 31, 31)
    angles = []
    for rotated in sample_views(ramp, BlockShuffle(blocks=1, samples=40)):
        angles.append(-torch.atan2(rotated[0, 16, 15] - 0.5, rotated[0, 15, 16] - 0.5).rad2deg().item())
        expected = TF.rotate(ramp[0], angles[-1], TF.InterpolationMode.BILINEAR)
        torch.testing.assert_close(rotated[:, 6:-6, 6:-6], expected[:, 6:-6, 6:-6], rtol=0, atol=1e-5)
    assert -24 <= min(angles) < -18 and 18 < max(angles) <= 24


def identify_block_transform(output, image):
    candidates = {f"roll {axis}": [image.roll(shift, axis) for shift in range(24)] for axis in (1, 2)}
    candidates |= {f"flip {axes}": [image.flip(axes)] for axes in ([1], [2], [1, 2])}
    candidates["scale"] = [image * (output / image).mean()]
    for name, references in candidates.items():
        if any(torch.allclose(output, reference) for reference in references):
            return name
    assert (output - image).abs().max() <= 16 / 255
    return "noise"


def test_block_transforms_with_one_block_samples_all_seven_transforms():
    outputs = sample_views(INDEX_IMAGE, BlockTransforms(blocks=1, samples=60))
    assert len({identify_block_transform(output, INDEX_IMAGE[0]) for output in outputs}) == 7


def identify_additional_transform(output, block):
    """Return which of SIA's resizing, low-pass filter and channel dropout turns `block` into `output`, or None."""
    height, width = block.shape[1:]
    reduced = F.interpolate(block[None], (int(0.8 * height) + 1, int(0.8 * width) + 1), mode="bilinear")
    spectrum = dctn(block.numpy(), axes=(1, 2))
    spectrum[:, height - int(0.4 * height) :] = spectrum[:, :, width - int(0.4 * width) :] = 0
    candidates = {
        "resize": F.interpolate(reduced, (height, width), mode="bilinear")[0],
        "low-pass": torch.tensor(idctn(spectrum, axes=(1, 2))),
        "dropout": block / 0.9 * output.any((1, 2), keepdim=True),
    }
    return next((name for name, expected in candidates.items() if torch.allclose(output, expected)), None)


def test_sia_samples_resizing_low_pass_filter_and_channel_dropout_per_block():
    image, (view,) = make_noise_images(1, shape=(3, 30, 40)).double(), at.attack("sia:blocks=2").method.views
    rng = RandomStreams.from_image_ids(0, range(300))
    outputs = view.apply(image.repeat(300, 1, 1, 1), torch.zeros(300), rng)
    y_lengths = view._sample_segments(30, rng.fold_in("down")).lengths[:, -1].tolist()
    x_lengths = view._sample_segments(40, rng.fold_in("across")).lengths[:, 0].tolist()
    names, channel_flags = [], []
    for output, height, width in zip(outputs, y_lengths, x_lengths, strict=True):
        block = output[:, -height:, :width]
        names.append(identify_additional_transform(block, image[0, :, -height:, :width]))
        channel_flags += block.any((1, 2)).tolist() if names[-1] == "dropout" else []
    assert all(15 <= names.count(name) <= 45 for name in ("resize", "low-pass", "dropout"))
    assert 0 < channel_flags.count(False) < 0.25 * len(channel_flags)


@pytest.mark.parametrize(
    ("parameters", "reference"),
    [
        ([1, 0, 0, 0, 0], lambda images: images.flip(2)),
        ([0, 1, 0, 0, 0], lambda images: images.flip(3)),
        ([0, 0, 1, 0, 0], lambda images: images.roll(4, 2)),
        ([0, 0, 0, 1, 0], lambda images: images.roll(6, 3)),
        *(([0, 0, 0, 0, angle], partial(TF.rotate, angle=angle)) for angle in (15, -90, 180)),
    ],
)
def test_rigid_operator_matches_reference(parameters, reference):
    actual = operator_chains._apply_rigid_transform(INDEX_IMAGE, torch.tensor([parameters]), torch.tensor([0.25]))
    assert torch.equal(actual, reference(INDEX_IMAGE))


def test_operator_chains_share_noise_per_neighbor_and_include_untransformed_image(monkeypatch):
    view = OperatorChains(neighbors=30, operators=2)
    *transformed, untransformed = sample_views(INDEX_IMAGE, view)
    assert torch.equal(untransformed, INDEX_IMAGE[0])
    assert sum(torch.equal(output, untransformed) for output in transformed) <= 1
    monkeypatch.setattr(operator_chains, "_apply_random_chains", lambda batch, *_: batch)
    noise = (sample_views(INDEX_IMAGE, view, eps=0.1) - INDEX_IMAGE)[:-1].flatten(1)
    assert torch.equal(noise[::2], noise[1::2])
    assert (noise.amax(1) / 0.05).round().unique().tolist() == [1, 2, 3, 4, 5, 6]


def test_spectrum_jitter_scales_dct_coefficients_and_adds_noise():
    image = make_noise_images(1, shape=(1, 18, 24)).double()
    factors = dctn(sample_views(image, SpectrumJitter()).numpy(), axes=(2, 3)) / dctn(image.numpy(), axes=(2, 3))
    assert np.percentile(factors, [0, 50, 100]) == pytest.approx([0.5, 1, 1.5], abs=0.02)
    noise = sample_views(image, SpectrumJitter(rho=0), eps=0.1) - image
    assert noise.std() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_blend_adds_images_from_photo_bank(channel_count):
    shape = (channel_count, 18, 24)
    image = make_noise_images(1, shape=shape)
    added_images = (sample_views(image, Blend(samples=10)) - image) / 0.2
    distances, photo_indices = (added_images[:, None] - load_photo_bank(shape)).abs().amax((2, 3, 4)).min(1)
    assert distances.max() < 1e-5 and photo_indices.unique().numel() > 3


def test_resize_ladder_downscales_by_at_most_each_rate():
    areas = sample_views(torch.ones(1, 1, 50, 50), ResizeLadder(samples=200)).mean((1, 2, 3))
    min_areas = 1 / torch.linspace(1.14, 1.66, 200) ** 2
    assert (areas > min_areas - 0.02).all() and (areas < min_areas + 0.03).sum() > 5


def test_patch_out_keeps_perturbation_on_130_patches():
    image = torch.ones(1, 3, 28, 28)
    assert sample_views(image, PatchOut(), 5, clean=image * 0).sum((2, 3)).unique().tolist() == [130 * 4]


def test_pixel_drop_zeroes_values_with_given_probability():
    assert sample_views(torch.ones(1, 3, 28, 28), PixelDrop()).mean() == pytest.approx(0.7, abs=0.01)


def test_warp_with_neutral_settings_is_identity():
    images = make_noise_images(16, shape=(3, 10, 14))
    torch.testing.assert_close(apply_view(IDENTITY_WARP, images), images)


def test_warp_flips_some_images_horizontally():
    images = make_noise_images(16, shape=(3, 10, 14))
    outputs = apply_view(IDENTITY_WARP.replace(flip=True), images)
    is_unchanged = (outputs - images).abs().amax((1, 2, 3)) < 1e-5
    is_flipped = (outputs - images.flip(3)).abs().amax((1, 2, 3)) < 1e-5
    assert (is_unchanged ^ is_flipped).all() and is_unchanged.any() and is_flipped.any()


def test_warp_pads_downscaled_image_with_zeros_or_reflection():
    warp, images = IDENTITY_WARP.replace(smallest=0.5, largest=0.5, antialias=False), torch.ones(4, 1, 32, 32)
    assert apply_view(warp.replace(fill="black"), images).mean().item() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(apply_view(warp, images), images)


def test_warp_antialiasing_reduces_gradient_variation_between_pixels():
    def compute_relative_std(view):
        images = torch.ones(4, 1, 48, 48, requires_grad=True)
        interior_gradient = torch.autograd.grad(apply_view(view, images).sum(), images)[0][..., 8:-8, 8:-8]
        return interior_gradient.std() / interior_gradient.mean()

    warp = IDENTITY_WARP.replace(smallest=0.45, largest=0.45, degrees=30, fill="black")
    assert compute_relative_std(warp) < 0.25 * compute_relative_std(warp.replace(antialias=False))


@pytest.mark.parametrize("spec", ["bsr", "sia", "ssa", "dem", "decowa", "admix:partners=1", "ops:neighbors=1"])
def test_views_accept_grayscale_non_square_images(spec):
    images = make_noise_images(2, shape=(1, 9, 14))
    assert not torch.equal(at.attack(spec, steps=2)(make_small_net(0, channels=1), images, [0, 1]), images)
