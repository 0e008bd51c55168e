"""One image file as 8-bit pixels, whatever depth and byte order it was saved in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION

from robvib.utils.errors import RobvibError, format_error

# Their further frames are a camera's previews or an editor's layers, and the first is the image.
SINGLE_IMAGE_FORMATS = {"MPO", "PSD"}
# Pillow gives their high-bit-depth gray pixels as unsigned numbers with a known white level.
HIGH_BIT_DEPTH_FORMATS = {"PNG", "TIFF", "PPM", "JPEG2000"}
WHITE_IS_ZERO, SEPARATE_PLANES = 0, 2


@contextmanager
def open_image(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            if getattr(image, "is_animated", False) and image.format not in SINGLE_IMAGE_FORMATS:
                raise RobvibError(f"{file} has several pages or frames; save each as its own file")
            yield image
    except RobvibError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RobvibError(f"cannot read the image {file}: {format_error(error)}") from error


def is_grayscale(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and image.mode != "P"


def has_high_bit_depth(image: Any) -> bool:
    """Whether it has over 8 bits a channel. Call it before loading, which reduces color to 8."""
    if image.format == "TIFF":
        return max(image.tag_v2.get(BITSPERSAMPLE, [1])) > 8
    is_16_bit_png = image.format == "PNG" and ";16" in image.tile[0].args
    return is_16_bit_png or image.mode.startswith(("I", "F"))


def is_transparent(image: Image.Image) -> bool:
    return image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255


def convert_to_8_bits(image: Any, file: Path) -> Image.Image:
    """An opaque 8-bit image with its EXIF orientation applied. `image` must not be loaded yet."""
    tags = dict(image.tag_v2) if image.format == "TIFF" else {}
    has_separate_planes = tags.get(PLANAR_CONFIGURATION) == SEPARATE_PLANES
    if has_high_bit_depth(image) and not is_grayscale(image) and has_separate_planes:
        raise RobvibError(
            f"{file} keeps 16-bit colours in separate planes, which Pillow misreads; save it as PNG"
        )
    oriented = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow opens a 16-bit PGM as mode I, scaled from the file's own maximum to 65,535.
        is_unsigned = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
        if not is_unsigned or image.format not in HIGH_BIT_DEPTH_FORMATS:
            raise RobvibError(
                f"{file} has signed, 32-bit or floating-point pixels, so its white level is "
                "unknown; save it as an 8-bit or 16-bit PNG"
            )
        values = np.asarray(oriented)
        has_transparency = (values == image.info.get("transparency", -1)).any()
        oriented = _scale_to_8_bits(values, tags)
    else:
        has_transparency = is_transparent(oriented)
    if has_transparency:
        raise RobvibError(
            f"{file} has transparent pixels; paste it on a background, or, if its last channel "
            "is a spectral band, save the images in an .npz file"
        )
    return oriented


def _scale_to_8_bits(values: np.ndarray, tiff_tags: dict[int, Any]) -> Image.Image:
    """Pillow's own conversion clips at 255, and it inverts white-is-zero only up to 8 bits."""
    brightness = values / (2 ** tiff_tags.get(BITSPERSAMPLE, [16])[0] - 1)
    if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        brightness = 1 - brightness
    return Image.fromarray((255 * brightness).round().astype(np.uint8))
