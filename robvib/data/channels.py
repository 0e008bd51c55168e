"""Which axis of an array holds the channels, and grey images that are stored as RGB."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from robvib.data.dataset import Dataset, Images, Split
from robvib.utils.errors import RobvibError

COMMON_CHANNEL_COUNTS = (1, 3)
MAX_ASPECT_RATIO = 4


def infer_channel_axis(shape: tuple[int, ...], is_from_torch: bool) -> int | None:
    """1 for N x C x H x W, 3 for N x H x W x C, or None if `shape` fits both or neither."""
    _, first, middle, last = shape
    # For each axis: the channel count, and the shorter and longer side, if it holds the channels.
    layouts = {1: (first, *sorted((middle, last))), 3: (last, *sorted((first, middle)))}
    rules = [
        lambda channel_count, _, __: channel_count in COMMON_CHANNEL_COUNTS,
        lambda channel_count, short, long: channel_count < short >= long / MAX_ASPECT_RATIO,
        # Hyperspectral patches are square, with more bands than pixels a side.
        lambda _, short, long: short == long and not is_from_torch,
        lambda channel_count, short, _: channel_count == 4 != short,
    ]
    for rule in rules:
        if axes := [axis for axis, layout in layouts.items() if rule(*layout)]:
            if len(axes) == 1:
                return axes[0]
            break
    return 1 if is_from_torch else None


def is_gray_as_rgb(split: Split) -> bool:
    """Whether it has three channels that are equal in every pixel."""
    # The first image is enough to reject almost all color data.
    chunks = (chunk.pixels for chunk in (split[:1], *split.chunks()))
    return split.shape[0] == 3 and all((pixels == pixels[:, :1]).all() for pixels in chunks)


@dataclass(frozen=True)
class _FirstChannel:
    images: Images

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), 1, *self.images.shape[2:])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Any) -> np.ndarray:
        return self.images[indices][..., :1, :, :]


def to_single_channel(dataset: Dataset) -> Dataset:
    """A view of a data set whose images are all `is_gray_as_rgb`."""

    def convert_split(split: Split) -> Split:
        if not is_gray_as_rgb(split):
            raise RobvibError(
                f"the model takes one channel, but {dataset.name} has colour images beside its "
                "grey test images; convert them to grey"
            )
        pixels = _FirstChannel(split.source_pixels)
        return Split(pixels, split.source_labels, split.ids, split.files, split.source_indices)

    read_train, holdout = dataset.read_train, dataset.declared_holdout
    return replace(
        dataset,
        test=convert_split(dataset.test),
        read_train=None if read_train is None else lambda: convert_split(read_train()),
        declared_holdout=None if holdout is None else convert_split(holdout),
    )
