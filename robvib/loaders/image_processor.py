"""Splits a transformers image processor into the steps before and after an attack."""

from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
lazy import transformers

from robvib.data.preprocessing import Preprocessing
from robvib.loaders.pretrained import InputConfig
from robvib.nets.classifier import Normalize
from robvib.nets.resize import ResizeCrop
from robvib.utils.errors import RobvibError

# From this size on, ConvNeXt's processor stretches the image and ignores `crop_pct`.
MIN_STRETCHED_SIZE = 384


def is_blue_first(processor: Any) -> bool:
    return bool(getattr(processor, "do_flip_channel_order", False))


def build_resize_crop(processor: Any, preprocessing: Preprocessing) -> ResizeCrop:
    """Return the differentiable version of `preprocessing`, which came from `processor`."""
    config = processor.size
    size: int | tuple[int, ...] = preprocessing.shape[1:]
    crop_fraction = getattr(processor, "crop_pct", None)
    if config.get("height"):
        size = config["height"], config["width"]
    elif (side := config.get("shortest_edge")) and not crop_fraction:
        size = side
    elif side and side < MIN_STRETCHED_SIZE:
        size = int(side / crop_fraction)
    return ResizeCrop(size, preprocessing.shape, preprocessing.interpolation)


def get_input_config(processor: Any, mode: str, spec: str) -> InputConfig:
    """Split `processor` into resize and crop, mean and std. Attacks act between the two steps."""
    blue_first = is_blue_first(processor)
    process = partial(_process_image, processor, blue_first)
    crop = partial(_crop_image, processor, blue_first)
    # Processors scale in several ways, so mean and std are solved from a black and a white image.
    black, white = (
        process(Image.new(mode, (64, 64), color)).double().flatten(1).median(1).values
        for color in ("black", "white")
    )
    mean = (black / (black - white)).round(decimals=6).tolist()
    std = (1 / (white - black)).round(decimals=6).tolist()
    noise = Image.fromarray(np.random.RandomState(0).randint(256, size=(60, 80, 3), dtype="uint8"))
    noise = noise.convert(mode)
    pixels = crop(noise)
    if pixels.shape != crop(noise.rotate(90, expand=True)).shape:
        raise RobvibError(f"the image processor of {spec} gives images of varying size")
    if not torch.allclose(Normalize(mean, std)(pixels / 255)[0], process(noise), atol=0.02):
        raise RobvibError(f"the image processor of {spec} does more than resize, crop and scale")
    key = f"transformers {transformers.__version__} {processor.to_json_string()}"
    is_bicubic = getattr(processor, "resample", None) == Image.Resampling.BICUBIC
    interpolation = "bicubic" if is_bicubic else "bilinear"
    return Preprocessing(key, tuple(pixels.shape), crop, interpolation), mean, std


def _process_image(processor: Any, blue_first: bool, image: Image.Image, **flags: Any) -> Tensor:
    pixels = processor(image, return_tensors="pt", **flags)["pixel_values"][0]
    return pixels.flip(0) if blue_first else pixels


def _crop_image(processor: Any, blue_first: bool, image: Image.Image) -> Tensor:
    # EfficientNet's `include_top` is a second normalization.
    flags = ["do_rescale", "do_normalize", *["include_top"] * hasattr(processor, "include_top")]
    pixels = _process_image(processor, blue_first, image, **dict.fromkeys(flags, False))
    return pixels.float().round().clamp(0, 255).to(torch.uint8)
