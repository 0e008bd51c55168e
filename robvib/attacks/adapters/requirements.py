"""Padding images and logits to the shapes that a toolkit's attack assumes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from robvib.utils.errors import NotApplicable

# Below this, the Square attacks draw a window position from an empty range.
MIN_SQUARE_SIDE = 8


@dataclass(frozen=True)
class Requirements:
    """The attack runs on padded images; the model and the result ignore the padding."""

    square_images: bool = False
    excluded_sides: tuple[int, ...] = ()
    # 0 means any number.
    channel_count: int = 0
    min_logit_count: int = 2

    def pad_images(self, x: Tensor) -> Tensor:
        """Zero-pad `x` (N x C x H x W) after its last channel, row and column."""
        channels, height, width = x.shape[1:]
        if 0 < self.channel_count < channels:
            raise NotApplicable(
                f"this attack supports at most {self.channel_count} channels, and the images have "
                f"{channels}"
            )
        side = max(height, width, MIN_SQUARE_SIDE)
        while side in self.excluded_sides:
            side += 1
        padding = (0, side - width, 0, side - height) if self.square_images else (0, 0, 0, 0)
        return F.pad(x, (*padding, 0, (self.channel_count or channels) - channels))

    def pad_logits(self, logits: Tensor) -> Tensor:
        """Pad `logits` (N x K) with classes below all real ones, which are never predicted."""
        if (missing_count := self.min_logit_count - logits.shape[1]) <= 0:
            return logits
        return torch.cat([logits, *[logits.amin(1, keepdim=True) - 1] * missing_count], 1)


def crop_padding(padded: Tensor, shape: torch.Size) -> Tensor:
    """Invert `pad_images`, where `shape` is the original (C, H, W)."""
    channels, height, width = shape
    return padded[:, :channels, :height, :width].contiguous()
