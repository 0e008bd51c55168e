"""Matches the images' size and channels to a model, either in the data or inside the model."""

import logging
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from torchvision.transforms.functional import rgb_to_grayscale

from robvib.data import Dataset
from robvib.data.channels import is_gray_as_rgb, to_single_channel
from robvib.data.image_directory import ImageDirectory, MixedSizesError
from robvib.data.preprocessing import (
    Preprocessing,
    build_stretch_preprocessing,
    parse_preprocessing,
    parse_preprocessing_steps,
    to_channels_first,
)
from robvib.loaders.entry import ModelEntry
from robvib.models.deployed.model import open_model_or_function
from robvib.models.evaluated import EXAMPLE_INPUT_COUNT
from robvib.utils.errors import RobvibError

log = logging.getLogger("robvib")

CPU = torch.device("cpu")


# The class and attribute names are part of a model's stored key, so they must not change.
class Resized(nn.Module):
    """Resizes to `shape` (C, H, W) inside the model, so that eps applies to the stored pixels."""

    def __init__(self, shape: tuple[int, ...], interpolation: str) -> None:
        super().__init__()
        self.shape = shape
        self.mode = "bicubic" if interpolation == "bicubic" else "bilinear"

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = self.shape
        if x.shape[2:] != (height, width):
            x = F.interpolate(x, (height, width), mode=self.mode, antialias=True)
        if (x.shape[1], channels) == (3, 1):
            x = rgb_to_grayscale(x)
        return x.expand(-1, channels, -1, -1)


def adapt_input_size(
    entry: ModelEntry,
    data: Dataset | ImageDirectory,
    image_shape: str | None,
    preprocess: str | None,
    device: torch.device = CPU,
) -> ModelEntry:
    """Return `entry` adapted to `data`, with the `preprocessing` that `prepare_dataset` applies.

    `image_shape` and `preprocess` are the values of --image-shape and --preprocess.
    """
    if image_shape and preprocess:
        raise RobvibError("--image-shape and --preprocess both set the size; give one of them")
    if image_shape:
        if not isinstance(data, ImageDirectory):
            raise RobvibError("--image-shape applies to image directories only")
        preprocessing = build_stretch_preprocessing(image_shape)
        return _override_preprocessing(entry, preprocessing, image_shape=image_shape.lower())
    if entry.preprocessing:
        return _adapt_input(entry, data, preprocess, entry.preprocessing.shape[0])
    if isinstance(data, ImageDirectory):
        default_count, may_be_gray = 3, True
    else:
        stored_count = data.test.shape[0]
        default_count = 3 if stored_count == 1 else stored_count
        is_cropped = stored_count == 1 and preprocess not in (None, "none")
        may_be_gray = is_cropped or is_gray_as_rgb(data.test[:1])
    default = _adapt_input(entry, data, preprocess, default_count)
    # Other models do not declare their channel count, so only a forward pass can tell.
    if entry.is_trainable or not may_be_gray or count_outputs(default, data, device):
        return default
    try:
        gray = _adapt_input(entry, data, preprocess, 1)
    except MixedSizesError as error:
        log.debug("%s is not tried on one channel: %s", entry.name, error)
        return default
    return gray if count_outputs(gray, data, device) else default


def prepare_dataset(entry: ModelEntry, data: Dataset | ImageDirectory) -> Dataset:
    """Return `data` as the model receives it. `entry` comes from `adapt_input_size`."""
    if isinstance(data, ImageDirectory):
        return data.build_dataset(entry.preprocessing)
    # Arrays are resized inside the model, so their preprocessing only drops equal channels.
    return to_single_channel(data) if entry.preprocessing else data


def count_outputs(
    entry: ModelEntry, data: Dataset | ImageDirectory, device: torch.device
) -> int | None:
    """Return the trained model's output count, or None if it fails on the first test images.

    The cause of a failure is reported later, by the evaluation.
    """
    module = entry.model if isinstance(entry.model, nn.Module) else entry.model.module
    try:
        examples = prepare_dataset(entry, data).test[:EXAMPLE_INPUT_COUNT]
        with open_model_or_function(module, examples, device) as model:
            return model.class_count
    except RobvibError as error:
        log.debug("the test forward pass of %s failed: %s", entry.name, error)
        return None


def _adapt_input(
    entry: ModelEntry, data: Dataset | ImageDirectory, preprocess: str | None, channel_count: int
) -> ModelEntry:
    steps = []
    if preprocess == "none":
        entry = _override_preprocessing(entry, None, preprocess=preprocess)
    elif preprocess and preprocess != "timm":
        preprocessing = parse_preprocessing(preprocess, channel_count)
        entry = _override_preprocessing(entry, preprocessing, preprocess=preprocess)
        steps = parse_preprocessing_steps(preprocess)[0]
    expected, model = entry.preprocessing, entry.model
    if expected is None:
        return _keep_stored_size(entry, data, channel_count)
    if not (isinstance(model, nn.Module) or entry.resize):
        # A defense is trained on the images as they are decoded.
        if isinstance(data, ImageDirectory):
            return entry
        raise RobvibError(f"--preprocess needs an image directory for {entry.name}")
    if isinstance(data, ImageDirectory) and not data.fits_within(expected.shape):
        return entry
    entry = _keep_stored_size(entry, data, channel_count)
    shape = prepare_dataset(entry, data).test.shape
    if shape[0] not in (1, channel_count) and (shape[0], channel_count) != (3, 1):
        raise RobvibError(
            f"{entry.name} takes {channel_count}-channel images, but {data.name} has "
            f"{shape[0]} channels"
        )
    if not isinstance(model, nn.Module) or (not steps and shape == expected.shape):
        return entry
    resize = entry.resize or Resized(expected.shape, expected.interpolation)
    wrapped = nn.Sequential(*steps, resize, model)
    wrapped.training = model.training
    return replace(entry, model=wrapped)


def _keep_stored_size(
    entry: ModelEntry, data: Dataset | ImageDirectory, channel_count: int
) -> ModelEntry:
    """Convert to gray before the attack: an L1 or L2 eps is weaker on three equal channels."""
    preprocessing = None
    if channel_count == 1 and isinstance(data, ImageDirectory):
        preprocessing = data.get_stored_preprocessing(channel_count)
    elif channel_count == 1 and isinstance(data, Dataset) and is_gray_as_rgb(data.test):
        preprocessing = Preprocessing("grey", (1, *data.test.shape[1:]), to_channels_first)
    return replace(entry, preprocessing=preprocessing)


def _override_preprocessing(
    entry: ModelEntry, preprocessing: Preprocessing | None, **option: Any
) -> ModelEntry:
    return replace(entry, preprocessing=preprocessing, resize=None, options=entry.options | option)
