"""Every depth and byte order gives the pixels of the 8-bit file, or a message."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robvib
from robvib import RobvibError

GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOR = np.stack([GRAY, GRAY.T, 255 - GRAY], 2)


def scale_pixels(pixels, white):
    return (pixels / 255 * white).round().astype(np.uint16)


def encode_tiff(data, order="<", bits=16, photometric=1, samples=1, extra_tags=()):
    """Pillow reads these formats, but cannot write them."""
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: photometric, 273: 8, 277: samples}
    tags |= {278: 16, 279: len(data), **dict(extra_tags)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags)]
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def pack_12_bits(pixels):
    bits = np.unpackbits(scale_pixels(pixels, 4095).astype(">u2").view(np.uint8)).reshape(-1, 16)
    return np.packbits(bits[:, 4:]).tobytes()


def encode_netpbm(pixels, white):
    header = f"P{5 if pixels.ndim == 2 else 6} 16 16 {white}\n".encode()
    return header + scale_pixels(pixels, white).astype(">u2").tobytes()


def encode_16_bits(pixels, order):
    return scale_pixels(pixels, 65535).astype(f"{order}u2").tobytes()


def write_and_load(content, suffix="tif", split="test", **options):
    for name in "ab":
        path = Path("images", split, name, f"0.{suffix}")
        path.parent.mkdir(parents=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            content.save(path, **options)
    return robvib.load_dataset("images").test.pixels[0].permute(1, 2, 0).squeeze().numpy()


@pytest.mark.parametrize(
    "content, suffix, expected",
    [
        (encode_tiff(encode_16_bits(GRAY, "<")), "tif", GRAY),
        (encode_tiff(encode_16_bits(GRAY, ">"), ">"), "tif", GRAY),
        (encode_tiff(encode_16_bits(255 - GRAY, "<"), photometric=0), "tif", GRAY),
        (encode_tiff((255 - GRAY).tobytes(), bits=8, photometric=0), "tif", GRAY),
        (encode_tiff(pack_12_bits(GRAY), bits=12), "tif", GRAY),
        (encode_tiff(encode_16_bits(GRAY[::-1, ::-1], ">"), ">", extra_tags={274: 3}), "tif", GRAY),
        (encode_tiff(encode_16_bits(COLOR, ">"), ">", photometric=2, samples=3), "tif", COLOR),
        (encode_netpbm(GRAY, 65535), "pgm", GRAY),
        (encode_netpbm(GRAY, 1023), "pgm", GRAY),
        (encode_netpbm(COLOR, 4095), "ppm", COLOR),
        (Image.fromarray(scale_pixels(GRAY, 65535)), "jp2", GRAY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_high_bit_depth_files_give_the_8_bit_pixels(content, suffix, expected):
    assert np.array_equal(write_and_load(content, suffix), expected)


FRAMES = {"save_all": True, "append_images": [Image.fromarray(255 - GRAY)]}


@pytest.mark.parametrize(
    "content, suffix, options, cause",
    [
        (Image.fromarray(GRAY), "tif", FRAMES, "several pages or frames"),
        (Image.fromarray(GRAY), "gif", FRAMES, "several pages or frames"),
        (Image.fromarray(GRAY), "png", FRAMES, "several pages or frames"),
        (Image.fromarray(scale_pixels(GRAY, 4095)), "png", {}, "12 bits at most"),
        (Image.fromarray(scale_pixels(GRAY, 65535)), "png", {"transparency": 257}, "transparent"),
        (Image.fromarray(GRAY.astype(np.float32)), "tif", {}, "white level"),
        (encode_tiff(encode_16_bits(GRAY, "<"), extra_tags={339: 2}), "tif", {}, "white level"),
        (
            encode_tiff(encode_16_bits(COLOR, "<"), "<", 16, 2, 3, {284: 2}),
            "tif",
            {},
            "separate planes",
        ),
        (encode_netpbm(GRAY, 1023)[:-9], "pgm", {}, "cannot read the image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_files_are_refused_with_the_cause(content, suffix, options, cause):
    with pytest.raises(RobvibError, match=cause):
        write_and_load(content, suffix, **options)


def test_a_cameras_jpeg_with_a_second_frame_is_one_photograph():
    actual = write_and_load(Image.fromarray(GRAY), "jpg", format="MPO", quality=100, **FRAMES)
    assert np.abs(actual.astype(int) - GRAY).max() <= 2


@pytest.mark.parametrize("split", ["val", "Valid", "validation"])
def test_a_validation_split_replaces_only_a_missing_test_split(split):
    assert np.array_equal(write_and_load(Image.fromarray(GRAY), "png", split), GRAY)
    assert np.array_equal(write_and_load(Image.fromarray(GRAY.T), "png"), GRAY.T)
    np.savez("set.npz", **{f"x_{split}": [GRAY, GRAY], f"y_{split}": [0, 1]})
    assert np.array_equal(robvib.load_dataset("set.npz").test.pixels[0, 0], GRAY)
