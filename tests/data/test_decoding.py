"""Decoding of common image formats and modes, and resizing."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import run_test_study
from PIL import Image, ImageCms

import advtransfer as at
from advtransfer.data.decoding import decode_image, resize_and_crop
from advtransfer.data.discovery import open_images
from advtransfer.data.preprocessing import ResizeSpec

Y, X = np.mgrid[:24, :32]
RGB_PIXELS = np.stack([Y * 10, X * 8, 255 - Y * 5 - X * 4], -1).astype(np.uint8)
GRAY_PIXELS = RGB_PIXELS[..., 0]
EXIF_ORIENTATION_TAG = 0x0112


def encode_image(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def decode_pixels(content):
    return resize_and_crop(decode_image(content, "name"), (3, 24, 32)).astype(int)


@pytest.mark.parametrize(
    ("mode", "file_format", "max_mean_error"),
    [
        ("RGB", "PNG", 0),
        ("RGB", "BMP", 0),
        ("RGB", "TIFF", 0),
        ("RGB", "JPEG", 4),
        ("RGB", "WEBP", 4),
        ("RGB", "AVIF", 4),
        ("RGB", "JPEG2000", 0),
        ("RGB", "PPM", 0),
        ("RGBA", "PNG", 0),
        ("CMYK", "JPEG", 4),
        ("CMYK", "TIFF", 0),
        ("P", "PNG", 6),
    ],
)
def test_decode_image_converts_formats_and_modes_to_rgb(mode, file_format, max_mean_error):
    image = Image.fromarray(RGB_PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(decode_pixels(encode_image(image, file_format)) - RGB_PIXELS).mean() <= max_mean_error


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("pixels", [GRAY_PIXELS, GRAY_PIXELS.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_decode_image_rescales_grayscale_to_8_bits(pixels, file_format):
    assert (decode_pixels(encode_image(Image.fromarray(pixels), file_format)) == GRAY_PIXELS[..., None]).all()


def encode_tiff(data, bit_count, photometric=1, sample_format=1):
    """Return an uncompressed 32x24 grayscale TIFF file. Pillow cannot write all of these variants."""
    tags = {256: 32, 257: 24, 258: bit_count, 262: photometric, 273: 8, 279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def encode_16_bit_rgb_png(values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 32, 24, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def scale_gray_pixels(max_value, dtype):
    return (GRAY_PIXELS / 255 * max_value).astype(dtype)


def pack_12_bit(values):
    return bytes.fromhex("".join(f"{value:03x}" for value in values.ravel()))


def load_files(directory, contents, **options):
    for index, content in enumerate(contents):
        (directory / f"{index}.png").write_bytes(content)
    images = open_images(directory)
    return ResizeSpec((1, 24, 32), **options).load_batch(images, list(images.read_encoded_images(range(len(images)))))


FULL_RANGE_FILES = {
    "12-bit": encode_tiff(pack_12_bit(scale_gray_pixels(4095, int)), 12),
    "signed 16-bit": encode_tiff(scale_gray_pixels(32767, "<i2").tobytes(), 16, sample_format=2),
    "int32": encode_tiff(scale_gray_pixels(65535, "<i4").tobytes(), 32, sample_format=2),
    "float": encode_tiff(scale_gray_pixels(1, "<f4").tobytes(), 32, sample_format=3),
    "white is zero, 8-bit": encode_tiff((255 - GRAY_PIXELS).tobytes(), 8, photometric=0),
    "white is zero, 16-bit": encode_tiff((~scale_gray_pixels(65535, "<u2")).tobytes(), 16, photometric=0),
    "white is zero, float": encode_tiff((1 - scale_gray_pixels(1, "<f4")).tobytes(), 32, 0, sample_format=3),
    "16-bit RGB": encode_16_bit_rgb_png(np.dstack([scale_gray_pixels(65535, int)] * 3)),
}
UNKNOWN_RANGE_FILES = {
    "12-bit data": encode_image(Image.fromarray(scale_gray_pixels(4095, np.uint16)), "PNG"),
    "14-bit data": encode_image(Image.fromarray(np.full((24, 32), 16383, np.uint16)), "PNG"),
    "12-bit RGB data": encode_16_bit_rgb_png(RGB_PIXELS.astype(int) * 16),
    "12-bit white-is-zero data": encode_tiff(scale_gray_pixels(4095, "<u2").tobytes(), 16, photometric=0),
    "8-bit data in int32": encode_image(Image.fromarray(GRAY_PIXELS.astype(np.int32)), "TIFF"),
    "full int32": encode_image(Image.fromarray(scale_gray_pixels(2**31 - 1, np.int32)), "TIFF"),
    "float to 255": encode_image(Image.fromarray(GRAY_PIXELS.astype(np.float32)), "TIFF"),
}


@pytest.mark.parametrize("variant", FULL_RANGE_FILES)
def test_declared_value_range_is_scaled_to_8_bits(tmp_path, variant):
    assert (load_files(tmp_path, [FULL_RANGE_FILES[variant]])[0, ..., 0] == GRAY_PIXELS).all()


@pytest.mark.parametrize("variant", UNKNOWN_RANGE_FILES)
def test_unknown_value_range_is_rejected(tmp_path, variant):
    with pytest.raises(at.InputError, match=r"1.png .*value range.*8 bits"):
        load_files(tmp_path, [encode_image(Image.fromarray(GRAY_PIXELS), "PNG"), UNKNOWN_RANGE_FILES[variant]])


def test_dark_image_in_full_range_set_is_accepted(tmp_path):
    contents = [UNKNOWN_RANGE_FILES["14-bit data"], FULL_RANGE_FILES["int32"], FULL_RANGE_FILES["float"]]
    assert load_files(tmp_path, contents).max((1, 2, 3)).tolist() == [64, 230, 230]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_decode_image_discards_alpha_channel(mode):
    image = Image.fromarray(np.dstack([GRAY_PIXELS] * 4)).convert(mode)
    expected = np.asarray(image.convert("RGBA"))[..., :3]
    assert (decode_pixels(encode_image(image, "PNG")) == expected).all()


def test_legacy_decoding_composites_over_white_and_ignores_tiff_range(tmp_path):
    contents = [encode_image(Image.new("RGBA", (32, 24), (9, 9, 9, 0)), "PNG"), FULL_RANGE_FILES["12-bit"]]
    pixels = load_files(tmp_path, contents, is_legacy_decoding=True, should_check_range=False)
    assert (pixels[0].min(), pixels[1].max()) == (255, 14)


@pytest.mark.parametrize("file_format", ["EPS", "TGA"])
def test_decode_image_rejects_unlisted_format(file_format):
    with pytest.raises(at.InputError, match=r"a\.png is .* an unsupported format"):
        decode_image(encode_image(Image.fromarray(RGB_PIXELS), file_format), "a.png")


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_decode_image_applies_exif_orientation(file_format):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    rotated_image = Image.fromarray(RGB_PIXELS).transpose(Image.Transpose.ROTATE_90)
    assert np.abs(decode_pixels(encode_image(rotated_image, file_format, exif=exif)) - RGB_PIXELS).mean() < 4


def test_resize_and_crop_resizes_shorter_side_then_crops_center():
    image = Image.fromarray(RGB_PIXELS)
    assert (resize_and_crop(image, (3, 24, 24)) == RGB_PIXELS[:, 4:28]).all()
    resized_pixels = np.asarray(image.resize((16, 12), Image.Resampling.BICUBIC))
    assert (resize_and_crop(image, (3, 12, 12)) == resized_pixels[:, 2:14]).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_image(Image.fromarray(RGB_PIXELS), "JPEG")[:-40], "zz.png cannot be decoded"),
        (encode_image(Image.fromarray(RGB_PIXELS), "PNG")[:-40], "zz.png cannot be decoded"),
        (b"", "zz.png is empty"),
        (encode_image(Image.new("1", (9000, 9000)), "PNG"), "zz.png exceeds the limit of 80,000,000 pixels"),
    ],
    ids=["truncated JPEG", "truncated PNG", "empty", "oversized"],
)
def test_invalid_image_file_stops_run_before_any_attack(project, content, message):
    Path("flat/zz.png").write_bytes(content)
    with pytest.raises(at.InputError, match=message):
        run_test_study(images="flat")
    assert not list(Path().glob("run/[!.]*"))


def test_stored_12_bit_images_resume_without_range_error(project, monkeypatch):
    for path in Path("flat").iterdir():
        Image.fromarray(np.asarray(Image.open(path).convert("L")).astype(np.uint16) * 16).save(path)
    with monkeypatch.context() as patch:  # release 0.4.0 has no range check
        patch.setattr("advtransfer.data.preprocessing.uses_full_range", lambda image: None)
        run_test_study(images="flat")
    assert run_test_study(images="flat", victims=["b.yaml", "c.yaml"])["images"].tolist() == [24, 24]
    with pytest.raises(at.InputError, match="value range"):
        run_test_study("other", images="flat")


def test_decode_image_ignores_color_profile():
    # Swapping the red and blue primaries of sRGB gives a profile that would change every colored pixel.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    content = encode_image(Image.fromarray(RGB_PIXELS), "PNG", icc_profile=profile)
    assert (decode_pixels(content) == RGB_PIXELS).all()
