"""How an image of any size becomes a model's input: a resize and a crop, in 8 bits."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
lazy from torchvision.transforms import CenterCrop, Compose, InterpolationMode, Resize

from robvib.data.arrays import check_size
from robvib.utils.errors import RobvibError

# RobustBench's names, with any sizes.
PREPROCESSING_NAME = re.compile(r"(?:(bicubic)?res([1-9]\d*))?(?:crop([1-9]\d*))?", re.IGNORECASE)


@dataclass(frozen=True)
class Preprocessing:
    # Equal only where the pixels are equal, since decoded images are stored under it.
    key: str
    # The model's input, C x H x W. Image files can supply C = 1 or 3; arrays any C.
    shape: tuple[int, ...]
    # From an image with `shape`'s channels to C x H x W whole numbers.
    apply: Callable[[Image.Image], Any] = field(compare=False, repr=False)
    interpolation: str = "bilinear"


def to_channels_first(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def build_stretch_preprocessing(image_shape: str) -> Preprocessing:
    if not re.fullmatch(r"[13](x[1-9]\d*){2}", image_shape.lower()):
        raise RobvibError(
            f"--image-shape {image_shape} is not channels x height x width, like 3x32x32"
        )
    channels, height, width = map(int, image_shape.lower().split("x"))
    check_size(height, width, "--image-shape")
    resize = partial(_stretch_image, size=(width, height))
    return Preprocessing("stretch", (channels, height, width), resize)


def _stretch_image(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return to_channels_first(image.resize(size, Image.Resampling.BILINEAR))


def parse_preprocessing_steps(name: str) -> tuple[list[Any], int, str]:
    """torchvision's transforms for a name such as Res256Crop224, their size and interpolation."""
    if not (name and (match := PREPROCESSING_NAME.fullmatch(name))):
        raise RobvibError(
            f"unknown --preprocess {name!r}; give timm, none, or a resize and crop such as "
            "Res256Crop224, BicubicRes256Crop224, Res224 or Crop288"
        )
    interpolation = "bicubic" if match[1] else "bilinear"
    resize, crop = int(match[2] or 0), int(match[3] or 0)
    check_size(resize, crop, f"--preprocess {name}")
    if 0 < resize < crop:
        raise RobvibError(f"--preprocess {name} crops more than the resize leaves")
    size = resize if crop else [resize, resize]
    steps = [Resize(size, InterpolationMode(interpolation))] if resize else []
    return [*steps, CenterCrop(crop)] if crop else steps, crop or resize, interpolation


def parse_preprocessing(name: str, channel_count: int = 3) -> Preprocessing:
    return build_preprocessing(*parse_preprocessing_steps(name), channel_count)


def build_preprocessing(
    steps: list[Any], side: int, interpolation: str, channel_count: int = 3
) -> Preprocessing:
    shape = (channel_count, side, side)
    return Preprocessing(repr(steps), shape, Compose([*steps, to_channels_first]), interpolation)
